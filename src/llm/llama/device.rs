//! Chooses between CPU and GPU.

use std::fmt;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use llama_cpp_2::{LlamaBackendDeviceType, list_llama_ggml_backend_devices};
use serde::Deserialize;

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
                tracing::warn!("running on the CPU: {cause}");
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
        // CUDA starts only once, and so logs its failure only once.
        static ABSENCE: OnceLock<String> = OnceLock::new();
        gpu.map(|gpu| Self::Cuda { index: gpu.index, name: gpu.description }).ok_or_else(|| {
            if cfg!(feature = "cuda") {
                ABSENCE.get_or_init(|| absence(models::last_llama_error())).as_str()
            } else {
                "this binary was built without CUDA; install a CUDA package, or build with `--features cuda`"
            }
        })
    }

    pub fn gpu_name(self) -> Option<String> {
        match self {
            Self::Cpu => None,
            Self::Cuda { name, .. } => Some(name),
        }
    }
}

/// Why a CUDA build has no GPU, from what llama.cpp `logged`, then a semicolon and the cure.
fn absence(logged: Option<String>) -> String {
    let cause = logged.map(|line| format!(" ({})", line.replace("; ", ", "))).unwrap_or_default();
    let cure = if cause.contains("driver version is insufficient") {
        "the driver is missing or older than this build's CUDA, so upgrade it or install the package for your JetPack"
    } else {
        "check the driver, and the video and render groups"
    };
    format!("CUDA found no GPU{cause}; {cure}")
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Cpu { "cpu" } else { "cuda" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_driver_is_told_from_a_missing_gpu() {
        let old = "failed to initialize CUDA: CUDA driver version is insufficient for CUDA runtime version";
        let message = absence(Some(old.into()));
        let (cause, cure) = message.split_once("; ").unwrap();
        assert!(cause.contains(old) && cure.contains("JetPack"), "{message}");
        assert!(absence(None).starts_with("CUDA found no GPU; check the driver"));
    }
}
