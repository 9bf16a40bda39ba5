//! The log of the errors with which pgpin answers statements, and of slow statements. Neither shows a literal.

use std::time::Duration;

use tracing::{field, warn};

use super::identity::ClientIdentity;
use crate::config::PoolConfig;
use crate::server::{ClientId, throttle};
use crate::session::Report;

const FAILED: &str = "statement failed";
const SLOW: &str = "slow statement";

pub fn log(report: &Report, client: Option<(ClientId, &ClientIdentity)>, pool: &PoolConfig) {
    let (id, identity) = client.map(|(id, identity)| (id.0, identity)).unzip();
    let (database, user) = (&pool.database, identity.map_or(&*pool.user, ClientIdentity::user));
    let client = identity.map(|identity| field::display(&identity.address));
    match report {
        Report::Error(error, label) if throttle::admits(FAILED, Some(pool), error.code()) => warn!(
            id,
            database,
            user,
            client,
            application = label.as_ref().map(|label| String::from_utf8_lossy(label.application())).as_deref(),
            code = %error.code(),
            reason = error.to_string(),
            detail = error.field(b'D').map(String::from_utf8_lossy).as_deref(),
            statement = label.as_ref().map(|label| label.statement()),
            "{FAILED}"
        ),
        Report::Slow(label, outcome) if throttle::admits(SLOW, Some(pool), label.statement()) => warn!(
            id,
            database,
            user,
            client,
            application = &*String::from_utf8_lossy(label.application()),
            seconds = seconds(outcome.took),
            queued_seconds = seconds(outcome.queued),
            rows = outcome.rows,
            failed = outcome.has_failed,
            statement = label.statement(),
            "{SLOW}"
        ),
        _ => {}
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}
