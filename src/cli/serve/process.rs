//! The process's dealings with the operating system: its user, its limits, its pidfile and its supervisor.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{self, User};
use sd_notify::NotifyState;

use crate::server::{Scope, Shared};

pub fn become_user(name: &str) -> io::Result<()> {
    let user = User::from_name(name)?.ok_or_else(|| io::Error::other(format!("there is no system user \"{name}\"")))?;
    if unistd::geteuid() == user.uid {
        return Ok(());
    }
    let switch = || -> io::Result<()> {
        #[cfg(not(target_vendor = "apple"))]
        unistd::initgroups(&CString::new(name)?, user.gid)?;
        unistd::setgid(user.gid)?;
        Ok(unistd::setuid(user.uid)?)
    };
    switch().map_err(|error| io::Error::other(format!("cannot become the user \"{name}\": {error}")))
}

/// Raises the soft limit on open files to the hard one, and returns it.
pub fn raise_file_limit() -> io::Result<u64> {
    /// The kernel refuses an infinite limit, and this is Linux's usual ceiling.
    const PLENTY: u64 = 1 << 20;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = hard.min(PLENTY).max(soft);
    Ok(setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted))
}

/// What becomes of standard output and standard error.
#[derive(PartialEq, Eq)]
pub enum Output {
    Kept,
    Closed,
}

/// Carries on in the background, in the same directory. Only the calling thread does, so start no other before.
pub fn daemonize(output: Output) -> io::Result<()> {
    #[cfg(target_vendor = "apple")]
    return Err(io::Error::other("--daemon is not available on this system"));
    #[cfg(not(target_vendor = "apple"))]
    return Ok(unistd::daemon(true, output == Output::Kept)?);
}

/// Removed when dropped, unless a successor has written its own pid there.
pub struct Pidfile(PathBuf);

impl Pidfile {
    /// Fails as [`write`](Self::write) would, and leaves what the file says alone.
    pub fn check(path: &Path) -> io::Result<()> {
        fs::OpenOptions::new().append(true).create(true).open(path).map(drop).map_err(|error| unwritable(path, error))
    }

    pub fn write(path: &Path) -> io::Result<Self> {
        fs::write(path, Self::text()).map(|()| Self(path.into())).map_err(|error| unwritable(path, error))
    }

    fn text() -> String {
        format!("{}\n", std::process::id())
    }
}

impl Drop for Pidfile {
    fn drop(&mut self) {
        if fs::read_to_string(&self.0).is_ok_and(|text| text == Self::text()) {
            let _ = fs::remove_file(&self.0);
        }
    }
}

fn unwritable(path: &Path, error: io::Error) -> io::Error {
    io::Error::other(format!("cannot write the pidfile {}: {error}", path.display()))
}

/// Tells systemd, if that started the process.
pub fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Under systemd's `WatchdogSec`, reports for as long as every worker answers. A successor's environment has the pid of
/// the unit's first process.
pub async fn feed_watchdog(shared: Arc<Shared>, is_successor: bool) {
    let inherited = || Some(Duration::from_micros(std::env::var("WATCHDOG_USEC").ok()?.parse().ok()?));
    let Some(limit) = (if is_successor { inherited() } else { sd_notify::watchdog_enabled() }) else { return };
    loop {
        shared.snapshot(Scope::Active).await;
        notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 3).await;
    }
}
