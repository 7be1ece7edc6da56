//! Keeps one server connected: starts it, follows its tools, checks its health and restarts it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult, JsonObject};
use rmcp::{Peer, RoleClient, ServiceError};
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Settings;
use super::file::Entry;
use super::link::{Link, list_tools};
use super::result::CallError;
use crate::catalog::Tool;

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
/// A server that stayed up this long, or answered a call, starts again from the first backoff.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// A crashed server's tools stay listed for this long, so that a quick restart changes no menu and fails no call.
const RESTART_GRACE: Duration = Duration::from_secs(3);
/// The least time between listings, however many changes a server announces.
const RELIST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub enum State {
    /// For the first time, or after a crash. Calls wait.
    Starting,
    /// The token is cancelled when the connection ends.
    Ready(Peer<RoleClient>, CancellationToken),
    /// Calls fail at once, with this cause.
    Down(String),
}

pub struct Server {
    pub entry: Entry,
    pub state: watch::Sender<State>,
    pub tools: watch::Sender<Arc<[Arc<Tool>]>>,
    /// Shared by the pool's servers. Counts the changes to their tools.
    generation: watch::Sender<u64>,
    relist: Arc<Notify>,
    calls: CallCounts,
}

#[derive(Default)]
struct CallCounts {
    begun: AtomicUsize,
    ended: AtomicUsize,
    answered: AtomicUsize,
}

/// Why a connection ended.
enum End {
    /// It had worked, so a restart may well succeed.
    Crashed,
    Failed(anyhow::Error),
}

impl Server {
    pub fn new(entry: Entry, generation: watch::Sender<u64>) -> Self {
        let (state, (tools, relist, calls)) = (watch::Sender::new(State::Starting), Default::default());
        Self { entry, state, tools, generation, relist, calls }
    }

    /// Runs until `stop`, and leaves no process behind.
    pub async fn supervise(self: Arc<Self>, settings: Settings, stop: CancellationToken) {
        let mut link = Link::default();
        stop.run_until_cancelled(self.keep_connected(&mut link, &settings)).await;
        self.state.send_replace(State::Down("shortlist is stopping".into()));
        link.close().await;
    }

    async fn keep_connected(self: &Arc<Self>, link: &mut Link, settings: &Settings) {
        let mut backoff = FIRST_BACKOFF;
        loop {
            let (started, answered) = (Instant::now(), self.calls.answered.load(SeqCst));
            let end = self.connection(link, settings).await;
            let was_stable = matches!(end, End::Crashed) && started.elapsed() >= STABLE_AFTER;
            if was_stable || self.calls.answered.load(SeqCst) != answered {
                backoff = FIRST_BACKOFF;
            }
            match end {
                End::Crashed if backoff < RESTART_GRACE => {
                    self.state.send_replace(State::Starting);
                    tokio::spawn(self.clone().withdraw_tools_unless_restarted());
                    let cause = link.close().await.unwrap_or("the connection closed".into());
                    self.warn(&format!("is restarting: {cause}"));
                }
                End::Crashed => self.go_down(link, anyhow!("it keeps closing the connection")).await,
                End::Failed(error) => self.go_down(link, error).await,
            }
            sleep(backoff).await;
            backoff = (backoff * 2).min(MAX_BACKOFF);
        }
    }

    async fn withdraw_tools_unless_restarted(self: Arc<Self>) {
        let mut state = self.state.subscribe();
        let settled = state.wait_for(|state| !matches!(state, State::Starting));
        if timeout(RESTART_GRACE, settled).await.is_err() {
            self.publish(Vec::new());
        }
    }

    async fn go_down(&self, link: &mut Link, error: anyhow::Error) {
        self.publish(Vec::new());
        let cause = self.entry.secrets.message(&link.close().await.unwrap_or(format!("{error:#}")));
        if !matches!(&*self.state.borrow(), State::Down(_)) {
            self.warn(&format!("is down, so its tools are left out: {cause}"));
        }
        self.state.send_replace(State::Down(cause));
    }

    async fn connection(&self, link: &mut Link, settings: &Settings) -> End {
        let limit = settings.start_timeout();
        let start = async {
            let peer = link.open(&self.entry.endpoint, &self.relist).await?;
            self.update_tools(list_tools(&peer).await?);
            Ok(peer)
        };
        let late = || anyhow!("it did not list its tools within {} s (--start-timeout)", limit.as_secs());
        let peer = match timeout(limit, start).await.unwrap_or_else(|_| Err(late())) {
            Ok(peer) => peer,
            Err(error) => return End::Failed(error),
        };
        let ended = CancellationToken::new();
        if let State::Down(_) = self.state.send_replace(State::Ready(peer.clone(), ended.clone())) {
            info!("MCP server `{}` is up again", self.entry.name);
        }
        let _fail_pending_calls = ended.drop_guard();
        tokio::select! {
            biased;
            () = link.broken() => End::Crashed,
            end = self.follow(&peer, settings) => end,
        }
    }

