//! Finds, fetches and converts the models named by the manifests in `models/`.
//!
//! A path that this module returns names a whole, checked file, whatever was interrupted before and
//! whoever else is pulling. A model that is present costs no network and no hashing, and one that cannot
//! be had is an error, never a swap for another.

mod adapter;
mod architecture;
mod backend;
mod convert;
mod gguf;
mod hub;
mod manifest;
mod quantize;
mod safetensors;
mod store;
mod trained;
mod vocabulary;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};

pub use adapter::{Adapter, Calibration};
pub use backend::{backend, last_llama_error};
use hub::Hub;
use manifest::PinnedFile;
pub use manifest::{Manifest, manifests};
pub use trained::Trained;

/// The embedder used when none is named.
pub const DEFAULT_EMBEDDER: &str = "all-MiniLM-L6-v2";
/// The default language model.
pub const SMALL_LLM: &str = "granite-4.0-350m";
/// Its default fallback, with CUDA on a board of 8 GB or more.
pub const LARGE_LLM: &str = "Qwen3-4B";
/// The menu budget, in tokens, of a GGUF file that has no manifest.
const PLAIN_FILE_BUDGET: usize = 400;

/// A language model on disk, ready for llama.cpp.
#[derive(Clone, Debug)]
pub struct Llm {
    /// The manifest's name, or the file's name without its extension.
    pub name: String,
    /// The GGUF file.
    pub path: PathBuf,
    /// The default menu budget in tokens.
    pub budget: usize,
    /// The content of the judge's file, if one was fitted for these weights.
    pub judge: Option<Arc<[u8]>>,
    /// The routing adapter, if one was trained for these weights.
    pub adapter: Option<Adapter>,
}

impl Llm {
    /// The file's SHA-256 in hexadecimal. It is computed again only when the size or time changes.
    pub fn sha256(&self) -> Result<String> {
        store::cached_sha256(&self.path, &store::checksum_cache())
    }

    /// A model with neither a judge nor an adapter takes the adapter of a built-in model with the same weights.
    fn inheriting(self) -> Self {
        if self.judge.is_some() || self.adapter.is_some() {
            return self;
        }
        let twin = manifests().iter().find_map(|manifest| {
            manifest.llm.as_ref()?.adapter.as_ref().filter(|_| self.has_weights_of(manifest))
        });
        Self { adapter: twin.cloned(), ..self }
    }

    /// Compares with the checksum in the manifest, and with the pulled file, since a conversion may give
    /// other bytes on another processor. Sizes come first, so that another model's file is never hashed.
    fn has_weights_of(&self, manifest: &Manifest) -> bool {
        let size = |path: &Path| fs::metadata(path).ok().map(|file| file.len());
        let sha256 = |path: &Path| store::cached_sha256(path, &store::checksum_cache()).ok();
        let (own, pulled) = (&self.path, &manifest.weights());
        let is_pinned =
            |pin: &PinnedFile| size(own) == Some(pin.size) && sha256(own).as_ref() == Some(&pin.sha256);
        manifest.pinned_weights().is_some_and(is_pinned)
            || size(own) == size(pulled) && sha256(own).is_some_and(|own| sha256(pulled) == Some(own))
    }
}

/// A BERT sentence embedder on disk.
#[derive(Clone, Debug)]
pub struct EmbedderFiles {
    /// The manifest's name.
    pub name: String,
    /// The pinned commit.
    pub revision: String,
    /// `config.json`.
    pub config: PathBuf,
    /// `tokenizer.json`.
    pub tokenizer: PathBuf,
    /// `model.safetensors`.
    pub weights: PathBuf,
    /// What the model wants in front of a query.
    pub query_prefix: String,
    /// What the model wants in front of a document.
    pub document_prefix: String,
    /// The retrieval adapter, if one was trained for these weights.
    pub adapter: Option<Adapter>,
}

/// The name of the default language model, as far as that is known without the network. `accelerated` means
/// CUDA on a board of 8 GB or more, where the large model stands in if it is the only one there.
pub fn default_llm(accelerated: bool) -> &'static str {
    default_among(accelerated, |name| manifests().iter().any(|one| one.name == name && one.is_pulled()))
}

