//! The `auto` strategy.
//!
//! For a catalog that is over the budget, every prompt offers one tool, so every prefix can be cached. Where retrieval is sure, one
//! prompt does all. Otherwise the model appraises the close candidates, and the best one answers.
//! `docs/routing.md` gives the reasons and what else was tried.

use super::judge::{Standing, least_chance};
use super::step::Step;
use super::turn::Turn;
use super::{Menu, RouteError, Strategy, ToolChoice};
use crate::chat::{Message, Role};
use crate::llm::{Appraisal, Gate};
use crate::retrieval::{Candidate, Ranking};

/// Who takes part in a vote: this many candidates at most, this close to retrieval's best score.
struct Reach {
    tools: usize,
    gap: f32,
}

const CLOSE: Reach = Reach { tools: 4, gap: 0.1 };
/// Where prefill is this many times faster than decoding, as on a GPU, a ballot costs about what one
/// decoded token does, and more candidates get one.
const CHEAP_BALLOT_SPEEDUP: f32 = 15.0;
const CLOSE_IF_CHEAP: Reach = Reach { tools: 6, gap: 0.15 };
/// The second chance, when no close candidate suits.
const WIDE: Reach = Reach { tools: 6, gap: 0.25 };
/// Below this fit the request is not about tools at all, and a second chance is not worth its time.
const HOPELESS_FIT: f32 = -2.5;
/// What the judge's log-odds, and the log-probability of the request's words, add to retrieval's score.
const FIT_WEIGHT: f32 = 0.1;
const LIKELIHOOD_WEIGHT: f32 = 0.03;
/// A leader with this fit is beaten only by a tool that is this like it, so the others get no ballot.
const CLEAR_FIT: f32 = 0.5;
const RIVAL_SIMILARITY: f32 = 0.5;
/// A call that the model picked from a whole catalog stands if its tool has this score, or else this
/// confidence. Both are low: retrieval alone would miss a paraphrase that the model has understood.
const ON_TOPIC_SCORE: f32 = 0.4;
const ON_TOPIC_CONFIDENCE: f32 = 0.1;
/// After a result, a model whose margin for a call is below this has nothing more to do.
const DONE_MARGIN: f32 = -4.0;

/// Told that it has no tool, a small model refuses even small talk. It knows by itself that it cannot act.
const BE_BRIEF: &str = "Answer in one short sentence.";
const UNSURE: &str = "I am not sure enough of what you want. Could you put it another way?";

struct Ballot {
    candidate: Candidate,
    leaning: Appraisal,
    vote: f32,
}

/// What came of one request.
enum Outcome {
    Answered,
    /// No tool suits. This is the nearest.
    Declined(usize),
}

impl Turn<'_, '_> {
    pub(super) fn auto(&mut self) -> Result<Strategy, RouteError> {
        let ranking = self.rank(WIDE.tools)?;
        let messages = self.messages.clone();
        let outcome = if self.answered().next().is_some() {
            self.next_step(&messages, &ranking)?
        } else if ranking.clauses.is_empty() || !self.options.parallel_calls {
            self.serve(&messages, &ranking.candidates)?
        } else {
            self.serve_clauses(&messages, &ranking)?
        };
        if let Outcome::Declined(nearest) = outcome {
            self.decline(&messages, nearest)?;
        }
        Ok(Strategy::Routed)
    }

    /// `auto` for a catalog within the budget: the model picks, and is only kept from calling on small talk.
    pub(super) fn listed_whole(&mut self) -> Result<Strategy, RouteError> {
        let messages = self.messages.clone();
        let screened = self.options.tool_choice == ToolChoice::Auto
            && self.judge.is_calibrated()
            && messages.last().is_some_and(|last| last.role == Role::User);
        self.reply(Step { screened, ..self.step(&messages, self.planner.whole(self.toolbox)?) })?;
        self.withhold_doubtful_calls(&messages)?;
        Ok(Strategy::Full)
    }

