//! The model picks from a list of tools in one prompt.
//!
//! A pick has no confidence of its own. Where one is needed, the picked tool is appraised alone afterwards.

use super::judge::{Retrieved, least_confidence};
use super::session::Session;
use crate::llm::{Gate, Lane};
use crate::router::{Menu, ProposedCall, RouteError, Strategy};

/// A menu is shortened to leave this much of the context for the reply.
const REPLY_ROOM_TOKENS: usize = 64;
/// Under `auto`, a pick is taken for small talk unless its tool has this score from retrieval, or else this
/// confidence. Both are low, because retrieval alone would miss a paraphrase that the model has understood.
const ON_TOPIC_SCORE: f32 = 0.4;
const ON_TOPIC_CONFIDENCE: f32 = 0.1;

pub fn propose(session: &mut Session, menu: &Menu, lane: Lane) -> Result<Vec<ProposedCall>, RouteError> {
    let (task, options) = (session.task, session.task.options);
    let fitted = if lane == Lane::Short { Some(fit_to_context(session, menu)?) } else { None };
    refuse_huge(session, menu, lane)?;
    let gate = if options.demands_a_call() { Gate::Open } else { Gate::Model };
    let mut calls =
        session.decode(task.conversation, fitted.as_ref().unwrap_or(menu), lane, Some(gate))?.calls;
    if options.demands_a_call() || !session.judge.is_calibrated() {
        return Ok(calls);
    }
    let may_be_small_talk =
        options.strategy == Strategy::Auto && task.conversation.new_request().is_some() && calls.len() == 1;
    for call in &mut calls {
        let Some(tool) = task.catalog().find(&call.name, None) else { continue };
        let retrieved = Retrieved::of(&task.ranking.whole, tool);
        let is_suspect = may_be_small_talk && retrieved.score < ON_TOPIC_SCORE;
        if is_suspect || options.min_confidence.of(task.catalog(), tool) > 0.0 {
            let (appraisal, _) = session.appraise(task.conversation, tool, false)?;
            call.confidence = session.judge.confidence(&appraisal, retrieved);
        }
        let least = least_confidence(retrieved, ON_TOPIC_CONFIDENCE);
        if is_suspect && call.confidence.is_some_and(|confidence| confidence < least) {
            return Ok(Vec::new());
        }
    }
    Ok(calls)
}

/// Drops the worst tools until the prompt fits the context. Those of `--always` go last.
fn fit_to_context(session: &Session, menu: &Menu) -> Result<Menu, RouteError> {
    let (mut menu, always) = (menu.clone(), session.task.toolbox.always());
    let room = session.engine.context_tokens(Lane::Short).saturating_sub(REPLY_ROOM_TOKENS);
    while menu.entries.len() > 1 {
        let mut excess = session.prompt(session.task.conversation, &menu)?.token_count().saturating_sub(room);
        if excess == 0 {
            break;
        }
        while excess > 0 && menu.entries.len() > 1 {
            let worst = menu.entries.iter().rposition(|entry| !always.contains(&entry.tool));
            let dropped = menu.entries.remove(worst.unwrap_or(menu.entries.len() - 1));
            excess = excess.saturating_sub(dropped.tokens);
            menu.warnings.push(format!("tool `{}` was left out to fit the context", dropped.definition.name));
        }
    }
    Ok(menu)
}

/// A full list far beyond the context is refused from its count, without being rendered.
pub fn refuse_huge(session: &Session, menu: &Menu, lane: Lane) -> Result<(), RouteError> {
    let context_tokens = session.engine.context_tokens(lane);
    if lane == Lane::Short || menu.tokens() <= 2 * context_tokens {
        return Ok(());
    }
    let one = Menu { entries: menu.entries[..1].into(), warnings: Vec::new() };
    let frame = session.prompt(session.task.conversation, &one)?.token_count() - one.tokens();
    Err(RouteError::DoesNotFit { prompt_tokens: frame + menu.tokens(), context_tokens })
}
