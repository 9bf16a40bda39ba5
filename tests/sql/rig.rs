//! A database with its snapshot, and a comparison of hints with what really happens on a direct connection.

use std::collections::BTreeSet;
use std::sync::Arc;

use pgpin::auth::keys::Credential;
use pgpin::config::{Config, Overrides, Source};
use pgpin::sql::{Catalog, Dialect, Effects, Hints, analyze};
use pgpin::upstream::{CatalogWatch, Connection, Refresh, Upstreams};
use tokio::runtime::Runtime;

use crate::support::{Client, Cluster, Database};

/// What a session can be seen to hold.
const VISIBLE: [(Effects, &str); 5] = [
    (Effects::LOCK, "SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"),
    (Effects::LISTEN, "SELECT FROM pg_listening_channels()"),
    (
        Effects::TEMP,
        "SELECT FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema()",
    ),
    (Effects::CURSOR, "SELECT FROM pg_cursors WHERE is_holdable"),
    (Effects::PREPARE, "SELECT FROM pg_prepared_statements"),
];

/// The effects that cost a question to Postgres, or a pin.
pub const SUSPECT: Effects = Effects::LOCK
    .union(Effects::UNLOCK)
    .union(Effects::SET)
    .union(Effects::SET_ANY)
    .union(Effects::SET_COMPUTED)
    .union(Effects::RESET)
    .union(Effects::LISTEN)
    .union(Effects::TEMP)
    .union(Effects::CURSOR)
    .union(Effects::PREPARE)
    .union(Effects::DDL)
    .union(Effects::OPAQUE)
    .union(Effects::UNKNOWN);

/// Takes a lock when it is called, and claims to be fit for any expression.
pub const GRAB: &str = "
    CREATE FUNCTION grab(k int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$BEGIN PERFORM pg_advisory_lock_shared(7); RETURN k; END$$;
    CREATE FUNCTION on_event() RETURNS trigger LANGUAGE plpgsql
        AS $$BEGIN PERFORM grab(1); RETURN coalesce(NEW, OLD); END$$;";

pub struct Rig {
    pub watch: CatalogWatch,
    pub connection: Connection,
    pub runtime: Runtime,
    pub database: Database,
}

impl Rig {
    /// The superuser runs `schema`. The snapshot is loaded by an ordinary role, which owns nothing in it.
    pub fn new(schema: &str) -> Self {
        Self::on(Cluster::shared().database(), schema)
    }

    pub fn on(database: Database, schema: impl AsRef<[u8]>) -> Self {
        let mut admin = database.admin();
        admin.sql("SET client_encoding = UTF8; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO app");
        admin.sql("ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO app; ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO app");
        admin.sql(schema);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let connection = connect(&runtime, &database.url(), &database.name);
        let mut rig = Self { watch: CatalogWatch::default(), connection, runtime, database };
        rig.refresh();
        rig
    }

    pub fn refresh(&mut self) -> Refresh {
        self.runtime.block_on(self.watch.refresh(&mut self.connection)).unwrap()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.watch.current().clone()
    }

    pub fn hints(&self, text: &str) -> Hints {
        analyze(text.as_bytes(), Dialect::default(), &self.catalog())
    }

    /// Each statement really leaves `state` behind, and is suspected of all that it leaves.
    #[track_caller]
    pub fn assert_leave(&self, state: Effects, statements: &[&str]) {
        for text in statements {
            self.assert_leaves(&mut self.database.connect(), state, text.as_bytes());
        }
    }

    #[track_caller]
    pub fn assert_leaves(&self, client: &mut Client, state: Effects, text: &[u8]) -> Hints {
        let (hints, left) = self.run(client, text);
        assert!(left.contains(state), "{} left only {left:?}", text.escape_ascii());
        hints
    }

    /// Each statement leaves nothing behind, and costs no question.
    #[track_caller]
    pub fn assert_ordinary(&self, statements: &[&str]) {
        for text in statements {
            let (hints, _) = self.run(&mut self.database.connect(), text.as_bytes());
            assert_eq!(hints.effects & SUSPECT, Effects::empty(), "{text}");
        }
    }

    /// Runs `text`, checks that its hints cover what it left behind, and returns both.
    #[track_caller]
    pub fn run(&self, client: &mut Client, text: &[u8]) -> (Hints, Effects) {
        let shown = text.escape_ascii().to_string();
        let [client_encoding, server_encoding, standard] =
            ["client_encoding", "server_encoding", "standard_conforming_strings"]
                .map(|name| client.sql(format!("SHOW {name}")));
        let dialect = Dialect::new(client_encoding.as_bytes(), server_encoding.as_bytes(), standard == "on");
        let hints = analyze(text, dialect, &self.catalog());

        let before = settings(client);
        assert_eq!(client.query(text).error(), None, "{shown}");
        let mut left = Effects::empty();
        for (effect, probe) in VISIBLE {
            left.set(effect, client.sql(format!("SELECT EXISTS ({probe})")) == "t");
        }
        left.set(Effects::NEXTVAL, client.query("SELECT lastval()").error().is_none());
        assert!(hints.effects.contains(left), "{shown} left {left:?}, but has only {:?}", hints.effects);

        let named = hints.details.clone().unwrap_or_default().settings;
        for (name, _) in settings(client).difference(&before) {
            let is_named = hints.effects.contains(Effects::SET) && named.contains(&name.as_bytes().into());
            let unnamed = if name.contains('.') { Effects::SET_COMPUTED } else { Effects::SET_ANY };
            assert!(is_named || hints.effects.contains(unnamed), "{shown} set {name}, but has only {hints:?}");
            left |= Effects::SET;
        }
        (hints, left)
    }
}

pub fn connect(runtime: &Runtime, url: &str, database: &str) -> Connection {
    let config = Config::load(Source::named(url), Overrides::default()).unwrap();
    let pool = config.route(database, "app").unwrap().pool;
    runtime.block_on(Upstreams::new(runtime.handle().clone()).connect(&pool.url, &pool, Credential::None)).unwrap()
}

/// Custom settings cannot be listed, so the tests use just one.
fn settings(client: &mut Client) -> BTreeSet<(String, String)> {
    let reply = client.query(
        "SELECT lower(name), setting FROM pg_settings WHERE source = 'session' \
        UNION ALL SELECT 'role', current_setting('role') \
        UNION ALL SELECT 'app.x', coalesce(current_setting('app.x', true), '')",
    );
    reply.ok().rows().into_iter().map(|row| (row[0].clone(), row[1].clone())).collect()
}
