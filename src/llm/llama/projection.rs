//! The model's projection onto its vocabulary, computed on demand instead of in every pass.
//!
//! In a small model it is a large share of the weights, and most choices are among a few tokens.

use std::ptr::{self, NonNull};

use llama_cpp_sys_2 as sys;

use crate::llm::token::Token;

/// Logits that are compared with llama.cpp's own, and the share of their size by which they may differ.
const CHECKED_TOKENS: usize = 64;
const TOLERANCE: f32 = 0.02;
/// The nodes and leaves of one matrix product, with room to spare.
const GRAPH_SIZE: usize = 8;

/// A matrix of the model's weights. It lives as long as the model.
#[derive(Clone, Copy)]
pub struct Weights(pub NonNull<sys::ggml_tensor>);

// SAFETY: weights are never written after loading.
unsafe impl Send for Weights {}
// SAFETY: as above.
unsafe impl Sync for Weights {}

impl Weights {
    fn tensor(&self) -> &sys::ggml_tensor {
        // SAFETY: whoever holds this also holds the model.
        unsafe { self.0.as_ref() }
    }

    /// Whether its rows lie one after another in main memory, and were not repacked.
    fn is_plain(&self) -> bool {
        let tensor = self.tensor();
        // SAFETY: the tensor is live, and has a buffer.
        tensor.extra.is_null()
            && unsafe { sys::ggml_backend_buffer_is_host(tensor.buffer) && sys::ggml_is_contiguous(tensor) }
    }
}

#[derive(Clone, Copy)]
pub struct Projection {
    matrix: Weights,
    /// The same values in plain rows: `matrix` itself, or the embeddings that it is tied to.
    table: Weights,
    scale: f32,
    threads: usize,
}

impl Projection {
    /// `None` unless it reproduces the `logits` that llama.cpp made of `state`. So a model with a bias or a
    /// cap on its logits is left to llama.cpp.
    pub fn checked(
        matrix: Weights,
        embeddings: Option<Weights>,
        threads: usize,
        state: &[f32],
        logits: &[f32],
    ) -> Option<Self> {
        let shape = [state.len() as i64, logits.len() as i64, 1, 1];
        let table = [Some(matrix), embeddings].into_iter().flatten().find(Weights::is_plain)?;
        if [matrix, table].iter().any(|weights| weights.tensor().ne != shape) {
            return None;
        }
        let mut projection = Self { matrix, table, scale: 1.0, threads };
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let all = projection.all(state);
        projection.scale = dot(&all, logits) / dot(&all, &all);
        let tokens: Vec<_> =
            (0..logits.len() as Token).step_by(logits.len().div_ceil(CHECKED_TOKENS)).collect();
        let spread = (dot(logits, logits) / logits.len() as f32).sqrt();
        let agrees = |ours: f32, theirs: f32| (ours - theirs).abs() <= TOLERANCE * spread;
        let some = projection.some(state, &tokens);
        let is_right = all.iter().zip(logits).all(|(&ours, &theirs)| agrees(ours * projection.scale, theirs))
            && some.iter().zip(&tokens).all(|(&ours, &token)| agrees(ours, logits[token as usize]));
        is_right.then_some(projection)
    }

    pub fn vocabulary_size(&self) -> usize {
        self.table.tensor().ne[1] as usize
    }

    /// The logits of `tokens`, on this thread.
    pub fn some(&self, state: &[f32], tokens: &[Token]) -> Vec<f32> {
        let table = self.table.tensor();
        assert!(
            state.len() as i64 == table.ne[0] && tokens.iter().all(|&token| i64::from(token) < table.ne[1])
        );
        // SAFETY: `input` has the size of one row in the type that `dot` takes, and the assertion keeps each
        // row within the table, which is plain.
        unsafe {
            let traits = *sys::ggml_get_type_traits_cpu(table.type_);
            let convert = (*sys::ggml_get_type_traits_cpu(traits.vec_dot_type)).from_float;
            let (Some(convert), Some(dot)) = (convert, traits.vec_dot) else {
                return vec![f32::NAN; tokens.len()];
            };
            let mut input = vec![0u64; sys::ggml_row_size(traits.vec_dot_type, table.ne[0]).div_ceil(8)];
            convert(state.as_ptr(), input.as_mut_ptr().cast(), table.ne[0]);
            let logit = |&token: &Token| {
                let (row, mut logit) = (table.data.byte_add(token as usize * table.nb[1]), 0.0);
                dot(state.len() as i32, &raw mut logit, 0, row, 0, input.as_ptr().cast(), 0, 1);
                logit * self.scale
            };
            tokens.iter().map(logit).collect()
        }
    }

    /// Every token's logit, on llama.cpp's threads.
    pub fn all(&self, state: &[f32]) -> Vec<f32> {
        assert_eq!(state.len() as i64, self.matrix.tensor().ne[0]);
        let mut logits = vec![f32::NAN; self.vocabulary_size()];
        // SAFETY: the context holds only the graph and its two tensors, whose data are `state`, which is only
        // read, and `logits`. Both have the tensors' sizes, and like `work` they outlive the computation.
        unsafe {
            let mem_size =
                sys::ggml_graph_overhead_custom(GRAPH_SIZE, false) + 2 * sys::ggml_tensor_overhead();
            let context = sys::ggml_init(sys::ggml_init_params {
                mem_size,
                mem_buffer: ptr::null_mut(),
                no_alloc: true,
            });
            let input = sys::ggml_new_tensor_1d(context, sys::GGML_TYPE_F32, state.len() as i64);
            let output = sys::ggml_mul_mat(context, self.matrix.0.as_ptr(), input);
            (*input).data = state.as_ptr().cast_mut().cast();
            (*output).data = logits.as_mut_ptr().cast();
            let graph = sys::ggml_new_graph_custom(context, GRAPH_SIZE, false);
            sys::ggml_build_forward_expand(graph, output);
            let mut plan = sys::ggml_graph_plan(graph, self.threads as i32, ptr::null_mut());
            let mut work = Vec::<u128>::with_capacity(plan.work_size.div_ceil(16));
            plan.work_data = work.as_mut_ptr().cast();
            sys::ggml_graph_compute(graph, &raw mut plan);
            sys::ggml_free(context);
        }
        logits.iter_mut().for_each(|logit| *logit *= self.scale);
        logits
    }
}
