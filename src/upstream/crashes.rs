//! Tells a crash of Postgres, which loses unlogged rows and asynchronous commits, from a clean restart.
//!
//! Recovery from a crash resets the server's statistics, with or without a new postmaster, and a clean restart keeps
//! them. Any role may read when they were last reset. A standby that takes over has a time of its own.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;

use super::facts::{Facts, ServerId};
use crate::config::Endpoint;

#[derive(Default)]
pub(super) struct Crashes {
    count: AtomicU64,
    /// The last reading, or with `load_balance_hosts` the last of each host.
    readings: Mutex<Vec<Reading>>,
}

pub(super) struct Reading {
    host: Endpoint,
    server: ServerId,
    stats_reset: Option<i64>,
    auxiliary_pid: Option<i32>,
    is_standby: bool,
    at: Instant,
}

impl Reading {
    pub fn new(host: &Endpoint, facts: &Facts) -> Self {
        let Facts { server, stats_reset, auxiliary_pid, is_standby, .. } = *facts;
        Self { host: host.clone(), server, stats_reset, auxiliary_pid, is_standby, at: Instant::now() }
    }

    /// Whether anything that was written at the time of `earlier` may be gone.
    fn shows_loss_since(&self, earlier: &Self) -> bool {
        let is_same_data = self.stats_reset.is_some() && self.host == earlier.host;
        !earlier.is_standby
            && (self.stats_reset != earlier.stats_reset || (self.server != earlier.server && !is_same_data))
    }
}

impl Crashes {
    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub fn stats_resets(&self) -> Vec<i64> {
        self.readings.lock().iter().filter_map(|reading| reading.stats_reset).collect()
    }

    /// `alive_since` is when the backend that gave the reading started, if that is known. No process outlives a crash,
    /// so an old one tells that the statistics were reset by hand. Returns whether there was a crash.
    pub fn note(&self, reading: Reading, alive_since: Option<Instant>, is_balanced: bool) -> bool {
        let mut readings = self.readings.lock();
        let earlier = readings.iter().position(|earlier| !is_balanced || earlier.host == reading.host);
        let has_crashed = earlier.map(|index| readings.swap_remove(index)).is_some_and(|earlier| {
            let has_old_process = alive_since.is_some_and(|since| since <= earlier.at)
                || (reading.auxiliary_pid.is_some() && reading.auxiliary_pid == earlier.auxiliary_pid);
            let has_survived = earlier.server == reading.server && has_old_process;
            reading.shows_loss_since(&earlier) && !has_survived
        });
        readings.push(reading);
        self.count.fetch_add(u64::from(has_crashed), SeqCst);
        has_crashed
    }
}
