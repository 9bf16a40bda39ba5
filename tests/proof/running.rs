//! Tells a test's threads when to stop.

use std::sync::atomic::{AtomicBool, Ordering};

pub struct Running(AtomicBool);

impl Running {
    pub fn new() -> Self {
        Self(AtomicBool::new(true))
    }

    pub fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// The threads then stop even if the test panics, so that their scope can end.
    pub fn until_dropped(&self) -> Curtain<'_> {
        Curtain(self)
    }
}

pub struct Curtain<'a>(&'a Running);

impl Drop for Curtain<'_> {
    fn drop(&mut self) {
        self.0.0.store(false, Ordering::Relaxed);
    }
}
