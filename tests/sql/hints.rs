//! What the text alone says.

use pgpin::sql::Operand::{Param, Value};
use pgpin::sql::{
    BoundSetting, Catalog, CommandKind, Details, Dialect, Effects, Hints, KeyExpr, LockAction, NewValue, Traits, Verb,
    analyze, first_statement_end,
};

fn hints(text: &str) -> Hints {
    analyze(text.as_bytes(), Dialect::default(), &Catalog::default())
}

fn effects(text: &str) -> Effects {
    hints(text).effects - Effects::IMPURE
}

fn details(text: &str) -> Details {
    *hints(text).details.unwrap_or_default()
}

fn name(text: &str) -> Box<[u8]> {
    text.as_bytes().into()
}

#[test]
fn transaction_control() {
    let (opens, commits, none) = (Effects::OPENS, Effects::COMMITS, Effects::empty());
    for (text, verb, expected) in [
        (" ; -- nothing\n;", Verb::Empty, none),
        ("begin", Verb::Begin, opens),
        ("/* c */ BEGIN WORK;;", Verb::Begin, opens),
        ("BEGIN READ ONLY", Verb::OtherTransaction, opens),
        ("START TRANSACTION", Verb::OtherTransaction, opens),
        ("COMMIT", Verb::Commit, commits),
        ("END TRANSACTION AND NO CHAIN", Verb::Commit, commits),
        ("COMMIT AND CHAIN", Verb::OtherTransaction, commits | opens),
        ("ABORT", Verb::Rollback, none),
        ("ROLLBACK AND CHAIN", Verb::OtherTransaction, opens),
        ("ROLLBACK TO s", Verb::OtherTransaction, none),
        ("SAVEPOINT s", Verb::OtherTransaction, none),
        ("PREPARE TRANSACTION 'x'", Verb::OtherTransaction, commits),
        ("COMMIT PREPARED 'x'", Verb::OtherTransaction, commits),
        ("PREPARE transaction AS SELECT 1", Verb::Other, Effects::PREPARE),
        ("BEGIN; SELECT 1; COMMIT", Verb::Begin, commits),
        ("SELECT 1; BEGIN; SAVEPOINT s; ROLLBACK TO s", Verb::Other, opens),
        ("DO $$BEGIN COMMIT; END$$", Verb::Other, none),
    ] {
        assert_eq!((hints(text).first, effects(text)), (verb, expected), "{text}");
    }
}

#[test]
fn statements_are_counted_as_postgres_counts_them() {
    for text in [
        "SELECT ';'; RESET ALL",
        ";; SELECT 1;;  RESET ALL ;",
        "CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; NOTIFY b); RESET ALL",
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; SELECT 1 AS end; END; RESET ALL",
        "CREATE PROCEDURE p(begin atomic) BEGIN ATOMIC END; SELECT 1; RESET ALL",
        "CREATE PROCEDURE p() BEGIN ATOMIC ; (SELECT 1 end); END; RESET ALL",
        "SELECT begin atomic FROM (SELECT 1 AS begin) x; RESET ALL",
    ] {
        let first = &text[..first_statement_end(text.as_bytes(), Dialect::default())];
        assert_eq!(first.trim_start_matches([';', ' ']), pg_query::split_with_parser(text).unwrap()[0].trim());
        let commands = details(text).commands;
        assert_eq!(commands.len(), 1, "{text}");
        assert_eq!(commands[0].index, pg_query::split_with_parser(text).unwrap().len() - 1, "{text}");
        assert_eq!(&text[commands[0].span.clone()], "RESET ALL");
        assert!(!hints(text).lone);
    }
    assert!(hints("; SELECT 1;; ").lone);
}

