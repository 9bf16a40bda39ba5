//! A logged-in connection on which pgpin runs queries of its own.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::caps::Permit;
use super::facts::Facts;
use super::identity::Identity;
use super::rows::Rows;
use crate::net::{Stream, read_frame};
use crate::wire::backend::{self, Status};
use crate::wire::frontend::{self, Format, Parse};
use crate::wire::{Fields, MAX_BODY_LEN, Malformed, Params, PgError, SqlState, Tag};

/// How long a connection that has said goodbye waits for its backend to exit.
const EXIT_WAIT: Duration = Duration::from_secs(1);

/// No query is cancel-safe: once one has been dropped half-way, the connection is no longer
/// [usable](Self::is_usable), and later queries fail.
pub struct Connection {
    stream: Stream,
    buffer: BytesMut,
    pub(super) identity: Arc<Identity>,
    reported: Params,
    status: Status,
    broken: bool,
    pub(super) silence: Silence,
    /// How long the server may stay silent in the middle of an exchange.
    pub(super) patience: Option<Duration>,
    /// As of its login.
    pub(super) facts: Facts,
    /// The defaults that it logged in with. Known only of a control connection.
    pub(super) defaults: Option<Params>,
    /// Its place under the caps, unless that is held for it elsewhere.
    pub(super) permit: Option<Permit>,
    /// It leads to one of pgpin's own pools, as a client's would.
    pub(super) is_borrowed: bool,
    scope: Scope,
}

/// Where pgpin's own settings and statements live.
enum Scope {
    /// In the session. These statements have been prepared, each under its position.
    Session(Vec<&'static str>),
    /// In each transaction, because the next one may run on another backend. The same settings, as one `SELECT` and as
    /// `SET LOCAL` statements, which take no snapshot.
    Transaction { select: String, set: String },
}

impl Connection {
    pub(super) fn new(stream: Stream, buffer: BytesMut, identity: Identity, reported: Params) -> Self {
        Self {
            stream,
            buffer,
            identity: Arc::new(identity),
            facts: Facts::reported(&reported),
            defaults: None,
            permit: None,
            is_borrowed: false,
            reported,
            status: Status::Idle,
            broken: false,
            silence: Silence::default(),
            patience: None,
            scope: Scope::Session(Vec::new()),
        }
    }

    /// Runs one statement with parameters in text.
    pub async fn query(&mut self, sql: &str, params: &[&str]) -> Result<Rows, PgError> {
        self.query_after(None, sql, params).await
    }

    /// The same for a statement that runs again and again, which is prepared where that is safe.
    pub async fn query_often(&mut self, sql: &'static str, params: &[&str]) -> Result<Rows, PgError> {
        let Scope::Session(prepared) = &mut self.scope else { return self.query(sql, params).await };
        let known = prepared.iter().position(|&other| other == sql);
        let name = format!("pgpin_{}", known.unwrap_or(prepared.len()));
        let mut out = Vec::new();
        if known.is_none() {
            // An earlier attempt may have failed after its Parse.
            frontend::Target::Statement(name.as_bytes()).put(&mut out, frontend::CLOSE);
            Parse { name: name.as_bytes(), text: sql.as_bytes(), types: Parse::NO_TYPES }.put(&mut out);
        }
        put_run(&mut out, &name, params);
        frontend::put_bare(&mut out, frontend::SYNC);
        let rows = self.exchange(&out, 0).await?;
        if let (None, Scope::Session(prepared)) = (known, &mut self.scope) {
            prepared.push(sql);
        }
        Ok(rows)
    }

    /// Runs `first`, whose rows are dropped, and then `sql` in the same transaction.
    pub(super) async fn query_after(
        &mut self,
        first: Option<&str>,
        sql: &str,
        params: &[&str],
    ) -> Result<Rows, PgError> {
        let settings = match &self.scope {
            Scope::Transaction { select, .. } if self.status == Status::Idle => Some(select.as_str()),
            _ => None,
        };
        let (mut out, mut skipped) = (Vec::new(), 0);
        for text in settings.into_iter().chain(first) {
            put_statement(&mut out, text, &[]);
            skipped += 1;
        }
        put_statement(&mut out, sql, params);
        frontend::put_bare(&mut out, frontend::SYNC);
        self.exchange(&out, skipped).await
    }

    /// Runs any number of statements as one simple query, and returns the rows of them all.
    pub async fn batch(&mut self, sql: &str) -> Result<Rows, PgError> {
        let settings = match &self.scope {
            Scope::Transaction { set, .. } if self.status == Status::Idle => set.as_str(),
            _ => "",
        };
        let mut out = Vec::new();
        frontend::put_query(&mut out, format!("{settings}{sql}").as_bytes());
        self.exchange(&out, 0).await
    }

    /// Makes later queries run under these settings, which need no escaping. With `each_transaction`, nothing is
    /// left on the backend between transactions.
    pub(super) async fn adopt(&mut self, settings: &[(&str, String)], each_transaction: bool) -> Result<(), PgError> {
        if !each_transaction {
            return self.batch(&set_statements("SESSION", settings)).await.map(drop);
        }
        let calls: Vec<_> =
            settings.iter().map(|(name, value)| format!("pg_catalog.set_config('{name}', '{value}', true)")).collect();
        self.scope = Scope::Transaction {
            select: format!("SELECT {}", calls.join(", ")),
            set: set_statements("LOCAL", settings),
        };
        Ok(())
    }

    pub fn identity(&self) -> &Arc<Identity> {
        &self.identity
    }

