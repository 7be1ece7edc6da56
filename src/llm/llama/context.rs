//! One llama.cpp context, and which tokens it holds.
//!
//! Under a tuned prompt, the tokens follow parts that were computed separately and restored. After any
//! error, the tokens that the context reports are still exactly those in llama.cpp's memory.

mod shelf;
mod state;

use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::params::{KvCacheType, LlamaContextParams};
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_sys_2 as sys;

use self::shelf::Shelf;
use super::device::Device;
use super::hooks::Hooks;
use super::logits::Logits;
use super::model::Model;
use super::projection::Projection;
use super::resident::IdleSampler;
use super::settings::{EngineSettings, KvType};
use crate::base::digest::Digest;
use crate::llm::error::Error;
use crate::llm::run::Run;
use crate::llm::token::{Token, common_prefix};
use crate::models;

/// Tokens in one pass. Larger batches are no faster on a CPU, and need more working memory.
pub const BATCH_TOKENS: usize = 256;
/// Positions whose logits one pass can return.
pub const MAX_OUTPUTS: usize = 24;
/// The sequence that is evaluated, and the one through which parts of it are saved and restored.
const MAIN: i32 = 0;
const SCRATCH: i32 = 1;
/// The first part also belongs to this sequence. llama.cpp removes by position, and a long block shares
/// positions with the opening, which would otherwise be removed with it.
const FIRST_PART: i32 = 2;

/// A token that is evaluated ahead of being chosen.
#[derive(Clone, Copy, Debug)]
pub struct Guess {
    pub token: Token,
    /// The choice after this token is open, so its logits are needed.
    pub open: bool,
}

/// A separately computed stretch of a prompt.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub key: Digest,
    pub positions: Range<usize>,
}

/// What a context needs, besides their saved state, to go on from some tokens.
pub struct Suspended {
    tokens: Vec<Token>,
    outputs: Vec<Output>,
}

/// A token whose logits the last pass gave.
#[derive(Clone)]
struct Output {
    /// Its index among the context's tokens, and in that pass's batch.
    index: usize,
    row: i32,
    hidden_state: Vec<f32>,
}

pub struct Context {
    // Declared first so that it is dropped before the model and the hooks that it points to.
    llama: LlamaContext<'static>,
    model: Arc<Model>,
    hooks: Arc<Hooks>,
    /// If present, a pass leaves its logits on the device.
    idle_sampler: Option<IdleSampler>,
    /// If present, passes stop before the logits, which this then computes as they are needed.
    projection: Option<Projection>,
    batch: LlamaBatch<'static>,
    parts: Vec<Part>,
    shelf: Shelf,
    /// The position of the first of `tokens`.
    origin: usize,
    /// Whether `tokens` are evaluated with the model's adapter.
    adapted: bool,
    tokens: Vec<Token>,
    outputs: Vec<Output>,
}

impl Context {
    pub fn new(model: &Arc<Model>, settings: &EngineSettings, capacity: usize) -> anyhow::Result<Self> {
        Self::with_logits_as_on(settings.device != Device::Cpu, model, settings, capacity)
    }

