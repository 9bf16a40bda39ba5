//! From one written value to a typed one, and back for `SHOW CONFIG`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::document::{Dialect, Entry, Raw};
use super::{Files, read, split_options};
use crate::config::{Error, PasswordCommand, PinnedSize, Secret, Word};

/// Far beyond any real setting, and far below what would overflow an `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// An entry, with what is needed to read it.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub entry: &'a Entry,
    pub dir: &'a std::path::Path,
    pub files: Files<'a>,
}

impl<'a> Value<'a> {
    pub fn get<T: Field>(self) -> Result<T, Error> {
        self.with(T::read)
    }

    /// Runs a reader, and puts the key and its place before any complaint.
    pub fn with<T>(self, reader: impl FnOnce(Self) -> Result<T, String>) -> Result<T, Error> {
        reader(self).map_err(|message| self.entry.error(message))
    }

    pub fn is_ini(self) -> bool {
        self.entry.dialect == Dialect::Ini
    }

    /// The text of a string, number or boolean.
    pub fn scalar(self) -> Result<&'a str, String> {
        match &self.entry.raw {
            Raw::Text(text) | Raw::Bare(text) if text.expose().contains('\0') => Err("holds a zero byte".into()),
            Raw::Text(text) | Raw::Bare(text) => Ok(text.expose()),
            Raw::List(_) => Err("expected one value, not a list".into()),
        }
    }

    pub fn text(self) -> Result<&'a str, String> {
        match self.entry.raw {
            Raw::Bare(_) => Err("expected a string, in quotes".into()),
            _ => self.scalar(),
        }
    }

    /// A TOML list, or a string of items with commas between them. PgBouncer takes spaces as well.
    pub fn items(self) -> Result<Vec<&'a str>, String> {
        if let Raw::List(items) = &self.entry.raw {
            return Ok(items.iter().map(|item| item.expose()).collect());
        }
        let items = self.scalar()?.split(|c: char| c == ',' || self.is_ini() && c.is_whitespace());
        Ok(items.map(str::trim).filter(|item| !item.is_empty()).collect())
    }

    /// The path that it names, if any, and that file's text.
    pub fn file(self) -> Result<Option<(PathBuf, String)>, Error> {
        let Some(path) = self.get::<Option<PathBuf>>()? else { return Ok(None) };
        let text = self.with(|value| read(value.files, &path))?;
        Ok(Some((path, text)))
    }

    /// A TOML list, or words with blanks between them, in which a backslash makes the next character ordinary.
    pub fn command(self) -> Result<PasswordCommand, String> {
        let words: Vec<Secret> = match &self.entry.raw {
            Raw::List(words) => words.clone(),
            _ => split_options(self.text()?.as_bytes())
                .iter()
                .map(|it| Secret::new(String::from_utf8_lossy(it)))
                .collect(),
        };
        let program = words.first().map(Secret::expose).filter(|program| !program.is_empty());
        let program = program.ok_or("expected a program and its arguments")?;
        let program = if program.contains('/') { self.dir.join(program) } else { program.into() };
        Ok(PasswordCommand { program, arguments: words[1..].to_vec() })
    }

    pub fn is_missing_file(self) -> bool {
        let Ok(Some(path)) = Option::<PathBuf>::read(self) else { return false };
        (self.files)(&path).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
    }

    /// Says what was expected in place of this value, which must be no secret.
    pub fn expected(self, what: &str) -> String {
        let text = self.scalar().unwrap_or_default();
        let has_comment = self.is_ini() && text.contains([';', '#']);
        let hint = if has_comment { " (a comment needs a line of its own)" } else { "" };
        format!("expected {what}, not {}{hint}", crate::config::words::quoted(text))
    }

    pub fn number<T: TryFrom<u64>>(self, range: std::ops::RangeInclusive<u64>) -> Result<T, String> {
        let number = self.scalar()?.parse().ok().filter(|number| range.contains(number));
        let number = number.and_then(|number| T::try_from(number).ok());
        number.ok_or_else(|| self.expected(&format!("a whole number from {} to {}", range.start(), range.end())))
    }

    /// A count of one or more.
    pub fn positive(self) -> Result<usize, String> {
        self.number(1..=i32::MAX as u64)
    }

    /// A duration of a millisecond or more.
    pub fn period(self) -> Result<Duration, String> {
        Some(Duration::read(self)?).filter(|period| !period.is_zero()).ok_or_else(|| self.expected("more than zero"))
    }
}

