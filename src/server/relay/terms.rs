//! What the configuration and the kind of server settle for the sessions on one backend.

use std::sync::Arc;

use crate::config::{Config, LoadBalance, PoolConfig, PoolMode, TargetSessionAttrs, Timeout};
use crate::session::{IdleLimits, PoolName, Rules};
use crate::upstream::{Kind, Profile};

#[derive(Default)]
pub struct Terms {
    pub rules: Rules,
    pub policy: Policy,
    pub profile: Option<Arc<Profile>>,
}

/// All that depends on what stands behind pgpin, and on the pool's mode.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// A connection keeps one process on the server, which therefore holds the lease, can be audited, and must be ended
    /// if the connection is lost. Behind a transaction pooler it does not: sessions then carry what `connect_query` has
    /// set, and state needs `session_url`.
    pub keeps_backend: bool,
    /// A `BEGIN` may be answered before it has a backend.
    pub answers_begin: bool,
    /// Clients that hold or await something are kept from the last backend.
    pub limits_holders: bool,
    pub forms_convoys: bool,
    /// pgpin can see how many connections the server has room for.
    pub sees_room: bool,
    /// Backends may be on different servers, and a client must stay with one, or its reads could go back in time.
    pub keeps_server: bool,
    pub has_replicas: bool,
    pub is_replica: bool,
    /// A server that has turned read-only is the wrong one.
    pub needs_primary: bool,
    /// Some pool's replicas may be stale, so its host must know when a client has had an answer or has committed.
    pub notes_answers: bool,
}

impl Policy {
    pub fn new(kind: Kind, mode: PoolMode, load_balance: LoadBalance) -> Self {
        let keeps_backend = kind.keeps_backend();
        Self {
            keeps_backend,
            answers_begin: keeps_backend && mode == PoolMode::Transaction,
            limits_holders: keeps_backend && mode != PoolMode::Session,
            forms_convoys: keeps_backend && mode != PoolMode::Session,
            sees_room: kind == Kind::Direct && mode != PoolMode::Session,
            keeps_server: keeps_backend && load_balance != LoadBalance::Disable,
            ..Self::default()
        }
    }
}

impl Terms {
    /// `profile` is `None` until the server has been reached.
    pub fn new(config: &Config, pool: &PoolConfig, profile: Option<Arc<Profile>>) -> Self {
        let policy = Policy::new(profile.as_ref().map_or(Kind::Direct, |it| it.kind), pool.mode, pool.url.load_balance);
        let policy = Policy {
            has_replicas: !pool.replicas.is_empty(),
            is_replica: pool.is_replica,
            // A rider's answer could not be taken back.
            forms_convoys: policy.forms_convoys && !pool.is_replica,
            needs_primary: matches!(
                pool.url.target_session_attrs,
                TargetSessionAttrs::Primary | TargetSessionAttrs::ReadWrite
            ),
            notes_answers: config.allows_stale_reads,
            ..policy
        };
        let mut rules = Rules {
            pool: Arc::new(PoolName::new(&pool.database, &pool.user)),
            slow_statement: config.log.slow_statement,
            user: pool.user.as_str().into(),
            forbid_transactions: pool.mode == PoolMode::Statement,
            replica: pool.is_replica,
            ask_always: config.ask_always,
            statements_per_client: config.limits.statements_per_client,
            statements_per_backend: config.limits.statements_per_backend,
            settings_per_client: config.limits.settings_per_client,
            ..Rules::default()
        };
        if let Some(profile) = &profile {
            let in_transaction = match pool.timeouts.is_written(Timeout::IdleInTransaction) {
                true => pool.timeouts.get(Timeout::IdleInTransaction).map(|limit| limit.value),
                false => profile.inherited.idle_in_transaction,
            };
            rules.inherited_idle = IdleLimits::new(profile.inherited.idle_session, in_transaction);
            rules.default_role = profile.default_role;
            rules.search_path = profile.search_path.clone();
            rules.deferrable = profile.deferrable;
            let limit = |timeout, inherited| pool.timeouts.get(timeout).map(|limit| limit.value).or(inherited);
            rules.isolation = profile.isolation;
            rules.statement_timeout = limit(Timeout::Statement, profile.inherited.statement);
            rules.transaction_timeout = profile.inherited.transaction;
            rules.pooled = !policy.keeps_backend;
            rules.async_commit = profile.async_commit;
            rules.login_leaves_state = profile.login_leaves_state;
            (rules.defaults, rules.fallbacks) = (profile.defaults.clone(), profile.fallbacks.clone());
            rules.arming = profile.arming.clone();
            rules.base = profile.base.filtered(|_| policy.keeps_backend);
            rules.unmovable = profile.unmovable.clone();
        }
        Self { rules, policy, profile }
    }
}
