//! What else is true of a statement than its effects.

use pgpin::sql::Operand::{Param, Value};
use pgpin::sql::catalog::{Builder, FIRST_USER_OID, Function, Language, Server, Volatility};
use pgpin::sql::{
    Begin, Catalog, Dialect, Effects, Head, Hints, Isolation, Traits, analyze, first_statement_end, reset_tags,
};

use crate::rig::Rig;
use crate::support::Cluster;

fn hints(text: &str) -> Hints {
    analyze(text.as_bytes(), Dialect::default(), &Builder::new(b"UTF8").finish())
}

#[track_caller]
fn assert_trait(hints: impl Fn(&str) -> Hints, wanted: Traits, with: &[&str], without: &[&str]) {
    with.iter().for_each(|text| assert!(hints(text).traits.contains(wanted), "{text} lacks {wanted:?}"));
    without.iter().for_each(|text| assert!(!hints(text).traits.intersects(wanted), "{text} has {wanted:?}"));
}

fn plpgsql(name: &str, options: &str, body: &str) -> String {
    format!(
        "CREATE FUNCTION {name}() RETURNS text {options} LANGUAGE plpgsql AS $$DECLARE v text; BEGIN {body}; END$$;"
    )
}

#[test]
fn texts_that_only_set() {
    let with = [
        "BEGIN ISOLATION LEVEL SERIALIZABLE; SET LOCAL ROLE x; SET a.b = 1",
        "SELECT set_config('a.b', $1, true), pg_catalog.set_config($2::text, NULL, 't') AS x;",
        "START TRANSACTION; SET TRANSACTION READ ONLY",
    ];
    let without = [
        "",
        "SET a.b = 1; SELECT 1",
        "SELECT set_config('a.b', f(), true)",
        "SELECT set_config('a.b', current_user, true)",
        "SELECT set_config('a.b', 'v', true) FROM t",
        "SELECT set_config('a.b', 'v', true), 1",
        "SET seed = 0.5",
        "SET CONSTRAINTS ALL IMMEDIATE",
        "BEGIN; SET a.b = 1; COMMIT",
        "EXPLAIN SELECT set_config('a.b', 'v', true)",
    ];
    assert_trait(hints, Traits::ONLY_SETS, &with, &without);
    for (text, path) in [
        ("BEGIN; SET LOCAL search_path TO A, \"$user\", 'B c'", Some(Value(&b"\"a\", \"$user\", \"B c\""[..]))),
        ("SELECT set_config('search_path', 'a,b', true)", Some(Value(b"a,b"))),
        ("SELECT set_config('search_path', $2, true), set_config('role', $1, true)", Some(Param(2))),
        ("SET search_path = a; SET search_path = b", None),
        ("SET search_path = a; SELECT 1", None),
        ("SET search_path TO DEFAULT", None),
    ] {
        let found = hints(text).details.and_then(|details| details.search_path);
        assert_eq!(
            found.as_ref().map(|it| match it {
                Value(it) => Value(&**it),
                Param(n) => Param(*n),
            }),
            path,
            "{text}"
        );
    }
}

#[test]
fn the_role_that_a_text_sets() {
    for (text, role) in [
        ("BEGIN; SET LOCAL ROLE Tenant", Some(Value(b"tenant"[..].into()))),
        ("SELECT set_config('search_path', $2, true), set_config('ROLE', $1, true)", Some(Param(1))),
        ("SET ROLE a; SET SESSION AUTHORIZATION b", None),
    ] {
        assert_eq!(hints(text).details.and_then(|details| details.role), role, "{text}");
    }
}

#[test]
fn a_drivers_reset_has_the_tags_that_postgres_gives() {
    let mut client = Cluster::shared().admin();
    for text in [
        "DISCARD ALL",
        "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;",
        "SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; DISCARD SEQUENCES; DISCARD TEMP; DISCARD PLANS",
    ] {
        assert!(hints(text).traits.contains(Traits::ONLY_RESETS), "{text}");
        assert_eq!(reset_tags(text.as_bytes()).collect::<Vec<_>>(), client.query(text).commands(), "{text}");
    }
    let without = ["RESET ALL; DISCARD ALL", "RESET ALL; SELECT 1", "UNLISTEN a", "SELECT pg_advisory_unlock_all(), 1"];
    assert_trait(hints, Traits::ONLY_RESETS, &[], &without);
}

