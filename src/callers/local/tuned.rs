//! A model with a routing adapter appraises tools one at a time, and writes the winner's call.
//!
//! After each call it says whether another follows. The next round sees the calls so far, so a request is
//! never split, and its steps keep their order.

use std::borrow::Cow;

use serde_json::Value;

use super::choice::{Candidates, Choice, Entrant, Step};
use super::rewrite;
use super::session::{MAX_CALLS, Session, recent_words};
use crate::catalog::requires;
use crate::chat::{Call, Conversation, Message, Role};
use crate::llm::{Gate, Lane, MAX_BLOCK_TOKENS, TunedAppraisal, TunedCall, TunedOutput, TunedPrompt};
use crate::models::Calibration;
use crate::router::{Menu, ProposedCall, RouteError, Strategy, ValueProbabilities, is_unfounded};

/// What a block holds besides its tool, at most.
const BLOCK_FRAME_TOKENS: usize = 16;
/// Each appraisal reads the request and its results again. Once two tools have been appraised and have read
/// this much, no more are.
const MAX_TOKENS_READ: usize = 768;

/// With these log-odds that another call follows, a request for which none is found is not served in part.
const SURE_OF_A_STEP: f32 = 2.0;

type Calls = Vec<ProposedCall>;

/// Proposes the calls for a request. It may call the ranking's first `limit` tools, and those of `--always`.
pub fn propose(session: &mut Session, weights: &Calibration, limit: usize) -> Result<Calls, RouteError> {
    let (task, mut calls) = (session.task, Calls::new());
    // The log-odds, after the last call, that another follows.
    let mut another_follows = f32::NEG_INFINITY;
    loop {
        let conversation = with_calls(task.conversation, &calls);
        let candidates = candidates(session, &calls, limit);
        let mut choice = choose(session, weights, &conversation, &candidates, None)?;
        let may_rewrite = task.options.rewrites && limit == usize::MAX && calls.is_empty();
        if let Some(declined) =
            choice.filter(|choice| !choice.is_called && may_rewrite && conversation.new_request().is_some())
        {
            let (_, prompt) = prompt(session, &conversation, declined.tool)?;
            let others = candidates.found_later(&rewrite::search(session, &prompt)?);
            choice = choose(session, weights, &conversation, &others, None)?
                .filter(|found| found.is_called)
                .or(choice);
        }
        let must_call = task.options.demands_a_call() && calls.is_empty();
        let Some(choice) = choice.filter(|choice| choice.is_called || must_call) else {
            if calls.is_empty() {
                session.proposal.no_call_confidence = choice.map(|choice| choice.no_call_confidence);
                session.note_offered(choice.map_or(task.ranking.whole.candidates[0].tool, |c| c.tool))?;
            } else {
                session.proposal.is_incomplete = another_follows > SURE_OF_A_STEP;
                session.warn("the request seems to have a further step, which no tool suited".into());
            }
            break;
        };
        let Some((call, follows)) = decode_choice(session, &conversation, choice)? else { break };
        another_follows = follows;
        // A small model may ask again for a result that it already has. Within one reply a repeat is meant,
        // and so it is for a client that takes one call at a time, unless it follows at once.
        let skipped = if task.options.parallel_calls { usize::MAX } else { 1 };
        let has_steps_left = task.ranking.steps.len() > task.conversation.calls_made().count();
        let mut made =
            task.conversation.calls_made().rev().take(if has_steps_left { skipped } else { usize::MAX });
        if !must_call && made.any(|made| repeats(&call, made)) {
            break;
        }
        calls.push(call);
        if another_follows <= 0.0 || !task.options.parallel_calls {
            break;
        }
        if calls.len() == MAX_CALLS {
            session.proposal.is_incomplete = true;
            session
                .warn(format!("a reply holds at most {MAX_CALLS} calls, and the request seems to need more"));
            break;
        }
    }
    if task.options.strategy == Strategy::Routed {
        task.toolbox.always().iter().try_for_each(|&tool| session.note_offered(tool))?;
    }
    Ok(calls)
}

