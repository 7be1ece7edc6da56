//! Reads from the model's own state whether the one tool that it is offered suits the request.
//!
//! A small model starts a call for almost any tool that it is shown, yet its last layer tells a
//! suitable tool from a near neighbour. A judge is a linear probe of that layer, fitted for one model
//! by `scripts/fit_judge.py`. Without one, the model's preference for a call stands in.

use serde::Deserialize;

use crate::llm::Appraisal;

const FITTED: [&str; 1] = [include_str!("../../models/granite-4.0-350m.judge.json")];
/// Brings a margin in logits to about the scale of a probe's log-odds.
const MARGIN_SCALE: f32 = 0.3;
/// A call is made if it is at least this likely to be of the right tool. Declining also fails whenever
/// some tool was wanted, so this lies below a half.
const MIN_CHANCE: f32 = 0.3;
/// Below this score a request has nothing in common with the tool, as with a greeting, and the model must be
/// this sure. The regression alone weighs the score too lightly there.
const UNRELATED_SCORE: f32 = 0.12;
const UNRELATED_MIN_CHANCE: f32 = 0.75;
/// Any larger lead over the next candidate says no more.
const MAX_LEAD: f32 = 0.3;

#[derive(Deserialize)]
struct Probe {
    /// The `general.name` of the model's file.
    model: String,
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

/// What is known of a candidate besides the model's leaning.
#[derive(Clone, Copy)]
pub struct Standing {
    /// Retrieval's score.
    pub score: f32,
    /// How far it is ahead of the next candidate.
    pub lead: f32,
}

impl Judge {
    pub fn of_model(name: &str) -> Self {
        Self(
            FITTED
                .iter()
                .filter_map(|source| serde_json::from_str::<Probe>(source).ok())
                .find(|probe| probe.model == name),
        )
    }

    pub fn is_calibrated(&self) -> bool {
        self.0.is_some()
    }

    /// Log-odds that the tool suits the request, from the model alone.
    pub fn fit(&self, leaning: &Appraisal) -> f32 {
        match self.probe(leaning) {
            Some(probe) => {
                probe.bias + probe.weights.iter().zip(&leaning.hidden_state).map(|(w, x)| w * x).sum::<f32>()
            }
            None => MARGIN_SCALE * leaning.margin,
        }
    }

    /// The chance that this is the right tool to call, if that is calibrated for the model.
    pub fn confidence(&self, leaning: &Appraisal, standing: Standing) -> Option<f32> {
        let Calibration { fit, score, lead, bias } = self.probe(leaning)?.calibration;
        let log_odds = bias
            + fit * self.fit(leaning)
            + score * standing.score
            + lead * standing.lead.clamp(0.0, MAX_LEAD);
        Some(1.0 / (1.0 + (-log_odds).exp()))
    }

    /// Whether to call the tool. `threshold` is the user's, which can only make that rarer.
    pub fn accepts(&self, leaning: &Appraisal, standing: Standing, threshold: f32) -> bool {
        match self.confidence(leaning, standing) {
            Some(confidence) => confidence >= threshold.max(least_chance(standing, MIN_CHANCE)),
            None => leaning.margin >= 0.0,
        }
    }

    fn probe(&self, leaning: &Appraisal) -> Option<&Probe> {
        self.0.as_ref().filter(|probe| probe.weights.len() == leaning.hidden_state.len())
    }
}

/// The confidence that a call needs, where a related request would need `usual`.
pub fn least_chance(standing: Standing, usual: f32) -> f32 {
    if standing.score < UNRELATED_SCORE { UNRELATED_MIN_CHANCE } else { usual }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_fitted_model_has_a_confidence() {
        let leaning = Appraisal { margin: 1.0, hidden_state: vec![0.0; 1024] };
        let confidence =
            |model| Judge::of_model(model).confidence(&leaning, Standing { score: 0.5, lead: 0.1 });
        assert!(confidence("granite-4.0-350m").is_some_and(|chance| (0.0..=1.0).contains(&chance)));
        assert_eq!(confidence("another model"), None);
    }
}
