//! Chooses the next tool, or none, from a tuned model's appraisals and retrieval's scores.
//!
//! Each appraised tool gets a logit, and "no call" has the logit 0. The highest wins, and its share of the
//! softmax is the confidence. `training/calibrate.py` fits the logit's weights on held-out catalogs.

use crate::llm::TunedAppraisal;
use crate::models::Calibration;
use crate::retrieval::Candidate;
use crate::router::{Ranking, RouteError};

/// The search ends at a tool with this logit, unless the next one is within [`CLOSE_GAP`] in retrieval.
const SURE_LOGIT: f32 = 1.0;
const CLOSE_GAP: f32 = 0.07;
/// It also ends once the log-odds of a tool, and those that another is needed, are both under this.
const HOPELESS_LOG_ODDS: f32 = -2.5;
/// A pass costs about as much as this many tokens.
const PASS_TOKENS: usize = 6;
/// Beyond [`CLOSE_GAP`], so that a sure tool spares its appraisal.
const LAST_RESORT_GAP: f32 = 0.1;
/// An emergency stop that is sure wins unless the model prefers another tool by more log-odds than this.
/// A needless stop costs far less than a missed one.
const STOP_LEEWAY: f32 = 1.0;
/// How far down a second search tools are tried.
const FOUND_LATER: usize = 3;
/// A tool that wins with less than this is a guess among several, and is not called.
const MIN_CONFIDENCE: f32 = 0.3;
/// The same for a later step and for a runner-up, which retrieval does not vouch for.
const MIN_LATER_CONFIDENCE: f32 = 0.5;

/// A tool's logit falls by this if its call lacks a required value or makes one up. The right tool's seldom
/// does, and that of a look-alike often.
const UNFOUNDED_PENALTY: f32 = 3.0;

/// Where in the answer to a request the next call would stand.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    First,
    /// After a call in the same reply, which said that another follows.
    Further,
    /// After the results of earlier calls.
    AfterResults,
}

impl Step {
    /// How many tools are tried at most, and how far behind retrieval's best they may be.
    fn reach(self) -> (usize, f32) {
        match self {
            Self::First | Self::AfterResults => (4, 0.25),
            Self::Further => (6, f32::MAX),
        }
    }
}

/// A tool that might be called next.
#[derive(Clone, Copy)]
pub struct Entrant {
    /// `None` for one that an option rules out. It is never appraised, but it still counts as a rival.
    pub tool: Option<usize>,
    /// How far it is behind retrieval's best score.
    pub gap: f32,
    /// It is appraised even after a sure tool.
    pub is_always_tried: bool,
}

/// The tools to choose among, in the order in which they are tried.
pub struct Candidates {
    pub entrants: Vec<Entrant>,
    best_score: f32,
    step: Step,
    /// The emergency stop, which is tried even if no tool seems to be needed.
    last_resort: Option<usize>,
}

#[derive(Clone, Copy)]
struct Appraised {
    tool: usize,
    log_odds: f32,
    logit: f32,
}

/// The best of the appraised tools.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub tool: usize,
    /// It beats "no call", and is confident enough.
    pub is_called: bool,
    pub confidence: f32,
    /// The share of "no call" in the same softmax.
    pub no_call_confidence: f32,
    /// The tool that wins if this one's call lacks a value or makes one up, and its confidence then.
    pub runner_up: Option<(usize, f32)>,
}

