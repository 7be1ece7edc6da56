//! The adapters that `scripts/train` makes for one catalog, which `--adapter` loads in place of the shipped ones.

use std::borrow::Cow;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{Adapter, EmbedderFiles, Llm, manifests};
use crate::base::text::read_text;

const FILE: &str = "adapter.json";
/// It covers the tuned prompt too: adapters that were trained on another prompt need another version.
const VERSION: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_ADAPTER_BYTES: u64 = 256 << 20;

/// A folder of trained adapters, as its `adapter.json` describes it.
#[derive(Debug, Deserialize)]
pub struct Trained {
    /// The digest of the tools that they were trained on. The trainer leaves it out while it works.
    pub catalog: Option<String>,
    model: Tuning,
    embedder: Tuning,
    #[serde(skip)]
    folder: PathBuf,
}

/// An adapter, and the built-in model that it was trained on top of.
#[derive(Debug, Deserialize)]
struct Tuning {
    name: String,
    revision: String,
    adapter: Adapter,
}

impl Trained {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        ensure!(
            path.exists(),
            "--adapter: there is no {}; give the --out folder of a finished `scripts/train`",
            path.display()
        );
        let parse = || -> Result<Self> {
            let value: Value = serde_json::from_str(&read_text(&path, MAX_FILE_BYTES)?)?;
            match value["version"].as_u64() {
                Some(VERSION) => Ok(serde_json::from_value(value)?),
                Some(newer) if newer > VERSION => bail!("version {newer} needs a newer shortlist"),
                _ => bail!("it must say `\"version\": {VERSION}`"),
            }
        };
        let trained = parse().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { folder: folder.into(), ..trained })
    }

    /// `llm` with the trained routing adapter. Any weights but those that it was trained on are refused.
    pub fn on_llm(&self, llm: Llm) -> Result<Llm> {
        let Tuning { name, revision, .. } = &self.model;
        let base = manifests().iter().find(|base| base.name == *name && base.revision == *revision);
        let is_base = base
            .filter(|base| base.llm.is_some())
            .is_some_and(|base| llm.path == base.weights() || llm.has_weights_of(base));
        let adapter = Some(self.adapter(&self.model, is_base, &llm.name)?);
        Ok(Llm { adapter, ..llm })
    }

    /// `files` with the trained retrieval adapter. Another embedder is refused.
    pub fn on_embedder(&self, files: EmbedderFiles) -> Result<EmbedderFiles> {
        let is_base = files.name == self.embedder.name && files.revision == self.embedder.revision;
        Ok(EmbedderFiles { adapter: Some(self.adapter(&self.embedder, is_base, &files.name)?), ..files })
    }

    /// The checksums of both adapters, which tell one training's result from another's.
    pub fn checksums(&self) -> [&str; 2] {
        [&self.model.adapter.sha256, &self.embedder.adapter.sha256]
    }

    fn adapter(&self, tuning: &Tuning, is_base: bool, in_use: &str) -> Result<Adapter> {
        let Tuning { name, revision, adapter } = tuning;
        ensure!(
            is_base,
            "the adapters in {} were trained on {name} at revision {revision}, and the {in_use} in use has other \
             weights; use that model, train again, or leave out --adapter",
            self.folder.display()
        );
        let path = self.folder.join(&adapter.file);
        let read = || -> Result<Vec<u8>> {
            let file = path.metadata()?;
            let fits = file.is_file() && file.len() <= MAX_ADAPTER_BYTES;
            ensure!(fits, "it must be a file of at most {MAX_ADAPTER_BYTES} bytes");
            Ok(fs::read(&path)?)
        };
        let bytes = read().with_context(|| format!("cannot read the adapter {}", path.display()))?;
        Ok(Adapter { file: path.display().to_string(), bytes: Cow::Owned(bytes), ..adapter.clone() })
    }
}