    /// The latest ParameterStatus of each name.
    pub fn reported(&self) -> &Params {
        &self.reported
    }

    /// Whether it is outside any transaction and, as far as is known, alive.
    pub fn is_usable(&self) -> bool {
        !self.broken && self.status == Status::Idle && !self.stream.peer_has_closed()
    }

    /// Whether its last query failed because the server had closed it, so that a new connection may do better.
    pub(super) fn was_closed(&self) -> bool {
        self.broken && self.silence.since().is_none()
    }

    /// Says goodbye, and waits a moment for the server to close its end. Postgres does that only once the backend has
    /// left its connection limits. Cancel-safe.
    pub async fn close(mut self) {
        if !self.broken && !self.stream.peer_has_closed() {
            let goodbye = async {
                send(&mut self.stream, &[frontend::TERMINATE.0, 0, 0, 0, 4]).await?;
                while self.stream.read(&mut [0; 256]).await? > 0 {}
                Ok(())
            };
            let _ = within(Some(EXIT_WAIT.min(self.identity.target.lease / 30)), goodbye).await;
        }
    }

    /// Whether its queries all run on one backend.
    pub(super) fn keeps_backend(&self) -> bool {
        matches!(self.scope, Scope::Session(_))
    }

    /// The socket, parked, for others to use.
    pub(super) fn into_stream(mut self) -> Result<Stream, PgError> {
        if !self.is_usable() || !self.buffer.is_empty() {
            return Err(self.lost("it was not left idle"));
        }
        self.stream.park().map_err(|error| self.lost(error))?;
        Ok(self.stream)
    }

    /// Sends `out`, and reads up to the one ReadyForQuery. The first `skipped` statements' rows are dropped.
    async fn exchange(&mut self, out: &[u8], skipped: usize) -> Result<Rows, PgError> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(self.lost("an earlier query was interrupted"));
        }
        let mut refusal = None;
        let rows = self.converse(out, skipped, &mut refusal).await;
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
        if !rows.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut) {
            self.silence.end();
        }
        self.broken = rows.is_err();
        refusal.map_or_else(|| rows.map_err(|error| self.lost(error)), Err)
    }

    async fn converse(&mut self, out: &[u8], mut skipped: usize, refusal: &mut Option<PgError>) -> io::Result<Rows> {
        self.silence.restart();
        within(self.patience, send(&mut self.stream, out)).await?;
        let mut rows = Vec::new();
        loop {
            let (tag, body) = self.receive().await?;
            match tag {
                backend::DATA_ROW if skipped == 0 => rows.push(body),
                backend::COMMAND_COMPLETE => skipped = skipped.saturating_sub(1),
                backend::PARAMETER_STATUS => self.reported = with_status(&self.reported, &body)?,
                backend::ERROR => *refusal = Some(PgError::read(&body)),
                backend::COPY_IN => return Err(io::Error::other("a query began a COPY")),
                backend::READY => {
                    self.status = Status::read(&body).map_err(malformed)?;
                    return Ok(Rows(rows));
                }
                _ => {}
            }
        }
    }

    async fn receive(&mut self) -> io::Result<(Tag, Bytes)> {
        let mut frame = std::pin::pin!(read_frame(&mut self.stream, &mut self.buffer, MAX_BODY_LEN));
        if let Some(arrived) = frame.as_mut().now_or_never() {
            return arrived;
        }
        self.silence.restart();
        within(self.patience, frame).await
    }

    fn lost(&self, cause: impl std::fmt::Display) -> PgError {
        let address = &self.identity.address;
        PgError::new(
            SqlState::CONNECTION_FAILURE,
            format_args!("lost the connection to the server at {address}: {cause}"),
        )
    }
}

/// Since when a connection has been waiting to hear from its server. Others can read it meanwhile.
#[derive(Clone, Default)]
pub(super) struct Silence(Arc<Mutex<Option<Instant>>>);

impl Silence {
    pub fn since(&self) -> Option<Instant> {
        *self.0.lock()
    }

    fn restart(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    fn end(&self) {
        *self.0.lock() = None;
    }
}

/// `SET` statements for values that need no escaping. A value with commas is a list.
pub(super) fn set_statements(scope: &str, settings: &[(&str, String)]) -> String {
    settings.iter().map(|(name, value)| format!("SET {scope} {name} = '{}'; ", value.replace(", ", "', '"))).collect()
}

fn put_statement(out: &mut Vec<u8>, sql: &str, params: &[&str]) {
    Parse { name: b"", text: sql.as_bytes(), types: Parse::NO_TYPES }.put(out);
    put_run(out, "", params);
}

fn put_run(out: &mut Vec<u8>, statement: &str, params: &[&str]) {
    let values: Vec<_> = params.iter().map(|param| Some(param.as_bytes())).collect();
    frontend::put_bind(out, b"", statement.as_bytes(), Format::Text, &values);
    frontend::put_execute(out, b"");
}

/// `reported`, updated by the body of a ParameterStatus.
pub(super) fn with_status(reported: &Params, body: &[u8]) -> io::Result<Params> {
    let mut fields = Fields(body);
    Ok(reported.with(fields.str().map_err(malformed)?, fields.str().map_err(malformed)?))
}

pub(super) async fn send(stream: &mut Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

pub(super) fn malformed(error: Malformed) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

async fn within<T>(limit: Option<Duration>, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let Some(limit) = limit else { return work.await };
    let silent = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer for {limit:.1?}"));
    tokio::time::timeout(limit, work).await.map_err(silent)?
}
