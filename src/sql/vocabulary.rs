//! The words that have a meaning in every database.

use crate::sql::hints::{Effects, LockAction, Traits};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    Internal,
    C,
    Sql,
    Plpgsql,
    Perl,
    Other,
}

impl Language {
    pub fn named(name: &[u8]) -> Self {
        match name {
            b"internal" => Self::Internal,
            b"c" => Self::C,
            b"sql" => Self::Sql,
            b"plpgsql" => Self::Plpgsql,
            b"plperl" | b"plperlu" => Self::Perl,
            _ => Self::Other,
        }
    }
}

/// The keywords that matter in the middle of a statement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Keyword {
    /// A name.
    #[default]
    None,
    /// A keyword with no part in the analysis.
    Other,
    /// A name and a list that follow it are not a call.
    Defines,
    As,
    Atomic,
    Begin,
    Declare,
    Default,
    Delete,
    Do,
    Else,
    End,
    Execute,
    /// `COALESCE` or `NULLIF`.
    Fallback,
    For,
    /// Or `JOIN`.
    From,
    In,
    Insert,
    Into,
    Key,
    Loop,
    Merge,
    Null,
    On,
    Only,
    Operator,
    Query,
    Select,
    /// Such as `CURRENT_USER`.
    Session,
    Share,
    Then,
    Update,
}

/// The server lists the rest of SQL's keywords, but not those of PL/pgSQL.
pub(super) const KEYWORDS: &[(&str, Keyword)] = &[
    ("as", Keyword::As),
    ("assert", Keyword::Other),
    ("atomic", Keyword::Atomic),
    ("begin", Keyword::Begin),
    ("coalesce", Keyword::Fallback),
    ("current_role", Keyword::Session),
    ("current_schema", Keyword::Session),
    ("current_user", Keyword::Session),
    ("declare", Keyword::Declare),
    ("default", Keyword::Default),
    ("delete", Keyword::Delete),
    ("do", Keyword::Do),
    ("else", Keyword::Else),
    ("elseif", Keyword::Other),
    ("elsif", Keyword::Other),
    ("end", Keyword::End),
    ("execute", Keyword::Execute),
    ("exists", Keyword::Defines),
    ("for", Keyword::For),
    ("from", Keyword::From),
    ("in", Keyword::In),
    ("insert", Keyword::Insert),
    ("into", Keyword::Into),
    ("join", Keyword::From),
    ("key", Keyword::Key),
    ("loop", Keyword::Loop),
    ("merge", Keyword::Merge),
    ("null", Keyword::Null),
    ("nullif", Keyword::Fallback),
    ("on", Keyword::On),
    ("only", Keyword::Only),
    ("operator", Keyword::Operator),
    ("ordinality", Keyword::Defines),
    ("perform", Keyword::Other),
    ("prepare", Keyword::Defines),
    ("query", Keyword::Query),
    ("references", Keyword::Defines),
    ("return", Keyword::Other),
    ("reverse", Keyword::Other),
    ("select", Keyword::Select),
    ("session_user", Keyword::Session),
    ("share", Keyword::Share),
    ("table", Keyword::Defines),
    ("then", Keyword::Then),
    ("update", Keyword::Update),
    ("user", Keyword::Session),
    ("while", Keyword::Other),
    ("with", Keyword::Defines),
];

/// The words that a query or a change of rows starts with.
pub(super) const QUERIES: [&str; 8] = ["select", "with", "values", "table", "insert", "update", "delete", "merge"];

/// A function whose effect depends on how it is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Special {
    Lock {
        action: LockAction,
        shared: bool,
    },
    SetConfig,
    CurrentSetting,
    Nextval,
    Signal {
        terminate: bool,
    },
    /// Runs the SQL in its arguments at these places, one bit each.
    RunsSql(u8),
}

impl Special {
    /// Its effects when the call itself cannot be seen.
    pub fn effects(self) -> Effects {
        match self {
            Self::Lock { action: LockAction::Lock, .. } => Effects::LOCK | Effects::WAIT | Effects::IMPURE,
            Self::Lock { action: LockAction::TryLock, .. } => Effects::LOCK | Effects::IMPURE,
            Self::Lock { action: LockAction::Unlock | LockAction::UnlockAll, .. } => Effects::UNLOCK | Effects::IMPURE,
            Self::Lock { action: LockAction::XactLock, .. } => Effects::IMPURE,
            Self::SetConfig => Effects::SET_COMPUTED | Effects::SET_ANY | Effects::IMPURE,
            Self::CurrentSetting => Effects::empty(),
            Self::Nextval => Effects::NEXTVAL | Effects::IMPURE,
            Self::Signal { .. } => Effects::IMPURE,
            Self::RunsSql(_) => Effects::ARBITRARY,
        }
    }
}

const fn lock(action: LockAction, shared: bool) -> Special {
    Special::Lock { action, shared }
}

