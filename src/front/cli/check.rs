//! `shortlist check`: what in a catalog will confuse a model, and what to change.

use std::io::{self, Write};

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};

use super::input::printable;
use super::setup;
use crate::app::Config;
use crate::bench::trial::group;
use crate::catalog::{Catalog, Tool};
use crate::retrieval::{spoken, words};
use crate::router::Toolbox;

/// Above this, the two descriptions differ in little more than a word.
const CONFUSABLE_SIMILARITY: f32 = 0.8;
/// Retrieval embeds no more of a description than this.
const LONG_DESCRIPTION_BYTES: usize = 1000;
/// A description needs this many words that the name does not have.
const MIN_NEW_WORDS: usize = 2;
const MOST_LISTED_OF_A_KIND: usize = 10;

#[derive(clap::Args)]
pub struct Check {
    /// List every finding, not only the worst ten of each kind
    #[arg(long)]
    all: bool,
    /// Print one JSON object, with every finding
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Server,
    Loading,
    Overlay,
    Unconfirmed,
    Duplicate,
    Confusable,
    EmptyDescription,
    BloatedDescription,
    TokenCost,
    Loosened,
}

impl Kind {
    /// The heading, and what to change.
    fn explain(self) -> (&'static str, &'static str) {
        match self {
            Self::Server => {
                ("MCP servers that were not checked", "Correct the entry, or set `disabled` in it.")
            }
            Self::Loading => ("Skipped or repaired", "Correct the definition in its file."),
            Self::Overlay => {
                ("Overlay entries that do not fit", "Correct them: as they are, they guard nothing.")
            }
            Self::Unconfirmed => (
                "Tools that look dangerous and have no `confirm`",
                "Give each `confirm: true` in an --overlay, or `confirm: false` if it needs none.",
            ),
            Self::Duplicate => (
                "Duplicates",
                "Keep one and --deny the others, or say in each description when to use that one.",
            ),
            Self::Confusable => (
                "Easily confused",
                "Start each description with what sets it apart, give each examples, or merge them with an enum.",
            ),
            Self::EmptyDescription => (
                "Empty descriptions",
                "Say in a sentence what the tool does, in the words that users would say.",
            ),
            Self::BloatedDescription => (
                "Bloated descriptions",
                "Keep the purpose to a sentence or two, and move usage notes to the parameters they concern.",
            ),
            Self::TokenCost => (
                "Costly tools",
                "Drop rarely used parameters, move long enums to --values, split the tool, or raise --budget.",
            ),
            Self::Loosened => (
                "Keywords not enforced while decoding",
                "A call that breaks one is refused afterwards. Say it with types, enums and bounds if you can.",
            ),
        }
    }
}

struct Finding {
    kind: Kind,
    tools: Vec<usize>,
    message: String,
    /// Orders the findings of one kind, the worst first.
    weight: f32,
}

impl Check {
    pub fn run(self, config: &Config) -> Result<()> {
        let served = setup::served(config)?;
        let (all, planner) = (setup::toolbox(&served)?, config.planner(None)?);
        // A tool that is out of scope confuses no model, so it is nobody's nearest neighbour here.
        let toolbox = served.indexer.subset(&all, all.catalog().clone())?;
        let (catalog, budget) =
            (toolbox.catalog(), config.options()?.budget.unwrap_or(planner.default_budget()));
        let positions = || (0..catalog.len()).into_par_iter();
        let tokens: Vec<_> =
            positions().map(|tool| planner.tool_tokens(catalog, tool)).collect::<Result<_>>()?;
        let mut findings: Vec<_> =
            positions().flat_map_iter(|tool| of_tool(catalog, tool, tokens[tool], budget)).collect();
        findings.extend(of_pairs(&toolbox)?);
        let general = |kind, message| Finding { kind, tools: Vec::new(), message, weight: 0.0 };
        findings
            .extend(all.source().warnings().iter().map(|warning| general(Kind::Loading, warning.clone())));
        let overlay = toolbox.overlay();
        findings
            .extend(overlay.warnings(all.source()).into_iter().map(|fault| general(Kind::Overlay, fault)));
        for (position, tool) in catalog.tools().iter().enumerate() {
            if tool.looks_dangerous() && !tool.needs_confirmation() && !overlay.settles_confirmation(tool) {
                findings
                    .push(Finding { tools: vec![position], ..general(Kind::Unconfirmed, tool.to_string()) });
            }
        }
        for server in
            served.pool.iter().flat_map(|pool| pool.status()).filter(|server| server.state != "ready")
        {
            let cause = server.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
            findings.push(general(Kind::Server, format!("{server}{cause}")));
        }
        findings.sort_by(|a, b| {
            a.kind.cmp(&b.kind).then(b.weight.total_cmp(&a.weight)).then(a.tools.cmp(&b.tools))
        });
        let (count, total) = (catalog.len(), tokens.iter().sum::<usize>());
        let report = if self.json {
            let findings: Value = findings.iter().map(|finding| finding.to_json(catalog)).collect();
            json!({"tools": count, "tokens": total, "budget": budget, "findings": findings}).to_string()
        } else {
            let sections: String =
                findings.chunk_by(|a, b| a.kind == b.kind).map(|kind| self.section(kind)).collect();
            let mean = total / count;
            let cost = match count {
                1 => format!("1 tool takes {total} tokens"),
                _ => format!("{count} tools take {total} tokens, {mean} on average"),
            };
            printable(&format!("{sections}{cost}, and the budget is {budget}. Findings: {}.", findings.len()))
        };
        Ok(writeln!(io::stdout(), "{report}")?)
    }

