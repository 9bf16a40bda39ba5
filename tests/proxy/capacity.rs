//! Holders stop nobody, and a cap is a cap.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use crate::load::{beside, in_parallel, started};
use crate::support::link::Admission;
use crate::support::message::*;
use crate::support::{Client, Cluster, PASSWORD, World, eventually, eventually_eq};

const AUTO: &str = "pinned_pool_size = \"auto\"";
const BACKENDS: &str = "usename = 'app' AND application_name NOT LIKE 'pgpin %'";

fn holders(world: &World, count: usize) -> Vec<Client> {
    let hold = |key| {
        let mut holder = world.connect();
        assert_eq!(holder.sql(format!("SELECT pg_try_advisory_lock({key})")), "t");
        holder
    };
    (0..count).map(hold).collect()
}

#[test]
fn holders_leave_the_pool_which_still_bounds_transactions() {
    for threads in [1, 3] {
        let world = World::builder(2).top("pinned_pool_size = 12").top(&format!("threads = {threads}")).start();
        let mut holders = holders(&world, 12);
        let crowd = world.crowd("SELECT 1");
        assert!(world.is_exhausted());
        for (key, holder) in holders.iter_mut().enumerate() {
            assert_eq!(holder.sql(format!("SELECT pg_advisory_unlock({key})")), "t");
        }
        assert!(world.is_exhausted(), "a backend that was pinned has enlarged the pool");
        drop(crowd);
        eventually("the pool to shrink", || world.sessions(BACKENDS) <= 2);
    }
}

#[test]
fn every_kind_of_pin_leaves_the_pool() {
    let world = World::builder(1).top("pinned_pool_size = 10").start();
    let mut kept = Vec::new();
    for (hold, proof) in [
        ("SELECT pg_advisory_lock(7), 1", "SELECT pg_advisory_unlock(7)"),
        ("CREATE TEMP TABLE x AS SELECT true", "TABLE x"),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT true", "FETCH c"),
        ("PREPARE p AS SELECT true", "EXECUTE p"),
    ] {
        let mut holder = world.connect();
        holder.sql(hold);
        assert_eq!(world.connect().sql("SELECT 1"), "1", "beside {hold}");
        kept.push((holder, proof));
    }
    kept.iter_mut().for_each(|(holder, proof)| assert_eq!(holder.sql(proof), "t"));
}

#[test]
fn the_automatic_allowance_stays_under_four_fifths_of_the_server() {
    let cluster = Cluster::builder().conf("max_connections = 20\nsuperuser_reserved_connections = 0").start();
    let world = World::builder(3).top(AUTO).timeout("queue", "2s").start_on(&cluster);
    let mut holders = Vec::new();
    let error = loop {
        let mut holder = world.connect();
        let reply = holder.query(format!("SELECT pg_try_advisory_lock({})", holders.len()));
        match reply.error() {
            Some(error) => break error.to_string(),
            None => holders.push(holder),
        }
    };
    assert!(error.contains("53300") && error.contains("pinned_pool_size = auto"), "{error}");
    assert!(holders.len() >= 10, "only {} holders", holders.len());
    assert_eq!(world.connect().sql("SELECT 1"), "1");
    assert!(world.sessions("true") < 16, "{} sessions beside the observer's", world.sessions("true"));
}

#[test]
fn with_the_allowance_spent_a_lock_call_queues_rather_than_take_the_last_backend() {
    for (limit, count) in [("pinned_pool_size = 2", 3), ("pinned_pool_size = 50\nmax_backends = 5", 3)] {
        let world = World::builder(2).database(limit).start();
        let mut holders = holders(&world, count);
        let mut next = started(&world, "SELECT pg_try_advisory_lock(99)");
        assert_eq!(next.reply_within(Duration::from_millis(200)), None, "{limit}");
        assert_eq!(world.connect().sql("SELECT 1"), "1");
        holders.pop().unwrap().close();
        assert_eq!(next.reply().value(), "t");
    }
}

