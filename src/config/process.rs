//! Settings of the process as a whole: its sockets, limits, log and peers.

use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::Endpoint;
use super::words::words;

pub(super) const DEFAULT_PORT: u16 = 6432;

#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    pub addresses: Vec<Endpoint>,
    pub backlog: u32,
    /// Share the port with unrelated processes, through `SO_REUSEPORT`.
    pub reuse_port: bool,
    /// Permission bits of Unix sockets.
    pub socket_mode: u32,
    /// The group of Unix sockets, by name or number.
    pub socket_group: Option<String>,
    /// Connections from these networks start with a PROXY protocol header. No others may.
    pub proxy_protocol_from: Vec<IpNet>,
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            addresses: vec![Endpoint::new("127.0.0.1", DEFAULT_PORT)],
            backlog: 4096,
            reuse_port: false,
            socket_mode: 0o777,
            socket_group: None,
            proxy_protocol_from: Vec::new(),
        }
    }
}

/// Past one of these, pgpin refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub clients: usize,
    /// Connections that have not logged in yet.
    pub logins: usize,
    pub pools: usize,
    pub statements_per_client: usize,
    pub statements_per_backend: usize,
    pub settings_per_client: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            clients: 20_000,
            logins: 4_096,
            pools: 10_000,
            statements_per_client: 20_000,
            statements_per_backend: 1_000,
            settings_per_client: 1_000,
        }
    }
}

words! {
    /// Whether several clients' reads may share one write to a backend.
    #[derive(Default)]
    Convoys {
        Off = "off",
        /// When clients are queueing anyway.
        #[default]
        On = "on",
        /// Whenever it is safe. For tests.
        Forced = "forced",
    }
}

/// Another instance, to which cancels are forwarded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Its number in a pgbouncer.ini's `[peers]`, or 0.
    pub id: u16,
    /// A name here may resolve to many instances.
    pub address: Endpoint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Log {
    pub format: LogFormat,
    pub level: LogLevel,
    /// Appended to as well as standard error, and reopened on SIGHUP.
    pub file: Option<PathBuf>,
    /// Log each login at `info` rather than `debug`.
    pub connections: bool,
    /// Log each ordinary disconnect at `info` rather than `debug`.
    pub disconnections: bool,
    /// Log each statement that takes this long, its time in the queue included.
    pub slow_statement: Option<Duration>,
}

impl Default for Log {
    fn default() -> Self {
        Self {
            format: LogFormat::Text,
            level: LogLevel::Info,
            file: None,
            connections: false,
            disconnections: false,
            slow_statement: None,
        }
    }
}

words! {
    LogFormat {
        Text = "text",
        Json = "json",
    }
}

words! {
    LogLevel {
        Error = "error",
        Warn = "warn",
        Info = "info",
        Debug = "debug",
        Trace = "trace",
    }
}
