//! The connections to the console. No worker knows of them, yet they show as clients and count towards limits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::admin::Admin;
use crate::server::{CancelKey, ClientId, Count, Peer, Scope, Stats};
use crate::wire::{PgError, SqlState};

/// Connections to the console that may be open at once, whatever the other limits allow.
const MAX_CONSOLES: usize = 256;

#[derive(Default)]
pub struct Roster {
    pub(super) members: BTreeMap<ClientId, Arc<Member>>,
    pub stats: Stats,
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
pub struct Membership {
    pub admin: Arc<Admin>,
    pub member: Arc<Member>,
}

impl Admin {
    /// Cancels a console's command that is waiting. False if the key is no console's.
    pub fn cancel(&self, key: &CancelKey) -> bool {
        let roster = self.roster.lock();
        let member = roster.members.values().find(|member| member.key.matches(key));
        member.inspect(|member| member.cancel.notify_waiters()).is_some()
    }

    /// As in PgBouncer, admins are exempt from the limits on clients: they must get in when it matters.
    pub(super) async fn enrol(self: Arc<Self>, member: Member) -> Result<Membership, PgError> {
        // A turn of the reactor, so that a connection that closed just before this one came is not counted.
        tokio::task::yield_now().await;
        let config = self.shared.config();
        let user_cap = config.caps_of_user(&member.peer.user).clients.filter(|_| !member.is_admin);
        let database_cap = config.database_caps.clients.filter(|&cap| cap > 0 && !member.is_admin);
        let pooled = match user_cap {
            Some(_) => self.shared.snapshot(Scope::Everything).await.clients,
            None => Vec::new(),
        };

        let mut roster = self.roster.lock();
        let peers = pooled.iter().map(|client| &*client.peer).chain(roster.members.values().map(|other| &other.peer));
        let of_user = peers.filter(|peer| peer.user == member.peer.user).count();
        let spare = if member.is_admin { 0 } else { MAX_CONSOLES / 4 };
        let limits = [
            ("the console's own limit", Some(MAX_CONSOLES - spare), roster.members.len()),
            ("max_db_client_connections", database_cap, roster.members.len()),
            ("max_user_client_connections", user_cap, of_user),
        ];
        if let Some((name, _, count)) = limits.iter().find(|(_, cap, count)| cap.is_some_and(|cap| *count >= cap)) {
            return Err(PgError::new(SqlState::TOO_MANY_CONNECTIONS, format_args!("too many connections ({name})"))
                .detail(format_args!("{count} are open."))
                .hint("Close one, or connect as an admin."));
        }
        let member = Arc::new(member);
        roster.members.insert(member.id, member.clone());
        roster.stats.add(Count::Logins, 1);
        drop(roster);
        Ok(Membership { admin: self, member })
    }
}

impl Membership {
    pub fn count_command(&self) {
        *self.member.last_command.lock() = Instant::now();
        let stats = &mut self.admin.roster.lock().stats;
        stats.add(Count::Queries, 1);
        stats.add(Count::Transactions, 1);
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.admin.roster.lock().members.remove(&self.member.id);
    }
}
