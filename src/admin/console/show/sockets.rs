//! PgBouncer's `SHOW CLIENTS`, `SHOW SERVERS` and `SHOW SOCKETS`: one row for each connection.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Facts;
use crate::admin::CONSOLE;
use crate::admin::console::table::{Builder, Table};
use crate::admin::text;
use crate::net::Address;
use crate::server::{BackendState, ClientState, Peer, Snapshot};

struct Socket<'a> {
    /// `C` or `S`.
    kind: &'static str,
    id: u64,
    user: String,
    database: String,
    state: &'static str,
    address: &'a Address,
    local: &'a Address,
    tls: bool,
    connected_at: Instant,
    last_request: Instant,
    wait: Duration,
    close_needed: bool,
    /// The id of the connection that it is paired with.
    link: Option<u64>,
    pid: i32,
    application: String,
    prepared_statements: usize,
}

pub fn clients(facts: &Facts<'_>) -> Table {
    columns(&client_sockets(facts), &facts.snapshot).done()
}

pub fn servers(facts: &Facts<'_>) -> Table {
    columns(&server_sockets(&facts.snapshot), &facts.snapshot).done()
}

pub fn sockets(facts: &Facts<'_>, only_active: bool) -> Table {
    let mut sockets = client_sockets(facts);
    sockets.extend(server_sockets(&facts.snapshot));
    sockets.retain(|socket| !only_active || socket.state != "idle");
    for socket in &mut sockets {
        socket.state = match (socket.kind, socket.state) {
            ("C", "waiting") => "cl_waiting",
            ("C", _) => "cl_active",
            (_, "idle") => "sv_idle",
            (_, "tested") => "sv_tested",
            _ => "sv_active",
        };
    }
    let buffers = ["recv_pos", "pkt_pos", "pkt_remain", "send_pos", "send_remain", "pkt_avail", "send_avail"];
    columns(&sockets, &facts.snapshot).zeros(&buffers).done()
}

fn client_sockets<'a>(facts: &'a Facts<'_>) -> Vec<Socket<'a>> {
    let pooled = facts.snapshot.clients.iter().map(|client| {
        let is_waiting = matches!(client.state, ClientState::Queued | ClientState::AwaitingLock(_));
        Socket {
            database: client.pool.config().database.clone(),
            state: match client.state {
                _ if is_waiting => "waiting",
                ClientState::Idle if client.backend.is_none() => "idle",
                _ => "active",
            },
            wait: if is_waiting { facts.snapshot.taken - client.since } else { Duration::ZERO },
            link: client.backend.map(|backend| backend.0),
            prepared_statements: client.prepared_statements,
            ..idle_console(client.id.0, &client.peer, text::application(&client.reported), client.since)
        }
    });
    let consoles = facts.consoles.iter().map(|console| {
        idle_console(console.id.0, &console.peer, console.application.clone(), *console.last_command.lock())
    });
    let mut sockets: Vec<_> = pooled.chain(consoles).collect();
    sockets.sort_by_key(|socket| socket.id);
    sockets
}

fn idle_console(id: u64, peer: &Peer, application: String, last_request: Instant) -> Socket<'_> {
    Socket {
        kind: "C",
        id,
        user: peer.user.to_string(),
        database: CONSOLE.to_owned(),
        state: "idle",
        address: &peer.address,
        local: &peer.local,
        tls: peer.tls,
        connected_at: peer.connected_at,
        last_request,
        wait: Duration::ZERO,
        close_needed: false,
        link: None,
        pid: 0,
        application,
        prepared_statements: 0,
    }
}

fn server_sockets(snapshot: &Snapshot) -> Vec<Socket<'_>> {
    let clients: HashMap<_, _> = snapshot.clients.iter().map(|client| (client.id, client)).collect();
    let sockets = snapshot.backends.iter().map(|backend| {
        let (config, identity) = (backend.pool.config(), &backend.identity);
        let client = backend.client.and_then(|client| clients.get(&client));
        Socket {
            kind: "S",
            id: backend.id.0,
            user: config.user.clone(),
            database: config.database.clone(),
            state: match backend.state {
                BackendState::Free => "idle",
                BackendState::Serving => "active",
                BackendState::Cleaning => "tested",
            },
            address: &identity.address,
            local: &identity.local,
            tls: identity.tls,
            connected_at: backend.connected_at,
            last_request: backend.last_used,
            wait: Duration::ZERO,
            close_needed: backend.outdated,
            link: backend.client.map(|client| client.0),
            pid: identity.pid,
            application: client.map(|client| text::application(&client.reported)).unwrap_or_default(),
            prepared_statements: backend.prepared_statements,
        }
    });
    let mut sockets: Vec<_> = sockets.collect();
    sockets.sort_by_key(|socket| socket.id);
    sockets
}

fn columns<'a, 'b>(sockets: &'a [Socket<'b>], snapshot: &Snapshot) -> Builder<'a, Socket<'b>> {
    let port = |address: &Address| i32::from(address.port().unwrap_or(0));
    let time = |at: Instant| {
        let time = humantime::format_rfc3339_seconds(snapshot.wall_clock - (snapshot.taken - at));
        time.to_string().replace('T', " ").replace('Z', " UTC")
    };
    Table::of(sockets)
        .column("type", |socket| socket.kind)
        .column("user", |socket| socket.user.as_str())
        .column("database", |socket| socket.database.as_str())
        .column("replication", |_| "none")
        .column("state", |socket| socket.state)
        .column("addr", |socket| text::host(socket.address))
        .column("port", |socket| port(socket.address))
        .column("local_addr", |socket| text::host(socket.local))
        .column("local_port", |socket| port(socket.local))
        .column("connect_time", |socket| time(socket.connected_at))
        .column("request_time", |socket| time(socket.last_request))
        .column("wait", |socket| socket.wait.as_secs() as usize)
        .column("wait_us", |socket| socket.wait.subsec_micros() as usize)
        .column("close_needed", |socket| i32::from(socket.close_needed))
        .column("ptr", |socket| socket.id.to_string())
        .column("link", |socket| socket.link.map(|link| link.to_string()).unwrap_or_default())
        .column("remote_pid", |socket| socket.pid)
        .column("tls", |socket| if socket.tls { "TLS" } else { "" })
        .column("application_name", |socket| socket.application.as_str())
        .column("prepared_statements", |socket| socket.prepared_statements)
        // PgBouncer's type is too narrow for a long life. Past it this is NULL, and `ptr` has the number.
        .column("id", |socket| i32::try_from(socket.id).ok())
}
