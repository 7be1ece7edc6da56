//! The model's scores for the token after one position.

use std::borrow::Cow;
use std::cell::OnceCell;

use llguidance::toktrie::SimpleVob;

use super::projection::Projection;
use crate::llm::token::Token;

/// A vocabulary starts with its commonest tokens. A choice among more than this many takes every logit.
const COMMON_TOKENS: usize = 8192;

pub struct Logits<'a> {
    all: OnceCell<Cow<'a, [f32]>>,
    /// Present unless the pass gave every logit.
    source: Option<Source<'a>>,
}

struct Source<'a> {
    projection: &'a Projection,
    state: Vec<f32>,
    /// The tokens up to this position.
    seen: &'a [Token],
}

impl<'a> Logits<'a> {
    pub fn given(all: &'a [f32]) -> Self {
        Self { all: Cow::Borrowed(all).into(), source: None }
    }

    pub fn on_demand(projection: &'a Projection, state: Vec<f32>, seen: &'a [Token]) -> Self {
        Self { all: OnceCell::new(), source: Some(Source { projection, state, seen }) }
    }

    pub fn all(&self) -> &[f32] {
        let project = |source: &Source| source.projection.all(&source.state);
        self.all.get_or_init(|| self.source.as_ref().map(project).unwrap_or_default().into())
    }

    /// The likeliest allowed token, with its logit.
    pub fn best(&self, allowed: &SimpleVob) -> Option<(Token, f32)> {
        let (mut best, mut highest) = (None, f32::NEG_INFINITY);
        let mut consider = |token: Token, logit: f32| {
            if logit > highest {
                (best, highest) = (Some(token), logit);
            }
        };
        if let Some(source) = self.unprojected().filter(|_| allowed.num_set() <= COMMON_TOKENS) {
            let tokens = source.known(allowed.iter());
            let logits = source.projection.some(&source.state, &tokens);
            tokens.into_iter().zip(logits).for_each(|(token, logit)| consider(token, logit));
        } else {
            let all = self.all();
            allowed.iter_set_entries(|token| {
                all.get(token).into_iter().for_each(|&logit| consider(token as Token, logit))
            });
        }
        Some((best?, highest))
    }

    /// The natural logarithm of the probability of `token`.
    ///
    /// Unless every logit is at hand, it is taken against the common tokens, those seen so far, and
    /// `rivals`. It is then too high where the model expects some other rare word.
    pub fn log_probability(&self, token: Token, rivals: Option<&SimpleVob>) -> f32 {
        let Some(source) = self.unprojected() else {
            return self.all()[token as usize] - log_sum_exp(self.all());
        };
        let others = source.seen.iter().copied().chain(rivals.into_iter().flat_map(SimpleVob::iter));
        let mut rare: Vec<_> = others.filter(|&other| other as usize >= COMMON_TOKENS).collect();
        rare.sort_unstable();
        rare.dedup();
        let others = (0..COMMON_TOKENS as Token).chain(rare).filter(|&other| other != token);
        let logits = source.projection.some(&source.state, &source.known([token].into_iter().chain(others)));
        logits[0] - log_sum_exp(&logits)
    }

    fn unprojected(&self) -> Option<&Source<'a>> {
        self.source.as_ref().filter(|_| self.all.get().is_none())
    }
}

impl Source<'_> {
    fn known(&self, tokens: impl Iterator<Item = Token>) -> Vec<Token> {
        tokens.filter(|&token| (token as usize) < self.projection.vocabulary_size()).collect()
    }
}

fn log_sum_exp(logits: &[f32]) -> f32 {
    let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    // Most of a vocabulary lies too far below the top to matter, and `exp` is the whole cost.
    let near = logits.iter().map(|logit| logit - highest).filter(|&below| below > -12.0);
    highest + near.map(f32::exp).sum::<f32>().ln()
}
