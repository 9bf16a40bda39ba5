//! Logins to a real server: every method, and every way to ask for TLS.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use pgpin::auth::keys::{Credential, Md5Hash, ScramKeys, Verifier};

use crate::dialer::{Dialer, assert_error, password, pool_config, url};
use crate::support::{
    Authority, Certificate, Cluster, PASSWORD, Pgpin, Scratch, eventually, free_port, message, output_of,
};

struct Secured {
    cluster: Cluster,
    authority: Authority,
}

/// Each role's name says how it is let in.
static SECURED: LazyLock<Secured> = LazyLock::new(|| {
    let hba = "host all by_md5 all md5\nhost all by_password all password\nhost all by_trust all trust\n\
        hostssl all by_cert all cert\nhostnossl all only_tls all reject\nhostssl all only_plain all reject";
    let authority = Authority::new();
    let cluster = Cluster::builder().hba(hba).tls(&authority, &authority.issue("localhost", &["localhost"])).start();
    let mut admin = cluster.admin();
    for role in ["by_password", "by_trust", "by_cert", "only_tls", "only_plain"] {
        admin.sql(format!("CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'"));
    }
    admin.sql("CREATE ROLE unicode LOGIN PASSWORD 'p\u{e4}ss\u{ad}\u{2168}'");
    admin.sql(format!("SET password_encryption = md5; CREATE ROLE by_md5 LOGIN PASSWORD '{PASSWORD}'"));
    Secured { cluster, authority }
});

fn secured(user: &str, host: &str, query: &str) -> Dialer {
    let query = query.replace("{root}", SECURED.authority.cert_path.to_str().unwrap());
    Dialer::new(&format!("postgres://{user}@{host}:{}/postgres?{query}", SECURED.cluster.port))
}

#[track_caller]
fn is_encrypted(dialer: &Dialer) -> bool {
    let backend = dialer.dial().unwrap();
    let seen = SECURED.cluster.admin().sql(format!("SELECT ssl FROM pg_stat_ssl WHERE pid = {}", backend.identity.pid));
    assert_eq!(seen == "t", backend.identity.tls);
    backend.identity.tls
}

#[test]
fn each_password_method_works_and_says_that_it_checked() {
    for user in ["app", "by_md5", "by_password"] {
        let dialer = secured(user, "127.0.0.1", "sslmode=disable");
        assert_eq!(dialer.verify(password(PASSWORD)), Ok(true), "{user}");
        assert_error(&dialer.verify(password("wrong")).unwrap_err(), "28P01", "password authentication failed");
        assert_error(&dialer.verify(Credential::None).unwrap_err(), "28000", "asks for a password");
        assert_eq!(dialer.sql("SELECT session_user"), user);
    }
    assert_eq!(secured("unicode", "127.0.0.1", "").verify(password("p\u{e4}ss\u{ad}\u{2168}")), Ok(true));
}

#[test]
fn a_password_is_normalised_exactly_when_postgres_does_it() {
    let mut admin = SECURED.cluster.admin();
    admin.sql("CREATE ROLE normalised");
    // Prohibited, unassigned or right-to-left on only one side of the normalisation; then the plain cases.
    let odd = ["a\u{340}", "\u{1d2c}x", "\u{1f201}x", "a\u{2135}", "\u{fb1d}", "\u{5d0}\u{2122}\u{5d0}"];
    for text in odd.into_iter().chain([
        "a\u{200b}b\u{a0}",
        "\u{ad}",
        "\u{7}\u{2168}",
        "\u{5d0}\u{ff11}",
        "e\u{301}",
        "😀\u{2168}",
    ]) {
        admin.sql(format!("ALTER ROLE normalised PASSWORD '{text}'"));
        let stored = Verifier::parse(&SECURED.cluster.verifier("normalised")).unwrap();
        assert_eq!(Verifier::derive(text.as_bytes(), &stored.salt, stored.iterations), stored, "{text:?}");
    }
}

#[test]
fn trust_is_not_a_check() {
    assert_eq!(secured("by_trust", "127.0.0.1", "").verify(password("wrong")), Ok(false));
}

#[test]
fn hashes_and_keys_stand_in_for_the_password() {
    let verifier = Verifier::parse(&SECURED.cluster.verifier("app")).unwrap();
    let keys = |salt: &[u8]| Credential::Scram(ScramKeys::derive(PASSWORD.as_bytes(), salt, verifier.iterations));
    let hash = Credential::Md5(Md5Hash::parse(&SECURED.cluster.verifier("by_md5")).unwrap());
    let app = secured("app", "127.0.0.1", "sslmode=require&channel_binding=require");
    assert_eq!(app.verify(keys(&verifier.salt)), Ok(true));
    assert_error(&app.verify(keys(b"another salt")).unwrap_err(), "28000", "verifier is not the one");
    assert_error(&app.verify(hash.clone()).unwrap_err(), "28000", "only an md5 hash");
    assert_eq!(secured("by_md5", "127.0.0.1", "").verify(hash), Ok(true));
}