#[test]
fn commands() {
    let empty = |database| Some(CommandKind::NeedsDatabasesEmpty(vec![name(database)]));
    for (text, expected) in [
        ("RESET Work_Mem", Some(CommandKind::Reset(name("work_mem")))),
        ("RESET \"App\".x", Some(CommandKind::Reset(name("app.x")))),
        ("SET SESSION a.b = DEFAULT", Some(CommandKind::Reset(name("a.b")))),
        ("SET TIME ZONE LOCAL", Some(CommandKind::Reset(name("timezone")))),
        ("SET NAMES", Some(CommandKind::Reset(name("client_encoding")))),
        ("RESET SESSION AUTHORIZATION", Some(CommandKind::Reset(name("session_authorization")))),
        ("SET LOCAL work_mem TO DEFAULT", Some(CommandKind::ResetLocal(name("work_mem")))),
        ("DISCARD ALL", Some(CommandKind::DiscardAll)),
        ("DEALLOCATE PREPARE \"A\"", Some(CommandKind::Deallocate(name("A")))),
        ("DEALLOCATE prepare", Some(CommandKind::Deallocate(name("prepare")))),
        ("DEALLOCATE \"all\"", Some(CommandKind::Deallocate(name("all")))),
        ("DEALLOCATE PREPARE ALL", Some(CommandKind::DeallocateAll)),
        ("PREPARE P(int) AS SELECT $1", Some(CommandKind::Prepare(name("p")))),
        ("EXECUTE p(1)", Some(CommandKind::Execute(name("p")))),
        ("EXPLAIN (ANALYZE, FORMAT JSON) EXECUTE p", Some(CommandKind::Execute(name("p")))),
        ("CREATE TEMP TABLE x (a) AS EXECUTE p", Some(CommandKind::Execute(name("p")))),
        ("DROP DATABASE IF EXISTS \"A\" WITH (FORCE)", empty("A")),
        ("ALTER DATABASE a RENAME TO b", empty("a")),
        ("ALTER DATABASE a SET TABLESPACE s", empty("a")),
        ("ALTER DATABASE a SET work_mem = 1", None),
        ("CREATE DATABASE template WITH OWNER o TEMPLATE = 'b'", empty("b")),
        ("CREATE DATABASE a", empty("template1")),
        ("DO $$BEGIN RESET ALL; END$$", None),
    ] {
        assert_eq!(details(text).commands.pop().map(|command| command.kind), expected, "{text}");
    }
}

#[test]
fn settings() {
    let (set, reset, none) = (Effects::SET, Effects::RESET, Effects::empty());
    let computed = Effects::SET_COMPUTED | Effects::SET_ANY;
    let (briefly, context) = (Effects::SET_BRIEFLY, Effects::SET_CONTEXT);
    for (text, expected, names) in [
        ("SET a.b=-1; SET session.user_id TO 1; SET local.x FROM CURRENT", set, "a.b session.user_id local.x"),
        ("SET ROLE NONE; SET SESSION TIME ZONE 'UTC'; SET SCHEMA 's'", set | context, "role timezone search_path"),
        (
            "SET XML OPTION DOCUMENT; SET NAMES 'utf8'; SET sort_mem = 99",
            set | context,
            "xmloption client_encoding work_mem",
        ),
        ("SET SESSION SESSION AUTHORIZATION x", set, "session_authorization role"),
        (
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL READ COMMITTED",
            set,
            "default_transaction_isolation",
        ),
        (
            "SET SESSION SESSION CHARACTERISTICS AS TRANSACTION READ ONLY, NOT DEFERRABLE",
            set,
            "default_transaction_read_only default_transaction_deferrable",
        ),
        (
            "SET TRANSACTION READ ONLY; SET transaction_isolation = 'serializable'; SET CONSTRAINTS ALL DEFERRED",
            none,
            "",
        ),
        ("SET LOCAL work_mem = 1; SET LOCAL ROLE x; SELECT set_config('a.b', f(1, 2), true)", briefly, ""),
        ("SET LOCAL TIME ZONE 'UTC'", Effects::SET_LOCAL | briefly | context, ""),
        ("SELECT set_config('a.' || x, 'v', 't'::boolean)", Effects::SET_LOCAL | briefly, ""),
        ("SET LOCAL idle_session_timeout = 0", Effects::GUARDED | briefly, "idle_session_timeout"),
        ("SELECT set_config('A.b'::text, $1, x)", set, "a.b"),
        ("SELECT set_config('a.b', NULL, false)", reset, "a.b"),
        ("SELECT set_config('a.b', 'v', true AND false)", set, "a.b"),
        ("SELECT set_config('a.' || 'b', 'v', false)", computed, ""),
        ("PREPARE p AS SELECT set_config($1, 'v', false)", computed | Effects::PREPARE, ""),
        ("SET LOCAL seed = 0.5", Effects::OPAQUE | briefly, ""),
        ("SET lock_timeout = '1s'", set | Effects::LIMITS_WAIT, "lock_timeout"),
        ("SET lock_timeout = '0s'; SET statement_timeout = 5;", set, "lock_timeout statement_timeout"),
        ("SET statement_timeout = 5; SELECT 1", set | Effects::LIMITS_WAIT, "statement_timeout"),
        ("SELECT set_config('lock_timeout', '0ms', true), set_config('statement_timeout', '5', true)", briefly, ""),
        ("SET lock_timeout TO 0; SELECT 'lock_timeout' -- SET lock_timeout = 1", set, "lock_timeout"),
        ("UPDATE t SET a = 1; ALTER ROLE r SET a.b = 1", Effects::DDL, ""),
    ] {
        let found = details(text).settings.join(&b' ');
        assert_eq!((effects(text), &*String::from_utf8_lossy(&found)), (expected, names), "{text}");
    }
}

