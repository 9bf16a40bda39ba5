//! The first packets: versions, options, encryption that is not on offer, and what is not Postgres at all.

use crate::rig::{APP, serve};
use crate::support::message::{frame, packet, query, ssl_request, startup};
use crate::support::{Login, eventually};

fn gss_request() -> Vec<u8> {
    packet(&(1234 << 16 | 5680_u32).to_be_bytes())
}

#[test]
fn the_protocol_version_is_negotiated() {
    let (pgpin, _db) = serve(APP);
    let outcome = |login: Login| {
        let mut client = login.connect();
        assert_eq!(client.sql("SELECT 1"), "1");
        let negotiations: Vec<_> = client.greeting.tagged(b'v').map(|message| message.body.clone()).collect();
        (negotiations, client.key.len())
    };
    assert_eq!(outcome(pgpin.login("db")), (vec![], 8));
    assert_eq!(outcome(pgpin.login("db").protocol(2)), (vec![], 36));
    assert_eq!(outcome(pgpin.login("db").protocol(9999)), (vec![b"\0\x03\0\x02\0\0\0\0".to_vec()], 36));
    assert_eq!(outcome(pgpin.login("db").param("_pq_.x", "")), (vec![b"\0\x03\0\0\0\0\0\x01_pq_.x\0".to_vec()], 8));
}

#[test]
fn options_mean_what_they_mean_to_postgres() {
    let (pgpin, db) = serve(APP);
    let settings = "SELECT concat_ws('|', current_setting('work_mem'), current_setting('datestyle'), \
        current_setting('enable_seqscan'), coalesce(current_setting('a.b', true), ''), \
        current_setting('application_name'))";
    let outcome =
        |login: Login, options| match login.param("application_name", "x").param("options", options).try_connect() {
            Ok(mut client) => client.sql(settings),
            Err(failure) => failure.error().code().to_owned(),
        };
    for options in [
        "",
        " -c\twork_mem=5MB  -ca.b=x\\ \\\\y=z ",
        "--work-mem=6MB --datestyle=German,\\ YMD -c work_mem=7MB --",
        "-c application_name=loses -S 100 -fs -e",
        "-c work_mem",
        "-c work_mem=lots",
        "-c no_such_setting=1",
        "stray",
        "-c",
    ] {
        assert_eq!(outcome(pgpin.login("db"), options), outcome(db.login(), options), "{options:?}");
    }
}

#[test]
fn the_config_can_amend_a_login() {
    let lines =
        "ignore_startup_parameters = ['work_mem', 'options']\napplication_name_add_host = true\nlogin_notice = 'hi'";
    let (pgpin, _db) = serve(&format!("{APP}\n{lines}"));
    let login =
        pgpin.login("db").param("Work_Mem", "9MB").param("options", "-Z -c a.b=c").param("application_name", "web");
    let mut client = login.connect();
    let address = client.socket().local_addr().unwrap().as_socket().unwrap();
    assert_eq!(client.sql("SHOW application_name"), format!("web - {address}"));
    assert_eq!((client.sql("SHOW work_mem"), client.sql("SHOW a.b")), ("4MB".into(), "c".into()));
    assert_eq!(client.greeting.notices()[0].message(), "hi");
}

#[test]
fn encryption_is_declined_once_of_each_kind() {
    let (pgpin, _db) = serve(APP);
    let login = pgpin.login("db");
    let mut client = login.try_open().unwrap();
    for request in [gss_request(), ssl_request()] {
        client.send(&[request]);
        assert_eq!(client.try_read_byte().unwrap(), b'N');
    }
    login.startup().iter().for_each(|&byte| client.send(&[vec![byte]]));
    login.try_authenticate(&mut client).unwrap();
    assert_eq!(client.sql("SELECT 1"), "1");

    let mut client = login.try_open().unwrap();
    client.send(&[ssl_request(), ssl_request()]);
    assert_eq!(client.try_read_byte().unwrap(), b'N');
    assert_eq!(client.wait_for_close().unwrap().code(), "08P01");
}

#[test]
fn a_query_may_come_in_the_same_write_as_the_login() {
    let (pgpin, _db) = serve(&format!("{APP}\nauth.method = 'trust'"));
    let login = pgpin.login("db");
    let mut client = login.try_open().unwrap();
    client.send(&[login.startup(), query("SELECT 'early'")]);
    login.try_authenticate(&mut client).unwrap();
    assert_eq!(client.reply().value(), "early");
}

#[test]
fn what_is_not_a_login_ends_at_once() {
    let (pgpin, _db) = serve(&format!("{APP}\ntimeouts.login = 'off'"));
    let login = pgpin.login("db");
    let ending = |bytes: &[&[u8]]| {
        let mut client = login.try_open().unwrap();
        client.send(&[bytes.concat()]);
        client.wait_for_close().map(|error| error.code().to_owned()).unwrap_or_default()
    };
    for junk in [&b"G"[..], b"\x16\x03\x01", b"\0\x01", b"\0\0\x40\0", b"\0\0\0\x04", b"PROXY UNKNOWN\r\n"] {
        assert_eq!(ending(&[junk]), "", "{junk:?}");
    }
    assert_eq!(ending(&[b"\0\0\x01\x28\0\x02\0\0"]), "0A000");
    assert_eq!(ending(&[&startup(0, &[("database", "db")])]), "28000");
    assert_eq!(ending(&[&packet(b"\0\x03\0\0user\0app")]), "08P01");
    assert_eq!(ending(&[&login.startup(), &query("SELECT 1")]), "08P01");
    assert_eq!(ending(&[&login.startup(), b"p\0\x01\0\x04"]), "08P01");
    assert_eq!(ending(&[&login.startup(), &frame(b'p', b"SCRAM-SHA-1\0\0\0\0\x01x")]), "08P01");
}

#[test]
fn a_name_cannot_forge_a_log_line_and_no_password_is_logged() {
    for format in ["text", "json"] {
        let (pgpin, _db) =
            serve(&format!("{APP}\nauth.method = 'plain'\nlog.level = 'trace'\nlog.format = '{format}'"));
        pgpin.login("db").user("x\nFORGED \x1b[2J").password("hunter2").refusal();
        pgpin.connect("db").sql("SELECT 1");
        eventually("the refusal in the log", || pgpin.log().contains("no such user"));
        let log = pgpin.log();
        assert!(!log.contains("\nFORGED") && !log.contains(['\x1b']), "{log}");
        assert!(!log.contains("hunter2") && !log.contains("secret"), "{log}");
        let is_json = |line| serde_json::from_str::<serde_json::Value>(line).is_ok_and(|it| it["message"].is_string());
        assert!(log.lines().take(3).all(|line| is_json(line) == (format == "json")), "{log}");
    }
}

#[test]
fn a_client_may_ask_for_session_pooling_and_for_no_weaker_mode() {
    let (pgpin, _db) = serve(APP);
    for login in [
        pgpin.login("db").param("pgpin.pool_mode", "session"),
        pgpin.login("db").param("options", "-c PGPIN.pool_mode=Transaction"),
    ] {
        assert_eq!(login.connect().sql("SELECT current_setting('pgpin.pool_mode', true) IS NULL"), "t");
    }
    for mode in ["statement", "sesion", ""] {
        assert_eq!(pgpin.login("db").param("pgpin.pool_mode", mode).refusal().code(), "22023");
    }
}
