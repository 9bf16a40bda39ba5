//! A client's settings, which follow it from backend to backend, and what it has been told of them.

use std::hash::{BuildHasher, Hash, Hasher};
use std::time::Duration;

use foldhash::quality::FixedState;

use super::quote::{NAME_LEN, parse_duration};
use super::rules::{ISOLATION, IdleKind, IdleLimits, Rules, WAIT_LIMITS};
use crate::sql::settings::{REPORTED_CONTEXT, TEXT_SEARCH, UNREPORTED_CONTEXT, is_among};
use crate::sql::{Dialect, Isolation};
use crate::wire::{Params, PgError, SqlState};

pub(super) const ROLE: &[u8] = b"role";
pub(super) const AUTHORIZATION: &[u8] = b"session_authorization";
/// Makes the rest of a transaction run as the role that logged in.
pub(super) const AS_LOGIN_ROLE: &str = "SET LOCAL session_authorization TO DEFAULT;SET LOCAL role TO DEFAULT";

/// The settings that a transaction pooler keeps for each of its clients.
pub(super) const KEPT_BY_POOLERS: [&str; 5] =
    ["application_name", "client_encoding", "DateStyle", "TimeZone", "standard_conforming_strings"];

/// The settings that only a superuser may make and that change what a statement does.
const PRIVILEGED: [&str; 2] = ["session_replication_role", "lo_compat_privileges"];

/// The settings that only a superuser may even see. The role that logged in may be unable to list or to reset them.
const HIDDEN: [&str; 3] = ["dynamic_library_path", "extension_control_path", "session_preload_libraries"];

pub(super) struct Settings {
    /// Those to which `RESET` returns, as far as they differ from `defaults`.
    startup: Params,
    /// As last read back, `startup` included.
    current: Params,
    /// The defaults of the role and the database on top of which the two are given.
    defaults: Params,
    /// The ParameterStatus values that the client has been told.
    reported: Params,
    dialect: Dialect,
    /// A hash of the settings that decide what a statement's text means.
    context: u64,
    /// A hash of `application_name`.
    application: u32,
    /// A backend's idle timers hold the lease, so the client's own values are never replayed.
    startup_idle: IdleLimits,
    idle: IdleLimits,
    /// For each of the [`WAIT_LIMITS`], whether the client itself has given it, so that the config no longer does.
    own_limits: [bool; 2],
}

impl Settings {
    /// `startup` are the settings that the client logged in with, and `reported` what it was told in return.
    pub fn new(startup: &Params, reported: Params) -> Self {
        let idle = IdleLimits::read(startup);
        let mut startup = startup.filtered(|name| IdleKind::named(name).is_none());
        // As Postgres spells them, they can be compared. A `DateStyle` may also name just the format or just the order,
        // and would take the rest from the last client.
        for name in KEPT_BY_POOLERS {
            // An application's name is cut before it is escaped, and would be cut again.
            if let (Some(_), Some(whole)) = (startup.get(name), reported.get(name).filter(|it| it.len() <= NAME_LEN)) {
                startup = startup.with(name.to_ascii_lowercase().as_bytes(), whole);
            }
        }
        let mut settings = Self {
            current: startup.clone(),
            startup,
            defaults: Params::default(),
            reported,
            dialect: Dialect::default(),
            context: 0,
            application: 0,
            startup_idle: idle,
            idle,
            own_limits: [false; 2],
        };
        settings.refresh_context();
        settings
    }

    /// From the values of the methods of the same names.
    pub fn from_parts(
        [startup, mut current, defaults, reported]: [Params; 4],
        [startup_idle, idle]: [IdleLimits; 2],
    ) -> Self {
        current.unite(&startup);
        let mut settings = Self {
            startup,
            current,
            defaults,
            reported,
            dialect: Dialect::default(),
            context: 0,
            application: 0,
            startup_idle,
            idle,
            own_limits: [false; 2],
        };
        settings.refresh_context();
        settings
    }

