//! Who gets which backend next, and within what limits. No I/O.
//!
//! Each worker has its own part of a pool, so serving a client takes no lock. The parts share only counters: the hard
//! cap ([`Quota`]), the share that lock waiters may take ([`Share`]), and who is short of backends ([`Market`]).

mod market;
mod quota;
mod shapes;
mod share;

pub use market::Market;
pub use quota::{Counted, Counter, Full, Permit, Quota};
pub use shapes::Shapes;
pub use share::{Claim, Listed, Request, Share};
