//! A place for one connection of pgpin's own, which one task uses at a time.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::JoinHandle;

use super::connection::{Connection, Silence};
use super::identity::Identity;

#[derive(Default)]
pub(super) struct Slot {
    connection: Arc<tokio::sync::Mutex<Option<Connection>>>,
    state: Mutex<Option<State>>,
}

struct State {
    occupant: Occupant,
    must_close: bool,
    used_at: Instant,
}

/// What can be known of a slot's connection while someone else is using it.
#[derive(Clone)]
pub(super) struct Occupant {
    pub identity: Arc<Identity>,
    pub silence: Silence,
}

/// A slot that nobody else can use meanwhile.
pub(super) enum Turn {
    Open(Lent),
    Vacant(Vacancy),
}

pub(super) struct Vacancy {
    connection: OwnedMutexGuard<Option<Connection>>,
    slot: Arc<Slot>,
}

/// An open connection that nobody else can use meanwhile.
pub(super) struct Lent(Vacancy);

impl Slot {
    /// Waits for its turn. A connection that is broken or has been told to close is closed first. Cancel-safe.
    pub async fn turn(self: &Arc<Self>) -> Turn {
        let mut held = Vacancy { connection: self.connection.clone().lock_owned().await, slot: self.clone() };
        if self.is_open() && held.connection.as_ref().is_some_and(Connection::is_usable) {
            return Turn::Open(Lent(held));
        }
        *self.state.lock() = None;
        if let Some(connection) = held.connection.take() {
            connection.close().await;
        }
        Turn::Vacant(held)
    }

    /// If it is empty, and nobody is filling it.
    pub fn vacancy(self: &Arc<Self>) -> Option<Vacancy> {
        let connection = self.connection.clone().try_lock_owned().ok()?;
        connection.is_none().then(|| Vacancy { connection, slot: self.clone() })
    }

    /// Also while its connection is broken or about to close.
    pub fn occupant(&self) -> Option<Occupant> {
        self.state.lock().as_ref().map(|state| state.occupant.clone())
    }

    /// Whether it has a connection that has not been told to close.
    pub fn is_open(&self) -> bool {
        self.state.lock().as_ref().is_some_and(|state| !state.must_close)
    }

    /// Closes its connection as soon as nobody is using it. The task ends once the server has let go.
    pub fn close(self: &Arc<Self>) -> Option<JoinHandle<()>> {
        let mut state = self.state.lock();
        let state = state.as_mut().filter(|state| !state.must_close)?;
        state.must_close = true;
        let slot = self.clone();
        Some(state.occupant.identity.target.common.service.spawn(async move { drop(slot.turn().await) }))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.try_lock().ok().and_then(|mut connection| connection.take()) {
            connection.identity.target.common.service.clone().spawn(connection.close());
        }
    }
}

impl Vacancy {
    pub fn slot(&self) -> &Arc<Slot> {
        &self.slot
    }

    pub fn fill(mut self, connection: Connection) -> Lent {
        let occupant = Occupant { identity: connection.identity.clone(), silence: connection.silence.clone() };
        *self.slot.state.lock() = Some(State { occupant, must_close: false, used_at: Instant::now() });
        *self.connection = Some(connection);
        Lent(self)
    }
}

impl Lent {
    /// A connection that closes when it has been used.
    pub fn once(connection: Connection) -> Self {
        Arc::<Slot>::default().vacancy().expect("a new slot is vacant").fill(connection)
    }

    /// Has it closed when it is given back.
    pub fn retire(&self) {
        self.0.slot.close();
    }

    /// Has it closed once nobody has used it for this long.
    pub fn close_when_idle_for(&self, idle: Duration) {
        let (slot, opened_at) = (Arc::downgrade(&self.0.slot), self.identity.opened_at);
        self.identity.target.common.service.spawn(async move {
            loop {
                tokio::time::sleep(idle / 4).await;
                let Some(slot) = slot.upgrade() else { return };
                let is_in_use = slot.connection.try_lock().is_err();
                let used_at = match &*slot.state.lock() {
                    Some(state) if state.occupant.identity.opened_at == opened_at => state.used_at,
                    _ => return,
                };
                if !is_in_use && used_at.elapsed() >= idle {
                    return drop(slot.close());
                }
            }
        });
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(state) = &mut *self.0.slot.state.lock() {
            state.used_at = Instant::now();
        }
    }
}

impl Deref for Lent {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.0.connection.as_ref().expect("only a full slot is lent")
    }
}

impl DerefMut for Lent {
    fn deref_mut(&mut self) -> &mut Connection {
        self.0.connection.as_mut().expect("only a full slot is lent")
    }
}
