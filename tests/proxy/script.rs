//! What one client sends, step by step, and what it may hold after each step.

use std::fmt;

use crate::support::message::{extended, query, sync};
use crate::support::{Client, Reply};

/// A list of steps, in which a string is a simple Query.
macro_rules! script {
    ($($step:expr),* $(,)?) => { &[$($crate::script::Step::from($step)),*] };
}

/// One write, and the reply to it. Unless the step says otherwise, the reply has no error, and a client that is then
/// outside a transaction holds nothing.
#[derive(Clone)]
pub struct Step {
    pub bytes: Vec<u8>,
    pub end: End,
    pub hold: Hold,
    pub outcome: Option<String>,
}

/// Where a step's reply ends.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    /// After this many ReadyForQuery.
    Ready(usize),
    /// At the first message with one of these tags.
    At(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Hold {
    Nothing,
    Pinned,
    /// pgpin may keep the backend or not.
    Either,
}

/// A simple Query.
pub fn q(sql: impl AsRef<[u8]>) -> Step {
    raw(&[query(sql)])
}

/// Unnamed Parse, Bind, Execute and Sync.
pub fn x(sql: impl AsRef<[u8]>, params: &[&str]) -> Step {
    raw(&[extended(sql, params), sync()])
}

/// Any messages. Each Query, Sync and FunctionCall among them is expected to bring a ReadyForQuery.
pub fn raw(messages: &[Vec<u8>]) -> Step {
    let bytes = messages.concat();
    let (mut rest, mut ready) = (&bytes[..], 0);
    while let Some(&[tag, length @ ..]) = rest.first_chunk::<5>() {
        ready += usize::from(b"QSF".contains(&tag));
        rest = &rest[1 + u32::from_be_bytes(length) as usize..];
    }
    Step { bytes, end: End::Ready(ready), hold: Hold::Nothing, outcome: None }
}

/// A step after which the client must still have its backend.
pub fn pin(step: impl Into<Step>) -> Step {
    Step { hold: Hold::Pinned, ..step.into() }
}

/// A step after which it is not pressed for its backend.
pub fn undisturbed(step: impl Into<Step>) -> Step {
    Step { hold: Hold::Either, ..step.into() }
}

impl Step {
    /// The SQLSTATE or value that Postgres answers with. It shows that the script does what it is meant to.
    pub fn gives(self, outcome: &str) -> Self {
        Self { outcome: Some(outcome.to_owned()), ..self }
    }

    pub fn until(self, tags: &'static str) -> Self {
        Self { end: End::At(tags), ..self }
    }

    pub fn ready(self, count: usize) -> Self {
        Self { end: End::Ready(count), ..self }
    }

    pub fn read(&self, client: &mut Client) -> Reply {
        match self.end {
            End::At(tags) => client.until(tags),
            End::Ready(count) => Reply { messages: (0..count).flat_map(|_| client.reply().messages).collect() },
        }
    }
}

impl From<&str> for Step {
    fn from(sql: &str) -> Self {
        q(sql)
    }
}

impl From<String> for Step {
    fn from(sql: String) -> Self {
        q(sql)
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let printable = |byte: &u8| if (b' '..=b'~').contains(byte) { char::from(*byte) } else { '·' };
        f.write_str(&self.bytes.iter().take(240).map(printable).collect::<String>())
    }
}
