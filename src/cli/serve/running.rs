//! The server while it runs. It obeys signals, the console and a successor, until it may exit.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use nix::sys::signal::Signal;
use sd_notify::NotifyState;
use socket2::Socket;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;
use tracing::{error, info, warn};

use super::ending::Ending;
use super::log::Logger;
use super::ports::Ports;
use super::process::{self, Pidfile, notify};
use super::renewal::ConfigRenewer;
use super::secrets::{Refresh, SecretWatcher, Stamps, with_changes, with_new_passwords};
use super::signals::Signals;
use super::upgrade::Program;
use super::{Flags, runtime};
use crate::admin::{Admin, ProcessCommand, Shutdown};
use crate::config::{self, ClientTls, Config, Listen};
use crate::net::{Address, KeyMismatch};
use crate::server::acceptor::{
    Acceptor, Console, ConsoleLogin, Listeners, Lobby, LobbyAddress, Predecessor, Standing, StopSign, Successor, Tls,
    hand_over,
};
use crate::server::{CancelKey, Engine, Shared, watchdog};

/// See [`Ending::run`]. It is longer when the process is replaced, as nobody is then waiting for it to go.
const GRACE: Duration = Duration::from_millis(100);
const TAKEOVER_GRACE: Duration = Duration::from_millis(500);
/// The longest that logins wait for the old process to close its free backends.
const RELEASE_WAIT: Duration = Duration::from_secs(2);

/// What the process has before it has threads.
pub struct Opened {
    pub config: Config,
    pub stamps: Stamps,
    pub flags: Flags,
    pub logger: Logger,
    pub tls: Option<Tls>,
    pub listeners: Listeners,
    pub rendezvous: Vec<Socket>,
    pub lobby: Option<[Socket; 2]>,
    pub predecessor: Option<Predecessor>,
    /// With `--upgrade-on-reload`.
    pub program: Option<Program>,
    pub open_files: u64,
}

pub async fn run(mut opened: Opened) -> io::Result<()> {
    // First, or a password_command would inherit the blocked signals.
    let mut signals = Signals::listen()?;
    let has_passwords;
    (opened.config, has_passwords) = with_new_passwords(opened.config).await;
    if !has_passwords && opened.predecessor.is_some() && opened.flags.asks_for_upgrade() {
        return Err(io::Error::other("a password_command has failed, so the old process carries on"));
    }
    let (refresher, mut refreshes) = mpsc::channel(1);
    let (mut server, mut requests, mut exits) = Server::start(opened, refresher)?;
    let result = loop {
        tokio::select! {
            signal = signals.next() => server.obey_signal(signal).await,
            Some(request) = requests.recv() => server.obey_console(request).await,
            Some(refresh) = refreshes.recv() => server.refresh(refresh).await,
            Some(successor) = server.ports.successor() => server.hand_over_to(successor).await,
            () = server.successor_stops.notified() => server.follow_successor(),
            Some(_) = OptionFuture::from(server.ending.as_mut().map(|(_, task)| task)) => break Ok(()),
            _ = exits.recv() => break Err(io::Error::other("a worker or the watchdog has failed")),
        }
    };
    if server.ports.claimant().await.is_some() {
        server.ports.hand_over().await;
    }
    server.ports.close(|_| true).await;
    result.inspect(|()| info!("stopped"))
}

struct Server {
    shared: Arc<Shared>,
    acceptor: Arc<Acceptor>,
    /// Some of its settings stay in effect until the process ends.
    first_config: Arc<Config>,
    flags: Flags,
    logger: Logger,
    ports: Ports,
    ending: Option<(Ending, JoinHandle<()>)>,
    was_told_to_stop: bool,
    stop_sign: Option<StopSign>,
    successor_stops: Arc<Notify>,
    program: Option<Program>,
    /// It has started a successor, which speaks for the same systemd unit.
    has_heir: bool,
    watchdog_feeder: JoinHandle<()>,
    _pidfile: Option<Pidfile>,
}

