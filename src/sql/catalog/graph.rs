//! What runs what, and the spread of effects along those edges.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::sql::catalog::Reach;
use crate::sql::catalog::builder::Oid;
use crate::sql::hints::Effects;
use crate::sql::key::{Key, Use};

/// Code that may set more settings than this counts as computing their names.
const MAX_SETTINGS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Node {
    /// Everything of this name.
    Name(Key, Use),
    Relation(Oid, Use),
    Function(Oid),
    /// The compiled code of a built-in function.
    Symbol(Key),
    Operator(Oid),
    /// Making or comparing a value of a type.
    Type(Oid),
    AnyType,
    TypeDefault(Oid),
    /// The types of a relation's columns.
    Columns(Oid),
    /// A table's partition key, with those of its ancestors.
    PartitionKey(Oid),
    /// The user's functions whose results the planner may keep.
    Immutable,
    /// Reading a setting or the role.
    Session,
}

#[derive(Default)]
pub(super) struct Graph {
    places: HashMap<Node, u32>,
    vertices: Vec<Vertex>,
}

struct Vertex {
    node: Node,
    reach: Reach,
    runners: Vec<u32>,
    is_queued: bool,
}

impl Graph {
    pub fn link(&mut self, runner: Node, run: Node) {
        let (runner, run) = (self.place(runner), self.place(run));
        let runners = &mut self.vertices[run].runners;
        if runners.last() != Some(&(runner as u32)) {
            runners.push(runner as u32);
        }
    }

    /// Records what `node` does by itself.
    pub fn mark(&mut self, node: Node, effects: Effects) {
        if !effects.is_empty() {
            let place = self.place(node);
            self.vertices[place].reach.effects |= effects;
        }
    }

    /// Records the settings that `node` names.
    pub fn mark_settings(&mut self, node: Node, own: &Reach) {
        let place = self.place(node);
        self.vertices[place].reach.absorb(own);
        if !own.settings.is_empty() {
            let place = self.place(Node::Name(Key::NAMED_SETTINGS, Use::Read));
            let effects = own.effects & (Effects::SET | Effects::GUARDED);
            self.vertices[place].reach.absorb(&Reach { effects, settings: own.settings.clone(), resets: Vec::new() });
        }
    }

    /// Whether links lead from `runner` to `run`.
    pub fn leads(&mut self, runner: Node, run: Node) -> bool {
        let (runner, mut pending) = (self.place(runner), vec![self.place(run)]);
        let mut is_seen = vec![false; self.vertices.len()];
        while let Some(place) = pending.pop() {
            let runners = self.vertices[place].runners.iter().map(|&runner| runner as usize);
            pending.extend(runners.filter(|&runner| !std::mem::replace(&mut is_seen[runner], true)));
        }
        is_seen[runner]
    }

    /// Gives each node the effects of all that it can reach, and returns those that have any.
    ///
    /// `implied` names further runners of a node. It is asked only about nodes with effects, which few tables have.
    pub fn spread(mut self, implied: impl Fn(Node, &mut Vec<Node>)) -> impl Iterator<Item = (Node, Reach)> {
        let mut queue: VecDeque<usize> = (0..self.vertices.len()).collect();
        self.vertices.iter_mut().for_each(|vertex| vertex.is_queued = true);
        let (mut nodes, mut runners) = (Vec::new(), Vec::new());
        while let Some(place) = queue.pop_front() {
            let vertex = &mut self.vertices[place];
            vertex.is_queued = false;
            if vertex.reach.effects.is_empty() {
                continue;
            }
            let reach = vertex.reach.clone();
            runners.extend(vertex.runners.iter().map(|&runner| runner as usize));
            implied(vertex.node, &mut nodes);
            runners.extend(nodes.drain(..).map(|node| self.place(node)));
            for place in runners.drain(..) {
                let runner = &mut self.vertices[place];
                if runner.reach.absorb(&reach) && !runner.is_queued {
                    runner.is_queued = true;
                    queue.push_back(place);
                }
            }
        }
        let affected = self.vertices.into_iter().filter(|vertex| !vertex.reach.effects.is_empty());
        affected.map(|vertex| (vertex.node, vertex.reach))
    }

    fn place(&mut self, node: Node) -> usize {
        *self.places.entry(node).or_insert_with(|| {
            self.vertices.push(Vertex { node, reach: Reach::default(), runners: Vec::new(), is_queued: false });
            self.vertices.len() as u32 - 1
        }) as usize
    }
}

impl Reach {
    /// Returns whether anything was new.
    fn absorb(&mut self, other: &Self) -> bool {
        let before = (self.effects, self.settings.len(), self.resets.len());
        self.effects |= other.effects;
        for (names, more) in [(&mut self.settings, &other.settings), (&mut self.resets, &other.resets)] {
            for name in more {
                match names.binary_search(name) {
                    Ok(_) => {}
                    Err(_) if names.len() == MAX_SETTINGS => self.effects |= Effects::SET_COMPUTED,
                    Err(at) => names.insert(at, name.clone()),
                }
            }
        }
        before != (self.effects, self.settings.len(), self.resets.len())
    }
}
