//! What is read from each system catalog. By default any role may read all of it, and no query waits for a table's lock.

use crate::sql::catalog::{
    Attribute, Builder, Expression, FIRST_USER_OID, ForeignKey, Function, Language, Oid, Operator, Relation, Rule,
    Server, Type, TypeUse, Volatility,
};
use crate::upstream::Row;

/// Temporary tables come and go too often to be followed, unless they have rules or triggers.
const TEMPORARY: &str = "temporary AS (SELECT oid, reltype FROM pg_class \
    WHERE relpersistence = 't' AND NOT relhasrules AND NOT relhastriggers)";

/// Stands in for `pg_proc` where the role may not read that. It has only the names of the built-in functions.
const BUILT_IN_FUNCTIONS: &str = "pg_proc AS MATERIALIZED (SELECT n::oid AS oid, '1'::xid AS xmin, \
    btrim(replace(n::regproc::text, 'pg_catalog.', ''), '\"') AS proname, 12::oid AS prolang, 'v' AS provolatile, \
    's' AS proparallel, 0 AS pronargs, 0 AS pronargdefaults, '' AS prosrc, NULL AS probin, 0 AS prorettype, \
    NULL AS proargtypes, NULL AS proallargtypes, false AS proretset, NULL AS proconfig, NULL AS proargdefaults, \
    NULL AS prosqlbody, NULL::aclitem[] AS proacl, 11::oid AS pronamespace \
    FROM generate_series(1, 9999) n WHERE n::regproc::text <> n::text)";

/// The catalogs that may have rows for every table, besides `pg_attribute`.
const PER_TABLE: [&str; 7] =
    ["pg_attrdef", "pg_class", "pg_constraint", "pg_index", "pg_sequence", "pg_trigger", "pg_type"];

pub(super) struct Source {
    table: &'static str,
    /// The column that tells a user's objects from built-in ones.
    key: &'static str,
    scope: Scope,
    /// `{temporary}` stands for the temporary tables that are left out, `{temporary_types}` for their row types, and
    /// `{described}` for the relations whose columns the builder wants.
    filter: &'static str,
    /// `{14:x}`, at the end, stands for `x` from Postgres 14 on, and for null before.
    columns: &'static str,
    pub add: fn(&mut Builder, &Columns<'_>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The user's objects.
    Own,
    /// The built-in objects are loaded as well, and taken never to change.
    WithBuiltIn,
    All,
}

impl Source {
    /// Selects `tag`, the row's part of the fingerprint, the transaction that wrote it, and then the columns.
    pub fn load(&self, tag: usize, server: &Server, described: &[Oid]) -> String {
        let floor = if self.scope == Scope::Own { FIRST_USER_OID } else { 0 };
        format!("{} {};", self.select(tag, server), self.rows_from(floor, described))
    }

    /// The same for the rows that the transactions from `horizon` on have written. Of what each table may have, only
    /// the objects from the OID `recent` on are covered, if that is given.
    pub fn load_young(&self, tag: usize, server: &Server, horizon: u32, recent: Option<Oid>) -> String {
        // Rows that are frozen keep their `xmin`, which may since have come to look like a future one.
        let is_young = format!("age(xmin) <= (SELECT age('{horizon}'::xid)) AND age(xmin) >= 0");
        // There are too many columns to look at all. Nearly every change to one changes its relation's row too.
        let scanned = match (self.table, recent) {
            ("pg_attribute", _) => {
                let is_recent = recent.map(|oid| format!("oid >= {oid} AND ")).unwrap_or_default();
                format!("attrelid = ANY (ARRAY(SELECT oid FROM pg_class WHERE {is_recent}{is_young}))")
            }
            (table, Some(oid)) if PER_TABLE.contains(&table) => format!("{} >= {oid}", self.key),
            _ => "true".into(),
        };
        // The `CASE` keeps the costlier tests from the old rows.
        let filter = format!("CASE WHEN {is_young} THEN {} END", self.condition(self.watched_from(), &[]));
        format!("{} FROM {} s WHERE {scanned} AND {filter};", self.select(tag, server), self.table)
    }

