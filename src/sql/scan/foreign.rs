//! Code in Python, Perl, JavaScript or any other language that is not understood here.
//!
//! Any word in it may be a name in SQL that it runs. It is trusted not to set a setting, and not to keep state in its
//! interpreter, only while it shows no sign of doing so.

use crate::sql::catalog::Clues;
use crate::sql::hints::{Effects, Operand, Traits};
use crate::sql::key::Use;
use crate::sql::lexer::is_letter;
use crate::sql::scan::context::Context;
use crate::sql::scan::findings::Findings;
use crate::sql::scan::reading::read_setting;
use crate::sql::settings::is_among;
use crate::sql::vocabulary::{Language, QUERIES, Special};

/// The functions through which these languages run SQL, by the start of their names.
const SQL_RUNNERS: [&str; 7] = ["execute", "prepare", "cursor", "spi_exec", "spi_query", "spi_prepare", "dbgetquery"];

/// What lasts as long as the backend: the dictionaries of Python, Tcl and Perl, and Perl's seed.
const SHARED: [&[u8]; 5] = [b"GD", b"SD", b"_SHARED", b"globals", b"srand"];

/// The statements of Python, Tcl and Perl that declare a variable which lasts as long.
const DECLARE_GLOBALS: [&[u8]; 4] = [b"global", b"upvar", b"our", b"state"];

/// A run of letters, with what stands around it.
struct Word<'a> {
    before: &'a [u8],
    /// The end of that, from the last word on.
    gap: &'a [u8],
    text: &'a [u8],
    rest: &'a [u8],
    is_first: bool,
}

pub(super) fn body(found: &mut Findings<'_>, body: &[u8], context: Context) {
    found.dynamic();
    found.note(Traits::RUNS_FOREIGN_CODE);
    let (mut previous, mut wants_query) = (Vec::new(), false);
    let (is_perl, mut variables) = (context.language == Language::Perl, Variables::default());
    for word in words(body) {
        let run = word.text.to_ascii_lowercase();
        let opens_statement = matches!(word.gap.trim_ascii_end().last(), Some(b'\'' | b'"' | b'`' | b';'));
        // What it runs must be a query that starts in plain sight, or a plan made from one.
        let is_query = opens_statement && is_among(&run, &QUERIES);
        let is_plan = !opens_statement && run.ends_with(b"plan");
        // A letter or two before a quote, as in Python's f"...".
        let is_prefix = wants_query && !opens_statement && is_among(&run, &["f", "r", "q", "qq"]);
        let runs_unseen = wants_query && !is_query && !is_plan && !is_prefix;
        if runs_unseen || run == b"set_config" || (opens_statement && run == b"set") {
            found.raise(Effects::SET_COMPUTED);
            found.note(Traits::OF_ANY_SETTING);
        }
        wants_query = is_prefix || SQL_RUNNERS.iter().any(|name| run.starts_with(name.as_bytes()));
        if (is_perl && (variables.is_global(&word, &previous) || word.is_compiled_once()))
            || word.keeps_state(&previous)
        {
            found.raise(Effects::OPAQUE);
        }
        match &*run {
            b"current_setting" => read_setting(found, word.quoted_name().map(Operand::Value), true),
            b"show" if opens_statement => read_setting(found, None, true),
            b"current_user" | b"current_role" | b"session_user" | b"current_schema" => found.clue(Clues::READS_SESSION),
            b"nextval" => found.unseen_call(Special::Nextval),
            _ => {}
        }
        let key = context.key_of_name(&run);
        [Use::Read, Use::Call].iter().chain(Use::WRITES).for_each(|&how| found.touch(key, how));
        previous = run;
    }
    if is_perl && variables.have_lost_count(body) {
        found.raise(Effects::OPAQUE);
    }
}

/// A sigil and a name.
type Variable<'a> = (u8, &'a [u8]);

/// The variables that Perl code has declared with `my`. Any other is global.
#[derive(Default)]
struct Variables<'a> {
    declared: foldhash::HashSet<Variable<'a>>,
    /// For each brace that is open, those that end with it.
    blocks: Vec<Vec<Variable<'a>>>,
    is_declaring: bool,
}

impl<'a> Variables<'a> {
    /// Takes the next word, and says whether it is a global.
    fn is_global(&mut self, word: &Word<'a>, previous: &[u8]) -> bool {
        self.count_braces(word.gap);
        self.is_declaring &= !word.gap.iter().any(|byte| b"=;{".contains(byte) || (*byte == b'(' && previous != b"my"));
        self.is_declaring |=
            word.text == b"my" && matches!(word.rest.trim_ascii_start(), [b'$' | b'@' | b'%' | b'(', ..]);
        let Some(variable) = word.sigil(self.is_declaring).map(|sigil| (sigil, word.text)) else { return false };
        if self.is_declaring && self.declared.insert(variable) {
            self.blocks.last_mut().into_iter().for_each(|block| block.push(variable));
        }
        !self.declared.contains(&variable)
    }

