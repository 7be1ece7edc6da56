//! One connection to one server, from its handshake to its end, in any revision of the protocol.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rmcp::model::{
    ClientCapabilities, ClientConfig, ClientRequest, ListToolsRequest, PaginatedRequestParams,
    ProtocolVersion, SubscriptionFilter,
};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, NotificationContext, PeerRequestOptions,
    serve_client_with_lifecycle,
};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::common::client_side_sse::ExponentialBackoff;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{ClientHandler, Peer, RoleClient};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::child::Child;
use super::file::Endpoint;
use crate::base::http;

const MAX_PAGES: usize = 1000;
const MAX_TOOLS: usize = 20_000;
const MAX_LISTING_BYTES: usize = 64 << 20;
const CLOSE_GRACE: Duration = Duration::from_secs(1);

/// Owns whatever a connection has started, so that even a failed handshake can be cleared up in order.
#[derive(Default)]
pub struct Link {
    child: Option<Child>,
    cancel: Option<rmcp::service::RunningServiceCancellationToken>,
    service: JoinSet<()>,
    subscription: JoinSet<()>,
}

struct Handler {
    relist: Arc<Notify>,
}

impl ClientHandler for Handler {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(ClientCapabilities::default(), super::implementation())
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE)
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.relist.notify_one();
    }
}

impl Link {
    /// Connects. `relist` is notified whenever the server says that its tools have changed.
    ///
    /// `initialize` is tried first: a server too new for it says so at once, whereas an older one may
    /// meet `server/discover` with silence.
    pub async fn open(&mut self, endpoint: &Endpoint, relist: &Arc<Notify>) -> Result<Peer<RoleClient>> {
        let refusal = match self.handshake(endpoint, relist, ClientLifecycleMode::Initialize).await {
            Ok(peer) => return Ok(peer),
            Err(error) => error,
        };
        let was_answered = matches!(refusal.downcast_ref(), Some(ClientInitializeError::JsonRpcError(_)));
        if !was_answered && matches!(endpoint, Endpoint::Stdio(_)) {
            return Err(refusal);
        }
        self.close().await;
        let discover = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
        self.handshake(endpoint, relist, discover).await.map_err(|_| refusal)
    }

    async fn handshake(
        &mut self,
        endpoint: &Endpoint,
        relist: &Arc<Notify>,
        mode: ClientLifecycleMode,
    ) -> Result<Peer<RoleClient>> {
        let handler = Handler { relist: relist.clone() };
        let service = match endpoint {
            Endpoint::Stdio(program) => {
                let (child, pipes) = Child::spawn(program)?;
                self.child = Some(child);
                serve_client_with_lifecycle(handler, pipes, mode).await
            }
            Endpoint::Http { url, headers } => {
                let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str())
                    .custom_headers(headers.clone())
                    // That would send a call again.
                    .reinit_on_expired_session(false);
                let mut resuming = ExponentialBackoff::default();
                (resuming.max_times, resuming.base_duration) = (Some(2), Duration::from_millis(100));
                config.retry_config = Arc::new(resuming);
                let transport = StreamableHttpClientTransport::with_client(http::client(url)?, config);
                serve_client_with_lifecycle(handler, transport, mode).await
            }
        };
        let service = service.map_err(|error| match error {
            ClientInitializeError::TransportError { error, .. } => anyhow::Error::from_boxed(error.error),
            other => other.into(),
        })?;
        let peer = service.peer().clone();
        self.cancel = Some(service.cancellation_token());
        self.service.spawn(async move { _ = service.waiting().await });
        if peer.peer_info().is_some_and(|info| !info.protocol_version.has_initialize()) {
            self.subscription.spawn(subscribe(peer.clone(), relist.clone()));
        }
        Ok(peer)
    }

    /// Waits until the connection or the process ends.
    pub async fn broken(&mut self) {
        match &mut self.child {
            Some(child) => tokio::select! { () = child.exited() => {}, _ = self.service.join_next() => {} },
            None => _ = self.service.join_next().await,
        }
    }

    /// Ends the connection and reaps its processes. Says how a child ended, if it failed by itself.
    pub async fn close(&mut self) -> Option<String> {
        self.subscription.abort_all();
        self.cancel.take().into_iter().for_each(|token| token.cancel());
        _ = timeout(CLOSE_GRACE, self.service.join_next()).await;
        self.child.take()?.stop().await
    }
}

/// From revision 2026-07-28, a server announces changes only to subscribers. If subscribing fails, the
/// periodic listing still finds them.
async fn subscribe(peer: Peer<RoleClient>, relist: Arc<Notify>) {
    let filter = SubscriptionFilter::builder().tools_list_changed().build();
    let Ok(mut changes) = peer.listen(filter).await else { return };
    // This first round covers a change between the listing and the subscription.
    loop {
        relist.notify_one();
        let Ok(Some(_)) = changes.next().await else { return };
    }
}

/// Every tool of every page, as the server wrote it, so that one malformed tool cannot fail the rest.
pub async fn list_tools(peer: &Peer<RoleClient>) -> Result<Vec<Value>> {
    let (mut tools, mut bytes, mut cursors) = (Vec::new(), 0, HashSet::new());
    let mut cursor = None;
    for _ in 0..MAX_PAGES {
        let mut page = match list_page(peer, cursor).await {
            Ok(page) => page,
            // A server of prompts or resources alone need not know the method.
            Err(_) if peer.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) => {
                return Ok(tools);
            }
            Err(error) => return Err(error.context("it cannot list its tools")),
        };
        bytes += page.to_string().len();
        let Some(Value::Array(listed)) = page.get_mut("tools").map(Value::take) else {
            bail!("its list of tools has no `tools` array");
        };
        tools.extend(listed);
        ensure!(tools.len() <= MAX_TOOLS, "it lists more than {MAX_TOOLS} tools");
        ensure!(bytes <= MAX_LISTING_BYTES, "its list of tools is over {MAX_LISTING_BYTES} bytes");
        let Some(next) = page["nextCursor"].as_str() else { return Ok(tools) };
        ensure!(cursors.insert(next.to_owned()), "its list of tools never ends: a cursor came twice");
        cursor = Some(next.to_owned());
    }
    Err(anyhow!("its list of tools never ends: it has more than {MAX_PAGES} pages"))
}

/// Goes past rmcp's cache, which would answer for a server that has died.
async fn list_page(peer: &Peer<RoleClient>, cursor: Option<String>) -> Result<Value> {
    let request = ListToolsRequest::with_param(PaginatedRequestParams::default().with_cursor(cursor));
    let sent = peer
        .send_request_with_option(ClientRequest::ListToolsRequest(request), PeerRequestOptions::no_options());
    serde_json::to_value(sent.await?.await_response().await?).context("its reply cannot be read")
}
