//! The one road from a request to its answer: rank, scope, menu, propose, admit, record.
//!
//! Each stage takes the value of the one before it and returns its own. Every front end comes through
//! [`Router::answer`], so a benchmark measures what the daemon serves.

use std::sync::Arc;
use std::time::Instant;

use super::admit::{Admitted, Rules, admit};
use super::caller::{Caller, Profile, Proposal, TunedFor};
use super::error::RouteError;
use super::menu::Offer;
use super::offer;
use super::phrase::phrase_answer;
use super::planner::{Planner, most_tools};
use super::rank::{Ranked, Ranking, rank};
use super::record::Finish;
use super::request::{Answer, Control, Options, Request, Strategy, ToolChoice};
use super::scope::{Denied, allowed_part};
use super::task::Task;
use super::toolbox::Toolbox;
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::{Conversation, Message, Role};
use crate::llm::{Lane, Prefixes};
use crate::machine::measure::{Meter, cpu_time, millis};
use crate::retrieval::{Candidate, RankOptions};

/// A caller that takes tools one at a time never looks further down the ranking than this.
const MIN_RANKED: usize = 8;
/// For the reply when no tool suits. If it is told that it has no tool, a small model refuses even small talk.
const BE_BRIEF: &str = "Answer in one short sentence.";

/// A prefix that can be cached before any request needs it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Warm {
    FullList,
    Tool(usize),
    /// A tool as later turns meet it, for a caller that is tuned only for openings.
    ToolInConversation(usize),
}

/// A caller with what it needs to answer requests, one at a time.
pub struct Router {
    caller: Box<dyn Caller>,
    planner: Arc<Planner>,
    meter: Meter,
}

impl Router {
    pub fn new(caller: impl Caller + 'static, planner: Arc<Planner>, meter: Meter) -> Self {
        Self { caller: Box::new(caller), planner, meter }
    }

    /// Answers with calls that name offered tools and satisfy their schemas, or with text.
    pub fn answer(
        &mut self,
        toolbox: &Toolbox,
        request: &Request,
        mut control: Control,
    ) -> Result<Answer, RouteError> {
        if let Some(answer) = phrase_answer(toolbox.catalog(), request, self.profile())? {
            return Ok(answer);
        }
        self.profile().check(&request.options)?;
        // This is counted once for each catalog, so it is no cost of this request.
        self.planner.catalog_tokens(toolbox)?;
        let (started, cpu, span) = (Instant::now(), cpu_time(), self.meter.begin());
        let mut answer = self.route(toolbox, request, &mut control)?;
        let reading = span.end();
        answer.record.latency_ms.total = millis(started.elapsed());
        answer.record.cpu_ms = millis(cpu_time().saturating_sub(cpu));
        answer.record.energy = reading.provisional();
        Ok(Answer { reading: Some(reading), ..answer })
    }

    fn route(
        &mut self,
        toolbox: &Toolbox,
        Request { conversation, options }: &Request,
        control: &mut Control,
    ) -> Result<Answer, RouteError> {
        let (catalog, planner) = (toolbox.catalog(), self.planner.clone());
        let named = offer::named_tool(toolbox, conversation, options)?;
        let is_open = named.is_none() && options.tool_choice != ToolChoice::None && !catalog.is_empty();

        // Rank, and scope.
        let started = Instant::now();
        let ranking = if is_open { self.rank(toolbox, conversation, options)? } else { Ranking::default() };
        let retrieval = started.elapsed();
        let conversation = with_labels(conversation, catalog);
        let (conversation, ranking, denied) = match options.is_baseline() {
            true => (conversation, ranking, Denied::Nothing),
            false => allowed_part(conversation, ranking),
        };
        let task =
            Task { toolbox, planner: &planner, conversation: &conversation, options, ranking: &ranking };

        // Menu.
        let (offer, strategy) = match named {
            Some(tool) => (Some(Offer::Named(task.alone(tool)?)), Strategy::Routed),
            None if denied == Denied::All => (None, Strategy::Routed),
            None if is_open => offer::choose(&task, self.profile()).map(|(offer, ran)| (Some(offer), ran))?,
            None => (None, Strategy::Menu),
        };

        // Propose.
        let mut proposal = match &offer {
            Some(offer) => self.caller.propose(&task, offer, control)?,
            None if denied == Denied::All => Proposal::default(),
            None => self.caller.write(&task, control)?,
        };

        // Admit. If that leaves no reply, the model writes one, and it is checked in the same way.
        let (values, is_verb) = (toolbox.values(&conversation), |stem: &str| toolbox.index().is_verb(stem));
        let (conversation, offer) = (&conversation, offer.as_ref());
        let rules =
            Rules { catalog, conversation, options, offer, denied, values: &values, is_verb: &is_verb };
        let mut admitted = admit(&proposal, &rules).map_err(|error| self.blame(error))?;
        if let Some(conversation) = prompt_for_text(&proposal, &admitted, &task) {
            let written = self.caller.write(&Task { conversation: &conversation, ..task }, control)?;
            let rules = Rules { offer: None, denied: Denied::Nothing, ..rules };
            admit(&written, &rules).map_err(|error| self.blame(error))?;
            proposal.text = written.text;
            proposal.record.add(written.record);
        }
        let mut text = proposal.text.unwrap_or_default();
        for sentence in std::mem::take(&mut admitted.sentences) {
            if options.format.is_some() {
                admitted.warnings.push(sentence);
            } else {
                let sentence = if text.is_empty() { sentence } else { format!(" {sentence}") };
                control.send(&sentence);
                text += &sentence;
            }
        }

        // Record.
        let mut record = admitted.record(proposal.record, self.profile(), catalog);
        let tool_tokens = if record.menu.is_empty() { 0 } else { planner.catalog_tokens(toolbox)? };
        record.full_prompt_tokens = proposal.frame_tokens + tool_tokens;
        record.strategy = strategy.to_string();
        record.latency_ms.retrieval = millis(retrieval);
        Ok(Answer { calls: admitted.calls, text, record, reading: None })
    }

