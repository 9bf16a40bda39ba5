//! Between DDL and the next refresh, only the statements that it can have touched are in doubt.

use pgpin::sql::{Catalog, Change, Dialect, Effects, Traits, analyze};
use pgpin::upstream::Refresh;

use crate::rig::{GRAB, Rig};

const AWAITED: Traits = Traits::IN_DOUBT.union(Traits::AWAITS_CATALOG);

const SCHEMA: &str = "
    CREATE FUNCTION setter() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN SET app.x = 1; RETURN NEW; END$$;
    CREATE FUNCTION f() RETURNS int STABLE LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION g() RETURNS int STABLE LANGUAGE sql AS 'SELECT f()';
    CREATE DOMAIN d AS int; CREATE SEQUENCE s;
    CREATE TABLE t (id int PRIMARY KEY DEFAULT nextval('s'), v d); CREATE VIEW v AS SELECT id, g() FROM t;
    CREATE TABLE other (id int); CREATE TABLE loose (id int CHECK (grab(id) > 0));
    CREATE TABLE events (id int) PARTITION BY LIST (id); CREATE TABLE events_1 PARTITION OF events FOR VALUES IN (1);
    CREATE FUNCTION extend(n int) RETURNS void LANGUAGE plpgsql
        AS $$BEGIN EXECUTE format('CREATE TABLE %I PARTITION OF events FOR VALUES IN (%L)', 'events_' || n, n); END$$;";

const STATEMENTS: [&str; 14] = [
    "SELECT 1",
    "SELECT id FROM other",
    "SELECT g()",
    "SELECT 1::d",
    "TABLE t",
    "TABLE v",
    "TABLE events",
    "TABLE events_1",
    "TABLE new",
    "DELETE FROM t",
    "INSERT INTO v (id) VALUES (1)",
    "INSERT INTO events VALUES (1)",
    "INSERT INTO events_1 VALUES (1)",
    "INSERT INTO new VALUES (1)",
];

fn doubt(rig: &Rig, text: &str) -> Traits {
    rig.hints(text).traits & AWAITED
}

/// Runs DDL as if through pgpin.
fn commit(rig: &Rig, ddl: &str) {
    let mut change = Change::default();
    change.add(&rig.hints(ddl));
    rig.database.admin().sql(ddl);
    rig.watch.doubt(&change);
}

#[test]
fn ddl_puts_in_doubt_all_that_it_changes_and_little_else() {
    let new = "TABLE new; INSERT INTO new VALUES (1)";
    let on_t = "TABLE t; TABLE v; DELETE FROM t; INSERT INTO v (id) VALUES (1)";
    let on_events = "TABLE events; TABLE events_1; INSERT INTO events VALUES (1); INSERT INTO events_1 VALUES (1)";
    let writes = STATEMENTS[9..].join("; ");
    let all = STATEMENTS.join("; ");
    let cases: [(&str, &[&str], bool); 20] = [
        ("CREATE TABLE new PARTITION OF events FOR VALUES IN (2)", &[new], false),
        ("CREATE TABLE new PARTITION OF events (CHECK (grab(id) > 0)) DEFAULT", &[new, on_events], false),
        (
            "CREATE TABLE new (id int REFERENCES t ON DELETE CASCADE)",
            &[new, "DELETE FROM t; INSERT INTO v (id) VALUES (1)"],
            false,
        ),
        ("CREATE TABLE new (CHECK (grab(id) > 0)) INHERITS (loose, t)", &[new, on_t], false),
        ("SELECT 1 AS id INTO new", &[new], false),
        ("SELECT extend(2)", &[&writes], false),
        ("ALTER TABLE events ATTACH PARTITION loose DEFAULT", &[on_events], false),
        ("ALTER TABLE IF EXISTS loose RENAME TO new", &[new], false),
        ("CREATE INDEX ON public.events (grab(id))", &[on_events], false),
        ("CREATE POLICY p ON t USING (grab(id) > 0)", &[on_t], false),
        (
            "CREATE TRIGGER x AFTER DELETE ON t EXECUTE FUNCTION on_event()",
            &["DELETE FROM t; INSERT INTO v (id) VALUES (1)"],
            false,
        ),
        (
            "CREATE TRIGGER x AFTER DELETE ON t EXECUTE FUNCTION setter()",
            &["DELETE FROM t; INSERT INTO v (id) VALUES (1)"],
            true,
        ),
        ("ALTER DOMAIN d ADD CHECK (grab(VALUE) > 0)", &["SELECT 1::d", on_t], false),
        ("ALTER SEQUENCE s CACHE 9", &["INSERT INTO v (id) VALUES (1)"], false),
        (
            "CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT grab(1)'",
            &["SELECT g(); TABLE v; INSERT INTO v (id) VALUES (1)"],
            false,
        ),
        (
            "CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SET a.b = 1; SELECT 1'",
            &["SELECT g(); TABLE v; INSERT INTO v (id) VALUES (1)"],
            true,
        ),
        ("CREATE TEMP TABLE x (); DROP TABLE x, other", &[], false),
        ("CREATE SCHEMA s; GRANT ALL ON t TO tenant; ALTER INDEX t_pkey RENAME TO k", &[], false),
        ("CREATE CAST (text AS point) WITH INOUT", &[&all], false),
        ("CREATE EXTENSION citext", &[&all], true),
    ];
    for (ddl, doubted, is_awaited) in cases {
        let mut rig = Rig::new(&format!("{GRAB}{SCHEMA}"));
        let before = STATEMENTS.map(|text| rig.hints(text));
        commit(&rig, ddl);
        let during = STATEMENTS.map(|text| doubt(&rig, text));
        assert_eq!(doubt(&rig, "BEGIN; SET LOCAL a.b = 1; COMMIT"), Traits::empty());
        assert!(rig.watch.is_fresh());
        rig.refresh();
        for ((text, before), during) in STATEMENTS.into_iter().zip(before).zip(during) {
            let is_doubted = doubted.iter().any(|texts| texts.split("; ").any(|it| it == text));
            let level = if is_awaited { AWAITED } else { Traits::IN_DOUBT };
            assert_eq!(during, if is_doubted { level } else { Traits::empty() }, "{text} after {ddl}");
            let after = rig.hints(text);
            assert!(
                is_doubted
                    || (before.effects.contains(after.effects)
                        && before.traits.contains(after.traits - Traits::UNKNOWN_SOURCE)),
                "{text} after {ddl}"
            );
            assert_eq!(after.traits & AWAITED, Traits::empty(), "{text} after {ddl}");
        }
    }
}

