//! The pace of a cleanup: when what a departed client left running is cancelled, and when the backend is given up.

use std::time::{Duration, Instant};

use crate::session::{self, Backend};

/// A cleanup that takes longer ends the backend.
const LIMIT: Duration = Duration::from_secs(5);
/// How long a statement gets to end by itself, and how often a cancel is repeated, as one can miss.
const FIRST_CANCEL: Duration = Duration::from_millis(5);
const NEXT_CANCEL: Duration = Duration::from_millis(50);
/// How long a pipeline that must not be cancelled gets to end by itself.
const PIPELINE_GRACE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct Cleanup {
    since: Instant,
    /// The client said goodbye, so what it sent before that runs to its end.
    is_polite: bool,
    cancel_at: Instant,
    has_started: bool,
    /// What the core last said, if nothing has happened since.
    progress: Option<session::Cleanup>,
}

pub enum Step {
    Clean { is_first: bool },
    Cancel,
    Done,
    Fail(&'static str),
    Wait(Option<Instant>),
}

impl Cleanup {
    pub fn after_client(is_polite: bool, now: Instant) -> Self {
        Self { since: now, is_polite, cancel_at: now + FIRST_CANCEL, has_started: false, progress: None }
    }

    /// For a backend that has no client, and is being asked whether it holds anything.
    pub fn after_recheck(now: Instant) -> Self {
        Self { has_started: true, progress: Some(session::Cleanup::Waiting), ..Self::after_client(false, now) }
    }

    pub fn set_progress(&mut self, progress: Option<session::Cleanup>) {
        self.progress = progress;
    }

    /// `can_send`: the server has taken all that it was sent, and no cancel is on its way.
    pub fn next_step(&mut self, core: &Backend, can_send: bool, now: Instant) -> Step {
        let is_finishing = self.is_polite && core.may_have_committed();
        if is_finishing {
            self.since = now;
        }
        match self.progress {
            Some(session::Cleanup::Done) => Step::Done,
            Some(session::Cleanup::Failed) => Step::Fail("its client left it in a state that cannot be undone"),
            _ if now >= self.since + LIMIT => Step::Fail("its cleanup took more than 5s"),
            _ if !can_send => Step::Wait(None),
            None => Step::Clean { is_first: !std::mem::replace(&mut self.has_started, true) },
            Some(session::Cleanup::Waiting) => Step::Wait(None),
            Some(session::Cleanup::Running) if is_finishing => Step::Wait(None),
            Some(session::Cleanup::Running) if now < self.cancel_at => Step::Wait(Some(self.cancel_at)),
            Some(session::Cleanup::Running) if core.has_pipelined_writes() => match self.since + PIPELINE_GRACE {
                due if now < due => Step::Wait(Some(due)),
                _ => Step::Fail("its client left writes behind a statement that still runs"),
            },
            Some(session::Cleanup::Running) => {
                self.cancel_at = now + NEXT_CANCEL;
                Step::Cancel
            }
        }
    }
}
