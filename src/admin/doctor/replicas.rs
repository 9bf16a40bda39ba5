//! Whether each of a pool's replicas could serve its reads.

use super::report::{Check, Finding};
use super::visit::Visit;
use crate::admin::text;
use crate::config::PoolConfig;
use crate::upstream::{ReplicaState, ReplicaStatus, Replicas, Unfit, Upstreams};
use crate::wire::PgError;

/// `visit` has logged in to the primary.
pub(super) async fn check(upstreams: &Upstreams, visit: &Visit) -> Vec<Finding> {
    let mut findings = Vec::new();
    for replica in visit.route.pool.of_replicas() {
        let subject = format!("{} for {}", text::server(&replica.url), visit.route.pool.database);
        let (status, has_feedback) = match examine(upstreams, visit, &replica).await {
            Ok(found) => found,
            Err(error) => (ReplicaStatus { state: ReplicaState::Unfit(Unfit::Unreachable(error)), lag: None }, true),
        };
        if let ReplicaState::Unfit(why) = &status.state {
            findings.push(Finding::problem(Check::Replica, subject, format!("it serves no read: {why}"), cure(why)));
            continue;
        }
        let lag = status.lag.map_or(0, |(_, bytes)| bytes as usize);
        let message = format!("it can serve reads, and is {} of WAL behind", text::count(lag, "byte"));
        findings.push(Finding::note(Check::Replica, &subject, message, "None is needed, unless that keeps growing."));
        if !has_feedback {
            let message =
                "hot_standby_feedback is off, so vacuum can cancel its reads, which then run again on the primary";
            findings.push(Finding::note(Check::Replica, subject, message, "Turn it on there."));
        }
    }
    findings
}

/// Also says whether `hot_standby_feedback` is on.
async fn examine(upstreams: &Upstreams, visit: &Visit, config: &PoolConfig) -> Result<(ReplicaStatus, bool), PgError> {
    let mut replica = upstreams.connect(&config.url, config, visit.credential.clone()).await?;
    let mut primary = upstreams.connect(&visit.url, &visit.route.pool, visit.credential.clone()).await?;
    let status = Replicas::examine(&mut primary, &mut replica).await?;
    let has_feedback =
        replica.query("SELECT current_setting('hot_standby_feedback')::bool", &[]).await?.one()?.is_true(0);
    primary.close().await;
    replica.close().await;
    Ok((status, has_feedback))
}

fn cure(why: &Unfit) -> &'static str {
    match why {
        Unfit::Unwatched => "Run the doctor again.",
        Unfit::Unreachable(_) | Unfit::PrimaryUnknown(_) => {
            "Check the URLs, the password and pg_hba.conf. url must lead to the primary."
        }
        Unfit::NotInRecovery | Unfit::OtherCluster | Unfit::Diverged => {
            "Make it a standby of this primary again, or take it out of replicas."
        }
        Unfit::OtherTimeline { .. } => {
            "Have it follow the primary. If it does already, grant pg_read_all_stats to the role so that pgpin can see that."
        }
        Unfit::Setting { .. } => "Give both servers the same value.",
        Unfit::Serializable => "A standby cannot run serializable transactions. Take it out of replicas.",
    }
}