/// A `null` matches any value, since `admit` may have put a default in its place.
fn repeats(call: &ProposedCall, made: &Call) -> bool {
    let (Some(new), Some(old)) = (call.arguments.as_object(), made.arguments.as_object()) else {
        return false;
    };
    let agrees = |(key, value): (&String, &Value)| value.is_null() || old.get(key) == Some(value);
    call.name == made.name && new.len() == old.len() && new.iter().all(agrees)
}

/// The call of a tool that was named for the request.
pub fn call(session: &mut Session, tool: usize) -> Result<Calls, RouteError> {
    Ok(decode_call(session, session.task.conversation, tool)?.into_iter().map(|(call, _)| call).collect())
}

/// Gives a confidence to each call that was picked from a list and has a threshold to meet, unless a judge did.
pub fn add_confidences(
    session: &mut Session,
    weights: &Calibration,
    calls: &mut Calls,
) -> Result<(), RouteError> {
    let (catalog, options) = (session.task.catalog(), session.task.options);
    for at in 0..calls.len() {
        let has_threshold =
            |&tool: &usize| !options.demands_a_call() && options.min_confidence.of(catalog, tool) > 0.0;
        if let Some(tool) = catalog.find(&calls[at].name, None).filter(has_threshold)
            && calls[at].confidence.is_none()
        {
            calls[at].confidence = confidence(session, weights, &calls[..at], tool)?;
        }
    }
    Ok(())
}

/// The confidence that `tool` follows the calls `before`.
fn confidence(
    session: &mut Session,
    weights: &Calibration,
    before: &[ProposedCall],
    tool: usize,
) -> Result<Option<f32>, RouteError> {
    let (ranked, mut candidates) =
        (&session.task.ranking.whole.candidates, candidates(session, before, usize::MAX));
    let score =
        ranked.iter().find(|found| found.tool == tool).or(ranked.last()).map_or(0.0, |found| found.score);
    candidates.entrants.retain(|entrant| entrant.tool != Some(tool));
    candidates
        .entrants
        .insert(0, Entrant { tool: Some(tool), gap: ranked[0].score - score, is_always_tried: true });
    let conversation = with_calls(session.task.conversation, before);
    Ok(choose(session, weights, &conversation, &candidates, Some(tool))?.map(|choice| choice.confidence))
}

/// Caches the block of `tool` and the system prompt, and returns the block's tokens.
pub fn warm(session: &mut Session, tool: usize) -> Result<usize, RouteError> {
    let (task, menu) = (session.task, menu(session, tool)?);
    let (definition, persistent) = (&menu.entries[0].definition, task.toolbox.is_persistent());
    Ok(session.engine.warm_tuned(definition, task.conversation.system(), persistent, &mut session.run)?)
}

fn candidates(session: &Session, so_far: &[ProposedCall], limit: usize) -> Candidates {
    let task = session.task;
    let proposed = so_far.iter().filter_map(|call| task.catalog().find(&call.name, None));
    let step = match so_far {
        [] if task.conversation.calls_made().next().is_none() => Step::First,
        [] => Step::AfterResults,
        _ => Step::Further,
    };
    let called: Vec<_> = task.tools_called().chain(proposed).collect();
    let mut candidates = Candidates::new(task.ranking, step, limit, task.toolbox.always(), &called);
    if step == Step::First
        && limit == usize::MAX
        && let Some(stop) = task.catalog().tools().iter().position(|tool| tool.stops_in_an_emergency())
    {
        candidates.add_last_resort(stop);
    }
    candidates
}

