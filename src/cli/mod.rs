//! The command line: arguments, subcommands, and the process that serves.

mod check;
mod doctor;
mod password_command;
mod serve;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueHint};
use clap_complete::Shell;

use self::password_command::Messages;
use crate::config::{Config, Endpoint, Environment, Overrides, Secret, Source};

const EXAMPLES: &str = "\
Examples:
  pgpin postgres://user:password@host:5432/db    serve on 127.0.0.1:6432, with no file
  pgpin pgpin.toml                               serve from a file
  pgpin pgbouncer.ini                            serve from PgBouncer's files
  DATABASE_URL=postgres://host/db pgpin          serve from the environment

Any setting can also come from a variable, such as PGPIN_POOL_SIZE=50 or PGPIN_TLS_CERT=server.crt.";

#[derive(Parser)]
#[command(name = "pgpin", version, about, after_help = EXAMPLES)]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    flags: serve::Flags,
}

#[derive(Args)]
struct Input {
    /// A pgpin.toml, a pgbouncer.ini, or the URL of a Postgres server. By default, DATABASE_URL
    #[arg(value_name = "FILE|URL", value_hint = ValueHint::FilePath)]
    source: Option<String>,
    /// Change a setting, such as pool_size=50 or timeouts.lease=10s. May be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Listen here instead: HOST:PORT, PORT or a socket directory. May be repeated
    #[arg(short, long, value_name = "ADDR", value_delimiter = ',')]
    listen: Vec<String>,
    /// Ask clients for no password
    #[arg(long)]
    trust: bool,
}

impl Input {
    fn load(self) -> Result<Config, Box<dyn std::error::Error>> {
        let overrides = Overrides {
            listen: Endpoint::parse_all(&self.listen).map_err(|message| format!("--listen: {message}"))?,
            trust: self.trust,
            settings: self.set.into_iter().map(Secret::from).collect(),
            environment: Environment::of_process()?,
        };
        let source = self.source.as_deref().map(Source::named).or_else(|| Source::implied(&overrides));
        let usage = || format!("name a file or a URL, or set DATABASE_URL\n\n{}", Arguments::command().render_help());
        Ok(Config::load(source.ok_or_else(usage)?, overrides)?)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Validate a configuration, and print where each value came from and the timeouts in order
    Check {
        #[command(flatten)]
        input: Input,
    },
    /// Inspect the live server, and say how to cure what is wrong
    Doctor {
        #[command(flatten)]
        input: Input,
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
    match arguments.command {
        None => Ok(serve::run(arguments.input.load()?, arguments.flags)),
        Some(Command::Check { input }) => check::run(&with_passwords(input.load()?)?),
        Some(Command::Doctor { input, flags }) => doctor::run(&with_passwords(input.load()?)?, flags),
        Some(Command::FenceSql) => print(include_str!("fence.sql")),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pgpin", &mut script);
            print(String::from_utf8(script)?)
        }
        Some(Command::Man) => {
            let mut page = Vec::new();
            clap_mangen::Man::new(Arguments::command()).render(&mut page)?;
            // The library refers to a page for each subcommand, and there is only this one.
            let as_typed = |page: String, name: String| {
                let name = name.replace('-', r"\-");
                page.replace(&format!(r"pgpin\-{name}(1)"), &format!("pgpin {name}"))
            };
            let names = Arguments::command().get_subcommands().map(|it| it.get_name().to_owned()).collect::<Vec<_>>();
            print(names.into_iter().chain(["help".into()]).fold(String::from_utf8(page)?, as_typed))
        }
    }
}

/// Runs each `password_command` as serving would, and fails if one does.
fn with_passwords(config: Config) -> Result<Config, Box<dyn std::error::Error>> {
    if config.commands.is_empty() {
        return Ok(config);
    }
    if let Some(user) = config.run_as.as_ref().filter(|_| nix::unistd::geteuid().is_root()) {
        serve::become_user(user)?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (outputs, errors) = runtime.block_on(password_command::run_all(&config, Messages::Shown));
    errors.into_iter().next().map_or(Ok(()), Err)?;
    Ok(config.refresh(&outputs, &[])?)
}

/// Writes to standard output. A reader that stops early, as `head` does, is no failure.
fn print(text: impl Display) -> Outcome {
    match write!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
