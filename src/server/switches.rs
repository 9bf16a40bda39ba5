//! What the console has paused, killed and disabled. It outlives an upgrade, and applies to the older processes too.

use std::collections::BTreeSet;

/// In `paused` and `killed`, `None` stands for all databases.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Switches {
    /// Differs after each change, so that an older process can say which switches it obeys.
    pub version: u64,
    pub paused: BTreeSet<Option<String>>,
    /// The pauses that have also disconnected their clients.
    pub killed: BTreeSet<Option<String>>,
    pub disabled: BTreeSet<String>,
}

impl Switches {
    pub fn set_paused(&mut self, database: Option<&str>, is_paused: bool) {
        let database = database.map(String::from);
        if is_paused {
            self.paused.insert(database);
        } else {
            self.paused.remove(&database);
            self.killed.remove(&database);
        }
    }

    pub fn set_disabled(&mut self, database: &str, is_disabled: bool) {
        if is_disabled {
            self.disabled.insert(database.into());
        } else {
            self.disabled.remove(database);
        }
    }

    /// Adds those of the process that this one has replaced.
    pub fn inherit(&mut self, older: Self) {
        self.paused.extend(older.paused);
        self.killed.extend(older.killed);
        self.disabled.extend(older.disabled);
    }

    /// Whether any pause applies to a database.
    pub fn holds_back(&self, database: &str) -> bool {
        self.paused.iter().any(|paused| paused.as_deref().is_none_or(|paused| paused == database))
    }
}
