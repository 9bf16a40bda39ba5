//! Which relations one statement writes to, and how.

use crate::sql::catalog::Entry;
use crate::sql::hints::Effects;
use crate::sql::key::{Key, Use};
use crate::sql::scan::findings::Findings;
use crate::sql::vocabulary::Keyword;

#[derive(Default)]
pub(super) struct Writes {
    /// What is done to the relation that is named next.
    pending: &'static [Use],
    inserted: Option<Key>,
    updated: Option<Key>,
}

impl Writes {
    /// A keyword that is not reserved may be a column's name, so each arm must be harmless in that case.
    #[inline]
    pub fn keyword(&mut self, found: &mut Findings<'_>, previous: Keyword, keyword: Keyword) {
        self.pending = match (previous, keyword, self.inserted) {
            (Keyword::Insert, Keyword::Into, _) => Use::INSERT,
            (Keyword::Merge, Keyword::Into, _) => Use::MERGE,
            (Keyword::Delete, Keyword::From, _) => &[Use::Delete],
            (Keyword::Do, Keyword::Update, Some(key)) => return found.touch(key, Use::Update),
            (_, Keyword::Update, _) => &[Use::Update],
            (_, Keyword::Default, _) => {
                return self.updated.into_iter().for_each(|key| found.touch(key, Use::Defaults));
            }
            _ => return,
        };
        found.raise(Effects::IMPURE);
    }

    /// Takes the last part of any name. Returns whether it is that of a table which gets new rows.
    #[inline]
    pub fn name(&mut self, found: &mut Findings<'_>, key: Key, entry: Option<&Entry>, keyword: Keyword) -> bool {
        if self.pending.is_empty() || keyword == Keyword::Only {
            return false;
        }
        let uses = std::mem::take(&mut self.pending);
        uses.iter().for_each(|&how| found.touch_entry(key, entry, how));
        // A keyword follows the `UPDATE` of `FOR UPDATE OF` or `THEN UPDATE SET`.
        if keyword == Keyword::None || uses[0] != Use::Update {
            found.check_relation(entry);
        }
        match uses[0] {
            Use::Insert => self.inserted = Some(key),
            Use::Update => self.updated = Some(self.updated.map_or(key, |_| Key::ANY)),
            _ => {}
        }
        uses[0] == Use::Insert
    }

    /// Takes any token but a name or a dot. Only `ONLY (name)` has one before the relation.
    #[inline]
    pub fn symbol(&mut self, previous: Keyword) {
        if previous != Keyword::Only {
            self.pending = &[];
        }
    }
}
