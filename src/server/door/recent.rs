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
pub struct Recent<T>(Mutex<LruCache<(String, String), Arc<Slot<T>>>>);

struct Slot<T> {
    answer: Mutex<Option<(T, Instant)>>,
    /// Held while asking, so that a crowd of logins costs one question.
    turn: tokio::sync::Mutex<()>,
}

impl<T: Clone> Recent<T> {
    /// The recent answer if there is one that `suits`, or else the one that `ask` gets. Errors are not kept, and
    /// leave the old answer in place. Cancel-safe.
    pub async fn get<E>(
        &self,
        database: &str,
        user: &str,
        suits: impl Fn(&T) -> bool,
        ask: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let new = || Arc::new(Slot { answer: Mutex::new(None), turn: tokio::sync::Mutex::new(()) });
        let slot = self.0.lock().get_or_insert((database.into(), user.into()), new).clone();
        let known = || {
            let answer = slot.answer.lock().clone();
            answer.filter(|(answer, asked)| asked.elapsed() < LIFETIME && suits(answer)).map(|(answer, _)| answer)
        };
        if let Some(answer) = known() {
            return Ok(answer);
        }
        let _turn = slot.turn.lock().await;
        if let Some(answer) = known() {
            return Ok(answer);
        }
        let asked = Instant::now();
        let answer = ask.await?;
        *slot.answer.lock() = Some((answer.clone(), asked));
        Ok(answer)
    }

    pub fn forget(&self, database: &str, user: &str) {
        self.0.lock().pop(&(database.into(), user.into()));
    }
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        let mut cache = LruCache::unbounded();
        cache.resize(CAPACITY);
        Self(Mutex::new(cache))
    }
}
