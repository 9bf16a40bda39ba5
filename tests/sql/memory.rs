//! What a backend cannot forget: the names of custom settings, compiled types and libraries.

use std::sync::Arc;

use pgpin::sql::{CustomNames, Effects, Memory, Traits};

use crate::rig::Rig;
use crate::support::Cluster;

fn memory(rig: &Rig, text: &str) -> Memory {
    rig.hints(text).memory.as_deref().cloned().unwrap_or_default()
}

/// The names, then the parameters, then `*` for the wildcard.
fn shown(names: &CustomNames) -> String {
    let listed = names.names.iter().map(|name| String::from_utf8_lossy(name).into_owned());
    let params = names.params.iter().map(|number| format!("${number}"));
    listed.chain(params).chain(names.any.then(|| "*".to_owned())).collect::<Vec<_>>().join(" ")
}

const READERS: &str = "
    CREATE TABLE plain AS SELECT '' AS c;
    CREATE TABLE strict AS TABLE plain; CREATE TABLE lenient AS TABLE plain; CREATE TABLE helped AS TABLE plain;
    ALTER TABLE strict ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON strict USING (c = current_setting('App.x'));
    ALTER TABLE lenient ENABLE ROW LEVEL SECURITY;
    CREATE POLICY p ON lenient USING (c = nullif(current_setting('app.x', true), '')::varchar);
    CREATE FUNCTION x() RETURNS text STABLE LANGUAGE sql AS $$SELECT current_setting('app.x', true)$$;
    ALTER TABLE helped ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON helped USING (c = x());
    CREATE VIEW emptied AS SELECT coalesce(current_setting('app.x'::varchar, true), '');
    CREATE VIEW replaced AS SELECT coalesce(current_setting('app.x', true), 'none');
    CREATE VIEW second AS SELECT nullif('', current_setting('app.x', true));
    CREATE VIEW computed AS SELECT current_setting('app.' || c || 'x', true) FROM plain;
    CREATE TABLE defaulted (c text DEFAULT current_setting('app.x', true));
    CREATE DOMAIN owned AS text CHECK (VALUE = current_setting('app.x'));
    CREATE TABLE stamped (c text);
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.c := x(); RETURN NEW; END$$;
    CREATE TRIGGER t BEFORE INSERT ON stamped FOR EACH ROW EXECUTE FUNCTION stamp();
    CREATE FUNCTION under_clause() RETURNS text SET app.x = 'v' LANGUAGE sql AS 'SELECT x()';
    CREATE FUNCTION after_set() RETURNS text LANGUAGE plpgsql
        AS $$BEGIN PERFORM set_config('app.x', 'v', true); RETURN x() || current_setting('app.x'); END$$;
    CREATE FUNCTION before_set() RETURNS text LANGUAGE plpgsql
        AS $$DECLARE v text := x(); BEGIN SET LOCAL app.x = 'v'; RETURN v; END$$;
    CREATE FUNCTION maybe_set() RETURNS text LANGUAGE plpgsql
        AS $$BEGIN IF false THEN SET LOCAL app.x = 'v'; END IF; RETURN x(); END$$;
    CREATE FUNCTION handled() RETURNS text LANGUAGE plpgsql AS $$
        BEGIN PERFORM 1 / 0; SET LOCAL app.x = 'v'; RETURN ''; EXCEPTION WHEN others THEN RETURN x(); END$$;
    CREATE FUNCTION dynamic() RETURNS text LANGUAGE plpgsql
        AS $$DECLARE v text; BEGIN EXECUTE 'SELECT current_setting(''app.x'', true)' INTO v; RETURN v; END$$;";

