//! Logins that a real slapd decides.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::rig::{current_user, launch, serve};
use crate::support::{Authority, Certificate, Cluster, Pgpin, Process, Scratch, free_port, output_of};

/// Each name is also that entry's `uid`.
const PEOPLE: [(&str, &str, &str); 5] = [
    ("app", "ou=staff,dc=test", "secret"),
    ("ann", "ou=staff,dc=test", "anns"),
    ("twin", "ou=staff,dc=test", "twins"),
    ("twin", "dc=test", "twins"),
    ("finder", "dc=test", "finders"),
];

/// Only `finder` may search.
struct Slapd {
    port: u16,
    tls_port: u16,
    authority: Authority,
    process: Process,
    _files: (Scratch, Certificate),
}

impl Slapd {
    fn start() -> Self {
        let slapd = env::var_os("SLAPD_BIN").map_or("/usr/sbin/slapd".into(), PathBuf::from);
        // The program is ROOT/usr/sbin/slapd, whether it was installed or only unpacked.
        let root = slapd.ancestors().nth(3).unwrap_or(Path::new("/")).display().to_string();
        let (dir, authority) = (Scratch::new(), Authority::new());
        let certificate = authority.server();
        std::fs::create_dir(dir.join("data")).unwrap();
        let conf = format!(
            "include {root}/etc/ldap/schema/core.schema\ninclude {root}/etc/ldap/schema/cosine.schema\n\
             allow bind_anon_dn\nTLSCertificateFile {:?}\nTLSCertificateKeyFile {:?}\n\
             database ldif\nsuffix dc=test\ndirectory {:?}\n\
             access to * by dn=uid=finder,dc=test read by anonymous auth\n",
            certificate.cert_path,
            certificate.key_path,
            dir.join("data")
        );
        let people = PEOPLE.map(|(name, parent, password)| {
            let classes = "objectClass: account\nobjectClass: simpleSecurityObject";
            format!("dn: uid={name},{parent}\n{classes}\nuid: {name}\nuserPassword: {password}\n")
        });
        let entries = format!(
            "dn: dc=test\nobjectClass: domain\ndc: test\n\n\
             dn: ou=staff,dc=test\nobjectClass: organizationalUnit\nou: staff\n\n{}",
            people.join("\n")
        );
        let (conf, entries) = (dir.write("slapd.conf", conf), dir.write("entries", entries));
        output_of(Command::new(&slapd).args(["-T", "add", "-f"]).arg(&conf).arg("-l").arg(entries));

        let (port, tls_port) = (free_port(), free_port());
        let urls = format!("ldap://127.0.0.1:{port} ldaps://127.0.0.1:{tls_port}");
        let mut command = Command::new(&slapd);
        command.args(["-d", "none", "-h", &urls, "-f"]).arg(conf);
        let mut process = Process::spawn(&mut command, &dir.join("log"), Signal::SIGKILL);
        process.wait_for_port(tls_port);
        Self { port, tls_port, authority, process, _files: (dir, certificate) }
    }

