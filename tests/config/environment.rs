//! Variables, `--set`, service files and the password file.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use pgpin::config::{
    AuthMethod, ChannelBinding, Config, Endpoint, Error, Overrides, RootCert, Source, SslMode, Timeout, Url,
};
use tempfile::TempDir;

use crate::{assert_refused, from_windows};

/// A home directory, which `~` stands for in arguments and in the values of variables.
struct Home(TempDir);

impl Home {
    fn with(files: &[(&str, &str)]) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            let path = home.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
        }
        home
    }

    fn expand(&self, text: &str) -> String {
        text.replace('~', self.0.path().to_str().unwrap())
    }

    /// An empty `argument` is none.
    fn load(&self, argument: &str, variables: &[(&str, &str)], set: &[&str]) -> Result<Config, Error> {
        let variables = variables.iter().chain(&[("HOME", "~"), ("PGSYSCONFDIR", "~/etc")]);
        let variables: Vec<_> = variables.map(|(name, value)| (*name, self.expand(value))).collect();
        let overrides = Overrides {
            environment: variables.iter().map(|(name, value)| (*name, value.as_str())).collect(),
            settings: set.iter().map(|&setting| setting.into()).collect(),
            ..Overrides::default()
        };
        let named = (!argument.is_empty()).then(|| Source::named(&self.expand(argument)));
        Config::load(named.or_else(|| Source::implied(&overrides)).unwrap(), overrides)
    }

    fn url(&self, argument: &str, variables: &[(&str, &str)]) -> Url {
        self.load(argument, variables, &[]).unwrap().databases.into_values().next_back().unwrap().url
    }
}

