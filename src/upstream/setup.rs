//! What happens to a backend before its first client: login triggers, and then `connect_query`.
//!
//! Both make session settings, which the first `RESET ALL` would lose. pgpin rehearses them when it probes the server,
//! so that it can restore those settings, and checks each new backend against the rehearsal.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::connection::Connection;
use super::errors::is_unanswered;
use super::rows::array;
use crate::sql::{self, Catalog, Dialect, Effects, Traits};
use crate::wire::{Params, PgError, SqlState};

type Names = Vec<Box<[u8]>>;

/// Like custom settings, these are not in `pg_settings`.
const ROLES: [&[u8]; 2] = [b"role", b"session_authorization"];

/// The session's own settings. Those that are not in `pg_settings` are asked for by name.
const MADE: &str = "SELECT name, pg_catalog.current_setting(name), setting FROM pg_catalog.pg_settings \
    WHERE source OPERATOR(pg_catalog.=) 'session' AND name OPERATOR(pg_catalog.!~) '^transaction_(iso|read|def)' \
    UNION ALL SELECT name, pg_catalog.current_setting(name, true), NULL FROM ( \
        SELECT pg_catalog.convert_from(pg_catalog.decode(digits, 'hex'), 'UTF8') \
        FROM pg_catalog.unnest($1::pg_catalog.text[]) AS digits) AS named (name) \
    WHERE name OPERATOR(pg_catalog.<>) ALL (SELECT name FROM pg_catalog.pg_settings)";

/// Whether the session holds anything but settings.
const HOLDS_STATE: &str = "SET LOCAL role = none; SET LOCAL search_path = pg_catalog, pg_temp; \
    SELECT pg_my_temp_schema() <> 0 OR EXISTS (SELECT FROM pg_listening_channels()) \
        OR EXISTS (SELECT FROM pg_cursor() WHERE is_holdable) OR EXISTS (SELECT FROM pg_prepared_statement()) \
        OR EXISTS (SELECT FROM pg_lock_status() WHERE pid = pg_backend_pid() AND locktype = 'advisory')";

/// The OIDs and bodies of the login triggers' functions.
const TRIGGERS: &str = "SELECT p.oid, p.prosrc FROM pg_event_trigger e JOIN pg_proc p ON p.oid = e.evtfoid \
    WHERE e.evtevent = 'login' AND e.evtenabled <> 'D'";

/// The query for the bodies that `first` selects, and for those of the users' functions that they may call.
fn bodies_sql(first: &str, version: u32) -> String {
    let standard = if version >= 140_000 { "pg_catalog.pg_get_function_sqlbody(p.oid)" } else { "NULL" };
    format!(
        r#"WITH RECURSIVE called (oid, body) AS ({first} UNION
            SELECT p.oid, coalesce({standard}, p.prosrc) COLLATE "C"
            FROM called, pg_catalog.regexp_matches(body, $re$([\w$]+)\s*\(|"([^"]+)"\s*\($re$, 'g') AS word, pg_catalog.pg_proc p
            WHERE p.proname = coalesce(pg_catalog.lower(word[1]), word[2])::name AND p.oid >= 16384
        ) SELECT body FROM called ORDER BY oid"#
    )
}

fn analyze_body(body: &[u8]) -> sql::Hints {
    sql::analyze(&[b"DO $pgpin_body$", body, b"$pgpin_body$"].concat(), Dialect::default(), &Catalog::default())
}

/// The code that Postgres 17 and later runs at each login.
#[derive(Clone, Default, PartialEq)]
pub(super) struct LoginTriggers {
    /// The names that it may set and that are not in `pg_settings`.
    unlisted: Names,
    /// It cannot be read, or may set a name that its text does not show.
    is_opaque: bool,
    digest: u64,
}

impl LoginTriggers {
    /// `None` if there are none that fire.
    pub async fn read(connection: &mut Connection) -> Result<Option<Self>, PgError> {
        let rows = match connection.query(&bodies_sql(TRIGGERS, connection.facts.version), &[]).await {
            Err(error) if error.code() == SqlState::INSUFFICIENT_PRIVILEGE => {
                return Ok(Some(Self { is_opaque: true, ..Self::default() }));
            }
            rows => rows?,
        };
        let (mut triggers, mut hasher) = (Self::default(), DefaultHasher::new());
        for row in rows.iter() {
            let body = row.bytes(0).unwrap_or_default();
            body.hash(&mut hasher);
            let hints = analyze_body(body);
            triggers.is_opaque |= hints.effects.intersects(Effects::SET_COMPUTED | Effects::OPAQUE);
            triggers.unlisted.extend(unlisted_names(&hints).chain(sql::mentioned_settings(body).map(Vec::into)));
        }
        Ok((!rows.is_empty()).then(|| Self { digest: hasher.finish(), ..triggers }))
    }
}

/// What the setup has made of one backend.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Outcome {
    /// What login triggers have set, as `SHOW` prints it.
    pub at_login: Params,
    /// They have left more than settings that can be named.
    pub leaves_state: bool,
    /// What they and `connect_query` have set.
    pub shown: Params,
    /// The same, in each setting's own unit.
    raw: Params,
}

impl Outcome {
    pub fn raw(&self, name: &str) -> Option<&[u8]> {
        self.raw.get(name)
    }