    fn simple_bind(&self) -> String {
        format!(r#"ldapserver=127.0.0.1 ldapport={} ldapprefix=uid= ldapsuffix=",ou=staff,dc=test""#, self.port)
    }
}

/// The SQLSTATE of a refusal, or else the role.
fn outcome(pgpin: &Pgpin, user: &str, password: &str) -> String {
    match pgpin.login("db").user(user).password(password).try_connect() {
        Ok(mut client) => client.sql("SELECT current_user"),
        Err(failure) => failure.error().code().into(),
    }
}

#[test]
fn the_directory_decides_by_a_bind_or_by_a_search() {
    let (slapd, db) = (Slapd::start(), Cluster::shared().database());
    let (port, finder) = (slapd.port, r#"ldapbinddn="uid=finder,dc=test" ldapbindpasswd=finders"#);
    for (options, twin) in [
        (slapd.simple_bind(), "app"),
        (format!("ldapserver=127.0.0.1:{port} ldapbasedn=dc=test {finder}"), "28000"),
        (format!(r#"ldapurl="ldap://127.0.0.1:{port}/ou=staff,dc=test??one?(|(uid=$username)(l=x))" {finder}"#), "app"),
    ] {
        let pgpin = launch(&db, &format!("databases.db.url = '{}'\nauth.ldap_options = '{options}'", db.url())).start();
        assert_eq!([outcome(&pgpin, "ann", "anns"), outcome(&pgpin, "twin", "twins")], ["app", twin], "{options}");
        for (user, password) in [("ann", "secret"), ("bob", "anns"), ("an*", "anns"), ("ann)(uid=*", "anns")] {
            assert_eq!(outcome(&pgpin, user, password), "28000", "{user} under {options}");
        }
        // This slapd takes a name with no password for an anonymous bind.
        assert_eq!(outcome(&pgpin, "ann", ""), "28P01");
        assert!(!pgpin.log().contains("anns") && !pgpin.log().contains("finders"));
    }
}

#[test]
fn a_name_cannot_reach_another_part_of_the_directory() {
    let (slapd, db) = (Slapd::start(), Cluster::shared().database());
    let options = slapd.simple_bind().replace(",ou=staff", "");
    let pgpin = launch(&db, &format!("databases.db.url = '{}'\nauth.ldap_options = '{options}'", db.url())).start();
    assert_eq!([outcome(&pgpin, "twin", "twins"), outcome(&pgpin, "ann,ou=staff", "anns")], ["app", "28000"]);
}

#[test]
fn a_rule_chooses_ldap_and_the_clients_password_opens_the_backend() {
    let (slapd, db) = (Slapd::start(), Cluster::shared().database());
    let hba = format!("host all app all ldap {}\nhost all all all ident", slapd.simple_bind());
    let pgpin = launch(&db, "auth.hba_file = 'hba'").file("hba", &hba).start();
    assert_eq!(current_user(&pgpin.login("db")), "app");
    assert_eq!(pgpin.login("db").password("anns").refusal().message(), "LDAP authentication failed for user \"app\"");
    assert_eq!(outcome(&pgpin, "ann", "anns"), "28000");
    pgpin.wait_for_log("hba:2 asks for ident");
}

#[test]
fn tls_to_the_directory_is_verified() {
    let (slapd, db, stranger) = (Slapd::start(), Cluster::shared().database(), Authority::new());
    let ldaps = slapd.simple_bind().replace(&slapd.port.to_string(), &slapd.tls_port.to_string()) + " ldapscheme=ldaps";
    for options in [slapd.simple_bind() + " ldaptls=1", ldaps] {
        for (conf, expected) in [
            (format!("TLS_CACERT {}", slapd.authority.cert_path.display()), "app"),
            (format!("TLS_CACERT {}", stranger.cert_path.display()), "08004"),
            (format!("TLS_CACERTDIR {}", slapd.authority.cert_path.parent().unwrap().display()), "app"),
            (String::new(), "08004"),
            ("TLS_REQCERT never".into(), "app"),
        ] {
            let launch = launch(&db, &format!("auth.ldap_options = '{options}'"));
            let pgpin = launch.file("ldap.conf", &format!("TLS_REQCERT demand\n{conf}")).env("LDAPCONF", "ldap.conf");
            assert_eq!(outcome(&pgpin.start(), "app", "secret"), expected, "{options} with {conf:?}");
        }
    }
}

#[test]
fn start_tls_on_the_port_of_ldaps_fails_without_waiting() {
    let slapd = Slapd::start();
    let options = format!("{} ldapport={} ldaptls=1", slapd.simple_bind(), slapd.tls_port);
    let (pgpin, _db) = serve(&format!("auth.ldap_options = '{options}'"));
    assert_eq!(outcome(&pgpin, "app", "secret"), "08004");
    assert!(!pgpin.wait_for_log("no server answered").contains("no answer in"));
}

#[test]
fn the_next_server_is_tried_and_with_none_nobody_gets_in() {
    let (mut first, mut second) = (Slapd::start(), Slapd::start());
    let servers = format!(r#"ldapserver="127.0.0.1:{} 127.0.0.1:{}""#, first.port, second.port);
    let (pgpin, _db) = serve(&format!("auth.ldap_options = '{} {servers}'", first.simple_bind()));
    first.process.end();
    assert_eq!(outcome(&pgpin, "app", "secret"), "app");
    second.process.end();
    assert_eq!(outcome(&pgpin, "app", "secret"), "08004");
}
