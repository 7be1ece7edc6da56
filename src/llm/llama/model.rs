//! Loads a model file and its adapter onto a device.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_2::model::{LlamaLoraAdapter, LlamaModel};

use super::device::Device;
use super::header::Header;
use super::projection::Projection;
use crate::base::sync::lock;
use crate::models::{self, Adapter, Llm};

/// A model's weights, which its contexts share.
pub struct Model {
    pub llama: Arc<LlamaModel>,
    /// Whether the state after a prefix can be recovered from the state after a longer sequence.
    pub is_rewindable: bool,
    /// llama.cpp frees it with the model. The lock only satisfies the wrapper, which asks for `&mut`.
    adapter: Option<Mutex<LlamaLoraAdapter>>,
    /// The first context on a CPU checks it, and later ones reuse the result.
    pub(super) projection: OnceLock<Option<Projection>>,
}

impl Model {
    pub fn load(llm: &Llm, device: &Device) -> Result<Arc<Self>> {
        // Mapped weights would be held twice: as pages of the file, and repacked for the CPU or on the GPU.
        let params = LlamaModelParams::default().with_use_mmap(false);
        let params = match device {
            Device::Cpu => params.with_n_gpu_layers(0).with_devices(&[])?,
            Device::Cuda { index, .. } => params.with_n_gpu_layers(u32::MAX).with_devices(&[*index])?,
        };
        let mut llama = load(&llm.path, &params)?;
        if *device != Device::Cpu {
            forget_pages(&llm.path);
        }
        let architecture = llama.meta_val_str("general.architecture").unwrap_or_default();
        let window = llama.meta_val_str(&format!("{architecture}.attention.sliding_window"));
        let is_rewindable =
            !llama.is_recurrent() && !llama.is_hybrid() && !window.is_ok_and(|tokens| tokens != "0");
        let adapter = llm.adapter.as_ref().map(|adapter| {
            let bytes = adapter.read()?;
            load_adapter(&mut llama, bytes)
                .with_context(|| format!("the adapter {} does not suit {}", adapter.file, llm.name))
        });
        let adapter = adapter.transpose()?.map(Mutex::new);
        Ok(Arc::new(Self { llama: Arc::new(llama), is_rewindable, adapter, projection: OnceLock::new() }))
    }

    /// llama.cpp plans its graphs again after a change, and does nothing if there is none.
    pub(super) fn switch_adapter(&self, context: &mut LlamaContext, on: bool) -> Result<()> {
        match &self.adapter {
            Some(adapter) if on => Ok(context.lora_adapter_set(&mut lock(adapter), 1.0)?),
            Some(adapter) => Ok(context.lora_adapter_remove(&mut lock(adapter))?),
            None if on => bail!("the model has no adapter"),
            None => Ok(()),
        }
    }
}

pub fn load_vocabulary(path: &Path) -> Result<Arc<LlamaModel>> {
    load(path, &LlamaModelParams::default().with_vocab_only(true)).map(Arc::new)
}

/// The version of the tuned format that a routing adapter was trained on.
pub fn dialect_of(adapter: &Adapter) -> Result<u64> {
    let version = |path: &Path| {
        let header = Header::open(path)?;
        ensure!(header.text("general.type").as_deref() == Some("adapter"), "it is another kind of GGUF file");
        Ok(header.numbers("shortlist.dialect").pop().unwrap_or(1))
    };
    with_path(adapter.read()?, version).with_context(|| format!("cannot read the adapter {}", adapter.file))
}

fn load_adapter(model: &mut LlamaModel, bytes: &[u8]) -> Result<LlamaLoraAdapter> {
    with_path(bytes, |path| {
        let loaded = model.lora_adapter_init(path);
        loaded.map_err(|error| anyhow!(models::last_llama_error().unwrap_or_else(|| error.to_string())))
    })
}

/// llama.cpp reads an adapter from a path. A file in memory gives it the very bytes whose checksum matched,
/// and needs no writable disk.
fn with_path<T>(bytes: &[u8], read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    // SAFETY: the name is terminated.
    let descriptor = unsafe { libc::memfd_create(c"adapter".as_ptr(), libc::MFD_CLOEXEC) };
    ensure!(descriptor >= 0, "cannot make a file in memory: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(bytes)?;
    read(format!("/proc/self/fd/{descriptor}").as_ref())
}

/// A Jetson's driver may fail an allocation before the kernel gives up its cached copy of the file.
fn forget_pages(path: &Path) {
    if let Ok(file) = File::open(path) {
        // SAFETY: the descriptor is open, and the call is only advice.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
}

fn load(path: &Path, params: &LlamaModelParams) -> Result<LlamaModel> {
    LlamaModel::load_from_file(models::backend(), path, params).map_err(|error| {
        let cause = models::last_llama_error().unwrap_or_else(|| error.to_string());
        anyhow!("cannot load the model {}: {cause}", path.display())
    })
}
