//! A client that sends any bytes at all, to a server that agrees to whatever it is asked or refuses it.

use std::time::Duration;

use pgpin::pool::{BackendKey, Mode, Reach};
use pgpin::server::ClientId;
use pgpin::server::relay::{self, Origin, Task};
use pgpin::session::{Backend, Session};
use pgpin::wire::backend::{self, Status};
use pgpin::wire::{Params, PgError, Severity, SqlState, Tag, frames, frontend, put_frame};

use super::Dice;
use super::events::new_world;
use super::host::{ClientInfo, Pipe, PipeEnd};
use super::server::Server;

/// The first byte is the length of the pieces that the client sends, and the second says how often the server refuses.
/// pgpin must not panic, must write only whole messages, and must come to rest.
pub fn serve_any_bytes(input: &[u8]) {
    let Some((&[piece_len, patience], bytes)) = input.split_first_chunk() else { return };
    let mut world = new_world(&mut Dice(&[]));
    let (reported, socket, mut now) = (Server::new(&[]).reported(), Pipe::default(), world.now);
    let (heard, (relay, pool)) = (socket.end(), &mut world.workers[0]);
    let (session, info) =
        (Session::new(&Params::default(), reported.clone()), ClientInfo { number: 0, timeouts: Default::default() });
    let mut client = relay::Client::new(ClientId(0), Mode::Transaction, session, socket, info, now);
    client.end_login();
    let key = relay.add_client(*pool, |_| client);

    let mut servers: Vec<Agreeable> = Vec::new();
    for piece in bytes.chunks(usize::from(piece_len) + 1).map(Some).chain([None]) {
        match piece {
            _ if relay.client(key).is_none() => break,
            Some(piece) => relay.client_sent(key, piece),
            None => relay.lose_client(key, "connection reset"),
        }
        let is_busy = |_: &usize| {
            while let Some(task) = relay.poll(Reach::All) {
                match task {
                    Task::Dial(_, dial) => {
                        let (socket, terms) = (Pipe::default(), world.terms.clone());
                        let (received, core) = (socket.end(), Backend::new(1, reported.clone(), &terms.rules));
                        let server = relay::Server::new(core, Origin::default(), terms, socket, servers.len(), now);
                        let key = relay.add_server(*pool, *dial, 1.0, Box::new(server));
                        servers.push(Agreeable { key, received, patience, count: 0, is_skipping: false });
                    }
                    Task::Parted(mut gone, ..) => relay::Socket::flush(&mut gone.socket),
                    Task::Cancel(backend) => relay.cancel_ended(backend, true),
                    Task::Identify(client, backend, _) => relay.identify(client, backend, None),
                    Task::Subscribe(client, backend, _) => relay.subscribed(client, backend, None),
                    Task::FindHolder(backend, _) if relay.client(key).is_some() => relay.explain(key, backend, None),
                    _ => {}
                }
            }
            servers.retain(|server| relay.server(server.key).is_some());
            let answers = servers.iter_mut().map(|server| (server.key, server.answer()));
            let answers: Vec<_> = answers.filter(|(_, answer)| !answer.is_empty()).collect();
            answers.iter().for_each(|(backend, answer)| relay.server_sent(*backend, answer));
            !answers.is_empty()
        };
        let most_rounds = 100 + 10 * bytes.len();
        assert!((0..most_rounds).take_while(is_busy).count() < most_rounds, "pgpin talks to the server for ever");
        now += Duration::from_millis(1);
        world.pool.refreshes.update(|count| count + 1);
        relay.set_time(now);
        relay.fire_timers();
    }
    assert_eq!(whole_len(&heard.borrow()), heard.borrow().len());
}

fn whole_len(bytes: &[u8]) -> usize {
    frames(bytes).map(|(_, body)| 5 + body.len()).sum()
}

/// Keeps to the protocol, and reads no SQL.
struct Agreeable {
    key: BackendKey,
    received: PipeEnd,
    /// It refuses one request in so many, or none if this is 0.
    patience: u8,
    count: usize,
    is_skipping: bool,
}

impl Agreeable {
    fn answer(&mut self) -> Vec<u8> {
        let len = whole_len(&self.received.borrow());
        let (requests, mut out) = (Vec::from_iter(self.received.borrow_mut().drain(..len)), Vec::new());
        for (tag, body) in frames(&requests) {
            let replies: &[(u8, &[u8])] = match tag.0 {
                b'Q' | b'E' => &[(b'C', b"SELECT 0\0")],
                b'F' => &[(b'V', b"\xff\xff\xff\xff")],
                b'P' => &[(b'1', b"")],
                b'B' => &[(b'2', b"")],
                b'C' => &[(b'3', b"")],
                b'D' if body.starts_with(b"S") => &[(b't', b"\0\0"), (b'n', b"")],
                b'D' => &[(b'n', b"")],
                _ => &[],
            };
            self.is_skipping &= tag != frontend::SYNC;
            if self.is_skipping {
                continue;
            }
            let ends_batch = b"QFS".contains(&tag.0);
            self.count += usize::from(!replies.is_empty());
            if !replies.is_empty() && self.count.is_multiple_of(self.patience.into()) {
                PgError::verbatim(SqlState::FEATURE_NOT_SUPPORTED, "no").put(&mut out, Severity::Error);
                self.is_skipping = !ends_batch;
            } else {
                replies.iter().for_each(|&(tag, body)| put_frame(&mut out, Tag(tag), |out| out.extend(body)));
            }
            if ends_batch {
                backend::put_ready(&mut out, Status::Idle);
            }
        }
        out
    }
}
