//! Ordinary traffic costs no question to Postgres.

use crate::support::message::*;
use crate::support::world::WorldBuilder;
use crate::support::{Client, World};

const EXTENSIONS: &str = r#"CREATE EXTENSION pgcrypto; CREATE EXTENSION citext; CREATE EXTENSION hstore;
    CREATE EXTENSION pg_trgm; CREATE EXTENSION "uuid-ossp"; CREATE EXTENSION ltree"#;

const SCHEMA: &str = "
    CREATE TABLE users (id serial PRIMARY KEY, email citext, tags hstore, token uuid DEFAULT uuid_generate_v4(),
        age int CHECK (abs(age) < 200), updated_at timestamptz DEFAULT now());
    CREATE TABLE posts (id int GENERATED ALWAYS AS IDENTITY, author int REFERENCES users ON DELETE CASCADE, body jsonb);
    CREATE TABLE history (what text);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.updated_at := now(); RETURN NEW; END$$;
    CREATE TRIGGER touch BEFORE UPDATE ON users FOR EACH ROW EXECUTE FUNCTION touch();
    CREATE FUNCTION record() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
        IF (TG_OP = 'UPDATE') THEN UPDATE history SET what = lower(TG_OP); RAISE DEBUG 'set %', 1; END IF;
        INSERT INTO history (what) VALUES (TG_OP); PERFORM pg_notify('changes', TG_OP); RETURN NULL; END$$;
    CREATE TRIGGER record AFTER INSERT OR UPDATE ON posts FOR EACH ROW EXECUTE FUNCTION record();
    CREATE FUNCTION adults() RETURNS SETOF users LANGUAGE sql STABLE SET search_path = public AS 'SELECT * FROM users WHERE age >= 18';
    CREATE FUNCTION enter(v text) RETURNS text LANGUAGE sql AS $$SELECT set_config('app.tenant', v, true)$$;
    CREATE VIEW authors AS SELECT u.id, count(*) FROM users u JOIN posts p ON p.author = u.id GROUP BY 1;
    ALTER TABLE history ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY mine ON history USING (current_setting('app.tenant', true) IS DISTINCT FROM 'nobody');
    CREATE FUNCTION take() RETURNS boolean LANGUAGE sql AS 'SELECT pg_try_advisory_lock(7) AND pg_advisory_unlock(7)';
    INSERT INTO users (email) VALUES ('first@example.com')";

/// A pool of one, on which a second client takes the backend after every statement, so that no question stays owed.
struct Meter {
    world: World,
    client: Client,
    rival: Client,
}

impl Meter {
    fn new(world: WorldBuilder) -> Self {
        let world = world.superuser_schema(EXTENSIONS).schema(SCHEMA).start();
        Self { client: world.connect(), rival: world.connect(), world }
    }

    /// The fewest questions in a few tries: on a loaded machine a look at the catalog can be late, which costs some.
    fn cost(&mut self, messages: &[Vec<u8>]) -> u64 {
        let mut least = u64::MAX;
        for _ in 0..5 {
            self.rival.sql("SELECT 1");
            let before = self.world.counter("questions");
            for message in messages {
                self.client.ask(std::slice::from_ref(message)).ok();
            }
            self.rival.sql("SELECT 1");
            least = least.min(self.world.counter("questions") - before);
            if least == 0 {
                break;
            }
        }
        least
    }

    fn expect_free(&mut self, statements: &[&str]) {
        let costly: Vec<_> = statements
            .iter()
            .filter(|sql| self.cost(&[query(sql)]) + self.cost(&[[extended(sql, &[]), sync()].concat()]) > 0)
            .collect();
        assert!(costly.is_empty(), "these cost a question: {costly:#?}");
    }
}

#[test]
fn plain_reads_and_writes_cost_nothing() {
    Meter::new(World::builder(1)).expect_free(&[
        "SELECT * FROM users u WHERE u.id IN (1, 2) AND EXISTS (SELECT 1 FROM posts) ORDER BY 1 LIMIT (5)",
        "INSERT INTO users(email, age) VALUES ('a@example.com', 30) ON CONFLICT (id) DO UPDATE SET age = 1 RETURNING id",
        "UPDATE users SET (age, tags) = (31, 'a=>1') WHERE id = 1",
        "INSERT INTO posts (author, body) VALUES (1, '{}')",
        "UPDATE posts SET body = jsonb_set(body, '{a}', '1')",
        "DELETE FROM users WHERE id > 1",
        "SELECT * FROM users FOR UPDATE SKIP LOCKED",
        "WITH RECURSIVE r(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM r WHERE n < 3) SELECT * FROM r AS alias(m)",
        "SELECT count(*) FILTER (WHERE true) OVER (PARTITION BY id), CAST(1 AS numeric(5, 2)), 'a'::varchar(3) FROM authors",
        "SELECT * FROM adults(), history",
        "COPY users TO STDOUT",
        "SELECT 'pg_advisory_lock(7); SET ROLE x' AS listen, 1 AS temp /* set_config('a.b', '', false) */",
        "NOTIFY changes",
        "SHOW work_mem",
    ]);
}

