//! The messages between an old process and a new one, in Postgres's envelope. Either side skips a tag that it does not
//! know, and the meaning of a tag never changes.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use bytes::{Buf, BufMut, BytesMut};
use socket2::Socket;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::net::{receive_sockets, send_sockets};
use crate::pool::Counted;
use crate::server::CancelKey;
use crate::server::switches::Switches;
use crate::wire::backend::put_values;
use crate::wire::{Fields, HEADER_LEN, Header, Malformed, Tag, put_frame, put_str};

/// The most that a client's record, or the notifications that go with it, may take. A client with more stays.
pub const MAX_PART_LEN: usize = 64 << 20;
const MAX_MESSAGE_LEN: usize = 2 * MAX_PART_LEN;
const READ_LEN: usize = 16 << 10;
/// Each socket comes with an offer, so no more than a few can be ahead of theirs.
const MAX_WAITING_SOCKETS: usize = 8;

/// Names one attempt to move one client. The old process chooses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MoveId(pub u64);

pub enum Note {
    // From the old process.
    Offer(MoveId, Parcel),
    Commit(MoveId, Commit),
    Abort(MoveId),
    /// The connections that it has and that no client holds.
    Overhead(Vec<Overhead>),
    /// It was the newest process until just now, and has closed what it can.
    Released,
    /// It is stopping, and relays these clients. Those that hold nothing are to be disconnected.
    Dismiss(Vec<CancelKey>),
    Usage(Usage),

    /// From the process that has just been replaced, to be inherited. From the new one, to be obeyed.
    Switches(Switches),

    // From the new process.
    Welcome,
    Accept(MoveId),
    Refuse(MoveId, String),
    /// It has been replaced in turn, so further clients should go to its successor.
    Replaced,
    /// It has been told to stop, and so should the old process.
    Stop,
}

pub struct Parcel {
    /// A [`Record`](super::Record).
    pub record: Vec<u8>,
    /// The client's, unless the new process had no descriptor for it.
    pub socket: Option<Socket>,
    /// Counts it until it has been sent.
    pub _count: Option<Counted>,
}

pub struct Commit {
    /// What the client has sent and has had no answer to.
    pub unread: Vec<u8>,
    /// The notifications that it is owed.
    pub unsent: Vec<u8>,
    /// Keeps the old process from exiting until this has been sent.
    pub _count: Option<Counted>,
}

/// A count of one pool's connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overhead {
    pub database: String,
    pub role: String,
    pub count: usize,
}

/// What a pause has yet to wait for in an old process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Of the [`Switches`] that it obeys.
    pub version: u64,
    /// Those in which it has backends.
    pub databases: Vec<String>,
}

/// The way to the other process, from any thread. The link closes when the last one is dropped.
pub type Outbox = mpsc::UnboundedSender<Note>;

/// The receiving half of a link. Dropping it closes the outbox too.
pub struct Link {
    stream: UnixStream,
    input: BytesMut,
    sockets: VecDeque<Option<Socket>>,
    sending: AbortHandle,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.sending.abort();
    }
}

impl Link {
    /// Starts a task that does the sending.
    pub fn open(socket: Socket) -> io::Result<(Self, Outbox)> {
        socket.set_nonblocking(true)?;
        let (writer, stream) =
            (UnixStream::from_std(socket.try_clone()?.into())?, UnixStream::from_std(socket.into())?);
        let (outbox, mut notes) = mpsc::unbounded_channel();
        let sending = tokio::spawn(async move {
            while let Some(note) = notes.recv().await {
                if let Err(error) = send(&writer, &note).await {
                    tracing::debug!(%error, "cannot write to the other process");
                    break;
                }
            }
            socket2::SockRef::from(&writer).shutdown(std::net::Shutdown::Write)
        });
        Ok((Self { stream, input: BytesMut::new(), sockets: VecDeque::new(), sending: sending.abort_handle() }, outbox))
    }

    /// `None` once the link has ended. Cancel-safe.
    pub async fn next(&mut self) -> Option<Note> {
        let read = self.read().await;
        read.inspect_err(|error| tracing::debug!(%error, "cannot read from the other process")).ok()?
    }

