//! The load generators. Each client waits for its answer before it asks again.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use tokio::task::{JoinSet, LocalSet};

use crate::connection::Connection;
use crate::reports::Offload;
use crate::support::message::{query, terminate};
use crate::support::{Client, Failure, Login, PATIENCE};
use crate::workloads::Unit;

/// Units are counted only if they start and end inside the window. A straggler's latency counts all the same.
#[derive(Clone, Copy)]
pub struct Window {
    pub start: Instant,
    pub end: Instant,
}

impl Window {
    /// Leaves a tenth of `length` to warm up in.
    pub fn soon(length: Duration) -> Self {
        let start = Instant::now() + length / 10;
        Self { start, end: start + length }
    }

    pub fn is_over(self) -> bool {
        Instant::now() >= self.end
    }
}

pub struct Tally {
    pub units: u64,
    pub micros: Histogram<u64>,
}

impl Tally {
    pub fn new() -> Self {
        Self { units: 0, micros: Histogram::new(3).expect("a supported precision") }
    }

    /// Notes a unit that has just ended.
    pub fn note(&mut self, began: Instant, window: Window) {
        let now = Instant::now();
        if now >= window.start {
            self.units += u64::from(now < window.end);
            self.micros.record((now - began).as_micros() as u64).expect("a histogram that grows");
        }
    }
}

#[derive(Default)]
pub struct Figures {
    pub rate: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub cpu_us: f64,
    pub memory_kib: f64,
    pub offload: Offload,
}

impl Figures {
    /// Of each column on its own.
    pub fn median(runs: &[Self]) -> Self {
        let median = |column: fn(&Self) -> f64| {
            let mut values: Vec<_> = runs.iter().map(column).collect();
            values.sort_by(f64::total_cmp);
            (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
        };
        Self {
            rate: median(|run| run.rate),
            p50_ms: median(|run| run.p50_ms),
            p99_ms: median(|run| run.p99_ms),
            cpu_us: median(|run| run.cpu_us),
            memory_kib: median(|run| run.memory_kib),
            offload: Offload { share: median(|run| run.offload.share), added_ms: median(|run| run.offload.added_ms) },
        }
    }
}

/// Drives all `clients` from this thread. Each sends the requests of a unit on its connections in turn.
pub fn steady(clients: Vec<Vec<Client>>, units: Vec<Unit>, window: Window) -> Result<Tally, String> {
    let shared = Rc::new((units, RefCell::new(vec![0; 256 << 10]), RefCell::new(Tally::new())));
    let count = clients.len();
    let drive = |index: usize, client: Vec<Client>| {
        let shared = shared.clone();
        async move {
            let (units, buffer, tally) = &*shared;
            let mut connections = client.into_iter().map(Connection::new).collect::<Result<Vec<_>, _>>()?;
            let mut random = fastrand::Rng::with_seed(index as u64);
            while !window.is_over() {
                let began = Instant::now();
                // Where the number of clients divides that of the units, no two clients ever want the same lock or row.
                let unit = &units[(index + count * random.usize(..units.len())) % units.len()];
                for (request, turn) in unit.iter().zip((0..connections.len()).cycle()) {
                    connections[turn].exchange(request, buffer).await?;
                }
                tally.borrow_mut().note(began, window);
            }
            // Ten thousand disconnects must not compete with the last units.
            std::io::Result::Ok(connections)
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, async {
        let mut tasks = JoinSet::new();
        clients.into_iter().enumerate().for_each(|(index, client)| drop(tasks.spawn_local(drive(index, client))));
        let ended = tokio::time::timeout_at((window.end + PATIENCE).into(), tasks.join_all()).await;
        let ended = ended.map_err(|_| "a request was never answered")?;
        ended.into_iter().try_for_each(|end| end.map(drop).map_err(|error| error.to_string()))
    })?;
    Ok(shared.2.replace(Tally::new()))
}

/// Notifies, waits until every listener has heard, and does so again.
pub fn fan_out(notifier: Client, listeners: Vec<Client>, window: Window) -> Result<Tally, String> {
    let drive = async {
        let (buffer, mut tally) = (RefCell::new(vec![0; 4096]), Tally::new());
        let mut notifier = Connection::new(notifier)?;
        let mut listeners = listeners.into_iter().map(Connection::new).collect::<Result<Vec<_>, _>>()?;
        while !window.is_over() {
            let began = Instant::now();
            notifier.exchange(&query("NOTIFY news"), &buffer).await?;
            for listener in &mut listeners {
                listener.exchange(&[], &buffer).await?;
            }
            tally.note(began, window);
        }
        std::io::Result::Ok(tally)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ended = runtime.block_on(async { tokio::time::timeout_at((window.end + PATIENCE).into(), drive).await });
    ended.map_err(|_| "a notification never arrived")?.map_err(|error| error.to_string())
}

/// Runs short sessions, one after another, on each of `clients` threads.
pub fn churn(
    login: &Login,
    clients: usize,
    request: fn(usize) -> Vec<u8>,
    farewell: &[u8],
    window: Window,
) -> Result<Tally, String> {
    let (sessions, tally) = (AtomicUsize::new(0), parking_lot::Mutex::new(Tally::new()));
    let drive = || {
        while !window.is_over() {
            let began = Instant::now();
            visit(login, request(sessions.fetch_add(1, Ordering::Relaxed)), farewell)?;
            tally.lock().note(began, window);
        }
        Ok::<_, String>(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..clients).map(|_| scope.spawn(drive)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    Ok(tally.into_inner())
}

/// The comings and goings that every steady load runs beside: up to twenty short sessions a second.
pub fn passers_by(login: &Login, window: Window) -> Result<(), String> {
    while !window.is_over() {
        visit(login, query("SELECT 1"), &terminate())?;
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// One thread of a job runner, which keeps a job's lock while it works on something other than the database.
pub fn run_jobs(login: &Login, key: usize, window: Window) -> Result<(), String> {
    let mut client = arrive(login, &[])?;
    while !window.is_over() {
        for (function, pause) in [("pg_try_advisory_lock", 50), ("pg_advisory_unlock", 0)] {
            client.try_query(format!("SELECT {function}({key})")).map_err(describe)?;
            thread::sleep(Duration::from_millis(pause));
        }
    }
    Ok(())
}

/// Logs in and sends `requests`, none of which may fail.
pub fn arrive(login: &Login, requests: &[Vec<u8>]) -> Result<Client, String> {
    let mut client = login.try_connect().map_err(describe)?;
    for request in requests {
        if let Some(error) = client.try_ask(std::slice::from_ref(request)).map_err(describe)?.error() {
            return Err(error.to_string());
        }
    }
    Ok(client)
}

pub fn describe(failure: Failure) -> String {
    match failure {
        Failure::Closed(Some(error)) => error.to_string(),
        Failure::Closed(None) => "the connection was closed".to_owned(),
        Failure::TimedOut => "a request was never answered".to_owned(),
    }
}

fn visit(login: &Login, request: Vec<u8>, farewell: &[u8]) -> Result<(), String> {
    let mut client = arrive(login, &[request])?;
    if !farewell.is_empty() && client.try_ask(&[farewell.to_vec()]) == Err(Failure::TimedOut) {
        return Err("the connection stayed open after Terminate".to_owned());
    }
    // A reset leaves no port in TIME_WAIT.
    client.crash();
    Ok(())
}
