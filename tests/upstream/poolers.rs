//! pgpin in front of a real PgBouncer.

use std::thread::sleep;

use nix::sys::signal::Signal;

use crate::dialer::url;
use crate::scene::{PAST_THE_LEASE, assert_contains};
use crate::support::link::Fault;
use crate::support::message::{extended, function_call, parse, query, run, sync};
use crate::support::{Client, Cluster, Database, Link, Login, PgBouncer, Pgpin, Reply, World, eventually_eq};

const SCHEMA: &str = "CREATE TABLE t (id serial); \
    CREATE FUNCTION take(k bigint) RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(k)'";

/// All that a backend could be left with.
const STATE: &str = "SELECT current_user, (SELECT string_agg(name || '=' || setting, ',') FROM pg_settings), \
    coalesce(current_setting('app.tenant', true), ''), (SELECT count(*) FROM pg_prepared_statements), \
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()), \
    (SELECT count(*) FROM pg_listening_channels()), (SELECT count(*) FROM pg_cursors), pg_my_temp_schema()";

const STATEFUL: [&str; 7] = [
    "SELECT pg_advisory_lock(7)",
    "SELECT take(7)",
    "DO $$BEGIN PERFORM pg_advisory_lock(7); END$$",
    "LISTEN jobs",
    "CREATE TEMP TABLE x ()",
    "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
    "PREPARE p AS SELECT 1",
];

struct Chain {
    pgpin: Pgpin,
    pooler: PgBouncer,
    db: Database,
}

impl Chain {
    fn new(mode: &str, size: usize, has_session_url: bool) -> Self {
        let db = Cluster::shared().database();
        db.connect().sql(SCHEMA);
        let pooler = PgBouncer::start(db.port, mode, size, "server_round_robin = 1");
        let session_url =
            if has_session_url { format!("session_url = \"{}\"", url(db.port, &db.name)) } else { String::new() };
        let config = World::builder(4).database(&session_url).timeout("lease", "3s").timeout("statement", "1min");
        Self { pgpin: Pgpin::toml(&config.config(&db.name, pooler.port)), pooler, db }
    }

    fn connect(&self) -> Client {
        self.pgpin.connect(&self.db.name)
    }

    fn is_locked(&self) -> bool {
        self.db.connect().sql("SELECT pg_try_advisory_xact_lock(7)") == "f"
    }
}

#[track_caller]
fn assert_refused(client: &mut Client, sql: &str) {
    let error = client.query(sql).error().unwrap_or_else(|| panic!("{sql} was run"));
    assert_eq!(error.code(), "0A000", "{sql}");
    assert_contains(error.message(), &["session_url"]);
}

#[test]
fn transactions_and_prepared_statements_follow_their_client() {
    let chain = Chain::new("transaction", 3, false);
    let mut neighbours = [(); 3].map(|()| chain.pooler.connect(&chain.db.name));
    neighbours.iter_mut().for_each(|neighbour| drop(neighbour.sql("BEGIN")));
    neighbours.iter_mut().for_each(|neighbour| drop(neighbour.sql("COMMIT")));

    let (mut first, mut second) = (chain.connect(), chain.connect());
    first.ask(&[parse("s", "SELECT 'one', pg_backend_pid()"), sync()]).ok();
    second.ask(&[parse("s", "SELECT 'two'"), parse("", "SELECT $1::int + 1"), sync()]).ok();
    let mut pids = std::collections::BTreeSet::new();
    for _ in 0..8 {
        let row = first.ask(&[run("s", &[]), sync()]).ok().rows().remove(0);
        assert_eq!(row[0], "one");
        pids.insert(row[1].clone());
        assert_eq!(second.ask(&[run("", &["1"]), run("s", &[]), sync()]).ok().rows(), [["2"], ["two"]]);
    }
    assert!(pids.len() > 1, "the pooler used one backend only");

    first.sql("BEGIN");
    first.sql("SELECT pg_advisory_xact_lock(7)");
    first.ask(&[extended("INSERT INTO t VALUES ($1)", &["5"]), run("s", &[]), sync()]).ok();
    assert!(chain.is_locked());
    first.sql("COMMIT");
    assert_eq!(second.sql("SELECT id FROM t"), "5");
    first.sql("VACUUM t");
}

