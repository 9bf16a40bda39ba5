//! Child processes that cannot outlive the test process, even when that is killed.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid, User};

use super::wait::{PATIENCE, holds_within};

/// A running program whose output goes to a file. The file's end is shown if the test fails.
pub struct Process {
    child: Child,
    name: String,
    log: PathBuf,
    last_resort: Signal,
    /// `None` once the child has been reaped, as its pid may then be reused.
    undertaker: Option<Undertaker>,
}

impl Process {
    /// Starts `command`, appending its output to `log`. It gets `last_resort` when dropped, or when this process ends.
    pub fn spawn(command: &mut Command, log: &Path, last_resort: Signal) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let output = File::options().create(true).append(true).open(log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {name} (scripts/test installs it): {error}"));
        let script = format!(r#"kill -{} "$1"; kill -CONT "$1""#, last_resort as i32);
        let undertaker = Some(Undertaker::new(&script, child.id().to_string().as_ref()));
        Self { child, name, log: log.to_owned(), last_resort, undertaker }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Does nothing if the process is known to have ended.
    pub fn signal(&self, signal: Signal) {
        if self.undertaker.is_some() {
            kill(Pid::from_raw(self.pid()), signal).unwrap();
        }
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap()?;
        self.dismiss_undertaker();
        Some(status)
    }

    /// Waits for it to end by itself.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        self.wait_within(PATIENCE * 3)
    }

    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> ExitStatus {
        assert!(holds_within(limit, || self.status().is_some()), "{} did not exit", self.name);
        self.status().unwrap()
    }

    /// Ends it now, frozen or not.
    pub fn end(&mut self) {
        self.signal(self.last_resort);
        self.signal(Signal::SIGCONT);
        self.child.wait().unwrap();
        self.dismiss_undertaker();
    }

    /// Waits until it accepts connections on `port`.
    #[track_caller]
    pub fn wait_for_port(&mut self, port: u16) {
        self.wait_until_ready(|| TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
    }

    /// For pgpin. Its first port takes connections before the others are bound, but it closes one only once it serves.
    #[track_caller]
    pub fn wait_until_serving(&mut self, port: u16) {
        let knock = || {
            let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
            stream.set_read_timeout(Some(Duration::from_secs(1)))?;
            stream.shutdown(Shutdown::Write)?;
            stream.read_to_end(&mut Vec::new())
        };
        self.wait_until_ready(|| knock().is_ok());
    }

    /// Waits until `is_ready`, and panics if the process ends first.
    #[track_caller]
    pub fn wait_until_ready(&mut self, mut is_ready: impl FnMut() -> bool) {
        let in_time = holds_within(PATIENCE * 3, || self.status().is_some() || is_ready());
        let status = self.status();
        assert!(in_time && status.is_none(), "{} did not start ({status:?}):\n{}", self.name, self.log_tail());
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// A size in KiB from `/proc/PID/status`, such as `VmRSS` or `VmHWM`.
    pub fn memory_kib(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
        line.trim().trim_end_matches(" kB").parse().unwrap()
    }

    fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(40)..].join("\n")
    }

    fn dismiss_undertaker(&mut self) {
        if let Some(undertaker) = self.undertaker.take() {
            undertaker.dismiss();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
        if thread::panicking() {
            eprintln!("--- the last lines from {} ---\n{}\n---", self.name, self.log_tail());
        }
    }
}

/// A shell that runs a script once this process has ended: it waits on a pipe, which the kernel then closes.
pub struct Undertaker(Child);

impl Undertaker {
    /// `argument` is the script's `$1`.
    pub fn new(script: &str, argument: &OsStr) -> Self {
        let mut shell = Command::new("sh");
        shell.arg("-c").arg(format!("read -r _ && exit; {script}")).arg("undertaker").arg(argument);
        // A group of its own keeps it clear of the Ctrl-C that ends the tests.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self(shell.spawn().unwrap())
    }

    fn dismiss(mut self) {
        let _ = self.0.stdin.take().unwrap().write_all(b"\n");
        self.0.wait().unwrap();
    }
}

/// Runs `command` to its end and returns its standard output. Panics, with all its output, if it fails.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{name} failed ({}):\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// A command that does not run as root, which Postgres and PgBouncer refuse.
pub fn unprivileged(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir("/");
    if let Some(user) = stand_in_for_root() {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

/// Gives `path` to the user that [`unprivileged`] commands run as.
pub fn hand_over(path: &Path) {
    if let Some(user) = stand_in_for_root() {
        chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).unwrap();
    }
}

fn stand_in_for_root() -> Option<User> {
    Uid::effective().is_root().then(|| User::from_name("nobody").unwrap().expect("a user named nobody"))
}
