//! What the pools of one database share, whatever their roles: the control connection and the catalog.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::catalog::CatalogWatch;
use super::connection::Connection;
use super::identity::Identity;
use super::role::Role;
use super::slot::{Lent, Slot, Vacancy};
use super::target::Target;
use crate::config::{Endpoint, LoadBalance, TargetSessionAttrs};

/// Pools with equal keys reach the same database on the same server.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct DatabaseKey {
    /// As they are named, and as they are dialled.
    hosts: Vec<Endpoint>,
    routing: Vec<String>,
    choice: (TargetSessionAttrs, LoadBalance),
    name: String,
    /// The part of the user's name by which hosted poolers choose a server.
    tenant: String,
    /// The catalog of a replica is never read.
    is_replica: bool,
}

impl DatabaseKey {
    pub fn of(target: &Target) -> Self {
        let (url, user) = (&target.url, &target.user);
        Self {
            hosts: url.hosts.iter().cloned().chain(url.endpoints()).collect(),
            routing: url.routing.clone(),
            choice: (url.target_session_attrs, url.load_balance),
            name: url.dbname.clone(),
            tenant: user.find(['.', '@']).map_or("", |at| &user[at..]).to_owned(),
            is_replica: target.is_replica(),
        }
    }
}

#[derive(Default)]
pub(super) struct Database {
    pub catalog: Arc<CatalogWatch>,
    /// It logs in as any one of the roles that are in use.
    pub control: Arc<Slot>,
    /// Wakes the keeper.
    pub nudge: Arc<Notify>,
    /// Interrupts the keeper, whose connection is in the way of a `DROP DATABASE`.
    pub evicted: Notify,
    roles: Mutex<Vec<Weak<Role>>>,
    /// The roles whose logins wait for a poll. Whoever gets the control connection next polls them all.
    unpolled: Mutex<HashMap<usize, Weak<Role>>>,
}

impl Database {
    pub fn add(&self, role: &Arc<Role>) {
        self.roles.lock().push(Arc::downgrade(role));
    }

    pub fn remove(&self, role: &Arc<Role>) {
        self.roles.lock().retain(|other| other.as_ptr() != Arc::as_ptr(role));
        self.unpolled.lock().remove(&Arc::as_ptr(role).addr());
        self.nudge.notify_one();
    }

    pub fn roles(&self) -> Vec<Arc<Role>> {
        self.roles.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn roles_in_use(&self) -> Vec<Arc<Role>> {
        self.roles().into_iter().filter(|role| role.is_in_use()).collect()
    }

    pub fn request_poll(&self, role: &Arc<Role>) {
        self.unpolled.lock().insert(Arc::as_ptr(role).addr(), Arc::downgrade(role));
    }

    pub fn take_poll_requests(&self) -> Vec<Arc<Role>> {
        std::mem::take(&mut *self.unpolled.lock()).values().filter_map(Weak::upgrade).collect()
    }

    pub fn is_control(&self, connection: &Connection) -> bool {
        self.control.occupant().is_some_and(|control| Arc::ptr_eq(&control.identity, &connection.identity))
    }

    /// The role that a connection has logged in as, if that is still one of the database's.
    pub fn owner_of(&self, connection: &Identity) -> Option<Arc<Role>> {
        self.roles().into_iter().find(|role| role.owns(connection))
    }

    /// Makes a connection the control connection. If it is on another server than a role's probe was, that may have moved.
    pub fn install(&self, vacancy: Vacancy, connection: Connection) -> Lent {
        let identity = connection.identity.clone();
        for role in self.roles() {
            let has_moved = role.profiles.probe().is_some_and(|probe| probe.facts.server != identity.server);
            if role.owns(&identity) {
                role.sweeps.lock().note_login();
            }
            if has_moved && !identity.target.is_balanced() {
                role.profiles.doubt();
            }
        }
        let control = vacancy.fill(connection);
        identity.target.common.permits.add_optional(&self.control);
        self.nudge.notify_one();
        control
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.nudge.notify_one();
    }
}