    pub(super) fn is_off_topic(&mut self, messages: &[Message], tool: usize) -> Result<bool, RouteError> {
        let standing = self.standing_of(tool)?;
        if standing.score >= ON_TOPIC_SCORE {
            return Ok(false);
        }
        let (leaning, _) = self.appraise(messages, tool, false)?;
        let least = least_chance(standing, ON_TOPIC_CONFIDENCE);
        Ok(self.judge.confidence(&leaning, standing).is_some_and(|confidence| confidence < least))
    }

    fn standing_of(&mut self, tool: usize) -> Result<Standing, RouteError> {
        let candidates = self.rank(self.catalog().len())?.candidates;
        let place = candidates.iter().position(|candidate| candidate.tool == tool);
        Ok(standing(&candidates, place.unwrap_or(candidates.len() - 1)))
    }

    /// The `routed` strategy: retrieval's winner, or no tool.
    pub(super) fn routed(&mut self) -> Result<Strategy, RouteError> {
        let (candidates, messages) = (self.rank(2)?.candidates, self.messages.clone());
        let (tool, standing) = (candidates[0].tool, standing(&candidates, 0));
        if self.answered().next().is_some() {
            self.reply(self.step(&messages, self.menu([tool])?))?;
            self.withhold_doubtful_calls(&messages)?;
        } else if self.call_if_suited(&messages, tool, standing)?.is_some() {
            self.decline(&messages, tool)?;
        }
        Ok(Strategy::Routed)
    }

    /// Holds calls that the model picked by itself to the user's thresholds, by judging them afterwards.
    pub(super) fn withhold_doubtful_calls(&mut self, messages: &[Message]) -> Result<(), RouteError> {
        for call in std::mem::take(&mut self.answer.calls) {
            let tool = self.catalog().find(&call.name, call.server.as_deref());
            let threshold = |&tool: &usize| self.options.min_confidence.of(self.catalog(), tool);
            if let Some(tool) =
                tool.filter(|tool| threshold(tool) > 0.0 && self.options.tool_choice == ToolChoice::Auto)
            {
                let standing = self.standing_of(tool)?;
                let (leaning, _) = self.appraise(messages, tool, false)?;
                if self.withholds(tool, &leaning, standing) {
                    continue;
                }
                self.note_confidence(&leaning, standing);
            }
            self.answer.calls.push(call);
        }
        Ok(())
    }

    /// Serves each of several requests as if it had been made alone.
    fn serve_clauses(&mut self, messages: &[Message], ranking: &Ranking) -> Result<Outcome, RouteError> {
        let mut missed = 0;
        for clause in &ranking.clauses {
            let mut alone = messages.to_vec();
            if let Some(request) = alone.iter_mut().rfind(|message| message.role == Role::User) {
                request.content.clone_from(&clause.text);
            }
            if let Outcome::Declined(_) = self.serve(&alone, &clause.candidates)? {
                missed += 1;
            }
        }
        let all = ranking.clauses.len();
        if missed == all {
            return self.serve(messages, &ranking.candidates);
        }
        if missed > 0 {
            self.answer.record.warnings.push(format!("no tool suited {missed} of the request's {all} parts"));
        }
        Ok(Outcome::Answered)
    }

