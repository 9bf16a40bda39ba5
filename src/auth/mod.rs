//! Who may log in, and how.

pub mod keys;
