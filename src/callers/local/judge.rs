//! Reads from the model's own state whether the one tool that it is offered suits the request.
//!
//! A small model starts a call for almost any tool that it is shown, yet its last layer tells a
//! suitable tool from a near neighbour. A judge is a linear probe of that layer, fitted for one model
//! by `scripts/fit_judge.py`. Without one, the model's preference for a call stands in.

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::llm::Appraisal;
use crate::models::Llm;
use crate::router::Ranked;

/// Brings a margin in logits to about the scale of a probe's log-odds.
const MARGIN_SCALE: f32 = 0.3;
/// A call is made if it is at least this likely to be of the right tool. Declining also fails whenever
/// some tool was wanted, so this lies below a half.
const MIN_CONFIDENCE: f32 = 0.3;
/// Below this score a request has nothing in common with the tool, as with a greeting, and the model must be
/// this sure. The regression alone weighs the score too lightly there.
const UNRELATED_SCORE: f32 = 0.12;
const UNRELATED_MIN_CONFIDENCE: f32 = 0.75;
/// Any larger lead over the next candidate says no more.
const MAX_LEAD: f32 = 0.3;

#[derive(Deserialize)]
struct Probe {
    weights: Vec<f32>,
    bias: f32,
    calibration: Calibration,
}

/// A logistic regression from the evidence on a vote's winner to the chance that it is right.
#[derive(Deserialize)]
struct Calibration {
    fit: f32,
    score: f32,
    lead: f32,
    bias: f32,
}

pub struct Judge(Option<Probe>);

/// What retrieval says of a candidate.
#[derive(Clone, Copy, Default)]
pub struct Retrieved {
    pub score: f32,
    /// How far it is ahead of the next candidate.
    pub lead: f32,
}

impl Retrieved {
    /// A tool that is not among the candidates counts as the last of them.
    pub fn of(ranked: &Ranked, tool: usize) -> Self {
        let found =
            ranked.candidates.iter().find(|candidate| candidate.tool == tool).or(ranked.candidates.last());
        found.map(|found| Self { score: found.score, lead: ranked.lead(found) }).unwrap_or_default()
    }
}

impl Judge {
    pub fn of(llm: &Llm) -> Result<Self> {
        let probe = llm.judge.as_deref().map(serde_json::from_slice).transpose();
        Ok(Self(probe.with_context(|| format!("the judge of {} is damaged", llm.name))?))
    }

    pub fn is_calibrated(&self) -> bool {
        self.0.is_some()
    }

    /// Log-odds that the tool suits the request, from the model alone.
    pub fn fit(&self, appraisal: &Appraisal) -> f32 {
        match self.probe(appraisal) {
            Some(probe) => {
                probe.bias
                    + probe.weights.iter().zip(&appraisal.hidden_state).map(|(w, x)| w * x).sum::<f32>()
            }
            None => MARGIN_SCALE * appraisal.margin,
        }
    }

    /// The chance that this is the right tool to call, if that is calibrated for the model.
    pub fn confidence(&self, appraisal: &Appraisal, retrieved: Retrieved) -> Option<f32> {
        let Calibration { fit, score, lead, bias } = self.probe(appraisal)?.calibration;
        let log_odds = bias
            + fit * self.fit(appraisal)
            + score * retrieved.score
            + lead * retrieved.lead.clamp(0.0, MAX_LEAD);
        Some(1.0 / (1.0 + (-log_odds).exp()))
    }

    /// Whether to propose a call of the tool.
    pub fn accepts(&self, appraisal: &Appraisal, retrieved: Retrieved) -> bool {
        match self.confidence(appraisal, retrieved) {
            Some(confidence) => confidence >= least_confidence(retrieved, MIN_CONFIDENCE),
            None => appraisal.margin >= 0.0,
        }
    }

    fn probe(&self, appraisal: &Appraisal) -> Option<&Probe> {
        self.0.as_ref().filter(|probe| probe.weights.len() == appraisal.hidden_state.len())
    }
}

/// The confidence that a call needs, where a related request would need `usual`.
pub fn least_confidence(retrieved: Retrieved, usual: f32) -> f32 {
    if retrieved.score < UNRELATED_SCORE { UNRELATED_MIN_CONFIDENCE } else { usual }
}
