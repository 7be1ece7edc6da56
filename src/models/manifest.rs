//! The manifest format, and the manifests built into the binary.
//!
//! A parsed manifest pins every file that it needs, and none of its names can leave the cache's folders.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::adapter::Adapter;
use crate::base::document::{self, Header};
use crate::base::lenient::Lenient;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const WEIGHTS: &str = "model.safetensors";
const VERSION: u32 = 1;
const MAX_MANIFEST_BYTES: u64 = 1 << 20;

const BUILT_IN: &[&str] = &[
    include_str!("../../models/granite-4.0-350m.toml"),
    include_str!("../../models/Qwen3-4B.toml"),
    include_str!("../../models/SmolLM2-135M.toml"),
    include_str!("../../models/SmolLM2-360M.toml"),
    include_str!("../../models/SmolLM2-1.7B.toml"),
    include_str!("../../models/all-MiniLM-L6-v2.toml"),
    include_str!("../../models/all-MiniLM-L12-v2.toml"),
    include_str!("../../models/paraphrase-multilingual-MiniLM-L12-v2.toml"),
    include_str!("../../models/e5-small-v2.toml"),
];
/// The files that the built-in manifests name as lying beside them.
static BUILT_IN_FILES: &[(&str, &[u8])] = &[
    ("granite-4.0-350m.imatrix.gguf", include_bytes!("../../models/granite-4.0-350m.imatrix.gguf")),
    ("granite-4.0-350m.router.gguf", include_bytes!("../../models/granite-4.0-350m.router.gguf")),
    (
        "all-MiniLM-L6-v2.retriever.safetensors",
        include_bytes!("../../models/all-MiniLM-L6-v2.retriever.safetensors"),
    ),
];

/// Where a model comes from and how to use it. Exactly one of `llm` and `embedder` is set.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub name: String,
    pub description: String,
    pub license: String,
    pub repository: String,
    pub revision: String,
    /// The weights, plus the KV cache of 4,096 tokens for a language model.
    pub memory_mb: u64,
    pub files: BTreeMap<String, PinnedFile>,
    pub llm: Option<LlmSettings>,
    pub embedder: Option<EmbedderSettings>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PinnedFile {
    pub size: u64,
    pub sha256: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LlmSettings {
    pub budget: usize,
    /// A probe of the model's last layer that tells whether a tool suits a request.
    pub judge: Option<SideFile>,
    /// A LoRA that was trained to route in the tuned format.
    pub adapter: Option<Adapter>,
    convert: Option<Recipe>,
}

/// A file beside the manifest. The manifest gives its name, and it is read when the manifest is.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct SideFile {
    name: String,
    #[serde(skip)]
    pub bytes: Cow<'static, [u8]>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EmbedderSettings {
    pub query_prefix: String,
    pub document_prefix: String,
    /// The default of `--dense-weight` for this embedder.
    pub dense_weight: Option<f32>,
    /// A LoRA that was trained to find tools.
    pub adapter: Option<Adapter>,
}

/// How safetensors become a GGUF file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// llama.cpp's name for the rule that splits text before merging.
    pub pre_tokenizer: String,
    pub quantization: Quantization,
    /// Patterns of the tensors that stay at 8 bits.
    #[serde(default)]
    pub q8_tensors: Vec<String>,
    /// The importance matrix, which tells the quantiser which weights matter most.
    pub imatrix: Option<SideFile>,
    /// A known result of this recipe, by which a copy of the model is recognised before it is pulled.
    output: Option<PinnedFile>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[expect(non_camel_case_types, reason = "these are llama.cpp's names, and users read them")]
pub enum Quantization {
    F16,
    Q8_0,
    Q4_K_M,
    Q4_0,
}

/// The built-in manifests: language models first, each kind led by its default.
pub fn manifests() -> &'static [Manifest] {
    static ALL: LazyLock<Vec<Manifest>> = LazyLock::new(|| {
        let beside = |file: &str| {
            let found = BUILT_IN_FILES.iter().find(|(name, _)| *name == file);
            found.map(|(_, bytes)| Cow::Borrowed(*bytes)).context("it is not built in")
        };
        let parse = |text: &&str| Manifest::parse(text, beside).expect("built-in manifests are valid");
        BUILT_IN.iter().map(parse).collect()
    });
    &ALL
}

impl Manifest {
    /// The built-in manifest of that name, in any case, or the one in that `.toml` file.
    pub(super) fn find(spec: &str) -> Result<Option<Self>> {
        if !spec.to_ascii_lowercase().ends_with(".toml") {
            return Ok(manifests().iter().find(|manifest| manifest.name.eq_ignore_ascii_case(spec)).cloned());
        }
        let beside = |file: &str| Ok(Cow::Owned(fs::read(Path::new(spec).with_file_name(file))?));
        let read = || Self::parse(&document::read(spec, MAX_MANIFEST_BYTES)?, beside);
        read().map(Some).with_context(|| format!("cannot read the manifest {spec}"))
    }

