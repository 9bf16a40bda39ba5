//! What functions written in C do to their session. Their code cannot be read, so this is knowledge of libraries.

use crate::sql::catalog::function::{Function, Volatility};
use crate::sql::hints::Effects;
use crate::sql::key::Key;
use crate::sql::vocabulary::SPECIALS;

/// Libraries that leave a session alone, but for the exceptions in [`behaviour`]. A name also covers those that go on
/// with a dash or an underscore, such as `postgis-3` and `hstore_plpython3`.
const HARMLESS: &[&str] = &[
    "_int",
    "adminpack",
    "amcheck",
    "bloom",
    "btree",
    "citext",
    "cube",
    "dblink",
    "dict",
    "earthdistance",
    "file_fdw",
    "fuzzystrmatch",
    "h3",
    "hll",
    "hstore",
    "insert_username",
    "ip4r",
    "isn",
    "lo",
    "ltree",
    "moddatetime",
    "pageinspect",
    "pg_bigm",
    "pg_buffercache",
    "pg_cron",
    "pg_freespacemap",
    "pg_hashids",
    "pg_prewarm",
    "pg_stat",
    "pg_trgm",
    "pg_uuidv7",
    "pg_visibility",
    "pg_walinspect",
    "pgcrypto",
    "pgrowlocks",
    "pgstattuple",
    "pgxml",
    "plpgsql",
    "postgis",
    "postgres_fdw",
    "seg",
    "sslinfo",
    "tablefunc",
    "tcn",
    "tsm",
    "unaccent",
    "uuid-ossp",
    "vector",
];

/// Libraries that exist to keep state in the session.
const STATEFUL: &[&str] = &["hypopg", "pg_variables", "session_variable", "set_user"];

pub(super) enum Behaviour {
    Effects(Effects),
    Sets(&'static str),
    /// Runs SQL that it builds from its arguments.
    BuildsSql,
    /// The analysis knows it by name, and reads its arguments.
    Special,
}

pub(super) fn behaviour(function: &Function<'_>) -> Behaviour {
    let library = function.library.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let is_among = |names: &[&str]| {
        let mut rests = names.iter().filter_map(|name| library.strip_prefix(name.as_bytes()));
        rests.any(|rest| matches!(rest, [] | [b'-' | b'_' | b'.', ..]))
    };
    let is_special = || SPECIALS.iter().any(|(name, _)| Key::of(name.as_bytes()) == Key::of(function.name));
    match (library, function.source) {
        (b"autoinc", _) => Behaviour::Effects(Effects::NEXTVAL),
        (b"dblink", b"dblink_connect") | (b"isn", b"accept_weak_input") => Behaviour::Effects(Effects::OPAQUE),
        (b"pg_trgm", b"set_limit") => Behaviour::Sets("pg_trgm.similarity_threshold"),
        (b"tablefunc", b"crosstab" | b"crosstab_hash") if is_special() => Behaviour::Special,
        (b"tablefunc", b"crosstab" | b"crosstab_hash" | b"connectby_text" | b"connectby_text_serial")
        | (b"pgxml", b"xpath_table") => Behaviour::BuildsSql,
        _ if is_among(STATEFUL) => Behaviour::Effects(Effects::OPAQUE),
        _ if is_among(HARMLESS) || function.volatility != Volatility::Volatile => Behaviour::Effects(Effects::empty()),
        _ => Behaviour::Effects(Effects::DYNAMIC),
    }
}
