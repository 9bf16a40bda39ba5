//! The server that one workload runs against, and the measuring of one contender's turn.

use std::time::{Duration, Instant};
use std::{fs, thread};

use rustls::client::Resumption;

use crate::contender::{Contender, Kind, Upstream, pool_name};
use crate::load::{self, Figures, Tally, Window};
use crate::reports::{self, Offload};
use crate::support::message::query;
use crate::support::{Authority, Certificate, Client, Cluster, Database, Link, Login, Process, eventually_eq};
use crate::workloads::{SCHEMA, Traffic, Workload};

pub struct Stage<'a> {
    workload: &'a Workload,
    authority: Authority,
    certificate: Certificate,
    link: Option<Link>,
    database: Database,
    standby: Option<Cluster>,
    cluster: Cluster,
}

impl<'a> Stage<'a> {
    pub fn set(workload: &'a Workload) -> Self {
        let authority = Authority::new();
        let certificate = authority.server();
        let listeners = if matches!(workload.traffic, Traffic::Fanout) { workload.clients } else { 0 };
        let connections = 300 + workload.pools * 2 + workload.lock_holders + listeners;
        let conf = format!("max_connections = {connections}\nshared_buffers = 128MB\nmax_locks_per_transaction = 256");
        let builder = Cluster::builder().conf(&conf).conf("log_min_messages = fatal");
        // Whether glibc gives a backend's memory back after each large message hangs on the layout of its heap. That
        // would outweigh any difference between the poolers.
        let builder = builder.env("MALLOC_TRIM_THRESHOLD_", "100000000").env("MALLOC_MMAP_THRESHOLD_", "30000000");
        let cluster = if workload.tls { builder.tls(&authority, &certificate) } else { builder }.start();
        let database = cluster.database_named("app", "");
        database.connect().sql(SCHEMA);
        let standby = matches!(workload.traffic, Traffic::Reports).then(|| {
            database.connect().sql(reports::SCHEMA);
            let mut standby = cluster.standby();
            let conf = standby.data_dir().join("postgresql.conf");
            fs::write(&conf, fs::read_to_string(&conf).unwrap() + reports::STANDBY_CONF).unwrap();
            standby.restart();
            standby
        });
        let link = (!workload.latency.is_zero()).then(|| Link::to(cluster.port));
        link.iter().for_each(|link| link.set_delay(workload.latency / 2));
        Self { workload, authority, certificate, link, database, standby, cluster }
    }

    pub fn measure(&self, contender: &Contender, length: Duration) -> Result<Figures, String> {
        self.clear();
        let workload = self.workload;
        let upstream = Upstream {
            port: self.link.as_ref().map_or(self.cluster.port, |link| link.port),
            standby_port: self.standby.as_ref().map(|standby| standby.port),
            verifier: self.cluster.verifier("app"),
            certificate: workload.tls.then_some(&self.certificate),
            authority: &self.authority.cert_path,
        };
        let pooler = contender.start(workload, &upstream);
        let login = |client| self.login(contender, pooler.port, client);
        let process = pooler.process.as_ref();

        let open = [query("BEGIN; SELECT FROM accounts LIMIT 1")];
        let _open = gather(workload.open_transactions, |_| load::arrive(&self.database.login(), &open))?;
        let _holders = gather(workload.lock_holders, |n| {
            load::arrive(&login(n), &[query(format!("SELECT pg_advisory_lock({n}, n) FROM generate_series(1, 10) n"))])
        })?;
        let _listeners = gather(workload.job_threads / 5, |n| load::arrive(&login(n), &[query("LISTEN jobs")]))?;
        let leadership = [query("SELECT pg_advisory_lock(-1)")];
        let _leader = gather(workload.standbys.min(1), |_| load::arrive(&self.database.login(), &leadership))?;
        let mut standbys = gather(workload.standbys, |n| load::arrive(&login(n), &[]))?;
        standbys.iter_mut().for_each(|standby| standby.send(&leadership));
        let setup = [vec![query("SELECT 1")], (workload.setup)()].concat();
        // Some peers fail one login to Postgres in a few hundred, and so would never get a thousand pools open.
        let retries = if contender.kind == Kind::Pgpin { 0 } else { 2 };
        let arrive = |client| load::arrive(&login(client), &setup);
        let persist = |client| (0..retries).fold(arrive(client), |tried, _| tried.or_else(|_| arrive(client)));
        let clients = |count| gather(count, persist);

        match workload.traffic {
            Traffic::Steady { variants, unit } => {
                let connect = |client| gather(workload.connections, |_| persist(client));
                let clients = (0..workload.clients).map(connect).collect::<Result<_, _>>()?;
                let units = (0..variants).map(unit).collect();
                let (window, visitor) = (Window::soon(length), &login(0));
                thread::scope(|scope| {
                    let run_jobs = |key| scope.spawn(move || load::run_jobs(visitor, key, window));
                    let mut others: Vec<_> = (0..workload.job_threads).map(run_jobs).collect();
                    others.push(scope.spawn(|| load::passers_by(visitor, window)));
                    let figures = observe(process, &[], window, || load::steady(clients, units, window))?;
                    others.into_iter().try_for_each(|other| other.join().unwrap()).map(|()| figures)
                })
            }
            Traffic::Churn { request, farewell } => {
                clients(1)?;
                let window = Window::soon(length);
                observe(process, &[], window, || load::churn(&login(0), workload.clients, request, &farewell(), window))
            }
            Traffic::Fanout => {
                let (listeners, notifier) = (clients(workload.clients)?, load::arrive(&self.database.login(), &[])?);
                let backends = self.database.admin().sql("SELECT string_agg(pid::text, ' ') FROM pg_stat_activity");
                let (backends, window) = (Vec::from_iter(backends.split(' ')), Window::soon(length));
                observe(process, &backends, window, || load::fan_out(notifier, listeners, window))
            }
            Traffic::Reports => {
                let readers = gather(workload.clients, |_| persist(0))?;
                let (pair, window, mut share) = ([persist(0)?, persist(1)?], Window::soon(length), 0.0);
                let mix = || {
                    let (tally, on_replica) = reports::mix(readers, window)?;
                    share = on_replica;
                    Ok(tally)
                };
                let figures = reports::beside_writes(&login(0), window, || observe(process, &[], window, mix))?;
                let window = Window::soon(length);
                let added_ms = reports::beside_writes(&login(0), window, || reports::added_ms(pair, window))?;
                Ok(Figures { offload: Offload { share, added_ms }, ..figures })
            }
            Traffic::Idle => {
                let resident = || process.expect("a pooler").memory_kib("VmRSS") as f64;
                let (_first, before) = (clients(1)?, resident());
                let idlers = clients(workload.clients)?;
                thread::sleep(Duration::from_millis(300));
                Ok(Figures { memory_kib: (resident() - before) / idlers.len() as f64, ..Figures::default() })
            }
        }
    }

