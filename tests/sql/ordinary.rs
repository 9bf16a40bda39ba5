//! Everyday traffic raises no suspicion, and its reads are proven pure.

use pgpin::sql::Effects;

use crate::rig::{GRAB, Rig};

const SCHEMA: &str = "
    CREATE EXTENSION pgcrypto; CREATE EXTENSION \"uuid-ossp\"; CREATE EXTENSION citext; CREATE EXTENSION hstore;
    CREATE EXTENSION pg_trgm; CREATE EXTENSION ltree; CREATE EXTENSION intarray; CREATE EXTENSION btree_gist;
    CREATE EXTENSION btree_gin; CREATE EXTENSION unaccent; CREATE EXTENSION moddatetime; CREATE EXTENSION file_fdw;
    CREATE EXTENSION tablefunc; CREATE EXTENSION earthdistance CASCADE;
    CREATE TYPE status AS ENUM ('new');
    CREATE DOMAIN past AS timestamptz CHECK (VALUE < clock_timestamp());
    CREATE TABLE users (id bigserial PRIMARY KEY, token uuid DEFAULT uuid_generate_v4(), email citext UNIQUE, tags hstore,
        state status DEFAULT 'new', name text CHECK (length(name) < 99), updated_at timestamp);
    CREATE INDEX ON users USING gin (name gin_trgm_ops);
    CREATE INDEX ON users (lower(name));
    CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY, user_id bigint REFERENCES users ON DELETE CASCADE,
        tenant text, updated_at timestamp);
    CREATE TABLE audit (entry jsonb);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$
        DECLARE
            reset boolean := false;
            comment text;
            listen int;
        BEGIN
            IF (TG_OP = 'UPDATE') THEN NEW.updated_at = now(); ELSIF (reset) THEN comment := 'LISTEN x; SET a.b = 1';
            END IF;
            SELECT CASE WHEN reset THEN comment ELSE comment || 'x' END INTO comment;
            INSERT INTO audit (entry) VALUES (to_jsonb(NEW));
            UPDATE audit SET entry = entry WHERE entry::text LIKE 'a\\_%' ESCAPE '\\';
            PERFORM pg_notify('changes', comment), pg_advisory_xact_lock(1), set_config('app.' || 'x', '1', true);
            RETURN NEW;
        END$$;
    CREATE TRIGGER t BEFORE INSERT OR UPDATE ON users FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE TRIGGER t BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION moddatetime(updated_at);
    CREATE FUNCTION tenant() RETURNS text STABLE LANGUAGE sql AS $$SELECT current_setting('app.tenant', true)$$;
    ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
    CREATE POLICY p ON orders USING (tenant IS NOT DISTINCT FROM tenant());
    CREATE VIEW active AS SELECT * FROM users;
    CREATE VIEW lucky AS SELECT random();
    CREATE VIEW claimed AS SELECT * FROM users FOR SHARE;
    CREATE FUNCTION undeclared() RETURNS int LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION mislabelled() RETURNS int STABLE LANGUAGE sql AS 'SELECT undeclared()';
    CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
    CREATE FOREIGN TABLE remote (line text) SERVER files OPTIONS (filename '/dev/null');
    CREATE TABLE jobs (id int);
    CREATE TRIGGER t AFTER INSERT ON jobs EXECUTE FUNCTION on_event();
    CREATE FUNCTION orders() RETURNS int LANGUAGE sql AS 'SELECT grab(1)';";

const READS: &[&str] = &[
    "SELECT 1",
    "SELECT \"users\".* FROM \"users\" WHERE \"users\".\"email\" = 'a' AND (id IN (1, 2)) ORDER BY (name) LIMIT (1)",
    "SELECT u.name, count(*) FILTER (WHERE o.id > 0), rank() OVER (ORDER BY u.name) FROM active u
        LEFT JOIN orders o ON (o.user_id = u.id) GROUP BY ROLLUP (u.name)",
    "WITH RECURSIVE a(n) AS (VALUES (1)), b(n, m) AS NOT MATERIALIZED (SELECT 1, 2) SELECT * FROM a, b",
    "SELECT * FROM unnest(ARRAY[1]) WITH ORDINALITY x(a, b), (SELECT 1) y(c), jobs z(d), json_to_record('{}') AS r(e int)",
    "SELECT CAST(1 AS numeric(3, 1)), now()::timestamptz(3), 'a'::character varying(9), coalesce(nullif(1, 2), 3)",
    "SELECT extract(year FROM now()), substring('abc' FROM 2 FOR 1), trim(both FROM ' a'), 1 = ANY ('{1}'), ROW(1)",
    "SELECT tags -> 'a', name % 'b', similarity(name, 'c'), unaccent(name), digest(name, 'sha1'), tenant() FROM users",
    "(TABLE jobs) UNION (SELECT 1) EXCEPT ALL (SELECT 2); VALUES (1)",
    // Rails
    "SELECT a.attname, format_type(a.atttypid, a.atttypmod), pg_get_expr(d.adbin, d.adrelid), c.collname,
        col_description(a.attrelid, a.attnum) AS comment FROM pg_attribute a
        LEFT JOIN pg_attrdef d ON a.attrelid = d.adrelid AND a.attnum = d.adnum
        LEFT JOIN pg_collation c ON a.attcollation = c.oid WHERE a.attrelid = '\"users\"'::regclass",
    // psql
    "SELECT n.nspname as \"Schema\", pg_catalog.pg_get_userbyid(c.relowner) FROM pg_catalog.pg_class c
        LEFT JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
        WHERE c.relname OPERATOR(pg_catalog.~) '^(users)$' COLLATE pg_catalog.default AND pg_catalog.pg_table_is_visible(c.oid)",
];

