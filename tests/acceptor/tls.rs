//! TLS between clients and pgpin.

use std::io::{Read, Write};
use std::process::Command;
use std::sync::Arc;

use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore};

use crate::rig::{APP, config, current_user, reload, serve};
use crate::support::cluster::program;
use crate::support::message::ssl_request;
use crate::support::{Authority, Certificate, Scratch, output_of};

fn lines(certificate: &Certificate, mode: &str) -> String {
    let Certificate { cert_path, key_path, .. } = certificate;
    format!("{APP}\ntls.cert = {cert_path:?}\ntls.key = {key_path:?}\ntls.mode = '{mode}'")
}

#[test]
fn both_ways_of_starting_tls_work_with_channel_binding() {
    let authority = Authority::new();
    let certificate = authority.server();
    let (pgpin, _db) = serve(&lines(&certificate, "prefer"));
    let (login, trusting) = (pgpin.login("db"), authority.client_config(None));
    for secure in [login.clone().tls(trusting.clone()), login.clone().direct_tls(trusting)] {
        assert_eq!(current_user(&secure), "app");
        assert_eq!(current_user(&secure.clone().channel_binding()), "app");
        assert_eq!(secure.channel_binding().password("wrong").refusal().code(), "28P01");
    }
    assert_eq!(current_user(&login), "app");
}

#[test]
fn libpq_verifies_the_certificate_and_binds_the_channel() {
    let authority = Authority::new();
    let certificate = authority.server();
    let (pgpin, _db) = serve(&lines(&certificate, "require"));
    let (port, root) = (pgpin.port, authority.cert_path.display());
    let url = format!(
        "postgres://app:secret@localhost:{port}/db?hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={root}&channel_binding=require"
    );
    assert_eq!(output_of(Command::new(program("psql")).args([&url, "-XAtc", "SELECT 1"])).trim(), "1");
    assert_eq!(pgpin.login("db").refusal().message(), "pgpin: SSL required");
}

/// A client's connection after its first round trip over direct TLS.
fn direct(port: u16, config: &Arc<ClientConfig>) -> std::io::Result<rustls::ClientConnection> {
    let connection = rustls::ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap();
    let mut stream = rustls::StreamOwned::new(connection, std::net::TcpStream::connect(("127.0.0.1", port))?);
    stream.write_all(&crate::support::Login::new(port, "db").startup())?;
    stream.read_exact(&mut [0]).map(|()| stream.conn)
}

#[test]
fn direct_tls_needs_alpn_and_can_be_resumed() {
    let authority = Authority::new();
    let certificate = authority.server();
    let (pgpin, _db) = serve(&lines(&certificate, "require"));
    let offering = |protocols: &[&str]| {
        let mut config = authority.client_config(None);
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        config.into()
    };
    assert!(direct(pgpin.port, &offering(&[])).is_err() && direct(pgpin.port, &offering(&["h2"])).is_err());
    let config = offering(&["postgresql"]);
    let kinds = [(); 3].map(|()| direct(pgpin.port, &config).unwrap().handshake_kind().unwrap());
    assert_eq!(kinds, [rustls::HandshakeKind::Full, rustls::HandshakeKind::Resumed, rustls::HandshakeKind::Resumed]);
}

#[test]
fn a_request_for_tls_inside_direct_tls_is_declined() {
    let authority = Authority::new();
    let certificate = authority.server();
    let (pgpin, _db) = serve(&lines(&certificate, "require"));
    let mut config = authority.client_config(None);
    config.alpn_protocols = vec![b"postgresql".into()];
    let connection = rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
    let mut stream =
        rustls::StreamOwned::new(connection, std::net::TcpStream::connect(("127.0.0.1", pgpin.port)).unwrap());
    let mut answers = [0; 2];
    stream.write_all(&[ssl_request(), pgpin.login("db").startup()].concat()).unwrap();
    stream.read_exact(&mut answers).unwrap();
    assert_eq!(&answers, b"NR");
}

#[test]
fn plaintext_behind_an_ssl_request_is_refused() {
    let certificate = Authority::new().server();
    let (pgpin, _db) = serve(&format!("{}\nauth.method = 'trust'", lines(&certificate, "require")));
    let mut client = pgpin.login("db").try_open().unwrap();
    client.send(&[ssl_request(), pgpin.login("db").startup()]);
    assert_eq!(client.wait_for_close().unwrap().code(), "08P01");
}

