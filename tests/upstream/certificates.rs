//! Chains of certificates, also of the X.509 version 1 that the recipes in Postgres's manual make. libpq is the oracle.

use std::fs;
use std::process::Command;

use crate::dialer::{Dialer, password};
use crate::support::cluster::program;
use crate::support::{Authority, Cluster, PASSWORD, Pgpin, Scratch, output_of};

const AUTHORITY: &str = "basicConstraints = critical, CA:true";
const LEAF: &str = "basicConstraints = CA:false";

/// Each certificate is a file of its name, beside its key.
struct Office(Scratch);

impl Office {
    fn new() -> Self {
        let office = Self(Scratch::new());
        office.issue("root", "root", AUTHORITY);
        office
    }

    fn openssl(&self, line: &str) {
        output_of(Command::new("openssl").current_dir(self.0.path()).args(line.split(' ')));
    }

    /// With no extensions, it is of version 1.
    fn issue(&self, name: &str, issuer: &str, extensions: &str) {
        self.issue_for(2, name, issuer, extensions);
    }

    fn issue_for(&self, days: i32, name: &str, issuer: &str, extensions: &str) {
        let openssl = |line: String| self.openssl(&line);
        let key = if name == "root" { "rsa:2048" } else { "ec -pkeyopt ec_paramgen_curve:P-256" };
        openssl(format!("req -new -nodes -newkey {key} -subj /CN={name} -keyout {name}.key -out request"));
        self.0.write("extensions", extensions);
        let signer =
            if name == issuer { format!("-signkey {name}.key") } else { format!("-CA {issuer} -CAkey {issuer}.key") };
        let extensions = if extensions.is_empty() { "" } else { " -extfile extensions" };
        openssl(format!("x509 -req -in request -days {days} -set_serial 7 {signer} -out {name}{extensions}"));
    }

    /// A server that shows a new certificate for `localhost`, and then these.
    fn serve(&self, chain: &[&str], conf: &str) -> Cluster {
        self.serve_as("localhost", "", chain, conf)
    }

    fn serve_as(&self, name: &str, extensions: &str, chain: &[&str], conf: &str) -> Cluster {
        self.issue(name, chain[0], extensions);
        let (authority, read) = (Authority::new(), |name: &str| fs::read(self.0.join(name)).unwrap());
        let certificate = authority.server();
        let shown: Vec<_> = [name].iter().chain(chain).flat_map(|name| read(name)).collect();
        fs::write(&certificate.cert_path, shown).unwrap();
        fs::write(&certificate.key_path, read(&format!("{name}.key"))).unwrap();
        Cluster::builder().tls(&authority, &certificate).conf(conf).start()
    }

    /// Whether pgpin and libpq, which must agree, get in with this root.
    #[track_caller]
    fn admits(&self, cluster: &Cluster, host: &str, mode: &str) -> bool {
        let (pgpin, libpq) = self.verdicts(&["root"], cluster, host, mode);
        assert_eq!(pgpin, libpq);
        pgpin
    }

    /// Whether pgpin gets in with these in its `sslrootcert`, and whether libpq does.
    fn verdicts(&self, trusted: &[&str], cluster: &Cluster, host: &str, mode: &str) -> (bool, bool) {
        let trusted: Vec<_> = trusted.iter().flat_map(|name| fs::read(self.0.join(name)).unwrap()).collect();
        let (port, root) = (cluster.port, self.0.write("trusted", trusted));
        let query = format!("sslmode={mode}&channel_binding=require&sslrootcert={}", root.display());
        let url = format!("postgres://app:{PASSWORD}@{host}:{port}/postgres?{query}");
        let libpq = Command::new(program("psql")).args([&url, "-Xc", ""]).output().unwrap();
        let pgpin = Dialer::new(&url).verify(password(PASSWORD));
        (pgpin.is_ok(), libpq.status.success())
    }
}

