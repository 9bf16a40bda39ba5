//! The console's language: PgBouncer's commands and pgpin's own.

use crate::admin::Shutdown;
use crate::server::costs::Grouping;
use crate::sql::{Dialect, Token, TokenKind, redact, tokens};
use crate::wire::{PgError, SqlState};

/// Settings that drivers read or set on any connection, and the values that the console shows for them.
pub(super) const DRIVER_SETTINGS: [(&str, &str); 6] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("TimeZone", "GMT"),
    ("standard_conforming_strings", "on"),
    ("default_transaction_isolation", "read committed"),
    ("extra_float_digits", "1"),
];

/// One statement. Where a database is optional, `None` means all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Show(View),
    Help,
    /// A `SET` that drivers send on connecting, and that changes nothing.
    Ignored,
    Act(Action),
}

/// What only an admin may do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Set { name: String, value: String },
    Reload,
    ResetQueries,
    Pause(Option<String>),
    Resume(Option<String>),
    Reconnect(Option<String>),
    WaitClose(Option<String>),
    Kill(Option<String>),
    KillClient(u64),
    Disable(String),
    Enable(String),
    Shutdown(Shutdown),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    Activity,
    Queries(Grouping),
    Hosts,
    Capacity,
    Locks,
    Pins,
    Usage,
    Counters,
    Pools,
    Clients,
    Servers,
    Sockets,
    ActiveSockets,
    Stats,
    StatsTotals,
    StatsAverages,
    Totals,
    Databases,
    Users,
    Lists,
    Config,
    State,
    Version,
    Peers,
    PeerPools,
    Mem,
    DnsHosts,
    DnsZones,
    DriverSetting(&'static str, &'static str),
}

impl View {
    pub const NAMED: [(&'static str, Self); 28] = [
        ("ACTIVITY", Self::Activity),
        ("QUERIES", Self::Queries(Grouping::ApplicationAndStatement)),
        ("HOSTS", Self::Hosts),
        ("CAPACITY", Self::Capacity),
        ("LOCKS", Self::Locks),
        ("PINS", Self::Pins),
        ("USAGE", Self::Usage),
        ("COUNTERS", Self::Counters),
        ("POOLS", Self::Pools),
        ("CLIENTS", Self::Clients),
        ("SERVERS", Self::Servers),
        ("SOCKETS", Self::Sockets),
        ("ACTIVE_SOCKETS", Self::ActiveSockets),
        ("STATS", Self::Stats),
        ("STATS_TOTALS", Self::StatsTotals),
        ("STATS_AVERAGES", Self::StatsAverages),
        ("TOTALS", Self::Totals),
        ("DATABASES", Self::Databases),
        ("USERS", Self::Users),
        ("LISTS", Self::Lists),
        ("CONFIG", Self::Config),
        ("STATE", Self::State),
        ("VERSION", Self::Version),
        ("PEERS", Self::Peers),
        ("PEER_POOLS", Self::PeerPools),
        ("MEM", Self::Mem),
        ("DNS_HOSTS", Self::DnsHosts),
        ("DNS_ZONES", Self::DnsZones),
    ];
}

/// The commands of `text`, which semicolons separate. If one of them is wrong, none is returned.
pub fn parse(text: &[u8]) -> Result<Vec<Command>, PgError> {
    let all: Vec<_> = tokens(text, Dialect::default()).collect();
    let statements = all.split(|token| token.is_punct(b';')).filter(|statement| !statement.is_empty());
    statements.map(statement).collect()
}

/// An error as PgBouncer's console gives it: scripts expect this SQLSTATE for all of them.
pub(super) fn refusal(message: impl std::fmt::Display) -> PgError {
    PgError::new(SqlState::PROTOCOL_VIOLATION, message)
}

fn statement(tokens: &[Token<'_>]) -> Result<Command, PgError> {
    let invalid = || {
        // The value of a `SET` may be a secret, however it is spelled.
        let shown = if tokens.first().is_some_and(|verb| verb.is("set")) { 2 } else { usize::MAX };
        let words: Vec<_> = tokens.iter().take(shown).map(|token| token.text).collect();
        refusal(format_args!("invalid command '{}', use SHOW HELP;", redact(&words.join(&b' '), 100)))
    };
    let (verb, rest) = tokens.split_first().filter(|(verb, _)| verb.kind == TokenKind::Word).ok_or_else(invalid)?;
    if verb.is("set") {
        return set(rest).ok_or_else(invalid);
    }
    if let Some(command) = phrase(tokens) {
        return Ok(command);
    }
    let argument = match rest {
        [] => None,
        _ => Some(value(rest).filter(|name| !name.is_empty()).ok_or_else(invalid)?),
    };
    let action = match (&verb.text.to_ascii_lowercase()[..], argument) {
        (b"show" | b"select", Some(name)) => return show(&name).ok_or_else(invalid),
        (b"reload", None) => Action::Reload,
        (b"pause", database) => Action::Pause(database),
        (b"resume", database) => Action::Resume(database),
        (b"reconnect", database) => Action::Reconnect(database),
        (b"wait_close", database) => Action::WaitClose(database),
        (b"kill", database) => Action::Kill(database),
        (b"disable", Some(database)) => Action::Disable(database),
        (b"enable", Some(database)) => Action::Enable(database),
        (b"disable" | b"enable", None) => return Err(refusal("a database is required")),
        (b"kill_client", id) => Action::KillClient(id.and_then(|id| id.parse().ok()).ok_or_else(|| {
            refusal("invalid client pointer supplied").hint("Give the client_id from SHOW LOCKS or SHOW PINS.")
        })?),
        (b"shutdown", mode) => Action::Shutdown(match mode.map(|mode| mode.to_ascii_lowercase()).as_deref() {
            None => Shutdown::Now,
            Some("wait_for_servers") => Shutdown::WaitForServers,
            Some("wait_for_clients") => Shutdown::WaitForClients,
            Some(_) => return Err(invalid()),
        }),
        (b"suspend", None) => {
            return Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, "SUSPEND is not supported")
                .hint("Use PAUSE to restart Postgres, and a takeover to restart pgpin."));
        }
        _ => return Err(invalid()),
    };
    Ok(Command::Act(action))
}

