//! Turns text into unit vectors. The cost of a text is bounded, whatever its length.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use tokenizers::{Tokenizer, TruncationParams};

use super::bert::{Bert, Config};
use super::lora::Lora;
use super::words::{is_function_word, terms, words};
use crate::base::digest::Digest;
use crate::base::sync::lock;
use crate::base::text::{head, read_text};
use crate::models::EmbedderFiles;

/// The length that sentence embedders are trained up to. The rest of a text is ignored.
const MAX_TOKENS: usize = 256;
/// No tokenizer's tokens average more, so cutting a text here first saves time and loses nothing.
const MAX_BYTES: usize = 16 * MAX_TOKENS;
/// Tokens in one forward pass: enough to amortise reading the weights, few enough to stay in cache.
const BATCH_TOKENS: usize = 256;

/// Requests and descriptions with nothing in common, to find the cosine that means "unrelated".
const UNRELATED_QUERIES: [&str; 3] = ["who wrote Hamlet?", "boil two eggs", "my knee hurts"];
const UNRELATED_DOCUMENTS: [&str; 3] =
    ["Lists the open invoices.", "Resizes an image.", "Restarts a router."];
/// Below this, a model's cosines already start from about zero.
const MIN_BASELINE: f32 = 0.15;
const HASHED_DIMENSIONS: usize = 1024;

/// A sentence embedding model with mean pooling.
pub struct Embedder {
    name: String,
    identity: Digest,
    adapter_sha256: Option<String>,
    query_prefix: String,
    document_prefix: String,
    dimensions: usize,
    /// The cosine of unrelated texts: 0 for most models, and over 0.7 for the E5 family.
    baseline: f32,
    /// Absent in [`Self::hashed`].
    model: Option<Model>,
}

struct Model {
    tokenizer: Tokenizer,
    /// With the adapter merged in, if there is one.
    bert: Bert,
    /// Present if there is an adapter.
    stock: Option<Stock>,
    /// One thread for requests. A short text is dozens of tiny operations, and sharing each between
    /// threads costs more than it saves. Nor does a request queue behind the indexing of a catalog.
    request_thread: rayon::ThreadPool,
}

/// The model without its adapter. Few users ask for it, so it is loaded on first use.
struct Stock {
    config: Config,
    weights: PathBuf,
    bert: Mutex<Option<Arc<Bert>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Weights {
    Stock,
    /// With the adapter, if there is one.
    Retrieval,
}

impl Embedder {
    pub fn load(files: &EmbedderFiles) -> Result<Self> {
        Self::open(files).with_context(|| format!("cannot load the embedding model {}", files.name))
    }

    /// A bag of hashed word stems, which needs no weights. Texts are alike only if they share words.
    pub fn hashed() -> Self {
        Self {
            name: "hashed".into(),
            identity: Digest::of(["hashed"]),
            adapter_sha256: None,
            query_prefix: String::new(),
            document_prefix: String::new(),
            dimensions: HASHED_DIMENSIONS,
            baseline: 0.0,
            model: None,
        }
    }

    fn open(files: &EmbedderFiles) -> Result<Self> {
        let config: Config = serde_json::from_str(&read_text(&files.config, 1 << 20)?)
            .with_context(|| format!("{} does not describe a BERT model", files.config.display()))?;
        let lora = files.adapter.as_ref().map(|adapter| Lora::parse(adapter.read()?)).transpose()?;
        let (tokenizer, bert) = rayon::join(
            || Tokenizer::from_file(&files.tokenizer),
            || Bert::load(&config, &files.weights, lora.unwrap_or_default()),
        );
        let mut tokenizer = tokenizer.map_err(|error| anyhow!("{}: {error}", files.tokenizer.display()))?;
        // A model's own file may pad every text, and cut it short.
        let max_length = MAX_TOKENS.min(config.max_position_embeddings);
        let truncation = TruncationParams { max_length, ..Default::default() };
        tokenizer.with_padding(None).with_truncation(Some(truncation)).map_err(anyhow::Error::from_boxed)?;
        // A text that spells `[SEP]` is only text.
        tokenizer.set_encode_special_tokens(true);
        let request_thread =
            rayon::ThreadPoolBuilder::new().num_threads(1).thread_name(|_| "embed".into()).build()?;
        let identity = [&files.name, &files.revision, &files.query_prefix, &files.document_prefix];
        let identity = identity.into_iter().chain(files.adapter.as_ref().map(|adapter| &adapter.sha256));
        let (dimensions, weights) = (config.hidden_size, files.weights.clone());
        let stock = files.adapter.is_some().then(|| Stock { config, weights, bert: Mutex::default() });
        let mut embedder = Self {
            baseline: 0.0,
            name: files.name.clone(),
            identity: Digest::of(identity),
            adapter_sha256: files.adapter.as_ref().map(|adapter| adapter.sha256.clone()),
            query_prefix: files.query_prefix.clone(),
            document_prefix: files.document_prefix.clone(),
            dimensions,
            model: Some(Model { tokenizer, bert: bert?, stock, request_thread }),
        };
        embedder.baseline = embedder.measure_baseline()?;
        Ok(embedder)
    }

