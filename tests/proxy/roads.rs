//! Statements that each call `effect()` once without naming it, and the schema that they need.

use crate::support::Cluster;

pub const ROADS: &str = r#"
    CREATE FUNCTION one() RETURNS boolean LANGUAGE sql AS 'SELECT effect()';
    CREATE FUNCTION two() RETURNS boolean LANGUAGE plpgsql AS $$DECLARE r boolean := one(); BEGIN RETURN r; END$$;
    CREATE FUNCTION other."Three Deep"() RETURNS boolean LANGUAGE sql RETURN two();
    CREATE FUNCTION atomic_body() RETURNS boolean LANGUAGE sql BEGIN ATOMIC SELECT 1; SELECT effect(); END;
    CREATE FUNCTION definer() RETURNS boolean LANGUAGE sql SECURITY DEFINER AS 'SELECT effect()';
    CREATE FUNCTION claims_stable() RETURNS boolean LANGUAGE plpgsql STABLE AS $$BEGIN RETURN effect(); END$$;
    CREATE FUNCTION claims_immutable() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$BEGIN RETURN effect(); END$$;
    CREATE FUNCTION dynamic(name text) RETURNS void LANGUAGE plpgsql AS $$BEGIN EXECUTE 'SELECT ' || name || '()'; END$$;
    CREATE FUNCTION pong(n int) RETURNS boolean LANGUAGE sql AS 'SELECT true';
    CREATE FUNCTION ping(n int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN pong(n); END$$;
    CREATE OR REPLACE FUNCTION pong(n int) RETURNS boolean LANGUAGE plpgsql AS
        $$BEGIN IF n = 0 THEN RETURN effect(); END IF; RETURN ping(n - 1); END$$;
    CREATE FUNCTION lower(int) RETURNS boolean LANGUAGE sql AS 'SELECT effect()';
    CREATE FUNCTION by_default(b boolean DEFAULT effect()) RETURNS boolean LANGUAGE sql AS 'SELECT b';
    CREATE PROCEDURE work() LANGUAGE plpgsql AS $$BEGIN PERFORM effect(); COMMIT; END$$;
    CREATE FUNCTION of_int(int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN effect(); END$$;
    CREATE FUNCTION of_two(boolean, int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN effect(); END$$;
    CREATE OPERATOR ### (FUNCTION = of_int, RIGHTARG = int);
    CREATE OPERATOR + (FUNCTION = of_two, LEFTARG = boolean, RIGHTARG = int);
    CREATE AGGREGATE tally(int) (SFUNC = of_two, STYPE = boolean);
    CREATE TYPE pair AS (a int, b int);
    CREATE FUNCTION to_pair(int) RETURNS pair LANGUAGE sql AS 'SELECT $1, effect()::int';
    CREATE CAST (int AS pair) WITH FUNCTION to_pair(int) AS ASSIGNMENT;
    CREATE TABLE pairs (p pair);
    CREATE DOMAIN checked AS int CHECK (of_int(VALUE));
    CREATE DOMAIN checked_again AS checked;
    CREATE TABLE has_domain (i checked_again);

    CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM effect(); RETURN NEW; END$$;
    CREATE TABLE row_trigger (i int);
    CREATE TRIGGER f BEFORE INSERT ON row_trigger FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE statement_trigger (i int);
    CREATE TRIGGER f AFTER UPDATE OR DELETE OR TRUNCATE ON statement_trigger EXECUTE FUNCTION fire();
    CREATE TABLE deferred (i int);
    CREATE CONSTRAINT TRIGGER f AFTER INSERT ON deferred INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE FUNCTION relay() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN INSERT INTO row_trigger VALUES (1); RETURN NEW; END$$;
    CREATE TABLE chained (i int);
    CREATE TRIGGER f AFTER INSERT ON chained FOR EACH ROW EXECUTE FUNCTION relay();
    CREATE TABLE conditional (i int);
    CREATE TRIGGER f BEFORE INSERT ON conditional FOR EACH ROW WHEN (NOT effect())
        EXECUTE FUNCTION suppress_redundant_updates_trigger();
    CREATE FUNCTION writes() RETURNS void LANGUAGE sql AS 'INSERT INTO row_trigger VALUES (1)';
    CREATE VIEW calls AS SELECT effect();
    CREATE VIEW other."On Top" AS SELECT * FROM calls;
    CREATE VIEW updatable AS SELECT i FROM row_trigger;
    CREATE VIEW instead AS SELECT 1 i;
    CREATE TRIGGER f INSTEAD OF INSERT ON instead FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE ruled (i int);
    CREATE RULE r AS ON INSERT TO ruled DO ALSO INSERT INTO row_trigger VALUES (1);
    CREATE TABLE defaulted (i int, b boolean DEFAULT effect());
    CREATE TABLE constrained (i int CHECK (of_int(i)));
    CREATE TABLE guarded AS SELECT 1 i;
    ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY p ON guarded USING (effect());
    CREATE TABLE whole (i int) PARTITION BY LIST (i);
    CREATE TABLE middle PARTITION OF whole DEFAULT PARTITION BY LIST (i);
    CREATE TABLE leaf PARTITION OF middle DEFAULT;
    CREATE TRIGGER f AFTER INSERT ON leaf FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE ancestor (i int);
    CREATE TABLE heir () INHERITS (ancestor);
    INSERT INTO heir VALUES (1);
    CREATE TRIGGER f AFTER UPDATE ON heir FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE parent (i int PRIMARY KEY);
    CREATE TABLE child (i int REFERENCES parent ON UPDATE CASCADE);
    INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1);
    CREATE TRIGGER f AFTER UPDATE ON child FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TABLE grandparent (i int PRIMARY KEY);
    CREATE TABLE dependant (i int REFERENCES grandparent);
    CREATE TRIGGER f AFTER TRUNCATE ON dependant EXECUTE FUNCTION fire();
    CREATE DOMAIN preset AS boolean DEFAULT effect();
    CREATE TABLE has_preset (b preset);
    CREATE TYPE wrapped AS (c checked);
    CREATE TABLE has_wrapped (w wrapped[]);
    CREATE FUNCTION takes_domain(checked) RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; END';
    CREATE FUNCTION pure(int) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$BEGIN RETURN public.effect(); END$$;
    CREATE TABLE indexed (i int);
    CREATE INDEX ON indexed (pure(i));
    CREATE TABLE computed (i int, b boolean GENERATED ALWAYS AS (pure(i)) STORED);
    CREATE MATERIALIZED VIEW stored AS SELECT effect() WITH NO DATA;
    CREATE TABLE single AS SELECT 1 i;
    CREATE FUNCTION field(single) RETURNS boolean LANGUAGE sql AS 'SELECT effect()';
    CREATE TYPE mood AS ENUM ('ok');
    CREATE FUNCTION alike(mood, int) RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RETURN effect(); END$$;
    CREATE OPERATOR = (FUNCTION = alike, LEFTARG = mood, RIGHTARG = int);
    CREATE OPERATOR ~~ (FUNCTION = alike, LEFTARG = mood, RIGHTARG = int);
    CREATE TABLE moods AS SELECT 'ok'::mood i;
    CREATE FUNCTION namesake() RETURNS boolean LANGUAGE sql AS 'SELECT false';
    CREATE FUNCTION other.namesake() RETURNS boolean LANGUAGE sql AS 'SELECT public.effect()';
    CREATE FUNCTION a_name_that_is_longer_than_postgres_allows_and_is_therefore_cut_short() RETURNS boolean RETURN effect();
    CREATE FUNCTION "Café"() RETURNS boolean RETURN effect();
    CREATE VIEW "Thé" AS SELECT effect();
"#;

pub const THROUGH_FUNCTIONS: &[&str] = &[
    "SELECT effect()",
    "SELECT * FROM public.ONE()",
    r#"SELECT other."Three Deep"()"#,
    "SELECT atomic_body()",
    "SELECT definer()",
    "SELECT claims_stable()",
    "SELECT claims_immutable()",
    "SELECT dynamic('eff' || 'ect')",
    "SELECT ping(3)",
    "SELECT lower(1)",
    "SELECT by_default()",
    "CALL work()",
    "DO $$BEGIN PERFORM two(); END$$",
    "SELECT (1).of_int",
    "SELECT ### 1",
    "SELECT OPERATOR(public.###) 1",
    "SELECT true+1",
    "SELECT tally(1)",
    "SELECT 1::pair",
    "SELECT CAST(1 AS checked_again)",
    "SELECT '{1}'::checked[]",
    "SELECT '(1)'::wrapped",
    "SELECT takes_domain(1)",
    "SELECT domain_in('1', 'checked'::regtype, -1) IS NULL",
    "SELECT s.field FROM single s",
    "SELECT i = 1 FROM moods",
    "SELECT i IN (1) FROM moods",
    "SELECT i LIKE 1 FROM moods",
    "SELECT nullif(i, 1) FROM moods",
    "SELECT other.namesake()",
    "SELECT a_name_that_is_longer_than_postgres_allows_and_is_therefore_cut_off()",
    r#"SELECT "Café"()"#,
];

/// All that the server's version has: `MERGE` came with Postgres 15.
pub fn through_relations() -> Vec<&'static str> {
    let has_merge = Cluster::shared().version() >= 150_000;
    THROUGH_RELATIONS.iter().copied().filter(|road| has_merge || !road.starts_with("MERGE")).collect()
}

const THROUGH_RELATIONS: &[&str] = &[
    "INSERT INTO row_trigger VALUES (1)",
    "WITH w AS (INSERT INTO row_trigger VALUES (1) RETURNING i) SELECT * FROM w",
    "MERGE INTO row_trigger USING (SELECT 1) s ON false WHEN NOT MATCHED THEN INSERT VALUES (1)",
    "UPDATE ONLY statement_trigger SET i = 1",
    r#"DELETE FROM "public"."statement_trigger""#,
    "TRUNCATE statement_trigger",
    "INSERT INTO deferred VALUES (1)",
    "INSERT INTO chained VALUES (1)",
    "INSERT INTO conditional VALUES (1)",
    "SELECT writes()",
    "TABLE calls",
    r#"SELECT * FROM other."On Top""#,
    "INSERT INTO updatable VALUES (1)",
    "INSERT INTO instead VALUES (1)",
    "INSERT INTO ruled VALUES (1)",
    "INSERT INTO defaulted (i) VALUES (1)",
    "INSERT INTO constrained VALUES (1)",
    "INSERT INTO has_domain VALUES (1)",
    "INSERT INTO pairs VALUES (1)",
    "SELECT * FROM guarded",
    "INSERT INTO whole VALUES (1)",
    "UPDATE ancestor SET i = 1",
    "UPDATE parent SET i = i + 1",
    "TRUNCATE grandparent CASCADE",
    "INSERT INTO has_preset DEFAULT VALUES",
    r#"INSERT INTO has_wrapped VALUES ('{"(1)"}')"#,
    "INSERT INTO indexed VALUES (1)",
    "INSERT INTO computed VALUES (1)",
];

pub const THROUGH_UTILITIES: &[&str] = &[
    "COPY (TABLE calls) TO STDOUT",
    "COPY guarded TO STDOUT",
    "EXPLAIN (ANALYZE, COSTS off, TIMING off, SUMMARY off, BUFFERS off) TABLE calls",
    "REFRESH MATERIALIZED VIEW stored",
    "CREATE TABLE made AS TABLE calls; DROP TABLE made",
    "ALTER TABLE single ADD b boolean DEFAULT effect(); ALTER TABLE single DROP b",
    "CREATE INDEX made ON single (pure(i)); DROP INDEX made",
    "PREPARE p AS TABLE calls; EXECUTE p; DEALLOCATE p",
    "SELECT table_to_xml('calls', false, true, '')",
];
