//! Turns the graph of who waits for whom into trees, in which every session appears once.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::{iter, mem};

use super::party::Party;

/// One session's wait.
pub struct Edge {
    pub waiter: Party,
    pub awaited: String,
    /// The pids of those that hold the lock, and of those ahead in its queue.
    pub blocked_by: Vec<i32>,
}

pub struct Blocker {
    pub party: Party,
    /// `None` for one that waits for nothing itself.
    pub awaited: Option<String>,
    pub blocked: Vec<Blocker>,
}

impl Blocker {
    /// This one, and all that wait behind it.
    pub fn sessions(&self) -> impl Iterator<Item = &Self> {
        let mut rest = vec![self];
        iter::from_fn(move || rest.pop().inspect(|next| rest.extend(&next.blocked)))
    }

    /// How many sessions wait in this tree.
    pub fn blocked_count(&self) -> usize {
        self.sessions().filter(|session| session.awaited.is_some()).count()
    }
}

/// Each waiter hangs as near to a root as it can: a queue for one lock is a flat list under its holder.
pub fn forest(edges: Vec<Edge>, party: impl Fn(i32) -> Party) -> Vec<Blocker> {
    let mut behind: HashMap<i32, Vec<usize>> = HashMap::new();
    for (index, edge) in edges.iter().enumerate() {
        edge.blocked_by.iter().for_each(|&pid| behind.entry(pid).or_default().push(index));
    }
    let waiting: BTreeSet<_> = edges.iter().filter_map(|edge| edge.waiter.pid).collect();
    let holders: BTreeSet<_> = behind.keys().filter(|pid| !waiting.contains(pid)).copied().collect();

    let waiter_count = edges.len();
    let waiters = edges.into_iter().map(|edge| (edge.waiter, Some(edge.awaited)));
    let all = waiters.chain(holders.into_iter().map(|pid| (party(pid), None)));
    let mut nodes: Vec<_> = all.map(|(party, awaited)| Some(Blocker { party, awaited, blocked: Vec::new() })).collect();

    // Breadth first from the holders, then from whoever is left: those in a deadlock, or whose blocker has just gone.
    let (mut order, mut is_placed) = (Vec::new(), vec![false; nodes.len()]);
    let starts = iter::once(waiter_count..nodes.len()).chain((0..waiter_count).map(|index| index..index + 1));
    for roots in starts {
        let mut queue: VecDeque<_> = roots.map(|index| (index, None)).collect();
        while let Some((index, parent)) = queue.pop_front() {
            if !mem::replace(&mut is_placed[index], true) {
                order.push((index, parent));
                let next = nodes[index].as_ref().and_then(|node| behind.get(&node.party.pid?));
                queue.extend(next.into_iter().flatten().map(|&waiter| (waiter, Some(index))));
            }
        }
    }

    let mut roots = Vec::new();
    for (index, parent) in order.into_iter().rev() {
        let Some(mut node) = nodes[index].take() else { continue };
        node.blocked.reverse();
        match parent.and_then(|parent| nodes[parent].as_mut()) {
            Some(parent) => parent.blocked.push(node),
            None if node.blocked_count() > 0 => roots.push(node),
            None => {}
        }
    }
    roots.reverse();
    roots
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawn(waits: &[(i32, &[i32])]) -> String {
        fn draw(trees: &[Blocker]) -> String {
            let tree =
                |tree: &Blocker| format!("{}({})", tree.party.pid.unwrap(), draw(&tree.blocked)).replace("()", "");
            trees.iter().map(tree).collect::<Vec<_>>().join(" ")
        }
        let party = |pid| Party::of_session(pid, None);
        let edge =
            |(pid, by): &(i32, &[i32])| Edge { waiter: party(*pid), awaited: String::new(), blocked_by: by.to_vec() };
        draw(&forest(waits.iter().map(edge).collect(), party))
    }

    #[test]
    fn every_waiter_appears_once() {
        assert_eq!(drawn(&[(2, &[1]), (3, &[1, 2]), (4, &[1, 2, 3])]), "1(2 3 4)");
        assert_eq!(drawn(&[(3, &[2]), (2, &[1]), (4, &[2]), (6, &[5])]), "1(2(3 4)) 5(6)");
        assert_eq!(drawn(&[(3, &[1, 2])]), "1(3)");
        assert_eq!(drawn(&[(1, &[2]), (2, &[1]), (3, &[])]), "1(2) 3");
    }
}
