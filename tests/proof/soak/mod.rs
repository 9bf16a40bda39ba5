//! Mixed load, churn, reloads and faults, during which pgpin's memory, descriptors and backends must stay flat.

mod visitor;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use nix::sys::signal::Signal;

use self::visitor::{Diary, SCHEMA};
use crate::observer::Observer;
use crate::running::Running;
use crate::setting;
use crate::support::link::Fault;
use crate::support::{Cluster, Link, Login, Pgpin, World, eventually_eq};

const VISITORS: usize = 40;
/// Reloads alternate between these.
const POOL_SIZES: [usize; 2] = [12, 8];
/// In a shorter run, the bounded caches are still filling.
const LONG_ENOUGH_TO_JUDGE_MEMORY: Duration = Duration::from_secs(600);

struct Sample {
    memory_kib: u64,
    descriptors: u64,
    backends: u64,
}

#[test]
fn resources_stay_flat() {
    let (seed, length) = (setting("PGPIN_SEED", 1), Duration::from_secs(setting("PGPIN_SOAK_SECONDS", 6)));
    let mut cluster = Cluster::builder().conf("autovacuum = on\nlog_min_messages = fatal").start();
    let database = cluster.database();
    database.connect().sql(SCHEMA);
    let link = Link::to(cluster.port);
    let pgpin = Pgpin::toml(&config(&database.name, &link, 0));
    let (login, mut observer) =
        (pgpin.login(&database.name), Observer::new(&Login::superuser(cluster.port, "postgres")));
    pgpin.console().sql("SHOW POOLS");
    let idle_descriptors = descriptors(&pgpin);

    let (running, mut random) = (Running::new(), Rng::with_seed(seed));
    let (mut samples, mut events) = (Vec::new(), BTreeMap::new());
    let diary = thread::scope(|scope| {
        let curtain = running.until_dropped();
        let (login, running) = (&login, &running);
        let visit = |(number, random)| scope.spawn(move || visitor::visit(login, number, random, running));
        let visitors: Vec<_> = (0..VISITORS).map(|number| (number, random.fork())).map(visit).collect();
        let (began, tick) = (Instant::now(), (length / 30).min(Duration::from_secs(1)));
        for turn in (1..).take_while(|_| began.elapsed() < length) {
            thread::sleep(tick);
            let backends = observer.backends();
            let memory_kib = pgpin.process.memory_kib("VmRSS");
            samples.push(Sample { memory_kib, descriptors: descriptors(&pgpin), backends: backends.len() as u64 });
            let event = match (turn % 300, turn % 10, random.choice(backends)) {
                (15, _, _) => {
                    cluster.restart();
                    "restarts of Postgres"
                }
                (_, 1 | 6, _) => {
                    pgpin.write("pgpin.toml", &config(&database.name, &link, turn));
                    pgpin.signal(Signal::SIGHUP);
                    "reloads"
                }
                (_, 2 | 7, Some((pid, _))) => {
                    observer.rows(&format!("SELECT pg_terminate_backend({pid})"));
                    "killed backends"
                }
                (_, 3 | 8, Some((_, port))) => {
                    link.break_flow(port, if random.bool() { Fault::Cut } else { Fault::Forget });
                    "broken flows"
                }
                _ => {
                    pgpin.console().query(random.choice(["SHOW LOCKS", "SHOW CLIENTS", "SHOW STATS"]).unwrap()).ok();
                    assert_eq!(crate::audit_findings(&pgpin), 0.0, "audit findings");
                    "looks at the console and the metrics"
                }
            };
            *events.entry(event).or_insert(0) += 1;
        }
        drop(curtain);
        visitors.into_iter().map(|visitor| visitor.join().unwrap()).reduce(Diary::merge).unwrap()
    });

    println!("{length:?} with seed {seed}: {events:?}\ndone {:?}\nerrors {:?}", diary.done, diary.errors);
    judge(&samples, length);
    assert_eq!(diary.complaints, [""; 0]);
    assert!(diary.done.values().sum::<u64>() > diary.errors.values().sum(), "most of the work failed");
    // With no client left, `server_idle` closes the backends, and the control connection follows.
    eventually_eq("backends", 0, || observer.backends().len());
    eventually_eq("descriptors beyond those at the start", 0, || descriptors(&pgpin).saturating_sub(idle_descriptors));
    crate::assert_clean_record(&pgpin);
}

/// Each `version` has another pool size, and a user and a database that no other has.
fn config(database: &str, link: &Link, version: usize) -> String {
    let url = format!("postgres://127.0.0.1:{}", link.port);
    let builder = World::builder(POOL_SIZES[version % 2]).top("threads = 2").top("audit_interval = '1s'");
    let timeouts = [("lease", "3s"), ("queue", "5s"), ("lock", "5s"), ("server_idle", "2s"), ("server_lifetime", "1m")];
    let builder = timeouts.into_iter().fold(builder, |builder, (name, value)| builder.timeout(name, value));
    let tables = format!(
        "[users.user{version}]\npassword = 'of {version}'\n[databases.database{version}]\nurl = '{url}/{database}'\n\
         [databases.'*']\nurl = '{url}'"
    );
    builder.tables(&tables).config(database, link.port)
}

fn descriptors(pgpin: &Pgpin) -> u64 {
    fs::read_dir(format!("/proc/{}/fd", pgpin.process.pid())).unwrap().count() as u64
}

/// Prints the median of each sixth of the run, and compares the last with the third.
fn judge(samples: &[Sample], length: Duration) {
    let medians = |name: &str, column: fn(&Sample) -> u64| {
        let median = |part: &[Sample]| {
            let mut values: Vec<_> = part.iter().map(column).collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        let medians: Vec<_> = samples.chunks(samples.len().div_ceil(6)).map(median).collect();
        println!("{name}: {medians:?}, at most {}", samples.iter().map(column).max().unwrap());
        medians
    };
    let memory = medians("resident KiB", |sample| sample.memory_kib);
    let descriptors = medians("descriptors", |sample| sample.descriptors);
    let backends = medians("backends", |sample| sample.backends);

    // A visitor may have two sockets. A forgotten flow's backend stays until it is found out.
    let most_backends = POOL_SIZES[0] as u64 + 4;
    assert!(backends.iter().all(|count| *count <= most_backends), "backends");
    assert!(descriptors.iter().all(|count| *count <= 2 * VISITORS as u64 + most_backends + 30), "descriptors");
    if length >= LONG_ENOUGH_TO_JUDGE_MEMORY {
        assert!(memory[5] <= memory[2] + memory[2] / 10, "memory grew by more than a tenth");
    }
}
