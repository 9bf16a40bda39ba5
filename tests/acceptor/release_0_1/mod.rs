//! The files of release 0.1 still work: the examples of its manual and manifests, and its fencing schema.
//!
//! The files beside this one are as they were released, and are never edited.

use std::fs;

use crate::rig::current_user;
use crate::support::pgpin::Launch;
use crate::support::{Authority, Client, Cluster, Database, PASSWORD, Pgpin, free_port, output_of};

const EXAMPLE: &str = include_str!("config.example.toml");

/// What the manual's fragments leave out.
const DATABASE: &str = "\n[databases.app]\nurl = 'postgres://127.0.0.1:5432/app'\n";
const USER: &str = "\n[users.app]\npassword = 'change me'\n";

/// A pgpin for this file, with the test's own addresses and password in place of the example's.
fn launch(db: &Database, name: &str, text: &str) -> Launch {
    let server = format!("127.0.0.1:{}/{}", db.port, db.name);
    let replacements = [
        ("127.0.0.1:5432/app", server.as_str()),
        ("postgres:5432/app", &server),
        ("direct.db.internal:5432/app", &server),
        ("db1,db2/app", &format!("127.0.0.1:{},{server}", free_port())),
        ("host=db.internal", &format!("host=127.0.0.1 port={} dbname={}", db.port, db.name)),
        ("pgpin-peers:6432", "127.0.0.1:{port}"),
        ("127.0.0.1:9930", "127.0.0.1:{http_port}"),
        ("0.0.0.0:9930", "127.0.0.1:{http_port}"),
        ("/etc/pgpin", "{dir}"),
        ("change me", PASSWORD),
    ];
    let text = replacements.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    Pgpin::launch().file(name, &text).arg(name).arg("--listen").arg("127.0.0.1:{port}")
}

fn serve(db: &Database, toml: &str) -> Pgpin {
    launch(db, "pgpin.toml", toml).file("password", PASSWORD).start()
}

#[test]
fn the_whole_configs_serve() {
    let db = Cluster::shared().database();
    for (config, pool_size) in
        [(EXAMPLE, "20"), (include_str!("deployment.toml"), "20"), (include_str!("sidecar.toml"), "5")]
    {
        let pgpin = serve(&db, config);
        assert_eq!(pgpin.connect("app").sql("SELECT current_database()"), db.name);
        let databases = pgpin.console().query("SHOW DATABASES").ok().records();
        assert_eq!(databases.iter().find(|row| row["name"] == "app").unwrap()["pool_size"], pool_size);
    }
}

#[test]
fn the_tls_example_and_the_example_config_s_commented_settings_serve() {
    let (db, authority) = (Cluster::shared().database(), Authority::new());
    let certificate = authority.server();
    let is_setting = |rest: &&str| rest.starts_with('[') || rest.split(' ').nth(1) == Some("=");
    let uncommented = EXAMPLE.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    for config in [[include_str!("tls.toml"), DATABASE, USER].concat(), uncommented.collect::<Vec<_>>().join("\n")] {
        let pgpin = launch(&db, "pgpin.toml", &config)
            .file("server.crt", &fs::read_to_string(&certificate.cert_path).unwrap())
            .file("server.key", &fs::read_to_string(&certificate.key_path).unwrap())
            .start();
        assert_eq!(current_user(&pgpin.login("app").tls(authority.client_config(None))), "app");
        assert!(pgpin.login("app").try_connect().is_err(), "a client with no TLS got in");
    }
}

#[test]
fn the_timeouts_example_applies() {
    let db = Cluster::shared().database();
    let example = include_str!("timeouts.toml").replace("migrations", "other");
    let pgpin = serve(&db, &[&example, DATABASE, USER, &USER.replace("users.app", "users.other")].concat());
    let timeouts = "SELECT current_setting('statement_timeout') || ' ' || current_setting('lock_timeout')";
    assert_eq!(pgpin.connect("app").sql(timeouts), "30s 0");
    assert_eq!(pgpin.login("app").user("other").connect().sql(timeouts), "0 5s");
}

#[test]
fn the_failover_example_passes_over_a_dead_host() {
    let db = Cluster::shared().database();
    let pgpin = serve(&db, include_str!("failover.toml"));
    assert_eq!(pgpin.connect("app").sql("SELECT inet_server_port()"), db.port.to_string());
}

#[test]
fn the_auth_query_example_looks_users_up() {
    let db = Cluster::shared().database();
    db.admin().sql(format!("CREATE ROLE pgpin_auth LOGIN PASSWORD '{PASSWORD}'; {}", include_str!("look_up.sql")));
    let config = [include_str!("auth_query.toml"), DATABASE].concat();
    let pgpin = launch(&db, "pgpin.toml", &config).env("PGPIN_AUTH_PASSWORD", PASSWORD).start();
    assert_eq!(current_user(&pgpin.login("app")), "app");
    assert_eq!(pgpin.login("app").password("wrong").refusal().code(), "28P01");
}

#[test]
fn the_pgbouncer_ini_example_serves() {
    let db = Cluster::shared().database();
    let ini = [include_str!("pgbouncer.ini"), "auth_file = userlist.txt"].concat();
    let pgpin = launch(&db, "pgbouncer.ini", &ini).file("userlist.txt", &format!(r#""app" "{PASSWORD}""#)).start();
    assert_eq!(pgpin.connect("app").sql("SHOW statement_timeout"), "30s");
    assert_eq!(pgpin.http_get("/healthz").0, 200);
}

#[test]
fn the_fencing_schema_keeps_its_tokens_through_pgpin_and_through_a_new_install() {
    let draw = |client: &mut Client, key: &str| -> i64 {
        client.sql(format!("SELECT pg_advisory_xact_lock({key}); SELECT pgpin.fence({key})")).parse().unwrap()
    };
    let check = |client: &mut Client, key: &str, token: i64| {
        client.query(format!("SELECT pgpin.check_fence({key}, {token})")).outcome()
    };
    let db = Cluster::shared().database();
    let mut direct = db.connect();
    direct.sql(include_str!("fence.sql"));
    let mut tokens = ["42", "7, 1"].map(|key| (key, draw(&mut direct, key)));

    let pgpin = serve(&db, EXAMPLE);
    let mut client = pgpin.connect("app");
    let mut take_each_key_over = |client: &mut Client| {
        for (key, token) in &mut tokens {
            assert_eq!(check(client, key, *token), "t");
            let next = draw(client, key);
            assert!(next > *token, "{next} after {token}");
            assert_eq!(check(client, key, *token), "PF002");
            *token = next;
        }
    };
    take_each_key_over(&mut client);
    client.sql(output_of(Pgpin::command().arg("fence-sql")));
    take_each_key_over(&mut client);
}