#[test]
fn a_name_is_observed_exactly_where_an_earlier_client_changes_the_answer() {
    let rig = Rig::new(READERS);
    for (text, expected) in [
        ("SELECT current_setting('app.x')", "app.x"),
        ("SELECT pg_catalog.current_setting('APP.X'::text, true)", "app.x"),
        ("SHOW app.x", "app.x"),
        ("SELECT nullif(current_setting('app.x'), '')", "app.x"),
        ("SELECT nullif(current_setting('app.x', false), '')", "app.x"),
        ("SELECT nullif(current_setting('app.x', true), 'a')", "app.x"),
        ("SELECT coalesce(current_setting('app.x', true), 'a', '')", "app.x"),
        (
            "SELECT NULLIF(current_setting('app.x', 't')::text, ''::text), coalesce(current_setting('app.x', true), '')",
            "",
        ),
        ("SELECT current_setting('work_mem'), c FROM plain", ""),
        ("SELECT current_setting(lower('app.x'), true)", "*"),
        ("SELECT ('app.x'::text).current_setting", "*"),
        ("TABLE strict", "app.x"),
        ("TABLE lenient", ""),
        ("TABLE helped", "app.x"),
        ("TABLE emptied", ""),
        ("TABLE replaced", "app.x"),
        ("TABLE second", "app.x"),
        ("TABLE computed", "*"),
        ("INSERT INTO defaulted DEFAULT VALUES RETURNING c", "app.x"),
        ("SELECT ''::owned", "app.x"),
        ("INSERT INTO stamped VALUES ('') RETURNING c", "app.x"),
        ("SELECT under_clause()", ""),
        ("SELECT after_set()", ""),
        ("SELECT before_set()", "app.x"),
        ("SELECT maybe_set()", "app.x"),
        ("SELECT handled()", "app.x"),
        ("SELECT dynamic()", "app.x"),
        ("DO $$BEGIN PERFORM current_setting('app.x'); END$$", "app.x"),
        ("SET LOCAL app.x = ''; TABLE strict", ""),
        ("SELECT set_config('app.x', '', true); SHOW app.x", ""),
        ("SELECT set_config('app.x', '', true) WHERE false; TABLE strict", "app.x"),
        ("TABLE strict; SET LOCAL app.x = ''", "app.x"),
        ("CREATE TEMP VIEW v AS SELECT current_setting('app.x') FROM strict", ""),
        ("CREATE TEMP TABLE copied AS TABLE strict", "app.x"),
    ] {
        let [fresh, used] = ["SELECT", "BEGIN; SET LOCAL app.x = 'other'; COMMIT"].map(|earlier| {
            let mut client = rig.database.connect();
            client.sql(earlier);
            let reply = client.query(text);
            (reply.error().is_some(), reply.rows())
        });
        assert_eq!(shown(&memory(&rig, text).observes), expected, "{text}");
        assert_eq!(fresh != used, !expected.is_empty(), "{text}: {fresh:?} and {used:?}");
    }
    assert_eq!(shown(&memory(&rig, "SELECT current_setting($2, true), $1").observes), "$2");
    assert_eq!(shown(&memory(&rig, "ALTER TABLE strict ADD d int").observes), "");
    assert_eq!(shown(rig.catalog().observed_names()), "app.x *");
    assert_eq!(shown(Rig::new("").catalog().observed_names()), "");
}

#[test]
fn a_read_under_a_policy_is_pure_and_shares_the_snapshots_memory() {
    let mut rig = Rig::new(READERS);
    let [alone, joined] =
        ["TABLE strict", "SELECT * FROM helped, strict, plain WHERE x() = $1"].map(|it| rig.hints(it));
    assert_eq!((joined.effects, joined.traits, &joined.details), (Effects::empty(), Traits::empty(), &None));
    assert!(Arc::ptr_eq(&alone.memory.unwrap(), &joined.memory.unwrap()));
    rig.database.admin().sql(
        "CREATE FUNCTION quiet() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
        CREATE TRIGGER t BEFORE INSERT ON strict FOR EACH ROW EXECUTE FUNCTION quiet()",
    );
    rig.refresh();
    let [first, second] = ["INSERT INTO strict VALUES ('')"; 2].map(|text| rig.hints(text).memory.unwrap());
    assert!(Arc::ptr_eq(&first, &second) && !first.observes.is_empty() && !first.loads.is_empty());
    assert_eq!(rig.hints("SELECT * FROM plain, lenient").memory, None);
}

