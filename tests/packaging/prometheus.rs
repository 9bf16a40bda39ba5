//! A real Prometheus that scrapes one pgpin and evaluates deploy/alerts.yml, with its waits cut short.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use nix::sys::signal::Signal;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::in_checkout;
use crate::support::{PATIENCE, Pgpin, Process, Scratch, eventually, free_port, holds_within};

pub struct Prometheus {
    port: u16,
    _process: Process,
    _dir: Scratch,
}

impl Prometheus {
    /// Returns once the counters of the pools that exist have been scraped, so that a later rise shows.
    pub fn scraping(pgpin: &Pgpin) -> Self {
        let (port, dir) = (free_port(), Scratch::new());
        let rules = fs::read_to_string(in_checkout("deploy/alerts.yml")).unwrap();
        let rules = rules.lines().filter(|line| !line.trim_start().starts_with("for:")).collect::<Vec<_>>().join("\n");
        dir.write("alerts.yml", rules.replace("idle_lock_seconds > 900", "idle_lock_seconds > 1"));
        let config = format!(
            "global: {{ scrape_interval: 1s, evaluation_interval: 500ms }}\nrule_files: [alerts.yml]\n\
             scrape_configs: [{{ job_name: pgpin, static_configs: [{{ targets: ['127.0.0.1:{}'] }}] }}]",
            pgpin.http_port
        );
        dir.write("prometheus.yml", config);
        let mut command = Command::new("prometheus");
        command.current_dir(dir.path()).args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let mut process = Process::spawn(&mut command, &dir.join("log"), Signal::SIGKILL);
        process.wait_for_port(port);
        let this = Self { port, _process: process, _dir: dir };
        eventually("Prometheus to be ready", || this.get("/-/ready").0 == "200");
        this.expect_series("count_over_time(pgpin_logins_total[1m]) > 1");
        this
    }

    /// The status and the body.
    fn get(&self, path: &str) -> (String, String) {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().to_owned(), body.to_owned())
    }

    #[track_caller]
    fn data(&self, path: &str) -> Value {
        let (status, body) = self.get(&format!("/api/v1/{path}"));
        assert_eq!(status, "200", "{body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }

    /// Waits until a query has a value that is a number, and returns the labels of such series.
    #[track_caller]
    pub fn expect_series(&self, query: &str) -> Vec<Value> {
        let (path, mut found) = (format!("query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC)), Vec::new());
        // Prometheus takes up its targets only after five seconds.
        let has_value = holds_within(PATIENCE * 2, || {
            let data = self.data(&path);
            let numbers = data["result"].as_array().unwrap().iter().filter(|series| series["value"][1] != "NaN");
            found = numbers.map(|series| series["metric"].clone()).collect();
            !found.is_empty()
        });
        assert!(has_value, "no value for {query}");
        found
    }

    /// Waits until an alert fires, with a summary in which every label has been filled in.
    #[track_caller]
    pub fn expect_alert(&self, name: &str) {
        self.expect_series(&format!("max_over_time(ALERTS{{alertname='{name}', alertstate='firing'}}[1m])"));
        for alert in self.data("alerts")["alerts"].as_array().unwrap() {
            let summary = alert["annotations"]["summary"].as_str().unwrap();
            assert!(summary.split(' ').all(|word| !word.is_empty() && !word.starts_with('<')), "{summary}");
        }
    }

    /// The alerts that fire now. A loaded machine can miss a scrape, keep a client waiting or leave a replica behind,
    /// so those are left out.
    pub fn incidents(&self) -> BTreeSet<String> {
        let data = self.data("alerts");
        let names = data["alerts"].as_array().unwrap().iter().filter_map(|alert| alert["labels"]["alertname"].as_str());
        names
            .filter(|name| !["PgpinDown", "PgpinQueueIsSlow", "PgpinReplicaIsNotServing"].contains(name))
            .map(str::to_owned)
            .collect()
    }
}
