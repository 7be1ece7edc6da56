//! What a model costs in memory, from its GGUF header alone. No weights are read.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, anyhow, ensure};
use llama_cpp_sys_2 as sys;

use crate::llm::{BATCH_TOKENS, KvType, MAX_OUTPUTS};
use crate::models;

/// Far above any real model's, and low enough that no product of dimensions overflows.
const MAX_DIMENSION: u64 = 1 << 16;
const F32_BYTES: u64 = 4;

/// The dimensions that decide a model's memory.
#[derive(Clone, Debug)]
pub struct Shape {
    pub weight_bytes: u64,
    pub vocabulary: u64,
    pub trained_tokens: usize,
    /// The numbers that one token adds to the attention cache, over all layers.
    pub kv_values: u64,
    pub heads: u64,
    /// The numbers that one token of a pass has in flight.
    pub activations: u64,
    /// The state of recurrent layers, which does not grow with the context.
    pub recurrent_bytes: u64,
}

impl Shape {
    pub fn read(path: &Path) -> Result<Self> {
        let shape = Header::open(path).and_then(|header| Self::of(&header));
        shape.with_context(|| format!("cannot load the model {}", path.display()))
    }

    fn of(header: &Header) -> Result<Self> {
        let architecture = header.text("general.architecture").context("it names no architecture")?;
        let numbers = |key: &str| header.numbers(&format!("{architecture}.{key}"));
        // A dimension may be given once, or for each layer.
        let largest = |key: &str| numbers(key).into_iter().max().map(|n| n.min(MAX_DIMENSION));
        let required = |key: &str| largest(key).with_context(|| format!("it lacks {architecture}.{key}"));
        let (layers, width) = (required("block_count")?, required("embedding_length")?);
        let heads = largest("attention.head_count").unwrap_or(0);
        let kv_heads = match numbers("attention.head_count_kv")[..] {
            [] => heads * layers,
            [each] => each.min(MAX_DIMENSION) * layers,
            ref by_layer => by_layer.iter().sum::<u64>().min(MAX_DIMENSION),
        };
        let head_width = |key| largest(key).unwrap_or(width.checked_div(heads).unwrap_or(0));
        let state = |key| largest(key).unwrap_or(0);
        let recurrent = state("ssm.inner_size") * (state("ssm.state_size") + state("ssm.conv_kernel"));
        Ok(Self {
            weight_bytes: header.weight_bytes(),
            vocabulary: header.length("tokenizer.ggml.tokens"),
            trained_tokens: numbers("context_length").first().map_or(usize::MAX, |&tokens| tokens as usize),
            kv_values: kv_heads * (head_width("attention.key_length") + head_width("attention.value_length")),
            heads,
            activations: 3 * largest("feed_forward_length").unwrap_or(4 * width) + 8 * width,
            recurrent_bytes: layers * recurrent * F32_BYTES,
        })
    }

    pub fn kv_bytes(&self, tokens: usize, kv_type: KvType) -> u64 {
        let values = self.kv_values.saturating_mul(tokens as u64);
        match kv_type {
            KvType::F16 => values.saturating_mul(2),
            // Blocks of 32 bytes, each with a 16-bit scale.
            KvType::Q8 => (values / 32).saturating_mul(34),
        }
    }

    /// llama.cpp's working memory for a pass in a context of `tokens`.
    pub fn working_bytes(&self, tokens: usize, flash_attention: bool) -> u64 {
        // Without flash attention, every head's scores are held at once. The mask is held twice.
        let planes = if flash_attention { 2 } else { 2 + self.heads };
        let per_batch_token = self.activations + planes * tokens as u64;
        let logits = 2 * MAX_OUTPUTS as u64 * self.vocabulary;
        (BATCH_TOKENS as u64 * per_batch_token + logits) * F32_BYTES + self.recurrent_bytes
    }
}

/// llama.cpp's own reading of a header. Its getters abort on a wrong type, so each type is checked.
struct Header(NonNull<sys::gguf_context>);

