//! Plays a script on a direct connection and through pgpin, and compares every reply.
//!
//! The pool has two backends, and a rival always holds one. So the client can only be on the other. To make it hop,
//! a second rival takes that one, checks that nothing was left on it, and the first rival lets go.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{panicking, sleep};
use std::time::Duration;
use std::{iter, mem};

use crate::script::{End, Hold, Step};
use crate::support::message::{query, terminate};
use crate::support::world::WorldBuilder;
use crate::support::{Client, Login, Message, Reply, SqlError, World};

/// Everything that a session can be left with.
pub const SESSION: &str = "SELECT concat_ws(E'\\n', current_user, session_user,
    'app.tenant=' || coalesce(current_setting('app.tenant', true), ''),
    'app.other=' || coalesce(current_setting('app.other', true), ''),
    (SELECT string_agg(name || '=' || setting, E'\\n') FROM pg_settings WHERE name NOT LIKE '%.%'),
    (SELECT string_agg('lock ' || objid, ',') FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
    (SELECT string_agg('channel ' || name, ',') FROM pg_listening_channels() name),
    (SELECT string_agg('temporary ' || classid::regclass, ',') FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND refobjid = pg_my_temp_schema()),
    (SELECT string_agg('cursor ' || name, ',') FROM pg_cursors WHERE is_holdable),
    (SELECT string_agg('prepared ' || name, ',') FROM pg_prepared_statements WHERE from_sql))";

/// Every stage has this table, which is emptied before each script, and this schema.
const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY); CREATE SCHEMA other; GRANT ALL ON t TO tenant";

pub struct Stage {
    pub world: World,
    /// The startup parameters of the client that plays.
    params: Vec<(String, String)>,
    holder: Client,
    challenger: Client,
    is_challenging: bool,
    clean_session: String,
    failures: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Manner {
    /// The client is pressed for its backend after every step.
    Hopping,
    /// Only before the last step, so that what pgpin does lazily has piled up.
    Lazy,
    /// All steps go in one write.
    Pipelined,
    /// Each write is cut into pieces of this size.
    Split(usize),
}

/// A reply, and the ParameterStatus values after it.
struct Answer {
    messages: Vec<Message>,
    parameters: BTreeMap<String, String>,
}

impl Stage {
    pub fn new(schema: &str) -> Self {
        Self::with(|world| world.schema(schema))
    }

    pub fn with(adjust: impl FnOnce(WorldBuilder) -> WorldBuilder) -> Self {
        Self::with_user("app", adjust)
    }

    pub fn with_user(user: &str, adjust: impl FnOnce(WorldBuilder) -> WorldBuilder) -> Self {
        let world = adjust(World::builder(2).schema(SCHEMA)).start();
        let [mut holder, challenger] = [(); 2].map(|()| world.login().user(user).connect());
        let clean_session = holder.sql(format!("BEGIN; {SESSION}"));
        let params = vec![("user".to_owned(), user.to_owned())];
        Self { world, params, holder, challenger, is_challenging: false, clean_session, failures: 0 }
    }

