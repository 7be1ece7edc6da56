//! Answers one of the owner's fixed phrases with its call. That takes no index and no model.

use std::time::Instant;

use super::admit::{Rules, admit};
use super::caller::{Profile, Proposal, ProposedCall};
use super::error::RouteError;
use super::menu::{Menu, MenuEntry, Offer};
use super::record::{Prefix, Record};
use super::request::{Answer, Request, ToolChoice};
use super::scope::Denied;
use super::shorten::Detail;
use crate::catalog::Catalog;
use crate::machine::measure::millis;
use crate::policy::Values;

/// What the record names as the strategy.
pub const PHRASE_STRATEGY: &str = "phrase";

/// The answer, if the user has just said a phrase whose call `catalog` and `tool_choice` allow.
pub fn phrase_answer(
    catalog: &Catalog,
    request: &Request,
    caller: &Profile,
) -> Result<Option<Answer>, RouteError> {
    let (started, Request { conversation, options }) = (Instant::now(), request);
    let is_allowed = |tool: usize| match &options.tool_choice {
        ToolChoice::None => false,
        ToolChoice::Named(name) => catalog.find(name, None) == Some(tool),
        ToolChoice::Auto | ToolChoice::Required => true,
    };
    // Where a client's own tool of that name takes other arguments, the model fills them in.
    let mut calls = request.phrases().filter_map(|phrase| phrase.call_in(catalog).ok().flatten());
    let Some((tool, arguments)) = calls.find(|(tool, _)| is_allowed(*tool)) else { return Ok(None) };
    let name = catalog.label(tool);
    let entry = MenuEntry { tool, definition: Detail::WHOLE.define(&catalog.tools()[tool], name), tokens: 0 };
    let offer = Some(&Offer::Named(Menu { entries: vec![entry], warnings: Vec::new() }));
    let calls = vec![ProposedCall { name: name.into(), arguments, ..ProposedCall::default() }];
    let (denied, values) = (Denied::Nothing, &Values::default());
    let rules = Rules { catalog, conversation, options, offer, denied, values, is_verb: &|_| false };
    let admitted = admit(&Proposal { calls, ..Proposal::default() }, &rules)?;
    let cost = Record { strategy: PHRASE_STRATEGY.into(), prefix: Prefix::Warm, ..Record::default() };
    let mut record = admitted.record(cost, caller, catalog);
    record.latency_ms.total = millis(started.elapsed());
    Ok(Some(Answer { calls: admitted.calls, text: String::new(), record, reading: None }))
}
