//! What functions written in C do to their session. Their code cannot be read, so this is knowledge of libraries.

use foldhash::HashSet;

use crate::sql::catalog::graph::{Graph, Node};
use crate::sql::catalog::reach::Reach;
use crate::sql::catalog::rows::{FIRST_USER_OID, Function, Volatility};
use crate::sql::hints::{Effects, Traits};
use crate::sql::key::Key;
use crate::sql::memory::{Library, Memory, insert};
use crate::sql::vocabulary::{Language, SPECIALS};

// In each list, a name also covers those that go on with a dash or an underscore, such as `postgis-3` and
// `hstore_plpython3`.

/// Libraries that have no settings and leave a session alone, but for the exceptions in [`behaviour`].
const PLAIN: &[&str] = &[
    "_int",
    "adminpack",
    "amcheck",
    "autoinc",
    "bool_plperl",
    "btree",
    "citext",
    "cube",
    "dblink",
    "dict",
    "earthdistance",
    "file_fdw",
    "fuzzystrmatch",
    "hstore",
    "insert_username",
    "ip4r",
    "jsonb_plperl",
    "jsonb_plpython3",
    "lo",
    "ltree",
    "moddatetime",
    "pageinspect",
    "pg_buffercache",
    "pg_freespacemap",
    "pg_hashids",
    "pg_surgery",
    "pg_uuidv7",
    "pg_visibility",
    "pg_walinspect",
    "pgrowlocks",
    "pgstattuple",
    "pgxml",
    "seg",
    "sslinfo",
    "tablefunc",
    "tcn",
    "tsm",
    "unaccent",
    "uuid-ossp",
];

/// The same, but they have settings. Code in a procedural language is judged by its text.
const CONFIGURABLE: &[&str] = &[
    "bloom",
    "h3",
    "hll",
    "isn",
    "orafce",
    "pg_bigm",
    "pg_cron",
    "pg_prewarm",
    "pg_stat",
    "pg_trgm",
    "pgcrypto",
    "plperl",
    "plpgsql",
    "plpython3",
    "pltcl",
    "postgis",
    "postgres_fdw",
    "vector",
];

/// Libraries that keep state in the session, or that let code keep it unseen.
const STATEFUL: &[&str] = &[
    "hypopg",
    "pg_background",
    "pg_dbms_errlog",
    "pg_session_jwt",
    "pg_variables",
    "pgtt",
    "pljava",
    "libpljava",
    "pllua",
    "plr",
    "plv8",
    "plls",
    "session_variable",
    "set_user",
];

/// The functions of the other libraries that keep state, or read it, by the start of their symbols.
const STATEFUL_SYMBOLS: &[(&str, &[&str])] = &[
    ("dblink", &["dblink_connect"]),
    ("hll", &["hll_set_"]),
    ("isn", &["accept_weak_input"]),
    (
        "orafce",
        &[
            "dbms_alert_",
            "dbms_output_",
            "dbms_pipe_",
            "dbms_random_initialize",
            "dbms_random_seed",
            "dbms_sql_",
            "ora_set_",
            "plvdate_default_",
            "plvdate_include_",
            "plvdate_set_",
            "plvdate_unset_",
            "plvdate_use_",
            "plvsubst_setsubst",
            "utl_file_",
        ],
    ),
];

/// The libraries whose settings do not start with their own name.
const PREFIXES: &[(&str, &[&str])] =
    &[("pg_cron", &["cron"]), ("plpython3", &[]), ("postgis", &["postgis"]), ("vector", &["hnsw", "ivfflat"])];

/// The libraries of one database.
#[derive(Clone, Default)]
pub(super) struct Libraries {
    /// Those that the configuration calls stateful.
    distrusted: Vec<String>,
    /// Those whose node is marked.
    seen: HashSet<Key>,
    unknown: Vec<String>,
}

impl Libraries {
    pub fn new(distrusted: &[String]) -> Self {
        Self { distrusted: distrusted.to_vec(), ..Self::default() }
    }

    /// In order.
    pub fn unknown(&self) -> &[String] {
        &self.unknown
    }

