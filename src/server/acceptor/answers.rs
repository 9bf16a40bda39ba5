//! What Postgres has lately said about users.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

/// The longest that a changed or revoked password keeps working.
const LIFETIME: Duration = Duration::from_secs(5);
const CAPACITY: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

/// One answer for each database and user.
pub struct AnswerCache<T>(Mutex<LruCache<DatabaseAndUser, Arc<Slot<T>>>>);

pub type DatabaseAndUser = (String, String);

struct Slot<T> {
    answer: Mutex<Option<(T, Instant)>>,
    /// Held while asking, so that a crowd of logins costs one question. Renewals have the second to themselves, so a
    /// flood of wrong passwords does not hold up those who have the right one.
    turns: [tokio::sync::Mutex<()>; 2],
}

impl<T: Clone> AnswerCache<T> {
    /// The recent answer if there is one that `suits`, or else the one that `ask` gets. That is told whether it renews
    /// an answer that has only grown old. Errors are not kept, and leave the old answer in place. Cancel-safe.
    pub async fn get<E, F: Future<Output = Result<T, E>>>(
        &self,
        database: &str,
        user: &str,
        suits: impl Fn(&T) -> bool,
        ask: impl FnOnce(bool) -> F,
    ) -> Result<T, E> {
        let new = || Arc::new(Slot { answer: Mutex::new(None), turns: Default::default() });
        let slot = self.0.lock().get_or_insert((database.into(), user.into()), new).clone();
        // An answer that took long is still good for those who have waited for it.
        let arrived = Instant::now();
        let known = || {
            let answer = slot.answer.lock().clone();
            answer.filter(|(answer, asked)| arrived - *asked < LIFETIME && suits(answer)).map(|(answer, _)| answer)
        };
        if let Some(answer) = known() {
            return Ok(answer);
        }
        let is_renewal = slot.answer.lock().as_ref().is_some_and(|(answer, _)| suits(answer));
        let _turn = slot.turns[usize::from(is_renewal)].lock().await;
        if let Some(answer) = known() {
            return Ok(answer);
        }
        let asked = Instant::now();
        let answer = ask(is_renewal).await?;
        *slot.answer.lock() = Some((answer.clone(), asked));
        Ok(answer)
    }

    pub fn forget(&self, database: &str, user: &str) {
        self.0.lock().pop(&(database.into(), user.into()));
    }
}

impl<T> Default for AnswerCache<T> {
    fn default() -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(CAPACITY);
        Self(Mutex::new(cache))
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_right_password_never_waits_behind_a_wrong_one() {
        let cache = AnswerCache::default();
        let check =
            |password| cache.get("d", "u", move |known| *known == password, move |_| ready(Ok::<_, ()>(password)));
        assert_eq!(check("right").now_or_never(), Some(Ok("right")));

        let mut wrong = Box::pin(cache.get("d", "u", |_| false, |_| pending::<Result<_, ()>>()));
        assert_eq!(wrong.as_mut().now_or_never(), None);
        assert_eq!(check("another").now_or_never(), None);
        cache.0.lock().peek_mru().unwrap().1.answer.lock().as_mut().unwrap().1 -= LIFETIME;
        assert_eq!(check("right").now_or_never(), Some(Ok("right")));
    }
}