#[test]
fn built_in_and_common_extension_functions_cost_nothing() {
    Meter::new(World::builder(1)).expect_free(&[
        "SELECT now(), random(), gen_random_uuid(), md5('a'), coalesce(NULL, 1), nullif(1, 2), greatest(1, 2)",
        "SELECT extract(year FROM now()), substring('abc' FROM 2), trim(' a'), position('a' IN 'a'), ROW(1), ARRAY(SELECT 1)",
        "SELECT to_tsvector('a') @@ plainto_tsquery('a'), current_setting('work_mem'), pg_backend_pid(), txid_current()",
        "SELECT digest('a', 'sha256'), crypt('a', gen_salt('md5')), uuid_generate_v4(), similarity('a', 'b'), 'a' % 'b'",
        "SELECT hstore('a', 'b') -> 'a', 'A'::citext = 'a', nlevel('a.b'::ltree)",
        "SELECT c.relname, format_type(a.atttypid, a.atttypmod) FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid LIMIT 1",
        "SELECT table_name FROM information_schema.tables LIMIT 1",
    ]);
}

#[test]
fn what_ends_with_the_transaction_costs_nothing() {
    let mut meter = Meter::new(World::builder(1));
    meter.expect_free(&[
        "SELECT set_config('app.tenant', '42', true), set_config('role', 'tenant', TRUE)",
        "SELECT set_config(name, 'x', true) FROM (VALUES ('request.a'), ('request.b')) v (name)",
        "SELECT enter('42')",
        "SELECT pg_advisory_xact_lock(7), pg_try_advisory_xact_lock(8)",
    ]);
    let bound = [
        extended("SELECT set_config($1, $2, true), set_config($1, $2, $3)", &["request.jwt.claims", "{}", "t"]),
        sync(),
    ];
    let transaction =
        ["BEGIN", "SET LOCAL statement_timeout = '9s'", "SET LOCAL ROLE tenant", "SET CONSTRAINTS ALL DEFERRED"];
    assert_eq!(meter.cost(&[&transaction.map(query)[..], &[bound.concat(), query("COMMIT")]].concat()), 0);
}

#[test]
fn a_plain_lock_and_its_unlock_cost_nothing() {
    let mut meter = Meter::new(World::builder(1));
    meter.world.observe("SELECT pg_advisory_lock(8)");
    let bound = |sql| [extended(sql, &["7"]), sync()].concat();
    assert_eq!(
        meter.cost(&[query("SELECT pg_advisory_lock(7)"), query("SELECT 1"), query("SELECT pg_advisory_unlock(7)")]),
        0
    );
    assert_eq!(meter.cost(&[bound("SELECT pg_try_advisory_lock($1)"), bound("SELECT pg_advisory_unlock($1)")]), 0);
    assert_eq!(meter.cost(&[query("SELECT pg_try_advisory_lock(8)")]), 0);
}

#[test]
fn suspects_cost_one_question_and_only_when_another_client_comes() {
    let mut meter = Meter::new(World::builder(1));
    assert_eq!(meter.cost(&[query("SELECT take()")]), 1);
    let sets = ["SET work_mem = '9MB'", "SET app.tenant = 1", "SELECT take()", "SET TIME ZONE 'UTC'"];
    assert_eq!(meter.cost(&sets.map(query)), 1);
    assert_eq!(meter.cost(&[query("SELECT 1")]), 0);
}

#[test]
fn traffic_is_free_again_after_ddl() {
    let mut meter = Meter::new(World::builder(1));
    meter.client.sql("CREATE FUNCTION fresh() RETURNS int RETURN 1; CREATE TABLE later (i int DEFAULT fresh())");
    crate::support::eventually("a new snapshot", || meter.cost(&[query("INSERT INTO later VALUES (fresh())")]) == 0);
}

#[test]
fn ask_always_asks_after_every_transaction() {
    let mut meter = Meter::new(World::builder(1).top("ask_always = true"));
    assert!(meter.cost(&[query("SELECT 1")]) >= 1);
}
