//! Users' stored passwords, and the checks of what a client offers against them.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, OnceLock};

use subtle::ConstantTimeEq;
use tokio::sync::OnceCell;

use super::keys::{Credential, Key, KeyCache, MAX_ITERATIONS, Md5Hash, ScramKeys, Verifier, sign};
use crate::config::{Auth, Config, PoolConfig, Secret};

/// As long as the salts that Postgres makes.
const SALT_LEN: usize = 16;

/// The listed users, and the makings of accounts for all others.
pub struct Accounts {
    listed: HashMap<String, Arc<Account>>,
    /// Makes each name's salt the same at every login, whether or not the user exists.
    salt_key: Key,
    iterations: NonZeroU32,
    /// Whether most users have a verifier, as an unknown user must then seem to.
    verifiers_prevail: bool,
}

impl Accounts {
    /// Keeps the salts of `previous`, and what it has worked out for each password that is unchanged.
    pub fn new(auth: &Auth, previous: Option<&Self>) -> Self {
        let mut accounts = Self {
            listed: HashMap::new(),
            salt_key: previous.map_or_else(rand::random, |previous| previous.salt_key),
            iterations: NonZeroU32::new(auth.scram_iterations).unwrap_or(NonZeroU32::MIN),
            verifiers_prevail: false,
        };
        for (user, password) in &auth.passwords {
            let account = accounts.account(user, Some(password)).with_previous(auth.previous_passwords.get(user));
            let same = |old: &&Arc<Account>| old.is_like(&account);
            let kept = previous.and_then(|previous| previous.listed.get(user)).filter(same).cloned();
            accounts.listed.insert(user.clone(), kept.unwrap_or_else(|| Arc::new(account)));
        }
        let verifiers = accounts.listed.values().filter(|account| account.has_verifier()).count();
        accounts.verifiers_prevail = verifiers * 2 >= accounts.listed.len();
        accounts
    }

    pub fn listed(&self, user: &str) -> Option<&Arc<Account>> {
        self.listed.get(user)
    }

    /// An account for a user who exists, with or without a password.
    pub fn account(&self, user: &str, password: Option<&Secret>) -> Account {
        Account {
            stored: password.map_or(Stored::Nothing, Stored::read),
            salt: sign(&self.salt_key, user.as_bytes())[..SALT_LEN].to_vec(),
            iterations: self.iterations,
            derived: OnceCell::new(),
            learned: OnceLock::new(),
            previous: None,
        }
    }

    /// An account that goes through every step of a login as a real one does, and matches no password. Users that
    /// are `looked_up` have what Postgres stores by default: verifiers.
    pub fn mock(&self, user: &str, looked_up: bool) -> Account {
        let mut account = self.account(user, None);
        if looked_up || self.verifiers_prevail {
            account.stored = Stored::Scram(account.unmatchable());
        }
        account
    }

    /// Derives the verifiers of plain-text passwords, so that no login has to wait for one.
    pub async fn prepare(&self) {
        for account in self.listed.values() {
            account.verifier().await;
            account.previous_verifier().await;
        }
    }
}

pub struct Account {
    stored: Stored,
    salt: Vec<u8>,
    iterations: NonZeroU32,
    /// The verifier, if that is not what is stored.
    derived: OnceCell<Verifier>,
    /// What a successful login has shown of a password that is stored hashed.
    learned: OnceLock<Credential>,
    /// Has the password that is being replaced, and the same salt.
    previous: Option<Box<Self>>,
}

impl Account {
    fn with_previous(mut self, password: Option<&Secret>) -> Self {
        let Some(stored) = password.map(Stored::read) else { return self };
        if let (Stored::Scram(verifier), _) | (_, Stored::Scram(verifier)) = (&self.stored, &stored) {
            (self.salt, self.iterations) = (verifier.salt.clone(), verifier.iterations);
        }
        let (salt, iterations, (derived, learned, previous)) = (self.salt.clone(), self.iterations, Default::default());
        Self { previous: Some(Box::new(Self { stored, salt, iterations, derived, learned, previous })), ..self }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.iterations == other.iterations && self.passwords().eq(other.passwords())
    }

    fn passwords(&self) -> impl Iterator<Item = &Stored> {
        [&self.stored].into_iter().chain(self.previous.as_ref().map(|previous| &previous.stored))
    }

    /// Whether a client must use SCRAM where md5 is the method.
    pub fn has_verifier(&self) -> bool {
        self.passwords().any(|stored| matches!(stored, Stored::Scram(_)))
    }

    /// Cancel-safe.
    pub async fn previous_verifier(&self) -> Option<&Verifier> {
        Some(self.previous.as_ref()?.verifier().await)
    }

    /// Cancel-safe.
    pub async fn verifier(&self) -> &Verifier {
        let derive = || async {
            match &self.stored {
                Stored::Plain(password) => {
                    ScramKeys::derive_aside(password.expose().as_bytes(), &self.salt, self.iterations).await.verifier()
                }
                _ => self.unmatchable(),
            }
        };
        match (&self.stored, self.derived.get()) {
            (Stored::Scram(verifier), _) | (_, Some(verifier)) => verifier,
            _ => Box::pin(self.derived.get_or_init(derive)).await,
        }
    }

    /// Keeps the keys of a client that has passed SCRAM, if they are the only way to log in to Postgres.
    pub fn learn_keys(&self, recover: impl FnOnce() -> Option<ScramKeys>) {
        if matches!(self.stored, Stored::Scram(_))
            && self.learned.get().is_none()
            && let Some(keys) = recover()
        {
            self.learned.get_or_init(|| Credential::Scram(keys));
        }
    }

