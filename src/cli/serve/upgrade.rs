//! Starts the process's own successor, which is how both come to be in one unit of a service manager.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

/// The file that this process was started from.
pub struct Program {
    path: PathBuf,
    version: Version,
}

/// Changes when the file is replaced, written or touched.
type Version = (u64, u64, i64, i64);

impl Program {
    /// By the path that was typed, if one was: it may be a link that comes to point elsewhere.
    pub fn current() -> io::Result<Self> {
        let typed = env::args_os().next().map(PathBuf::from).filter(|path| path.components().count() > 1);
        let path = typed.map_or_else(env::current_exe, Ok)?;
        Ok(Self { version: version_of(&path)?, path })
    }

    pub fn has_changed(&self) -> bool {
        version_of(&self.path).is_ok_and(|version| version != self.version)
    }

    /// Returns once the successor has read its config and has the sockets.
    pub async fn start_successor(&self) -> io::Result<()> {
        let (mut command, flag) = (Command::new(&self.path), OsString::from("--successor"));
        command.arg(&flag).args(env::args_os().skip(1).filter(|argument| *argument != flag)).stdin(Stdio::null());
        let status = tokio::task::spawn_blocking(move || command.status()).await??;
        status.success().then_some(()).ok_or_else(|| io::Error::other(format!("it ended with {status}")))
    }
}

fn version_of(path: &Path) -> io::Result<Version> {
    fs::metadata(path).map(|file| (file.dev(), file.ino(), file.mtime(), file.mtime_nsec()))
}
