//! A worker's clients whose channels a shared connection listens on: moving their channels between that and their own
//! backends, and passing on what it hears.

use bytes::Bytes;
use foldhash::{HashMap, HashSet};

use super::host::{Host, Socket, Source};
use super::mailbox::Mailbox;
use super::table::Table;
use crate::pool::{BackendKey, Capacity, ClientKey, ClientState, Counted, Scheduler};
use crate::server::listen::Subscription;
use crate::session::{Channels, Marker};
use crate::wire::{Fields, HEADER_LEN, Sink, frames};

/// A client and the backend that it is attached to.
type Pair = (ClientKey, BackendKey);

#[derive(Default)]
pub struct Listeners {
    clients: HashMap<ClientKey, Listener>,
    /// By the number of the listening connection.
    hubs: HashMap<u64, Hub>,
}

struct Listener {
    subscription: Subscription,
    _count: Counted,
    /// Its notifications come from the shared connection, as of the last marker that that has passed.
    is_served: bool,
    /// The markers that the shared connection has yet to reach.
    markers: Vec<u64>,
    mailbox: Mailbox,
    cut: Option<Cut>,
}

/// The marker from which on another process serves a client.
#[derive(Clone, Copy)]
struct Cut {
    number: u64,
    /// Once the marker has come: how many notifications in the mailbox are before it.
    before: Option<usize>,
}

#[derive(Default)]
struct Hub {
    channels: HashMap<Box<[u8]>, HashSet<ClientKey>>,
    markers: HashMap<u64, ClientKey>,
}

/// Whom a batch of notifications concerns.
#[derive(Default)]
struct Sorted {
    /// Their mailboxes were empty, and no longer are.
    notified: Vec<ClientKey>,
    /// They have all that comes before the marker from which on their own backends serve them.
    caught_up: Vec<ClientKey>,
    overflowed: Vec<ClientKey>,
}

impl Listeners {
    /// Has the shared connection serve a client from now on. With no subscription, its channels stay on its backend.
    pub(super) fn subscribed<H: Host>(&mut self, pair: Pair, subscription: Option<Subscription>, table: &mut Table<H>) {
        let (client, backend) = pair;
        let subscription = subscription.filter(|subscription| !subscription.is_lost());
        let channels = subscription.as_ref().map(|subscription| subscription.channels().clone());
        let capacity = table.pools[table.servers[backend].pool()].source.capacity();
        match subscription {
            Some(subscription) => self.subscribe(client, subscription, capacity),
            None => self.unsubscribe(client),
        }
        self.hand_over(pair, channels, table);
        table.servers[backend].flush(table.now);
    }

    /// The same for channels that are subscribed already. Nothing is flushed.
    pub(super) fn hand_over<H: Host>(
        &mut self,
        (client, backend): Pair,
        channels: Option<Channels>,
        table: &mut Table<H>,
    ) {
        let shared = channels.zip(self.mark(client));
        table.with_server(backend, |clients, core, out, _| {
            core.hand_over(clients[client].session_mut(), shared, out.buffer())
        });
    }

    /// Begins to move a client's channels back to its backend. Says whether it is a listener.
    pub(super) fn put_on_backend<H: Host>(&mut self, (client, backend): Pair, table: &mut Table<H>) -> bool {
        let Some(marker) = self.mark(client) else { return false };
        table.with_server(backend, |clients, core, out, _| {
            core.take_over(clients[client].session_mut(), marker, out.buffer())
        });
        table.servers[backend].flush(table.now);
        true
    }

    /// Passes on a listening connection's notifications. Returns the clients for which too many wait.
    pub(super) fn hear<H: Host>(
        &mut self,
        hub: u64,
        notifications: &[u8],
        table: &mut Table<H>,
        scheduler: &mut Scheduler,
    ) -> Vec<ClientKey> {
        let Sorted { notified, caught_up, overflowed } = self.sort(hub, notifications);
        notified.into_iter().for_each(|client| self.deliver(client, table, scheduler));
        for client in caught_up {
            let Some(backend) = scheduler.client(client).and_then(|(_, state)| state.backend()) else { continue };
            let Some(listener) = self.clients.get_mut(&client) else { continue };
            let socket = &mut table.clients[client].socket;
            listener.mailbox.deliver(socket, true);
            table.servers[backend].core_mut().catch_up(socket.buffer());
            socket.flush();
            scheduler.changed(backend);
        }
        overflowed
    }

