//! The configuration that a URL alone stands for.

use std::path::Path;

use super::Files;
use super::document::{Dialect, Document, Entry, Raw, Section};
use super::libpq::{self, Context};
use crate::config::{DATABASE_URL, Environment, Error, Secret, Url};

/// Serves every database on the URL's server. The URL's user, if it names one, is the only user and the admin.
pub fn bare_url(text: &Secret, environment: &Environment, files: Files) -> Result<Document, Error> {
    let text = text.expose();
    let is_variable = environment.get(DATABASE_URL) == Some(text);
    let place = if is_variable { DATABASE_URL } else { "the command line" };
    let parsed = libpq::parse(text, Context { dir: Path::new(""), environment, files, beside: &Url::default() });
    let refuse = |message: String| match message == libpq::BAD_SCHEME && !is_variable && !text.contains("://") {
        true => Error::at(place, format_args!("there is no such file, and {message}")),
        false => Error::at(place, message),
    };
    let url = parsed.map_err(refuse)?.url;

    let mut document = Document { is_bare_url: true, ..Document::named(place) };
    let mut section = Section::at(place);
    section.put(Entry::text("url", text, place, Dialect::Toml));
    if let Some(user) = &url.user {
        let admins = Raw::List(vec![user.as_str().into()]);
        document.global.put(Entry { raw: admins, ..Entry::text("admins", "", place, Dialect::Toml) });
    }
    if !url.dbname.is_empty() {
        document.databases.insert(url.dbname, section.clone());
    }
    section.put(Entry::text("dbname", "", place, Dialect::Ini));
    document.databases.insert("*".into(), section);
    Ok(document)
}
