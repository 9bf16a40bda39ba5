//! What follows a client from one backend to the next.

use std::time::Duration;

use super::analysis::Analysis;
use super::begin::EarlyBegin;
use super::changes::Overlay;
use super::channels::Channels;
use super::env::{Env, Report};
use super::marks::Need;
use super::message::Message;
use super::meter::count_answered;
use super::own_marks::{Observer, OwnMarks};
use super::pooler::has_untracked_settings;
use super::prologue::Prologue;
use super::rules::Rules;
use super::saved::{self, Extras};
use super::sequences::SequenceUse;
use super::settings::{Settings, outdated};
use super::statements::{KnownStatements, Statements};
use super::tally::Outcome;
use crate::sql::{Catalog, Effects, Hints, Isolation, Memory, mentioned_settings};
use crate::wire::backend::Status;
use crate::wire::frontend::{self, Bind, Parse};
use crate::wire::{HEADER_LEN, Malformed, Params, PgError, Tag};

/// How many names of settings a session remembers from its DDL, the latest first.
const MAX_DDL_NAMES: usize = 64;

pub struct Session {
    pub(super) settings: Settings,
    pub(super) statements: Statements,
    pub(super) sequences: SequenceUse,
    pub(super) transaction: Unsent,
    skip: Skip,
    /// Bytes still to come of a message that is being dropped.
    dropping: u32,
    /// The analysis of the first message that has not been consumed, so that it is made once.
    head: Option<Box<Analysis>>,
    has_volatile_writes: bool,
    is_dedicated: bool,
    /// The pid that it was told at its login.
    pid: i32,
    rare: Option<Box<Rare>>,
}

/// What most clients never have, and so what an idle one should not pay for.
#[derive(Default)]
struct Rare {
    marks: OwnMarks,
    /// Of its next statement.
    need: Need,
    /// It has left a backend that was unfit for that statement. It does so once.
    has_moved: bool,
    /// What its transaction had run there.
    prologue: Option<Prologue>,
    overlay: Overlay,
    /// While the shared connection listens for it.
    channels: Option<Channels>,
    /// The custom settings that its DDL has spelled out, with no values.
    ddl_names: Params,
    /// The custom settings that have been given a default since it logged in.
    unwanted: Vec<Box<[u8]>>,
}

/// A transaction that the client believes in and that no backend has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unsent {
    None,
    /// Its `BEGIN` was answered early.
    Begun(EarlyBegin),
    /// It was rolled back on a backend that was unfit for it, and is to be made again.
    Moved,
    /// Its `BEGIN` or first statement was refused. What was pipelined behind must not autocommit.
    Failed,
}

/// After an error in an extended query, Postgres ignores all but a Sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Skip {
    No,
    AfterError,
    /// pgpin refused the batch.
    AfterRefusal {
        has_parsed_begin: bool,
    },
}

impl Session {
    /// `startup` are the settings that the client logged in with, and `reported` what it was told in return.
    pub fn new(startup: &Params, reported: Params) -> Self {
        Self {
            settings: Settings::new(startup, reported),
            statements: Statements::default(),
            sequences: SequenceUse::default(),
            transaction: Unsent::None,
            skip: Skip::No,
            dropping: 0,
            head: None,
            has_volatile_writes: false,
            is_dedicated: false,
            pid: 0,
            rare: None,
        }
    }

    /// `defaults` are those that its role and database had when it logged in. It keeps them.
    pub fn with_defaults(mut self, defaults: Params) -> Self {
        self.settings.set_defaults(defaults);
        self
    }

    /// `given` are those of its startup settings that came from the client, and not from the config.
    pub fn with_given(mut self, given: &Params) -> Self {
        given.iter().for_each(|(name, _)| self.settings.note_given(name));
        self
    }

    /// Whether it is between requests, so that [`save`](Self::save) would leave nothing out.
    pub fn can_be_saved(&self) -> bool {
        !self.is_in_transaction() && !self.is_skipping() && self.dropping == 0 && !self.has_moved()
    }

