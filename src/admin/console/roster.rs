//! The connections to the console. No worker knows of them, yet they show as clients and count towards limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::server::{CancelKey, ClientId, Count, Peer, Scope, Shared, Stats};
use crate::wire::{PgError, SqlState};

/// Connections to the console that may be open at once, whatever the other limits allow.
const MAX_CONSOLES: usize = 256;

#[derive(Default)]
pub struct Roster {
    members: Mutex<BTreeMap<ClientId, Arc<Member>>>,
    stats: Mutex<Stats>,
}

pub struct Member {
    pub id: ClientId,
    pub peer: Peer,
    pub application: String,
    pub is_admin: bool,
    pub key: CancelKey,
    pub last_command: Mutex<Instant>,
    /// Wakes a command that is waiting.
    pub cancel: Notify,
    /// Ends the connection.
    pub kill: Notify,
}

/// A member's place on the roster, which it loses when this is dropped.
pub struct Membership<'a> {
    roster: &'a Roster,
    pub member: Arc<Member>,
}

impl Roster {
    pub fn members(&self) -> Vec<Arc<Member>> {
        self.members.lock().values().cloned().collect()
    }

    pub fn stats(&self) -> Stats {
        self.stats.lock().clone()
    }

    /// Ends a console's connection. False if the id is no console's.
    pub fn kill(&self, id: ClientId) -> bool {
        self.members.lock().get(&id).inspect(|member| member.kill.notify_one()).is_some()
    }

    /// Cancels a console's command that is waiting. False if the key is no console's.
    pub fn cancel(&self, key: &CancelKey) -> bool {
        let members = self.members.lock();
        let member = members.values().find(|member| member.key.matches(key));
        member.inspect(|member| member.cancel.notify_waiters()).is_some()
    }

    /// As in PgBouncer, admins are exempt from the limits on clients: they must get in when it matters.
    pub async fn enrol(&self, shared: &Shared, member: Member) -> Result<Membership<'_>, PgError> {
        // A turn of the reactor, so that a connection that closed just before this one came is not counted.
        tokio::task::yield_now().await;
        let config = shared.config();
        let user_cap = config.caps_of_user(&member.peer.user).clients.filter(|_| !member.is_admin);
        let database_cap = config.database_caps.clients.filter(|&cap| cap > 0 && !member.is_admin);
        let pooled = match user_cap {
            Some(_) => shared.snapshot(Scope::Everything).await.clients,
            None => Vec::new(),
        };

        let mut members = self.members.lock();
        let peers = pooled.iter().map(|client| &*client.peer).chain(members.values().map(|other| &other.peer));
        let of_user = peers.filter(|peer| peer.user == member.peer.user).count();
        let spare = if member.is_admin { 0 } else { MAX_CONSOLES / 4 };
        let limits = [
            ("the console's own limit", Some(MAX_CONSOLES - spare), members.len()),
            ("max_db_client_connections", database_cap, members.len()),
            ("max_user_client_connections", user_cap, of_user),
        ];
        if let Some((name, _, count)) = limits.iter().find(|(_, cap, count)| cap.is_some_and(|cap| *count >= cap)) {
            return Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, format_args!("too many connections ({name})"))
                .detail(format_args!("{count} are open."))
                .hint("Close one, or connect as an admin."));
        }
        let member = Arc::new(member);
        members.insert(member.id, member.clone());
        self.stats.lock().add(Count::Logins, 1);
        Ok(Membership { roster: self, member })
    }
}

impl Membership<'_> {
    pub fn count_command(&self) {
        *self.member.last_command.lock() = Instant::now();
        let stats = &mut *self.roster.stats.lock();
        stats.add(Count::Queries, 1);
        stats.add(Count::Transactions, 1);
    }
}

impl Drop for Membership<'_> {
    fn drop(&mut self) {
        self.roster.members.lock().remove(&self.member.id);
    }
}
