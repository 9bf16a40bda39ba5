//! The hints for one text, with what they were made under, so that they are made again only when that changes.

use std::cell::RefCell;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::sql::{self, Catalog, Dialect, Hints};

/// How many texts a thread remembers, and the longest of them.
const SLOTS: usize = 512;
const MAX_TEXT: usize = 8 << 10;

thread_local! {
    /// Drivers send the same few texts again and again, with no name.
    static RECENT: RefCell<Vec<Slot>> = RefCell::new(vec![Slot::default(); SLOTS]);
}

/// A text is kept once its hash has come twice in a row, so that those with ever new literals cost no copy.
#[derive(Clone, Default)]
struct Slot {
    last_hash: u64,
    kept: Option<Box<Kept>>,
}

#[derive(Clone)]
struct Kept {
    hash: u64,
    text: Box<[u8]>,
    analysis: Analysis,
}

#[derive(Clone, Debug)]
pub(super) struct Analysis {
    pub hints: Hints,
    generation: u64,
    dialect: Dialect,
}

impl Analysis {
    /// `types` are the parameters' types, laid out as in a Parse.
    pub fn new(text: &[u8], types: &[u8], dialect: Dialect, catalog: &Catalog) -> Self {
        let mut analysis = Self::of_text(text, dialect, catalog);
        for oid in types.get(2..).unwrap_or_default().as_chunks().0 {
            catalog.add_parameter_type(u32::from_be_bytes(*oid), &mut analysis.hints);
        }
        analysis
    }

    fn of_text(text: &[u8], dialect: Dialect, catalog: &Catalog) -> Self {
        let generation = catalog.generation();
        let analyze = || Self { hints: sql::analyze(text, dialect, catalog), generation, dialect };
        if text.len() > MAX_TEXT {
            return analyze();
        }
        let hash = FixedState::with_seed(generation).hash_one(text);
        RECENT.with_borrow_mut(|slots| {
            let slot = &mut slots[hash as usize % SLOTS];
            let is_repeat = std::mem::replace(&mut slot.last_hash, hash) == hash;
            let is_same = |kept: &Kept| kept.hash == hash && *kept.text == *text;
            match &slot.kept {
                Some(kept) if is_same(kept) && kept.analysis.is_current(dialect, catalog) => kept.analysis.clone(),
                _ if is_repeat => {
                    slot.kept.insert(Box::new(Kept { hash, text: text.into(), analysis: analyze() })).analysis.clone()
                }
                _ => analyze(),
            }
        })
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub fn is_of(&self, catalog: &Catalog) -> bool {
        self.generation == catalog.generation()
    }

    pub fn is_current(&self, dialect: Dialect, catalog: &Catalog) -> bool {
        self.is_of(catalog) && self.dialect == dialect
    }
}