#[test]
fn sslmode_chooses_as_libpq_does() {
    for (user, mode, encrypted) in [
        ("app", "disable", false),
        ("app", "allow", false),
        ("only_tls", "allow", true),
        ("app", "prefer", true),
        ("only_plain", "prefer", false),
        ("app", "require", true),
    ] {
        assert_eq!(is_encrypted(&secured(user, "127.0.0.1", &format!("sslmode={mode}"))), encrypted, "{user} {mode}");
    }
    assert_error(&secured("only_plain", "127.0.0.1", "sslmode=require").refusal(), "28000", "pg_hba.conf rejects");

    let plain = url(Cluster::shared().port, "postgres");
    assert!(!Dialer::new(&plain).dial().unwrap().identity.tls);
    assert_error(&Dialer::new(&format!("{plain}?sslmode=require")).refusal(), "08001", "does not support TLS");
}

#[test]
fn the_server_is_verified() {
    assert!(is_encrypted(&secured("app", "localhost", "sslmode=verify-full&sslrootcert={root}")));
    assert!(is_encrypted(&secured("app", "127.0.0.1", "sslmode=verify-ca&sslrootcert={root}")));
    let wrong_name = secured("app", "127.0.0.1", "sslmode=verify-full&sslrootcert={root}");
    assert_error(&wrong_name.refusal(), "08001", "not valid for name");

    let stranger = Authority::new();
    for mode in ["prefer", "require", "verify-ca", "verify-full"] {
        let query = format!("sslmode={mode}&sslrootcert={}", stranger.cert_path.display());
        assert_error(&secured("app", "localhost", &query).refusal(), "08001", "UnknownIssuer");
    }
    assert_error(&secured("app", "localhost", "sslrootcert=system").refusal(), "08001", "UnknownIssuer");
}

#[test]
fn a_client_certificate_logs_in() {
    let Certificate { cert_path, key_path, .. } = &SECURED.authority.issue("by_cert", &[]);
    let query = format!("sslmode=require&sslcert={}&sslkey={}", cert_path.display(), key_path.display());
    assert_eq!(secured("by_cert", "127.0.0.1", &query).verify(Credential::None), Ok(false));
    let other_key = &SECURED.authority.server();
    let query = format!("sslcert={}&sslkey={}", cert_path.display(), other_key.key_path.display());
    let mismatched = pool_config(&format!("postgres://localhost/db?{query}"), "").url;
    assert_error(
        &secured("app", "127.0.0.1", "").upstreams.check(&mismatched).unwrap_err(),
        "F0000",
        "is not the key of",
    );
    assert_error(&secured("by_cert", "127.0.0.1", "sslmode=require").refusal(), "28000", "client certificate");
}

#[test]
fn a_cloud_consoles_url_works_with_the_systems_roots_and_cancels_over_tls() {
    let query = "sslmode=verify-full&sslrootcert=system&channel_binding=require";
    let url = format!("postgres://only_tls:{PASSWORD}@localhost:{}/postgres?{query}", SECURED.cluster.port);
    let launch = Pgpin::launch().env("SSL_CERT_FILE", SECURED.authority.cert_path.to_str().unwrap());
    let pgpin = launch.arg(&url).arg("--listen").arg("127.0.0.1:{port}").start();
    let mut client = pgpin.login("postgres").user("only_tls").connect();
    assert_eq!(client.sql("SELECT length(repeat('x', 3000000)), repeat('y', 3000000)"), "3000000");
    client.send(&[message::query("SELECT pg_sleep(600)")]);
    let sleepers = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
    eventually("the query", || SECURED.cluster.admin().sql(sleepers) == "1");
    client.cancel();
    assert_eq!(client.reply().outcome(), "57014");
}

#[test]
fn a_replaced_root_is_used_at_once_and_a_broken_one_is_not() {
    let (dir, stranger) = (Scratch::new(), Authority::new());
    let root = dir.write("root.crt", fs::read(&stranger.cert_path).unwrap());
    let dialer = secured("app", "localhost", &format!("sslmode=verify-full&sslrootcert={}", root.display()));
    assert_error(&dialer.verify(password(PASSWORD)).unwrap_err(), "08001", "UnknownIssuer");
    for contents in [fs::read(&SECURED.authority.cert_path).unwrap(), b"half a file".to_vec()] {
        dir.write("root.crt", contents);
        assert_eq!(dialer.verify(password(PASSWORD)), Ok(true));
    }
}

#[test]
fn an_unreadable_certificate_is_named_before_any_login() {
    let (dir, dialer) = (Scratch::new(), secured("app", "127.0.0.1", ""));
    let root = dir.write("root.crt", "not a certificate");
    let pool = pool_config(&format!("postgres://localhost/db?sslmode=verify-ca&sslrootcert={}", root.display()), "");
    assert_error(&dialer.upstreams.check(&pool.url).unwrap_err(), "F0000", "root.crt");
    dir.write("root.crt", std::fs::read(&Authority::new().server().cert_path).unwrap());
    assert_error(&dialer.upstreams.check(&pool.url).unwrap_err(), "F0000", "no root certificate");
}

