//! Real drivers, each with its default settings, beside competing traffic on a small pool.
//!
//! Each runs [`WORKERS`] connections. A worker sets its own `app.tenant` and, for [`ROUNDS`] rounds, checks it through a
//! prepared statement and adds one to a counter under an advisory lock. Then come the driver's own features.

#[path = "../support/mod.rs"]
pub mod support;

#[path = "../proxy/load.rs"]
pub mod load;

mod continuity;
mod programs;
mod with_sqlx;
mod with_tokio_postgres;

use support::message::{close_statement, parse, run, sync};
use support::{Client, World};

const WORKERS: i32 = 6;
const ROUNDS: i32 = 10;

const SCHEMA: &str = "CREATE TABLE counter AS SELECT 0 n; CREATE TABLE items (id int PRIMARY KEY, note text)";

/// Runs `driver` against a pool of four, and checks what it leaves.
fn exercise(driver: impl FnOnce(&World)) {
    let world = World::builder(4).schema(SCHEMA).start();
    load::beside(&world, 3, compete, || driver(&world));
    assert_eq!(world.observe("SELECT n FROM counter"), (WORKERS * ROUNDS).to_string(), "increments under the lock");
    world.expect_no_locks();
}

/// Takes backends away between the driver's statements, changes their settings, and uses the drivers' statement names.
fn compete(number: usize, client: &mut Client) {
    let name = ["S_1", "_pg3_0", "a1"][number];
    let look = "SELECT concat(current_setting('app.tenant', true), (SELECT pg_listening_channels()),
        (SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()), pg_sleep(0.005))";
    client.sql("BEGIN; SET TIME ZONE 'Asia/Tokyo'; SET datestyle = German");
    assert_eq!(client.ask(&[close_statement(name), parse(name, look), run(name, &[]), sync()]).value(), "");
    client.sql("COMMIT");
    std::thread::sleep(std::time::Duration::from_millis(5));
}

fn block_on(work: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(support::PATIENCE * 3, work).await.expect("the driver to finish") });
}
