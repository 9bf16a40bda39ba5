//! One client that listens to a counter, and advances it now and then. For as long as its connection lasts, it must hear
//! every value once and in order.

use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::scene::{LEASE, Scene};
use crate::setback::{Setback, attempt};
use crate::support::Client;

pub const SCHEMA: &str = "
    CREATE TABLE beats AS SELECT 0 AS n;
    CREATE FUNCTION beat() RETURNS int LANGUAGE sql AS $$
        UPDATE beats SET n = n + 1; SELECT pg_notify('beat', n::text) FROM beats; SELECT n FROM beats$$";

pub fn listen(scene: &Scene, mut random: Rng) {
    while scene.running.get() {
        thread::sleep(Duration::from_millis(random.u64(..200)));
        if let Err(setback) = session(scene, &mut random)
            && !setback.is_due_to_a_fault()
        {
            scene.lock().history.complaints.push(format!("{setback}, for a listener"));
        }
    }
}

fn session(scene: &Scene, random: &mut Rng) -> Result<(), Setback> {
    let login = scene.logins[random.usize(..2)].clone().param("lock_timeout", &LEASE.as_millis().to_string());
    let (client, mut last) = (&mut login.try_connect()?, None);
    attempt(client, "LISTEN beat", random.bool())?;
    while scene.running.get() && random.usize(..50) > 0 {
        thread::sleep(Duration::from_millis(random.u64(..100)));
        let beats = random.bool();
        let value = attempt(client, if beats { "SELECT beat()" } else { "SELECT n FROM beats" }, random.bool())?;
        scene.lock().history.notifications += follow(client, &mut last)?;
        if beats && last < value.parse().ok() {
            return Err(Setback::WrongAnswer(format!("its own beat {value} did not come behind {last:?}")));
        }
    }
    Ok(())
}

/// Checks the notifications that have come since the last call, and counts them.
fn follow(client: &mut Client, last: &mut Option<u64>) -> Result<usize, Setback> {
    let count = client.notifications.len();
    for (_, payload) in client.notifications.drain(..) {
        if let Some(last) = last {
            Setback::unless_equal("a notification", &payload, &(*last + 1).to_string())?;
        }
        *last = payload.parse().ok();
    }
    Ok(count)
}
