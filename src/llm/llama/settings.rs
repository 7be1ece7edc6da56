//! The sizes and precision that an engine runs with.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::device::Device;

/// The precision of cached attention keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KvType {
    /// 16 bits
    #[default]
    F16,
    /// 8 bits: half the memory
    Q8,
}

impl KvType {
    /// Flash attention halves a CPU's speed on long prompts, so there only an 8-bit cache, which needs it, has it.
    pub fn uses_flash_attention(self, device: &Device) -> bool {
        *device != Device::Cpu || self != Self::F16
    }
}

#[derive(Clone, Debug)]
pub struct EngineSettings {
    pub device: Device,
    pub threads: usize,
    /// The most tokens in a prompt and its reply, where the model was trained for as many.
    pub context_tokens: usize,
    /// The same for [`Lane::Full`].
    pub full_context_tokens: usize,
    pub kv_type: KvType,
    pub prefix_cache_bytes: usize,
    /// The same for [`Lane::Full`].
    pub full_prefix_cache_bytes: usize,
    /// For copies of a tuned prompt's parts in the device's own memory.
    pub device_cache_bytes: usize,
    pub prefix_disk_bytes: u64,
    pub prefix_folder: PathBuf,
}