    /// Sends a client the notifications that wait for it, if it is between transactions.
    #[inline]
    pub(super) fn deliver<H: Host>(&mut self, key: ClientKey, table: &mut Table<H>, scheduler: &Scheduler) {
        if self.clients.is_empty() {
            return;
        }
        let Some(listener) = self.clients.get_mut(&key).filter(|listener| !listener.mailbox.is_empty()) else { return };
        let is_busy = match scheduler.client(key) {
            Some((_, ClientState::Idle | ClientState::Waiting(_))) => false,
            Some((_, ClientState::Attached(backend))) => {
                let core = table.servers[backend].core();
                !core.is_at_rest() || core.is_in_transaction()
            }
            Some((_, ClientState::Riding(_))) | None => true,
        };
        let client = &mut table.clients[key];
        if !is_busy && !client.is_moving() && !client.session().is_in_transaction() {
            listener.mailbox.deliver(&mut client.socket, false);
        }
    }

    pub fn is_subscribed(&self, client: ClientKey, channels: &Channels) -> bool {
        self.clients.get(&client).is_some_and(|listener| listener.subscription.channels() == channels)
    }

    /// It takes the place of any that the client has, and serves the client from its first marker on.
    fn subscribe(&mut self, client: ClientKey, subscription: Subscription, pool: &Capacity) {
        let _count = pool.listeners.add();
        let mailbox = self.remove(client).unwrap_or_default();
        let channels = &mut self.hubs.entry(subscription.hub()).or_default().channels;
        subscription.channels().iter().for_each(|name| _ = channels.entry(name.into()).or_default().insert(client));
        self.clients.insert(
            client,
            Listener { subscription, _count, is_served: false, markers: Vec::new(), mailbox, cut: None },
        );
    }

    #[inline]
    pub fn unsubscribe(&mut self, client: ClientKey) {
        if !self.clients.is_empty() {
            self.remove(client);
        }
    }

    /// A new marker, at which the shared connection begins to serve a client, or stops.
    fn mark(&mut self, client: ClientKey) -> Option<Marker> {
        let (listener, number) = (self.clients.get_mut(&client)?, rand::random());
        listener.markers.push(number);
        self.hubs.get_mut(&listener.subscription.hub())?.markers.insert(number, client);
        Some(Marker { channel: Marker::channel_of(listener.subscription.hub()), number })
    }

    /// A marker for another process to send, if the client is a listener. Nothing may be delivered to the client until
    /// it [leaves](Self::leave_at_cut) or [stays](Self::uncut).
    pub fn cut(&mut self, client: ClientKey) -> Option<Marker> {
        let (listener, number) = (self.clients.get_mut(&client)?, rand::random());
        listener.cut = Some(Cut { number, before: None });
        self.hubs.get_mut(&listener.subscription.hub())?.markers.insert(number, client);
        Some(Marker { channel: Marker::channel_of(listener.subscription.hub()), number })
    }

    /// How many bytes of notifications a client that is moving is owed. `None` until its marker has come.
    pub fn owed_before_cut(&self, client: ClientKey) -> Option<usize> {
        let Some(listener) = self.clients.get(&client) else { return Some(0) };
        Some(listener.mailbox.first(listener.cut?.before?).map(<[u8]>::len).sum())
    }

    /// Unsubscribes a client, and returns those notifications.
    pub fn leave_at_cut(&mut self, client: ClientKey) -> Vec<u8> {
        let before = self.clients.get(&client).and_then(|listener| listener.cut?.before).unwrap_or(0);
        self.remove(client).unwrap_or_default().first(before).collect::<Vec<_>>().concat()
    }

