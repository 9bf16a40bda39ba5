//! Random programs run on direct connections and through a tiny pool, and every reply is compared.

mod bystanders;
mod commons;
mod direct;
mod ear;
mod generate;
mod oracle;
mod program;
mod shrink;
mod subject;
mod vocabulary;

use std::time::{Duration, Instant};
use std::{env, thread};

use self::oracle::Oracle;
use self::program::Program;
use self::subject::{Difference, KNOWN_REFUSAL, Subject};
use crate::setting;
use crate::support::{Cluster, Login, PASSWORD, PATIENCE, PgBouncer, Pgpin};

const POOL_SIZES: [usize; 3] = [1, 2, 3];
/// How long a reply may take while a program is being shrunk. A wrong guess costs only a worse example.
const HASTE: Duration = Duration::from_millis(400);
const TIME_TO_SHRINK: Duration = Duration::from_secs(20);

#[test]
fn on_one_thread() {
    compare_with_pgpin(0, "pinned_pool_size = 0\nthreads = 1", false);
}

#[test]
fn on_two_threads_with_few_statements_cached() {
    compare_with_pgpin(1, "pinned_pool_size = 0\nthreads = 2\n[limits]\nstatements_per_backend = 3", false);
}

#[test]
fn among_readers_with_convoys_forced() {
    compare_with_pgpin(2, "pinned_pool_size = 0\nthreads = 1\nconvoys = 'forced'", true);
}

#[test]
fn with_pins_outside_the_pool() {
    compare_with_pgpin(3, "threads = 1", false);
}

/// Forcing convoys also makes every proven read count as heavy.
#[test]
fn with_a_replica() {
    let primary = Cluster::builder().conf("max_prepared_transactions = 20\nwal_keep_size = 256MB").start();
    let settings = "pinned_pool_size = 0\nthreads = 2\nconvoys = 'forced'";
    compare_on(&primary, Some(&primary.standby()), 2, settings, true);
}

/// Shows that the comparison can fail, and that shrinking gets somewhere.
#[test]
fn pgbouncer_is_found_out() {
    let (cluster, vocabulary) = (Cluster::shared(), vocabulary::themes());
    let database = cluster.database();
    let poolers = POOL_SIZES.map(|size| PgBouncer::start(cluster.port, "transaction", size, ""));
    let pools = poolers.iter().map(|pooler| pooler.login(&database.name)).collect();
    let mut pair = Pair { oracle: Oracle::new(cluster.database()), subject: Subject::new(database, pools) };
    pair.subject.set_patience(HASTE);
    let plain = |program: Program| Program { startups: vec![0; program.startups.len()], ..program };
    let mut programs = (0..200).map(|seed| plain(generate::program(seed, &vocabulary, false)));
    let found = programs.find_map(|program| Some((pair.compare(&program).err()?, program)));
    let (difference, program) = found.expect("a difference");
    let (_, shrunk) = pair.shrink(&program, difference);
    assert!(shrunk.steps.len() < program.steps.len(), "{shrunk}");
}

/// `variant` gives each test programs of its own.
fn compare_with_pgpin(variant: u64, settings: &str, bystanders: bool) {
    compare_on(Cluster::shared(), None, variant, settings, bystanders);
}

