//! The callbacks that llama.cpp makes during a pass: one stops it, one watches its graph.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use llama_cpp_sys_2 as sys;

use super::projection::Weights;
use super::resident::Resident;
use crate::base::cancel::Cancel;
use crate::base::sync::lock;

/// What llama.cpp's graphs call the input of the projection onto the vocabulary.
const LAST_LAYER: &CStr = c"result_norm";
const EMBEDDINGS: &CStr = c"token_embd.weight";

#[derive(Default)]
pub struct Hooks(Mutex<Pass>);

#[derive(Default)]
struct Pass {
    cancel: Cancel,
    /// One row for each position whose logits are wanted.
    states: Vec<f32>,
    width: usize,
    /// End the pass at the last layer, without logits.
    headless: bool,
    projection: Option<Weights>,
    embeddings: Option<Weights>,
    logits: Option<Resident>,
}

impl Hooks {
    /// The caller must keep the result for as long as any context made with `params`.
    pub fn install(params: &mut sys::llama_context_params) -> Arc<Self> {
        let hooks = Arc::new(Self::default());
        let data = Arc::as_ptr(&hooks).cast_mut().cast();
        params.abort_callback = Some(is_cancelled);
        params.abort_callback_data = data;
        // Asking for embeddings instead would compute logits at every position.
        params.cb_eval = Some(watch);
        params.cb_eval_user_data = data;
        hooks
    }

    pub fn begin_pass(&self, cancel: &Cancel, headless: bool) {
        *lock(&self.0) = Pass { cancel: cancel.clone(), headless, ..Pass::default() };
    }

    /// The projection onto the vocabulary and the embeddings, as far as the last pass used them.
    pub fn weights(&self) -> (Option<Weights>, Option<Weights>) {
        let pass = lock(&self.0);
        (pass.projection, pass.embeddings)
    }

    pub fn logits(&self) -> Option<Resident> {
        lock(&self.0).logits
    }

    /// Row `output` of the last pass, or nothing unless it gave exactly `outputs` rows.
    pub fn state(&self, output: usize, outputs: usize) -> Vec<f32> {
        let Pass { states, width, .. } = &*lock(&self.0);
        if states.len() == outputs * width { states[output * width..][..*width].to_vec() } else { Vec::new() }
    }
}

unsafe extern "C" fn is_cancelled(data: *mut c_void) -> bool {
    // SAFETY: `data` is the `Hooks` of `install`, which outlives the context.
    lock(unsafe { &(*data.cast::<Hooks>()).0 }).cancel.is_cancelled()
}

/// Called with `ask` for every node, and again once a wanted node is computed; `true` then means go on.
unsafe extern "C" fn watch(node: *mut sys::ggml_tensor, ask: bool, data: *mut c_void) -> bool {
    // SAFETY: `data` is as above, and `node` is a live tensor.
    let (mut pass, node) = unsafe { (lock(&(*data.cast::<Hooks>()).0), &*node) };
    if ask {
        let [weights, input, ..] = node.src;
        let named = |tensor: *mut sys::ggml_tensor, name| {
            // SAFETY: a node's sources are null or live.
            unsafe { tensor.as_ref() }.is_some_and(|t| is_named(t, name))
        };
        match node.op {
            sys::GGML_OP_MUL_MAT if named(input, LAST_LAYER) => {
                pass.projection = NonNull::new(weights).map(Weights)
            }
            sys::GGML_OP_GET_ROWS if named(weights, EMBEDDINGS) => {
                pass.embeddings = NonNull::new(weights).map(Weights)
            }
            _ => {}
        }
        // The logits are a graph's last output, whatever its model calls them.
        if node.flags & sys::GGML_TENSOR_FLAG_OUTPUT as i32 != 0 {
            pass.logits = Some(Resident(node.into()));
        }
        return is_named(node, LAST_LAYER);
    }
    // SAFETY: the tensor has been computed, and is read only if it is contiguous `f32`, into a buffer of its
    // own size.
    unsafe {
        let count = sys::ggml_nelements(node) as usize;
        if node.type_ == sys::GGML_TYPE_F32 && sys::ggml_is_contiguous(node) && count > 0 {
            let mut states = vec![0f32; count];
            sys::ggml_backend_tensor_get(node, states.as_mut_ptr().cast(), 0, size_of_val(&states[..]));
            pass.width = node.ne[0] as usize;
            pass.states.append(&mut states);
        }
    }
    !pass.headless
}

fn is_named(tensor: &sys::ggml_tensor, name: &CStr) -> bool {
    // SAFETY: a tensor's name is a C string.
    unsafe { CStr::from_ptr(tensor.name.as_ptr()) == name }
}
