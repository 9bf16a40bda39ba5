use pgpin::config::{AuthMethod, Config, Endpoint, LoadBalance, PoolMode, RootCert, SslMode, Timeout, TlsVersion};

use crate::{assert_refused, files, from_windows, ini};

const FILE: &str = r#"
; A comment
# and another
[databases]   ; and a third
shop = host=old
shop=host=a,::1   port = 6000 dbname=shop_live user=web password='it''s; #1' pool_size=7 reserve_pool=2
	"my ""odd"" db" = connect_query='SET work_mem = ''8MB''' timezone=UTC pool_mode=statement
'spaced name' = host=/run/pg max_db_connections=0
données = host=db auth_user=finder auth_dbname=shop
* = host=db

[users]
jobs = pool_mode=transaction max_user_connections=3 query_timeout=1.5 query_wait_timeout=0

[pgbouncer]
listen_addr = 127.0.0.1, ::1
listen_port = 1
listen_port = 7000
unix_socket_mode = 0770
auth_file = missing.txt
%include more.ini
max_db_connections = 50
admin_users = ops , zoë
"#;

const MORE: &str = "auth_file = users.txt\npkt_buf = 8192\ntimeouts.lease = 5s\n";
const USERS: &str =
    "; comment\n\"zoë\"\t \"pä\"\"ss\" \"ignored\"\n\n  \"finder\" \"old\"\n\"finder\" \"new\"\n\"none\" \"\"";

fn load(change: impl Fn(&str) -> String) -> Config {
    Config::from_ini(&change(FILE), &files(&[("more.ini", &change(MORE)), ("users.txt", &change(USERS))])).unwrap()
}

#[test]
fn a_bare_file_has_pgbouncers_defaults() {
    let config = ini("[databases]\napp =").unwrap();
    let route = config.route("app", "app").unwrap();
    assert_eq!(config.listen.addresses, [Endpoint::new("/tmp", 6432)]);
    assert_eq!(route.pool.url.hosts, [Endpoint::new("/tmp", 5432)]);
    assert_eq!((route.pool.mode, route.pool.size, config.limits.clients), (PoolMode::Session, 20, 100));
    assert_eq!((config.auth.method, config.auth.has_user_list, config.threads), (AuthMethod::Md5, true, 1));
    assert_eq!(route.timeouts.get(Timeout::Queue).unwrap().to_string(), "2m (PgBouncer's default)");
    assert!(config.notes.is_empty(), "{:?}", config.notes);
}

#[test]
fn quoting_includes_and_repeated_keys_read_as_in_pgbouncer() {
    let config = load(str::to_owned);
    let pool = |name| config.route(name, "jobs").unwrap().pool;
    let shop = pool("shop");
    assert_eq!(shop.url.to_string(), "postgres://web@a:6000,[::1]:6000/shop_live");
    assert_eq!(config.server_password(&shop).unwrap().expose(), "it's; #1");
    assert_eq!((shop.size, shop.reserve_size, shop.url.load_balance), (7, 2, LoadBalance::RoundRobin));
    assert_eq!((shop.mode, shop.max_database_backends), (PoolMode::Session, Some(50)));

    let odd = pool("my \"odd\" db");
    assert_eq!(odd.connect_query.as_deref(), Some("SET work_mem = '8MB'"));
    assert_eq!(odd.url.settings, [("timezone".into(), "UTC".into())]);
    assert_eq!((odd.mode, odd.max_user_backends), (PoolMode::Transaction, Some(3)));
    assert_eq!(pool("spaced name").max_database_backends, Some(50));
    assert_eq!(pool("anything").url.to_string(), "postgres://db:5432/anything");

    assert_eq!(config.listen.addresses, ["127.0.0.1", "::1", "/tmp"].map(|host| Endpoint::new(host, 7000)));
    assert_eq!((config.listen.socket_mode, &config.admins), (0o770, &vec!["ops".into(), "zoë".into()]));
    let passwords: Vec<_> = config.auth.passwords.iter().map(|(user, secret)| (&user[..], secret.expose())).collect();
    assert_eq!(passwords, [("finder", "new"), ("none", ""), ("zoë", "pä\"ss")]);
    assert_eq!(config.notes, ["more.ini:2: pkt_buf has no effect: buffers are sized as needed"]);
}

