//! Listed users, under each method and with each form of stored password.

use crate::rig::{APP, config, current_user, launch, reload, serve, steps};
use crate::support::message::frame;
use crate::support::{Cluster, Login, Pgpin};

const SCRAM: [u8; 4] = [10, 11, 12, 0];

#[test]
fn each_method_checks_each_form_of_password_that_it_can() {
    let db = Cluster::shared().database();
    let (hash, verifier) = (md5::compute("secrethashed"), Cluster::shared().verifier("app"));
    let users = format!(
        "databases.db.url = '{}'\nusers.plain.password = 'secret'\nusers.hashed.password = 'md5{hash:x}'\n\
         users.verified.password = '{verifier}'",
        db.url()
    );
    let expected: [(&str, [Option<&[u8]>; 3]); 3] = [
        ("scram-sha-256", [Some(&SCRAM), None, Some(&SCRAM)]),
        ("md5", [Some(&[5, 0]), Some(&[5, 0]), Some(&SCRAM)]),
        ("plain", [Some(&[3, 0]); 3]),
    ];
    for (method, exchanges) in expected {
        let pgpin = launch(&db, &format!("auth.method = '{method}'\n{users}")).start();
        for (user, exchange) in ["plain", "hashed", "verified"].into_iter().zip(exchanges) {
            let login = pgpin.login("db").user(user);
            assert_eq!(login.try_connect().ok().as_ref().map(steps).as_deref(), exchange, "{method} {user}");
            for wrong in ["wrong", "", &verifier, &format!("md5{hash:x}")] {
                assert_eq!(login.clone().password(wrong).refusal().code(), "28P01", "{method} {user} {wrong}");
            }
        }
    }
}

#[test]
fn a_stored_verifier_is_enough_to_log_in_to_postgres() {
    for method in ["scram-sha-256", "plain"] {
        let verifier = Cluster::shared().verifier("app");
        let (pgpin, _db) = serve(&format!("auth.method = '{method}'\nusers.app.password = '{verifier}'"));
        assert_eq!(current_user(&pgpin.login("db")), "app");
    }
}

/// The salt and the iteration count that a user is challenged with.
fn challenge(login: &Login) -> String {
    let mut client = login.try_open().unwrap();
    client.send(&[login.startup(), frame(b'p', b"SCRAM-SHA-256\0\0\0\0\x09n,,n=,r=x")]);
    client.until("R");
    let body = client.until("R").messages.pop().unwrap().body;
    String::from_utf8(body).unwrap().split_once(",s=").unwrap().1.to_owned()
}

#[test]
fn an_unknown_user_or_database_looks_like_a_wrong_password() {
    let (pgpin, db) = serve(APP);
    let (known, unknown) = (pgpin.login("db").password("wrong"), pgpin.login("db").user("bob"));
    let wrong = db.login().password("wrong").refusal();
    let shown = |login: &Login| (login.refusal().fields.len(), login.refusal().message().replace("bob", "app"));
    assert_eq!(shown(&known).1, wrong.message());
    assert_eq!(shown(&unknown), shown(&known));
    assert_eq!(shown(&known.clone().database("nowhere")), shown(&known));
    assert_eq!(pgpin.login("nowhere").refusal().code(), "3D000");

    let before = (challenge(&known), challenge(&unknown));
    assert!(before.0 != before.1 && before.0.len() == before.1.len());
    reload(&pgpin, &config(&db, "users.app.password = 'another'"));
    assert_eq!((challenge(&known), challenge(&unknown.database("nowhere"))), before);
}

#[test]
fn trust_needs_a_listed_user_and_any_does_not() {
    let (pgpin, db) = serve(&format!("{APP}\nauth.method = 'trust'"));
    assert_eq!(steps(&pgpin.login("db").password("unused").connect()), [0]);
    assert_eq!(pgpin.login("db").user("other").refusal().code(), "28000");

    let pgpin = launch(&db, &format!("auth.method = 'any'\ndatabases.db.url = '{}'", db.url())).start();
    assert_eq!(current_user(&pgpin.login("db").user("anyone")), "app");
    assert_eq!(pgpin.login("pgpin").user("anyone").refusal().code(), "42501");
}

#[test]
fn a_url_alone_admits_its_own_user() {
    let db = Cluster::shared().database();
    let pgpin = Pgpin::url(&db.url());
    assert_eq!(steps(&pgpin.connect(&db.name)), SCRAM);
    assert_eq!(pgpin.login(&db.name).user("other").refusal().code(), "28P01");
}

#[test]
fn a_failed_login_to_postgres_gives_the_real_reason() {
    let (pgpin, _db) = serve("users.app.password = 'stale'");
    let error = pgpin.login("db").password("stale").refusal();
    assert_eq!((error.code(), error.field('R')), ("28P01", "auth_failed"));
}
