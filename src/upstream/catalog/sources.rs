//! What is read from each system catalog. Any role may read all of it, and no query waits for a table's lock.

use crate::sql::catalog::{
    Builder, Expression, FIRST_USER_OID, ForeignKey, Function, Language, Oid, Operator, Rule, Type, Volatility,
};
use crate::upstream::Row;

/// Any change to a row gives it the `xmin` of a later transaction.
const STAMP: &str = "hashtext(xmin::text)";

pub(super) struct Source {
    table: &'static str,
    /// The column that tells a user's objects from built-in ones.
    key: &'static str,
    rows: Rows,
    /// `{temporary}` stands for the temporary tables that are left out, and `{temporary_types}` for their row types.
    filter: &'static str,
    /// `{14:x}`, at the end, stands for `x` from Postgres 14 on, and for null before.
    columns: &'static str,
    pub add: fn(&mut Builder, &Columns<'_>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rows {
    /// The user's objects, all of them watched at every look.
    Few,
    /// The user's objects, of which there may be some for every table. A quick look covers those with a recent `key`.
    Many,
    /// The same two, and the built-in objects are loaded as well.
    FewAndBuiltIn,
    ManyAndBuiltIn,
}

impl Source {
    /// Selects `tag`, the row's part of the thorough fingerprint, and then the columns.
    pub fn load(&self, tag: usize, version: u32) -> String {
        let floor = if matches!(self.rows, Rows::FewAndBuiltIn | Rows::ManyAndBuiltIn) { 0 } else { FIRST_USER_OID };
        let columns = match self.columns.split_once("{14:") {
            Some((before, rest)) if version >= 140_000 => format!("{before}{}", rest.replacen('}', "", 1)),
            Some((before, _)) => format!("{before}NULL"),
            None => self.columns.to_owned(),
        };
        let stamp = format!("CASE WHEN {} >= {FIRST_USER_OID} THEN {STAMP} ELSE 0 END", self.key);
        format!("SELECT {tag}, {stamp}, {columns} {};", self.rows_from(floor))
    }

    /// An expression whose value changes when a row does. Of a large catalog, it covers the objects from `recent` on.
    pub fn fingerprint(&self, recent: Oid) -> String {
        let floor = if matches!(self.rows, Rows::Many | Rows::ManyAndBuiltIn) { recent } else { FIRST_USER_OID };
        format!("(SELECT coalesce(sum({STAMP}), 0) {})", self.rows_from(floor))
    }

    fn rows_from(&self, floor: Oid) -> String {
        let filter = self.filter.replace("{temporary}", "(SELECT oid FROM temporary)");
        let filter = filter.replace("{temporary_types}", "(SELECT reltype FROM temporary WHERE reltype <> 0)");
        format!("FROM {} s WHERE {} >= {floor} AND ({filter})", self.table, self.key)
    }
}

/// The columns of a row after its tag and its stamp. Null reads as empty, or as 0.
pub(super) struct Columns<'a>(pub Row<'a>);

impl<'a> Columns<'a> {
    fn bytes(&self, column: usize) -> &'a [u8] {
        self.0.bytes(column + 2).unwrap_or_default()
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

    fn oids(&self, column: usize) -> impl Iterator<Item = Oid> + 'a {
        let numbers = self.bytes(column).split(|byte| !byte.is_ascii_digit());
        numbers.filter_map(|digits| str::from_utf8(digits).ok()?.parse().ok())
    }
}

