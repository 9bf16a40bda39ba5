use std::time::Duration;

use pgpin::config::{AuthMethod, Config, Convoys, Endpoint, LogFormat, PinnedSize, PoolMode, SslMode, Timeout};

use crate::{DATABASE, assert_refused, files, from_windows, toml};

const EXAMPLE: &str = include_str!("../../config.example.toml");

#[test]
fn the_example_loads() {
    let config = toml(EXAMPLE).unwrap();
    let route = config.route("app", "app").unwrap();
    assert_eq!(config.listen.addresses, [Endpoint::new("127.0.0.1", 6432)]);
    assert_eq!((route.pool.size, route.pool.mode), (20, PoolMode::Transaction));
    assert_eq!(config.auth.method, AuthMethod::Scram);
    assert_eq!(config.route("other", "app"), None);
}

#[test]
fn the_examples_commented_settings_load() {
    let is_setting = |rest: &&str| rest.starts_with('[') || rest.split(' ').nth(1) == Some("=");
    let lines = EXAMPLE.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let config = toml(&lines.collect::<Vec<_>>().join("\n")).unwrap();
    assert_eq!((config.tls.mode, config.log.format), (SslMode::Require, LogFormat::Json));
    assert_eq!(config.global_timeouts().get(Timeout::Lock).unwrap().value, Duration::from_secs(5));
}

#[test]
fn windows_line_ends_and_non_ascii_names_read_the_same() {
    let text = "[databases.\"données\"]\nurl='postgres://db'\n[users.'zoë']\npassword = \"pä ß#\"\n";
    let config = toml(&from_windows(text)).unwrap();
    assert_eq!(config, toml(text).unwrap());
    assert_eq!(config.route("données", "zoë").unwrap().pool.url.dbname, "données");
    assert_eq!(config.auth.passwords["zoë"].expose(), "pä ß#");
}

#[test]
fn mistakes_name_the_line_and_the_cure() {
    for (text, parts) in [
        ("\n\nlisen = []", &["pgpin.toml:3", "nearest is \"listen\""][..]),
        ("[timeouts]\nleese = '1s'", &["pgpin.toml:2", "\"timeouts.lease\""]),
        ("[timeout]\nlease = '1s'", &["\"timeouts.lease\""]),
        ("lease = '1s'", &["\"timeouts.lease\""]),
        ("[timeouts]\nlease = 30", &["pgpin.toml:2", "with a unit"]),
        ("[timeouts]\nlease = 'off'", &["cannot be off"]),
        ("[timeouts]\nstatement = '30d'", &["24 days"]),
        ("[timeouts]\nqueue = '10us'", &["millisecond"]),
        ("pool_mode = 'transation'", &["pgpin.toml:1", "nearest is \"transaction\""]),
        ("pool_size = 0", &["pool_size", "from 1"]),
        ("pinned_pool_size = 'many'", &["pinned_pool_size", "\"auto\" or a whole number"]),
        ("stateful_libraries = ['$libdir/']", &["not the name of a library"]),
        ("threads = -2", &["threads", "from 1 to 256"]),
        ("max_client_conn = 5", &["limits.clients"]),
        ("unix_socket_mode = 440", &["0o770"]),
        ("listen = ['::1:6432']", &["brackets"]),
        ("listen = ['localhost:99999']", &["port"]),
        ("listen = []", &["no address"]),
        ("[databases.b]\nurl_env = 'postgres://u:hunter2@db'", &["url_env", "goes in url"]),
        ("[databases.b]\nurl_file = 'postgres://u:hunter2@db'", &["url_file", "goes in url"]),
        ("[tls]\nkey = 'server.key'", &["tls.cert and tls.key"]),
        ("[tls]\nmode = 'require'", &["tls.cert and tls.key"]),
        ("[users.app]\npasword = 'hunter2'", &["pgpin.toml:2", "nearest is \"password\""]),
        ("[users.app]\npassword = \"hunter2", &["pgpin.toml:2"]),
        ("[users.app]\npassword = hunter2", &["pgpin.toml:2"]),
        ("[users.app]\npassword = 1_000", &["in quotes"]),
        ("[users.app]\npassword = 'hunter2'\npassword_env = 'X'", &["pgpin.toml:3", "keep one"]),
        ("[users.app]\npassword_env = 'PGPIN_UNSET'", &["PGPIN_UNSET"]),
        ("[users.app]\npassword_file = 'nowhere'", &["cannot read nowhere"]),
        ("[users.app]\npassword = 'a'\npassword_command = ['b', 'hunter2']", &["pgpin.toml:3", "keep one"]),
        ("[users.app]\npassword_command = []", &["expected a program"]),
        ("[users.app]\nprevious_password = 'hunter2'", &["needs a password"]),
        ("[users.a]\npassword = 'SCRAM-SHA-256$1:a$b'\nprevious_password = 'SCRAM-SHA-256$1:c$d'", &["plain text"]),
        ("[users]\napp = 'hunter2'", &["[users.NAME]"]),
        ("[databases.b]\npool_size = 1", &["pgpin.toml:1", "needs a url"]),
        ("[databases.b]\nurl = 'postgres://u:hunter2@db/b?sslmod=require'", &["pgpin.toml:2", "\"sslmode\""]),
        ("[databases.pgpin]\nurl = 'postgres://db'", &["reserved"]),
    ] {
        assert_refused(toml(&format!("{text}{DATABASE}")), parts);
    }
    assert_refused(toml(""), &["no database"]);
}

