//! The syntax of pgbouncer.ini.

use std::path::Path;

use super::document::{Dialect, Document, Entry, Section};
use super::{Files, check_utf8, lines, read, unquote};
use crate::config::words::words;
use crate::config::{Error, Word};

const MAX_INCLUDE_DEPTH: usize = 10;

words! {
    Heading {
        Pgbouncer = "pgbouncer",
        Databases = "databases",
        Users = "users",
        Peers = "peers",
    }
}

impl Document {
    /// Parses `text`, which was read from `path`, and the files that it includes.
    pub fn ini(text: &str, path: &Path, files: Files) -> Result<Self, Error> {
        let name = path.display().to_string();
        let document = Self { dialect: Dialect::Ini, global: Section::at(&name), name, ..Self::default() };
        let mut parser = Parser { document, heading: None, has_main_section: false, files };
        parser.file(text, path, 0)?;
        // Otherwise a reload that met a half-written file would drop every database.
        if !parser.has_main_section {
            return Err(Error::at(path.display(), "it has no [pgbouncer] section, and its name does not end in .toml"));
        }
        Ok(parser.document)
    }
}

struct Parser<'a> {
    document: Document,
    /// It carries into an included file, and back out of it.
    heading: Option<Heading>,
    has_main_section: bool,
    files: Files<'a>,
}

impl Parser<'_> {
    fn file(&mut self, text: &str, path: &Path, depth: usize) -> Result<(), Error> {
        for (number, line) in lines(text) {
            let place = format!("{}:{number}", path.display());
            let Some(included) = line.strip_prefix("%include").filter(|rest| rest.starts_with([' ', '\t'])) else {
                self.line(line, &place).map_err(|message| Error::at(&place, message))?;
                continue;
            };
            if depth == MAX_INCLUDE_DEPTH {
                return Err(Error::at(place, format_args!("%include is nested more than {MAX_INCLUDE_DEPTH} deep")));
            }
            let included = Path::new(included.trim());
            let text = read(self.files, included).map_err(|message| Error::at(&place, message))?;
            self.file(&text, included, depth + 1)?;
        }
        Ok(())
    }

    fn line(&mut self, mut line: &str, place: &str) -> Result<(), String> {
        if let Some(rest) = line.strip_prefix('[') {
            let (name, rest) = rest.split_once(']').ok_or("the section's name has no closing ]")?;
            self.heading = Some(Heading::from_word(name.trim()).map_err(|message| format!("section: {message}"))?);
            self.has_main_section |= self.heading == Some(Heading::Pgbouncer);
            line = rest.trim_start();
        }
        if line.is_empty() || line.starts_with([';', '#']) {
            return Ok(());
        }
        check_utf8(line)?;
        let (key, value) = split_key(line).ok_or("expected `name = value`, a [section] or a comment")?;
        let sections = match self.heading.ok_or("this setting comes before any [section]")? {
            Heading::Databases => &mut self.document.databases,
            Heading::Users => &mut self.document.users,
            Heading::Peers => &mut self.document.peers,
            Heading::Pgbouncer => {
                self.document.global.put(Entry::text(&key.to_lowercase(), value, place, Dialect::Ini));
                return Ok(());
            }
        };
        let section = pairs(value, place).map_err(|message| format!("{key}: {message}"))?;
        sections.insert(key, section);
        Ok(())
    }
}

/// Splits `name = rest`. PgBouncer's manual quotes a name with `"`, and its parser with `'`.
fn split_key(line: &str) -> Option<(String, &str)> {
    let (key, rest) = match line.chars().next()? {
        quote @ ('"' | '\'') => unquote(&line[1..], quote)?,
        _ => {
            let (key, rest) = line.split_at(line.find(|c: char| c == '=' || c.is_whitespace())?);
            (key.into(), rest)
        }
    };
    let value = rest.trim_start().strip_prefix('=')?.trim_start();
    (!key.is_empty()).then_some((key, value))
}

/// Reads `host=a port=5432 connect_query='SET x = ''y'''`.
fn pairs(mut text: &str, place: &str) -> Result<Section, &'static str> {
    let mut section = Section::at(place);
    while !text.is_empty() {
        if text.starts_with([';', '#']) {
            return Err("a comment needs a line of its own");
        }
        let (key, rest) = split_key(text).ok_or("expected name=value pairs; put a value with spaces in 'quotes'")?;
        if key.contains("://") {
            return Err("a URL goes behind url=");
        }
        let (value, rest) = match rest.strip_prefix('\'') {
            Some(quoted) => unquote(quoted, '\'').ok_or("a quoted value has no closing '")?,
            None => {
                let (value, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
                (value.into(), rest)
            }
        };
        if value.is_empty() {
            return Err("a value is empty");
        }
        section.put(Entry::text(&key, &value, place, Dialect::Ini));
        text = rest.trim_start();
    }
    Ok(section)
}
