//! The world around the relay, in memory: sockets that are buffers, and a catalog that the dice put in doubt.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use pgpin::config::Timeouts;
use pgpin::pool::Capacity;
use pgpin::server::relay::{Host, Socket, Source};
use pgpin::session::{KnownStatements, Session};
use pgpin::sql::{Catalog, Change};
use pgpin::wire::{PgError, Sink};

pub struct Model;

impl Host for Model {
    type Socket = Pipe;
    type Source = Shared;
    type Client = ClientInfo;
    /// The number of its server process.
    type Server = usize;

    fn objection(_: &mut ClientInfo, _: &Session, _: &Shared) -> Option<PgError> {
        None
    }

    fn note_fatal(_: &Shared, error: &PgError) {
        panic!("an error that was not owed: {error}");
    }
}

pub struct ClientInfo {
    pub number: usize,
    pub timeouts: Timeouts,
}

impl AsRef<Timeouts> for ClientInfo {
    fn as_ref(&self) -> &Timeouts {
        &self.timeouts
    }
}

/// What is flushed can be taken from the other end.
#[derive(Default)]
pub struct Pipe {
    unsent: Vec<u8>,
    end: PipeEnd,
}

pub type PipeEnd = Rc<RefCell<Vec<u8>>>;

impl Pipe {
    pub fn end(&self) -> PipeEnd {
        Rc::clone(&self.end)
    }
}

impl Sink for Pipe {
    fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.unsent
    }
}

impl Socket for Pipe {
    fn flush(&mut self) {
        self.end.borrow_mut().append(&mut self.unsent);
    }

    fn unsent_len(&self) -> usize {
        self.unsent.len()
    }

    fn is_blocked(&self) -> bool {
        false
    }

    fn mute(&mut self) {
        *self = Self::default();
    }

    fn resume_reading(&mut self) {}
}

pub struct Pool {
    pub capacity: Arc<Capacity>,
    pub known: KnownStatements,
    pub catalog: RefCell<Arc<Catalog>>,
    pub epoch: Cell<u64>,
    /// How often the catalog has been read again.
    pub refreshes: Cell<u64>,
}

/// A trait of pgpin's can be implemented only for a type of the test's.
#[derive(Clone)]
pub struct Shared(pub Rc<Pool>);

impl Source for Shared {
    fn capacity(&self) -> &Arc<Capacity> {
        &self.0.capacity
    }

    fn known_statements(&self) -> &KnownStatements {
        &self.0.known
    }

    fn epoch(&self) -> u64 {
        self.0.epoch.get()
    }

    fn has_session_route(&self) -> bool {
        false
    }

    fn catalog(&self, known: Option<&Arc<Catalog>>) -> Option<Arc<Catalog>> {
        let catalog = self.0.catalog.borrow();
        known.is_none_or(|known| !Arc::ptr_eq(known, &catalog)).then(|| Arc::clone(&catalog))
    }

    fn refresh_catalog(&self) -> u64 {
        self.0.refreshes.get()
    }

    fn has_refreshed(&self, ticket: u64) -> bool {
        self.0.refreshes.get() > ticket
    }

    fn doubt_catalog(&self, _: &Change) {}
}
