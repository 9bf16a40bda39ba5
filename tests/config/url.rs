use std::path::Path;

use pgpin::config::{
    AuthMethod, ChannelBinding, Config, Endpoint, Overrides, RootCert, Source, SslMode, SslNegotiation,
    TargetSessionAttrs, Timeout, Url,
};

use crate::assert_refused;

fn url(text: &str) -> Result<Url, String> {
    Url::parse(text, Path::new("/etc/pgpin"))
}

fn serve(text: &str) -> Config {
    Config::load(Source::named(text), Overrides::default()).unwrap()
}

#[test]
fn hosts_and_ports_follow_libpq() {
    for (text, expected) in [
        ("postgres://", &[("localhost", 5432)][..]),
        ("postgresql://:6000", &[("localhost", 6000)]),
        ("postgres://[::1]/db", &[("::1", 5432)]),
        ("postgres://u@[2001:db8::1]:1,b,c:3/db", &[("2001:db8::1", 1), ("b", 5432), ("c", 3)]),
        ("postgres://%2Fvar%2Frun:7/db", &[("/var/run", 7)]),
        ("postgres:///db?host=/tmp&port=8", &[("/tmp", 8)]),
        ("postgres://ignored:1/db?host=a,b", &[("a", 1), ("b", 1)]),
        ("postgres://%40abstract", &[("@abstract", 5432)]),
        ("postgres://?hostaddr=10.0.0.1", &[("10.0.0.1", 5432)]),
    ] {
        let expected: Vec<_> = expected.iter().map(|&(host, port)| Endpoint::new(host, port)).collect();
        assert_eq!(url(text).unwrap().hosts, expected, "{text}");
    }
}

#[test]
fn escapes_are_decoded_and_a_plus_is_not() {
    let url = url("postgres://zo%C3%AB%40corp:a%2Fb+c:d?e#f@db/my%20db?application_name=a+b%26c").unwrap();
    assert_eq!((url.user.as_deref(), url.dbname.as_str()), (Some("zoë@corp"), "my db"));
    assert_eq!(url.password.unwrap().expose(), "a/b+c:d?e#f");
    assert_eq!(url.settings, [("application_name".into(), "a+b&c".into())]);
}

#[test]
fn a_cloud_consoles_url_is_understood() {
    let url = url("postgresql://u:p@ep.example/db?sslmode=require&channel_binding=require&sslnegotiation=direct\
         &target_session_attrs=read-write&keepalives=1&gssencmode=disable")
    .unwrap();
    assert_eq!((url.tls.mode, url.tls.negotiation), (SslMode::Require, SslNegotiation::Direct));
    assert_eq!(
        (url.channel_binding, url.target_session_attrs),
        (ChannelBinding::Require, TargetSessionAttrs::ReadWrite)
    );
}

#[test]
fn root_certificates_follow_libpq() {
    let tls = |query| url(&format!("postgres://db?{query}")).map(|url| (url.tls.mode, url.tls.root_cert)).unwrap();
    assert_eq!(tls("sslrootcert=system"), (SslMode::VerifyFull, Some(RootCert::System)));
    assert_eq!(tls("sslmode=verify-full"), (SslMode::VerifyFull, Some(RootCert::System)));
    assert_eq!(
        tls("ssl=true&sslrootcert=ca.pem"),
        (SslMode::Require, Some(RootCert::File("/etc/pgpin/ca.pem".into())))
    );
}

#[test]
fn options_become_settings() {
    let url =
        url(r"postgres://db?options=-c%20search_path%3Da,\%20b%20--Work-Mem=1MB%20-cgeqo=off%20-c%20geqo=on").unwrap();
    let settings: Vec<_> = url.settings.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    assert_eq!(settings, [("search_path", "a, b"), ("work_mem", "1MB"), ("geqo", "on")]);
}

