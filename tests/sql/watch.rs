//! Noticing that the catalog has changed, and only then.

use futures_util::FutureExt;
use pgpin::sql::{Dialect, Effects, analyze};
use pgpin::upstream::{CatalogWatch, Refresh};

use crate::rig::{GRAB, Rig, connect};
use crate::support::{Cluster, eventually};

const SUSPECTS: Refresh = Refresh::Changed { new_suspects: true };

const MANY_TABLES: &str =
    "DO $$BEGIN FOR n IN 1..1100 LOOP EXECUTE format('CREATE TABLE t%s (id int)', n); END LOOP; END$$;";

fn locks(rig: &Rig, text: &str) -> bool {
    rig.hints(text).effects.contains(Effects::LOCK)
}

#[test]
fn each_kind_of_change_is_noticed() {
    let mut rig = Rig::new(&format!(
        "{GRAB} CREATE DOMAIN d AS int; CREATE DOMAIN checked AS int CHECK (grab(VALUE) > 0);
        CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1'; CREATE VIEW v AS SELECT 1 AS n;
        DO $$BEGIN FOR n IN 1..8 LOOP EXECUTE format('CREATE TABLE t%s (id int)', n); END LOOP; END$$"
    ));
    let mut admin = rig.database.admin();
    for (change, text) in [
        ("CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT grab(1)'", "SELECT f()"),
        ("CREATE OR REPLACE VIEW v AS SELECT grab(1) AS n", "TABLE v"),
        ("ALTER VIEW v RENAME TO w", "TABLE w"),
        ("ALTER DOMAIN d ADD CHECK (grab(VALUE) > 0)", "SELECT 1::d"),
        ("CREATE TRIGGER t AFTER DELETE ON t1 EXECUTE FUNCTION on_event()", "DELETE FROM t1"),
        ("ALTER TABLE t1 INHERIT t2", "DELETE FROM t2"),
        ("ALTER TABLE t3 ALTER id SET DEFAULT grab(1)", "INSERT INTO t3 DEFAULT VALUES"),
        ("ALTER TABLE t4 ADD CHECK (grab(id) > 0)", "UPDATE t4 SET id = 1"),
        ("CREATE INDEX ON t5 (grab(id))", "UPDATE t5 SET id = 1"),
        ("CREATE POLICY p ON t6 USING (grab(id) > 0)", "TABLE t6"),
        ("ALTER TABLE t7 ALTER id TYPE checked", "UPDATE t7 SET id = 1"),
        ("CREATE OPERATOR ## (FUNCTION = grab, RIGHTARG = int)", "SELECT ## 1"),
        ("CREATE FUNCTION pg_temp.mine() RETURNS int LANGUAGE sql AS 'SELECT grab(1)'", "SELECT pg_temp.mine()"),
        ("CREATE TEMP VIEW passing AS SELECT grab(1)", "TABLE passing"),
    ] {
        assert!(!locks(&rig, text), "{text}");
        let (generation, alarms) = (rig.catalog().generation(), rig.watch.alarms());
        admin.sql(change);
        assert_eq!(rig.refresh(), SUSPECTS, "{change}");
        assert!(locks(&rig, text), "{text}");
        assert_ne!(rig.catalog().generation(), generation);
        assert_eq!((rig.watch.alarms(), rig.refresh()), (alarms + 1, Refresh::Unchanged));
    }
    admin.sql("DROP TRIGGER t ON t1; CREATE TABLE harmless (id int)");
    assert_eq!(rig.refresh(), Refresh::Changed { new_suspects: false });
    assert!(!locks(&rig, "DELETE FROM t1"));
    admin.sql("CREATE FUNCTION to_int(point) RETURNS int LANGUAGE sql AS 'SELECT grab(1)'");
    rig.refresh();
    admin.sql("CREATE CAST (point AS int) WITH FUNCTION to_int AS IMPLICIT");
    assert_eq!(rig.refresh(), SUSPECTS);
}

#[test]
fn writes_and_temporary_tables_cause_no_reload() {
    let mut rig = Rig::new("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id serial PRIMARY KEY, m mood)");
    let mut admin = rig.database.admin();
    for text in [
        "INSERT INTO t DEFAULT VALUES",
        "CREATE TEMP TABLE x (id serial PRIMARY KEY CHECK (id > 0), m mood, s text); CREATE INDEX ON x (lower(s))",
        "DROP TABLE x",
        "TRUNCATE t",
        "VACUUM ANALYZE t",
    ] {
        admin.sql(text);
        assert_eq!(rig.refresh(), Refresh::Unchanged, "{text}");
    }
}

#[test]
fn a_large_catalog_is_watched_too() {
    let mut rig = Rig::new(&format!(
        "{GRAB} {MANY_TABLES} CREATE VIEW v AS SELECT grab(1); CREATE DOMAIN checked AS int CHECK (grab(VALUE) > 0);
        CREATE FUNCTION quiet() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER t AFTER DELETE ON t4 EXECUTE FUNCTION quiet();"
    ));
    let mut admin = rig.database.admin();
    admin.sql("CREATE TEMP TABLE x (id serial)");
    assert_eq!(rig.refresh(), Refresh::Unchanged);
    admin.sql("CREATE TRIGGER t AFTER DELETE ON t1 EXECUTE FUNCTION on_event()");
    assert_eq!(rig.refresh(), SUSPECTS);

    for (change, text) in [
        ("ALTER VIEW v RENAME TO renamed", "TABLE renamed"),
        ("ALTER TABLE t1 RENAME TO moved", "DELETE FROM moved"),
        ("ALTER TABLE t2 ADD c checked", "UPDATE t2 SET c = 1"),
        ("ALTER TABLE moved INHERIT t3", "DELETE FROM t3"),
        (
            "CREATE OR REPLACE FUNCTION quiet() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM grab(1); END'",
            "DELETE FROM t4",
        ),
    ] {
        assert!(!locks(&rig, text), "{text}");
        admin.sql(change);
        rig.watch.request_refresh();
        assert_eq!((rig.refresh(), locks(&rig, text)), (SUSPECTS, true), "{change}");
    }
    admin.sql("ALTER VIEW renamed RENAME TO unasked");
    eventually("the rename is noticed", || rig.refresh() == SUSPECTS);
    assert!(locks(&rig, "TABLE unasked"));
}

