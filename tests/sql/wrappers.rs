//! Which functions count as mere wrappers of a lock function.

use pgpin::sql::LockAction::{self, Lock, TryLock, Unlock};
use pgpin::upstream::Refresh;

use crate::rig::{GRAB, Rig};

const TRY: &str = "RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(k)'";

fn counted(rig: &Rig, text: &str) -> Option<LockAction> {
    rig.hints(text).details?.lock.filter(|call| call.plain).map(|call| call.action)
}

#[test]
fn only_a_body_that_is_one_call_and_tells_its_result_counts() {
    let sql = |result, body| format!("(k int) RETURNS {result} LANGUAGE sql AS $${body}$$");
    let block = |result, body| format!("(k int) RETURNS {result} LANGUAGE plpgsql AS $$BEGIN {body}; END;$$");
    let cases = [
        (format!("(k int) {TRY} SECURITY DEFINER SET search_path = ''"), Some(TryLock)),
        (
            sql("bool", "SELECT pg_catalog.pg_advisory_unlock_shared(1, hashtext('job' || k::text)) AS ok;"),
            Some(Unlock),
        ),
        (sql("void", "SELECT pg_advisory_lock($1)"), Some(Lock)),
        (block("bool", "RETURN pg_advisory_unlock(k + 1)"), Some(Unlock)),
        (block("void", "PERFORM pg_advisory_lock(k); RETURN"), Some(Lock)),
        (format!("(k int) {TRY} IMMUTABLE"), None),
        (format!("(k int, other int DEFAULT grab(1)) {TRY}"), None),
        (format!("(k checked) {TRY}"), None),
        (sql("bool", "SELECT NOT pg_try_advisory_lock(k)"), None),
        (sql("bool", "SELECT pg_try_advisory_lock(k) ISNULL"), None),
        (sql("bool", "SELECT pg_try_advisory_lock(k) FROM generate_series(1, 2)"), None),
        (sql("bool", "SELECT pg_try_advisory_lock(k); SELECT true"), None),
        (sql("bool", "SELECT pg_try_advisory_lock(grab(k))"), None),
        (sql("bool", "SELECT pg_try_advisory_lock(k::checked)"), None),
        (sql("bool", "SELECT pg_try_advisory_lock((k).grab)"), None),
        (sql("bool", "SELECT pg_try_advisory_lock((SELECT k FROM generate_series(1, 1)))"), None),
        (sql("bool", "SELECT pg_try_advisory_lock_shared(k)"), None),
        (sql("void", "SELECT pg_advisory_unlock(k)"), None),
        (sql("void", "SELECT pg_advisory_xact_lock(k)"), None),
        (block("bool", "RETURN pg_advisory_unlock(k) OR true"), None),
        (block("bool", "RETURN pg_advisory_unlock(k); EXCEPTION WHEN OTHERS THEN RETURN true"), None),
        (block("void", "PERFORM pg_advisory_lock(k); PERFORM pg_advisory_lock(k)"), None),
    ];
    let functions = cases.iter().enumerate().map(|(n, (definition, _))| format!("CREATE FUNCTION f{n}{definition};"));
    let rig = Rig::new(&format!(
        "{GRAB} CREATE DOMAIN checked AS int CHECK (grab(VALUE) > 0);
        CREATE FUNCTION pg_try_advisory_lock_shared(int) RETURNS boolean RETURN true; {}",
        functions.collect::<String>()
    ));
    for (n, (definition, action)) in cases.iter().enumerate() {
        assert_eq!(counted(&rig, &format!("SELECT f{n}(1)")), *action, "{definition}");
    }
}

#[test]
fn only_a_lone_call_of_a_name_that_means_nothing_else_counts() {
    let names = ["take", "twin", "typed", r#""coalesce""#].map(|name| format!("CREATE FUNCTION {name}(k int) {TRY};"));
    let mut rig = Rig::new(&format!(
        "{GRAB} {} CREATE FUNCTION twin(text) RETURNS boolean RETURN true; CREATE DOMAIN typed AS boolean",
        names.concat()
    ));
    for text in ["SELECT take(1)", r#"select public."take"(hashtext($1)) AS got;"#] {
        assert_eq!(counted(&rig, text), Some(TryLock), "{text}");
    }
    for text in [
        "SELECT twin(1)",
        "SELECT typed('t')",
        "SELECT coalesce(true)",
        "SELECT take(grab(1))",
        "SELECT take(take(1)::int)",
        "SELECT take(1), take(2)",
        "SELECT take(1) WHERE false",
        "SELECT take(1); SELECT take(1)",
        "EXPLAIN SELECT take(1)",
    ] {
        assert_eq!(counted(&rig, text), None, "{text}");
    }

    rig.database.admin().sql(format!("CREATE OR REPLACE FUNCTION take(k int) {}", TRY.replace("SELECT", "SELECT NOT")));
    assert_eq!((rig.refresh(), counted(&rig, "SELECT take(1)")), (Refresh::Changed { new_suspects: true }, None));
}
