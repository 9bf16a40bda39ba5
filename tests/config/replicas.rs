use std::time::Duration;

use pgpin::config::{Config, Error, PoolConfig, SslMode};

use crate::{assert_refused, toml};

fn with(url: &str, lines: &str) -> Result<Config, Error> {
    toml(&format!("[databases.app]\nurl = '{url}'\n{lines}\n[users.app]\npassword = 'x'"))
}

fn replicas(url: &str, lines: &str) -> Vec<PoolConfig> {
    with(url, lines).unwrap().route("app", "app").unwrap().pool.of_replicas().collect()
}

#[test]
fn what_a_replica_leaves_out_comes_from_the_url() {
    let lines =
        "replicas = ['postgres://a', 'host=b,c port=7,8 password=own']\nreplica_staleness = '2s'\npassword = 'shared'";
    let replicas = replicas("postgres://owner@db:6543/real?sslmode=require&target_session_attrs=primary", lines);
    let shown = replicas.iter().map(|it| format!("{} {}", it.url, it.url.password.as_ref().unwrap().expose()));
    let expected =
        ["postgres://owner@a:6543/real shared", "postgres://owner@b:7/real own", "postgres://owner@c:8/real own"];
    assert_eq!(shown.collect::<Vec<_>>(), expected);
    for replica in replicas {
        assert_eq!((replica.url.tls.mode, replica.url.target_session_attrs), (SslMode::Require, Default::default()));
        assert_eq!(replica.replica_staleness, Duration::from_secs(2));
    }
}

#[test]
fn a_replica_guards_the_password_as_the_url_does_whatever_its_sslmode() {
    let url = "postgres://db?sslmode=verify-full&channel_binding=require&require_auth=scram-sha-256";
    let lines = "replicas = ['host=a sslmode=require', 'host=b channel_binding=prefer require_auth=md5']";
    let primary = with(url, "").unwrap().route("app", "app").unwrap().pool.url;
    let is_alike = |it: &PoolConfig| {
        [it.url.channel_binding == primary.channel_binding, it.url.require_auth == primary.require_auth]
    };
    assert_eq!(replicas(url, lines).iter().map(is_alike).collect::<Vec<_>>(), [[true; 2], [false; 2]]);
}

#[test]
fn replicas_can_be_one_string_as_in_a_variable() {
    let replicas = replicas("postgres://db", "replicas = 'postgres://a, postgres://:5433'");
    let shown: Vec<_> = replicas.iter().map(|replica| replica.url.to_string()).collect();
    assert_eq!(shown, ["postgres://a:5432/app", "postgres://db:5433/app"]);
}

#[test]
fn a_replica_that_could_give_other_answers_is_refused() {
    for (url, replica, message) in [
        ("postgres://app@db/app", "postgres://reader:hunter2@a", "leave the user out"),
        ("postgres://db/app", "postgres://a/other", "leave the database out"),
        ("postgres://db/app", "postgres://:hunter2@a", "url names no user"),
        ("postgres://db/app", "postgres://a,a", "a:5432 is listed twice"),
        ("postgres://db/app", "postgres://", "needs a host"),
        ("postgres://db,db2/app?load_balance_hosts=random", "postgres://a", "one primary"),
    ] {
        assert_refused(with(url, &format!("replicas = ['{replica}']")), &[":3", "replicas", message]);
    }
}

#[test]
fn a_replicas_password_is_not_shown() {
    let config = with("postgres://app@db/app", "replicas = ['postgres://app:hunter2@a']").unwrap();
    let shown = format!("{config:?} {:?}", config.origins());
    assert!(shown.contains("databases.app.replicas") && !shown.contains("hunter2"), "{shown}");
}