#[test]
fn every_way_to_define_a_name_is_listed() {
    let rig = Rig::new(&format!(
        "{READERS} CREATE VIEW sets AS SELECT set_config('app.x', '1', true);
        CREATE FUNCTION any_name(n text) RETURNS text LANGUAGE sql AS $$SELECT set_config(n, '1', true)$$;"
    ));
    for (text, defines, surely) in [
        ("SET app.x = 1", "app.x", "app.x"),
        ("BEGIN; SET LOCAL App.X TO DEFAULT; ROLLBACK", "app.x", "app.x"),
        ("RESET app.x", "app.x", "app.x"),
        (
            "SELECT set_config('app.x', lower('V'), true) AS a, set_config('app.y', NULL, false)",
            "app.x app.y",
            "app.x app.y",
        ),
        ("SELECT set_config('app.x', c, true) FROM plain", "app.x", ""),
        ("SELECT CASE WHEN true THEN set_config('app.x', '', true) END", "app.x", ""),
        ("SELECT set_config('app.' || 'x', '', true)", "*", ""),
        ("DO $$BEGIN SET LOCAL app.x = 1; END$$", "app.x", ""),
        ("DO $$BEGIN EXECUTE format('SET LOCAL %s = 1', 'app.x'); END$$", "*", ""),
        ("SELECT under_clause()", "app.x", ""),
        ("SELECT after_set()", "app.x", ""),
        ("TABLE sets", "app.x", ""),
        ("SELECT any_name('app.x')", "*", ""),
        ("SET work_mem = 99; SELECT x()", "", ""),
    ] {
        let mut client = rig.database.connect();
        client.sql(text);
        let exists = client.sql("SELECT current_setting('app.x', true) IS NOT NULL") == "t";
        let memory = memory(&rig, text);
        assert_eq!((&*shown(&memory.defines), &*shown(&memory.surely_defines)), (defines, surely), "{text}");
        assert_eq!(exists, !defines.is_empty(), "{text}");
    }
    let bound = memory(&rig, "SELECT set_config('role', $1, true), set_config($2, $3, true)");
    assert_eq!([shown(&bound.defines), shown(&bound.surely_defines)], ["$2", "$2"]);
}

/// Tenants `a` and `b` are alike, and `c` differs from them in all but `same`.
fn tenants() -> String {
    let tenant = |schema: &str, scale: u8| {
        format!(
            "CREATE SCHEMA {schema}; SET search_path = {schema};
            CREATE DOMAIN amount AS numeric(9, {scale}); CREATE DOMAIN small AS int CHECK (VALUE < {scale}0);
            CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE pair AS (p amount, n int);
            CREATE TABLE prices (p numeric(9, {scale}), same int); CREATE TABLE moods AS SELECT 'ok'::mood AS m;
            CREATE TABLE orders (id int); CREATE FUNCTION ship(orders) RETURNS text LANGUAGE sql AS 'SELECT 1::text';"
        )
    };
    format!("{} {} {} SET search_path = public;", tenant("a", 2), tenant("b", 2), tenant("c", 0))
}