impl Server {
    fn start(
        opened: Opened,
        refresher: mpsc::Sender<Refresh>,
    ) -> io::Result<(Self, mpsc::Receiver<ProcessCommand>, mpsc::UnboundedReceiver<()>)> {
        let Opened {
            config,
            stamps,
            flags,
            logger,
            tls,
            listeners,
            rendezvous,
            lobby,
            predecessor,
            program,
            open_files,
        } = opened;
        let config = Arc::new(config);
        let (shared, engines) = Shared::new(config.clone(), Handle::current());
        check_server_tls(&shared, &config)?;
        let (exit_signal, exits) = mpsc::unbounded_channel();
        let runtimes =
            engines.into_iter().enumerate().map(|(index, engine)| start_worker(index, engine, exit_signal.clone()));
        let runtimes = runtimes.collect::<io::Result<_>>()?;
        let watchdog = tokio::spawn(watchdog::run(shared.clone()));
        tokio::spawn(async move { watchdog.await.map_err(|_| exit_signal.send(())) });
        let watchdog_feeder = tokio::spawn(process::feed_watchdog(shared.clone(), flags.successor));

        let (admin, requests) = Admin::new(shared.clone());
        let acceptor = Acceptor::new(
            shared.clone(),
            tls,
            runtimes,
            Box::new(ConsoleDispatcher(admin.clone(), Handle::current())),
            open_files,
        );
        admin.attend(&acceptor);
        if flags.asks_for_upgrade() {
            acceptor.predecessors().note_upgrade();
        }
        let (refused, refusals) = mpsc::unbounded_channel();
        shared.upstreams().set_renewer(Box::new(ConfigRenewer::new(&shared, &acceptor, refused)));
        tokio::spawn(SecretWatcher::new(shared.clone(), stamps, refresher).run(refusals));
        let release_wait = if lobby.is_some() { RELEASE_WAIT } else { Duration::ZERO };
        let ports = Ports::serve(listeners, rendezvous, Lobby::new(lobby)?, &acceptor, admin)?;
        let _pidfile = config.pidfile.as_deref().map(Pidfile::write).transpose()?;
        notify(&[NotifyState::MainPid(std::process::id()), NotifyState::Ready]);
        match predecessor.map(Predecessor::confirm_takeover).transpose()? {
            Some(Some(relay)) => {
                acceptor.predecessors().add(relay);
                info!("took over the sockets of the old process");
            }
            Some(None) => warn!("the old process has ended during the takeover"),
            None => {}
        }
        let opener = acceptor.clone();
        match release_wait {
            Duration::ZERO => acceptor.open(),
            wait => drop(tokio::spawn(tokio::time::sleep(wait).map(move |()| opener.open()))),
        }

        config.notes.iter().for_each(|note| warn!("{note}"));
        if acceptor.room() < config.limits.clients as u64 {
            let (room, clients) = (acceptor.room(), config.limits.clients);
            info!("the limit of {open_files} open files leaves room for {room} connections, not for {clients} clients");
        }
        info!(version = env!("CARGO_PKG_VERSION"), pid = std::process::id(), threads = config.threads, "ready");

        let server = Self {
            shared,
            acceptor,
            first_config: config,
            flags,
            logger,
            ports,
            ending: None,
            was_told_to_stop: false,
            stop_sign: None,
            successor_stops: Arc::default(),
            program,
            has_heir: false,
            watchdog_feeder,
            _pidfile,
        };
        Ok((server, requests, exits))
    }

    async fn obey_signal(&mut self, signal: Signal) {
        match signal {
            Signal::SIGHUP => drop(self.reload().await),
            Signal::SIGUSR1 | Signal::SIGUSR2 if self.ending.is_some() => {
                info!("got {signal} while shutting down, ignoring it");
            }
            Signal::SIGUSR1 | Signal::SIGUSR2 => {
                let pause = signal == Signal::SIGUSR1;
                info!("got {signal}: {} all databases", if pause { "pausing" } else { "resuming" });
                self.shared.set_paused(None, pause);
            }
            _ => {
                let is_urgent = std::mem::replace(&mut self.was_told_to_stop, true) || signal == Signal::SIGQUIT;
                info!(
                    "got {signal}: {}",
                    if is_urgent { "exiting now" } else { "draining; a second one exits at once" }
                );
                // On a shared port, the other instances must get the new connections.
                if is_urgent || self.first_config.listen.reuse_port {
                    return self.stop(if is_urgent { Ending::Now } else { Ending::Drain }, GRACE, Some(|_| true)).await;
                }
                if !self.shared.is_replaced() {
                    let config = self.first_config.clone();
                    self.stop_sign = tokio::task::spawn_blocking(move || StopSign::raise(&config)).await.ok();
                    self.acceptor.take_only_cancels();
                }
                self.stop(Ending::Drain, GRACE, None).await;
            }
        }
    }