    /// Removes what the last turn left behind.
    fn clear(&self) {
        let mut admin = self.database.admin();
        let end = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE usename = 'app'";
        eventually_eq("the last turn's backends", "0", || admin.sql(end));
        admin.sql("VACUUM ANALYZE accounts");
    }

    fn login(&self, contender: &Contender, port: u16, client: usize) -> Login {
        let pool = if contender.kind == Kind::Direct { 0 } else { client % self.workload.pools };
        let mut login = Login::new(port, &pool_name(pool));
        if self.workload.own_settings {
            login = login.param("TimeZone", &format!("Etc/GMT+{}", client % 12));
            login = login.param("application_name", &format!("client {client}"));
        }
        if self.workload.tls {
            let mut config = self.authority.client_config(None);
            // libpq resumes no sessions.
            config.resumption = Resumption::disabled();
            login = login.tls(config);
        }
        login
    }
}

fn gather(count: usize, arrive: impl Fn(usize) -> Result<Client, String>) -> Result<Vec<Client>, String> {
    (0..count).map(arrive).collect()
}

/// Runs `load`, and reads the pooler's use of the machine at both ends of the window. The CPU of the processes in `others`
/// is added to the pooler's.
fn observe(
    pooler: Option<&Process>,
    others: &[&str],
    window: Window,
    load: impl FnOnce() -> Result<Tally, String>,
) -> Result<Figures, String> {
    let cpu_at = |moment: Instant| {
        thread::sleep(moment.saturating_duration_since(Instant::now()));
        pooler.map_or(0.0, |pooler| cpu_seconds(pooler.pid()))
            + others.iter().copied().map(backend_cpu_seconds).sum::<f64>()
    };
    thread::scope(|scope| {
        let meter = scope.spawn(|| [window.start, window.end].map(cpu_at));
        let Tally { units, micros } = load()?;
        let [before, after] = meter.join().unwrap();
        if units == 0 {
            return Err("no unit was completed in time".to_owned());
        }
        Ok(Figures {
            rate: units as f64 / (window.end - window.start).as_secs_f64(),
            p50_ms: micros.value_at_quantile(0.5) as f64 / 1e3,
            p99_ms: micros.value_at_quantile(0.99) as f64 / 1e3,
            cpu_us: (after - before) * 1e6 / units as f64,
            memory_kib: pooler.map_or(0.0, |pooler| pooler.memory_kib("VmHWM") as f64),
            ..Figures::default()
        })
    })
}

/// User and system time of all threads, or nothing if the process has gone. Linux counts them in hundredths of a second.
fn cpu_seconds(pid: impl std::fmt::Display) -> f64 {
    let Ok(stat) = fs::read_to_string(format!("/proc/{pid}/stat")) else { return 0.0 };
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
}

/// The same for a process with one thread, to the nanosecond: each of a thousand backends uses less than a hundredth.
fn backend_cpu_seconds(pid: &str) -> f64 {
    let Ok(stat) = fs::read_to_string(format!("/proc/{pid}/schedstat")) else { return 0.0 };
    stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9
}
