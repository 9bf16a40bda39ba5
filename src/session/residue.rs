//! What a client's settings leave in a backend after they have been reset: cached plans, and temporary buffers.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;

use super::backend::Batch;
use super::run::CHANGES_SETTINGS;
use super::settings::{LOST, TAINT, is_among};
use super::{Backend, Session};
use crate::sql::{Catalog, Effects};

const TEMP_BUFFERS: &str = "temp_buffers";

#[derive(Default)]
pub(super) struct Residue {
    /// The settings that all cached plans were made under, if that is known.
    plans: Option<u64>,
    /// Some may have been made by earlier clients.
    is_inherited: bool,
    /// Once a temporary table may have been used: the `temp_buffers` of that time, empty for the default.
    buffers: Option<Box<[u8]>>,
    /// A statement has set `temp_buffers`, so the session's settings may not tell its value.
    was_resized: bool,
}

impl Backend {
    /// Whether its cached plans, those inside functions included, may show another session's settings.
    #[inline]
    pub(super) fn has_foreign_plans(&self, session: &Session, catalog: &Catalog) -> bool {
        let may_have_any = catalog.has_settings_in_plans() && self.settings.get(TAINT).is_some();
        may_have_any || shown_in_plans(session, catalog).is_some_and(|own| self.residue.plans != Some(own))
    }

    /// Whether to discard them before the batch that begins now. If so, they count as discarded.
    pub(super) fn must_discard_plans(&mut self, session: &Session, catalog: &Catalog) -> bool {
        let Some(own) = shown_in_plans(session, catalog).filter(|_| !self.pooled) else {
            self.residue.plans = None;
            return false;
        };
        if self.tenancy.prepared {
            // A direct connection would have none from before the client's change of settings, unless it made them.
            let may_differ = self.residue.plans.is_none() || catalog.has_settings_in_plans();
            let is_due = may_differ && self.batch == Batch::Closed && !self.is_running() && !self.is_enclosed();
            return is_due && std::mem::take(&mut self.residue.is_inherited);
        }
        // Inside a transaction it would be too late.
        let may_change = session.has_begun() && catalog.has_settings_in_plans();
        let discards = may_change || self.has_foreign_plans(session, catalog);
        (self.residue.plans, self.residue.is_inherited) = (Some(own), !discards);
        discards
    }

    /// No client of this tenancy will change a setting.
    pub(super) fn keep_plans(&mut self) {
        self.residue.is_inherited = false;
    }

    /// Its next client's first statement has these effects.
    pub fn foresee(&mut self, effects: Effects, catalog: &Catalog) {
        if mixes_plans(effects, catalog) || (effects.contains(Effects::OPENS) && catalog.has_settings_in_plans()) {
            self.residue.plans = None;
        }
    }

    /// A statement with these effects is being sent.
    pub(super) fn note_residue(&mut self, session: &Session, effects: Effects, catalog: &Catalog) {
        if mixes_plans(effects, catalog) {
            self.residue.plans = None;
        }
        self.residue.was_resized |= effects.contains(Effects::SIZES_BUFFERS);
        if effects.contains(Effects::TEMP) {
            let own = session.settings.get(TEMP_BUFFERS).unwrap_or_default();
            let is_known = !self.residue.was_resized && self.residue.buffers.as_deref().is_none_or(|used| used == own);
            self.residue.buffers = Some(if is_known { own } else { LOST }.into());
        }
    }

    /// The session's settings, or what it was told of them, have changed here.
    pub(super) fn refresh_context(&mut self, session: &mut Session) {
        let before = session.context;
        session.refresh_context();
        if session.context != before {
            self.residue.plans = None;
        }
    }

    /// Whether it may refuse the `temp_buffers` of a session, or of a statement with these effects.
    #[inline]
    pub fn refuses_buffers(&self, session: &Session, effects: Effects) -> bool {
        self.residue.buffers.as_deref().is_some_and(|used| {
            effects.contains(Effects::SIZES_BUFFERS)
                || session.settings.get(TEMP_BUFFERS).is_some_and(|own| own != used)
        })
    }
}

/// A hash of the session's settings that can show in a plan, if any can.
#[inline]
fn shown_in_plans(session: &Session, catalog: &Catalog) -> Option<u64> {
    if !catalog.has_settings_in_plans() {
        return catalog.has_literals_in_plans().then_some(session.context);
    }
    let mut hasher = FixedState::with_seed(session.context).build_hasher();
    let settings = session.settings.iter().filter(|(name, _)| !is_among(name, &["application_name"]));
    settings.for_each(|setting| setting.hash(&mut hasher));
    Some(hasher.finish())
}

fn mixes_plans(effects: Effects, catalog: &Catalog) -> bool {
    effects.contains(Effects::SET_CONTEXT)
        || (catalog.has_settings_in_plans() && effects.intersects(CHANGES_SETTINGS | Effects::SET_BRIEFLY))
}
