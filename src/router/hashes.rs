//! Short hashes of what a board runs, so that two boards can be told apart.

use serde::{Deserialize, Serialize};

use crate::base::digest::Digest;
use crate::catalog::Catalog;
use crate::models::Llm;
use crate::retrieval::Embedder;

const DIGITS: usize = 12;

/// Each is absent where there is no such thing. A file's hash is the start of its SHA-256.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hashes {
    /// Of the tools in normal form, before scopes, the overlay and files of examples.
    pub catalog: Option<String>,
    pub overlay: Option<String>,
    pub model: Option<String>,
    pub adapter: Option<String>,
    /// Of its name, revision, prefixes and adapter.
    pub embedder: Option<String>,
    pub embedder_adapter: Option<String>,
    /// The larger model of a cascade, if it runs here.
    pub fallback: Option<String>,
}

impl Hashes {
    /// Those of a local model. Its file is read only if it has changed since it was last hashed.
    pub fn of_llm(llm: &Llm) -> anyhow::Result<Self> {
        let adapter = llm.adapter.as_ref().map(|adapter| short(&adapter.sha256));
        Ok(Self { model: Some(short(llm.sha256()?)), adapter, ..Self::default() })
    }

    /// A caller's hashes, with those of what it routes among.
    pub(super) fn with_tools(&self, tools: &Catalog, overlay: Option<Digest>, embedder: &Embedder) -> Self {
        Self {
            catalog: Some(short(tools.digest())),
            overlay: overlay.map(short),
            embedder: Some(short(embedder.identity())),
            embedder_adapter: embedder.adapter_sha256().map(short),
            ..self.clone()
        }
    }
}

fn short(hash: impl ToString) -> String {
    hash.to_string().chars().take(DIGITS).collect()
}
