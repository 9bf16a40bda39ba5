//! Clients wait through a short outage, and hear the real reason in a long one.

use std::thread;
use std::time::Duration;

use crate::dialer::url;
use crate::support::message::query;
use crate::support::{Cluster, Login, Pgpin, World, eventually};

/// Logs in while the server is down, and starts that once pgpin has tried it.
#[track_caller]
fn assert_waits(cluster: &mut Cluster, pgpin: &Pgpin, login: Login) {
    let mut console = pgpin.console();
    cluster.stop();
    thread::scope(|scope| {
        let client = scope.spawn(|| login.connect().sql("SHOW DateStyle"));
        eventually("a failed login", || console.query("SHOW HOSTS").records()[0]["state"] == "failing");
        cluster.restart();
        assert_eq!(client.join().unwrap(), "German, DMY");
    });
}

#[test]
fn a_login_that_needs_the_server_waits_through_a_restart() {
    let mut cluster = Cluster::start();
    let world = World::builder(1).timeout("outage", "25s").timeout("login", "1min").start_on(&cluster);
    assert_waits(&mut cluster, world.pgpin(), world.login().param("DateStyle", "German"));

    let pass_through = Pgpin::toml(&format!(
        "listen = ['127.0.0.1:{{port}}']\nadmins = ['app']\nauth.method = 'postgres'\n\
         timeouts = {{ outage = '25s', login = '1min' }}\ndatabases.postgres.url = '{}'",
        url(cluster.port, "postgres")
    ));
    let login = pass_through.login("postgres").user("other").param("DateStyle", "German");
    assert_waits(&mut cluster, &pass_through, login);
}

#[test]
fn a_statement_waits_through_a_restart() {
    let mut cluster = Cluster::start();
    let world = World::builder(1).timeout("outage", "25s").start_on(&cluster);
    let mut client = world.connect();
    cluster.stop();
    client.send(&[query("SELECT 1")]);
    assert_eq!(client.reply_within(Duration::from_secs(2)), None);
    cluster.restart();
    assert_eq!(client.reply().outcome(), "1");
}

#[test]
fn a_long_outage_or_a_refusal_gives_the_real_reason() {
    let mut cluster = Cluster::start();
    let patient = World::builder(1).timeout("outage", "10min").timeout("queue", "1h").start_on(&cluster);
    let world = World::builder(1).timeout("outage", "1s").start_on(&cluster);
    cluster.admin().sql("ALTER ROLE other PASSWORD 'changed'; ALTER ROLE app CONNECTION LIMIT 0");
    assert_eq!(patient.login().user("other").refusal().code(), "28P01");
    assert_eq!(patient.login().refusal().code(), "53300");
    let config = World::builder(1).timeout("outage", "10min").timeout("queue", "1h").config("postgres", cluster.port);
    let needs_tls = Pgpin::toml(&config.replace("/postgres\"", "/postgres?sslmode=require\""));
    assert!(needs_tls.login("postgres").refusal().message().contains("does not support TLS"));

    cluster.stop();
    let error = world.login().refusal();
    assert!(error.code() == "08001" && error.message().contains("refused"), "{error:?}");
}

#[test]
fn a_client_is_told_the_new_primarys_parameters() {
    let mut primary = Cluster::start();
    let standby = primary.standby();
    standby.admin().sql("ALTER SYSTEM SET IntervalStyle = 'iso_8601'");
    standby.admin().sql("SELECT pg_reload_conf()");
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", primary.port, standby.port);
    let pgpin = Pgpin::url(&format!("postgres://app:secret@{hosts}/postgres?target_session_attrs=read-write"));
    let mut client = pgpin.connect("postgres");
    assert_eq!(client.sql("SELECT interval '1 day'"), "1 day");
    primary.stop();
    standby.promote();
    assert_eq!(client.sql("SELECT interval '1 day'"), "P1D");
    assert_eq!((&*client.parameters["IntervalStyle"], &*client.parameters["in_hot_standby"]), ("iso_8601", "off"));
}
