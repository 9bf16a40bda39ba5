//! One connection to the console, in the simple or the extended protocol.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use bytes::BytesMut;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::command::{Command, DRIVER_SETTINGS, parse, refusal};
use super::roster::{Member, Membership};
use super::table::Table;
use super::wait::{Progress, Wait};
use super::{act, show};
use crate::admin::{Admin, text};
use crate::net::{Stream, read_frame};
use crate::server::acceptor::ConsoleLogin;
use crate::server::{ClientId, Peer, killed, throttle};
use crate::wire::backend::{self, Status};
use crate::wire::frontend::{self, Bind, Format, Parse, Target};
use crate::wire::{Fields, Malformed, PgError, Severity, SqlState, Tag, put_frame};

const MAX_MESSAGE_LEN: usize = 16 * 1024;
const MAX_STATEMENTS: usize = 1_000;
/// A portal keeps its result until the next Sync.
const MAX_PORTALS: usize = 16;
/// Replies wait for a Sync or a Flush until there are this many bytes of them.
const FLUSH_LEN: usize = 8 * 1024;

/// In PgBouncer's form. Being so low, it keeps drivers from sending what only a modern Postgres understands.
const SERVER_VERSION: &str = "1.25.0/bouncer";

impl Admin {
    /// Serves one client of the console until it leaves.
    pub async fn console(self: Arc<Self>, login: ConsoleLogin) {
        let (user, address) = (login.peer.user.clone(), login.peer.address.clone());
        let mut socket = Socket { stream: login.stream, input: login.unread, output: login.unsent };
        let member = Member {
            id: ClientId(self.shared.next_id()),
            peer: login.peer,
            application: text::application(&login.startup),
            is_admin: login.is_admin,
            key: login.key,
            last_command: Mutex::new(Instant::now()),
            cancel: Notify::new(),
            kill: Notify::new(),
        };
        let reason = match socket.serve(&self, member).await {
            Ok(()) => "it left".to_owned(),
            Err(Stop::Io(error)) => error.to_string(),
            Err(Stop::Error(error) | Stop::Fatal(error)) => {
                error.put(&mut socket.output, Severity::Fatal);
                // One attempt: a client that does not read must not keep its socket.
                let _ = socket.flush().now_or_never();
                error.to_string()
            }
        };
        debug!(?user, %address, ?reason, "console client disconnected");
    }
}

/// Why a message was not handled to its end.
enum Stop {
    /// The connection goes on.
    Error(PgError),
    Fatal(PgError),
    Io(io::Error),
}

struct Socket {
    stream: Stream,
    input: BytesMut,
    output: Vec<u8>,
}

impl Socket {
    async fn serve(&mut self, admin: &Admin, member: Member) -> Result<(), Stop> {
        self.stream.resume()?;
        self.stream.set_keepalive(admin.shared.config().global_timeouts().lease())?;
        let membership = admin.roster.enrol(&admin.shared, member).await?;
        let member = membership.member.clone();
        self.greet(&member);
        let connection =
            Connection { socket: self, admin, membership, statements: HashMap::new(), portals: HashMap::new() };
        tokio::select! {
            ended = connection.run() => ended,
            () = member.kill.notified() => Err(Stop::Fatal(killed())),
        }
    }

    fn greet(&mut self, member: &Member) {
        let own = [("server_version", SERVER_VERSION), ("server_encoding", "UTF8"), ("integer_datetimes", "on")];
        for (name, value) in own.into_iter().chain(DRIVER_SETTINGS) {
            backend::put_parameter_status(&mut self.output, name.as_bytes(), value.as_bytes());
        }
        put_frame(&mut self.output, backend::KEY_DATA, |body| {
            body.extend(member.key.pid.to_be_bytes());
            body.extend(&member.key.secret);
        });
        backend::put_ready(&mut self.output, Status::Idle);
    }

    fn put(&mut self, tag: Tag) {
        put_frame(&mut self.output, tag, |_| {});
    }

    /// Cancel-safe: what was written leaves `output` at once.
    async fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => drop(self.output.drain(..written)),
            }
        }
        self.output.shrink_to(FLUSH_LEN);
        self.stream.flush().await
    }
}

struct Connection<'a> {
    socket: &'a mut Socket,
    admin: &'a Admin,
    membership: Membership<'a>,
    /// `None` is the empty statement.
    statements: HashMap<Vec<u8>, Option<Command>>,
    portals: HashMap<Vec<u8>, Portal>,
}

struct Portal {
    command: Option<Command>,
    formats: Vec<Format>,
    /// Once it has run.
    answer: Option<Answer>,
    rows_sent: usize,
}

struct Answer {
    table: Option<Table>,
    tag: &'static str,
}

