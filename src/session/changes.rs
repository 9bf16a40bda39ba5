//! The changes that a client's statements may have made to its settings, until they have been read back.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::intent::{CHANGES_SETTINGS, Intent};
use super::path::{PathChanges, SEARCH_PATH};
use super::rules::Rules;
use super::settings::{AUTHORIZATION, ROLE, Settings};
use crate::sql::settings::{UNREPORTED_CONTEXT, is_among};
use crate::sql::{ALL_SETTINGS, Effects, Traits, Verb, mentioned_settings};

#[derive(Debug, Default)]
pub(super) struct Changes {
    /// The settings that statements have named.
    names: Vec<Box<[u8]>>,
    /// The startup settings that a function or a block may have reset, and that no statement has set since.
    lost: Vec<(Box<[u8]>, Span)>,
    reach: Reach,
    restore: Restore,
    pub overlay: Overlay,
}

/// For how long a setting may have been reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Span {
    Transaction,
    Session,
}

/// How much must be read back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Reach {
    #[default]
    Names,
    /// A setting was reset, or set under no name, or a `SET` may have failed.
    Everything,
}

/// When the startup settings must be put back, which `DISCARD ALL` or a reset inside a statement may have taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Restore {
    #[default]
    Never,
    AfterTransaction,
    /// Before the next statement, and once more after the transaction.
    Now,
}

/// Stands for the changes, local ones included, that lie on top of the session's known settings. Each number is zero
/// while there are none, and is equal for two sessions only if they made the same changes.
#[derive(Clone, Debug, Default)]
pub(super) struct Overlay {
    pub role: u64,
    /// `None` while neither the search path nor the role has been changed.
    pub path: Option<Box<PathChanges>>,
    /// Of the settings that decide what a literal means.
    pub context: u64,
    pub any: u64,
    /// A setting that affects parsing may have been changed for this transaction alone.
    pub affects_parsing: bool,
}

impl Changes {
    pub fn names(&self) -> &[Box<[u8]>] {
        &self.names
    }

    pub fn lost(&self, name: &[u8]) -> Option<Span> {
        self.lost.iter().filter(|(lost, _)| lost.eq_ignore_ascii_case(name)).map(|(_, span)| *span).max()
    }

    pub fn restore(&self) -> Restore {
        self.restore
    }

    pub fn set_restore(&mut self, restore: Restore) {
        self.restore = restore;
    }

    /// Whether reading the named settings back is not enough.
    pub fn needs_scan(&self, rules: &Rules) -> bool {
        self.reach == Reach::Everything || self.names.iter().any(|name| rules.unmovable.contains(name))
    }

    pub fn widen(&mut self) {
        self.reach = Reach::Everything;
    }

    /// Whether they may include a setting that affects parsing and that the server does not report.
    pub fn may_hide_context(&self) -> bool {
        self.reach == Reach::Everything || self.names.iter().any(|name| is_among(name, &UNREPORTED_CONTEXT))
    }

    /// Returns false if there are too many names to keep.
    #[must_use]
    pub fn name(&mut self, name: &[u8], rules: &Rules) -> bool {
        let is_known = self.names.iter().any(|known| known.eq_ignore_ascii_case(name));
        let has_room = self.names.len() < rules.settings_per_client;
        if !is_known && has_room {
            self.names.push(name.to_ascii_lowercase().into());
        }
        is_known || has_room
    }

    /// Records which settings a statement may change. Returns false if there are too many names to keep.
    #[must_use]
    pub fn note(&mut self, intent: &Intent<'_>, settings: &Settings, rules: &Rules) -> bool {
        let is_dynamic = intent.effects.contains(Effects::SET_ANY);
        let mut fits = true;
        for name in intent.settings() {
            fits &= self.name(name, rules);
            self.lost.retain(|(lost, _)| is_dynamic || !lost.eq_ignore_ascii_case(name));
        }
        if is_dynamic {
            // What the client passes in may be spliced into dynamic SQL. It may be mere data too, so it must not pin.
            let room = (rules.settings_per_client / 2).saturating_sub(self.names.len());
            let arguments = intent.bind.map(|bind| bind.arguments).unwrap_or_default();
            for name in [intent.text, arguments].into_iter().flat_map(mentioned_settings).take(room) {
                fits &= self.name(&name, rules);
            }
        }
        for (name, _) in startup_settings_reset_by(intent, settings, rules) {
            self.restore = Restore::Now;
            // A reset for the session is listed among the statement's settings too.
            let lasts = is_dynamic || intent.settings().any(|changed| resets(changed, name));
            let span = if lasts { Span::Session } else { Span::Transaction };
            if self.lost(name) < Some(span) {
                self.lost.push((name.into(), span));
            }
        }
        fits
    }

