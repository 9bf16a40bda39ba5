//! Steps that the end-to-end tests share.

use std::time::Duration;

use crate::support::message::query;
use crate::support::world::WorldBuilder;
use crate::support::{Client, SqlError, World, eventually, eventually_eq};

pub const LEASE: Duration = Duration::from_secs(3);

/// Long enough for any timer that the lease has armed to fire.
pub const PAST_THE_LEASE: Duration = Duration::from_secs(4);

pub const CONTROL: &str = "application_name = 'pgpin control'";

/// A world with a link and a short lease.
pub fn leased(pool_size: usize) -> WorldBuilder {
    World::builder(pool_size).link().timeout("lease", &format!("{}s", LEASE.as_secs()))
}

/// A client that has run `sql`.
#[track_caller]
pub fn after(world: &World, sql: &str) -> Client {
    let mut client = world.connect();
    client.sql(sql);
    client
}

/// A client that holds advisory lock `key` and is in a query that sleeps for `time`.
#[track_caller]
pub fn sleeping_holder(world: &World, key: i64, time: Duration) -> Client {
    let mut client = after(world, &format!("SELECT pg_advisory_lock({key})"));
    client.send(&[query(format!("SELECT {key} FROM pg_sleep({})", time.as_secs_f64()))]);
    eventually("the query", || world.sessions(&format!("wait_event = 'PgSleep' AND query LIKE 'SELECT {key} %'")) == 1);
    client
}

/// Sends `sql` on `client`, and returns it once it is one more that waits for a lock.
#[track_caller]
pub fn blocked(world: &World, mut client: Client, sql: &str) -> Client {
    let waiters = || world.sessions("wait_event_type = 'Lock'");
    let before = waiters();
    client.send(&[query(sql)]);
    eventually_eq("waiters", before + 1, waiters);
    client
}

/// Waits for a client to be disconnected with this code and these words in the message.
#[track_caller]
pub fn expect_end(client: &mut Client, code: &str, words: &str) -> SqlError {
    let error = client.wait_for_close().expect("an error before the close");
    assert!(error.severity() == "FATAL" && error.code() == code && error.message().contains(words), "{error:?}");
    error
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in: {text}");
}
