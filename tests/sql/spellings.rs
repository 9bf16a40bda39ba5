//! Every way to write the same thing.

use pgpin::sql::Effects;

use crate::rig::{GRAB, Rig};
use crate::support::Cluster;

#[test]
fn of_a_lock_call() {
    Rig::new(GRAB).assert_leave(
        Effects::LOCK,
        &[
            "SELECT PG_Catalog . Pg_Try_Advisory_Lock /* ( */ -- (\n (1)",
            "SELECT \"pg_catalog\".\"pg_advisory_lock\"(1, 2)",
            r#"SELECT U&"pg_\0061dvisory_lock"(3)"#,
            r#"SELECT u&"pg_!+000061dvisory_lock" UESCAPE '!' (4)"#,
            "SELECT (5::bigint).pg_advisory_lock",
            "SELECT (1).grab.abs",
            "SELECT g.grab FROM generate_series(1, 1) g",
            "SELECT * FROM pg_advisory_lock(6)",
            "SELECT delete FROM grab(1) AS delete",
            "SELECT '\\', grab(1), '\\'",
            "SELECT E'\\''\n'\\'', grab(1) -- '",
            "SELECT $a$ $$ $a$, grab(1), $$ $a$ $$",
            "SELECT 1 AS a$$, grab(1) AS b$$",
            "SELECT 1 /* /* */ ' */ + grab(1) -- '",
            "SELECT 1 +-- '\rgrab(1)",
            "(((VALUES (grab(1)))))",
            "EXPLAIN ANALYZE SELECT grab(1)",
            "COPY (SELECT grab(1)) TO STDOUT",
            "DO 'BEGIN PERFORM gr'\n'ab(1); END'",
            r"DO E'BEGIN PERFORM \147r\x61\u0062(1); END' LANGUAGE 'plpgsql'",
            r"DO LANGUAGE plpgsql U&'BEGIN PERFORM gr\0061b(1); END'",
            "DO $a$BEGIN DO $b$BEGIN PERFORM grab(1); END$b$; END$a$",
        ],
    );
}

#[test]
fn of_other_state() {
    let rig = Rig::new("");
    rig.assert_leave(
        Effects::SET,
        &[
            "SET \"App\" . X TO 1",
            r#"SET U&"app\002ex" = 1"#,
            "SET ROLE tenant",
            "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE",
            "SET TIME ZONE INTERVAL '1' HOUR",
            "SELECT set_config('app'\n'.X', '1', 'f')",
            r"SELECT pg_catalog.set_config(E'app\056x', '1', NULL)",
            "SELECT set_config(name, '1', false) FROM (VALUES ('app.x')) v (name)",
            "UPDATE ONLY (pg_catalog.pg_settings) SET setting = '99' WHERE name = 'work_mem'",
            "DO $$<<top>> DECLARE set int; BEGIN IF true THEN SET app.x = 1; END IF; END$$",
            "DO $$BEGIN RAISE 'x'; EXCEPTION WHEN OTHERS THEN SET app.x = 1; END$$",
            "DO $$BEGIN CASE WHEN false THEN NULL; ELSE FOR i IN 1..1 LOOP SET app.x = 1; END LOOP; END CASE; END$$",
        ],
    );
    rig.assert_leave(
        Effects::TEMP,
        &[
            "CREATE GLOBAL TEMPORARY TABLE t (id serial); INSERT INTO t DEFAULT VALUES",
            "CREATE TABLE pg_temp.t ()",
            "CREATE TYPE pg_temp.t AS ENUM ()",
            "CREATE OR REPLACE TEMP VIEW v AS SELECT 1",
            "CREATE FUNCTION pg_temp.f() RETURNS int LANGUAGE sql AS 'SELECT 1'",
            "SET search_path = pg_temp; CREATE SEQUENCE s",
            "WITH one AS (SELECT 1) SELECT * INTO LOCAL TEMP TABLE t FROM one",
            "(SELECT 1 AS insert INTO pg_temp.t) UNION SELECT 2",
            "EXPLAIN (ANALYZE) CREATE TEMP TABLE t AS SELECT 1",
            "EXPLAIN ANALYZE (SELECT 1 INTO TEMP t)",
            "DO $$BEGIN CREATE TEMP TABLE t (); END$$",
        ],
    );
    rig.assert_leave(Effects::LISTEN, &["listen \"c\"", "DO $$BEGIN LISTEN c; END$$"]);
    rig.assert_leave(Effects::CURSOR, &["DECLARE cursor BINARY NO SCROLL CURSOR WITH HOLD FOR SELECT 1"]);
    rig.assert_leave(Effects::PREPARE, &["PREPARE transaction AS SELECT 1", "DO $$BEGIN PREPARE p AS SELECT 1; END$$"]);
}