#[test]
fn the_options_of_begin() {
    let plain = Begin::default();
    for (text, begin) in [
        ("BEGIN WORK;", Some(plain)),
        ("START TRANSACTION READ ONLY", Some(Begin { is_start: true, read_only: Some(true), ..plain })),
        (
            "begin isolation level repeatable read, read write not deferrable",
            Some(Begin {
                isolation: Some(Isolation::RepeatableRead),
                read_only: Some(false),
                deferrable: Some(false),
                ..plain
            }),
        ),
        ("BEGIN READ ONLY,", None),
        ("BEGIN ISOLATION LEVEL READ", None),
        ("START", None),
        ("SELECT 1; BEGIN", None),
    ] {
        assert_eq!(hints(text).begin, begin, "{text}");
    }
    let with = [
        "BEGIN ISOLATION LEVEL SERIALIZABLE",
        "SET TRANSACTION READ ONLY, ISOLATION LEVEL REPEATABLE READ",
        "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "SELECT set_config('default_transaction_isolation', $1, false)",
    ];
    assert_trait(hints, Traits::SETS_ISOLATION, &with, &["BEGIN ISOLATION LEVEL READ COMMITTED", "BEGIN READ ONLY"]);
}

#[test]
fn what_the_core_would_otherwise_search_the_text_for() {
    let with = ["SELECT 'a'", "SELECT $$a$$", "SELECT a = NULL", "SELECT é"];
    assert_trait(hints, Traits::DEPENDS_ON_CONTEXT, &with, &["SELECT nullable, $1, a$b -- it's"]);
    assert_trait(hints, Traits::HAS_BACKSLASH, &["SELECT 'a\\', 'b'", "SELECT 'a\\''"], &["SELECT 'a' -- \\"]);
    let long = format!("VALUES (1, '\\'), {} (1, '')", "(1, 'a'),".repeat(9000));
    assert_trait(hints, Traits::HAS_BACKSLASH | Traits::DEPENDS_ON_CONTEXT, &[&long], &[]);
    let with = ["COMMIT; SELECT 1", "SELECT 1; ROLLBACK TO s; SELECT 2"];
    assert_trait(hints, Traits::GOES_ON_AFTER_ENDING, &with, &["BEGIN; SELECT 1; END;;"]);
    let with =
        ["CREATE TEMP VIEW v AS SELECT", "CREATE TABLE pg_temp.t ()", "DO 'BEGIN CREATE TEMPORARY TABLE t (); END'"];
    assert_trait(hints, Traits::NAMES_TEMP, &with, &["CREATE TABLE t (temp int)", "SELECT 1 INTO t"]);
    let with = ["ALTER /* c */ ROLE r SET a.b = 1", "DO 'BEGIN ALTER DATABASE d SET a.b = 1; END'"];
    assert_trait(hints, Traits::ALTERS_DEFAULTS, &with, &["ALTER TABLE t ALTER role TYPE text"]);
    for (text, head) in [("; drop table t", Head::Definition), ("CALL p()", Head::Routine), ("TABLE t", Head::Other)] {
        assert_eq!(hints(text).head, head, "{text}");
    }
    for (text, first) in [(";; SELECT ';' /* c */; SELECT 2", ";; SELECT ';'"), (" -- c", "")] {
        assert_eq!(&text[..first_statement_end(text.as_bytes(), Dialect::default())], first);
    }
    for (arguments, nulls) in [("7", (false, 0)), ("NULL::int, 1", (true, 0)), ("$2, $1", (false, 2))] {
        let call = hints(&format!("SELECT pg_advisory_lock({arguments})")).details.unwrap().lock.unwrap();
        assert_eq!((call.has_null, call.last_param), nulls, "{arguments}");
    }
}

#[test]
fn a_lone_signal_is_recognised() {
    for (text, expected) in [
        ("SELECT pg_cancel_backend(7)", Some((false, Value(7), "7"))),
        ("select pg_catalog.pg_terminate_backend($1::int, 500) AS done;", Some((true, Param(1), "$1::int"))),
        ("SELECT pg_cancel_backend(CAST('7' AS integer)) c", Some((false, Value(7), "CAST('7' AS integer)"))),
        ("SELECT pg_cancel_backend(pid) FROM pg_stat_activity", None),
        ("SELECT pg_cancel_backend(7), 1", None),
        ("SELECT pg_cancel_backend(7, 1)", None),
        ("SELECT pg_cancel_backend(7); SELECT 1", None),
    ] {
        let hints = hints(text);
        let signal = hints.details.and_then(|details| details.signal);
        assert_eq!(signal.map(|it| (it.terminate, it.pid, &text[it.span])), expected, "{text}");
        assert!(hints.effects.contains(Effects::IMPURE));
    }
}