fn password(url: &Url) -> Option<&str> {
    url.password.as_ref().map(|password| password.expose())
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_the_file() {
    let toml = "pool_size = 1\nmin_pool_size = 1\nthreads = 1\n[databases.my-app]\nurl = 'postgres://db'\n\
        [users.web]\npassword_file = 'nowhere'";
    let ini = "[pgbouncer]\ndefault_pool_size = 1\nmin_pool_size = 1\nthreads = 1\n[databases]\nmy-app = host=db";
    let home = Home::with(&[("pgpin.toml", toml), ("pgbouncer.ini", ini)]);
    let variables = [
        ("PGPIN_POOL_SIZE", "2"),
        ("PGPIN_THREADS", "2 "),
        ("PGPIN_MAX_CLIENT_CONN", "7"),
        ("PGPIN_ADMINS", "a,b"),
        ("PGPIN_LOG_FILE", "log"),
        ("PGPIN_TIMEOUTS_LEASE", "9s"),
        ("PGPIN_DATABASES_MY_APP_RESERVE_POOL_SIZE", "4"),
        ("PGPIN_USERS_WEB_PASSWORD", "hunter2"),
        ("DATABASE_URL", "postgres://elsewhere"),
    ];
    for file in ["pgpin.toml", "pgbouncer.ini"] {
        let set = ["pool_size=3", "databases.my-app.timeouts.queue = 20s"];
        let config = home.load(&format!("~/{file}"), &variables, &set).unwrap();
        let route = config.route("my-app", "web").unwrap();
        assert_eq!((route.pool.size, route.pool.min_size, route.pool.reserve_size, config.threads), (3, 1, 4, 2));
        assert_eq!((config.limits.clients, config.admins.len(), config.databases.len()), (7, 2, 1));
        assert_eq!([Timeout::Lease, Timeout::Queue].map(|it| route.timeouts.get(it).unwrap().value.as_secs()), [9, 20]);
        assert_eq!((config.log.file.clone(), config.auth.passwords["web"].expose()), (Some("log".into()), "hunter2"));

        let origins = config.origins();
        let place = |key| origins.iter().find(|origin| origin.key == key).unwrap().place.as_str();
        assert_eq!(["pool_size", "threads"].map(place), ["--set", "PGPIN_THREADS"]);
        assert!(place("min_pool_size").contains(&format!("{file}:")), "{origins:?}");
        assert!(!format!("{origins:?} {config:?}").contains("hunter2"));
        assert_eq!(config.reload().unwrap(), config);
    }
}

#[test]
fn variables_and_flags_are_checked_as_a_file_is() {
    let load = |variables, set| Home::with(&[]).load("postgres://db", variables, set);
    assert_refused(load(&[("PGPIN_POOL_SIZE", "0")], &[]), &["PGPIN_POOL_SIZE: pool_size", "from 1"]);
    assert_refused(load(&[("PGPIN_TIMEOUTS_LEASE", "30")], &[]), &["with a unit"]);
    assert_refused(load(&[("PGPIN_TLS_MODE", "require")], &[]), &["tls.cert and tls.key"]);
    assert_refused(load(&[("PGPIN_SERVER_TLS_SSLMODE", "require")], &[]), &["the URL's sslmode"]);
    assert_refused(load(&[], &["pool_sise=1"]), &["--set", "nearest is \"pool_size\""]);
    assert_refused(load(&[], &["users.web.pasword=hunter2"]), &["nearest is \"password\""]);
    assert_refused(load(&[], &["listen_port=1"]), &["unknown setting"]);
    assert_refused(load(&[], &["hunter2"]), &["KEY=VALUE"]);
    assert_refused(load(&[], &["timeouts.lock=9s", "timeouts.statement=1s"]), &["must be smaller"]);
}

#[test]
fn an_unknown_variable_only_warns() {
    let variables = [("PGPIN_PORT", "tcp://10.0.0.1:6432"), ("PGPIN_POOLSIZE", "hunter2"), ("PGPIN_USER", "web")];
    let config = Home::with(&[]).load("postgres://db", &variables, &[]).unwrap();
    let expected = [
        "PGPIN_POOLSIZE has no effect: unknown setting \"POOLSIZE\" (the nearest is \"POOL_SIZE\")",
        "PGPIN_PORT has no effect: unknown setting \"PORT\"",
    ];
    assert_eq!((&config.notes[..2], config.run_as), (&expected.map(String::from)[..], None));
}

#[test]
fn the_environment_alone_names_the_databases() {
    let home = Home::with(&[]);
    let variables = [("DATABASE_URL", "postgres://app:pw@db/shop"), ("PGPIN_AUTH_METHOD", "md5")];
    let config = home.load("", &variables, &[]).unwrap();
    assert_eq!((config.auth.method, config.auth.passwords["app"].expose()), (AuthMethod::Md5, "pw"));
    assert_refused(home.load("", &[("DATABASE_URL", "mysql://u:hunter2@db")], &[]), &["DATABASE_URL: a URL must"]);

    let config = home.load("", &[("PGPIN_DATABASES_MY_SHOP_URL", "postgres://db")], &["databases.a.b.url=host=x"]);
    assert_eq!(config.unwrap().databases.keys().collect::<Vec<_>>(), ["a.b", "my_shop"]);
    assert_eq!(Source::implied(&Overrides::default()), None);
}

#[test]
fn libpqs_variables_fill_what_a_url_leaves_out() {
    let toml = "[databases.app]\nurl = 'postgres://a'\nsession_url = 'postgres://b'";
    let home = Home::with(&[("pgpin.toml", toml)]);
    let variables = [
        ("PGSSLMODE", "verify-ca"),
        ("PGSSLROOTCERT", "ca.pem"),
        ("PGSSLCRL", "crl.pem"),
        ("PGSSLCERT", "own.pem"),
        ("PGSSLKEY", "own.key"),
        ("PGSSLSNI", "0"),
        ("PGSSLNEGOTIATION", "direct"),
        ("PGSSLMINPROTOCOLVERSION", "TLSv1.3"),
        ("PGCHANNELBINDING", "require"),
        ("PGREQUIREAUTH", "scram-sha-256"),
        ("PGREQUIREPEER", "postgres"),
        ("PGOPTIONS", "-c geqo=off"),
    ];
    let query = "sslmode=verify-ca&sslrootcert=ca.pem&sslcrl=crl.pem&sslcert=own.pem&sslkey=own.key&sslsni=0\
        &sslnegotiation=direct&ssl_min_protocol_version=TLSv1.3&channel_binding=require&require_auth=scram-sha-256\
        &requirepeer=postgres&options=-cgeqo=off";
    let written = |host| Url::parse(&format!("postgres://{host}?{query}"), "".as_ref()).unwrap();
    assert_eq!(home.url("postgres://a", &variables), written("a"));
    let database = home.load("~/pgpin.toml", &variables, &[]).unwrap().databases.remove("app").unwrap();
    assert_eq!((database.url, database.session_url), (written("a"), Some(written("b"))));

    let own = home.url("postgres://a?sslmode=require&channel_binding=prefer&options=-cjit=off", &variables);
    assert_eq!((own.tls.mode, own.channel_binding), (SslMode::Require, ChannelBinding::Prefer));
    assert_eq!(own.settings, [("jit".into(), "off".into())]);
    assert_eq!(home.url("postgres://a", &[("PGREQUIRESSL", "1")]).tls.mode, SslMode::Require);
    for (name, value) in [("PGSSLMODE", ""), ("PGGSSENCMODE", "require"), ("PGSSLCERTMODE", "require")] {
        assert_refused(home.load("postgres://a", &[(name, value)], &[]), &[name]);
    }
}

#[test]
fn the_environment_weakens_nothing_that_is_written() {
    let ini = "[databases]\napp = url=postgres://a\n[pgbouncer]\nserver_tls_sslmode = verify-full";
    let toml = "[databases.app]\nurl = 'postgres://a?sslmode=verify-full'\nsession_url = 'postgres://b'";
    let (home, weak) = (Home::with(&[("a.ini", ini), ("a.toml", toml)]), [("PGSSLMODE", "disable")]);
    assert_eq!(home.url("~/a.ini", &weak).tls.mode, SslMode::VerifyFull);
    let config = home.load("~/a.toml", &weak, &[]).unwrap();
    assert_eq!(config.databases["app"].session_url.as_ref().unwrap().tls.mode, SslMode::VerifyFull);
}

#[test]
fn the_root_in_the_home_directory_is_the_default() {
    let home = Home::with(&[(".postgresql/root.crt", "")]);
    let root = Some(RootCert::File(home.expand("~/.postgresql/root.crt").into()));
    assert_eq!(home.url("postgres://a", &[("PGSSLMODE", "verify-full")]).tls.root_cert, root);
    assert_eq!(home.url("postgres://a", &[]).tls.root_cert, None);
}

#[test]
fn the_environment_never_chooses_a_user_or_a_database() {
    let service = "[prod]\nhost=far\nuser=root\npassword=hunter2\ndbname=secrets\nsslmode=require";
    let home = Home::with(&[(".pg_service.conf", service), (".pgpass", "*:*:*:*:hunter2")]);
    let variables = [("PGUSER", "root"), ("PGDATABASE", "secrets"), ("PGPASSWORD", "hunter2"), ("PGSERVICE", "prod")];
    let config = home.load("postgres://db", &[&variables[..], &[("PGPORT", "6432")]].concat(), &[]).unwrap();
    assert_eq!((config.auth.method, config.admins.len()), (AuthMethod::Postgres, 0));
    let pool = config.route("shop", "web").unwrap().pool;
    assert_eq!((pool.user.as_str(), config.server_password(&pool)), ("web", None));
    assert_eq!((pool.url.to_string().as_str(), pool.url.tls.mode), ("postgres://db:5432/shop", SslMode::Require));
    assert_eq!(home.url("postgres://", &[("PGHOST", "a"), ("PGPORT", "1")]).hosts, [Endpoint::new("a", 1)]);
}

#[test]
fn a_service_fills_what_the_url_leaves_out() {
    let own = "# mine\n[other]\nhost=no\n[prod]\nhost=far\nport=1\nport=2\nuser=app\npassword=pw\nsslmode=require\n\
        [anyone]\nhost=far\npassword=hunter2\n[bad]\nhots=far";
    let home = Home::with(&[(".pg_service.conf", &from_windows(own)), ("etc/pg_service.conf", "[site]\nhost=near")]);
    let url = home.url("service=prod dbname=shop", &[("PGSSLMODE", "disable")]);
    assert_eq!((url.to_string().as_str(), password(&url)), ("postgres://app@far:1/shop", Some("pw")));
    assert_eq!(url.tls.mode, SslMode::Require);
    assert_eq!(home.url("postgres://:7?service=site", &[]).hosts, [Endpoint::new("near", 7)]);
    assert_eq!(password(&home.url("service=anyone", &[])), None);
    assert_refused(home.load("service=absent", &[], &[]), &["\"absent\""]);
    assert_refused(home.load("service=bad", &[], &[]), &[".pg_service.conf:15", "\"host\""]);
    assert_refused(home.load("service=site", &[("PGSERVICEFILE", "~/missing")], &[]), &["missing"]);
}

#[test]
fn the_password_file_serves_only_a_user_that_the_url_names() {
    let lines = "# comment\ndb:1:*:app:wrong\ndb:5432:shop:app:a\\:b\\\\ :ignored\nlocalhost:*:*:app:local\n\
        *:*:*:owner:owners\n\\*:*:*:app:star";
    let users = "users.web.password = 'webs'\ndatabases.a.url = 'postgres://owner@db'";
    let no_users = "databases.a.url = 'postgres://owner@db'\ndatabases.b.url = 'postgres://app@db/shop'";
    let home = Home::with(&[(".pgpass", &from_windows(lines)), ("users.toml", users), ("none.toml", no_users)]);
    for (url, expected) in [
        ("postgres://app@db/shop", Some("a:b\\ ")),
        ("postgres://app@db/other", None),
        ("postgres://app@/shop?host=/tmp", Some("local")),
        ("postgres://app@db,localhost/shop", None),
        ("postgres://db/shop", None),
        ("~/users.toml", Some("owners")),
        ("~/none.toml", None),
    ] {
        assert_eq!(password(&home.url(url, &[])), expected, "{url}");
    }
    let auth = home.load("postgres://owner@db", &[], &[]).unwrap().auth;
    assert_eq!((auth.method, auth.passwords["owner"].expose()), (AuthMethod::Scram, "owners"));
    assert_eq!(home.load("~/users.toml", &[], &[]).unwrap().auth.passwords.keys().collect::<Vec<_>>(), ["web"]);
    assert_eq!(password(&home.url("postgres://owner@db", &[("PGPASSWORD", "set")])), Some("set"));

    fs::set_permissions(home.expand("~/.pgpass"), Permissions::from_mode(0o640)).unwrap();
    let config = home.load("postgres://owner@db", &[], &[]).unwrap();
    assert!(config.auth.passwords.is_empty() && config.notes[0].contains("0600"), "{:?}", config.notes);
}

#[test]
fn an_ldap_authority_that_cannot_be_read_is_an_error() {
    let load = |variable| {
        let set = ["auth.ldap_options=ldapurl=ldaps://a/dc=b"];
        Home::with(&[]).load("postgres://db", &[(variable, "~/missing"), ("LDAPTLS_REQCERT", "demand")], &set)
    };
    for variable in ["LDAPCONF", "LDAPTLS_CACERT", "LDAPTLS_CACERTDIR"] {
        assert_refused(load(variable), &["cannot read", "missing"]);
    }
}