/// The commands that are several fixed words.
fn phrase(tokens: &[Token<'_>]) -> Option<Command> {
    let phrases = [
        ("show queries by application", Command::Show(View::Queries(Grouping::Application))),
        ("show queries by statement", Command::Show(View::Queries(Grouping::Statement))),
        ("reset queries", Command::Act(Action::ResetQueries)),
    ];
    let is_said = |phrase: &str| {
        phrase.split(' ').count() == tokens.len() && phrase.split(' ').zip(tokens).all(|(word, token)| token.is(word))
    };
    phrases.into_iter().find_map(|(phrase, command)| is_said(phrase).then_some(command))
}

fn show(name: &str) -> Option<Command> {
    if name.eq_ignore_ascii_case("help") {
        return Some(Command::Help);
    }
    let settings = DRIVER_SETTINGS.into_iter().map(|(name, value)| (name, View::DriverSetting(name, value)));
    let (_, view) = View::NAMED.into_iter().chain(settings).find(|(known, _)| known.eq_ignore_ascii_case(name))?;
    Some(Command::Show(view))
}

fn set(tokens: &[Token<'_>]) -> Option<Command> {
    let (name, rest) = tokens.split_at(tokens.iter().position(|token| token.text == b"=" || token.is("to"))?);
    let (name, value) = (value(name)?.to_ascii_lowercase(), value(&rest[1..])?);
    let is_drivers = DRIVER_SETTINGS.iter().any(|(known, _)| known.eq_ignore_ascii_case(&name));
    Some(match is_drivers || name == "application_name" {
        true => Command::Ignored,
        false => Command::Act(Action::Set { name, value }),
    })
}

/// One quoted name or string, or a bare word such as `my-db` or `0.5`. As in PgBouncer, a bare word keeps its case.
fn value(tokens: &[Token<'_>]) -> Option<String> {
    let is_bare = |token: &Token<'_>| {
        matches!(token.kind, TokenKind::Word | TokenKind::Number | TokenKind::Punct(b'.')) || token.text == b"-"
    };
    let is_joined = tokens.windows(2).all(|pair| pair[0].end() == pair[1].start);
    let bytes = match tokens {
        [_, ..] if is_joined && tokens.iter().all(is_bare) => {
            tokens.iter().flat_map(|token| token.text).copied().collect()
        }
        [quoted] => quoted.string(Dialect::default()).or_else(|| quoted.name(Dialect::default()))?.into_owned(),
        _ => return None,
    };
    String::from_utf8(bytes).ok().filter(|value| !value.contains('\0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn action(text: &str) -> Action {
        match &parse(text.as_bytes()).unwrap()[..] {
            [Command::Act(action)] => action.clone(),
            other => panic!("{text}: {other:?}"),
        }
    }

    #[test]
    fn names_keep_their_case_quoted_or_not() {
        for (text, name) in
            [("MyDb", "MyDb"), ("my-db", "my-db"), ("2nd", "2nd"), (r#""a "";b""#, "a \";b"), ("é", "é")]
        {
            assert_eq!(action(&format!(" pAuse /* why */ {text} ;\n")), Action::Pause(Some(name.to_owned())));
        }
    }

    #[test]
    fn set_takes_words_numbers_and_strings() {
        for (text, value) in [
            ("=0.5", "0.5"),
            ("=-1", "-1"),
            (" TO scram-sha-256", "scram-sha-256"),
            ("='a''; b'", "a'; b"),
            ("=''", ""),
        ] {
            assert_eq!(action(&format!("set Key{text}")), Action::Set { name: "key".into(), value: value.into() });
        }
        assert_eq!(parse(b"SET datestyle TO 'ISO'").unwrap(), [Command::Ignored]);
    }

    #[test]
    fn several_commands_or_none() {
        assert_eq!(parse(b"; -- ping").unwrap(), []);
        assert_eq!(parse(b"show pools; show help").unwrap(), [Command::Show(View::Pools), Command::Help]);
    }

    #[test]
    fn anything_else_is_refused() {
        let wrong =
            ["show", "show nothing", "pause a b", "reload x", "kill 'x", "set x", "set = 1", "set x =", "shutdown x"];
        for text in wrong.into_iter().chain(["kill_client -1", "disable", "kill ''", "reload; nonsense", "'pause'"]) {
            assert_eq!(parse(text.as_bytes()).unwrap_err().code(), SqlState::PROTOCOL_VIOLATION, "{text}");
        }
        assert!(parse(b"pause \xff").is_err());
        assert!(!parse(b"alter role x password 'hunter2'").unwrap_err().message().contains("hunter2"));
    }
}