    pub fn share(&mut self, reported: &Params, defaults: &Params) {
        self.reported.unite(reported);
        self.defaults.unite(defaults);
    }

    pub fn startup(&self) -> &Params {
        &self.startup
    }

    pub fn current(&self) -> &Params {
        &self.current
    }

    pub fn defaults(&self) -> &Params {
        &self.defaults
    }

    pub fn reported(&self) -> &Params {
        &self.reported
    }

    pub fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub fn context(&self) -> u64 {
        self.context
    }

    pub fn application(&self) -> u32 {
        self.application
    }

    pub fn idle(&self) -> IdleLimits {
        self.idle
    }

    pub fn startup_idle(&self) -> IdleLimits {
        self.startup_idle
    }

    /// Whether the client has changed one since it logged in.
    pub fn has_own(&self) -> bool {
        self.current != self.startup
    }

    /// Whether no reset would change any. What one does to a role from the login depends on the server's version.
    pub fn is_as_reset(&self) -> bool {
        let has_role = |params: &Params| [ROLE, AUTHORIZATION].iter().any(|name| params.get(name).is_some());
        !self.has_own() && self.idle == self.startup_idle && !has_role(&self.current) && !has_role(&self.defaults)
    }

    /// The value of a setting, unless it is the server's own.
    pub fn value<'a>(&'a self, name: &[u8], base: &'a Params) -> Option<&'a [u8]> {
        [&self.current, base, &self.defaults].into_iter().find_map(|layer| layer.get(name))
    }

    /// The level of the transactions that do not give their own.
    pub fn isolation(&self, rules: &Rules) -> Isolation {
        self.value(ISOLATION.as_bytes(), &rules.base).map_or(rules.isolation, Isolation::named)
    }

    pub fn duration(&self, name: &str) -> Option<Duration> {
        parse_duration(self.current.get(name)?)
    }

    /// Whether replaying them on another backend is sure to work.
    pub fn can_be_carried(&self, rules: &Rules) -> bool {
        let is_stuck = |(name, value): (&[u8], &[u8])| {
            // Its value names an object, which the role that logged in may be unable to see.
            let needs_role = name.eq_ignore_ascii_case(TEXT_SEARCH) && self.current.get(ROLE).is_some();
            self.startup.get(name) != Some(value)
                && (needs_role || is_among(name, &HIDDEN) || rules.unmovable.contains(&*name.to_ascii_lowercase()))
        };
        self.current.iter().count() <= rules.settings_per_client && !self.current.iter().any(is_stuck)
    }

    pub fn set_idle(&mut self, idle: IdleLimits) {
        self.idle = idle;
    }

    pub fn set_defaults(&mut self, defaults: Params) {
        self.defaults = defaults;
    }

    /// Postgres has said that the session has made these settings. A startup setting that is missing among them was
    /// reset where pgpin could not see it, and so has its startup value.
    pub fn adopt(&mut self, made: &Params) {
        self.current = self.startup.merged(made);
        self.refresh_context();
    }

    /// The client has been told these values.
    pub fn report(&mut self, reported: &Params) {
        self.reported = reported.clone();
        self.refresh_context();
    }

    /// `DISCARD ALL` has run.
    pub fn discard(&mut self) {
        self.idle = self.startup_idle;
        self.adopt(&Params::default());
    }

    /// The client has given this setting, at startup or with `SET`.
    pub fn note_given(&mut self, name: &[u8]) {
        self.own_limits.iter_mut().zip(WAIT_LIMITS).for_each(|(is_own, limit)| *is_own |= is_among(name, &[limit]));
    }

