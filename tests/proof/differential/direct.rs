//! One direct connection, and where it stands in the protocol: that says which replies each request is owed.

use super::ear::Ear;
use super::program::{BAD_ROW, Request, Step};
use crate::support::message::{bind, close_statement, copy_fail, execute, flush, parse, query, sync};
use crate::support::{Client, Failure, Message};

pub struct Direct {
    ear: Ear,
    pub phase: Phase,
    /// How many notifications had arrived before the first reply to the last step.
    pub notified_before: usize,
    in_transaction: bool,
    /// The unnamed portal may be one that a failed Query left behind.
    has_dead_portal: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The last message was a ReadyForQuery.
    Ready,
    /// A Sync is still to come.
    Batch,
    /// After an error in a batch, all but a Sync is ignored.
    Skipping,
    Copying {
        simple: bool,
    },
}

impl Direct {
    pub fn new(client: Client) -> Self {
        Self {
            ear: Ear::new(client),
            phase: Phase::Ready,
            notified_before: 0,
            in_transaction: false,
            has_dead_portal: false,
        }
    }

    pub fn client(&self) -> &Client {
        &self.ear.client
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Ready && !self.in_transaction
    }

    /// Whether a step may run the portal of a failed Query. Postgres 15 then reads freed memory, and can crash.
    pub fn may_crash_postgres(own: Option<&Self>, step: &Step) -> bool {
        let (mut is_dead, mut is_bound) = (own.is_some_and(|own| own.has_dead_portal), false);
        step.requests.iter().any(|request| {
            is_dead |= matches!(request, Request::Query(_));
            is_bound = matches!(request, Request::Bind { portal: "", .. }) || is_bound && !request.ends_batch();
            is_dead && !is_bound && matches!(request, Request::Execute { portal: "", .. } | Request::DescribePortal(""))
        })
    }

    /// All the replies to the step's requests. A Flush is added to the step if they need one.
    pub fn ask(&mut self, step: &mut Step) -> Result<Vec<Message>, Failure> {
        self.ear.client.try_send(&[step.bytes(), flush()])?;
        let is_idle = self.is_idle();
        let heard = self.ear.client.notifications.len();
        let (mut replies, mut flushed) = (Vec::<Message>::new(), 0);
        for request in &step.requests {
            self.hear(request, &mut replies)?;
            if *request == Request::Flush || replies.last().is_some_and(|last| b"ZEG".contains(&last.tag)) {
                flushed = replies.len();
            }
        }
        // Only an idle session is told at once.
        if !is_idle || replies.is_empty() {
            self.notified_before = heard;
        }
        step.requests.extend((flushed < replies.len()).then_some(Request::Flush));
        Ok(replies)
    }

    fn hear(&mut self, request: &Request, replies: &mut Vec<Message>) -> Result<(), Failure> {
        let (last_tags, simple): (&[u8], _) = match (self.phase, request) {
            (Phase::Copying { simple }, Request::CopyDone | Request::CopyFail | Request::CopyData(BAD_ROW)) => {
                (if simple { b"ZG" } else { b"CE" }, simple)
            }
            (_, Request::CopyData(_) | Request::CopyDone | Request::CopyFail | Request::Flush) => return Ok(()),
            (Phase::Copying { .. }, Request::Sync) => return Ok(()),
            // Any other message in a COPY ends the connection.
            (Phase::Copying { .. }, _) => return Err(Failure::Closed(None)),
            (_, Request::Sync) => (b"Z", true),
            (Phase::Skipping, _) => return Ok(()),
            (_, Request::Query(_) | Request::Call { .. }) => (b"ZG", true),
            (_, Request::Execute { .. }) => (b"CIsGE", false),
            (_, _) => (b"123TnE", false),
        };
        replies.push(self.ear.next()?);
        if replies.len() == 1 {
            self.notified_before = self.ear.client.notifications.len();
        }
        while !last_tags.contains(&replies.last().unwrap().tag) {
            replies.push(self.ear.next()?);
        }
        let last = replies.last().unwrap();
        self.phase = match last.tag {
            b'Z' => Phase::Ready,
            b'G' => Phase::Copying { simple },
            b'E' => Phase::Skipping,
            _ => Phase::Batch,
        };
        if last.tag == b'Z' {
            self.in_transaction = last.body[0] != b'I';
        }
        match request {
            Request::Query(_) => self.has_dead_portal = last.body[0] == b'E',
            Request::Bind { portal: "", .. } => self.has_dead_portal &= last.tag != b'2',
            _ => {}
        }
        Ok(())
    }

    /// Whether an idle session has anything that must pin. Asking leaves its statements as they were.
    pub fn holds_anything(&mut self) -> bool {
        let question = parse("probe", "SELECT public.holds_anything()");
        self.ear
            .client
            .ask(&[question, bind("", "probe", &[]), execute("", 0), close_statement("probe"), sync()])
            .value()
            == "t"
    }

    /// Does to the session what a disconnect would, which is far cheaper than a new connection.
    pub fn wipe(self) -> Self {
        let mut client = self.ear.client;
        let abort = match self.phase {
            Phase::Ready if !self.in_transaction => vec![],
            Phase::Ready => vec![query("ROLLBACK")],
            Phase::Copying { simple: true } => vec![copy_fail(""), query("ROLLBACK")],
            _ => vec![[copy_fail(""), parse("", "no commit"), sync()].concat(), query("ROLLBACK")],
        };
        client.send(&[abort.concat(), query("DISCARD ALL")]);
        abort.iter().for_each(|_| drop(client.reply()));
        client.reply().ok();
        client.notifications.clear();
        Self::new(client)
    }
}