impl Header {
    fn open(path: &Path) -> Result<Self> {
        models::backend();
        let name = CString::new(path.as_os_str().as_bytes())?;
        let params = sys::gguf_init_params { no_alloc: true, ctx: ptr::null_mut() };
        // SAFETY: `name` is terminated, and a null `ctx` asks for no tensors.
        let context = NonNull::new(unsafe { sys::gguf_init_from_file(name.as_ptr(), params) });
        let cause = || anyhow!(models::last_llama_error().unwrap_or("its header is damaged".into()));
        let header = context.map(Self).ok_or_else(cause)?;
        let (stated, present) = (header.tensor_bytes(), path.metadata()?.len());
        ensure!(stated <= present, "it is cut short: {present} bytes, for {stated} bytes of weights");
        Ok(header)
    }

    fn find(&self, key: &str) -> Option<(i64, sys::gguf_type)> {
        let key = CString::new(key).ok()?;
        // SAFETY: the context is alive, and the type is asked only of an index that it gave.
        unsafe {
            let index = sys::gguf_find_key(self.0.as_ptr(), key.as_ptr());
            (index >= 0).then(|| (index, sys::gguf_get_kv_type(self.0.as_ptr(), index)))
        }
    }

    fn text(&self, key: &str) -> Option<String> {
        let (index, _) = self.find(key).filter(|&(_, kind)| kind == sys::GGUF_TYPE_STRING)?;
        // SAFETY: the value is a string, which lives as long as the context.
        Some(
            unsafe { CStr::from_ptr(sys::gguf_get_val_str(self.0.as_ptr(), index)) }.to_string_lossy().into(),
        )
    }

    fn length(&self, key: &str) -> u64 {
        let array = self.find(key).filter(|&(_, kind)| kind == sys::GGUF_TYPE_ARRAY);
        // SAFETY: the value is an array.
        array.map_or(0, |(index, _)| unsafe { sys::gguf_get_arr_n(self.0.as_ptr(), index) } as u64)
    }

    /// A 32-bit number or an array of them. Empty if the key is missing or of another type.
    fn numbers(&self, key: &str) -> Vec<u64> {
        let Some((index, kind)) = self.find(key) else { return Vec::new() };
        let is_number = |kind| kind == sys::GGUF_TYPE_UINT32 || kind == sys::GGUF_TYPE_INT32;
        let context = self.0.as_ptr();
        // SAFETY: each getter is called for the type that it needs, and `count` values of 32 bits are read.
        unsafe {
            let (data, count) = if is_number(kind) {
                (sys::gguf_get_val_data(context, index), 1)
            } else if kind == sys::GGUF_TYPE_ARRAY && is_number(sys::gguf_get_arr_type(context, index)) {
                (sys::gguf_get_arr_data(context, index), sys::gguf_get_arr_n(context, index))
            } else {
                return Vec::new();
            };
            (0..count).map(|n| data.cast::<u32>().add(n).read_unaligned().into()).collect()
        }
    }

    fn tensor_bytes(&self) -> u64 {
        // SAFETY: the context is alive.
        let count = unsafe { sys::gguf_get_n_tensors(self.0.as_ptr()) };
        // SAFETY: each index is below the count.
        let sizes = (0..count).map(|index| unsafe { sys::gguf_get_tensor_size(self.0.as_ptr(), index) });
        sizes.fold(0, |sum, size| sum.saturating_add(size as u64))
    }

    fn tensor(&self, name: &CStr) -> Option<u64> {
        // SAFETY: the context is alive, and the size is asked only of an index that it gave.
        unsafe {
            let index = sys::gguf_find_tensor(self.0.as_ptr(), name.as_ptr());
            (index >= 0).then(|| sys::gguf_get_tensor_size(self.0.as_ptr(), index) as u64)
        }
    }

    /// An embedding table that doubles as the output layer is copied: to the GPU, or repacked for the CPU.
    fn weight_bytes(&self) -> u64 {
        let tied = self.tensor(c"token_embd.weight").filter(|_| self.tensor(c"output.weight").is_none());
        self.tensor_bytes() + tied.unwrap_or(0)
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        // SAFETY: the context came from `gguf_init_from_file`, and nothing borrowed from it outlives `self`.
        unsafe { sys::gguf_free(self.0.as_ptr()) };
    }
}
