//! New backends.

use std::sync::Arc;
use std::time::Duration;

use super::arming::IDLE_IN_TRANSACTION;
use super::connection::Connection;
use super::handle::Upstream;
use super::profile::{Kind, Profile, Survey};
use super::rows::array;
use super::server::Identity;
use super::target::{Purpose, Reached, is_unanswered};
use crate::config::LoadBalance;
use crate::net::Stream;
use crate::sql::{self, Catalog, Dialect};
use crate::wire::{Params, PgError, SqlState};

/// How long the first backend of a pool waits for the catalog, without which every statement is suspect.
const CATALOG_WAIT: Duration = Duration::from_millis(500);

/// The session's own settings. Those that are not in `pg_settings` are asked for by name.
const MADE: &str = "SELECT name, pg_catalog.current_setting(name), setting FROM pg_catalog.pg_settings \
    WHERE source OPERATOR(pg_catalog.=) 'session' AND name OPERATOR(pg_catalog.!~) '^transaction_(iso|read|def)' \
    UNION ALL SELECT name, pg_catalog.current_setting(name, true), NULL FROM ( \
        SELECT pg_catalog.convert_from(pg_catalog.decode(digits, 'hex'), 'UTF8') \
        FROM pg_catalog.unnest($1::pg_catalog.text[]) AS digits) AS named (name)";

/// A backend that is idle, with nothing unread. Unless it is a transaction pooler's, it has [`Profile::base`].
pub struct Dialed {
    /// Parked.
    pub stream: Stream,
    pub identity: Arc<Identity>,
    pub reported: Params,
    pub profile: Arc<Profile>,
    pub epoch: u64,
}

impl Upstream {
    /// A new backend, armed with the lease unless the server is a transaction pooler. While the pool backs off after a
    /// failure, that failure is returned at once.
    pub async fn dial(&self) -> Result<Dialed, PgError> {
        self.hop(|this| async move {
            this.note_use();
            let was_closed = this.state.lock().line.is_none();
            let catalog = async {
                if was_closed {
                    this.wait_for_catalog(CATALOG_WAIT).await;
                }
            };
            this.survey().await?;
            let backend = async {
                // A second try follows a change of server.
                match this.dial_once().await? {
                    Ok(dialed) => Ok(dialed),
                    Err(_) => this.dial_once().await?,
                }
            };
            tokio::try_join!(backend, async {
                catalog.await;
                Ok(())
            })
            .map(|(dialed, ())| dialed)
        })
        .await
    }

    /// A parked connection with exactly these startup parameters, and nothing run on it: for replication.
    pub async fn dial_raw(&self, startup: &Params) -> Result<(Stream, Arc<Identity>, Params), PgError> {
        let startup = startup.clone();
        self.hop(|this| async move {
            let connection = this.reach(&this.target(), Purpose::Bare, &startup).await?.connection;
            let (identity, reported) = (connection.identity.clone(), connection.reported().clone());
            Ok((connection.into_stream()?, identity, reported))
        })
        .await
    }

    /// The current survey, and the epoch that goes with it. A server with one slot left gives it to a backend.
    async fn survey(&self) -> Result<(Arc<Survey>, u64), PgError> {
        loop {
            let (known, is_current) = {
                let state = self.state.lock();
                let known = state.survey.clone().map(|survey| (survey, self.epoch()));
                (known, state.line.as_ref().is_some_and(|line| !line.is_stale))
            };
            match known {
                Some(known) if is_current => return Ok(known),
                _ => match (self.borrow().await, known) {
                    (Ok(_), _) => {
                        let state = self.state.lock();
                        if let Some(survey) = &state.survey {
                            return Ok((survey.clone(), self.epoch()));
                        }
                    }
                    (Err(error), Some(known)) if !is_unanswered(&error) => return Ok(known),
                    (Err(error), _) => return Err(error),
                },
            }
        }
    }