#[test]
fn compiled_forms_are_equal_exactly_where_the_first_caller_does_not_matter() {
    let cases = [
        ("v prices.p%TYPE := 19.99", "v", true, false),
        ("v CONSTANT amount NOT NULL := 19.99", "v", true, false),
        ("n int; v small := 15", "v", true, false),
        ("v prices%ROWTYPE := ROW(19.99, 1)", "v", true, false),
        ("v pair := ROW(19.99, 1)", "v", true, false),
        (
            "c CURSOR (n int, v amount) FOR SELECT v; r record; BEGIN OPEN c(1, 19.99); FETCH c INTO r; DECLARE n int",
            "r",
            true,
            false,
        ),
        ("v mood := 'ok'", "count(*) FROM moods WHERE m = v", false, false),
        ("v moods.m%TYPE := 'ok'", "count(*) FROM moods WHERE m = v", false, false),
        ("v amount[] := '{1}'", "v = '{1}'::amount[]", false, false),
        ("v orders := ROW(1)", "ship(v)", false, false),
        ("v prices.same%TYPE := 1; w v%TYPE; t text", "v", true, true),
        ("v a.prices.p%TYPE := 19.99; w a.amount; r a.prices%ROWTYPE", "v", true, true),
    ];
    let functions = cases.iter().enumerate().map(|(n, (declarations, result, ..))| {
        let ends = "END;".repeat(declarations.matches("BEGIN").count() + 1);
        format!("CREATE FUNCTION f{n}() RETURNS text LANGUAGE plpgsql AS $$DECLARE {declarations}; BEGIN RETURN (SELECT {result})::text; {ends}$$;")
    });
    let rig = Rig::new(&format!(
        "{} SET check_function_bodies = off; {}
        CREATE FUNCTION fixed() RETURNS text SET search_path = a LANGUAGE plpgsql AS 'DECLARE v amount; BEGIN RETURN v; END';
        CREATE FUNCTION outer_() RETURNS text SET search_path = c LANGUAGE sql AS 'SELECT public.f0()';",
        tenants(),
        functions.collect::<String>()
    ));
    let catalog = rig.catalog();
    let forms = |text: &str, path: &str, role: &str| -> Vec<u64> {
        let form = |&id| catalog.compiled_form(id, path.as_bytes(), role.as_bytes());
        memory(&rig, text).compiles.iter().map(form).collect()
    };
    for (n, (declarations, _, b_is_alike, c_is_alike)) in cases.into_iter().enumerate() {
        let text = format!("SELECT public.f{n}()");
        for (first, is_alike) in [("b", b_is_alike), ("c", c_is_alike)] {
            let [fresh, used] = ["a", first].map(|first| {
                let mut client = rig.database.connect();
                client.query(format!("SET search_path = {first}; {text}"));
                let reply = client.query(format!("SET search_path = a; {text}"));
                (reply.error().is_some(), reply.rows())
            });
            assert!(!fresh.0, "{declarations}");
            assert_eq!(fresh == used, is_alike, "{declarations} after {first}: {fresh:?} and {used:?}");
            assert_eq!(
                forms(&text, "a", "app") == forms(&text, first, "app"),
                is_alike,
                "{declarations} after {first}"
            );
        }
        assert_eq!(memory(&rig, &text).compiles.is_empty(), c_is_alike, "{declarations}");
    }
    let form = |path, role| forms("SELECT f0()", path, role);
    assert_eq!(form("\"$user\", public", "c"), form(" nowhere , \"c\"", "app"));
    assert_ne!(form("\"$user\", public", "c"), form("\"$user\", public", "a"));
    // A role that may not use `a` gets the types of `c`.
    assert_ne!(form("a, c", "app"), form("a, c", "tenant"));
    assert_eq!(memory(&rig, "SELECT fixed()").compiles, []);
    assert!(rig.hints("SELECT outer_()").traits.contains(Traits::CHANGES_PATH));
}

#[test]
fn a_migration_of_one_tenant_makes_its_form_differ() {
    let mut rig = Rig::new(&format!(
        "{} DROP SCHEMA c CASCADE; SET search_path = a;
        CREATE FUNCTION public.f() RETURNS void LANGUAGE plpgsql AS 'DECLARE v prices.p%TYPE; BEGIN END'",
        tenants()
    ));
    assert_eq!(memory(&rig, "SELECT f()").compiles, []);
    rig.database.admin().sql("ALTER TABLE b.prices ALTER p TYPE numeric(12, 2)");
    rig.refresh();
    assert_eq!(memory(&rig, "SELECT f()").compiles.len(), 1);
}