#[test]
fn other_line_ends_read_the_same() {
    // A config also keeps the very text of its secret files, to tell when they change.
    let meaning = |mut config: Config| {
        config.secret_files.values_mut().for_each(|text| *text = None);
        config
    };
    assert_eq!(meaning(load(|text| text.replace('\n', "\r"))), meaning(load(str::to_owned)));
    assert_eq!(meaning(load(from_windows)), meaning(load(str::to_owned)));
}

#[test]
fn the_auth_query_runs_as_its_own_user() {
    let config = load(str::to_owned);
    let pool = config.auth_query("données").unwrap().pool;
    assert_eq!((pool.user.as_str(), pool.url.dbname.as_str()), ("finder", "shop_live"));
    assert_eq!(config.server_password(&pool).unwrap().expose(), "new");
    assert_eq!(config.auth_query("shop"), None);
}

#[test]
fn timeouts_keep_pgbouncers_meanings_of_zero() {
    let timeouts = load(str::to_owned).route("shop", "jobs").unwrap().timeouts;
    assert_eq!(timeouts.get(Timeout::Statement).unwrap().value.as_millis(), 1500);
    assert_eq!((timeouts.get(Timeout::Queue), timeouts.lease().as_secs()), (None, 5));

    let text = "[databases]\na = query_wait_timeout=-1\n[users]\nu = client_idle_timeout=0\n\
        [pgbouncer]\nclient_idle_timeout = 9\nquery_timeout = 0\nserver_lifetime = 0\nserver_idle_timeout = 0";
    let timeouts = ini(text).unwrap().route("a", "u").unwrap().timeouts;
    let seconds = |timeout| timeouts.get(timeout).map(|limit| limit.value.as_secs());
    assert_eq!([Timeout::Queue, Timeout::ClientIdle].map(seconds), [Some(120), Some(9)]);
    assert_eq!([Timeout::ServerLifetime, Timeout::ServerIdle].map(seconds), [Some(0), None]);
    assert!(!timeouts.is_written(Timeout::Statement), "the server's statement_timeout must stand");
}

#[test]
fn tls_settings_reach_every_database() {
    let tls = |settings: &str| {
        let config = ini(&format!("[databases]\n* = host=db\n[pgbouncer]\nserver_tls_ca_file = ca.pem\n{settings}"));
        config.unwrap().route("app", "app").unwrap().pool.url.tls
    };
    assert_eq!(tls("server_tls_sslmode = require").root_cert, None);
    let verified = tls("server_tls_sslmode = verify-full\nserver_tls_protocols = all:!tlsv1.2");
    assert_eq!((verified.mode, verified.root_cert), (SslMode::VerifyFull, Some(RootCert::File("ca.pem".into()))));
    assert_eq!(verified.policy.min_version, TlsVersion::Tls13);

    let suites = |ciphers| tls(&format!("server_tls_ciphers = {ciphers}")).policy.tls12_suites;
    assert_eq!(suites("HIGH:MEDIUM:+3DES:!aNULL").len(), 6);
    assert_eq!(suites("EECDH+AESGCM:!AES128:DHE-RSA-AES256-SHA"), [0xc02c, 0xc030]);
    assert_eq!(suites("!ECDSA:ECDHE-ECDSA-CHACHA20-POLY1305:ECDHE-RSA-CHACHA20-POLY1305"), [0xcca8]);
    let policy = tls("server_tls13_ciphers = TLS_AES_256_GCM_SHA384").policy;
    assert_eq!([0x1301, 0x1302, 0xc02b].map(|suite| policy.allows(suite)), [false, true, true]);
}

#[test]
fn unsupported_protection_is_refused_by_name() {
    for setting in [
        "auth_type = pam",
        "auth_ldap_options = ldapbindpasswd=hunter2\nauth_type = ldap",
        "disable_pqexec = 1",
        "client_tls_ecdhcurve = secp521r1\nclient_tls_sslmode = require",
        "client_tls_protocols = tlsv1.1",
        "server_tls_ciphers = DHE-RSA-AES256-SHA",
        "client_tls13_ciphers = TLS_AES_128_CCM_SHA256",
        "resolv_conf = /etc/other.conf",
        "server_reset_query = DISCARD ALL; SELECT forget_tenant()",
        "server_reset_query = SELECT pg_advisory_unlock_all(), forget_tenant()",
    ] {
        assert_refused(
            ini(&format!("[pgbouncer]\n{setting}")),
            &["pgbouncer.ini:2", setting.split(' ').next().unwrap()],
        );
    }
    let harmless = ini("[pgbouncer]\ndisable_pqexec = 0\nserver_reset_query = RESET ALL; DEALLOCATE ALL;").unwrap();
    assert_eq!(harmless.notes.len(), 2);
}

