//! Polling with deadlines that hold on a loaded machine.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long a test waits for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Waits until `check` is true, or panics after [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, check: impl FnMut() -> bool) {
    assert!(holds_within(PATIENCE, check), "timed out waiting for: {what}");
}

/// Waits until `read` gives `wanted`, or panics after [`PATIENCE`] with what it gave last.
#[track_caller]
pub fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(what: &str, wanted: U, mut read: impl FnMut() -> T) {
    let mut last = None;
    let held = holds_within(PATIENCE, || *last.insert(read()) == wanted);
    assert!(held, "{what}: wanted {wanted:?}, last saw {:?}", last.unwrap());
}

/// Whether `check` becomes true within `limit`.
pub fn holds_within(limit: Duration, mut check: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    let mut pause = Duration::from_millis(2);
    loop {
        if check() {
            return true;
        }
        if Instant::now() >= deadline {
            return false;
        }
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(40));
    }
}
