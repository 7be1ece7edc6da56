//! Leaves a pass's logits in the device's memory, and reads only those that are asked for.
//!
//! llama.cpp copies whole rows to the host unless the sequence has a sampler that runs on the device. So it is
//! given one that does nothing.

use std::ffi::c_char;
use std::ops::Range;
use std::ptr::{self, NonNull};

use llama_cpp_sys_2 as sys;

use crate::llm::token::Token;

/// Each read waits for the device, so tokens that are closer together than this share one.
const MAX_GAP_TOKENS: usize = 4096;

static IDLE: sys::llama_sampler_i = sys::llama_sampler_i {
    name: Some(name),
    accept: None,
    apply: Some(apply),
    reset: None,
    clone: None,
    free: None,
    backend_init: Some(backend_init),
    backend_accept: None,
    backend_apply: Some(backend_apply),
    backend_set_input: None,
    backend_reset: None,
    copy_state: None,
};

extern "C" fn name(_: *const sys::llama_sampler) -> *const c_char {
    c"idle".as_ptr()
}

extern "C" fn apply(_: *mut sys::llama_sampler, _: *mut sys::llama_token_data_array) {}

extern "C" fn backend_init(_: *mut sys::llama_sampler, _: sys::ggml_backend_buffer_type_t, _: u32) -> bool {
    true
}

unsafe extern "C" fn backend_apply(
    _: *mut sys::llama_sampler,
    _: *mut sys::ggml_context,
    _: *mut sys::ggml_cgraph,
    data: *mut sys::llama_sampler_data,
) {
    // SAFETY: llama.cpp passes its own live struct. Whatever is left in it would be copied to the host.
    unsafe { (*data).logits = ptr::null_mut() };
}

/// The sampler that does nothing. It must outlive the context that is made with it.
pub struct IdleSampler(Box<sys::llama_sampler_seq_config>);

// SAFETY: the sampler has no state, and is only used through its context.
unsafe impl Send for IdleSampler {}

impl IdleSampler {
    pub fn install(params: &mut sys::llama_context_params, sequence: i32) -> Self {
        // SAFETY: llama.cpp only reads the table of functions, and the chain takes over the sampler.
        let sampler = unsafe {
            let chain = sys::llama_sampler_chain_init(sys::llama_sampler_chain_default_params());
            sys::llama_sampler_chain_add(
                chain,
                sys::llama_sampler_init((&raw const IDLE).cast_mut(), ptr::null_mut()),
            );
            chain
        };
        let mut config = Box::new(sys::llama_sampler_seq_config { seq_id: sequence, sampler });
        (params.samplers, params.n_samplers, params.n_outputs_max_per_seq) =
            (&raw mut *config, 1, params.n_outputs_max);
        Self(config)
    }
}

impl Drop for IdleSampler {
    fn drop(&mut self) {
        // SAFETY: the chain came from `install`, and its context is gone.
        unsafe { sys::llama_sampler_free(self.0.sampler) };
    }
}

/// The logits of a pass, with a row for each position that wanted them. The next pass ends its life.
#[derive(Clone, Copy)]
pub struct Resident(pub NonNull<sys::ggml_tensor>);

// SAFETY: it is read only through its context, between passes.
unsafe impl Send for Resident {}

impl Resident {
    fn tensor(&self) -> &sys::ggml_tensor {
        // SAFETY: whoever holds this has borrowed the context since its last pass.
        unsafe { self.0.as_ref() }
    }

    pub fn vocabulary_size(&self) -> usize {
        self.tensor().ne[0] as usize
    }

    pub fn read(&self, row: usize, tokens: Range<usize>) -> Vec<f32> {
        let (tensor, mut logits) = (self.tensor(), vec![0f32; tokens.len()]);
        assert!(
            tensor.type_ == sys::GGML_TYPE_F32
                && (row as i64) < tensor.ne[1]
                && tokens.end <= self.vocabulary_size()
        );
        let offset = row * tensor.nb[1] + tokens.start * size_of::<f32>();
        // SAFETY: the assertion keeps the span within the tensor, and `logits` has its size.
        unsafe {
            sys::ggml_backend_tensor_get(tensor, logits.as_mut_ptr().cast(), offset, size_of_val(&logits[..]))
        };
        logits
    }

    pub fn some(&self, row: usize, tokens: &[Token]) -> Vec<f32> {
        let (mut order, mut logits) = (Vec::from_iter(0..tokens.len()), vec![0.0; tokens.len()]);
        let token = |at: usize| tokens[at] as usize;
        order.sort_unstable_by_key(|&at| token(at));
        for near in order.chunk_by(|&a, &b| token(b) - token(a) < MAX_GAP_TOKENS) {
            let first = token(near[0]);
            let span = self.read(row, first..token(near[near.len() - 1]) + 1);
            near.iter().for_each(|&at| logits[at] = span[token(at) - first]);
        }
        logits
    }
}
