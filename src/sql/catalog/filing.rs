//! The last step of a load: reaches spread through the graph, clues become traits, and all is filed by name.

use std::sync::Arc;

use foldhash::HashMap;

use crate::sql::catalog::functions::defining;
use crate::sql::catalog::graph::{Graph, Node};
use crate::sql::catalog::names::{Names, ReachId, Slot};
use crate::sql::catalog::objects::Objects;
use crate::sql::catalog::reach::{Clues, Reach};
use crate::sql::catalog::rows::FIRST_USER_OID;
use crate::sql::hints::{Effects, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::memory::{CustomNames, Memory};

/// Takes each of the user's functions for dynamic SQL that may set any custom setting which an expression reads.
pub(super) fn suspect_hidden_functions(graph: &mut Graph, read: &CustomNames) {
    let hidden: Vec<Node> = graph.run_nodes().filter(|node| matches!(node, Node::Function(FIRST_USER_OID..))).collect();
    hidden.into_iter().for_each(|function| graph.link(function, Node::Hidden));
    graph.link(Node::Name(Key::ANY, Use::Call), Node::Hidden);
    graph.link(Node::Hidden, Node::Name(Key::NAMED_SETTINGS, Use::Read));
    let mut reach = Reach::of(Effects::DYNAMIC, Traits::RUNS_FOREIGN_CODE | Traits::PLANS | Traits::PLANS_KEEP_CONTEXT);
    if !read.names.is_empty() {
        reach.extend(&Reach { effects: Effects::SET, settings: read.names.clone(), ..defining(&read.names) });
    }
    graph.mark(Node::Hidden, reach);
}

/// Returns the custom settings that anything observes.
pub(super) fn file(graph: &mut Graph, objects: &Objects, names: &mut Names) -> CustomNames {
    graph.spread(|node, runners| objects.implied(node, runners));
    let keys_by_pid = keys_by_pid(graph, objects);
    widen_writes(graph);
    let is_own = |node| matches!(node, Node::Function(FIRST_USER_OID..) | Node::Name(Key::ANY | Key::UNNAMED, _));
    let has_custom_setters = graph.reaches().any(|(node, reach)| is_own(node) && reach.sets_custom());
    names.clear_reaches(has_custom_setters);

    let mut filer = Filer { keys_by_pid, has_custom_setters, ..Filer::default() };
    let mut observed = CustomNames::default();
    for (node, reach) in graph.reaches() {
        let slot = match node {
            Node::Name(key, how) => Slot::Name(key, how),
            Node::Function(oid) => Slot::Function(oid),
            Node::Type(oid) => Slot::Type(oid),
            _ => continue,
        };
        let id = filer.id(reach, matches!(node, Node::Name(_, Use::Call) | Node::Function(_)), names);
        if id != 0 {
            names.file(slot, id);
        }
        let is_stored = is_own(node) || matches!(node, Node::Type(_));
        reach.memory.iter().filter(|_| is_stored).for_each(|memory| observed.extend(&memory.observes));
    }
    let unknown = || Reach::of(Effects::UNKNOWN | Effects::IMPURE, Traits::IN_DOUBT | Traits::AWAITS_CATALOG);
    names.set_unknown_call(graph.reach(Node::Hidden).map_or_else(unknown, |hidden| filer.finished(hidden, true)));
    observed
}

/// Gives a write the memory of the uses that always come with it, so that a statement can share it and merge nothing.
fn widen_writes(graph: &mut Graph) {
    let mut marks = Vec::new();
    for (node, _) in graph.reaches().filter(|(_, reach)| reach.memory.is_some()) {
        let (key, others): (_, &[Use]) = match node {
            Node::Name(key, Use::Insert) => (key, &[Use::Read, Use::Defaults]),
            Node::Name(key, Use::Update | Use::Delete) => (key, &[Use::Read]),
            _ => continue,
        };
        let memories = others.iter().filter_map(|&how| graph.reach(Node::Name(key, how))?.memory.clone());
        marks.extend(memories.map(|memory| (node, Reach { memory: Some(memory), ..Reach::default() })));
    }
    marks.into_iter().for_each(|(node, reach)| graph.mark(node, reach));
}

/// Whether a policy or a view finds the rows of a user's table by `pg_backend_pid()`.
fn keys_by_pid(graph: &mut Graph, objects: &Objects) -> bool {
    let clues = |graph: &Graph, node| graph.reach(node).map_or(Clues::empty(), |reach| reach.clues);
    let policies = graph.reaches().map(|(node, _)| node).filter(|node| matches!(node, Node::Policies(_)));
    let views = objects.relations(b"v").map(|oid| Node::Relation(oid, Use::Read));
    let callers: Vec<Node> =
        policies.chain(views).filter(|&node| clues(graph, node).contains(Clues::CALLS_PID)).collect();
    if callers.is_empty() {
        return false;
    }
    for oid in objects.relations(b"rpmf") {
        graph.mark(Node::Relation(oid, Use::Read), Reach::of_clues(Clues::READS_TABLE));
    }
    graph.spread(|node, runners| objects.implied(node, runners));
    callers.into_iter().any(|node| {
        // A policy may compare its own table's column, unless it only looks up its backend in the statistics.
        let compares_own_row = matches!(node, Node::Policies(_)) && !clues(graph, node).contains(Clues::READS_ACTIVITY);
        compares_own_row || clues(graph, node).contains(Clues::READS_TABLE)
    })
}

/// Gives equal reaches one id, and equal memories one allocation.
#[derive(Default)]
struct Filer {
    keys_by_pid: bool,
    has_custom_setters: bool,
    by_address: HashMap<(*const Reach, bool), ReachId>,
    by_value: HashMap<Reach, ReachId>,
    memories: foldhash::HashSet<Arc<Memory>>,
}

impl Filer {
    fn id(&mut self, reach: &Arc<Reach>, is_call: bool, names: &mut Names) -> ReachId {
        let address = (Arc::as_ptr(reach), is_call);
        if let Some(&id) = self.by_address.get(&address) {
            return id;
        }
        let reach = self.finished(reach, is_call);
        let id = match reach == Reach::default() {
            true => 0,
            false => *self.by_value.entry(reach).or_insert_with_key(|reach| names.add_reach(reach.clone())),
        };
        self.by_address.insert(address, id);
        id
    }

    fn finished(&mut self, reach: &Reach, is_call: bool) -> Reach {
        let mut reach = reach.clone();
        let clues = std::mem::take(&mut reach.clues);
        let conclusions = [
            (Clues::CALLS_PID, self.keys_by_pid, Traits::KEYS_BY_PID),
            (Clues::DEFINES_CODE, self.has_custom_setters, Traits::DEFINES_SETTER),
            // The helpers of policies and triggers compute the names of custom settings, and not those of timeouts.
            (Clues::COMPUTES_NAME, is_call, Traits::READS_TIMERS),
        ];
        for (_, _, traits) in conclusions.into_iter().filter(|&(clue, holds, _)| holds && clues.contains(clue)) {
            reach.traits |= traits;
        }
        if let Some(memory) = &mut reach.memory {
            match self.memories.get(memory) {
                Some(known) => *memory = Arc::clone(known),
                None => _ = self.memories.insert(Arc::clone(memory)),
            }
        }
        reach
    }
}
