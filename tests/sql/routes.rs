//! Every way in which a statement runs code that it does not name.

use pgpin::sql::Effects;

use crate::rig::{GRAB, Rig};
use crate::support::Cluster;

fn rig(schema: &str) -> Rig {
    Rig::new(&format!("{GRAB}{schema}"))
}

#[test]
fn functions() {
    let chain: String = (1..200)
        .map(|n| format!("CREATE FUNCTION f{n}() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN f{}(); END';", n - 1))
        .collect();
    rig(&format!(
        "CREATE FUNCTION f0() RETURNS int LANGUAGE sql AS 'SELECT grab(1)'; {chain}
        CREATE FUNCTION ping(n int) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN pong(n); END';
        CREATE FUNCTION pong(n int) RETURNS int LANGUAGE plpgsql
            AS 'BEGIN IF n > 0 THEN RETURN ping(n - 1); END IF; RETURN grab(1); END';
        CREATE FUNCTION declared() RETURNS int LANGUAGE plpgsql AS 'DECLARE x int := grab(1); BEGIN RETURN x; END';
        CREATE PROCEDURE p() LANGUAGE sql AS 'SELECT grab(1)';
        CREATE FUNCTION alias(bigint) RETURNS bool LANGUAGE internal AS 'pg_try_advisory_lock_int8';
        CREATE FUNCTION defaulted(k int DEFAULT grab(1)) RETURNS int LANGUAGE sql AS 'SELECT k';
        CREATE FUNCTION step(int, int) RETURNS int LANGUAGE sql AS 'SELECT grab($2)';
        CREATE AGGREGATE stepping(int) (SFUNC = step, STYPE = int);
        CREATE AGGREGATE ending(int) (SFUNC = int4pl, STYPE = int, INITCOND = 0, FINALFUNC = grab);
        CREATE OPERATOR <#> (FUNCTION = step, LEFTARG = int, RIGHTARG = int);
        CREATE OPERATOR @@@ (FUNCTION = pg_try_advisory_lock, LEFTARG = int, RIGHTARG = int);
        CREATE VIEW operated AS SELECT 1 <#> 2;
        CREATE SCHEMA other;
        CREATE FUNCTION other.lower(int) RETURNS int LANGUAGE sql AS 'SELECT grab(1)';
        CREATE FUNCTION refresh() RETURNS int LANGUAGE sql AS 'SELECT grab(1)';
        CREATE TABLE t AS SELECT 1 AS id;
        CREATE FUNCTION computed(t) RETURNS int LANGUAGE sql AS 'SELECT grab(1)';
        CREATE TRUSTED LANGUAGE unfamiliar HANDLER plpgsql_call_handler INLINE plpgsql_inline_handler;
        CREATE FUNCTION foreign_code() RETURNS int LANGUAGE unfamiliar AS 'BEGIN RETURN grab(1); END';"
    ))
    .assert_leave(
        Effects::LOCK,
        &[
            "SELECT f199()",
            "SELECT ping(3)",
            "SELECT declared()",
            "CALL p()",
            "SELECT alias(1)",
            "SELECT defaulted()",
            "SELECT stepping(1)",
            "SELECT ending(1) OVER ()",
            "SELECT 1<#>2",
            "SELECT 1 OPERATOR(public.@@@) 2",
            "TABLE operated",
            "SELECT other.lower(1)",
            "SELECT refresh()",
            "SELECT t.computed FROM t",
            "SELECT foreign_code()",
            "DO LANGUAGE unfamiliar 'BEGIN PERFORM grab(1); END'",
        ],
    );
}