    /// Returns the node of the library that a function needs, unless that is part of the server.
    pub fn add(&mut self, function: &Function<'_>, graph: &mut Graph) -> Option<Node> {
        let name = library_name(function);
        (!name.is_empty() && (function.oid >= FIRST_USER_OID || name == b"plpgsql")).then_some(())?;
        let node = Node::Library(Key::of(name));
        if function.language == Language::C && self.seen.insert(Key::of(name)) {
            let mut reach = if is_among(name, STATEFUL) || is_among(name, &self.distrusted) {
                Reach::of(Effects::OPAQUE | Effects::IMPURE, Traits::RUNS_FOREIGN_CODE)
            } else if is_stateless(name) {
                Reach::default()
            } else {
                insert(&mut self.unknown, &String::from_utf8_lossy(name).into_owned());
                Reach::of(Effects::empty(), Traits::RUNS_FOREIGN_CODE)
            };
            let loads: Vec<_> = prefixes(name).map(|prefix| Library { prefix, function: function.oid }).collect();
            if !loads.is_empty() {
                reach.extend(&Reach::of_memory(Memory { loads, ..Memory::default() }));
            }
            graph.mark(node, reach);
        }
        Some(node)
    }
}

#[derive(Clone, Copy)]
pub(super) enum Behaviour {
    Effects(Effects),
    Sets(&'static str),
    /// Runs SQL that it builds from its arguments.
    BuildsSql,
    /// The analysis knows it by name, and reads its arguments.
    Special,
}

pub(super) fn behaviour(function: &Function<'_>) -> Behaviour {
    let library = library_name(function);
    let symbols =
        STATEFUL_SYMBOLS.iter().filter(|(name, _)| name.as_bytes() == library).flat_map(|(_, starts)| *starts);
    let keeps_state = symbols.into_iter().any(|start| function.source.starts_with(start.as_bytes()));
    let is_special = || SPECIALS.iter().any(|(name, _)| Key::of(name.as_bytes()) == Key::of(function.name));
    match (library, function.source) {
        (b"autoinc", _) => Behaviour::Effects(Effects::NEXTVAL),
        _ if keeps_state => Behaviour::Effects(Effects::OPAQUE | Effects::IMPURE),
        (b"pg_trgm", b"set_limit") => Behaviour::Sets("pg_trgm.similarity_threshold"),
        (b"tablefunc", b"crosstab" | b"crosstab_hash") if is_special() => Behaviour::Special,
        (b"tablefunc", b"crosstab" | b"crosstab_hash" | b"connectby_text" | b"connectby_text_serial")
        | (b"pgxml", b"xpath_table") => Behaviour::BuildsSql,
        _ if is_stateless(library) || function.volatility != Volatility::Volatile => {
            Behaviour::Effects(Effects::empty())
        }
        _ => Behaviour::Effects(Effects::DYNAMIC),
    }
}

/// Without a directory or a suffix.
fn library_name<'a>(function: &Function<'a>) -> &'a [u8] {
    let file = function.library.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    [&b".so"[..], b".dylib", b".dll"].iter().find_map(|suffix| file.strip_suffix(*suffix)).unwrap_or(file)
}

fn is_stateless(library: &[u8]) -> bool {
    is_among(library, PLAIN) || is_among(library, CONFIGURABLE)
}

fn is_among(library: &[u8], names: &[impl AsRef<str>]) -> bool {
    let mut rests = names.iter().filter_map(|name| library.strip_prefix(name.as_ref().as_bytes()));
    rests.any(|rest| matches!(rest, [] | [b'-' | b'_' | b'.', ..]))
}

/// In order.
fn prefixes(library: &[u8]) -> impl Iterator<Item = Box<[u8]>> {
    let listed = PREFIXES.iter().find(|(name, _)| is_among(library, &[name])).map(|(_, prefixes)| *prefixes);
    // A version follows a dash.
    let own = library.split(|&byte| byte == b'-').next().filter(|_| listed.is_none() && !is_among(library, PLAIN));
    listed.into_iter().flatten().map(|prefix| prefix.as_bytes()).chain(own).map(|it| it.to_ascii_lowercase().into())
}
