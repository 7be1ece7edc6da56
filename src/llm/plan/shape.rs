//! What a model costs in memory, from its GGUF header alone. No weights are read.

use std::path::Path;

use anyhow::{Context, Result};

use crate::llm::llama::context::{BATCH_TOKENS, MAX_OUTPUTS};
use crate::llm::llama::header::Header;
use crate::llm::llama::settings::KvType;
use crate::models::{Adapter, Llm};

/// Far above any real model's, and low enough that no product of dimensions overflows.
const MAX_DIMENSION: u64 = 1 << 16;
const F32_BYTES: u64 = 4;

/// The dimensions that decide a model's memory.
#[derive(Clone, Debug)]
pub struct Shape {
    pub weight_bytes: u64,
    pub vocabulary: u64,
    pub trained_tokens: usize,
    /// The numbers that one token adds to the attention cache, over all layers.
    pub kv_values: u64,
    pub heads: u64,
    /// The numbers that one token of a pass has in flight.
    pub activations: u64,
    /// The state of recurrent layers, which does not grow with the context.
    pub recurrent_bytes: u64,
    /// It has a routing adapter, and so its prompts are made of parts.
    pub is_tuned: bool,
}

impl Shape {
    pub fn read(path: &Path) -> Result<Self> {
        let shape = Header::open(path).and_then(|header| Self::of(&header));
        shape.with_context(|| format!("cannot load the model {}", path.display()))
    }

    /// The same, with the model's adapter counted among its weights.
    pub fn of_llm(llm: &Llm) -> Result<Self> {
        let mut shape = Self::read(&llm.path)?;
        shape.weight_bytes += llm.adapter.as_ref().map_or(0, Adapter::memory_bytes);
        Ok(Self { is_tuned: llm.adapter.is_some(), ..shape })
    }

    fn of(header: &Header) -> Result<Self> {
        let architecture = header.text("general.architecture").context("it names no architecture")?;
        let numbers = |key: &str| header.numbers(&format!("{architecture}.{key}"));
        // A dimension may be given once, or for each layer.
        let largest = |key: &str| numbers(key).into_iter().max().map(|n| n.min(MAX_DIMENSION));
        let required = |key: &str| largest(key).with_context(|| format!("it lacks {architecture}.{key}"));
        let (layers, width) = (required("block_count")?, required("embedding_length")?);
        let heads = largest("attention.head_count").unwrap_or(0);
        let kv_heads = match numbers("attention.head_count_kv")[..] {
            [] => heads * layers,
            [each] => each.min(MAX_DIMENSION) * layers,
            ref by_layer => by_layer.iter().sum::<u64>().min(MAX_DIMENSION),
        };
        let head_width = |key| largest(key).unwrap_or(width.checked_div(heads).unwrap_or(0));
        let state = |key| largest(key).unwrap_or(0);
        let recurrent = state("ssm.inner_size") * (state("ssm.state_size") + state("ssm.conv_kernel"));
        Ok(Self {
            weight_bytes: header.weight_bytes(),
            vocabulary: header.length("tokenizer.ggml.tokens"),
            trained_tokens: numbers("context_length").first().map_or(usize::MAX, |&tokens| tokens as usize),
            kv_values: kv_heads * (head_width("attention.key_length") + head_width("attention.value_length")),
            heads,
            activations: 3 * largest("feed_forward_length").unwrap_or(4 * width) + 8 * width,
            recurrent_bytes: layers * recurrent * F32_BYTES,
            is_tuned: false,
        })
    }

    pub fn kv_bytes(&self, tokens: usize, kv_type: KvType) -> u64 {
        let values = self.kv_values.saturating_mul(tokens as u64);
        match kv_type {
            KvType::F16 => values.saturating_mul(2),
            // Blocks of 32 bytes, each with a 16-bit scale.
            KvType::Q8 => (values / 32).saturating_mul(34),
        }
    }

    /// llama.cpp's working memory for a pass in a context of `tokens`.
    pub fn working_bytes(&self, tokens: usize, flash_attention: bool) -> u64 {
        // Without flash attention, every head's scores are held at once. The mask is held twice.
        let planes = if flash_attention { 2 } else { 2 + self.heads };
        let per_batch_token = self.activations + planes * tokens as u64;
        let logits = 2 * MAX_OUTPUTS as u64 * self.vocabulary;
        (BATCH_TOKENS as u64 * per_batch_token + logits) * F32_BYTES + self.recurrent_bytes
    }
}