    async fn read(&mut self) -> io::Result<Option<Note>> {
        let invalid = |error: Malformed| io::Error::new(ErrorKind::InvalidData, error);
        loop {
            match Header::peek(&self.input).map_err(invalid)? {
                Some(header) if header.body_len > MAX_MESSAGE_LEN => return Err(invalid(Malformed)),
                Some(header) if header.frame_len() <= self.input.len() => {
                    let body = &self.input[HEADER_LEN..header.frame_len()];
                    let note = Note::read(header.tag, body, &mut self.sockets).map_err(invalid)?;
                    self.input.advance(header.frame_len());
                    if note.is_some() {
                        return Ok(note);
                    }
                }
                _ if self.sockets.len() > MAX_WAITING_SOCKETS => return Err(invalid(Malformed)),
                _ => {
                    if self.fill().await? == 0 {
                        return Ok(None);
                    }
                }
            }
        }
    }

    async fn fill(&mut self) -> io::Result<usize> {
        let Self { stream, input, sockets, .. } = self;
        let receive = || {
            let mut chunk = [0; READ_LEN];
            let (len, passed) = receive_sockets(&*stream, &mut chunk)?;
            input.extend_from_slice(&chunk[..len]);
            match passed {
                Some(passed) => sockets.extend(passed.into_iter().map(Some)),
                None => sockets.push_back(None),
            }
            Ok(len)
        };
        stream.async_io(Interest::READABLE, receive).await
    }
}

async fn send(stream: &UnixStream, note: &Note) -> io::Result<()> {
    let bytes = note.to_bytes();
    let mut socket = if let Note::Offer(_, parcel) = note { parcel.socket.as_ref().map(AsFd::as_fd) } else { None };
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        match stream.async_io(Interest::WRITABLE, || send_sockets(stream, rest, socket.as_slice())).await {
            Ok(len) => (rest, socket) = (&rest[len..], None),
            // The kernel limits the sockets in flight. The offer times out, and the commits behind it must not be lost.
            Err(error) if socket.is_some() && error.kind() != ErrorKind::BrokenPipe => break,
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Note {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut body = Vec::new();
        let mut about = |tag, id: &MoveId, parts: &[&[u8]]| {
            body.put_u64(id.0);
            put_values(&mut body, &parts.iter().copied().map(Some).collect::<Vec<_>>());
            tag
        };
        let tag = match self {
            Self::Offer(id, parcel) => about(b'O', id, &[&parcel.record]),
            Self::Commit(id, commit) => about(b'C', id, &[&commit.unread, &commit.unsent]),
            Self::Abort(id) => about(b'X', id, &[]),
            Self::Accept(id) => about(b'A', id, &[]),
            Self::Refuse(id, reason) => about(b'E', id, &[reason.as_bytes()]),
            Self::Overhead(pools) => {
                for Overhead { database, role, count } in pools {
                    put_str(&mut body, database.as_bytes());
                    put_str(&mut body, role.as_bytes());
                    body.put_u16(u16::try_from(*count).unwrap_or(u16::MAX));
                }
                b'U'
            }
            Self::Dismiss(keys) => {
                for key in keys {
                    body.put_i32(key.pid);
                    body.put_u8(key.secret.len() as u8);
                    body.put_slice(&key.secret);
                }
                b'D'
            }
            Self::Usage(Usage { version, databases }) => {
                body.put_u64(*version);
                databases.iter().for_each(|database| put_str(&mut body, database.as_bytes()));
                b'B'
            }
            Self::Switches(Switches { version, paused, killed, disabled }) => {
                body.put_u64(*version);
                let paused = paused.iter().map(|it| (if killed.contains(it) { b'k' } else { b'p' }, it.as_deref()));
                for (kind, database) in paused.chain(disabled.iter().map(|it| (b'd', Some(it.as_str())))) {
                    body.put_u8(kind);
                    put_str(&mut body, database.unwrap_or_default().as_bytes());
                }
                b'P'
            }
            Self::Released => b'G',
            Self::Welcome => b'W',
            Self::Replaced => b'R',
            Self::Stop => b'S',
        };
        let mut out = Vec::with_capacity(HEADER_LEN + body.len());
        put_frame(&mut out, Tag(tag), |out| out.put_slice(&body));
        out
    }

    /// `None` for a message of a later version.
    pub fn read(tag: Tag, body: &[u8], sockets: &mut VecDeque<Option<Socket>>) -> Result<Option<Self>, Malformed> {
        let fields = &mut Fields(body);
        let id = |fields: &mut Fields<'_>| {
            let id = MoveId(fields.take(8)?.get_u64());
            fields.u16().map(|_count| id)
        };
        let part = |fields: &mut Fields<'_>| fields.value()?.map(<[u8]>::to_vec).ok_or(Malformed);
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match tag.0 {
            b'O' => Self::Offer(
                id(fields)?,
                Parcel { record: part(fields)?, socket: sockets.pop_front().ok_or(Malformed)?, _count: None },
            ),
            b'C' => Self::Commit(id(fields)?, Commit { unread: part(fields)?, unsent: part(fields)?, _count: None }),
            b'X' => Self::Abort(id(fields)?),
            b'A' => Self::Accept(id(fields)?),
            b'E' => Self::Refuse(id(fields)?, text(&part(fields)?)),
            b'U' => Self::Overhead(repeated(fields, |fields| {
                Ok(Overhead { database: text(fields.str()?), role: text(fields.str()?), count: fields.u16()?.into() })
            })?),
            b'D' => Self::Dismiss(repeated(fields, |fields| {
                let (pid, len) = (fields.i32()?, fields.u8()?);
                Ok(CancelKey { pid, secret: fields.take(len.into())?.into() })
            })?),
            b'B' => Self::Usage(Usage {
                version: fields.take(8)?.get_u64(),
                databases: repeated(fields, |fields| fields.str().map(text))?,
            }),
            b'P' => {
                let version = fields.take(8)?.get_u64();
                let all = repeated(fields, |fields| Ok((fields.u8()?, text(fields.str()?))))?;
                let names = |kinds: &'static [u8]| all.iter().filter(|it| kinds.contains(&it.0)).map(|it| it.1.clone());
                let databases = |kinds| names(kinds).map(|name| Some(name).filter(|name| !name.is_empty())).collect();
                let (paused, killed, disabled) = (databases(b"pk"), databases(b"k"), names(b"d").collect());
                Self::Switches(Switches { version, paused, killed, disabled })
            }
            b'G' => Self::Released,
            b'W' => Self::Welcome,
            b'R' => Self::Replaced,
            b'S' => Self::Stop,
            _ => return Ok(None),
        }))
    }
}