    async fn obey_console(&mut self, request: ProcessCommand) {
        let ending = match request {
            ProcessCommand::Reload(reply) => return drop(reply.send(self.reload().await)),
            ProcessCommand::Set { name, value, reply } => {
                return drop(reply.send(self.set(name, value).await.map_err(|error| error.to_string())));
            }
            ProcessCommand::Shutdown(Shutdown::Now) => Ending::Now,
            ProcessCommand::Shutdown(Shutdown::WaitForServers) => Ending::Drain,
            ProcessCommand::Shutdown(Shutdown::WaitForClients) => Ending::WaitForClients,
        };
        info!(?ending, "shutting down, as the console asks");
        // Whoever asked may want to watch, so the Unix sockets stay open for the console.
        self.stop(ending, Duration::ZERO, Some(|address| address.port().is_some())).await;
    }

    async fn hand_over_to(&mut self, (successor, lobby): (Successor, LobbyAddress)) {
        info!("a new process has taken over the sockets: clients move to it as soon as they hold nothing");
        self.shared.note_replaced();
        self.ports.hand_over().await;
        self.stop_sign = None;
        if self.has_heir {
            self.watchdog_feeder.abort();
        }
        tokio::spawn(hand_over(self.acceptor.clone(), successor, lobby, self.successor_stops.clone()));
        self.acceptor.predecessors().announce(Standing::Replaced);
        self.begin(Ending::HandOver, TAKEOVER_GRACE);
    }

    fn follow_successor(&mut self) {
        info!("the new process is stopping, and so this one drains");
        self.begin(Ending::Drain, GRACE);
    }

    /// Closes the listeners that `closing` chooses. With `None` they stay, and can still be taken over.
    async fn stop(&mut self, ending: Ending, grace: Duration, closing: Option<fn(&Address) -> bool>) {
        if let Some(successor) = self.ports.claimant().await {
            self.hand_over_to(successor).await;
        }
        if let Some(closing) = closing {
            self.ports.close(closing).await;
        }
        // After a takeover, the service goes on.
        if !self.shared.is_replaced() {
            notify(&[NotifyState::Stopping]);
            if ending >= Ending::Drain {
                self.acceptor.predecessors().announce(Standing::Stopping);
            }
        }
        self.begin(ending, grace);
    }

    fn begin(&mut self, ending: Ending, grace: Duration) {
        if self.ending.as_ref().is_none_or(|(begun, _)| *begun < ending) {
            let task = tokio::spawn(ending.run(self.shared.clone(), self.acceptor.clone(), grace));
            self.ending.replace((ending, task)).inspect(|(_, more_patient)| more_patient.abort());
        }
    }

    /// `SET` gives a certificate and its key one at a time, so the old pair serves until the new one is whole.
    async fn set(&self, name: String, value: String) -> io::Result<()> {
        let old = self.shared.config();
        let (before, config) = (old.tls.clone(), read_aside(move || old.set(&name, &value)).await?);
        let ClientTls { cert_file, key_file, .. } = config.tls.clone();
        let changes_only_the_pair = config.tls != before && config.tls == ClientTls { cert_file, key_file, ..before };
        match Tls::load(&config.tls) {
            Err(error) if changes_only_the_pair && error.get_ref().is_some_and(|it| it.is::<KeyMismatch>()) => {
                warn!("{error}, so the old certificate stays until the two match");
                self.apply_with(config, self.acceptor.current_tls())
            }
            tls => self.apply_with(config, tls?),
        }
    }

    async fn refresh(&self, Refresh { outputs, done }: Refresh) {
        let shared = self.shared.clone();
        let read = move || with_changes(&shared.config(), outputs, |config| check_server_tls(&shared, config));
        let Ok((config, mut errors)) = tokio::task::spawn_blocking(read).await else { return };
        let tls = Tls::load_over(&config.tls, self.acceptor.current_tls(), &mut errors).unwrap_or_else(|error| {
            errors.push(error);
            self.acceptor.current_tls()
        });
        self.acceptor.reload(Arc::new(config), tls);
        let _ = done.send(errors.is_empty());
        if errors.is_empty() {
            info!("took up a changed password, user list or certificate");
        }
        for error in errors {
            error!("a password, user list or certificate has changed, but the old one stays: {error}");
        }
    }