pub(super) const SOURCES: &[Source] = &[
    Source {
        table: "pg_proc",
        key: "oid",
        rows: Rows::FewAndBuiltIn,
        filter: "true",
        columns: "oid, proname, (SELECT lanname FROM pg_language l WHERE l.oid = prolang), provolatile, \
            proparallel <> 's', pronargs >= 1 AND pronargs - pronargdefaults <= 1, prosrc, probin, \
            concat_ws(' ', prorettype, proargtypes, proallargtypes), proretset, proconfig, proargdefaults, {14:prosqlbody}",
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
                trees: [row.bytes(11), row.bytes(12)],
            });
        },
    },
    Source {
        table: "pg_aggregate",
        key: "aggfnoid::oid",
        rows: Rows::Few,
        filter: "true",
        columns: "aggfnoid::oid, aggtranstype, ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn, \
            aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[]",
        add: |catalog, row| catalog.aggregate(row.oid(0), row.oid(1), row.oids(2)),
    },
    Source {
        table: "pg_type",
        key: "oid",
        rows: Rows::ManyAndBuiltIn,
        filter: "typrelid NOT IN {temporary} AND typelem NOT IN {temporary_types}",
        columns: "oid, typname, typrelid, greatest(typelem, typbasetype), typdefaultbin",
        add: |catalog, row| {
            let (oid, name, relation, inner) = (row.oid(0), row.bytes(1), row.oid(2), row.oid(3));
            catalog.data_type(&Type { oid, name, relation, inner, default: row.bytes(4) });
        },
    },
    Source {
        table: "pg_range",
        key: "rngtypid",
        rows: Rows::Few,
        filter: "true",
        columns: "rngtypid, rngsubtype, rngsubdiff::oid, {14:rngmultitypid}",
        add: |catalog, row| catalog.range(row.oid(0), row.oid(1), row.oid(3), row.oid(2)),
    },
    Source {
        table: "pg_cast",
        key: "oid",
        rows: Rows::Few,
        filter: "castfunc <> 0",
        columns: "casttarget, castsource, castfunc",
        add: |catalog, row| catalog.implied_function([row.oid(0), row.oid(1)], row.oid(2)),
    },
    Source {
        table: "pg_operator",
        key: "oid",
        rows: Rows::Few,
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
        rows: Rows::Few,
        filter: "true",
        columns: "amoplefttype, amoprighttype, amopopr",
        add: |catalog, row| catalog.implied_operator([row.oid(0), row.oid(1)], row.oid(2)),
    },
    Source {
        table: "pg_amproc",
        key: "oid",
        rows: Rows::Few,
        filter: "true",
        columns: "amproclefttype, amprocrighttype, amproc::oid, \
            (SELECT probin IS NOT NULL FROM pg_proc p WHERE p.oid = amproc)",
        // The compiled support functions of an index are often declared volatile only because that is the default.
        add: |catalog, row| {
            if !row.is_true(3) {
                catalog.implied_function([row.oid(0), row.oid(1)], row.oid(2));
            }
        },
    },
    Source {
        table: "pg_attribute",
        key: "attrelid",
        rows: Rows::Many,
        filter: "(atttypid >= 16384 OR attidentity <> '' OR attgenerated <> '') AND attrelid NOT IN {temporary}",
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
        rows: Rows::Many,
        filter: "adbin NOT LIKE '{CONST %' AND adrelid NOT IN {temporary}",
        columns: "adrelid, adbin",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::Default, row.bytes(1)),
    },
    Source {
        table: "pg_constraint",
        key: "oid",
        rows: Rows::Many,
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
        rows: Rows::Many,
        filter: "(indexprs IS NOT NULL OR indpred IS NOT NULL) AND indrelid NOT IN {temporary}",
        columns: "indrelid, concat(indexprs, indpred)",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::Index, row.bytes(1)),
    },
    Source {
        table: "pg_statistic_ext",
        key: "oid",
        rows: Rows::Few,
        filter: "true",
        columns: "stxrelid, {14:stxexprs}",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::Index, row.bytes(1)),
    },
    Source {
        table: "pg_partitioned_table",
        key: "partrelid",
        rows: Rows::Few,
        filter: "partexprs IS NOT NULL",
        columns: "partrelid, partexprs",
        add: |catalog, row| catalog.expression(row.oid(0), Expression::PartitionKey, row.bytes(1)),
    },
    Source {
        table: "pg_inherits",
        key: "inhrelid",
        rows: Rows::Few,
        filter: "true",
        columns: "inhrelid, inhparent",
        add: |catalog, row| catalog.inheritance(row.oid(0), row.oid(1)),
    },
    Source {
        table: "pg_trigger",
        key: "oid",
        rows: Rows::Many,
        filter: "tgfoid >= 16384 OR tgqual IS NOT NULL",
        columns: "tgrelid, tgtype, tgfoid, tgqual",
        add: |catalog, row| catalog.trigger(row.oid(0), row.oid(1), row.oid(2), row.bytes(3)),
    },
    Source {
        table: "pg_event_trigger",
        key: "oid",
        rows: Rows::Few,
        filter: "evtevent <> 'login'",
        columns: "evtfoid",
        add: |catalog, row| catalog.event_trigger(row.oid(0)),
    },
    Source {
        table: "pg_rewrite",
        key: "oid",
        rows: Rows::Few,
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
        rows: Rows::Few,
        filter: "true",
        columns: "polrelid, polcmd, polqual, polwithcheck",
        add: |catalog, row| catalog.policy(row.oid(0), row.letter(1), row.bytes(2), row.bytes(3)),
    },
    Source {
        table: "pg_foreign_table",
        key: "ftrelid",
        rows: Rows::Few,
        filter: "true",
        columns: "ftrelid",
        add: |catalog, row| catalog.foreign_table(row.oid(0)),
    },
];