#[test]
fn what_cached_plans_keep() {
    let rig = Rig::new(
        &[
            "CREATE SCHEMA private; CREATE TABLE private.t ();
            CREATE TABLE t (); CREATE TABLE tills (m money);"
                .into(),
            plpgsql("qualified", "STABLE", "RETURN (SELECT count(*) FROM private.t)"),
            plpgsql("open", "STABLE", "RETURN (SELECT count(x.*) FROM public.t x)"),
            plpgsql("dated", "STABLE", "RETURN '2020-01-02 03:04'::timestamptz"),
            plpgsql("priced", "", "INSERT INTO tills VALUES ('1,000'); RETURN ''"),
            plpgsql("cast_", "STABLE", "RETURN '1.5'::money"),
            plpgsql("numbered", "STABLE", "RETURN '1.5'"),
            plpgsql("timed", "STABLE", "RETURN 'now'::timestamp"),
            plpgsql("worded", "STABLE", "RETURN 'please try again now'"),
            plpgsql("rebuilt", "STABLE", "EXECUTE 'SELECT ''now''::date FROM private.t' INTO v; RETURN v"),
            plpgsql("honest", "STABLE", "RETURN current_setting('app.x', true)"),
            plpgsql("indirect", "IMMUTABLE", "RETURN honest()"),
            plpgsql("who", "IMMUTABLE", "EXECUTE 'SELECT current_user' INTO v; RETURN v"),
            plpgsql("constant", "IMMUTABLE", "RETURN current_setting('server_version')"),
            "CREATE VIEW every AS SELECT indirect(), qualified(), dated(), timed()".into(),
        ]
        .concat(),
    );
    let hints = |text: &str| rig.hints(&format!("SELECT {text}"));
    assert_trait(hints, Traits::PLANS, &["qualified()", "* FROM every"], &["open()", "rebuilt()", "* FROM private.t"]);
    let with = ["dated()", "priced()", "cast_()", "* FROM every"];
    assert_trait(hints, Traits::PLANS_KEEP_CONTEXT, &with, &["numbered()", "open()", "'2020-01-02'::date"]);
    assert_trait(hints, Traits::PLANS_KEEP_TIME, &["timed()", "* FROM every"], &["worded()", "rebuilt()", "dated()"]);
    let with = ["indirect()", "who()", "* FROM every"];
    assert_trait(hints, Traits::PLANS_KEEP_SETTINGS, &with, &["honest()", "constant()", "current_user"]);
    assert_eq!(hints("* FROM every").effects, Effects::empty());
}

#[test]
fn reads_of_a_backends_own_state() {
    let rig = Rig::new(
        &[
            "CREATE VIEW mine AS TABLE pg_prepared_statements; CREATE VIEW knobs AS TABLE pg_settings;
            CREATE FUNCTION get(n text) RETURNS text STABLE LANGUAGE sql AS 'SELECT current_setting(n, true)';
            CREATE TABLE t (c text); CREATE POLICY p ON t USING (c = get('app.x'));
            CREATE UNLOGGED TABLE stage (); CREATE SEQUENCE s;"
                .into(),
            plpgsql("off", "STABLE", "RETURN current_setting('idle_session_timeout')"),
        ]
        .concat(),
    );
    let hints = |text: &str| rig.hints(text);
    let with = [
        "TABLE mine",
        "TABLE pg_catalog.pg_cursors",
        "SELECT pg_prepared_statement()",
        "TABLE pg_backend_memory_contexts",
    ];
    assert_trait(hints, Traits::READS_STATEMENTS, &with, &["TABLE pg_prepared_xacts", "TABLE t"]);
    let with = [
        "SHOW ALL",
        "SHOW tcp_keepalives_idle",
        "SELECT current_setting('IDLE_IN_TRANSACTION_SESSION_TIMEOUT')::interval",
        "SELECT current_setting($1)",
        "SELECT get('idle_session_timeout')",
        "SELECT off()",
        "TABLE knobs",
        "SELECT pg_show_all_settings()",
    ];
    let without = ["SHOW work_mem", "SELECT current_setting('request.jwt.' || $1)", "TABLE t"];
    assert_trait(hints, Traits::READS_TIMERS, &with, &without);
    assert!(hints("UPDATE knobs SET setting = '0'").effects.contains(Effects::GUARDED));
    let with = [
        "TABLE pg_stat_activity",
        "TABLE pg_locks",
        "TABLE stage",
        "TABLE s",
        "SELECT pg_is_in_recovery()",
        "TABLE knobs",
    ];
    assert_trait(hints, Traits::READS_SERVER, &with, &["TABLE pg_type", "SELECT now(), current_setting('app.x')"]);
}

