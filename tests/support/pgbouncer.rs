//! A real PgBouncer, to stand behind pgpin or to be compared with it.

use std::env;

use nix::sys::signal::Signal;

use super::PASSWORD;
use super::client::Client;
use super::login::Login;
use super::process::{Process, unprivileged};
use super::scratch::{Scratch, free_port};

/// Serves every database of one server to the roles of a [`Cluster`](super::Cluster). `app` is its admin.
pub struct PgBouncer {
    pub port: u16,
    pub process: Process,
    pub dir: Scratch,
}

impl PgBouncer {
    /// `mode` is the `pool_mode`; `settings` are further lines for `[pgbouncer]`, which override those given here.
    #[track_caller]
    pub fn start(server_port: u16, mode: &str, pool_size: usize, settings: &str) -> Self {
        let (port, dir) = (free_port(), Scratch::new());
        let users = ["app", "other", "postgres"].map(|user| format!("\"{user}\" \"{PASSWORD}\"\n")).concat();
        let auth_file = dir.write("userlist.txt", users);
        let ini = format!(
            "[databases]\n* = host=127.0.0.1 port={server_port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {}\nadmin_users = app\n\
             pool_mode = {mode}\ndefault_pool_size = {pool_size}\nmax_client_conn = 1000\n{settings}\n",
            auth_file.display()
        );
        let binary = env::var_os("PGBOUNCER_BIN").unwrap_or_else(|| "/usr/sbin/pgbouncer".into());
        let mut command = unprivileged(binary);
        let mut process =
            Process::spawn(command.arg(dir.write("pgbouncer.ini", ini)), &dir.join("log"), Signal::SIGKILL);
        process.wait_for_port(port);
        Self { port, process, dir }
    }

    pub fn login(&self, database: &str) -> Login {
        Login::new(self.port, database)
    }

    #[track_caller]
    pub fn connect(&self, database: &str) -> Client {
        self.login(database).connect()
    }
}
