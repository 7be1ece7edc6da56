//! Chooses between CPU and GPU, and loads a model file there.

use std::fmt;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_2::{LlamaBackendDeviceType, list_llama_ggml_backend_devices};
use serde::Deserialize;

use super::KvType;
use crate::models;

/// Where the user wants the model to run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DeviceChoice {
    /// The GPU if this build has CUDA and finds one, else the CPU
    #[default]
    Auto,
    /// The GPU, or an error
    Cuda,
    /// The CPU
    Cpu,
}

/// Where the model runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Device {
    Cpu,
    Cuda { index: usize, name: String },
}

impl Device {
    pub fn select(choice: DeviceChoice) -> Result<Self> {
        if choice == DeviceChoice::Cpu {
            return Ok(Self::Cpu);
        }
        Self::gpu().or_else(|cause| {
            ensure!(choice == DeviceChoice::Auto, "--device cuda: {cause}");
            if cfg!(feature = "cuda") {
                eprintln!("warning: running on the CPU: {cause}");
            }
            Ok(Self::Cpu)
        })
    }

    /// The first GPU, or why there is none and what to do about it.
    pub fn gpu() -> Result<Self, &'static str> {
        models::backend();
        // A Jetson's GPU is an integrated one.
        let gpu = list_llama_ggml_backend_devices().into_iter().find(|device| {
            matches!(device.device_type, LlamaBackendDeviceType::Gpu | LlamaBackendDeviceType::IntegratedGpu)
        });
        gpu.map(|gpu| Self::Cuda { index: gpu.index, name: gpu.description }).ok_or(
            if cfg!(feature = "cuda") {
                "CUDA found no GPU; check the driver, and the video and render groups"
            } else {
                "this binary was built without CUDA; install a CUDA package, or build with `--features cuda`"
            },
        )
    }

    pub fn gpu_name(self) -> Option<String> {
        match self {
            Self::Cpu => None,
            Self::Cuda { name, .. } => Some(name),
        }
    }

    /// It halves a CPU's speed on long prompts, but quantised values need it.
    pub fn uses_flash_attention(&self, kv_type: KvType) -> bool {
        *self != Self::Cpu || kv_type != KvType::F16
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Cpu { "cpu" } else { "cuda" })
    }
}

pub fn load_vocabulary(path: &Path) -> Result<Arc<LlamaModel>> {
    load(path, &LlamaModelParams::default().with_vocab_only(true))
}

pub fn load_weights(path: &Path, device: &Device) -> Result<Arc<LlamaModel>> {
    // Mapped weights would be held twice: as pages of the file, and repacked for the CPU or on the GPU.
    let params = LlamaModelParams::default().with_use_mmap(false);
    let params = match device {
        Device::Cpu => params.with_n_gpu_layers(0).with_devices(&[])?,
        Device::Cuda { index, .. } => params.with_n_gpu_layers(u32::MAX).with_devices(&[*index])?,
    };
    let model = load(path, &params)?;
    if *device != Device::Cpu {
        forget_pages(path);
    }
    Ok(model)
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
