//! The first packets of a connection, which have no tag: a request for encryption, a cancel, or a StartupMessage.

use std::borrow::Cow;

use bytes::BufMut;

use super::options;
use crate::wire::{Fields, Malformed, Params, PgError, SqlState, backend, put_frame, put_str};

/// `MAX_STARTUP_PACKET_LENGTH` in Postgres, and the length word.
pub const MAX_PACKET_LEN: usize = 10_004;

/// The first byte of a ClientHello.
pub const TLS_HANDSHAKE: u8 = 0x16;

const NEWEST_MINOR: u16 = 2;
const CANCEL_CODE: i32 = 1234 << 16 | 5678;
const SSL_CODE: i32 = 1234 << 16 | 5679;
const GSS_CODE: i32 = 1234 << 16 | 5680;
const MAX_CANCEL_SECRET_LEN: usize = 256;
/// `NAMEDATALEN - 1`.
const MAX_NAME_LEN: usize = 63;

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    /// A ClientHello with no SSLRequest before it. It belongs to the handshake, so its length is given as zero.
    DirectTls,
    SslRequest,
    GssRequest,
    Cancel(CancelRequest),
    Startup(Startup),
}

#[derive(Debug, PartialEq, Eq)]
pub enum BadOpening {
    /// Not Postgres's protocol, so there is nobody to answer.
    Junk,
    Refused(PgError),
}

impl Opening {
    /// The packet at the start of `bytes` and its length, once all of it has arrived. What cannot become a packet
    /// fails as soon as that shows.
    pub fn read(bytes: &[u8]) -> Result<Option<(Self, usize)>, BadOpening> {
        match bytes {
            [TLS_HANDSHAKE, ..] => return Ok(Some((Self::DirectTls, 0))),
            [1..=255, ..] | [_, 1..=255, ..] => return Err(BadOpening::Junk),
            _ => {}
        }
        let mut fields = Fields(bytes);
        let Ok(len) = fields.i32().map(|len| len as usize) else { return Ok(None) };
        if !(8..=MAX_PACKET_LEN).contains(&len) {
            return Err(BadOpening::Junk);
        }
        let Ok(code) = fields.i32() else { return Ok(None) };
        let (major, minor) = ((code >> 16) as u16, code as u16);
        let opening = match (code, bytes.get(8..len)) {
            (SSL_CODE, _) if len == 8 => Self::SslRequest,
            (GSS_CODE, _) if len == 8 => Self::GssRequest,
            (CANCEL_CODE, body) if (13..=12 + MAX_CANCEL_SECRET_LEN).contains(&len) => {
                let Some((pid, secret)) = body.and_then(<[u8]>::split_first_chunk) else { return Ok(None) };
                Self::Cancel(CancelRequest { pid: i32::from_be_bytes(*pid), secret: secret.to_vec() })
            }
            (SSL_CODE | GSS_CODE | CANCEL_CODE, _) => return Err(BadOpening::Junk),
            _ if major != 3 => return Err(BadOpening::Refused(unsupported_version(major, minor))),
            (_, Some(body)) => Self::Startup(Startup::read(minor, body).map_err(BadOpening::Refused)?),
            (_, None) => return Ok(None),
        };
        Ok(Some((opening, len)))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct CancelRequest {
    pub pid: i32,
    pub secret: Vec<u8>,
}

impl CancelRequest {
    pub fn packet(&self) -> Vec<u8> {
        let head = [12 + self.secret.len() as i32, CANCEL_CODE, self.pid].map(i32::to_be_bytes);
        [head.as_flattened(), &self.secret].concat()
    }
}

impl std::fmt::Debug for CancelRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CancelRequest").field("pid", &self.pid).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replication {
    Physical,
    Logical,
}

/// A StartupMessage. pgwire's decodes text lossily, and a setting's value may be in any encoding.
#[derive(Debug, PartialEq, Eq)]
pub struct Startup {
    pub user: String,
    pub database: String,
    pub replication: Option<Replication>,
    /// The run-time parameters, over those of `options`.
    pub settings: Params,
    /// The first thing in `options` that is no setting. Postgres reports it only after authentication.
    pub bad_option: Option<PgError>,
    asked_minor: u16,
    unknown_extensions: Vec<Vec<u8>>,
}

impl Startup {
    /// Follows `ProcessStartupPacket` in Postgres's `backend_startup.c`.
    fn read(asked_minor: u16, body: &[u8]) -> Result<Self, PgError> {
        let bad_layout = |_: Malformed| {
            let message = "invalid startup packet layout: expected terminator as last byte";
            PgError::new(SqlState::PROTOCOL_VIOLATION, message)
        };
        let (mut user, mut database, mut switches, mut replication) = (&b""[..], &b""[..], &b""[..], None);
        let (mut named, mut unknown_extensions) = (Vec::new(), Vec::new());
        let mut fields = Fields(body);
        while let name @ [_, ..] = fields.str().map_err(bad_layout)? {
            let value = fields.str().map_err(bad_layout)?;
            match name {
                b"user" => user = value,
                b"database" => database = value,
                b"options" => switches = value,
                b"replication" => replication = read_replication(value)?,
                _ if name.starts_with(b"_pq_.") => unknown_extensions.push(name.to_vec()),
                _ => named.push((Cow::Borrowed(name), Cow::Borrowed(value))),
            }
        }
        if !fields.0.is_empty() {
            return Err(bad_layout(Malformed));
        }
        if user.is_empty() {
            let message = "no PostgreSQL user name specified in startup packet";
            return Err(PgError::new(SqlState::INVALID_AUTHORIZATION, message));
        }
        let mut bad_option = None;
        let switches =
            options::read(switches).filter_map(|read| read.map_err(|error| _ = bad_option.get_or_insert(error)).ok());
        let settings = switches.map(|(name, value)| (name.into(), value.into())).chain(named).collect();
        Ok(Self {
            user: read_name(user)?,
            database: read_name(if database.is_empty() { user } else { database })?,
            replication,
            settings,
            bad_option,
            asked_minor,
            unknown_extensions,
        })
    }

