//! A mix of heavy and light reads beside a steady writer, with a standby. The first pool has it as a replica, and the
//! second has none.

use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::load::{self, Tally, Window};
use crate::support::{Client, Login};

pub const SCHEMA: &str = "
    CREATE TABLE orders AS
        SELECT id, id % 1000 AS customer, id % 97 AS amount FROM generate_series(0, 99999) AS id;
    ALTER TABLE orders ADD PRIMARY KEY (id);
    ANALYZE orders";
/// The line of postgresql.conf by which a standby says what it is. pgpin keeps `pg_is_in_recovery()` on the primary.
pub const STANDBY_CONF: &str = "bench.standby = 'yes'";

const WRITES_PER_SECOND: u32 = 100;
/// For each heavy read.
const LIGHT_READS: usize = 4;
const HEAVY: [&str; 3] = [
    "count(*) FROM orders WHERE customer = $n % 1000",
    "sum(amount) FROM orders WHERE id BETWEEN $n / 2 AND $n / 2 + 30000",
    "sum(amount) FROM orders WHERE amount <> $n GROUP BY customer ORDER BY 2 DESC LIMIT 10",
];
const LIGHT: &str = "amount FROM orders WHERE id = $n";

/// What moving reads to the replica has gained, and what it has cost.
#[derive(Clone, Copy, Default)]
pub struct Offload {
    /// The part of the reads' time that was spent on the replica, from 0 to 1.
    pub share: f64,
    /// The median of how much longer a heavy read takes in the pool with the replica than in the other.
    pub added_ms: f64,
}

/// Runs `load` while a client commits at a steady rate.
pub fn beside_writes<T>(login: &Login, window: Window, load: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    let write = || {
        let (mut client, mut rng, mut due) = (load::arrive(login, &[])?, Rng::with_seed(0), Instant::now());
        while due < window.end {
            ask(&mut client, &format!("UPDATE orders SET amount = amount + 1 WHERE id = {}", rng.u32(..100_000)))?;
            due += Duration::from_secs(1) / WRITES_PER_SECOND;
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
        Ok::<_, String>(())
    };
    thread::scope(|scope| {
        let writer = scope.spawn(write);
        let result = load();
        writer.join().unwrap().and(result)
    })
}

/// Each client runs the mix. Returns the reads, and the part of their time that was spent on the replica.
pub fn mix(clients: Vec<Client>, window: Window) -> Result<(Tally, f64), String> {
    let totals = parking_lot::Mutex::new((Tally::new(), [Duration::ZERO; 2]));
    let drive = |(index, mut client): (usize, Client)| {
        let mut rng = Rng::with_seed(index as u64);
        while !window.is_over() {
            let shape = if rng.usize(..=LIGHT_READS) == 0 { HEAVY[rng.usize(..HEAVY.len())] } else { LIGHT };
            let began = Instant::now();
            let is_on_replica = ask(&mut client, &read(shape, &mut rng))?;
            let (took, (tally, times)) = (began.elapsed(), &mut *totals.lock());
            tally.note(began, window);
            times[usize::from(is_on_replica)] += if began >= window.start { took } else { Duration::ZERO };
        }
        Ok::<_, String>(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            clients.into_iter().enumerate().map(|client| scope.spawn(move || drive(client))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    let (tally, [on_primary, on_replica]) = totals.into_inner();
    Ok((tally, on_replica.as_secs_f64() / (on_primary + on_replica).as_secs_f64()))
}

/// Runs each heavy read in both pools, in either order. Returns the median of the first's time less the second's.
pub fn added_ms(mut clients: [Client; 2], window: Window) -> Result<f64, String> {
    let (mut rng, mut differences) = (Rng::with_seed(0), Vec::new());
    while !window.is_over() {
        let (sql, first, mut millis) = (read(HEAVY[rng.usize(..HEAVY.len())], &mut rng), rng.usize(..2), [0.0; 2]);
        for pool in [first, 1 - first] {
            let began = Instant::now();
            ask(&mut clients[pool], &sql)?;
            millis[pool] = began.elapsed().as_secs_f64() * 1e3;
        }
        differences.extend((Instant::now() >= window.start).then_some(millis[0] - millis[1]));
    }
    differences.sort_by(f64::total_cmp);
    differences.get(differences.len() / 2).copied().ok_or("no read was completed in time".to_owned())
}

fn read(shape: &str, rng: &mut Rng) -> String {
    let rest = shape.replace("$n", &rng.u32(..100_000).to_string());
    format!("SELECT nullif(current_setting('bench.standby', true), ''), {rest}")
}

/// Says whether the standby has answered.
fn ask(client: &mut Client, sql: &str) -> Result<bool, String> {
    let reply = client.try_query(sql).map_err(load::describe)?;
    reply
        .error()
        .map_or_else(|| Ok(reply.rows().first().is_some_and(|row| row[0] == "yes")), |error| Err(error.to_string()))
}
