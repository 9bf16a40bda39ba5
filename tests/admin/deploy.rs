//! The files in deploy/ agree with the binary.

use std::fs;
use std::time::Duration;

use pgpin::config::{Config, Overrides, Source};

use crate::support::{Scratch, World};

fn read(name: &str) -> String {
    fs::read_to_string(format!("{}/deploy/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn seconds_after(text: &str, key: &str) -> Duration {
    let digits = text.split_once(key).map_or("0", |(_, rest)| rest.split_whitespace().next().unwrap());
    Duration::from_secs(digits.parse().unwrap())
}

#[test]
fn the_manifests_configurations_load_and_their_grace_fits_the_drain() {
    for name in ["kubernetes/deployment.yaml", "kubernetes/sidecar.yaml"] {
        let (manifest, dir) = (read(name), Scratch::new());
        let toml = manifest.split_once("pgpin.toml: |").unwrap().1.split_once("\n---").unwrap().0;
        dir.write("password", "secret");
        let file = dir.write("pgpin.toml", toml.replace("/etc/pgpin/", ""));
        let config = Config::load(Source::Toml(file), Overrides::default()).unwrap();
        let needed = seconds_after(&manifest, "sleep: { seconds:") + config.drain + Duration::from_secs(10);
        assert!(seconds_after(&manifest, "terminationGracePeriodSeconds:") >= needed, "{name}");
        assert!(manifest.contains(&format!("containerPort: {}", config.http_listen.unwrap().port())), "{name}");
        assert!(manifest.contains(concat!("image: pgpin:", env!("CARGO_PKG_VERSION"))), "{name}");
    }
    assert!(seconds_after(&read("pgpin.service"), "TimeoutStopSec=") > Config::default().drain);
}

#[test]
fn the_alerts_use_metrics_that_exist() {
    let world = World::new(1);
    world.connect().sql("SELECT 1");
    let (alerts, (_, metrics)) = (read("alerts.yml"), world.pgpin().http_get("/metrics"));
    let words = alerts.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("pgpin_")).collect();
    assert!(names.len() > 10);
    for name in names {
        assert!(metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
    }
}