    fn serve(&mut self, messages: &[Message], candidates: &[Candidate]) -> Result<Outcome, RouteError> {
        let best = candidates[0];
        let is_cheap = self.options.prefill_speedup.is_some_and(|speedup| speedup >= CHEAP_BALLOT_SPEEDUP);
        let close = if is_cheap { CLOSE_IF_CHEAP } else { CLOSE };
        let mut ballots = Vec::new();
        if self.voters(candidates, &close).len() == 1 {
            let Some(leaning) = self.call_if_suited(messages, best.tool, standing(candidates, 0))? else {
                return Ok(Outcome::Answered);
            };
            if self.judge.fit(&leaning) < HOPELESS_FIT {
                return Ok(Outcome::Declined(best.tool));
            }
        }
        let mut nearest = best.tool;
        for reach in [close, WIDE] {
            let mut voters = self.voters(candidates, &reach);
            if voters.len() == 1 || voters.len() == ballots.len() {
                continue;
            }
            voters.retain(|voter| ballots.iter().all(|cast: &Ballot| cast.candidate.tool != voter.tool));
            for candidate in voters {
                if ballots.first().is_none_or(|leader| self.may_beat(leader, candidate.tool)) {
                    ballots.push(self.ballot(messages, candidate)?);
                }
            }
            ballots.sort_by(|a, b| b.vote.total_cmp(&a.vote));
            let Ballot { candidate, leaning, vote } = &ballots[0];
            let standing = match ballots.get(1) {
                Some(next) => Standing { score: candidate.score, lead: vote - next.vote },
                None => standing(candidates, 0),
            };
            nearest = candidate.tool;
            if self.accepts(leaning, standing) {
                if self.withholds(nearest, leaning, standing) {
                    self.record_offer(messages, nearest)?;
                } else {
                    self.note_confidence(leaning, standing);
                    self.reply_to_menu(self.alone(messages, nearest, Gate::Open)?)?;
                }
                return Ok(Outcome::Answered);
            }
            if self.judge.fit(leaning) < HOPELESS_FIT {
                break;
            }
        }
        Ok(Outcome::Declined(nearest))
    }

    fn may_beat(&self, leader: &Ballot, tool: usize) -> bool {
        !self.judge.is_calibrated()
            || self.judge.fit(&leader.leaning) < CLEAR_FIT
            || self.toolbox.always().contains(&tool)
            || self.toolbox.index().similarity(leader.candidate.tool, tool) > RIVAL_SIMILARITY
    }

    /// The candidates within `reach`, and the always-offered tools as if they were only just close.
    fn voters(&self, candidates: &[Candidate], reach: &Reach) -> Vec<Candidate> {
        let mut voters = within(candidates, reach).to_vec();
        for &tool in self.toolbox.always() {
            if voters.iter().all(|voter| voter.tool != tool) {
                voters.push(Candidate {
                    tool,
                    score: candidates[0].score - CLOSE.gap,
                    dense: 0.0,
                    lexical: 0.0,
                });
            }
        }
        // A rival that cannot fit the budget must not fail the request.
        voters.retain(|voter| voter.tool == candidates[0].tool || self.menu([voter.tool]).is_ok());
        voters
    }

    fn ballot(&mut self, messages: &[Message], candidate: Candidate) -> Result<Ballot, RouteError> {
        // In a conversation, earlier turns predict the words far more than the tool does.
        let opens = messages.iter().filter(|message| message.role != Role::System).count() == 1;
        let (leaning, likelihood) = self.appraise(messages, candidate.tool, opens)?;
        let vote = candidate.score + FIT_WEIGHT * self.judge.fit(&leaning) + LIKELIHOOD_WEIGHT * likelihood;
        Ok(Ballot { candidate, leaning, vote })
    }

    /// Judges `tool` and decodes its call in the same pass. Returns the model's leaning if it did not suit.
    fn call_if_suited(
        &mut self,
        messages: &[Message],
        tool: usize,
        standing: Standing,
    ) -> Result<Option<Appraisal>, RouteError> {
        let (judge, threshold) = (self.judge, self.options.min_confidence.of(self.catalog(), tool));
        let required = self.options.tool_choice != ToolChoice::Auto;
        let suits = |leaning: &Appraisal| required || judge.accepts(leaning, standing, threshold);
        let leaning = self.reply_to_menu(self.alone(messages, tool, Gate::If(&suits))?)?;
        let Some(leaning) = leaning else { return Ok(None) };
        if !self.accepts(&leaning, standing) {
            return Ok(Some(leaning));
        }
        if self.withholds(tool, &leaning, standing) {
            self.record_offer(messages, tool)?;
        } else {
            self.note_confidence(&leaning, standing);
        }
        Ok(None)
    }

