//! The log: one line an event, as text or JSON, to standard error and to a file.

use std::fmt::{self, Write as _};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{self, Writer};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, Registry, reload};

use super::Flags;
use super::outputs::{Background, Outputs};
use crate::config::{Log, LogFormat, LogLevel};

pub struct Logger {
    outputs: Arc<Outputs>,
    level: reload::Handle<LevelFilter, Registry>,
}

impl Logger {
    /// The format stays as it is from here on.
    pub fn start(settings: &Log, flags: &Flags) -> io::Result<Self> {
        let outputs = Arc::new(Outputs::new(!flags.quiet, Self::open(settings)?));
        let (filter, level) = reload::Layer::new(level(settings, flags));
        let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_target(false).with_writer(outputs.clone());
        let lines = lines.log_internal_errors(false);
        let lines = match settings.format {
            LogFormat::Text => lines.fmt_fields(format::debug_fn(write_field).delimited(" ")).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(lines).try_init().map_err(io::Error::other)?;
        std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "a bug in pgpin; please report it")));
        Ok(Self { outputs, level })
    }

    pub fn open(settings: &Log) -> io::Result<Option<File>> {
        let Some(path) = &settings.file else { return Ok(None) };
        let file = OpenOptions::new().append(true).create(true).mode(0o640).open(path);
        file.map(Some).map_err(|error| io::Error::other(format!("cannot open {}: {error}", path.display())))
    }

    /// Has a thread write the lines, until the result is dropped. No thread survives the move to the background.
    pub fn write_in_background(&self) -> io::Result<Background> {
        Background::start(&self.outputs)
    }

    pub fn write_to(&self, file: Option<File>) {
        self.outputs.set_file(file);
    }

    pub fn set_level(&self, settings: &Log, flags: &Flags) {
        let _ = self.level.reload(level(settings, flags));
    }
}

fn level(settings: &Log, flags: &Flags) -> LevelFilter {
    let configured = match settings.level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    match flags.verbose {
        0 => configured,
        1 => configured.max(LevelFilter::DEBUG),
        _ => LevelFilter::TRACE,
    }
}

fn write_field(line: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(line, "{field}=")?;
    }
    write!(OneLine(line), "{value:?}")
}

/// Escapes control characters, so that no name or statement can forge a line or steer a terminal.
struct OneLine<W>(W);

impl<W: fmt::Write> fmt::Write for OneLine<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|char| match char.is_control() {
            true => write!(self.0, "{}", char.escape_default()),
            false => self.0.write_char(char),
        })
    }
}