    /// For another process. Every field is named here, so that a new one is not forgotten.
    pub fn save(&self) -> Vec<u8> {
        let Self {
            settings,
            statements,
            sequences,
            has_volatile_writes,
            rare,
            transaction: _,
            skip: _,
            dropping: _,
            head: _,
            is_dedicated: _,
            pid: _,
        } = self;
        let mut extras = Extras {
            has_volatile_writes: *has_volatile_writes,
            reads_sequences: sequences.reads(),
            ..Extras::default()
        };
        let marks = rare.as_deref().map(|rare| {
            let Rare { marks, channels, ddl_names, unwanted, need: _, has_moved: _, prologue: _, overlay: _ } = rare;
            (extras.channels, extras.ddl_names, extras.unwanted) =
                (channels.clone(), ddl_names.clone(), unwanted.clone());
            marks
        });
        saved::write(settings, statements, marks, &extras)
    }

    pub fn restore(bytes: &[u8], catalog: &Catalog, known: &KnownStatements) -> Result<Self, Malformed> {
        let (settings, statements, marks, extras) = saved::read(bytes, catalog, known)?;
        let Extras { channels, ddl_names, unwanted, has_volatile_writes, reads_sequences } = extras;
        let is_rare = marks.is_some() || channels.is_some() || !ddl_names.is_empty() || !unwanted.is_empty();
        let rare =
            || Box::new(Rare { marks: marks.unwrap_or_default(), channels, ddl_names, unwanted, ..Rare::default() });
        let blank = Self::new(&Params::default(), Params::default());
        let mut session = Self { settings, statements, has_volatile_writes, rare: is_rare.then(rare), ..blank };
        if reads_sequences {
            session.sequences.note_read();
        }
        Ok(session)
    }

    /// Shares the memory of these parameters and defaults, if its own are equal.
    pub fn share(&mut self, reported: &Params, defaults: &Params) {
        self.settings.share(reported, defaults);
    }

    /// Whether it is to keep its next backend until it leaves, so that that one must have nothing of other clients'.
    pub fn set_dedicated(&mut self, is_dedicated: bool) {
        self.is_dedicated = is_dedicated;
    }

    pub fn set_pid(&mut self, pid: i32) {
        self.pid = pid;
    }