fn choose(
    session: &mut Session,
    weights: &Calibration,
    conversation: &Conversation,
    candidates: &Candidates,
    picked: Option<usize>,
) -> Result<Option<Choice>, RouteError> {
    let (mut appraised, mut tokens_read) = (0, 0);
    candidates.choose(weights, picked, |tool| {
        let is_always_tried = session.task.toolbox.always().contains(&tool);
        let (menu, prompt) = match prompt(session, conversation, tool) {
            _ if appraised >= 2 && tokens_read > MAX_TOKENS_READ && !is_always_tried => return Ok(None),
            // Only the best-ranked tool fails the request if it cannot fit the budget.
            Err(RouteError::BadRequest(_)) if tool != session.task.ranking.whole.candidates[0].tool => {
                return Ok(None);
            }
            other => other?,
        };
        session.note_considered(&menu);
        // A call that rides along in its appraisal saves a pass if it wins, and wastes its tokens if not.
        let most_ahead = match appraised {
            _ if picked.is_some() => None,
            0 => candidates.worth_riding(weights),
            _ => Some(1),
        };
        let form = most_ahead.map(|_| CallForm::new(session, conversation, tool));
        let ahead = form.as_ref().map(CallForm::call);
        (appraised, tokens_read) = (appraised + 1, tokens_read + prompt.live_tokens());
        let appraisal =
            session.engine.appraise_tuned(&prompt, ahead.as_ref().zip(most_ahead), &mut session.run)?;
        let (name, TunedAppraisal { call, need }) = (&menu.entries[0].definition.name, appraisal);
        tracing::debug!("the appraisal of {name} is {call:.2} and that of any other {need:.2?}");
        Ok(Some(appraisal))
    })
}

/// The winner's call, or the runner-up's if only that neither lacks a value nor makes one up.
fn decode_choice(
    session: &mut Session,
    conversation: &Conversation,
    choice: Choice,
) -> Result<Option<(ProposedCall, f32)>, RouteError> {
    let tools = session.task.catalog().tools();
    let mut decode = |(tool, confidence)| {
        let rated = |(call, follows)| (ProposedCall { confidence: Some(confidence), ..call }, follows);
        decode_call(session, conversation, tool).map(|decoded| decoded.map(rated))
    };
    let winner = decode((choice.tool, choice.confidence))?;
    let is_doubtful = |(call, _): &_| is_unfounded(call, &tools[choice.tool], conversation);
    let Some(second) = choice.runner_up.filter(|_| winner.as_ref().is_some_and(is_doubtful)) else {
        return Ok(winner);
    };
    Ok(decode(second)?.filter(|(call, _)| !is_unfounded(call, &tools[second.0], conversation)).or(winner))
}

/// The call of `tool`, and the log-odds that another follows it. `None` if it was cut off at the token limit.
fn decode_call(
    session: &mut Session,
    conversation: &Conversation,
    tool: usize,
) -> Result<Option<(ProposedCall, f32)>, RouteError> {
    let ((menu, prompt), form) =
        (prompt(session, conversation, tool)?, CallForm::new(session, conversation, tool));
    let TunedOutput { arguments, another_follows, mut odds } =
        session.engine.call_tuned(&prompt, &form.call(), &mut session.run)?;
    session.note_menu(&menu)?;
    let Some(mut arguments) = arguments else {
        session.proposal.note_cut_off(true);
        return Ok(None);
    };
    session.note_loosened(tool);
    if let Some(members) = arguments.as_object_mut() {
        members.retain(|key, value| !(is_blank(value) && form.omissible.contains(&key.as_str())));
    }
    odds.retain(|key, _| form.unlisted.contains(&key.as_str()));
    let (name, odds) = (form.name.into(), ValueProbabilities::Tuned(odds));
    let call = ProposedCall { name, arguments, odds, ..ProposedCall::default() };
    if !draws_on_earlier_turns(&call, &form.schema, conversation) {
        return Ok(Some((call, another_follows)));
    }
    // The adapter misreads values from earlier turns far more often than the stock weights do.
    let again = session.decode(conversation, &session.task.alone(tool)?, Lane::Short, Some(Gate::Open))?;
    Ok(again.calls.into_iter().next().map(|call| (call, another_follows)))
}

fn is_blank(value: &Value) -> bool {
    value.is_null()
        || value.as_object().is_some_and(|members| !members.is_empty() && members.values().all(is_blank))
}

