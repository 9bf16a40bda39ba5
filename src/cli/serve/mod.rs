//! The life of a serving process: its start, its signals and reloads, and its end.

mod ending;
mod log;
mod outputs;
mod ports;
mod process;
mod renewal;
mod running;
mod secrets;
mod signals;
mod upgrade;

use std::io;
use std::process::ExitCode;

use clap::{ArgAction, Args};
use tokio::runtime::{Builder, Runtime};

use self::log::Logger;
pub use self::process::become_user;
use self::process::{Output, Pidfile};
use self::running::Opened;
use self::secrets::Stamps;
use self::signals::Signals;
use self::upgrade::Program;
use crate::config::Config;
use crate::server::acceptor::{Listeners, Lobby, Predecessor, Rendezvous, Tls};

#[derive(Args)]
pub struct Flags {
    /// Take over the sockets and the clients of the pgpin that listens on the same address
    #[arg(short = 'R', long, alias = "reboot")]
    takeover: bool,
    /// On a reload, if this program's file has changed, start it to take over from this process
    #[arg(long)]
    upgrade_on_reload: bool,
    /// Started by the process that it is to replace
    #[arg(long, hide = true)]
    successor: bool,
    /// Run in the background
    #[arg(short, long)]
    daemon: bool,
    /// Become this Unix user
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Log nothing to standard error
    #[arg(short, long)]
    quiet: bool,
    /// Log more. May be repeated
    #[arg(short, long, action = ArgAction::Count)]
    verbose: u8,
}

impl Flags {
    fn asks_for_upgrade(&self) -> bool {
        self.takeover || self.successor
    }
}

pub fn run(config: Config, flags: Flags) -> ExitCode {
    match serve(config, flags) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("pgpin: {error}");
            ExitCode::FAILURE
        }
    }
}

/// All that is likely to fail comes before the move to the background, while an error can still be seen.
fn serve(config: Config, flags: Flags) -> io::Result<()> {
    Signals::hold()?;
    let open_files = process::raise_file_limit()?;
    if let Some(user) = flags.user.as_ref().or(config.run_as.as_ref()) {
        become_user(user)?;
    }
    let stamps = Stamps::take(&config);
    let logger = Logger::start(&config.log, &flags)?;
    let tls = Tls::load(&config.tls)?;
    let program = flags.upgrade_on_reload.then(Program::current).transpose()?;
    let replaces = flags.asks_for_upgrade() || Predecessor::is_stopping(&config);
    let found = if replaces { Predecessor::find(&config) } else { Ok(None) };
    let (predecessor, inherited) = found.map_err(|error| io::Error::other(format!("--takeover: {error}")))?.unzip();
    if flags.successor && predecessor.is_none() {
        return Err(io::Error::other("the config shares no listen address with the running process: restart it"));
    }
    let mut inherited = inherited.unwrap_or_default();
    let lobby = Lobby::inherit(&mut inherited);
    let rendezvous = Rendezvous::open(&config, &mut inherited);
    let listeners = Listeners::open(&config, inherited)?;
    config.pidfile.as_deref().map(Pidfile::check).transpose()?;
    if flags.successor {
        // It must not stay the child of a process that is about to exit, or its own exit would go unnoticed.
        process::daemonize(Output::Kept)?;
    } else if flags.daemon {
        if config.log.file.is_none() {
            tracing::warn!("there is no log file, so in the background nothing will be logged");
        }
        process::daemonize(Output::Closed)?;
    }

    let _log_writer = logger.write_in_background()?;
    let service = runtime()?;
    let opened =
        Opened { config, stamps, flags, logger, tls, listeners, rendezvous, lobby, predecessor, program, open_files };
    let result = service.block_on(running::run(opened));
    // A DNS lookup or a key derivation is no reason to stay.
    service.shutdown_background();
    result.inspect_err(|error| tracing::error!("stopping: {error}"))
}

fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().thread_name("pgpin-blocking").build()
}
