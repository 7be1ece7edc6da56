//! The user's servers, each supervised by itself, on a thread of their own.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, fmt, process};

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rmcp::model::CallToolResult;
use serde::Serialize;
use serde_json::Value;
use tokio::runtime::{self, Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::Settings;
use super::child::ANCESTORS;
use super::file::{self, Endpoint, Entry};
use super::result::CallError;
use super::server::{Server, State};
use crate::base::sync::lock;
use crate::catalog::{Catalog, Tool};

const MAX_SERVERS: usize = 256;
/// Once one server is ready, each of the others gets only this share of `--start-timeout` before we go on.
const LATE_SERVER_WAIT: f64 = 0.2;

/// Dropping it stops the servers, all at once, and waits for that.
pub struct Pool {
    pub settings: Settings,
    servers: Vec<Arc<Server>>,
    generation: watch::Sender<u64>,
    stop: CancellationToken,
    /// Disconnects when the last supervisor has ended.
    stopped: Mutex<mpsc::Receiver<()>>,
    handle: Handle,
    runtime: Option<Runtime>,
}

/// How a server is doing. It holds no secret.
#[derive(Serialize)]
pub struct Status {
    pub name: String,
    /// `starting`, `ready` or `down`.
    pub state: &'static str,
    pub tools: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "server `{}` is {}", self.name, self.state)
    }
}

impl Pool {
    /// Reads the files and starts their servers, without waiting for any. `None` if there are no files.
    pub fn start(settings: &Settings) -> Result<Option<Arc<Self>>> {
        if settings.files.is_empty() {
            return Ok(None);
        }
        let generation = watch::Sender::new(0);
        let server = |entry| Arc::new(Server::new(entry, generation.clone()));
        let servers: Vec<_> = entries(&settings.files)?.into_iter().map(server).collect();
        let runtime =
            runtime::Builder::new_multi_thread().worker_threads(1).thread_name("mcp").enable_all().build()?;
        let (stop, (running, stopped)) = (CancellationToken::new(), mpsc::channel());
        for server in &servers {
            let (supervisor, running) =
                (server.clone().supervise(settings.clone(), stop.clone()), running.clone());
            runtime.spawn(async move {
                supervisor.await;
                drop(running);
            });
        }
        let (settings, stopped, handle) = (settings.clone(), Mutex::new(stopped), runtime.handle().clone());
        let pool = Self { settings, servers, generation, stop, stopped, handle, runtime: Some(runtime) };
        Ok(Some(Arc::new(pool)))
    }

    /// Waits until each server is ready or down. One that lags far behind the others is left to join later.
    pub async fn started(&self) {
        let settled = |server: &Arc<Server>| {
            let mut state = server.state.subscribe();
            async move {
                let state = state.wait_for(|state| !matches!(state, State::Starting)).await;
                state.is_ok_and(|state| matches!(*state, State::Ready(..)))
            }
        };
        let mut waiting: FuturesUnordered<_> = self.servers.iter().map(settled).collect();
        let mut wait = Duration::MAX;
        while let Ok(Some(is_ready)) = tokio::time::timeout(wait, waiting.next()).await {
            if is_ready {
                wait = self.settings.start_timeout().mul_f64(LATE_SERVER_WAIT);
            }
        }
        for late in self.status().iter().filter(|server| server.state == "starting") {
            warn!("MCP server `{}` is slow to start, so its tools are left out for now", late.name);
        }
        self.settings.rule_warnings(&self.tools()).iter().for_each(|warning| warn!("{warning}"));
    }

