//! Several hosts, a real standby, and its promotion.

use crate::dialer::{Dialer, assert_error};
use crate::namespace::{in_a_namespace, use_hosts};
use crate::scene::{PAST_THE_LEASE, expect_end};
use crate::support::link::Admission;
use crate::support::message::query;
use crate::support::{Client, Cluster, Database, Link, Pgpin, Scratch, World, eventually, eventually_eq};

struct Pair {
    primary: Cluster,
    standby: Cluster,
    db: Database,
}

impl Pair {
    fn new() -> Self {
        let primary = Cluster::start();
        let db = primary.database();
        db.connect().sql("CREATE TABLE t (id int)");
        Self { standby: primary.standby(), primary, db }
    }

    fn url(&self, ports: &[u16], query: &str) -> String {
        let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
        format!("postgres://{}/{}?{query}", hosts.join(","), self.db.name)
    }

    fn pgpin(&self, ports: &[u16], query: &str, lease: &str) -> Pgpin {
        let config = World::builder(4).timeout("lease", lease).timeout("connect", "2s").config(&self.db.name, 1);
        Pgpin::toml(&config.replace(&format!("postgres://127.0.0.1:1/{}", self.db.name), &self.url(ports, query)))
    }

    /// One that holds a lock, and one that holds nothing but a setting. A backend is left free, too.
    fn clients(&self, pgpin: &Pgpin) -> [Client; 2] {
        let [mut holder, mut bystander] = [(); 2].map(|()| pgpin.connect(&self.db.name));
        holder.sql("SELECT pg_advisory_lock(7)");
        bystander.sql("SET work_mem = '7MB'");
        // A setting is safe once pgpin has read it back.
        eventually("a free backend", || {
            pgpin.console().query("SHOW POOLS").records().iter().any(|pool| pool["sv_idle"] != "0")
        });
        assert_eq!(bystander.sql("SHOW port"), self.primary.port.to_string());
        [holder, bystander]
    }

    #[track_caller]
    fn expect_to_carry_on(&self, bystander: &mut Client) {
        eventually_eq("the server", self.standby.port.to_string(), || bystander.query("SHOW port").outcome());
        assert_eq!(bystander.sql("INSERT INTO t VALUES (1) RETURNING current_setting('work_mem')"), "7MB");
        assert_eq!(bystander.sql("SELECT pg_try_advisory_lock(7)"), "t");
    }
}

#[test]
fn target_session_attrs_chooses_as_libpq_does() {
    let pair = Pair::new();
    let (primary, standby) = (pair.primary.port, pair.standby.port);
    let dial = |ports: &[u16], attrs| Dialer::new(&pair.url(ports, &format!("target_session_attrs={attrs}"))).dial();
    for (ports, attrs, expected) in [
        ([standby, primary], "any", standby),
        ([standby, primary], "read-write", primary),
        ([standby, primary], "primary", primary),
        ([primary, standby], "read-only", standby),
        ([primary, standby], "standby", standby),
        ([primary, standby], "prefer-standby", standby),
        ([primary, primary], "prefer-standby", primary),
    ] {
        assert_eq!(dial(&ports, attrs).unwrap().identity.address.port(), Some(expected), "{attrs}");
    }
    assert_error(&dial(&[standby], "primary").err().unwrap(), "08001", "is not primary");
}

#[test]
fn after_a_crash_holders_are_disconnected_and_others_carry_on() {
    let mut pair = Pair::new();
    let pgpin = pair.pgpin(&[pair.standby.port, pair.primary.port], "target_session_attrs=read-write", "30s");
    let [mut holder, mut bystander] = pair.clients(&pgpin);
    pair.primary.crash();
    assert!(holder.wait_for_close().is_some());
    eventually("pgpin to notice", || pgpin.log().matches("backend disconnected").count() == 2);
    let error = bystander.query("SELECT 1").error().unwrap();
    assert_eq!((error.severity(), error.code()), ("ERROR", "08001"));
    pair.standby.promote();
    pair.expect_to_carry_on(&mut bystander);
}

