//! Throwaway Postgres servers.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use nix::sys::signal::Signal;

use super::PASSWORD;
use super::certs::{Authority, Certificate, write_key};
use super::client::Client;
use super::database::Database;
use super::login::Login;
use super::process::{Process, output_of, unprivileged};
use super::scratch::{Scratch, free_port};
use super::wait::eventually;

/// A running server, on `127.0.0.1` and on a Unix socket, that asks for SCRAM.
///
/// Its roles, all with [`PASSWORD`]: `postgres` (superuser), `app` (may create databases and `SET ROLE tenant`) and
/// `other`; `tenant` cannot log in. Its only database is `postgres` until [`Cluster::database`] is called.
pub struct Cluster {
    pub port: u16,
    server: Option<Process>,
    env: Vec<(&'static str, &'static str)>,
    dir: Scratch,
}

impl Cluster {
    /// The server of this test binary. A test that stops or reconfigures a server starts its own.
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Cluster> =
            LazyLock::new(|| Cluster::builder().conf("max_connections = 500\nmax_prepared_transactions = 20").start());
        &SHARED
    }

    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// Creates an empty database with a name of its own.
    pub fn database(&self) -> Database {
        Database::create(self.port, None, "")
    }

    /// The same, with this name and these options of `CREATE DATABASE`.
    pub fn database_named(&self, name: &str, options: &str) -> Database {
        Database::create(self.port, Some(name), options)
    }

    /// A superuser's connection to the database `postgres`.
    pub fn admin(&self) -> Client {
        Login::superuser(self.port, "postgres").connect()
    }

    /// As `server_version_num` has it: 150004.
    pub fn version(&self) -> u32 {
        self.admin().sql("SHOW server_version_num").parse().unwrap()
    }

    /// The stored form of a role's password.
    pub fn verifier(&self, role: &str) -> String {
        self.admin().sql_with("SELECT rolpassword FROM pg_authid WHERE rolname = $1", &[role])
    }

    pub fn socket_dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.join("data")
    }

    /// The postmaster.
    pub fn process(&self) -> &Process {
        self.server.as_ref().expect("the server is running")
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.join("log")).unwrap()).into_owned()
    }

    /// A fast shutdown.
    pub fn stop(&mut self) {
        let mut server = self.server.take().expect("the server is running");
        server.signal(Signal::SIGINT);
        server.wait();
    }

    /// An immediate shutdown: the next start goes through recovery.
    pub fn crash(&mut self) {
        self.server = None;
    }

    /// Starts the server again on the same port, stopping it first if it runs.
    pub fn restart(&mut self) {
        if self.server.is_some() {
            self.stop();
        }
        let mut postgres = unprivileged(program("postgres"));
        postgres.arg("-D").arg(self.data_dir()).arg("-k").arg(self.dir.path()).arg("-p").arg(self.port.to_string());
        let mut server = Process::spawn(postgres.envs(self.env.clone()), &self.dir.join("log"), Signal::SIGQUIT);
        let (pid_file, pid) = (self.data_dir().join("postmaster.pid"), format!("{}\n", server.pid()));
        server.wait_until_ready(|| {
            let state = fs::read_to_string(&pid_file).unwrap_or_default();
            state.starts_with(&pid) && state.trim_end().ends_with("ready")
        });
        self.server = Some(server);
    }

    /// A hot standby that streams from this server.
    pub fn standby(&self) -> Self {
        let mut standby = Self::vacant();
        let mut backup = unprivileged(program("pg_basebackup"));
        backup.args(["--write-recovery-conf", "--no-sync", "--checkpoint=fast", "--dbname"]);
        backup.arg(format!("host=127.0.0.1 port={} user=postgres password={PASSWORD}", self.port));
        output_of(backup.arg("-D").arg(standby.data_dir()));
        standby.restart();
        standby
    }

    /// Makes a standby the primary.
    pub fn promote(&self) {
        let mut admin = self.admin();
        admin.sql("SELECT pg_promote(wait => false)");
        eventually("the promotion", || admin.sql("SELECT pg_is_in_recovery()") == "f");
    }

    fn vacant() -> Self {
        Self { port: free_port(), server: None, env: Vec::new(), dir: Scratch::new() }
    }
}

