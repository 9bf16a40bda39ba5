//! The console, the HTTP port, the doctor and the files in deploy/, against the real binary and a real Postgres.

#[path = "../support/mod.rs"]
pub mod support;

#[path = "../upstream/namespace.rs"]
pub mod namespace;

#[path = "../replicas/scene.rs"]
#[expect(dead_code, reason = "the tests of replicas use the rest")]
mod scene;

mod browser;
mod commands;
mod compatibility;
mod deploy;
mod doctor;
mod holders;
mod http;
mod incidents;
mod page;
mod protocol;
mod queries;
mod replicas;

use std::collections::BTreeMap;

use support::{Client, World};

type Record = BTreeMap<String, String>;

#[track_caller]
fn show(console: &mut Client, view: &str) -> Vec<Record> {
    console.query(format!("SHOW {view}")).ok().records()
}

/// The one row of a view that has this value in this column.
#[track_caller]
fn row(console: &mut Client, view: &str, column: &str, value: &str) -> Record {
    let all = show(console, view);
    let found: Vec<_> = all.iter().filter(|row| row[column] == value).collect();
    assert_eq!(found.len(), 1, "rows of SHOW {view} with {column} = {value}: {all:#?}");
    found[0].clone()
}

fn cells<'a, const N: usize>(row: &'a Record, columns: [&str; N]) -> [&'a str; N] {
    columns.map(|column| row[column].as_str())
}

/// A client of pgpin with this `application_name`.
#[track_caller]
fn named(world: &World, application: &str) -> Client {
    world.login().param("application_name", application).connect()
}