    fn rank(
        &self,
        toolbox: &Toolbox,
        conversation: &Conversation,
        options: &Options,
    ) -> anyhow::Result<Ranking> {
        if let Some(tools) = &options.oracle {
            let candidates =
                tools.iter().map(|&tool| Candidate { tool, score: 1.0, dense: 1.0, lexical: 1.0 });
            let whole = Ranked { candidates: candidates.collect(), best_denied: None };
            return Ok(Ranking { whole, parts: Vec::new() });
        }
        // `--top-k` limits what is offered, and never the ranking: a tool's rivals count against its confidence.
        let k = match options.strategy {
            Strategy::Full if !options.min_confidence.is_set() => return Ok(Ranking::default()),
            Strategy::Full => usize::MAX,
            _ if !toolbox.always().is_empty() => usize::MAX,
            _ => most_tools(options.budget.unwrap_or(self.planner.default_budget())).max(MIN_RANKED),
        };
        rank(toolbox, conversation, RankOptions { k: k.min(toolbox.catalog().len()), fusion: options.fusion })
    }

    /// A reply that cannot be used is the fault of the server that gave it, if there is one.
    fn blame(&self, error: RouteError) -> RouteError {
        match error {
            RouteError::InvalidReply(cause) if self.profile().is_remote => {
                RouteError::bad_gateway(format!("gave a reply that cannot be used: {cause}"))
            }
            other => other,
        }
    }

    /// The prefixes of single tools that requests will use, the most useful first.
    pub fn worth_warming(&self, toolbox: &Toolbox, options: &Options) -> anyhow::Result<Vec<Warm>> {
        // Every request meets the tools of `--always`, so they come first.
        let mut tools: Vec<_> = (0..toolbox.catalog().len()).collect();
        tools.sort_by_key(|tool| !toolbox.always().contains(tool));
        let is_listed =
            options.strategy == Strategy::Auto && offer::fits_whole(&self.planner, toolbox, options)?;
        let kinds: &[fn(usize) -> Warm] = match (self.profile().tuned_for, is_listed) {
            _ if matches!(options.strategy, Strategy::Menu | Strategy::Full) => &[],
            (TunedFor::Nothing, true) => &[],
            (TunedFor::Openings, false) => &[Warm::Tool, Warm::ToolInConversation],
            _ => &[Warm::Tool],
        };
        Ok(kinds.iter().flat_map(|kind| tools.iter().copied().map(kind)).collect())
    }

    /// Caches a prefix under the system prompt of `request`. Returns how many tokens of the cache its tools take.
    pub fn warm(
        &mut self,
        toolbox: &Toolbox,
        prefix: Warm,
        Request { conversation, options }: &Request,
        cancel: &Cancel,
    ) -> Result<usize, RouteError> {
        let _busy = self.meter.begin();
        let roles: &[Role] = match prefix {
            Warm::ToolInConversation(_) => &[Role::User, Role::Assistant, Role::User],
            _ => &[Role::User],
        };
        let turns = roles.iter().map(|&role| Message::new(role, ""));
        let (conversation, ranking) =
            (conversation.system().iter().cloned().chain(turns).collect(), Ranking::default());
        let task =
            Task { toolbox, planner: &self.planner, conversation: &conversation, options, ranking: &ranking };
        let offer = match prefix {
            Warm::Tool(tool) | Warm::ToolInConversation(tool) => Offer::Named(task.alone(tool)?),
            Warm::FullList => Offer::Full(self.planner.whole(toolbox.catalog())?),
        };
        self.caller.warm(&task, &offer, cancel)
    }

    /// Forgets the prefixes held in memory, so that the next request starts cold.
    pub fn forget_prefixes(&mut self) {
        for lane in [Lane::Short, Lane::Full] {
            self.caller.keep_prefixes(lane, &Prefixes::default());
        }
    }

    /// For a benchmark, which decides what stays cached between requests.
    pub fn caller(&mut self) -> &mut dyn Caller {
        &mut *self.caller
    }

    pub fn profile(&self) -> &Profile {
        self.caller.profile()
    }

    pub fn planner(&self) -> &Arc<Planner> {
        &self.planner
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }
}

/// The conversation to answer in text, if the request has neither a call nor a usable reply yet.
fn prompt_for_text(proposal: &Proposal, admitted: &Admitted, task: &Task) -> Option<Conversation> {
    let conversation = task.conversation;
    if !admitted.calls.is_empty() || proposal.record.finish == Finish::Length {
        None
    } else if !admitted.sentences.is_empty() {
        // Our own question or refusal is in English. A client that wants a format gets it in that format.
        let reason = admitted.sentences.join(" ");
        let instruction = format!("The request was not carried out. Tell the user: {reason}");
        task.options.format.is_some().then(|| conversation.with_instruction(&instruction))
    } else if proposal.text.is_some() {
        None
    } else if conversation.calls_made().next().is_some() {
        Some(conversation.clone())
    } else {
        Some(conversation.with_instruction(BE_BRIEF))
    }
}

/// The conversation with its past calls under the names that a model sees.
fn with_labels(conversation: &Conversation, catalog: &Catalog) -> Conversation {
    let relabel = |mut message: Message| {
        for call in &mut message.calls {
            if let Some(tool) = catalog.find(&call.name, call.server.as_deref()) {
                (call.name, call.server) = (catalog.label(tool).into(), None);
            }
        }
        message
    };
    conversation.iter().cloned().map(relabel).collect()
}
