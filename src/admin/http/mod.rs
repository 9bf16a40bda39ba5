//! The HTTP port: `/`, `/metrics`, `/healthz` and `/readyz`. Nothing here changes anything.

mod guard;
mod metrics;
mod page;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use self::guard::Caller;
use super::Admin;
use super::lock_scan::LockScan;
use super::scanner::Reach;
use crate::auth::startup::TLS_HANDSHAKE;
use crate::net::Stream;
use crate::server::acceptor::Acceptor;
use crate::server::costs::{self, Grouping};
use crate::server::{Scope, throttle};

/// Past this many the oldest is closed, so that silent connections cannot keep a probe out.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_LEN: usize = 16 * 1024;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);

type Response = hyper::Response<Full<Bytes>>;

struct Site {
    admin: Arc<Admin>,
    acceptor: Arc<Acceptor>,
    is_on_loopback: bool,
    labelled: Mutex<metrics::Labelled>,
    /// Each of these is done for one request at a time, so that a flood cannot crowd out the workers, the watchdog or
    /// Postgres.
    checking: Semaphore,
    drawing: Semaphore,
    probing: Semaphore,
    scraping: Semaphore,
}

impl Admin {
    /// Serves HTTP until this future is dropped.
    pub async fn http(self: Arc<Self>, listener: TcpListener, acceptor: Arc<Acceptor>) {
        let site = Arc::new(Site {
            admin: self,
            acceptor,
            is_on_loopback: listener.local_addr().is_ok_and(|address| address.ip().to_canonical().is_loopback()),
            labelled: Mutex::default(),
            checking: Semaphore::new(1),
            drawing: Semaphore::new(1),
            probing: Semaphore::new(1),
            scraping: Semaphore::new(1),
        });
        let mut connections = VecDeque::<JoinHandle<()>>::new();
        loop {
            match listener.accept().await {
                Ok((stream, from)) => {
                    connections.retain(|connection| !connection.is_finished());
                    if connections.len() == MAX_CONNECTIONS {
                        connections.pop_front().inspect(|oldest| oldest.abort());
                    }
                    let site = site.clone();
                    connections.push_back(tokio::spawn(async move {
                        if let Err(error) = site.serve(stream, from).await {
                            debug!(%from, %error, "HTTP connection failed");
                        }
                    }));
                }
                Err(error) => {
                    warn!(%error, "cannot accept an HTTP connection");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

impl Site {
    async fn serve(&self, stream: TcpStream, from: SocketAddr) -> io::Result<()> {
        let stream = timeout(HEAD_TIMEOUT, self.secure(stream)).await??;
        let caller = Caller { from, tls: stream.is_tls() };
        let service = service_fn(|request| async move { Ok::<_, Infallible>(self.respond(request, caller).await) });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(MAX_HEAD_LEN)
            .serve_connection(TokioIo::new(stream), service);
        timeout(CONNECTION_TIMEOUT, connection).await?.map_err(io::Error::other)
    }

    /// Shakes hands if the caller begins with that, under the certificate that clients of Postgres see.
    async fn secure(&self, stream: TcpStream) -> io::Result<Stream> {
        let mut first = [0];
        stream.peek(&mut first).await?;
        let Some(mut config) = self.acceptor.tls().filter(|_| first == [TLS_HANDSHAKE]) else {
            return Ok(stream.into());
        };
        Arc::make_mut(&mut config).alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        Stream::from(stream).accept_tls(config, &[]).await
    }

    async fn respond(&self, request: Request<Incoming>, caller: Caller) -> Response {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return with(plain(StatusCode::METHOD_NOT_ALLOWED, "this port is read-only"), header::ALLOW, "GET, HEAD");
        }
        let shared = &self.admin.shared;
        match request.uri().path() {
            // Every worker must answer for a snapshot, so one that is stuck fails the probe.
            "/healthz" => {
                let _turn = self.probing.acquire().await;
                shared.snapshot(Scope::Active).await;
                plain(StatusCode::OK, "ok")
            }
            "/readyz" if self.admin.is_ending() => plain(StatusCode::SERVICE_UNAVAILABLE, "draining"),
            "/readyz" => plain(StatusCode::OK, "ready"),
            "/" | "/metrics" if self.is_on_loopback && !guard::names_this_machine(request.headers()) => {
                plain(StatusCode::MISDIRECTED_REQUEST, "ask for localhost or an IP address")
            }
            "/metrics" => {
                let _turn = self.scraping.acquire().await;
                let (mut snapshot, mut scan) = (shared.snapshot(Scope::Active).await, LockScan::default());
                if metrics::needs_locks(&snapshot) {
                    (snapshot, scan) = self.admin.scan_locks(Reach::InUse).await;
                }
                let text = metrics::render(&self.admin, &snapshot, &scan, &mut self.labelled.lock());
                response(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text)
            }
            // With no challenge, a browser neither asks for the password nor sends it.
            "/" if !self.is_on_loopback && !caller.is_private() => plain(
                StatusCode::FORBIDDEN,
                "this page takes a password: use https://, which needs tls.cert and tls.key, or a tunnel to loopback",
            ),
            "/" if !self.is_on_loopback && !self.is_admin(request.headers(), caller).await => {
                let refusal = plain(StatusCode::UNAUTHORIZED, "log in as one of pgpin's admins");
                with(refusal, header::WWW_AUTHENTICATE, r#"Basic realm="pgpin", charset="UTF-8""#)
            }
            "/" => self.page(&page::Choice::parse(request.uri().query().unwrap_or_default())).await,
            _ => plain(StatusCode::NOT_FOUND, "there is /, /metrics, /healthz and /readyz"),
        }
    }

    async fn is_admin(&self, headers: &HeaderMap, Caller { from, tls }: Caller) -> bool {
        let Some((user, password)) = guard::basic_login(headers) else { return false };
        let _turn = self.checking.acquire().await;
        // The password comes first, so that the time taken does not tell who is an admin.
        let is_admin = self.acceptor.check_password(&user, &password, from, tls).await
            && self.admin.shared.config().admins.contains(&user);
        const REFUSED: &str = "login to the status page refused";
        if !is_admin && throttle::admits(REFUSED, None, from.ip()) {
            warn!(%from, ?user, "{REFUSED}");
        }
        is_admin
    }

    async fn page(&self, choice: &page::Choice) -> Response {
        let _turn = self.drawing.acquire().await;
        let (snapshot, scan) = self.admin.scan_locks(Reach::InUse).await;
        let costs = costs::read(&self.admin.shared, Grouping::Statement).await;
        let html = page::render(&self.admin, &snapshot, &scan, &costs, choice);
        let response = response(StatusCode::OK, "text/html; charset=utf-8", html);
        with(response, header::CONTENT_SECURITY_POLICY, &page::policy())
    }
}

fn plain(status: StatusCode, line: &str) -> Response {
    response(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn response(status: StatusCode, content_type: &str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    headers.into_iter().fold(response, |response, (name, value)| with(response, name, value))
}

fn with(mut response: Response, name: HeaderName, value: &str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_str(value).expect("pgpin's own headers are ASCII"));
    response
}
