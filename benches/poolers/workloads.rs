//! What the clients send, and the setting that they send it in.

use std::time::Duration;

use crate::support::message::{
    bind, copy_data, copy_done, describe_portal, execute, extended, parse, query, sync, terminate,
};

pub const SCHEMA: &str = "
    CREATE UNLOGGED TABLE accounts AS
        SELECT id, 1 AS branch, 0 AS balance, ''::char(84) AS filler FROM generate_series(0, 99999) AS id;
    ALTER TABLE accounts ADD PRIMARY KEY (id);
    CREATE UNLOGGED TABLE tellers AS SELECT id, 0::bigint AS balance FROM generate_series(0, 499) AS id;
    CREATE UNLOGGED TABLE branches AS SELECT id, 0::bigint AS balance FROM generate_series(0, 49) AS id;
    ALTER TABLE tellers ADD PRIMARY KEY (id);
    ALTER TABLE branches ADD PRIMARY KEY (id);
    CREATE UNLOGGED TABLE history (teller int, branch int, account int, delta int, at timestamp);
    CREATE UNLOGGED TABLE lines AS SELECT repeat('x', 1023) AS line FROM generate_series(1, 1024);
    CREATE FUNCTION take(key bigint) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN pg_try_advisory_lock(key); END';
    CREATE FUNCTION give(key bigint) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN pg_advisory_unlock(key); END';
    CREATE FUNCTION claim(key bigint) RETURNS text LANGUAGE plpgsql AS
        $$BEGIN IF key >= 0 AND pg_try_advisory_lock(key) THEN RETURN 'yours'; END IF; RETURN 'taken'; END$$;
    CREATE FUNCTION finish(key bigint) RETURNS text LANGUAGE plpgsql AS
        $$BEGIN IF key >= 0 THEN PERFORM pg_advisory_unlock(key); END IF; RETURN 'done'; END$$";

const LOOKUP: &str = "SELECT balance FROM accounts WHERE id = $1";

pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    pub traffic: Traffic,
    pub clients: usize,
    /// What each client sends once, before the clock starts. Each ends in one ReadyForQuery.
    pub setup: fn() -> Vec<Vec<u8>>,
    /// Whether each client logs in with a time zone and an application name of its own.
    pub own_settings: bool,
    pub pools: usize,
    pub pool_size: usize,
    pub threads: usize,
    pub tls: bool,
    /// The round trip between the pooler and Postgres.
    pub latency: Duration,
    /// Direct connections that sit in a transaction meanwhile.
    pub open_transactions: usize,
    /// Further clients of the pooler that each sit on ten advisory locks meanwhile.
    pub lock_holders: usize,
    /// How many connections each client has. The requests of a unit go to them in turn.
    pub connections: usize,
    /// Further clients that meanwhile take a lock, work elsewhere for 50 ms, and unlock. Each five have a listener.
    pub job_threads: usize,
    /// Further clients that wait meanwhile for a lock that is held from outside.
    pub standbys: usize,
    /// Whether a pooler that loses locks can take this load at all.
    pub peers: bool,
    /// Whether Postgres can take this load with no pooler.
    pub direct: bool,
    /// The workload that this one is ten times the size of.
    pub ten_times: Option<&'static str>,
}

pub enum Traffic {
    /// Clients stay connected and run one unit after another, each picked from `variants` made by `unit`.
    Steady { variants: usize, unit: fn(usize) -> Unit },
    /// A unit is a whole session: a login, these messages for a unique number, a reply, and `farewell`.
    Churn { request: fn(usize) -> Vec<u8>, farewell: fn() -> Vec<u8> },
    /// A unit is a `NOTIFY` on a direct connection, until all clients have heard it. Its CPU includes Postgres's.
    Fanout,
    /// Clients run a mix of reads beside a writer, and there is a standby.
    Reports,
    /// Clients run one query and then do nothing.
    Idle,
}

/// Requests, each of which is sent once the one before has been answered.
pub type Unit = Vec<Vec<u8>>;

pub fn all() -> Vec<Workload> {
    [core(), crate::drivers::all(), width(), capacity(), scale()].into_iter().flatten().collect()
}

