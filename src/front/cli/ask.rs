//! `shortlist ask`: requests in, calls out, and with `--compare` the full list's beside them.

use std::cell::RefCell;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};

use super::asker::{Asker, call_text};
use super::input::{Report, error_json, for_each_request, printable};
use super::table::table;
use crate::app::{Compare, Config, Executed, Reloader, Reply};
use crate::base::settings::Usage;
use crate::chat::{Conversation, Message, Role};
use crate::router::{Answer, Finish, Options, Outcome, Prefix, Record, Request};

#[derive(clap::Args)]
pub struct Ask {
    /// Text, or {"messages": [...]}; without it, one request is read from each line of stdin
    request: Option<String>,
    /// Also answer with every tool in the prompt, and show both costs
    #[arg(long)]
    compare: bool,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value = "512")]
    max_tokens: NonZeroUsize,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Ask {
    pub fn run(self, config: &Config) -> Result<()> {
        // A comparison is fair only if neither side finds the request's own words cached.
        let options = Options { max_tokens: self.max_tokens.get(), fresh: self.compare, ..config.options()? };
        let runs_twice = self.compare && config.mcp.executes();
        ensure!(!runs_twice, Usage("--compare with --execute would run each call twice".into()));
        let asker = Asker::load(config)?;
        let follow_files = || Reloader::start(&asker.service.served, None, || Ok(()));
        let _reloader = self.request.is_none().then(follow_files).transpose()?;
        asker.service.meter.wait_for_idle();
        // Each line is a conversation of its own, unless the line before it was answered with a read-back.
        let asked = RefCell::new(None::<Conversation>);
        let mut answer = |mut conversation: Conversation| {
            if let Some(before) = asked.take().filter(|_| conversation.len() == 1) {
                conversation = before.followed_by(conversation.iter().cloned());
            }
            let request = Request { conversation, options: options.clone() };
            if self.compare {
                asker.service.meter.wait_for_idle();
                return compared(asker.ask(&request, Compare::AsFound)?);
            }
            let Reply { answer, executed, .. } = asker.ask(&request, Compare::No)?;
            let answer = checked(answer, executed.as_ref().is_some_and(|calls| !calls.is_empty()))?;
            if !answer.record.pending.is_empty() {
                asked.replace(Some(
                    request.conversation.followed_by([Message::new(Role::Assistant, &answer.text)]),
                ));
            }
            if !self.json {
                for executed in executed.iter().flatten() {
                    tracing::info!("{}", printable(&progress(executed)));
                }
                tracing::info!("{}", summary(&answer.record));
            }
            let mut json = serde_json::to_value(&answer)?;
            if let Some(executed) = executed {
                json["executed"] = serde_json::to_value(executed)?;
            }
            Ok(Report { json, text: reply(&answer) })
        };
        for_each_request(self.request.clone(), self.json, &mut answer)?;
        if self.request.is_some() && asked.borrow().is_some() && io::stdin().is_terminal() {
            let reply = io::stdin().lines().next().transpose()?.filter(|line| !line.trim().is_empty());
            reply.map_or(Ok(()), |reply| for_each_request(Some(reply), self.json, &mut answer))?;
        }
        Ok(())
    }
}

/// Prints the answer's warnings. One that was cut off with nothing to show for it is a failure.
fn checked(answer: Answer, ran_calls: bool) -> Result<Answer> {
    let tokens = answer.record.completion_tokens;
    ensure!(
        answer.record.finish != Finish::Length || !answer.text.is_empty() || ran_calls,
        "the model's call was cut off after {tokens} tokens; --max-tokens and --ctx set the limit"
    );
    answer.record.warnings.iter().for_each(|warning| tracing::warn!("{}", printable(warning)));
    Ok(answer)
}

fn progress(executed: &Executed) -> String {
    let first_line = executed.result.lines().next().unwrap_or_default();
    let outcome = if executed.outcome == Outcome::Ok { "done" } else { first_line };
    format!("{} -> {outcome}", call_text(&executed.call))
}

fn compared(Reply { answer, baseline, .. }: Reply) -> Result<Report> {
    let short = checked(answer, false)?;
    let baseline = baseline.context("the full list was not run")?;
    let mut full = baseline.map_err(Into::into).and_then(|full| checked(full, false));
    full.iter_mut().for_each(Answer::settle);
    let mut json = serde_json::to_value(&short)?;
    let comparison = match &full {
        Ok(full) => {
            json["baseline"] = serde_json::to_value(full)?;
            let mut table = comparison(&short.record, &full.record);
            if [&short, full].iter().any(|answer| answer.record.prefix == Prefix::Cold) {
                table += "\nA cold prefix is evaluated once and then cached. Ask again to compare warm ones.";
            }
            format!("{table}\n\nfull list: {}", reply(full))
        }
        Err(error) => {
            json["baseline"] = error_json(error);
            format!("{}\nfull list: {error:#}", summary(&short.record))
        }
    };
    Ok(Report { json, text: format!("{}\n\n{comparison}", reply(&short)) })
}

fn reply(answer: &Answer) -> String {
    let calls = answer.calls.iter().map(call_text);
    let cut_off = (answer.record.finish == Finish::Length).then(|| "[cut off]".to_owned());
    let text = Some(answer.text.trim_end().to_owned()).filter(|text| !text.is_empty());
    text.into_iter().chain(calls).chain(cut_off).collect::<Vec<_>>().join("\n")
}

fn summary(record: &Record) -> String {
    let Record { strategy, catalog_tools, prompt_tokens, cached_tokens, .. } = record;
    let (offered, ms) = (record.menu.len(), record.latency_ms.total);
    let energy = record.energy.as_ref().map(|energy| {
        format!(", {:.2} J{}", energy.joules, if energy.simulated { " (simulated)" } else { "" })
    });
    let fallback = record.handover.as_ref().map(|_| format!(", answered by {}", printable(&record.model)));
    format!(
        "{strategy}: {offered} of {catalog_tools} tools, {prompt_tokens} prompt tokens ({cached_tokens} cached), {ms:.0} ms{}{}",
        energy.unwrap_or_default(),
        fallback.unwrap_or_default()
    )
}

fn comparison(short: &Record, full: &Record) -> String {
    let row = |label: &str, decimals: usize, figure: fn(&Record) -> Option<f64>| {
        let (short, full) = (figure(short)?, figure(full)?);
        let ratio = if short > 0.0 { format!("{:.1}x", full / short) } else { "-".into() };
        Some(vec![label.into(), format!("{short:.decimals$}"), format!("{full:.decimals$}"), ratio])
    };
    let prefix = |record: &Record| if record.prefix == Prefix::Warm { "warm" } else { "cold" }.to_owned();
    let simulated = short.energy.as_ref().is_some_and(|energy| energy.simulated);
    let unit = if simulated { "J, simulated" } else { "J" };
    let rows = [
        Some(["", "shortlist", "full list", "ratio"].map(String::from).to_vec()),
        row("tools", 0, |record| Some(record.menu.len() as f64)),
        row("prompt tokens", 0, |record| Some(record.prompt_tokens as f64)),
        row("tokens evaluated", 0, |record| Some(record.evaluated_tokens as f64)),
        row("latency (ms)", 0, |record| Some(record.latency_ms.total)),
        row(&format!("energy ({unit})"), 2, |record| Some(record.energy.as_ref()?.joules)),
        row(&format!("above idle ({unit})"), 2, |record| record.energy.as_ref()?.above_idle_joules),
        Some(vec!["prefix".into(), prefix(short), prefix(full)]),
    ];
    table(&rows.into_iter().flatten().collect::<Vec<_>>(), 1)
}
