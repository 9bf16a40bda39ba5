//! One pool that the configuration would open, and what a login as its role finds.

use std::sync::Arc;
use std::time::Duration;

use crate::auth::configured_credential;
use crate::auth::keys::Credential;
use crate::config::{Config, Route, Url};
use crate::sql::Catalog;
use crate::upstream::{Profile, Upstreams};
use crate::wire::{Params, PgError};

const CATALOG_WAIT: Duration = Duration::from_secs(60);

pub(super) struct Visit {
    pub route: Route,
    /// The route's `url`, or its `session_url`.
    pub url: Url,
    pub is_session_url: bool,
    pub credential: Credential,
    /// `None` if no login was tried.
    outcome: Option<Result<Seen, PgError>>,
}

struct Seen {
    profile: Arc<Profile>,
    catalog: Arc<Catalog>,
}

impl Visit {
    pub fn plan(config: &Config, route: Route) -> impl Iterator<Item = Self> + use<> {
        let credential = configured_credential(config, &route.pool);
        let urls = [Some(route.pool.url.clone()), route.pool.session_url.clone()];
        urls.into_iter().flatten().enumerate().map(move |(index, url)| Self {
            route: route.clone(),
            url,
            is_session_url: index == 1,
            credential: credential.clone(),
            outcome: None,
        })
    }

    pub async fn make(mut self, upstreams: &Upstreams, is_tried: bool) -> Self {
        if is_tried {
            self.outcome = Some(self.log_in(upstreams).await);
        }
        self
    }

    async fn log_in(&self, upstreams: &Upstreams) -> Result<Seen, PgError> {
        let upstream = upstreams.open(&self.url, &self.route.pool, self.credential.clone())?;
        let profile = upstream.greet(&Params::default()).await?.profile;
        upstream.wait_for_catalog(CATALOG_WAIT).await;
        Ok(Seen { profile, catalog: Arc::clone(&upstream.catalog().current()) })
    }

    pub fn was_tried(&self) -> bool {
        self.outcome.is_some()
    }

    pub fn profile(&self) -> Option<&Profile> {
        Some(&self.outcome.as_ref()?.as_ref().ok()?.profile)
    }

    pub fn catalog(&self) -> Option<&Catalog> {
        Some(&self.outcome.as_ref()?.as_ref().ok()?.catalog)
    }

    pub fn error(&self) -> Option<&PgError> {
        self.outcome.as_ref()?.as_ref().err()
    }

    pub fn is_behind_transaction_pooler(&self) -> bool {
        self.profile().is_some_and(|profile| !profile.kind.keeps_backend())
    }

    pub fn name(&self) -> String {
        let suffix = if self.is_session_url { " (session_url)" } else { "" };
        format!("{} as {}{suffix}", self.route.pool.database, self.route.pool.user)
    }
}
