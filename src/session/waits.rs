//! The advisory lock that a request would wait for, so that the request can wait in pgpin instead of on a backend.
//!
//! The call may stand behind statements that only make settings, in the same Query or the same batch. Libraries put
//! `SET LOCAL lock_timeout` there, and pgpin must then enforce that value in place of the session's.

use std::hash::{BuildHasher, Hash, Hasher};
use std::time::Duration;

use foldhash::quality::FixedState;

use super::analysis::Analysis;
use super::client::Session;
use super::intent::Intent;
use super::locks::{LockKey, awaited_call, lock_key};
use super::quote::parse_duration;
use super::rules::WAIT_LIMITS;
use crate::sql::{self, Catalog, Dialect, Effects, Traits, Verb};
use crate::wire::frames;
use crate::wire::frontend::{self, Bind, Parse};

/// How many statements are looked through.
const HORIZON: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AwaitedLock {
    /// Known if the call gives it as a literal or a parameter.
    pub key: Option<LockKey>,
    /// The same for all requests that are sure to wait for one lock, in one mode.
    pub line: Option<u64>,
    /// The request does nothing else that takes time, so the whole of its time is that wait.
    pub is_all: bool,
    /// The values in milliseconds that the request itself gives to [`WAIT_LIMITS`]. Zero is no limit.
    pub limits: [Option<u32>; 2],
}

impl AwaitedLock {
    /// For the request at the start of `input`, whose first statement has these effects. It is `None` if the request
    /// waits for no lock, and also if it limits its wait in a way that only Postgres can enforce.
    #[inline]
    pub fn of(session: &mut Session, input: &[u8], first: Effects, catalog: &Catalog) -> Option<Self> {
        let may_wait = first.intersects(Effects::WAIT | Effects::LIMITS_WAIT);
        let may_lead = first.intersects(Effects::SET | Effects::SET_BRIEFLY) && !first.contains(Effects::OPENS);
        if !may_wait && !may_lead {
            return None;
        }
        let (dialect, mut search) = (session.settings.dialect(), Search::new(session.settings.context()));
        let found = match frames(input).next()? {
            (frontend::QUERY, body) if may_wait => search.query(session, body.strip_suffix(&[0])?, dialect, catalog),
            (frontend::QUERY, _) => None,
            _ => search.batch(session, input, may_wait, dialect, catalog),
        };
        // Where it cannot be placed, a wait that the hints foresee is still a wait.
        found.or_else(|| first.contains(Effects::WAIT).then(Self::default))
    }
}

/// A walk over the statements of one request.
struct Search {
    /// Of all that could change what a key's text means: the session's settings, and the statements so far.
    hasher: foldhash::quality::FoldHasher<'static>,
    limits: [Option<u32>; 2],
    /// The request is known to keep the lock until it ends.
    keeps_lock: bool,
}

enum Step {
    Next,
    End(Option<AwaitedLock>),
}

impl Search {
    fn new(context: u64) -> Self {
        static STATE: FixedState = FixedState::with_seed(0);
        let mut hasher = STATE.build_hasher();
        context.hash(&mut hasher);
        Self { hasher, limits: [None; 2], keeps_lock: false }
    }

    fn query(
        &mut self,
        session: &mut Session,
        text: &[u8],
        dialect: Dialect,
        catalog: &Catalog,
    ) -> Option<AwaitedLock> {
        let hints = session.head_hints(text, Parse::NO_TYPES, catalog);
        if hints.lone {
            return self.visit(&Intent::new(hints, text, None), true, dialect).found();
        }
        self.keeps_lock = !hints.effects.intersects(Effects::UNLOCK | Effects::COMMITS);
        let mut rest = text;
        for _ in 0..HORIZON {
            let start = sql::tokens(rest, dialect).find(|token| !token.is_punct(b';'))?.start;
            let statement = &rest[start..sql::first_statement_end(rest, dialect)];
            rest = &rest[start + statement.len()..];
            let is_last = sql::tokens(rest, dialect).all(|token| token.is_punct(b';'));
            let hints = Analysis::new(statement, Parse::NO_TYPES, dialect, catalog).hints;
            if let Step::End(found) = self.visit(&Intent::new(&hints, statement, None), is_last, dialect) {
                return found;
            }
        }
        None
    }

