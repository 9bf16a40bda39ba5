//! The hints for one text, with what they were made under, so that they are made again only when that changes.

use crate::sql::{self, Catalog, Dialect, Hints};

#[derive(Clone, Debug)]
pub(super) struct Analysis {
    pub hints: Hints,
    generation: u64,
    dialect: Dialect,
}

impl Analysis {
    /// `types` are the parameters' types, laid out as in a Parse.
    pub fn new(text: &[u8], types: &[u8], dialect: Dialect, catalog: &Catalog) -> Self {
        let mut hints = sql::analyze(text, dialect, catalog);
        for oid in types.get(2..).unwrap_or_default().as_chunks().0 {
            catalog.add_parameter_type(u32::from_be_bytes(*oid), &mut hints);
        }
        Self { hints, generation: catalog.generation(), dialect }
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
