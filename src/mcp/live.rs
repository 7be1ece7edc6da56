//! A toolbox that follows the servers, for commands without a daemon.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::Pool;
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::retrieval::Persist;
use crate::router::{Indexer, Toolbox};

/// Gives the current toolbox. It may block.
pub trait Source: Send + Sync {
    fn toolbox(&self) -> Result<Arc<Toolbox>>;
}

pub struct LiveToolbox {
    files: Arc<Catalog>,
    pool: Option<Arc<Pool>>,
    indexer: Indexer,
    /// With the pool's generation that it was built from.
    built: Mutex<Option<(u64, Arc<Toolbox>)>>,
}

impl LiveToolbox {
    pub fn new(files: Arc<Catalog>, pool: Option<Arc<Pool>>, indexer: Indexer) -> Self {
        Self { files, pool, indexer, built: Mutex::default() }
    }

    pub fn pool(&self) -> Option<&Arc<Pool>> {
        self.pool.as_ref()
    }
}

impl Source for LiveToolbox {
    /// The first call waits for the servers to start. Later ones index again if their tools have changed.
    fn toolbox(&self) -> Result<Arc<Toolbox>> {
        let mut built = self.built.lock().unwrap_or_else(PoisonError::into_inner);
        if let (None, Some(pool)) = (&*built, &self.pool) {
            pool.block_on(pool.started());
        }
        let generation = self.pool.as_ref().map_or(0, |pool| *pool.generation().borrow());
        if let Some((_, toolbox)) = built.as_ref().filter(|(of, _)| *of == generation) {
            return Ok(self.indexer.current(toolbox, None, &Cancel::default())?);
        }
        let catalog = match &self.pool {
            Some(pool) => pool.catalog(&self.files)?.into(),
            None => self.files.clone(),
        };
        let toolbox = Arc::new(self.indexer.toolbox(catalog, Persist::Disk, &Cancel::default())?);
        *built = Some((generation, toolbox.clone()));
        Ok(toolbox)
    }
}
