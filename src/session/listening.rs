//! A listener's notifications come either from its own backend or, so that it needs none, from a connection that listens
//! for all clients.
//!
//! `LISTEN` runs on the client's backend like any statement, so Postgres decides what it means in transactions and
//! functions. When the backend is wanted, the state check reads the channels and they are handed over. Before the client
//! runs anything but a plain read, they are put on its backend again. Postgres gives every connection its notifications
//! in one order, so both changes happen at a **marker**: a notification that both connections get. All before it comes
//! from one of them, and all after it from the other.

use super::channels::{Channels, listen_sql};
use super::owed::Note;
use super::writer::Writer;
use crate::wire::{Fields, Malformed, PgError, SqlState, backend, put_frame};

/// A notification that pgpin sends, and that only it hears.
#[derive(Clone, Debug)]
pub struct Marker {
    pub channel: String,
    pub number: u64,
}

/// What becomes of the notifications that one backend sends.
#[derive(Debug, Default)]
pub(super) struct Listening {
    state: State,
    /// The channels were put here by pgpin, so the shared connection has yet to hear if they are gone.
    has_joined: bool,
}

#[derive(Debug, Default)]
enum State {
    /// They are the client's.
    #[default]
    Own,
    /// They are the client's up to this marker.
    Leaving(Marker),
    /// They are the shared connection's to deliver.
    Shared,
    /// They are the client's from this marker on. Once it has come, they are held until the shared connection has
    /// reached it too.
    Joining { marker: Option<Marker>, held: Option<Vec<u8>> },
}

impl Listening {
    pub fn has_joined(&self) -> bool {
        self.has_joined
    }

    /// Whether the marker of [`leave`](Self::leave) may never have been sent, so that nobody would serve the client.
    pub fn is_leaving(&self) -> bool {
        matches!(self.state, State::Leaving(_))
    }

    /// Moves the channels from the backend to the shared connection, which listens on them already.
    pub fn leave(&mut self, marker: Marker, writer: &mut Writer<'_>) {
        writer.query(marker.sql().as_bytes(), Note::Vital);
        // Postgres filters notifications as it sends them, so this must not share the marker's Query.
        writer.query(b"UNLISTEN *", Note::Vital);
        *self = Self { state: State::Leaving(marker), has_joined: false };
    }

    /// Moves them back.
    pub fn join(&mut self, channels: &Channels, marker: Marker, writer: &mut Writer<'_>) {
        writer.query(&[listen_sql("LISTEN", channels.iter()), marker.sql().into()].concat(), Note::Vital);
        writer.query(format!("UNLISTEN {}", marker.channel).as_bytes(), Note::Vital);
        *self = Self { state: State::Joining { marker: Some(marker), held: Some(Vec::new()) }, has_joined: true };
    }

    /// The shared connection has reached the marker of [`join`](Self::join), and the client has all before it.
    pub fn catch_up(&mut self, client: &mut Vec<u8>) {
        if let State::Joining { marker, held } = &mut self.state {
            client.extend(held.take().unwrap_or_default());
            if marker.is_none() {
                self.state = State::Own;
            }
        }
    }

    /// The client listens on nothing, or only here.
    pub fn settle(&mut self) {
        self.has_joined = false;
    }

    /// A notification has arrived. One that the backend with the first of `pids` has sent gets the second, which is the
    /// pid that the client knows as its own.
    pub fn hear(&mut self, body: &[u8], pids: (i32, i32), client: &mut Vec<u8>) -> Result<(), Malformed> {
        let mut fields = Fields(body);
        let (sender, channel, payload) = (fields.i32()?, fields.str()?, fields.str()?);
        let is =
            |marker: &Marker| marker.channel.as_bytes() == channel && marker.number.to_string().as_bytes() == payload;
        let out = match &mut self.state {
            State::Leaving(marker) if is(marker) => {
                self.state = State::Shared;
                return Ok(());
            }
            State::Joining { marker: awaited @ Some(_), .. } => {
                awaited.take_if(|marker| is(marker));
                return Ok(());
            }
            State::Shared => return Ok(()),
            // Other clients' markers come too, for as long as the backend listens for its own.
            _ if is_marker_channel(channel) => return Ok(()),
            State::Joining { held: Some(held), .. } => held,
            State::Own | State::Leaving(_) | State::Joining { held: None, .. } => client,
        };
        put_frame(out, backend::NOTIFICATION, |out| {
            out.extend_from_slice(&if sender == pids.0 { pids.1 } else { sender }.to_be_bytes());
            out.extend_from_slice(&body[4..]);
        });
        Ok(())
    }
}

impl Marker {
    /// The channel on which the listening connection with this number hears markers.
    pub fn channel_of(connection: u64) -> String {
        format!("{MARKER_PREFIX}{connection:016x}")
    }

    /// One that another process has named. Its channel goes into SQL as it is.
    pub fn checked(channel: String, number: u64) -> Result<Self, Malformed> {
        let is_plain = channel.bytes().all(|byte| byte == b'_' || byte.is_ascii_alphanumeric());
        (is_plain && is_marker_channel(channel.as_bytes())).then_some(Self { channel, number }).ok_or(Malformed)
    }

    pub fn notify_sql(&self) -> String {
        format!("NOTIFY {}, '{}'", self.channel, self.number)
    }

    /// Its commit waits for that of any other `NOTIFY`, which the client's timeout must not end.
    fn sql(&self) -> String {
        format!("SET LOCAL lock_timeout TO 0;LISTEN {};{}", self.channel, self.notify_sql())
    }
}

const MARKER_PREFIX: &str = "pgpin_marker_";

fn is_marker_channel(channel: &[u8]) -> bool {
    channel.len() == MARKER_PREFIX.len() + 16 && channel.starts_with(MARKER_PREFIX.as_bytes())
}

/// For a client whose channel is named after its pid, as those of some job queues are.
pub(super) fn pid_warning() -> PgError {
    PgError::new(SqlState::WARNING, "this channel is named after a pid that will not stay this session's")
        .detail("The session moves between backends, so pg_backend_pid() and pg_stat_activity do not identify it.")
        .hint("Give this client a backend of its own with the startup setting pgpin.pool_mode=session.")
}
