//! deploy/chart.

use std::fs;
use std::process::Command;

use yaml_rust2::Yaml;

use crate::in_checkout;
use crate::manifests::{Manifests, items, selects, text};
use crate::pod::Pod;
use crate::support::{Authority, Cluster, PASSWORD, Scratch};

const URL: &str = "database: { url: 'postgres://app:hunter2@127.0.0.1/app' }\n";

/// Sets every value that adds to an object.
const EVERYTHING: &str = "
database: { url: 'postgres://127.0.0.1/app' }
config: '[databases.app]'
image: { repository: example/pgpin, tag: '7' }
imagePullSecrets: [{ name: pull }]
settings: { pool_size: 40 }
secretFiles: [passwords]
tls: { existingSecret: certificate }
service: { type: LoadBalancer, port: 5432, annotations: { a: b } }
podDisruptionBudget: { maxUnavailable: 50% }
serviceMonitor: { enabled: true, labels: { release: prometheus } }
env: [{ name: A, value: b }]
serviceAccountName: account
priorityClassName: high
podAnnotations: { a: b }
podLabels: { a: b }
nodeSelector: { a: b }
tolerations: [{ operator: Exists }]
affinity: { podAntiAffinity: { requiredDuringSchedulingIgnoredDuringExecution: [{ topologyKey: zone }] } }
";

/// Runs a command of helm that reads only the chart, and returns its output or its error.
fn helm(arguments: &[&str], values: &str) -> Result<String, String> {
    let dir = Scratch::new();
    let mut helm = Command::new("helm");
    helm.args(arguments).arg(in_checkout("deploy/chart")).args(["--kube-version", "1.30.0", "--values"]);
    let output = helm.arg(dir.write("values.yaml", values)).output().expect("helm, which scripts/test installs");
    let (stdout, stderr) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
}

#[track_caller]
fn render(values: &str) -> Manifests {
    Manifests::parse(helm(&["template", "db"], values).unwrap())
}

fn with_certificate(manifests: Manifests, secret: &str, authority: &Authority) -> Manifests {
    let certificate = authority.server();
    let [cert, key] = [&certificate.cert_path, &certificate.key_path].map(|path| fs::read_to_string(path).unwrap());
    manifests.with_secret(secret, &[("tls.crt", &cert), ("tls.key", &key)])
}

#[test]
fn it_passes_the_linter_and_fits_the_schemas_of_kubernetes() {
    for (values, version) in [(URL, "1.30"), (EVERYTHING, "1.37")] {
        helm(&["lint", "--strict"], values).unwrap();
        render(values).validate(version);
    }
}

#[test]
fn it_has_the_version_of_the_program() {
    let chart = fs::read_to_string(in_checkout("deploy/chart/Chart.yaml")).unwrap();
    assert!(chart.contains(concat!("\nversion: ", env!("CARGO_PKG_VERSION"), "\n")));
    assert_eq!(Pod::of(&render(URL)).image(), concat!("pgpin:", env!("CARGO_PKG_VERSION")));
}

#[test]
fn the_manual_names_this_version_and_its_example_is_valid() {
    let manual = fs::read_to_string(in_checkout("docs/install.md")).unwrap();
    assert!(manual.contains(concat!("-t pgpin:", env!("CARGO_PKG_VERSION"), " ")));
    let values = manual.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
    let manifests = render(values).with_secret("app-passwords", &[("web", "a"), ("jobs", "b")]);
    let report = Pod::of(&with_certificate(manifests, "pgpin-tls", &Authority::new())).check();
    assert!(report.contains("listed users: 2") && report.contains("pool size 40"), "{report}");
}

#[test]
fn a_url_alone_serves() {
    let db = Cluster::shared().database();
    let own = render(&format!("database: {{ url: '{}' }}", db.url()));
    let existing = render("database: { existingSecret: db-app, existingSecretKey: uri }");
    for manifests in [own, existing.with_secret("db-app", &[("uri", &db.url())])] {
        let pod = Pod::of(&manifests);
        assert!(pod.check().contains("Listens on *:6432"));
        let pgpin = pod.start();
        assert_eq!(pgpin.connect(&db.name).sql("SELECT current_user"), "app");
        assert_eq!(pgpin.login(&db.name).password("wrong").refusal().code(), "28P01");
    }
}

#[test]
fn a_configuration_serves_with_its_secrets_and_a_certificate() {
    let (db, authority) = (Cluster::shared().database(), Authority::new());
    let values = format!(
        r#"
database: {{ url: 'postgres://127.0.0.1:{}/{}' }}
secretFiles: [passwords]
tls: {{ existingSecret: certificate }}
settings: {{ tls.mode: require }}
env: [{{ name: OTHER, valueFrom: {{ secretKeyRef: {{ name: passwords, key: app }} }} }}]
config: |
  [databases.shop]
  url_env = "DATABASE_URL"
  [users.app]
  password_file = "app"
  [users.other]
  password_env = "OTHER"
"#,
        db.port, db.name
    );
    let manifests =
        with_certificate(render(&values), "certificate", &authority).with_secret("passwords", &[("app", PASSWORD)]);
    let pod = Pod::of(&manifests);
    assert!(pod.check().contains("TLS: require"));
    let pgpin = pod.start();
    for user in ["app", "other"] {
        let mut client = pgpin.login("shop").user(user).tls(authority.client_config(None)).connect();
        assert_eq!(client.sql("SELECT current_user || ' ' || current_database()"), format!("{user} {}", db.name));
    }
    assert!(pgpin.login("shop").try_connect().is_err(), "a client without TLS got in");
}

