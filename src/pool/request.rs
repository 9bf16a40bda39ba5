//! What a client with no backend asks for.

use crate::session::{AwaitedLock, Want};
use crate::sql::Effects;

/// The effects with which a statement plainly makes its client a holder. `LISTEN` does so only while the listening
/// connection [may find no place](super::Capacity::may_lack_place_to_listen).
pub const PINNING: Effects =
    Effects::WAIT.union(Effects::LOCK).union(Effects::CURSOR).union(Effects::PREPARE).union(Effects::LISTEN);

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// `None` if its `BEGIN` was answered early, if it is logging in to a session of its own, or if its statement is
    /// too long to be read before it has a backend.
    pub want: Option<Want>,
    pub claim: Claim,
    pub mode: Mode,
}

/// What a statement is about to make of its client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Claim {
    #[default]
    None,
    /// It will hold something that outlasts the transaction.
    Holds,
    /// It will listen, and counts as a holder until the listening connection has a place.
    Listens,
    /// It may block on an advisory lock.
    Waits(AwaitedLock),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The backend is taken back as soon as the client holds nothing.
    #[default]
    Transaction,
    Session,
    /// The client is pgpin itself, whose chores must not keep a backend from going idle.
    Internal,
}
