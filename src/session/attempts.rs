//! What pgpin's own statements on a backend are for, and how often they may be tried.

/// A cancel, or a client's own short `statement_timeout`, can hit pgpin's statements, so they get a few tries.
const MAX_TRIES: u8 = 3;

#[derive(Debug, Default)]
pub(super) struct Attempts {
    repair: Repair,
    /// In a row.
    failures: u8,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Repair {
    #[default]
    Other,
    Preamble {
        begins: bool,
    },
    Timers,
}

impl Attempts {
    pub fn begin(&mut self, repair: Repair) {
        self.repair = repair;
    }

    /// That of the statements that are under way.
    pub fn repair(&self) -> Repair {
        self.repair
    }

    /// They have failed. Returns whether they may be tried again.
    pub fn may_retry(&mut self) -> bool {
        self.failures += 1;
        self.failures < MAX_TRIES
    }

    pub fn note_success(&mut self) {
        self.failures = 0;
    }
}