#[test]
fn the_epoch_rises_when_ddl_outdates_what_a_backend_has_compiled() {
    let widen = "ALTER TABLE a.prices ALTER p TYPE numeric(9, 3)";
    let swap = "ALTER SCHEMA a RENAME TO x; CREATE SCHEMA a; CREATE TABLE a.prices (p int)";
    for (options, declaration, ddl, is_outdated) in [
        ("", "prices.p%TYPE := 1.2345", widen, true),
        ("", "a.prices.p%TYPE := 1.2345", widen, true),
        ("SET search_path = a", "prices.p%TYPE := 1.2345", widen, true),
        ("", "prices.same%TYPE := 1", widen, false),
        ("", "a.prices.p%TYPE := 1.2345", swap, true),
        ("", "a.prices.p%TYPE := 1.2345", "ALTER TABLE b.prices ALTER p TYPE numeric(9, 3)", false),
        ("", "prices%ROWTYPE := ROW(1.2345, 1)", "ALTER TABLE b.prices ALTER p TYPE numeric(9, 3)", true),
        ("", "prices%ROWTYPE := ROW(1.2345, 1)", "CREATE SCHEMA d; CREATE TABLE d.prices (LIKE a.prices)", false),
    ] {
        let mut rig = Rig::new(&format!(
            "{} DROP SCHEMA c CASCADE; SET search_path = a; CREATE FUNCTION public.f() RETURNS text {options}
                LANGUAGE plpgsql AS 'DECLARE v {declaration}; BEGIN RETURN v; END'",
            tenants()
        ));
        let (mut used, epoch) = (rig.database.connect(), rig.catalog().compiled_epoch());
        used.sql("SET search_path = a; SELECT public.f()");
        rig.database.admin().sql(ddl);
        rig.refresh();
        let differs = ["a", "b"].iter().any(|schema| {
            let call = format!("SET search_path = {schema}; SELECT public.f()");
            used.sql(&call) != rig.database.connect().sql(&call)
        });
        assert_eq!(
            (differs, epoch.is_outdated_by(rig.catalog().compiled_epoch())),
            (is_outdated, is_outdated),
            "{declaration}: {ddl}"
        );
    }
}

#[test]
fn a_library_can_be_loaded_from_its_listed_function() {
    let rig = Rig::new(
        "CREATE EXTENSION pg_trgm; CREATE EXTENSION citext; CREATE TABLE plain (c citext); CREATE TABLE indexed (c text);
        CREATE INDEX ON indexed USING gin (c gin_trgm_ops); CREATE VIEW alike AS SELECT 'a' % 'b';
        CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';",
    );
    for (text, prefixes) in [
        ("SELECT similarity('a', 'b')", "pg_trgm"),
        ("SELECT 'a' % 'b'", "pg_trgm"),
        ("TABLE alike", "pg_trgm"),
        ("INSERT INTO indexed VALUES ('a')", "pg_trgm"),
        ("SELECT NULL::gtrgm", "pg_trgm"),
        ("SELECT f()", "plpgsql"),
        ("DO 'BEGIN END'", "plpgsql"),
        ("SELECT 'a' LIKE 'b', 'a' = c FROM plain", ""),
    ] {
        let loads = memory(&rig, text).loads;
        assert_eq!(loads.iter().map(|it| &*it.prefix).collect::<Vec<_>>().concat(), prefixes.as_bytes(), "{text}");
        for library in loads {
            let mut client = rig.database.connect();
            let count = format!("SELECT count(*) FROM pg_settings WHERE name LIKE '{prefixes}.%'");
            assert_eq!(client.sql(&count), "0");
            client.sql(format!("SELECT fmgr_c_validator({})", library.function));
            assert_ne!(client.sql(&count), "0", "{text}");
        }
    }
}

#[test]
fn a_domains_check_is_found_wherever_its_type_is_named() {
    let mut views = vec![
        "SELECT n::int FROM xmltable('/a' PASSING '<a>1</a>' COLUMNS n checked PATH '.')",
        "SELECT 1 FROM xmltable('/a' PASSING '<a>1</a>' COLUMNS n checked PATH '.')",
        "SELECT 1 FROM json_to_record('{\"n\": 1}') AS (n checked)",
    ];
    if Cluster::shared().version() >= 170_000 {
        views.extend([
            "SELECT JSON_VALUE('1', '$' RETURNING checked) IS NULL",
            "SELECT JSON_QUERY('1', '$' RETURNING checked) IS NULL",
            "SELECT 1 FROM JSON_TABLE('[1]', '$[*]' COLUMNS (n checked PATH '$'))",
        ]);
    }
    let definitions = views.iter().enumerate().map(|(n, query)| format!("CREATE VIEW v{n} AS {query};"));
    let rig = Rig::new(&format!(
        "{} CREATE DOMAIN checked AS int CHECK (grab(VALUE) > 0); {}",
        crate::rig::GRAB,
        definitions.collect::<String>()
    ));
    for (n, query) in views.into_iter().enumerate() {
        rig.assert_leave(Effects::LOCK, &[query, &format!("TABLE v{n}")]);
    }
}
