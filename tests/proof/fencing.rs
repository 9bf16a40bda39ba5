//! Fencing tokens, and the examples in docs/fencing.md.

use std::time::Duration;

use crate::support::message::query;
use crate::support::{Client, Cluster, Failure, Login, Pgpin, World, eventually_eq, output_of};

const NOT_HELD: &str = "PF001";
pub const STALE: &str = "PF002";

/// What `pgpin fence-sql` prints.
pub fn install_sql() -> String {
    output_of(Pgpin::command().arg("fence-sql"))
}

fn world() -> World {
    World::builder(4).schema(&install_sql()).start()
}

/// Takes the lock, draws a token and lets go.
fn draw(client: &mut Client, key: &str) -> i64 {
    client.sql(format!("SELECT pg_advisory_xact_lock({key}); SELECT pgpin.fence({key})")).parse().unwrap()
}

/// The SQLSTATE, or `t` if the token passes.
fn check(client: &mut Client, key: &str, token: impl ToString) -> String {
    client.query(format!("SELECT pgpin.check_fence({key}, {})", token.to_string())).outcome()
}

/// The block of the page whose opening comment begins with `title`, with its parameters filled in.
fn example(title: &str, node: &str, token: &str) -> String {
    let page = include_str!("../../docs/fencing.md");
    let (_, rest) = page.split_once(&format!("```sql\n-- {title}")).expect("a block with that title");
    let (_, block) = rest.split_once("```").unwrap().0.split_once('\n').unwrap();
    block.replace(":node", &format!("'{node}'")).replace(":token", token)
}

fn kill_lock_holder(world: &World) {
    let held = "locktype = 'advisory' AND granted AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    assert_eq!(world.observe(&format!("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE {held}")), "t");
}

#[test]
fn installing_again_keeps_the_tokens() {
    let world = world();
    let mut client = world.connect();
    let token = draw(&mut client, "1");
    client.sql(install_sql());
    assert_eq!(check(&mut client, "1", token), "t");
    assert!(draw(&mut client, "1") > token);
}

#[test]
fn only_the_exclusive_holder_of_that_very_key_gets_a_token() {
    let world = world();
    let (mut holder, mut stranger) = (world.connect(), world.connect());
    let keys = ["1", "0, 1", "-1", "-1, -1", "-1, 1", "1, -1", "4294967296", "(-9223372036854775807 - 1)"];
    for held in keys {
        holder.sql(format!("SELECT pg_advisory_lock_shared({held})"));
        assert_eq!(holder.query(format!("SELECT pgpin.fence({held})")).outcome(), NOT_HELD, "shared {held}");
        holder.sql(format!("SELECT pg_advisory_lock({held})"));
        for asked in keys {
            let error = holder.query(format!("SELECT pgpin.fence({asked})")).error();
            assert_eq!(
                error.as_ref().map(|error| error.code()),
                (asked != held).then_some(NOT_HELD),
                "{held}, {asked}"
            );
        }
        assert_eq!(stranger.query(format!("SELECT pgpin.fence({held})")).outcome(), NOT_HELD, "another's {held}");
        holder.sql("SELECT pg_advisory_unlock_all()");
    }
    assert_eq!(holder.query("SELECT pgpin.fence(NULL)").outcome(), NOT_HELD);
    let error = holder.query("SELECT pgpin.fence(-3, -4)").error().unwrap();
    assert!(error.message().ends_with("lock (-3, -4)"), "{error}");
}

#[test]
fn only_the_newest_committed_token_passes() {
    let world = world();
    let mut client = world.connect();
    assert_eq!(check(&mut client, "1", 1), STALE, "before any token");
    let (old, newest, other_key) = (draw(&mut client, "1"), draw(&mut client, "1"), draw(&mut client, "0, 1"));
    client.sql("BEGIN");
    let rolled_back = draw(&mut client, "1");
    client.sql("ROLLBACK");

    assert_eq!(check(&mut client, "1", newest), "t");
    assert_eq!(check(&mut client, "0, 1", other_key), "t");
    for token in [old, rolled_back, other_key, i64::MAX] {
        assert_eq!(check(&mut client, "1", token), STALE, "token {token}");
    }
    assert_eq!(check(&mut client, "1", "NULL"), STALE);
    assert!(draw(&mut client, "1") > rolled_back);
}