    fn section(&self, findings: &[Finding]) -> String {
        let (heading, advice) = findings[0].kind.explain();
        let listed = if self.all { findings.len() } else { findings.len().min(MOST_LISTED_OF_A_KIND) };
        let mut lines: String =
            findings[..listed].iter().map(|finding| format!("  {}\n", finding.message)).collect();
        if listed < findings.len() {
            lines += &format!("  and {} more, which --all lists\n", findings.len() - listed);
        }
        format!("{heading} ({})\n{lines}  Change: {advice}\n\n", findings.len())
    }
}

impl Finding {
    fn to_json(&self, catalog: &Catalog) -> Value {
        let tools = self.tools.iter().map(|&tool| &catalog.tools()[tool]);
        let tools: Value = tools.map(|tool| json!({"name": tool.name, "server": tool.server})).collect();
        json!({"kind": self.kind, "tools": tools, "message": self.message, "change": self.kind.explain().1})
    }
}

fn of_tool(catalog: &Catalog, position: usize, tokens: usize, budget: usize) -> Vec<Finding> {
    let (tool, mut findings) = (&catalog.tools()[position], Vec::new());
    let mut report = |kind, weight: usize, fault: String| {
        let message = format!("{tool}: {fault}");
        findings.push(Finding { kind, tools: vec![position], message, weight: weight as f32 });
    };
    match tool.description.trim() {
        "" => report(Kind::EmptyDescription, 1, "no description".into()),
        text if text.len() > LONG_DESCRIPTION_BYTES => {
            let fault =
                format!("{} bytes, of which {LONG_DESCRIPTION_BYTES} at most are embedded", text.len());
            report(Kind::BloatedDescription, text.len(), fault);
        }
        text if tool.examples.is_empty() && repeats_name(tool) => {
            report(Kind::EmptyDescription, 0, format!("{text:?} adds little to the name"));
        }
        _ => {}
    }
    if tokens > budget / 2 {
        let share = if tokens > budget { "the budget, so menus shorten it" } else { "half the budget" };
        report(Kind::TokenCost, tokens, format!("{tokens} tokens, over {share}"));
    }
    for loosened in &tool.grammar_schema().loosened {
        report(Kind::Loosened, 0, loosened.to_string());
    }
    findings
}

fn repeats_name(tool: &Tool) -> bool {
    let (name, description) = (spoken(&tool.name), tool.description.to_lowercase());
    let is_new = |word: &&str| !name.split(' ').any(|own| own == *word);
    // In a script without spaces one word is a whole sentence.
    description.is_ascii() && words(&description).filter(is_new).count() < MIN_NEW_WORDS
}

/// Tools with one description or one name, then each of the others with its nearest neighbour.
fn of_pairs(toolbox: &Toolbox) -> Result<Vec<Finding>> {
    let tools = toolbox.catalog().tools();
    let descriptions: Vec<_> = tools.iter().map(|tool| spoken(&tool.description)).collect();
    let names: Vec<_> = tools.iter().map(|tool| spoken(&tool.name)).collect();
    let mut findings = Vec::new();
    for (keys, what) in [(&descriptions, "description"), (&names, "name")] {
        let groups = group(0..tools.len(), |&tool| Some(&keys[tool]).filter(|key| !key.is_empty()));
        let is_reported = |group: &[usize]| {
            let first = &descriptions[group[0]];
            what == "name" && !first.is_empty() && group.iter().all(|&tool| descriptions[tool] == *first)
        };
        for group in groups.into_values().filter(|group| group.len() > 1 && !is_reported(group)) {
            let named: Vec<_> = group.iter().take(3).map(|&tool| tools[tool].to_string()).collect();
            let more = if group.len() > 3 { format!(" and {} more", group.len() - 3) } else { String::new() };
            let message = format!("{}{more}: the same {what}", named.join(", "));
            let weight = group.len() as f32;
            findings.push(Finding { kind: Kind::Duplicate, tools: group, message, weight });
        }
    }
    let nearest = toolbox.index().nearest_tools()?;
    for (a, &(b, similarity)) in nearest.iter().enumerate() {
        let is_duplicate =
            names[a] == names[b] || descriptions[a] == descriptions[b] && !descriptions[a].is_empty();
        let is_mirrored = b < a && nearest[b].0 == a;
        if similarity >= CONFUSABLE_SIMILARITY && !is_duplicate && !is_mirrored {
            let message = format!("{} and {}: similarity {similarity:.2}", tools[a], tools[b]);
            findings.push(Finding { kind: Kind::Confusable, tools: vec![a, b], message, weight: similarity });
        }
    }
    Ok(findings)
}