    pub fn adapter_sha256(&self) -> Option<&str> {
        self.adapter_sha256.as_deref()
    }

    fn measure_baseline(&self) -> Result<f32> {
        let queries = self.embed_queries(&UNRELATED_QUERIES)?;
        let documents = self.embed_documents(&UNRELATED_DOCUMENTS)?;
        let pairs = queries.iter().flat_map(|query| documents.iter().map(move |document| (query, document)));
        let sum: f32 =
            pairs.flat_map(|(query, document)| query.iter().zip(document).map(|(a, b)| a * b)).sum();
        let mean = sum / (queries.len() * documents.len()) as f32;
        ensure!(mean < 0.99, "it gives every text the same vector, so its files may be damaged");
        Ok(if mean < MIN_BASELINE { 0.0 } else { mean })
    }

    /// A cosine on the scale that all models share: 0 for unrelated texts, 1 for the same text.
    pub(super) fn relatedness(&self, cosine: f32) -> f32 {
        (cosine - self.baseline) / (1.0 - self.baseline)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// Differs between models whose vectors differ.
    pub fn identity(&self) -> Digest {
        self.identity
    }

    /// One unit vector for each text, as given. These are always the stock model's, since clients store them.
    pub fn embed(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        self.embed_with(Weights::Stock, "", texts)
    }

    /// The tokens that `embed` reads of this text, its markers included.
    pub fn count_tokens(&self, text: &str) -> usize {
        match &self.model {
            Some(model) => model.tokens("", text).map_or(0, |tokens| tokens.len()),
            None => words(head(text, MAX_BYTES)).count(),
        }
    }

    /// Whether `embed` reads this text to its end.
    pub fn reads_whole(&self, text: &str) -> bool {
        let truncation = self.model.as_ref().and_then(|model| model.tokenizer.get_truncation());
        text.len() <= MAX_BYTES && truncation.is_none_or(|limit| self.count_tokens(text) < limit.max_length)
    }

    pub(super) fn embed_queries(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        self.embed_with(Weights::Retrieval, &self.query_prefix, texts)
    }

    pub(super) fn embed_documents(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        self.embed_with(Weights::Retrieval, &self.document_prefix, texts)
    }

    fn embed_with(&self, weights: Weights, prefix: &str, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let mut vectors = match &self.model {
            Some(model) => model.encode(weights, prefix, texts)?,
            None => texts.iter().map(|text| hashed_stems(head(text, MAX_BYTES))).collect(),
        };
        for vector in &mut vectors {
            let norm = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
            vector.iter_mut().for_each(|x| *x /= norm);
        }
        Ok(vectors)
    }
}

impl Stock {
    fn load(&self) -> Result<Arc<Bert>> {
        let mut bert = lock(&self.bert);
        let loaded = match bert.take() {
            Some(loaded) => loaded,
            None => Arc::new(Bert::load(&self.config, &self.weights, Lora::default())?),
        };
        Ok(bert.insert(loaded).clone())
    }
}

impl Model {
    fn encode(&self, weights: Weights, prefix: &str, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let stock = self.stock.as_ref().filter(|_| weights == Weights::Stock).map(Stock::load).transpose()?;
        let bert = stock.as_deref().unwrap_or(&self.bert);
        let sequences = texts.iter().map(|text| self.tokens(prefix, text)).collect::<Result<Vec<_>>>()?;
        Ok(match &batches(&sequences)[..] {
            [one] => self.request_thread.install(|| bert.encode(one))?,
            many => many.par_iter().map(|batch| bert.encode(batch)).collect::<Result<Vec<_>>>()?.concat(),
        })
    }

    fn tokens(&self, prefix: &str, text: &str) -> Result<Vec<u32>> {
        let text = format!("{prefix}{}", head(text, MAX_BYTES));
        Ok(self.tokenizer.encode_fast(text, true).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }
}

/// Counts each stem in the dimension that its hash selects. A text with no stems counts as the empty stem.
fn hashed_stems(text: &str) -> Vec<f32> {
    let mut stems: Vec<_> = words(text).filter(|word| !is_function_word(word)).flat_map(terms).collect();
    stems.resize(stems.len().max(1), String::new());
    let mut vector = vec![0.0; HASHED_DIMENSIONS];
    for Digest([low, high, ..]) in stems.iter().map(|stem| Digest::of([stem])) {
        vector[usize::from(u16::from_le_bytes([low, high])) % HASHED_DIMENSIONS] += 1.0;
    }
    vector
}

/// Groups sequences, in order, into batches of at most `BATCH_TOKENS`.
fn batches(sequences: &[Vec<u32>]) -> Vec<Vec<&[u32]>> {
    let mut batches: Vec<Vec<&[u32]>> = Vec::new();
    let mut tokens = 0;
    for sequence in sequences {
        tokens += sequence.len();
        match batches.last_mut() {
            Some(batch) if tokens <= BATCH_TOKENS => batch.push(sequence),
            _ => {
                tokens = sequence.len();
                batches.push(vec![sequence]);
            }
        }
    }
    batches
}
