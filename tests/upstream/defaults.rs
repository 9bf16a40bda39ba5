//! `ALTER ROLE … SET` and `ALTER DATABASE … SET` reach new sessions, and only those.

use std::collections::BTreeMap;
use std::thread;

use crate::dialer::{Dialer, scene, set_defaults, to_map, url};
use crate::support::{Cluster, Login, World, eventually_eq};

fn map<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

#[test]
fn a_profile_has_the_defaults_that_win_and_what_they_hide() {
    let cluster = Cluster::builder().conf("work_mem = '5MB'\napp.region = 'north'").start();
    let db = cluster.database();
    let dialer = Dialer::new(&url(db.port, &db.name));
    dialer.upstream.set_active(true);
    let first = dialer.profile();
    assert!(first.defaults.is_empty() && first.fallbacks.is_empty() && !first.async_commit);

    let mut admin = db.admin();
    admin.sql(format!(
        "ALTER ROLE ALL SET work_mem = '6MB'; ALTER DATABASE {0} SET work_mem = '7MB'; ALTER ROLE app SET work_mem = '8MB'; \
         ALTER DATABASE {0} SET TimeZone = 'Asia/Tokyo'; ALTER ROLE other SET DateStyle = 'German'; \
         ALTER ROLE app SET search_path = 'a, b', c; ALTER ROLE app SET \"App.Tenant\" = 'caf\u{e9}=1'; \
         ALTER ROLE app SET synchronous_commit = false; ALTER ROLE app SET default_text_search_config = 'no.such'",
        db.name
    ));
    set_defaults(&db, &["role = tenant", "app.region = 'south'", "idle_session_timeout = '1h'"]);
    let second = dialer.profile();
    let expected = [
        ("app.region", "south", Some("north")),
        ("app.tenant", "caf\u{e9}=1", None),
        ("default_text_search_config", "pg_catalog.simple", Some("pg_catalog.simple")),
        ("role", "tenant", Some("none")),
        ("search_path", "\"a, b\", c", Some("\"$user\", public")),
        ("synchronous_commit", "off", Some("on")),
        ("timezone", "Asia/Tokyo", Some("UTC")),
        ("work_mem", "8192", Some("5120")),
    ];
    let fallbacks = expected.iter().filter_map(|&(name, _, old)| Some((name, old?))).collect();
    assert_eq!(to_map(&second.defaults), map(expected.map(|(name, value, _)| (name, value))));
    assert_eq!(to_map(&second.fallbacks), to_map(&fallbacks));
    assert!(second.serial > first.serial && second.async_commit);

    admin.sql(format!(
        "ALTER ROLE ALL RESET ALL; ALTER ROLE app RESET ALL; ALTER ROLE app IN DATABASE {0} RESET ALL; \
         ALTER DATABASE {0} RESET TimeZone",
        db.name
    ));
    let third = dialer.profile();
    assert_eq!((to_map(&third.defaults), &third.fallbacks), (map([("work_mem", "7168")]), &fallbacks));
}

#[test]
fn a_backend_always_has_the_defaults_of_its_profile() {
    let (db, dialer) = scene();
    dialer.dial().unwrap();
    for zone in ["Asia/Tokyo", "Europe/Paris", "America/Lima"] {
        set_defaults(&db, &[&format!("TimeZone = '{zone}'")]);
        let backend = dialer.dial().unwrap();
        assert_eq!(to_map(&backend.reported)["TimeZone"], zone);
        assert_eq!(to_map(&backend.profile.defaults), map([("timezone", zone)]));
        assert_eq!(backend.epoch, dialer.upstream.epoch());
    }
}

#[test]
fn a_login_to_a_pool_that_has_gone_quiet_gets_the_latest_defaults() {
    let (db, dialer) = scene();
    dialer.greet(&[]).unwrap();
    let mut admin = db.admin();
    let own = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND usename = 'app'";
    eventually_eq("pgpin's connections", "0", || admin.sql(own));
    set_defaults(&db, &["TimeZone = 'Asia/Tokyo'"]);
    assert_eq!(to_map(&dialer.greet(&[]).unwrap().profile.defaults), map([("timezone", "Asia/Tokyo")]));
}

#[test]
fn logins_of_many_roles_at_once_each_get_their_own_latest_defaults() {
    let world = World::new(1);
    thread::scope(|scope| {
        for user in ["app", "other", "postgres"] {
            let world = &world;
            scope.spawn(move || {
                let mut changer = world.login().user(user).connect();
                for zone in ["Asia/Tokyo", "Europe/Paris", "America/Lima"] {
                    changer.sql(format!("ALTER ROLE {user} IN DATABASE {} SET TimeZone = '{zone}'", world.db.name));
                    assert_eq!(world.login().user(user).connect().parameters["TimeZone"], zone, "{user}");
                }
            });
        }
    });
}

