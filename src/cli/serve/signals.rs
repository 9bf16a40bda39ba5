//! The signals that pgpin obeys.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{self, SignalKind};

const OBEYED: [Signal; 6] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2];

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Keeps them pending until [`listen`](Self::listen), so that none kills a process whose port is already open.
    pub fn hold() -> io::Result<()> {
        Ok(SigSet::from_iter(OBEYED).thread_block()?)
    }

    pub fn listen() -> io::Result<Self> {
        let streams = OBEYED.iter().map(|&signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?)));
        let signals = Self(streams.collect::<io::Result<_>>()?);
        SigSet::from_iter(OBEYED).thread_unblock()?;
        Ok(signals)
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Signal {
        poll_fn(|cx| {
            let arrived =
                self.0.iter_mut().find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