    /// The settings have been read back. The names stay, as a statement from SQL's `PREPARE` may set them later.
    pub fn settle(&mut self) {
        *self = Self { names: std::mem::take(&mut self.names), restore: self.restore, ..Self::default() };
    }

    /// `DISCARD ALL` has run.
    pub fn discard(&mut self) {
        *self = Self { restore: Restore::AfterTransaction, ..Self::default() };
    }
}

impl Overlay {
    /// A statement is being sent.
    #[inline]
    pub fn note(&mut self, intent: &Intent<'_>) {
        if intent.effects.intersects(CHANGES_SETTINGS | Effects::SET_BRIEFLY | Effects::SET_CONTEXT) {
            self.add(intent);
        } else if self.any != 0 && (!intent.hints.lone || !matches!(intent.hints.first, Verb::Other | Verb::Begin)) {
            self.scramble();
            match intent.hints.lone && intent.hints.first == Verb::Commit {
                true => self.path.iter_mut().for_each(|path| path.commit()),
                false => self.doubt_path(),
            }
        }
    }

    /// A statement has failed or rolled back, so this transaction's changes may have been undone.
    pub fn doubt_path(&mut self) {
        self.path.iter_mut().for_each(|path| path.doubt());
    }

    /// A transaction has ended. Its changes to the session, if it may have made any, have yet to be read back.
    pub fn end_transaction(&mut self, may_last: bool) {
        match may_last {
            true => self.scramble(),
            false => *self = Self::default(),
        }
        self.path.iter_mut().for_each(|path| path.end_transaction());
        self.affects_parsing = false;
    }

    fn add(&mut self, intent: &Intent<'_>) {
        let hash = |value: &[u8], more: &[u8]| FixedState::default().hash_one((value, more));
        let whole = match intent.is_repeatable() {
            true => hash(intent.text, intent.bind.map_or(&[], |bind| bind.arguments)),
            false => rand::random(),
        };
        if !intent.hints.lone && !intent.is_repeatable() {
            self.doubt_path();
        }
        let details = intent.hints.details.as_deref();
        let is_unnamed = intent.effects.intersects(Effects::SET_ANY | Effects::SET_COMPUTED | Effects::RESET);
        for (name, changes, value) in [
            (ROLE, Traits::SETS_ROLE, details.and_then(|it| it.role.as_ref())),
            (SEARCH_PATH, Traits::SETS_SEARCH_PATH, details.and_then(|it| it.search_path.as_ref())),
        ] {
            if is_unnamed || intent.has(changes) {
                // Other settings in the same statement, such as a request's claims, must not make the role look new.
                let is_plain = intent.is_repeatable() && !is_unnamed && intent.bound_value(AUTHORIZATION).is_none();
                let value = match (value, intent.bound_value(name)) {
                    (Some(value), None) => intent.string(value),
                    (None, bound) if !intent.hints.traits.contains(changes) => bound,
                    _ => None,
                };
                let value = value.filter(|_| is_plain);
                if name == ROLE {
                    mix(&mut self.role, value.map_or(whole, |value| hash(value, b"")));
                }
                let is_local = !is_unnamed && !intent.settings().any(|changed| changed.eq_ignore_ascii_case(name));
                self.path.get_or_insert_default().set(name, value, is_local);
            }
        }
        if is_unnamed || intent.effects.contains(Effects::SET_CONTEXT) {
            mix(&mut self.context, whole);
        }
        mix(&mut self.any, whole);
        self.affects_parsing |= intent.effects.contains(Effects::SET_LOCAL);
    }

    /// Some of the changes may have been undone.
    fn scramble(&mut self) {
        for part in [&mut self.role, &mut self.context, &mut self.any] {
            if *part != 0 {
                mix(part, rand::random());
            }
        }
    }
}

fn mix(part: &mut u64, change: u64) {
    *part = FixedState::default().hash_one((*part, change)) | 1;
}

/// The startup settings, with their values, that a function or a block in a statement may reset.
pub(super) fn startup_settings_reset_by<'a>(
    intent: &Intent<'_>,
    settings: &'a Settings,
    rules: &'a Rules,
) -> Vec<(&'a [u8], &'a [u8])> {
    if intent.resets_inside().next().is_none() {
        return Vec::new();
    }
    let is_reset = |name: &[u8]| intent.resets_inside().any(|reset| resets(reset, name));
    settings.startup().iter().chain(rules.base.iter()).filter(|(name, _)| is_reset(name)).collect()
}

/// Whether a `RESET` of `reset`, which may be [`ALL_SETTINGS`], reaches the setting `name`.
pub(super) fn resets(reset: &[u8], name: &[u8]) -> bool {
    match reset {
        ALL_SETTINGS => name != ROLE && name != AUTHORIZATION,
        AUTHORIZATION => name == ROLE || name == AUTHORIZATION,
        _ => reset.eq_ignore_ascii_case(name),
    }
}