    pub(super) fn parse(text: &str, beside: impl Fn(&str) -> Result<Cow<'static, [u8]>>) -> Result<Self> {
        match document::from_toml::<Header>(text)?.version {
            Some(VERSION) => {}
            Some(newer) if newer > VERSION => bail!("version {newer} needs a newer shortlist"),
            _ => bail!("it must say `version = {VERSION}`"),
        }
        let mut table: toml::Table = text.parse()?;
        table.remove("version");
        let mut manifest = Self::deserialize(Lenient(table))?;
        manifest.check()?;
        if let Some(llm) = &mut manifest.llm {
            let imatrix = llm.convert.iter_mut().flat_map(|recipe| &mut recipe.imatrix);
            for file in imatrix.chain(&mut llm.judge) {
                file.bytes = beside(&file.name).with_context(|| format!("cannot read {}", file.name))?;
            }
        }
        let dense_weight = manifest.embedder.as_ref().and_then(|embedder| embedder.dense_weight);
        ensure!(dense_weight.is_none_or(|w| (0.0..=1.0).contains(&w)), "`dense_weight` must be from 0 to 1");
        let of_llm = manifest.llm.iter_mut().flat_map(|llm| &mut llm.adapter);
        for adapter in of_llm.chain(manifest.embedder.iter_mut().flat_map(|embedder| &mut embedder.adapter)) {
            adapter.bytes =
                beside(&adapter.file).with_context(|| format!("cannot read the adapter {}", adapter.file))?;
        }
        Ok(manifest)
    }

    pub(super) fn recipe(&self) -> Option<&Recipe> {
        self.llm.as_ref()?.convert.as_ref()
    }

    /// The file to load as it is downloaded, for a model that needs no conversion.
    pub(super) fn gguf_file(&self) -> Option<&String> {
        self.files.keys().find(|file| file.ends_with(".gguf"))
    }

    /// The size and checksum of a language model's GGUF file, if the manifest gives them.
    pub(super) fn pinned_weights(&self) -> Option<&PinnedFile> {
        match self.recipe() {
            Some(recipe) => recipe.output.as_ref(),
            None => self.files.get(self.gguf_file()?),
        }
    }

    fn check(&self) -> Result<()> {
        let files = self.files.keys().map(String::as_str);
        for name in files.chain(self.repository.split('/')).chain([self.name.as_str()]) {
            let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
            ensure!(
                plain && name.starts_with(|c: char| c.is_ascii_alphanumeric()),
                "`{name}` must start with a letter or digit, and hold only those and `._-`"
            );
        }
        ensure!(is_hex(&self.revision, 40), "`revision` must be a commit: 40 lowercase hexadecimal digits");
        for (file, pin) in &self.files {
            ensure!(is_hex(&pin.sha256, 64), "`sha256` of {file} must be 64 lowercase hexadecimal digits");
        }
        let needed: &[&str] = match (&self.llm, &self.embedder) {
            (None, Some(_)) => &[CONFIG, TOKENIZER, WEIGHTS],
            (Some(_), None) if self.recipe().is_some() => &[CONFIG, TOKENIZER, TOKENIZER_CONFIG, WEIGHTS],
            (Some(_), None) if self.gguf_file().is_some() => &[],
            (Some(_), None) => bail!("it needs a GGUF file under [files], or an [llm.convert] table"),
            _ => bail!("it needs either an [llm] or an [embedder] table"),
        };
        match needed.iter().find(|file| !self.files.contains_key(**file)) {
            Some(file) => bail!("[files] must pin {file}"),
            None => Ok(()),
        }
    }
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const QWEN: &str = BUILT_IN[1];

    fn parse(text: &str) -> Result<Manifest> {
        Manifest::parse(text, |_| bail!("no such file"))
    }

    #[test]
    fn every_manifest_in_the_folder_is_built_in_under_its_file_name() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("models");
        let mut on_disk: Vec<_> = fs::read_dir(folder)
            .unwrap()
            .filter_map(|entry| Some(entry.ok()?.file_name().to_str()?.strip_suffix(".toml")?.to_owned()))
            .collect();
        let mut built_in: Vec<_> = manifests().iter().map(|manifest| manifest.name.clone()).collect();
        on_disk.sort();
        built_in.sort();
        assert_eq!(on_disk, built_in);
    }

    #[test]
    fn a_manifest_saved_on_windows_reads_the_same() {
        let file = tempfile::NamedTempFile::with_suffix(".toml").unwrap();
        fs::write(&file, format!("\u{feff}{}", QWEN.replace('\n', "\r\n"))).unwrap();
        let saved = Manifest::find(file.path().to_str().unwrap()).unwrap().unwrap();
        assert_eq!(format!("{saved:?}"), format!("{:?}", parse(QWEN).unwrap()));
    }

    #[test]
    fn a_bad_manifest_names_its_fault() {
        for (from, to, expected) in [
            ("version = 1", "version = 2\nnew_key = 1", "version 2 needs a newer shortlist"),
            ("version = 1", "", "version = 1"),
            ("name = \"Qwen3-4B\"", "name = \"../up\"", "`../up` must start with"),
            ("unsloth/", "../", "`..` must start with"),
            ("a06e946bb6b655725eafa393f4a9745d460374c9", "main", "must be a commit"),
            ("sha256 = \"3", "sha256 = \"", "64 lowercase"),
            ("Q4_K_M.gguf", "Q4_K_M.bin", "needs a GGUF file"),
            ("budget", "budgit", "budgit"),
            ("[llm]", "[llm]\njudge = 'lost.json'", "cannot read lost.json"),
            (
                "[llm]",
                "[llm]\nadapter = { file = 'lost.gguf', sha256 = '' }",
                "cannot read the adapter lost.gguf",
            ),
            ("[llm]", "[embedder]\n[llm]", "either"),
        ] {
            let error = format!("{:#}", parse(&QWEN.replace(from, to)).unwrap_err());
            assert!(error.contains(expected), "{to}: {error}");
        }
    }
}