#[test]
fn jobs_that_come_and_go_cost_no_dial_each() {
    let world = World::builder(2).top("pinned_pool_size = 20").start();
    in_parallel(&world, 8, |key, locker| {
        let mut worker = world.connect();
        for _ in 0..40 {
            assert_eq!(locker.sql(format!("SELECT pg_try_advisory_lock({key})")), "t");
            worker.sql("SELECT pg_sleep(0.002)");
            assert_eq!(locker.sql(format!("SELECT pg_advisory_unlock({key})")), "t");
        }
    });
    assert!(world.counter("dials") <= 40, "{} dials for 320 jobs", world.counter("dials"));
}

#[test]
fn a_program_that_has_stalled_the_pool_gets_two_more_backends_and_no_other_does() {
    let world = World::builder(3).schema("CREATE TABLE t ()").start();
    let connect = |name| world.login().param("application_name", name).connect();
    let mut locker = connect("repack");
    locker.sql("BEGIN; LOCK t");
    let mut readers = [(); 4].map(|()| connect("web"));
    readers.iter_mut().for_each(|reader| reader.send(&[query("SELECT count(*) FROM t")]));
    eventually_eq("blocked readers", 2, || world.sessions("wait_event_type = 'Lock'"));

    let [mut second, mut third, mut fourth, mut stranger] = ["repack", "repack", "repack", "cron"].map(connect);
    stranger.send(&[query("SELECT 1")]);
    (0..20).for_each(|_| assert_eq!(second.sql("SELECT 1"), "1"));
    [&mut second, &mut third].into_iter().for_each(|client| drop(client.sql("BEGIN; SELECT 1")));
    fourth.send(&[query("SELECT 1")]);
    assert_eq!(fourth.reply_within(Duration::from_millis(800)), None);
    assert_eq!(stranger.reply_within(Duration::from_millis(1)), None);
    assert_eq!(world.sessions(BACKENDS), 5);

    [&mut locker, &mut second, &mut third].into_iter().for_each(|client| drop(client.sql("COMMIT")));
    readers.iter_mut().chain([&mut fourth, &mut stranger]).for_each(|client| _ = client.reply().ok());
    eventually("the pool to shrink", || world.sessions(BACKENDS) <= 3);
}

#[test]
fn a_stall_is_relieved_beside_long_statements_and_after_relief_backends_were_pinned() {
    let world = World::builder(3).top("pinned_pool_size = 5").schema("CREATE TABLE t ()").start();
    let connect = |name| world.login().param("application_name", name).connect();
    let mut job = holders(&world, 1).remove(0);
    job.send(&[query("SELECT pg_sleep(60)")]);
    let _report = started(&world, "SELECT pg_sleep(60)");
    let mut locker = connect("repack");
    locker.sql("BEGIN; LOCK t");
    let _reader = started(&world, "TABLE t");
    eventually_eq("blocked sessions", 3, || world.sessions("wait_event = 'PgSleep' OR wait_event_type = 'Lock'"));

    let mut others = [(); 3].map(|()| connect("repack"));
    for (key, other) in (1..).zip(&mut others) {
        assert_eq!(other.sql(format!("SELECT pg_try_advisory_lock({key})")), "t");
    }
}

#[test]
fn a_stalled_pool_for_which_the_server_has_no_further_room_keeps_its_clients_waiting() {
    let cluster = Cluster::start();
    cluster.admin().sql("ALTER ROLE app CONNECTION LIMIT 3");
    let world = World::builder(2).schema("CREATE TABLE t ()").start_on(&cluster);
    let mut locker = world.connect();
    let mut readers = [(); 3].map(|()| world.connect());
    locker.sql("BEGIN; LOCK t");
    readers.iter_mut().for_each(|reader| reader.send(&[query("SELECT count(*) FROM t")]));
    assert_eq!(readers[2].reply_within(Duration::from_millis(1500)), None);
    locker.sql("COMMIT");
    readers.iter_mut().for_each(|reader| _ = reader.reply().ok());
}