fn compare_on(cluster: &Cluster, standby: Option<&Cluster>, variant: u64, settings: &str, bystanders: bool) {
    let (first, count) = (setting("PGPIN_SEED", 1), setting("PGPIN_PROGRAMS", 400));
    let (database, vocabulary) = (cluster.database(), vocabulary::themes());
    let replicas = Vec::from_iter(standby.map(|standby| format!("postgres://127.0.0.1:{}", standby.port)));
    let url = format!("postgres://127.0.0.1:{}/{}", cluster.port, database.name);
    let pools = POOL_SIZES
        .map(|size| format!("[databases.pool{size}]\nurl = '{url}'\nreplicas = {replicas:?}\npool_size = {size}\n"))
        .concat();
    let users = ["app", "postgres"].map(|user| format!("[users.{user}]\npassword = '{PASSWORD}'\n")).concat();
    let listen = "listen = ['127.0.0.1:{port}']\nhttp_listen = '127.0.0.1:{http_port}'";
    let pgpin =
        env::var_os("PGPIN_DIRECT").is_none().then(|| Pgpin::toml(&format!("{listen}\n{settings}\n{pools}{users}")));
    let login =
        |size| pgpin.as_ref().map_or_else(|| database.login(), |one| Login::new(one.port, &format!("pool{size}")));
    let pools = POOL_SIZES.map(login).into();
    let mut pair = Pair { oracle: Oracle::new(cluster.database()), subject: Subject::new(database, pools) };

    let (began, mut steps, mut replies, mut refusals, mut findings) = (Instant::now(), 0, 0, 0, 0);
    for seed in first..first + count {
        let program = generate::program(seed << 2 | variant, &vocabulary, bystanders);
        let program = Program { has_allowance: !settings.contains("pinned_pool_size = 0"), ..program };
        let _witness = Witness(seed, &program);
        let transcript = pair.oracle.run(&program);
        if seed > first && (seed - first).is_multiple_of(1000) {
            println!(
                "variant {variant}: {} programs, {steps} steps, {replies} replies, {refusals} refusals",
                seed - first
            );
        }
        steps += transcript.outcomes.len();
        replies += transcript.outcomes.iter().map(|outcome| outcome.replies.len()).sum::<usize>();
        let Err(difference) = pair.subject.compare(&transcript) else { continue };
        if difference.kind == KNOWN_REFUSAL {
            refusals += 1;
            continue;
        }
        let (difference, program) = pair.shrink(&transcript.program, difference);
        println!("\nPGPIN_SEED={seed} differs:\n{program}{difference}\n");
        findings += 1;
        assert!(findings < setting("PGPIN_FINDINGS", 1), "pgpin differs from a direct connection");
    }
    println!("{count} programs from seed {first}: {steps} steps, {replies} replies, {:.0?}", began.elapsed());
    println!("{refusals} of them ended early in a known refusal");
    assert_eq!(findings, 0, "pgpin differs from a direct connection");
    if let Some(pgpin) = &pgpin {
        let (seen, moved) = pair.subject.sightings;
        println!("a client's backend was another than the last at {moved} of {seen} sightings");
        // A few programs, run to find one difference again, need not be typical.
        assert!(count < 100 || moved * 10 >= seen.max(1), "clients hardly changed backends");
        assert!(count < 100 || refusals * 10 <= count, "too many programs ended early");
        if standby.is_some() {
            let reads = pgpin.metric("pgpin_replica_reads_total", "");
            println!("the replica answered {reads} reads");
            assert!(count < 100 || reads * 8.0 >= count as f64, "the replica hardly answered");
        }
        crate::assert_clean_record(pgpin);
    }
}

/// Names the program that was running if the rig itself panics, as it does when a program crashes Postgres.
struct Witness<'a>(u64, &'a Program);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = Cluster::shared().log();
            let crash: Vec<_> = log.lines().skip_while(|line| !line.contains("terminated by signal")).take(2).collect();
            println!("PGPIN_SEED={} was running, before shrinking:\n{}{}", self.0, self.1, crash.join("\n"));
        }
    }
}

struct Pair {
    oracle: Oracle,
    subject: Subject,
}

impl Pair {
    fn compare(&mut self, program: &Program) -> Result<(), Difference> {
        self.subject.compare(&self.oracle.run(program))
    }

    /// The program itself comes back if its difference depends on a race, or on what earlier programs left behind.
    fn shrink(&mut self, program: &Program, difference: Difference) -> (Difference, Program) {
        let (deadline, mut smallest) = (Instant::now() + TIME_TO_SHRINK, (difference, program.clone()));
        self.oracle.reconnect();
        self.subject.set_patience(HASTE);
        shrink::shrink(program.clone(), |candidate| {
            if Instant::now() > deadline {
                return false;
            }
            let transcript = self.oracle.run(candidate);
            let same = self.subject.compare(&transcript).err().filter(|difference| difference.kind == smallest.0.kind);
            same.map(|difference| smallest = (difference, transcript.program)).is_some()
        });
        self.subject.set_patience(PATIENCE);
        smallest
    }
}
