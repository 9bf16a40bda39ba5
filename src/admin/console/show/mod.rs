//! The `SHOW` commands. Each view is a pure function of [`Facts`].

mod holders;
mod hosts;
mod pools;
mod queries;
mod sockets;
mod stats;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::command::View;
use super::roster::Member;
use super::table::Table;
use crate::admin::Admin;
use crate::admin::history::Baseline;
use crate::admin::lock_scan::LockScan;
use crate::admin::scanner::Reach;
use crate::config::Config;
use crate::server::costs::{self, Cost};
use crate::server::{Scope, Shared, Snapshot, Stats};
use crate::wire::{PgError, SqlState};

struct Facts<'a> {
    shared: &'a Shared,
    config: Arc<Config>,
    consoles: Vec<Arc<Member>>,
    console_stats: Stats,
    /// Connections that have not logged in yet.
    logins: usize,
    baseline: Baseline,
    snapshot: Snapshot,
    scan: LockScan,
    costs: Vec<Cost>,
}

/// The view's rows, and a warning for each server that is missing from them.
pub async fn table(admin: &Admin, view: View) -> (Table, Vec<PgError>) {
    let mut facts = Facts::at_hand(admin);
    match view {
        View::Locks => (facts.snapshot, facts.scan) = admin.scan_locks(Reach::Configured).await,
        View::Activity => (facts.snapshot, facts.scan) = admin.scan_locks(Reach::InUse).await,
        View::Queries(grouping) => facts.costs = costs::read(&admin.shared, grouping).await,
        View::Clients | View::Sockets | View::Usage | View::Users => {
            facts.snapshot = admin.shared.snapshot(Scope::Everything).await;
        }
        View::Config | View::State | View::Version | View::DriverSetting(..) => {}
        _ => facts.snapshot = admin.shared.snapshot(Scope::Active).await,
    }
    let warnings = facts.scan.failures.iter().map(|failure| {
        PgError::new(SqlState::WARNING, format_args!("the locks of {} are missing: {}", failure.url, failure.reason))
    });
    (facts.table(view), warnings.collect())
}

/// A table that has the view's columns, and costs the workers nothing.
pub fn heading(admin: &Admin, view: View) -> Table {
    Facts::at_hand(admin).table(view)
}

pub fn help() -> PgError {
    let views = View::NAMED.map(|(name, _)| name);
    let shows: String = views.chunks(4).map(|names| format!("\n\tSHOW {}", names.join("|"))).collect();
    let actions = [
        "SHOW QUERIES BY APPLICATION",
        "SHOW QUERIES BY STATEMENT",
        "RESET QUERIES",
        "KILL_CLIENT <client_id>",
        "PAUSE|RESUME|KILL [<db>]",
        "RECONNECT|WAIT_CLOSE [<db>]",
        "DISABLE|ENABLE <db>",
        "SET key = arg",
        "RELOAD",
        "SHUTDOWN [WAIT_FOR_SERVERS|WAIT_FOR_CLIENTS]",
    ];
    PgError::verbatim(SqlState(*b"00000"), "Console usage").detail(format_args!("{shows}\n\t{}", actions.join("\n\t")))
}

impl<'a> Facts<'a> {
    /// With an empty snapshot and scan.
    fn at_hand(admin: &'a Admin) -> Self {
        Self {
            shared: &admin.shared,
            config: admin.shared.config(),
            consoles: admin.roster.members(),
            console_stats: admin.roster.stats(),
            logins: admin.acceptor().map_or(0, |acceptor| acceptor.login_count()),
            baseline: admin.history.baseline(),
            snapshot: Snapshot {
                taken: Instant::now(),
                wall_clock: SystemTime::now(),
                pools: Vec::new(),
                clients: Vec::new(),
                backends: Vec::new(),
            },
            scan: LockScan::default(),
            costs: Vec::new(),
        }
    }

    fn table(&self, view: View) -> Table {
        let none = || Table::of::<()>(&[]);
        match view {
            View::Activity => holders::activity(self),
            View::Queries(grouping) => queries::queries(&self.costs, grouping),
            View::Capacity => pools::capacity(self),
            View::Hosts => hosts::hosts(self),
            View::Locks => holders::locks(&self.scan),
            View::Pins => holders::pins(&self.snapshot),
            View::Usage => holders::usage(&self.snapshot),
            View::Counters => stats::counters(&self.snapshot),
            View::Stats => stats::stats(self),
            View::StatsTotals => stats::stats_totals(self),
            View::StatsAverages => stats::stats_averages(self),
            View::Totals => stats::totals(self),
            View::Clients => sockets::clients(self),
            View::Servers => sockets::servers(self),
            View::Sockets => sockets::sockets(self, false),
            View::ActiveSockets => sockets::sockets(self, true),
            View::Pools => pools::pools(self),
            View::Databases => pools::databases(self),
            View::Users => pools::users(self),
            View::Lists => pools::lists(self),
            View::Config => Table::of(&self.config.settings())
                .column("key", |setting| setting.key.as_str())
                .column("value", |setting| setting.value.as_str())
                .column("default", |setting| setting.default.as_deref())
                .column("changeable", |setting| yes_or_no(setting.changeable))
                .done(),
            View::State => {
                let paused = self.shared.is_paused(None);
                Table::of(&[("active", !paused), ("paused", paused), ("suspended", false)])
                    .column("key", |state| state.0)
                    .column("value", |state| yes_or_no(state.1))
                    .done()
            }
            View::Version => single("version", concat!("pgpin ", env!("CARGO_PKG_VERSION"))),
            View::DriverSetting(name, value) => single(name, value),
            View::Peers => Table::of(&self.config.peers)
                .column("peer_id", |peer| i32::from(peer.id))
                .column("host", |peer| peer.address.host())
                .column("port", |peer| i32::from(peer.address.port()))
                .zeros(&["pool_size"])
                .done(),
            // pgpin has no pools for peers, no slabs and no DNS cache. Scripts still get the columns that they expect.
            View::PeerPools => none()
                .zeros(&["peer_id", "cl_active_cancel_req", "cl_waiting_cancel_req", "sv_active_cancel", "sv_login"])
                .done(),
            View::Mem => none().column("name", |_| "").zeros(&["size", "used", "free", "memtotal"]).done(),
            View::DnsHosts => none().column("hostname", |_| "").column("ttl", |_| 0_i64).column("addrs", |_| "").done(),
            View::DnsZones => none().column("zonename", |_| "").column("serial", |_| 0_i64).zeros(&["count"]).done(),
        }
    }
}

fn single(name: &str, value: &str) -> Table {
    Table::of(&[value]).column(name, |value| *value).done()
}

fn yes_or_no(truth: bool) -> &'static str {
    if truth { "yes" } else { "no" }
}