    /// A test on a CPU may have the logits handled as on a GPU.
    pub fn with_logits_as_on(
        gpu: bool,
        model: &Arc<Model>,
        settings: &EngineSettings,
        capacity: usize,
    ) -> anyhow::Result<Self> {
        let rewindable = model.is_rewindable;
        let kv_type = match settings.kv_type {
            KvType::F16 => KvCacheType::F16,
            KvType::Q8 => KvCacheType::Q8_0,
        };
        let on_gpu = settings.device != Device::Cpu;
        let mut params = LlamaContextParams::default()
            .with_n_ctx(NonZeroU32::new(capacity as u32))
            .with_n_batch(BATCH_TOKENS as u32)
            .with_n_ubatch(BATCH_TOKENS as u32)
            .with_n_seq_max(if rewindable { 3 } else { 1 })
            .with_kv_unified(true)
            .with_n_threads(settings.threads as i32)
            .with_n_threads_batch(settings.threads as i32)
            .with_type_k(kv_type)
            .with_type_v(kv_type)
            .with_offload_kqv(on_gpu)
            .with_op_offload(on_gpu)
            .with_flash_attention_policy(if settings.kv_type.uses_flash_attention(&settings.device) {
                sys::LLAMA_FLASH_ATTN_TYPE_AUTO
            } else {
                sys::LLAMA_FLASH_ATTN_TYPE_DISABLED
            });
        let raw = raw_params(&mut params);
        raw.n_outputs_max = MAX_OUTPUTS as u32;
        let hooks = Hooks::install(raw);
        // The outputs of a model that cannot be rewound may be spread over several graphs.
        let idle_sampler = (gpu && rewindable).then(|| IdleSampler::install(raw, MAIN));

        // SAFETY: `model` keeps the model alive and in place until after `llama` is dropped.
        let borrowed: &'static LlamaModel = unsafe { &*Arc::as_ptr(&model.llama) };
        let llama = borrowed.new_context(models::backend(), params).map_err(|error| {
            let cause = models::last_llama_error().unwrap_or_else(|| error.to_string());
            anyhow!("cannot make a context of {capacity} tokens: {cause}")
        })?;
        let batch = LlamaBatch::new(BATCH_TOKENS, 1);
        let mut context = Self {
            llama,
            model: model.clone(),
            hooks,
            idle_sampler,
            projection: None,
            batch,
            parts: Vec::new(),
            // llama.cpp's copy on the device takes a quantised cache's blocks for single values.
            shelf: Shelf::new(if settings.kv_type == KvType::F16 { settings.device_cache_bytes } else { 0 }),
            origin: 0,
            adapted: false,
            tokens: Vec::new(),
            outputs: Vec::new(),
        };
        // On a GPU, llama.cpp's own projection costs little.
        if !gpu {
            context.projection = *model.projection.get_or_init(|| context.find_projection(settings.threads));
            context.cut_memory(0);
        }
        Ok(context)
    }

    /// Runs one whole pass to find the projection's weights, and checks them against its logits.
    fn find_projection(&mut self, threads: usize) -> Option<Projection> {
        self.evaluate(&[0], &[], &mut Run::default()).ok()?;
        let (matrix, embeddings) = self.hooks.weights();
        Projection::checked(
            matrix?,
            embeddings,
            threads,
            &self.state_after(&[0]),
            self.logits_after(&[0])?.all(),
        )
    }

    #[cfg(test)]
    pub fn take_projection(&mut self) -> Option<Projection> {
        self.projection.take()
    }

    pub fn capacity(&self) -> usize {
        self.llama.n_ctx() as usize
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    /// How many tokens at the start of `sequence` are held.
    pub fn common_tokens(&self, sequence: &[Token]) -> usize {
        common_prefix(&self.tokens, sequence)
    }

    /// Keeps as much of `prefix` as is held and can be kept, drops the rest, and returns the length kept.
    pub fn keep(&mut self, prefix: &[Token]) -> usize {
        self.truncate(self.common_tokens(prefix));
        self.tokens.len()
    }

    fn truncate(&mut self, length: usize) {
        self.outputs.clear();
        if length < self.tokens.len() {
            self.cut_memory(length);
        }
    }

    fn cut_memory(&mut self, length: usize) {
        if self.model.is_rewindable
            && self.llama.kv_cache_seq_rm(MAIN, Some((self.origin + length) as u32), None).is_ok()
        {
            self.tokens.truncate(length);
        } else {
            self.llama.clear_kv_cache();
            self.tokens.clear();
        }
    }

    /// The logits after `sequence`, if the last pass gave them.
    pub fn logits_after(&self, sequence: &[Token]) -> Option<Logits<'_>> {
        let output = self.output_after(sequence)?;
        let seen = &self.tokens[..sequence.len()];
        Some(match &self.projection {
            Some(projection) => Logits::on_demand(projection, &output.hidden_state, seen),
            None if self.idle_sampler.is_some() => {
                let row = self.outputs.iter().position(|other| other.index == output.index)?;
                Logits::resident(self.hooks.logits()?, row, seen)
            }
            None => Logits::given(self.llama.get_logits_ith(output.row), seen),
        })
    }

