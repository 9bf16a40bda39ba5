//! Clients that share the pool with a program, and whose reads are in flight while its steps are sent.

use std::time::Duration;

use crate::support::message::{extended, query, sync};
use crate::support::{Client, Login, PATIENCE};

/// Shows whatever a bystander could inherit.
const READ: &str = "SELECT concat_ws(' ', $1::int, current_user, current_setting('work_mem'), \
    current_setting('TimeZone'), nullif(public.tenant(), ''), side) FROM twin";
/// The same as far as a replica may answer it.
const PORTABLE_READ: &str = "SELECT concat_ws(' ', $1::int, current_user, '4MB', to_char(now(), 'TZ'), \
    nullif(public.tenant(), ''), side) FROM twin";

pub struct Bystanders {
    pub patience: Duration,
    login: Login,
    user: &'static str,
    idle: Vec<Client>,
    /// Each with the outcome that it must get.
    waiting: Vec<(Client, String)>,
    sent: usize,
    squatter: Option<Client>,
}

impl Bystanders {
    pub fn new(pool: &Login, user: &'static str) -> Self {
        Self {
            patience: PATIENCE,
            login: pool.clone().user(user),
            user,
            idle: vec![],
            waiting: vec![],
            sent: 0,
            squatter: None,
        }
    }

    /// Now and then a read fails, or its client crashes before the answer.
    pub fn send(&mut self, reads: usize) {
        for _ in 0..reads.min(6 - self.waiting.len()) {
            self.sent += 1;
            let (mut client, number) = (self.idle.pop().unwrap_or_else(|| self.login.connect()), self.sent.to_string());
            let answer = format!("{number} {} 4MB UTC public", self.user);
            let read = if self.sent.is_multiple_of(3) { PORTABLE_READ } else { READ };
            let (request, outcome) = match self.sent % 7 {
                0 => (query("SELECT 1 / (a - 1) FROM odd"), "22012".to_owned()),
                1..4 => (query(read.replace("$1", &number)), answer),
                _ => ([extended(read, &[&number]), sync()].concat(), answer),
            };
            // A write that fails shows as a reply that is missing.
            let _ = client.try_send(&[request]);
            if self.sent.is_multiple_of(97) { client.crash() } else { self.waiting.push((client, outcome)) }
        }
    }

    /// Takes a backend with `BEGIN; SELECT`, or gives it back with `ROLLBACK`.
    pub fn squat(&mut self, sql: &str) -> Result<(), String> {
        let client = self.squatter.get_or_insert_with(|| self.login.connect());
        let reply = client.try_send(&[query(sql)]).and_then(|()| client.within(self.patience, Client::try_reply));
        match reply {
            Ok(reply) if reply.error().is_none() => Ok(()),
            other => Err(format!("{sql}: {:?}", other.map(|reply| reply.messages))),
        }
    }

    pub fn collect(&mut self) -> Result<(), String> {
        for (mut client, wanted) in self.waiting.drain(..) {
            let reply = client.within(self.patience, Client::try_reply).map_err(|failure| format!("{failure:?}"))?;
            let extras = reply.messages.iter().any(|message| b"SNA".contains(&message.tag));
            if reply.outcome() != wanted || reply.status() != 'I' || extras {
                return Err(format!("wanted {wanted:?}, got {:?}", reply.messages));
            }
            self.idle.push(client);
        }
        Ok(())
    }
}
