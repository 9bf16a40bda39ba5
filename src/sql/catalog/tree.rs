//! Reads `pg_node_tree`, the form in which Postgres stores expressions and queries (src/backend/nodes/outfuncs.c).
//!
//! Having the server print them as SQL would be slower, and would wait for the locks that a migration holds.

use memchr::{memchr_iter, memmem};

use crate::sql::catalog::graph::Node;
use crate::sql::catalog::reach::Clues;
use crate::sql::catalog::rows::{FIRST_USER_OID, Oid};
use crate::sql::hints::{Effects, NewValue, Operand, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::scan::{self, Findings, SetConfig};

pub(super) const SET_CONFIG: Oid = 2078;
pub(super) const MONEY: Oid = 790;
const CURRENT_SETTING: Oid = 2077;
const CURRENT_SETTING_IF_ANY: Oid = 3294;
const NEXTVAL: Oid = 1574;
const TEXT_CONCATENATION: &[u8] = b"{OPEXPR :opno 654 ";
/// The last is the name in Postgres 14 of the one before.
const FALLBACKS: [&[u8]; 3] = [b"{NULLIFEXPR ", b"{COALESCEEXPR ", b"{COALESCE "];
/// A chain of `||` is followed to its start if it is no longer than this.
const MAX_OPERANDS: usize = 8;
const ROW_SHARE_LOCK: u32 = 2;
const ROW_EXCLUSIVE_LOCK: u32 = 3;
/// In `SQLValueFunctionOp`, `CURRENT_ROLE` and the other names follow the dates and times.
const FIRST_NAME_OP: u32 = 9;

/// Notes all that evaluating `tree` runs. Returns the relations that the tree names.
pub(super) fn read(found: &mut Findings<'_>, tree: &[u8]) -> Vec<Oid> {
    let (mut relations, mut written, mut writes) = (Vec::new(), Vec::new(), Vec::new());
    let mut relation = 0;
    for (field, value, rest) in numeric_fields(tree) {
        match (field, value) {
            (b"funcid", SET_CONFIG) => scan::set_config(found, set_config(rest), scan::Caller::Code),
            (b"funcid", CURRENT_SETTING | CURRENT_SETTING_IF_ANY) => {
                current_setting(found, tree, tree.len() - rest.len())
            }
            (b"funcid", NEXTVAL) => nextval(found, rest),
            (b"funcid" | b"opfuncid" | b"aggfnoid" | b"winfnoid", _) => found.link(Node::Function(value)),
            (b"opno", FIRST_USER_OID..) => found.link(Node::Operator(value)),
            (b"op", FIRST_NAME_OP..) => found.clue(Clues::READS_SESSION),
            (b"relid", _) => {
                relation = value;
                relations.push(value);
            }
            (b"rellockmode", ROW_EXCLUSIVE_LOCK) => written.push(relation),
            (b"rellockmode", ROW_SHARE_LOCK) => found.raise(Effects::IMPURE),
            (b"commandType", _) => writes.extend_from_slice(match value {
                1 => &[],
                2 => &[Use::Update],
                3 => Use::INSERT,
                4 => &[Use::Delete],
                _ => Use::MERGE,
            }),
            // Fields of ON CONFLICT and of the keyword DEFAULT.
            (b"exclRelIndex", 1..) => writes.push(Use::Update),
            (b"typeId", _) => writes.push(Use::Defaults),
            _ => {}
        }
        if TYPE_FIELDS.iter().any(|ending| ends_with(field, ending)) {
            use_type(found, value);
        }
    }
    type_lists(tree).for_each(|oid| use_type(found, oid));
    relations.sort_unstable();
    relations.dedup();
    writes.sort_unstable_by_key(|&how| how as u8);
    writes.dedup();
    relations.iter().for_each(|&oid| found.link(Node::Relation(oid, Use::Read)));
    written.iter().for_each(|&oid| writes.iter().for_each(|&how| found.link(Node::Relation(oid, how))));
    relations
}

/// Code makes or compares values of a type.
pub(super) fn use_type(found: &mut Findings<'_>, oid: Oid) {
    match oid {
        MONEY => found.clue(Clues::USES_MONEY),
        FIRST_USER_OID.. => found.link(Node::Type(oid)),
        _ => {}
    }
}

/// The endings of the fields that hold a type, such as `resulttype`, `array_typeid`, and `typid` of `RETURNING`.
const TYPE_FIELDS: [&str; 3] = ["type", "typeid", "typid"];

fn ends_with(field: &[u8], ending: &str) -> bool {
    field.len().checked_sub(ending.len()).is_some_and(|at| field[at..].eq_ignore_ascii_case(ending.as_bytes()))
}

/// The types in each `:coltypes (o 23 25)` and the like, such as the columns of `XMLTABLE` and `JSON_TABLE`.
fn type_lists(tree: &[u8]) -> impl Iterator<Item = Oid> {
    const START: &[u8] = b"ypes (o ";
    memmem::find_iter(tree, START).flat_map(move |at| {
        let list = tree[at + START.len()..].split(|&byte| byte == b')').next().unwrap_or_default();
        list.split(|&byte| byte == b' ').filter_map(|digits| str::from_utf8(digits).ok()?.parse().ok())
    })
}

/// Each `:name 123` of a tree, with the text after it. Blanks inside names are escaped, so none can pass for one.
fn numeric_fields(tree: &[u8]) -> impl Iterator<Item = (&[u8], u32, &[u8])> {
    memchr_iter(b':', tree).filter_map(|colon| {
        let rest = &tree[colon + 1..];
        let name_len = rest.iter().position(|&byte| !byte.is_ascii_alphabetic() && byte != b'_')?;
        let value = rest[name_len..].strip_prefix(b" ")?;
        let digits = value.iter().take_while(|byte| byte.is_ascii_digit()).count();
        Some((&rest[..name_len], str::from_utf8(&value[..digits]).ok()?.parse().ok()?, &value[digits..]))
    })
}

/// Reads the call whose `:funcid` ends where `rest` starts.
fn set_config(rest: &[u8]) -> SetConfig {
    let mut arguments = arguments(rest);
    let name = arguments.next().and_then(setting_name).map(Operand::Value);
    let (value, local) = (arguments.next().and_then(constant), arguments.next().and_then(constant));
    SetConfig {
        name,
        value: value.map_or(NewValue::Computed, |bytes| if bytes.is_empty() { NewValue::Null } else { NewValue::Text }),
        local: local.map(|bytes| Operand::Value(is_true(&bytes))),
    }
}

/// Reads the call whose `:funcid` ends at `end`.
fn current_setting(found: &mut Findings<'_>, tree: &[u8], end: usize) {
    let mut own = arguments(&tree[end..]);
    let name = own.next().and_then(setting_name);
    let is_missing_ok = own.next().and_then(constant).is_some_and(|bytes| is_true(&bytes));
    let mut openings = memchr::memrchr_iter(b'{', &tree[..end]);
    let falls_back_to_empty = openings.next().zip(openings.next()).is_some_and(|(call, outer)| {
        // Only of a first argument is the node that opens just before it the one around it.
        let outer = &tree[outer..call];
        let is_fallback = FALLBACKS.iter().any(|node| outer.starts_with(node));
        let mut others = nodes(&tree[call..]).skip(1);
        is_fallback && others.next().and_then(text).is_some_and(|text| text.is_empty()) && others.next().is_none()
    });
    scan::read_setting(found, name.as_deref().map(Operand::Value), !(is_missing_ok && falls_back_to_empty));
    if name.is_none() {
        found.note(Traits::READS_TIMERS);
    }
}

/// Reads the call whose `:funcid` ends where `rest` starts.
fn nextval(found: &mut Findings<'_>, rest: &[u8]) {
    found.raise(Effects::NEXTVAL | Effects::IMPURE);
    // The OID is in the server's byte order, padded to the size of a pointer.
    match arguments(rest).next().and_then(constant).as_deref() {
        Some(&[a, b, c, d, 0, 0, 0, 0]) => found.link(Node::Sequence(Oid::from_le_bytes([a, b, c, d]))),
        _ => found.touch(Key::ANY.sequence(), Use::Read),
    }
}

/// As [`scan::partial_name`] gives it for `'app.' || x`.
fn setting_name(mut node: &[u8]) -> Option<Box<[u8]>> {
    if let Some(name) = text(node) {
        return Some(name.into());
    }
    for _ in 0..MAX_OPERANDS {
        node = arguments(node.strip_prefix(TEXT_CONCATENATION)?).next()?;
        if let Some(start) = text(node) {
            return scan::partial_name(&start);
        }
    }
    None
}

/// Of the node that `rest` is in, up to its `:args`.
fn arguments(rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    const START: &[u8] = b":args (";
    nodes(memmem::find(rest, START).map_or(&[], |at| &rest[at + START.len()..]))
}

/// Each `{...}` from the start of `text` to the end of its list.
fn nodes(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        text = text.trim_ascii_start();
        text.starts_with(b"{").then_some(())?;
        let (mut end, mut depth) = (1, 1);
        while depth > 0 {
            match text.get(end)? {
                b'\\' => end += 1,
                b'{' => depth += 1,
                b'}' => depth -= 1,
                _ => {}
            }
            end += 1;
        }
        let node;
        (node, text) = text.split_at(end);
        Some(node)
    })
}

fn is_true(bytes: &[u8]) -> bool {
    bytes.iter().any(|&byte| byte != 0)
}

/// The value of a constant of type `text` or `varchar`, which starts with its length in four bytes.
fn text(node: &[u8]) -> Option<Vec<u8>> {
    let node = node.strip_prefix(b"{RELABELTYPE :arg ").map_or(Some(node), |inner| nodes(inner).next())?;
    Some(constant(node)?.get(4..)?.to_vec())
}

/// The bytes of a constant: none for a null.
fn constant(node: &[u8]) -> Option<Vec<u8>> {
    let fields = str::from_utf8(node.strip_prefix(b"{CONST ")?).ok()?;
    let Some((_, bytes)) = fields.split_once('[') else { return Some(Vec::new()) };
    // Whether they are signed depends on the server's platform.
    bytes.split_once(']')?.0.split_ascii_whitespace().map(|byte| Some(byte.parse::<i16>().ok()? as u8)).collect()
}
