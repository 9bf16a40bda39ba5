use std::path::Path;

use pgpin::config::hba::{self, Name, Rule, Transport};
use pgpin::config::{AuthMethod, Config, Error};

use crate::{DATABASE, assert_refused, files, from_windows, ini, toml};

fn rules(text: &str) -> Result<Vec<Rule>, Error> {
    let lists = [("etc/admins", "# operators\nann, bob\n\"@cy\""), ("etc/loop", "@loop")];
    hba::parse_rules(text, Path::new("etc/hba.conf"), &files(&lists))
}

fn exact<const N: usize>(names: [&str; N]) -> Vec<Name> {
    names.map(|name| Name::Exact(name.into())).into()
}

#[test]
fn hba_lines_read_as_in_postgres() {
    let text = "# TYPE DATABASE USER ADDRESS METHOD\n\
        local\tall @admins peer map=\"the ops\" # comment\n\
        hostssl sameuser,replication , \"all\" all \\\n  10.1.2.3/8 cert\n\
        host \"a#b\" zoë 192.168.0.0 255.255.0.0 password\n\
        hostnossl all all all reject";
    let rules = rules(&from_windows(text)).unwrap();
    assert_eq!((rules[0].transport, &rules[0].users), (Transport::Local, &exact(["ann", "bob", "@cy"])));
    assert_eq!((rules[0].map.as_deref(), rules[0].origin.as_str()), (Some("the ops"), "etc/hba.conf:2"));
    assert_eq!(rules[1].databases, [Name::SameUser, Name::Replication, Name::Exact("all".into())]);
    assert_eq!(rules[1].address, "10.0.0.0/8".parse().ok());
    assert_eq!((&rules[2].databases, rules[2].method), (&exact(["a#b"]), AuthMethod::Plain));
    assert_eq!(rules[2].address, "192.168.0.0/16".parse().ok());
    assert_eq!((rules[3].address, rules[3].method, rules.len()), (None, AuthMethod::Reject, 4));
}

#[test]
fn a_continued_hba_line_gains_no_space() {
    let joined = rules("host \"a#\\\nb\" inter\\\nns all reject").unwrap();
    assert_eq!((&joined[0].databases, &joined[0].users), (&exact(["a#b"]), &exact(["interns"])));
    assert_refused(rules("host all all all reject \\\n"), &["last line"]);
}

#[test]
fn an_hba_line_that_cannot_be_obeyed_is_never_skipped() {
    for (line, part) in [
        ("host all +interns all reject", "+interns"),
        ("host all \"/^ap{1,2}$\" all reject", "regular expression"),
        ("host samerole all all reject", "samerole"),
        ("host all all samenet reject", "samenet"),
        ("host all all db.example reject", "host names"),
        ("host all all 10.0.0.1 reject", "netmask"),
        ("host all all ::1 255.0.0.0 reject", "netmask"),
        ("host all all 10.0.0.0 255.0.255.0 reject", "netmask"),
        ("host all all all ldap ldapbindpasswd=hunter2", "ldap"),
        ("host all all all mdd5", "mdd5"),
        ("host all all all any", "any"),
        ("host all all all peer", "local"),
        ("hostssl all all all md5 clientcert=verify-full", "clientcert"),
        ("host all all all md5 map=m", "map="),
        ("hostgssenc all all all reject", "hostgssenc"),
        ("host all all all", "expected"),
        ("host \"all all all reject", "closing"),
        ("# not yet \\\nhost all all all trust", "hides the next line"),
        ("host all @missing all reject", "cannot read"),
        ("host all @loop all reject", "nested"),
    ] {
        assert_refused(rules(&format!("\n{line}")), &["etc/hba.conf:2", part]);
    }
}

#[test]
fn an_hba_file_and_its_maps_are_loaded_together() {
    let load = |auth: &str, ident| {
        let text = format!("[auth]\nhba_file = 'hba'\nident_file = 'ident'\n{auth}{DATABASE}");
        Config::from_toml(&text, &files(&[("hba", "local all all peer map=ops"), ("ident", ident)]))
    };
    let auth = load("", "ops root all\nops \"a b\" \"all\"").unwrap().auth;
    assert_eq!((auth.method, &auth.ident[0].role), (AuthMethod::Hba, &Name::All));
    assert_eq!((auth.ident[1].system_user.as_str(), &auth.ident[1].role), ("a b", &Name::Exact("all".into())));
    assert_refused(load("", "other root all"), &["hba:1", "\"ops\""]);
    assert_refused(load("", r"ops /^(.*)$ \1"), &["ident:1", "regular expressions"]);
    assert_refused(load("method = 'trust'", ""), &["would ignore these rules"]);
}

#[test]
fn no_client_gets_a_role_that_it_has_not_proved() {
    let two = "[databases.a]\nurl = 'postgres://a:hunter2@db'\n[databases.b]\nurl = 'postgres://b:hunter2@db'";
    assert_refused(toml(two), &["[users.NAME]"]);
    assert_refused(toml(&format!("[auth]\nmethod = 'postgres'\n{two}")), &["remove the password"]);

    let passwordless = toml("[databases.a]\nurl = 'postgres://owner@db'").unwrap();
    assert_eq!(passwordless.auth.method, AuthMethod::Postgres);
    assert_eq!(passwordless.route("a", "guest"), None);
    assert_eq!(passwordless.route("a", "owner").unwrap().pool.user, "owner");

    let any = ini("[databases]\nfree = host=db\nfixed = host=db user=web\n[pgbouncer]\nauth_type = any").unwrap();
    assert_eq!(any.route("free", "postgres"), None);
    assert_eq!(any.route("fixed", "postgres").unwrap().pool.user, "web");
}
