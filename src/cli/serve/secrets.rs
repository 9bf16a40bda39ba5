//! Keeps passwords and certificates current: it notices when their files change, and runs each `password_command` again.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::{error, warn};

use crate::cli::password_command::{self, Messages};
use crate::config::{CommandOutputs, Config, PasswordCommand, Secret};
use crate::net::Stamp;
use crate::server::Shared;

/// A changed file is read once it has stayed the same for this long, so that it is not read half-written.
const POLL: Duration = Duration::from_secs(1);
/// A third of the life of an RDS token, which is the shortest among the cloud providers'.
const RERUN: Duration = Duration::from_secs(300);
const RERUN_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Files that failed to load are read again this often, as the cause may lie elsewhere than in them.
const REREAD_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// However often Postgres refuses a password, its source rests this long between two tries.
const REST: Duration = Duration::from_secs(1);

/// Asks the server for [`Config::refresh`] with these new outputs. The reply says whether every change could be used.
pub struct Refresh {
    pub outputs: CommandOutputs,
    pub done: oneshot::Sender<bool>,
}

/// Postgres has refused a password. The reply comes once its source has been read again and is in effect.
pub struct Refusal {
    pub password: Option<Secret>,
    pub reply: Reply,
}

/// The error is that of a command.
type Reply = oneshot::Sender<Result<(), String>>;

pub struct SecretWatcher {
    shared: Arc<Shared>,
    refreshes: mpsc::Sender<Refresh>,
    /// The files as they were when they were last read, and as they were at the last poll.
    read: Stamps,
    polled: Stamps,
    /// When the last refresh was, if it left something out.
    failed_at: Option<Instant>,
    commands: BTreeMap<PasswordCommand, Schedule>,
    running: JoinSet<(PasswordCommand, Result<Secret, String>)>,
}

struct Schedule {
    due: Instant,
    /// When the last run in the background ended, and its error if it had one.
    last: Option<(Instant, Result<(), String>)>,
    /// `Some` while the command runs.
    waiting: Option<Vec<Reply>>,
}

impl SecretWatcher {
    /// `read` was taken when the configuration in effect was read.
    pub fn new(shared: Arc<Shared>, read: Stamps, refreshes: mpsc::Sender<Refresh>) -> Self {
        let (failed_at, commands, running) = Default::default();
        Self { shared, refreshes, polled: read.clone(), read, failed_at, commands, running }
    }

    pub async fn run(mut self, mut refusals: mpsc::UnboundedReceiver<Refusal>) {
        let mut ticks = interval(POLL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => self.poll().await,
                Some(refusal) = refusals.recv() => self.answer(refusal).await,
                Some(Ok((command, result))) = self.running.join_next() => self.finish(command, result).await,
            }
        }
    }

    async fn poll(&mut self) {
        let config = self.shared.config();
        self.commands.retain(|command, schedule| schedule.waiting.is_some() || config.commands.contains_key(command));
        for (command, output) in &config.commands {
            if self.schedule(command, output).due <= Instant::now() {
                self.start(command, output);
            }
        }
        let now = Stamps::take_aside(config).await;
        if std::mem::replace(&mut self.polled, now) == self.polled {
            self.refresh_if_changed(REREAD_AFTER_FAILURE).await;
        }
    }

    async fn answer(&mut self, Refusal { password, reply }: Refusal) {
        let config = self.shared.config();
        let Some((command, output)) = config.commands.iter().find(|(_, output)| Some(*output) == password.as_ref())
        else {
            self.polled = Stamps::take_aside(config).await;
            self.refresh_if_changed(REST).await;
            return drop(reply.send(Ok(())));
        };
        match self.schedule(command, output) {
            Schedule { last: Some((ended, result)), waiting: None, .. } if ended.elapsed() < REST => {
                drop(reply.send(result.clone()));
            }
            _ => self.start(command, output).push(reply),
        }
    }

    fn schedule(&mut self, command: &PasswordCommand, output: &Secret) -> &mut Schedule {
        let due = Instant::now() + pause_after(!output.expose().is_empty());
        self.commands.entry(command.clone()).or_insert(Schedule { due, last: None, waiting: None })
    }

    /// Runs a command, unless it is running. Returns those who wait for it.
    fn start(&mut self, command: &PasswordCommand, output: &Secret) -> &mut Vec<Reply> {
        if self.schedule(command, output).waiting.is_none() {
            let command = command.clone();
            self.running.spawn(async move {
                let result = password_command::run(&command, Messages::Dropped).await;
                (command, result)
            });
        }
        self.schedule(command, output).waiting.get_or_insert_default()
    }

    async fn finish(&mut self, command: PasswordCommand, result: Result<Secret, String>) {
        match &result {
            Ok(output) if self.shared.config().commands.get(&command).is_some_and(|known| known != output) => {
                self.refresh([(command.clone(), output.clone())].into()).await;
            }
            Ok(_) => {}
            Err(error) => warn!("{error}"),
        }
        let (now, result) = (Instant::now(), result.map(drop));
        let next =
            Schedule { due: now + pause_after(result.is_ok()), last: Some((now, result.clone())), waiting: None };
        for reply in self.commands.insert(command, next).and_then(|ended| ended.waiting).unwrap_or_default() {
            let _ = reply.send(result.clone());
        }
    }

    async fn refresh_if_changed(&mut self, pause_after_failure: Duration) {
        if self.polled != self.read || self.failed_at.is_some_and(|at| at.elapsed() >= pause_after_failure) {
            self.read = self.polled.clone();
            self.refresh(CommandOutputs::new()).await;
        }
    }

    async fn refresh(&mut self, outputs: CommandOutputs) {
        let (done, is_done) = oneshot::channel();
        let _ = self.refreshes.send(Refresh { outputs, done }).await;
        self.failed_at = (is_done.await != Ok(true)).then(Instant::now);
    }
}

