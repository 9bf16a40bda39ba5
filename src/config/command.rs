//! A program that prints a password. Reading a configuration never runs one: the process does, and hands in the output.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Secret;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PasswordCommand {
    /// A path, or a name to look for in `PATH`.
    pub program: PathBuf,
    pub arguments: Vec<Secret>,
}

/// What each command printed last. It is empty until the command has succeeded, and then matches no password.
pub type CommandOutputs = BTreeMap<PasswordCommand, Secret>;
