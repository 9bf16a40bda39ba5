//! What runs what, and the spread of reaches along those edges.
//!
//! Nothing is ever taken away, so rows can be added to a graph that has been spread, and it can be spread again.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::sql::catalog::lists::Lists;
use crate::sql::catalog::reach::{Clues, Reach};
use crate::sql::catalog::rows::Oid;
use crate::sql::hints::Traits;
use crate::sql::key::{Key, Use};
use crate::sql::memory::{CustomNames, Memory};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::sql) enum Node {
    /// Everything of this name.
    Name(Key, Use),
    Relation(Oid, Use),
    Function(Oid),
    /// The part of a function's body that runs after it has set custom settings.
    Tail(Oid),
    /// Having a function's code in the backend, without what a call does.
    Code(Oid),
    /// The compiled code of a built-in function.
    Symbol(Key),
    Library(Key),
    Operator(Oid),
    /// The operators and functions of an index's operator family.
    Family(Oid),
    /// Making or comparing a value of a type.
    Type(Oid),
    AnyType,
    TypeDefault(Oid),
    /// The types of a relation's columns.
    Columns(Oid),
    /// A table's partition key, with those of its ancestors.
    PartitionKey(Oid),
    /// Advancing a sequence.
    Sequence(Oid),
    /// A table's identity columns, with those of its ancestors.
    Identity(Oid),
    /// All the policies of a table.
    Policies(Oid),
    /// A function whose row in `pg_proc` cannot be read.
    Hidden,
}

/// How a function changes the reach of what it runs.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Lens {
    /// The planner may keep its result.
    pub is_immutable: bool,
    /// It has a string that may be read as money.
    pub has_amount: bool,
    /// The custom settings that exist while it runs.
    pub settled: CustomNames,
}

#[derive(Clone, Default)]
pub(super) struct Graph {
    runners: Lists<Node, Node>,
    /// Of the nodes that have any. Most share theirs with a node that they run.
    reaches: HashMap<Node, Arc<Reach>>,
    lenses: HashMap<Node, Lens>,
}

impl Graph {
    pub fn link(&mut self, runner: Node, run: Node) {
        let is_null = matches!(run, Node::Function(0) | Node::Code(0) | Node::Operator(0) | Node::Type(0));
        if !is_null {
            self.runners.push(run, runner);
        }
    }

    /// Records what `node` does by itself. Its lens must be in place.
    pub fn mark(&mut self, node: Node, reach: Reach) {
        if reach != Reach::default() {
            self.absorb(node, &Arc::new(reach));
        }
    }

    pub fn set_lens(&mut self, node: Node, lens: Lens) {
        if lens == Lens::default() {
            self.lenses.remove(&node);
        } else {
            self.lenses.insert(node, lens);
        }
    }

    pub fn runners(&self, node: Node) -> impl Iterator<Item = Node> {
        self.runners.get(node)
    }

    /// Every node that some other runs.
    pub fn run_nodes(&self) -> impl Iterator<Item = Node> {
        self.runners.keys()
    }

    pub fn reach(&self, node: Node) -> Option<&Reach> {
        self.reaches.get(&node).map(|reach| &**reach)
    }

    pub fn reaches(&self) -> impl Iterator<Item = (Node, &Arc<Reach>)> {
        self.reaches.iter().map(|(&node, reach)| (node, reach))
    }

    /// Gives each node the reach of all that it runs.
    ///
    /// `implied` names further runners of a node. It is asked only about nodes that have a reach, which few tables do.
    pub fn spread(&mut self, implied: impl Fn(Node, &mut Vec<Node>)) {
        let mut queue: VecDeque<Node> = self.reaches.keys().copied().collect();
        let mut queued: foldhash::HashSet<Node> = queue.iter().copied().collect();
        let mut runners = Vec::new();
        while let Some(node) = queue.pop_front() {
            queued.remove(&node);
            let reach = Arc::clone(&self.reaches[&node]);
            let mut early = None;
            runners.extend(self.runners.get(node));
            implied(node, &mut runners);
            for runner in runners.drain(..) {
                // Any runner but the name by which a client calls it may go on after the reset.
                let goes_on =
                    reach.traits.contains(Traits::RESETS_INSIDE) && !matches!(runner, Node::Name(_, Use::Call));
                let passed =
                    if goes_on { early.get_or_insert_with(|| with(&reach, Traits::RESETS_EARLY)) } else { &reach };
                if self.absorb(runner, passed) && queued.insert(runner) {
                    queue.push_back(runner);
                }
            }
        }
    }

    /// Returns whether anything was new.
    fn absorb(&mut self, node: Node, reach: &Arc<Reach>) -> bool {
        let seen = matches!(node, Node::Function(_) | Node::Tail(_)).then(|| self.lenses.get(&node));
        let seen = seen.flatten().map(|lens| lens.apply(reach));
        let reach = seen.as_ref().unwrap_or(reach);
        match self.reaches.get_mut(&node) {
            Some(own) if Arc::ptr_eq(own, reach) || own.includes(reach) => return false,
            Some(own) if !reach.includes(own) => Arc::make_mut(own).extend(reach),
            _ => _ = self.reaches.insert(node, Arc::clone(reach)),
        }
        true
    }
}

impl Lens {
    fn apply(&self, reach: &Arc<Reach>) -> Arc<Reach> {
        let mut traits = Traits::empty();
        traits.set(Traits::PLANS_KEEP_SETTINGS, self.is_immutable && reach.clues.contains(Clues::READS_SESSION));
        traits.set(Traits::PLANS_KEEP_CONTEXT, self.has_amount && reach.clues.contains(Clues::USES_MONEY));
        let mut seen = with(reach, traits);
        if let Some(memory) = reach.memory.as_ref().filter(|_| !self.settled.is_empty()) {
            let rest = Memory::after_setting(memory, &self.settled).into_owned();
            Arc::make_mut(&mut seen).memory = Some(rest).filter(|rest| **rest != Memory::default());
        }
        seen
    }
}

fn with(reach: &Arc<Reach>, traits: Traits) -> Arc<Reach> {
    let mut reach = Arc::clone(reach);
    if !reach.traits.contains(traits) {
        Arc::make_mut(&mut reach).traits |= traits;
    }
    reach
}
