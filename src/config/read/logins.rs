//! Who may log in: the users, the method, and the rules and LDAP options that go with it.

use super::reader::Reader;
use super::value::Value;
use super::{Files, hba, keys, ldap, parse_userlist};
use crate::config::ldap::Encryption;
use crate::config::{Auth, AuthMethod, Config, Error, Secret, User};

/// Where the HBA rules, the ident maps and the LDAP options come from.
#[derive(Clone, Copy)]
pub enum Rules<'a> {
    Read(Files<'a>),
    /// They stay as they are, since an edit to them takes effect only when it is asked to.
    Keep(&'a Auth),
}

/// Fills `config.users` and `config.auth`, once the databases have been read.
pub fn read(reader: &Reader, rules: Rules, config: &mut Config) -> Result<(), Error> {
    users(reader, config)?;
    if config.overrides.trust {
        config.auth.method = AuthMethod::Trust;
    } else if reader.global("auth.method").is_none() {
        config.auth.method = infer_method(reader, config)?;
    }
    let asks_for_password =
        matches!(config.auth.method, AuthMethod::Scram | AuthMethod::Md5 | AuthMethod::Plain | AuthMethod::Hba);
    if reader.document.is_bare_url && asks_for_password && !config.auth.has_user_list && !config.looks_up_users() {
        list_login_of_urls(reader, config)?;
    }
    match rules {
        Rules::Read(files) => {
            let reader = &Reader::new(reader.document, files);
            access_rules(reader, config)?;
            ldap_options(reader, config)?;
        }
        Rules::Keep(Auth { hba, ident, ldap, .. }) => {
            (config.auth.hba, config.auth.ident, config.auth.ldap) = (hba.clone(), ident.clone(), ldap.clone());
        }
    }
    for rule in &config.auth.hba {
        if let Some(method) = rule.unsupported {
            let origin = &rule.origin;
            config.notes.push(format!("{origin}: {method} is not supported, so this line refuses whoever it matches"));
        }
    }
    missing_user_file(reader, config)
}

fn ldap_options(reader: &Reader, config: &mut Config) -> Result<(), Error> {
    let written = reader.global("auth.ldap_options").filter(|value| value.scalar() != Ok(""));
    match (written, config.auth.method) {
        (Some(value), AuthMethod::Ldap) => {
            config.auth.ldap = Some(value.with(|value| hba::parse_ldap_options(value.text()?))?);
        }
        // `SET` gives the two one at a time. Until it has given both, nobody can log in.
        (None, AuthMethod::Ldap) if reader.is_ini() => {
            config.notes.push("auth_type is ldap, so nobody can log in until auth_ldap_options is set".into());
        }
        (None, AuthMethod::Ldap) => return Err(Error::at(&reader.document.name, "ldap needs auth.ldap_options")),
        (Some(value), method) => {
            config
                .notes
                .push(value.entry.error(format_args!("it has no effect, as the method is {method}")).to_string());
        }
        (None, _) => {}
    }
    for options in config.auth.hba.iter_mut().filter_map(|rule| rule.ldap.as_mut()).chain(&mut config.auth.ldap) {
        if options.encryption != Encryption::Off {
            let trust = ldap::trust(&config.overrides.environment, reader.files);
            options.trust = trust.map_err(|message| Error::at("TLS for LDAP", message))?;
        }
    }
    Ok(())
}

/// PgBouncer starts without its `auth_file`. So does pgpin, unless a method has nothing else to check clients against.
fn missing_user_file(reader: &Reader, config: &mut Config) -> Result<(), Error> {
    use AuthMethod::{Cert, Md5, Peer, Plain, Scram};
    let Some(value) = reader.global("auth.file").filter(|_| config.auth.lacks_user_file) else { return Ok(()) };
    let mut methods = config.auth.hba.iter().map(|rule| rule.method).chain([config.auth.method]);
    if methods.any(|method| matches!(method, Scram | Md5 | Plain | Cert | Peer)) && !config.looks_up_users() {
        value.file()?;
    }
    config.notes.push(value.entry.error("the file does not exist, so it lists nobody").to_string());
    Ok(())
}

fn users(reader: &Reader, config: &mut Config) -> Result<(), Error> {
    config.auth.lacks_user_file = reader.is_ini() && reader.global("auth.file").is_some_and(Value::is_missing_file);
    let list = if config.auth.lacks_user_file { None } else { reader.global_file("auth.file")? };
    config.auth.has_user_list = reader.is_ini() || list.is_some();
    if let Some((path, text)) = list {
        config.auth.passwords = parse_userlist(&text, &path)?;
    }
    for (name, section) in &reader.document.users {
        let mut user = User::default();
        user.timeouts = reader.section(keys::USER, &mut user, &format!("users.{name}."), section)?;
        if let Some(password) = reader.password(section, "password", config)? {
            config.auth.passwords.insert(name.clone(), password);
            config.auth.has_user_list = true;
        }
        if let Some(previous) = reader.password(section, "previous_password", config)? {
            let refuse =
                |message| Error::at(&section.place, format_args!("user {name:?}: previous_password {message}"));
            let current = config.auth.passwords.get(name).ok_or_else(|| refuse("needs a password beside it"))?;
            if !go_together(current, &previous) {
                return Err(refuse("cannot be checked in one exchange with the password: give one in plain text"));
            }
            config.auth.previous_passwords.insert(name.clone(), previous);
        }
        config.users.insert(name.clone(), user);
    }
    // Methods that ask for no password need such a user listed. With an auth query, that would hide the real one.
    if config.auth.has_user_list && !reader.is_ini() && !config.looks_up_users() {
        for name in config.users.keys() {
            config.auth.passwords.entry(name.clone()).or_insert_with(|| "".into());
        }
    }
    Ok(())
}

/// A SCRAM exchange has one salt, and cannot check an md5 hash.
fn go_together(one: &Secret, other: &Secret) -> bool {
    let salt = |text: &str| Some(text.strip_prefix("SCRAM-SHA-256$")?.split_once('$')?.0.to_owned());
    let is_md5 = |text: &str| text.len() == 35 && text.starts_with("md5");
    match (salt(one.expose()), salt(other.expose())) {
        (Some(one), Some(other)) => one == other,
        (None, None) => true,
        _ => !is_md5(one.expose()) && !is_md5(other.expose()),
    }
}

/// The method of a TOML file or a URL that names none.
fn infer_method(reader: &Reader, config: &mut Config) -> Result<AuthMethod, Error> {
    if reader.global("auth.hba_file").is_some() {
        return Ok(AuthMethod::Hba);
    }
    if reader.global("auth.ldap_options").is_some_and(|value| value.scalar() != Ok("")) {
        return Ok(AuthMethod::Ldap);
    }
    if config.auth.has_user_list || config.looks_up_users() {
        return Ok(AuthMethod::Scram);
    }
    Ok(if list_login_of_urls(reader, config)? { AuthMethod::Scram } else { AuthMethod::Postgres })
}

/// Makes the user and password that all URLs share the one listed user. False if no URL has a password.
fn list_login_of_urls(reader: &Reader, config: &mut Config) -> Result<bool, Error> {
    let mut logins = config.databases.values().map(|entry| entry.url.user.clone().zip(entry.url.password.clone()));
    let first = logins.next().flatten();
    if logins.any(|login| login != first) {
        let message = "the URLs log in differently, so say who may use them: add [users.NAME] with a password";
        return Err(Error::at(&reader.document.name, message));
    }
    let Some((user, password)) = first else { return Ok(false) };
    if !config.commands.is_empty() {
        let note = "no users are listed, so clients must log in with the output of password_command: add [users.NAME]";
        config.notes.push(note.into());
    }
    config.auth.passwords.insert(user, password);
    config.auth.has_user_list = true;
    Ok(true)
}

fn access_rules(reader: &Reader, config: &mut Config) -> Result<(), Error> {
    let written = reader.global("auth.hba_file").filter(|value| value.scalar() != Ok(""));
    match (written, config.auth.method) {
        (None, AuthMethod::Hba) => Err(Error::at(&reader.document.name, "the method hba needs an HBA file")),
        (None, _) => Ok(()),
        (Some(value), AuthMethod::Hba) => {
            let (path, text) = value.file()?.unwrap_or_default();
            config.auth.hba = hba::parse_rules(&text, &path, reader.files)?;
            if let Some((path, text)) = reader.global_file("auth.ident_file")? {
                config.auth.ident = hba::parse_ident(&text, &path)?;
            }
            Ok(())
        }
        (Some(value), method) if reader.is_ini() => {
            config.notes.push(value.entry.error(format_args!("it is not read, as auth_type is {method}")).to_string());
            Ok(())
        }
        (Some(value), method) => Err(value.entry.error(format_args!("the method {method} would ignore these rules"))),
    }
}
