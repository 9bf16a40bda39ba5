//! Users who are not listed: looked up by an `auth_query`, or left to Postgres to judge.

use crate::rig::{APP, current_user, launch, proxy_header, serve, steps};
use crate::support::message::frame;
use crate::support::{Cluster, Database, Failure, Link, Pgpin, eventually};

const LOOKUP: &str = "auth.user = 'postgres'\nusers.postgres.password = 'secret'";

/// A role that no other test uses.
fn new_role(db: &Database) -> String {
    let role = format!("{}_role", db.name);
    db.admin().sql(format!("CREATE ROLE {role} LOGIN PASSWORD 'secret'"));
    role
}

#[test]
fn a_changed_or_revoked_password_soon_stops_working() {
    for (lines, exchange) in [(LOOKUP, &[10, 11, 12, 0][..]), ("", &[3, 0])] {
        let (pgpin, db) = serve(lines);
        let role = new_role(&db);
        let (old, new) = (pgpin.login("db").user(&role), pgpin.login("db").user(&role).password("changed"));
        let mut holder = old.connect();
        assert_eq!((&steps(&holder)[..], holder.sql("BEGIN; SELECT current_user")), (exchange, role.clone()));
        assert_eq!(new.refusal().code(), "28P01");

        db.admin().sql(format!("ALTER ROLE {role} PASSWORD 'changed'"));
        eventually("the new password", || new.try_connect().is_ok());
        assert_eq!(old.refusal().code(), "28P01");
        // The first backend is taken, so this needs one that logs in with the new password.
        assert_eq!(current_user(&new), role);

        db.admin().sql(format!("ALTER ROLE {role} VALID UNTIL '2000-01-01'"));
        eventually("the revocation", || new.try_connect().is_err());
        assert_eq!(holder.sql("SELECT 1"), "1");
    }
}

#[test]
fn a_client_whose_own_credential_opens_no_backend_is_disconnected() {
    for (source, has_backend) in ["lookup", "list", "postgres"].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let db = Cluster::shared().database();
        let role = new_role(&db);
        let listed = format!("users.{role}.password = '{}'", Cluster::shared().verifier(&role));
        let lines = [("lookup", LOOKUP), ("list", &listed)].into_iter().find(|(name, _)| *name == source);
        let pgpin = launch(&db, lines.map_or("", |(_, lines)| lines)).start();
        let [mut holder, mut client] = [(); 2].map(|()| pgpin.login("db").user(&role).connect());
        holder.sql("BEGIN; SELECT 1");
        db.admin().sql(format!("ALTER ROLE {role} PASSWORD 'changed'"));
        if !has_backend {
            db.admin().sql(format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{role}'"));
            holder.wait_for_close();
        }
        assert!(matches!(client.try_query("SELECT 1"), Err(Failure::Closed(_))), "{source}, {has_backend}");
        if has_backend {
            assert_eq!(holder.query("COMMIT").commands(), ["COMMIT"]);
        }
    }
}

#[test]
fn a_role_that_postgres_locks_out_gets_no_new_client_onto_its_open_backends() {
    let db = Cluster::shared().database();
    let (role, name) = (new_role(&db), &db.name);
    let pgpin = launch(&db, &format!("users.{role}.password = 'secret'")).start();
    let (login, mut admin) = (pgpin.login("db").user(&role), Cluster::shared().admin());
    let mut holder = login.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    for (lock, unlock) in [
        (format!("ALTER ROLE {role} NOLOGIN"), format!("ALTER ROLE {role} LOGIN")),
        (format!("ALTER ROLE {role} VALID UNTIL '2000-01-01'"), format!("ALTER ROLE {role} VALID UNTIL 'infinity'")),
        (
            format!("REVOKE CONNECT ON DATABASE {name} FROM PUBLIC"),
            format!("GRANT CONNECT ON DATABASE {name} TO PUBLIC"),
        ),
        (
            format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false"),
            format!("ALTER DATABASE {name} ALLOW_CONNECTIONS true"),
        ),
    ] {
        admin.sql(&lock);
        eventually(&lock, || login.try_connect().is_err());
        assert_eq!(login.refusal().message(), db.login().user(&role).refusal().message());
        admin.sql(&unlock);
        eventually(&unlock, || login.try_connect().is_ok());
    }
    assert_eq!(holder.sql("SELECT pg_advisory_unlock(1)"), "t");
}

#[test]
fn an_unknown_user_is_like_any_other() {
    for lines in [LOOKUP, ""] {
        let (pgpin, _db) = serve(lines);
        for (user, database) in [("app", "db"), ("nobody'; --", "db"), ("app", "nowhere")] {
            let error = pgpin.login(database).user(user).password("wrong").refusal();
            assert_eq!((error.code(), error.fields.len()), ("28P01", 4));
            assert_eq!(error.message(), format!("password authentication failed for user \"{user}\""));
        }
    }
}