/// Whether this first call of a reply, in a later turn, lacks a value or has free text that the request does not hold.
fn draws_on_earlier_turns(call: &ProposedCall, schema: &Value, conversation: &Conversation) -> bool {
    if conversation.is_opening() || conversation.last().is_some_and(|last| last.role == Role::Assistant) {
        return false;
    }
    let request = conversation.request().unwrap_or_default().to_lowercase();
    call.arguments.as_object().into_iter().flatten().any(|(key, value)| match value {
        Value::String(text) => {
            schema["properties"][key].get("enum").is_none() && !request.contains(&text.to_lowercase())
        }
        other => other.is_null(),
    })
}

/// The menu that holds only `tool`, shortened to fit both the budget and a block.
fn menu(session: &Session, tool: usize) -> Result<Menu, RouteError> {
    let task = session.task;
    task.planner.menu(task.catalog(), [tool], task.budget().min(MAX_BLOCK_TOKENS - BLOCK_FRAME_TOKENS))
}

pub fn prompt(
    session: &Session,
    conversation: &Conversation,
    tool: usize,
) -> Result<(Menu, TunedPrompt), RouteError> {
    let (menu, persistent) = (menu(session, tool)?, session.task.toolbox.is_persistent());
    let prompt =
        session.engine.prompter().tuned_prompt(conversation, &menu.entries[0].definition, persistent)?;
    Ok((menu, prompt))
}

fn with_calls<'a>(conversation: &'a Conversation, calls: &[ProposedCall]) -> Cow<'a, Conversation> {
    if calls.is_empty() {
        return Cow::Borrowed(conversation);
    }
    let call = |call: &ProposedCall| Call {
        name: call.name.clone(),
        server: None,
        arguments: call.arguments.clone(),
    };
    let reply = Message { calls: calls.iter().map(call).collect(), ..Message::new(Role::Assistant, "") };
    Cow::Owned(conversation.followed_by([reply]))
}

/// What the grammar and the guesses of one tool's call are made from.
struct CallForm<'a> {
    name: &'a str,
    schema: Cow<'a, Value>,
    /// The parameters that no value list has narrowed. For the others, their list decides what must be asked.
    unlisted: Vec<&'a str>,
    nullable: Vec<&'a str>,
    /// The optional ones among those. The model may start on one and then find that it has no value.
    omissible: Vec<&'a str>,
    words: String,
    max_tokens: usize,
}

impl<'a> CallForm<'a> {
    fn new(session: &Session<'a, '_>, conversation: &Conversation, tool: usize) -> Self {
        let (task, schema) = (session.task, session.bound_schema(conversation, tool));
        let own = &task.catalog().tools()[tool].grammar_schema().schema;
        let keys = own["properties"].as_object().into_iter().flatten().map(|(key, _)| key.as_str());
        let unlisted: Vec<_> =
            keys.filter(|&key| schema["properties"][key] == own["properties"][key]).collect();
        // Under these keywords, whether a parameter may be left out depends on the others.
        let is_plain = ["allOf", "anyOf", "oneOf", "minProperties"].iter().all(|&key| own.get(key).is_none());
        let refuses_null =
            |key: &str| own["properties"][key]["type"].as_str().is_some_and(|kind| kind != "null");
        let (mut nullable, mut omissible) = (Vec::new(), Vec::new());
        for &key in unlisted.iter().filter(|_| !task.options.demands_a_call()) {
            let may_omit = !requires(own, key) && is_plain && refuses_null(key);
            omissible.extend(may_omit.then_some(key));
            nullable.extend((may_omit || requires(own, key)).then_some(key));
        }
        Self {
            name: task.catalog().label(tool),
            nullable,
            omissible,
            unlisted,
            schema,
            words: recent_words(conversation),
            max_tokens: session.tokens_left(),
        }
    }

    fn call(&self) -> TunedCall<'_> {
        let Self { name, schema, nullable, words, max_tokens, .. } = self;
        TunedCall { name, schema, nullable, request: Some(words), max_tokens: *max_tokens }
    }
}