fn default_among(accelerated: bool, is_pulled: impl Fn(&str) -> bool) -> &'static str {
    if accelerated && !is_pulled(SMALL_LLM) && is_pulled(LARGE_LLM) { LARGE_LLM } else { SMALL_LLM }
}

/// The language model for a name, a manifest file, a GGUF file or the default; pulled first if missing.
pub fn llm(spec: Option<&str>, accelerated: bool) -> Result<Llm> {
    if spec.is_none()
        && default_llm(accelerated) == LARGE_LLM
        && let Err(error) = llm(Some(SMALL_LLM), false)
    {
        tracing::warn!("{LARGE_LLM} answers alone, as it does with `--model {LARGE_LLM}`: {error:#}");
    }
    let (llm, manifest) = locate_llm(spec, accelerated)?;
    if let Some(manifest) = manifest {
        manifest.pull()?;
    }
    Ok(llm.inheriting())
}

/// Like [`llm`], for counting tokens: the file may hold the vocabulary alone, so that no weights are fetched.
///
/// A model that is published as GGUF has its vocabulary in the same file as its weights. If it is named, it is
/// pulled. An accelerated board counts for the large model, with the small one's vocabulary until that is pulled.
pub fn vocabulary(spec: Option<&str>, accelerated: bool) -> Result<Llm> {
    let (own, manifest) = locate_llm(spec.or(accelerated.then_some(LARGE_LLM)), false)?;
    let Some(manifest) = manifest.filter(|manifest| !manifest.is_pulled()) else { return Ok(own) };
    let Some(recipe) = manifest.recipe() else {
        if spec.is_some() {
            return llm(spec, accelerated);
        }
        let small = vocabulary(Some(SMALL_LLM), false)?;
        tracing::info!("{} is not pulled, so tokens are counted as {} counts them", own.name, small.name);
        return Ok(Llm { budget: own.budget, ..small });
    };
    let (hub, mut small_files) = (Hub::from_env(), manifest.clone());
    small_files.files.remove(manifest::WEIGHTS);
    let path = convert::vocabulary_output(&manifest, recipe);
    if !path.exists() {
        hub.fetch(&small_files)
            .and_then(|()| convert::write_vocabulary(&manifest, recipe, &hub.folder(&manifest)))
            .with_context(|| format!("cannot pull the vocabulary of {}", own.name))?;
    }
    Ok(Llm { path, ..own })
}

/// Like [`llm`], but never downloads: `None` means that the model is yet to be pulled.
pub fn pulled_llm(spec: Option<&str>, accelerated: bool) -> Result<Option<Llm>> {
    let (llm, manifest) = locate_llm(spec, accelerated)?;
    Ok(manifest.is_none_or(|manifest| manifest.is_pulled()).then(|| llm.inheriting()))
}

/// The embedder for a name, a manifest file or the default; pulled first if missing.
pub fn embedder(spec: Option<&str>) -> Result<EmbedderFiles> {
    let (files, manifest) = locate_embedder(spec)?;
    manifest.pull()?;
    Ok(files)
}

/// Like [`embedder`], but never downloads: `None` means that the model is yet to be pulled.
pub fn pulled_embedder(spec: Option<&str>) -> Result<Option<EmbedderFiles>> {
    let (files, manifest) = locate_embedder(spec)?;
    Ok(manifest.is_pulled().then_some(files))
}

/// The memory that the embedder of a name, a manifest file or the default takes. It need not be pulled.
pub fn embedder_bytes(spec: Option<&str>) -> Result<u64> {
    let (files, manifest) = locate_embedder(spec)?;
    let stock = manifest.memory_mb.saturating_mul(1_000_000);
    // Beside a tuned embedder, the stock one may be loaded too. They share the word table, about half of each.
    Ok(stock.saturating_add(files.adapter.map_or(0, |adapter| stock / 2 + adapter.memory_bytes())))
}

