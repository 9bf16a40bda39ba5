//! What the scheduler may ask about the protocol's side of its clients and backends.

use super::keys::{BackendKey, ClientKey, PoolKey};
use crate::session::{Backend, Fit, Session, Want};

/// No method sends anything.
pub trait Sessions {
    fn session(&self, client: ClientKey) -> &Session;

    /// Whether the client has sent something that has not been passed on.
    fn has_input(&self, client: ClientKey) -> bool;

    /// Whether it is sending a long statement, for which it was given its backend in advance.
    fn is_uploading(&self, client: ClientKey) -> bool;

    /// Whether it keeps up with what it is sent. If not, its backend is not being read.
    fn is_reading(&self, client: ClientKey) -> bool;

    /// What its next request is. `known` is what that was found to be when the client began to wait.
    fn want(&mut self, client: ClientKey, known: Option<Want>) -> Want;

    fn backend(&self, backend: BackendKey) -> &Backend;

    /// Whether the server keeps up with what it is sent.
    fn can_send(&self, backend: BackendKey) -> bool;

    /// Whether it runs a statement of its client's, as opposed to nothing or only pgpin's own.
    fn is_cancellable(&self, backend: BackendKey) -> bool;

    /// Whether it was opened under a configuration, or on a server, that has since changed.
    fn is_outdated(&self, backend: BackendKey) -> bool;

    fn are_on_one_server(&self, backends: [BackendKey; 2]) -> bool;

    /// Whether the catalog has been read since the backend last asked for that.
    fn has_refreshed_catalog(&self, backend: BackendKey) -> bool;

    /// Whether every `COMMIT` and `ROLLBACK` that was answered early has run.
    fn are_endings_complete(&self) -> bool;

    /// Takes the pool's latest catalog, which then stays the same until the next action has been carried out.
    fn observe_catalog(&mut self, pool: PoolKey);

    fn fit(&self, backend: BackendKey, client: ClientKey, want: Option<&Want>) -> Fit;

    /// The best fit that any backend could have for the client.
    fn best_fit(&self, client: ClientKey) -> Fit;

    /// Whether the client's request could go to the backend as it is, and would change nothing there.
    fn can_carry(&mut self, backend: BackendKey, client: ClientKey) -> bool;
}