#[test]
fn a_large_catalog_misses_no_slow_transaction_and_forgets_what_was_dropped() {
    let mut rig = Rig::new(&format!("{GRAB} {MANY_TABLES}"));
    let (mut slow, mut admin) = (rig.database.admin(), rig.database.admin());
    slow.sql("BEGIN; SAVEPOINT s; CREATE TRIGGER t AFTER DELETE ON t1 EXECUTE FUNCTION on_event(); RELEASE s");
    admin.sql("CREATE TRIGGER t AFTER DELETE ON t2 EXECUTE FUNCTION on_event()");
    assert_eq!(rig.refresh(), SUSPECTS);
    slow.sql("COMMIT");
    rig.watch.request_refresh();
    assert_eq!((rig.refresh(), locks(&rig, "DELETE FROM t1")), (SUSPECTS, true));

    admin.sql("DROP TRIGGER t ON t1");
    rig.refresh();
    // A new list of libraries causes a whole load at once, which is otherwise paced by its cost.
    rig.watch.set_stateful_libraries(&["none".into()]);
    rig.refresh();
    assert!(!locks(&rig, "DELETE FROM t1") && locks(&rig, "DELETE FROM t2"));
}

#[test]
fn loading_waits_for_no_migration_and_takes_any_bytes() {
    let database = Cluster::shared().database_named("bytes", "ENCODING 'SQL_ASCII' LC_COLLATE 'C' LC_CTYPE 'C'");
    let mut rig =
        Rig::on(database, format!("{GRAB} CREATE TABLE t (id int DEFAULT grab(1)); CREATE VIEW v AS TABLE t"));
    let mut admin = rig.database.admin();
    admin.sql(
        b"SET client_encoding = SQL_ASCII; CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT grab(1) -- \xe9'",
    );
    admin.sql("BEGIN; LOCK t, v");
    assert_eq!(rig.refresh(), SUSPECTS);
    assert!(locks(&rig, "SELECT f()") && locks(&rig, "INSERT INTO v DEFAULT VALUES"));
}

#[test]
fn a_standby_notices_a_commit_that_comes_out_of_order() {
    let primary = Cluster::start();
    let rig = Rig::on(primary.database(), GRAB);
    let standby = primary.standby();
    let (mut oldest, mut migration) = (rig.database.admin(), rig.database.admin());
    oldest.sql("BEGIN; SELECT txid_current()");
    migration.sql("BEGIN; CREATE FUNCTION late() RETURNS int LANGUAGE sql AS 'SELECT grab(1)'");
    rig.database.admin().sql("CREATE VIEW early AS SELECT grab(1)");

    let (watch, mut connection) =
        (CatalogWatch::default(), connect(&rig.runtime, &rig.database.url_at(standby.port), &rig.database.name));
    let mut sees = |text: &str| {
        rig.runtime.block_on(watch.refresh(&mut connection)).unwrap();
        analyze(text.as_bytes(), Dialect::default(), &watch.current()).effects.contains(Effects::LOCK)
    };
    eventually("the view is noticed", || sees("TABLE early"));
    migration.sql("COMMIT");
    eventually("the function is noticed", || sees("SELECT late()"));
}

#[test]
fn freshness_and_tickets() {
    assert!(!CatalogWatch::default().is_fresh() && CatalogWatch::default().is_due());
    let mut rig = Rig::new("");
    assert!(rig.watch.is_fresh() && rig.watch.wanted().now_or_never().is_none());

    let ticket = rig.watch.request_refresh();
    assert!(rig.watch.is_fresh() && rig.watch.is_due() && !rig.watch.has_refreshed(ticket));
    assert!(rig.watch.wanted().now_or_never().is_some());
    rig.refresh();
    assert!(rig.watch.has_refreshed(ticket) && rig.watch.wanted().now_or_never().is_none());

    eventually("a snapshot that nobody refreshes expires", || {
        rig.watch.expire_if_late();
        !rig.watch.is_fresh()
    });

    // A refresh that began before the DDL cannot vouch for it.
    rig.runtime.block_on(async {
        let mut refresh = Box::pin(rig.watch.refresh(&mut rig.connection));
        assert!(refresh.as_mut().now_or_never().is_none());
        rig.watch.invalidate();
        refresh.await.unwrap();
    });
    assert!(!rig.watch.is_fresh() && rig.watch.is_due());
    rig.refresh();
    assert!(rig.watch.is_fresh());

    let ticket = rig.watch.request_refresh();
    rig.database.admin().sql(format!("SELECT pg_terminate_backend({})", rig.connection.identity().pid));
    eventually("a refresh fails", || rig.runtime.block_on(rig.watch.refresh(&mut rig.connection)).is_err());
    assert!(rig.watch.has_refreshed(ticket) && !rig.watch.is_fresh());
}