impl Connection<'_> {
    async fn run(mut self) -> Result<(), Stop> {
        self.socket.flush().await?;
        // After an error in the extended protocol, everything up to the next Sync is ignored.
        let mut is_skipping = false;
        loop {
            let (tag, body) = match read_frame(&mut self.socket.stream, &mut self.socket.input, MAX_MESSAGE_LEN).await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => return Err(Stop::Fatal(refusal(error))),
                frame => frame?,
            };
            let result = match tag {
                frontend::TERMINATE => return Ok(()),
                frontend::SYNC | frontend::FLUSH => Ok(()),
                _ if is_skipping => continue,
                frontend::QUERY => self.query(Fields(&body).str()?).await,
                frontend::PARSE => self.parse(Parse::read(&body)?),
                frontend::BIND => self.bind(Bind::read(&body)?),
                frontend::DESCRIBE => self.describe(Target::read(&body)?),
                frontend::EXECUTE => self.execute(Fields(&body)).await,
                frontend::CLOSE => self.close(Target::read(&body)?),
                _ => Err(Stop::Fatal(refusal(format_args!("the console takes no message of type {tag:?}")))),
            };
            match result {
                Err(Stop::Error(error)) => {
                    log_failure(&error, &self.membership.member.peer);
                    error.put(&mut self.socket.output, Severity::Error);
                    is_skipping = true;
                }
                other => other?,
            }
            let is_ready = matches!(tag, frontend::SYNC | frontend::QUERY);
            if is_ready {
                is_skipping = false;
                self.portals.clear();
                backend::put_ready(&mut self.socket.output, Status::Idle);
            }
            if is_ready || is_skipping || tag == frontend::FLUSH || self.socket.output.len() >= FLUSH_LEN {
                self.socket.flush().await?;
            }
        }
    }

    async fn query(&mut self, text: &[u8]) -> Result<(), Stop> {
        let commands = parse(text)?;
        if commands.is_empty() {
            self.socket.put(backend::EMPTY_QUERY);
        }
        for command in &commands {
            self.socket.flush().await?;
            let Answer { table, tag } = self.answer(command).await?;
            if let Some(table) = table {
                table.put_description(&mut self.socket.output, &[]);
                table.put_rows(&mut self.socket.output, 0..table.len(), &[]);
            }
            backend::put_command_complete(&mut self.socket.output, tag.as_bytes());
        }
        Ok(())
    }

    fn parse(&mut self, message: Parse<'_>) -> Result<(), Stop> {
        let mut commands = parse(message.text)?;
        if commands.len() > 1 {
            return fail(SqlState::SYNTAX_ERROR, "cannot insert multiple commands into a prepared statement");
        }
        if !message.name.is_empty() && self.statements.contains_key(message.name) {
            return fail(SqlState::DUPLICATE_STATEMENT, "a prepared statement of that name already exists");
        }
        if self.statements.len() >= MAX_STATEMENTS {
            return fail(SqlState::PROGRAM_LIMIT_EXCEEDED, "too many prepared statements on the console");
        }
        self.statements.insert(message.name.to_vec(), commands.pop());
        self.socket.put(backend::PARSE_COMPLETE);
        Ok(())
    }

    fn bind(&mut self, message: Bind<'_>) -> Result<(), Stop> {
        let command = self.statement(message.statement)?.clone();
        let mut fields = Fields(message.arguments);
        read_formats(&mut fields)?;
        if fields.u16()? != 0 {
            return fail(SqlState::PROTOCOL_VIOLATION, "console commands take no parameters");
        }
        let formats = read_formats(&mut fields)?;
        if formats.len() > 1 && formats.len() != self.heading(&command).map_or(0, |table| table.width()) {
            return fail(SqlState::PROTOCOL_VIOLATION, "the result formats do not match the columns");
        }
        if self.portals.len() >= MAX_PORTALS {
            return fail(SqlState::PROGRAM_LIMIT_EXCEEDED, "too many portals on the console");
        }
        self.portals.insert(message.portal.to_vec(), Portal { command, formats, answer: None, rows_sent: 0 });
        self.socket.put(backend::BIND_COMPLETE);
        Ok(())
    }

    fn describe(&mut self, target: Target<'_>) -> Result<(), Stop> {
        let (heading, formats) = match target {
            Target::Statement(name) => {
                let heading = self.heading(self.statement(name)?);
                put_frame(&mut self.socket.output, backend::PARAMETER_DESCRIPTION, |body| body.extend(Parse::NO_TYPES));
                (heading, &[][..])
            }
            Target::Portal(name) => {
                let portal = self.portals.get(name).ok_or_else(no_portal)?;
                (self.heading(&portal.command), &portal.formats[..])
            }
        };
        match heading {
            Some(table) => table.put_description(&mut self.socket.output, formats),
            None => self.socket.put(backend::NO_DATA),
        }
        Ok(())
    }

    async fn execute(&mut self, mut fields: Fields<'_>) -> Result<(), Stop> {
        let (name, limit) = (fields.str()?, usize::try_from(fields.i32()?).ok().filter(|&limit| limit > 0));
        let (name, mut portal) = self.portals.remove_entry(name).ok_or_else(no_portal)?;
        if let (Some(command), None) = (&portal.command, &portal.answer) {
            portal.answer = Some(self.answer(command).await?);
        }
        match &portal.answer {
            None => self.socket.put(backend::EMPTY_QUERY),
            Some(Answer { table, tag }) => {
                let len = table.as_ref().map_or(0, Table::len);
                let rows = portal.rows_sent..limit.map_or(len, |limit| len.min(portal.rows_sent + limit));
                portal.rows_sent = rows.end;
                if let Some(table) = table {
                    table.put_rows(&mut self.socket.output, rows, &portal.formats);
                }
                match portal.rows_sent < len {
                    true => self.socket.put(backend::PORTAL_SUSPENDED),
                    false => backend::put_command_complete(&mut self.socket.output, tag.as_bytes()),
                }
            }
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    fn close(&mut self, target: Target<'_>) -> Result<(), Stop> {
        match target {
            Target::Statement(name) => drop(self.statements.remove(name)),
            Target::Portal(name) => drop(self.portals.remove(name)),
        }
        self.socket.put(backend::CLOSE_COMPLETE);
        Ok(())
    }

    fn statement(&self, name: &[u8]) -> Result<&Option<Command>, PgError> {
        let missing = || PgError::new(SqlState::INVALID_STATEMENT_NAME, "there is no such prepared statement");
        self.statements.get(name).ok_or_else(missing)
    }

    /// The columns of a command's result, if it has one.
    fn heading(&self, command: &Option<Command>) -> Option<Table> {
        match command {
            Some(Command::Show(view)) => Some(show::heading(self.admin, *view)),
            _ => None,
        }
    }

    async fn answer(&mut self, command: &Command) -> Result<Answer, Stop> {
        self.membership.count_command();
        let (admin, member) = (self.admin, &self.membership.member);
        match command {
            Command::Ignored => Ok(Answer { table: None, tag: "SET" }),
            Command::Help => {
                show::help().put(&mut self.socket.output, Severity::Notice);
                Ok(Answer { table: None, tag: "SHOW" })
            }
            Command::Show(view) => {
                let (table, warnings) = show::table(admin, *view).await;
                warnings.iter().for_each(|warning| warning.put(&mut self.socket.output, Severity::Warning));
                Ok(Answer { table: Some(table), tag: "SHOW" })
            }
            Command::Act(action) => {
                if let Some(wait) = act::act(admin, member, action).await? {
                    self.wait(wait).await?;
                }
                Ok(Answer { table: None, tag: act::tag(action) })
            }
        }
    }

    async fn wait(&mut self, mut wait: Wait) -> Result<(), Stop> {
        let (admin, member) = (self.admin, &self.membership.member);
        let mut cancelled = pin!(member.cancel.notified());
        loop {
            match wait.progress(admin).await? {
                Progress::Done => return Ok(()),
                Progress::Pending => {}
                Progress::News(notice) => {
                    notice.put(&mut self.socket.output, Severity::Notice);
                    self.socket.flush().await?;
                }
            }
            tokio::select! {
                () = sleep(wait.pause()) => {}
                () = &mut cancelled => return Err(Stop::Error(wait.abandon(&admin.shared))),
            }
            if self.socket.stream.peer_has_closed() {
                return Err(Stop::Io(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }
}

fn read_formats(fields: &mut Fields<'_>) -> Result<Vec<Format>, Malformed> {
    let formats = (0..fields.u16()?).map(|_| match fields.u16()? {
        0 => Ok(Format::Text),
        1 => Ok(Format::Binary),
        _ => Err(Malformed),
    });
    formats.collect()
}

fn fail(code: SqlState, message: &str) -> Result<(), Stop> {
    Err(Stop::Error(PgError::new(code, message)))
}

fn no_portal() -> PgError {
    PgError::new(SqlState::INVALID_CURSOR_NAME, "there is no such portal")
}

impl From<PgError> for Stop {
    fn from(error: PgError) -> Self {
        Self::Error(error)
    }
}

impl From<Malformed> for Stop {
    fn from(error: Malformed) -> Self {
        Self::Fatal(refusal(error))
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// The detail is left out, as that of a `SET` may have the value.
fn log_failure(error: &PgError, peer: &Peer) {
    const FAILED: &str = "console command failed";
    if throttle::admits(FAILED, None, error.code()) {
        warn!(user = &*peer.user, client = %peer.address, code = %error.code(), reason = error.to_string(), "{FAILED}");
    }
}
