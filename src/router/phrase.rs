//! Answers one of the owner's fixed phrases with its call. That takes no index and no model.

use std::time::Instant;

use super::admit::{Rules, admit};
use super::caller::{Profile, Proposal};
use super::error::RouteError;
use super::menu::Offer;
use super::request::{Answer, Request, ToolChoice};
use super::scope::Denied;
use crate::catalog::Catalog;
use crate::machine::measure::millis;
use crate::policy::{Values, Wording};

/// What the record names as the strategy.
pub const PHRASE_STRATEGY: &str = "phrase";

/// The call of the phrase that the user has just said, if `catalog` and `tool_choice` allow it.
pub(super) fn proposal(catalog: &Catalog, request: &Request) -> Option<Proposal> {
    let is_allowed = |tool: usize| match &request.options.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => catalog.find(name, None) == Some(tool),
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    // Where a client's own tool of that name takes other arguments, the model fills them in.
    let mut calls = request.phrases().filter_map(|phrase| phrase.call_in(catalog).ok().flatten());
    let (tool, arguments) = calls.find(|(tool, _)| is_allowed(*tool))?;
    Some(Proposal::given([(catalog.label(tool).into(), arguments)]))
}

/// The answer to a phrase. One whose call needs confirming gets none here, and takes the usual road.
pub fn phrase_answer(
    catalog: &Catalog,
    request: &Request,
    caller: &Profile,
) -> Result<Option<Answer>, RouteError> {
    let (started, Request { conversation, options }) = (Instant::now(), request);
    let Some(proposal) = proposal(catalog, request) else { return Ok(None) };
    let (offer, values, wording) = (Some(&Offer::GIVEN), &Values::default(), &Wording::default());
    let (always, denied) = (&[], Denied::Nothing);
    let rules =
        Rules { catalog, always, conversation, options, offer, denied, values, is_verb: &|_| false, wording };
    let admitted = admit(&proposal, &rules)?;
    if admitted.calls.is_empty() {
        return Ok(None);
    }
    // Like any other words, a phrase drops the calls that waited for a yes.
    options.pending.take(conversation, started);
    let mut record = admitted.record(proposal.record, caller, catalog);
    record.strategy = PHRASE_STRATEGY.into();
    record.latency_ms.total = millis(started.elapsed());
    Ok(Some(Answer { calls: admitted.calls, text: String::new(), record, reading: None }))
}
