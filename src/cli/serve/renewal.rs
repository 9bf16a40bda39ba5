//! What pgpin tries next when Postgres refuses its password.

use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::secrets::Refusal;
use crate::auth::keys::Credential;
use crate::config::Url;
use crate::server::Shared;
use crate::server::acceptor::Acceptor;
use crate::upstream::{Renewer, credential_in};

/// The references are weak, since both hold this.
pub struct ConfigRenewer {
    shared: Weak<Shared>,
    acceptor: Weak<Acceptor>,
    refusals: mpsc::UnboundedSender<Refusal>,
}

impl ConfigRenewer {
    pub fn new(shared: &Arc<Shared>, acceptor: &Arc<Acceptor>, refusals: mpsc::UnboundedSender<Refusal>) -> Self {
        Self { shared: Arc::downgrade(shared), acceptor: Arc::downgrade(acceptor), refusals }
    }

    /// What the configuration in effect offers `role` at the server of `url`, best first.
    fn candidates(&self, database: &str, role: &str, url: &Url) -> Option<Vec<Credential>> {
        let config = self.shared.upgrade()?.config();
        let entry = config.database(database)?;
        // The entry may have been pointed elsewhere, and one server's password must not go to another.
        let urls = entry.urls();
        let mut same_server = urls.filter(|written| written.endpoints().eq(url.endpoints())).peekable();
        same_server.peek()?;
        match same_server.filter(|written| written.user.as_deref() == Some(role)).find_map(credential_in) {
            Some(credential) => Some(vec![credential]),
            None => Some(self.acceptor.upgrade()?.credentials_of(role).into()),
        }
    }
}

impl Renewer for ConfigRenewer {
    fn renew<'a>(
        &'a self,
        database: &'a str,
        role: &'a str,
        url: &'a Url,
        refused: &'a Credential,
    ) -> BoxFuture<'a, Result<Option<Credential>, String>> {
        Box::pin(async move {
            let password = match refused {
                Credential::Password(password) => Some(password.clone()),
                Credential::None => Some("".into()),
                Credential::Md5(_) | Credential::Scram(_) => None,
            };
            let (reply, answer) = oneshot::channel();
            let _ = self.refusals.send(Refusal { password, reply });
            answer.await.unwrap_or(Ok(()))?;
            let candidates = self.candidates(database, role, url).unwrap_or_default();
            Ok(candidates.into_iter().find(|candidate| candidate != refused && *candidate != Credential::None))
        })
    }
}
