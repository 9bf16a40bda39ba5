//! Reads `pg_node_tree`, the form in which Postgres stores expressions and queries (src/backend/nodes/outfuncs.c).
//!
//! Having the server print them as SQL would be slower, and would wait for the locks that a migration holds.

use memchr::{memchr, memchr_iter, memmem};

use crate::sql::catalog::builder::{Builder, FIRST_USER_OID, Oid};
use crate::sql::catalog::graph::Node;
use crate::sql::hints::{Effects, NewValue, Operand};
use crate::sql::key::Use;
use crate::sql::scan::{SetConfig, examine};

pub(super) const SET_CONFIG: Oid = 2078;
const CURRENT_SETTING: [Oid; 2] = [2077, 3294];
const ROW_SHARE_LOCK: u32 = 2;
const ROW_EXCLUSIVE_LOCK: u32 = 3;

impl Builder {
    /// Records that each of `runners` evaluates `tree`. Returns the relations that the tree names.
    pub(super) fn tree(&mut self, runners: &[Node], tree: &[u8]) -> Vec<Oid> {
        let (mut run, mut relations, mut written, mut writes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut relation = 0;
        for (field, value, rest) in numeric_fields(tree) {
            match field {
                b"funcid" if value == SET_CONFIG => {
                    let builtins = self.builtins.clone();
                    let findings = examine(&builtins, |findings| findings.set_config(set_config(rest), false));
                    runners.iter().for_each(|&runner| self.record(runner, &findings));
                }
                b"funcid" | b"opfuncid" | b"aggfnoid" | b"winfnoid" => run.push(Node::Function(value)),
                b"opno" if value >= FIRST_USER_OID => run.push(Node::Operator(value)),
                b"relid" => {
                    relation = value;
                    relations.push(value);
                }
                b"rellockmode" if value == ROW_EXCLUSIVE_LOCK => written.push(relation),
                b"rellockmode" if value == ROW_SHARE_LOCK => {
                    runners.iter().for_each(|&runner| self.graph.mark(runner, Effects::IMPURE));
                }
                b"commandType" => writes.extend_from_slice(match value {
                    1 => &[],
                    2 => &[Use::Update],
                    3 => Use::INSERT,
                    4 => &[Use::Delete],
                    _ => Use::MERGE,
                }),
                // Fields of ON CONFLICT and of the keyword DEFAULT.
                b"exclRelIndex" if value != 0 => writes.push(Use::Update),
                b"typeId" => writes.push(Use::Defaults),
                _ if value >= FIRST_USER_OID && (field.ends_with(b"type") || field.ends_with(b"typeid")) => {
                    run.push(Node::Type(value));
                }
                _ => {}
            }
        }
        relations.sort_unstable();
        relations.dedup();
        writes.sort_unstable_by_key(|&how| how as u8);
        writes.dedup();
        run.extend(relations.iter().map(|&oid| Node::Relation(oid, Use::Read)));
        run.extend(written.iter().flat_map(|&oid| writes.iter().map(move |&how| Node::Relation(oid, how))));
        for &runner in runners {
            run.iter().for_each(|&node| self.graph.link(runner, node));
        }
        relations
    }
}

/// Whether it calls `current_setting`, or has a keyword such as `CURRENT_USER`.
pub(super) fn reads_session(tree: &[u8]) -> bool {
    /// In `SQLValueFunctionOp`, the names follow the dates and times.
    const FIRST_NAME: u32 = 9;
    numeric_fields(tree).any(|(field, value, _)| match field {
        b"funcid" => CURRENT_SETTING.contains(&value),
        b"op" => value >= FIRST_NAME,
        _ => false,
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
    let mut arguments = children(memmem::find(rest, b":args (").map_or(&[], |at| &rest[at..])).map(constant);
    let (name, value, local) = (arguments.next().flatten(), arguments.next().flatten(), arguments.next().flatten());
    SetConfig {
        // A text value starts with its length, in four bytes.
        name: name.and_then(|bytes| Some(Operand::Value(bytes.get(4..)?.into()))),
        value: value.map_or(NewValue::Computed, |bytes| if bytes.is_empty() { NewValue::Null } else { NewValue::Text }),
        local: local.map(|bytes| Operand::Value(bytes.iter().any(|&byte| byte != 0))),
    }
}

/// The outermost `{...}` of `text`, one by one.
fn children(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let start = memchr(b'{', text)?;
        let (mut end, mut depth) = (start + 1, 1);
        while depth > 0 {
            match text.get(end)? {
                b'\\' => end += 1,
                b'{' => depth += 1,
                b'}' => depth -= 1,
                _ => {}
            }
            end += 1;
        }
        let child = &text[start..end];
        text = &text[end..];
        Some(child)
    })
}

/// The bytes of a constant: none for a null.
fn constant(node: &[u8]) -> Option<Vec<u8>> {
    let fields = str::from_utf8(node.strip_prefix(b"{CONST ")?).ok()?;
    let Some((_, bytes)) = fields.split_once('[') else { return Some(Vec::new()) };
    // Whether they are signed depends on the server's platform.
    bytes.split_once(']')?.0.split_ascii_whitespace().map(|byte| Some(byte.parse::<i16>().ok()? as u8)).collect()
}
