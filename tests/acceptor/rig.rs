//! Short configs, and what several of these tests ask of a connection.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::signal::Signal;

use crate::support::pgpin::Launch;
use crate::support::{Client, Cluster, Database, Login, Pgpin, eventually};

pub const APP: &str = "users.app.password = 'secret'";

/// A database of its own, served as `db` by a pgpin whose config has `lines` too.
pub fn serve(lines: &str) -> (Pgpin, Database) {
    let db = Cluster::shared().database();
    (launch(&db, lines).start(), db)
}

pub fn launch(db: &Database, lines: &str) -> Launch {
    Pgpin::launch().file("pgpin.toml", &config(db, lines)).arg("pgpin.toml")
}

/// `lines` are dotted keys, and replace the defaults here.
pub fn config(db: &Database, lines: &str) -> String {
    let url = format!("'postgres://127.0.0.1:{}/{}'", db.port, db.name);
    let defaults = [("listen", "['127.0.0.1:{port}']"), ("threads", "1"), ("databases.db.url", &url)];
    let unset =
        defaults.iter().filter(|(key, _)| !lines.lines().any(|line| line.trim().starts_with(&format!("{key} "))));
    unset.map(|(key, value)| format!("{key} = {value}\n")).collect::<String>() + lines
}

/// Has pgpin read this config, and returns once it has or has failed to.
pub fn reload(pgpin: &Pgpin, config: &str) {
    let count =
        || ["reloaded the", "reload failed"].map(|text| pgpin.log().matches(text).count()).iter().sum::<usize>();
    let before = count();
    pgpin.write("pgpin.toml", config);
    pgpin.signal(Signal::SIGHUP);
    eventually("the reload", || count() > before);
}

#[track_caller]
pub fn current_user(login: &Login) -> String {
    login.connect().sql("SELECT current_user")
}

/// The kinds of the Authentication messages that a login went through: `[10, 11, 12, 0]` for SCRAM.
pub fn steps(client: &Client) -> Vec<u8> {
    client.greeting.tagged(b'R').map(|message| message.body[3]).collect()
}

/// Waits until a session of this database is in `pg_sleep`.
#[track_caller]
pub fn wait_for_sleep(db: &Database) {
    let sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    let mut admin = db.admin();
    eventually("a sleeping session", || admin.sql(sql) != "0");
}

pub fn proxy_header(ip: &str) -> Vec<u8> {
    format!("PROXY TCP4 {ip} 127.0.0.1 4321 6432\r\n").into_bytes()
}

/// Starts a process that takes over from `old`.
pub fn replace(old: &Pgpin, db: &Database, lines: &str) -> Pgpin {
    let new = launch(db, lines).port(old.port).arg("--takeover").spawn();
    old.wait_for_log("has taken over");
    new
}

/// Stops the load even if the test fails.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