#[test]
fn standard_bodies_and_newer_syntax() {
    let rig = rig("
        CREATE TABLE t (id int PRIMARY KEY);
        INSERT INTO t VALUES (1);
        CREATE TRIGGER u BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION on_event();
        CREATE FUNCTION returning_() RETURNS int RETURN grab(1);
        CREATE PROCEDURE updating() BEGIN ATOMIC UPDATE t SET id = 1; END;
        CREATE PROCEDURE upserting() BEGIN ATOMIC INSERT INTO t VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 1; END;
        CREATE PROCEDURE inserting() BEGIN ATOMIC INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING; END;
        CREATE FUNCTION setting(v text) RETURNS text RETURN set_config('app.x', v, false);
        CREATE FUNCTION setting_locally(n text) RETURNS text RETURN set_config(n, '1', true);
        CREATE TABLE measured AS SELECT 1 AS id;
        ALTER TABLE measured OWNER TO app;
        CREATE STATISTICS s ON (grab(id)) FROM measured;");
    rig.assert_leave(Effects::LOCK, &["SELECT returning_()", "CALL updating()", "CALL upserting()", "ANALYZE"]);
    let merge = "MERGE INTO t USING (SELECT 1) s ON true WHEN MATCHED THEN UPDATE SET id = 1";
    if Cluster::shared().version() >= 150_000 {
        rig.assert_leave(Effects::LOCK, &[merge]);
    } else {
        assert_eq!(rig.database.connect().query(merge).outcome(), "42601");
    }
    rig.assert_leave(Effects::SET, &["SELECT setting('1')"]);
    rig.assert_ordinary(&["CALL inserting()", "SELECT setting_locally('app.x')"]);
}

#[test]
fn types() {
    let rig = rig("
        CREATE DOMAIN checked AS int CHECK (grab(VALUE) > 0);
        CREATE DOMAIN nested AS checked;
        CREATE DOMAIN defaulted AS int DEFAULT grab(1);
        CREATE TYPE pair AS (a nested[], b int);
        CREATE TYPE span AS RANGE (SUBTYPE = checked);
        CREATE TABLE t (p pair);
        CREATE TABLE d (a defaulted);
        CREATE FUNCTION takes(checked) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
        CREATE FUNCTION holds() RETURNS void LANGUAGE plpgsql AS 'DECLARE x checked := 1; BEGIN END';
        CREATE VIEW coerced AS SELECT (1::checked)::int;
        CREATE TYPE mood AS ENUM ('ok');
        CREATE FUNCTION to_mood(int) RETURNS mood LANGUAGE sql AS $$SELECT 'ok'::mood WHERE grab($1) > 0$$;
        CREATE CAST (int AS mood) WITH FUNCTION to_mood AS ASSIGNMENT;
        CREATE TABLE moods (m mood);
        CREATE TYPE odd AS ENUM ('a', 'b');
        CREATE FUNCTION odd_like(odd, text) RETURNS bool LANGUAGE sql AS 'SELECT grab(1) > 0';
        CREATE OPERATOR ~~ (FUNCTION = odd_like, LEFTARG = odd, RIGHTARG = text);
        CREATE TABLE odds AS SELECT 'a'::odd AS o;
        CREATE TYPE ranked AS (n int);
        CREATE FUNCTION compare(ranked, ranked) RETURNS int LANGUAGE sql AS 'SELECT grab($1.n - $2.n)';
        CREATE FUNCTION less(ranked, ranked) RETURNS bool LANGUAGE sql AS 'SELECT $1.n < $2.n';
        CREATE FUNCTION same(ranked, ranked) RETURNS bool LANGUAGE sql AS 'SELECT $1.n = $2.n';
        CREATE OPERATOR <<< (FUNCTION = less, LEFTARG = ranked, RIGHTARG = ranked);
        CREATE OPERATOR === (FUNCTION = same, LEFTARG = ranked, RIGHTARG = ranked);
        CREATE OPERATOR CLASS ranking DEFAULT FOR TYPE ranked USING btree
            AS OPERATOR 1 <<<, OPERATOR 3 ===, FUNCTION 1 compare(ranked, ranked);
        CREATE TABLE ranks AS SELECT ROW(n)::ranked AS r FROM generate_series(1, 2) n;");
    rig.assert_leave(
        Effects::LOCK,
        &[
            "SELECT 1::nested",
            "SELECT checked '1'",
            "SELECT '{1}'::_checked",
            "SELECT '[1,2]'::span",
            "INSERT INTO t VALUES ('({1},2)')",
            "SELECT json_populate_record(NULL::t, '{\"p\": {\"a\": [1]}}')",
            "INSERT INTO d DEFAULT VALUES",
            "SELECT takes(1)",
            "SELECT holds()",
            "TABLE coerced",
            "SELECT CAST(1 AS mood)",
            "INSERT INTO moods VALUES (1)",
            "SELECT o LIKE 'x' FROM odds",
            "SELECT * FROM ranks ORDER BY 1",
        ],
    );
    rig.assert_ordinary(&["SELECT 'a' LIKE 'b', 1 = 1, 1::text", "TABLE d"]);
}

#[test]
fn implicit_casts_between_built_in_types() {
    let rig = rig("
        CREATE FUNCTION to_int(point) RETURNS int LANGUAGE sql AS 'SELECT grab(1)';
        CREATE CAST (point AS int) WITH FUNCTION to_int AS IMPLICIT;");
    rig.assert_leave(Effects::LOCK, &["SELECT chr(point(1, 1))"]);
    rig.assert_ordinary(&["BEGIN; COMMIT"]);
    assert!(!rig.hints("SELECT pg_advisory_lock(1)").details.unwrap().lock.unwrap().plain);
}

#[test]
fn triggers_fire_only_on_their_own_events() {
    let tables: String = ["insert", "update", "delete", "truncate"]
        .map(|event| {
            format!(
                "CREATE TABLE on_{event} (id int PRIMARY KEY); INSERT INTO on_{event} VALUES (1);
                CREATE TRIGGER t AFTER {event} ON on_{event} EXECUTE FUNCTION on_event();"
            )
        })
        .concat();
    let rig = rig(&format!(
        "{tables}
        CREATE TABLE deferred (id int);
        CREATE CONSTRAINT TRIGGER t AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION on_event();
        CREATE TABLE conditional AS SELECT 1 AS id;
        CREATE TRIGGER t BEFORE UPDATE ON conditional FOR EACH ROW WHEN (grab(NEW.id) > 0)
            EXECUTE FUNCTION suppress_redundant_updates_trigger();
        CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM on_delete; RETURN NEW; END';
        CREATE TABLE relaying (id int);
        CREATE TRIGGER t BEFORE INSERT ON relaying FOR EACH ROW EXECUTE FUNCTION relay();"
    ));
    rig.assert_leave(
        Effects::LOCK,
        &[
            "INSERT INTO public.on_insert AS x (id) VALUES (2)",
            "WITH gone AS (DELETE FROM ONLY on_delete RETURNING id) SELECT * FROM gone",
            "UPDATE ONLY (public.\"on_update\") SET id = id",
            "INSERT INTO on_update VALUES (1) ON CONFLICT (id) DO UPDATE SET id = 1",
            "TRUNCATE TABLE deferred, on_truncate",
            "BEGIN; INSERT INTO deferred VALUES (1); COMMIT",
            "UPDATE conditional SET id = 2",
            "INSERT INTO relaying VALUES (1)",
            "DO $$DECLARE c CURSOR FOR UPDATE on_update SET id = id RETURNING id; BEGIN FOR r IN c LOOP END LOOP; END$$",
        ],
    );
    rig.assert_ordinary(&[
        "SELECT * FROM on_insert, on_update, on_delete, on_truncate FOR UPDATE OF on_update",
        "UPDATE on_insert SET id = id FROM (SELECT FROM on_update) s",
        "INSERT INTO on_update SELECT id + 10 FROM on_insert ON CONFLICT DO NOTHING",
        "DELETE FROM on_truncate USING on_delete",
        "COPY on_insert TO STDOUT",
    ]);
    assert!(rig.hints("COPY public.on_insert (id) FROM STDIN").effects.contains(Effects::LOCK));
}

#[test]
fn views_rules_and_policies() {
    let rig = rig("
        CREATE TABLE t (id int);
        CREATE TRIGGER t AFTER INSERT ON t EXECUTE FUNCTION on_event();
        CREATE VIEW inner_view AS SELECT pg_try_advisory_lock_shared(1);
        CREATE VIEW outer_view AS SELECT EXISTS (SELECT FROM inner_view v WHERE v.pg_try_advisory_lock_shared);
        CREATE VIEW updatable AS SELECT * FROM t;
        CREATE VIEW twice AS SELECT * FROM updatable;
        CREATE VIEW instead AS SELECT 1 AS id;
        CREATE TRIGGER t INSTEAD OF DELETE ON instead FOR EACH ROW EXECUTE FUNCTION on_event();
        CREATE MATERIALIZED VIEW stored AS SELECT grab(1);
        ALTER MATERIALIZED VIEW stored OWNER TO app;
        CREATE TABLE ruled AS SELECT 1 AS id;
        CREATE RULE r AS ON UPDATE TO ruled DO ALSO INSERT INTO t VALUES (NEW.id);
        CREATE TABLE guarded AS SELECT 1 AS id;
        ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON guarded USING (grab(id) > 0);
        CREATE TABLE checked (id int);
        ALTER TABLE checked ENABLE ROW LEVEL SECURITY;
        CREATE POLICY p ON checked FOR INSERT WITH CHECK (grab(id) > 0);
        CREATE VIEW sets AS SELECT set_config('App.x', (SELECT 'a' AS \"}{\"), false);
        CREATE VIEW computes AS SELECT set_config(n, '1', false) FROM unnest('{app.x}'::text[]) n;
        CREATE VIEW knobs AS SELECT name, setting FROM pg_settings;");
    rig.assert_leave(
        Effects::LOCK,
        &[
            "TABLE outer_view",
            "INSERT INTO twice VALUES (1)",
            "DELETE FROM instead",
            "REFRESH MATERIALIZED VIEW stored",
            "UPDATE ruled SET id = 2",
            "TABLE guarded",
            "INSERT INTO checked VALUES (1)",
            "SELECT table_to_xml('inner_view', true, true, '')",
        ],
    );
    rig.assert_leave(
        Effects::SET,
        &["TABLE sets", "TABLE computes", "UPDATE knobs SET setting = '99' WHERE name = 'work_mem'"],
    );
    assert_eq!(rig.hints("TABLE sets").effects, Effects::SET | Effects::IMPURE);
    rig.assert_ordinary(&["SELECT * FROM twice, instead, stored, ruled, checked, knobs", "DELETE FROM ruled"]);
}

#[test]
fn expressions_stored_with_tables() {
    let rig = rig("
        CREATE TABLE defaulted (id int DEFAULT grab(1));
        CREATE TABLE generated (id int, twice int GENERATED ALWAYS AS (grab(id)) STORED);
        CREATE TABLE constrained (id int CHECK (grab(id) > 0));
        CREATE TABLE indexed (id int);
        CREATE INDEX ON indexed (grab(id));
        CREATE TABLE partial (id int);
        CREATE INDEX ON partial (id) WHERE grab(id) > 0;
        CREATE TABLE keyed (id int) PARTITION BY LIST (grab(id));
        CREATE TABLE keyed_1 PARTITION OF keyed FOR VALUES IN (1);
        INSERT INTO defaulted VALUES (1); INSERT INTO generated VALUES (1);
        INSERT INTO constrained VALUES (1); INSERT INTO indexed VALUES (1);
        ALTER TABLE indexed OWNER TO app; ALTER TABLE constrained OWNER TO app;");
    rig.assert_leave(
        Effects::LOCK,
        &[
            "INSERT INTO defaulted DEFAULT VALUES",
            "UPDATE defaulted SET id = DEFAULT",
            "WITH x AS (SELECT FROM keyed_1 FOR UPDATE SKIP LOCKED) UPDATE defaulted SET id = DEFAULT",
            "UPDATE generated SET id = 2",
            "UPDATE constrained SET id = 2",
            "INSERT INTO indexed VALUES (2)",
            "INSERT INTO partial VALUES (2)",
            "INSERT INTO keyed VALUES (1)",
            "INSERT INTO keyed_1 VALUES (1)",
            "REINDEX INDEX indexed_grab_idx",
            "VACUUM FULL",
            "ALTER TABLE constrained ALTER id TYPE int USING id + 1",
        ],
    );
    rig.assert_ordinary(&["UPDATE defaulted SET id = 2", "SELECT * FROM defaulted, generated, constrained"]);
    // The snapshot will not know these tables, so their sessions are pinned for good.
    for text in ["CREATE TEMP TABLE x (id int DEFAULT grab(1))", "CREATE TEMP TABLE x (LIKE constrained INCLUDING ALL)"]
    {
        assert!(rig.hints(text).effects.contains(Effects::OPAQUE), "{text}");
    }
    assert!(!rig.hints("SELECT grab(1); CREATE TEMP TABLE x (id int)").effects.contains(Effects::OPAQUE));
}

#[test]
fn partitions_inheritance_and_cascades() {
    let rig = rig("
        CREATE TABLE whole (id int) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF whole FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF whole FOR VALUES FROM (10) TO (20) PARTITION BY RANGE (id);
        CREATE TABLE leaf PARTITION OF high DEFAULT;
        INSERT INTO whole VALUES (1);
        CREATE TRIGGER t AFTER INSERT ON leaf FOR EACH ROW EXECUTE FUNCTION on_event();
        CREATE TABLE cloning (id int) PARTITION BY LIST (id);
        CREATE TRIGGER t AFTER INSERT ON cloning FOR EACH ROW EXECUTE FUNCTION on_event();
        CREATE TABLE clone PARTITION OF cloning DEFAULT;
        CREATE TABLE elder (id int);
        CREATE TABLE heir () INHERITS (elder);
        INSERT INTO heir VALUES (1);
        CREATE TRIGGER t AFTER DELETE ON heir FOR EACH ROW EXECUTE FUNCTION on_event();
        CREATE TABLE a (id int PRIMARY KEY);
        CREATE TABLE b (id int PRIMARY KEY REFERENCES a ON DELETE CASCADE);
        CREATE TABLE c (id int REFERENCES b ON DELETE SET NULL);
        CREATE TRIGGER t AFTER UPDATE OR TRUNCATE ON c EXECUTE FUNCTION on_event();
        CREATE TABLE x (id int PRIMARY KEY);
        CREATE TABLE y (id int DEFAULT nullif(grab(1), 1) REFERENCES x ON UPDATE SET DEFAULT);
        INSERT INTO a VALUES (1), (2); INSERT INTO b VALUES (1); INSERT INTO c VALUES (1);
        INSERT INTO x VALUES (1), (2); INSERT INTO y VALUES (1);");
    rig.assert_ordinary(&[
        "UPDATE a SET id = 3 WHERE id = 2",
        "DELETE FROM x WHERE id = 2",
        "INSERT INTO low VALUES (2)",
    ]);
    rig.assert_leave(
        Effects::LOCK,
        &[
            "INSERT INTO whole VALUES (11)",
            "UPDATE whole SET id = 12 WHERE id = 1",
            "INSERT INTO clone VALUES (1)",
            "DELETE FROM elder",
            "DELETE FROM a",
            "TRUNCATE a CASCADE",
            "UPDATE x SET id = 3",
        ],
    );
}

#[test]
fn event_triggers() {
    let rig = rig("
        CREATE TABLE t ();
        ALTER TABLE t OWNER TO app;
        CREATE FUNCTION on_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN PERFORM grab(1); END';
        CREATE EVENT TRIGGER e ON ddl_command_end EXECUTE FUNCTION on_ddl();");
    let statements = ["COMMENT ON TABLE t IS ''", "GRANT ALL ON t TO other", "SELECT 1 INTO u", "DROP TABLE u"];
    rig.assert_leave(Effects::LOCK, &statements);
    rig.assert_leave(Effects::LOCK | Effects::TEMP, &["CREATE TEMP TABLE x ()"]);
    rig.assert_ordinary(&["TABLE t"]);
}

#[test]
fn sequences() {
    let rig = Rig::new(
        "CREATE TABLE serials (id serial, n int);
        CREATE TABLE identities (id int GENERATED BY DEFAULT AS IDENTITY);
        CREATE VIEW through AS SELECT * FROM serials;
        CREATE FUNCTION add() RETURNS void LANGUAGE sql AS 'INSERT INTO identities DEFAULT VALUES';",
    );
    rig.assert_leave(
        Effects::NEXTVAL,
        &[
            "INSERT INTO serials (n) VALUES (1)",
            "INSERT INTO through (n) VALUES (1)",
            "SELECT add()",
            "UPDATE identities SET id = DEFAULT",
            "SELECT ('serials_id_seq'::regclass).nextval",
        ],
    );
    for text in ["TABLE serials", "UPDATE serials SET n = 2", "DELETE FROM identities"] {
        assert!(!rig.hints(text).effects.contains(Effects::NEXTVAL), "{text}");
    }
}

#[test]
fn settings_in_functions() {
    let rig = Rig::new(
        "CREATE EXTENSION pg_trgm;
        CREATE FUNCTION plain() RETURNS void LANGUAGE sql AS 'SET app.x = 1';
        CREATE FUNCTION with_clause() RETURNS void SET work_mem = 100 LANGUAGE plpgsql AS 'BEGIN SET work_mem = 99; END';
        CREATE FUNCTION only_clause() RETURNS int SET app.x = 1 LANGUAGE sql AS 'SET LOCAL work_mem = 99; SELECT 1';
        CREATE FUNCTION named(n text) RETURNS text LANGUAGE sql AS $$SELECT set_config(n, '1', false)$$;
        CREATE FUNCTION numbered(text) RETURNS text LANGUAGE sql AS $$SELECT set_config($1, '1', false)$$;
        CREATE FUNCTION locally(n text) RETURNS text LANGUAGE sql AS $$SELECT set_config(n, '1', true)$$;
        CREATE FUNCTION alias(text, text, bool) RETURNS text LANGUAGE internal AS 'set_config_by_name';",
    );
    let by_name = ["SELECT plain()", "SELECT with_clause()", "SELECT set_limit(0.9)"];
    rig.assert_leave(Effects::SET, &by_name);
    by_name.iter().for_each(|text| assert_eq!(rig.hints(text).effects, Effects::SET | Effects::IMPURE, "{text}"));
    rig.assert_leave(
        Effects::SET,
        &["SELECT named('app.x')", "SELECT numbered('app.x')", "SELECT alias('app.x', '1', false)"],
    );
    rig.assert_ordinary(&["SELECT only_clause()", "SELECT locally('app.x')"]);
}

#[test]
fn dynamic_sql() {
    let rig = rig("
        CREATE EXTENSION tablefunc;
        CREATE TABLE t AS SELECT 1 AS id;
        CREATE VIEW sets AS SELECT set_config('app.x', '1', false);");
    let block =
        |code: &str| format!("DO $do$DECLARE n text := 'app.x'; r record; c refcursor; q text; BEGIN {code}; END$do$");
    let (lock, set, none) = (Effects::LOCK, Effects::SET, Effects::empty());
    for (code, state, is_computed) in [
        ("EXECUTE 'SELECT gr' || 'ab(1)'", lock, false),
        ("EXECUTE format('SELECT %I(1)', 'grab')", lock, false),
        ("FOR r IN EXECUTE 'SELECT FROM t WHERE ' || lower('GRAB(id) > 0') LOOP END LOOP", lock, false),
        ("OPEN c FOR EXECUTE concat('SELECT ', 'grab($1)') USING 1; MOVE c", lock, false),
        ("EXECUTE format('SELECT * FROM %I', 'sets')", set, false),
        ("EXECUTE format('SET app.x = %L', n)", set, false),
        ("EXECUTE 'SET ROLE ' || quote_ident('tenant')", set, false),
        ("EXECUTE format('SET LOCAL %s = 1', n)", none, false),
        ("EXECUTE 'LISTEN ' || quote_ident(n)", Effects::LISTEN, false),
        ("EXECUTE 'DECLARE h CURSOR WITH HOLD FOR SELECT 1'", Effects::CURSOR, false),
        ("EXECUTE 'SELECT 1 INTO TEMP x; SELECT 1'", Effects::TEMP, false),
        ("EXECUTE format('SELECT ($1).%I', 'id') USING (SELECT t FROM t)", none, false),
        ("q := 'SELECT FROM t'; IF true THEN q := q || ' WHERE ' || lower('TRUE'); END IF; EXECUTE q", none, false),
        ("EXECUTE 'SET ' || n || ' = 1'", set, true),
        ("EXECUTE format('SET app.%s TO 1', 'x')", set, true),
        ("EXECUTE format('SELECT set_config(%L, ''1'', false)', n)", set, true),
        ("EXECUTE 'SELECT 1; ' || lower('SET app.x = 1')", set, true),
        ("EXECUTE 'SELECT ' || reverse(')eslaf ,''1'' ,''x.ppa''(gifnoc_tes')", set, true),
        ("EXECUTE format('SELECT 1, %s FROM t', $$set_config('app.x', '1', false)$$)", set, true),
        ("EXECUTE CASE WHEN false THEN 'SELECT ' || 1 ELSE 'SET app.x = 1' END", set, true),
        ("EXECUTE format('DO $$BEGIN %s; END$$', 'SET app.x = 1')", set, true),
        ("EXECUTE format('SELECT %I($1, $1, false)', reverse('gifnoc_tes')) USING n", set, true),
        ("q := 'SET app.x = 1'; EXECUTE q", set, true),
        ("q := 'SELECT 1'; SELECT 'SET app.x = 1' INTO q; EXECUTE q", set, true),
        ("q := 'SELECT 1'; q := q || '; SET ' || n || ' = 1'; EXECUTE q", set, true),
    ] {
        let text = block(code);
        let hints = rig.assert_leaves(&mut rig.database.connect(), state, text.as_bytes());
        assert_eq!(hints.effects.contains(Effects::SET_COMPUTED), is_computed, "{code}");
    }
    rig.assert_leave(
        lock,
        &[
            "SELECT query_to_xml('SELECT grab(1)', true, true, '')",
            "SELECT query_to_xml(nulls => true, query => 'SELECT grab(1)', tableforest => true, targetns => '')",
            "SELECT ('SELECT to_tsvector(grab(1)::text)'::text).ts_stat",
            "SELECT ts_rewrite('a', 'SELECT ''a''::tsquery, grab(1)::text::tsquery')",
            "SELECT * FROM crosstab('SELECT 1, 1, grab(1)') AS (a int, b int)",
        ],
    );
    rig.assert_ordinary(&[
        &block("EXECUTE 'SELECT $1' USING 1; EXECUTE format('SELECT FROM t WHERE id = %L', 1)"),
        "SELECT * FROM public.crosstab('SELECT 1, 1, id FROM t') AS (a int, b int)",
    ]);
}

#[test]
fn fast_path_calls() {
    let rig = rig("");
    let effects = |signature: &str| {
        let oid = rig.database.connect().sql_with("SELECT $1::regprocedure::oid", &[signature]);
        rig.catalog().function_by_oid(oid.parse().unwrap()).effects - Effects::IMPURE
    };
    assert_eq!(effects("grab(int)"), Effects::LOCK | Effects::WAIT);
    assert_eq!(effects("pg_try_advisory_lock(int, int)"), Effects::LOCK);
    assert_eq!(effects("set_config(text, text, bool)"), Effects::SET_COMPUTED | Effects::SET_ANY);
    assert_eq!(effects("lo_open(oid, int)"), Effects::empty());
    assert!(rig.catalog().function_by_oid(u32::MAX).effects.contains(Effects::LOCK | Effects::UNKNOWN));
}
