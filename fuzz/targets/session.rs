//! The session core, in the simulation that tests/model runs from seeds.

#![no_main]

#[path = "../../tests/model/sim/mod.rs"]
pub mod sim;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| drop(sim::simulate(choices)));