fn repeated<T>(
    fields: &mut Fields<'_>,
    read: impl Fn(&mut Fields<'_>) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    std::iter::from_fn(|| (!fields.0.is_empty()).then(|| read(fields))).collect()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use socket2::{Domain, Type};

    use super::*;

    /// One of each message, as the first version to send them did. Never change these bytes: add to them.
    const SAMPLES: [&[u8]; 11] = [
        b"O\0\0\0\x14\0\0\0\0\0\0\0\x07\0\x01\0\0\0\x02hi",
        b"C\0\0\0\x18\0\0\0\0\0\0\0\x07\0\x02\0\0\0\x01a\0\0\0\x01b",
        b"X\0\0\0\x0e\0\0\0\0\0\0\0\x07\0\0",
        b"A\0\0\0\x0e\0\0\0\0\0\0\0\x07\0\0",
        b"E\0\0\0\x14\0\0\0\0\0\0\0\x07\0\x01\0\0\0\x02no",
        b"U\0\0\0\x0ddb\0app\0\0\x02",
        b"D\0\0\0\x0d\0\0\0\x09\x04keys",
        b"G\0\0\0\x04",
        b"W\0\0\0\x04",
        b"R\0\0\0\x04",
        b"S\0\0\0\x04",
    ];

    #[test]
    fn what_the_first_version_sent_is_read_and_a_part_of_it_is_refused() {
        for sample in SAMPLES {
            let read = |end| Note::read(Tag(sample[0]), &sample[HEADER_LEN..end], &mut [None].into());
            assert_eq!(read(sample.len()).unwrap().unwrap().to_bytes(), sample);
            assert!((HEADER_LEN + 1..sample.len()).all(|end| read(end).is_err()));
        }
    }

    #[test]
    fn the_first_versions_switches_and_usage_are_read() {
        for sample in [&b"P\0\0\0\x1412345678p\0ka\0db\0"[..], b"B\0\0\0\x1012345678a\0b\0"] {
            let note = Note::read(Tag(sample[0]), &sample[HEADER_LEN..], &mut VecDeque::new());
            assert_eq!(note.unwrap().unwrap().to_bytes(), sample);
        }
    }

    #[tokio::test]
    async fn an_unknown_message_is_skipped_and_an_endless_one_ends_the_link() {
        let (near, mut far) = Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap();
        let (mut link, _outbox) = Link::open(near).unwrap();
        far.write_all(b"?\0\0\0\x06hiW\0\0\0\x04C\x7f\0\0\0").unwrap();
        assert!(matches!(link.next().await, Some(Note::Welcome)));
        assert!(link.next().await.is_none());
    }
}
