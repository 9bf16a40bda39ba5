//! What a pool logs in with, and which of its clients' passwords are no longer good.
//!
//! In Postgres a session outlives a change of its password, until its backend is terminated. A client of pgpin has no
//! one backend, and the pool goes on with whichever password it was given last. So a session whose password Postgres no
//! longer accepts lasts only as long as the pool's backends do: it ends when one of them is terminated, or none is left.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use crate::auth::keys::{Credential, Md5Hash};
use crate::config::Url;
use crate::wire::{PgError, SqlState};

/// Stands for the password that a client logged in with. Passwords that were valid at the same time share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PasswordId(u32);

impl PasswordId {
    /// Of a client whose password is not the pool's, and so is never revoked.
    pub const UNRELATED: Self = Self(u32::MAX);
    /// Of a client of an older process, whose password had been replaced before it moved here.
    const INHERITED: Self = Self(u32::MAX - 1);
}

/// What a client is disconnected with once its password [is revoked](super::Upstream::is_revoked).
pub fn password_revoked() -> PgError {
    PgError::new(SqlState::ADMIN_SHUTDOWN, "terminating connection whose password is no longer valid")
        .detail("The role's password has changed since this session logged in, and the role's backends have ended.")
        .hint("Connect again with the current password.")
}

/// Is asked for another credential when a server refuses pgpin's.
pub trait Renewer: Send + Sync {
    /// `database` is as clients name it, and `role` logs in at `url`. The error says why the source could not be read.
    fn renew<'a>(
        &'a self,
        database: &'a str,
        role: &'a str,
        url: &'a Url,
        refused: &'a Credential,
    ) -> BoxFuture<'a, Result<Option<Credential>, String>>;
}

pub(super) struct Passwords {
    state: Mutex<State>,
    /// The ids below this are revoked.
    oldest_good: AtomicU32,
    is_inherited_revoked: AtomicBool,
    /// Held while a replaced credential is being tried.
    pub turn: tokio::sync::Mutex<()>,
}

struct State {
    given: Credential,
    in_url: Option<Credential>,
    current: u32,
    /// A client has been given the current id.
    is_issued: bool,
    /// The credential that those clients had, until it is known whether Postgres still accepts it.
    replaced: Option<Credential>,
    /// A backend has been terminated or the last has closed, and none has logged in since.
    is_interrupted: bool,
    /// The last credential from an older process that was tried, and its id if Postgres accepted it.
    inherited: Option<(Credential, Option<PasswordId>)>,
}

impl Passwords {
    pub fn new(url: &Url, given: Credential) -> Self {
        let in_url = credential_in(url);
        let (is_issued, replaced, inherited) = Default::default();
        let state = State { given, in_url, current: 0, is_issued, replaced, is_interrupted: true, inherited };
        let (oldest_good, is_inherited_revoked, turn) = Default::default();
        Self { state: Mutex::new(state), oldest_good, is_inherited_revoked, turn }
    }

    /// A password in the URL wins.
    pub fn credential(&self) -> Credential {
        let state = self.state.lock();
        state.in_url.as_ref().unwrap_or(&state.given).clone()
    }

    pub fn set_url(&self, url: &Url) {
        self.state.lock().in_url = credential_in(url);
    }

    /// Returns whether it differs from the last one.
    pub fn set(&self, credential: Credential) -> bool {
        let state = &mut *self.state.lock();
        if state.given == credential {
            return false;
        }
        let old = std::mem::replace(&mut state.given, credential);
        if state.is_issued && state.in_url.is_none() {
            state.replaced.get_or_insert(old);
        }
        true
    }

    /// The id for a client that has just logged in, once the credential that it replaced has been [settled](Self::settle).
    pub fn issue(&self) -> PasswordId {
        let mut state = self.state.lock();
        state.is_issued = true;
        PasswordId(state.current)
    }

    /// Whether the next interruption would revoke it.
    pub fn is_outdated(&self, id: PasswordId) -> bool {
        id == PasswordId::INHERITED || id.0 < self.state.lock().current
    }

    /// An id that is outdated from the start.
    pub fn issue_outdated(&self) -> PasswordId {
        self.is_inherited_revoked.store(false, SeqCst);
        PasswordId::INHERITED
    }

    /// What is known of the credential of an older process's pool: its id, or that Postgres refuses it.
    pub fn verdict_on(&self, credential: &Credential) -> Option<Option<PasswordId>> {
        let mut state = self.state.lock();
        if state.given == *credential || state.in_url.is_some() {
            state.is_issued = true;
            return Some(Some(PasswordId(state.current)));
        }
        state.inherited.as_ref().filter(|(known, _)| known == credential).map(|&(_, id)| id)
    }

    pub fn note_verdict(&self, credential: Credential, id: Option<PasswordId>) {
        self.state.lock().inherited = Some((credential, id));
    }

    pub fn is_interrupted(&self) -> bool {
        self.state.lock().is_interrupted
    }

    pub fn replaced(&self) -> Option<Credential> {
        self.state.lock().replaced.clone()
    }

    /// Records Postgres's verdict on the replaced credential. Like the next two, returns whether sessions were revoked.
    pub fn settle(&self, is_still_valid: bool) -> bool {
        let mut state = self.state.lock();
        state.replaced = None;
        state.current += u32::from(!is_still_valid);
        state.is_interrupted && self.revoke_all_but_current(&state)
    }

    /// Postgres has refused this credential.
    pub fn note_refusal(&self, credential: &Credential) -> bool {
        let mut state = self.state.lock();
        let ends_sessions = state.is_issued && state.is_interrupted && state.in_url.is_none();
        if !ends_sessions || state.given != *credential {
            return false;
        }
        (state.current, state.is_issued) = (state.current + 1, false);
        self.revoke_all_but_current(&state)
    }

    /// A backend has been terminated, or the last one has closed.
    pub fn note_interruption(&self) -> bool {
        let mut state = self.state.lock();
        state.is_interrupted = true;
        self.is_inherited_revoked.store(true, SeqCst);
        self.revoke_all_but_current(&state)
    }

    /// A backend has logged in with this credential.
    pub fn note_backend(&self, credential: &Credential) {
        let mut state = self.state.lock();
        state.is_interrupted &= state.replaced.is_some() || state.given != *credential;
    }

    #[inline]
    pub fn is_revoked(&self, id: PasswordId) -> bool {
        id.0 < self.oldest_good.load(SeqCst) || (id == PasswordId::INHERITED && self.is_inherited_revoked.load(SeqCst))
    }

    fn revoke_all_but_current(&self, state: &State) -> bool {
        self.oldest_good.swap(state.current, SeqCst) != state.current
    }
}

/// The URL's own password, if it has one.
pub fn credential_in(url: &Url) -> Option<Credential> {
    let password = url.password.as_ref()?;
    Some(Md5Hash::parse(password.expose()).map_or_else(|| Credential::Password(password.clone()), Credential::Md5))
}
