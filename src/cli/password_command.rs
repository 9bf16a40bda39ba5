//! Runs a `password_command`.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use futures_util::future::join_all;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::time::{sleep, timeout};

use crate::config::{CommandOutputs, Config, PasswordCommand, Secret};

/// Less than the time for which an old process waits for its successor to be ready.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// Postgres's limit on a password.
const MAX_OUTPUT_LEN: usize = 65_535;
const EXIT_POLL: Duration = Duration::from_millis(10);

/// Where a command's own messages go. They may hold a secret, so they never go to the log.
#[derive(Clone, Copy, PartialEq)]
pub enum Messages {
    Dropped,
    Shown,
}

/// Runs all the commands of `config` at once. One that fails keeps its last output, and its error is returned.
pub async fn run_all(config: &Config, messages: Messages) -> (CommandOutputs, Vec<String>) {
    let (mut outputs, mut errors) = (config.commands.clone(), Vec::new());
    let results = join_all(config.commands.keys().map(|command| run(command, messages))).await;
    for (output, result) in outputs.values_mut().zip(results) {
        match result {
            Ok(password) => *output = password,
            Err(error) => errors.push(error),
        }
    }
    (outputs, errors)
}

/// The error names the program, but neither its arguments nor its output. Dropping the future kills the command.
pub async fn run(command: &PasswordCommand, messages: Messages) -> Result<Secret, String> {
    let too_slow = || io::Error::other(format!("it did not finish within {} s", TIME_LIMIT.as_secs()));
    let result = timeout(TIME_LIMIT, output(command, messages)).await.unwrap_or_else(|_| Err(too_slow()));
    result.map_err(|error| format!("the password_command {} failed: {error}", command.program.display()))
}

async fn output(command: &PasswordCommand, messages: Messages) -> io::Result<Secret> {
    let mut process = Command::new(&command.program);
    process.args(command.arguments.iter().map(Secret::expose)).process_group(0);
    process.stdin(Stdio::null()).stdout(Stdio::piped());
    process.stderr(if messages == Messages::Shown { Stdio::inherit() } else { Stdio::null() });
    let mut child = KilledOnDrop(process.spawn()?);

    let mut stdout = child.0.stdout.take().expect("it is piped");
    fcntl(&stdout, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut bytes = Vec::new();
    // Its exit ends the output, as it may leave a caching agent behind that keeps the pipe open.
    let status = loop {
        let status = child.0.try_wait()?;
        match stdout.by_ref().take((MAX_OUTPUT_LEN + 1 - bytes.len()) as u64).read_to_end(&mut bytes) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ if bytes.len() > MAX_OUTPUT_LEN => {
                return Err(io::Error::other(format!("it printed more than {MAX_OUTPUT_LEN} bytes")));
            }
            _ => {}
        }
        match status {
            Some(status) => break status,
            None => sleep(EXIT_POLL).await,
        }
    };
    if !status.success() {
        let hint = if messages == Messages::Shown { "" } else { "; `pgpin check` shows its messages" };
        return Err(io::Error::other(format!("{status}{hint}")));
    }
    match str::from_utf8(&bytes).map(|text| text.trim_end_matches(['\r', '\n'])) {
        Ok(password) if !password.is_empty() && !password.contains(['\0', '\n']) => Ok(password.into()),
        _ => Err(io::Error::other("it did not print one line of UTF-8")),
    }
}

/// Kills the command's own children too, which are in its process group.
struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let _ = killpg(Pid::from_raw(self.0.id() as i32), Signal::SIGKILL);
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
}