#[test]
fn direct_tls_needs_a_server_that_knows_it() {
    let dialer = secured("app", "127.0.0.1", "sslmode=require&sslnegotiation=direct&channel_binding=require");
    if SECURED.cluster.version() >= 170000 {
        assert!(is_encrypted(&dialer));
    } else {
        assert_error(&dialer.refusal(), "08001", "could not set up TLS");
    }
}

#[test]
fn required_channel_binding_is_enforced() {
    assert!(is_encrypted(&secured("app", "127.0.0.1", "sslmode=require&channel_binding=require")));
    assert!(is_encrypted(&secured("app", "127.0.0.1", "sslmode=require&channel_binding=disable")));
    for (user, mode) in
        [("by_md5", "require"), ("by_password", "require"), ("by_trust", "require"), ("only_plain", "prefer")]
    {
        let dialer = secured(user, "127.0.0.1", &format!("sslmode={mode}&channel_binding=require"));
        assert_error(&dialer.refusal(), "28000", if mode == "prefer" { "rejects" } else { "channel_binding=require" });
    }
}

/// The recipe in Postgres's manual gives a certificate that is its own authority and has only a common name.
#[test]
fn self_signed_certificates_verify_and_bind() {
    let authority = Authority::new();
    for signature in [&["-sha256"][..], &["-sha512"], &["-sha384", "-sigopt", "rsa_padding_mode:pss"]] {
        let certificate = authority.server();
        let mut openssl = Command::new("openssl");
        openssl.args(["req", "-new", "-x509", "-days", "2", "-nodes", "-subj", "/CN=localhost"]).args(signature);
        output_of(openssl.arg("-out").arg(&certificate.cert_path).arg("-keyout").arg(&certificate.key_path));
        let cluster = Cluster::builder().tls(&authority, &certificate).start();
        let at = |host: &str| {
            let (port, root) = (cluster.port, certificate.cert_path.display());
            let query = format!("sslmode=verify-full&channel_binding=require&sslrootcert={root}");
            Dialer::new(&format!("postgres://{host}:{port}/postgres?{query}")).verify(password(PASSWORD))
        };
        assert_eq!(at("localhost"), Ok(true), "{signature:?}");
        assert_error(&at("127.0.0.1").unwrap_err(), "08001", "not valid for name");
    }
}

#[test]
fn a_key_that_rustls_cannot_use_is_refused_and_never_costs_the_encryption() {
    let authority = Authority::new();
    let certificate = authority.server();
    let mut openssl = Command::new("openssl");
    openssl.args(["req", "-new", "-x509", "-days", "2", "-nodes", "-subj", "/CN=localhost"]);
    openssl.args(["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-521"]);
    output_of(openssl.arg("-out").arg(&certificate.cert_path).arg("-keyout").arg(&certificate.key_path));
    let cluster = Cluster::builder().tls(&authority, &certificate).start();
    let under = |mode: &str| Dialer::new(&format!("{}?sslmode={mode}", url(cluster.port, "postgres")));
    assert_error(&under("require").refusal(), "08001", "could not set up TLS");
    assert_error(&under("prefer").refusal(), "08001", "could not set up TLS");
    assert!(!under("disable").dial().unwrap().identity.tls);
}

#[test]
fn a_unix_socket_needs_no_tls() {
    let (dir, port) = (Cluster::shared().socket_dir().display(), Cluster::shared().port);
    let dialer = Dialer::new(&format!("postgres:///postgres?host={dir}&port={port}&sslmode=require"));
    assert_eq!(dialer.dial().unwrap().identity.address.ip(), None);
}

#[test]
fn a_refusal_is_the_servers_own_and_is_not_held_against_the_next_client() {
    let dialer = Dialer::new(&url(Cluster::shared().port, "made_later"));
    for _ in 0..8 {
        assert_error(&dialer.greet(&[]).unwrap_err(), "3D000", "\"made_later\" does not exist");
    }
    let _db = Cluster::shared().database_named("made_later", "");
    dialer.greet(&[]).unwrap();
}

#[test]
fn dead_hosts_are_passed_over_and_all_are_named() {
    let (dead, also_dead, live) = (free_port(), free_port(), Cluster::shared().port);
    let hosts = |last| Dialer::new(&format!("postgres://127.0.0.1:{dead},127.0.0.1:{last}/postgres"));
    assert_eq!(hosts(live).dial().unwrap().identity.address.port(), Some(live));
    let error = hosts(also_dead).refusal();
    assert_error(&error, "08001", &dead.to_string());
    assert!(String::from_utf8_lossy(error.field(b'D').unwrap()).contains(&also_dead.to_string()));
}
