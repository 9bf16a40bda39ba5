//! Reads vocabulary.txt, and makes statements from it.

use fastrand::Rng;

use super::program::{Sql, Traits};

pub struct Theme {
    pub name: &'static str,
    pub weight: usize,
    /// Those that all its lines have.
    pub traits: Traits,
    lines: Vec<(Traits, &'static str)>,
}

pub fn themes() -> Vec<Theme> {
    let (mut themes, mut shared) = (Vec::<Theme>::new(), Traits::empty());
    for line in include_str!("vocabulary.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(heading) = line.strip_prefix('[') {
            let mut words = heading.trim_end_matches(']').split(' ');
            let (name, weight) = (words.next().unwrap(), words.next().unwrap().parse().unwrap());
            shared = traits(words);
            themes.push(Theme { name, weight, traits: shared, lines: Vec::new() });
        } else {
            let (own, template) = line.split_once(" :: ").unwrap_or(("", line));
            themes.last_mut().unwrap().lines.push((shared | traits(own.split_whitespace()), template));
        }
    }
    themes
}

fn traits<'a>(names: impl Iterator<Item = &'a str>) -> Traits {
    names.map(|name| Traits::from_name(name).expect("the name of a trait")).collect()
}

impl Theme {
    /// A statement for this client, with parameters only if `bound`.
    pub fn statement(&self, random: &mut Rng, client: usize, bound: bool) -> Sql {
        let (mut traits, template) = self.lines[random.usize(..self.lines.len())];
        let mut writer = Writer { random, client, bound, arguments: Vec::new() };
        let text = writer.expand(template);
        traits.set(Traits::LOCAL_DEFAULT, text.starts_with("SET LOCAL") && text.ends_with("DEFAULT"));
        let marks: [(_, &[&str]); 4] = [
            (Traits::RESETS_ALL, &["RESET ALL"]),
            (Traits::SHADOWS, &["TEMP VIEW twin"]),
            (Traits::CHANGES_PATH_OR_ROLE, &["search_path", "SCHEMA", "ROLE", "'role'", "AUTHORIZATION"]),
            (Traits::NOTIFIES, &["NOTIFY", "pg_notify"]),
        ];
        for (mark, words) in marks {
            traits.set(mark, words.iter().any(|word| text.contains(word)));
        }
        let controls = ["BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "SAVEPOINT", "RELEASE"];
        traits
            .set(Traits::CONTROLS, bound && text.to_uppercase().split([' ', ';']).any(|word| controls.contains(&word)));
        Sql { text, arguments: writer.arguments, traits }
    }
}

struct Writer<'a> {
    random: &'a mut Rng,
    client: usize,
    bound: bool,
    arguments: Vec<String>,
}

impl Writer<'_> {
    fn expand(&mut self, mut template: &str) -> String {
        let mut text = String::new();
        while let Some((before, rest)) = template.split_once('{') {
            let (choices, after) = choices(rest);
            let chosen = choices[self.random.usize(..choices.len())];
            let chosen = self.expand(chosen);
            text += &match before.strip_suffix('$') {
                Some(before) if self.bound => {
                    self.arguments.push(chosen);
                    format!("{before}${}", self.arguments.len())
                }
                Some(before) => format!("{before}'{chosen}'"),
                None => format!("{before}{chosen}"),
            };
            template = after;
        }
        text += template;
        if text.contains("@long") {
            text = text.replace("@long", &"x".repeat([9_000, 70_000, 300_000][self.random.usize(..3)]));
        }
        text.replace("@me", &(100 + self.client).to_string())
    }
}

/// The alternatives up to the closing brace, and what follows it.
fn choices(text: &str) -> (Vec<&str>, &str) {
    let (mut choices, mut start, mut depth) = (Vec::new(), 0, 0);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'{' => depth += 1,
            b'}' if depth > 0 => depth -= 1,
            b'}' => {
                choices.push(&text[start..at]);
                return (choices, &text[at + 1..]);
            }
            b'|' if depth == 0 => {
                choices.push(&text[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    panic!("no closing brace in {text}");
}
