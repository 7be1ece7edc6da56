//! A low-rank adapter for an embedder, which is merged into its weights as they are loaded.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};

/// The tensors that have yet to be merged, under PEFT's names. The default changes nothing.
#[derive(Default)]
pub(super) struct Lora(HashMap<String, Tensor>);

impl Lora {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let tensors = candle_core::safetensors::load_buffer(bytes, &Device::Cpu);
        Ok(Self(tensors.context("its adapter is not a safetensors file")?))
    }

    /// `weight + B A`, if the adapter changes the layer `name`.
    pub fn merge(&mut self, name: &str, weight: Tensor) -> Result<Tensor> {
        let [a, b] = ["A", "B"].map(|half| self.0.remove(&format!("{name}.lora_{half}.weight")));
        match (a, b) {
            (None, None) => Ok(weight),
            (Some(a), Some(b)) => (b.to_dtype(DType::F32)?.matmul(&a.to_dtype(DType::F32)?))
                .and_then(|change| weight + change)
                .with_context(|| format!("its adapter was made for another shape of {name}")),
            _ => bail!("its adapter has only one of the two matrices for {name}"),
        }
    }

    /// Fails if some of the adapter was not merged.
    pub fn finish(self) -> Result<()> {
        match self.0.keys().min() {
            Some(name) => bail!("its adapter was made for another model: nothing takes {name}"),
            None => Ok(()),
        }
    }
}