#[test]
fn writes_that_a_crash_or_another_backend_affects() {
    let rig = Rig::new(
        &[
            "CREATE UNLOGGED TABLE stage (i int); CREATE VIEW staged AS TABLE stage; CREATE TABLE t (id serial);
            CREATE SEQUENCE \"Cached\" CACHE 9; CREATE TABLE d (id int DEFAULT nextval('\"Cached\"'));
            CREATE TABLE i (id int GENERATED ALWAYS AS IDENTITY (CACHE 9));"
                .into(),
            plpgsql(
                "hasty",
                "SET synchronous_commit = off",
                "INSERT INTO stage VALUES (nextval('\"Cached\"')); RETURN ''",
            ),
        ]
        .concat(),
    );
    let hints = |text: &str| rig.hints(text);
    let with = ["COPY stage FROM STDIN", "DELETE FROM staged", "TRUNCATE stage", "SELECT hasty()"];
    assert_trait(hints, Traits::WRITES_UNLOGGED, &with, &["INSERT INTO t TABLE stage"]);
    let with = [
        "INSERT INTO d DEFAULT VALUES",
        "INSERT INTO i DEFAULT VALUES",
        "SELECT nextval('public.\"Cached\"'::regclass)",
        "SELECT nextval($1)",
        "SELECT hasty()",
    ];
    let without = ["INSERT INTO t DEFAULT VALUES", "SELECT nextval('t_id_seq')", "UPDATE d SET id = 1"];
    assert_trait(hints, Traits::CACHED_NEXTVAL, &with, &without);
    let with = ["SET LOCAL synchronous_commit = off", "SELECT hasty()", "SELECT set_config(lower($1), 'off', true)"];
    assert_trait(hints, Traits::SETS_SYNCHRONOUS_COMMIT, &with, &["SELECT set_config('app.' || $1, 'off', true)"]);
    let with = [
        "INSERT INTO fresh DEFAULT VALUES",
        "UPDATE ONLY s.fresh SET a = 1",
        "COPY fresh FROM STDIN",
        "INSERT INTO data VALUES (1)",
    ];
    let without = [
        "INSERT INTO t TABLE fresh ON CONFLICT (id) DO UPDATE SET id = 1",
        "SELECT FROM t FOR UPDATE OF t SKIP LOCKED",
        "SELECT FROM t FOR UPDATE NOWAIT",
        "DELETE FROM staged",
    ];
    assert_trait(hints, Traits::UNKNOWN_RELATION, &with, &without);
}

#[test]
fn a_pid_is_a_key_only_where_rows_are_found_by_it() {
    let tables = "CREATE TABLE logins (pid int); CREATE TABLE docs (pid int);
        CREATE FUNCTION me() RETURNS int STABLE LANGUAGE sql AS 'SELECT pg_backend_pid()';
        CREATE FUNCTION login() RETURNS int STABLE LANGUAGE sql AS 'SELECT pid FROM logins WHERE pid = me()';";
    for (definition, is_key) in [
        ("CREATE POLICY p ON docs USING (EXISTS (SELECT FROM logins WHERE pid = pg_backend_pid()))", true),
        ("CREATE POLICY p ON docs USING (pid = me())", true),
        ("CREATE VIEW v AS SELECT * FROM logins WHERE pid = pg_backend_pid()", true),
        ("CREATE VIEW v AS SELECT login()", true),
        ("CREATE VIEW v AS SELECT * FROM pg_stat_activity WHERE pid <> pg_backend_pid()", false),
        ("CREATE POLICY p ON docs USING ((SELECT ssl FROM pg_stat_ssl s WHERE s.pid = pg_backend_pid()))", false),
        ("ALTER TABLE docs ALTER pid SET DEFAULT pg_backend_pid()", false),
    ] {
        let rig = Rig::new(&format!("{tables} {definition}"));
        for text in ["INSERT INTO logins VALUES (pg_backend_pid())", "SELECT me()"] {
            assert_eq!(rig.hints(text).traits.contains(Traits::KEYS_BY_PID), is_key, "{text} with {definition}");
        }
        assert!(!rig.hints("TABLE logins").traits.contains(Traits::KEYS_BY_PID));
    }
}

