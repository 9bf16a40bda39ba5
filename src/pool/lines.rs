//! The line for each advisory lock, over all workers.
//!
//! The first clients of a line wait in Postgres's own queue, so order, fairness and hand-over are Postgres's. The others
//! wait in pgpin with no backend, and move up as those in front are answered. Nothing polls.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::keys::ClientKey;

/// How many clients of one line wait in Postgres. With two, the next is there already when the first gets the lock.
const AT_SERVER: usize = 2;

/// A client's place in a line. It must be given back to [`Lines::leave`].
#[derive(Debug)]
pub struct Ticket {
    line: u64,
    number: u64,
}

impl Ticket {
    pub fn line(&self) -> u64 {
        self.line
    }
}

#[derive(Debug, Default)]
pub struct Lines(Mutex<Tickets>);

#[derive(Debug, Default)]
struct Tickets {
    issued: u64,
    /// The worker and the client, by line and number.
    holders: BTreeMap<(u64, u64), (usize, ClientKey)>,
}

impl Lines {
    /// Puts a client at the end of a line, and says whether it may go to Postgres at once.
    pub fn join(&self, line: u64, worker: usize, client: ClientKey) -> (Ticket, bool) {
        let mut tickets = self.0.lock();
        tickets.issued += 1;
        let ticket = Ticket { line, number: tickets.issued };
        tickets.holders.insert((line, ticket.number), (worker, client));
        let is_in_front = tickets.is_in_front(&ticket);
        (ticket, is_in_front)
    }

    pub fn is_in_front(&self, ticket: &Ticket) -> bool {
        self.0.lock().is_in_front(ticket)
    }

    /// Returns the worker and the client that may now go to Postgres, if there is one.
    pub fn leave(&self, ticket: Ticket) -> Option<(usize, ClientKey)> {
        let mut tickets = self.0.lock();
        let was_in_front = tickets.is_in_front(&ticket);
        tickets.holders.remove(&(ticket.line, ticket.number));
        tickets.front(ticket.line).nth(AT_SERVER - 1).filter(|_| was_in_front).map(|(_, holder)| holder)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().holders.is_empty()
    }
}

impl Tickets {
    fn front(&self, line: u64) -> impl Iterator<Item = (u64, (usize, ClientKey))> {
        self.holders.range((line, 0)..=(line, u64::MAX)).take(AT_SERVER).map(|(&(_, number), &holder)| (number, holder))
    }

    fn is_in_front(&self, ticket: &Ticket) -> bool {
        self.front(ticket.line).any(|(number, _)| number == ticket.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_moves_up_in_order_and_holds_up_no_other() {
        let (lines, client) = (Lines::default(), ClientKey::default());
        let [first, second, third, fourth] = [0, 1, 2, 3].map(|worker| lines.join(7, worker, client));
        assert_eq!([first.1, second.1, third.1, fourth.1], [true, true, false, false]);
        assert!(lines.join(8, 0, client).1);
        assert_eq!(lines.leave(third.0), None);
        assert_eq!(lines.leave(second.0), Some((3, client)));
        assert_eq!(lines.leave(first.0), None);
    }
}
