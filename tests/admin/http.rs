//! The HTTP port: probes, metrics, and who may read them.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ClientConnection, StreamOwned};

use crate::namespace::{add_address, in_a_namespace};
use crate::support::message::query;
use crate::support::{Authority, Certificate, Cluster, PASSWORD, PATIENCE, Pgpin, World, eventually_eq};

/// The whole response to a request with these first lines.
pub fn request(pgpin: &Pgpin, head: &str) -> String {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, pgpin.http_port)).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    exchange(stream, head)
}

fn exchange(mut stream: impl Read + Write, head: &str) -> String {
    stream.write_all(format!("{head}\r\n\r\n").as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn status(pgpin: &Pgpin, head: &str) -> u16 {
    request(pgpin, head).split(' ').nth(1).unwrap().parse().unwrap()
}

#[test]
fn probes_answer_and_nothing_can_be_changed() {
    let world = World::new(1);
    let pgpin = world.pgpin();
    assert_eq!(
        ["/healthz", "/readyz", "/metrics", "/", "/x"].map(|path| pgpin.http_get(path).0),
        [200, 200, 200, 200, 404]
    );
    assert_eq!(status(pgpin, "POST / HTTP/1.1\r\nHost: localhost"), 405);
    assert_eq!(status(pgpin, "not http"), 400);
    pgpin.console().sql("PAUSE");
    assert_eq!(pgpin.http_get("/readyz").0, 200, "a paused pgpin still takes clients");
}

#[test]
fn metrics_follow_what_happens() {
    let world = World::builder(1).timeout("queue", "200ms").start();
    let (pgpin, mut holder, mut other) = (world.pgpin(), world.connect(), world.connect());
    holder.sql("SELECT pg_advisory_lock(1)");
    assert_eq!(other.query("SELECT 1").outcome(), "53300");
    let labels = format!(r#"database="{}",user="app""#, world.db.name);
    for (name, more, value) in [
        ("pgpin_clients", "", 2.0),
        ("pgpin_pool_size", "", 1.0),
        ("pgpin_backends", r#",state="held""#, 1.0),
        ("pgpin_pinned_clients", r#",reason="advisory_lock""#, 1.0),
        ("pgpin_timeouts_total", r#",timeout="queue""#, 1.0),
        ("pgpin_lost_leases_total", "", 0.0),
    ] {
        assert_eq!(pgpin.metric(name, &format!("{labels}{more}")), value, "{name}");
    }
    assert!(pgpin.metric("pgpin_oldest_idle_lock_seconds", "") >= 0.2);

    holder.crash();
    eventually_eq("cleanups", 1.0, || pgpin.metric("pgpin_cleanups_total", ""));
    assert_eq!(pgpin.metric("pgpin_pins_total", "advisory_lock"), 1.0);
    assert_eq!(pgpin.metric("pgpin_pin_duration_seconds_bucket", r#"le="0.1""#), 0.0);
    assert_eq!(pgpin.metric("pgpin_pin_duration_seconds_bucket", r#"le="600""#), 1.0);
    assert_eq!(pgpin.metric("pgpin_pin_duration_seconds_count", ""), 1.0);
    other.send(&[query("SELECT 1")]);
    other.reply().ok();
    assert!(pgpin.metric("pgpin_queue_wait_seconds_count", "") >= 1.0);
}

#[test]
fn a_databases_name_stays_inside_its_label() {
    let db = Cluster::shared().database();
    let entry = format!("[databases.\"*\"]\nurl = \"postgres://127.0.0.1:{}/{}\"", db.port, db.name);
    let world = World::builder(1).tables(&entry).start();
    let _client = world.pgpin().connect("a\"} 1\nforged \\ <i>");
    assert_eq!(world.pgpin().metric("pgpin_clients", r#"{database="a\"} 1\nforged \\ <i>",user="app"}"#), 1.0);
    assert!(
        world.pgpin().http_get("/metrics").1.lines().all(|line| line.starts_with("pgpin_") || line.starts_with("# "))
    );
    assert!(world.pgpin().http_get("/").1.contains("forged \\ &lt;i&gt;"));
}

#[test]
fn on_loopback_another_sites_name_gets_nothing() {
    let world = World::new(1);
    let with_host = |path, host| status(world.pgpin(), &format!("GET {path} HTTP/1.1\r\nHost: {host}"));
    assert_eq!(world.pgpin().http_get("/").0, 200);
    assert_eq!(["/", "/metrics", "/readyz"].map(|path| with_host(path, "rebound.example:9930")), [421, 421, 200]);
    assert_eq!(with_host("/", "localhost:8080"), 200);
}

fn on_every_address(top: &str) -> Pgpin {
    let config = World::builder(1).top(top).config("postgres", Cluster::shared().port);
    let pgpin = Pgpin::toml(&config.replace("127.0.0.1:{http_port}", "0.0.0.0:{http_port}"));
    assert_eq!(pgpin.http_get("/readyz").0, 200);
    pgpin
}

fn page_as(pgpin: &Pgpin, user: &str, password: &str) -> u16 {
    status(pgpin, &page_request(user, password))
}

fn page_request(user: &str, password: &str) -> String {
    let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
    format!("GET / HTTP/1.1\r\nHost: pgpin.example\r\nAuthorization: Basic {login}")
}

#[test]
fn off_loopback_the_page_needs_an_admins_password() {
    let pgpin = on_every_address(r#"stats_users = ["other"]"#);
    let refusal = request(&pgpin, "GET / HTTP/1.1\r\nHost: localhost");
    assert!(refusal.starts_with("HTTP/1.1 401") && refusal.contains("www-authenticate: Basic"), "{refusal}");
    for (user, password) in [("app", "hunter2"), ("app", ""), ("other", PASSWORD), ("nobody", PASSWORD)] {
        assert_eq!(page_as(&pgpin, user, password), 401, "{user}");
    }
    assert_eq!(page_as(&pgpin, "app", PASSWORD), 200);
    assert_eq!(pgpin.http_get("/metrics").0, 200);
    assert!(!pgpin.log().contains("hunter2"));
}

#[test]
fn across_a_network_the_password_is_taken_only_over_tls() {
    in_a_namespace(|| {
        let (authority, address) = (Authority::new(), Ipv4Addr::new(192, 0, 2, 1));
        add_address(address);
        let Certificate { cert_path, key_path, .. } = &authority.server();
        let pgpin = on_every_address(&format!("tls = {{ cert = {cert_path:?}, key = {key_path:?} }}"));
        let connect = || TcpStream::connect((address, pgpin.http_port)).unwrap();
        let secure = || {
            let name = "localhost".try_into().unwrap();
            StreamOwned::new(ClientConnection::new(authority.client_config(None).into(), name).unwrap(), connect())
        };
        let refusal = exchange(connect(), &page_request("app", PASSWORD));
        assert!(refusal.starts_with("HTTP/1.1 403") && !refusal.contains("www-authenticate"), "{refusal}");
        assert!(exchange(connect(), "GET /metrics HTTP/1.0").starts_with("HTTP/1.0 200"));
        assert!(exchange(secure(), &page_request("app", "hunter2")).starts_with("HTTP/1.1 401"));
        assert!(exchange(secure(), &page_request("app", PASSWORD)).trim_end().ends_with("</html>"));
    });
}

#[test]
fn trust_does_not_open_the_page() {
    assert_eq!(page_as(&on_every_address(r#"auth.method = "trust""#), "app", "anything"), 401);
}

#[test]
fn silent_connections_are_closed_and_keep_no_probe_out() {
    let world = World::new(1);
    assert_eq!(world.pgpin().http_get("/healthz").0, 200);
    let connect = |_| TcpStream::connect((Ipv4Addr::LOCALHOST, world.pgpin().http_port)).unwrap();
    let silent: Vec<_> = (0..300).map(connect).collect();
    assert_eq!(world.pgpin().http_get("/healthz").0, 200);
    for mut stream in silent {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.read_to_end(&mut Vec::new()).expect("a close");
    }
}
