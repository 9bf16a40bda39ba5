//! The statements that a snapshot cannot vouch for: those that can reach something which DDL has touched since.

use foldhash::HashSet;

use crate::sql::catalog::graph::{Graph, Node};
use crate::sql::catalog::objects::Objects;
use crate::sql::catalog::reach::Reach;
use crate::sql::change::Change;
use crate::sql::hints::{Effects, Traits};
use crate::sql::key::{Key, Use};
use crate::sql::memory::Memory;

/// A worker follows this many edges between two statements. Past that, everything is in doubt.
const MAX_STEPS: usize = 50_000;

/// Every statement that runs any code reaches one of these.
const ROOTS: [Node; 3] = [
    Node::Name(Key::UNNAMED, Use::Read),
    Node::Name(Key::EVENT_TRIGGERS, Use::Read),
    Node::Name(Key::STORED_EXPRESSIONS, Use::Read),
];

pub(in crate::sql) struct Doubt {
    nodes: HashSet<Node>,
    /// DDL has touched a relation whose name is not known, but not what reading it does.
    has_all_writes: bool,
    /// What a statement gains by reaching one of `nodes`.
    changed: Reach,
    /// What every statement gains, if DDL from elsewhere may have gone unnoticed.
    expired: Option<Reach>,
}

impl Doubt {
    /// That of a snapshot which knows nothing of its database.
    pub(super) fn total() -> Self {
        let changed = Reach::of(Effects::empty(), Traits::IN_DOUBT | Traits::AWAITS_CATALOG);
        Self { nodes: ROOTS.into_iter().collect(), has_all_writes: false, changed, expired: None }
    }

    pub(super) fn new(change: &Change, is_expired: bool, graph: &Graph, objects: &Objects) -> Self {
        let mut changed = Reach::of(Effects::empty(), change.traits_in_doubt());
        changed.extend(&Reach::of_memory(Memory { observes: change.observes().clone(), ..Memory::default() }));
        Self {
            nodes: affected(change, graph, objects).unwrap_or_else(|| ROOTS.into_iter().collect()),
            has_all_writes: change.targets().iter().any(|target| target.name == Key::ANY),
            changed,
            expired: is_expired.then(|| Reach::of(Effects::empty(), Traits::IN_DOUBT)),
        }
    }

    /// What a statement gains by reaching `node`.
    pub fn on(&self, node: Node) -> Option<&Reach> {
        match self.nodes.contains(&node) {
            true => Some(&self.changed),
            false => self.expired.as_ref().filter(|_| ROOTS.contains(&node)),
        }
    }

    /// What any statement that may write gains.
    pub fn on_writes(&self) -> Option<&Reach> {
        self.has_all_writes.then_some(&self.changed)
    }

    /// What running `node` with no statement around it gains.
    pub(super) fn on_call(&self, node: Node) -> Option<&Reach> {
        self.on(node).or(self.on_writes()).or(self.on(ROOTS[0]))
    }
}

/// All that runs what was changed, or `None` if that may be anything.
fn affected(change: &Change, graph: &Graph, objects: &Objects) -> Option<HashSet<Node>> {
    let mut pending = Vec::new();
    for &target in change.targets() {
        (target.name != Key::ANY || target.only_writes).then_some(())?;
        pending.extend(objects.nodes_of(target).take(MAX_STEPS.saturating_sub(pending.len())));
    }
    let mut nodes = HashSet::default();
    let mut steps = pending.len();
    while let Some(node) = pending.pop() {
        if nodes.insert(node) {
            let before = pending.len();
            pending.extend(graph.runners(node).take(MAX_STEPS));
            objects.implied(node, &mut pending);
            steps += pending.len() - before;
        }
        (steps < MAX_STEPS).then_some(())?;
    }
    Some(nodes)
}