    async fn reload(&mut self) -> Result<(), String> {
        let is_supervised = self.ending.is_none();
        if let (true, Ok(now)) = (is_supervised, NotifyState::monotonic_usec_now()) {
            notify(&[NotifyState::Reloading, now]);
        }
        // A rotated log is reopened even if the config is bad.
        let _ = Logger::open(&self.shared.config().log).map(|file| self.logger.write_to(file));
        let result = match self.program.as_ref().filter(|program| is_supervised && program.has_changed()) {
            Some(program) => {
                info!("the program has changed: starting it to take over");
                let started = program.start_successor().await;
                self.await_heir(started)
                    .await
                    .inspect_err(|error| error!("the new program did not start, so this one carries on: {error}"))
            }
            None => self.reload_config().await,
        };
        if is_supervised {
            notify(&[NotifyState::Ready]);
        }
        result.map_err(|error| error.to_string())
    }

    /// A successor goes into the background once it has the sockets, and may still fail after that.
    async fn await_heir(&mut self, started: io::Result<()>) -> io::Result<()> {
        started?;
        let heir =
            self.ports.outcome_of_claim().await.ok_or_else(|| io::Error::other("it ended before it was ready"))?;
        self.has_heir = true;
        self.hand_over_to(heir).await;
        Ok(())
    }

    async fn reload_config(&self) -> io::Result<()> {
        let old = self.shared.config();
        let result = match read_aside(move || old.reload()).await {
            Ok(config) => self.apply(with_new_passwords(config).await.0),
            Err(error) => Err(error),
        };
        match &result {
            Ok(()) => {
                self.shared.config().notes.iter().for_each(|note| warn!("{note}"));
                info!("reloaded the configuration");
            }
            Err(error) => error!("the reload failed, so the old configuration stays in effect: {error}"),
        }
        result
    }

    fn apply(&self, config: Config) -> io::Result<()> {
        let tls = Tls::load(&config.tls)?;
        self.apply_with(config, tls)
    }

    /// All of it, or nothing.
    fn apply_with(&self, config: Config, tls: Option<Tls>) -> io::Result<()> {
        let config = Arc::new(config);
        check_server_tls(&self.shared, &config)?;
        let log_file = Logger::open(&config.log)?;
        self.acceptor.reload(config.clone(), tls);
        self.logger.write_to(log_file);
        self.logger.set_level(&config.log, &self.flags);
        for setting in needing_restart(&self.first_config, &config) {
            warn!("the change to {setting} needs a new process: start one with --takeover");
        }
        Ok(())
    }
}

/// A large user list must not hold up the dials and the watchdog, which share this thread.
async fn read_aside(read: impl FnOnce() -> Result<Config, config::Error> + Send + 'static) -> io::Result<Config> {
    tokio::task::spawn_blocking(read).await?.map_err(io::Error::other)
}

fn needing_restart(old: &Config, new: &Config) -> impl Iterator<Item = &'static str> {
    let sockets = |config: &Config| Listen { proxy_protocol_from: Vec::new(), ..config.listen.clone() };
    let changes = [
        ("the listening sockets", sockets(old) != sockets(new)),
        ("http_listen", old.http_listen != new.http_listen),
        ("threads", old.threads != new.threads),
        ("the log's format", old.log.format != new.log.format),
        ("pidfile", old.pidfile != new.pidfile),
        ("the Unix user", old.run_as != new.run_as),
    ];
    changes.into_iter().filter_map(|(setting, changed)| changed.then_some(setting))
}

fn check_server_tls(shared: &Shared, config: &Config) -> io::Result<()> {
    let mut urls = config.databases.values().flat_map(|database| database.urls());
    urls.try_for_each(|url| shared.upstreams().check(url)).map_err(io::Error::other)
}

/// A worker without its engine would take clients and never answer them, so its end is the end of the process.
fn start_worker(index: usize, engine: Engine, exit_signal: mpsc::UnboundedSender<()>) -> io::Result<Handle> {
    let runtime = runtime()?;
    let (handle, engine) = (runtime.handle().clone(), runtime.spawn(engine.run()));
    std::thread::Builder::new().name(format!("pgpin-worker-{index}")).spawn(move || {
        let _ = runtime.block_on(engine);
        let _ = exit_signal.send(());
    })?;
    Ok(handle)
}

/// Takes console clients from the workers to the service runtime.
struct ConsoleDispatcher(Arc<Admin>, Handle);

impl Console for ConsoleDispatcher {
    fn admit(&self, login: ConsoleLogin) {
        self.1.spawn(self.0.clone().console(login));
    }

    fn cancel(&self, key: &CancelKey) -> bool {
        self.0.cancel(key)
    }
}
