//! The one road from a request to its answer: rank, scope, menu, propose, admit, reply, record.
//!
//! Each stage takes the value of the one before it and returns its own. Every front end comes through
//! [`Router::answer`], so a benchmark measures what the daemon serves.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Instant;

use super::admit::{Admitted, Rules, admit};
use super::caller::{Caller, Profile, Proposal};
use super::claims::ClaimFilter;
use super::error::RouteError;
use super::menu::Offer;
use super::offer;
use super::phrase::phrase_answer;
use super::planner::{Planner, most_tools};
use super::rank::{Ranked, Ranking, rank};
use super::record::Record;
use super::reply::Replier;
use super::request::{Answer, Control, Options, Request, Strategy, ToolChoice};
use super::scope::{Denied, allowed_part};
use super::shortcut::Shortcut;
use super::structured;
use super::task::Task;
use super::toolbox::Toolbox;
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::{Call, Conversation, Message, Role};
use crate::llm::{Lane, Prefixes};
use crate::machine::measure::{Meter, cpu_time, millis};
use crate::retrieval::{Candidate, RankOptions};

/// A caller that takes tools one at a time never looks further down the ranking than this.
const MIN_RANKED: usize = 8;

/// A prefix that can be cached before any request needs it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Warm {
    FullList,
    Tool(usize),
    /// A tool in a tuned model's own template, where its stock weights read earlier turns and results.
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

    /// The same router, with a caller that is made from its present one.
    pub fn wrapped<C: Caller + 'static>(self, wrap: impl FnOnce(Box<dyn Caller>) -> C) -> Self {
        Self { caller: Box::new(wrap(self.caller)), ..self }
    }

    /// Answers with calls that name offered tools and satisfy their schemas, or with text.
    pub fn answer(
        &mut self,
        toolbox: &Toolbox,
        request: &Request,
        mut control: Control,
    ) -> Result<Answer, RouteError> {
        let hashes = toolbox.hashes(&self.profile().hashes);
        if let Some(mut answer) = phrase_answer(toolbox.catalog(), request, self.profile())? {
            answer.record.hashes = hashes;
            return Ok(answer);
        }
        self.profile().check(&request.options)?;
        // This is counted once for each catalog, so it is no cost of this request.
        self.planner.catalog_tokens(toolbox)?;
        let (started, cpu, span) = (Instant::now(), cpu_time(), self.meter.begin());
        let mut answer = self.route_to_an_answer(toolbox, request, &mut control)?;
        let reading = span.end();
        answer.record.latency_ms.total = millis(started.elapsed());
        answer.record.cpu_ms = millis(cpu_time().saturating_sub(cpu));
        answer.record.energy = reading.provisional();
        answer.record.hashes = hashes;
        Ok(Answer { reading: Some(reading), ..answer })
    }

    /// Routes a request that may want its answer as a call.
    fn route_to_an_answer(
        &mut self,
        toolbox: &Toolbox,
        request: &Request,
        control: &mut Control,
    ) -> Result<Answer, RouteError> {
        let (catalog, Request { conversation, options }) = (toolbox.catalog(), request);
        if let Some(tool) = structured::answer_tool(catalog, options) {
            let options = structured::options_for(tool, catalog, options);
            let (request, mut muted) =
                (Request { conversation: conversation.clone(), options }, Control::new(&control.cancel));
            return Ok(structured::as_call(
                self.route(toolbox, &request, Some(tool), &mut muted)?,
                tool,
                catalog,
            ));
        }
        // After a result, a small model that must call something undoes its own work. It may end in text instead.
        if options.tool_choice == ToolChoice::Required
            && conversation.calls_made().next().is_some()
            && !self.profile().is_remote
        {
            let options = Options { tool_choice: ToolChoice::Auto, ..options.clone() };
            return self.route(
                toolbox,
                &Request { conversation: conversation.clone(), options },
                None,
                control,
            );
        }
        self.route(toolbox, request, None, control)
    }

    fn route(
        &mut self,
        toolbox: &Toolbox,
        request: &Request,
        answer_tool: Option<usize>,
        control: &mut Control,
    ) -> Result<Answer, RouteError> {
        let Request { conversation: original, options } = request;
        let (catalog, planner, wording) =
            (toolbox.catalog(), self.planner.clone(), &toolbox.overlay().wording);
        let is_remote = self.profile().is_remote;

        let shortcut = Shortcut::find(toolbox, request, is_remote);

        // Rank, and scope.
        let named = offer::named_tool(toolbox, original, options)?;
        let is_open = !shortcut.settles_all()
            && named.is_none()
            && options.tool_choice != ToolChoice::None
            && !catalog.is_empty();
        let started = Instant::now();
        let mut ranking = if is_open { self.rank(toolbox, original, options)? } else { Ranking::default() };
        answer_tool.into_iter().for_each(|tool| ranking.remove(tool));
        let retrieval = started.elapsed();
        let conversation = as_a_model_sees(original, catalog);
        let (conversation, ranking, denied) = match options.is_baseline() {
            true => (conversation, ranking, Denied::Nothing),
            false => allowed_part(conversation, ranking),
        };
        let task =
            Task { toolbox, planner: &planner, conversation: &conversation, options, ranking: &ranking };
        let is_settled =
            shortcut.settles_all() || denied == Denied::All || shortcut.tells_the_end(request, &ranking);
        let Shortcut { given, is_dropped, report } = shortcut;

        // Menu.
        let (offer, strategy) = match named {
            _ if is_settled => (given.is_some().then_some(Offer::GIVEN), Strategy::Routed),
            Some(tool) => (Some(Offer::Named(task.alone(tool)?)), Strategy::Routed),
            None if is_open => offer::choose(&task, self.profile()).map(|(offer, ran)| (Some(offer), ran))?,
            None => (None, Strategy::Menu),
        };

        // What the model says of a new request passes the filter for claims.
        let (values, is_verb) = (toolbox.values(&conversation), |stem: &str| toolbox.index().is_verb(stem));
        let may_claim = is_open && !is_remote && options.format.is_none() && original.new_request().is_some();
        let (mut filter, cancel) = (ClaimFilter::new(&is_verb), control.cancel.clone());
        let mut send = |text: &str| match may_claim {
            true => filter.push(text).iter().for_each(|piece| control.send(piece)),
            false => control.send(text),
        };
        let mut filtered = Control { cancel: cancel.clone(), on_text: Some(&mut send) };

        // Propose.
        let mut proposal = match &offer {
            _ if is_settled => given.unwrap_or_else(|| Proposal::given([])),
            // Our own account of the results takes the place of the model's.
            Some(offer) if report.is_some() => {
                Proposal { text: None, ..self.caller.propose(&task, offer, &mut Control::new(&cancel))? }
            }
            Some(offer) => self.caller.propose(&task, offer, &mut filtered)?,
            None if report.is_some() => Proposal::given([]),
            None => self.caller.write(&task, &mut filtered)?,
        };

        // Record, once the stages below are done.
        let profile = self.profile().clone();
        let record = |admitted: &Admitted, proposal: Proposal| -> Result<Record, RouteError> {
            let mut record = admitted.record(proposal.record, &profile, catalog);
            let tool_tokens = if record.menu.is_empty() { 0 } else { planner.catalog_tokens(toolbox)? };
            record.full_prompt_tokens = proposal.frame_tokens + tool_tokens;
            record.strategy = strategy.to_string();
            record.latency_ms.retrieval = millis(retrieval);
            Ok(record)
        };

        // Admit.
        let (conversation, offer, always) = (&conversation, offer.as_ref(), toolbox.always());
        let rules = Rules {
            catalog,
            always,
            conversation,
            options,
            offer,
            denied,
            values: &values,
            is_verb: &is_verb,
            wording,
        };
        let mut admitted = admit(&proposal, &rules).map_err(|error| self.profile().blame(error))?;
        if let Some(tools) = &options.guess_among {
            let may_guess = |call: &&Call| {
                catalog.find(&call.name, call.server.as_deref()).is_some_and(|tool| tools.contains(&tool))
            };
            let calls = admitted.calls.iter().filter(may_guess).cloned().collect();
            return Ok(Answer {
                calls,
                text: String::new(),
                record: Record { withheld: Vec::new(), pending: Vec::new(), ..record(&admitted, proposal)? },
                reading: None,
            });
        }
        if is_dropped && admitted.calls.is_empty() {
            admitted.say(&wording.dropped);
        }
        if let Some(question) = admitted.sentences.last().filter(|_| !admitted.pending.is_empty()) {
            options.pending.keep(original, question, admitted.pending.clone(), Instant::now());
        }

        // Reply.
        let replier = Replier { caller: &mut *self.caller, task: &task, rules, report: report.as_ref() };
        let own = replier.reply(&mut proposal, &mut admitted, &mut filtered)?;
        filter.flush().iter().for_each(|piece| control.send(piece));
        let mut text = proposal.text.take().filter(|_| !filter.has_caught_a_claim()).unwrap_or_default();
        let is_silenced = filter.has_caught_a_claim() && admitted.calls.is_empty();
        if let Some(own) = own.or(is_silenced.then(|| wording.nothing_done.clone())) {
            let own = if text.is_empty() { own } else { format!(" {own}") };
            control.send(&own);
            text += &own;
        }

        let record = record(&admitted, proposal)?;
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
            return Ok(Ranking { whole, ..Ranking::default() });
        }
        if let Some(tools) = &options.guess_among {
            let all = RankOptions { k: toolbox.catalog().len(), fusion: options.fusion };
            return Ok(rank(toolbox, conversation, all)?.only(tools));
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

    /// The prefixes of single tools that requests will use, the most useful first.
    pub fn worth_warming(&self, toolbox: &Toolbox, options: &Options) -> anyhow::Result<Vec<Warm>> {
        // Every request meets the tools of `--always`, so they come before even the most used.
        let mut tools: Vec<_> = (0..toolbox.catalog().len()).collect();
        tools.sort_by_key(|&tool| (!toolbox.always().contains(&tool), Reverse(toolbox.uses[tool])));
        let kinds: &[fn(usize) -> Warm] = match options.strategy {
            Strategy::Menu | Strategy::Full => &[],
            Strategy::Auto if offer::lists_whole(self.profile(), &self.planner, toolbox, options)? => &[],
            _ if self.profile().is_tuned => &[Warm::Tool, Warm::ToolInConversation],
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

/// The conversation with its past calls under the names that a model sees, and without fixed values.
fn as_a_model_sees(conversation: &Conversation, catalog: &Catalog) -> Conversation {
    let relabel = |mut message: Message| {
        for call in &mut message.calls {
            if let Some(tool) = catalog.find(&call.name, call.server.as_deref()) {
                (call.name, call.server) = (catalog.label(tool).into(), None);
                call.arguments = catalog.tools()[tool].visible(call.arguments.take());
            }
        }
        message
    };
    conversation.iter().cloned().map(relabel).collect()
}
