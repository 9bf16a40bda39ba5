//! The scheduler, the relay and the session core between random clients and a model of Postgres, in memory and on a virtual clock.
//!
//! | variable | effect |
//! |---|---|
//! | `MODEL_SEEDS` | the seeds to run, as `from..to` |

#[path = "../support/mod.rs"]
pub mod support;

mod sim;
#[path = "../../fuzz/targets/mod.rs"]
mod targets;

use std::fs;
use std::ops::Range;
use std::panic::catch_unwind;

use pgpin::config::Convoys;

use self::sim::{Coverage, Dice, Program, SCHEMA, convoys_form, simulate, summarize};
use self::support::Cluster;

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(chosen) = std::env::var("MODEL_SEEDS") else { return default };
    let (from, to) = chosen.split_once("..").expect("MODEL_SEEDS is from..to");
    from.parse().unwrap()..to.parse().unwrap()
}

fn choices(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; 2000];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn clients_see_what_a_connection_of_their_own_would_show() {
    let mut coverage = Coverage::new();
    let fails = |&seed: &u64| catch_unwind(|| simulate(&choices(seed))).map(|seen| coverage.extend(seen)).is_err();
    let failed: Vec<_> = seeds(0..1500).filter(fails).take(10).collect();
    assert_eq!(failed, [0; 0], "these seeds failed");
    if seeds(0..1500).count() >= 1500 {
        let wanted = ["allowance", "cancel", "convoy", "line", "lock scan", "outside", "rerun", "transfer"];
        assert_eq!(Vec::from_iter(coverage), wanted, "what the runs came to");
    }
}

#[test]
fn convoys_form_only_under_pressure_and_can_be_turned_off() {
    let cases = [(Convoys::On, 12), (Convoys::On, 1), (Convoys::Off, 12)];
    assert_eq!(cases.map(|(convoys, clients)| convoys_form(convoys, clients)), [true, false, false]);
}

#[test]
fn the_model_answers_as_postgres_does() {
    let database = Cluster::shared().database();
    database.connect().sql(SCHEMA);
    let version = Cluster::shared().version();
    for seed in seeds(0..300) {
        let program = Program::new(&mut Dice(&choices(seed)), 1);
        // The model is of Postgres 15.2 to 17. Earlier versions run `DISCARD ALL` in a pipeline, and in later ones a
        // Query does not end the transaction of an open batch.
        let differs = (version < 150_002 && program.mentions("DISCARD ALL"))
            || (version >= 180_000 && program.readies().is_none());
        // A real timeout could fire on a loaded machine.
        if differs || program.mentions("SET statement_timeout") {
            continue;
        }
        let login = program.startup.iter().fold(database.login(), |login, (name, value)| login.param(name, value));
        let mut client = login.connect();
        let (requests, goodbye) = program.bytes.split_at(program.bytes.len() - 5);
        client.send(&[requests.to_vec(), support::message::flush(), goodbye.to_vec()]);
        let mut real = Vec::new();
        while let Ok(message) = client.try_read() {
            real.extend(support::message::frame(message.tag, &message.body));
        }
        // Versions differ in their warnings, and in when they report a parameter.
        let essence =
            |bytes: &[u8]| summarize(bytes).into_iter().filter(|line| !line.starts_with(['N', 'S'])).collect();
        let (real, modelled): (Vec<_>, Vec<_>) = (essence(&real), essence(&program.replies));
        assert_eq!(modelled, real, "seed {seed}: {program}");
    }
}

/// Keeps the fuzz targets working between runs of the fuzzer. An input that it has found a fault with becomes a seed.
#[test]
fn each_fuzz_target_takes_its_seeds_whole_and_cut() {
    let seeds = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds");
    assert_eq!(fs::read_dir(seeds).unwrap().count(), targets::TARGETS.len());
    for (name, target) in targets::TARGETS {
        for path in fs::read_dir(format!("{seeds}/{name}")).unwrap().map(|entry| entry.unwrap().path()) {
            let bytes = fs::read(&path).unwrap();
            for len in (0..=bytes.len()).rev().step_by(bytes.len() / 16 + 1) {
                assert!(catch_unwind(|| target(&bytes[..len])).is_ok(), "{len} bytes of {}", path.display());
            }
        }
    }
}