#[test]
fn bound_settings_wait_for_their_parameters() {
    let text = "SELECT set_config($1::text, $2, false), set_config('A.b', 'v', CAST($3 AS boolean))";
    assert_eq!(effects(text), Effects::SET_LOCAL);
    assert_eq!(
        details(text).bound_settings,
        [
            BoundSetting { name: Param(1), value: NewValue::Param(2), local: Value(false) },
            BoundSetting { name: Value(name("a.b")), value: NewValue::Text, local: Param(3) }
        ]
    );
}

#[test]
fn lock_keys() {
    for (arguments, key) in [
        ("7", Some(KeyExpr::One(Value(7)))),
        ("-9223372036854775808", Some(KeyExpr::One(Value(i64::MIN)))),
        ("('-7'::int8)", Some(KeyExpr::One(Value(-7)))),
        ("CAST($1 AS bigint)", Some(KeyExpr::One(Param(1)))),
        ("1, $2::pg_catalog.int4", Some(KeyExpr::Two(Value(1), Param(2)))),
        ("-$1", None),
        ("1 + 2", None),
        ("7.6::bigint", None),
        ("b'11'::int", None),
        ("1, 3000000000", None),
    ] {
        let text = format!("SELECT pg_advisory_lock({arguments})");
        let call = details(&text).lock.unwrap();
        assert_eq!((call.key, call.plain, &text[call.arguments.unwrap()]), (key, true, arguments));
    }
}

#[test]
fn only_a_lone_lock_call_is_plain() {
    for (text, plain) in [
        ("select PG_CATALOG.pg_try_advisory_lock_shared(1) AS \"x\" ; ", true),
        ("SELECT pg_try_advisory_lock_shared(1) got", true),
        ("SELECT pg_try_advisory_lock_shared(1) isnull", false),
        ("SELECT NOT pg_try_advisory_lock_shared(1)", false),
        ("SELECT other.pg_try_advisory_lock_shared(1)", false),
        ("SELECT pg_try_advisory_lock_shared(1) FROM t", false),
        ("SELECT pg_try_advisory_lock_shared(1), 1", false),
        ("SELECT pg_try_advisory_lock_shared(1); SELECT 1", false),
        ("SELECT 1; SELECT pg_try_advisory_lock_shared(1)", false),
        ("SELECT pg_try_advisory_lock_shared(generate_series(1, 2))", false),
        ("SELECT pg_try_advisory_lock_shared((SELECT 1))", false),
        ("SELECT pg_try_advisory_lock_shared('t'::regclass::int)", false),
        ("DO 'BEGIN PERFORM pg_try_advisory_lock_shared(1); END'", false),
    ] {
        let call = details(text).lock.unwrap();
        assert_eq!((call.action, call.shared, call.plain), (LockAction::TryLock, true, plain), "{text}");
    }
}

#[test]
fn other_effects() {
    for (text, expected) in [
        ("SELECT pg_advisory_lock(1)", Effects::LOCK | Effects::WAIT),
        ("SELECT pg_advisory_xact_lock(1)", Effects::WAIT),
        ("SELECT pg_try_advisory_xact_lock(1), 'pg_advisory_lock(1)' -- pg_advisory_lock(1)", Effects::empty()),
        (
            "SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;",
            Effects::UNLOCK | Effects::CLOSE | Effects::UNLISTEN | Effects::RESET,
        ),
        ("DECLARE hold NO SCROLL CURSOR WITHOUT HOLD FOR SELECT 1; FETCH hold", Effects::EXECUTE),
        ("COPY s.t (a, b) FROM stdin", Effects::COPY_IN),
        ("COPY BINARY t FROM STDOUT", Effects::COPY_IN),
        ("COPY (SELECT * FROM stdin) TO STDOUT; COPY t FROM '/file'", Effects::empty()),
        ("LOAD 'auto_explain'", Effects::OPAQUE),
        ("SELECT lastval(), setseed(0)", Effects::LASTVAL | Effects::OPAQUE),
        ("SELECT ' Tomorrow 10:00'::timestamp", Effects::NOW_LITERAL),
        ("SELECT '[now,)'::tsrange", Effects::NOW_LITERAL),
        ("SELECT 'snow', now()", Effects::empty()),
        (
            "TRUNCATE t; VACUUM; GRANT CREATE ON SCHEMA s TO r; COMMENT ON FUNCTION pg_advisory_lock(int8) IS ''",
            Effects::empty(),
        ),
        ("DROP TABLE t", Effects::DDL | Effects::DROP),
        ("CREATE FUNCTION f() RETURNS void RETURN pg_advisory_lock(1)", Effects::DDL | Effects::TEMP),
        ("CREATE TEMP TABLE t AS SELECT 1; SELECT 1 INTO TEMP u", Effects::TEMP),
    ] {
        assert_eq!(effects(text), expected, "{text}");
    }
}

