//! Where the log's lines go. A pipe that nobody reads, or a disk that hangs, loses lines and holds up no client.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The most that waits to be written. Lines beyond it are dropped.
const MAX_BACKLOG: usize = 4 << 20;
/// How long the last lines may delay the exit.
const EXIT_WAIT: Duration = Duration::from_secs(1);

pub struct Outputs {
    stderr: bool,
    file: ArcSwap<Option<File>>,
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    has_writer: bool,
    is_being_written: bool,
    lines: Vec<u8>,
    dropped: u64,
}

/// The thread that writes. Dropping it waits for the lines that are left.
pub struct Background(Arc<Outputs>);

impl Outputs {
    pub fn new(stderr: bool, file: Option<File>) -> Self {
        Self { stderr, file: ArcSwap::from_pointee(file), backlog: Mutex::default(), changed: Condvar::new() }
    }

    pub fn set_file(&self, file: Option<File>) {
        self.file.store(Arc::new(file));
    }

    /// A full disk or a closed pipe loses lines, and nothing else. Each is one write, so that those of an old process
    /// and a new one do not mix.
    fn write_now(&self, lines: &[u8]) {
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            if self.stderr {
                let _ = io::stderr().write_all(line);
            }
            if let Some(mut file) = Option::as_ref(&self.file.load()) {
                let _ = file.write_all(line);
            }
        }
    }

    fn keep_writing(&self) {
        let mut backlog = self.backlog.lock();
        loop {
            self.changed.wait_while(&mut backlog, |backlog| backlog.lines.is_empty());
            let (lines, dropped) = (std::mem::take(&mut backlog.lines), std::mem::take(&mut backlog.dropped));
            backlog.is_being_written = true;
            MutexGuard::unlocked(&mut backlog, || {
                if dropped > 0 {
                    tracing::warn!(lines = dropped, "the log was not taking lines, so some were dropped");
                }
                self.write_now(&lines);
            });
            backlog.is_being_written = false;
            self.changed.notify_all();
        }
    }
}

impl Write for &Outputs {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut backlog = self.backlog.lock();
        if !backlog.has_writer {
            self.write_now(line);
        } else if backlog.lines.len() < MAX_BACKLOG {
            backlog.lines.extend_from_slice(line);
            self.changed.notify_all();
        } else {
            backlog.dropped += 1;
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Background {
    pub fn start(outputs: &Arc<Outputs>) -> io::Result<Self> {
        let writer = Arc::clone(outputs);
        std::thread::Builder::new().name("pgpin-log".into()).spawn(move || writer.keep_writing())?;
        outputs.backlog.lock().has_writer = true;
        Ok(Self(Arc::clone(outputs)))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let is_pending = |backlog: &mut Backlog| backlog.is_being_written || !backlog.lines.is_empty();
        self.0.changed.wait_while_for(&mut self.0.backlog.lock(), is_pending, EXIT_WAIT);
    }
}
