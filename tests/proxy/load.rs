//! Many clients at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::support::message::query;
use crate::support::{Client, World};

/// Runs `work` on `count` threads, each with its number and a client of its own.
pub fn in_parallel(world: &World, count: usize, work: impl Fn(usize, &mut Client) + Sync) {
    let clients: Vec<_> = (0..count).map(|_| world.connect()).collect();
    thread::scope(|scope| {
        for (number, mut client) in clients.into_iter().enumerate() {
            let work = &work;
            scope.spawn(move || work(number, &mut client));
        }
    });
}

/// Runs `work` while `count` other clients repeat `round` as fast as they can.
pub fn beside<T>(
    world: &World,
    count: usize,
    round: impl Fn(usize, &mut Client) + Sync,
    work: impl FnOnce() -> T,
) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            in_parallel(world, count, |number, client| {
                round(number, client);
                while !stop.load(Ordering::Relaxed) {
                    round(number, client);
                }
            })
        });
        let _stop = StopOnDrop(&stop);
        work()
    })
}

/// A new client that has sent `sql` and not read the reply.
pub fn started(world: &World, sql: &str) -> Client {
    let mut client = world.connect();
    client.send(&[query(sql)]);
    client
}
