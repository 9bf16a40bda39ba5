//! What the integration tests and benchmarks share: throwaway servers, a bare client and a faulty link. Loopback only.
//!
//! Most tests need only a [`World`]: an empty database with pgpin in front of it.
//!
//! | variable | effect |
//! |---|---|
//! | `PG_BIN` | the directory of the Postgres programs; by default the newest under `/usr/lib/postgresql` |
//! | `PGPIN_BIN` | the pgpin binary; by default the one that cargo built |
//! | `PGBOUNCER_BIN` | the PgBouncer binary; by default `/usr/sbin/pgbouncer` |
//! | `PGPIN_SETTINGS` | lines for the top of each [`World`]'s pgpin.toml, such as `threads = 2`; a test's own win |
//! | `PGPIN_DIRECT` | if set, a [`World`]'s clients bypass pgpin, to show what Postgres itself answers |

pub mod certs;
pub mod client;
pub mod cluster;
pub mod database;
pub mod link;
pub mod login;
pub mod message;
pub mod pgbouncer;
pub mod pgpin;
pub mod process;
pub mod reply;
pub mod scratch;
pub mod wait;
pub mod world;

pub use self::certs::{Authority, Certificate};
pub use self::client::{Client, Failure};
pub use self::cluster::Cluster;
pub use self::database::Database;
pub use self::link::Link;
pub use self::login::Login;
pub use self::pgbouncer::PgBouncer;
pub use self::pgpin::Pgpin;
pub use self::process::{Process, output_of};
pub use self::reply::{Message, Reply, SqlError};
pub use self::scratch::{Scratch, free_port};
pub use self::wait::{PATIENCE, eventually, eventually_eq, holds_within};
pub use self::world::{Crowd, World};

/// The password of every role in a [`Cluster`].
pub const PASSWORD: &str = "secret";