    /// Selects a number that changes when any row of any source does.
    pub fn fingerprint(server: &Server, described: &[Oid]) -> String {
        let sum = |source: &Self| {
            format!(
                "(SELECT coalesce(sum({}), 0) {})",
                source.stamp(),
                source.rows_from(source.watched_from(), described)
            )
        };
        let sums: Vec<_> = SOURCES.iter().chain([&DESCRIBED]).map(sum).collect();
        format!("{} SELECT {};", with(server), sums.join(" + "))
    }

    fn select(&self, tag: usize, server: &Server) -> String {
        let columns = match self.columns.split_once("{14:") {
            Some((before, rest)) if server.version >= 140_000 => format!("{before}{}", rest.replacen('}', "", 1)),
            Some((before, _)) => format!("{before}NULL"),
            None => self.columns.to_owned(),
        };
        let stamp = format!("CASE WHEN {} >= {} THEN {} ELSE 0 END", self.key, self.watched_from(), self.stamp());
        format!("{} SELECT {tag}, {stamp}, xmin, {columns}", with(server))
    }

    fn stamp(&self) -> &'static str {
        match self.table {
            // `TRUNCATE` and `GRANT` write its rows too, and change nothing that is loaded.
            "pg_class" => "hashoid(oid) # hashname(relname) # hashchar(relpersistence)",
            // Any change to a row gives it the `xmin` of a later transaction.
            _ => "hashtext(xmin::text)",
        }
    }

    fn watched_from(&self) -> Oid {
        if self.scope == Scope::All { 0 } else { FIRST_USER_OID }
    }

    fn rows_from(&self, floor: Oid, described: &[Oid]) -> String {
        format!("FROM {} s WHERE {}", self.table, self.condition(floor, described))
    }

    fn condition(&self, floor: Oid, described: &[Oid]) -> String {
        let filter = self.filter.replace("{temporary}", "(SELECT oid FROM temporary)");
        let mut filter = filter.replace("{temporary_types}", "(SELECT reltype FROM temporary WHERE reltype <> 0)");
        if filter.contains("{described}") {
            let oids: Vec<_> = described.iter().map(Oid::to_string).collect();
            filter = filter.replace("{described}", &format!("'{{{}}}'::oid[]", oids.join(",")));
        }
        format!("{} >= {floor} AND ({filter})", self.key)
    }
}

fn with(server: &Server) -> String {
    if server.hides_functions { format!("WITH {TEMPORARY}, {BUILT_IN_FUNCTIONS}") } else { format!("WITH {TEMPORARY}") }
}

/// The columns of a row after its tag, its stamp and its `xmin`. Null reads as empty, or as 0.
pub(super) struct Columns<'a>(pub Row<'a>);

impl<'a> Columns<'a> {
    fn bytes(&self, column: usize) -> &'a [u8] {
        self.0.bytes(column + 3).unwrap_or_default()
    }

    fn letter(&self, column: usize) -> u8 {
        self.bytes(column).first().copied().unwrap_or_default()
    }

    fn is_true(&self, column: usize) -> bool {
        self.letter(column) == b't'
    }

    fn oid(&self, column: usize) -> Oid {
        self.oids(column).next().unwrap_or_default()
    }

    fn integer(&self, column: usize) -> i32 {
        str::from_utf8(self.bytes(column)).ok().and_then(|digits| digits.parse().ok()).unwrap_or_default()
    }

    /// A type, its modifier and its collation.
    fn type_use(&self, first: usize) -> TypeUse {
        TypeUse { oid: self.oid(first), modifier: self.integer(first + 1), collation: self.oid(first + 2) }
    }

    fn oids(&self, column: usize) -> impl Iterator<Item = Oid> + 'a {
        let numbers = self.bytes(column).split(|byte| !byte.is_ascii_digit());
        numbers.filter_map(|digits| str::from_utf8(digits).ok()?.parse().ok())
    }
}

