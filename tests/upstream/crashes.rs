//! A crash of Postgres is told from a clean restart, before the next backend is handed out.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::dialer::{Dialer, url};
use crate::scene::after;
use crate::support::{Cluster, World, eventually, eventually_eq};

/// The count that comes with the first backend that can be had.
#[track_caller]
fn crashes(dialer: &Dialer) -> u64 {
    let mut backend = None;
    eventually("a backend", || backend.insert(dialer.dial()).is_ok());
    let count = backend.unwrap().unwrap().crashes;
    assert_eq!(dialer.upstream.crashes(), count);
    count
}

#[test]
fn only_a_crash_is_counted() {
    let mut cluster = Cluster::start();
    let dialer = Dialer::new(&url(cluster.port, "postgres"));
    dialer.upstream.set_active(true);
    assert_eq!(crashes(&dialer), 0);
    let reset_at = || cluster.admin().sql("SELECT stats_reset FROM pg_stat_archiver");
    let before = reset_at();
    cluster.admin().sql("SELECT pg_stat_reset_shared('archiver')");
    // Before Postgres 15, a process of its own does that a moment later.
    eventually("the reset", || reset_at() != before);
    assert_eq!(crashes(&dialer), 0, "after the statistics were reset by hand");
    cluster.restart();
    assert_eq!(crashes(&dialer), 0, "after a clean restart");
    cluster.crash();
    cluster.restart();
    assert_eq!(crashes(&dialer), 1, "after an immediate shutdown");

    // The postmaster survives this one.
    let (mut victim, mut witness) = (cluster.admin(), cluster.admin());
    kill(Pid::from_raw(victim.sql("SELECT pg_backend_pid()").parse().unwrap()), Signal::SIGKILL).unwrap();
    witness.wait_for_close();
    assert_eq!(crashes(&dialer), 2, "after a backend was killed");
    cluster.restart();
    assert_eq!(crashes(&dialer), 2, "after another clean restart");
}

#[test]
fn a_failover_is_counted() {
    let mut primary = Cluster::start();
    let standby = primary.standby();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port, standby.port);
    let dialer = Dialer::new(&format!("postgres://{hosts}/postgres?target_session_attrs=primary"));
    assert_eq!(crashes(&dialer), 0);
    primary.stop();
    standby.promote();
    assert_eq!(crashes(&dialer), 1);
}

#[test]
fn balanced_hosts_are_not_taken_for_crashes_and_one_can_be_asked_for() {
    let primary = Cluster::start();
    let standby = primary.standby();
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port, standby.port);
    let dialer = Dialer::new(&format!("postgres://{hosts}/postgres?load_balance_hosts=round-robin"));
    let servers = [(); 4].map(|()| dialer.dial().unwrap().identity.server);
    assert!(servers[0] != servers[1] && servers[..2] == servers[2..]);
    for server in [servers[1], servers[1], servers[0], servers[0]] {
        assert_eq!(dialer.run(dialer.upstream.dial_on(server)).unwrap().identity.server, server);
    }
    assert_eq!(dialer.upstream.crashes(), 0);
}

#[test]
fn a_crash_disconnects_those_whose_writes_it_may_have_lost() {
    let mut cluster = Cluster::start();
    let world = World::builder(2).schema("CREATE UNLOGGED TABLE stage (); CREATE TABLE t ()").start_on(&cluster);
    world.observe("GRANT ALL ON t TO other; ALTER ROLE other SET synchronous_commit = off");
    let mut by_default = world.login().user("other").connect();
    by_default.sql("INSERT INTO t DEFAULT VALUES");
    let mut hasty = after(&world, "SET synchronous_commit = off");
    hasty.sql("INSERT INTO t DEFAULT VALUES");
    let mut losers = [after(&world, "INSERT INTO stage DEFAULT VALUES"), hasty, by_default];
    let mut careful = after(&world, "INSERT INTO t DEFAULT VALUES");
    let mut console = world.pgpin().console();
    let mut settle = || eventually("no client on a backend", || console.query("SHOW ACTIVITY").rows().is_empty());

    settle();
    cluster.restart();
    for client in losers.iter_mut().chain([&mut careful]) {
        eventually_eq("after a clean restart", "1", || client.query("SELECT count(*) FROM (SELECT) AS t").outcome());
    }
    settle();
    cluster.crash();
    cluster.restart();
    eventually_eq("a careful client", "1", || careful.query("SELECT 1").outcome());
    for (index, mut client) in losers.into_iter().enumerate() {
        eventually("its end", || match client.try_query("SELECT 1") {
            Ok(reply) => reply.error().unwrap_or_else(|| panic!("client {index} was served")).severity() == "FATAL",
            Err(_) => true,
        });
    }
}
