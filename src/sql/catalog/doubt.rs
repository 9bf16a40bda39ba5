//! The statements that a snapshot cannot vouch for: those that can reach something which DDL has touched since.

use foldhash::HashSet;

use crate::sql::catalog::graph::{Graph, Node};
use crate::sql::catalog::objects::Objects;
use crate::sql::change::Change;
use crate::sql::hints::Traits;
use crate::sql::key::{Key, Use};

/// A worker follows this many edges between two statements. Past that, everything is in doubt.
const MAX_STEPS: usize = 50_000;

/// Every statement that runs any code reaches one of these.
const ROOTS: [Node; 3] = [
    Node::Name(Key::UNNAMED, Use::Read),
    Node::Name(Key::EVENT_TRIGGERS, Use::Read),
    Node::Name(Key::STORED_EXPRESSIONS, Use::Read),
];

const AWAITED: Traits = Traits::IN_DOUBT.union(Traits::AWAITS_CATALOG);

pub(in crate::sql) struct Doubt {
    nodes: HashSet<Node>,
    /// DDL has touched a relation whose name is not known, but not what reading it does.
    has_all_writes: bool,
    /// The traits of a statement that reaches one of `nodes`.
    level: Traits,
    /// DDL from elsewhere may have gone unnoticed.
    is_expired: bool,
}

impl Doubt {
    /// That of a snapshot which knows nothing of its database.
    pub(super) fn total() -> Self {
        Self { nodes: ROOTS.into_iter().collect(), has_all_writes: false, level: AWAITED, is_expired: true }
    }

    pub(super) fn new(change: &Change, is_expired: bool, graph: &Graph, objects: &Objects) -> Self {
        let level = if change.defines_setter() { AWAITED } else { Traits::IN_DOUBT };
        let has_all_writes = change.targets().iter().any(|target| target.name == Key::ANY);
        let nodes = affected(change, graph, objects).unwrap_or_else(|| ROOTS.into_iter().collect());
        Self { nodes, has_all_writes, level, is_expired }
    }

    /// The traits of a statement that reaches `node`.
    pub fn on(&self, node: Node) -> Traits {
        if self.nodes.contains(&node) {
            self.level
        } else if self.is_expired && ROOTS.contains(&node) {
            Traits::IN_DOUBT
        } else {
            Traits::empty()
        }
    }

    /// The traits of any statement that may write.
    pub fn on_writes(&self) -> Traits {
        if self.has_all_writes { self.level } else { Traits::empty() }
    }

    /// The traits of running `node` with no statement around it.
    pub(super) fn on_call(&self, node: Node) -> Traits {
        self.on(node) | self.on(ROOTS[0]) | self.on_writes()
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
