//! Runs the same load through pgpin, Postgres itself and other poolers, in turns, and prints the medians.

#[path = "../../tests/support/mod.rs"]
pub mod support;

mod connection;
mod contender;
mod drivers;
mod load;
mod reports;
mod stage;
mod workloads;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use self::contender::{Contender, Kind};
use self::load::Figures;
use self::stage::Stage;
use self::workloads::{Traffic, Workload};

#[derive(Parser)]
#[command(name = "cargo bench --")]
struct Options {
    /// Runs only the workloads whose names begin with one of these.
    workloads: Vec<String>,
    /// A binary named pgbouncer, odyssey, pg_doorman or pgpin to compare with. May be repeated.
    #[arg(short, long = "peer", default_value = "/usr/sbin/pgbouncer")]
    peers: Vec<PathBuf>,
    /// Leaves out the runs with no pooler.
    #[arg(long)]
    no_direct: bool,
    /// How long each run is measured.
    #[arg(short, long, default_value = "3", value_parser = parse_seconds)]
    seconds: Duration,
    /// How many turns each contender has.
    #[arg(short, long, default_value = "3")]
    rounds: std::num::NonZeroUsize,
    /// Describes the workloads and runs none.
    #[arg(long)]
    list: bool,
    /// Passed by `cargo bench`, and not by `cargo test --benches`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            eprintln!("{reason}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<(), String> {
    let workloads = choose(&options.workloads)?;
    if options.list || !options.bench {
        workloads.iter().for_each(|workload| println!("{:16} {}", workload.name, workload.about));
        return Ok(());
    }
    let mut contenders = vec![Contender::pgpin()];
    for peer in &options.peers {
        contenders.push(Contender::peer(peer)?);
    }
    contenders.extend((!options.no_direct).then(Contender::direct));

    println!("{:28} {:>9} {:>9} {:>9} {:>11} {:>9}", "", "units/s", "p50 ms", "p99 ms", "CPU us/unit", "peak MiB");
    let (mut medians, mut pgpin_failed) = (BTreeMap::new(), false);
    for workload in &workloads {
        let present = contenders.iter().enumerate().filter(|(_, one)| match one.kind {
            Kind::Direct => workload.direct,
            Kind::Pgpin => true,
            _ => workload.peers,
        });
        let mut turns: Vec<_> = present.map(|(index, contender)| (index, contender, Vec::new())).collect();
        let stage = Stage::set(workload);
        for _ in 0..options.rounds.get() {
            for (_, contender, runs) in &mut turns {
                // The rig panics if a pooler does not start, which need not end the others' turns.
                let run = catch_unwind(AssertUnwindSafe(|| stage.measure(contender, options.seconds)));
                runs.push(run.unwrap_or_else(|_| Err("see the message above".to_owned())));
            }
        }
        for (index, contender, runs) in turns {
            print!("{:16} {:11} ", workload.name, contender.kind.name());
            let failures: Vec<_> = runs.iter().filter_map(|run| run.as_ref().err().cloned()).collect();
            let runs: Vec<_> = runs.into_iter().flatten().collect();
            if !runs.is_empty() {
                let median = Figures::median(&runs);
                let smaller = workload.ten_times.and_then(|name| medians.get(&(name, index)));
                print!("{}", row(workload, contender, &median, smaller));
                medians.insert((workload.name, index), median);
            }
            if let Some(reason) = failures.first() {
                print!("   {} of {} runs failed: {reason}", failures.len(), options.rounds);
                pgpin_failed |= contender.kind == Kind::Pgpin;
            }
            println!();
        }
    }
    if pgpin_failed { Err("pgpin failed a workload".to_owned()) } else { Ok(()) }
}

fn choose(prefixes: &[String]) -> Result<Vec<Workload>, String> {
    let mut workloads = workloads::all();
    if let Some(unknown) = prefixes.iter().find(|prefix| !workloads.iter().any(|one| one.name.starts_with(*prefix))) {
        return Err(format!("no workload begins with {unknown:?}: see --list"));
    }
    workloads.retain(|one| prefixes.is_empty() || prefixes.iter().any(|prefix| one.name.starts_with(prefix)));
    Ok(workloads)
}

/// `smaller` is the same contender's result at a tenth of the size.
fn row(workload: &Workload, contender: &Contender, figures: &Figures, smaller: Option<&Figures>) -> String {
    let Figures { rate, p50_ms, p99_ms, cpu_us, memory_kib, offload } = figures;
    if matches!(workload.traffic, Traffic::Idle) {
        return format!("{memory_kib:9.2} KiB a client");
    }
    let mut row = format!("{rate:9.0} {p50_ms:9.3} {p99_ms:9.3}");
    if contender.kind != Kind::Direct || matches!(workload.traffic, Traffic::Fanout) {
        row += &format!(" {cpu_us:11.1} {:9.1}", memory_kib / 1024.0);
        if let Some(smaller) = smaller {
            let (cpu, memory) = (cpu_us / smaller.cpu_us, memory_kib / smaller.memory_kib);
            row += &format!("   at ten times the size: CPU x{cpu:.1}, memory x{memory:.1}");
        }
    }
    if matches!(workload.traffic, Traffic::Reports) {
        row += &format!(
            "   {:.1}% of the time on the replica, {:+.3} ms a heavy read",
            offload.share * 100.0,
            offload.added_ms
        );
    }
    row
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| *seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("not a positive number".to_owned())
}
