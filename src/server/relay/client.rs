//! One client: its session, what it has sent, and how its time is spent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backlog::Backlog;
use super::host::{Host, Socket};
use super::rerun::Attempt;
use super::uploads::{self, Upload, UploadBudget};
use crate::pool::{Mode, PoolKey};
use crate::server::ClientId;
use crate::session::{Backend, Env, Offer, Recipient, Served, Session, Stop, Want};
use crate::upstream::ServerId;
use crate::wire::{Header, PgError, Sink};

/// How far ahead of what can be sent a client's socket is read. A message that is longer is an upload.
const READ_AHEAD: usize = 128 << 10;

/// More than half of what an idle client costs, so what few clients have goes behind a pointer.
pub struct Client<H: Host> {
    pub info: H::Client,
    pub socket: H::Socket,
    id: ClientId,
    pool: PoolKey,
    mode: Mode,
    session: Session,
    /// What it has sent that has not been dealt with.
    unread: Backlog,
    upload: Option<Box<Upload>>,
    input: Input,
    phase: Phase,
    /// When it began to wait, to run or to be idle.
    since: Instant,
    running_micros: u64,
    idle_micros: u64,
    /// The server that served it last, or the default if none has.
    server: ServerId,
    /// Its host is to be told when it loses its backend.
    is_watched: bool,
    attempt: Attempt,
}

/// What its socket is read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Input {
    /// Its next message is awaited.
    Needed,
    /// It has sent enough for now. A little more is read, so that its leaving is noticed.
    Ahead,
    /// It has said goodbye and gone. What it sent before that still runs.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It has yet to hear that it may send queries.
    LoggingIn,
    Idle,
    /// It awaits an answer from a backend of its own.
    Running,
    /// It is on its way to or from another process, and is neither served nor sent anything.
    Moving,
}

impl<H: Host> Client<H> {
    pub fn new(
        id: ClientId,
        mode: Mode,
        mut session: Session,
        socket: H::Socket,
        info: H::Client,
        now: Instant,
    ) -> Self {
        session.set_dedicated(mode == Mode::Session);
        Self {
            info,
            socket,
            id,
            pool: PoolKey::default(),
            mode,
            session,
            unread: Backlog::default(),
            upload: None,
            input: Input::Needed,
            phase: Phase::LoggingIn,
            since: now,
            running_micros: 0,
            idle_micros: 0,
            server: ServerId::default(),
            is_watched: false,
            attempt: Attempt::First,
        }
    }

    pub fn id(&self) -> ClientId {
        self.id
    }

    #[inline]
    pub fn pool(&self) -> PoolKey {
        self.pool
    }

    #[inline]
    pub fn mode(&self) -> Mode {
        self.mode
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
        self.session.set_dedicated(mode == Mode::Session);
    }

    #[inline]
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// Its settings may be changed only while it has no backend.
    #[inline]
    pub fn session_mut(&mut self) -> &mut Session {
        &mut self.session
    }

    #[inline]
    pub fn unread(&self) -> &[u8] {
        self.unread.bytes()
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    #[inline]
    pub fn since(&self) -> Instant {
        self.since
    }

    /// For how long, in all, backends ran its statements, and for how long it kept one idle.
    pub fn times(&self) -> (Duration, Duration) {
        (Duration::from_micros(self.running_micros), Duration::from_micros(self.idle_micros))
    }

    #[inline]
    pub fn home_server(&self) -> Option<ServerId> {
        (self.server != ServerId::default()).then_some(self.server)
    }

    pub fn set_home_server(&mut self, server: ServerId) {
        self.server = server;
    }

    /// Whether its socket has closed behind a goodbye.
    #[inline]
    pub fn has_ended(&self) -> bool {
        self.input == Input::Ended
    }

    /// Whether its long statement is not being read, for lack of memory.
    pub fn is_held_back(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.is_held_back())
    }

    /// Whether to give [`Task::Detached`](super::Task::Detached) each time that it loses its backend.
    pub fn watch(&mut self, is_watched: bool) {
        self.is_watched = is_watched;
    }

