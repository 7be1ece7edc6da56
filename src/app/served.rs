//! The tools that the owner configured: those of the catalog files and of the MCP servers, kept current.
//!
//! A change is indexed to the side and then swapped in whole. Requests in progress keep the old tools, and
//! so does everyone if the change cannot be read.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::base::cancel::Cancel;
use crate::base::sync::lock;
use crate::catalog::{Catalog, Tool};
use crate::mcp::Pool;
use crate::retrieval::Persist;
use crate::router::{Indexer, Toolbox};

pub struct Served {
    pub indexer: Indexer,
    pub pool: Option<Arc<Pool>>,
    pub(super) paths: Vec<PathBuf>,
    /// Held while the tools change.
    sources: Mutex<Sources>,
    current: Mutex<Toolboxes>,
    /// Why the files on disk are not what is served.
    pub reload_error: Mutex<Option<String>>,
}

struct Sources {
    files: Arc<Catalog>,
    /// The count of the servers' changes that has been indexed. `None` before the first indexing.
    generation: Option<u64>,
}

/// The served tools, and the parts of them that the daemon's chat routes offer. Those routes have nobody to
/// confirm a call, and offer no tool that nobody could run.
#[derive(Clone)]
pub struct Toolboxes {
    pub all: Arc<Toolbox>,
    /// For a chat request without tools of its own.
    pub without_client_tools: Arc<Toolbox>,
    /// What joins a chat request's own tools.
    pub beside_client_tools: Arc<Catalog>,
}

impl Served {
    /// Serves nothing until [`Self::refresh`], so that this does not wait for the servers.
    pub fn new(
        paths: &[PathBuf],
        files: Arc<Catalog>,
        pool: Option<Arc<Pool>>,
        indexer: Indexer,
    ) -> Result<Self> {
        let none = Arc::new(Catalog::new(Vec::new())?);
        let all = Arc::new(indexer.toolbox(none.clone(), Persist::Disk, &Cancel::default())?);
        let current =
            Mutex::new(Toolboxes { without_client_tools: all.clone(), all, beside_client_tools: none });
        let sources = Mutex::new(Sources { files, generation: None });
        Ok(Self { indexer, pool, paths: paths.into(), sources, current, reload_error: None.into() })
    }

    /// The tools as they were last indexed. It never blocks.
    pub fn current(&self) -> Toolboxes {
        lock(&self.current).clone()
    }

    /// Every tool, with the latest examples. It first indexes whatever has changed, so it may block.
    pub fn latest(&self) -> Result<Arc<Toolbox>> {
        self.refresh()?;
        Ok(self.indexer.current(&self.current().all, None, &Cancel::default())?)
    }

    /// Takes in changes to the servers' tools. The first call waits for the servers to start.
    pub fn refresh(&self) -> Result<()> {
        let mut sources = lock(&self.sources);
        if let (None, Some(pool)) = (sources.generation, &self.pool) {
            pool.block_on(pool.started());
        }
        let generation = Some(self.pool.as_ref().map_or(0, |pool| *pool.generation().borrow()));
        if sources.generation != generation {
            self.index(&sources.files)?;
            sources.generation = generation;
        }
        Ok(())
    }

    /// Reads the catalog files again.
    pub fn reload(&self) -> Result<()> {
        // A pipe can be read only once.
        if self.paths.iter().any(|path| path.exists() && !path.is_file() && !path.is_dir()) {
            return Ok(());
        }
        let (mut sources, files) = (lock(&self.sources), Arc::new(Catalog::load(&self.paths)?));
        if files.digest() != sources.files.digest() {
            files.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
            self.index(&files)?;
            sources.files = files;
        }
        Ok(())
    }

    fn index(&self, files: &Arc<Catalog>) -> Result<()> {
        let index = |catalog| self.indexer.toolbox(catalog, Persist::Disk, &Cancel::default()).map(Arc::new);
        let Some(pool) = &self.pool else {
            let all = index(files.clone())?;
            *lock(&self.current) =
                Toolboxes { without_client_tools: all.clone(), all, beside_client_tools: files.clone() };
            return Ok(());
        };
        let all = index(pool.catalog(files)?.into())?;
        let part = |keep: &dyn Fn(&Tool) -> bool| {
            Catalog::new(all.source().tools().iter().filter(|tool| keep(tool)).cloned().collect())
                .map(Arc::new)
        };
        let may_run = |tool: &Tool| pool.serves(tool) && pool.settings.allows(tool);
        let (without_client_tools, beside_client_tools) = match pool.settings.executes() {
            true => {
                let runnable = part(&|tool| may_run(tool) || !pool.serves(tool))?;
                (self.indexer.subset(&all, runnable)?.into(), part(&may_run)?)
            }
            false => (all.clone(), part(&|tool| !pool.serves(tool))?),
        };
        *lock(&self.current) = Toolboxes { all, without_client_tools, beside_client_tools };
        Ok(())
    }

    /// The servers, if requests run their tools.
    pub fn executor(&self) -> Option<&Pool> {
        self.pool.as_deref().filter(|pool| pool.settings.executes())
    }

    pub fn stop(&self) {
        self.pool.iter().for_each(|pool| pool.stop());
    }
}