impl Candidates {
    /// The ranking's tools within reach. Only the first `limit` may be called, besides those of `always`.
    pub fn new(ranking: &Ranking, step: Step, limit: usize, always: &[usize], called: &[usize]) -> Self {
        let ranked = &ranking.whole;
        let ((most, max_gap), best_score) = (step.reach(), ranked.candidates[0].score);
        let mut entrants = Vec::new();
        for (place, candidate) in ranked.candidates.iter().enumerate() {
            // The tool for the first step of a request need not be the one that the whole request is most like.
            let leads_a_part =
                ranking.parts.iter().any(|part| part.ranked.candidates[0].tool == candidate.tool);
            let gap = if leads_a_part { 0.0 } else { best_score - candidate.score };
            let is_always_tried = always.contains(&candidate.tool);
            if is_always_tried {
                entrants.push(Entrant {
                    tool: Some(candidate.tool),
                    gap: gap.min(CLOSE_GAP),
                    is_always_tried,
                });
            } else if place < most && gap <= max_gap {
                entrants.push(Entrant {
                    tool: (place < limit).then_some(candidate.tool),
                    gap,
                    is_always_tried,
                });
            }
        }
        let denied = ranked.best_denied.map(|score| best_score - score).filter(|&gap| gap <= max_gap);
        entrants.extend(denied.map(|gap| Entrant { tool: None, gap, is_always_tried: false }));
        // A later step is more often for a new tool than for the same one again.
        let was_called = |entrant: &Entrant| entrant.tool.is_some_and(|tool| called.contains(&tool));
        let place = |entrant: &Entrant| entrant.gap + if was_called(entrant) { CLOSE_GAP } else { 0.0 };
        entrants.sort_by(|a, b| place(a).total_cmp(&place(b)));
        // The piece of the request whose turn it is goes first. Its tools may be far down the whole ranking.
        if let Some(tools) = ranking.steps.get(called.len()).filter(|_| ranking.steps.len() > 1 && limit > 1)
        {
            let tools = if step == Step::First { &tools[..tools.len().min(1)] } else { &tools[..] };
            let known = |tool| entrants.iter().find(|entrant| entrant.tool == Some(tool)).copied();
            let entrant = |&tool: &usize| Entrant {
                tool: Some(tool),
                gap: known(tool).map_or(CLOSE_GAP, |own| own.gap.min(CLOSE_GAP)),
                is_always_tried: step != Step::First || always.contains(&tool),
            };
            let due: Vec<_> = tools.iter().map(entrant).collect();
            entrants.retain(|entrant| entrant.tool.is_none_or(|tool| !tools.contains(&tool)));
            let at = if step == Step::First {
                entrants.partition_point(|own| due.first().is_some_and(|one| own.gap < one.gap))
            } else {
                0
            };
            entrants.splice(at..at, due);
        }
        Self { entrants, best_score, step, last_resort: None }
    }

    /// Tries `tool` last, if no other is sure, however badly it ranks. Retrieval knows fewer languages than the
    /// model does, and an emergency stop must not be missed for that.
    pub fn add_last_resort(&mut self, tool: usize) {
        self.last_resort = Some(tool);
        if self.entrants.iter().all(|entrant| entrant.tool != Some(tool)) {
            self.entrants.push(Entrant { tool: Some(tool), gap: LAST_RESORT_GAP, is_always_tried: false });
        }
    }

    /// The best of the tools that a second search `found`, apart from those that were tried here.
    pub fn found_later(&self, found: &[Candidate]) -> Self {
        let is_new = |one: &&Candidate| self.entrants.iter().all(|entrant| entrant.tool != Some(one.tool));
        // Retrieval passed them over for the request itself, so none of them starts in the lead.
        let entrant = |one: &Candidate| Entrant {
            tool: Some(one.tool),
            gap: CLOSE_GAP + found[0].score - one.score,
            is_always_tried: false,
        };
        Self { entrants: found.iter().take(FOUND_LATER).filter(is_new).map(entrant).collect(), ..*self }
    }

    /// How many tokens of the first tool's call are worth evaluating before it is known to win. After results,
    /// there is usually no call.
    pub fn worth_riding(&self, calibration: &Calibration) -> Option<usize> {
        let leads_clearly = self.step == Step::First
            && self.logit(calibration, 0.0, 0.0) > 0.0
            && self.entrants.get(1).is_none_or(|next| next.gap > CLOSE_GAP);
        (self.step != Step::AfterResults).then_some(if leads_clearly { usize::MAX } else { PASS_TOKENS })
    }

    /// Retrieval ranks tools for the whole request. That says little about a further step of it, and a good match
    /// is no reason to call again once results have come back.
    fn logit(&self, weights: &Calibration, log_odds: f32, gap: f32) -> f32 {
        let retrieval = match self.step {
            Step::First => weights.score * self.best_score - weights.gap * gap + weights.bias,
            Step::AfterResults => weights.bias - weights.gap * gap,
            Step::Further => 0.0,
        };
        weights.odds * log_odds + retrieval
    }

