//! What the control connection learns, and what it leaves alone.

use std::time::Duration;

use pgpin::session::LockKey;
use pgpin::upstream::{Kind, Object, WaitGraph};

use crate::dialer::{Dialer, assert_error, pool_config, scene, set_defaults, to_map, url};
use crate::support::link::Fault;
use crate::support::message::query;
use crate::support::{Cluster, Database, Link, PgBouncer, World, eventually, eventually_eq};

fn sessions(db: &Database) -> String {
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = $1 AND usename = 'app'";
    Cluster::shared().admin().sql_with(sql, &[&db.name])
}

#[track_caller]
fn assert_greets_as_postgres_does(db: &Database, dialer: &Dialer, startup: &[(&str, &str)]) {
    let login = startup.iter().fold(db.login(), |login, (name, value)| login.param(name, value));
    let direct = login.try_connect().map(|client| client.parameters);
    let direct = direct.map_err(|failure| (failure.error().code().to_owned(), failure.error().message().to_owned()));
    let greeted = dialer.greet(startup).map(|greeting| to_map(&greeting.reported));
    assert_eq!(greeted.map_err(|error| (error.code().to_string(), error.message().into())), direct, "{startup:?}");
}

const STARTUPS: &[&[(&str, &str)]] = &[
    &[],
    &[("application_name", "web")],
    &[("application_name", "pgpin control")],
    &[("application_name", "caf\u{e9}\t")],
    &[("application_name", "a name that is much longer than the sixty-three bytes that Postgres keeps")],
    &[("client_encoding", "utf-8"), ("DateStyle", "german"), ("application_name", "jobs")],
    &[("client_encoding", "latin1"), ("timezone", "asia/tokyo"), ("IntervalStyle", "iso_8601")],
    &[("standard_conforming_strings", "on"), ("search_path", "pg_catalog, pg_temp")],
    &[("default_transaction_read_only", "on"), ("default_transaction_isolation", "serializable")],
    &[("statement_timeout", "1"), ("idle_in_transaction_session_timeout", "1"), ("exit_on_error", "on")],
    &[("role", "tenant"), ("app.tenant", "it's \"7\", {really}\\")],
    &[("work_mem", "a lot")],
    &[("no_such_setting", "1")],
    &[("log_statement", "all")],
    &[("role", "postgres")],
];

#[test]
fn a_greeting_is_what_a_direct_login_gets() {
    let (db, dialer) = scene();
    let control = dialer.sql("SELECT pg_backend_pid()");
    dialer.upstream.set_active(true);
    for startup in STARTUPS.iter().chain(STARTUPS) {
        assert_greets_as_postgres_does(&db, &dialer, startup);
    }
    assert_eq!(dialer.sql("SELECT pg_backend_pid()"), control);
}

#[test]
fn odd_role_defaults_reach_clients_and_not_the_control_connection() {
    let (db, dialer) = scene();
    db.connect().sql(
        "CREATE FUNCTION current_setting(text) RETURNS text LANGUAGE sql AS 'SELECT (1 / 0)::text'; \
         CREATE FUNCTION pg_backend_pid() RETURNS int LANGUAGE sql AS 'SELECT 1'; CREATE TABLE pg_settings ()",
    );
    set_defaults(
        &db,
        &[
            "search_path = public, pg_catalog",
            "role = tenant",
            "application_name = 'by default'",
            "client_encoding = 'LATIN1'",
            "DateStyle = 'SQL, DMY'",
            "default_transaction_isolation = serializable",
            "default_transaction_read_only = on",
            "default_transaction_deferrable = on",
            "statement_timeout = '4s'",
            "lock_timeout = '3s'",
            "idle_session_timeout = '700ms'",
            "exit_on_error = on",
        ],
    );
    dialer.upstream.set_active(true);
    let backend = dialer.dial().unwrap();
    let (profile, seconds) = (&backend.profile, |seconds| Some(Duration::from_secs_f64(seconds)));
    assert_eq!((profile.kind, profile.default_role, profile.superuser), (Kind::Direct, true, false));
    let inherited = profile.inherited;
    assert_eq!(
        (inherited.statement, inherited.lock, inherited.idle_session),
        (seconds(4.0), seconds(3.0), seconds(0.7))
    );
    assert_eq!(Some(profile.lease), seconds(3.0));
    assert!(backend.identity.backend_start.is_some() && profile.unmovable.contains(&b"log_statement"[..]));

    let control = dialer.sql("SELECT pg_backend_pid()");
    STARTUPS.iter().for_each(|startup| assert_greets_as_postgres_does(&db, &dialer, startup));
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(dialer.sql("SELECT pg_backend_pid() || ' \u{2603}'"), format!("{control} \u{2603}"));
    eventually("the catalog", || dialer.upstream.catalog().is_fresh());

    dialer.run(dialer.upstream.terminate(&backend.identity)).unwrap();
    eventually_eq("sessions", "1", || sessions(&db));
}