    /// The inner error says that the server is not what the survey found.
    async fn dial_once(&self) -> Result<Result<Dialed, PgError>, PgError> {
        let (survey, epoch) = self.survey().await?;
        let (target, profile) = (self.target(), survey.profile.clone());
        let Reached { mut connection, facts, .. } = match profile.kind {
            Kind::Direct => self.reach(&target, Purpose::Backend, &survey.arming.options()).await?,
            Kind::Proxied => self.reach(&target, Purpose::Backend, &Params::default()).await?,
            Kind::Pooled => self.reach(&target, Purpose::PooledBackend, &Params::default()).await?,
        };
        let is_armed = profile.arming.get(IDLE_IN_TRANSACTION) == Some(facts.idle_limit.as_bytes());
        if profile.kind == Kind::Direct && (!is_armed || connection.identity.is_indirect()) {
            return Ok(Err(self.disbelieve(connection, unarmed())));
        }
        self.follow(&connection.identity);

        connection.patience = target.connect.lock().as_ref().map(|limit| limit.value);
        if let Some(sql) = target.connect_query.as_ref().filter(|_| profile.kind != Kind::Pooled) {
            let made = run_connect_query(&mut connection, sql, false).await?;
            let kept = made.shown.filtered(|name| profile.arming.get(name).is_none());
            if !kept.iter().map(|(name, _)| name).eq(survey.made.iter().map(|(name, _)| name)) {
                return Ok(Err(self.disbelieve(connection, erratic())));
            }
            if kept != made.shown {
                connection.batch(&survey.arming.reset_statements()).await?;
            }
        }
        match profile.kind {
            Kind::Direct => {}
            Kind::Proxied => drop(connection.batch(&survey.arming.set_statements()).await?),
            Kind::Pooled => Arc::make_mut(&mut connection.identity).backend_start = None,
        }
        let (identity, reported) = (connection.identity.clone(), connection.reported().clone());
        let stream = connection.into_stream()?;
        // The kernel must give up on a dead link before the server does, whose lease may be shorter than configured.
        let _ = stream.set_keepalive(profile.lease * 2 / 3);
        Ok(Ok(Dialed { stream, identity, reported, profile, epoch }))
    }

    /// Gives up a backend that contradicts the survey, and has the server surveyed again.
    fn disbelieve(&self, backend: Connection, error: PgError) -> PgError {
        backend.close();
        self.replace_control(&mut self.state.lock());
        error
    }

    /// A backend that ended up elsewhere than the control connection means that the server may have moved.
    fn follow(&self, backend: &Identity) {
        let mut state = self.state.lock();
        let has_moved = state.line.as_ref().is_some_and(|line| {
            let is_other_server = backend.backend_start.is_some() && line.identity.server != backend.server;
            let is_balanced = backend.target.url.load_balance != LoadBalance::Disable;
            (line.identity.address != backend.address && !is_balanced)
                || (is_other_server && backend.target.wants_the_primary())
        });
        if has_moved {
            self.replace_control(&mut state);
        }
    }
}

fn unarmed() -> PgError {
    PgError::new(SqlState::CONNECTION_REJECTED, "the settings that hold the lease did not reach the server")
        .detail("Something between pgpin and Postgres drops the options of the startup packet.")
        .hint("Point the database's URL at Postgres itself.")
}

fn erratic() -> PgError {
    PgError::new(SqlState::CONNECTION_REJECTED, "connect_query did not make the same settings on each connection")
}

/// The settings that `connect_query` has made.
#[derive(Default)]
pub(super) struct Made {
    pub shown: Params,
    /// In each setting's own unit.
    raw: Params,
}

impl Made {
    pub fn number(&self, name: &str) -> Option<u64> {
        str::from_utf8(self.raw.get(name)?).ok()?.parse().ok()
    }
}

/// An error in it refuses the connection, which would otherwise serve clients with the wrong role or settings.
pub(super) async fn run_connect_query(connection: &mut Connection, sql: &str, undo: bool) -> Result<Made, PgError> {
    let text = if undo { format!("BEGIN; {sql}") } else { sql.to_owned() };
    connection.batch(&text).await.map_err(|error| match is_unanswered(&error) {
        true => error,
        false => PgError::new(SqlState::CONNECTION_REJECTED, format_args!("connect_query failed: {error}"))
            .detail(format_args!("Its SQLSTATE was {}.", error.code()))
            .hint("No backend is used until it succeeds. Correct it, or remove it from the database's entry."),
    })?;
    let hints = sql::analyze(sql.as_bytes(), Dialect::default(), &Catalog::default());
    let is_unlisted = |name: &&[u8]| name.contains(&b'.') || matches!(*name, b"role" | b"session_authorization");
    let names = hints.details.iter().flat_map(|details| &details.settings).map(|name| &**name).filter(is_unlisted);
    let rows = connection.query(MADE, &[&array(names.map(hex::encode))]).await?;
    if undo {
        connection.batch("ROLLBACK").await?;
    }
    let column =
        |column| rows.iter().filter_map(|row| Some((row.bytes(0)?.to_ascii_lowercase(), row.bytes(column)?))).collect();
    Ok(Made { shown: column(1), raw: column(2) })
}