    /// Goes on after a tool's result: with the next tool if the model wants one, else with an answer.
    fn next_step(&mut self, messages: &[Message], ranking: &Ranking) -> Result<Outcome, RouteError> {
        let called: Vec<usize> = self.answered().map(|(tool, _)| tool).collect();
        // The prompt of the last call is the one that is still in the context.
        let last = called[0];
        let open_clause = ranking.clauses.iter().find(|clause| !clause.is_served);
        let (stay, _) = self.appraise(messages, last, false)?;
        let mut best = (last, stay.margin);
        if open_clause.is_some() || stay.margin > DONE_MARGIN {
            let mut others = open_clause.map_or(&ranking.candidates, |clause| &clause.candidates).clone();
            others.retain(|candidate| candidate.tool != last);
            let mut ballots = Vec::new();
            for &candidate in within(&others, &CLOSE) {
                ballots.push(self.ballot(messages, candidate)?);
            }
            ballots.retain(|ballot| ballot.leaning.margin >= 0.0);
            if let Some(next) = ballots.iter().max_by(|a, b| a.vote.total_cmp(&b.vote))
                && (open_clause.is_some() || next.leaning.margin > best.1)
            {
                best = (next.candidate.tool, next.leaning.margin);
            }
        }
        self.reply(self.step(messages, self.menu([best.0])?))?;
        self.withhold_doubtful_calls(messages)?;
        Ok(Outcome::Answered)
    }

    /// Answers in text. Shown a tool that it may not call, a small model makes up the tool's result.
    pub(super) fn decline(&mut self, messages: &[Message], nearest: usize) -> Result<(), RouteError> {
        self.record_offer(messages, nearest)?;
        let mut messages = messages.to_vec();
        let after_system = messages.iter().take_while(|message| message.role == Role::System).count();
        messages.insert(after_system, Message::new(Role::System, BE_BRIEF));
        self.reply_to_menu(self.step(&messages, Menu::default()))?;
        Ok(())
    }

    fn alone<'m>(
        &self,
        messages: &'m [Message],
        tool: usize,
        gate: Gate<'m>,
    ) -> Result<Step<'m>, RouteError> {
        Ok(Step { gate: Some(gate), ..self.step(messages, self.menu([tool])?) })
    }

    fn accepts(&self, leaning: &Appraisal, standing: Standing) -> bool {
        self.options.tool_choice != ToolChoice::Auto || self.judge.accepts(leaning, standing, 0.0)
    }

    /// Whether the user's threshold stops this call. If so, the reply and the record say it.
    fn withholds(&mut self, tool: usize, leaning: &Appraisal, standing: Standing) -> bool {
        let threshold = self.options.min_confidence.of(self.catalog(), tool);
        let is_low =
            |confidence: &f32| *confidence < threshold && self.options.tool_choice == ToolChoice::Auto;
        let Some(confidence) = self.judge.confidence(leaning, standing).filter(is_low) else { return false };
        let name = self.catalog().label(tool);
        let warning = format!(
            "a call of `{name}` was below the confidence threshold: {confidence:.3} against {threshold}"
        );
        self.answer.record.warnings.push(warning);
        self.say(UNSURE);
        true
    }

    /// Of several calls, the record keeps the confidence of the most doubtful.
    fn note_confidence(&mut self, leaning: &Appraisal, standing: Standing) {
        let noted = &mut self.answer.record.confidence;
        *noted = self.judge.confidence(leaning, standing).map(|new| noted.map_or(new, |old| old.min(new)));
    }
}

fn standing(candidates: &[Candidate], place: usize) -> Standing {
    let (score, rival) = (candidates[place].score, candidates.get(usize::from(place == 0)));
    Standing { score, lead: score - rival.map_or(0.0, |rival| rival.score) }
}

fn within<'a>(candidates: &'a [Candidate], reach: &Reach) -> &'a [Candidate] {
    let is_close = |candidate: &&Candidate| candidates[0].score - candidate.score < reach.gap;
    &candidates[..candidates.iter().take(reach.tools).take_while(is_close).count()]
}
