//! Bounds the connections that have not logged in: in number, and in time.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Sleep;

use crate::config::Limit;
use crate::wire::{PgError, SqlState};

/// When the gate is full, a login that has taken this long gives way to a newcomer. Silent connections then cannot
/// lock real clients out, while a burst of real clients cannot stop each other from finishing.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Gate(Mutex<Inside>);

#[derive(Default)]
struct Inside {
    next: u64,
    /// Oldest first. Dropping a sender ends that login.
    logins: BTreeMap<u64, (Instant, oneshot::Sender<()>)>,
}

impl Gate {
    pub fn enter(&self, limit: usize, now: Instant) -> Option<Pass<'_>> {
        let mut inside = self.0.lock();
        if inside.logins.len() >= limit {
            inside
                .logins
                .first_entry()
                .filter(|oldest| now.saturating_duration_since(oldest.get().0) >= GRACE)?
                .remove();
        }
        let (number, (sender, displaced)) = (inside.next, oneshot::channel());
        inside.next += 1;
        inside.logins.insert(number, (now, sender));
        Some(Pass { gate: self, number, displaced })
    }

    pub fn count(&self) -> usize {
        self.0.lock().logins.len()
    }
}

/// One login's place.
pub struct Pass<'a> {
    gate: &'a Gate,
    number: u64,
    displaced: oneshot::Receiver<()>,
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.gate.0.lock().logins.remove(&self.number);
    }
}

/// What may cut a login short.
pub struct Deadline<'a> {
    pub pass: Option<Pass<'a>>,
    pub timeout: Option<(Pin<&'a mut Sleep>, &'a Limit)>,
}

impl Deadline<'_> {
    /// Runs one step of the login. After an error, run no more.
    pub async fn bound<T>(&mut self, step: Pin<&mut impl Future<Output = T>>) -> Result<T, PgError> {
        let (pass, timeout) = (&mut self.pass, &mut self.timeout);
        let displaced = async { Some((&mut pass.as_mut()?.displaced).await) };
        let expired = async {
            let (sleep, limit) = timeout.as_mut()?;
            sleep.await;
            Some(*limit)
        };
        tokio::select! {
            biased;
            done = step => Ok(done),
            Some(_) = displaced => Err(too_many_logins()),
            Some(limit) = expired => Err(PgError::new(
                SqlState::CONNECTION_REJECTED,
                format_args!("login timeout: the login did not finish within {limit}"),
            )),
        }
    }
}

pub fn too_many_logins() -> PgError {
    PgError::new(SqlState::TOO_MANY_CONNECTIONS, "too many connections are logging in at once")
        .hint("Try again, or raise `logins` under [limits].")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_login_gives_way() {
        let (gate, start) = (Gate::default(), Instant::now());
        let (mut first, mut second) = (gate.enter(2, start).unwrap(), gate.enter(2, start).unwrap());
        assert!(gate.enter(2, start + GRACE / 2).is_none());
        let third = gate.enter(2, start + GRACE).unwrap();
        assert_eq!(first.displaced.try_recv(), Err(oneshot::error::TryRecvError::Closed));
        assert_eq!(second.displaced.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        drop((first, third));
        assert_eq!(gate.count(), 1);
    }
}
