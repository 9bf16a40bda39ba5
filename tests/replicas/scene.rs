//! A primary, its standbys, and pgpin in front of them.

use crate::support::message::query;
use crate::support::world::WorldBuilder;
use crate::support::{Client, Cluster, World, eventually, eventually_eq};

/// The name of the server that answers. It is a custom setting, which pgpin does not compare between servers.
pub const SERVER: &str = "nullif(current_setting('test.server', true), '')";
pub const ROWS: usize = 60_000;

pub struct Scene {
    pub world: World,
    pub replicas: Vec<Cluster>,
    pub primary: Cluster,
}

/// A server that answers to the name `primary`.
pub fn primary() -> Cluster {
    Cluster::builder()
        .conf("test.server = 'primary'\nmax_standby_streaming_delay = 0\nwal_keep_size = 256MB\nshared_buffers = 16MB\nfull_page_writes = on")
        .start()
}

/// A standby that answers to this name.
pub fn standby(of: &Cluster, name: &str) -> Cluster {
    let standby = of.standby();
    configure(&standby, "test.server", name);
    standby
}

/// Changes a server's own setting, and waits until a new session has the value.
pub fn configure(server: &Cluster, name: &str, value: &str) {
    server.admin().sql(format!("ALTER SYSTEM SET {name} = '{value}'"));
    server.admin().sql("SELECT pg_reload_conf()");
    eventually_eq("the new setting", value, || server.admin().sql(format!("SHOW {name}")));
}

/// A pool of three with these replicas. Counting the table `t` is heavy, and `gate` is there to be locked.
pub fn builder(ports: impl IntoIterator<Item = u16>) -> WorldBuilder {
    let urls: Vec<_> = ports.into_iter().map(|port| format!("postgres://127.0.0.1:{port}")).collect();
    World::builder(3)
        .schema(&format!("CREATE TABLE t AS SELECT generate_series(1, {ROWS}) AS id; CREATE TABLE gate ()"))
        .database(&format!("replicas = {urls:?}"))
}

/// The server that runs a heavy read, and the number of rows that it finds.
pub fn count(client: &mut Client) -> (String, usize) {
    let row = client.query(format!("SELECT {SERVER}, count(*) FROM t")).ok().rows().remove(0);
    (row[0].clone(), row[1].parse().unwrap())
}

/// Reads until this server answers. Every answer must be that many rows.
#[track_caller]
pub fn read_until_on(server: &str, client: &mut Client, rows: usize) {
    eventually_eq("the server that answers", server, || {
        let (server, found) = count(client);
        assert_eq!(found, rows, "rows on {server}");
        server
    });
}

/// Some heavy reads, which the primary must all answer with that many rows.
#[track_caller]
pub fn expect_only_primary(client: &mut Client, rows: usize) {
    (0..20).for_each(|_| assert_eq!(count(client), ("primary".into(), rows)));
}

/// How many sessions of a server wait for a lock.
pub fn blocked_on(server: &Cluster) -> usize {
    server.admin().sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'").parse().unwrap()
}

impl Scene {
    /// With one standby, named `replica`.
    pub fn new() -> Self {
        Self::with(&["replica"], |builder| builder)
    }

    pub fn with(names: &[&str], adjust: impl FnOnce(WorldBuilder) -> WorldBuilder) -> Self {
        let primary = primary();
        let replicas: Vec<_> = names.iter().map(|name| standby(&primary, name)).collect();
        let world = adjust(builder(replicas.iter().map(|replica| replica.port))).start_on(&primary);
        Self { world, replicas, primary }
    }

    /// A client whose last read the first standby has answered.
    pub fn reader(&self) -> Client {
        let mut client = self.world.connect();
        read_until_on("replica", &mut client, ROWS);
        client
    }

    pub fn pause_replay(&self) {
        let mut admin = self.replicas[0].admin();
        admin.sql("SELECT pg_wal_replay_pause()");
        eventually_eq("the replay", "paused", || admin.sql("SELECT pg_get_wal_replay_pause_state()"));
    }

    pub fn resume_replay(&self) {
        self.replicas[0].admin().sql("SELECT pg_wal_replay_resume()");
    }

    /// Leaves a read of the client's waiting for a lock on the first standby, until the result commits.
    pub fn block_on_replica(&self, client: &mut Client) -> Client {
        let read = format!("SELECT {SERVER} FROM t, (SELECT count(*) FROM gate) g GROUP BY g.count");
        eventually_eq("the server that answers", "replica", || client.sql(&read));
        let mut locker = self.world.db.connect();
        locker.sql("BEGIN; LOCK gate");
        // A commit flushes the lock's record.
        self.world.observe("CREATE TABLE flushed ()");
        let locks = "SELECT count(*) > 0 FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND granted";
        self.replicas
            .iter()
            .for_each(|standby| eventually_eq("the standby's lock", "t", || standby.admin().sql(locks)));
        eventually("a read that waits on the standby", || {
            client.send(&[query(&read)]);
            eventually("a read that waits", || {
                self.replicas.iter().chain([&self.primary]).any(|it| blocked_on(it) == 1)
            });
            let is_there = blocked_on(&self.replicas[0]) == 1;
            if !is_there {
                client.cancel();
                assert_eq!(client.reply().outcome(), "57014");
            }
            is_there
        });
        locker
    }
}
