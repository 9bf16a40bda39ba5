//! The pgpin binary, run as a user would run it.

use std::env;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;

use super::client::Client;
use super::login::Login;
use super::process::Process;
use super::scratch::{Scratch, free_port};
use super::wait::{PATIENCE, eventually};

/// A pgpin that is killed when dropped.
///
/// In its files, arguments and variables, `{port}`, `{http_port}` and `{dir}` stand for the fields of those names.
/// `dir` is also its working directory.
pub struct Pgpin {
    pub port: u16,
    pub http_port: u16,
    pub process: Process,
    pub dir: Scratch,
    launch: Launch,
}

/// How to start one.
#[derive(Clone)]
pub struct Launch {
    port: u16,
    http_port: u16,
    args: Vec<String>,
    files: Vec<(String, String)>,
    variables: Vec<(String, String)>,
}

impl Pgpin {
    /// Serves from `pgpin.toml`, which must have `listen = ["127.0.0.1:{port}"]`.
    #[track_caller]
    pub fn toml(text: &str) -> Self {
        Self::launch().file("pgpin.toml", text).arg("pgpin.toml").start()
    }

    /// Serves from `pgbouncer.ini`, which must have `listen_port = {port}`, beside `userlist.txt`.
    #[track_caller]
    pub fn ini(text: &str, userlist: &str) -> Self {
        Self::launch().file("pgbouncer.ini", text).file("userlist.txt", userlist).arg("pgbouncer.ini").start()
    }

    /// Serves with no file.
    #[track_caller]
    pub fn url(url: &str) -> Self {
        Self::launch().arg(url).arg("--listen").arg("127.0.0.1:{port}").start()
    }

    pub fn launch() -> Launch {
        Launch { port: free_port(), http_port: free_port(), args: vec![], files: vec![], variables: vec![] }
    }

    /// The binary alone, for subcommands.
    pub fn command() -> Command {
        let binary = env::var_os("PGPIN_BIN").unwrap_or_else(|| OsString::from(env!("CARGO_BIN_EXE_pgpin")));
        let mut command = Command::new(std::path::absolute(binary).unwrap());
        // pgpin reads these, and the files of libpq's in the home directory.
        let names = env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_encoded_bytes().starts_with(b"PG") || name == "DATABASE_URL") {
            command.env_remove(name);
        }
        command.env("HOME", "/nonexistent");
        command
    }

    /// How `app` logs in to `database` through this pgpin.
    pub fn login(&self, database: &str) -> Login {
        Login::new(self.port, database)
    }

    #[track_caller]
    pub fn connect(&self, database: &str) -> Client {
        self.login(database).connect()
    }

    /// A connection to the console as `app`, who must be an admin.
    #[track_caller]
    pub fn console(&self) -> Client {
        self.connect("pgpin")
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Waits for a line of the log that has `text` in it, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let find = || self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
        eventually(&format!("{text:?} in pgpin's log"), || find().is_some());
        find().unwrap()
    }

    /// Writes or replaces a file in `dir`.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        self.dir.write(name, self.launch.fill(text, &self.dir))
    }

    /// Kills it if it still runs, and starts it again on the same ports.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.end();
        self.process = self.launch.run_in(&self.dir);
        self.process.wait_until_serving(self.port);
    }

    /// Starts another with `--takeover`, which takes this one's place here and adds to its log. Returns the old process.
    #[track_caller]
    pub fn upgrade(&mut self) -> Process {
        let takeovers = |pgpin: &Self| pgpin.log().matches("has taken over the sockets").count();
        let (before, new) = (takeovers(self), self.launch.clone().arg("--takeover").run_in(&self.dir));
        let old = std::mem::replace(&mut self.process, new);
        eventually("the takeover", || takeovers(self) > before);
        old
    }

    /// The status and body of a GET to `http_port`.
    #[track_caller]
    pub fn http_get(&self, path: &str) -> (u16, String) {
        let address = (Ipv4Addr::LOCALHOST, self.http_port);
        eventually("pgpin's HTTP port", || TcpStream::connect(address).is_ok());
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let request = format!("GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{}\r\n\r\n", self.http_port);
        stream.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").expect("an HTTP response");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
    }

    /// The sum of a metric's series whose labels contain `labels`. Panics if `/metrics` does not name the metric.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &str) -> f64 {
        let (_, page) = self.http_get("/metrics");
        assert!(page.contains(name), "no metric {name} in:\n{page}");
        let series = page.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        let chosen = series.filter(|(rest, _)| (rest.is_empty() || rest.starts_with('{')) && rest.contains(labels));
        chosen.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
    }
}

impl Launch {
    pub fn arg(mut self, arg: &str) -> Self {
        self.args.push(arg.to_owned());
        self
    }

    pub fn file(mut self, name: &str, text: &str) -> Self {
        self.files.push((name.to_owned(), text.to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Uses a port chosen beforehand, for `{port}`.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Starts it and waits until it accepts connections.
    #[track_caller]
    pub fn start(self) -> Pgpin {
        let mut pgpin = self.spawn();
        pgpin.process.wait_until_serving(pgpin.port);
        pgpin
    }

    /// Starts it and does not wait.
    pub fn spawn(self) -> Pgpin {
        let dir = Scratch::new();
        for (name, text) in &self.files {
            dir.write(name, self.fill(text, &dir));
        }
        Pgpin { port: self.port, http_port: self.http_port, process: self.run_in(&dir), dir, launch: self }
    }

    fn run_in(&self, dir: &Scratch) -> Process {
        let mut command = Pgpin::command();
        command.current_dir(dir.path()).args(self.args.iter().map(|arg| self.fill(arg, dir)));
        command.envs(self.variables.iter().map(|(name, value)| (name, self.fill(value, dir))));
        Process::spawn(&mut command, &dir.join("output.log"), Signal::SIGKILL)
    }

    fn fill(&self, text: &str, dir: &Scratch) -> String {
        text.replace("{port}", &self.port.to_string())
            .replace("{http_port}", &self.http_port.to_string())
            .replace("{dir}", dir.path().to_str().unwrap())
    }
}