#[test]
fn a_version_1_certificate_is_encrypted_to_and_verified_under_either_protocol() {
    let (office, namesake) = (Office::new(), Office::new());
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        let cluster = office.serve(&["root"], &format!("ssl_max_protocol_version = '{protocol}'"));
        for mode in ["prefer", "require"] {
            let dialer = Dialer::new(&format!("postgres://127.0.0.1:{}/postgres?sslmode={mode}", cluster.port));
            assert!(dialer.dial().unwrap().identity.tls);
        }
        assert!(office.admits(&cluster, "localhost", "verify-full"));
        assert!(office.admits(&cluster, "127.0.0.1", "verify-ca"));
        assert!(!office.admits(&cluster, "127.0.0.1", "verify-full"));
        assert!(!namesake.admits(&cluster, "localhost", "verify-ca"));
    }
}

#[test]
fn only_an_authority_may_stand_between_it_and_the_root() {
    let office = Office::new();
    office.issue("last", "root", &format!("{AUTHORITY}, pathlen:0"));
    for (issuer, extensions, is_admitted) in [
        ("root", AUTHORITY, true),
        ("root", "", false),
        ("root", "basicConstraints = CA:false", false),
        ("root", &format!("{AUTHORITY}\nkeyUsage = digitalSignature"), false),
        ("root", &format!("{AUTHORITY}\nextendedKeyUsage = clientAuth"), false),
        ("root", &format!("{AUTHORITY}\n1.2.3.4 = critical, DER:05:00"), false),
        ("last", AUTHORITY, false),
    ] {
        office.issue("middle", issuer, extensions);
        let cluster = office.serve(&["middle", issuer], "");
        assert_eq!(office.admits(&cluster, "localhost", "verify-full"), is_admitted, "{issuer}: {extensions}");
    }
}