    /// Whether a brace is open at the end of the code. It was then in a pattern, a string or a comment, and may have
    /// kept some block's variables declared beyond that block.
    fn have_lost_count(mut self, body: &[u8]) -> bool {
        self.count_braces(body.rsplit(is_letter).next().unwrap_or_default());
        !self.blocks.is_empty()
    }

    fn count_braces(&mut self, gap: &[u8]) {
        let mut bytes = gap.iter().enumerate();
        while let Some((at, byte)) = bytes.next() {
            match byte {
                b'\\' => _ = bytes.next(),
                // It is part of a pattern.
                _ if matches!(gap[..at], [.., b'[', b'^'] | [.., b'[', b'^', b'{']) => {}
                b'{' => self.blocks.push(Vec::new()),
                b'}' => self.blocks.pop().into_iter().flatten().for_each(|ended| _ = self.declared.remove(&ended)),
                _ => {}
            }
        }
    }
}

impl Word<'_> {
    /// The sigil with which it would be declared, if it is a Perl variable and none of the language's own.
    fn sigil(&self, is_declared: bool) -> Option<u8> {
        if self.text[0].is_ascii_digit() || matches!(self.text, b"_" | b"_TD") {
            return None;
        }
        let is_target = || is_declared || self.is_assigned();
        match (self.gap, self.rest) {
            ([.., b'$', b'{'], [b'}', ..]) => Some(b'$'),
            // A reference.
            ([.., b'$' | b'@', b'$'], _) => Some(b'$'),
            ([.., b'$' | b'@'], [b'{', ..]) if !is_declared => Some(b'%'),
            ([.., b'$'], [b'[', ..]) => Some(b'@'),
            // `sort` has `$a` and `$b`.
            ([.., b'$'], _) if !matches!(self.text, b"a" | b"b") || is_target() => Some(b'$'),
            // An address in a string.
            ([b'@'], _) if !self.is_first => None,
            ([.., b'@'], _) => Some(b'@'),
            // Any other may be a format, a pattern or a remainder.
            ([.., b'%'], _) if is_target() => Some(b'%'),
            _ => None,
        }
    }

    fn is_assigned(&self) -> bool {
        let rest = self.rest.trim_ascii_start();
        let operator = rest.iter().take(2).take_while(|byte| b"+-.*/|&".contains(byte)).count();
        matches!(rest[operator..], [b'=', next, ..] if !b"~>=".contains(&next))
            || [b"++", b"--"]
                .iter()
                .any(|step| self.rest.starts_with(*step) || self.gap.windows(2).any(|it| it == *step))
    }

    /// Whether in Perl it begins a named subroutine, which keeps the variables of its first call, or is a pattern's `/o`.
    fn is_compiled_once(&self) -> bool {
        let name = self.rest.trim_ascii_start();
        let (name, after) = name.split_at(name.iter().take_while(|byte| is_letter(byte)).count());
        let has_body = !name.is_empty() && matches!(after.trim_ascii_start(), [b'{' | b'(' | b':', ..]);
        let are_flags = self.text.len() <= 3 && self.text.iter().all(|flag| b"egimosx".contains(flag));
        let is_prose = matches!(self.before, [.., b' ' | b'\n' | b'(' | b'#' | b'"' | b'\'', b'w' | b'i', b'/']);
        (self.text == b"sub" && has_body)
            || (self.gap.ends_with(b"/") && are_flags && self.text.contains(&b'o') && !is_prose)
    }

    fn keeps_state(&self, previous: &[u8]) -> bool {
        let starts_statement = self.is_first || self.gap.iter().any(|byte| b"\n;{".contains(byte));
        let names_variable = match self.rest {
            [b' ', b'$' | b'@' | b'%', ..] => true,
            [b' ', next, ..] => matches!(self.text, b"global" | b"upvar") && (is_letter(next) || *next == b'#'),
            _ => false,
        };
        let is_in_root_namespace =
            self.gap.ends_with(b"$::") || (self.gap == b" ::" && is_among(previous, &["set", "incr", "lappend"]));
        SHARED.contains(&self.text)
            || (DECLARE_GLOBALS.contains(&self.text) && starts_statement && names_variable)
            || is_in_root_namespace
    }

    /// The name in a `('name'` that follows, at any depth of quoting.
    fn quoted_name(&self) -> Option<&[u8]> {
        let quoted = self.rest.strip_prefix(b"(")?;
        let start = quoted.iter().position(|byte| !b"\\'".contains(byte)).filter(|&start| start > 0)?;
        let len = quoted[start..].iter().position(|byte| !is_letter(byte) && *byte != b'.')?;
        let (name, after) = quoted[start..].split_at(len);
        matches!(after.strip_prefix(&quoted[..start])?, [b',' | b')', ..]).then_some(name)
    }
}

fn words(body: &[u8]) -> impl Iterator<Item = Word<'_>> {
    let mut rest = body;
    std::iter::from_fn(move || {
        let is_first = rest.len() == body.len();
        let (gap, from_word) = rest.split_at(rest.iter().position(is_letter)?);
        let text;
        (text, rest) = from_word.split_at(from_word.iter().take_while(|byte| is_letter(byte)).count());
        Some(Word { before: &body[..body.len() - from_word.len()], gap, text, rest, is_first })
    })
}