/// The weight that the embedder's manifest gives to its score beside BM25's, if it gives one.
pub fn dense_weight(spec: Option<&str>) -> Result<Option<f32>> {
    Ok(locate_embedder(spec)?.1.embedder.and_then(|settings| settings.dense_weight))
}

/// Whether `spec` is the name or manifest file of an embedder.
pub fn is_embedder(spec: &str) -> bool {
    matches!(Manifest::find(spec), Ok(Some(manifest)) if manifest.embedder.is_some())
}

impl Manifest {
    /// Whether the model can be used without the network.
    pub fn is_pulled(&self) -> bool {
        let hub = Hub::from_env();
        match self.recipe() {
            Some(recipe) => convert::output(self, recipe).exists(),
            None => self.files.keys().all(|file| hub.has(self, file)),
        }
    }

    /// Where a language model's GGUF file lies, or will once it is pulled.
    fn weights(&self) -> PathBuf {
        match self.recipe() {
            Some(recipe) => convert::output(self, recipe),
            None => Hub::from_env().folder(self).join(self.gguf_file().expect("checked when parsed")),
        }
    }

    fn pull(&self) -> Result<()> {
        if self.is_pulled() {
            return Ok(());
        }
        let hub = Hub::from_env();
        let pulled = hub.fetch(self).and_then(|()| match self.recipe() {
            Some(recipe) => convert::run(self, recipe, &hub.folder(self)),
            None => Ok(()),
        });
        pulled.map_err(store::explain_full_disk).with_context(|| format!("cannot pull {}", self.name))
    }
}

fn locate_llm(spec: Option<&str>, accelerated: bool) -> Result<(Llm, Option<Manifest>)> {
    let spec = spec.unwrap_or(default_llm(accelerated));
    let Some(manifest) = Manifest::find(spec)? else {
        return Ok((plain_file(spec)?, None));
    };
    let Some(settings) = &manifest.llm else {
        bail!("{} is an embedder; the language models are {}", manifest.name, names(|m| m.llm.is_some()));
    };
    let (name, path) = (manifest.name.clone(), manifest.weights());
    let (budget, adapter) = (settings.budget, settings.adapter.clone());
    Ok((
        Llm {
            name,
            path,
            budget,
            judge: settings.judge.as_ref().map(|file| file.bytes.as_ref().into()),
            adapter,
        },
        Some(manifest),
    ))
}

fn plain_file(spec: &str) -> Result<Llm> {
    let path = Path::new(spec);
    if !path.exists() {
        bail!(
            "no model or file is named `{spec}`; give a GGUF file or one of {}",
            names(|m| m.llm.is_some())
        );
    }
    let mut magic = Vec::new();
    File::open(path)
        .and_then(|file| file.take(4).read_to_end(&mut magic))
        .with_context(|| format!("cannot read {spec} as a GGUF file"))?;
    if magic != gguf::MAGIC {
        bail!("{spec} is not a GGUF file");
    }
    let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    Ok(Llm { name, path: std::path::absolute(path)?, budget: PLAIN_FILE_BUDGET, judge: None, adapter: None })
}

fn locate_embedder(spec: Option<&str>) -> Result<(EmbedderFiles, Manifest)> {
    let spec = spec.unwrap_or(DEFAULT_EMBEDDER);
    let unknown = || format!("no embedder is named `{spec}`; there are {}", names(|m| m.embedder.is_some()));
    let manifest = Manifest::find(spec)?.with_context(unknown)?;
    let settings = manifest.embedder.clone().with_context(unknown)?;
    let folder = Hub::from_env().folder(&manifest);
    let files = EmbedderFiles {
        name: manifest.name.clone(),
        revision: manifest.revision.clone(),
        config: folder.join(manifest::CONFIG),
        tokenizer: folder.join(manifest::TOKENIZER),
        weights: folder.join(manifest::WEIGHTS),
        query_prefix: settings.query_prefix,
        document_prefix: settings.document_prefix,
        adapter: settings.adapter,
    };
    Ok((files, manifest))
}

