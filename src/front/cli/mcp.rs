//! `shortlist mcp`: an MCP server on stdin and stdout, which carry nothing but the protocol.

use std::sync::Arc;

use anyhow::Result;
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;

use crate::app::config::Config;
use crate::front::mcp::Front;
use crate::mcp::Source;

pub fn run(config: &Config) -> Result<()> {
    let live = Arc::new(super::live_toolbox(config)?);
    let pool = live.pool().cloned();
    let front = Front {
        source: live.clone(),
        pool: pool.clone(),
        planner: config.planner()?,
        options: config.options()?,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // The host gets its handshake while the servers start. A failure here comes up again in the first request.
    runtime.spawn_blocking(move || live.toolbox());
    let served = runtime.block_on(async {
        match front.serve(rmcp::transport::stdio()).await {
            Ok(service) => Ok(service.waiting().await.map(drop)?),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    });
    pool.inspect(|pool| pool.stop());
    runtime.shutdown_background();
    served
}
