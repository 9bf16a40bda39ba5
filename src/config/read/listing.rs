//! The global settings as the console shows and changes them.

use std::io;

use super::assemble::{Reader, canonical};
use super::document::{Dialect, Document, Entry};
use super::value::Field;
use super::{keys, pgbouncer};
use crate::config::{Config, Error, Setting, Timeout};

pub fn listing(config: &Config) -> Vec<Setting> {
    let blank = Document { dialect: config.document.dialect, ..Document::default() };
    let defaults = Reader::new(&blank, &no_files).globals().unwrap_or_default();
    let defaults = values(&defaults, &blank);
    let rows = values(config, &config.document).into_iter().zip(defaults);
    let mut settings: Vec<_> = rows
        .map(|((key, value), (_, default))| Setting {
            changeable: is_changeable(&key),
            key,
            value,
            default: Some(default).filter(|default| !default.is_empty()),
        })
        .collect();
    settings.sort_by(|a, b| a.key.cmp(&b.key));
    settings
}

/// `document` with one more global setting, which is read as a pgbouncer.ini's would be.
pub fn with_setting(document: &Document, key: &str, text: &str) -> Result<Document, Error> {
    let entry = Entry::text(&key.to_lowercase(), text, "the console's SET", Dialect::Ini);
    if !is_changeable(canonical(&entry.key)) {
        return Err(entry.error("changing it takes a restart"));
    }
    let mut document = document.clone();
    document.global.put(entry);
    Ok(document)
}

fn is_changeable(name: &str) -> bool {
    name != "conffile" && keys::GLOBAL.iter().all(|key| key.changeable || key.name() != name)
}

fn values(config: &Config, document: &Document) -> Vec<(String, String)> {
    let reader = Reader::new(document, &no_files);
    let written = |name: &str| {
        let value = reader.global(name)?;
        Some(value.scalar().map_or_else(|_| value.items().unwrap_or_default().join(","), String::from))
    };
    let mut values = Vec::new();
    for key in keys::GLOBAL {
        let value = key.show.map(|show| show(config)).or_else(|| written(key.name()));
        values.push((key.name().into(), value.unwrap_or_default()));
    }
    for key in keys::SERVER_TLS.iter().filter(|_| document.dialect == Dialect::Ini) {
        values.push((key.ini.into(), written(key.ini).unwrap_or_default()));
    }
    for unused in &pgbouncer::UNUSED {
        let value = if unused.key == "conffile" { Some(document.name.clone()) } else { written(unused.key) };
        values.push((unused.key.into(), value.unwrap_or_else(|| unused.default.into())));
    }
    let timeouts = config.global_timeouts();
    for timeout in Timeout::ALL {
        let value = timeouts.get(timeout).map(|limit| limit.value).unwrap_or_default();
        values.push((canonical(&format!("timeouts.{timeout}")).into(), value.show()));
    }
    values
}

fn no_files(_: &std::path::Path) -> io::Result<String> {
    Err(io::ErrorKind::Unsupported.into())
}
