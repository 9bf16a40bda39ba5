//! The command line: arguments, subcommands, and the process that serves.

mod check;
mod doctor;
mod serve;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueHint};
use clap_complete::Shell;

use crate::config::{Config, Endpoint, Overrides, Source};

const EXAMPLES: &str = "\
Examples:
  pgpin postgres://user:password@host:5432/db    serve on 127.0.0.1:6432, with no file
  pgpin pgpin.toml                               serve from a file
  pgpin pgbouncer.ini                            serve from PgBouncer's files";

#[derive(Parser)]
#[command(name = "pgpin", version, about, after_help = EXAMPLES)]
#[command(arg_required_else_help = true, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// A pgpin.toml, a pgbouncer.ini, or the URL of a Postgres server
    #[arg(value_name = "FILE|URL", required = true, value_hint = ValueHint::FilePath)]
    source: Option<String>,
    #[command(flatten)]
    overrides: OverrideFlags,
    #[command(flatten)]
    flags: serve::Flags,
}

#[derive(Args)]
struct OverrideFlags {
    /// Listen here instead: HOST:PORT, PORT or a socket directory. May be repeated
    #[arg(short, long, value_name = "ADDR", value_delimiter = ',')]
    listen: Vec<String>,
    /// Ask clients for no password
    #[arg(long)]
    trust: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Validate a configuration, and print its effective timeouts in order
    Check {
        #[arg(value_name = "FILE|URL", value_hint = ValueHint::FilePath)]
        source: String,
    },
    /// Inspect the live server, and say how to cure what is wrong
    Doctor {
        #[arg(value_name = "FILE|URL", value_hint = ValueHint::FilePath)]
        source: String,
        #[command(flatten)]
        flags: doctor::Flags,
    },
    /// Print the SQL that installs fencing tokens
    FenceSql,
    /// Print a completion script for a shell
    Completions { shell: Shell },
    /// Print the manual page, in roff
    Man,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("pgpin: {error}");
        ExitCode::FAILURE
    })
}

type Outcome = Result<ExitCode, Box<dyn std::error::Error>>;

fn run(arguments: Arguments) -> Outcome {
    let load = |source: &str| Config::load(Source::named(source), Overrides::default());
    match arguments.command {
        None => {
            let OverrideFlags { listen, trust } = arguments.overrides;
            let listen = Endpoint::parse_all(&listen).map_err(|message| format!("--listen: {message}"))?;
            let source = Source::named(&arguments.source.unwrap_or_default());
            Ok(serve::run(Config::load(source, Overrides { listen, trust })?, arguments.flags))
        }
        Some(Command::Check { source }) => check::run(&load(&source)?),
        Some(Command::Doctor { source, flags }) => doctor::run(&load(&source)?, flags),
        Some(Command::FenceSql) => print(include_str!("fence.sql")),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pgpin", &mut script);
            print(String::from_utf8(script)?)
        }
        Some(Command::Man) => {
            let mut page = Vec::new();
            clap_mangen::Man::new(Arguments::command()).render(&mut page)?;
            print(String::from_utf8(page)?)
        }
    }
}

/// Writes to standard output. A reader that stops early, as `head` does, is no failure.
fn print(text: impl Display) -> Outcome {
    match write!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
