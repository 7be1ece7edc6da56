//! A catalog made ready for routing.

use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::catalog::Catalog;
use crate::digest::Digest;
use crate::inference::Cancel;
use crate::models::EmbedderFiles;
use crate::retrieval::{Embedder, Index, Persist, VectorCache};

/// An immutable catalog with its index.
pub struct Toolbox {
    index: Index,
    /// The tools came from the user's files, not from a request, so what derives from them may reach disk.
    pub(super) persistent: bool,
    /// The sum of the tools' tokens, for each vocabulary that has counted them.
    pub(super) tokens: Mutex<Vec<(Digest, usize)>>,
}

impl Toolbox {
    pub fn catalog(&self) -> &Arc<Catalog> {
        self.index.catalog()
    }

    pub fn index(&self) -> &Index {
        &self.index
    }
}

/// Makes every [`Toolbox`], with one embedder and one cache of its vectors.
pub struct Indexer {
    embedder: Arc<Embedder>,
    cache: VectorCache,
}

impl Indexer {
    pub fn load(files: &EmbedderFiles) -> Result<Self> {
        let embedder = Arc::new(Embedder::load(files)?);
        Ok(Self { cache: VectorCache::open(&embedder), embedder })
    }

    pub fn embedder(&self) -> &Arc<Embedder> {
        &self.embedder
    }

    pub fn toolbox(&self, catalog: Arc<Catalog>, persist: Persist, cancel: &Cancel) -> Result<Toolbox> {
        let persistent = matches!(persist, Persist::Disk);
        let index =
            Index::build(catalog, self.embedder.clone(), &self.cache, persist, &|| cancel.is_cancelled())?;
        Ok(Toolbox { index, persistent, tokens: Default::default() })
    }
}