    pub fn own_limits(&self) -> impl Iterator<Item = &'static str> {
        WAIT_LIMITS.into_iter().zip(self.own_limits).filter_map(|(name, is_own)| is_own.then_some(name))
    }

    /// A setting that the config gives every session has changed.
    pub fn change_default(&mut self, name: &str, old: Option<&[u8]>, new: Option<&[u8]>) {
        if self.own_limits().any(|own| own == name) {
            return;
        }
        for settings in [&mut self.startup, &mut self.current] {
            if settings.get(name) != old {
                return;
            }
            let others = settings.filtered(|other| !is_among(other, &[name]));
            *settings = new.map_or(others.clone(), |value| others.with(name.as_bytes(), value));
        }
    }

    /// The session is to run on a backend that logged in under other defaults. It keeps its old ones, as if it had
    /// given them at startup. Returns the custom settings that it lacks and that such a backend cannot be rid of.
    pub fn keep_defaults(&mut self, rules: &Rules) -> Result<Vec<Box<[u8]>>, PgError> {
        let (mut kept, mut unwanted) = (Vec::new(), Vec::new());
        for (name, _) in self.defaults.merged(&rules.defaults).iter() {
            let old = self.defaults.get(name);
            if old == rules.defaults.get(name) || self.startup.get(name).or(rules.base.get(name)).is_some() {
                continue;
            }
            let old = old.or(rules.fallbacks.get(name)).or((name == ROLE).then_some(b"none"));
            if let Some(kind) = IdleKind::named(name) {
                for limits in [&mut self.startup_idle, &mut self.idle] {
                    *limits = limits.with(kind, limits.get(kind).or(old.and_then(parse_duration)));
                }
            } else if rules.unmovable.contains(name) {
                if is_among(name, &PRIVILEGED) {
                    return Err(outdated(name));
                }
            } else if old.is_some() || name.contains(&b'.') {
                unwanted.extend(old.is_none().then(|| name.into()));
                kept.push((name.to_vec(), old.unwrap_or_default().to_vec()));
            } else {
                return Err(outdated(name));
            }
        }
        let kept: Params = kept.into_iter().collect();
        (self.startup, self.current) = (kept.merged(&self.startup), kept.merged(&self.current));
        self.defaults = rules.defaults.clone();
        self.refresh_context();
        Ok(unwanted)
    }

    fn refresh_context(&mut self) {
        let reported = |name: &str| self.reported.get(name).unwrap_or_default();
        self.dialect = dialect_of(&self.reported);
        let mut hasher = FixedState::default().build_hasher();
        REPORTED_CONTEXT.map(reported).hash(&mut hasher);
        UNREPORTED_CONTEXT.map(|name| self.current.get(name)).hash(&mut hasher);
        self.application = FixedState::default().hash_one(reported("application_name")) as u32;
        self.context = hasher.finish();
    }
}

pub(super) fn dialect_of(reported: &Params) -> Dialect {
    let value = |name: &str| reported.get(name).unwrap_or_default();
    Dialect::new(value("client_encoding"), value("server_encoding"), value("standard_conforming_strings") != b"off")
}

/// Ends a session that cannot keep the default that it logged in with.
pub(super) fn outdated(name: &[u8]) -> PgError {
    PgError::new(
        SqlState::ADMIN_SHUTDOWN,
        "terminating connection because a default of its role or database has changed",
    )
    .detail(format_args!("The session cannot keep its old value of \"{}\".", name.escape_ascii()))
    .hint("Connect again.")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params(pairs: &[(&str, &str)]) -> Params {
        pairs.iter().copied().collect()
    }

    #[test]
    fn a_session_keeps_the_defaults_that_it_logged_in_with() {
        let mut settings = Settings::new(&params(&[("work_mem", "1MB")]), Params::default());
        settings.set_defaults(params(&[("search_path", "old"), ("jit", "off")]));
        let rules = Rules {
            defaults: params(&[("timezone", "Asia/Tokyo"), ("work_mem", "9MB"), ("jit", "off"), ("app.new", "1")]),
            fallbacks: params(&[("timezone", "UTC")]),
            ..Rules::default()
        };
        assert_eq!(settings.keep_defaults(&rules), Ok(vec![b"app.new"[..].into()]));
        let kept = params(&[("search_path", "old"), ("timezone", "UTC"), ("work_mem", "1MB"), ("app.new", "")]);
        assert_eq!((settings.startup(), settings.current()), (&kept, &kept));
    }
}
