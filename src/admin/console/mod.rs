//! The console: the databases `pgpin` and `pgbouncer`.

mod act;
mod command;
mod connection;
mod roster;
mod show;
mod table;
mod wait;

pub use self::command::{Action, Command, View, parse};
pub(super) use self::roster::Roster;

/// What the console is called in its own views, under either name: PgBouncer's dashboards filter on it.
pub(super) const DATABASE: &str = "pgbouncer";
