//! Reading a configuration from where it is kept, reading it again, and changing it from the console.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::read::{self, Carried, Document, Files};
use super::{CommandOutputs, Config, DATABASE_URL, Endpoint, Environment, Error, Secret};

const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Toml(PathBuf),
    /// A pgbouncer.ini.
    Ini(PathBuf),
    Url(Secret),
    /// Variables and `--set` alone.
    Overrides,
    /// Text or code, which cannot be read again.
    Text,
}

impl Source {
    /// What a command-line argument names: a URL, a file that ends in `.toml`, or else a pgbouncer.ini.
    pub fn named(argument: &str) -> Self {
        let path = Path::new(argument);
        // A mistyped URL, or libpq's `name=value` form, may hold a password, and the error for a file repeats its name.
        if argument.contains("://") || argument.starts_with("jdbc:") || argument.contains(['=', '@']) && !path.exists()
        {
            Self::Url(argument.into())
        } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
            Self::Toml(path.into())
        } else {
            Self::Ini(path.into())
        }
    }

    /// What is served when the command line names nothing, if there is anything.
    pub fn implied(overrides: &Overrides) -> Option<Self> {
        let url = overrides.environment.get(DATABASE_URL).map(|url| Self::Url(url.into()));
        url.or_else(|| read::has_databases(&overrides.environment, &overrides.settings).then_some(Self::Overrides))
    }
}

/// What the command line and the environment say, which wins over the source.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Overrides {
    pub listen: Vec<Endpoint>,
    /// Ask clients for no password.
    pub trust: bool,
    /// `KEY=VALUE`, from each `--set`.
    pub settings: Vec<Secret>,
    pub environment: Environment,
}

/// Where a value came from. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub key: String,
    pub value: String,
    /// A file and line, a variable or a flag.
    pub place: String,
}

impl Origin {
    /// Shown in place of a value that may hold a password.
    pub const HIDDEN: &str = "(hidden)";
}

/// One row of `SHOW CONFIG`, under PgBouncer's name and in its unit where it has the setting. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub key: String,
    pub value: String,
    pub default: Option<String>,
    /// Whether `SET` or a reload can change it.
    pub changeable: bool,
}

impl Config {
    /// Reads `source` and the files that it names. It blocks.
    pub fn load(source: Source, overrides: Overrides) -> Result<Self, Error> {
        Self::load_from(source, overrides, &read_file)
    }

    /// The same, with a stand-in for the disk.
    pub fn load_from(source: Source, overrides: Overrides, files: Files) -> Result<Self, Error> {
        Self::load_with(source, overrides, files, Carried::default())
    }

    fn load_with(source: Source, overrides: Overrides, files: Files, carried: Carried) -> Result<Self, Error> {
        let text = |path: &Path| files(path).map_err(|error| Error::at(path.display(), error));
        let mut document = match &source {
            Source::Toml(path) => Document::toml(&text(path)?, path)?,
            Source::Ini(path) => Document::ini(&text(path)?, path, files)?,
            Source::Url(url) => read::bare_url(url, &overrides.environment, files)?,
            Source::Overrides => Document::named("the environment"),
            Source::Text => return Err(Error("this configuration has no source to read".into())),
        };
        read::overlay(&mut document, &overrides)?;
        Ok(Self { source, ..read::assemble(Arc::new(document), overrides, files, carried)? })
    }

    /// Reads the text of a pgpin.toml.
    pub fn from_toml(text: &str, files: Files) -> Result<Self, Error> {
        let document = Document::toml(text, Path::new("pgpin.toml"))?;
        read::assemble(Arc::new(document), Overrides::default(), files, Carried::default())
    }

    /// Reads the text of a pgbouncer.ini.
    pub fn from_ini(text: &str, files: Files) -> Result<Self, Error> {
        let document = Document::ini(text, Path::new("pgbouncer.ini"), files)?;
        read::assemble(Arc::new(document), Overrides::default(), files, Carried::default())
    }

    /// Reads the same source again, with the same overrides. Changes made by [`Config::set`] are lost.
    pub fn reload(&self) -> Result<Self, Error> {
        let carried = Carried { outputs: Some(&self.commands), rules_of: None };
        self.check_successor(Self::load_with(self.source.clone(), self.overrides.clone(), &read_file, carried)?)
    }

    /// Those of [`Config::secret_files`] that now hold something else. It blocks.
    pub fn changed_files(&self) -> Vec<PathBuf> {
        let has_changed = |path: &Path, text: &Option<Secret>| read_file(path).ok().map(Secret::from) != *text;
        self.secret_files.iter().filter(|(path, text)| has_changed(path, text)).map(|(path, _)| path.clone()).collect()
    }

    /// This configuration with what the `changed` files hold now, and with these outputs of its commands. The source, the
    /// rules and the other secrets are not read again, so changes made by [`Config::set`] stay.
    pub fn refresh(&self, outputs: &CommandOutputs, changed: &[PathBuf]) -> Result<Self, Error> {
        let changed: HashSet<_> = changed.iter().map(PathBuf::as_path).collect();
        let files = |path: &Path| match self.secret_files.get(path).filter(|_| !changed.contains(path)) {
            Some(known) => known.as_ref().map(|text| text.expose().into()).ok_or(io::ErrorKind::NotFound.into()),
            None => read_file(path),
        };
        let carried = Carried { outputs: Some(outputs), rules_of: Some(&self.auth) };
        let config = self.reassemble(self.document.clone(), &files, carried)?;
        self.check_successor(Self { notes: self.notes.clone(), ..config })
    }

    fn reassemble(&self, document: Arc<Document>, files: Files, carried: Carried) -> Result<Self, Error> {
        Ok(Self { source: self.source.clone(), ..read::assemble(document, self.overrides.clone(), files, carried)? })
    }

    fn check_successor(&self, config: Self) -> Result<Self, Error> {
        if config.auth.lacks_user_file && !self.auth.lacks_user_file && !self.auth.passwords.is_empty() {
            return Err(Error::at("auth_file", "the file is gone; to list nobody, leave it empty"));
        }
        Ok(config)
    }

    /// This configuration after the console's `SET key = value`. User lists and HBA files are read again.
    pub fn set(&self, key: &str, value: &str) -> Result<Self, Error> {
        // The admin there is the application's own user. Its password must not open the files of pgpin's account, or the
        // roles that Postgres trusts pgpin's host with.
        let is_guarded = |name: &str| name.ends_with("file") || name.starts_with("auth_") || name == "peers";
        if matches!(self.source, Source::Url(_)) && is_guarded(read::canonical(&key.to_lowercase())) {
            return Err(Error::at(key, "with a URL alone, SET cannot name a file or a peer, or change logins"));
        }
        let document = Arc::new(read::with_setting(&self.document, key, value)?);
        self.reassemble(document, &read_file, Carried { outputs: Some(&self.commands), rules_of: None })
    }

    /// Every value that is not a default, sorted by key.
    pub fn origins(&self) -> Vec<Origin> {
        read::origins(self)
    }

    /// Every global setting, sorted by key.
    pub fn settings(&self) -> Vec<Setting> {
        read::listing(self)
    }
}

fn read_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?.take(MAX_FILE_BYTES);
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    if file.limit() == 0 {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