    /// Runs a future for a caller that has no runtime.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.handle.block_on(future)
    }

    /// Counts the changes to the tools, and tells of each.
    pub fn generation(&self) -> watch::Receiver<u64> {
        self.generation.subscribe()
    }

    /// The tools of `files`, and after them those of the healthy servers.
    pub fn catalog(&self, files: &Catalog) -> Result<Catalog> {
        Catalog::new([files.tools(), &self.tools()].concat())
    }

    fn tools(&self) -> Vec<Arc<Tool>> {
        self.servers.iter().flat_map(|server| server.tools.borrow().to_vec()).collect()
    }

    pub fn status(&self) -> Vec<Status> {
        let status = |server: &Arc<Server>| {
            let (state, error) = match &*server.state.borrow() {
                State::Starting => ("starting", None),
                State::Ready(..) => ("ready", None),
                State::Down(cause) => ("down", Some(cause.clone())),
            };
            Status { name: server.entry.name.clone(), state, tools: server.tools.borrow().len(), error }
        };
        self.servers.iter().map(status).collect()
    }

    /// Whether a tool of the configured catalog belongs to one of the servers.
    pub fn serves(&self, tool: &Tool) -> bool {
        self.server_of(tool).is_some()
    }

    fn server_of(&self, tool: &Tool) -> Option<&Arc<Server>> {
        self.servers.iter().find(|server| tool.server.as_ref() == Some(&server.entry.name))
    }

    /// Validates the arguments and makes the call. `tool` must come from a toolbox's catalog.
    pub async fn call(
        &self,
        tool: &Tool,
        arguments: &Value,
        limit: Duration,
    ) -> Result<CallToolResult, CallError> {
        let server = self.server_of(tool);
        let server = server.ok_or_else(|| CallError::NotSent(format!("no MCP server runs {tool}")))?;
        let invalid = |cause| CallError::NotSent(format!("the arguments of {tool} are invalid: {cause}"));
        tool.validate(arguments).map_err(invalid)?;
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        server.call(&tool.name, arguments, limit.min(self.settings.call_timeout())).await
    }

    /// Stops the servers and waits until they are reaped, which takes a few seconds at most.
    pub fn stop(&self) {
        self.stop.cancel();
        _ = lock(&self.stopped).recv();
    }

    /// For a command that would otherwise die of a signal at once. The servers are in process groups of
    /// their own, so Ctrl-C does not reach them.
    pub fn stop_on_signal(self: &Arc<Self>) -> Result<()> {
        let _runtime = self.handle.enter();
        for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
            let (mut signals, pool) = (signal(kind)?, Arc::downgrade(self));
            self.handle.spawn(async move {
                signals.recv().await;
                tokio::task::spawn_blocking(move || {
                    pool.upgrade().inspect(|pool| pool.stop());
                    process::exit(128 + kind.as_raw_value())
                });
            });
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.stop();
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

fn entries(files: &[PathBuf]) -> Result<Vec<Entry>> {
    let (mut entries, mut warnings) = (Vec::<Entry>::new(), Vec::new());
    let ancestors = ancestors(files)?;
    for path in files {
        for mut entry in file::read(path, &|name| env::var(name).ok(), &mut warnings)? {
            if entries.iter().any(|earlier| earlier.name == entry.name) {
                let (path, name) = (path.display(), entry.name);
                warnings.push(format!("{path}: server {name:?} is skipped: that name is taken"));
                continue;
            }
            if let Endpoint::Stdio(program) = &mut entry.endpoint {
                program.env.push((ANCESTORS.into(), ancestors.clone()));
            }
            entries.push(entry);
        }
    }
    warnings.iter().for_each(|warning| warn!("{warning}"));
    let count = entries.len();
    ensure!(count > 0, "--mcp names no server that can be used");
    ensure!(count <= MAX_SERVERS, "--mcp names {count} servers, and the limit is {MAX_SERVERS}");
    Ok(entries)
}

/// A host's own file may well list `shortlist mcp` with that same file, which would start itself for ever.
fn ancestors(files: &[PathBuf]) -> Result<String> {
    let above = env::var(ANCESTORS).unwrap_or_default();
    let mut ancestors = above.clone();
    for path in files {
        let real = path.canonicalize().unwrap_or(path.clone());
        let is_repeated = above.lines().any(|ancestor| Path::new(ancestor) == real);
        let cure = "keep the other servers in a file of their own";
        ensure!(!is_repeated, "{} lists the shortlist that reads it; {cure}", path.display());
        ancestors += &format!("{}\n", real.display());
    }
    Ok(ancestors)
}
