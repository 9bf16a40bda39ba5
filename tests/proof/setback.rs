//! Why a client did not get the answer that it wanted, and whether an injected fault explains that.

use std::fmt;

use crate::support::message::{extended, query, sync};
use crate::support::{Client, Failure, PATIENCE, Reply, SqlError};

pub enum Setback {
    /// An error after which the connection goes on.
    Error(SqlError),
    Lost(Failure),
    WrongAnswer(String),
}

/// The statement's value, by either protocol.
pub fn attempt(client: &mut Client, sql: &str, simple: bool) -> Result<String, Setback> {
    let request = if simple { query(sql) } else { [extended(sql, &[]), sync()].concat() };
    // pgpin needs a new login to learn that a link is lost, and under a short lease a busy machine lets many time out.
    Ok(Setback::check(client.within(PATIENCE * 3, |client| client.try_ask(&[request])))?.value())
}

impl Setback {
    pub fn check(reply: Result<Reply, Failure>) -> Result<Reply, Self> {
        let reply = reply?;
        reply.error().map_or(Ok(reply), |error| Err(Self::Error(error)))
    }

    pub fn unless_equal(what: &str, found: &str, wanted: &str) -> Result<(), Self> {
        if found == wanted { Ok(()) } else { Err(Self::WrongAnswer(format!("{what} gave {found:?}, not {wanted:?}"))) }
    }

    pub fn code(&self) -> &str {
        match self {
            Self::Error(error) | Self::Lost(Failure::Closed(Some(error))) => error.code(),
            Self::Lost(Failure::Closed(None)) => "closed",
            Self::Lost(Failure::TimedOut) => "no answer",
            Self::WrongAnswer(_) => "wrong answer",
        }
    }

    /// A lost connection, a timeout of a login or a wait, or Postgres ending the session.
    pub fn is_due_to_a_fault(&self) -> bool {
        const CODES: &str = "closed 08001 08004 08006 08007 25P03 53300 55P03 57P01 57P02 57P03 57P05";
        CODES.split(' ').any(|code| code == self.code())
    }

    /// Whether the client has been told that the commit which it sent did not happen.
    pub fn rules_out_a_commit(&self) -> bool {
        self.code() == "08006" || matches!(self, Self::Error(error) if error.code() != "08007")
    }
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Lost(failure)
    }
}

impl fmt::Display for Setback {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Error(error) | Self::Lost(Failure::Closed(Some(error))) => error.fmt(f),
            Self::Lost(_) => f.write_str(self.code()),
            Self::WrongAnswer(what) => f.write_str(what),
        }
    }
}