    /// Whether the client takes the long cancel keys of protocol 3.2.
    pub fn takes_long_keys(&self) -> bool {
        self.asked_minor >= 2
    }

    /// Appends a NegotiateProtocolVersion, if the client asked for more than there is.
    pub fn put_negotiation(&self, out: &mut Vec<u8>) {
        if self.asked_minor <= NEWEST_MINOR && self.unknown_extensions.is_empty() {
            return;
        }
        put_frame(out, backend::NEGOTIATE_VERSION, |body| {
            body.put_u16(3);
            body.put_u16(self.asked_minor.min(NEWEST_MINOR));
            body.put_u32(self.unknown_extensions.len() as u32);
            self.unknown_extensions.iter().for_each(|name| put_str(body, name));
        });
    }
}

/// Cuts a long name as Postgres does, or a longer spelling would get past a rule or a limit on the short one.
fn read_name(name: &[u8]) -> Result<String, PgError> {
    let name = str::from_utf8(name)
        .map_err(|_| PgError::new(SqlState::INVALID_AUTHORIZATION, "user and database names must be in UTF-8"))?;
    Ok(name[..name.floor_char_boundary(MAX_NAME_LEN)].to_owned())
}

/// `database`, or what `parse_bool` takes.
fn read_replication(value: &[u8]) -> Result<Option<Replication>, PgError> {
    let word = value.to_ascii_lowercase();
    let shortens = |full: &[u8]| !word.is_empty() && full.starts_with(&word);
    match &word[..] {
        _ if value == b"database" => Ok(Some(Replication::Logical)),
        b"1" | b"on" => Ok(Some(Replication::Physical)),
        b"0" | b"of" | b"off" => Ok(None),
        _ if shortens(b"true") || shortens(b"yes") => Ok(Some(Replication::Physical)),
        _ if shortens(b"false") || shortens(b"no") => Ok(None),
        _ => {
            let message = format!("invalid value for parameter \"replication\": \"{}\"", value.escape_ascii());
            Err(PgError::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("Valid values are \"false\", \"true\" and \"database\"."))
        }
    }
}

fn unsupported_version(major: u16, minor: u16) -> PgError {
    let message = format!("unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.{NEWEST_MINOR}");
    PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(code: i32, body: &[u8]) -> Vec<u8> {
        [&(8 + body.len() as i32).to_be_bytes()[..], &code.to_be_bytes(), body].concat()
    }

    fn startup(minor: i32, body: &[u8]) -> Result<Startup, SqlState> {
        match Opening::read(&packet(3 << 16 | minor, body)) {
            Ok(Some((Opening::Startup(startup), _))) => Ok(startup),
            Err(BadOpening::Refused(error)) => Err(error.code()),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_packet_is_read_only_when_whole() {
        let cancel = CancelRequest { pid: 7, secret: vec![9; 32] };
        for bytes in [packet(3 << 16, b"user\0a\0\0"), packet(SSL_CODE, b""), cancel.packet()] {
            assert!((0..bytes.len()).all(|cut| Opening::read(&bytes[..cut]) == Ok(None)));
            assert_eq!(Opening::read(&[&bytes[..], b"more"].concat()).unwrap().unwrap().1, bytes.len());
        }
        assert_eq!(Opening::read(&cancel.packet()), Ok(Some((Opening::Cancel(cancel), 44))));
    }

    #[test]
    fn junk_fails_at_its_first_impossible_byte() {
        for junk in [&b"G"[..], b"\0\x01", b"\0\0\0\x07", b"\0\0\x27\x15", &packet(SSL_CODE, b"x")[..8]] {
            assert_eq!(Opening::read(junk), Err(BadOpening::Junk), "{junk:?}");
        }
        assert!(matches!(Opening::read(&packet(2 << 16, &[0; 288])[..8]), Err(BadOpening::Refused(_))));
    }

    #[test]
    fn named_parameters_win_over_options_and_keep_their_bytes() {
        let read = startup(0, b"a.b\0\xe9\0user\0u\0options\0-c a.b=1 -c c=2\0replication\0No\0\0").unwrap();
        assert_eq!((&*read.user, &*read.database, read.replication), ("u", "u", None));
        assert_eq!(read.settings, [(&b"a.b"[..], &b"\xe9"[..]), (b"c", b"2")].into_iter().collect());
    }

    #[test]
    fn long_names_are_cut() {
        let body = format!("user\0{}\0database\0{}\0\0", "u".repeat(70), "é".repeat(40));
        let read = startup(0, body.as_bytes()).unwrap();
        assert_eq!((read.user.len(), read.database.len()), (63, 62));
    }

    #[test]
    fn bad_packets_name_their_fault() {
        assert_eq!(startup(0, b"user\0u\0"), Err(SqlState::PROTOCOL_VIOLATION));
        assert_eq!(startup(0, b"user\0u\0\0x"), Err(SqlState::PROTOCOL_VIOLATION));
        assert_eq!(startup(0, b"database\0d\0\0"), Err(SqlState::INVALID_AUTHORIZATION));
        assert_eq!(startup(0, b"user\0u\0replication\0o\0\0"), Err(SqlState::INVALID_PARAMETER_VALUE));
    }

    #[test]
    fn only_a_request_for_more_is_negotiated() {
        let reply = |minor, body: &[u8]| {
            let mut out = Vec::new();
            startup(minor, body).unwrap().put_negotiation(&mut out);
            out
        };
        assert_eq!(reply(2, b"user\0u\0\0"), b"");
        assert_eq!(reply(9999, b"user\0u\0\0"), b"v\0\0\0\x0c\0\x03\0\x02\0\0\0\0");
        assert_eq!(reply(0, b"user\0u\0_pq_.x\0\0\0"), b"v\0\0\0\x13\0\x03\0\0\0\0\0\x01_pq_.x\0");
    }
}
