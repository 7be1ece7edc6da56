//! Reads a safetensors file one row at a time, so that memory use does not grow with the model.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use serde::Deserialize;

/// The limit of the format's reference reader.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub struct Safetensors {
    file: File,
    data_start: u64,
    pub tensors: BTreeMap<String, Stored>,
}

/// Where a tensor lies in the file.
#[derive(Deserialize)]
pub struct Stored {
    dtype: Dtype,
    pub shape: Vec<u64>,
    data_offsets: [u64; 2],
}

#[derive(Deserialize)]
enum Dtype {
    BF16,
    F16,
    F32,
}

impl Stored {
    fn item_bytes(&self) -> u64 {
        if matches!(self.dtype, Dtype::F32) { 4 } else { 2 }
    }
}

impl Safetensors {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0)?;
        let length = u64::from_le_bytes(length);
        ensure!(length <= MAX_HEADER_BYTES, "it is not a safetensors file");
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8)?;
        let mut header: serde_json::Map<_, _> = serde_json::from_slice(&header)?;
        header.remove("__metadata__");
        let tensors: BTreeMap<String, Stored> = serde_json::from_value(header.into())?;
        let (data_start, file_bytes) = (8 + length, file.metadata()?.len());
        for (name, tensor) in &tensors {
            let bytes = tensor.shape.iter().try_fold(tensor.item_bytes(), |bytes, &n| bytes.checked_mul(n));
            let end = bytes.and_then(|bytes| bytes.checked_add(tensor.data_offsets[0]));
            end.filter(|&end| end == tensor.data_offsets[1] && end <= file_bytes - data_start)
                .with_context(|| format!("tensor {name} does not lie within the file"))?;
        }
        Ok(Self { file, data_start, tensors })
    }

    /// One row of a matrix, or the whole of a vector as row 0.
    pub fn row(&self, tensor: &Stored, row: u64) -> Result<Vec<f32>> {
        let row_bytes = tensor.shape.last().unwrap_or(&1) * tensor.item_bytes();
        let mut bytes = vec![0; row_bytes as usize];
        self.file.read_exact_at(&mut bytes, self.data_start + tensor.data_offsets[0] + row * row_bytes)?;
        let pairs = bytes.as_chunks().0.iter().copied();
        Ok(match tensor.dtype {
            Dtype::BF16 => pairs.map(|pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            Dtype::F16 => pairs.map(|pair| f16::from_le_bytes(pair).to_f32()).collect(),
            Dtype::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
        })
    }
}
