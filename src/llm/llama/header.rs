//! Reads a GGUF file's header through llama.cpp, whose getters abort on a wrong type, so each type is checked.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};

use anyhow::{Result, anyhow, ensure};
use llama_cpp_sys_2 as sys;

use crate::models;

pub struct Header(NonNull<sys::gguf_context>);

impl Header {
    pub fn open(path: &Path) -> Result<Self> {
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

    pub fn text(&self, key: &str) -> Option<String> {
        let (index, _) = self.find(key).filter(|&(_, kind)| kind == sys::GGUF_TYPE_STRING)?;
        // SAFETY: the value is a string, which lives as long as the context.
        Some(
            unsafe { CStr::from_ptr(sys::gguf_get_val_str(self.0.as_ptr(), index)) }.to_string_lossy().into(),
        )
    }

    pub fn length(&self, key: &str) -> u64 {
        let array = self.find(key).filter(|&(_, kind)| kind == sys::GGUF_TYPE_ARRAY);
        // SAFETY: the value is an array.
        array.map_or(0, |(index, _)| unsafe { sys::gguf_get_arr_n(self.0.as_ptr(), index) } as u64)
    }

    /// A 32-bit number or an array of them. Empty if the key is missing or of another type.
    pub fn numbers(&self, key: &str) -> Vec<u64> {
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
    pub fn weight_bytes(&self) -> u64 {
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
