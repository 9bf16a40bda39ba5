//! What statements have cost, summed over the workers.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use super::Shared;
use super::worker::Message;
use crate::session::{Entry, Label, Pins, Tally};

/// How many entries are read before the thread's other tasks have a turn.
const ENTRIES_PER_TURN: usize = 64;

/// What is summed in one row, within each pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    ApplicationAndStatement,
    Application,
    Statement,
}

#[derive(Default)]
pub struct Cost {
    /// The costliest of those that are summed. `None` stands for all that have made way in a full table.
    pub label: Option<Arc<Label>>,
    pub tally: Tally,
    pub pins: Pins,
    /// The costliest first.
    pub applications: Vec<String>,
}

/// The most time first.
pub async fn read(shared: &Shared, grouping: Grouping) -> Vec<Cost> {
    let (mut entries, mut evicted) = (Vec::new(), Cost::default());
    for (part, tally) in shared.ask(Message::Queries).await {
        entries.extend(part.into_iter().filter(|it| it.tally.calls > 0 || !it.tally.total().is_zero()));
        evicted.tally.merge(&tally);
    }
    // The first look at a statement takes out its literals.
    for turn in entries.chunks(ENTRIES_PER_TURN) {
        turn.iter().for_each(|entry| _ = entry.label.group());
        tokio::task::yield_now().await;
    }
    // In two steps, so that a sum is named after its costliest statement and not its costliest entry.
    let mut costs = sum(sum(entries.into_iter().map(Cost::from), Grouping::ApplicationAndStatement), grouping);
    if evicted.tally.calls > 0 {
        costs.insert(costs.partition_point(|cost| cost.tally.total() > evicted.tally.total()), evicted);
    }
    costs
}

/// The most time first. Each sum keeps the label of its first part.
fn sum(parts: impl IntoIterator<Item = Cost>, grouping: Grouping) -> Vec<Cost> {
    let mut sums = HashMap::<_, Cost>::new();
    for part in parts {
        let Some(label) = &part.label else { continue };
        let application = (grouping != Grouping::Statement).then(|| label.application().to_vec());
        let statement = (grouping != Grouping::Application).then(|| label.group());
        let sum =
            sums.entry((label.pool().database.clone(), label.pool().user.clone(), application, statement)).or_default();
        sum.tally.merge(&part.tally);
        sum.pins |= part.pins;
        if sum.label.is_none() || grouping == Grouping::Statement {
            sum.applications.extend(part.applications);
        }
        sum.label = sum.label.take().or(part.label);
    }
    let mut sums: Vec<_> = sums.into_values().collect();
    sums.sort_by_cached_key(|cost| Reverse((cost.tally.total(), cost.tally.calls)));
    sums
}

impl From<Entry> for Cost {
    fn from(Entry { label, tally }: Entry) -> Self {
        let applications = vec![String::from_utf8_lossy(label.application()).into()];
        Self { pins: label.pins(), label: Some(label), tally, applications }
    }
}

/// Returns once every worker has forgotten what it had counted.
pub async fn reset(shared: &Shared) {
    shared.ask(Message::ResetQueries).await;
}