#[test]
fn without_standard_strings() {
    let body = r"CREATE FUNCTION hidden() RETURNS text LANGUAGE plpgsql AS $$BEGIN RETURN '\'' || grab(1); -- '
        END$$";
    let rig = Rig::new(&format!("{GRAB} SET check_function_bodies = off; {body}"));
    for text in [r"SELECT '\'', grab(1) -- '", r"SELECT n'\'', grab(1) -- '", "SELECT hidden()"] {
        let mut client = rig.database.login().param("standard_conforming_strings", "off").connect();
        rig.assert_leaves(&mut client, Effects::LOCK, text.as_bytes());
    }
}

#[test]
fn in_encodings_that_hide_backslashes() {
    let rig = Rig::on(Cluster::shared().database_named("hiding", "ENCODING 'UTF8'"), GRAB);
    let cases: [(&str, &[u8]); 9] = [
        ("SJIS", b"SELECT E'\x83\x5c', grab(1) -- '"),
        ("SJIS", b"SELECT E'\\\x83\x5c', grab(1) -- '"),
        ("SJIS", b"SELECT E'\xb1\\'', grab(1) -- '"),
        ("SJIS", b"SELECT 1 AS \x83\x5c$$, grab(1) AS a$$"),
        ("SJIS", b"DO E'DECLARE \\u30bd text := $$\\u30bd$$; BEGIN PERFORM grab(1); END'"),
        ("BIG5", b"SELECT E'\xb3\x5c', grab(1) -- '"),
        ("GBK", b"SELECT E'\x81\x5c', grab(1) -- '"),
        ("GB18030", b"SELECT E'\x81\x30\x84\x36\x81\x5c', grab(1) -- '"),
        // This character becomes a backslash.
        ("SHIFT_JIS_2004", b"SELECT E'\x81\x5f' ', grab(1) -- '"),
    ];
    for (encoding, text) in cases {
        let mut client =
            rig.database.login().param("client_encoding", encoding).param("backslash_quote", "on").connect();
        rig.assert_leaves(&mut client, Effects::LOCK, text);
    }
}

#[test]
fn of_names_outside_ascii() {
    let schema = format!("{GRAB} CREATE VIEW \"café\" AS SELECT grab(1); CREATE VIEW \"thé\" AS SELECT 1");
    for server in ["UTF8", "LATIN1"] {
        let database =
            Cluster::shared().database_named(server, &format!("ENCODING '{server}' LC_COLLATE 'C' LC_CTYPE 'C'"));
        let rig = Rig::on(database, &schema);
        let cases: [(&str, &[u8]); 3] =
            [("UTF8", "TABLE CAFé".as_bytes()), ("LATIN1", b"TABLE caf\xe9"), ("LATIN1", br#"TABLE U&"caf\00e9""#)];
        // Postgres 12 takes Unicode escapes only in a UTF-8 database.
        let takes_escapes = server == "UTF8" || Cluster::shared().version() >= 130_000;
        for (encoding, text) in cases.into_iter().take(if takes_escapes { 3 } else { 2 }) {
            rig.assert_leaves(
                &mut rig.database.login().param("client_encoding", encoding).connect(),
                Effects::LOCK,
                text,
            );
        }
        let (hints, _) =
            rig.run(&mut rig.database.login().param("client_encoding", "LATIN1").connect(), b"TABLE th\xe9");
        assert_eq!(hints.effects, Effects::empty());
    }
}

#[test]
fn of_names_that_are_cut() {
    let (long, shorter) = ("a".repeat(63), "b".repeat(62));
    let schema = format!("{GRAB} CREATE VIEW {long} AS SELECT grab(1); CREATE VIEW {shorter} AS SELECT grab(1)");
    let rig = Rig::on(Cluster::shared().database_named("cut", "ENCODING 'UTF8'"), schema);
    rig.assert_leave(
        Effects::LOCK,
        &[&format!("TABLE {long}more"), &format!("TABLE \"{long}!\""), &format!("TABLE {shorter}é")],
    );
}
