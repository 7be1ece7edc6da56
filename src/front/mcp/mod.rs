//! The MCP server that shows a host two tools: one finds tools, and one calls them.
//!
//! Their definitions never change, whatever lies behind them, so a host's cached prompt stays valid.

mod confirm;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rmcp::model::{
    CacheScope, CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, ListToolsResult,
    PaginatedRequestParams, ResultType, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use self::confirm::Host;
use crate::app::Served;
use crate::base::text;
use crate::catalog::{Catalog, Tool};
use crate::chat::{self, Conversation};
use crate::mcp::{Pool, Status};
use crate::router::{self, Options, Planner, Request, read_back};

/// A host's model reads far more than a small local one.
const DEFAULT_BUDGET_TOKENS: usize = 2000;
const DEFAULT_TOOLS: usize = 5;
const MAX_TOOLS: usize = 50;
const LIST_TTL_MS: u64 = 3_600_000;
const MAX_QUOTED_BYTES: usize = 256;

#[derive(Clone)]
pub struct Front {
    pub served: Arc<Served>,
    pub planner: Arc<Planner>,
    pub options: Options,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Find {
    query: String,
    k: Option<NonZeroUsize>,
    budget: Option<NonZeroUsize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    name: String,
    server: Option<String>,
    #[serde(default)]
    arguments: Value,
}

fn definitions() -> Value {
    json!([{
        "name": "find_tools",
        "description": "Search the many tools that are available for those that suit a task. \
                        Returns their names and input schemas, best first. Use it before call_tool.",
        "inputSchema": {"type": "object", "required": ["query"], "properties": {
            "query": {"type": "string", "description": "What you want to do, in plain words"},
            "k": {"type": "integer", "description": "The most tools to return"},
            "budget": {"type": "integer", "description": "The most tokens for their definitions"},
        }},
        "annotations": {"readOnlyHint": true},
    }, {
        "name": "call_tool",
        "description": "Run a tool that find_tools returned.",
        "inputSchema": {"type": "object", "required": ["name"], "properties": {
            "name": {"type": "string"},
            "server": {"type": "string", "description": "As find_tools gave it"},
            "arguments": {"type": "object", "description": "Must match the tool's input schema"},
        }},
        "annotations": {"destructiveHint": true},
    }])
}

impl ServerHandler for Front {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(crate::mcp::implementation())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = serde_json::from_value(definitions()).expect("the definitions are tools");
        Ok(ListToolsResult::with_all_items(tools)
            .with_ttl_ms(LIST_TTL_MS)
            .with_cache_scope(CacheScope::Public))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = Value::Object(request.arguments.unwrap_or_default());
        let host =
            Host { context: &context, state: request.request_state, responses: request.input_responses };
        let outcome = match &*request.name {
            "find_tools" => self.find(arguments).await.map(Into::into),
            "call_tool" => context
                .ct
                .run_until_cancelled(self.call(arguments, host))
                .await
                .context("cancelled")
                .flatten(),
            _ => return Err(ErrorData::invalid_params("the tools are `find_tools` and `call_tool`", None)),
        };
        // As a result, so that the host's model reads the cause and can try again.
        let failure = |error| CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))]);
        Ok(outcome.unwrap_or_else(|error| failure(error).into()))
    }
}

impl Front {
    async fn find(&self, arguments: Value) -> Result<CallToolResult> {
        let find = Find::deserialize(arguments).context("the arguments of `find_tools` are invalid")?;
        ensure!(!find.query.trim().is_empty(), "`query` is empty");
        let front = self.clone();
        let found = spawn_blocking(move || front.search(find)).await??;
        Ok(CallToolResult::success(vec![ContentBlock::text(found.to_string())]))
    }

