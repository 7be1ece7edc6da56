//! Builds a GGUF file from downloaded safetensors, by way of an F16 file that is then deleted.
//!
//! The result is named after all that went into it, so a changed recipe never meets a stale file.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use half::f16;
use tracing::info;

use super::architecture::{Config, Planned};
use super::gguf::{self, Field, Shape};
use super::manifest::{CONFIG, Manifest, Quantization, Recipe, WEIGHTS};
use super::safetensors::Safetensors;
use super::{quantize, store, vocabulary};
use crate::base::digest::Digest;
use crate::base::paths;

/// Raise it when a change here alters the output, so that existing files are built again.
const CONVERTER_VERSION: u32 = 1;

/// Where the converted model lies, or will.
pub fn output(manifest: &Manifest, recipe: &Recipe) -> PathBuf {
    let Recipe { pre_tokenizer, quantization, q8_tensors, imatrix, .. } = recipe;
    let settings = format!("{CONVERTER_VERSION} {pre_tokenizer} {quantization:?} {}", q8_tensors.join(" "));
    let sources = manifest.files.values().map(|pin| pin.sha256.as_bytes());
    let imatrix = imatrix.as_ref().map_or(&[][..], |file| &file.bytes);
    let digest = Digest::of(sources.chain([settings.as_bytes(), imatrix]));
    let file = format!("{}-{quantization:?}-{}.gguf", manifest.name, &digest.to_string()[..8]);
    paths::cache_dir().join("models").join(file)
}

/// Converts the checkpoint in `source`, unless another process did so while this one waited.
pub fn run(manifest: &Manifest, recipe: &Recipe, source: &Path) -> Result<()> {
    let output = output(manifest, recipe);
    let folder = output.parent().expect("the file is in a folder");
    let _lock = store::lock(folder, &manifest.name)?;
    if output.exists() {
        return Ok(());
    }
    // One fixed name under the lock: what a killed conversion left is removed by the next.
    let scratch = folder.join(".converting");
    let _ = fs::remove_dir_all(&scratch);
    // The F16 file is at most as large as the checkpoint, and the quantised one at most 60% of that.
    store::require_space(folder, manifest.files[WEIGHTS].size / 10 * 16)?;
    fs::create_dir(&scratch).with_context(|| format!("cannot write to {}", folder.display()))?;
    info!("Converting {} to {:?}; this is done once", manifest.name, recipe.quantization);
    let built = build(manifest, recipe, source, &scratch).and_then(|file| store::publish(&file, &output));
    let _ = fs::remove_dir_all(&scratch);
    built
}

fn build(manifest: &Manifest, recipe: &Recipe, source: &Path, scratch: &Path) -> Result<PathBuf> {
    let (unquantized, quantized) = (scratch.join("f16.gguf"), scratch.join("quantized.gguf"));
    write_f16(manifest, recipe, source, &unquantized)?;
    if recipe.quantization == Quantization::F16 {
        return Ok(unquantized);
    }
    quantize::run(recipe, &unquantized, &quantized)?;
    Ok(quantized)
}

/// Where the GGUF file that has the model's vocabulary and no weights lies, or will.
pub fn vocabulary_output(manifest: &Manifest, recipe: &Recipe) -> PathBuf {
    output(manifest, recipe).with_extension("vocabulary")
}

/// Needs all of the checkpoint in `source` but its weights.
pub fn write_vocabulary(manifest: &Manifest, recipe: &Recipe, source: &Path) -> Result<()> {
    let mut bytes = Vec::new();
    gguf::write_header(&mut bytes, &metadata(manifest, recipe, source)?.1, &[])?;
    paths::write_atomically(&vocabulary_output(manifest, recipe), &bytes)
}

fn metadata(manifest: &Manifest, recipe: &Recipe, source: &Path) -> Result<(Config, Vec<(String, Field)>)> {
    let config: Config = vocabulary::read_json(&source.join(CONFIG))?;
    let mut fields = config.fields()?;
    fields.push(("general.name".into(), Field::Text(manifest.name.clone())));
    fields.push(("general.license".into(), Field::Text(manifest.license.clone())));
    fields.extend(vocabulary::fields(manifest, recipe, source, config.vocab_size as usize)?);
    Ok((config, fields))
}

fn write_f16(manifest: &Manifest, recipe: &Recipe, source: &Path, target: &Path) -> Result<()> {
    let (config, fields) = metadata(manifest, recipe, source)?;
    let weights =
        Safetensors::open(&source.join(WEIGHTS)).with_context(|| format!("cannot read {WEIGHTS}"))?;
    let mut tensors = Vec::new();
    for (name, stored) in &weights.tensors {
        tensors.extend(config.plan(name, stored)?);
    }
    let shapes: Vec<_> = tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.shape)).collect();
    let bar = store::progress("converting", shapes.iter().map(|(_, shape)| shape.bytes()).sum());
    let mut out = BufWriter::with_capacity(1 << 20, bar.wrap_write(File::create(target)?));
    gguf::write_header(&mut out, &fields, &shapes)?;
    tensors.iter().try_for_each(|tensor| write_tensor(&mut out, &weights, tensor))?;
    Ok(out.flush()?)
}

