//! What an old process and the one that has replaced it say to each other while clients move.
//!
//! A client moves in three steps, so that exactly one process serves it whatever the other does:
//!
//! 1. The old process stops serving the client, and **offers** its socket and its state.
//! 2. The new one **accepts** or refuses. It does not touch the socket yet.
//! 3. The old one **commits**, with the bytes that have come and gone since. Or it aborts, and serves the client again.
//!
//! | file | job |
//! |---|---|
//! | `lobby` | how an old process reaches the newest, however many have come between |
//! | `link` | the messages, and the socket that carries them |
//! | `record` | who a client is and what it has, as bytes |
//!
//! The two ends of a link are in `acceptor/{successor,predecessors}.rs`, and the workers' parts in
//! `worker/{departures,arrivals}.rs`.

mod link;
mod lobby;
mod record;

pub use self::link::{Commit, Link, MAX_PART_LEN, MoveId, Note, Outbox, Overhead, Parcel, Usage};
pub use self::lobby::{Call, Lobby, LobbyAddress};
pub use self::record::Record;