    /// Adds a startup parameter for the scripts that follow.
    pub fn param(&mut self, name: &str, value: &str) -> &mut Self {
        self.params.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn play(&mut self, script: &[Step]) {
        self.play_in(&[Manner::Hopping, Manner::Lazy, Manner::Pipelined], script);
    }

    /// For a script that is only meaningful step by step.
    pub fn play_hopping(&mut self, script: &[Step]) {
        self.play_in(&[Manner::Hopping], script);
    }

    pub fn play_split(&mut self, script: &[Step]) {
        self.play_in(&[1, 2, 3, 7].map(Manner::Split), script);
    }

    fn play_in(&mut self, manners: &[Manner], script: &[Step]) {
        println!("script: {script:#?}");
        let expected = self.ask_postgres(script);
        for &manner in manners {
            // A step that ends short of a ReadyForQuery stands for a client that must see that reply to go on.
            let is_playable =
                manner != Manner::Pipelined || script.iter().all(|step| matches!(step.end, End::Ready(_)));
            if is_playable && catch_unwind(AssertUnwindSafe(|| self.ask_pgpin(script, &expected, manner))).is_err() {
                return self.recover();
            }
        }
    }

    /// Goes on after a script has failed, so that one run reports them all.
    fn recover(&mut self) {
        self.failures += 1;
        self.challenger = self.world.login().user(&self.params[0].1).connect();
        self.is_challenging = false;
    }

    fn begin(&self, login: Login) -> Client {
        self.world.observe("SET session_replication_role = replica; DELETE FROM t");
        self.params.iter().fold(login, |login, (name, value)| login.param(name, value)).connect()
    }

    /// The state after the login, and then the answer to each step.
    fn ask_postgres(&self, script: &[Step]) -> Vec<Answer> {
        let mut client = self.begin(self.world.db.login());
        let mut answers = vec![Answer::new(Reply::default(), &client)];
        for step in script {
            client.send(std::slice::from_ref(&step.bytes));
            let reply = step.read(&mut client);
            match &step.outcome {
                Some(outcome) => assert_eq!(&reply.outcome(), outcome, "Postgres's own answer to {step:?}: {reply:?}"),
                None => assert_eq!(reply.error(), None, "Postgres's own answer to {step:?}"),
            }
            answers.push(Answer::new(reply, &client));
        }
        // Postgres leaves the socket open until the backend has let go of everything.
        client.send(&[terminate()]);
        client.wait_for_close();
        answers
    }

    fn ask_pgpin(&mut self, script: &[Step], expected: &[Answer], manner: Manner) {
        let mut client = self.begin(self.world.login());
        assert_eq!(client.parameters, expected[0].parameters, "ParameterStatus at login");
        if manner == Manner::Pipelined {
            client.send(&script.iter().map(|step| step.bytes.clone()).collect::<Vec<_>>());
        }
        for ((step, expected), left) in iter::zip(script, &expected[1..]).zip((0..script.len()).rev()) {
            println!("  {manner:?}, step {}", script.len() - left);
            match manner {
                Manner::Hopping | Manner::Lazy => client.send(std::slice::from_ref(&step.bytes)),
                Manner::Pipelined => {}
                Manner::Split(size) => trickle(&mut client, &step.bytes, size),
            }
            let reply = step.read(&mut client);
            let is_idle = reply.messages.last().is_some_and(|last| last.tag == b'Z' && last.body == b"I");
            Answer::new(reply, &client).compare(expected, step);
            let is_pressed = match manner {
                Manner::Hopping | Manner::Split(_) => true,
                Manner::Lazy => left <= 1,
                Manner::Pipelined => left == 0,
            };
            match step.hold {
                Hold::Nothing if is_pressed && is_idle => self.hop(),
                Hold::Pinned if is_pressed && self.world.is_proxied() => self.expect_pinned(),
                _ => {}
            }
        }
        println!("  {manner:?}, after the client has left");
        client.crash();
        self.hop();
        self.world.expect_no_locks();
    }

    fn challenge(&mut self) {
        if !mem::replace(&mut self.is_challenging, true) {
            self.challenger.send(&[query(format!("BEGIN; {SESSION}"))]);
        }
    }

    /// The challenger stays in the queue, so a release that comes later than this wait is caught too.
    fn expect_pinned(&mut self) {
        self.challenge();
        if let Some(reply) = self.challenger.reply_within(Duration::from_millis(15)) {
            panic!("another client got the pinned backend, and found: {:?}", self.leftovers(&reply.outcome()));
        }
    }

    fn hop(&mut self) {
        self.challenge();
        let session = self.challenger.try_reply().expect("a backend, as the client holds nothing").value();
        assert!(session == self.clean_session, "another client found: {:?}", self.leftovers(&session));
        self.holder.sql("ROLLBACK");
        mem::swap(&mut self.holder, &mut self.challenger);
        self.is_challenging = false;
    }

    fn leftovers<'a>(&self, session: &'a str) -> Vec<&'a str> {
        session.lines().filter(|line| !self.clean_session.lines().any(|clean| clean == *line)).collect()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        assert!(self.failures == 0 || panicking(), "{} scripts failed", self.failures);
    }
}

impl Answer {
    fn new(reply: Reply, client: &Client) -> Self {
        let messages = reply.messages.into_iter().filter(|message| message.tag != b'S').map(anonymous).collect();
        Self { messages, parameters: client.parameters.clone() }
    }

    fn compare(&self, expected: &Self, step: &Step) {
        let is_same = self.messages.len() == expected.messages.len()
            && iter::zip(&self.messages, &expected.messages).all(|(got, wanted)| is_equivalent(got, wanted));
        assert!(is_same, "{step:?}\n   pgpin: {:?}\nPostgres: {:?}", self.messages, expected.messages);
        assert_eq!(self.parameters, expected.parameters, "ParameterStatus after {step:?}");
    }
}

/// An error that pgpin makes up has its own words, and one from Postgres may be raised at another line of its source.
/// Any other message is the same to the byte.
fn is_equivalent(got: &Message, wanted: &Message) -> bool {
    if got.tag != b'E' || wanted.tag != b'E' {
        return got == wanted;
    }
    let (mut got, mut wanted) = (SqlError::decode(got), SqlError::decode(wanted));
    let is_made_up = got.field('F').is_empty();
    for error in [&mut got, &mut wanted] {
        error.fields.retain(|kind, _| !"FLR".contains(*kind));
    }
    got == wanted || is_made_up && (got.severity(), got.code()) == (wanted.severity(), wanted.code())
}

/// Blanks what differs between any two sessions: a notification's pid, and the OID of a column's table.
fn anonymous(mut message: Message) -> Message {
    match message.tag {
        b'A' => message.body[..4].fill(0),
        b'T' => {
            let mut rest = &mut message.body[2..];
            while let Some(end) = rest.iter().position(|byte| *byte == 0) {
                rest[end + 1..end + 5].fill(0);
                rest = &mut rest[end + 19..];
            }
        }
        _ => {}
    }
    message
}

fn trickle(client: &mut Client, bytes: &[u8], size: usize) {
    for piece in bytes.chunks(size) {
        client.send(&[piece.to_vec()]);
        sleep(Duration::from_micros(200));
    }
}
