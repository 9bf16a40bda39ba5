//! The files in deploy/, and the manual, agree with the binary.

use std::fs;
use std::time::Duration;

use pgpin::config::Config;

use crate::support::{Pgpin, Scratch, World, free_port, output_of};

fn path(name: &str) -> String {
    format!("{}/deploy/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// Some metrics exist only where a replica is configured, even one that is down.
fn world_with_every_metric() -> World {
    World::builder(1).database(&format!("replicas = ['postgres://127.0.0.1:{}']", free_port())).start()
}

#[test]
fn the_unit_waits_for_the_drain() {
    let unit = read("pgpin.service");
    let seconds = unit.lines().find_map(|line| line.strip_prefix("TimeoutStopSec=")).unwrap();
    assert!(Duration::from_secs(seconds.parse().unwrap()) > Config::default().drain);
}

#[test]
fn the_package_listens_only_on_this_machine_and_asks_for_passwords() {
    let report = output_of(Pgpin::command().arg("check").arg(path("debian/pgpin.toml")));
    assert!(report.contains("Listens on 127.0.0.1:6432, /run/pgpin") && report.contains("Login: postgres"), "{report}");
}

#[test]
fn the_alerts_use_metrics_that_exist() {
    let world = world_with_every_metric();
    world.connect().sql("SELECT 1");
    let (alerts, (_, metrics)) = (read("alerts.yml"), world.pgpin().http_get("/metrics"));
    let words = alerts.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("pgpin_")).collect();
    assert!(names.len() > 10);
    for name in names {
        assert!(metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }
}

#[test]
fn the_examples_in_the_manual_are_valid_and_its_pages_name_every_metric_and_column() {
    let page = |name: &str| fs::read_to_string(format!("{}/docs/{name}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let examples = |name: &str| {
        let blocks = page(name)
            .split("```toml\n")
            .skip(1)
            .map(|rest| rest.split_once("```").unwrap().0.into())
            .collect::<Vec<String>>();
        blocks.concat()
    };
    let (dir, database) = (Scratch::new(), "[databases.app]\nurl = 'postgres://db.internal/app'");
    for text in [examples("guide"), examples("capacity"), examples("monitoring") + database] {
        let report = output_of(Pgpin::command().arg("check").arg(dir.write("pgpin.toml", text)));
        assert!(report.contains("pool size"), "{report}");
    }

    let world = world_with_every_metric();
    world.connect().sql("SELECT 1");
    let (monitoring, (_, metrics)) = (page("monitoring"), world.pgpin().http_get("/metrics"));
    for name in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE pgpin_")?.split(' ').next()) {
        assert!(monitoring.contains(&format!("`{}", name.trim_end_matches("_total"))), "{name}");
    }
    let (manual, mut console) = (page("console"), world.pgpin().console());
    for view in ["ACTIVITY", "QUERIES BY STATEMENT", "LOCKS", "CAPACITY", "HOSTS"] {
        for (column, _) in console.query(format!("SHOW {view}")).ok().columns() {
            assert!(manual.contains(&format!("`{column}`")), "{column} of SHOW {view}");
        }
    }
}
