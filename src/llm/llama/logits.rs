//! The model's scores for the token after one position.

use std::borrow::Cow;
use std::cell::OnceCell;

use llguidance::toktrie::SimpleVob;

use super::projection::Projection;
use super::resident::Resident;
use crate::llm::token::Token;

/// A vocabulary starts with its commonest tokens. A choice among more than this many takes every logit.
const COMMON_TOKENS: usize = 8192;

/// Natural logarithms of two probabilities at one position.
#[derive(Clone, Copy, Debug)]
pub struct Odds {
    pub chosen: f32,
    /// That of all the allowed tokens together.
    pub allowed: f32,
}

/// It answers alike whether the pass gave every logit, or they are computed or read from a GPU as they are needed.
pub struct Logits<'a> {
    source: Source<'a>,
    /// Present once something has asked for the whole row.
    all: OnceCell<Cow<'a, [f32]>>,
    /// The tokens up to this position.
    seen: &'a [Token],
}

enum Source<'a> {
    Given(&'a [f32]),
    OnDemand { projection: &'a Projection, state: &'a [f32] },
    Resident { logits: Resident, row: usize },
}

impl<'a> Logits<'a> {
    pub fn given(all: &'a [f32], seen: &'a [Token]) -> Self {
        Self { source: Source::Given(all), all: OnceCell::new(), seen }
    }

    pub fn on_demand(projection: &'a Projection, state: &'a [f32], seen: &'a [Token]) -> Self {
        Self { source: Source::OnDemand { projection, state }, all: OnceCell::new(), seen }
    }

    pub(super) fn resident(logits: Resident, row: usize, seen: &'a [Token]) -> Self {
        Self { source: Source::Resident { logits, row }, all: OnceCell::new(), seen }
    }

    pub fn all(&self) -> &[f32] {
        self.all.get_or_init(|| match self.source {
            Source::Given(all) => all.into(),
            Source::OnDemand { projection, state } => projection.all(state).into(),
            Source::Resident { logits, row } => logits.read(row, 0..logits.vocabulary_size()).into(),
        })
    }

    /// The likeliest allowed token, with its logit.
    pub fn best(&self, allowed: &SimpleVob) -> Option<(Token, f32)> {
        let (mut best, mut highest) = (None, f32::NEG_INFINITY);
        let mut consider = |token: Token, logit: f32| {
            if logit > highest {
                (best, highest) = (Some(token), logit);
            }
        };
        if let Some(source) = self.unless_whole().filter(|_| allowed.num_set() <= COMMON_TOKENS) {
            let tokens = source.known(allowed.iter());
            let logits = source.some(&tokens);
            tokens.into_iter().zip(logits).for_each(|(token, logit)| consider(token, logit));
        } else {
            let all = self.all();
            allowed.iter_set_entries(|token| {
                all.get(token).into_iter().for_each(|&logit| consider(token as Token, logit))
            });
        }
        Some((best?, highest))
    }

    /// By how much the logit of `token` exceeds that of `other`.
    pub fn log_odds(&self, token: Token, other: Token) -> f32 {
        let logits = match self.unless_whole() {
            Some(source) => source.some(&[token, other]),
            None => vec![self.all()[token as usize], self.all()[other as usize]],
        };
        logits[0] - logits[1]
    }

    /// How likely `token` is, and any of the `allowed` tokens.
    ///
    /// Unless the whole row was asked for, both are taken against the common tokens, those seen so far, and
    /// the allowed ones. They are then too high where the model expects some other rare word.
    pub fn odds(&self, token: Token, allowed: Option<&SimpleVob>) -> Odds {
        let is_allowed = |token: Token| {
            allowed.is_none_or(|allowed| (token as usize) < allowed.len() && allowed.is_allowed(token))
        };
        let Some(source) = self.unless_whole() else {
            return Odds::of(self.all()[token as usize], self.all(), |index| is_allowed(index as Token));
        };
        let others = self.seen.iter().copied().chain(allowed.into_iter().flat_map(SimpleVob::iter));
        let mut rare: Vec<_> = others.filter(|&other| other as usize >= COMMON_TOKENS).collect();
        rare.sort_unstable();
        rare.dedup();
        let others = (0..COMMON_TOKENS as Token).chain(rare).filter(|&other| other != token);
        let tokens = source.known([token].into_iter().chain(others));
        let logits = source.some(&tokens);
        Odds::of(logits[0], &logits, |index| is_allowed(tokens[index]))
    }

    fn unless_whole(&self) -> Option<&Source<'a>> {
        Some(&self.source).filter(|_| self.all.get().is_none())
    }
}

impl Source<'_> {
    fn known(&self, tokens: impl Iterator<Item = Token>) -> Vec<Token> {
        let size = match self {
            Self::Given(all) => all.len(),
            Self::OnDemand { projection, .. } => projection.vocabulary_size(),
            Self::Resident { logits, .. } => logits.vocabulary_size(),
        };
        tokens.filter(|&token| (token as usize) < size).collect()
    }

    fn some(&self, tokens: &[Token]) -> Vec<f32> {
        match self {
            Self::Given(all) => tokens.iter().map(|&token| all[token as usize]).collect(),
            Self::OnDemand { projection, state } => projection.some(state, tokens),
            Self::Resident { logits, row } => logits.some(*row, tokens),
        }
    }
}

impl Odds {
    /// `is_allowed` takes an index into `logits`.
    fn of(chosen: f32, logits: &[f32], is_allowed: impl Fn(usize) -> bool) -> Self {
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let (mut total, mut allowed) = (0.0, 0.0);
        // Most of a vocabulary lies too far below the top to matter, and `exp` is the whole cost.
        for (index, logit) in logits.iter().enumerate().filter(|(_, logit)| *logit - highest > -12.0) {
            let weight = (logit - highest).exp();
            total += weight;
            allowed += if is_allowed(index) { weight } else { 0.0 };
        }
        Self { chosen: chosen - highest - f32::ln(total), allowed: f32::ln(allowed / total) }
    }
}
