//! The model appraises tools one at a time, and a weighted vote picks among them.
//!
//! Where retrieval is sure, one prompt both judges its tool and decodes the call. Otherwise each close
//! candidate is appraised, and the best one answers. `docs/routing.md` has the steps.

use super::judge::Retrieved;
use super::listed;
use super::session::Session;
use crate::chat::Conversation;
use crate::llm::{Appraisal, Gate, Lane};
use crate::retrieval::Candidate;
use crate::router::{ProposedCall, Ranked, RouteError, Strategy};

/// Who takes part in a vote: this many candidates at most, this close to retrieval's best score.
#[derive(Clone, Copy)]
struct Reach {
    tools: usize,
    gap: f32,
}

const CLOSE: Reach = Reach { tools: 4, gap: 0.1 };
/// Where prefill is this many times faster than decoding, as on a GPU, an appraisal costs about what one
/// decoded token does, and more candidates get one.
const CHEAP_APPRAISAL_SPEEDUP: f32 = 15.0;
const CLOSE_IF_CHEAP: Reach = Reach { tools: 6, gap: 0.15 };
/// The second chance, when no close candidate suits.
const WIDE: Reach = Reach { tools: 6, gap: 0.25 };
/// Below this fit the request is not about tools at all, so there is no second chance.
const HOPELESS_FIT: f32 = -2.5;
/// What the judge's log-odds, and the log-probability of the request's words, add to retrieval's score.
const FIT_WEIGHT: f32 = 0.1;
const LIKELIHOOD_WEIGHT: f32 = 0.03;
/// A leader with this fit is beaten only by a tool that is this like it, so the others are not appraised.
const CLEAR_FIT: f32 = 0.5;
const RIVAL_SIMILARITY: f32 = 0.5;
/// After a result, a model whose margin for a call is below this has nothing more to do.
const DONE_MARGIN: f32 = -4.0;

type Calls = Vec<ProposedCall>;

/// One appraised candidate.
struct Vote {
    candidate: Candidate,
    appraisal: Appraisal,
    total: f32,
}

/// The calls for one request, or else the nearest tool, which did not suit.
type Served = Result<Calls, usize>;

/// Appraises at most `limit` of the ranked tools for each thing that the request asks.
pub fn propose(session: &mut Session, limit: usize) -> Result<Calls, RouteError> {
    let task = session.task;
    if let Some(last) = task.tools_called().next_back() {
        return next_step(session, last, limit);
    }
    let splits = task.options.strategy == Strategy::Auto && task.options.parallel_calls;
    let (parts, mut calls, mut missed) =
        (if splits { &task.ranking.parts[..] } else { &[] }, Calls::new(), 0);
    for part in parts {
        match serve(session, &task.conversation.with_request(&part.text), &part.ranked, limit)? {
            Ok(made) => calls
                .extend(made.into_iter().map(|call| ProposedCall { part: Some(part.text.clone()), ..call })),
            Err(_) => missed += 1,
        }
    }
    if missed == parts.len() {
        match serve(session, task.conversation, &task.ranking.whole, limit)? {
            Ok(made) => calls = made,
            Err(nearest) => session.note_offered(nearest)?,
        }
    } else if missed > 0 {
        session.proposal.is_incomplete = true;
        session.warn(format!("no tool suited {missed} of the request's {} parts", parts.len()));
    }
    if task.options.strategy == Strategy::Routed {
        task.toolbox.always().iter().try_for_each(|&tool| session.note_offered(tool))?;
    }
    Ok(calls)
}

