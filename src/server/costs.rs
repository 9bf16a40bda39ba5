//! What statements have cost, summed over the workers.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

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
    /// Each with its time, the costliest first.
    pub applications: Vec<(String, Duration)>,
}

/// The most time first.
pub async fn read(shared: &Shared, grouping: Grouping) -> Vec<Cost> {
    let (mut entries, mut evicted) = (Vec::new(), Cost::default());
    for (part, tally) in shared.ask(Message::Queries).await {
        entries.extend(part.into_iter().filter(|it| it.tally.calls > 0 || !it.tally.total().is_zero()));
        evicted.tally.merge(&tally);
    }
    entries.sort_by_cached_key(|entry| Reverse(entry.tally.total()));
    let mut groups = HashMap::<_, (Cost, HashMap<&[u8], Duration>)>::new();
    for turn in entries.chunks(ENTRIES_PER_TURN) {
        for Entry { label, tally } in turn {
            let application = (grouping != Grouping::Statement).then(|| label.application());
            let statement = (grouping != Grouping::Application).then(|| label.group());
            let (cost, applications) =
                groups.entry((&label.pool().database, &label.pool().user, application, statement)).or_default();
            cost.label.get_or_insert_with(|| Arc::clone(label));
            cost.tally.merge(tally);
            cost.pins |= label.pins();
            *applications.entry(label.application()).or_default() += tally.total();
        }
        tokio::task::yield_now().await;
    }
    let costs = groups.into_values().map(|(mut cost, applications)| {
        cost.applications
            .extend(applications.into_iter().map(|(name, time)| (String::from_utf8_lossy(name).into(), time)));
        cost.applications.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        cost
    });
    let mut costs: Vec<_> = costs.chain((evicted.tally.calls > 0).then_some(evicted)).collect();
    costs.sort_by_cached_key(|cost| Reverse((cost.tally.total(), cost.tally.calls)));
    costs
}

/// Returns once every worker has forgotten what it had counted.
pub async fn reset(shared: &Shared) {
    shared.ask(Message::ResetQueries).await;
}
