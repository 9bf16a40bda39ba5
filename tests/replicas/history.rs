//! Writers and readers on two instances of pgpin, while replay is paused and replicas are killed. Each read is checked
//! against the commits that had been acknowledged when it was sent.
//!
//! `PGPIN_SEED` chooses the faults and the clients' turns, and `PGPIN_READS` how many reads replicas must answer.

use std::env;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use crate::scene::{self, SERVER};
use crate::support::message::{extended, parse, query, run, sync};
use crate::support::{Client, Cluster, Login, Pgpin};

/// Each counts up in a row of its own: one through each instance, and one on a direct connection.
const WRITERS: usize = 3;
const READERS: usize = 4;
/// The run goes on until each kind of fault has happened so often.
const ROUNDS_OF_FAULTS: u64 = 2;

#[derive(Default)]
struct Record {
    /// By writer, the highest value whose commit has been acknowledged or seen by a read.
    known: [AtomicU64; WRITERS],
    reads: AtomicU64,
    on_replicas: AtomicU64,
    is_over: AtomicBool,
}

/// Ends the run when its thread does, so that a failure stops the others.
struct Ender<'a>(&'a Record);

impl Drop for Ender<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect("a number"))
}

#[test]
fn no_read_is_stale() {
    let (seed, wanted) = (setting("PGPIN_SEED", 1), setting("PGPIN_READS", 1000));
    let primary = scene::primary();
    // No replica can serve until an asynchronous commit has been flushed.
    scene::configure(&primary, "wal_writer_delay", "20ms");
    let mut replicas = ["first", "second"].map(|name| scene::standby(&primary, name));
    let schema =
        format!("CREATE TABLE counters AS SELECT id, 0::int8 AS value FROM generate_series(0, {WRITERS} - 1) id");
    let builder = scene::builder(replicas.iter().map(|it| it.port)).schema(&schema).top("convoys = 'forced'");
    let world = builder.clone().start_on(&primary);
    let other = Pgpin::toml(&builder.top("threads = 2").config(&world.db.name, primary.port));
    let logins = [world.login(), other.login(&world.db.name), world.db.login()];

    let (record, mut rng, mut rounds) = (&Record::default(), Rng::with_seed(seed), 0);
    thread::scope(|scope| {
        for (writer, login) in logins.iter().enumerate() {
            let rng = rng.fork();
            scope.spawn(move || write(record, writer, login.connect(), rng));
        }
        for reader in 0..READERS {
            let (login, rng) = (&logins[reader % 2], rng.fork());
            scope.spawn(move || read(record, login, rng));
        }
        let _ender = Ender(record);
        while !record.is_over.load(SeqCst) && (rounds < ROUNDS_OF_FAULTS || record.on_replicas.load(SeqCst) < wanted) {
            disturb(&mut replicas, &mut rng);
            rounds += 1;
            println!("round {rounds}: {:?} reads, {:?} on replicas", record.reads, record.on_replicas);
            assert!(rounds < 50 + wanted / 100, "replicas hardly answer");
        }
    });
    let (reads, on_replicas) = (record.reads.load(SeqCst), record.on_replicas.load(SeqCst));
    let writes: u64 = record.known.iter().map(|known| known.load(SeqCst)).sum();
    println!(
        "seed {seed}: {reads} reads, {on_replicas} of them on replicas, {writes} writes, {rounds} rounds of faults"
    );
}

/// Pauses one replica, then the other as well, and kills one.
fn disturb(replicas: &mut [Cluster; 2], rng: &mut Rng) {
    let first = rng.usize(..2);
    let mut pause = |millis| thread::sleep(Duration::from_millis(rng.u64(millis)));
    for call in ["pause", "resume"] {
        for replica in [first, 1 - first] {
            pause(50..300);
            replicas[replica].admin().sql(format!("SELECT pg_wal_replay_{call}()"));
        }
    }
    pause(300..900);
    replicas[first].crash();
    pause(0..200);
    replicas[first].restart();
    pause(300..900);
}

fn write(record: &Record, writer: usize, mut client: Client, mut rng: Rng) {
    let _ender = Ender(record);
    for value in (1..).take_while(|_| !record.is_over.load(SeqCst)) {
        let update = format!("UPDATE counters SET value = {value} WHERE id = {writer}");
        let statements = match rng.u8(..30) {
            0 => vec![format!("BEGIN; SET LOCAL synchronous_commit = off; {update}; COMMIT")],
            1..12 => vec!["BEGIN".into(), update, "COMMIT".into()],
            _ => vec![update],
        };
        statements.iter().for_each(|sql| drop(client.sql(sql)));
        record.known[writer].fetch_max(value, SeqCst);
        thread::sleep(Duration::from_millis(rng.u64(..30)));
    }
}

fn read(record: &Record, login: &Login, mut rng: Rng) {
    let (_ender, mut client) = (Ender(record), login.connect());
    let sql = format!("SELECT value, {SERVER} FROM counters ORDER BY id");
    client.ask(&[parse("read", &sql), sync()]).ok();
    let requests = [vec![query(&sql)], vec![extended(&sql, &[]), sync()], vec![run("read", &[]), sync()]];
    while !record.is_over.load(SeqCst) {
        let known = record.known.each_ref().map(|known| known.load(SeqCst));
        let rows = client.ask(&requests[rng.usize(..requests.len())]).ok().rows();
        assert_eq!(rows.len(), WRITERS);
        for (writer, row) in rows.iter().enumerate() {
            let value = row[0].parse().unwrap();
            assert!(value >= known[writer], "{} showed {value} of writer {writer}, after {}", row[1], known[writer]);
            // A standby can replay a commit just before the primary shows it, so only the primary's word binds later reads.
            if row[1] == "primary" {
                record.known[writer].fetch_max(value, SeqCst);
            }
        }
        record.reads.fetch_add(1, SeqCst);
        record.on_replicas.fetch_add(u64::from(rows[0][1] != "primary"), SeqCst);
        if rows[0][1] == "primary" {
            // Otherwise the times with no fit replica would take most of the processor.
            thread::sleep(Duration::from_millis(1));
        }
    }
}
