//! Chooses the tokens of a text reply. Calls are always decoded greedily.

use llama_cpp_2::sampling::LlamaSampler;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_2::token::data::LlamaTokenData;
use llama_cpp_2::token::data_array::LlamaTokenDataArray;
use llguidance::toktrie::SimpleVob;

use crate::llm::llama::logits::Logits;
use crate::llm::token::Token;

/// Recent tokens that the penalties look at.
const PENALTY_WINDOW: i32 = 64;

/// How text is sampled. The default is greedy.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repeat_penalty: f32,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    /// Random if absent.
    pub seed: Option<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 40,
            top_p: 1.0,
            min_p: 0.0,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            seed: None,
        }
    }
}

pub struct Sampler(Option<LlamaSampler>);

impl Sampler {
    pub fn new(sampling: &Sampling, vocabulary_size: usize) -> Self {
        let Sampling { repeat_penalty, frequency_penalty, presence_penalty, .. } = *sampling;
        let penalised = (repeat_penalty, frequency_penalty, presence_penalty) != (1.0, 0.0, 0.0);
        let size = vocabulary_size as i32;
        Self((sampling.temperature > 0.0 || penalised).then(|| {
            LlamaSampler::chain_simple([
                LlamaSampler::penalties(
                    size,
                    PENALTY_WINDOW,
                    repeat_penalty,
                    frequency_penalty,
                    presence_penalty,
                ),
                LlamaSampler::top_k(sampling.top_k.try_into().unwrap_or(0)),
                LlamaSampler::top_p(sampling.top_p, 1),
                LlamaSampler::min_p(sampling.min_p, 1),
                LlamaSampler::temp(sampling.temperature),
                LlamaSampler::dist(sampling.seed.unwrap_or_else(|| fastrand::u32(..))),
            ])
        }))
    }

    pub fn choose(&mut self, logits: &Logits, allowed: &SimpleVob) -> Option<Token> {
        let Some(sampler) = &mut self.0 else {
            return logits.best(allowed).map(|(token, _)| token);
        };
        let logits = logits.all();
        let mut candidates = Vec::with_capacity(logits.len());
        allowed.iter_set_entries(|token| {
            candidates.extend(
                logits.get(token).map(|&logit| LlamaTokenData::new(LlamaToken(token as i32), logit, 0.0)),
            );
        });
        if candidates.is_empty() {
            return None;
        }
        let token = LlamaTokenDataArray::new(candidates, false).with_sampler(sampler).selected_token()?;
        sampler.accept(token);
        Some(token.0 as Token)
    }
}
