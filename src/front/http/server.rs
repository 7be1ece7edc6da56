//! The routes, the connections that reach them, and the daemon's life from readiness to draining.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Extension;
use axum::http::StatusCode;
use axum::routing::{get, post};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use sd_notify::NotifyState;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use super::error::ApiError;
use super::guard::{self, Guard};
use super::{dashboard, examples, lookup, mcp, ollama, openai, responses, status};
use crate::app::{Daemon, Reloader, ServeSettings};

/// Further connections wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 256;
/// A connection is closed if it takes longer over a request's head, or sits idle for longer.
const HEAD_TIME: Duration = Duration::from_secs(15);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// A connection is closed if its client takes nothing of a reply for this long.
const STALL_TIME: Duration = Duration::from_secs(30);
const DRAIN_TIME: Duration = Duration::from_secs(30);
/// Accepting fails while file descriptors are short, and would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// These threads only move bytes; the cores belong to the model.
const NETWORK_THREADS: usize = 2;
const COMPUTE_THREADS: usize = 4;

pub struct Server {
    guard: Guard,
    listener: std::net::TcpListener,
}

impl Server {
    /// Takes the port and reads the key. These can be refused quickly, so they come before the model is loaded.
    pub fn bind(settings: &ServeSettings) -> Result<Self> {
        let (guard, address) = (Guard::new(settings)?, settings.address()?);
        let listener =
            std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { guard, listener })
    }

    /// Runs the daemon until it is told to stop.
    pub fn run(self, daemon: &Arc<Daemon>) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(NETWORK_THREADS)
            .max_blocking_threads(COMPUTE_THREADS)
            .enable_all()
            .build()?;
        let (own, meter) = (daemon.clone(), Some(daemon.service.meter.clone()));
        let outcome = daemon.prepare_tools().and_then(|()| {
            let reloader = Reloader::start(&daemon.service.served, meter, move || own.prepare_tools())?;
            runtime.block_on(serve(daemon, self, &reloader))
        });
        daemon.stop();
        runtime.shutdown_background();
        outcome
    }
}

fn routes(daemon: &Arc<Daemon>, guard: Guard) -> axum::Router {
    let no_route = "there is no such route; chat is at /v1/chat/completions, /v1/responses and /api/chat";
    let wrong_method = "this route does not take that method";
    let store = Extension(Arc::new(responses::Store::default()));
    axum::Router::new()
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/responses", post(responses::create).layer(store))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/v1/embeddings", post(lookup::openai_embeddings))
        .route("/v1/search", post(lookup::search))
        .route("/v1/examples", get(examples::list).post(examples::add).delete(examples::remove))
        .route("/v1/stats", get(status::stats))
        .route("/api/chat", post(ollama::chat))
        .route("/api/generate", post(ollama::generate))
        .route("/api/embed", post(lookup::ollama_embeddings))
        .route("/api/tags", get(ollama::tags))
        .route("/api/ps", get(ollama::running))
        .route("/api/show", post(ollama::show))
        .route("/api/pull", post(ollama::pull))
        .route("/api/version", get(ollama::version))
        .route("/mcp", post(mcp::route))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .merge(dashboard::routes())
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, "not_found", no_route))
        .method_not_allowed_fallback(async move || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", wrong_method)
        })
        .layer(axum::middleware::from_fn_with_state((Arc::new(guard), daemon.clone()), guard::guard))
        .with_state(daemon.clone())
}

/// Serves until SIGTERM or SIGINT, then lets requests in progress end. A second signal cuts that short.
async fn serve(daemon: &Arc<Daemon>, Server { guard, listener }: Server, reloader: &Reloader) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    listener.set_nonblocking(true)?;
    let (listener, connections) = (TcpListener::from_std(listener)?, GracefulShutdown::new());
    tracing::info!("listening on http://{}", listener.local_addr()?);
    notify(NotifyState::Ready);
    tokio::spawn(watchdog(daemon.clone()));
    let reload_on_hangup = async {
        while hangup.recv().await.is_some() {
            reloader.reload();
        }
    };
    tokio::select! {
        outcome = accept(listener, routes(daemon, guard), &connections) => outcome?,
        () = reload_on_hangup => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(NotifyState::Stopping);
    tracing::info!("stopping, with {} chat requests to finish", daemon.chats.in_progress());
    tokio::select! {
        _ = tokio::time::timeout(DRAIN_TIME, connections.shutdown()) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

async fn accept(listener: TcpListener, routes: axum::Router, connections: &GracefulShutdown) -> Result<()> {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_buf_size(MAX_HEAD_BYTES);
    loop {
        let place = places.clone().acquire_owned().await?;
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        // A connection that lacks these options still works.
        _ = tune(&stream);
        let connection =
            http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes.clone()));
        let connection = connections.watch(connection);
        tokio::spawn(async move {
            _ = connection.await;
            drop(place);
        });
    }
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let milliseconds = STALL_TIME.as_millis() as libc::c_uint;
    let (value, size) = ((&raw const milliseconds).cast(), size_of_val(&milliseconds) as libc::socklen_t);
    // SAFETY: the socket is open, and `value` points to `size` bytes for the length of the call.
    match unsafe {
        libc::setsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, value, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Tells systemd that both this runtime and the model thread still work.
async fn watchdog(daemon: Arc<Daemon>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        if !daemon.service.model.worker.is_stuck() {
            notify(NotifyState::Watchdog);
        }
        tokio::time::sleep(limit / 3).await;
    }
}

/// Does nothing outside systemd.
fn notify(state: NotifyState) {
    _ = sd_notify::notify(&[state]);
}