#[test]
fn a_checked_token_stays_current_until_its_transaction_ends() {
    let world = world();
    let (mut old, mut new) = (world.connect(), world.connect());
    let token = draw(&mut old, "1");
    old.sql(format!("BEGIN; SELECT pgpin.check_fence(1, {token})"));
    new.send(&[query("SELECT pg_advisory_xact_lock(1); SELECT pgpin.fence(1)")]);
    world.wait_until_blocked();
    old.sql("COMMIT");
    new.reply().ok();
    assert_eq!(check(&mut old, "1", token), STALE);
}

#[test]
fn an_old_snapshot_does_not_hide_a_newer_token() {
    let world = world();
    let (mut old, mut new) = (world.connect(), world.connect());
    let token = draw(&mut old, "1");
    old.sql("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    draw(&mut new, "1");
    assert_eq!(check(&mut old, "1", token), "40001");
}

#[test]
fn other_roles_can_fence_but_cannot_forge() {
    let world = world();
    let mut other = world.login().user("other").connect();
    let token = draw(&mut other, "1");
    assert_eq!(check(&mut other, "1", token), "t");
    for forgery in
        ["UPDATE pgpin.fences SET token = 0", "SELECT setval('pgpin.tokens', 1)", "SELECT pgpin.issue_token(1, 1)"]
    {
        assert_eq!(other.query(forgery).outcome(), "42501", "{forgery}");
    }
    other.sql(
        "CREATE TEMP VIEW pg_locks AS SELECT 'advisory' AS locktype, pg_backend_pid() AS pid, true AS granted, \
               'ExclusiveLock' AS mode, 0 AS classid, 1 AS objid, 1 AS objsubid",
    );
    assert_eq!(other.query("SELECT pgpin.fence(1)").outcome(), NOT_HELD);
}

#[test]
fn the_commit_is_synchronous_and_the_setting_returns() {
    let world = world();
    let mut client = world.connect();
    for (chosen, at_commit) in [("off", "on"), ("local", "on"), ("remote_apply", "remote_apply")] {
        client.sql(format!("SET synchronous_commit = {chosen}"));
        client.sql("BEGIN");
        draw(&mut client, "1");
        assert_eq!(client.sql("SHOW synchronous_commit"), at_commit);
        assert_eq!(client.sql("COMMIT; SHOW synchronous_commit"), chosen);
    }
}

#[test]
fn tokens_survive_a_crash_of_postgres_and_rise_across_instances() {
    // Left alone, this server would keep an acknowledged commit in memory for ten seconds.
    let mut cluster = Cluster::builder().conf("synchronous_commit = off\nwal_writer_delay = 10s").start();
    let database = cluster.database();
    database.connect().sql(install_sql());
    let instances = [(); 2].map(|()| Pgpin::url(&database.url()));
    let logins = instances.each_ref().map(|pgpin| pgpin.login(&database.name));
    let mut newest = 0;
    for _ in 0..3 {
        for login in logins.iter().cycle().take(5) {
            let token = draw(&mut served(login), "1");
            assert!(token > newest, "{token} after {newest}");
            newest = token;
        }
        cluster.crash();
        cluster.restart();
        assert_eq!(check(&mut database.connect(), "1", newest), "t", "the last token before the crash");
    }
}

/// A client of a pgpin that has got over the server's last restart.
fn served(login: &Login) -> Client {
    let mut client = None;
    eventually_eq("a query through pgpin", Ok("1".to_owned()), || {
        Ok::<_, Failure>(client.insert(login.try_connect()?).try_query("SELECT 1")?.outcome())
    });
    client.unwrap()
}

#[test]
fn the_cron_singleton_runs_once_and_refuses_a_run_that_lost_its_lock() {
    let world = world();
    let (mut first, mut second) = (world.connect(), world.connect());
    first.sql(example("The job's output", "", ""));
    let start = example("Start the job", "", "");
    let lost = first.sql(&start);
    assert_eq!(second.sql(&start), "NULL");

    kill_lock_holder(&world);
    world.expect_no_locks();
    let token = second.sql(&start);
    assert_eq!(world.connect().query(example("Save the result", "first", &lost)).outcome(), STALE);
    world.connect().sql(example("Save the result", "second", &token));
    assert_eq!(second.sql(example("Finish", "", "")), "t");
    assert_eq!(world.observe("SELECT string_agg(body, ', ') FROM reports"), "written by second");
    assert_ne!(world.connect().sql(&start), "NULL", "the next run");
}

#[test]
fn the_election_has_one_leader_and_refuses_a_deposed_one() {
    let world = world();
    let (mut a, mut b) = (world.connect(), world.connect());
    let act = |node, token| world.connect().query(example("Act as the leader", node, token)).outcome();
    a.sql(example("Who leads", "", ""));
    a.sql(example("Stand for election", "a", ""));
    let token_a = a.sql(example("Take office", "a", ""));
    b.send(&[query(example("Stand for election", "b", ""))]);
    assert_eq!(act("a", &token_a), "t");
    assert_eq!(b.reply_within(Duration::from_millis(100)), None, "b won while a led");

    kill_lock_holder(&world);
    b.reply().ok();
    let token_b = b.sql(example("Take office", "b", ""));
    assert_eq!(act("a", &token_a), STALE);
    assert_eq!(act("b", &token_b), "t");
    assert_eq!(world.observe("SELECT node FROM leaders"), "b");
    assert_eq!(world.observe("SELECT string_agg(node, ' ' ORDER BY token) FROM decisions"), "a b");
}

#[test]
fn the_cure_for_an_asynchronous_failover_outdates_lost_tokens() {
    let primary = Cluster::start();
    let database = primary.database();
    let mut before = database.connect();
    before.sql(install_sql());
    let replicated = draw(&mut before, "1");
    let mut standby = primary.standby();
    standby.stop();
    let lost = (0..100).map(|_| draw(&mut before, "1")).max().unwrap();
    drop(primary);
    standby.restart();
    standby.promote();

    let mut after = Login::new(standby.port, &database.name).connect();
    assert_eq!(check(&mut after, "1", replicated), "t", "an older token is the newest again");
    after.sql(example("After an asynchronous failover", "", ""));
    assert_eq!(check(&mut after, "1", replicated), STALE);
    assert!(draw(&mut after, "1") > lost);
}

#[test]
fn a_new_check_does_not_pass_a_fence_that_waits() {
    let world = world();
    let [mut leader, mut first, mut second] = [(); 3].map(|()| world.db.connect());
    let old = draw(&mut leader, "1");
    first.sql("BEGIN");
    assert_eq!(check(&mut first, "1", old), "t");
    leader.send(&[query("SELECT pg_advisory_xact_lock(1); SELECT pgpin.fence(1)")]);
    world.wait_until_blocked();
    assert_eq!(check(&mut second, "1", old), STALE);
    assert_eq!(check(&mut first, "1", old), "t");
    first.sql("COMMIT");
    leader.reply().ok();
}

#[test]
fn a_frozen_transaction_that_keeps_a_fence_waiting_counts_as_blocking_a_row() {
    let world = World::builder(3).schema(&install_sql()).timeout("idle_row_blocker", "1s").start();
    let (mut leader, mut frozen) = (world.connect(), world.connect());
    let old = draw(&mut leader, "1");
    frozen.sql("BEGIN");
    assert_eq!(check(&mut frozen, "1", old), "t");
    assert!(draw(&mut leader, "1") > old);
    assert!(frozen.wait_for_close().is_some());
}
