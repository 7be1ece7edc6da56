//! Fits the model into its share of the memory.
//!
//! A plan is made before any weights are loaded, and is an upper bound: contexts and caches grow on
//! demand up to it. It shrinks only what the user left open, and never changes the model.

mod shape;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::Serialize;

pub use self::shape::Shape;
use crate::base::paths;
use crate::llm::llama::device::Device;
use crate::llm::llama::settings::{EngineSettings, KvType};
use crate::machine::budget::{Budget, Megabytes};
use crate::models;

const MIB: u64 = 1 << 20;
/// Code, threads, the catalog and its index, and requests in flight.
const PROGRAM_BYTES: u64 = 96 * MIB;
/// llama.cpp's vocabulary and the grammar's trie, for each token.
const VOCABULARY_BYTES: u64 = 600;
/// An allowance for CUDA's context and cuBLAS, not a measurement.
const CUDA_BYTES: u64 = 600 * MIB;
/// A request holds the saved states of a few segments of its prompt outside the cache.
const IN_FLIGHT_TOKENS: usize = 1024;
const FULL_CONTEXT_TOKENS: usize = 32_768;
/// llama.cpp rounds a context up to a multiple of this.
const CONTEXT_STEP_TOKENS: usize = 256;
/// More than any model is trained for. It keeps the arithmetic within 64 bits.
const MAX_CONTEXT_TOKENS: usize = 1 << 24;

/// Context, cache type and prefix cache, best first. Eight bits come late, as they slow a CPU down.
const STEPS: [(usize, KvType, u64); 9] = [
    // Holds the default model's prefixes for about 70 tools.
    (8192, KvType::F16, 336 * MIB),
    (8192, KvType::F16, 192 * MIB),
    (8192, KvType::F16, 128 * MIB),
    (4096, KvType::F16, 128 * MIB),
    (4096, KvType::F16, 64 * MIB),
    (4096, KvType::Q8, 64 * MIB),
    (2048, KvType::Q8, 64 * MIB),
    (2048, KvType::Q8, 32 * MIB),
    (1024, KvType::Q8, 16 * MIB),
];

/// What the user chose. The plan decides whatever is `None`.
#[derive(Clone, Debug)]
pub struct Wishes {
    pub device: Device,
    pub threads: usize,
    pub context_tokens: Option<usize>,
    pub kv_type: Option<KvType>,
    pub prefix_cache_bytes: Option<u64>,
    pub prefix_disk_bytes: u64,
    pub embedder_bytes: u64,
    /// The full list is the strategy in use, so its context matters most.
    pub full_list_first: bool,
}

/// A context and its prefix cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct LanePlan {
    pub context_tokens: usize,
    /// The attention cache and the working memory.
    pub context_bytes: u64,
    pub prefix_cache_bytes: u64,
    /// On a GPU, a tuned model's cached parts are held there too.
    pub device_cache_bytes: u64,
}

impl LanePlan {
    fn bytes(&self) -> u64 {
        self.context_bytes.saturating_add(self.prefix_cache_bytes).saturating_add(self.device_cache_bytes)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub budget: Budget,
    /// The most that the process takes, with both lanes in use.
    pub total_bytes: u64,
    pub weight_bytes: u64,
    /// The program, its embedder and its vocabulary, and CUDA.
    pub program_bytes: u64,
    /// The weights, vocabulary, context and cache of a cascade's larger model.
    pub fallback_bytes: u64,
    pub kv_type: KvType,
    pub requests: LanePlan,
    /// Only a comparison, a benchmark or the `full` strategy uses it, so it gets what is left.
    pub full_list: LanePlan,
    /// Requests get less than they would with plenty of memory.
    pub reduced: bool,
    #[serde(skip)]
    wishes: Wishes,
}

/// A model that cannot fit, and what would.
#[derive(Debug, thiserror::Error)]
#[error("{message}; {cure}")]
pub struct Refusal {
    pub message: String,
    pub cure: String,
}

impl Plan {
    pub fn new(model: &str, shape: &Shape, wishes: &Wishes, budget: Budget) -> Result<Self, Refusal> {
        let costs = Costs { shape, wishes };
        let steps = costs.steps();
        let mut fitting = steps.iter().filter(|(_, lane)| costs.total(lane) <= budget.bytes);
        let chosen = if wishes.full_list_first {
            // `max_by_key` takes the last of equal steps, which after `rev` is the best.
            fitting.rev().max_by_key(|(kv_type, lane)| {
                costs.full_list(*kv_type, budget.bytes - costs.total(lane)).context_tokens
            })
        } else {
            fitting.next()
        };
        let Some(&(kv_type, requests)) = chosen else {
            return Err(costs.refusal(model, budget));
        };
        let full_list = costs.full_list(kv_type, budget.bytes - costs.total(&requests));
        Ok(Self {
            budget,
            total_bytes: costs.total(&requests) + full_list.bytes(),
            weight_bytes: shape.weight_bytes,
            program_bytes: costs.program(),
            fallback_bytes: 0,
            kv_type,
            requests,
            full_list,
            reduced: (kv_type, requests) != steps[0],
            wishes: wishes.clone(),
        })
    }