fn serve(
    session: &mut Session,
    conversation: &Conversation,
    ranked: &Ranked,
    limit: usize,
) -> Result<Served, RouteError> {
    let (judge, options, best) = (session.judge, session.task.options, ranked.candidates[0]);
    let is_cheap = options.prefill_speedup.is_some_and(|speedup| speedup >= CHEAP_APPRAISAL_SPEEDUP);
    let close = if is_cheap { CLOSE_IF_CHEAP } else { CLOSE };
    let close_voters = voters(session, ranked, close, limit);
    // A close rival that an option keeps out of the vote might have tied, so the winner then has no lead.
    let is_out = |rival: &Candidate| close_voters.iter().all(|voter| voter.tool != rival.tool);
    let has_unheard_rival = within(&ranked.candidates, close).iter().any(is_out)
        || ranked.best_denied.is_some_and(|denied| best.score - denied < close.gap);
    let max_lead = if has_unheard_rival && options.strategy == Strategy::Auto { 0.0 } else { f32::MAX };
    let alone = Retrieved { score: best.score, lead: ranked.lead(&best).min(max_lead) };
    let suits =
        |appraisal: &Appraisal, retrieved| options.demands_a_call() || judge.accepts(appraisal, retrieved);
    let call = |session: &mut Session, tool, gate| {
        session.decode(conversation, &session.task.alone(tool)?, Lane::Short, Some(gate))
    };
    let with_confidence = |calls: Calls, appraisal: &Appraisal, retrieved| {
        let confidence = judge.confidence(appraisal, retrieved);
        Ok(Ok(calls.into_iter().map(|call| ProposedCall { confidence, ..call }).collect()))
    };

    let gate = |appraisal: &Appraisal| suits(appraisal, alone);
    if close_voters.len() == 1 {
        let decoded = call(session, best.tool, Gate::If(&gate))?;
        let Some(appraisal) = decoded.appraisal else { return Ok(Ok(decoded.calls)) };
        if suits(&appraisal, alone) {
            return with_confidence(decoded.calls, &appraisal, alone);
        }
        if judge.fit(&appraisal) < HOPELESS_FIT {
            return Ok(Err(best.tool));
        }
    }
    let mut votes: Vec<Vote> = Vec::new();
    for voters in [close_voters, voters(session, ranked, WIDE, limit)] {
        if voters.len() == 1 || voters.len() == votes.len() {
            continue;
        }
        for candidate in voters {
            let is_new = votes.iter().all(|vote| vote.candidate.tool != candidate.tool);
            if is_new && votes.first().is_none_or(|leader| may_beat(session, leader, candidate.tool)) {
                votes.push(vote(session, conversation, candidate)?);
            }
        }
        votes.sort_by(|a, b| b.total.total_cmp(&a.total));
        let Vote { candidate, appraisal, total } = &votes[0];
        // Beating only the tools of `--always` says nothing about the rivals that retrieval found.
        let met_a_rival = votes[1..].iter().any(|vote| ranked.candidates.contains(&vote.candidate));
        let lead = votes.get(1).map_or(f32::MAX, |next| total - next.total);
        let retrieved = Retrieved {
            score: candidate.score,
            lead: lead.min(if met_a_rival { max_lead } else { alone.lead }),
        };
        if suits(appraisal, retrieved) {
            return with_confidence(call(session, candidate.tool, Gate::Open)?.calls, appraisal, retrieved);
        }
        if judge.fit(appraisal) < HOPELESS_FIT {
            break;
        }
    }
    Ok(Err(votes.first().map_or(best.tool, |vote| vote.candidate.tool)))
}

fn may_beat(session: &Session, leader: &Vote, tool: usize) -> bool {
    let (judge, toolbox) = (session.judge, session.task.toolbox);
    !judge.is_calibrated()
        || judge.fit(&leader.appraisal) < CLEAR_FIT
        || toolbox.always().contains(&tool)
        || toolbox.similarity(leader.candidate.tool, tool) > RIVAL_SIMILARITY
}

/// The candidates within `reach`, and the tools of `--always` as if they were only just close.
fn voters(session: &Session, ranked: &Ranked, reach: Reach, limit: usize) -> Vec<Candidate> {
    let best = ranked.candidates[0];
    let mut voters = within(&ranked.candidates, Reach { tools: reach.tools.min(limit), ..reach }).to_vec();
    for &tool in session.task.toolbox.always() {
        if voters.iter().all(|voter| voter.tool != tool) {
            voters.push(Candidate { tool, score: best.score - CLOSE.gap, dense: 0.0, lexical: 0.0 });
        }
    }
    // A rival that cannot fit the budget must not fail the request.
    voters.retain(|voter| voter.tool == best.tool || session.task.alone(voter.tool).is_ok());
    voters
}

fn vote(
    session: &mut Session,
    conversation: &Conversation,
    candidate: Candidate,
) -> Result<Vote, RouteError> {
    // In a conversation, earlier turns predict the words far more than the tool does.
    let opens = conversation.len() == conversation.system().len() + 1;
    let (appraisal, likelihood) = session.appraise(conversation, candidate.tool, opens)?;
    let total = candidate.score + FIT_WEIGHT * session.judge.fit(&appraisal) + LIKELIHOOD_WEIGHT * likelihood;
    Ok(Vote { candidate, appraisal, total })
}

/// Goes on after a tool's result: with the next tool if the model wants one, else with an answer.
fn next_step(session: &mut Session, last: usize, limit: usize) -> Result<Calls, RouteError> {
    let (task, ranking) = (session.task, session.task.ranking);
    let mut next = ranking.whole.candidates[0].tool;
    if task.options.strategy == Strategy::Auto {
        let open_part = ranking.parts.iter().find(|part| !part.is_served);
        let (stay, _) = session.appraise(task.conversation, last, false)?;
        let mut others = open_part.map_or(&ranking.whole, |part| &part.ranked).candidates.clone();
        others.truncate(if open_part.is_some() || stay.margin > DONE_MARGIN { limit } else { 0 });
        others.retain(|candidate| candidate.tool != last);
        let votes = within(&others, CLOSE).iter().map(|&other| vote(session, task.conversation, other));
        let wanted =
            votes.collect::<Result<Vec<_>, _>>()?.into_iter().filter(|vote| vote.appraisal.margin >= 0.0);
        let best = wanted.max_by(|a, b| a.total.total_cmp(&b.total));
        let best = best.filter(|best| open_part.is_some() || best.appraisal.margin > stay.margin);
        next = best.map_or(last, |best| best.candidate.tool);
    }
    listed::propose(session, &task.alone(next)?, Lane::Short)
}

fn within(candidates: &[Candidate], reach: Reach) -> &[Candidate] {
    let is_close = |candidate: &&Candidate| candidates[0].score - candidate.score < reach.gap;
    &candidates[..candidates.iter().take(reach.tools).take_while(is_close).count()]
}
