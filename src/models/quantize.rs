//! Quantises an F16 GGUF file with llama.cpp, by a manifest's recipe.

use std::ffi::CString;
use std::io::Cursor;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;
use candle_core::quantized::gguf_file::Content;
use indicatif::{ProgressBar, ProgressStyle};
use llama_cpp_sys_2 as sys;

use super::backend::{backend, last_llama_error};
use super::manifest::{Quantization, Recipe};

/// Without a limit llama.cpp holds the whole embedding table as F32: 400 MB for the default model.
const MAX_BUFFER_BYTES: usize = 16 << 20;

pub fn run(recipe: &Recipe, input: &Path, output: &Path) -> Result<()> {
    backend();
    let importance = recipe.imatrix.as_ref().map(|file| mean_squares(&file.bytes)).transpose();
    let importance = importance.context("cannot read the importance matrix")?.unwrap_or_default();
    let entry = |name, data, size| sys::llama_model_imatrix_data { name, data, size };
    let entries = importance.iter().map(|(name, row)| entry(name.as_ptr(), row.as_ptr(), row.len()));
    let matrix: Vec<_> = entries.chain([entry(ptr::null(), ptr::null(), 0)]).collect();
    let patterns =
        recipe.q8_tensors.iter().map(|p| CString::new(p.as_str())).collect::<Result<Vec<_>, _>>()?;
    let overrides: Vec<_> = patterns
        .iter()
        .map(|pattern| pattern.as_ptr())
        .chain([ptr::null()])
        .map(|pattern| sys::llama_model_tensor_override { pattern, type_: sys::GGML_TYPE_Q8_0 })
        .collect();
    let params = sys::llama_model_quantize_params {
        ftype: file_type(recipe.quantization),
        imatrix: if importance.is_empty() { ptr::null() } else { matrix.as_ptr() },
        tt_overrides: overrides.as_ptr(),
        max_buf_size: MAX_BUFFER_BYTES,
        // SAFETY: it takes nothing and returns plain data.
        ..unsafe { sys::llama_model_quantize_default_params() }
    };
    let [input, output] = [input, output].map(|path| CString::new(path.as_os_str().as_bytes()));
    let (input, output) = (input?, output?);
    let spinner = ProgressBar::new_spinner()
        .with_style(ProgressStyle::with_template("  quantising {spinner} {elapsed}")?);
    spinner.enable_steady_tick(Duration::from_millis(200));
    // SAFETY: both lists end with a null name, and all that `params` points to outlives the call.
    let status = unsafe { sys::llama_model_quantize(input.as_ptr(), output.as_ptr(), &params) };
    spinner.finish_and_clear();
    ensure!(status == 0, "cannot quantise (is the disk full?): {}", last_llama_error().unwrap_or_default());
    Ok(())
}

fn file_type(quantization: Quantization) -> sys::llama_ftype {
    match quantization {
        Quantization::F16 => sys::LLAMA_FTYPE_MOSTLY_F16,
        Quantization::Q8_0 => sys::LLAMA_FTYPE_MOSTLY_Q8_0,
        Quantization::Q4_K_M => sys::LLAMA_FTYPE_MOSTLY_Q4_K_M,
        Quantization::Q4_0 => sys::LLAMA_FTYPE_MOSTLY_Q4_0,
    }
}

/// For each tensor, the mean square of each of its inputs, from the sums that `llama-imatrix` stores.
fn mean_squares(file: &[u8]) -> Result<Vec<(CString, Vec<f32>)>> {
    let content = Content::read(&mut Cursor::new(file))?;
    let read = |name: String| {
        let tensor = content.tensor(&mut Cursor::new(file), &name, &Device::Cpu)?;
        tensor.dequantize(&Device::Cpu)?.flatten_all()?.to_vec1::<f32>()
    };
    let mut entries = Vec::new();
    for name in content.tensor_infos.keys().filter_map(|name| name.strip_suffix(".in_sum2")) {
        let [count] = read(format!("{name}.counts"))?[..] else { bail!("{name} is a mixture of experts") };
        let means = read(format!("{name}.in_sum2"))?.iter().map(|sum| sum / count).collect();
        entries.push((CString::new(name)?, means));
    }
    ensure!(!entries.is_empty(), "it holds no activations; make it with llama-imatrix");
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::manifests;

    #[test]
    fn the_default_matrix_weighs_every_input_of_every_block() {
        let entries =
            mean_squares(&manifests()[0].recipe().unwrap().imatrix.as_ref().unwrap().bytes).unwrap();
        assert_eq!(entries.len(), 28 * 7);
        for (name, means) in entries {
            let inputs = if name.to_str().unwrap().contains("ffn_down") { 2048 } else { 1024 };
            assert_eq!(means.len(), inputs, "{name:?}");
            assert!(means.iter().all(|mean| mean.is_finite() && *mean >= 0.0), "{name:?}");
        }
    }
}