    /// This plan again with room for a `larger` model, and that model's settings.
    ///
    /// Both get their least first. Then come this model's requests, the larger model, and the full list.
    pub fn shared(&self, own: &Shape, name: &str, larger: &Shape) -> Result<(Self, EngineSettings), Refusal> {
        let held = |shape: &Shape, lane: &LanePlan| {
            (shape.weight_bytes + shape.vocabulary * VOCABULARY_BYTES).saturating_add(lane.bytes())
        };
        // To either model, the other is a fixed cost, as the embedder is.
        let beside = |shape, other_bytes: u64, full_list_first| {
            let embedder_bytes = self.wishes.embedder_bytes.saturating_add(other_bytes).min(u64::MAX / 2);
            let wishes = Wishes { embedder_bytes, full_list_first, ..self.wishes.clone() };
            Self::new(&format!("the cascade with {name}"), shape, &wishes, self.budget).map_err(|refusal| {
                let cure = format!(
                    "choose a smaller --fallback, or `none`; for more room, {}",
                    self.budget.remedy()
                );
                Refusal { cure, ..refusal }
            })
        };
        let steps = Costs { shape: larger, wishes: &self.wishes }.steps();
        let least = steps.iter().map(|(_, lane)| held(larger, lane)).min().unwrap_or_default();
        let second = beside(larger, held(own, &beside(own, least, false)?.requests), false)?;
        let fallback_bytes = held(larger, &second.requests);
        let first = beside(own, fallback_bytes, self.wishes.full_list_first)?;
        // Its menus seldom repeat, so on disk they would only crowd out the first model's blocks.
        let engine =
            EngineSettings { full_context_tokens: 0, prefix_disk_bytes: 0, ..second.engine_settings() };
        let (reduced, wishes) = (first.reduced || second.reduced, self.wishes.clone());
        Ok((Self { program_bytes: self.program_bytes, fallback_bytes, reduced, wishes, ..first }, engine))
    }

    pub fn device(&self) -> &Device {
        &self.wishes.device
    }

    pub fn engine_settings(&self) -> EngineSettings {
        EngineSettings {
            device: self.wishes.device.clone(),
            threads: self.wishes.threads,
            context_tokens: self.requests.context_tokens,
            full_context_tokens: self.full_list.context_tokens,
            kv_type: self.kv_type,
            prefix_cache_bytes: self.requests.prefix_cache_bytes as usize,
            full_prefix_cache_bytes: self.full_list.prefix_cache_bytes as usize,
            device_cache_bytes: self.requests.device_cache_bytes as usize,
            prefix_disk_bytes: self.wishes.prefix_disk_bytes,
            prefix_folder: paths::cache_dir().join("prefixes"),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (total, budget) = (Megabytes(self.total_bytes), self.budget);
        write!(f, "at most {total}, of {budget}{}", if self.reduced { " (reduced to fit)" } else { "" })?;
        let mut row = |label: &str, bytes, note: &str| {
            write!(f, "\n  {label:10}{:>9}  {note}", Megabytes(bytes).to_string())
        };
        row("weights", self.weight_bytes, &format!("on {}", self.wishes.device))?;
        row("program", self.program_bytes, "with the embedder")?;
        if self.fallback_bytes > 0 {
            row("fallback", self.fallback_bytes, "with its context and cache")?;
        }
        let kv_type = if self.kv_type == KvType::F16 { "f16" } else { "q8" };
        for (label, lane) in [("requests", self.requests), ("full list", self.full_list)] {
            let note = match (lane.context_tokens, Megabytes(lane.prefix_cache_bytes)) {
                (0, _) => "no room".to_owned(),
                (tokens, cache) => format!("{tokens} tokens at {kv_type}, {cache} of prefix cache"),
            };
            row(label, lane.bytes(), &note)?;
        }
        Ok(())
    }
}

struct Costs<'a> {
    shape: &'a Shape,
    wishes: &'a Wishes,
}

impl Costs<'_> {
    fn program(&self) -> u64 {
        let cuda = if self.wishes.device == Device::Cpu { 0 } else { CUDA_BYTES };
        PROGRAM_BYTES + self.wishes.embedder_bytes + self.shape.vocabulary * VOCABULARY_BYTES + cuda
    }

