//! A TLS session cannot move to another process. The old one keeps it, and relays the plain bytes to the new one.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use super::conn::{Conn, Read};
use crate::server::relay::Socket;
use crate::wire::Sink;

/// The most that one TLS record holds.
const READ_LEN: usize = 16 << 10;
/// How many reads one direction gets before the worker's other tasks have their turn.
const READS_PER_TURN: usize = 32;

/// Runs until either side has gone, or the client has been unreachable for `lease`.
pub async fn run(mut client: Conn, mut successor: Conn, lease: Duration) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    client.set_waker(waker.clone());
    successor.set_waker(waker);
    let mut checks = tokio::time::interval(lease / 6);
    checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut was_stuck = false;
    let relay = |cx: &mut Context<'_>| {
        while checks.poll_tick(cx).is_ready() {
            // The end of a connection is otherwise found only behind the bytes that nobody is taking.
            let is_stuck = (successor.is_blocked() && client.stream.peer_has_closed())
                || (client.is_blocked() && successor.stream.peer_has_closed());
            let is_unreachable = client.stream.unanswered_for().is_some_and(|silence| silence >= lease);
            if (std::mem::replace(&mut was_stuck, is_stuck) && is_stuck) || is_unreachable {
                return Poll::Ready(());
            }
        }
        match pass(&mut client, &mut successor) && pass(&mut successor, &mut client) {
            true => Poll::Pending,
            false => Poll::Ready(()),
        }
    };
    tokio::task::unconstrained(poll_fn(relay)).await;
    client.finish();
}

/// Passes on what it can, and says whether `from` is still open.
fn pass(from: &mut Conn, to: &mut Conn) -> bool {
    let mut scratch = [0; READ_LEN];
    to.flush();
    for turn in 1..=READS_PER_TURN {
        if to.is_blocked() {
            break;
        }
        match from.read(&mut scratch, true, turn == READS_PER_TURN) {
            Read::Pending => break,
            Read::Closed(_) => return false,
            Read::Bytes(len) => to.relay(&scratch[..len]),
        }
        to.flush();
    }
    true
}