#[derive(Default)]
pub struct ClusterBuilder {
    conf: String,
    hba: String,
    keys: Vec<(&'static str, Vec<u8>)>,
    env: Vec<(&'static str, &'static str)>,
}

impl ClusterBuilder {
    /// Adds lines to the end of postgresql.conf.
    pub fn conf(mut self, lines: &str) -> Self {
        self.conf += &format!("{lines}\n");
        self
    }

    /// Adds lines to pg_hba.conf, ahead of those that let anyone in with SCRAM.
    pub fn hba(mut self, lines: &str) -> Self {
        self.hba += &format!("{lines}\n");
        self
    }

    /// Sets a variable in the server's environment.
    pub fn env(mut self, name: &'static str, value: &'static str) -> Self {
        self.env.push((name, value));
        self
    }

    /// Turns TLS on, and accepts the client certificates that `authority` issues.
    pub fn tls(mut self, authority: &Authority, certificate: &Certificate) -> Self {
        self.keys = vec![
            ("root.crt", fs::read(&authority.cert_path).unwrap()),
            ("server.crt", fs::read(&certificate.cert_path).unwrap()),
            ("server.key", fs::read(&certificate.key_path).unwrap()),
        ];
        self.conf("ssl = on\nssl_ca_file = 'root.crt'")
    }

    pub fn start(self) -> Cluster {
        static TEMPLATE: LazyLock<Scratch> = LazyLock::new(initialise);
        self.start_from(&TEMPLATE)
    }

    /// The others are all copies of one cluster, and share its system identifier.
    pub fn start_unrelated(self) -> Cluster {
        self.start_from(&initialise())
    }

    fn start_from(self, template: &Scratch) -> Cluster {
        let mut cluster = Cluster::vacant();
        cluster.env = self.env;
        let data = cluster.data_dir();
        output_of(Command::new("cp").arg("-a").arg(template.join("data")).arg(&data));
        fs::write(data.join("postgresql.conf"), format!("{CONF}{}", self.conf)).unwrap();
        fs::write(data.join("pg_hba.conf"), format!("{}{HBA}", self.hba)).unwrap();
        for (name, pem) in &self.keys {
            write_key(&data.join(name), pem);
        }
        cluster.restart();
        cluster
    }
}

/// The path of one of Postgres's programs.
pub fn program(name: &str) -> PathBuf {
    env::var_os("PG_BIN").map_or_else(newest_installed, PathBuf::from).join(name)
}

fn newest_installed() -> PathBuf {
    let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let versions = installed.filter(|entry| entry.path().join("bin/postgres").exists());
    let newest = versions.max_by_key(|entry| entry.file_name().to_string_lossy().parse::<u32>().ok());
    newest.expect("no Postgres server found: run scripts/test, or set PG_BIN").path().join("bin")
}

/// The data directory that every cluster starts as a copy of.
fn initialise() -> Scratch {
    let dir = Scratch::new();
    let mut initdb = unprivileged(program("initdb"));
    initdb.args(["--no-sync", "--username=postgres", "--encoding=UTF8", "--locale=C", "--wal-segsize=1"]);
    output_of(initdb.arg("--auth=trust").arg(dir.join("data")));
    let roles = format!(
        "SET password_encryption = 'scram-sha-256'; ALTER ROLE postgres PASSWORD '{PASSWORD}'; \
         CREATE ROLE app LOGIN CREATEDB PASSWORD '{PASSWORD}'; CREATE ROLE other LOGIN PASSWORD '{PASSWORD}'; \
         CREATE ROLE tenant ROLE app\n"
    );
    let mut single_user = unprivileged(program("postgres"));
    single_user.args(["--single", "-F", "-c", "exit_on_error=on", "-D"]).arg(dir.join("data")).arg("postgres");
    output_of(single_user.stdin(fs::File::open(dir.write("roles.sql", roles)).unwrap()));
    dir
}

const CONF: &str = "\
listen_addresses = '127.0.0.1'
max_connections = 200
shared_buffers = 64MB
fsync = off
full_page_writes = off
autovacuum = off
jit = off
timezone = 'UTC'
password_encryption = 'scram-sha-256'
log_checkpoints = off
log_line_prefix = '%m [%p] %d '
";

const HBA: &str = "\
local all all scram-sha-256
host all all 127.0.0.0/8 scram-sha-256
host all all ::1/128 scram-sha-256
host replication all 127.0.0.0/8 scram-sha-256
";