#[test]
fn new_role_defaults_outdate_backends_and_greetings() {
    let (db, dialer) = scene();
    dialer.upstream.set_active(true);
    let epoch = dialer.dial().unwrap().epoch;
    assert_eq!(dialer.upstream.epoch(), epoch);
    set_defaults(&db, &["timezone = 'Asia/Tokyo'"]);
    eventually_eq("the time zone", "Asia/Tokyo", || to_map(&dialer.greet(&[]).unwrap().reported)["TimeZone"].clone());
    assert!(dialer.upstream.epoch() > epoch);
}

#[test]
fn a_reload_replaces_backends_only_when_it_must() {
    let ((db, dialer), other) = (scene(), Cluster::shared().database());
    let reload = |url: &str, toml| {
        let pool = pool_config(url, toml);
        dialer.upstream.reconfigure(&pool.url, &pool)
    };
    assert_eq!(dialer.sql("SELECT current_database()"), db.name);
    assert!(!reload(&format!("{}?application_name=new", db.url()), "pool_size = 3\n[timeouts]\nconnect = \"9s\""));
    let ticket = dialer.upstream.catalog().request_refresh();
    assert!(reload(&other.url(), ""));
    assert_eq!(dialer.sql("SELECT current_database()"), other.name);
    eventually("a refresh of the new catalog", || dialer.upstream.catalog().has_refreshed(ticket));
}

#[test]
fn connect_query_becomes_the_base_and_cannot_disarm() {
    let db = Cluster::shared().database();
    let sql = "SET timezone = 'Asia/Tokyo'; SET app.shard = 7; SET idle_in_transaction_session_timeout = '1h'";
    let dialer = Dialer::with(&url(db.port, &db.name), &format!("connect_query = \"{sql}\""));
    let backend = dialer.dial().unwrap();
    let expected = [("app.shard", "7"), ("timezone", "Asia/Tokyo")].into_iter().collect();
    assert_eq!(to_map(&backend.profile.base), to_map(&expected));
    assert_eq!(backend.profile.inherited.idle_in_transaction, Some(Duration::from_secs(3600)));
    assert_eq!(dialer.greet(&[]).unwrap().reported, backend.reported);
}

#[test]
fn a_failed_connect_query_serves_nobody() {
    let world = World::builder(2).schema("CREATE TABLE gate ()");
    let world = world.database("connect_query = 'TABLE gate; SET ROLE tenant'").start();
    let (mut first, mut second) = (world.connect(), world.connect());
    assert_eq!(first.sql("BEGIN; SELECT current_user"), "tenant");
    world.observe("ALTER TABLE gate RENAME TO gone");
    let reply = second.query("SELECT current_user");
    assert_eq!(reply.outcome(), "08004");
    assert_eq!(reply.error().unwrap().message(), "pgpin: connect_query failed: relation \"gate\" does not exist");
    assert_eq!(world.login().user("other").refusal().code(), "08004");

    world.observe("ALTER TABLE gone RENAME TO gate");
    eventually_eq("the role", "tenant", || second.query("SELECT current_user").outcome());
}