#[test]
fn nothing_is_left_on_the_poolers_backends() {
    let chain = Chain::new("transaction", 1, false);
    let mut neighbour = chain.pooler.connect(&chain.db.name);
    let before = neighbour.query(STATE).rows();
    let login = chain.pgpin.login(&chain.db.name).param("options", "-c work_mem=7MB -c app.tenant=42");
    let mut client = login.param("timezone", "Asia/Tokyo").connect();
    let read = "SELECT concat_ws(' ', current_setting('work_mem'), current_setting('app.tenant'), \
        current_setting('timezone'), current_setting('statement_timeout'))";
    for messages in [
        vec![query(read)],
        vec![extended(read, &[]), sync()],
        vec![parse("s", read), run("s", &[]), sync()],
        vec![query(format!("BEGIN; {read}; COMMIT"))],
    ] {
        assert_eq!(client.ask(&messages).ok().rows(), [["7MB 42 Asia/Tokyo 1min"]]);
        assert_eq!(neighbour.query(STATE).rows(), before);
    }
    client.sql("BEGIN; SET LOCAL ROLE tenant; SELECT set_config('app.tenant', '43', true)");
    client.crash();
    assert_eq!(neighbour.query(STATE).rows(), before);
}

/// Startup settings are made anew in each transaction, so every way to begin one must be seen.
#[test]
fn settings_hold_in_every_transaction_or_the_statement_is_refused() {
    const READ: &str = "SELECT current_user, current_setting('work_mem'), current_setting('transaction_isolation')";
    const TOLD: &str = "DO $$BEGIN COMMIT; RAISE NOTICE '%', current_user; END$$";
    let chain = Chain::new("transaction", 2, false);
    let mut wrong = Vec::new();
    for options in ["-c work_mem=7MB -c role=tenant", "-c default_transaction_isolation=serializable"] {
        for script in [
            &["{}"][..],
            &["BEGIN", "{}", "COMMIT", "{}"],
            &["BEGIN ISOLATION LEVEL REPEATABLE READ", "{}"],
            &["BEGIN; COMMIT; {}"],
            &["BEGIN", "{}", "ROLLBACK; {}"],
            &["BEGIN", "{}", "COMMIT; BEGIN", "{}"],
            &["BEGIN", "{}", "COMMIT AND CHAIN", "{}"],
            &["BEGIN", "{}", "ROLLBACK AND CHAIN", "{}"],
            &["BEGIN", "SAVEPOINT s", "{}", "ROLLBACK TO s", "{}"],
            &["BEGIN", "SET LOCAL ROLE app", "SAVEPOINT s", "{}", "ROLLBACK TO s", "{}", "RELEASE s", "{}"],
            &["BEGIN; SET LOCAL work_mem = '9MB'", "{}"],
            &["BEGIN", "SELECT 1 / 0", "ROLLBACK", "{}"],
            &["BEGIN", "SET LOCAL ROLE app", "SAVEPOINT s", "SELECT 1 / 0; COMMIT", "ROLLBACK TO s", "{}"],
            &[TOLD],
            &["BEGIN", "{}", "COMMIT", TOLD],
            &["BEGIN", "SELECT 1 / 0", "COMMIT AND CHAIN", "{}"],
            &["VACUUM t"],
            &["BEGIN", "SET LOCAL ROLE TO DEFAULT", "{}"],
            &["BEGIN", "SET LOCAL SESSION AUTHORIZATION DEFAULT; SET LOCAL work_mem TO DEFAULT; {}"],
            &["BEGIN", "SELECT set_config('work_mem', NULL, true) IS NULL", "{}"],
            &["BEGIN", "DO $$BEGIN SET LOCAL ROLE TO DEFAULT; END$$", "{}"],
        ] {
            let statements = script.iter().map(|sql| sql.replace("{}", READ));
            let simple: Vec<_> = statements.clone().map(|sql| vec![query(sql)]).collect();
            let parts = statements.flat_map(|sql| match sql.starts_with("DO") {
                true => vec![extended(sql, &[])],
                false => sql.split("; ").map(|sql| extended(sql, &[])).collect(),
            });
            let batch: Vec<_> = parts.chain([sync()]).collect();
            let last_two = script.iter().skip(script.len().saturating_sub(2)).map(|sql| sql.replace("{}", READ));
            let mut late_batch = simple[..script.len().saturating_sub(2)].to_vec();
            late_batch.push(last_two.map(|sql| extended(sql, &[])).chain([sync()]).collect());
            for (form, writes) in [("simple", simple), ("one batch", vec![batch]), ("late batch", late_batch)] {
                let play = |login: Login| {
                    let mut client = login.param("options", options).connect();
                    let seen = |reply: Reply| {
                        let notices: Vec<_> = reply.notices().iter().map(|it| it.message().to_owned()).collect();
                        (reply.rows(), notices, reply.error().map(|error| error.message().to_owned()))
                    };
                    writes.iter().map(|messages| seen(client.ask(messages))).collect::<Vec<_>>()
                };
                let (direct, behind) = (play(chain.db.login()), play(chain.pgpin.login(&chain.db.name)));
                let differing = direct.iter().zip(&behind).find(|(direct, behind)| direct != behind);
                if differing
                    .is_some_and(|(_, (.., error))| !error.as_ref().is_some_and(|it| it.contains("session_url")))
                {
                    wrong.push(format!("{options} {script:?} {form}: {differing:?}").replace(READ, "READ"));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn what_connect_query_sets_holds_behind_either_kind() {
    for mode in ["transaction", "session"] {
        let db = Cluster::shared().database();
        let pooler = PgBouncer::start(db.port, mode, 4, "");
        let config =
            World::builder(1).database("connect_query = \"SET work_mem = '7MB'; SET timezone = 'Asia/Tokyo'\"");
        let pgpin = Pgpin::toml(&config.config(&db.name, pooler.port));
        let mut client = pgpin.connect(&db.name);
        for sql in ["SELECT 1", "RESET ALL", "DISCARD ALL"] {
            let error = client.query(sql).error();
            assert!(error.is_none_or(|error| mode == "transaction" && error.message().contains("session_url")));
            let settings = client.sql("SELECT current_setting('work_mem') || ' ' || current_setting('timezone')");
            assert_eq!(settings, "7MB Asia/Tokyo", "{mode}, after {sql}");
        }
    }
}

#[test]
fn without_session_url_state_is_refused_before_it_is_made() {
    let chain = Chain::new("transaction", 1, false);
    let mut neighbour = chain.pooler.connect(&chain.db.name);
    let before = neighbour.query(STATE).rows();
    let mut client = chain.connect();
    for sql in
        STATEFUL.iter().chain(&["SET work_mem = '7MB'", "SET ROLE tenant", "INSERT INTO t VALUES (1); LISTEN jobs"])
    {
        assert_refused(&mut client, sql);
    }
    let reply = client.ask(&[extended("SELECT pg_try_advisory_lock($1)", &["7"]), sync()]);
    assert_eq!(reply.outcome(), "0A000");
    assert_eq!(client.sql("SELECT count(*) FROM t"), "0");
    assert_eq!(neighbour.query(STATE).rows(), before);
}

#[test]
fn with_session_url_state_goes_there_and_its_client_comes_back() {
    let chain = Chain::new("transaction", 1, true);
    let mut neighbour = chain.pooler.connect(&chain.db.name);
    let (before, pooled) = (neighbour.query(STATE).rows(), neighbour.sql("SELECT pg_backend_pid()"));
    let mut client = chain.connect();
    for sql in STATEFUL {
        eventually_eq("the backend", pooled.as_str(), || client.sql("SELECT pg_backend_pid()"));
        client.sql(sql);
        assert_eq!(chain.is_locked(), sql.contains('7'), "{sql}");
        assert_ne!(client.sql("SELECT pg_backend_pid()"), pooled, "{sql}");
        client.sql("DISCARD ALL");
    }
    client.sql("SET work_mem = '7MB'");
    assert_eq!(client.sql("SHOW work_mem"), "7MB");
    assert_eq!(neighbour.query(STATE).rows(), before);

    client.sql("SELECT pg_advisory_lock(7)");
    client.crash();
    eventually_eq("the lock", false, || chain.is_locked());
}

#[test]
fn a_transaction_that_began_on_the_pooler_cannot_move() {
    let chain = Chain::new("transaction", 2, true);
    let mut client = chain.connect();
    client.sql("BEGIN; INSERT INTO t VALUES (1)");
    assert_refused(&mut client, "SELECT pg_advisory_lock(7)");
    assert_eq!(client.query("SELECT 1").outcome(), "25P02");
    client.sql("ROLLBACK");
    assert!(!chain.is_locked());
    assert_eq!(client.sql("BEGIN; SELECT pg_advisory_lock(7); COMMIT; SELECT count(*) FROM t"), "0");
    assert!(chain.is_locked());
}

#[test]
fn a_long_query_on_a_full_pooler_is_not_cut_and_can_be_cancelled() {
    let chain = Chain::new("transaction", 1, false);
    let mut client = chain.connect();
    client.send(&[query("SELECT pg_sleep(600)")]);
    assert_eq!(client.reply_within(PAST_THE_LEASE), None);
    client.cancel();
    assert_eq!(client.reply().outcome(), "57014");
    assert_eq!(client.sql("SELECT 1"), "1");
}

#[test]
fn a_session_pooler_counts_as_direct_and_the_lease_holds_through_it() {
    let chain = Chain::new("session", 6, false);
    let owners = ["SELECT 1", "RESET ALL", "DISCARD ALL"].map(|prelude| {
        let mut owner = chain.connect();
        owner.sql(prelude);
        assert_eq!(owner.sql("SELECT pg_try_advisory_lock_shared(7)"), "t");
        owner
    });
    let [mut idle, mut busy, _other] = owners;
    busy.sql("RESET ALL");
    busy.send(&[query("SELECT 1 FROM pg_sleep(4)")]);
    sleep(PAST_THE_LEASE);
    assert_eq!((busy.reply().value(), idle.sql("SHOW idle_session_timeout")), ("1".into(), "0".into()));
    assert!(chain.is_locked());
    chain.pgpin.signal(Signal::SIGSTOP);
    eventually_eq("the lock", false, || chain.is_locked());
}

#[test]
fn a_fast_path_call_has_the_startup_settings() {
    const CURRENT_USER: u32 = 745;
    let chain = Chain::new("transaction", 1, false);
    let mut client = chain.pgpin.login(&chain.db.name).param("role", "tenant").connect();
    let reply = client.ask(&[function_call(CURRENT_USER, &[])]);
    assert!(reply.ok().tagged(b'V').any(|result| result.body.ends_with(b"tenant")));
}

#[test]
fn a_write_whose_answer_the_pooler_loses_is_unknown() {
    let db = Cluster::shared().database();
    db.connect().sql(SCHEMA);
    let link = Link::to(db.port);
    let pooler = PgBouncer::start(link.port, "transaction", 2, "");
    let pgpin = Pgpin::toml(&World::builder(2).config(&db.name, pooler.port));
    let mut client = pgpin.connect(&db.name);
    link.break_after("-- in flight", Fault::Cut);
    client.send(&[query("INSERT INTO t DEFAULT VALUES -- in flight")]);
    assert_eq!(client.wait_for_close().unwrap().code(), "08007");
}

#[test]
fn a_migration_has_its_lock_timeout_unless_it_needs_a_transaction_to_itself() {
    let chain = Chain::new("transaction", 2, false);
    let mut client = chain.pgpin.login(&chain.db.name).param("lock_timeout", "50").connect();
    let mut reader = chain.db.connect();
    reader.sql("BEGIN; TABLE t");
    for sql in ["ALTER TABLE t ADD n int", "DROP TABLE t", "DO $$BEGIN TRUNCATE t; END$$"] {
        assert_eq!(client.query(sql).outcome(), "55P03", "{sql}");
        client.sql("BEGIN");
        assert_eq!(client.query(sql).outcome(), "55P03", "{sql} in a transaction");
        client.sql("ROLLBACK");
    }
    reader.sql("COMMIT");
    for sql in ["CREATE UNIQUE INDEX CONCURRENTLY i ON t (id)", "DROP INDEX CONCURRENTLY i", "VACUUM t", "CLUSTER"] {
        client.sql(sql);
    }
    client.sql("DO $$BEGIN COMMIT; END$$");
}

#[test]
fn no_answer_goes_to_another_client_of_the_pooler() {
    let chain = Chain::new("transaction", 1, false);
    // With no timeout to set in each transaction.
    let pgpin = Pgpin::toml(&World::builder(2).config(&chain.db.name, chain.pooler.port));
    let (mut client, mut neighbour) = (pgpin.connect(&chain.db.name), chain.pooler.connect(&chain.db.name));
    client.ask(&[parse("named", "SELECT 2"), sync()]).ok();
    let slow = extended("INSERT INTO t SELECT 7 FROM pg_sleep(0.5) RETURNING id", &[]);
    client.send(&[extended("SELECT 1", &[]), sync(), slow, run("named", &[]), sync()]);
    assert_eq!(client.reply().value(), "1");
    assert_eq!(neighbour.query("SELECT 'mine'").rows(), [["mine"]]);
    assert_eq!(client.reply().rows(), [["7"], ["2"]]);
}

#[test]
fn timeouts_hold_after_a_reset_and_after_a_commit_in_the_same_text() {
    let chain = Chain::new("transaction", 1, false);
    for (script, expected) in [
        (&["BEGIN; COMMIT; SHOW lock_timeout"][..], "7s"),
        (&["BEGIN", "ROLLBACK; BEGIN -- again", "SHOW lock_timeout"], "7s"),
        (&["BEGIN", "COMMIT; BEGIN; SET LOCAL lock_timeout = '9s'", "SHOW lock_timeout"], "9s"),
        (&["BEGIN; COMMIT; BEGIN; COMMIT AND CHAIN -- last", "SHOW lock_timeout"], "7s"),
        (&["BEGIN", "SET LOCAL lock_timeout TO DEFAULT", "SHOW lock_timeout"], "7s"),
        (&["BEGIN", "RESET ALL", "SHOW lock_timeout"], "7s"),
    ] {
        let mut client = chain.pgpin.login(&chain.db.name).param("lock_timeout", "7s").connect();
        assert_eq!(script.iter().map(|sql| client.sql(sql)).last().unwrap(), expected, "{script:?}");
        client.sql("COMMIT");
        assert_eq!(chain.pooler.connect(&chain.db.name).sql("SHOW lock_timeout"), "0", "{script:?}");
    }
}

#[test]
fn a_computed_null_does_not_escape_a_startup_setting() {
    let chain = Chain::new("transaction", 1, false);
    // This spelling is asyncpg's, and the pooler has no need to set it.
    let mut client = chain.pgpin.login(&chain.db.name).param("client_encoding", "'utf-8'").connect();
    client.sql("SELECT 1");
    let mut neighbour = chain.pooler.connect(&chain.db.name);
    neighbour.sql("BEGIN; RESET client_encoding");
    neighbour.sql("COMMIT");
    let from_rows = "SELECT set_config(n, v, true) FROM (VALUES ('app.x', '1')) t (n, v)";
    assert_eq!(client.sql(from_rows), "1");

    let mut client = chain.pgpin.login(&chain.db.name).param("work_mem", "7MB").connect();
    let set = |value| format!("SELECT set_config('work_mem', nullif('{value}', 'x'), true)");
    assert_eq!(client.sql(set("9MB")), "9MB");
    client.sql("BEGIN");
    assert_eq!(client.query(set("x")).outcome(), "0A000");
}

#[test]
fn a_client_is_told_of_its_local_settings() {
    let chain = Chain::new("transaction", 1, false);
    let play = |login: Login| {
        let mut client = login.param("IntervalStyle", "iso_8601").connect();
        let told = [
            "BEGIN",
            "SET LOCAL TimeZone = 'Asia/Tokyo'",
            "SET LOCAL IntervalStyle = postgres",
            "COMMIT",
            "BEGIN; SET LOCAL IntervalStyle = sql_standard; SET LOCAL client_encoding = LATIN1",
            "SELECT 1 / 0",
            "ROLLBACK",
        ];
        told.map(|sql| {
            client.query(sql);
            ["TimeZone", "IntervalStyle", "client_encoding"].map(|name| client.parameters[name].clone())
        })
    };
    assert_eq!(play(chain.pgpin.login(&chain.db.name)), play(chain.db.login()));
}

#[test]
fn a_reset_of_the_applications_name_reaches_no_later_client() {
    let chain = Chain::new("transaction", 1, false);
    let connect = || chain.pgpin.login(&chain.db.name).param("application_name", "web").connect();
    connect().sql("DO $$BEGIN RESET application_name; END$$");
    assert_eq!(connect().sql("SHOW application_name"), "web");
}

#[test]
fn a_connect_query_that_commits_is_refused_before_it_runs() {
    let db = Cluster::shared().database();
    let pooler = PgBouncer::start(db.port, "transaction", 1, "");
    let config = World::builder(1).database("connect_query = \"BEGIN; SET work_mem = '77MB'; COMMIT\"");
    let pgpin = Pgpin::toml(&config.config(&db.name, pooler.port));
    assert_contains(pgpin.login(&db.name).refusal().message(), &["connect_query", "ends a transaction"]);
    assert_eq!(pooler.connect(&db.name).sql("SHOW work_mem"), "4MB");
}