    fn search(&self, find: Find) -> Result<Value> {
        let toolbox = self.served.latest()?;
        let top_k = find.k.map(NonZeroUsize::get).or(self.options.top_k).unwrap_or(DEFAULT_TOOLS);
        let budget =
            find.budget.map(NonZeroUsize::get).or(self.options.budget).unwrap_or(DEFAULT_BUDGET_TOKENS);
        let options =
            Options { top_k: Some(top_k.min(MAX_TOOLS)), budget: Some(budget), ..self.options.clone() };
        let request = Request { conversation: Conversation::of(find.query), options };
        let mut found = router::search(&self.planner, &toolbox, &request)?;
        let mut tools = Vec::new();
        for tool in found.tools {
            let mut entry = json!({"name": tool.name, "server": tool.server});
            entry["description"] = tool.definition.description.into();
            entry["inputSchema"] = tool.definition.parameters;
            if self.pool_for(self.resolve(toolbox.catalog(), &tool.name, tool.server.as_deref())?).is_err() {
                entry["callable"] = false.into();
            }
            tools.push(entry);
        }
        let mut reply = json!({"tools": tools, "tokens": found.tokens});
        found.warnings.extend(self.absent_servers().map(|server| server.to_string()));
        if !found.warnings.is_empty() {
            reply["warnings"] = found.warnings.into();
        }
        Ok(reply)
    }

    async fn call(&self, arguments: Value, host: Host<'_>) -> Result<CallToolResponse> {
        let call = Call::deserialize(arguments).context("the arguments of `call_tool` are invalid")?;
        let served = self.served.clone();
        let toolbox = spawn_blocking(move || served.latest()).await??;
        let server = call.server.as_deref().filter(|server| !server.is_empty());
        let tool = self.resolve(toolbox.catalog(), &call.name, server)?;
        let arguments = match call.arguments {
            Value::Null => json!({}),
            // Models used to OpenAI's form write the object as text.
            Value::String(text) => serde_json::from_str(&text).context("`arguments` must be an object")?,
            arguments => arguments,
        };
        let (pool, arguments) = (self.pool_for(tool)?, tool.completed(arguments));
        if tool.needs_confirmation() {
            let call = chat::Call {
                name: tool.name.clone(),
                server: tool.server.clone(),
                arguments: arguments.clone(),
            };
            let question =
                read_back(std::slice::from_ref(&call), toolbox.catalog(), &toolbox.overlay().wording);
            if let Some(needed) = host.confirm(call, &question, &self.options.pending).await? {
                return Ok(CallToolResponse::InputRequired(needed));
            }
        }
        let mut result = pool.call(tool, &arguments, Duration::MAX).await?;
        // The host may speak a newer revision than the server, and that requires this field.
        (result.result_type, result.meta) = (Some(ResultType::COMPLETE), None);
        Ok(result.into())
    }

    fn resolve<'a>(&self, catalog: &'a Catalog, name: &str, server: Option<&str>) -> Result<&'a Tool> {
        if let Some(tool) = catalog.find(name, server) {
            return Ok(&catalog.tools()[tool]);
        }
        // Another server's tool of that name is no substitute.
        if let Some(absent) = self.absent_servers().find(|absent| Some(&*absent.name) == server) {
            bail!("{absent}, so its tools are not available");
        }
        let servers: Vec<_> =
            catalog.named(name).iter().filter_map(|&tool| catalog.tools()[tool].server.as_ref()).collect();
        ensure!(servers.is_empty(), "`server` must be one of {servers:?} for the tool `{name}`");
        bail!("no tool is named {:?}; look for one with find_tools", text::head(name, MAX_QUOTED_BYTES))
    }

    /// The host asks its user before a call, so no rule is needed. Where there are rules, they hold.
    fn pool_for(&self, tool: &Tool) -> Result<&Pool> {
        let pool = self.served.pool.as_deref().filter(|pool| pool.serves(tool));
        let pool =
            pool.with_context(|| format!("no MCP server runs {tool}; it comes from a catalog file"))?;
        let is_open = pool.settings.allow.is_empty() && !pool.settings.executes();
        ensure!(is_open || pool.settings.allows(tool), "no --allow rule names {tool}");
        Ok(pool)
    }

    fn absent_servers(&self) -> impl Iterator<Item = Status> {
        let servers = self.served.pool.iter().flat_map(|pool| pool.status());
        servers.filter(|server| server.state != "ready" && server.tools == 0)
    }
}