#[test]
fn it_comes_back_when_killed_and_closes_with_the_last_backend() {
    let (db, dialer) = scene();
    dialer.upstream.set_active(true);
    let first = dialer.sql("SELECT pg_backend_pid()");
    db.admin().sql(format!("SELECT pg_terminate_backend({first})"));
    eventually("another control connection", || dialer.sql("SELECT pg_backend_pid()") != first);
    eventually("the catalog", || dialer.upstream.catalog().is_fresh());
    dialer.greet(&[]).unwrap();

    dialer.upstream.set_active(false);
    eventually_eq("sessions", "0", || sessions(&db));
    eventually("a stale catalog", || !dialer.upstream.catalog().is_fresh());
    dialer.greet(&[("application_name", "late")]).unwrap();
    eventually_eq("sessions after a login", "0", || sessions(&db));
}

#[test]
fn a_control_connection_that_is_lost_before_its_first_answer_does_not_stay() {
    let db = Cluster::shared().database();
    let link = Link::to(db.port);
    let dialer = Dialer::with(&url(link.port, &db.name), "[timeouts]\nlease = \"3s\"\nconnect = \"2s\"");
    // All that the server sees of one whose first query was lost.
    let mut stray = db.login().param("application_name", "pgpin control").connect();
    let mut innocent = db.connect();
    link.break_after("pg_postmaster_start_time", Fault::Forget);
    dialer.upstream.set_active(true);
    assert_eq!(stray.wait_for_close().unwrap().code(), "57P01");
    eventually_eq("sessions", "2", || sessions(&db));
    assert_eq!(innocent.sql("SELECT 1"), "1");
}

#[test]
fn an_evicted_pool_lets_its_database_be_dropped() {
    let (db, dialer) = scene();
    dialer.upstream.set_active(true);
    dialer.greet(&[]).unwrap();
    dialer.upstream.evict();
    Cluster::shared().admin().sql(format!("ALTER DATABASE {0} RENAME TO {0}_gone", db.name));
    assert_error(&dialer.greet(&[]).unwrap_err(), "3D000", "does not exist");
}

