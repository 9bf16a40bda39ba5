//! Cancelling a backend's statement, and ending a backend.

use std::time::{Duration, Instant};

use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::access::{Access, As};
use super::connection::{Connection, send};
use super::errors::timed_out;
use super::identity::Identity;
use super::login::{Encryption, Fault, open, packet};
use super::role::Spare;
use crate::wire::{PgError, SqlState};

const CANCEL_REQUEST: u32 = 80877102;

const TERMINATE: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity($1::int4) \
    WHERE (extract(epoch FROM backend_start) * 1000000)::int8 = $2::int8";

/// How long an orphan waits for the control connection, whose link may have died with its own.
const CONTROL_WAIT: Duration = Duration::from_millis(250);

pub(super) async fn cancel(backend: &Identity) -> Result<(), PgError> {
    let sent = async { send_cancel(backend).await.map_err(|fault| fault.at(&backend.address)) };
    let Some(limit) = backend.target.connect_limit() else { return sent.await };
    let late = |_| timed_out(SqlState::UNABLE_TO_CONNECT, "the server to take a cancel", &limit);
    timeout(limit.value, sent).await.map_err(late)?
}

/// Keeps trying for a lease, after which the server has let go by itself.
pub(super) async fn terminate(access: Access, backend: Identity) -> Result<(), PgError> {
    if backend.is_indirect() {
        return Ok(());
    }
    let (began, lease) = (Instant::now(), access.role.lease());
    if let Some(mut control) = access.control_on(backend.server, As::OwnRole, CONTROL_WAIT).await {
        let orphan = backend.clone();
        let ended = backend.target.common.run(async move { end(&mut control, &orphan).await });
        if timeout(CONTROL_WAIT, ended).await == Ok(Ok(())) {
            return Ok(());
        }
    }
    loop {
        let attempt = async { end(&mut *access.beside(&backend, Spare::Reaper).await?, &backend).await };
        let error = match timeout(lease / 3, attempt).await {
            Ok(Ok(())) => return Ok(()),
            // Postgres drops no database that has a backend.
            Ok(Err(error)) if error.code() == SqlState::UNKNOWN_DATABASE => return Ok(()),
            Ok(Err(error)) => error,
            Err(_) => PgError::new(SqlState::UNABLE_TO_CONNECT, format_args!("no answer from {}", backend.address)),
        };
        if began.elapsed() > lease {
            return Err(error);
        }
        sleep((lease / 15).mul_f64(rand::random_range(0.5..1.5))).await;
    }
}

async fn send_cancel(backend: &Identity) -> Result<(), Fault> {
    let encryption = if backend.tls { Encryption::Required } else { Encryption::Off };
    let mut stream = open(&backend.target, backend.host, &backend.address, encryption).await?;
    let (pid, secret) = &backend.key_data;
    send(&mut stream, &packet(CANCEL_REQUEST, &[&pid.to_be_bytes(), &secret[..]].concat())).await?;
    // Nothing is sent back, and the close may come as a reset.
    match stream.read(&mut [0; 64]).await {
        Err(error) if error.kind() != std::io::ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}

async fn end(connection: &mut Connection, backend: &Identity) -> Result<(), PgError> {
    let started = backend.backend_start.unwrap_or_default();
    connection.query(TERMINATE, &[&backend.pid.to_string(), &started.to_string()]).await.map(drop)
}