fn core() -> Vec<Workload> {
    vec![
        Workload { clients: 1, ..reads("one_client", "one client reads a row by key") },
        reads("simple", "50 clients read a row by key, with a simple Query"),
        steady("extended", "the same with an unnamed statement", 10_000, |n| vec![unnamed(LOOKUP, account(n))]),
        Workload {
            setup: || vec![[parse("s", LOOKUP), sync()].concat()],
            ..steady("prepared", "the same with a named statement", 10_000, |n| vec![named("s", account(n))])
        },
        steady("transaction", "BEGIN, an UPDATE and COMMIT", 10_000, |n| {
            let update = format!("UPDATE accounts SET balance = balance + 1 WHERE id = {}", account(n));
            vec![query("BEGIN"), query(update), query("COMMIT")]
        }),
        orm_reads("orm_read", "BEGIN, a read and ROLLBACK, each as an unnamed statement"),
        steady("locks", "a try-lock, a query and the unlock (other poolers lose the locks)", 5000, |key| {
            let (lock, unlock) = ("SELECT pg_try_advisory_lock($1)", "SELECT pg_advisory_unlock($1)");
            vec![unnamed(lock, key), unnamed("SELECT $1::int", key), unnamed(unlock, key)]
        }),
        bulk("many_rows", "a result of 20,000 short rows", |_| vec![query("SELECT * FROM accounts LIMIT 20000")]),
        bulk("wide_rows", "a result of four 1 MiB rows", |_| {
            vec![query("SELECT repeat('0123456789abcdef', 65536) FROM generate_series(1, 4)")]
        }),
        connections("connect_churn", "16 clients log in, run a query and log out"),
        Workload {
            traffic: Traffic::Churn {
                request: |key| query(format!("BEGIN; SELECT pg_advisory_lock({key})")),
                farewell: Vec::new,
            },
            ..connections("crash_churn", "16 clients log in, take a lock in a transaction and crash")
        },
        Workload {
            traffic: Traffic::Idle,
            clients: 3000,
            direct: false,
            ..reads("idle_memory", "the memory that each of 3,000 idle clients adds")
        },
    ]
}

fn width() -> Vec<Workload> {
    vec![
        Workload { tls: true, ..reads("tls_simple", "`simple` with TLS on both sides") },
        Workload { tls: true, ..connections("tls_churn", "`connect_churn` with full TLS handshakes") },
        bulk("copy_in", "COPY of 1 MiB to the server, in 8 KiB messages", |_| {
            let data = copy_data(format!("{}\n", "x".repeat(1023)).repeat(8)).repeat(128);
            vec![query("COPY lines FROM STDIN WHERE false"), [data, copy_done()].concat()]
        }),
        bulk("copy_out", "COPY of 1 MiB from the server", |_| vec![query("COPY lines TO STDOUT")]),
        bulk("parameter_1m", "a parameter of 1 MB", |_| {
            vec![[extended("SELECT octet_length($1::text)", &[&"x".repeat(1_000_000)]), sync()].concat()]
        }),
        Workload {
            clients: 21,
            setup: || {
                let statement = |n| parse(&format!("s{n}"), format!("{LOOKUP} AND branch < {n} + 2"));
                (0..50).map(|batch| (0..100).flat_map(|n| statement(batch * 100 + n)).chain(sync()).collect()).collect()
            },
            ..steady("named_5k", "21 clients each use 5,000 distinct prepared statements", 5000, |n| {
                vec![named(&format!("s{n}"), account(n))]
            })
        },
        Workload { own_settings: true, ..reads("settings", "`simple`, each client with settings of its own") },
        Workload {
            open_transactions: 200,
            ..steady("lock_functions", "functions that lock and unlock, with 200 transactions open", 5000, |key| {
                vec![unnamed("SELECT take($1)", key), unnamed("SELECT give($1)", key)]
            })
        },
        Workload {
            open_transactions: 200,
            ..steady("lock_logic", "the same with functions whose results do not tell what they did", 5000, |key| {
                vec![unnamed("SELECT claim($1)", key), unnamed("SELECT finish($1)", key)]
            })
        },
        Workload { latency: Duration::from_millis(1), ..reads("latency", "`simple` with the database 1 ms away") },
        Workload {
            latency: Duration::from_millis(1),
            ..orm_reads("orm_latency", "`orm_read` with the database 1 ms away")
        },
        Workload { threads: 2, ..reads("two_threads", "`simple` on two threads (PgBouncer has only one)") },
    ]
}

