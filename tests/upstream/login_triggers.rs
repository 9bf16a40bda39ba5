//! What a login event trigger does to a session. Before Postgres 17 there are none, and the same code runs as
//! `connect_query`, which pgpin treats alike.

use crate::dialer::{Dialer, to_map, url};
use crate::support::{Cluster, Database, World};

fn has_login_triggers() -> bool {
    Cluster::shared().version() >= 170_000
}

/// SQL that has `body` run at each login of `app`.
fn trigger(body: &str) -> String {
    format!(
        "CREATE OR REPLACE FUNCTION public.at_login() RETURNS event_trigger LANGUAGE plpgsql AS $body$BEGIN \
         IF session_user = 'app' THEN {body}; END IF; END$body$; \
         DROP EVENT TRIGGER IF EXISTS at_login; CREATE EVENT TRIGGER at_login ON login EXECUTE FUNCTION public.at_login()"
    )
}

fn dialer_with(db: &Database, body: &str) -> Dialer {
    if has_login_triggers() {
        db.admin().sql(trigger(body));
        Dialer::new(&url(db.port, &db.name))
    } else {
        Dialer::with(&url(db.port, &db.name), &format!("connect_query = \"DO $$BEGIN {body}; END$$\""))
    }
}

#[test]
fn a_login_triggers_settings_become_the_base() {
    let db = Cluster::shared().database();
    let body = "SET TimeZone = 'Asia/Tokyo'; PERFORM set_config('app.tenant', 'one', false); \
        SET idle_in_transaction_session_timeout = '1h'; SET ROLE tenant";
    let dialer = dialer_with(&db, body);
    let backend = dialer.dial().unwrap();
    let expected = [("app.tenant", "one"), ("role", "tenant"), ("timezone", "Asia/Tokyo")].into_iter().collect();
    assert_eq!(to_map(&backend.profile.base), to_map(&expected));
    assert_eq!(backend.profile.inherited.idle_in_transaction.unwrap().as_secs(), 3600);
    assert!(!backend.profile.login_leaves_state);
    assert_eq!(dialer.greet(&[]).unwrap().reported, backend.reported);

    // A trigger runs after the startup packet has been applied, and `connect_query` is under it.
    let zone = if has_login_triggers() { "Asia/Tokyo" } else { "Europe/Paris" };
    assert_eq!(to_map(&dialer.greet(&[("TimeZone", "Europe/Paris")]).unwrap().reported)["TimeZone"], zone);
    assert_eq!(backend.profile.login_settings == expected, has_login_triggers());
}

/// `connect_query` is the operator's own, so what it leaves is meant to be shared.
#[test]
fn a_login_trigger_that_leaves_more_than_settings_is_known() {
    for body in [
        "CREATE TEMP TABLE scratch ()",
        "PERFORM pg_advisory_lock_shared(7)",
        "LISTEN news",
        "EXECUTE 'PREPARE p AS SELECT 1'",
        "PERFORM set_config('app.session', pg_backend_pid()::text, false)",
        "PERFORM set_config('app.' || session_user, 'x', false)",
    ] {
        let db = Cluster::shared().database();
        let profile = dialer_with(&db, &format!("SET work_mem = '7MB'; {body}")).dial().unwrap().profile;
        assert_eq!(profile.login_leaves_state, has_login_triggers(), "{body}");
        assert_eq!(profile.base.is_empty(), has_login_triggers(), "{body}");
    }
}

#[test]
fn a_login_trigger_is_followed_into_its_functions_and_through_changes() {
    let db = Cluster::shared().database();
    let mut admin = db.admin();
    let helper = |name: &str| {
        format!(
            "CREATE OR REPLACE FUNCTION public.\"Enter\"() RETURNS text LANGUAGE sql \
             AS $$SELECT set_config('{name}', (SELECT min(name) FROM public.tenants), false)$$"
        )
    };
    admin.sql("CREATE TABLE tenants AS SELECT 'one' AS name; GRANT SELECT ON tenants TO app");
    admin.sql(helper("app.tenant"));
    let dialer = Dialer::new(&url(db.port, &db.name));
    assert!(dialer.profile().base.is_empty());
    let created = admin.query(trigger("PERFORM public.\"Enter\"()")).error();
    assert_eq!(created.is_none(), has_login_triggers());

    // Whatever a direct session starts with, and nothing else.
    let expect_base = |name: &str, base| {
        let value = db.connect().sql(format!("SELECT coalesce(current_setting('{name}', true), '')"));
        assert_eq!(value.is_empty(), !has_login_triggers());
        assert_eq!(to_map(base), [(name.to_owned(), value)].into_iter().filter(|(_, it)| !it.is_empty()).collect());
    };
    let first = dialer.profile();
    expect_base("app.tenant", &first.base);
    admin.sql(helper("app.customer"));
    let second = dialer.profile();
    expect_base("app.customer", &second.base);
    admin.sql("UPDATE tenants SET name = 'two'");
    let third = dialer.dial().unwrap().profile;
    expect_base("app.customer", &third.base);
}

fn world_with(body: &str) -> World {
    match has_login_triggers() {
        true => World::builder(1).superuser_schema(&trigger(body)).start(),
        false => World::builder(1).database(&format!("connect_query = \"DO $$BEGIN {body}; END$$\"")).start(),
    }
}

#[test]
fn every_client_has_a_login_triggers_role_and_settings() {
    let world = world_with("PERFORM set_config('app.tenant', 'one', false); SET work_mem = '7MB'; SET ROLE tenant");
    let mut pids = Vec::new();
    for _ in 0..3 {
        let mut client = world.connect();
        let state = client.query("SELECT current_user, current_setting('app.tenant'), current_setting('work_mem')");
        assert_eq!(state.rows(), [["tenant", "one", "7MB"]]);
        pids.push(client.sql("SELECT pg_backend_pid()"));
        client.sql("SET ROLE none; SET work_mem = '8MB'; SET app.tenant = 'two'; SELECT pg_advisory_lock(7)");
        client.close();
    }
    assert!(pids.iter().all(|pid| *pid == pids[0]), "{pids:?}");
}

#[test]
fn a_login_triggers_temporary_table_is_one_clients_alone() {
    let world = world_with("CREATE TEMP TABLE scratch (id int)");
    let counts = [(); 3].map(|()| {
        let mut client = world.connect();
        let count = client.query("SELECT count(*) FROM scratch").outcome();
        client.query("INSERT INTO scratch VALUES (1)");
        client.close();
        count
    });
    assert_eq!(counts[0], "0");
    assert!(counts == ["0"; 3] || !has_login_triggers(), "{counts:?}");
}