#[test]
fn a_bad_url_is_explained_without_its_password() {
    for (text, part) in [
        ("mysql://u:hunter2@db", "postgres://"),
        ("postgres://u:hunter2/x@db/app", "%2F"),
        ("postgres://u:12/hunter2@db/app", "%2F"),
        ("postgres://u:x@hunter2@db/app", "%40"),
        ("postgres://u:hunter2%zz@db", "%25"),
        ("postgres://u:hunter2%00@db", "zero byte"),
        ("postgres://u:hunter2%ff@db", "UTF-8"),
        ("postgres://u:hunter2", "port"),
        ("jdbc:postgresql://db/app;user=u;password=hunter2", "separators"),
        ("host=db;user=u;password=hunter2", "separators"),
        ("postgres://db:5432?user=me@corp&password=hunter2", "separators"),
        ("postgres://db?sslmode=require;password=hunter2", "sslmode: unknown value"),
        ("postgres://db:0", "port"),
        ("postgres://[::1", "brackets"),
        ("postgres://::1/app", "brackets"),
        ("postgres://?host=a,b,c&port=1,2", "2 ports do not match 3 hosts"),
        ("postgres://db?password=a&hunter2", "no ="),
        ("postgres://db?sslmode=required", "nearest is \"require\""),
        ("postgres://db?sslmode=require&sslmode=", "sslmode: unknown value"),
        ("postgres://db?channel_binding=", "channel_binding: unknown value"),
        ("postgres://db?sslcertmode=require", "sslcertmode is not supported"),
        ("postgres://db?sslidentity=hunter2", "sslidentity is not supported"),
        ("jdbc:postgresql://db/app?sslfactory=com.example.Pinned", "sslfactory is not supported"),
        ("postgres://db?sslcrl=revoked.pem", "need sslrootcert"),
        ("postgres://db?require_auth=md5,!none", "either every method"),
        ("postgres://a,b?hostaddr=10.0.0.1", "1 values of hostaddr do not match 2 hosts"),
        ("host='db # the primary'", "a comment"),
        ("\"postgres://u:hunter2@db\"", "starts with a quote"),
        ("postgres://db?sslmode=verify-full&sslrootcert=", "sslrootcert is empty"),
        ("postgres://a?hostaddr=b", "IP address"),
        ("prisma+postgres://u:hunter2@db", "postgres://"),
        ("host=db password=my hunter2", "'quotes'"),
        ("host=db password=my hunter2 user=u", "'quotes'"),
        ("host=db password='hunter2", "closing"),
        ("postgres://db?gssencmode=require", "gssencmode is not supported"),
        ("postgres://db?sslmode=verify-ca", "sslrootcert"),
        ("postgres://db?sslmode=require&sslrootcert=system", "verify-full"),
        ("postgres://db?sslnegotiation=direct", "sslmode=require"),
        ("postgres://db?sslcert=a", "sslkey"),
        ("postgres://db?sslmode=disable&channel_binding=require", "needs TLS"),
        ("postgres://db?options=-F", "name=value"),
    ] {
        assert_refused(url(text), &[part]);
    }
}

#[test]
fn a_url_with_a_login_serves_that_user() {
    let config = serve("postgres://app:secret@db/shop?connect_timeout=3");
    assert_eq!((config.auth.method, config.admins.as_slice()), (AuthMethod::Scram, &["app".to_owned()][..]));
    assert_eq!(config.auth.passwords.keys().collect::<Vec<_>>(), ["app"]);
    for name in ["shop", "shop_test"] {
        let pool = config.route(name, "app").unwrap().pool;
        assert_eq!((pool.url.dbname.as_str(), config.server_password(&pool).unwrap().expose()), (name, "secret"));
        assert_eq!(pool.timeouts.get(Timeout::Connect).unwrap().value.as_secs(), 3);
    }
    assert_eq!(config.reload().unwrap(), config);
}

#[test]
fn a_url_with_no_user_lets_postgres_decide() {
    let config = serve("postgres://db/shop");
    assert_eq!(config.auth.method, AuthMethod::Postgres);
    let pool = config.route("other", "anyone").unwrap().pool;
    assert_eq!((pool.user.as_str(), pool.url.dbname.as_str()), ("anyone", "other"));
}

#[test]
fn the_admin_of_a_bare_url_cannot_name_files_or_change_logins() {
    let config = serve("postgres://app:secret@db/shop");
    for key in ["logfile", "LOG.FILE", "auth.file", "auth_hba_file", "auth.ident_file", "tls.cert", "tls.key", "tls.ca"]
    {
        assert_refused(config.set(key, "other"), &["cannot name a file"]);
    }
    for key in ["auth_user", "auth.query", "AUTH_TYPE", "peers"] {
        assert_refused(config.set(key, "postgres"), &["with a URL alone"]);
    }
    assert_eq!(config.set("pool_size", "3").unwrap().pool.size(), 3);
}

#[test]
fn a_second_url_is_protected_as_the_first_unless_it_says_otherwise() {
    let session = |query: &str| {
        let text = format!(
            "[databases.app]\nurl = 'postgres://u:p@a?sslmode=verify-full&channel_binding=require'\n\
             session_url = 'postgres://b{query}'"
        );
        let url = crate::toml(&text).unwrap().databases["app"].session_url.clone().unwrap();
        (url.tls.mode, url.channel_binding)
    };
    assert_eq!(session(""), (SslMode::VerifyFull, ChannelBinding::Require));
    assert_eq!(session("?sslmode=disable"), (SslMode::Disable, ChannelBinding::Prefer));

    let text = "[databases.app]\nurl = 'postgres://a?sslmode=disable'\nsession_url = 'postgres://b'";
    assert_eq!(crate::toml(text).unwrap().databases["app"].session_url.as_ref().unwrap().tls.mode, SslMode::Prefer);

    let text =
        "[databases]\napp = url=postgres://a session_url=postgres://b\n[pgbouncer]\nserver_tls_sslmode = require";
    let pool = crate::ini(text).unwrap().route("app", "u").unwrap().pool;
    assert_eq!([pool.url.tls.mode, pool.session_url.unwrap().tls.mode], [SslMode::Require; 2]);
}

