//! The core. It takes bytes and the time, and gives back bytes and decisions; it has no sockets and no clock.
//!
//! A [`Session`] is what follows a client from backend to backend. A [`Backend`] is what pgpin knows of one server
//! connection, including all that its present client holds there. Both are made of parts that own their state.
//!
//! | file | job |
//! |---|---|
//! | `client`, `detached` | a session; what pgpin answers for a client with no backend, and what needs one |
//! | `control`, `begin`, `ending` | the `BEGIN`, `COMMIT` and `ROLLBACK` that are answered before they are sent |
//! | `backend`, `occupancy` | a backend, and what lasts on it while one client has it |
//! | `submit`, `gate`, `start` | a client's messages; whether a statement may run here; what it may do |
//! | `receive`, `failure`, `peers` | the server's replies, its errors, and where both go |
//! | `preamble`, `repairs`, `attempts` | pgpin's own statements before a client's and after them, and their retries |
//! | `pipeline`, `owed`, `writer` | the replies that a backend still owes; pgpin's own messages |
//! | `message`, `analysis`, `intent` | what a client has sent, and what it may do |
//! | `edits`, `run`, `errors` | changes to a statement's text, and to its replies |
//! | `pins`, `locks` | why a session is pinned |
//! | `state_check`, `check_sql`, `unresolved` | asking Postgres what a session holds, and the catalog what it ran |
//! | `settings`, `changes`, `replay`, `timers` | a client's settings, its changes to them, a backend's, and the lease's |
//! | `statements`, `prepared`, `copies` | a client's prepared statements, and a backend's copies of them |
//! | `marks`, `own_marks`, `plans`, `sequences` | what a backend keeps of earlier clients, and what is the present one's |
//! | `compiled`, `path` | the types of compiled functions, and the search path that chose them |
//! | `mobility`, `prologue`, `lessons` | moving a transaction that has only made settings; what a pool has learnt |
//! | `waits` | the advisory lock that a request would wait for |
//! | `listening`, `channels` | moving a listener's channels between its backend and the shared connection |
//! | `signal` | `pg_cancel_backend` and `pg_terminate_backend` of a client's pid |
//! | `pooler` | what changes behind a transaction pooler |
//! | `meter`, `queries`, `tally` | what each call of a statement costs; the table of statements; their sums |
//! | `saved` | a session as bytes, for the process that replaces this one |
//! | `cleanup` | what happens when a client vanishes |

mod analysis;
mod attempts;
mod backend;
mod begin;
mod changes;
mod channels;
mod check_sql;
mod cleanup;
mod client;
mod compiled;
mod control;
mod copies;
mod detached;
mod edits;
mod ending;
mod env;
mod errors;
mod failure;
mod gate;
mod intent;
mod lessons;
mod listening;
mod locks;
mod marks;
mod message;
mod meter;
mod mobility;
mod occupancy;
mod owed;
mod own_marks;
mod path;
mod peers;
mod pins;
mod pipeline;
mod plans;
mod pooler;
mod preamble;
mod prepared;
mod prologue;
mod queries;
mod quote;
mod receive;
mod repairs;
mod replay;
mod rules;
mod run;
mod saved;
mod sequences;
mod settings;
mod signal;
mod start;
mod state_check;
mod statements;
mod submit;
mod tally;
mod timers;
mod unresolved;
mod waits;
mod writer;

pub use backend::{Backend, Fit, Standing};
pub use channels::{Channels, listen_sql};
pub use cleanup::Cleanup;
pub use client::Session;
pub use detached::{Offer, Read, Ride, Served, Want};
pub use ending::Endings;
pub use env::{Env, Event, Log, Report};
pub use gate::Stop;
pub use listening::Marker;
pub use locks::{Hold, KeySource, LockKey};
pub use message::{has_terminate, ride_len};
pub use peers::Recipient;
pub use pins::{Pins, STATEFUL};
pub use queries::{Entry, Label, Queries};
pub use quote::show_duration;
pub use receive::Heard;
pub use rules::{DEFERRABLE, ISOLATION, IdleKind, IdleLimits, PoolName, Rules, WAIT_LIMITS};
pub use signal::Signal;
pub use state_check::StateCheck;
pub use statements::KnownStatements;
pub use tally::{Outcome, Tally};
pub use waits::AwaitedLock;