    fn batch(
        &mut self,
        session: &mut Session,
        input: &[u8],
        may_wait: bool,
        dialect: Dialect,
        catalog: &Catalog,
    ) -> Option<AwaitedLock> {
        let messages = || frames(input).take(4 * HORIZON).take_while(|(tag, _)| *tag != frontend::SYNC);
        let mut left = messages().filter(|(tag, _)| *tag == frontend::BIND).count();
        if left < 2 && !may_wait {
            return None;
        }
        // Without its Sync, the batch may yet go on with other work.
        let is_whole = frames(input).nth(messages().count()).is_some_and(|(tag, _)| tag == frontend::SYNC);
        let mut parsed = None;
        for (position, (tag, body)) in messages().enumerate() {
            match tag {
                frontend::PARSE => parsed = Some((position, Parse::read(body).ok()?)),
                frontend::BIND => {
                    let (bind, made) = (Bind::read(body).ok()?, &mut None);
                    let (hints, text) = match parsed.filter(|(_, parse)| parse.name == bind.statement) {
                        Some((0, parse)) => (session.head_hints(parse.text, parse.types, catalog), parse.text),
                        Some((_, parse)) => {
                            (&made.insert(Analysis::new(parse.text, parse.types, dialect, catalog)).hints, parse.text)
                        }
                        None => session
                            .statements
                            .current(bind.statement, catalog)
                            .map(|it| (&it.analysis.hints, it.text()))?,
                    };
                    left -= 1;
                    let is_last = left == 0 && is_whole;
                    if let Step::End(found) = self.visit(&Intent::new(hints, text, Some(bind)), is_last, dialect) {
                        return found;
                    }
                }
                frontend::DESCRIBE | frontend::EXECUTE => {}
                _ => return None,
            }
        }
        None
    }

    fn visit(&mut self, intent: &Intent<'_>, is_last: bool, dialect: Dialect) -> Step {
        (intent.text, intent.bind.map(|bind| bind.arguments)).hash(&mut self.hasher);
        if intent.has(Traits::ONLY_SETS) || intent.hints.first == Verb::Begin {
            return if self.note_limit(intent, dialect).is_some() { Step::Next } else { Step::End(None) };
        }
        if !intent.claims().contains(Effects::WAIT) {
            return Step::End(None);
        }
        let call = awaited_call(intent);
        let key = call.and_then(|_| lock_key(intent));
        // A place in line lasts for the whole request, so nobody may be kept behind work that is done without the lock,
        // or under a shared one.
        let sure = call.filter(|call| call.plain && (is_last || (self.keeps_lock && !call.shared && !call.is_wrapped)));
        let line = sure.map(|call| match key {
            Some(key) => FixedState::default().hash_one((key, call.shared)),
            None => self.hasher.finish(),
        });
        Step::End(Some(AwaitedLock { key, line, is_all: sure.is_some() && is_last, limits: self.limits }))
    }

    /// Takes note of `SET [LOCAL | SESSION] limit { = | TO } value`. `None` if a limit may be set in any other way.
    fn note_limit(&mut self, intent: &Intent<'_>, dialect: Dialect) -> Option<()> {
        let mut tokens = sql::tokens(intent.text, dialect).filter(|token| !token.is_punct(b';'));
        let first = tokens.next()?;
        if !first.is("set") {
            // A call of `set_config` has the name in its text or among its parameters.
            let names_limit = |bytes: &[u8]| bytes.windows(8).any(|word| word.eq_ignore_ascii_case(b"_timeout"));
            let is_plain = !names_limit(intent.text) && !intent.bind.is_some_and(|bind| names_limit(bind.arguments));
            return is_plain.then_some(());
        }
        let name = tokens.find(|token| !token.is("local") && !token.is("session"))?;
        let name = name.name(dialect)?;
        let Some(at) = WAIT_LIMITS.iter().position(|limit| name.eq_ignore_ascii_case(limit.as_bytes())) else {
            return Some(());
        };
        let value = tokens.nth(1).filter(|_| tokens.next().is_none())?;
        let limit: Duration = parse_duration(value.string(dialect).as_deref().unwrap_or(value.text))?;
        self.limits[at] = Some(limit.as_millis().try_into().ok()?);
        Some(())
    }
}

impl Step {
    fn found(self) -> Option<AwaitedLock> {
        if let Self::End(found) = self { found } else { None }
    }
}
