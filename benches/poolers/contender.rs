//! The poolers that take turns, each configured to do the same job: SCRAM, transaction pooling and no logs.

use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::process::unprivileged;
use crate::support::{Certificate, PASSWORD, Pgpin, Process, Scratch, free_port};
use crate::workloads::Workload;

const MAX_CLIENTS: usize = 15_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Direct,
    Pgpin,
    PgBouncer,
    Odyssey,
    PgDoorman,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Pgpin => "pgpin",
            Self::PgBouncer => "pgbouncer",
            Self::Odyssey => "odyssey",
            Self::PgDoorman => "pg_doorman",
        }
    }
}

pub struct Contender {
    pub kind: Kind,
    binary: PathBuf,
}

/// How to reach Postgres, whose one database is `app`.
pub struct Upstream<'a> {
    pub port: u16,
    /// That of a standby, which pgpin's first pool has as a replica.
    pub standby_port: Option<u16>,
    pub verifier: String,
    /// For the pooler to show to its clients, if both sides use TLS.
    pub certificate: Option<&'a Certificate>,
    /// The file of the authority that issued Postgres's certificate.
    pub authority: &'a Path,
}

pub struct Running {
    pub port: u16,
    pub process: Option<Process>,
    _dir: Scratch,
}

impl Contender {
    pub fn direct() -> Self {
        Self { kind: Kind::Direct, binary: PathBuf::new() }
    }

    pub fn pgpin() -> Self {
        Self { kind: Kind::Pgpin, binary: Pgpin::command().get_program().into() }
    }

    pub fn peer(path: &Path) -> Result<Self, String> {
        let kinds = [Kind::Pgpin, Kind::PgBouncer, Kind::Odyssey, Kind::PgDoorman];
        let kind = kinds.into_iter().find(|kind| path.ends_with(kind.name()));
        let kind =
            kind.ok_or_else(|| format!("{}: a peer must be named {:?}", path.display(), kinds.map(Kind::name)))?;
        let binary = path.canonicalize().map_err(|error| format!("{}: {error}", path.display()))?;
        Ok(Self { kind, binary })
    }

    pub fn start(&self, workload: &Workload, upstream: &Upstream) -> Running {
        let (port, dir) = (free_port(), Scratch::new());
        let site = Site { port, dir: &dir, workload, upstream };
        let (mut command, file) = match self.kind {
            Kind::Direct => return Running { port: upstream.port, process: None, _dir: dir },
            Kind::Pgpin => (Command::new(&self.binary), dir.write("pgpin.toml", site.pgpin())),
            Kind::PgBouncer => (unprivileged(&self.binary), dir.write("pgbouncer.ini", site.pgbouncer())),
            Kind::Odyssey => (Command::new(&self.binary), dir.write("odyssey.conf", site.odyssey())),
            Kind::PgDoorman => (Command::new(&self.binary), dir.write("pg_doorman.toml", site.pg_doorman())),
        };
        let mut process = Process::spawn(command.arg(file).current_dir(dir.path()), &dir.join("log"), Signal::SIGKILL);
        process.wait_for_port(port);
        Running { port, process: Some(process), _dir: dir }
    }
}

/// The database name by which clients reach a pool.
pub fn pool_name(index: usize) -> String {
    if index == 0 { "app".to_owned() } else { format!("app{index}") }
}

/// What a configuration is written from.
struct Site<'a> {
    port: u16,
    dir: &'a Scratch,
    workload: &'a Workload,
    upstream: &'a Upstream<'a>,
}