#[test]
fn a_pool_that_is_only_full_is_not_stalled() {
    let world = World::new(2);
    let _idle = world.crowd_of(1, "SELECT 1");
    let _running = started(&world, "SELECT pg_sleep(60)");
    world.wait_until_blocked();
    assert_eq!(started(&world, "SELECT 1").reply_within(Duration::from_secs(1)), None);
}

#[test]
fn many_roles_share_a_databases_cap_which_the_server_enforces_too() {
    let cluster = Cluster::start();
    let roles: Vec<_> = (0..8).map(|number| format!("role{number}")).collect();
    let mut builder = World::builder(3).database("max_backends = 4");
    for role in &roles {
        cluster.admin().sql(format!("CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'"));
        builder = builder.tables(&format!("[users.{role}]\npassword = '{PASSWORD}'"));
    }
    let world = builder.start_on(&cluster);
    // The observer has the fifth.
    world.observe(&format!("ALTER DATABASE {} CONNECTION LIMIT 5", world.db.name));
    std::thread::scope(|scope| {
        for role in roles.iter().chain(&roles) {
            let mut client = world.login().user(role).connect();
            scope.spawn(move || {
                (0..5).for_each(|_| assert_eq!(client.sql("SELECT pg_sleep(0.005); SELECT user"), *role))
            });
        }
    });
    assert!(!cluster.log().contains("too many connections"), "{}", cluster.log());
}

#[test]
fn under_a_servers_cap_a_busy_pool_takes_an_idle_ones_backends_and_shares_with_a_busy_one() {
    let world = World::builder(4).tables("[limits]\nserver_backends = 5").start();
    drop(world.crowd("SELECT 1"));
    let as_other = || world.login().user("other").connect();
    let mut others = [(); 4].map(|()| as_other());
    others.iter_mut().for_each(|other| drop(other.sql("BEGIN; SELECT 1")));
    assert!(world.sessions("true") <= 5);
    drop(others);

    let busy = |_, client: &mut Client| drop(client.sql("SELECT pg_sleep(0.01)"));
    beside(&world, 8, busy, || {
        eventually_eq("the busy pool's backends", 4, || world.sessions(BACKENDS));
        let mut others = [(); 2].map(|()| as_other());
        others.iter_mut().for_each(|other| drop(other.sql("BEGIN; SELECT 1")));
        assert!(world.sessions("true") <= 5);
    });
}

#[test]
fn pools_that_take_brief_locks_under_one_cap_do_not_keep_taking_each_others_places() {
    let world = World::builder(6).top(AUTO).database("max_backends = 7").start();
    let pids = Mutex::new(HashSet::new());
    in_parallel(&world, 12, |index, _| {
        let mut client = world.login().user(["app", "other"][index % 2]).connect();
        for _ in 0..100 {
            client.sql(format!("SELECT pg_advisory_lock({index})"));
            let pid = client.sql("SELECT pg_backend_pid() FROM pg_sleep(0.002)");
            pids.lock().unwrap().insert(pid);
            client.sql(format!("SELECT pg_advisory_unlock({index})"));
        }
    });
    let backends = pids.into_inner().unwrap().len();
    // On a busy machine some of these locks last long enough to be worth a place.
    assert!(backends <= 120, "1200 jobs ran on {backends} backends");
}

#[test]
fn a_pool_with_no_backend_gets_one_beside_a_long_transaction_of_a_busy_pool() {
    let world = World::builder(4).database("max_backends = 3").start();
    let mut other = world.login().user("other").connect();
    let mut crowd = world.crowd_of(3, "SELECT 1");
    let _long = crowd.members.remove(0);
    drop(crowd);
    let busy = |_, client: &mut Client| drop(client.sql("SELECT pg_sleep(0.01)"));
    beside(&world, 8, busy, || {
        world.wait_until_blocked();
        assert_eq!(other.sql("SELECT user"), "other");
    });
}