#[test]
fn code_that_runs_after_a_reset() {
    let rig = Rig::new(
        &[
            plpgsql("last", "", "PERFORM 1; RESET ROLE; SET a.b = 1; RETURN v"),
            plpgsql("early", "", "SET LOCAL search_path TO DEFAULT; RETURN current_schema()"),
            plpgsql("looped", "", "LOOP EXIT WHEN now() IS NULL; RESET ROLE; END LOOP"),
            plpgsql("caller", "", "v := last(); RETURN lower(v)"),
            plpgsql("clause", "SET role = app SET search_path = public", "RETURN set_config('work_mem', v, false)"),
        ]
        .concat(),
    );
    let hints = |text: &str| rig.hints(text);
    let with = [
        "SELECT early()",
        "SELECT looped()",
        "SELECT caller()",
        "SELECT last(), current_user",
        "SELECT last(); SELECT 1",
        "SELECT lower(last())",
        "SELECT last(), last()",
        "SELECT last() FROM pg_class",
        "SELECT set_config('role', NULL, false), clause()",
        "SELECT set_config('role', NULL, false), last()",
        "DO $$BEGIN EXECUTE 'RESET ROLE'; PERFORM 1; END$$",
        "DO $$BEGIN PERFORM set_config('role', NULL, false), current_user; END$$",
    ];
    let without = [
        "SELECT last() AS x",
        "SELECT 1 FROM set_config('work_mem', NULL, false)",
        "SELECT set_config('a.b', ''::text, false) a, public.last()",
        "SELECT now(); RESET TIME ZONE; SELECT * FROM last(); SET a.b = 1",
        "SELECT set_config('work_mem', NULL, false) IS NULL",
        "DO $$BEGIN RESET ROLE; END$$",
        "RESET ROLE; SELECT 1",
        "SELECT clause(), 1",
    ];
    assert_trait(hints, Traits::RESETS_EARLY, &with, &without);
    assert_trait(
        hints,
        Traits::SETS_ROLE,
        &["SELECT caller()", "SET LOCAL SESSION AUTHORIZATION x"],
        &["SELECT clause()"],
    );
    assert_trait(hints, Traits::SETS_SEARCH_PATH, &["SELECT early()", "SET SCHEMA 'a'"], &["SELECT clause()"]);
}

#[test]
fn a_foreign_table_keeps_a_session_unless_it_is_a_file() {
    let rig = Rig::new(
        "CREATE EXTENSION postgres_fdw; CREATE EXTENSION file_fdw;
        CREATE SERVER far FOREIGN DATA WRAPPER postgres_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE remote (i int) SERVER far; CREATE VIEW v AS TABLE remote;
        CREATE FOREIGN TABLE file (i int) SERVER files OPTIONS (filename '/dev/null');",
    );
    assert_trait(
        |text| rig.hints(text),
        Traits::USES_REMOTE,
        &["TABLE v", "INSERT INTO remote VALUES (1)"],
        &["TABLE file"],
    );
    assert_eq!(rig.hints("TABLE v").effects, Effects::IMPURE);
}

