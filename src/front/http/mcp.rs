//! The daemon's MCP servers: their tools in the served catalog, and the `/mcp` route.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use tokio::sync::watch;

use super::error::ApiError;
use super::tools::ToolList;
use super::{Gateway, body, lock, say};
use crate::catalog::{Catalog, Tool};
use crate::front::mcp::Front;
use crate::mcp::{Pool, Source};
use crate::router::Toolbox;

pub struct Servers {
    pub pool: Arc<Pool>,
    /// The catalog files as last served. Held while the served catalog changes.
    files: Mutex<Arc<Catalog>>,
    offers: Mutex<Option<Offers>>,
}

/// The parts of the served catalog that a chat request is offered. Neither holds a tool that nobody could run.
#[derive(Clone)]
pub struct Offers {
    /// For a request without tools of its own.
    pub alone: Arc<Toolbox>,
    pub beside_own: Arc<Catalog>,
}

impl Offers {
    pub fn all(served: Arc<Toolbox>) -> Self {
        Self { beside_own: served.source().clone(), alone: served }
    }
}

impl Servers {
    pub fn new(pool: Arc<Pool>) -> Result<Self> {
        Ok(Self { pool, files: Arc::new(Catalog::new(Vec::new())?).into(), offers: None.into() })
    }
}

impl Gateway {
    /// Serves the tools of the catalog files, with those of the MCP servers.
    pub(super) fn serve_files(&self, files: Catalog) -> Result<()> {
        let Some(servers) = &self.servers else { return self.serve_catalog(files) };
        files.warnings().iter().for_each(|warning| say(format_args!("warning: {warning}")));
        let mut served = lock(&servers.files);
        self.serve_with_servers(servers, &files)?;
        *served = files.into();
        Ok(())
    }

    fn serve_with_servers(&self, servers: &Servers, files: &Catalog) -> Result<()> {
        self.serve_catalog(servers.pool.catalog(files)?)?;
        let (pool, served) = (&servers.pool, self.tools.served());
        let part = |keep: &dyn Fn(&Tool) -> bool| {
            let tools = served.source().tools().iter().filter(|tool| keep(tool));
            Catalog::new(tools.cloned().collect()).map(Arc::new)
        };
        let may_run = |tool: &Tool| pool.serves(tool) && pool.settings.allows(tool);
        let offers = if pool.settings.executes() {
            let alone = self.tools.index_served(part(&|tool| may_run(tool) || !pool.serves(tool))?)?;
            Offers { alone, beside_own: part(&may_run)? }
        } else {
            Offers { beside_own: part(&|tool| !pool.serves(tool))?, alone: served }
        };
        *lock(&servers.offers) = Some(offers);
        Ok(())
    }

    /// Serves the first catalog once the servers have started, and follows their changes from then on.
    pub(super) fn start_serving(self: &Arc<Self>, files: Catalog) -> Result<()> {
        let Some(Servers { pool, .. }) = &self.servers else { return self.serve_files(files) };
        if pool.settings.executes() && pool.settings.allow.is_empty() {
            say(format_args!("warning: --execute runs nothing until --allow names some tools"));
        }
        pool.block_on(pool.started());
        let (gateway, changes) = (self.clone(), pool.generation());
        self.serve_files(files)?;
        thread::Builder::new().name("mcp-tools".into()).spawn(move || gateway.follow(changes))?;
        Ok(())
    }

    fn follow(&self, mut changes: watch::Receiver<u64>) {
        while let Some(servers) = &self.servers
            && servers.pool.block_on(changes.changed()).is_ok()
        {
            if let Err(error) = self.serve_with_servers(servers, &lock(&servers.files)) {
                say(format_args!("warning: the MCP servers' tools stay as they were: {error:#}"));
            }
        }
    }

    pub(super) fn offers(&self) -> Offers {
        self.servers
            .as_ref()
            .and_then(|servers| lock(&servers.offers).clone())
            .unwrap_or_else(|| Offers::all(self.tools.served()))
    }

    /// The servers, if chat requests run their tools.
    pub(super) fn executor(&self) -> Option<&Pool> {
        self.servers.as_ref().map(|servers| &*servers.pool).filter(|pool| pool.settings.executes())
    }
}

/// The names of a request's own tools.
pub fn own_names(list: Option<&ToolList>) -> Result<HashSet<String>, ApiError> {
    let tools = list.map(|list| list.parse()).transpose().map_err(ApiError::bad)?;
    Ok(tools.iter().flat_map(|(tools, _)| tools).map(|tool| tool.name.clone()).collect())
}

impl Source for Gateway {
    fn toolbox(&self) -> Result<Arc<Toolbox>> {
        self.tools.served_with_latest_examples()
    }
}

/// Streamable HTTP without sessions, so that a host leaves nothing in memory and survives a restart.
pub async fn route(State(gateway): State<Arc<Gateway>>, request: Request) -> Result<Response, ApiError> {
    let (head, rest) = request.into_parts();
    let bytes = body::bytes(Request::from_parts(head.clone(), rest)).await?;
    let _busy = gateway.meter.begin();
    let front = Front {
        pool: gateway.servers.as_ref().map(|servers| servers.pool.clone()),
        planner: gateway.planner.clone(),
        options: gateway.options.clone(),
        source: gateway,
    };
    // The guard has checked `Host` and `Origin`, by the rules of every other route.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true);
    let service = StreamableHttpService::new(
        move || Ok(front.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    Ok(service.handle(Request::from_parts(head, axum::body::Body::from(bytes))).await.into_response())
}