#[test]
fn shapes_ignore_literals_case_and_comments() {
    let shape = |text| hints(text).shape;
    assert_eq!(shape("SELECT a FROM t WHERE b = 1"), shape("select a /* x */ from T where b='two'"));
    assert_ne!(shape("SELECT a FROM t WHERE b = 1"), shape("SELECT a FROM t WHERE b > 1"));
    assert_ne!(shape("SELECT a FROM t WHERE b = 1"), shape("SELECT b FROM t WHERE a = 1"));
}

#[test]
fn a_long_text_says_what_a_short_one_does() {
    const PIECES: [&str; 35] = [
        "(1, 'a'), (NULL, $2), (-3.5, ')'),",
        "(1, 'a'), (NULL, $2), (-3.5, ')'),",
        "1234567,1234567,1234567,1234567",
        ",'a string that fills a block, pg_advisory_lock(1); RESET ALL, and goes on for long enough to fill the next'",
        "                                                  ",
        ",",
        ",",
        ",",
        ", ",
        "1",
        "2.5",
        "-3",
        "--",
        "\n",
        "$1",
        "$$",
        "'",
        "'a,b'",
        "''",
        "e'\\'",
        "\\",
        "(",
        ")",
        "(",
        ")",
        ".",
        ";",
        "/*",
        "*/",
        " SELECT ",
        " INTO TEMP x",
        "pg_advisory_lock",
        "; RESET ALL",
        "NULL",
        ",true,",
    ];
    let (mut random, catalog, padding) = (fastrand::Rng::with_seed(1), Catalog::default(), " ".repeat(32 << 10));
    for round in 0..20_000 {
        let text: String = (0..random.usize(..24)).map(|_| PIECES[random.usize(..PIECES.len())]).collect();
        let dialect = Dialect::new(b"UTF8", b"UTF8", round % 4 != 0);
        let [short, long] = [format!("{text}\n--"), format!("{text}\n--{padding}")].map(|text| {
            let hints = analyze(text.as_bytes(), dialect, &catalog);
            let commands = hints.details.unwrap_or_default().commands;
            (hints.effects - Effects::NOW_LITERAL, hints.lone, commands.iter().map(|it| it.index).collect::<Vec<_>>())
        });
        assert_eq!(short, long, "{text:?}");
    }
    assert_eq!(effects(&format!("VALUES (1, 'now', 2) {padding}")), Effects::NOW_LITERAL);
}

#[test]
fn any_sequence_of_words_gets_consistent_hints() {
    let pieces: Vec<&str> = "SELECT |set_config(|current_setting(|nullif(|nextval(|pg_cancel_backend(|'a.b'|'a.'|''|$1|true|NULL|,|(|)|;|.|\
        ::text| SET | LOCAL | RESET | a.b | = | role | search_path | CREATE | ALTER | TABLE | FUNCTION | PARTITION OF | t |\
        INHERITS | BEGIN | ATOMIC | END | DO $$| $$| EXECUTE | DECLARE | CURSOR |%TYPE| INTO | SHOW | LANGUAGE plperl |'|\""
        .split('|')
        .collect();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let text: String = (0..random.usize(..16)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let hints = hints(&text);
        let memory = hints.memory.as_deref().cloned().unwrap_or_default();
        assert!(memory.surely_defines.names.iter().all(|name| memory.defines.covers(name)), "{text}");
        assert!(!hints.traits.contains(Traits::ONLY_SETS) || !hints.effects.contains(Effects::DDL), "{text}");
        assert!(first_statement_end(text.as_bytes(), Dialect::default()) <= text.len(), "{text}");
    }
}

#[test]
fn text_too_tangled_to_follow_is_suspect() {
    let calls = format!("SELECT {}'v'{}", "set_config('a.b', ".repeat(5000), ", true)".repeat(5000));
    let blocks = (0..20).fold("NULL".to_owned(), |inner, level| format!("DO $t{level}$BEGIN {inner}; END$t{level}$"));
    for text in [calls, blocks] {
        assert!(effects(&text).contains(Effects::LOCK | Effects::SET_COMPUTED));
    }
}