pub(super) const SPECIALS: &[(&str, Special)] = &[
    ("pg_advisory_lock", lock(LockAction::Lock, false)),
    ("pg_advisory_lock_shared", lock(LockAction::Lock, true)),
    ("pg_try_advisory_lock", lock(LockAction::TryLock, false)),
    ("pg_try_advisory_lock_shared", lock(LockAction::TryLock, true)),
    ("pg_advisory_unlock", lock(LockAction::Unlock, false)),
    ("pg_advisory_unlock_shared", lock(LockAction::Unlock, true)),
    ("pg_advisory_unlock_all", lock(LockAction::UnlockAll, false)),
    ("pg_advisory_xact_lock", lock(LockAction::XactLock, false)),
    ("pg_advisory_xact_lock_shared", lock(LockAction::XactLock, true)),
    ("set_config", Special::SetConfig),
    ("current_setting", Special::CurrentSetting),
    ("nextval", Special::Nextval),
    ("pg_cancel_backend", Special::Signal { terminate: false }),
    ("pg_terminate_backend", Special::Signal { terminate: true }),
    ("query_to_xml", Special::RunsSql(0b1)),
    ("query_to_xmlschema", Special::RunsSql(0b1)),
    ("query_to_xml_and_xmlschema", Special::RunsSql(0b1)),
    ("ts_stat", Special::RunsSql(0b1)),
    ("ts_rewrite", Special::RunsSql(0b10)),
    // From the extension tablefunc.
    ("crosstab", Special::RunsSql(0b11)),
    ("crosstab2", Special::RunsSql(0b1)),
    ("crosstab3", Special::RunsSql(0b1)),
    ("crosstab4", Special::RunsSql(0b1)),
];

/// The other built-in functions that touch their session.
pub(super) const FUNCTIONS: &[(&str, Effects)] = &[
    ("setval", Effects::NEXTVAL),
    ("currval", Effects::LASTVAL),
    ("lastval", Effects::LASTVAL),
    ("cursor_to_xml", Effects::EXECUTE),
    ("setseed", Effects::OPAQUE),
    ("pg_backup_start", Effects::OPAQUE),
    ("pg_start_backup", Effects::OPAQUE),
    ("pg_replication_origin_session_setup", Effects::OPAQUE),
    // A temporary slot belongs to its session.
    ("pg_copy_logical_replication_slot", Effects::OPAQUE),
    ("pg_copy_physical_replication_slot", Effects::OPAQUE),
    ("pg_create_logical_replication_slot", Effects::OPAQUE),
    ("pg_create_physical_replication_slot", Effects::OPAQUE),
];

/// The built-in functions that read relations which their arguments choose.
pub(super) const READERS: &[&str] = &[
    "table_to_xml",
    "table_to_xml_and_xmlschema",
    "schema_to_xml",
    "schema_to_xml_and_xmlschema",
    "database_to_xml",
    "database_to_xml_and_xmlschema",
];

/// The built-in functions that make a value of a type which their arguments choose, and so run its checks.
pub(super) const VALUE_MAKERS: &[&str] =
    &["pg_input_is_valid", "pg_input_error_info", "domain_in", "array_in", "record_in", "range_in", "multirange_in"];

/// The built-in functions and relations that show a backend's or a server's own state. A `*` stands for any ending.
const SHOW_STATE: &[(Traits, &[&str])] = &[
    (
        Traits::READS_STATEMENTS.union(Traits::READS_SERVER),
        &["pg_prepared_statement*", "pg_cursor*", "pg_backend_memory_contexts", "pg_get_backend_memory_contexts"],
    ),
    // Routines that clone a schema execute its result.
    (Traits::CREATES_VARIABLES, &["pg_get_functiondef"]),
    (Traits::READS_TIMERS.union(Traits::READS_SERVER), &["pg_settings", "pg_show_all_settings"]),
    (
        Traits::SEES_LOCKS.union(Traits::READS_SERVER),
        &["pg_blocking_pids", "pg_lock*", "pg_stat_activity", "pg_stat_get_activity", "pg_stat_get_backend_*"],
    ),
    (
        Traits::READS_SERVER,
        &[
            "inet_client_*",
            "inet_server_*",
            "mxid_age",
            "pg_aios",
            "pg_available_extension*",
            "pg_backend_pid",
            // `VACUUM` changes its rows in place, with no commit. So it does those of `pg_database`.
            "pg_class",
            "pg_conf_load_time",
            "pg_config",
            "pg_control_*",
            "pg_current_*",
            "pg_database",
            "pg_file_settings",
            "pg_get_replication_slots",
            "pg_hba_file_rules",
            "pg_ident_file_mappings",
            "pg_is_*",
            "pg_last_*",
            "pg_listening_channels",
            "pg_my_temp_schema",
            "pg_postmaster_start_time",
            "pg_prepared_xact*",
            "pg_replication_*",
            "pg_sequence_last_value",
            "pg_sequences",
            "pg_shmem_*",
            "pg_stat_*",
            "pg_statio_*",
            "pg_tablespace_location",
            "pg_timezone_*",
            "txid_*",
            "version",
        ],
    ),
];

/// The traits of reading the built-in relation, or of calling the built-in function, of this name.
pub(super) fn traits_of_built_in(name: &[u8]) -> Traits {
    let matches = |pattern: &&str| match pattern.strip_suffix('*') {
        Some(start) => name.starts_with(start.as_bytes()),
        None => name == pattern.as_bytes(),
    };
    SHOW_STATE.iter().find(|(_, patterns)| patterns.iter().any(matches)).map_or(Traits::empty(), |(traits, _)| *traits)
}

/// The relations and functions in [`SHOW_STATE`] that matter before any snapshot is loaded.
pub(super) const STATE_VIEWS: [&str; 6] = [
    "pg_backend_memory_contexts",
    "pg_cursors",
    "pg_prepared_statement",
    "pg_prepared_statements",
    "pg_settings",
    "pg_show_all_settings",
];

/// Whether the built-in function of this name reads the role or the search path.
pub(super) fn reads_session(name: &[u8]) -> bool {
    let names = ["current_schema", "current_schemas", "current_user", "getpgusername", "pg_has_role", "session_user"];
    names.iter().any(|known| name == known.as_bytes()) || (name.starts_with(b"has_") && name.ends_with(b"_privilege"))
}