#[test]
fn listeners_leave_a_place_for_their_connection_under_a_cap() {
    let world = World::builder(3).database("max_backends = 3").start();
    let mut listeners = [(); 6].map(|()| world.connect());
    // The control connection gives way to them.
    drop(world.crowd("SELECT 1"));
    listeners.iter_mut().for_each(|listener| listener.send(&[query("SET work_mem = '7MB'"), query("LISTEN c")]));
    listeners.iter_mut().for_each(|listener| _ = [listener.reply().ok(), listener.reply().ok()]);
    assert_eq!(world.connect().sql("NOTIFY c; SELECT 1"), "1");
    listeners.iter_mut().for_each(|listener| _ = listener.until("A"));
}

#[test]
fn a_listen_that_waits_for_that_connection_goes_on_once_it_is_open() {
    let world = World::builder(3).database("max_backends = 4").start();
    let _holder = holders(&world, 1);
    let mut listeners = [(); 3].map(|()| world.connect());
    listeners.iter_mut().for_each(|listener| listener.send(&[query("LISTEN c")]));
    listeners.iter_mut().for_each(|listener| _ = listener.reply().ok());
}

#[test]
fn the_listening_connection_does_not_take_the_last_place_for_a_holder() {
    let world = World::builder(3).database("max_backends = 3").start();
    drop(world.crowd("SELECT 1"));
    let mut holders = holders(&world, 2);
    holders[0].sql("LISTEN c");
    eventually("the state check", || world.sessions("query LIKE '%pg_listening_channels%' AND usename = 'app'") > 0);
    holders[0].sql("SELECT 1");
    assert_eq!(world.connect().sql("NOTIFY c; SELECT 1"), "1");
    holders[0].until("A");

    // It gives the backend up once its channels are all that it holds.
    holders[0].sql("SELECT pg_advisory_unlock_all()");
    eventually("the listening connection", || world.sessions("application_name = 'pgpin listen'") == 1);
    world.connect().sql("NOTIFY c");
    holders[0].until("A");
}

