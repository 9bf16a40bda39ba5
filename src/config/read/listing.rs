//! The global settings as the console shows and changes them.

use std::io;

use super::document::{Dialect, Document, Entry};
use super::keys::canonical;
use super::reader::Reader;
use super::value::Field;
use super::{keys, pgbouncer};
use crate::config::{Config, Error, Origin, Setting, Timeout};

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

/// Every value that is not a default, with where it came from.
pub fn origins(config: &Config) -> Vec<Origin> {
    let document = &config.document;
    let reader = Reader::new(document, &no_files);
    let written = reader.global_entries().iter().filter(|entry| entry.place != pgbouncer::DEFAULT_PLACE);
    let mut origins: Vec<_> = written.map(|entry| entry.origin("")).collect();
    let mut flag = |names: &[&str], value: String, place: &str| {
        origins.retain(|origin| !names.contains(&canonical(&origin.key)));
        origins.push(Origin { key: names[0].into(), value, place: place.into() });
    };
    if !config.overrides.listen.is_empty() {
        let addresses: Vec<_> = config.overrides.listen.iter().map(ToString::to_string).collect();
        flag(&["listen", "listen_addr", "listen_port"], addresses.join(","), "--listen");
    }
    if config.overrides.trust {
        flag(&["auth.method", "auth_type"], "trust".into(), "--trust");
    }
    for (table, sections) in [("databases", &document.databases), ("users", &document.users)] {
        for (name, section) in sections {
            origins.extend(section.entries.iter().map(|entry| entry.origin(&format!("{table}.{name}."))));
        }
    }
    origins.extend(config.supplied.iter().cloned());
    origins.retain(|origin| !(document.is_bare_url && origin.key.ends_with(".dbname")));
    origins.sort_by(|a, b| a.key.cmp(&b.key));
    origins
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
        if value.entry.is_secret() && value.scalar() != Ok("") {
            return Some(Origin::HIDDEN.into());
        }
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