#[test]
fn a_reload_changes_the_certificate_unless_it_is_bad() {
    let (first, second) = (Authority::new(), Authority::new());
    let (old, new) = (first.server(), second.server());
    let (pgpin, db) = serve(&lines(&old, "require"));
    let trusting = |authority: &Authority| pgpin.login("db").tls(authority.client_config(None)).channel_binding();
    let mut client = trusting(&first).connect();

    let mismatched = lines(&new, "require").replace(&format!("{:?}", new.key_path), &format!("{:?}", old.key_path));
    reload(&pgpin, &config(&db, &mismatched.replace("'secret'", "'changed'")));
    pgpin.wait_for_log("reload failed");
    assert_eq!(current_user(&trusting(&first)), "app");

    reload(&pgpin, &config(&db, &lines(&new, "require")));
    assert_eq!(current_user(&trusting(&second)), "app");
    assert!(trusting(&first).try_connect().is_err());
    assert_eq!(client.sql("SELECT 1"), "1");
}

#[test]
fn a_version_1_client_certificate_logs_in_only_under_the_root_and_with_its_key() {
    let (dir, authority) = (Scratch::new(), Authority::new());
    let server = authority.server();
    let openssl = |line: &str| output_of(Command::new("openssl").current_dir(dir.path()).args(line.split(' ')));
    let new = "req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    openssl(&format!("{new} -subj /CN=app -keyout key -out request"));
    for root in ["root", "namesake"] {
        openssl(&format!("{new} -x509 -subj /CN=root -keyout {root}.key -out {root}"));
        openssl(&format!("x509 -req -in request -CA {root} -CAkey {root}.key -set_serial 7 -out by_{root}"));
    }
    // A peer's own certificate among the trusted ones makes it no authority, for either version.
    openssl(&format!("{new} -subj /CN=peer -keyout peer.key -out peer_request"));
    openssl("x509 -req -in peer_request -CA root -CAkey root.key -set_serial 8 -out peer");
    dir.write("extensions", "basicConstraints = CA:false");
    openssl("x509 -req -in request -CA peer -CAkey peer.key -set_serial 9 -out by_peer");
    openssl("x509 -req -in request -CA peer -CAkey peer.key -set_serial 9 -out v3_by_peer -extfile extensions");
    let read = |name: &str| std::fs::read(dir.join(name)).unwrap();
    let trusted = dir.write("trusted", [read("root"), read("peer")].concat());
    let (pgpin, _db) = serve(&format!("{}\nauth.method = 'cert'\ntls.ca = {trusted:?}", lines(&server, "require")));
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        let logs_in = |certificate: &str| {
            let tls = format!("sslmode=require&ssl_max_protocol_version={protocol}&sslcert={certificate}&sslkey=key");
            let url = format!("postgres://app@127.0.0.1:{}/db?{tls}", pgpin.port);
            Command::new(program("psql"))
                .current_dir(dir.path())
                .args([&url, "-Xc", ""])
                .output()
                .unwrap()
                .status
                .success()
        };
        assert_eq!(["by_root", "by_namesake", "by_peer", "v3_by_peer"].map(logs_in), [true, false, false, false]);
    }

    for version in rustls::ALL_VERSIONS {
        let shows = |key: &str| {
            let key = any_supported_type(&PrivateKeyDer::from_pem_slice(&read(key)).unwrap()).unwrap();
            let shown = CertifiedKey::new(vec![CertificateDer::from_pem_slice(&read("by_root")).unwrap()], key);
            let mut config = client(&authority, version);
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(shown));
            pgpin.login("db").tls(config).try_connect().is_ok()
        };
        assert_eq!(["key", "namesake.key"].map(shows), [true, false]);
    }
}

fn client(authority: &Authority, version: &'static rustls::SupportedProtocolVersion) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&authority.cert_path).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(pgpin::net::crypto(&Default::default()).0);
    builder.with_protocol_versions(&[version]).unwrap().with_root_certificates(roots).with_no_client_auth()
}

/// rcgen makes neither X.509 v1 certificates nor RSA-PSS signatures.
#[test]
fn libpq_logs_in_under_any_kind_of_certificate_that_openssl_makes() {
    let dir = Scratch::new();
    let openssl = |line: &str| output_of(Command::new("openssl").current_dir(dir.path()).args(line.split(' ')));
    openssl("req -new -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key -out request");
    let tls = format!("tls = {{ cert = {:?}, key = {:?} }}", dir.join("cert"), dir.join("key"));
    for (signature, binding) in [
        ("-sha256", "require"),
        ("-sha512", "require"),
        ("-sha256 -sigopt rsa_padding_mode:pss", "require"),
        ("-sha384 -sigopt rsa_padding_mode:pss", "prefer"),
    ] {
        openssl(&format!("x509 -req -in request -signkey key -out cert {signature}"));
        let (pgpin, _db) = serve(&format!("{APP}\n{tls}"));
        let url =
            format!("postgres://app:secret@127.0.0.1:{}/db?sslmode=require&channel_binding={binding}", pgpin.port);
        assert_eq!(output_of(Command::new(program("psql")).args([&url, "-XAtc", "SELECT 1"])).trim(), "1");
    }
}