#[test]
fn settings_of_every_type_reach_the_program() {
    let settings = "settings: { pool_size: 7, limits.clients: 2000000, log: { format: text, connections: true }, \
        admins: [app, other], login_notice: 'costs $$5: \"$(HOME)\"', threads: null }";
    let manifests = render(&format!("{URL}{settings}"));
    let pod = Pod::of(&manifests);
    assert!(pod.check().contains("pool size 7"));
    for (name, value) in [
        ("PGPIN_LIMITS_CLIENTS", "2000000"),
        ("PGPIN_LOG_FORMAT", "text"),
        ("PGPIN_LOG_CONNECTIONS", "true"),
        ("PGPIN_ADMINS", "app,other"),
        ("PGPIN_LOGIN_NOTICE", "costs $$5: \"$(HOME)\""),
    ] {
        assert_eq!(pod.variables[name], value);
    }
    assert!(!pod.variables.contains_key("PGPIN_THREADS"));
}

#[test]
fn the_grace_period_follows_the_drain() {
    for (values, drain) in [("", "30s"), ("drainSeconds: 600", "600s")] {
        let manifests = render(&format!("{URL}{values}"));
        let pod = Pod::of(&manifests);
        assert_eq!(pod.variables["PGPIN_DRAIN"], drain);
        assert!(pod.has_time_to_drain());
    }
}

#[test]
fn passwords_are_only_in_the_secret_and_a_new_one_restarts_the_pods() {
    for values in [URL, "config: 'password = \"hunter2\"'"] {
        let (old, new) = (render(values), render(&values.replace("hunter2", "hunter3")));
        assert!(!old.text.contains("hunter2"));
        assert_ne!(old.only("Deployment")["spec"]["template"], new.only("Deployment")["spec"]["template"]);
    }
}

#[test]
fn the_objects_find_each_other_under_any_release_name() {
    for release in ["pgpin", "db", &"x".repeat(53)] {
        let manifests = Manifests::parse(helm(&["template", release], EVERYTHING).unwrap())
            .with_secret("passwords", &[])
            .with_secret("certificate", &[("tls.crt", ""), ("tls.key", "")]);
        let (pod, deployment) = (Pod::of(&manifests), manifests.only("Deployment"));
        let template = &deployment["spec"]["template"];
        for object in [deployment, manifests.only("PodDisruptionBudget")] {
            assert!(selects(&object["spec"]["selector"]["matchLabels"], template));
        }
        let services = manifests.of_kind("Service");
        for service in &services {
            assert!(text(&service["metadata"]["name"]).len() <= 63 && selects(&service["spec"]["selector"], template));
            let target = pod.port(&service["spec"]["ports"][0]["targetPort"]);
            assert_eq!(pod.variables["PGPIN_LISTEN"], format!("*:{target}"));
        }

        let peers = manifests.named("Service", pod.variables["PGPIN_PEERS"].strip_suffix(":6432").unwrap());
        assert_eq!(peers["spec"]["clusterIP"], Yaml::String("None".to_owned()));
        let monitor = &manifests.only("ServiceMonitor")["spec"];
        let scraped = services.into_iter().filter(|service| selects(&monitor["selector"]["matchLabels"], service));
        assert_eq!(scraped.collect::<Vec<_>>(), [peers]);
        assert_eq!(text(&peers["metadata"]["labels"][text(&monitor["jobLabel"])]), "pgpin");
        let port = items(&peers["spec"]["ports"]).iter().find(|port| port["name"] == monitor["endpoints"][0]["port"]);
        assert_eq!(pod.variables["PGPIN_HTTP_LISTEN"], format!("0.0.0.0:{}", pod.port(&port.unwrap()["targetPort"])));
    }
}

#[test]
fn values_that_cannot_work_are_refused() {
    for (values, reason) in [
        (String::new(), "set database.url"),
        ("database: { url: a, existingSecret: b }".to_owned(), "not both"),
        (format!("{URL}replicaCount: 3"), "replicaCount"),
        (format!("{URL}drainSeconds: 30s"), "drainSeconds"),
        (format!("{URL}settings: {{ drain: 5m }}"), "settings.drain is set by the chart"),
        (format!("{URL}settings: {{ listen: [5432] }}"), "settings.listen is set by the chart"),
    ] {
        let error = helm(&["template", "db"], &values).unwrap_err();
        assert!(error.contains(reason), "{error}");
    }
}