    /// Whether the shared connection listens for it.
    #[inline]
    pub fn is_listening(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.channels.is_some())
    }

    pub fn shared_channels(&self) -> Option<&Channels> {
        self.rare.as_ref()?.channels.as_ref()
    }

    pub fn reported(&self) -> &Params {
        self.settings.reported()
    }

    /// The value of a setting that is a duration, if the session has set it. Zero means no limit.
    pub fn duration(&self, name: &str) -> Option<Duration> {
        self.settings.duration(name)
    }

    /// A setting that the config gives every session has changed. The client must have no backend.
    pub fn change_default(&mut self, name: &str, old: Option<&[u8]>, new: Option<&[u8]>) {
        self.settings.change_default(name, old, new);
    }

    /// Whether it has changed a setting since it logged in.
    pub fn has_own_settings(&self) -> bool {
        self.settings.has_own()
    }

    /// Whether it has settings that a transaction pooler does not keep, and that decide what its statements do.
    pub fn has_untracked_settings(&self) -> bool {
        has_untracked_settings(&self.settings)
    }

    /// Whether its transactions are serializable, which a standby refuses.
    pub fn is_serializable(&self, rules: &Rules) -> bool {
        self.settings.isolation(rules) == Isolation::Serializable
    }

    /// Whether its own or its role's settings say whether its transactions are read-only.
    pub fn sets_read_only(&self, rules: &Rules) -> bool {
        self.settings.value(b"default_transaction_read_only", &rules.base).is_some()
    }

    /// Whether a backend with these rules logged in under the defaults that the session builds on.
    pub fn has_defaults_of(&self, rules: &Rules) -> bool {
        *self.settings.defaults() == rules.defaults
    }

    /// Its input begins again with a request that had been sent, in whole or in part.
    pub fn rewind(&mut self) {
        (self.head, self.skip) = (None, Skip::No);
    }

    /// Whether its `BEGIN` has been answered and is yet to be sent.
    pub fn has_begun(&self) -> bool {
        matches!(self.transaction, Unsent::Begun(_))
    }

    /// Whether it believes itself in a transaction that no backend has.
    pub fn is_in_transaction(&self) -> bool {
        self.transaction != Unsent::None
    }

    /// Whether it may have written something that a crash of the server loses: unlogged rows, or an asynchronous commit.
    pub fn has_volatile_writes(&self) -> bool {
        self.has_volatile_writes
    }

    pub fn statement_count(&self) -> usize {
        self.statements.len()
    }

    pub fn reads_sequences(&self) -> bool {
        self.sequences.reads()
    }

    /// Its linger has run out unused while another client waited.
    pub fn shorten_linger(&mut self) {
        self.sequences.shorten_linger();
    }

    /// How many bytes of the input belong to a message that has been begun.
    pub fn carry_over(&self) -> usize {
        self.dropping as usize
    }

    /// The text of the statement with which `input` begins, as far as it has arrived.
    pub fn next_statement<'a>(&'a self, input: &'a [u8]) -> Option<&'a [u8]> {
        let mut fields = input.get(HEADER_LEN..).filter(|_| self.dropping == 0)?.split(|&byte| byte == 0);
        match Tag(input[0]) {
            frontend::QUERY => fields.next(),
            frontend::PARSE => fields.nth(1),
            frontend::BIND => self.statements.get(fields.nth(1)?).map(|statement| statement.text()),
            _ => None,
        }
    }

    /// pgpin answers this message with an error of its own, after it has `waited`.
    pub(super) fn count_refusal(&mut self, message: Message<'_>, error: &PgError, waited: Duration, env: &mut Env<'_>) {
        // A long text has been analysed by now, and its analysis is kept.
        let kept = self.head.as_ref().map(|head| head.hints.shape);
        let label = self.next_statement(message.frame).map(|text| {
            let shape =
                kept.unwrap_or_else(|| Analysis::new(text, &[], self.settings.dialect(), env.catalog).hints.shape);
            let outcome = Outcome { has_failed: true, queued: waited, ..Outcome::default() };
            count_answered((shape, text), &outcome, &self.settings, env)
        });
        env.log.reports.push(Report::Error(error.clone(), label));
    }

    pub(super) fn note_volatile_writes(&mut self) {
        self.has_volatile_writes = true;
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid
    }

    pub(super) fn channels(&mut self) -> &mut Option<Channels> {
        &mut self.rare().channels
    }

    // Marks.

    pub(super) fn observer<'a>(&'a self, overlay: Option<&'a Overlay>, catalog: &'a Catalog) -> Observer<'a> {
        Observer { own: self.rare.as_ref().map(|rare| &rare.marks), settings: &self.settings, overlay, catalog }
    }

    pub(super) fn marks(&mut self) -> &mut OwnMarks {
        &mut self.rare().marks
    }

    /// What its next statement asks of a backend, unless that is nothing.
    pub(super) fn need(&self) -> Option<&Need> {
        self.rare.as_ref().map(|rare| &rare.need).filter(|need| !need.is_trivial())
    }

    #[inline]
    pub(super) fn set_need(&mut self, need: Need) {
        if !self.has_moved() && (self.rare.is_some() || !need.is_trivial()) {
            self.rare().need = need;
        }
    }

    pub(super) fn is_dedicated(&self) -> bool {
        self.is_dedicated
    }

    pub(super) fn has_moved(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| rare.has_moved)
    }

    /// It leaves a backend for one that meets `need`, with the transaction that it had there, if any.
    pub(super) fn move_on(&mut self, need: Need, prologue: Option<Prologue>, overlay: Overlay) {
        if prologue.is_some() {
            self.transaction = Unsent::Moved;
        }
        let rare = self.rare();
        (rare.need, rare.has_moved, rare.prologue, rare.overlay) = (need, true, prologue, overlay);
    }

    /// The changes that it had made to its settings on the backend that it has moved from.
    pub(super) fn moved_with(&self) -> Option<&Overlay> {
        self.rare.as_ref().filter(|rare| rare.has_moved).map(|rare| &rare.overlay)
    }

    pub(super) fn take_prologue(&mut self) -> Option<Prologue> {
        self.rare.as_mut()?.prologue.take()
    }

    /// The statement that it moved for has been sent, or refused.
    #[inline]
    pub(super) fn end_move(&mut self) {
        if let Some(rare) = &mut self.rare {
            rare.has_moved = false;
        }
    }

    /// The request that was to continue its unsent transaction has failed.
    pub(super) fn fail_transaction(&mut self) {
        let is_batch = self.take_prologue().is_some_and(|prologue| !prologue.has_begin());
        self.transaction = if is_batch || self.transaction == Unsent::None { Unsent::None } else { Unsent::Failed };
        self.end_move();
    }

    pub(super) fn unsent_status(&self) -> Status {
        match self.transaction {
            Unsent::None => Status::Idle,
            Unsent::Begun(_) | Unsent::Moved => Status::InTransaction,
            Unsent::Failed => Status::Failed,
        }
    }

    // Settings.

    /// It is to run on a backend with these rules, whose defaults may be newer than its own.
    #[inline]
    pub(super) fn keep_defaults(&mut self, rules: &Rules) -> Result<(), PgError> {
        if *self.settings.defaults() != rules.defaults {
            let unwanted = self.settings.keep_defaults(rules)?;
            if !unwanted.is_empty() {
                self.rare().unwanted.extend(unwanted);
            }
        }
        Ok(())
    }

    /// Ends the session if a statement could tell that a custom setting which it should lack exists.
    pub(super) fn check_unwanted(&mut self, memory: &Memory) -> Result<(), PgError> {
        let Some(rare) = &mut self.rare else { return Ok(()) };
        rare.unwanted.retain(|name| !memory.defines.covers(name) && !rare.marks.has(name));
        rare.unwanted.iter().find(|name| memory.observes.covers(name)).map_or(Ok(()), |name| Err(outdated(name)))
    }

    /// Whether there are custom settings that it must not be allowed to observe.
    pub(super) fn has_unwanted(&self) -> bool {
        self.rare.as_ref().is_some_and(|rare| !rare.unwanted.is_empty() || !rare.marks.unsure().is_empty())
    }

    pub(super) fn ddl_names(&self) -> impl Iterator<Item = &[u8]> {
        self.rare.iter().flat_map(|rare| rare.ddl_names.iter()).map(|(name, _)| name)
    }

    /// Its DDL may define code that makes settings, and that may be gone before the catalog has seen it.
    pub(super) fn note_setter(&mut self, text: &[u8], rules: &Rules) {
        let names = mentioned_settings(text).chain(self.ddl_names().map(Vec::from));
        let names = names.take(MAX_DDL_NAMES.min(rules.settings_per_client / 2)).map(|name| (name, "")).collect();
        self.rare().ddl_names = names;
    }

    fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }

    // Input.

    /// The analysis of `text`, which is in the first message that has not been consumed.
    pub(super) fn take_analysis(&mut self, text: &[u8], types: &[u8], catalog: &Catalog) -> Analysis {
        let dialect = self.settings.dialect();
        let kept = self.head.take().map(|kept| *kept).filter(|kept| kept.is_current(dialect, catalog));
        kept.unwrap_or_else(|| Analysis::new(text, types, dialect, catalog))
    }

    /// That message will be offered again.
    pub(super) fn keep_analysis(&mut self, analysis: Analysis) {
        self.head = Some(Box::new(analysis));
    }

    pub(super) fn head_hints(&mut self, text: &[u8], types: &[u8], catalog: &Catalog) -> &Hints {
        let dialect = self.settings.dialect();
        self.head.take_if(|kept| !kept.is_current(dialect, catalog));
        &self.head.get_or_insert_with(|| Box::new(Analysis::new(text, types, dialect, catalog))).hints
    }

    pub(super) fn is_skipping(&self) -> bool {
        self.skip != Skip::No
    }

    /// Whether the next byte of its input begins a message that counts.
    pub(super) fn is_between_requests(&self) -> bool {
        !self.is_skipping() && self.dropping == 0
    }

    pub(super) fn set_skip(&mut self, skip: Skip) {
        self.skip = skip;
    }

    /// The next `count` bytes of its input mean nothing.
    pub(super) fn drop_bytes(&mut self, count: usize) {
        self.dropping = count as u32;
    }

    /// The next message that means anything outside a `COPY`. `at` is moved to its start.
    #[inline]
    pub(super) fn next_message<'a>(
        &mut self,
        input: &'a [u8],
        at: &mut usize,
        env: &Env<'_>,
    ) -> Result<Option<Message<'a>>, PgError> {
        loop {
            let dropped = (self.dropping as usize).min(input.len() - *at);
            self.dropping -= dropped as u32;
            *at += dropped;
            let Some(message) = Message::read(&input[*at..])? else { return Ok(None) };
            match message.tag {
                frontend::SYNC | frontend::TERMINATE => return Ok(Some(message)),
                // Copy data that keeps coming after the copy has failed.
                frontend::COPY_DATA | frontend::COPY_DONE | frontend::COPY_FAIL => {}
                _ if self.skip == Skip::No => return Ok(Some(message)),
                _ => self.note_skipped(message, env.catalog),
            }
            *at += self.drop_message(message);
        }
    }

    /// Returns how many bytes of it have arrived.
    pub(super) fn drop_message(&mut self, message: Message<'_>) -> usize {
        self.head = None;
        self.drop_bytes(message.missing);
        message.frame.len()
    }

    /// pgpin has refused the batch that begins with this message.
    pub(super) fn refuse_batch(&mut self, message: Message<'_>, catalog: &Catalog) {
        self.skip = Skip::AfterRefusal { has_parsed_begin: false };
        self.note_skipped(message, catalog);
    }

    /// A Query and an unnamed Parse destroy the unnamed statement even if they fail.
    pub(super) fn note_failed(&mut self, message: Message<'_>) {
        if message.tag == frontend::QUERY || (message.tag == frontend::PARSE && message.body().starts_with(&[0])) {
            self.statements.remove(b"");
        }
    }

    /// A `BEGIN` in a batch that pgpin refused leaves a failed transaction, so that what follows cannot autocommit.
    fn note_skipped(&mut self, message: Message<'_>, catalog: &Catalog) {
        let Skip::AfterRefusal { has_parsed_begin } = self.skip else { return };
        let opens = |analysis: &Analysis| analysis.hints.effects.contains(Effects::OPENS);
        let text_opens = |text| opens(&Analysis::new(text, &[], self.settings.dialect(), catalog));
        let begins = match message.tag {
            frontend::QUERY => message.text().is_ok_and(text_opens),
            frontend::BIND => {
                let prepared = Bind::read(message.body()).ok().and_then(|bind| self.statements.get(bind.statement));
                has_parsed_begin || prepared.is_some_and(|statement| opens(&statement.analysis))
            }
            frontend::PARSE => {
                let is_begin = Parse::read(message.body()).is_ok_and(|parse| text_opens(parse.text));
                self.skip = Skip::AfterRefusal { has_parsed_begin: has_parsed_begin || is_begin };
                false
            }
            _ => false,
        };
        if begins {
            self.transaction = Unsent::Failed;
        }
    }
}