    fn total(&self, requests: &LanePlan) -> u64 {
        (self.program() + self.shape.weight_bytes).saturating_add(requests.bytes())
    }

    fn lane(&self, tokens: usize, kv_type: KvType, prefix_cache_bytes: u64) -> LanePlan {
        let context_tokens = tokens.min(self.shape.trained_tokens).min(MAX_CONTEXT_TOKENS);
        let padded = context_tokens.next_multiple_of(CONTEXT_STEP_TOKENS);
        let kv = self.shape.kv_bytes(padded + padded.min(IN_FLIGHT_TOKENS), kv_type);
        let working = self.shape.working_bytes(padded, kv_type.uses_flash_attention(&self.wishes.device));
        let is_copied = self.shape.is_tuned && self.wishes.device != Device::Cpu && kv_type == KvType::F16;
        let device_cache_bytes = if is_copied { prefix_cache_bytes } else { 0 };
        LanePlan {
            context_tokens,
            context_bytes: kv.saturating_add(working),
            prefix_cache_bytes,
            device_cache_bytes,
        }
    }

    /// [`STEPS`] under the user's choices.
    fn steps(&self) -> [(KvType, LanePlan); STEPS.len()] {
        let wishes = self.wishes;
        STEPS.map(|(tokens, kv_type, cache)| {
            let kv_type = wishes.kv_type.unwrap_or(kv_type);
            let tokens = wishes.context_tokens.unwrap_or(tokens);
            (kv_type, self.lane(tokens, kv_type, wishes.prefix_cache_bytes.unwrap_or(cache)))
        })
    }

    /// The context comes first: it holds the list between requests even without a cache.
    fn full_list(&self, kv_type: KvType, room: u64) -> LanePlan {
        let most = self.lane(self.wishes.context_tokens.unwrap_or(FULL_CONTEXT_TOKENS), kv_type, 0);
        let smaller = (1..=most.context_tokens / CONTEXT_STEP_TOKENS).rev();
        let smaller = smaller.map(|steps| self.lane(steps * CONTEXT_STEP_TOKENS, kv_type, 0));
        let cache = self.wishes.prefix_cache_bytes.unwrap_or(STEPS[0].2);
        [most].into_iter().chain(smaller).find(|lane| lane.bytes() <= room).map_or_else(
            LanePlan::default,
            |lane| LanePlan { prefix_cache_bytes: cache.min(room - lane.bytes()), ..lane },
        )
    }

    fn refusal(&self, model: &str, budget: Budget) -> Refusal {
        let least = self.steps().iter().map(|(_, lane)| self.total(lane)).min().unwrap_or_default();
        let open =
            Wishes { context_tokens: None, kv_type: None, prefix_cache_bytes: None, ..self.wishes.clone() };
        let open = Costs { wishes: &open, ..*self }.steps();
        let fitting = match open.iter().find(|(_, lane)| self.total(lane) <= budget.bytes) {
            Some((kv_type, lane)) => format!(
                "`--ctx {} --kv-type {} --prefix-cache {}MiB` would fit",
                lane.context_tokens,
                format!("{kv_type:?}").to_lowercase(),
                lane.prefix_cache_bytes / MIB
            ),
            None => self.smaller_models(model, budget),
        };
        Refusal {
            message: format!("{model} needs at least {}, and there are {budget}", Megabytes(least)),
            cure: format!("{fitting}; for more room, {}", budget.remedy()),
        }
    }

    /// Names the built-in models that would fit, by their manifests, since they may not be downloaded.
    fn smaller_models(&self, model: &str, budget: Budget) -> String {
        let room = budget.bytes.saturating_sub(self.program());
        let names: Vec<_> = models::manifests()
            .iter()
            .filter(|other| other.llm.is_some() && other.name != model && other.memory_mb * 1_000_000 <= room)
            .map(|other| format!("`--model {}`", other.name))
            .collect();
        if names.is_empty() {
            return "no built-in model would fit, but `shortlist search` loads none".into();
        }
        format!("{} should fit", names.join(" or "))
    }
}
