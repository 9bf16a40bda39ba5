//! The container `pgpin` of a Deployment, run outside a cluster with the arguments, variables and files that it names.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use yaml_rust2::Yaml;

use crate::manifests::{Manifests, items, text};
use crate::support::{Pgpin, Scratch};

const MOUNT: &str = "/etc/pgpin";

pub struct Pod<'a> {
    spec: &'a Yaml,
    container: &'a Yaml,
    pub variables: BTreeMap<String, String>,
    /// Stands for [`MOUNT`].
    dir: Scratch,
}

impl<'a> Pod<'a> {
    pub fn of(manifests: &'a Manifests) -> Self {
        let spec = &manifests.only("Deployment")["spec"]["template"]["spec"];
        let mut containers = items(&spec["containers"]).iter().chain(items(&spec["initContainers"]));
        let container = containers.find(|container| text(&container["name"]) == "pgpin").unwrap();
        let mut pod = Self { spec, container, variables: BTreeMap::new(), dir: Scratch::new() };
        for variable in items(&container["env"]) {
            let reference = &variable["valueFrom"]["secretKeyRef"];
            let value = match variable["value"].as_str() {
                Some(value) => value.replace("$$", "$"),
                None => manifests.secret(text(&reference["name"]), text(&reference["key"])),
            };
            let name = text(&variable["name"]);
            assert_eq!(pod.variables.insert(name.to_owned(), pod.relocate(&value)), None, "{name} is set twice");
        }
        for mount in items(&container["volumeMounts"]) {
            assert_eq!(text(&mount["mountPath"]), MOUNT);
            let volume = items(&spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
            items(&volume["projected"]["sources"]).iter().for_each(|source| pod.project(manifests, &source["secret"]));
        }
        pod
    }

    fn project(&self, manifests: &Manifests, source: &Yaml) {
        let name = text(&source["name"]);
        let files: Vec<_> = match source["items"].as_vec() {
            Some(items) => items.iter().map(|item| (&item["key"], &item["path"])).collect(),
            None => manifests.named("Secret", name)["data"].as_hash().unwrap().keys().map(|key| (key, key)).collect(),
        };
        for (key, path) in files {
            fs::create_dir_all(self.dir.join(text(path)).parent().unwrap()).unwrap();
            self.dir.write(text(path), manifests.secret(name, text(key)));
        }
    }

    fn relocate(&self, value: &str) -> String {
        value.replace(MOUNT, self.dir.path().to_str().unwrap())
    }

    fn arguments(&self) -> impl Iterator<Item = String> {
        items(&self.container["args"]).iter().map(|argument| self.relocate(text(argument)))
    }

    /// What `pgpin check` prints. It must accept the configuration, and know every variable.
    #[track_caller]
    pub fn check(&self) -> String {
        let mut command = Pgpin::command();
        let output = command.arg("check").args(self.arguments()).env_clear().envs(&self.variables).output().unwrap();
        let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && !report.contains("has no effect"), "{report}");
        report
    }

    /// Starts it on free ports of loopback and with no peers, and sends it each of its probes.
    #[track_caller]
    pub fn start(&self) -> Pgpin {
        let launch = self.arguments().fold(Pgpin::launch(), |launch, argument| launch.arg(&argument));
        let variables = self.variables.iter().filter(|(name, _)| *name != "PGPIN_PEERS");
        let launch = variables.fold(launch, |launch, (name, value)| launch.env(name, value));
        let pgpin =
            launch.env("PGPIN_LISTEN", "127.0.0.1:{port}").env("PGPIN_HTTP_LISTEN", "127.0.0.1:{http_port}").start();

        let probes = ["startupProbe", "readinessProbe", "livenessProbe"].map(|probe| &self.container[probe]["httpGet"]);
        let probes: Vec<_> = probes.into_iter().filter(|probe| !probe.is_badvalue()).collect();
        assert_eq!(probes.len(), 2);
        for probe in probes {
            assert_eq!(self.variables["PGPIN_HTTP_LISTEN"], format!("0.0.0.0:{}", self.port(&probe["port"])));
            assert_eq!(pgpin.http_get(text(&probe["path"])).0, 200);
        }
        pgpin
    }

    /// The number of a port that is given by its name or its number.
    pub fn port(&self, port: &Yaml) -> i64 {
        let named = items(&self.container["ports"]).iter().find(|declared| declared["name"] == *port);
        named.map_or(port, |declared| &declared["containerPort"]).as_i64().unwrap()
    }

    pub fn image(&self) -> &str {
        text(&self.container["image"])
    }

    /// Whether the kubelet waits for the sleep in preStop and the drain, and then ten seconds for the backends to close.
    pub fn has_time_to_drain(&self) -> bool {
        let seconds = |node: &Yaml| Duration::from_secs(node.as_i64().unwrap_or(0).try_into().unwrap());
        let sleep = seconds(&self.container["lifecycle"]["preStop"]["sleep"]["seconds"]);
        let drain = humantime::parse_duration(&self.variables["PGPIN_DRAIN"]).unwrap();
        seconds(&self.spec["terminationGracePeriodSeconds"]) >= sleep + drain + Duration::from_secs(10)
    }
}