#[test]
fn passwords_come_from_files_and_stay_out_of_debug() {
    let text = "[databases.app]\nurl_file = 'url'\n[users.a]\npassword_file = 'a'\n[users.b]\npassword = 'hunter2'";
    let config =
        Config::from_toml(text, &files(&[("url", "postgres://x:hunter2@db\n"), ("a", " hunter2 \r\n")])).unwrap();
    assert_eq!(config.auth.passwords["a"].expose(), " hunter2 ");
    let pool = config.route("app", "a").unwrap().pool;
    assert_eq!((pool.user.as_str(), config.server_password(&pool).unwrap().expose()), ("x", "hunter2"));
    assert!(!format!("{config:?} {:?} {}", config.settings(), pool.url).contains("hunter2"));
}

#[test]
fn a_socket_directory_takes_the_first_port() {
    let config = toml(&format!("listen = ['/run/a', '[::1]:7000', '7001', '/run/b/.s.PGSQL.9', 'host']{DATABASE}"));
    let shown: Vec<_> = config.unwrap().listen.addresses.iter().map(Endpoint::to_string).collect();
    assert_eq!(shown, ["/run/a/.s.PGSQL.7000", "[::1]:7000", "127.0.0.1:7001", "/run/b/.s.PGSQL.9", "host:6432"]);
}

#[test]
fn a_users_pool_settings_win_over_the_databases() {
    let config = toml(
        "pool_size = 3\nconvoys = false\nunix_socket_mode = 0o770\n[limits]\nuser_backends = 9\n\
         [databases.app]\nurl = 'postgres://db/real'\npool_size = 5\nmin_pool_size = 4\n\
         [databases.'*']\nurl = 'postgres://db'\n\
         [users.jobs]\npool_size = 2\npool_mode = 'session'\nmax_backends = 0",
    )
    .unwrap();
    let pool = |database, user| {
        let pool = config.route(database, user).unwrap().pool;
        (pool.url.dbname, pool.size, pool.min_size, pool.mode, pool.max_user_backends)
    };
    assert_eq!(pool("app", "web"), ("real".into(), 5, 4, PoolMode::Transaction, Some(9)));
    assert_eq!(pool("app", "jobs"), ("real".into(), 2, 2, PoolMode::Session, None));
    assert_eq!(pool("any", "web"), ("any".into(), 3, 0, PoolMode::Transaction, Some(9)));
    assert_eq!(config.route("pgbouncer", "web"), None);
    assert_eq!((config.convoys, config.listen.socket_mode), (Convoys::Off, 0o770));
}

#[test]
fn the_pinned_allowance_the_servers_cap_and_stateful_libraries_reach_the_pool() {
    let in_toml = toml(
        "pinned_pool_size = 0\nlimits.server_backends = 50\nstateful_libraries = ['a', '$libdir/b.so']\n\
         databases.app = { url = 'postgres://db', pinned_pool_size = 7 }\ndatabases.other.url = 'postgres://db'\n\
         users.jobs.pinned_pool_size = 'auto'",
    );
    let in_ini = crate::ini(
        "[pgbouncer]\npinned_pool_size = 0\nmax_server_connections = 50\nstateful_libraries = a, $libdir/b.so\n\
         [databases]\napp = host=db pinned_pool_size=7\nother = host=db\n[users]\njobs = pinned_pool_size=auto",
    );
    for config in [in_toml.unwrap(), in_ini.unwrap()] {
        let pool = |database, user| config.route(database, user).unwrap().pool;
        let sizes = [pool("other", "web"), pool("app", "web"), pool("app", "jobs")].map(|pool| pool.pinned_size);
        assert_eq!(sizes, [PinnedSize::Fixed(0), PinnedSize::Fixed(7), PinnedSize::Auto]);
        assert_eq!(pool("app", "web").max_server_backends, Some(50));
        assert_eq!(pool("app", "web").stateful_libraries, ["a", "b"]);
    }
    let pool = toml(DATABASE).unwrap().route("app", "web").unwrap().pool;
    assert_eq!((pool.pinned_size, pool.max_server_backends), (PinnedSize::Auto, None));
}

#[test]
fn session_url_borrows_the_login_and_database_of_url() {
    let config =
        toml("[databases.app]\nurl = 'postgres://u:p@pooler/real'\nsession_url = 'postgres://direct'").unwrap();
    let url = config.route("app", "u").unwrap().pool.session_url.unwrap();
    assert_eq!((url.to_string().as_str(), url.password.unwrap().expose()), ("postgres://u@direct:5432/real", "p"));
}

#[test]
fn the_manual_names_every_setting() {
    let manual = concat!(
        include_str!("../../docs/configuration.md"),
        include_str!("../../docs/limits.md"),
        include_str!("../../docs/pgbouncer.md"),
        include_str!("../../docs/timeouts.md"),
    );
    for setting in crate::ini("").unwrap().settings() {
        let name = setting.key.strip_prefix("timeouts.").unwrap_or(&setting.key);
        assert!(manual.contains(&format!("`{name}`")), "{name} is not in the manual");
    }
}