fn pause_after(success: bool) -> Duration {
    if success { RERUN } else { RERUN_AFTER_FAILURE }
}

/// `config` with a new output of each of its commands, and whether all of them succeeded. One that fails is logged, and
/// tried again in the background.
pub async fn with_new_passwords(config: Config) -> (Config, bool) {
    if config.commands.is_empty() {
        return (config, true);
    }
    let (outputs, errors) = password_command::run_all(&config, Messages::Dropped).await;
    errors.iter().for_each(|error| error!("{error}"));
    match config.refresh(&outputs, &[]) {
        Ok(config) => (config, errors.is_empty()),
        Err(error) => {
            error!("the output of password_command cannot be used: {error}");
            (config, false)
        }
    }
}

/// `config` with these outputs and with its changed files, and the errors of those that had to be left out: one tenant's
/// bad file must not let the others' tokens expire. It blocks.
pub fn with_changes(
    config: &Config,
    outputs: CommandOutputs,
    check: impl Fn(&Config) -> io::Result<()>,
) -> (Config, Vec<io::Error>) {
    let attempt = |config: &Config, outputs: &CommandOutputs, files: &[PathBuf]| {
        let config = config.refresh(outputs, files).map_err(io::Error::other)?;
        check(&config).map(|()| config)
    };
    let (outputs, changed) = (config.commands.clone().into_iter().chain(outputs).collect(), config.changed_files());
    if let Ok(config) = attempt(config, &outputs, &changed) {
        return (config, Vec::new());
    }
    let (mut config, mut errors) = (config.clone(), Vec::new());
    for files in std::iter::once(&[][..]).chain(changed.chunks(1)) {
        match attempt(&config, if files.is_empty() { &outputs } else { &config.commands }, files) {
            Ok(next) => config = next,
            Err(error) => errors.push(error),
        }
    }
    (config, errors)
}

/// The version of each watched file.
#[derive(Clone, Default, PartialEq)]
pub struct Stamps(BTreeMap<PathBuf, Stamp>);

impl Stamps {
    /// The certificates towards Postgres are not among the files, as each new backend looks at those.
    pub fn take(config: &Config) -> Self {
        let tls = &config.tls;
        let certificates = [&tls.cert_file, &tls.key_file, &tls.ca_file, &tls.revocations.file].into_iter().flatten();
        Self(config.secret_files.keys().chain(certificates).map(|path| (path.clone(), Stamp::of(path))).collect())
    }

    /// The files may be on a network.
    async fn take_aside(config: Arc<Config>) -> Self {
        if config.secret_files.is_empty() && config.tls.cert_file.is_none() {
            return Self::default();
        }
        spawn_blocking(move || Self::take(&config)).await.unwrap_or_default()
    }
}
