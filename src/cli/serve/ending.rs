//! How the clients are let go once the process no longer takes new ones.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::server::acceptor::Acceptor;
use crate::server::{BackendState, Command, Scope, Shared};
use crate::wire::{PgError, SqlState};

const POLL: Duration = Duration::from_millis(20);
/// How long the workers get to tell the last clients and to stop their statements.
const DISCONNECT_TIME: Duration = Duration::from_secs(2);
const MOST_GRACES: usize = 10;

/// From the most patient to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    /// Clients move to a new process. Those that cannot stay for as long as they like.
    HandOver,
    /// Clients stay for as long as they like.
    WaitForClients,
    /// Each client goes as soon as it holds nothing, and all go at the deadline.
    Drain,
    Now,
}

impl Ending {
    /// Resolves when the process may exit. A client that has only just connected holds nothing yet, so it first gets
    /// `grace` in which to do what it came for.
    pub async fn run(self, shared: Arc<Shared>, acceptor: Arc<Acceptor>, grace: Duration) {
        let deadline = shared.config().drain;
        let drain = async {
            let_logins_finish(&acceptor, grace).await;
            shared.drain();
            until_no_client_is_left(&shared).await;
        };
        match self {
            Self::HandOver => {
                sleep(grace).await;
                while acceptor.login_count() > 0 {
                    sleep(POLL).await;
                }
                until_no_client_is_left(&shared).await;
            }
            Self::WaitForClients => {
                acceptor.close();
                until_no_client_is_left(&shared).await;
            }
            Self::Drain if timeout(deadline, drain).await.is_err() && shared.client_count() > 0 => {
                let (clients, drain) = (shared.client_count(), humantime::format_duration(deadline));
                warn!(clients, %drain, "the drain has reached its deadline, so the remaining clients are disconnected");
            }
            Self::Drain | Self::Now => {}
        }
        shared.drain();
        shared.tell(Command::EndDatabase {
            database: None,
            error: PgError::new(SqlState::ADMIN_SHUTDOWN, "shutting down"),
        });
        let _ = timeout(DISCONNECT_TIME, async {
            while !shared.snapshot(Scope::Active).await.backends.is_empty() {
                sleep(POLL).await;
            }
        })
        .await;
    }
}

async fn let_logins_finish(acceptor: &Acceptor, grace: Duration) {
    for _ in (0..MOST_GRACES).take_while(|_| !grace.is_zero()) {
        let before = acceptor.login_count();
        sleep(grace).await;
        if before + acceptor.login_count() == 0 {
            return;
        }
    }
}

/// A statement that its client sent just before a polite Terminate is still owed its run.
async fn until_no_client_is_left(shared: &Shared) {
    let is_busy =
        async || shared.snapshot(Scope::Active).await.backends.iter().any(|it| it.state != BackendState::Free);
    // The count comes last as well, since an older process may have handed a client over meanwhile.
    while shared.client_count() > 0 || is_busy().await || shared.client_count() > 0 {
        sleep(POLL).await;
    }
}