    /// Lists the tools again when the server announces a change, after a failed call, and at intervals.
    /// The listing also serves as the health check.
    async fn follow(&self, peer: &Peer<RoleClient>, settings: &Settings) -> End {
        loop {
            _ = timeout(settings.probe_interval(), self.relist.notified()).await;
            let ended_before = self.calls.ended.load(SeqCst);
            match timeout(settings.start_timeout(), list_tools(peer)).await {
                Ok(Ok(tools)) => self.update_tools(tools),
                Ok(Err(error)) if error.downcast_ref().is_some_and(is_lost_connection) => {
                    return End::Crashed;
                }
                Ok(Err(error)) => return End::Failed(error),
                // The listing may be queued behind a slow call.
                Err(_) if self.calls.begun.load(SeqCst) > ended_before => self.relist.notify_one(),
                Err(_) => return End::Failed(anyhow!("it has stopped answering")),
            }
            sleep(RELIST_PAUSE).await;
        }
    }

    fn update_tools(&self, listed: Vec<Value>) {
        let (mut tools, mut skipped) = (Vec::new(), Vec::new());
        for mut tool in listed {
            self.entry.secrets.scrub_tool(&mut tool);
            match Tool::from_value(&tool) {
                Ok(tool) => tools.push(Arc::new(tool.with_server(&self.entry.name))),
                Err(error) => skipped.push(error),
            }
        }
        if self.publish(tools)
            && let Some(first) = skipped.first()
        {
            self.warn(&format!("has {} tool(s) that cannot be used; the first: {first:#}", skipped.len()));
        }
    }

    /// Returns whether the tools differ from the last.
    fn publish(&self, mut tools: Vec<Arc<Tool>>) -> bool {
        // Some servers list in the order of a hash table, and each new order would void cached prefixes.
        tools.sort_by(|a, b| a.name.cmp(&b.name));
        let is_same =
            self.tools.borrow().iter().map(|tool| tool.digest).eq(tools.iter().map(|tool| tool.digest));
        if !is_same {
            self.tools.send_replace(tools.into());
            self.generation.send_modify(|generation| *generation += 1);
        }
        !is_same
    }

    fn warn(&self, message: &str) {
        warn!("MCP server `{}` {}", self.entry.name, self.entry.secrets.message(message));
    }

    /// Sends the call at most once. Dropping the future tells the server to cancel it.
    pub async fn call(
        &self,
        name: &str,
        arguments: JsonObject,
        limit: Duration,
    ) -> Result<CallToolResult, CallError> {
        let (deadline, server) = (Instant::now() + limit, &self.entry.name);
        let ready = timeout_at(deadline, self.ready()).await.unwrap_or(Err("it is still starting".into()));
        let (peer, ended) =
            ready.map_err(|cause| CallError::NotSent(format!("server `{server}` is down: {cause}")))?;
        self.calls.begun.fetch_add(1, SeqCst);
        let _in_flight = InFlight(&self.calls.ended);
        let call = peer.call_tool_once(CallToolRequestParams::new(name.to_owned()).with_arguments(arguments));
        let cause = match timeout_at(deadline, ended.run_until_cancelled(call)).await {
            Ok(Some(Ok(response))) => return self.accept(response),
            Ok(Some(Err(ServiceError::McpError(error)))) => {
                return Err(CallError::Rejected(self.entry.secrets.message(&error.message)));
            }
            Ok(Some(Err(error))) if !is_lost_connection(&error) => format!("gave no usable reply ({error})"),
            Ok(_) => {
                // The next call must not take this connection before the supervisor has checked it.
                self.relist.notify_one();
                _ = timeout(2 * RELIST_PAUSE, ended.cancelled()).await;
                "was lost during the call".into()
            }
            Err(_) => {
                self.relist.notify_one();
                format!("did not answer within {:.0} s", limit.as_secs_f64())
            }
        };
        Err(CallError::Unknown(format!("server `{server}` {}", self.entry.secrets.message(&cause))))
    }

    async fn ready(&self) -> Result<(Peer<RoleClient>, CancellationToken), String> {
        let mut changes = self.state.subscribe();
        loop {
            match changes.borrow_and_update().clone() {
                State::Ready(peer, ended) if !ended.is_cancelled() && !peer.is_transport_closed() => {
                    return Ok((peer, ended));
                }
                State::Down(cause) => return Err(cause),
                _ => {}
            }
            // The sender is a field of `self`, so it outlives this wait.
            _ = changes.changed().await;
        }
    }

    fn accept(&self, response: CallToolResponse) -> Result<CallToolResult, CallError> {
        self.calls.answered.fetch_add(1, SeqCst);
        let CallToolResponse::Complete(result) = response else {
            return Err(CallError::Rejected(
                "the tool needs further input or a task, which is not supported".into(),
            ));
        };
        if !self.entry.secrets.has_credentials() {
            return Ok(result);
        }
        let scrubbed = serde_json::to_value(result).and_then(|mut result| {
            self.entry.secrets.scrub(&mut result);
            serde_json::from_value(result)
        });
        scrubbed.map_err(|_| CallError::Unknown("the result cannot be shown without a secret".into()))
    }
}

fn is_lost_connection(error: &ServiceError) -> bool {
    matches!(error, ServiceError::TransportClosed | ServiceError::TransportSend(_))
}

/// Counts a call as ended, however it ends.
struct InFlight<'a>(&'a AtomicUsize);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}