    /// The last layer's output after `sequence`, if the last pass gave its logits. Empty if the
    /// model's graph does not expose it.
    pub fn state_after(&self, sequence: &[Token]) -> Vec<f32> {
        self.output_after(sequence).map(|output| output.hidden_state.clone()).unwrap_or_default()
    }

    fn output_after(&self, sequence: &[Token]) -> Option<&Output> {
        let output = self.outputs.iter().find(|output| output.index + 1 == sequence.len());
        output.filter(|_| self.tokens.starts_with(sequence))
    }

    /// Evaluates what is missing of `sequence`, and no logits.
    pub fn extend(&mut self, sequence: &[Token], run: &mut Run) -> Result<(), Error> {
        let kept = self.keep(sequence);
        let missing: Vec<_> = sequence[kept..].iter().map(|&token| Guess { token, open: false }).collect();
        missing.chunks(BATCH_TOKENS).try_for_each(|chunk| self.pass(chunk, run))
    }

    /// Evaluates what is missing of `sequence` together with `guesses`, for the logits after each.
    pub fn evaluate(&mut self, sequence: &[Token], guesses: &[Guess], run: &mut Run) -> Result<(), Error> {
        let (&last, before) = sequence.split_last().context("the prompt is empty")?;
        let kept = self.keep(before);
        // The last batch holds every position whose logits are wanted.
        let start = kept.max((sequence.len() + guesses.len()).saturating_sub(BATCH_TOKENS));
        self.extend(&before[..start], run)?;
        let mut batch: Vec<_> = before[start..].iter().map(|&token| Guess { token, open: false }).collect();
        batch.push(Guess { token: last, open: true });
        batch.extend(guesses);
        self.pass(&batch, run)
    }

    fn pass(&mut self, tokens: &[Guess], run: &mut Run) -> Result<(), Error> {
        if run.cancel.is_cancelled() {
            return Err(Error::Cancelled);
        }
        self.model.switch_adapter(&mut self.llama, self.adapted)?;
        self.hooks.begin_pass(&run.cancel, self.projection.is_some());
        self.batch.clear();
        self.outputs.clear();
        let start = self.tokens.len();
        for (position, guess) in (self.origin + start..).zip(tokens) {
            let token = LlamaToken(guess.token as i32);
            self.batch.add(token, position as i32, &[MAIN], guess.open).map_err(anyhow::Error::from)?;
        }
        let decoded = self.llama.decode(&mut self.batch);
        // On a GPU, `decode` returns before the work is done, and the callers stop clocks.
        self.llama.synchronize();
        if let Err(error) = decoded {
            self.cut_memory(start);
            let cancelled = run.cancel.is_cancelled();
            return Err(if cancelled {
                Error::Cancelled
            } else {
                anyhow!("llama.cpp failed: {error}").into()
            });
        }
        self.tokens.extend(tokens.iter().map(|guess| guess.token));
        let rows: Vec<_> = (0..tokens.len()).filter(|&row| tokens[row].open).collect();
        for (n, &row) in rows.iter().enumerate() {
            let hidden_state = self.hooks.state(n, rows.len());
            self.outputs.push(Output { index: start + row, row: row as i32, hidden_state });
        }
        run.usage.passes += 1;
        run.usage.evaluated_tokens += tokens.len();
        Ok(())
    }
}

/// The wrapper has no setters for the callbacks or the number of outputs.
fn raw_params(params: &mut LlamaContextParams) -> &mut sys::llama_context_params {
    const { assert!(size_of::<LlamaContextParams>() == size_of::<sys::llama_context_params>()) };
    // SAFETY: in the pinned version of the crate the wrapper's only field is the C struct, and as
    // their sizes are equal it lies at offset 0.
    unsafe { &mut *std::ptr::from_mut(params).cast() }
}