#[test]
fn a_connection_string_is_not_repeated_as_a_files_name() {
    for argument in ["postgres:/app:hunter2@db", "app:hunter2@db/shop"] {
        assert_refused(Config::load(Source::named(argument), Overrides::default()), &["no such file", "postgres://"]);
    }
}

#[test]
fn every_spelling_of_one_connection_reads_the_same() {
    let plain = url("postgres://app:it's%20%5C@db:6000/shop?sslmode=require").unwrap();
    for text in [
        r"host=db port=6000 user=app password='it\'s \\' dbname=shop sslmode=require",
        "  host = db\tport= 6000\nuser =app password=it's\\ \\\\ dbname='shop'requiressl=1 options=''",
        "postgresql+psycopg://app:it's%20%5C@db:6000/shop?sslmode=require",
        "postgresql+asyncpg://app:it's%20%5C@db:6000/shop?ssl=require",
        "postgis://app:it's%20%5C@db:6000/shop?requiressl=1",
        "ecto://app:it's%20%5C@db:6000/shop?ssl=true&pool_size=10",
        "postgres://app:it's%20%5C@db:6000/shop?sslmode=no-verify&pool=5&encoding=unicode&supa=base-pooler.x",
        "jdbc:postgresql://db:6000/shop?user=app&password=it's+%5C&sslmode=require&prepareThreshold=0",
        "jdbc:postgresql:shop?host=db&port=6000&user=app&password=it's+%5C&ssl=true\
         &sslfactory=org.postgresql.ssl.NonValidatingFactory",
    ] {
        assert_eq!(url(text).as_ref(), Ok(&plain), "{text}");
    }
    assert_eq!(url("jdbc:postgresql://db?user=app@corp").unwrap().user.as_deref(), Some("app@corp"));
}

#[test]
fn a_librarys_parameter_is_applied_or_named() {
    let config = serve("postgres://db/shop?schema=My%22s&pgbouncer=true&connection_limit=1");
    assert_eq!(config.databases["shop"].url.settings, [("search_path".into(), "\"My\"\"s\"".into())]);
    assert_eq!(config.notes.len(), 2, "{:?}", config.notes);
    assert!(config.notes[0].ends_with("pgbouncer has no effect: it belongs to Prisma"), "{:?}", config.notes);

    let jdbc = url("jdbc:postgresql://a,b/d?currentSchema=x,y&ApplicationName=web&targetServerType=primary").unwrap();
    assert_eq!(jdbc.settings, [("application_name".into(), "web".into()), ("search_path".into(), "x,y".into())]);
    assert_eq!(jdbc.target_session_attrs, TargetSessionAttrs::ReadWrite);

    let neon = url("postgres://db?options=endpoint%3Dep-cool-1%20-c%20geqo%3Doff").unwrap();
    assert_eq!((neon.routing, neon.settings), (vec!["endpoint=ep-cool-1".into()], vec![("geqo".into(), "off".into())]));
}

#[test]
fn a_parameter_that_asks_for_protection_is_never_weakened() {
    for (text, mode) in [
        ("postgres://db?sslmode=verify-full&ssl=true", SslMode::VerifyFull),
        ("postgres://db?sslmode=verify-full&requiressl=0", SslMode::VerifyFull),
        ("postgres://db?sslmode=verify-full&ssl=disable", SslMode::VerifyFull),
        ("postgres://db?ssl=require&sslmode=disable", SslMode::Require),
        ("postgres://db?ssl=disable", SslMode::Disable),
        ("jdbc:postgresql://db/app?ssl", SslMode::VerifyFull),
        ("postgres://db?requiressl=1&sslmode=prefer", SslMode::Require),
        ("postgres://db?sslmode=require&sslaccept=strict", SslMode::VerifyFull),
        ("jdbc:postgresql://db/app?ssl=true", SslMode::VerifyFull),
    ] {
        assert_eq!(url(text).unwrap().tls.mode, mode, "{text}");
    }
    let jdbc = url("jdbc:postgresql://db/app?channelBinding=require&readOnly=true").unwrap();
    assert_eq!(jdbc.channel_binding, ChannelBinding::Require);
    assert_eq!(jdbc.settings, [("default_transaction_read_only".into(), "on".into())]);
}

#[test]
fn hostaddr_is_dialled_and_the_host_keeps_its_name() {
    let url = url("host=a,b,,/tmp hostaddr=10.0.0.1,,::1,10.0.0.4 port=1").unwrap();
    assert_eq!(url.hosts, ["a", "b", "::1", "10.0.0.4"].map(|host| Endpoint::new(host, 1)));
    let dialled: Vec<_> = url.endpoints().collect();
    assert_eq!(dialled, ["10.0.0.1", "b", "::1", "10.0.0.4"].map(|host| Endpoint::new(host, 1)));
}

#[test]
fn a_name_is_suggested_only_if_it_is_near() {
    assert_eq!(url("postgres://db?bouncer=1").unwrap_err(), "unknown URL parameter \"bouncer\"");
    assert_refused(url("postgres://db?sslrootcrt=a"), &["nearest is \"sslrootcert\""]);
}