fn capacity() -> Vec<Workload> {
    vec![
        Workload {
            connections: 2,
            ..steady("job_fleet", "50 workers try-lock on one connection and query on another", 5000, |key| {
                let (lock, unlock) = ("SELECT pg_try_advisory_lock($1)", "SELECT pg_advisory_unlock($1)");
                vec![unnamed(lock, key), unnamed(LOOKUP, account(key)), unnamed(unlock, key)]
            })
        },
        Workload { clients: 4, job_threads: 10, ..reads("beside_jobs", "4 clients read beside two job runners") },
        Workload {
            clients: 20,
            pool_size: 20,
            standbys: 10,
            peers: false,
            ..steady("hot_key", "20 workers take turns on one lock, beside ten standbys on another", 1, |_| {
                let (lock, unlock) = ("SELECT pg_advisory_lock($1)", "SELECT pg_advisory_unlock($1)");
                vec![unnamed(lock, 1), query("SELECT pg_sleep(0.002)"), unnamed(unlock, 1)]
            })
        },
        Workload {
            traffic: Traffic::Fanout,
            clients: 1000,
            setup: || vec![query("LISTEN news")],
            peers: false,
            ..reads("fanout", "a notification reaches 1,000 listeners")
        },
        Workload {
            traffic: Traffic::Reports,
            clients: 2,
            pools: 2,
            peers: false,
            direct: false,
            ..reads("replica", "heavy and light reads with a replica, beside 100 writes a second")
        },
    ]
}

fn scale() -> Vec<Workload> {
    let clients = |name, about, clients| Workload { clients, direct: false, ..reads(name, about) };
    let pools = |name, about, pools| Workload { pools, clients: pools, pool_size: 1, ..reads(name, about) };
    let holders = |name, about, count| Workload { lock_holders: count, pool_size: count + 10, ..reads(name, about) };
    vec![
        clients("clients_1k", "`simple` with 1,000 busy clients", 1000),
        Workload { ten_times: Some("clients_1k"), ..clients("clients_10k", "the same with 10,000", 10_000) },
        pools("pools_100", "`simple` with 100 pools of one client and one backend", 100),
        Workload { ten_times: Some("pools_100"), ..pools("pools_1k", "the same with 1,000", 1000) },
        holders("held_locks_200", "`simple` beside 20 clients that hold ten locks each", 20),
        Workload { ten_times: Some("held_locks_200"), ..holders("held_locks_2k", "the same beside 200", 200) },
        bulk("statement_100k", "a statement of 100 kB", |_| long_statement(100_000)),
        Workload {
            ten_times: Some("statement_100k"),
            ..bulk("statement_1m", "a statement of 1 MB", |_| long_statement(1_000_000))
        },
    ]
}

pub fn steady(name: &'static str, about: &'static str, variants: usize, unit: fn(usize) -> Unit) -> Workload {
    Workload {
        name,
        about,
        traffic: Traffic::Steady { variants, unit },
        clients: 50,
        setup: Vec::new,
        own_settings: false,
        pools: 1,
        pool_size: 10,
        threads: 1,
        tls: false,
        latency: Duration::ZERO,
        open_transactions: 0,
        lock_holders: 0,
        connections: 1,
        job_threads: 0,
        standbys: 0,
        peers: true,
        direct: true,
        ten_times: None,
    }
}

fn reads(name: &'static str, about: &'static str) -> Workload {
    steady(name, about, 10_000, |n| vec![query(LOOKUP.replace("$1", &account(n).to_string()))])
}

fn orm_reads(name: &'static str, about: &'static str) -> Workload {
    steady(name, about, 10_000, |n| {
        let control = |sql| [parse("", sql), bind("", "", &[]), describe_portal(""), execute("", 0), sync()].concat();
        vec![control("BEGIN"), unnamed(LOOKUP, account(n)), control("ROLLBACK")]
    })
}

fn bulk(name: &'static str, about: &'static str, unit: fn(usize) -> Unit) -> Workload {
    Workload { clients: 4, ..steady(name, about, 1, unit) }
}

fn connections(name: &'static str, about: &'static str) -> Workload {
    let traffic = Traffic::Churn { request: |n| query(format!("SELECT {n}")), farewell: terminate };
    Workload { traffic, clients: 16, ..reads(name, about) }
}

/// Spreads consecutive numbers over the table.
pub fn account(n: usize) -> usize {
    n * 7919 % 100_000
}

/// What libpq sends to run a prepared statement.
fn named(statement: &str, argument: usize) -> Vec<u8> {
    [bind("", statement, &[&argument.to_string()]), describe_portal(""), execute("", 0), sync()].concat()
}

fn unnamed(sql: &str, argument: usize) -> Vec<u8> {
    [parse("", sql), named("", argument)].concat()
}

/// Many tokens, as in a bulk insert, since one long literal would be too easy on a lexer.
fn long_statement(bytes: usize) -> Unit {
    let rows: Vec<_> = (0..bytes / 100).map(|n| format!("({n:6}, '{:87}')", "text")).collect();
    vec![query(format!("SELECT count(*) FROM (VALUES {}) AS v", rows.join(",")))]
}