#[test]
fn only_the_very_process_is_ended() {
    let (db, dialer) = scene();
    let backend = dialer.dial().unwrap();
    let is_there =
        || db.admin().sql(format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {}", backend.identity.pid));
    let mut predecessor = (*backend.identity).clone();
    predecessor.backend_start = predecessor.backend_start.map(|start| start - 1);
    dialer.run(dialer.upstream.terminate(&predecessor)).unwrap();
    dialer.run(dialer.upstream.cancel(&backend.identity)).unwrap();
    assert_eq!(is_there(), "1");
    dialer.run(dialer.upstream.terminate(&backend.identity)).unwrap();
    eventually_eq("the backend", "0", is_there);
}

#[test]
fn a_configured_query_finds_the_roles_own_objects_but_none_that_shadow_the_catalog() {
    let (db, dialer) = scene();
    db.admin().sql(format!(
        "CREATE FUNCTION public.now() RETURNS text LANGUAGE sql AS $$SELECT 'planted'$$; \
         CREATE FUNCTION public.own() RETURNS text LANGUAGE sql AS $$SELECT 'own'$$; \
         ALTER DATABASE {} SET search_path = public, pg_catalog",
        db.name
    ));
    let ask =
        |sql| dialer.run(dialer.upstream.query_on_default_path(sql, &[])).unwrap().one().unwrap().text(0).into_owned();
    assert_eq!(db.connect().sql("SELECT now()"), "planted");
    assert_eq!(ask("SELECT pg_typeof(now())"), "timestamp with time zone");
    assert_eq!(ask("SELECT own()"), "own");

    db.admin().sql(format!(
        "SELECT set_config('search_path', '', false); ALTER DATABASE {} SET search_path FROM CURRENT",
        db.name
    ));
    dialer.upstream.outdate();
    assert_eq!(ask("SHOW search_path"), "pg_catalog");
}

#[test]
fn holders_are_found_by_any_form_of_key() {
    let (db, dialer) = scene();
    let mut owner = db.login().param("application_name", "cron").connect();
    for key in ["7", "-7", "-1, 2", "hashtext('nightly')", "9223372036854775807"] {
        assert_eq!(dialer.run(dialer.upstream.lock_holder(key)), Ok(None), "{key}");
        owner.sql(format!("SELECT pg_advisory_lock({key})"));
        let holder = dialer.run(dialer.upstream.lock_holder(key)).unwrap().unwrap();
        assert_eq!((holder.pid, &*holder.application), (owner.key_pid(), "cron"), "{key}");
    }
    assert_eq!(dialer.run(dialer.upstream.lock_holder(LockKey::Two(0, 7))), Ok(None));
    let activity = dialer.run(dialer.upstream.activity()).unwrap();
    for key in [LockKey::One(-7), LockKey::Two(-1, 2), LockKey::One(i64::MAX)] {
        assert!(activity.locks.iter().any(|lock| lock.pid == owner.key_pid() && lock.object == Object::Advisory(key)));
    }
}

#[test]
fn a_scan_follows_a_queue_through_other_roles() {
    let (db, dialer) = scene();
    let (mut holder, mut migration, mut reader) = (db.connect(), db.admin(), db.admin());
    holder.sql("CREATE TABLE t ()");
    holder.sql("BEGIN; SELECT FROM t");
    let scan = || dialer.run(dialer.upstream.activity()).unwrap();
    migration.send(&[query("ALTER TABLE t ADD c int")]);
    eventually("queued DDL", || scan().waits().any(|wait| wait.pid == migration.key_pid()));
    reader.send(&[query("SELECT FROM t")]);
    eventually_eq("the plain readers", [(reader.key_pid(), Object::Relation("public.t".into()), true)], || {
        let activity = scan();
        let waits = WaitGraph::new(&activity).blocking(holder.key_pid()).by_table;
        waits.iter().map(|wait| (wait.pid, wait.object.clone(), wait.waited.is_some())).collect::<Vec<_>>()
    });
    assert_eq!(scan().session(reader.key_pid()).unwrap().blocked_by, [migration.key_pid()]);
}

#[test]
fn a_pooler_is_known_by_what_it_does() {
    let db = Cluster::shared().database();
    for (mode, size, settings, kind) in [
        ("transaction", 1, "", Kind::Pooled),
        ("transaction", 4, "", Kind::Pooled),
        ("transaction", 2, "server_round_robin = 1", Kind::Pooled),
        ("session", 1, "", Kind::Proxied),
        ("session", 4, "", Kind::Proxied),
    ] {
        let pooler = PgBouncer::start(db.port, mode, size, settings);
        let mut crowd: Vec<_> = (0..size).map(|_| pooler.connect(&db.name)).collect();
        crowd.iter_mut().for_each(|client| drop(client.sql("BEGIN")));
        crowd.iter_mut().for_each(|client| drop(client.sql("COMMIT")));
        crowd.into_iter().for_each(|client| client.close());
        let profile = Dialer::new(&url(pooler.port, &db.name)).greet(&[]).unwrap().profile;
        assert_eq!((profile.kind, profile.arming.is_empty()), (kind, kind == Kind::Pooled), "{mode} {size} {settings}");
    }
}

#[test]
fn nothing_is_left_on_a_transaction_poolers_backend() {
    let db = Cluster::shared().database();
    let pooler = PgBouncer::start(db.port, "transaction", 1, "");
    let state = "SELECT pg_backend_pid(), current_user, (SELECT count(*) FROM pg_prepared_statements), \
        (SELECT string_agg(name || '=' || setting, ',') FROM pg_settings)";
    let mut neighbour = pooler.connect(&db.name);
    let before = neighbour.query(state).rows();

    let dialer = Dialer::with(&url(pooler.port, &db.name), "connect_query = \"SET work_mem = '7MB'\"");
    let backend = dialer.dial().unwrap();
    assert_eq!(to_map(&backend.profile.base)["work_mem"], "7MB");
    STARTUPS.iter().for_each(|startup| drop(dialer.greet(startup)));
    assert_eq!(dialer.sql("SHOW search_path"), "pg_catalog, pg_temp");
    eventually("the catalog", || dialer.upstream.catalog().is_fresh());
    dialer.run(dialer.upstream.terminate(&backend.identity)).unwrap();
    assert_eq!(neighbour.query(state).rows(), before);
}
