//! The routes, the connections that reach them, and the daemon's life from readiness to draining.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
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
use super::reload::Reloader;
use super::{Gateway, dashboard, examples, guard, lookup, mcp, ollama, openai, say, status};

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

fn routes(gateway: &Arc<Gateway>) -> axum::Router {
    axum::Router::new()
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/models", get(openai::models))
        .route("/v1/models/{*name}", get(openai::model))
        .route("/v1/embeddings", post(lookup::openai_embeddings))
        .route("/v1/search", post(lookup::search))
        .route("/v1/examples", get(examples::list).post(examples::add).delete(examples::remove))
        .route("/v1/stats", get(status::stats))
        .route("/api/chat", post(ollama::chat))
        .route("/api/embed", post(lookup::ollama_embeddings))
        .route("/api/tags", get(ollama::tags))
        .route("/api/ps", get(ollama::tags))
        .route("/api/show", post(ollama::show))
        .route("/api/pull", post(ollama::pull))
        .route("/api/version", get(ollama::version))
        .route("/mcp", post(mcp::route))
        .route("/health", get(status::health))
        .route("/metrics", get(status::metrics))
        .merge(dashboard::routes())
        .fallback(async || ApiError::NotFound)
        .method_not_allowed_fallback(async || ApiError::WrongMethod)
        .layer(axum::middleware::from_fn_with_state(gateway.clone(), guard::guard))
        .with_state(gateway.clone())
}

/// Serves until SIGTERM or SIGINT, then lets requests in progress end. A second signal cuts that short.
pub async fn serve(
    gateway: &Arc<Gateway>,
    listener: std::net::TcpListener,
    reloader: &Reloader,
) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    listener.set_nonblocking(true)?;
    let (listener, connections) = (TcpListener::from_std(listener)?, GracefulShutdown::new());
    say(format_args!("listening on http://{}", listener.local_addr()?));
    notify(NotifyState::Ready);
    tokio::spawn(watchdog(gateway.clone()));
    let reload_on_hangup = async {
        while hangup.recv().await.is_some() {
            reloader.reload();
        }
    };
    tokio::select! {
        outcome = accept(listener, routes(gateway), &connections) => outcome?,
        () = reload_on_hangup => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    notify(NotifyState::Stopping);
    say(format_args!("stopping, with {} chat requests to finish", gateway.chats.in_progress()));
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
async fn watchdog(gateway: Arc<Gateway>) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    loop {
        if !gateway.worker.is_stuck() {
            notify(NotifyState::Watchdog);
        }
        tokio::time::sleep(limit / 3).await;
    }
}

/// Does nothing outside systemd.
fn notify(state: NotifyState) {
    _ = sd_notify::notify(&[state]);
}