#[test]
fn a_listener_does_not_pin_the_last_backend_either() {
    let world = World::new(2);
    let mut listener = world.connect();
    listener.sql("LISTEN c");
    drop(world.crowd("SELECT 1"));
    let _holder = holders(&world, 1);
    listener.sql("NOTIFY other");
    listener.send(&[query("SELECT pg_try_advisory_lock(7)")]);
    world.wait_for_queue(1);
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn a_busy_client_that_has_released_its_lock_leaves_its_room_to_another_pool() {
    let world = World::builder(2).database("max_backends = 3").start();
    let (mut busy, mut other) = (world.connect(), world.login().user("other").connect());
    busy.sql("SELECT pg_advisory_lock(n) FROM generate_series(1, 1) n");
    busy.sql("SELECT pg_advisory_unlock(n) FROM generate_series(1, 1) n");
    other.send(&[query("SELECT pg_advisory_lock(2)")]);
    eventually("the lock", || busy.sql("SELECT 1") == "1" && world.advisory_locks(true) == 1);
}

#[test]
fn a_statement_can_be_cancelled_when_an_idle_pool_has_the_rest_of_the_cap() {
    let world = World::builder(1).database("max_backends = 3").start();
    let mut canceller = world.connect();
    world.login().user("other").connect().sql("SELECT 1");
    let mut sleeper = started(&world, "SELECT pg_sleep(60)");
    world.wait_until_blocked();
    let pid =
        world.observe("SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()");
    assert_eq!(canceller.sql(format!("SELECT pg_cancel_backend({pid})")), "t");
    assert_eq!(sleeper.reply().outcome(), "57014");
}

#[test]
fn a_client_with_a_session_of_its_own_keeps_its_pid_and_stops_nobody() {
    let world = World::builder(1).top("pinned_pool_size = 3").start();
    let mut sessions = [(); 3].map(|()| {
        let mut client = world.login().param("pgpin.pool_mode", "session").connect();
        (client.sql("SELECT pg_backend_pid()"), client)
    });
    assert_eq!(world.crowd("SELECT 1").answer(), "1");
    for (pid, client) in &mut sessions {
        assert_eq!(client.sql("SELECT pg_backend_pid()"), *pid);
    }
    assert_eq!(sessions[0].1.key_pid().to_string(), sessions[0].0);
}

#[test]
fn a_reserve_backend_is_used_again_and_closes_once_it_is_idle() {
    let world = World::builder(1).top("reserve_pool_size = 1\nreserve_pool_timeout = \"3s\"").start();
    let crowd = world.crowd("SELECT 1");
    let mut client = world.connect();
    let pid = client.sql("SELECT pg_backend_pid()");
    std::thread::sleep(Duration::from_millis(120));
    assert_eq!(client.sql("SELECT pg_backend_pid()"), pid);
    eventually_eq("backends", 1, || world.sessions(BACKENDS));
    drop(crowd);
}

#[test]
fn a_client_that_no_free_backend_fits_gets_a_new_one_and_holds_up_nobody() {
    let world = World::new(1);
    let fill = "CREATE TEMP TABLE x AS SELECT 1; DROP TABLE x";
    world.connect().sql(fill);
    // Each of them would make a new backend unfit again, if it got there first.
    beside(
        &world,
        3,
        |_, client| drop(client.sql(fill)),
        || {
            for _ in 0..3 {
                world.connect().sql(fill);
                assert_eq!(world.connect().sql("SET temp_buffers = '16MB'; SHOW temp_buffers"), "16MB");
            }
        },
    );
    assert!(world.counter("replacements") >= 3);
}

#[test]
fn holders_leave_a_backend_under_the_roles_own_limit() {
    let cluster = Cluster::start();
    cluster.admin().sql("ALTER ROLE app CONNECTION LIMIT 4");
    let world = World::builder(10).top(AUTO).start_on(&cluster);
    let _holders = holders(&world, 3);
    let mut next = started(&world, "SELECT pg_try_advisory_lock(99)");
    assert_eq!(next.reply_within(Duration::from_millis(300)), None);
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn a_single_connection_serves_both_a_new_function_and_the_catalog() {
    let enter = |name| {
        format!(
            "CREATE FUNCTION {name}() RETURNS text LANGUAGE sql AS $$SELECT set_config('app.{name}', 'in', false)$$"
        )
    };
    let world = World::builder(1).database("max_backends = 1").schema(&enter("old")).start();
    let (mut author, mut other) = (world.connect(), world.connect());
    author.sql(format!("{}; SELECT new()", enter("new")));
    assert_eq!(other.sql("SELECT coalesce(current_setting('app.new', true), 'unset')"), "unset");
    assert_eq!(author.sql("SHOW app.new"), "in");
}

#[test]
fn holders_leave_the_pool_just_after_the_control_connection_has_given_way() {
    let cluster = Cluster::start();
    let world = World::builder(2).top(AUTO).database("max_backends = 5").start_on(&cluster);
    let mut holders = holders(&world, 3);
    world.crowd("SELECT 1").members.into_iter().for_each(|(_, mut client)| drop(client.sql("COMMIT")));
    holders.iter_mut().for_each(|holder| drop(holder.sql("SELECT pg_advisory_unlock_all()")));
    eventually("the spares to close", || world.sessions(BACKENDS) <= 2);
    let _holders = self::holders(&world, 2);
    assert_eq!(world.connect().sql("SELECT 1"), "1");
}

#[test]
fn a_dial_that_hangs_keeps_no_client_from_another_threads_backend() {
    let world = World::builder(10).top("threads = 2").timeout("connect", "10min").link().start();
    let mut clients = [(); 2].map(|()| world.connect());
    let pid = clients[0].sql("SELECT pg_backend_pid()");
    world.link().set_admission(Admission::Ignore);
    assert_eq!(clients[1].sql("SELECT pg_backend_pid()"), pid);
}