fn names(wanted: fn(&Manifest) -> bool) -> String {
    manifests().iter().filter(|m| wanted(m)).map(|m| m.name.as_str()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    fn has_adapter(path: &Path) -> bool {
        llm(path.to_str(), false).unwrap().adapter.is_some()
    }

    #[test]
    fn a_file_has_a_built_in_adapter_only_if_it_has_the_same_weights() {
        let (granite, folder) = (llm(None, false).unwrap(), tempfile::tempdir().unwrap());
        let (copy, tuned) = (folder.path().join("copy.gguf"), folder.path().join("granite-4.0-350m.gguf"));
        let size = fs::copy(&granite.path, &copy).unwrap();
        assert!(has_adapter(&copy));
        // The same size and the same `general.name`, but other weights.
        fs::rename(copy, &tuned).unwrap();
        File::options().write(true).open(&tuned).unwrap().write_all_at(b"tuned", size / 2).unwrap();
        assert!(!has_adapter(&tuned));
    }

    #[test]
    fn the_large_model_routes_only_on_an_accelerated_board_that_has_no_other() {
        let default = |accelerated, held: &[&str]| default_among(accelerated, |name| held.contains(&name));
        assert_eq!(default(true, &[LARGE_LLM]), LARGE_LLM);
        let others =
            [default(true, &[]), default(true, &[SMALL_LLM, LARGE_LLM]), default(false, &[LARGE_LLM])];
        assert_eq!(others, [SMALL_LLM; 3]);
    }

    #[test]
    fn counting_tokens_never_pulls_the_large_default() {
        let was_pulled = pulled_llm(Some(LARGE_LLM), true).unwrap().is_some();
        let counted = vocabulary(None, true).unwrap();
        assert_eq!((&*counted.name, counted.budget), (if was_pulled { LARGE_LLM } else { SMALL_LLM }, 1200));
        assert_eq!(pulled_llm(Some(LARGE_LLM), true).unwrap().is_some(), was_pulled);
    }

    #[test]
    fn weights_are_recognised_by_the_pinned_checksum_alone_or_the_pulled_file_alone() {
        let granite = llm(None, false).unwrap();
        let pin = manifests()[0].pinned_weights().unwrap();
        assert_eq!(pin.size, granite.path.metadata().unwrap().len());
        let matches = |name: &str, sha256: &str| {
            let text = include_str!("../../models/granite-4.0-350m.toml").replace(&pin.sha256, sha256);
            let imatrix = || manifests()[0].recipe().unwrap().imatrix.clone().unwrap().bytes;
            let manifest = Manifest::parse(&text, |_| Ok(imatrix())).unwrap();
            granite.has_weights_of(&Manifest { name: name.into(), ..manifest })
        };
        assert!(matches("never-pulled", &granite.sha256().unwrap()));
        assert!(matches(&granite.name, "other"));
        assert!(!matches("never-pulled", "other"));
    }

    #[test]
    fn a_users_manifest_names_its_own_judge_or_inherits_the_adapter() {
        let folder = tempfile::tempdir().unwrap();
        let (path, imatrix) = (folder.path().join("mine.toml"), "granite-4.0-350m.imatrix.gguf");
        fs::copy(
            Path::new(env!("CARGO_MANIFEST_DIR")).join("models").join(imatrix),
            folder.path().join(imatrix),
        )
        .unwrap();
        fs::write(folder.path().join("judge.json"), "my own").unwrap();
        let mut manifest: toml::Table = include_str!("../../models/granite-4.0-350m.toml").parse().unwrap();
        manifest["llm"].as_table_mut().unwrap().remove("adapter");
        fs::write(&path, manifest.to_string()).unwrap();
        assert!(has_adapter(&path));
        manifest["llm"].as_table_mut().unwrap().insert("judge".into(), "judge.json".into());
        fs::write(&path, manifest.to_string()).unwrap();
        let judged = llm(path.to_str(), false).unwrap();
        assert!(judged.adapter.is_none() && judged.judge.as_deref() == Some(b"my own"));
    }
}