    pub fn uncut(&mut self, client: ClientKey) {
        let Some(listener) = self.clients.get_mut(&client) else { return };
        if let Some((cut, hub)) = listener.cut.take().zip(self.hubs.get_mut(&listener.subscription.hub())) {
            hub.markers.remove(&cut.number);
        }
    }

    /// Serves a client of another process from that process's marker on. One transaction sends the markers of both, so
    /// no notification lies between them.
    pub fn take_over(&mut self, client: ClientKey, subscription: Subscription, pool: &Capacity, theirs: Marker) {
        self.subscribe(client, subscription, pool);
        if let Some(ours) = self.mark(client) {
            self.clients[&client].subscription.notify([ours, theirs]);
        }
    }

    /// Puts a listening connection's notifications in the mailboxes of those that it serves.
    fn sort(&mut self, hub: u64, notifications: &[u8]) -> Sorted {
        let (mut sorted, marker_channel, mut at) = (Sorted::default(), Marker::channel_of(hub), 0);
        let Some(hub) = self.hubs.get_mut(&hub) else { return sorted };
        for (_, body) in frames(notifications) {
            let frame = &notifications[at..at + HEADER_LEN + body.len()];
            at += frame.len();
            let mut fields = Fields(body.get(4..).unwrap_or_default());
            let (Ok(channel), Ok(payload)) = (fields.str(), fields.str()) else { continue };
            if channel == marker_channel.as_bytes() {
                let number = str::from_utf8(payload).ok().and_then(|digits| digits.parse().ok()).unwrap_or_default();
                let Some(client) = hub.markers.remove(&number) else { continue };
                let Some(listener) = self.clients.get_mut(&client) else { continue };
                if let Some(cut) = listener.cut.as_mut().filter(|cut| cut.number == number) {
                    cut.before = Some(listener.mailbox.count());
                    continue;
                }
                listener.markers.retain(|&awaited| awaited != number);
                listener.is_served = !listener.is_served;
                sorted.caught_up.extend((!listener.is_served).then_some(client));
                continue;
            }
            let Some(subscribers) = hub.channels.get(channel) else { continue };
            let frame = Bytes::copy_from_slice(frame);
            for client in subscribers {
                let Some(listener) = self.clients.get_mut(client).filter(|it| it.is_served) else { continue };
                sorted.notified.extend(listener.mailbox.is_empty().then_some(client));
                listener.mailbox.push(&frame);
                sorted.overflowed.extend(listener.mailbox.is_overfull().then_some(client));
            }
        }
        sorted
    }

    /// A listening connection has failed. Returns the clients that may have missed something.
    pub fn lose(&mut self, hub: u64) -> Vec<ClientKey> {
        let subscribers = self.clients.iter().filter(|(_, listener)| listener.subscription.hub() == hub);
        let (exposed, safe): (Vec<_>, Vec<_>) = subscribers.partition(|(_, it)| it.is_served || !it.markers.is_empty());
        let [exposed, safe] =
            [exposed, safe].map(|list| list.into_iter().map(|(&client, _)| client).collect::<Vec<_>>());
        safe.into_iter().for_each(|client| self.unsubscribe(client));
        exposed
    }

    /// Returns its mailbox.
    fn remove(&mut self, client: ClientKey) -> Option<Mailbox> {
        self.uncut(client);
        let Listener { subscription, markers, mailbox, .. } = self.clients.remove(&client)?;
        let hub = self.hubs.get_mut(&subscription.hub())?;
        markers.iter().for_each(|number| _ = hub.markers.remove(number));
        for name in subscription.channels().iter() {
            if hub.channels.get_mut(name).is_some_and(|clients| clients.remove(&client) && clients.is_empty()) {
                hub.channels.remove(name);
            }
        }
        if hub.channels.is_empty() {
            self.hubs.remove(&subscription.hub());
        }
        Some(mailbox)
    }
}