const OTHERS: &[&str] = &[
    "INSERT INTO users(email, name) VALUES ('a', crypt('x', gen_salt('md5'))) ON CONFLICT (email) DO UPDATE SET name = 'b'
        RETURNING (id)",
    "INSERT INTO orders(user_id) SELECT id FROM users",
    "UPDATE active SET (name, state) = ('c', DEFAULT); UPDATE orders SET tenant = NULL",
    "WITH gone AS (DELETE FROM users RETURNING *) SELECT * FROM gone",
    "BEGIN; SET LOCAL ROLE tenant; SELECT set_config('request.jwt', '{}', true); SAVEPOINT s; RELEASE s; COMMIT",
    "SELECT * FROM jobs FOR NO KEY UPDATE SKIP LOCKED",
    "SELECT * FROM jobs FOR KEY SHARE",
    "SELECT pg_try_advisory_xact_lock(1)",
    "SELECT gen_random_uuid(), clock_timestamp()",
    "SELECT txid_current()",
    "SELECT pg_backend_pid()",
    "SELECT undeclared()",
    "SELECT mislabelled()",
    "TABLE lucky",
    "TABLE claimed",
    "TABLE remote",
    "SHOW work_mem",
    "NOTIFY jobs",
    "EXPLAIN (COSTS OFF) SELECT 1",
    "COPY audit (entry) TO STDOUT (FORMAT csv, FORCE_QUOTE (entry))",
    "TRUNCATE audit",
    "SELECT 1; DELETE FROM audit",
    "DO $$DECLARE temp int; BEGIN WHILE (false) LOOP ASSERT (true); END LOOP; SELECT 1 INTO temp FROM users; END$$",
    // pgjdbc
    "SELECT (information_schema._pg_expandarray(i.indkey)).n, current_schemas(true) FROM pg_catalog.pg_index i,
        generate_series(1, array_upper(current_schemas(false), 1)) as s(r)",
];

#[test]
fn everyday_traffic() {
    let rig = Rig::new(&format!("{GRAB}{SCHEMA}"));
    rig.assert_ordinary(READS);
    rig.assert_ordinary(OTHERS);
    for text in READS.iter().chain(&["SELECT name FROM users WHERE id = $1"]) {
        let hints = rig.hints(text);
        assert_eq!((hints.effects, hints.details), (Effects::empty(), None), "{text}");
    }
    for text in OTHERS {
        let effects = rig.hints(text).effects;
        assert!(effects.contains(Effects::IMPURE) && !effects.contains(Effects::WAIT), "{text} has {effects:?}");
    }
}

#[test]
fn functions_that_the_snapshot_lacks_are_unknown() {
    let rig = Rig::new("");
    for text in [
        "SELECT fresh(1)",
        "SELECT 1, s.fresh() AS x",
        "SELECT DISTINCT ON (a) fresh(a) FROM t",
        "SELECT * FROM t JOIN fresh(a) AS f(b) ON true",
        "SELECT * FROM fresh() AS (a int)",
        "INSERT INTO t(a) VALUES (\"Fresh\"(1))",
        "CALL fresh()",
        "PREPARE p AS UPDATE t SET a = fresh()",
        "CREATE TEMP TABLE x AS SELECT fresh()",
        "DO $$BEGIN PERFORM fresh(); END$$",
    ] {
        assert!(rig.hints(text).effects.contains(Effects::UNKNOWN | Effects::IMPURE), "{text}");
    }
    for text in
        ["INSERT INTO fresh(a) VALUES (1)", "COPY fresh(a) FROM STDIN", "EXECUTE p(1)", "PREPARE p(int) AS SELECT 1"]
    {
        assert!(!rig.hints(text).effects.contains(Effects::UNKNOWN), "{text}");
    }
}

#[test]
fn a_users_function_of_the_same_name_makes_a_lock_call_uncertain() {
    let is_plain = |rig: &Rig, text| rig.hints(text).details.unwrap().lock.unwrap().plain;
    let rig = Rig::new(
        "CREATE FUNCTION public.pg_advisory_lock(text) RETURNS void LANGUAGE sql AS '';
        CREATE FUNCTION public.abs(text) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT 1';",
    );
    assert!(is_plain(&rig, "SELECT pg_try_advisory_lock(('x' || substr(md5('job'), 1, 16))::bit(64)::bigint)"));
    assert!(is_plain(&rig, "SELECT pg_try_advisory_lock(hashtext($1))"));
    assert!(!is_plain(&rig, "SELECT pg_advisory_lock('7')"));
    assert!(!is_plain(&rig, "SELECT pg_try_advisory_lock(abs('7'))"));
    assert!(!is_plain(&rig, "SELECT pg_try_advisory_lock(pg_backend_pid())"));
}