    /// Whether all that it has, apart from a backend, could go to another process now.
    pub fn can_move(&self) -> bool {
        let is_settled = self.phase == Phase::Idle && !self.has_ended() && !self.socket.is_blocked();
        // Another process would run a request that may have had its last chance.
        let is_settled = is_settled && self.attempt < Attempt::OnPrimary;
        is_settled && self.upload.is_none() && self.unread().len() < READ_AHEAD && self.session.can_be_saved()
    }

    #[inline]
    pub fn is_moving(&self) -> bool {
        self.phase == Phase::Moving
    }

    pub(super) fn set_moving(&mut self, is_moving: bool) {
        self.phase = if is_moving { Phase::Moving } else { Phase::Idle };
    }

    #[inline]
    pub fn attempt(&self) -> Attempt {
        self.attempt
    }

    pub fn end_login(&mut self) {
        self.phase = Phase::Idle;
    }

    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.is_watched
    }

    #[inline]
    pub(super) fn objection(&mut self, source: &H::Source) -> Option<PgError> {
        H::objection(&mut self.info, &self.session, source)
    }

    pub(super) fn move_to(&mut self, pool: PoolKey) {
        (self.pool, self.server) = (pool, ServerId::default());
    }

    #[inline]
    pub(super) fn is_uploading(&self, now: Instant) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.is_coming(self.unread().len(), now))
    }

    /// Whether there is room for more of what it sends.
    #[inline]
    pub(super) fn has_room(&mut self, budgets: &Arc<UploadBudget>, is_attached: bool, now: Instant) -> bool {
        if self.unread().len() < READ_AHEAD || self.input != Input::Needed {
            return self.unread().len() < READ_AHEAD;
        }
        // So much has come, and still the first message is not whole.
        let len = Header::peek(self.unread()).ok().flatten().map_or(0, |header| header.frame_len());
        self.upload.get_or_insert_with(|| Box::new(Upload::new(len, now))).reserve(budgets, is_attached, now)
    }

    /// Its input is about to be looked at.
    #[inline]
    pub(super) fn stop_expecting(&mut self) {
        self.socket.resume_reading();
        self.set_input(Input::Ahead);
    }

    /// All of its input that can be has been dealt with.
    #[inline]
    pub(super) fn expect(&mut self) {
        self.set_input(Input::Needed);
    }

    pub(super) fn end_input(&mut self) {
        self.input = Input::Ended;
        self.socket.mute();
    }

    #[inline]
    fn set_input(&mut self, input: Input) {
        if !self.has_ended() {
            self.input = input;
        }
    }

    #[inline]
    pub(super) fn note_input(&mut self, now: Instant) {
        if let Some(upload) = &mut self.upload {
            upload.note_progress(now);
        }
    }

    /// Puts back what has been sent of its last request.
    pub(super) fn rewind(&mut self, sent: &[u8], attempt: Attempt) {
        let rest = std::mem::take(&mut self.unread);
        self.unread.push(&[sent, rest.bytes()].concat());
        self.session.rewind();
        (self.attempt, self.upload) = (attempt, None);
    }

    #[inline]
    pub(super) fn set_attempt(&mut self, attempt: Attempt) {
        self.attempt = attempt;
    }

    /// What its next request is, if that has just begun to arrive.
    pub(super) fn want_of(&mut self, fresh: &[u8], env: &Env<'_>) -> Option<Want> {
        self.session.want(Some(fresh).filter(|_| self.unread.is_empty())?, env).ok()
    }

    pub(super) fn keep(&mut self, fresh: &[u8]) {
        self.unread.push(fresh);
    }

    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        self.unread.consume(len);
        self.upload.take_if(|_| len > 0);
    }

    #[inline]
    pub(super) fn want(&mut self, env: &Env<'_>) -> Want {
        self.session.want(self.unread.bytes(), env).unwrap_or_default()
    }

    /// Its session and its input together.
    #[inline]
    pub(super) fn request(&mut self) -> (&mut Session, &[u8]) {
        (&mut self.session, self.unread.bytes())
    }

    /// Its session, and where it is answered.
    #[inline]
    pub(super) fn recipient(&mut self) -> Recipient<'_> {
        Recipient { session: &mut self.session, sink: &mut self.socket, timeouts: self.info.as_ref() }
    }

    /// Answers what needs no backend, and says how much of its input that was.
    #[inline]
    pub(super) fn serve(&mut self, fresh: &[u8], offer: Offer, env: &mut Env<'_>) -> (usize, Result<Served, PgError>) {
        let out = &mut self.socket;
        let (consumed, served) =
            self.unread.offer(fresh, |input| counted(self.session.serve(input, out.buffer(), offer, env)));
        self.upload.take_if(|_| consumed > 0);
        self.socket.flush();
        (consumed, served)
    }

    /// Answers its first request with an error.
    pub(super) fn refuse(&mut self, error: &PgError, env: &mut Env<'_>) -> Result<(), PgError> {
        let waited = self.restart_clock(env.now);
        self.attempt = Attempt::First;
        let consumed = self.session.refuse(self.unread.bytes(), error, waited, self.socket.buffer(), env)?;
        self.consume(consumed);
        self.socket.flush();
        Ok(())
    }

    /// Answers its next request if that ends a transaction which has only read. If not, `fresh` is left untouched.
    #[inline]
    pub(super) fn end_early(&mut self, fresh: &[u8], core: &mut Backend, env: &mut Env<'_>) -> bool {
        let input = if self.unread.is_empty() { fresh } else { self.unread.bytes() };
        let Some(len) = core.end_early(&mut self.session, input, self.socket.buffer(), env) else { return false };
        self.unread.offer(fresh, |_| (len, ()));
        true
    }

    /// Passes on as much of its input as can go now, and says how much that was.
    #[inline]
    pub(super) fn submit(
        &mut self,
        fresh: &[u8],
        (core, out): (&mut Backend, &mut H::Socket),
        env: &mut Env<'_>,
    ) -> (usize, Result<Stop, PgError>) {
        let mut take = |input: &[u8], out: &mut dyn Sink| counted(core.submit(&mut self.session, input, out, env));
        let Some(upload) = self.upload.take() else { return self.unread.offer(fresh, |input| take(input, out)) };
        self.unread.push(fresh);
        let (consumed, stop, upload) = uploads::offer(&mut self.unread, upload, out, take);
        self.upload = upload;
        (consumed, stop)
    }

    /// The same for no more than its first `len` bytes, which have arrived.
    pub(super) fn submit_first(
        &mut self,
        len: usize,
        (core, out): (&mut Backend, &mut H::Socket),
        env: &mut Env<'_>,
    ) -> (usize, Result<Stop, PgError>) {
        let (consumed, stop) = counted(core.submit(&mut self.session, &self.unread.bytes()[..len], out, env));
        self.consume(consumed);
        (consumed, stop.map(|stop| if stop == Stop::NeedsInput { Stop::Stalled } else { stop }))
    }

    #[inline]
    pub(super) fn restart_clock(&mut self, now: Instant) -> Duration {
        now.saturating_duration_since(std::mem::replace(&mut self.since, now))
    }

    /// It has been given a backend on this server. Returns how long it has waited.
    #[inline]
    pub(super) fn assign(&mut self, server: ServerId, now: Instant) -> Duration {
        (self.server, self.attempt) = (server, Attempt::First);
        self.restart_clock(now)
    }

    /// Changes its phase while it has a backend, and returns how long the last one took.
    #[inline]
    pub(super) fn turn(&mut self, phase: Phase, now: Instant) -> Duration {
        let took = self.restart_clock(now);
        match std::mem::replace(&mut self.phase, phase) {
            Phase::Running => self.running_micros += took.as_micros() as u64,
            _ => self.idle_micros += took.as_micros() as u64,
        }
        took
    }

    /// Its ride has ended. Returns how long that took.
    #[inline]
    pub(super) fn alight(&mut self, now: Instant) -> Duration {
        self.phase = Phase::Running;
        self.turn(Phase::Idle, now)
    }

    /// It has lost a backend of its own.
    #[inline]
    pub(super) fn detach(&mut self, now: Instant) {
        self.phase = Phase::Idle;
        self.idle_micros += now.saturating_duration_since(self.since).as_micros() as u64;
    }
}

/// The core's result, with the count of bytes in front. After an error it no longer matters.
#[inline]
pub(super) fn counted<T>(result: Result<(usize, T), PgError>) -> (usize, Result<T, PgError>) {
    match result {
        Ok((consumed, value)) => (consumed, Ok(value)),
        Err(error) => (0, Err(error)),
    }
}