/// Most of these languages and libraries do not come with the server, so their rows are made up.
#[test]
fn foreign_code_and_its_state() {
    let (foreign, none) = (Traits::RUNS_FOREIGN_CODE, Traits::empty());
    let cases: [(&str, &str, bool, Traits); 16] = [
        ("$libdir/plpython3", "return args[0].lower() # a global rule", false, foreign),
        ("$libdir/plpython3", "GD['user'] = 1", true, foreign),
        ("$libdir/plpython3", "if 'plan' in SD: pass", true, foreign),
        ("$libdir/plpython3", "x = 1\n  global count", true, foreign),
        ("$libdir/plperl", "$_SHARED{a} = 1;", true, foreign),
        ("$libdir/plperl", "our $count;", true, foreign),
        ("$libdir/pltcl", "set ::count 1", true, foreign),
        ("$libdir/plv8-3.2", "return 1", true, foreign),
        ("$libdir/orafce", "dbms_output_put_line", true, none),
        ("$libdir/orafce", "ora_nvl", false, none),
        ("$libdir/hll", "hll_set_defaults", true, none),
        ("$libdir/hll", "hll_add", false, none),
        ("$libdir/vector", "vector_in", false, none),
        ("/usr/lib/pg_variables.so", "variable_get_int", true, foreign),
        ("$libdir/listed", "anything", true, foreign),
        ("$libdir/homemade", "anything", false, foreign),
    ];
    let server = Server { encoding: b"UTF8".into(), stateful_libraries: vec!["listed".into()], ..Server::default() };
    let mut builder = Builder::for_server(&server);
    for (n, (library, source, ..)) in cases.into_iter().enumerate() {
        let (oid, name) = (FIRST_USER_OID + 2 * n as u32, format!("f{n}"));
        let function = Function {
            oid,
            name: name.as_bytes(),
            language: if library.contains("/pl") { Language::Other } else { Language::C },
            volatility: Volatility::Stable,
            is_backend_bound: false,
            schema: 2200,
            takes_one: false,
            returns_set: false,
            is_open: true,
            config: b"",
            source: source.as_bytes(),
            library: library.as_bytes(),
            trees: [b""; 2],
            types: Vec::new(),
        };
        builder.function(&function);
        builder.function(&Function {
            oid: oid + 1,
            name: b"handler",
            language: Language::C,
            source: b"handler",
            ..function
        });
    }
    let catalog: Catalog = builder.finish();
    let hints = |n: usize| analyze(format!("SELECT f{n}()").as_bytes(), Dialect::default(), &catalog);
    for (n, (library, source, is_opaque, traits)) in cases.into_iter().enumerate() {
        let found = (hints(n).effects.contains(Effects::OPAQUE), hints(n).traits & foreign);
        assert_eq!(found, (is_opaque, traits), "{library}: {source}");
    }
    assert_eq!(catalog.unknown_libraries(), ["homemade"]);
    assert_eq!(
        hints(12).memory.unwrap().loads.iter().map(|it| &*it.prefix).collect::<Vec<_>>(),
        [&b"hnsw"[..], b"ivfflat"]
    );
}

/// Checks that exactly those functions are distrusted whose answer changes from call to call.
fn assert_globals_are_distrusted(rig: &Rig, functions: [&str; 2]) {
    for name in functions {
        let (text, mut client) = (format!("SELECT {name}()"), rig.database.connect());
        let (hints, keeps_state) = (rig.hints(&text), client.sql(&text) != client.sql(&text));
        assert_eq!(hints.effects.contains(Effects::OPAQUE), keeps_state, "{name}");
        assert!(hints.traits.contains(Traits::RUNS_FOREIGN_CODE), "{name}");
    }
    assert!(rig.catalog().unknown_libraries().is_empty());
}

#[test]
fn the_globals_of_plperl_are_distrusted() {
    let rig = Rig::new(
        "CREATE EXTENSION plperl;
        CREATE FUNCTION perl_count() RETURNS int LANGUAGE plperl AS 'return ++$_SHARED{n};';
        CREATE FUNCTION perl_one() RETURNS int LANGUAGE plperl \
            AS 'my ($n, %h, @l); $h{$n} = $l[0] % 2; { my $s; s/\\{[^}]*\\}//; $s = 1 } \
                s/^\\{//; s{\\\\}{/}; my $t; s/\\}$//; $t = 1; if (1) { return ++$n; # a sub query w/o state\n}';",
    );
    assert_globals_are_distrusted(&rig, ["perl_count", "perl_one"]);
    assert_eq!(*rig.hints("DO LANGUAGE plperl ''").memory.unwrap().loads[0].prefix, *b"plperl");
}

#[test]
fn the_globals_of_plpython_are_distrusted() {
    let rig = Rig::new(
        "CREATE EXTENSION plpython3u;
        CREATE FUNCTION python_count() RETURNS int LANGUAGE plpython3u AS $$SD['n'] = SD.get('n', 0) + 1; return SD['n']$$;
        CREATE FUNCTION python_reads() RETURNS int LANGUAGE plpython3u
            AS $$return len(plpy.execute(\"SELECT current_setting('app.x', true)\"))$$;",
    );
    assert_globals_are_distrusted(&rig, ["python_count", "python_reads"]);
    assert_eq!(rig.hints("SELECT python_reads()").memory.unwrap().observes.names, [b"app.x"[..].into()]);
}

#[test]
fn a_library_can_be_declared_stateful_later() {
    let mut rig = Rig::new("CREATE EXTENSION hstore");
    assert_eq!(rig.hints("SELECT hstore('a', 'b')").effects, Effects::empty());
    rig.watch.set_stateful_libraries(&["hstore".into()]);
    rig.refresh();
    assert!(rig.hints("SELECT hstore('a', 'b')").effects.contains(Effects::OPAQUE));
    assert_eq!(rig.hints("SELECT 1").effects, Effects::empty());
}
