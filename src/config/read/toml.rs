//! The syntax of pgpin.toml.

use std::ops::Range;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::document::{Dialect, Document, Entry, Raw, Section};
use super::{check_utf8, without_bom};
use crate::config::Error;

impl Document {
    /// Parses `text`, which was read from `path`.
    pub fn toml(text: &str, path: &Path) -> Result<Self, Error> {
        let text = without_bom(text);
        let name = path.display().to_string();
        let file = File { name: &name, newlines: memchr::memchr_iter(b'\n', text.as_bytes()).collect() };
        // The library's own rendering quotes the line, which may hold a password.
        let root = DeTable::parse(text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = text.get(span.start..).and_then(|rest| rest.lines().next()).unwrap_or_default();
            Error::at(file.place(span), check_utf8(line).err().unwrap_or(error.message()))
        })?;

        let dir = path.parent().unwrap_or(path).into();
        let mut document = Self { name: name.clone(), dir, global: Section::at(&name), ..Self::default() };
        for (key, value) in root.get_ref() {
            let sections = match key.get_ref().as_ref() {
                "databases" => &mut document.databases,
                "users" => &mut document.users,
                key => {
                    file.flatten(key.into(), value, &mut document.global)?;
                    continue;
                }
            };
            let expected = |span| Error::at(file.place(span), format_args!("write each entry as [{key}.NAME]"));
            for (name, value) in value.get_ref().as_table().ok_or_else(|| expected(value.span()))? {
                let mut section = Section::at(file.place(name.span()));
                check_utf8(name.get_ref()).map_err(|message| Error::at(&section.place, message))?;
                for (key, value) in value.get_ref().as_table().ok_or_else(|| expected(value.span()))? {
                    file.flatten(key.to_string(), value, &mut section)?;
                }
                sections.insert(name.to_string(), section);
            }
        }
        Ok(document)
    }
}

struct File<'a> {
    name: &'a str,
    newlines: Vec<usize>,
}

impl File<'_> {
    fn place(&self, span: Range<usize>) -> String {
        format!("{}:{}", self.name, 1 + self.newlines.partition_point(|&newline| newline < span.start))
    }

    fn flatten(&self, key: String, value: &Spanned<DeValue>, section: &mut Section) -> Result<(), Error> {
        let place = self.place(value.span());
        let refuse = |what| Error::at(&place, format_args!("{key}: {what}"));
        check_utf8(&key).map_err(refuse)?;
        let raw = match value.get_ref() {
            DeValue::Table(table) => {
                return table
                    .iter()
                    .try_for_each(|(inner, value)| self.flatten(format!("{key}.{inner}"), value, section));
            }
            DeValue::String(text) => Raw::Text(text.as_ref().into()),
            DeValue::Integer(number) => Raw::Bare(number.to_string().into()),
            DeValue::Float(number) => Raw::Bare(number.as_str().into()),
            DeValue::Boolean(flag) => Raw::Bare(flag.to_string().into()),
            DeValue::Array(items) => {
                let items: Option<_> = items.iter().map(|item| item.get_ref().as_str().map(Into::into)).collect();
                Raw::List(items.ok_or_else(|| refuse("a list may hold only strings"))?)
            }
            DeValue::Datetime(_) => return Err(refuse("no setting takes a date or a time of day")),
        };
        raw.texts().iter().try_for_each(|text| check_utf8(text.expose())).map_err(refuse)?;
        section.entries.push(Entry { key, raw, place, dialect: Dialect::Toml, is_in_file: true });
        Ok(())
    }
}
