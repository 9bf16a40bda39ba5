//! The configuration that a URL alone stands for.

use std::path::Path;

use super::document::{Dialect, Document, Entry, Raw, Section};
use crate::config::{Error, Secret, Url};

const PLACE: &str = "the command line";

impl Document {
    /// Serves every database on the URL's server. The URL's user, if it names one, is the only user and the admin.
    pub fn url(text: &Secret, fallback_password: Option<&str>) -> Result<Self, Error> {
        let no_file = if text.expose().contains("://") { "" } else { "there is no such file, and " };
        let url = Url::parse(text.expose(), Path::new(""));
        let url = url.map_err(|message| Error::at(PLACE, format_args!("{no_file}{message}")))?;
        let entry = |key, text| Entry::text(key, text, PLACE, Dialect::Toml);
        let mut document = Self { name: PLACE.into(), ..Self::default() };
        let mut section = Section::at(PLACE);
        section.put(entry("url", text.expose()));
        if let Some(user) = &url.user {
            document.global.put(Entry { raw: Raw::List(vec![user.as_str().into()]), ..entry("admins", "") });
            if let Some(password) = fallback_password.filter(|password| url.password.is_none() && !password.is_empty())
            {
                section.put(entry("password", password));
            }
        }
        if !url.dbname.is_empty() {
            document.databases.insert(url.dbname, section.clone());
        }
        section.put(Entry::text("dbname", "", PLACE, Dialect::Ini));
        document.databases.insert("*".into(), section);
        Ok(document)
    }
}
