//! PgBouncer's files as operators and distributions write them.

use std::fs;

use pgpin::config::ldap::{Encryption, Entry, Scope};
use pgpin::config::{AuthMethod, Config, Endpoint, Error, Overrides, Source};

use crate::{assert_refused, files, ini};

/// Reads the first file from disk. `{dir}` in a file is the directory that they are all in.
fn from_disk(files: &[(&str, &[u8])]) -> Result<Config, Error> {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let text = bytes.iter().copied().map(char::from).collect::<String>();
        let text = text.replace("{dir}", dir.path().to_str().unwrap());
        fs::write(dir.path().join(name), text.chars().map(|latin1| latin1 as u8).collect::<Vec<_>>()).unwrap();
    }
    Config::load(Source::named(dir.path().join(files[0].0).to_str().unwrap()), Overrides::default())
}

#[test]
fn an_operators_file_that_names_itself_is_read() {
    let text = b"[pgbouncer]\n%include {dir}/empty.ini\n[pgbouncer]\nconffile = {dir}/~operator.ini\n\
        auth_file = {dir}/users.txt\nauth_user = finder\nlisten_addr = *\nunix_socket_dir =\n\
        [databases]\n* = host=primary port=5432";
    let config = from_disk(&[("~operator.ini", text), ("empty.ini", b""), ("users.txt", b"\"finder\" \"x\"")]);
    assert_eq!(config.unwrap().listen.addresses, [Endpoint::new("*", 6432)]);
}

#[test]
fn latin1_is_taken_in_a_comment_and_named_elsewhere() {
    let main =
        b"; r\xe9glages\n[pgbouncer] # \xe9\nauth_type = hba\nauth_hba_file = {dir}/hba\nauth_file = {dir}/users";
    let load = |hba: &[u8], users: &[u8]| from_disk(&[("a.ini", main), ("hba", hba), ("users", users)]);
    let config = load(b"# \xe9\nhost all all all md5 # \xe9", b"; \xe9\n\"a\" \"b\" \xe9").unwrap();
    assert_eq!((config.auth.hba.len(), config.auth.passwords.len()), (1, 1));
    assert_refused(load(b"\nhost all ren\xe9 all reject", b""), &["hba:2", "UTF-8"]);
    assert_refused(load(b"", b"\n\"a\" \"hunter2\xe9\""), &["users:2", "UTF-8"]);
    assert_refused(from_disk(&[("a.ini", b"[pgbouncer]\nadmin_users = ren\xe9")]), &["a.ini:2", "UTF-8"]);
    assert_refused(from_disk(&[("a.ini", b"\xff\xfe[\0p\0")]), &["a.ini:1", "UTF-8"]);

    let toml = b"# \xe9\ndatabases.a.url = 'postgres://db'\nusers.a.password_file = 'password'";
    assert!(from_disk(&[("a.toml", toml), ("password", b"x")]).is_ok());
    assert_refused(from_disk(&[("a.toml", toml), ("password", b"hunter2\xe9")]), &["a.toml:3", "UTF-8"]);
    for text in [&b"\nadmins = ['ren\xe9']"[..], b"\nren\xe9 = 1", b"\n[users.'ren\xe9']"] {
        assert_refused(from_disk(&[("a.toml", text)]), &["a.toml:2", "UTF-8"]);
    }
}

#[test]
fn a_reset_query_is_judged_only_where_pgbouncer_would_run_it() {
    let with = |lines: &str| ini(&format!("[databases]\na = host=db\n[pgbouncer]\n{lines}"));
    for query in ["", "''", "\"\"", "'DISCARD ALL'", "\"DISCARD ALL;\"", "SET ROLE NONE; DISCARD ALL"] {
        assert!(with(&format!("server_reset_query = {query}")).is_ok(), "{query}");
    }
    let own = "server_reset_query = SELECT forget()\npool_mode = transaction";
    assert!(with(own).is_ok());
    for more in
        ["server_reset_query_always = 1", "[databases]\nb = pool_mode=session", "[users]\nu = pool_mode=session"]
    {
        assert_refused(with(&format!("{own}\n{more}")), &["server_reset_query", "not be safe"]);
    }
}

#[test]
fn odd_values_that_pgbouncer_takes_are_taken() {
    let with = |lines: &str| ini(&format!("[pgbouncer]\n{lines}")).unwrap();
    assert_eq!(with("stats_period = 0").stats_period.as_secs(), 60);
    for (text, mode) in [("777", 0o777), ("660", 0o660), ("0777", 0o777), ("511", 0o777)] {
        assert_eq!(with(&format!("unix_socket_mode = {text}")).listen.socket_mode, mode);
    }
    assert_eq!(with("[databases]\na = auth_user=u auth_dbname=pgbouncer").auth_query("a"), None);
    assert!(with("client_tls_ecdhcurve = secp521r1").tls.policy.groups.is_empty());
    let tls = "client_tls_sslmode = allow\nclient_tls_cert_file = a\nclient_tls_key_file = b";
    assert_eq!(with(&format!("{tls}\nclient_tls_ecdhcurve = secp384r1")).tls.policy.groups, [0x18]);
}

