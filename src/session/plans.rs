//! The plans that a backend has cached, which can keep the role, the settings or the time of their making.
//!
//! They also keep what their names stood for. Postgres replans nothing when a new object merely hides an older one.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;

use super::changes::Overlay;
use super::settings::{AUTHORIZATION, ROLE, Settings};
use crate::sql::settings::is_among;
use crate::sql::{Catalog, Traits};

/// What a plan can keep.
const KEPT: [Traits; 4] =
    [Traits::PLANS, Traits::PLANS_KEEP_CONTEXT, Traits::PLANS_KEEP_SETTINGS, Traits::PLANS_KEEP_TIME];

pub(super) const KEEPS_ANYTHING: Traits = KEPT[0].union(KEPT[1]).union(KEPT[2]).union(KEPT[3]);

/// What is assumed of code that the catalog cannot vouch for. The other two would cost a discard for each client.
pub(super) const KEEPS_IF_UNSEEN: Traits = KEPT[0].union(KEPT[1]);

#[derive(Debug, Default)]
pub(super) struct Plans {
    /// For each thing that a plan can keep, a hash of its value, if there may be such a plan.
    made_under: [Option<u64>; KEPT.len()],
    /// Counts the backend's clients, and so stands for the time.
    turn: u64,
    /// Some may be an earlier client's.
    are_inherited: bool,
    /// What [`Catalog::namesakes`] gave when they were last discarded, or first made.
    namesakes: [Option<u64>; 2],
}

impl Plans {
    /// Whether a statement with these traits could find a plan that its session would have made otherwise.
    #[inline]
    pub fn are_foreign(&self, traits: Traits, settings: &Settings, overlay: &Overlay) -> bool {
        traits.intersects(KEEPS_ANYTHING)
            && self.keys(traits, settings, overlay).any(|(at, key)| self.made_under[at].is_some_and(|made| made != key))
    }

    /// Such a statement is being sent. Returns whether the plans must be discarded first.
    #[inline]
    pub fn note(&mut self, traits: Traits, settings: &Settings, overlay: &Overlay) -> bool {
        if !traits.intersects(KEEPS_ANYTHING) {
            return false;
        }
        let are_foreign = self.are_foreign(traits, settings, overlay);
        let mut made_under = if are_foreign { Default::default() } else { self.made_under };
        self.keys(traits, settings, overlay).for_each(|(at, key)| made_under[at] = Some(key));
        self.made_under = made_under;
        are_foreign
    }

    /// Whether a statement could find an earlier client's plan in which a name stands for another object than it does now.
    #[inline]
    pub fn may_name_others(&self, traits: Traits, catalog: &Catalog) -> bool {
        let ([known, pending], [known_then, pending_then]) = (catalog.namesakes(), self.namesakes);
        self.are_inherited
            && (traits.contains(Traits::HIDES_NAMESAKE)
                || known.zip(known_then).is_some_and(|(now, then)| now != then)
                || (traits.contains(Traits::IN_DOUBT) && pending.is_some() && pending != pending_then))
    }

    /// The same of a statement that is being sent. If so, the plans count as discarded.
    #[inline]
    pub fn note_names(&mut self, traits: Traits, catalog: &Catalog) -> bool {
        let names_others = self.may_name_others(traits, catalog);
        if names_others {
            (self.are_inherited, self.namesakes) = (false, catalog.namesakes());
        } else if self.namesakes[0].is_none() {
            self.namesakes[0] = catalog.namesakes()[0];
        }
        names_others
    }

    /// A statement with these traits has run, and nothing is known of the settings that it ran under.
    pub fn note_unseen(&mut self, traits: Traits) {
        for (made_under, _) in self.made_under.iter_mut().zip(KEPT).filter(|(_, kept)| traits.contains(*kept)) {
            *made_under = Some(rand::random());
        }
    }

    pub fn end_turn(&mut self) {
        self.turn += 1;
        self.are_inherited = true;
    }

    /// A discard that was sent may not have run.
    pub fn forget(&mut self) {
        self.note_unseen(KEEPS_ANYTHING);
        (self.are_inherited, self.namesakes) = (true, [Some(rand::random()), None]);
    }

    fn keys(&self, traits: Traits, settings: &Settings, overlay: &Overlay) -> impl Iterator<Item = (usize, u64)> {
        KEPT.into_iter().enumerate().filter(move |(_, kept)| traits.contains(*kept)).map(|(at, kept)| {
            let (current, mut hasher) = (settings.current(), FixedState::default().build_hasher());
            match kept {
                Traits::PLANS => (current.get(ROLE), current.get(AUTHORIZATION), overlay.role).hash(&mut hasher),
                Traits::PLANS_KEEP_CONTEXT => (settings.context(), overlay.context).hash(&mut hasher),
                Traits::PLANS_KEEP_TIME => self.turn.hash(&mut hasher),
                _ => {
                    let shown = current.iter().filter(|(name, _)| !is_among(name, &["application_name"]));
                    shown.for_each(|setting| setting.hash(&mut hasher));
                    (settings.context(), overlay.any).hash(&mut hasher);
                }
            }
            (at, hasher.finish())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Params;

    #[test]
    fn plans_are_discarded_only_for_what_the_statement_can_find_in_them() {
        let with = |name, value| Settings::new(&[(name, value)].into_iter().collect(), Params::default());
        let (admin, tenant, tuned) = (with("role", "admin"), with("app.tenant", "a"), with("work_mem", "9MB"));
        let (mut plans, overlay) = (Plans::default(), Overlay::default());
        assert!(!plans.note(Traits::PLANS | Traits::PLANS_KEEP_SETTINGS, &tenant, &overlay));
        assert!(!plans.note(Traits::empty(), &admin, &overlay));
        assert!(!plans.note(Traits::PLANS, &tuned, &overlay));
        assert!(plans.are_foreign(Traits::PLANS_KEEP_SETTINGS, &tuned, &overlay));
        assert!(plans.note(Traits::PLANS, &admin, &overlay));
        assert!(!plans.are_foreign(Traits::PLANS_KEEP_SETTINGS, &tuned, &overlay));
    }
}
