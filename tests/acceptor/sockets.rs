//! The listening sockets, and the PROXY protocol.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::rig::{APP, current_user, launch, proxy_header, serve};
use crate::support::{Authority, Cluster, Scratch};

#[test]
fn a_unix_socket_has_its_mode_survives_a_crash_and_is_removed() {
    let (mut pgpin, _db) =
        serve(&format!("{APP}\nlisten = ['{{dir}}', '127.0.0.1:{{port}}']\nunix_socket_mode = 0o750"));
    let file = pgpin.dir.join(&format!(".s.PGSQL.{}", pgpin.port));
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o750);
    pgpin.restart();
    assert_eq!(current_user(&pgpin.login("db").unix(pgpin.dir.path(), pgpin.port)), "app");
    pgpin.signal(Signal::SIGTERM);
    assert!(pgpin.process.wait().success() && !file.exists());
}

#[test]
fn a_second_instance_is_refused_and_harms_nothing() {
    let (db, shared) = (Cluster::shared().database(), Scratch::new());
    let unix = format!("'{}/.s.PGSQL.{{port}}'", shared.path().display());
    let first = launch(&db, &format!("{APP}\nlisten = [{unix}, '127.0.0.1:{{port}}']")).start();
    for listen in [&unix, "'127.0.0.1:{port}'"] {
        let mut second = launch(&db, &format!("{APP}\nlisten = [{listen}]")).port(first.port).spawn();
        assert!(!second.process.wait().success());
        assert!(second.log().contains("--takeover"), "{}", second.log());
    }
    assert_eq!(current_user(&first.login("db").unix(shared.path(), first.port)), "app");
}

#[test]
fn instances_share_a_port_when_asked_to() {
    let (mut first, db) = serve(&format!("{APP}\nreuse_port = true\nlogin_notice = 'first'"));
    let second = launch(&db, &format!("{APP}\nreuse_port = true\nlogin_notice = 'second'")).port(first.port).spawn();
    second.wait_for_log("ready");
    let greeter = || second.connect("db").greeting.notices()[0].message().to_owned();
    assert_eq!((0..40).map(|_| greeter()).collect::<std::collections::BTreeSet<_>>().len(), 2);
    first.signal(Signal::SIGTERM);
    assert!(first.process.wait().success());
    assert_eq!(greeter(), "second");
}

#[test]
fn clients_of_several_workers_share_one_pool() {
    let (pgpin, _db) = serve(&format!("{APP}\nthreads = 3\npool_size = 1"));
    let mut clients: Vec<_> = (0..6).map(|_| pgpin.connect("db")).collect();
    let pid = clients[0].sql("SELECT pg_backend_pid()");
    assert!(clients.iter_mut().all(|client| client.sql("SELECT pg_backend_pid()") == pid));
}

#[test]
fn a_listed_balancer_must_name_its_client() {
    let authority = Authority::new();
    let server = authority.server();
    let tls = format!("tls = {{ cert = {:?}, key = {:?} }}", server.cert_path, server.key_path);
    let (pgpin, _db) =
        serve(&format!("{APP}\n{tls}\napplication_name_add_host = true\nproxy_protocol_from = ['127.0.0.0/8']"));
    let binary = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\x7f\0\0\x01\x10\xe1\x19\x20";
    for header in [&proxy_header("192.0.2.1")[..], binary] {
        let plain = pgpin.login("db").preamble(header);
        let trusting = authority.client_config(None);
        for login in [plain.clone().tls(trusting.clone()), plain.clone().direct_tls(trusting), plain] {
            assert_eq!(login.connect().sql("SHOW application_name"), "app - 192.0.2.1:4321");
        }
    }
    assert!(pgpin.login("db").refusal().hint().contains("proxy_protocol_from"));
    let twice = [proxy_header("127.0.0.1"), proxy_header("192.0.2.1")].concat();
    assert!(pgpin.login("db").preamble(&twice).try_connect().is_err());
}

#[test]
fn nobody_else_may_send_a_proxy_header() {
    let (pgpin, _db) = serve(&format!("{APP}\nproxy_protocol_from = ['192.0.2.0/24']"));
    assert!(pgpin.login("db").preamble(&proxy_header("192.0.2.1")).try_connect().is_err());
    assert_eq!(current_user(&pgpin.login("db")), "app");
}
