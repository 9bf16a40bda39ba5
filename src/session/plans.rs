//! The plans that a backend's functions have cached, which can keep the role, the settings or the time of their making.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;

use super::changes::Overlay;
use super::settings::{AUTHORIZATION, ROLE, Settings};
use crate::sql::Traits;
use crate::sql::settings::is_among;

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

    /// A statement with these traits has run, and nothing is known of the settings that it ran under.
    pub fn note_unseen(&mut self, traits: Traits) {
        for (made_under, _) in self.made_under.iter_mut().zip(KEPT).filter(|(_, kept)| traits.contains(*kept)) {
            *made_under = Some(rand::random());
        }
    }

    pub fn end_turn(&mut self) {
        self.turn += 1;
    }

    /// A discard that was sent may not have run.
    pub fn forget(&mut self) {
        self.note_unseen(KEEPS_ANYTHING);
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
