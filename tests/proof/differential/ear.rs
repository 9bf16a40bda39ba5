//! Reads a connection's messages in the form in which they are compared. This file lists all that may differ.

use crate::support::{Client, Failure, Message, SqlError};

pub struct Ear {
    pub client: Client,
    /// ParameterStatus, which may come anywhere before the next ReadyForQuery.
    news: Vec<Vec<u8>>,
    /// The last row that named the client's backend.
    backend: Option<Vec<u8>>,
    /// How many such rows followed another, and how many of those named another backend.
    pub sightings: (usize, usize),
}

impl Ear {
    pub fn new(client: Client) -> Self {
        Self { client, news: Vec::new(), backend: None, sightings: (0, 0) }
    }

    /// The next message. A ReadyForQuery has the news since the last one appended.
    pub fn next(&mut self) -> Result<Message, Failure> {
        loop {
            let mut message = self.client.try_read()?;
            match message.tag {
                b'S' => self.news.push(message.body),
                // The client keeps these, and they are compared by themselves.
                b'A' => {}
                // pgpin adds a warning to an unlock by the wrong connection.
                b'N' if is_foreign_unlock(&message) => {}
                _ => {
                    self.normalise(&mut message);
                    return Ok(message);
                }
            }
        }
    }

    /// Reads until `count` notifications have arrived. Nothing else may come but ParameterStatus.
    pub fn await_notifications(&mut self, count: usize) -> Result<(), String> {
        while self.client.notifications.len() < count {
            match self.client.try_read() {
                Ok(Message { tag: b'A', .. }) => {}
                Ok(Message { tag: b'S', body }) => self.news.push(body),
                other => return Err(format!("after {:?} of {count}: {other:?}", self.client.notifications)),
            }
        }
        Ok(())
    }

    fn normalise(&mut self, message: &mut Message) {
        match message.tag {
            b'Z' => {
                self.news.sort();
                self.news.drain(..).for_each(|item| message.body.extend(b" ".iter().chain(&item)));
            }
            b'E' | b'N' => {
                // The file, line and routine in Postgres's source.
                let fields =
                    message.body.split_inclusive(|byte| *byte == 0).filter(|field| !b"FLR".contains(&field[0]));
                message.body = without_history(&fields.collect::<Vec<_>>().concat());
            }
            b'D' if message.body.get(6..).is_some_and(|value| value.starts_with(b"backend ")) => {
                let row = std::mem::take(&mut message.body);
                if let Some(last) = self.backend.replace(row.clone()) {
                    self.sightings = (self.sightings.0 + 1, self.sightings.1 + usize::from(last != row));
                }
            }
            b'T' => {
                // The OID of each column's table, which differs between the two databases.
                let mut rest = &mut message.body[2..];
                while let Some(end) = rest.iter().position(|byte| *byte == 0) {
                    let table = &mut rest[end + 1..end + 5];
                    table.fill(u8::from(table != [0; 4]));
                    rest = &mut rest[end + 19..];
                }
            }
            _ => {}
        }
    }
}

/// What decides whether pgpin may refuse a step.
pub struct Circumstances {
    /// Its client may have reset a startup setting or an idle timer.
    pub has_reset: bool,
    /// It describes a statement.
    pub describes: bool,
    /// Its client has startup settings, and has sent code that resets a setting inside.
    pub resets_inside: bool,
    /// Its client may be unable to leave its backend, and the program reads what a backend remembers.
    pub may_meet_mark: bool,
}

/// Whether pgpin gave one of the few replies that it may give in place of Postgres's own reply.
pub fn is_known_refusal(direct: &Message, pooled: &Message, circumstances: &Circumstances) -> bool {
    let Circumstances { has_reset, describes, resets_inside, may_meet_mark } = *circumstances;
    let is_own = || SqlError::decode(pooled).message().starts_with("pgpin:");
    let code = |message: &Message| b"EN".contains(&message.tag).then(|| SqlError::decode(message).code().to_owned());
    match (direct.tag, code(direct).as_deref(), code(pooled).as_deref()) {
        (_, _, Some("40001")) if SqlError::decode(pooled).message().ends_with("is empty or unset") => true,
        (_, _, Some("40001")) => may_meet_mark && is_own(),
        // Where another client has made the setting, the Parse of a SHOW succeeds, and its Bind fails on another backend.
        (b'E', Some("42704"), None) => matches!(pooled.tag, b'1' | b't'),
        // If that Parse's name is taken as well, it fails for that instead.
        (b'E', Some("42704"), Some("42P05")) => true,
        (_, _, Some("0A000")) => resets_inside && is_own(),
        // In a failed transaction, a statement that is not on this backend cannot be prepared again.
        (b't', _, Some("25P02")) | (b'E', Some("08P01"), Some("25P02")) => true,
        // The warning about a Parse's text is lost if its name is taken.
        (b'N', Some("22P06"), Some("42P05")) => true,
        // The repair after the RESET of a startup setting is a query, which SET TRANSACTION may not follow. So is the
        // Parse of a copy that a Describe needs.
        (b'C' | b'N', _, Some("25001")) => {
            (has_reset || describes) && SqlError::decode(pooled).message().ends_with("before any query")
        }
        // Nor can it tell whether a pipelined SET LOCAL x TO DEFAULT is outside a transaction, and warns of that.
        (b'N', Some("25P01"), None) => has_reset && direct.body.windows(9).any(|word| word == b"SET LOCAL"),
        _ => false,
    }
}

fn is_foreign_unlock(notice: &Message) -> bool {
    let says = |text: &[u8]| memchr::memmem::find(&notice.body, text).is_some();
    says(b"\0Mpgpin:") && says(b"lock")
}

/// Drops the number of the temporary schema, and the schema of a function, which PL/pgSQL names or not according to
/// the search path at the backend's first call.
fn without_history(fields: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(fields.len());
    for &byte in fields {
        if !(byte.is_ascii_digit() && kept.ends_with(b"pg_temp_")) {
            kept.push(byte);
        }
        if kept.ends_with(b"function public.") {
            kept.truncate(kept.len() - "public.".len());
        }
    }
    kept
}