    pub fn check_md5(&self, user: &str, salt: [u8; 4], response: &[u8]) -> bool {
        self.passwords().any(|stored| {
            let hash = match stored {
                Stored::Plain(password) => Md5Hash::new(password.expose().as_bytes(), user.as_bytes()),
                Stored::Md5(hash) => *hash,
                Stored::Nothing | Stored::Scram(_) => return false,
            };
            hash.response(salt).as_bytes().ct_eq(response).into()
        })
    }

    /// Cancel-safe.
    pub async fn check_password(&self, user: &str, password: &[u8], keys: &KeyCache) -> bool {
        match (self.check_own_password(user, password, keys).await, &self.previous) {
            (false, Some(previous)) => previous.check_own_password(user, password, keys).await,
            (is_right, _) => is_right,
        }
    }

    async fn check_own_password(&self, user: &str, password: &[u8], keys: &KeyCache) -> bool {
        let is_right = match &self.stored {
            _ if password.is_empty() => false,
            Stored::Nothing => false,
            Stored::Plain(stored) => same_password(stored.expose().as_bytes(), password),
            Stored::Md5(hash) => *hash == Md5Hash::new(password, user.as_bytes()),
            Stored::Scram(verifier) if verifier.iterations.get() > MAX_ITERATIONS => false,
            Stored::Scram(verifier) => {
                let offered = keys.keys(password, &verifier.salt, verifier.iterations).await.verifier();
                offered.stored_key.ct_eq(&verifier.stored_key).into()
            }
        };
        if let (true, Ok(password)) = (is_right, str::from_utf8(password)) {
            self.learned.get_or_init(|| Credential::Password(password.into()));
        }
        is_right
    }

    /// What pgpin can log in to Postgres with as this user.
    pub fn credential(&self) -> Credential {
        self.learned.get().cloned().unwrap_or_else(|| self.stored.credential())
    }

    /// What to try if Postgres refuses [that](Self::credential), as it may not have been given the new password yet.
    pub fn previous_credential(&self) -> Credential {
        self.previous.as_ref().map_or(Credential::None, |previous| previous.credential())
    }

    fn unmatchable(&self) -> Verifier {
        let (stored_key, server_key) = rand::random();
        Verifier { salt: self.salt.clone(), iterations: self.iterations, stored_key, server_key }
    }
}

/// What pgpin can log in to Postgres with as `pool.user`, from the configuration alone.
pub fn configured_credential(config: &Config, pool: &PoolConfig) -> Credential {
    config.server_password(pool).map_or(Credential::None, |password| Stored::read(password).credential())
}

/// Compares hashes, so that the time taken gives away no length either.
pub fn same_password(left: &[u8], right: &[u8]) -> bool {
    sign(&Key::default(), left).ct_eq(&sign(&Key::default(), right)).into()
}

#[derive(PartialEq)]
enum Stored {
    Nothing,
    Plain(Secret),
    Md5(Md5Hash),
    Scram(Verifier),
}

impl Stored {
    /// As `get_password_type` in Postgres: what is no hash is the password itself.
    fn read(password: &Secret) -> Self {
        let text = password.expose();
        match (Verifier::parse(text), Md5Hash::parse(text)) {
            _ if text.is_empty() => Self::Nothing,
            (Some(verifier), _) => Self::Scram(verifier),
            (_, Some(hash)) => Self::Md5(hash),
            _ => Self::Plain(password.clone()),
        }
    }

    fn credential(&self) -> Credential {
        match self {
            Self::Plain(password) => Credential::Password(password.clone()),
            Self::Md5(hash) => Credential::Md5(*hash),
            Self::Nothing | Self::Scram(_) => Credential::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn auth(passwords: &[(&str, &str)]) -> Auth {
        let passwords = passwords.iter().map(|&(user, password)| (user.to_owned(), password.into())).collect();
        Auth { passwords, scram_iterations: 1, ..Auth::default() }
    }

    #[tokio::test]
    async fn salts_and_unchanged_accounts_outlive_a_reload() {
        let before = Accounts::new(&auth(&[("a", "one"), ("b", "two")]), None);
        let after = Accounts::new(&auth(&[("a", "one"), ("b", "three")]), Some(&before));
        let kept = |user| Arc::ptr_eq(before.listed(user).unwrap(), after.listed(user).unwrap());
        assert_eq!((kept("a"), kept("b")), (true, false));

        let salt = after.listed("b").unwrap().verifier().await.salt.clone();
        assert_eq!(before.mock("b", false).verifier().await.salt, salt);
        assert_ne!(before.mock("c", false).verifier().await.salt, salt);
    }

    #[tokio::test]
    async fn neither_a_hash_nor_nothing_is_a_password() {
        let hash = "md5900150983cd24fb0d6963f7d28e17f72";
        let (accounts, keys) = (Accounts::new(&auth(&[("c", hash), ("empty", "")]), None), KeyCache::default());
        let hashed = accounts.listed("c").unwrap();
        assert!(!hashed.check_password("c", hash.as_bytes(), &keys).await);
        assert!(hashed.check_password("c", b"ab", &keys).await);
        assert_eq!(hashed.credential(), Credential::Password("ab".into()));

        let empty = accounts.listed("empty").unwrap();
        assert!(!empty.check_password("empty", b"", &keys).await);
        assert!(!empty.check_md5("empty", [0; 4], Md5Hash::new(b"", b"empty").response([0; 4]).as_bytes()));
    }
}