#[test]
fn parameters_that_pgbouncer_tracks_are_not_ignored() {
    let ignored = |lines: &str| {
        let list = "extra_float_digits, TimeZone,datestyle client_encoding application_name IntervalStyle search_path";
        ini(&format!("[pgbouncer]\nignore_startup_parameters = {list}\n{lines}")).unwrap().ignore_startup_parameters
    };
    assert_eq!(ignored(""), ["extra_float_digits", "search_path"]);
    assert_eq!(ignored("track_extra_parameters = search_path"), ["extra_float_digits", "intervalstyle"]);
}

#[test]
fn a_missing_user_list_is_an_error_only_if_logins_need_it() {
    let with = |lines: &str| ini(&format!("[pgbouncer]\nauth_file = nowhere\n{lines}"));
    for lines in ["auth_type = any", "auth_type = trust", "auth_user = finder"] {
        let config = with(lines).unwrap();
        assert!(config.auth.has_user_list && config.notes[0].contains("does not exist"), "{:?}", config.notes);
    }
    assert_refused(with("auth_type = scram-sha-256"), &["cannot read nowhere"]);

    let dir = tempfile::tempdir().unwrap();
    let [main, users] = ["a.ini", "users"].map(|name| dir.path().join(name));
    fs::write(&main, format!("[pgbouncer]\nauth_type = trust\nauth_file = {}", users.display())).unwrap();
    fs::write(&users, "\"a\" \"\"").unwrap();
    let config = Config::load(Source::Ini(main), Overrides::default()).unwrap();
    fs::remove_file(users).unwrap();
    assert_refused(config.reload(), &["gone"]);
}

#[test]
fn a_line_with_an_unsupported_method_refuses_whoever_it_matches() {
    let hba = "local all all peer\nhost all all 127.0.0.1/32 ident\nhost all all ::1/128 ident map=x\n\
        host all all all ldap ldapurl=ldaps://a/b ldaptls=1\nhost all all all md5";
    let text = "[pgbouncer]\nauth_type = hba\nauth_hba_file = hba";
    let config = Config::from_ini(text, &files(&[("hba", hba)])).unwrap();
    let methods: Vec<_> = config.auth.hba.iter().map(|rule| rule.method).collect();
    assert_eq!(
        methods,
        [AuthMethod::Peer, AuthMethod::Reject, AuthMethod::Reject, AuthMethod::Reject, AuthMethod::Md5]
    );
    assert_eq!(config.notes[0], "hba:2: ident is not supported, so this line refuses whoever it matches");
}

#[test]
fn ldap_options_read_as_in_postgres() {
    let with = |options: &str| ini(&format!("[pgbouncer]\nauth_type = ldap\nauth_ldap_options = {options}"));
    let ldap =
        with("ldapserver=\"a b:7\" ldaptls=1,ldapprefix=uid= ldapsuffix=\",dc=x,dc=y\"").unwrap().auth.ldap.unwrap();
    assert_eq!(ldap.servers, [Endpoint::new("a", 389), Endpoint::new("b", 7)]);
    let named = Entry::Named { prefix: "uid=".into(), suffix: ",dc=x,dc=y".into() };
    assert_eq!((ldap.encryption, ldap.entry), (Encryption::StartTls, named));

    let config = with("ldapurl=\"ldaps://a/dc=x%20y?cn?one\" ldapbinddn=cn=me,dc=x ldapbindpasswd=hunter2").unwrap();
    assert!(!format!("{config:?} {:?} {:?}", config.settings(), config.origins()).contains("hunter2"));
    let ldap = config.auth.ldap.unwrap();
    let Entry::Searched(search) = ldap.entry else { panic!("{ldap:?}") };
    assert_eq!((ldap.servers, ldap.encryption), (vec![Endpoint::new("a", 636)], Encryption::Ldaps));
    assert_eq!([search.base, search.filter, search.bind_dn], ["dc=x y", "(cn=$username)", "cn=me,dc=x"]);
    assert_eq!(search.scope, Scope::One);

    for (options, part) in [
        ("ldapbasedn=dc=x", "needs ldapserver"),
        ("ldapserver=a", "needs ldapbasedn"),
        ("ldapserver=a ldapbasedn=b ldapprefix=c", "cannot be mixed"),
        ("ldapserver=a ldapbasedn=b ldaptls=yes", "ldaptls"),
        ("ldapserver=a ldapbasedn=b ldapsearchfilter=(uid", "not an LDAP filter"),
        ("ldapserver=a ldapbasedn=b ldapbindpasswd=my hunter2", "quotes"),
        ("ldapservr=a", "nearest is \"ldapserver\""),
    ] {
        assert_refused(with(options), &["pgbouncer.ini:3", part]);
    }
}