fn write_tensor(out: &mut impl Write, weights: &Safetensors, tensor: &Planned) -> Result<()> {
    for &row in &tensor.rows {
        let values = weights.row(tensor.source, row)?.into_iter();
        let bytes = match tensor.shape {
            Shape::Vector(_) => values.map(f32::to_le_bytes).collect::<Vec<_>>().into_flattened(),
            Shape::Matrix { .. } => {
                values.map(|value| f16::from_f32(value).to_le_bytes()).collect::<Vec<_>>().into_flattened()
            }
        };
        out.write_all(&bytes)?;
    }
    Ok(gguf::pad(out, tensor.shape.bytes())?)
}

#[cfg(test)]
mod tests {
    use llama_cpp_2::context::params::LlamaContextParams;
    use llama_cpp_2::llama_batch::LlamaBatch;
    use llama_cpp_2::model::LlamaModel;
    use llama_cpp_2::model::params::LlamaModelParams;

    use super::*;
    use crate::models::hub::Hub;
    use crate::models::{backend, llm};

    /// What the original checkpoint gives: ids from its `tokenizer.json`, and the four highest and two other
    /// logits of the next token, from an independent 32-bit forward pass in NumPy.
    struct Reference {
        model: &'static str,
        text: &'static str,
        ids: &'static [i32],
        next_tokens: [usize; 6],
        logits: [f32; 6],
    }

    const GRANITE: Reference = Reference {
        model: "granite-4.0-350m",
        text: "<|start_of_role|>user<|end_of_role|>It's 12345  m to Zürich, 東京 🐝<|end_of_text|>\n\
               <tool_call>\n{\"name\": \"",
        ids: &[
            100264, 882, 100265, 2181, 596, 220, 4513, 1774, 220, 296, 311, 1901, 5297, 718, 11, 61696, 109,
            47653, 11410, 238, 251, 100257, 198, 100270, 198, 5018, 609, 794, 330,
        ],
        next_tokens: [2293, 456, 14372, 14500, 100, 20000],
        logits: [15.255, 14.985, 14.109, 14.056, -0.776, 1.967],
    };

    const SMOLLM: Reference = Reference {
        model: "SmolLM2-135M",
        text: "<|im_start|>user\nIt's 12345  m to Zürich, 東京 🐝<|im_end|>\n<|im_start|>assistant\n",
        ids: &[
            1, 4093, 198, 1589, 506, 216, 33, 34, 35, 36, 37, 216, 283, 288, 1777, 7170, 5130, 28, 17097,
            247, 126, 16736, 122, 15107, 234, 247, 2, 198, 1, 520, 9531, 198,
        ],
        next_tokens: [18645, 177, 57, 2068, 100, 20000],
        logits: [33.608, 32.239, 32.103, 32.094, 26.442, 14.265],
    };

    /// The ids of `text`, and the logits of the token after it.
    fn evaluate(path: &Path, text: &str) -> (Vec<i32>, Vec<f32>) {
        let model = LlamaModel::load_from_file(backend(), path, &LlamaModelParams::default()).unwrap();
        let tokens = model.vocab().tokenize(text.as_bytes(), true, true);
        let params = LlamaContextParams::default().with_n_threads_batch(1);
        let mut context = model.new_context(backend(), params).unwrap();
        let mut batch = LlamaBatch::new(tokens.len(), 1);
        batch.add_sequence(&tokens, 0, false).unwrap();
        context.decode(&mut batch).unwrap();
        (tokens.iter().map(|token| token.0).collect(), context.get_logits().to_vec())
    }

    #[test]
    fn a_conversion_gives_the_ids_and_logits_of_the_original() {
        for reference in [GRANITE, SMOLLM] {
            let (manifest, hub) = (Manifest::find(reference.model).unwrap().unwrap(), Hub::from_env());
            hub.fetch(&manifest).unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            write_f16(&manifest, manifest.recipe().unwrap(), &hub.folder(&manifest), file.path()).unwrap();
            let (ids, logits) = evaluate(file.path(), reference.text);
            assert_eq!(ids, reference.ids);
            for (token, expected) in reference.next_tokens.into_iter().zip(reference.logits) {
                let (model, found) = (reference.model, logits[token]);
                assert!((found - expected).abs() < 0.1, "{model} {token}: {found} for {expected}");
            }
        }
    }

    #[test]
    fn the_default_model_is_built_by_its_whole_recipe() {
        use candle_core::quantized::GgmlDType::{Q4K, Q8_0};
        let mut file = std::io::BufReader::new(File::open(llm(None, false).unwrap().path).unwrap());
        let content = candle_core::quantized::gguf_file::Content::read(&mut file).unwrap();
        let type_of = |tensor| content.tensor_infos[&format!("blk.{tensor}.weight")].ggml_dtype;
        assert_eq!(["2.ffn_up", "20.attn_k", "20.attn_v"].map(type_of), [Q8_0; 3]);
        assert_eq!(["3.ffn_up", "20.attn_q"].map(type_of), [Q4K; 2]);
    }
}