/// A direct session that was opened at the same moment is the oracle.
#[test]
fn open_sessions_keep_the_defaults_that_they_logged_in_under() {
    const STATE: &str = "SELECT current_user, current_setting('TimeZone'), current_setting('search_path'), \
        current_setting('work_mem'), nullif(current_setting('app.tenant', true), '')";
    let world = World::new(2);
    let alter = |change: &str| format!("ALTER ROLE app IN DATABASE {} {change}", world.db.name);
    let mut sessions = Vec::new();
    for changes in [
        &[][..],
        &["SET TimeZone = 'Asia/Tokyo'", "SET search_path = other, public", "SET app.tenant = 'one'"],
        &["SET TimeZone = 'Europe/Paris'", "SET role = tenant", "SET work_mem = '7MB'", "RESET app.tenant"],
        &["RESET ALL"],
    ] {
        for change in changes {
            world.login().user("postgres").connect().sql(alter(change));
        }
        sessions.push((world.connect(), world.db.connect()));
        for sql in ["SELECT 1", "SET TimeZone = 'America/Lima'", "RESET TimeZone", "RESET ALL", "DISCARD ALL"] {
            for (index, (proxied, direct)) in sessions.iter_mut().enumerate() {
                let [proxied, direct] = [proxied, direct].map(|client| {
                    client.sql(sql);
                    (client.query(STATE).rows(), client.parameters["TimeZone"].clone())
                });
                assert_eq!(proxied, direct, "session {index}, after {changes:?} and {sql}");
            }
        }
    }
}

#[test]
fn what_connect_query_sets_through_a_function_holds_for_every_client() {
    let schema = "CREATE FUNCTION enter() RETURNS void LANGUAGE plpgsql
            AS $$BEGIN /* plpgsql.variable_conflict */ PERFORM set_config('app.region', 'eu', false); SET ROLE tenant; END$$;
        CREATE FUNCTION standard() RETURNS text RETURN set_config('app.a', '1', false);
        CREATE FUNCTION put(name text) RETURNS text LANGUAGE sql AS 'SELECT set_config(name, ''2'', false)';
        DO $$BEGIN
            EXECUTE format('ALTER DATABASE %I SET standard_conforming_strings = off', current_database());
        END$$";
    let connect_query = "connect_query = \"SELECT standard(), put('app.b'), enter()\"";
    let world = World::builder(1).schema(schema).database(connect_query).start();
    let read = "SELECT current_user, current_setting('app.region'), current_setting('app.a'), current_setting('app.b')";
    for _ in 0..3 {
        let mut client = world.connect();
        assert_eq!(client.query(read).rows(), [["tenant", "eu", "1", "2"]]);
        client.sql("SET lock_timeout = 5000; CREATE TEMP TABLE t ()");
        client.close();
    }
}

#[test]
fn what_connect_query_sets_under_a_computed_name_holds_too() {
    let schema = "CREATE FUNCTION put(name text, value text) RETURNS void LANGUAGE plpgsql
        AS $$BEGIN EXECUTE format('SET %s = %L', name, value); END$$";
    let connect_query = "connect_query = \"SELECT put('app.a', '1.5'), put('role', 'tenant') -- app.unset\"";
    let world = World::builder(1).schema(schema).database(connect_query).start();
    let read = "SELECT current_user, current_setting('app.a'), current_setting('app.unset', true) IS NULL";
    for _ in 0..3 {
        let mut client = world.connect();
        assert_eq!(client.query(read).rows(), [["tenant", "1.5", "t"]]);
        client.sql("SET lock_timeout = 5000; CREATE TEMP TABLE t ()");
        client.close();
    }
}

#[test]
fn a_startup_text_search_configuration_is_qualified_or_built_in() {
    let schema = "CREATE TEXT SEARCH CONFIGURATION mine (COPY = simple);
        CREATE SCHEMA own; CREATE TEXT SEARCH CONFIGURATION own.german (COPY = simple)";
    let world = World::builder(1).schema(schema).start();
    let login = |name| world.login().param("default_text_search_config", name);
    for (name, expected) in [("public.mine", "public.mine"), ("german", "pg_catalog.german")] {
        let mut client = login(name).connect();
        for sql in ["SET search_path = own, pg_catalog", "RESET default_text_search_config"] {
            client.sql(sql);
            world.connect().sql("SELECT 1");
            assert_eq!(client.sql("SHOW default_text_search_config"), expected, "{sql}");
        }
    }
    assert_eq!(login("mine").refusal().code(), "22023");
    assert_eq!(login("german").param("search_path", "own,pg_catalog").refusal().code(), "22023");
}

#[test]
fn an_applications_name_is_cut_and_escaped_only_once() {
    let world = World::new(1);
    let name =
        |login: Login| login.param("application_name", "Отчёт по продажам").connect().sql("SHOW application_name");
    assert_eq!(name(world.login()), name(world.db.login()));
}