#[test]
fn a_trusted_certificate_vouches_only_for_what_it_may_issue() {
    let office = Office::new();
    let elsewhere = format!("{AUTHORITY}\nnameConstraints = permitted;DNS:example.com");
    let named = "subjectAltName = DNS:localhost";
    office.issue("middle", "root", AUTHORITY);
    office.issue("old_root", "old_root", "");
    office.issue("old_peer", "root", "");
    office.issue("peer", "root", LEAF);
    office.issue("loner", "loner", LEAF);
    office.issue("no_signer", "root", &format!("{AUTHORITY}\nkeyUsage = digitalSignature"));
    office.issue("for_clients", "for_clients", &format!("{AUTHORITY}\nextendedKeyUsage = clientAuth"));
    office.issue("for_servers", "for_servers", &format!("{AUTHORITY}\nextendedKeyUsage = serverAuth"));
    office.issue("limited", "limited", &elsewhere);
    office.issue("under_limited", "limited", AUTHORITY);
    office.issue_for(-1, "expired", "expired", AUTHORITY);
    let mut wrong = Vec::new();
    for (issuer, trusted, leaves, is_admitted) in [
        ("middle", &["middle", "root"][..], &["", named][..], true),
        ("middle", &["middle", "old_root"], &[named], false),
        ("old_root", &["old_root"], &["", named], true),
        ("old_peer", &["old_peer", "root"], &["", named], false),
        ("peer", &["peer", "root"], &[named], false),
        ("loner", &["loner"], &[named], false),
        ("no_signer", &["root"], &[named], false),
        ("for_clients", &["for_clients"], &[named], false),
        ("for_servers", &["for_servers"], &[""], true),
        ("under_limited", &["under_limited", "limited"], &[named], false),
        ("expired", &["expired"], &[named], false),
    ] {
        for leaf in leaves {
            let cluster = office.serve_as("localhost", leaf, &[issuer], "");
            let verdicts = office.verdicts(trusted, &cluster, "localhost", "verify-full");
            if verdicts != (is_admitted, is_admitted) {
                wrong.push(format!("{leaf:?} by {issuer} under {trusted:?}: {verdicts:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_common_name_does_not_escape_an_authority_that_limits_names() {
    let office = Office::new();
    for (limit, is_admitted) in [("", true), ("nameConstraints = permitted;DNS:example.com", false)] {
        office.issue("middle", "root", &format!("{AUTHORITY}\n{limit}"));
        // OpenSSL holds a common name against the limit only if it has a dot.
        let cluster = office.serve_as("127.0.0.1", LEAF, &["middle"], "");
        assert_eq!(office.admits(&cluster, "127.0.0.1", "verify-full"), is_admitted);
    }
}

#[test]
fn a_servers_own_extensions_and_the_roots_path_length_count() {
    let office = Office::new();
    office.issue("last", "last", &format!("{AUTHORITY}, pathlen:0"));
    office.issue("middle", "last", AUTHORITY);
    for (chain, extensions, is_admitted) in [
        ("last", "keyUsage = digitalSignature", true),
        ("last", "keyUsage = cRLSign", false),
        ("last", "extendedKeyUsage = clientAuth", false),
        ("last", "1.2.3.4 = critical, DER:05:00", false),
        ("middle", LEAF, false),
    ] {
        let cluster = office.serve_as("localhost", extensions, &[chain], "");
        let verdicts = office.verdicts(&["last"], &cluster, "localhost", "verify-full");
        assert_eq!(verdicts, (is_admitted, is_admitted), "{extensions} by {chain}");
    }
}

#[test]
fn host_names_match_as_in_libpq() {
    let office = Office::new();
    for (name, alternatives, expected) in [
        ("localhost", "DNS:other", [false, false]),
        ("localhost", "IP:127.0.0.1", [true, true]),
        ("other", "DNS:LOCALHOST, DNS:127.0.0.1", [true, true]),
        ("127.0.0.1", "DNS:*.localhost", [false, true]),
        ("127.0.0.1", "IP:10.0.0.1, DNS:local*", [false, false]),
    ] {
        let cluster = office.serve_as(name, &format!("subjectAltName = {alternatives}"), &["root"], "");
        let verdicts = ["localhost", "127.0.0.1"].map(|host| office.verdicts(&["root"], &cluster, host, "verify-full"));
        assert_eq!(verdicts.map(|(pgpin, _)| pgpin), expected, "{name} with {alternatives}");
        // Before version 15, libpq takes an address for a host name like any other.
        let knows_address = cluster.version() >= 150_000 || alternatives.contains("DNS:127.0.0.1");
        let of_libpq = [expected[0], expected[1] && knows_address];
        assert_eq!(verdicts.map(|(_, libpq)| libpq), of_libpq, "libpq, for {name} with {alternatives}");
    }
}

#[test]
fn a_revoked_server_is_refused() {
    let office = Office::new();
    let cluster = office.serve(&["root"], "");
    office.0.write("index", "");
    office.0.write("ca.conf", "[ca]\ndefault_ca = own\n[own]\ndatabase = index\ndefault_md = sha256");
    let ca = "ca -config ca.conf -cert root -keyfile root.key";
    for is_revoked in [false, true] {
        if is_revoked {
            office.openssl(&format!("{ca} -revoke localhost"));
        }
        let dir = Scratch::new();
        office.openssl(&format!("{ca} -gencrl -crldays 2 -out {}", dir.join("list.crl").display()));
        office.openssl(&format!("rehash {}", dir.path().display()));
        for (key, path) in [("sslcrl", dir.join("list.crl")), ("sslcrldir", dir.path().into())] {
            let mode = format!("verify-full&{key}={}", path.display());
            assert_eq!(office.admits(&cluster, "localhost", &mode), !is_revoked, "{key}");
        }
    }
}

#[test]
fn sslpassword_opens_an_encrypted_key() {
    let office = Office::new();
    office.issue("app", "root", LEAF);
    office.openssl("pkey -in app.key -aes256 -passout pass:open -out locked.key");
    let (certificate, key) = (office.0.join("app"), office.0.join("locked.key"));
    let loads = |password: &str| {
        let url =
            format!("postgres://db?sslcert={}&sslkey={}&sslpassword={password}", certificate.display(), key.display());
        Pgpin::command().args(["check", &url]).output().unwrap().status.success()
    };
    assert_eq!(["open", "wrong", ""].map(loads), [true, false, false]);
}