    /// Lifts the emergency stop to a tie with the best tool, and to the front, where it wins that tie.
    fn favour_the_stop(&self, appraised: &mut [Appraised]) {
        let Some(&best) = appraised.iter().max_by(|a, b| a.logit.total_cmp(&b.logit)) else { return };
        let is_close = |one: &Appraised| one.logit > SURE_LOGIT && one.log_odds > best.log_odds - STOP_LEEWAY;
        if let Some(at) = appraised.iter().position(|one| Some(one.tool) == self.last_resort && is_close(one))
        {
            appraised[at].logit = best.logit;
            appraised.swap(0, at);
        }
    }

    /// Appraises tools in turn until one is sure, or none is needed. `appraise` gives `None` to pass a tool over.
    ///
    /// The result is for the best tool, or for `picked` if that is given.
    pub fn choose(
        &self,
        weights: &Calibration,
        picked: Option<usize>,
        mut appraise: impl FnMut(usize) -> Result<Option<TunedAppraisal>, RouteError>,
    ) -> Result<Option<Choice>, RouteError> {
        let (mut appraised, mut unappraised_gaps) = (Vec::<Appraised>::new(), Vec::new());
        let mut is_hopeless = false;
        for &Entrant { tool, gap, is_always_tried } in &self.entrants {
            let is_settled = appraised.iter().any(|one| one.logit > SURE_LOGIT)
                && (gap > CLOSE_GAP || self.step != Step::First);
            if (is_settled || is_hopeless && tool != self.last_resort) && !is_always_tried {
                continue;
            }
            if let Some(tool) = tool
                && let Some(TunedAppraisal { call: log_odds, need }) = appraise(tool)?
            {
                appraised.push(Appraised { tool, log_odds, logit: self.logit(weights, log_odds, gap) });
                is_hopeless |= self.step == Step::First
                    && need.is_some_and(|need| need < HOPELESS_LOG_ODDS)
                    && appraised.iter().all(|one| one.log_odds < HOPELESS_LOG_ODDS);
            } else {
                unappraised_gaps.push(gap);
            }
        }
        self.favour_the_stop(&mut appraised);
        let eligible = appraised.iter().filter(|one| picked.is_none_or(|picked| picked == one.tool));
        let Some(&Appraised { tool, log_odds, logit }) =
            eligible.rev().max_by(|a, b| a.logit.total_cmp(&b.logit))
        else {
            return Ok(None);
        };
        // Each rival that was not appraised counts with the winner's log-odds, so that skipping it cannot
        // inflate the confidence.
        let rivals = unappraised_gaps.iter().map(|&gap| self.logit(weights, log_odds, gap));
        let others = appraised.iter().filter(|one| one.tool != tool);
        let logits = others.clone().map(|one| one.logit).chain(rivals).chain([0.0]);
        let share = |own: f32, winner: f32| {
            logits.clone().chain([winner]).map(|other| (other - own).exp()).sum::<f32>().recip()
        };
        let (confidence, lowered) = (share(logit, logit), logit - UNFOUNDED_PENALTY);
        let least = if self.step == Step::First { MIN_CONFIDENCE } else { MIN_LATER_CONFIDENCE };
        let runner_up = others
            .max_by(|a, b| a.logit.total_cmp(&b.logit))
            .map(|second| (second.tool, share(second.logit, lowered)))
            .filter(|&(_, confidence)| confidence >= MIN_LATER_CONFIDENCE);
        Ok(Some(Choice {
            tool,
            is_called: logit > 0.0 && confidence >= least,
            confidence,
            no_call_confidence: share(0.0, logit),
            runner_up,
        }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::router::Ranked;

    const WEIGHTS: Calibration = Calibration { odds: 1.0, gap: 10.0, score: 0.0, bias: 0.0 };

    /// The choice among tools with these scores and log-odds, and the tools that were appraised.
    fn choose(tools: &[(f32, f32)], limit: usize, always: &[usize]) -> (Choice, Vec<usize>) {
        let candidate = |(tool, &(score, _))| Candidate { tool, score, dense: 0.0, lexical: 0.0 };
        let ranked =
            Ranked { candidates: tools.iter().enumerate().map(candidate).collect(), best_denied: None };
        let (ranking, mut tried) = (Ranking { whole: ranked, ..Ranking::default() }, Vec::new());
        let choice =
            Candidates::new(&ranking, Step::First, limit, always, &[]).choose(&WEIGHTS, None, |tool| {
                tried.push(tool);
                Ok(Some(TunedAppraisal { call: tools[tool].1, need: None }))
            });
        (choice.unwrap().unwrap(), tried)
    }

    #[test]
    fn a_sure_tool_ends_the_search_but_meets_its_twin_and_the_tools_that_are_always_tried() {
        let tools = [(0.8, 4.0), (0.75, 6.0), (0.6, 9.0), (0.1, -5.0)];
        let (choice, tried) = choose(&tools, 9, &[3]);
        assert_eq!((choice.tool, tried), (1, vec![0, 1, 3]));
        let share = 5.5f32.exp() / (1.0 + 4f32.exp() + 5.5f32.exp() + (-5.7f32).exp());
        assert!((choice.confidence - share).abs() < 1e-4, "{choice:?}");
        assert!((choice.no_call_confidence - share / 5.5f32.exp()).abs() < 1e-6, "{choice:?}");
    }

    #[test]
    fn without_a_tool_that_suits_all_in_reach_are_tried() {
        let (choice, tried) = choose(&[(0.5, -3.0), (0.4, 0.5), (0.3, -1.0), (0.2, 9.0)], 9, &[]);
        assert_eq!((choice.tool, choice.is_called, tried), (1, false, vec![0, 1, 2]));
    }

    #[test]
    fn once_no_tool_is_needed_only_the_last_resort_is_tried() {
        let candidate = |tool| Candidate { tool, score: 0.5, dense: 0.0, lexical: 0.0 };
        let whole = Ranked { candidates: (0..3).map(candidate).collect(), best_denied: None };
        let mut candidates =
            Candidates::new(&Ranking { whole, ..Ranking::default() }, Step::First, 9, &[], &[]);
        candidates.add_last_resort(7);
        for (call, need, expected) in
            [(-6.0, -6.0, &[0, 7][..]), (-6.0, 0.0, &[0, 1, 2, 7]), (0.0, -6.0, &[0, 1, 2, 7])]
        {
            let mut tried = Vec::new();
            let appraise = |tool| {
                tried.push(tool);
                Ok(Some(TunedAppraisal { call, need: Some(need) }))
            };
            candidates.choose(&WEIGHTS, None, appraise).unwrap();
            assert_eq!(tried, expected);
        }
    }

    #[test]
    fn an_emergency_stop_wins_a_near_tie_but_is_never_made_up() {
        let candidate = |(tool, score)| Candidate { tool, score, dense: 0.0, lexical: 0.0 };
        let whole = Ranked { candidates: [(0, 0.5), (1, 0.45)].map(candidate).into(), best_denied: None };
        let mut candidates =
            Candidates::new(&Ranking { whole, ..Ranking::default() }, Step::First, 9, &[], &[]);
        candidates.add_last_resort(1);
        for (odds, winner) in [([4.0, 3.5], 1), ([4.0, 2.5], 0), ([0.9, 1.2], 0)] {
            let appraise = |tool: usize| Ok(Some(TunedAppraisal { call: odds[tool], need: None }));
            let choice = candidates.choose(&WEIGHTS, None, appraise).unwrap().unwrap();
            assert!(choice.is_called && choice.tool == winner, "{odds:?}: {choice:?}");
        }
    }

    #[test]
    fn only_a_rival_that_would_be_called_is_the_runner_up() {
        let runner_up = |first, second| choose(&[(0.8, first), (0.8, second)], 9, &[]).0.runner_up;
        let (tool, confidence) = runner_up(5.0, 4.0).unwrap();
        let share = 4f32.exp() / (1.0 + 2f32.exp() + 4f32.exp());
        assert!(tool == 1 && (confidence - share).abs() < 1e-4, "{confidence}");
        assert_eq!([runner_up(8.0, 4.0), runner_up(2.0, 0.2)], [None, None]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn leaving_out_a_rival_that_suits_no_better_raises_no_confidence(
            odds in -8f32..8.0,
            rivals in prop::collection::vec((0f32..0.15, 0f32..9.0), 1..6),
        ) {
            let mut tools = vec![(0.9, odds)];
            for (further, worse) in rivals {
                tools.push((tools[tools.len() - 1].0 - further, odds - worse));
            }
            let (open, limited) = (choose(&tools, 9, &[]).0, choose(&tools, 1, &[]).0);
            prop_assert!(limited.confidence <= open.confidence + 1e-6);
        }
    }
}