/// Loaded after the others, which decide what it covers.
pub(super) const DESCRIBED: Source = Source {
    table: "pg_attribute",
    key: "attrelid",
    scope: Scope::All,
    filter: "attrelid = ANY ({described}) AND attnum > 0 AND NOT attisdropped",
    columns: "attrelid, attnum, attname, atttypid, atttypmod, attcollation",
    add: |catalog, row| {
        let (relation, number, name) = (row.oid(0), row.integer(1), row.bytes(2));
        catalog.attribute(&Attribute { relation, number, name, data_type: row.type_use(3) });
    },
};

pub(super) const SOURCES: &[Source] = &[
    Source {
        table: "pg_namespace",
        key: "oid",
        scope: Scope::All,
        filter: "nspname !~ '^pg_(toast_)?temp_'",
        columns: "oid, nspname, has_schema_privilege('public', oid, 'USAGE')",
        add: |catalog, row| catalog.schema(row.oid(0), row.bytes(1), row.is_true(2)),
    },
    Source {
        table: "pg_language",
        key: "oid",
        scope: Scope::All,
        filter: "lanplcallfoid <> 0",
        columns: "lanname, lanplcallfoid",
        add: |catalog, row| catalog.language(row.bytes(0), row.oid(1)),
    },
    Source {
        table: "pg_class",
        key: "oid",
        scope: Scope::WithBuiltIn,
        filter: "relkind NOT IN ('i', 'I', 't') AND (relpersistence <> 't' OR relhasrules OR relhastriggers)",
        columns: "oid, relname, reltype, relkind, relpersistence = 'u'",
        add: |catalog, row| {
            let (oid, name, row_type) = (row.oid(0), row.bytes(1), row.oid(2));
            catalog.relation(&Relation { oid, name, row_type, kind: row.letter(3), is_unlogged: row.is_true(4) });
        },
    },
    Source {
        table: "pg_sequence",
        key: "seqrelid",
        scope: Scope::Own,
        filter: "seqcache > 1 AND seqrelid NOT IN {temporary}",
        columns: "seqrelid, (SELECT min(refobjid) FROM pg_depend WHERE classid = 'pg_class'::regclass \
            AND objid = seqrelid AND refclassid = 'pg_class'::regclass AND deptype = 'i')",
        add: |catalog, row| catalog.cached_sequence(row.oid(0), row.oid(1)),
    },
    Source {
        table: "pg_proc",
        key: "oid",
        scope: Scope::WithBuiltIn,
        filter: "true",
        columns: "oid, proname, (SELECT lanname FROM pg_language l WHERE l.oid = prolang), provolatile, \
            proparallel <> 's', pronargs >= 1 AND pronargs - pronargdefaults <= 1, prosrc, \
            coalesce(probin, (SELECT h.probin FROM pg_language l JOIN pg_proc h ON h.oid = lanplcallfoid \
                WHERE l.oid = s.prolang AND s.oid >= 16384)), \
            concat_ws(' ', prorettype, proargtypes, proallargtypes), proretset, proconfig, \
            proacl IS NULL OR has_function_privilege('public', oid, 'EXECUTE') IS TRUE, pronamespace, proargdefaults, \
            {14:prosqlbody}",
        add: |catalog, row| {
            catalog.function(&Function {
                oid: row.oid(0),
                name: row.bytes(1),
                language: Language::named(row.bytes(2)),
                volatility: match row.letter(3) {
                    b'i' => Volatility::Immutable,
                    b's' => Volatility::Stable,
                    _ => Volatility::Volatile,
                },
                is_backend_bound: row.is_true(4),
                takes_one: row.is_true(5),
                source: row.bytes(6),
                library: row.bytes(7),
                types: row.oids(8).collect(),
                returns_set: row.is_true(9),
                config: row.bytes(10),
                is_open: row.is_true(11),
                schema: row.oid(12),
                trees: [row.bytes(13), row.bytes(14)],
            });
        },
    },
    Source {
        table: "pg_aggregate",
        key: "aggfnoid::oid",
        scope: Scope::Own,
        filter: "true",
        columns: "aggfnoid::oid, aggtranstype, ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn, \
            aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[]",
        add: |catalog, row| catalog.aggregate(row.oid(0), row.oid(1), row.oids(2)),
    },
    Source {
        table: "pg_type",
        key: "oid",
        scope: Scope::WithBuiltIn,
        filter: "typrelid NOT IN {temporary} AND typelem NOT IN {temporary_types}",
        columns: "oid, typname, typrelid, greatest(typelem, typbasetype), typnamespace, typinput::oid, typdefaultbin, \
            typnotnull, typbasetype, typtypmod, typcollation",
        add: |catalog, row| {
            let (oid, name, relation, inner) = (row.oid(0), row.bytes(1), row.oid(2), row.oid(3));
            let (schema, input, default) = (row.oid(4), row.oid(5), row.bytes(6));
            catalog.data_type(&Type { oid, name, schema, relation, inner, input, default });
            if row.oid(8) != 0 {
                catalog.domain(oid, row.type_use(8), row.is_true(7));
            }
        },
    },
    Source {
        table: "pg_range",
        key: "rngtypid",
        scope: Scope::Own,
        filter: "true",
        columns: "rngtypid, rngsubtype, rngsubdiff::oid, {14:rngmultitypid}",
        add: |catalog, row| catalog.range(row.oid(0), row.oid(1), row.oid(3), row.oid(2)),
    },
    Source {
        table: "pg_cast",
        key: "oid",
        scope: Scope::Own,
        filter: "castfunc <> 0",
        columns: "casttarget, castsource, castfunc",
        add: |catalog, row| catalog.cast([row.oid(0), row.oid(1)], row.oid(2)),
    },
    Source {
        table: "pg_operator",
        key: "oid",
        scope: Scope::Own,
        filter: "true",
        columns: "oid, oprname, oprcode::oid, oprleft, oprright, oprcom, oprnegate, \
            (SELECT proretset FROM pg_proc p WHERE p.oid = oprcode)",
        add: |catalog, row| {
            let (operands, stand_ins) = ([row.oid(3), row.oid(4)], [row.oid(5), row.oid(6)]);
            catalog.operator(&Operator {
                oid: row.oid(0),
                name: row.bytes(1),
                function: row.oid(2),
                returns_set: row.is_true(7),
                operands,
                stand_ins,
            });
        },
    },
    Source {
        table: "pg_amop",
        key: "oid",
        scope: Scope::Own,
        filter: "true",
        columns: "amopfamily, amopmethod IN (403, 405), amoplefttype, amoprighttype, amopopr",
        add: |catalog, row| catalog.family_operator(row.oid(0), row.is_true(1), [row.oid(2), row.oid(3)], row.oid(4)),
    },
    Source {
        table: "pg_amproc",
        key: "oid",
        scope: Scope::Own,
        filter: "true",
        columns: "amprocfamily, amproclefttype, amprocrighttype, amproc::oid, \
            (SELECT probin IS NULL FROM pg_proc p WHERE p.oid = amproc) IS NOT TRUE",
        add: |catalog, row| catalog.family_function(row.oid(0), [row.oid(1), row.oid(2)], row.oid(3), row.is_true(4)),
    },
    Source {
        table: "pg_attribute",
        key: "attrelid",
        scope: Scope::Own,
        filter: "(atttypid >= 16384 OR atttypid = 790 OR attidentity <> '' OR attgenerated <> '') \
            AND attrelid NOT IN {temporary}",
        columns: "attrelid, atttypid, attidentity <> '', \
            (SELECT adbin FROM pg_attrdef WHERE attgenerated <> '' AND adrelid = attrelid AND adnum = attnum)",
        add: |catalog, row| {
            catalog.column(row.oid(0), row.oid(1), row.is_true(2));
            catalog.expression(row.oid(0), Expression::Check, row.bytes(3));
        },
    },
    Source {
        table: "pg_attrdef",
        key: "oid",
        scope: Scope::Own,
        filter: "adbin NOT LIKE '{CONST %' AND adrelid NOT IN {temporary}",
        columns: "adrelid, adbin",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::Default, row.bytes(1)),
    },
    Source {
        table: "pg_constraint",
        key: "oid",
        scope: Scope::Own,
        filter: "contype IN ('c', 'f') AND conrelid NOT IN {temporary}",
        columns: "conrelid, contypid, confrelid, confupdtype, confdeltype, conbin",
        add: |catalog, row| match (row.oid(0), row.oid(2)) {
            (0, _) => catalog.domain_check(row.oid(1), row.bytes(5)),
            (relation, 0) => catalog.expression(relation, Expression::Check, row.bytes(5)),
            (relation, referenced) => {
                let (on_update, on_delete) = (row.letter(3), row.letter(4));
                catalog.foreign_key(&ForeignKey { relation, referenced, on_update, on_delete });
            }
        },
    },
    Source {
        table: "pg_index",
        key: "indexrelid",
        scope: Scope::Own,
        filter: "(indexprs IS NOT NULL OR indpred IS NOT NULL OR 16384 <= ANY (indclass)) \
            AND indrelid NOT IN {temporary}",
        columns: "indrelid, concat(indexprs, indpred), \
            ARRAY(SELECT opcfamily FROM pg_opclass c WHERE c.oid = ANY (indclass) AND c.oid >= 16384)",
        add: |catalog, row| {
            catalog.expression(row.oid(0), Expression::Index, row.bytes(1));
            row.oids(2).for_each(|family| catalog.index_family(row.oid(0), family));
        },
    },
    Source {
        table: "pg_statistic_ext",
        key: "oid",
        scope: Scope::Own,
        filter: "true",
        columns: "stxrelid, {14:stxexprs}",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::Index, row.bytes(1)),
    },
    Source {
        table: "pg_partitioned_table",
        key: "partrelid",
        scope: Scope::Own,
        filter: "partexprs IS NOT NULL",
        columns: "partrelid, partexprs",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::PartitionKey, row.bytes(1)),
    },
    Source {
        table: "pg_inherits",
        key: "inhrelid",
        scope: Scope::Own,
        filter: "true",
        columns: "inhrelid, inhparent",
        add: |catalog, row| catalog.inheritance(row.oid(0), row.oid(1)),
    },
    Source {
        table: "pg_trigger",
        key: "oid",
        scope: Scope::Own,
        filter: "tgfoid >= 16384 OR tgqual IS NOT NULL",
        columns: "tgrelid, tgtype, tgfoid, tgqual",
        add: |catalog, row| catalog.trigger(row.oid(0), row.oid(1), row.oid(2), row.bytes(3)),
    },
    Source {
        table: "pg_event_trigger",
        key: "oid",
        scope: Scope::Own,
        filter: "evtevent <> 'login'",
        columns: "evtfoid",
        add: |catalog, row| catalog.event_trigger(row.oid(0)),
    },
    Source {
        table: "pg_rewrite",
        key: "oid",
        scope: Scope::Own,
        filter: "true",
        columns: "ev_class, ev_type, (SELECT relkind = 'm' FROM pg_class c WHERE c.oid = ev_class), ev_qual, ev_action",
        add: |catalog, row| {
            let trees = [row.bytes(3), row.bytes(4)];
            catalog.rule(&Rule { relation: row.oid(0), event: row.letter(1), is_materialized: row.is_true(2), trees });
        },
    },
    Source {
        table: "pg_policy",
        key: "oid",
        scope: Scope::Own,
        filter: "true",
        columns: "polrelid, polcmd, polqual, polwithcheck",
        add: |catalog, row| catalog.policy(row.oid(0), row.letter(1), row.bytes(2), row.bytes(3)),
    },
    Source {
        table: "pg_foreign_table",
        key: "ftrelid",
        scope: Scope::Own,
        filter: "true",
        columns: "ftrelid, (SELECT concat_ws(' ', fdwhandler::oid, fdwhandler::regproc) FROM pg_foreign_server v \
            JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw WHERE v.oid = ftserver)",
        add: |catalog, row| catalog.foreign_table(row.oid(0), row.oid(1), row.bytes(1)),
    },
];
