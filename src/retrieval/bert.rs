//! The BERT encoder, for inference on the CPU.
//!
//! A batch is packed without padding, so its cost follows its real tokens. The table of word vectors,
//! which is most of the file, stays mapped, and only the rows of words in use are ever read.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{LayerNorm, Linear};
use serde::Deserialize;

use super::lora::Lora;

const WORDS: &str = "embeddings.word_embeddings.weight";

/// The fields of a model's `config.json` that its weights do not reveal.
#[derive(Deserialize)]
pub(super) struct Config {
    model_type: String,
    hidden_act: String,
    pub hidden_size: usize,
    pub max_position_embeddings: usize,
    num_attention_heads: usize,
    num_hidden_layers: usize,
    layer_norm_eps: f64,
}

pub(super) struct Bert {
    words: Weights,
    /// The vector of each position, plus that of the one token type in use.
    positions: Tensor,
    norm: LayerNorm,
    layers: Vec<Layer>,
    heads: usize,
}

struct Layer {
    /// Queries, keys and values side by side. The queries are already scaled.
    qkv: Linear,
    merge: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

impl Bert {
    pub fn load(config: &Config, path: &Path, mut lora: Lora) -> Result<Self> {
        ensure!(
            config.model_type == "bert" && config.hidden_act == "gelu",
            "only BERT embedding models are supported, and this is `{}` with `{}`",
            config.model_type,
            config.hidden_act
        );
        // Each part is copied out of a mapping of its own, whose pages then leave the resident set.
        let layers = (0..config.num_hidden_layers)
            .map(|index| {
                Layer::load(config, &Weights::open(path)?, &mut lora, &format!("encoder.layer.{index}"))
            })
            .collect::<Result<_>>()?;
        lora.finish()?;
        let weights = Weights::open(path)?;
        let token_type = weights.tensor("embeddings.token_type_embeddings.weight")?.get(0)?;
        Ok(Self {
            words: Weights::open(path)?,
            positions: weights.tensor("embeddings.position_embeddings.weight")?.broadcast_add(&token_type)?,
            norm: weights.norm("embeddings.LayerNorm", config)?,
            layers,
            heads: config.num_attention_heads,
        })
    }

    /// The mean of the last layer's states, for each sequence of token ids.
    pub fn encode(&self, sequences: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let mut spans = Vec::with_capacity(sequences.len());
        let mut positions = Vec::with_capacity(sequences.len());
        let mut start = 0;
        for sequence in sequences {
            spans.push((start, sequence.len()));
            positions.push(self.positions.narrow(0, 0, sequence.len())?);
            start += sequence.len();
        }
        let inputs = (self.words.rows(WORDS, &sequences.concat())? + Tensor::cat(&positions, 0)?)?;
        let mut states = self.norm.forward(&inputs)?;
        for layer in &self.layers {
            states = layer.forward(&states, &spans, self.heads)?;
        }
        spans
            .iter()
            .map(|&(start, length)| Ok(states.narrow(0, start, length)?.mean(0)?.to_vec1()?))
            .collect()
    }
}

impl Layer {
    fn load(config: &Config, weights: &Weights, lora: &mut Lora, name: &str) -> Result<Self> {
        let scale = ((config.hidden_size / config.num_attention_heads.max(1)) as f64).powf(-0.5);
        let mut linear = |part: &str| weights.linear(&format!("{name}.{part}"), lora);
        let [query, key, value] =
            ["query", "key", "value"].map(|part| linear(&format!("attention.self.{part}")));
        let (query, key, value) = (query?, key?, value?);
        let joined = |field: usize| Tensor::cat(&[&(&query[field] * scale)?, &key[field], &value[field]], 0);
        let mut dense = |part| linear(part).map(|[weight, bias]| Linear::new(weight, Some(bias)));
        Ok(Self {
            qkv: Linear::new(joined(0)?, Some(joined(1)?)),
            merge: dense("attention.output.dense")?,
            attention_norm: weights.norm(&format!("{name}.attention.output.LayerNorm"), config)?,
            up: dense("intermediate.dense")?,
            down: dense("output.dense")?,
            output_norm: weights.norm(&format!("{name}.output.LayerNorm"), config)?,
        })
    }

    fn forward(
        &self,
        states: &Tensor,
        spans: &[(usize, usize)],
        heads: usize,
    ) -> candle_core::Result<Tensor> {
        let qkv = self.qkv.forward(states)?;
        let attended = (spans.iter())
            .map(|&(start, length)| attend(&qkv.narrow(0, start, length)?, heads))
            .collect::<Result<Vec<_>, _>>()?;
        let states =
            self.attention_norm.forward(&(self.merge.forward(&Tensor::cat(&attended, 0)?)? + states)?)?;
        let hidden = self.up.forward(&states)?.gelu_erf()?;
        self.output_norm.forward(&(self.down.forward(&hidden)? + states)?)
    }
}

/// Self-attention within one sequence.
fn attend(qkv: &Tensor, heads: usize) -> candle_core::Result<Tensor> {
    let length = qkv.dim(0)?;
    let qkv = qkv.reshape((length, 3, heads, ()))?.permute((1, 2, 0, 3))?.contiguous()?;
    let weights = candle_nn::ops::softmax_last_dim(&qkv.get(0)?.matmul(&qkv.get(1)?.t()?)?)?;
    weights.matmul(&qkv.get(2)?)?.transpose(0, 1)?.reshape((length, ()))
}

/// A mapped safetensors file.
struct Weights {
    file: MmapedSafetensors,
    /// `bert.` in a checkpoint that was saved with a task's head.
    prefix: &'static str,
}

impl Weights {
    fn open(path: &Path) -> Result<Self> {
        // SAFETY: model files are replaced by renaming, never written in place, so the mapping is stable.
        let file = unsafe { MmapedSafetensors::new(path) }?;
        let prefix = if file.get(WORDS).is_ok() { "" } else { "bert." };
        Ok(Self { file, prefix })
    }

    fn tensor(&self, name: &str) -> Result<Tensor> {
        Ok(self.file.load(&format!("{}{name}", self.prefix), &Device::Cpu)?.to_dtype(DType::F32)?)
    }

    /// A linear layer's weight and bias.
    fn linear(&self, name: &str, lora: &mut Lora) -> Result<[Tensor; 2]> {
        Ok([
            lora.merge(name, self.tensor(&format!("{name}.weight"))?)?,
            self.tensor(&format!("{name}.bias"))?,
        ])
    }

    fn norm(&self, name: &str, config: &Config) -> Result<LayerNorm> {
        let (weight, bias) = (self.tensor(&format!("{name}.weight"))?, self.tensor(&format!("{name}.bias"))?);
        Ok(LayerNorm::new(weight, bias, config.layer_norm_eps))
    }

    /// Some rows of a matrix, without reading the others.
    fn rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        let view = self.file.get(&format!("{}{name}", self.prefix))?;
        let dtype = DType::try_from(view.dtype())?;
        let width = *view.shape().last().context("the word vectors are not a matrix")?;
        let row_bytes = width * dtype.size_in_bytes();
        let mut bytes = Vec::with_capacity(rows.len() * row_bytes);
        for &row in rows {
            let start = row as usize * row_bytes;
            bytes.extend_from_slice(
                view.data().get(start..start + row_bytes).context("the tokenizer is another model's")?,
            );
        }
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &[rows.len(), width], &Device::Cpu)?
            .to_dtype(DType::F32)?)
    }
}