impl Site<'_> {
    fn pgpin(&self) -> String {
        let (port, server, Workload { threads, pool_size, .. }) = (self.port, self.upstream.port, self.workload);
        let tls = self.tls(|cert, key| format!("[tls]\ncert = '{cert}'\nkey = '{key}'"));
        let url = format!("postgres://127.0.0.1:{server}/app?sslmode={}", self.server_tls_mode());
        let pools = self.pools(|name| {
            let standby = self.upstream.standby_port.filter(|_| name == pool_name(0));
            let replicas =
                standby.map(|port| format!("replicas = ['postgres://127.0.0.1:{port}']")).unwrap_or_default();
            format!("[databases.{name}]\nurl = '{url}'\npool_size = {pool_size}\n{replicas}")
        });
        format!(
            "listen = ['127.0.0.1:{port}']
            threads = {threads}
            {tls}
            [limits]
            clients = {MAX_CLIENTS}
            [users.app]
            password = '{PASSWORD}'
            {pools}"
        )
    }

    fn pgbouncer(&self) -> String {
        let (port, server, pool_size) = (self.port, self.upstream.port, self.workload.pool_size);
        self.dir.write("users.txt", format!("\"app\" \"{}\"\n", self.upstream.verifier));
        let tls = self.tls(|cert, key| {
            format!("client_tls_sslmode = require\nclient_tls_cert_file = {cert}\nclient_tls_key_file = {key}")
        });
        let pools = self.pools(|name| format!("{name} = host=127.0.0.1 port={server} dbname=app"));
        let mode = self.server_tls_mode();
        format!(
            "[databases]
            {pools}
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {port}
            listen_backlog = 1024
            unix_socket_dir =
            auth_type = scram-sha-256
            auth_file = users.txt
            pool_mode = transaction
            default_pool_size = {pool_size}
            max_client_conn = {MAX_CLIENTS}
            log_connections = 0
            log_disconnections = 0
            server_tls_sslmode = {mode}
            {tls}\n"
        )
    }

    fn odyssey(&self) -> String {
        let (port, Workload { threads, pool_size, .. }) = (self.port, self.workload);
        let Upstream { port: server, verifier, .. } = self.upstream;
        // Its `require` checks the other side's certificate, so it is told the authority, and clients are only allowed.
        let (mode, authority) = (self.server_tls_mode(), self.upstream.authority.display());
        let tls = self.tls(|cert, key| format!("tls \"allow\"\ntls_cert_file \"{cert}\"\ntls_key_file \"{key}\""));
        let pools = self.pools(|name| {
            format!(
                r#"database "{name}" {{
                    user "app" {{
                        authentication "scram-sha-256"
                        password "{verifier}"
                        storage "pg"
                        storage_db "app"
                        storage_password "{PASSWORD}"
                        pool "transaction"
                        pool_size {pool_size}
                        pool_discard no
                        pool_cancel yes
                        pool_rollback yes
                        pool_reserve_prepared_statement yes
                        client_fwd_error yes
                    }}
                }}"#
            )
        });
        let dir = self.dir.path().display();
        format!(
            r#"daemonize no
            locks_dir "{dir}"
            log_format "%m\n"
            log_to_stdout yes
            log_session no
            log_stats no
            workers {threads}
            cache_coroutine 256
            listen {{
                host "127.0.0.1"
                port {port}
                backlog 1024
                {tls}
            }}
            storage "pg" {{
                type "remote"
                host "127.0.0.1"
                port {server}
                tls "{mode}"
                tls_ca_file "{authority}"
            }}
            {pools}
            "#
        )
    }

    fn pg_doorman(&self) -> String {
        let (port, Workload { threads, pool_size, own_settings, .. }) = (self.port, self.workload);
        let (Upstream { port: server, verifier, .. }, mode) = (self.upstream, self.server_tls_mode());
        let tls = self.tls(|cert, key| format!("tls_certificate = '{cert}'\ntls_private_key = '{key}'"));
        let pools = self.pools(|name| {
            format!(
                "[pools.{name}]
                server_host = '127.0.0.1'
                server_port = {server}
                server_database = 'app'
                pool_mode = 'transaction'
                [[pools.{name}.users]]
                username = 'app'
                password = '{verifier}'
                server_username = 'app'
                server_password = '{PASSWORD}'
                pool_size = {pool_size}"
            )
        });
        let admin_password = fastrand::u128(..);
        format!(
            "[general]
            host = '127.0.0.1'
            port = {port}
            worker_threads = {threads}
            max_connections = {MAX_CLIENTS}
            log_client_connections = false
            log_client_disconnections = false
            admin_username = 'admin'
            admin_password = '{admin_password}'
            sync_server_parameters = {own_settings}
            server_tls_mode = '{mode}'
            {tls}
            {pools}"
        )
    }

    fn pools(&self, write: impl Fn(String) -> String) -> String {
        (0..self.workload.pools).map(pool_name).map(write).collect::<Vec<_>>().join("\n")
    }

    /// What `write` makes of the paths of the certificate and its key, if there are any.
    fn tls(&self, write: impl Fn(&str, &str) -> String) -> String {
        let paths = self.upstream.certificate.map(|one| [&one.cert_path, &one.key_path].map(|path| path.to_str()));
        paths.map_or_else(String::new, |[cert, key]| write(cert.unwrap(), key.unwrap()))
    }

    fn server_tls_mode(&self) -> &'static str {
        if self.workload.tls { "require" } else { "disable" }
    }
}
