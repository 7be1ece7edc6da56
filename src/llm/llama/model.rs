//! Loads a model file onto a device.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;

use super::device::Device;
use super::projection::Projection;
use crate::models;

/// A model's weights, which its contexts share.
pub struct Model {
    pub llama: Arc<LlamaModel>,
    /// Whether the state after a prefix can be recovered from the state after a longer sequence.
    pub is_rewindable: bool,
    /// The first context on a CPU checks it, and later ones reuse the result.
    pub(super) projection: OnceLock<Option<Projection>>,
}

impl Model {
    pub fn load(path: &Path, device: &Device) -> Result<Arc<Self>> {
        // Mapped weights would be held twice: as pages of the file, and repacked for the CPU or on the GPU.
        let params = LlamaModelParams::default().with_use_mmap(false);
        let params = match device {
            Device::Cpu => params.with_n_gpu_layers(0).with_devices(&[])?,
            Device::Cuda { index, .. } => params.with_n_gpu_layers(u32::MAX).with_devices(&[*index])?,
        };
        let llama = load(path, &params)?;
        if *device != Device::Cpu {
            forget_pages(path);
        }
        let architecture = llama.meta_val_str("general.architecture").unwrap_or_default();
        let window = llama.meta_val_str(&format!("{architecture}.attention.sliding_window"));
        let is_rewindable =
            !llama.is_recurrent() && !llama.is_hybrid() && !window.is_ok_and(|tokens| tokens != "0");
        Ok(Arc::new(Self { llama, is_rewindable, projection: OnceLock::new() }))
    }
}

pub fn load_vocabulary(path: &Path) -> Result<Arc<LlamaModel>> {
    load(path, &LlamaModelParams::default().with_vocab_only(true))
}

/// A Jetson's driver may fail an allocation before the kernel gives up its cached copy of the file.
fn forget_pages(path: &Path) {
    if let Ok(file) = File::open(path) {
        // SAFETY: the descriptor is open, and the call is only advice.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
}

fn load(path: &Path, params: &LlamaModelParams) -> Result<Arc<LlamaModel>> {
    LlamaModel::load_from_file(models::backend(), path, params).map(Arc::new).map_err(|error| {
        let cause = models::last_llama_error().unwrap_or_else(|| error.to_string());
        anyhow!("cannot load the model {}: {cause}", path.display())
    })
}
