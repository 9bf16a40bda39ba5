use pgpin::config::Timeout::{self, *};

use crate::{DATABASE, assert_refused, ini, toml};

fn millis(text: &str, timeout: Timeout) -> Option<u128> {
    let config = toml(&format!("[timeouts]\n{text}{DATABASE}")).unwrap();
    config.route("app", "app").unwrap().timeouts.get(timeout).map(|limit| limit.value.as_millis())
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let timeouts = toml(DATABASE).unwrap().global_timeouts();
    let chain: Vec<_> = timeouts.chain().into_iter().map(|(timeout, limit)| (timeout, limit.value.as_secs())).collect();
    let expected = [
        (Connect, 10),
        (Outage, 10),
        (Login, 15),
        (Queue, 30),
        (IdleBlocker, 30),
        (Lease, 30),
        (ServerIdle, 240),
        (ServerLifetime, 3600),
    ];
    assert_eq!(chain, expected);
    assert!(Timeout::ALL.iter().enumerate().all(|(index, &timeout)| timeout as usize == index));
}

#[test]
fn the_user_wins_over_the_database_over_the_global() {
    let config = toml(
        "[timeouts]\nqueue = '1s'\nlock = '1.5s'\nstatement = '1m'\n\
         [databases.app]\nurl = 'postgres://role:password@db'\ntimeouts = { queue = '2s', lock = '2s' }\n\
         [users.jobs]\npassword = 'x'\n[users.jobs.timeouts]\nqueue = '3s'\nstatement = 'off'",
    )
    .unwrap();
    let route = config.route("app", "jobs").unwrap();
    assert_eq!(route.timeouts.get(Queue).unwrap().to_string(), "3s ([users.jobs.timeouts] at pgpin.toml:11)");
    assert_eq!(route.timeouts.get(Lock).unwrap().to_string(), "2s ([databases.app.timeouts] at pgpin.toml:7)");
    assert_eq!((route.timeouts.get(Statement), route.timeouts.is_written(Statement)), (None, true));
    assert_eq!(route.pool.timeouts.get(Queue).unwrap().value.as_secs(), 2, "the pool's are the forced role's");
    assert_eq!(config.global_timeouts().get(Lock).unwrap().value.as_millis(), 1500);
}

#[test]
fn written_values_in_the_wrong_order_are_refused() {
    for (smaller, larger) in [
        ("lock", "statement"),
        ("statement", "transaction"),
        ("lock", "transaction"),
        ("queue", "app_deadline"),
        ("statement", "app_deadline"),
        ("outage", "queue"),
        ("idle_blocker", "idle_in_transaction"),
        ("server_idle", "server_lifetime"),
        ("app_pool_lifetime", "client_idle"),
    ] {
        let text = |limit| format!("[timeouts]\n{smaller} = '5s'\n{larger} = '{limit}'{DATABASE}");
        let parts = [&format!("{smaller} = 5s ([timeouts] at pgpin.toml:2)"), &format!("raise {larger} above 5s")[..]];
        assert_refused(toml(&text("5s")), &parts);
        toml(&text("5001ms")).unwrap();
    }
    let sum = "[timeouts]\nqueue = '5s'\nstatement = '6s'\napp_deadline = '10s'";
    assert_refused(toml(&format!("{sum}{DATABASE}")), &["queue + statement below 10s", "above 11s"]);
}

#[test]
fn a_contradiction_between_layers_is_found() {
    let text = format!("[users.jobs.timeouts]\nlock = '1m'{DATABASE}[databases.app.timeouts]\nstatement = '5s'");
    assert_refused(toml(&text), &["[users.jobs.timeouts]", "[databases.app.timeouts]"]);
}

#[test]
fn a_default_gives_way() {
    assert_eq!(millis("idle_in_transaction = '10s'", IdleBlocker), Some(5_000));
    assert_eq!(millis("server_lifetime = '1m'", ServerIdle), Some(30_000));
    assert_eq!(millis("server_idle = '2h'", ServerLifetime), Some(4 * 3_600_000));
    assert_eq!(millis("statement = '6s'\napp_deadline = '10s'", Queue), Some(2_000));
    assert_eq!(millis("statement = '6s'\napp_deadline = '10s'", Outage), Some(1_000));
    assert_eq!(millis("outage = '1m'", Queue), Some(120_000));
    assert_eq!(millis("idle_in_transaction = '10m'", IdleBlocker), Some(30_000));
}

#[test]
fn an_order_that_pgbouncer_accepts_is_only_noted() {
    let config = ini("[pgbouncer]\nserver_lifetime = 2\nserver_idle_timeout = 60").unwrap();
    assert!(config.notes[0].contains("must be smaller than server_lifetime"), "{:?}", config.notes);
    assert_refused(
        ini("[pgbouncer]\nquery_timeout = 2\ntimeouts.lock = 3s"),
        &["lock", "query_timeout at pgbouncer.ini:2"],
    );
}
