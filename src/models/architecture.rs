//! Maps a Llama or dense Granite checkpoint to llama.cpp's metadata, tensor names and row order.
//!
//! Whatever it does not know is refused, since a guess would load and then answer wrongly.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use super::gguf::{Field, Shape};
use super::safetensors::Stored;

/// The parts of `config.json` that matter.
#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: u32,
    hidden_act: String,
    hidden_size: u32,
    intermediate_size: u32,
    shared_intermediate_size: Option<u32>,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: u32,
    head_dim: Option<u32>,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
    rope_theta: f32,
    rope_scaling: Option<serde_json::Value>,
    position_embedding_type: Option<String>,
    attention_multiplier: Option<f32>,
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

/// One tensor of the GGUF file, as rows of a tensor in the checkpoint.
pub struct Planned<'a> {
    pub name: String,
    pub shape: Shape,
    pub source: &'a Stored,
    pub rows: Vec<u64>,
}

impl Config {
    pub fn fields(&self) -> Result<Vec<(String, Field)>> {
        let architecture = match self.model_type.as_str() {
            "llama" => "llama",
            "granite" | "granitemoehybrid" => "granite",
            other => {
                bail!("only Llama and dense Granite models can be converted, not `{other}`; use a GGUF file")
            }
        };
        let plain_rope = self.position_embedding_type.as_deref().is_none_or(|kind| kind == "rope");
        ensure!(plain_rope && self.rope_scaling.is_none(), "only plain rotary positions can be converted");
        ensure!(self.hidden_act == "silu", "only the activation `silu` can be converted");
        let head = self.head_size()?;
        let counts = [
            ("vocab_size", self.vocab_size),
            ("context_length", self.max_position_embeddings),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.shared_intermediate_size.unwrap_or(self.intermediate_size)),
            ("block_count", self.num_hidden_layers),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.num_key_value_heads),
            ("attention.key_length", head),
            ("attention.value_length", head),
            ("rope.dimension_count", head),
        ];
        let numbers = [
            ("attention.layer_norm_rms_epsilon", Some(self.rms_norm_eps)),
            ("rope.freq_base", Some(self.rope_theta)),
            ("attention.scale", self.attention_multiplier),
            ("embedding_scale", self.embedding_multiplier),
            ("residual_scale", self.residual_multiplier),
            ("logit_scale", self.logits_scaling),
        ];
        let counts = counts.into_iter().map(|(key, count)| (key, Field::Count(count)));
        let numbers = numbers.into_iter().filter_map(|(key, number)| Some((key, Field::Number(number?))));
        let own = counts.chain(numbers).map(|(key, field)| (format!("{architecture}.{key}"), field));
        let general = ("general.architecture".to_owned(), Field::Text(architecture.into()));
        Ok([general].into_iter().chain(own).collect())
    }

    /// The GGUF tensors that come from the checkpoint's tensor `name`.
    pub fn plan<'a>(&self, name: &str, source: &'a Stored) -> Result<Vec<Planned<'a>>> {
        let (block, part) = match name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
            Some((layer, part)) => (format!("blk.{layer}."), part),
            None => (String::new(), name),
        };
        let (count, columns) = match source.shape[..] {
            [length] => (1, length),
            [rows, columns] => (rows, columns),
            _ => bail!("tensor {name} is neither a vector nor a matrix"),
        };
        let planned = |target: &str, rows: Vec<u64>| {
            let matrix = Shape::Matrix { rows: rows.len() as u64, columns };
            let shape = if source.shape.len() == 1 { Shape::Vector(columns) } else { matrix };
            Planned { name: format!("{block}{target}.weight"), shape, source, rows }
        };
        let slice = |target, rows: Range<u64>| planned(target, rows.collect());
        let whole = |target| vec![slice(target, 0..count)];
        let head = u64::from(self.head_size()?);
        let rotary = |target| vec![planned(target, (0..count).map(|row| rotary_source(row, head)).collect())];
        Ok(match part.strip_suffix(".weight").unwrap_or_default() {
            "model.embed_tokens" => whole("token_embd"),
            "model.norm" => whole("output_norm"),
            "lm_head" => whole("output"),
            "input_layernorm" => whole("attn_norm"),
            "post_attention_layernorm" => whole("ffn_norm"),
            "self_attn.q_proj" => rotary("attn_q"),
            "self_attn.k_proj" => rotary("attn_k"),
            "self_attn.v_proj" => whole("attn_v"),
            "self_attn.o_proj" => whole("attn_output"),
            "mlp.gate_proj" => whole("ffn_gate"),
            "mlp.up_proj" => whole("ffn_up"),
            "mlp.down_proj" | "shared_mlp.output_linear" => whole("ffn_down"),
            "shared_mlp.input_linear" => {
                vec![slice("ffn_gate", 0..count / 2), slice("ffn_up", count / 2..count)]
            }
            _ => bail!("tensor {name} is not part of a Llama or dense Granite model; use a GGUF file"),
        })
    }

    fn head_size(&self) -> Result<u32> {
        match self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)) {
            Some(size) if size > 0 && size.is_multiple_of(2) => Ok(size),
            _ => bail!("the size of an attention head must be even"),
        }
    }
}

/// Transformers rotates the two halves of a head against each other; llama.cpp rotates neighbours.
fn rotary_source(row: u64, head: u64) -> u64 {
    let within = row % head;
    row - within + within / 2 + within % 2 * (head / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_convert_wrongly_is_refused() {
        let llama = r#"{"model_type": "llama", "hidden_act": "silu", "vocab_size": 8, "hidden_size": 8,
            "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
            "max_position_embeddings": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "rope_scaling": null}"#;
        let config = |text: &str| serde_json::from_str::<Config>(text).unwrap();
        assert!(config(llama).fields().is_ok());
        for (from, to, expected) in [
            ("llama", "gpt2", "not `gpt2`"),
            ("silu", "gelu", "activation"),
            ("null", r#"{"factor": 8}"#, "rotary"),
            (r#"heads": 2"#, r#"heads": 0"#, "attention head"),
        ] {
            let error = config(&llama.replace(from, to)).fields().err().unwrap().to_string();
            assert!(error.contains(expected), "{error}");
        }
        let stored =
            serde_json::from_str(r#"{"dtype": "F16", "shape": [8], "data_offsets": [0, 16]}"#).unwrap();
        for name in ["model.layers.0.self_attn.q_proj.bias", "model.layers.0.mamba.in_proj.weight"] {
            assert!(config(llama).plan(name, &stored).err().unwrap().to_string().contains(name));
        }
    }

    #[test]
    fn the_halves_of_each_head_are_interleaved() {
        let rows: Vec<_> = (0..12).map(|row| rotary_source(row, 6)).collect();
        assert_eq!(rows, [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
    }
}
