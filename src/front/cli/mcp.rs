//! `shortlist mcp`: an MCP server on stdin and stdout, which carry nothing but the protocol.

use anyhow::Result;
use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;

use super::setup;
use crate::app::{Config, Reloader};
use crate::front::mcp::Front;

pub fn run(config: &Config) -> Result<()> {
    let served = setup::served(config)?;
    let front = Front { served: served.clone(), planner: config.planner(None)?, options: config.options()? };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // This indexes the tools to the side, so the host gets its handshake while the servers start.
    let _reloader = Reloader::start(&served, None, || Ok(()))?;
    let outcome = runtime.block_on(async {
        match front.serve(rmcp::transport::stdio()).await {
            Ok(service) => Ok(service.waiting().await.map(drop)?),
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    });
    served.stop();
    runtime.shutdown_background();
    outcome
}