#[test]
fn pending_changes_add_up() {
    let rig = Rig::new(&format!("{GRAB}{SCHEMA}"));
    commit(&rig, "CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'");
    commit(&rig, "CREATE TRIGGER x AFTER DELETE ON t EXECUTE FUNCTION late()");
    assert_eq!(doubt(&rig, "DELETE FROM t"), Traits::IN_DOUBT);
    let generation = rig.catalog().generation();
    commit(&rig, "CREATE OR REPLACE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN SET a.b = 1; END'");
    assert_eq!((doubt(&rig, "DELETE FROM t"), doubt(&rig, "TABLE t")), (AWAITED, Traits::empty()));
    assert_ne!(rig.catalog().generation(), generation);
}

#[test]
fn a_statement_in_doubt_observes_what_the_new_code_does() {
    for (ddl, text) in [
        ("CREATE POLICY p ON t USING (current_setting('app.y') = '')", "TABLE v"),
        ("CREATE VIEW new AS SELECT reader()", "TABLE new"),
        ("ALTER TABLE t ALTER v SET DEFAULT current_setting('app.y')::int", "INSERT INTO t DEFAULT VALUES"),
        ("ALTER FUNCTION reader RENAME TO renamed", "SELECT renamed()"),
        ("CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT reader()'", "SELECT g()"),
        (
            "CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS $$SELECT current_setting('app.y')::int$$",
            "SELECT g()",
        ),
    ] {
        let rig = Rig::new(&format!(
            "{GRAB}{SCHEMA} CREATE FUNCTION reader() RETURNS int LANGUAGE sql AS $$SELECT current_setting('app.y')::int$$"
        ));
        commit(&rig, ddl);
        assert!(rig.hints(text).memory.is_some_and(|memory| memory.observes.covers(b"app.y")), "{ddl}");
        assert_eq!(rig.hints("TABLE other").memory, None, "{ddl}");
    }
}

#[test]
fn a_new_unlogged_table_is_known_as_such_at_once() {
    let rig = Rig::new("CREATE TABLE t ()");
    for (ddl, text) in
        [("CREATE UNLOGGED TABLE a AS SELECT 1", "DELETE FROM a"), ("ALTER TABLE t SET UNLOGGED", "DELETE FROM t")]
    {
        assert!(rig.hints(ddl).traits.contains(Traits::WRITES_UNLOGGED), "{ddl}");
        commit(&rig, ddl);
        assert!(rig.hints(text).traits.contains(Traits::WRITES_UNLOGGED), "{ddl}");
    }
}

#[test]
fn an_expired_snapshot_makes_nobody_wait() {
    let mut rig = Rig::new(&format!("{GRAB}{SCHEMA}"));
    rig.watch.expire();
    STATEMENTS.iter().for_each(|text| assert_eq!(doubt(&rig, text), Traits::IN_DOUBT, "{text}"));
    assert!(rig.catalog().function_by_oid(89).traits.contains(Traits::IN_DOUBT));
    assert_eq!((rig.refresh(), doubt(&rig, "SELECT 1")), (Refresh::Unchanged, Traits::empty()));
    assert!(analyze(b"SELECT 1", Dialect::default(), &Catalog::default()).traits.contains(AWAITED));
}

#[test]
fn functions_that_cannot_be_read_are_suspected_and_nothing_else() {
    let mut rig = Rig::new(&format!(
        "{GRAB}{SCHEMA} CREATE TRIGGER x AFTER INSERT ON other EXECUTE FUNCTION setter();
        CREATE POLICY p ON loose USING (nullif(current_setting('app.x', true), '') IS NULL);
        REVOKE SELECT ON pg_proc FROM PUBLIC"
    ));
    assert!(rig.catalog().hides_functions());
    rig.assert_ordinary(&["SELECT count(*), lower('A'), \"left\"('a', 1) FROM t", "DELETE FROM other"]);
    rig.assert_leave(
        Effects::LOCK,
        &["SELECT grab(1)", "INSERT INTO loose VALUES (1)", "SELECT pg_try_advisory_lock_shared(1)"],
    );
    rig.assert_leave(Effects::SET, &["INSERT INTO other VALUES (1)"]);
    assert_eq!((doubt(&rig, "SELECT grab(1)"), rig.refresh()), (Traits::empty(), Refresh::Unchanged));

    rig.database.admin().sql("REVOKE SELECT ON pg_trigger FROM PUBLIC");
    rig.refresh();
    rig.assert_leave(Effects::LOCK, &["INSERT INTO loose VALUES (2)"]);
    assert_eq!((doubt(&rig, "SELECT 1"), rig.refresh()), (Traits::empty(), Refresh::Unchanged));

    rig.database.admin().sql("GRANT SELECT ON pg_trigger, pg_proc TO PUBLIC");
    rig.refresh();
    rig.assert_ordinary(&["SELECT g()"]);
}