/// A type that a setting can have.
pub trait Field: Sized {
    fn read(value: Value) -> Result<Self, String>;

    /// As PgBouncer would show it.
    fn show(&self) -> String;
}

impl<T: Word> Field for T {
    fn read(value: Value) -> Result<Self, String> {
        T::from_word(value.scalar()?)
    }

    fn show(&self) -> String {
        self.word().into()
    }
}

/// An empty value unsets, and so does PgBouncer's -1.
impl<T: Field> Field for Option<T> {
    fn read(value: Value) -> Result<Self, String> {
        match value.scalar()? {
            "" => Ok(None),
            "-1" if value.is_ini() => Ok(None),
            _ => T::read(value).map(Some),
        }
    }

    fn show(&self) -> String {
        self.as_ref().map(T::show).unwrap_or_default()
    }
}

impl Field for bool {
    fn read(value: Value) -> Result<Self, String> {
        match value.scalar()?.to_lowercase().as_str() {
            "1" | "true" | "on" | "yes" => Ok(true),
            "0" | "false" | "off" | "no" => Ok(false),
            _ => Err(value.expected(if value.is_ini() { "1 or 0" } else { "true or false" })),
        }
    }

    fn show(&self) -> String {
        u8::from(*self).to_string()
    }
}

macro_rules! numbers {
    ($($type:ty: $max:expr),+) => {$(
        impl Field for $type {
            fn read(value: Value) -> Result<Self, String> {
                value.number(0..=$max as u64)
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )+};
}
numbers!(u16: u16::MAX, u32: i32::MAX, usize: i32::MAX);

impl Field for PinnedSize {
    fn read(value: Value) -> Result<Self, String> {
        if value.scalar()?.eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        usize::read(value).map(Self::Fixed).map_err(|_| value.expected(r#""auto" or a whole number"#))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Field for Duration {
    fn read(value: Value) -> Result<Self, String> {
        let text = value.scalar()?;
        let duration = match text.parse::<f64>() {
            Ok(seconds) if value.is_ini() || seconds == 0.0 => Self::try_from_secs_f64(seconds).ok(),
            Ok(_) => None,
            Err(_) => humantime::parse_duration(text).ok(),
        };
        let what = if value.is_ini() { "a number of seconds" } else { r#"a duration with a unit, such as "30s""# };
        match duration.ok_or_else(|| value.expected(what))? {
            duration if duration > MAX_DURATION => Err(value.expected("at most 100 years")),
            duration if duration.is_zero() || duration >= Self::from_millis(1) => Ok(duration),
            _ => Err(value.expected("at least a millisecond")),
        }
    }

    fn show(&self) -> String {
        self.as_secs_f64().to_string()
    }
}

impl Field for String {
    fn read(value: Value) -> Result<Self, String> {
        value.text().map(Into::into)
    }

    fn show(&self) -> String {
        self.clone()
    }
}

impl Field for PathBuf {
    fn read(value: Value) -> Result<Self, String> {
        Ok(value.dir.join(value.text()?))
    }

    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl Field for SocketAddr {
    fn read(value: Value) -> Result<Self, String> {
        value.scalar()?.parse().map_err(|_| value.expected("an IP address and a port, such as 127.0.0.1:9930"))
    }

    fn show(&self) -> String {
        self.to_string()
    }
}

impl Field for Vec<String> {
    fn read(value: Value) -> Result<Self, String> {
        // Each word of the comment in `admin_users = ann ; not bob` would be an admin.
        if value.is_ini() && value.items()?.iter().any(|item| item.starts_with([';', '#'])) {
            return Err(value.expected("a list of names"));
        }
        Ok(value.items()?.into_iter().map(Into::into).collect())
    }

    fn show(&self) -> String {
        self.join(",")
    }
}

impl Field for Vec<IpNet> {
    fn read(value: Value) -> Result<Self, String> {
        let network = |item: &str| {
            let network = item.parse().or_else(|_| item.parse::<IpAddr>().map(IpNet::from));
            network.map_err(|_| format!("{item:?} is not an IP address, or a network such as 10.0.0.0/8"))
        };
        value.items()?.into_iter().map(network).collect()
    }

    fn show(&self) -> String {
        self.iter().map(IpNet::to_string).collect::<Vec<_>>().join(",")
    }
}