#[test]
fn a_primary_that_falls_silent_is_left() {
    let pair = Pair::new();
    let link = Link::to(pair.primary.port);
    let pgpin = pair.pgpin(&[link.port, pair.standby.port], "target_session_attrs=primary", "3s");
    let [mut holder, mut bystander] = pair.clients(&pgpin);
    link.set_admission(Admission::Ignore);
    link.forget();
    pair.standby.promote();
    expect_end(&mut holder, "08006", "lease");
    std::thread::sleep(PAST_THE_LEASE / 4);
    pair.expect_to_carry_on(&mut bystander);
}

/// The old primary stays up, and its locks with it.
#[test]
fn a_switchover_retires_the_old_primarys_backends() {
    let pair = Pair::new();
    let pgpin = pair.pgpin(&[pair.primary.port, pair.standby.port], "target_session_attrs=read-write", "6s");
    let [mut holder, mut bystander] = pair.clients(&pgpin);
    pair.standby.promote();
    let mut admin = pair.primary.admin();
    admin.sql("ALTER SYSTEM SET default_transaction_read_only = on");
    admin.sql("SELECT pg_reload_conf()");
    expect_end(&mut holder, "57P01", "moved to another server");
    pair.expect_to_carry_on(&mut bystander);
    eventually_eq("sessions on the old primary", "0", || {
        admin.sql("SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'")
    });
}

#[test]
fn long_queries_hold_on_every_balanced_host() {
    let pair = Pair::new();
    let pgpin = pair.pgpin(&[pair.primary.port, pair.standby.port], "load_balance_hosts=round-robin", "3s");
    let mut clients = [(); 2].map(|()| pgpin.connect(&pair.db.name));
    let sql = format!("SELECT pg_is_in_recovery() FROM pg_sleep({})", PAST_THE_LEASE.as_secs());
    clients.iter_mut().for_each(|client| client.send(&[query(&sql)]));
    let mut answers = clients.map(|mut client| client.reply().value());
    answers.sort();
    assert_eq!(answers, ["f", "t"]);
}

#[test]
fn a_name_is_resolved_for_each_connection() {
    in_a_namespace(|| {
        let (cluster, dir) =
            (Cluster::builder().conf("listen_addresses = '127.0.0.1, 127.0.0.2'").start(), Scratch::new());
        use_hosts(&dir.write("hosts", "127.0.0.1 db.test\n"));
        let dialer = Dialer::new(&format!("postgres://db.test:{}/postgres", cluster.port));
        dialer.upstream.set_active(true);
        let address = || dialer.dial().unwrap().identity.address.ip().unwrap().to_string();
        assert_eq!(address(), "127.0.0.1");
        dir.write("hosts", "127.0.0.2 db.test\n");
        assert_eq!(address(), "127.0.0.2");
        assert_eq!(dialer.sql("SELECT host(inet_server_addr())"), "127.0.0.2");
    });
}

#[test]
fn a_silent_host_costs_one_login_its_timeout_and_no_other() {
    let db = Cluster::shared().database();
    let silent = Link::to(db.port);
    silent.set_admission(Admission::Ignore);
    let url = format!(
        "postgres://127.0.0.1:{},127.0.0.1:{}/{}?target_session_attrs=read-write",
        silent.port, db.port, db.name
    );
    let pgpin = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}']\nauth.method = 'postgres'\ntimeouts.connect = '2s'\ndatabases.db.url = '{url}'"
    ));
    for user in ["app", "other", "postgres"] {
        assert_eq!(pgpin.login("db").user(user).connect().sql("SELECT 1"), "1");
    }
    assert_eq!(silent.accepted(), 1);
}

#[test]
fn a_host_that_one_pool_passes_over_stays_first_for_another() {
    let pair = Pair::new();
    let url = |query| pair.url(&[pair.primary.port, pair.standby.port], query);
    let pgpin = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}']\nusers.app.password = 'secret'\ndatabases.any.url = '{}'\ndatabases.reads.url = '{}'",
        url(""),
        url("target_session_attrs=standby")
    ));
    assert_eq!(["reads", "any"].map(|name| pgpin.connect(name).sql("SELECT pg_is_in_recovery()")), ["t", "f"]);
}
