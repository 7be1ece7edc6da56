//! `shortlist training`: what `scripts/train` asks of the product, so that it learns from the same tools,
//! examples and cases as the other commands read. The output is for that script, and may change with it.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::asker::Asker;
use super::setup;
use crate::app::{Compare, Config};
use crate::base::paths;
use crate::bench::label;
use crate::bench::suite::{Case, Suite};
use crate::catalog::Catalog;
use crate::chat::Message;
use crate::llm::MAX_BLOCK_TOKENS;
use crate::models::{self, Adapter};
use crate::retrieval::passages;
use crate::router::{Options, Request, Toolbox};

/// Enough for the longest reply of calls, and a bound on the text that nobody reads here.
const MAX_REPLY_TOKENS: usize = 256;
/// A tool of this size fits a block of the tuned prompt, with room for the block's frame.
const MAX_TOOL_TOKENS: usize = MAX_BLOCK_TOKENS - 32;

#[derive(clap::Subcommand)]
pub enum TrainingCommand {
    /// Write the shipped adapters into a folder, and print the models and the tools with their examples
    Export { folder: PathBuf },
    /// Print each case of a file with the calls to learn, or with its fault
    Cases { file: PathBuf },
    /// Answer each case of a file, and print whether that was right
    Judge { file: PathBuf },
}

impl TrainingCommand {
    pub fn run(self, config: &Config) -> Result<()> {
        let mut out = io::stdout();
        match self {
            Self::Export { folder } => writeln!(out, "{}", export(config, &folder)?)?,
            Self::Cases { file } => {
                let Suite { catalog, cases, .. } = Suite::with_cases(config.catalog()?, &file)?;
                cases.iter().try_for_each(|case| writeln!(out, "{}", lesson(case, &catalog)))?;
            }
            Self::Judge { file } => judge(config, &file)?,
        }
        Ok(())
    }
}

/// Training always starts from the default models and their shipped adapters, whatever the config names.
fn export(config: &Config, folder: &Path) -> Result<Value> {
    let name = models::default_llm(false);
    let (llm, embedder) = (models::llm(Some(name), false)?, models::embedder(None)?);
    let config = config.for_training(name);
    let served = setup::served(&config)?;
    let toolbox = setup::toolbox(&served);
    served.stop();
    let (toolbox, budget) =
        (toolbox?, config.budget.map_or(llm.budget, NonZeroUsize::get).min(MAX_TOOL_TOKENS));
    let describe = |name: &str, adapter: Option<&Adapter>, weights: &Path| -> Result<Value> {
        let manifest = models::manifests().iter().find(|manifest| manifest.name == name);
        let (manifest, adapter) = manifest.zip(adapter).context("a default model has no adapter")?;
        let start = folder.join(&adapter.file);
        paths::write_atomically(&start, adapter.read()?)?;
        Ok(json!({
            "name": name, "repository": manifest.repository, "revision": manifest.revision,
            "weights": weights, "start": start, "calibration": adapter.calibration,
        }))
    };
    Ok(json!({
        "model": describe(&llm.name, llm.adapter.as_ref(), &llm.path)?,
        "embedder": describe(&embedder.name, embedder.adapter.as_ref(), &embedder.weights)?,
        "budget": budget,
        "catalog": toolbox.source().definitions_digest().to_string(),
        "tools": tools(&config, &toolbox, budget)?,
    }))
}

/// Each tool as a catalog file has it, and as the router and the embedder read it.
fn tools(config: &Config, toolbox: &Toolbox, budget: usize) -> Result<Vec<Value>> {
    let (catalog, planner) = (toolbox.index().catalog(), config.planner(None)?);
    ensure!(catalog.len() > 1, "there is only one tool, and training teaches the choice among several");
    let describe = |(at, (nearest, _)): (usize, (usize, f32))| {
        let (tool, menu) = (&catalog.tools()[at], planner.menu(catalog, [at], budget)?);
        let shown = &menu.entries[0].definition;
        Ok(json!({
            "definition": {
                "name": tool.name, "server": tool.server, "description": tool.description,
                "inputSchema": tool.schema, "annotations": {"readOnlyHint": tool.only_reads()},
            },
            "shown": {"name": shown.name, "description": shown.description, "inputSchema": shown.parameters},
            "passages": passages(tool),
            "examples": tool.examples,
            "nearest": catalog.label(nearest),
        }))
    };
    toolbox.index().nearest_tools()?.into_iter().enumerate().map(describe).collect()
}

/// The case as a suite has it, and its `calls` to learn or its `fault`.
fn lesson(case: &Case, catalog: &Catalog) -> Value {
    let messages: Value = case.conversation.iter().map(Message::to_json).collect();
    let labels =
        case.expect.iter().map(|one| json!({"name": catalog.label(one.tool), "arguments": one.arguments}));
    let mut line = json!({
        "id": case.id, "tag": case.tag, "messages": messages, "expect": labels.collect::<Value>(),
        "ordered": case.strictness.ordered, "verbatim": case.strictness.verbatim,
    });
    let calls = case.expect.iter().map(|expected| {
        let arguments = label::arguments(expected, &catalog.tools()[expected.tool])?;
        Ok(json!({"name": catalog.label(expected.tool), "arguments": arguments}))
    });
    match calls.collect::<Result<Value>>() {
        Ok(calls) => line["calls"] = calls,
        Err(fault) => line["fault"] = fault.to_string().into(),
    }
    line
}

fn judge(config: &Config, file: &Path) -> Result<()> {
    let Suite { catalog, cases, .. } = Suite::with_cases(config.catalog()?, file)?;
    let (asker, options) =
        (Asker::load(config)?, Options { max_tokens: MAX_REPLY_TOKENS, ..config.options()? });
    for case in cases {
        let request = Request { conversation: case.conversation.clone(), options: options.clone() };
        let line = match asker.ask(&request, Compare::No) {
            Ok(reply) => {
                let (right, harmful) =
                    label::judge(&case, &reply.answer.calls, &reply.answer.record.pending, &catalog);
                json!({"id": case.id, "right": right, "harmful": harmful, "calls": reply.answer.calls})
            }
            Err(error) => {
                json!({"id": case.id, "right": false, "harmful": [], "error": format!("{error:#}")})
            }
        };
        writeln!(io::stdout(), "{line}")?;
    }
    Ok(())
}
