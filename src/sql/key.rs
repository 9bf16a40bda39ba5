//! Names as the catalog snapshot knows them, and the ways in which a statement uses one.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// A hash of a name, without its schema and in any case.
///
/// Names that share a key share their suspicion, so it errs on the safe side to leave things out of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Key(pub u64);

/// Postgres cuts a name at a character that ends between bytes 60 and 63, so a key made of fewer never notices.
const SIGNIFICANT_LEN: usize = 56;

impl Key {
    /// Stands for every name, where dynamic SQL fills one in.
    pub const ANY: Self = Self(1);
    /// What can run with no name in the text: implicit casts and comparisons between built-in types.
    pub const UNNAMED: Self = Self(2);
    /// Every expression stored with a table, which DDL and maintenance evaluate.
    pub const STORED_EXPRESSIONS: Self = Self(3);
    pub const EVENT_TRIGGERS: Self = Self(4);
    /// Every setting that some code in the database sets by name.
    pub const NAMED_SETTINGS: Self = Self(5);
    /// Every view, child table and domain, which a relation's `CASCADE` may drop.
    pub const DEPENDENTS: Self = Self(6);

    #[inline]
    pub fn of(name: &[u8]) -> Self {
        const LOWER: u64 = 0x2020_2020_2020_2020;
        let name = &name[..name.len().min(SIGNIFICANT_LEN)];
        let mut hash = mix(0x243f_6a88_85a3_08d3, name.len() as u64);
        let last = if let Some(last) = name.last_chunk() {
            for chunk in name[..name.len() - 1].as_chunks().0 {
                hash = mix(hash, u64::from_le_bytes(*chunk) | LOWER);
            }
            u64::from_le_bytes(*last)
        } else if let (Some(first), Some(last)) = (name.first_chunk(), name.last_chunk()) {
            u64::from(u32::from_le_bytes(*first)) << 32 | u64::from(u32::from_le_bytes(*last))
        } else {
            name.iter().fold(0, |bytes, &byte| bytes << 8 | u64::from(byte))
        };
        Self(mix(hash, last | LOWER))
    }

    /// The key of a name in any encoding: only its start, up to the first byte outside ASCII, is the same in all.
    pub fn in_any_encoding(name: &[u8]) -> Self {
        match name.iter().take(SIGNIFICANT_LEN).position(|byte| !byte.is_ascii()) {
            Some(len) => Self(!Self::of(&name[..len]).0),
            None => Self::of(name),
        }
    }

    /// Both keys that a session may have for a name in the catalog.
    pub fn all_of(name: &[u8]) -> [Self; 2] {
        [Self::of(name), Self::in_any_encoding(name)]
    }

    /// Stands for advancing the sequence of this name.
    pub fn sequence(self) -> Self {
        Self(mix(self.0, 0x5e9))
    }

    /// Stands for a cached plan that names the schema of this name.
    pub fn schema(self) -> Self {
        Self(mix(self.0, 0x5c4e))
    }

    /// Stands for changing the relation of this name under the functions that copy its columns' types.
    pub fn copied(self) -> Self {
        Self(mix(self.0, 0xc091))
    }

    /// Stands for hiding the type of this name from the functions that declare it.
    pub fn declared(self) -> Self {
        Self(mix(self.0, 0xdec1))
    }

    /// Stands for giving this name to a type, or taking it from one.
    pub fn moved(self) -> Self {
        Self(mix(self.0, 0x307e))
    }

    /// Stands for creating a temporary relation of this name. Of such a key, it gives the name's again.
    pub fn temporary(self) -> Self {
        Self(self.0 ^ 0x7e39_0a41_5bd2_c6f8)
    }

    /// Stands for running code in the language of this name.
    pub fn language(self) -> Self {
        Self(mix(self.0, 0x1a96))
    }
}

#[inline]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

pub(super) type KeyMap<V> = HashMap<Key, V, BuildHasherDefault<Prehashed>>;

#[derive(Default)]
pub(super) struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = Key::of(bytes).0;
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// What a statement does with a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Use {
    /// Any mention: it may be a relation that is read, or a type that a value is converted to.
    Read,
    /// `f(x)`, or an operator.
    Call,
    /// `x.f`, which calls `f(x)` if `x` has no such field.
    Field,
    Insert,
    /// Evaluates the expressions in a relation's definition.
    Defaults,
    Update,
    Delete,
    Truncate,
}

impl Use {
    pub const ALL: [Self; 8] =
        [Self::Read, Self::Call, Self::Field, Self::Insert, Self::Defaults, Self::Update, Self::Delete, Self::Truncate];
    pub const INSERT: &[Self] = &[Self::Insert, Self::Defaults];
    pub const MERGE: &[Self] = &[Self::Insert, Self::Defaults, Self::Update, Self::Delete];
    pub const WRITES: &[Self] = &[Self::Insert, Self::Defaults, Self::Update, Self::Delete, Self::Truncate];
}
