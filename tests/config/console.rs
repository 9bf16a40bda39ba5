use pgpin::config::{Config, PoolMode, SslMode, Timeout};

use crate::{DATABASE, assert_refused, ini, toml};

fn row(config: &Config, key: &str) -> (String, Option<String>, bool) {
    let setting = config.settings().into_iter().find(|setting| setting.key == key).unwrap();
    (setting.value, setting.default, setting.changeable)
}

#[test]
fn settings_are_listed_under_pgbouncers_names_and_units() {
    let config = toml(&format!("[limits]\nclients = 7\n[timeouts]\nqueue = '1500ms'{DATABASE}")).unwrap();
    assert_eq!(row(&config, "max_client_conn"), ("7".into(), Some("20000".into()), true));
    assert_eq!(row(&config, "query_wait_timeout"), ("1.5".into(), Some("30".into()), true));
    assert_eq!(row(&config, "listen_port"), ("6432".into(), Some("6432".into()), false));
    assert_eq!(row(&config, "max_user_connections").0, "0");
    assert_eq!(row(&ini("").unwrap(), "max_client_conn"), ("100".into(), Some("100".into()), true));
}

#[test]
fn setting_a_listed_value_changes_no_other() {
    let config = ini("[databases]\n* = host=db").unwrap();
    for setting in config.settings().into_iter().filter(|setting| setting.changeable) {
        assert_eq!(config.set(&setting.key, &setting.value).unwrap().settings(), config.settings(), "{}", setting.key);
    }
}

#[test]
fn set_takes_either_name_and_keeps_earlier_changes() {
    let config = ini("[databases]\napp = host=db\n[pgbouncer]\ntimeouts.queue = 9s").unwrap();
    let changes = [("POOL_MODE", "statement"), ("server_tls_sslmode", "require"), ("query_wait_timeout", "2")];
    let config = changes.iter().fold(config, |config, (key, value)| config.set(key, value).unwrap());
    let pool = config.set("pool_size", "3").unwrap().route("app", "app").unwrap().pool;
    assert_eq!((pool.mode, pool.url.tls.mode, pool.size), (PoolMode::Statement, SslMode::Require, 3));
    assert_eq!(pool.timeouts.get(Timeout::Queue).unwrap().to_string(), "2s (query_wait_timeout at the console's SET)");
}

#[test]
fn set_is_checked_as_a_file_is() {
    let config = toml(&format!("[timeouts]\nlock = '5s'{DATABASE}")).unwrap();
    assert_refused(config.set("listen_port", "1"), &["restart"]);
    assert_refused(config.set("reuse_port", "1"), &["restart"]);
    assert_refused(config.set("pool_size", "0"), &["from 1 to"]);
    assert_refused(config.set("pool_mod", "session"), &["nearest is \"pool_mode\""]);
    assert_refused(config.set("query_timeout", "1"), &["must be smaller than statement"]);
    assert_refused(config.set("server_tls_sslmode", "require"), &["unknown setting"]);
}
