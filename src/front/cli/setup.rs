//! The configured tools, for commands that are of no use without any.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::app::{Config, Served};
use crate::base::settings::Usage;
use crate::mcp::Pool;
use crate::router::Toolbox;

/// Reads the files and starts the MCP servers, without waiting for those.
pub fn served(config: &Config) -> Result<Arc<Served>> {
    let has_source = !config.tools.is_empty() || !config.mcp.files.is_empty();
    ensure!(has_source, Usage("no tools were given; add --tools PATH or --mcp FILE".into()));
    let served = config.served()?;
    served.pool.iter().try_for_each(Pool::stop_on_signal)?;
    Ok(served)
}

pub fn toolbox(served: &Served) -> Result<Arc<Toolbox>> {
    let toolbox = served.latest()?;
    ensure!(!toolbox.catalog().is_empty(), "there are no tools to choose from");
    Ok(toolbox)
}
