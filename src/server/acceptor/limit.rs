//! Bounds the connections that have not logged in: in number, and in time.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Sleep;

use crate::config::Limit;
use crate::wire::{PgError, SqlState};

/// At the limit, a login that has taken this long gives way to a newcomer. Silent connections then cannot
/// lock real clients out, while a burst of real clients cannot stop each other from finishing.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct LoginLimit(Mutex<Logins>);

#[derive(Default)]
struct Logins {
    next: u64,
    /// Oldest first. Dropping a sender ends that login.
    logins: BTreeMap<u64, (Instant, oneshot::Sender<()>)>,
}

impl LoginLimit {
    pub fn enter(&self, limit: usize, now: Instant) -> Option<LoginPermit<'_>> {
        let mut state = self.0.lock();
        if state.logins.len() >= limit {
            state
                .logins
                .first_entry()
                .filter(|oldest| now.saturating_duration_since(oldest.get().0) >= GRACE)?
                .remove();
        }
        let (number, (sender, displaced)) = (state.next, oneshot::channel());
        state.next += 1;
        state.logins.insert(number, (now, sender));
        Some(LoginPermit { owner: self, number, displaced })
    }

    pub fn count(&self) -> usize {
        self.0.lock().logins.len()
    }
}

/// One login's place.
pub struct LoginPermit<'a> {
    owner: &'a LoginLimit,
    number: u64,
    displaced: oneshot::Receiver<()>,
}

impl Drop for LoginPermit<'_> {
    fn drop(&mut self) {
        self.owner.0.lock().logins.remove(&self.number);
    }
}

/// What may cut a login short.
pub struct Deadline<'a> {
    pub permit: Option<LoginPermit<'a>>,
    pub timeout: Option<(Pin<&'a mut Sleep>, &'a Limit)>,
}

impl Deadline<'_> {
    /// Runs one step of the login. After an error, run no more.
    pub async fn bound<T>(&mut self, step: Pin<&mut impl Future<Output = T>>) -> Result<T, PgError> {
        let (permit, timeout) = (&mut self.permit, &mut self.timeout);
        let displaced = async { Some((&mut permit.as_mut()?.displaced).await) };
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
        let (limit, start) = (LoginLimit::default(), Instant::now());
        let (mut first, mut second) = (limit.enter(2, start).unwrap(), limit.enter(2, start).unwrap());
        assert!(limit.enter(2, start + GRACE / 2).is_none());
        let third = limit.enter(2, start + GRACE).unwrap();
        assert_eq!(first.displaced.try_recv(), Err(oneshot::error::TryRecvError::Closed));
        assert_eq!(second.displaced.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        drop((first, third));
        assert_eq!(limit.count(), 1);
    }
}