    /// What every session can be given again.
    pub fn repeatable(&self) -> Params {
        self.shown.filtered(|name| !self.leaves_state || self.shown.get(name) != self.at_login.get(name))
    }
}

/// Notes what `triggers` have done to a new connection, and runs `connect_query`. With `undo`, that is rolled back.
///
/// An error refuses the connection, which would otherwise serve clients with the wrong role or settings.
pub(super) async fn run(
    connection: &mut Connection,
    version: u32,
    triggers: Option<&LoginTriggers>,
    connect_query: Option<&str>,
    undo: bool,
) -> Result<Outcome, PgError> {
    let (mut outcome, mut names) = (Outcome::default(), Vec::new());
    if let Some(triggers) = triggers {
        names.clone_from(&triggers.unlisted);
        if connection.batch("SHOW role").await?.one()?.text(0) != "none" {
            names.push(Box::from(*b"role"));
        }
        (outcome.shown, outcome.raw) = session_settings(connection, &names).await?;
        outcome.at_login = outcome.shown.clone();
        outcome.leaves_state = triggers.is_opaque || connection.batch(HOLDS_STATE).await?.one()?.is_true(0);
    }
    if let Some(sql) = connect_query {
        let hints = sql::analyze(sql.as_bytes(), Dialect::default(), &Catalog::default());
        if undo && hints.traits.contains(Traits::ENDS) {
            let reason = "it ends a transaction, and so would leave its settings to the pooler's other clients";
            return Err(failed(&PgError::verbatim(SqlState::FEATURE_NOT_SUPPORTED, reason)));
        }
        let (named, guessed) = unlisted_in(connection, version, sql).await?;
        names.extend(unlisted_names(&hints).chain(named));
        let asked = [&names[..], &guessed].concat();
        let (before, _) = session_settings(connection, &asked).await?;
        let text = if undo { format!("BEGIN; {sql}") } else { sql.to_owned() };
        connection.batch(&text).await.map_err(|error| if is_unanswered(&error) { error } else { failed(&error) })?;
        let (shown, raw) = session_settings(connection, &asked).await?;
        if undo {
            connection.batch("ROLLBACK").await?;
        }
        let is_wrong_guess = |name: &[u8]| {
            let is_among = |names: &[Box<[u8]>]| names.iter().any(|it| it.eq_ignore_ascii_case(name));
            let is_unchanged = before.get(name).unwrap_or_default() == shown.get(name).unwrap_or_default();
            is_unchanged && is_among(&guessed) && !is_among(&names) && outcome.at_login.get(name).is_none()
        };
        (outcome.shown, outcome.raw) = (shown.filtered(|name| !is_wrong_guess(name)), raw);
    }
    Ok(outcome)
}

/// The settings outside `pg_settings` that `sql` and the functions which it calls may make: those that their code names
/// as such, and guesses from any word in it.
async fn unlisted_in(connection: &mut Connection, version: u32, sql: &str) -> Result<(Names, Names), PgError> {
    let mut bodies = vec![sql.as_bytes().to_vec()];
    match connection.query(&bodies_sql(r#"SELECT 0::oid, $1::text COLLATE "C""#, version), &[sql]).await {
        Err(error) if error.code() == SqlState::INSUFFICIENT_PRIVILEGE => {}
        rows => bodies.extend(rows?.iter().skip(1).filter_map(|row| row.bytes(0)).map(<[u8]>::to_vec)),
    }
    let (mut named, mut guessed, mut computes_names) = (Names::new(), Names::new(), false);
    for body in &bodies {
        let hints = analyze_body(body);
        computes_names |= hints.effects.contains(Effects::SET_COMPUTED);
        named.extend(unlisted_names(&hints).chain(sql::mentioned_settings(body).map(Vec::into)));
        guessed.extend(sql::dotted_names(body).map(Vec::into));
    }
    guessed.sort_unstable();
    guessed.dedup();
    // Any of them may then be set to the empty string, which a pooler's backend can have from before.
    if computes_names {
        named.append(&mut guessed);
    }
    guessed.extend(ROLES.map(Box::from));
    Ok((named, guessed))
}

fn unlisted_names(hints: &sql::Hints) -> impl Iterator<Item = Box<[u8]>> {
    let is_unlisted = |name: &[u8]| name.contains(&b'.') || ROLES.contains(&name);
    hints.details.iter().flat_map(|details| &details.settings).filter(move |name| is_unlisted(name)).cloned()
}

/// As `SHOW` prints them, and in their own units.
async fn session_settings(connection: &mut Connection, unlisted: &[Box<[u8]>]) -> Result<(Params, Params), PgError> {
    let rows = connection.query(MADE, &[&array(unlisted.iter().map(hex::encode))]).await?;
    let column =
        |column| rows.iter().filter_map(|row| Some((row.bytes(0)?.to_ascii_lowercase(), row.bytes(column)?))).collect();
    Ok((column(1), column(2)))
}

fn failed(error: &PgError) -> PgError {
    PgError::new(SqlState::CONNECTION_REJECTED, format_args!("connect_query failed: {error}"))
        .detail(format_args!("Its SQLSTATE was {}.", error.code()))
        .hint("No backend is used until it succeeds. Correct it, or remove it from the database's entry.")
}