#[test]
fn mistakes_name_the_line_and_the_cause() {
    for (text, parts) in [
        ("pool_mode = session", &["pgbouncer.ini:1", "before any [section]"][..]),
        ("[database]", &["nearest is \"databases\""]),
        ("[pgbouncer]\ndefault_pool_sise = 1", &["pgbouncer.ini:2", "nearest is \"default_pool_size\""]),
        ("[pgbouncer]\nserver_tls_sslmod = require", &["nearest is \"server_tls_sslmode\""]),
        ("[pgbouncer]\nmax_client_conn = 100 ; plenty", &["a line of its own"]),
        ("[pgbouncer]\nserver_lifetime = 1e99", &["server_lifetime", "seconds"]),
        ("[pgbouncer]\nlisten_port = 70000", &["listen_port"]),
        ("[pgbouncer]\nunix_socket_dir =", &["no address"]),
        ("[pgbouncer]\nauth_file = nowhere", &["auth_file", "cannot read nowhere"]),
        ("[pgbouncer]\nauth_type = hba", &["HBA file"]),
        ("[pgbouncer]\nauth_dbname = pgbouncer", &["reserved"]),
        ("[pgbouncer]\nclient_tls_sslmode = require", &["client_tls_cert_file"]),
        ("[databases]\na = password=my hunter2", &["pgbouncer.ini:2", "'quotes'"]),
        ("[databases]\na = password='hunter2", &["closing"]),
        ("[databases]\na = hots=db", &["nearest is \"host\""]),
        ("[databases]\na = port=x", &["port"]),
        ("[databases]\npgbouncer = host=db", &["reserved"]),
        ("[peers]\n0 = host=a", &["id"]),
        ("[peers]\n1 = port=1", &["needs a host"]),
        ("%include nowhere", &["pgbouncer.ini:1", "cannot read nowhere"]),
    ] {
        assert_refused(ini(text), parts);
    }
    assert_refused(Config::from_ini("", &files(&[])), &["no [pgbouncer] section"]);
    let looping = "%include self.ini";
    assert_refused(Config::from_ini(looping, &files(&[("self.ini", looping)])), &["nested"]);
    let unquoted = [("users", "\"a\" \"b\"\napp hunter2")];
    assert_refused(
        Config::from_ini("[pgbouncer]\nauth_file = users", &files(&unquoted)),
        &["users:2", "double quotes"],
    );
}

#[test]
fn a_comment_after_a_value_is_not_read_as_part_of_it() {
    for text in ["[pgbouncer]\nadmin_users = ann ; not bob", "[databases]\napp = host=db ;port=5433"] {
        assert_refused(ini(text), &["pgbouncer.ini:2", "a comment needs a line of its own"]);
    }
}

#[test]
fn cipher_strings_select_what_openssl_selects() {
    for list in
        ["DEFAULT:!AES128", "CHACHA20:DEFAULT", "ALL:HIGH;!aRSA", "EECDH+AESGCM,-AES256 +CHACHA20", "!AES:ALL:AES"]
    {
        let listed = std::process::Command::new("openssl").args(["ciphers", "-V", list]).output().unwrap().stdout;
        let listed = String::from_utf8(listed).unwrap();
        let policy = ini(&format!("[pgbouncer]\nclient_tls_ciphers = {list}")).unwrap().tls.policy;
        for suite in [0xc02b_u16, 0xc02c, 0xcca9, 0xc02f, 0xc030, 0xcca8] {
            let name = format!("0x{:02X},0x{:02X}", suite >> 8, suite & 0xff);
            assert_eq!(policy.allows(suite), listed.contains(&name), "{list}: {name}");
        }
    }
}

#[test]
fn a_url_in_the_wrong_place_is_not_repeated() {
    assert_refused(ini("[databases]\nb = postgres://app:hunter2@db/b?sslmode=require"), &["url="]);
    assert_refused(crate::toml("databases.b.url_env = 'host=db password=hunter2'"), &["takes a name"]);
}
