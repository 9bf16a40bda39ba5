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
