//! The scheduler: who gets which backend, for how long, and within what limits. It has no sockets and no clock.
//!
//! Each worker has one [`Scheduler`]. Its caller reports events to it, and then polls it for [`Action`]s until there
//! are none. Each action is worked out when it is asked for, from the present state, so none is ever stale.
//!
//! | file | job |
//! |---|---|
//! | `scheduler/dispatch` | who gets the next backend, and when the pool grows |
//! | `scheduler/review` | what a backend does next |
//! | `assignments` | the state of each client and backend, and the only place where it changes |
//! | `queue`, `lines` | the clients that wait; the line for each advisory lock |
//! | `tenure`, `scan` | one client's time on a backend; asking about locks for several backends at once |
//! | `convoy`, `shapes`, `round_trip` | several clients' reads on one backend; which are fast; what the link costs |
//! | `cleanup`, `member` | a backend whose client has left; its age, and when it is closed |
//! | `timers`, `growth` | all deadlines; the dials and requests that are under way |
//! | `quota`, `rebalance` | what the workers share: the caps, and who is short of backends |

mod action;
mod assignments;
mod cleanup;
mod convoy;
mod growth;
mod keys;
mod lines;
mod member;
mod queue;
mod quota;
mod rebalance;
mod request;
mod round_trip;
mod rules;
mod scan;
mod scheduler;
mod sessions;
mod shapes;
mod tenure;
mod timers;

pub use action::Action;
pub use assignments::{ClientState, Occupation};
pub use growth::Dial;
pub use keys::{BackendKey, ClientKey, PoolKey, Worklist};
pub use member::{Awaited, CloseReason, Member};
pub use queue::{Stage, Waiting};
pub use quota::{Cap, Caps, Counted, Counter, Limits, MAX_AUTO_ALLOWANCE, Permit, Quota, Usage};
pub use request::{Claim, Mode, PINNING, Request};
pub use rules::{Capacity, Rules};
pub use scheduler::{Cancellation, Reach, Scheduler, Vacancy};
pub use sessions::Sessions;