/// A resumed session would keep a certificate that has expired or been revoked since.
#[test]
fn no_session_is_resumed_where_certificates_log_in() {
    let authority = Authority::new();
    let (server, own) = (authority.server(), authority.issue("app", &[]));
    let (pgpin, _db) = serve(&format!("{}\ntls.ca = {:?}", lines(&server, "verify-ca"), authority.cert_path));
    for version in rustls::ALL_VERSIONS {
        let mut config = client(&authority, version);
        config.client_auth_cert_resolver = authority.client_config(Some(&own)).client_auth_cert_resolver;
        config.alpn_protocols = vec![b"postgresql".into()];
        let config = config.into();
        let kinds = [(); 2].map(|()| direct(pgpin.port, &config).unwrap().handshake_kind().unwrap());
        assert_eq!(kinds, [rustls::HandshakeKind::Full; 2]);
    }
}

#[test]
fn a_client_certificate_is_judged_as_postgres_judges_it() {
    let (dir, authority) = (Scratch::new(), Authority::new());
    let server = authority.server();
    let openssl = |line: &str| output_of(Command::new("openssl").current_dir(dir.path()).args(line.split(' ')));
    let issue = |name: &str, subject: &str, issuer: &str, extensions: &str| {
        let key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        openssl(&format!("req -new {key} -subj /CN={subject} -keyout {name}.key -out request"));
        dir.write("extensions", extensions);
        let by = if name == issuer { format!("-key {name}.key") } else { format!("-CA {issuer} -CAkey {issuer}.key") };
        openssl(&format!("x509 -req -in request {by} -extfile extensions -out {name}"));
    };
    let read = |name: &str| std::fs::read(dir.join(name)).unwrap();
    issue("root", "root", "root", "basicConstraints = critical, CA:true, pathlen:0");
    issue("middle", "middle", "root", "basicConstraints = critical, CA:true");
    issue("good", "app", "root", "keyUsage = digitalSignature\nextendedKeyUsage = clientAuth");
    issue("revoked", "app", "root", "basicConstraints = CA:false");
    issue("for_servers", "app", "root", "extendedKeyUsage = serverAuth");
    issue("no_signer", "app", "root", "keyUsage = dataEncipherment");
    issue("critical", "app", "root", "1.2.3.4 = critical, DER:05:00");
    issue("too_deep", "app", "middle", "basicConstraints = CA:false");
    dir.write("too_deep", [read("too_deep"), read("middle")].concat());
    dir.write("index", "");
    dir.write("ca.conf", "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ndefault_md = sha256");
    openssl("ca -config ca.conf -cert root -keyfile root.key -revoke revoked");
    openssl("ca -config ca.conf -cert root -keyfile root.key -gencrl -crldays 2 -out crl");

    let tls = format!("{}\nauth.method = 'cert'\ntls.ca = {:?}", lines(&server, "require"), dir.join("root"));
    let names = ["good", "revoked", "for_servers", "no_signer", "critical", "too_deep"];
    for (more, admitted) in [(String::new(), &names[..2]), (format!("tls.crl = {:?}", dir.join("crl")), &names[..1])] {
        let (pgpin, _db) = serve(&format!("{tls}\n{more}"));
        let logs_in = |name: &&str| {
            let url = format!("postgres://app@127.0.0.1:{}/db?sslcert={name}&sslkey={name}.key", pgpin.port);
            let psql = Command::new(program("psql")).current_dir(dir.path()).args([&url, "-Xc", ""]).output();
            psql.unwrap().status.success()
        };
        assert_eq!(names.into_iter().filter(logs_in).collect::<Vec<_>>(), admitted);
    }
}

#[test]
fn the_key_exchange_uses_a_configured_curve() {
    let authority = Authority::new();
    let certificate = authority.server();
    let (pgpin, _db) = serve(&format!("{}\ntls.curves = ['secp384r1']", lines(&certificate, "require")));
    let mut config = authority.client_config(None);
    config.alpn_protocols = vec![b"postgresql".into()];
    let group = direct(pgpin.port, &config.into()).unwrap().negotiated_key_exchange_group().unwrap().name();
    assert_eq!(group, rustls::NamedGroup::secp384r1);
}

#[test]
fn set_changes_a_key_and_its_certificate_one_at_a_time() {
    let (first, second) = (Authority::new(), Authority::new());
    let (old, new) = (first.server(), second.server());
    let (pgpin, _db) = serve(&format!("{}\nadmins = ['app']", lines(&old, "prefer")));
    let gets_in = |authority: &Authority| pgpin.login("db").tls(authority.client_config(None)).try_connect().is_ok();
    let mut console = pgpin.console();
    let mut set = |key: &str, path: &std::path::Path| {
        console.query(format!("SET client_tls_{key}_file = '{}'", path.display())).error().is_none()
    };
    assert!(set("key", &new.key_path) && gets_in(&first));
    assert!(!set("ca", &second.cert_path), "nothing else may seem to take effect meanwhile");
    assert!(set("cert", &new.cert_path) && gets_in(&second));
}