#[test]
fn a_custom_query_is_run_once_for_many_logins() {
    let (pgpin, db) = serve(&format!("{LOOKUP}\nauth.query = 'SELECT * FROM look_up($1)'"));
    let error = pgpin.login("db").refusal();
    assert!(error.code() == "F0000" && !format!("{error:?}").contains("look_up"), "{error:?}");
    pgpin.wait_for_log("look_up");

    db.admin().sql(
        "CREATE SEQUENCE calls; CREATE FUNCTION look_up(name text) RETURNS TABLE (u text, p text) LANGUAGE sql
         AS $$ SELECT name, 'secret' FROM nextval('calls') $$",
    );
    (0..20).for_each(|_| assert_eq!(current_user(&pgpin.login("db")), "app"));
    assert!(db.admin().sql("SELECT last_value FROM calls").parse::<u32>().unwrap() < 10);
}

#[test]
fn a_url_with_no_user_serves_every_role_and_database() {
    let (one, two) = (Cluster::shared().database(), Cluster::shared().database());
    let pgpin = Pgpin::url(&format!("postgres://127.0.0.1:{}", one.port));
    for (db, user) in [(&one, "app"), (&two, "other")] {
        let who = pgpin.login(&db.name).user(user).connect().sql("SELECT current_user || current_database()");
        assert_eq!(who, format!("{user}{}", db.name));
    }
    assert_eq!(pgpin.login("nowhere").refusal().code(), "3D000");
    assert_eq!(pgpin.login("nowhere").password("wrong").refusal().code(), "28P01");
    assert_eq!(pgpin.login(&one.name).password("").refusal().code(), "28P01");
}

#[test]
fn a_silent_server_holds_up_no_password_check_on_another() {
    let db = Cluster::shared().database();
    let link = Link::to(db.port);
    link.set_stalled(true);
    let silent = format!("databases.silent.url = 'postgres://127.0.0.1:{}/{}'", link.port, db.name);
    let pgpin = launch(&db, &format!("{silent}\ntimeouts = {{ connect = '1h', login = '2h', queue = '3h' }}")).start();
    let begin = |user| {
        let login = pgpin.login("silent").user(&format!("user{user}"));
        let mut client = login.try_open().unwrap();
        client.send(&[login.startup()]);
        client.until("R");
        client.send(&[frame(b'p', b"secret\0")]);
        client
    };
    let _waiting: Vec<_> = (0..20).map(begin).collect();
    eventually("the checks", || link.accepted() >= 8);
    assert_eq!(current_user(&pgpin.login("db")), "app");
}

#[test]
fn a_cleartext_password_is_not_asked_for_over_an_open_network() {
    let (pgpin, _db) = serve("proxy_protocol_from = ['127.0.0.1/32']");
    assert_eq!(current_user(&pgpin.login("db").preamble(&proxy_header("127.0.0.9"))), "app");
    let remote = pgpin.login("db").preamble(&proxy_header("192.0.2.1"));
    let mut client = remote.try_open().unwrap();
    client.send(&[remote.startup()]);
    let error = client.until("RE").error().expect("an error before any request for a password");
    assert!(error.code() == "28000" && error.hint().contains("TLS"), "{error:?}");
}

#[test]
fn a_listed_user_needs_no_cleartext() {
    let (pgpin, _db) = serve(&format!("{APP}\nauth.method = 'postgres'"));
    assert_eq!(steps(&pgpin.connect("db")), [10, 11, 12, 0]);
    assert_eq!(steps(&pgpin.login("db").user("other").connect()), [3, 0]);
}

#[test]
fn a_server_that_checks_no_password_admits_nobody_unless_asked_to() {
    let cluster = Cluster::builder().hba("host all app 127.0.0.1/32 trust").start();
    let db = cluster.database();
    let error = launch(&db, "").start().login("db").refusal();
    assert!(error.code() == "28000" && error.hint().contains("--trust"), "{error:?}");
    assert_eq!(current_user(&launch(&db, "").arg("--trust").start().login("db").password("any")), "app");
}

#[test]
fn the_manual_s_function_needs_no_superuser() {
    let manual = include_str!("../../docs/authentication.md");
    let sql = manual.split_once("```sql").unwrap().1.split_once("```").unwrap().0;
    let db = Cluster::shared().database();
    db.admin().sql(sql.replace("pgpin_auth", "other"));
    let lines = "auth = { user = 'other', query = 'SELECT * FROM public.look_up($1)', database = 'db' }";
    let pgpin = launch(&db, &format!("{lines}\nusers.other.password = 'secret'\nadmins = ['app']")).start();
    assert_eq!(current_user(&pgpin.login("db")), "app");
    assert_eq!(pgpin.login("db").user("postgres").refusal().code(), "28P01");

    pgpin.console().query("DISABLE db").ok();
    assert_eq!(pgpin.login("pgpin").refusal().message(), "pgpin: authentication database \"db\" is disabled");
}

#[test]
fn another_user_s_row_admits_nobody() {
    let query = "SELECT rolname, rolpassword FROM pg_authid WHERE rolname = lower($1)";
    let (pgpin, _db) = serve(&format!("{LOOKUP}\nauth.query = '{query}'\nauth.database = 'db'\nadmins = ['APP']"));
    assert_eq!(current_user(&pgpin.login("db")), "app");
    assert_eq!(pgpin.login("pgpin").user("APP").refusal().code(), "28P01");
}
