//! HBA rules, and the methods that need no password: certificates and peer.

use nix::unistd::{Uid, User};

use crate::rig::{APP, current_user, launch, proxy_header, steps};
use crate::support::{Authority, Cluster};

const USERS: &str = "users.app.password = 'secret'\nusers.other.password = 'secret'";
const FILES: &str = "auth.hba_file = 'hba.conf'\nauth.ident_file = 'ident.conf'";

#[test]
fn the_first_matching_rule_decides() {
    let db = Cluster::shared().database();
    let rules = "host db other 0.0.0.0/0 reject\nhost db all 10.0.0.0/8 md5\nhostssl all all all trust\n\
                 host db app 192.0.2.0/24 scram-sha-256\n";
    let lines = format!("{USERS}\n{FILES}\nproxy_protocol_from = ['127.0.0.1/32']");
    let pgpin = launch(&db, &lines).file("hba.conf", rules).file("ident.conf", "").start();
    let from = |ip| pgpin.login("db").preamble(&proxy_header(ip));
    assert_eq!(steps(&from("10.1.2.3").connect()), [5, 0]);
    assert_eq!(steps(&from("192.0.2.7").connect()), [10, 11, 12, 0]);
    assert_eq!(from("10.1.2.3").user("other").refusal().code(), "28000");
    pgpin.wait_for_log("hba.conf:1");
    assert!(from("198.51.100.1").refusal().message().contains("198.51.100.1"));
    assert_eq!(from("10.1.2.3").param("replication", "true").refusal().code(), "28000");
}

#[test]
fn a_certificate_stands_for_its_common_name_or_what_that_maps_to() {
    let (db, authority) = (Cluster::shared().database(), Authority::new());
    let server = authority.server();
    let (cert, key, ca) = (&server.cert_path, &server.key_path, &authority.cert_path);
    let pgpin = launch(&db, &format!("{USERS}\n{FILES}\ntls = {{ cert = {cert:?}, key = {key:?}, ca = {ca:?} }}"))
        .file("hba.conf", "hostssl all app all cert\nhostssl all other all cert map=services\n")
        .file("ident.conf", "services billing other\nunused app other\n")
        .start();
    let showing = |issuer: &Authority, name| {
        pgpin.login("db").password("unused").tls(authority.client_config(Some(&issuer.issue(name, &[]))))
    };
    assert_eq!(current_user(&showing(&authority, "app")), "app");
    assert_eq!(current_user(&showing(&authority, "billing").user("other")), "other");
    assert_eq!(showing(&authority, "billing").refusal().code(), "28000");
    assert_eq!(showing(&authority, "app").user("other").refusal().code(), "28000");
    assert_eq!(pgpin.login("db").tls(authority.client_config(None)).refusal().code(), "28000");
    assert!(showing(&Authority::new(), "app").try_connect().is_err());
}

#[test]
fn a_unix_user_stands_for_what_it_maps_to() {
    let (db, me) = (Cluster::shared().database(), User::from_uid(Uid::effective()).unwrap().unwrap().name);
    let pgpin = launch(&db, &format!("{USERS}\n{FILES}\nlisten = ['127.0.0.1:{{port}}', '{{dir}}']"))
        .file("hba.conf", "local all all peer map=local\n")
        .file("ident.conf", &format!("local {me} app\n"))
        .start();
    pgpin.wait_for_log("ready");
    let login = pgpin.login("db").password("unused").unix(pgpin.dir.path(), pgpin.port);
    assert_eq!(current_user(&login), "app");
    assert_eq!(login.user("other").refusal().code(), "28000");
    assert_eq!(pgpin.login("db").refusal().code(), "28000");
}

#[test]
fn the_console_is_for_admins_stats_users_and_the_owner_of_the_process() {
    let db = Cluster::shared().database();
    let lines = "users.other.password = 'secret'\nstats_users = ['app']\nlisten = ['127.0.0.1:{port}', '{dir}']";
    let pgpin = launch(&db, &format!("{APP}\n{lines}")).start();
    assert!(pgpin.console().query("RELOAD").error().is_some());
    assert_eq!(pgpin.login("pgpin").user("other").refusal().code(), "42501");

    let owner = pgpin.login("pgbouncer").user("pgbouncer");
    assert_eq!(owner.refusal().code(), "28P01");
    let owner = owner.unix(pgpin.dir.path(), pgpin.port);
    owner.connect().query("RELOAD").ok();
    assert_eq!(owner.database("db").refusal().code(), "28P01");
}
