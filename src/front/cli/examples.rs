//! `shortlist examples`: corrections, and the examples as training data.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::asker::Asker;
use super::input::printable;
use super::table::table;
use crate::app::{Compare, Config};
use crate::base::text::head;
use crate::catalog::Tool;
use crate::chat::{Call, Conversation};
use crate::policy::corrections::{self, Correction};
use crate::policy::side_file;
use crate::router::{Options, Request, ToolChoice, Toolbox, search};

const GENERATED: usize = 3;
const MAX_PROMPTED_BYTES: usize = 1000;

#[derive(clap::Subcommand)]
pub enum ExamplesCommand {
    /// Route a request to a tool from now on, in running daemons too
    Add {
        /// The tool's name; with --tools, it is checked
        tool: String,
        /// The request, as a user says it
        text: String,
        /// The tool's server, if several have the name
        #[arg(long)]
        server: Option<String>,
    },
    /// Print the stored corrections
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Forget the correction of a request
    Remove {
        /// The request, as a user says it
        text: String,
    },
    /// Print every example with its menu and its call, as JSON Lines for fine-tuning
    Export,
    /// Have the local model write examples for the tools that have none, as a file for --examples
    Generate,
}

impl ExamplesCommand {
    pub fn run(self, config: &Config) -> Result<()> {
        let mut out = io::stdout();
        match self {
            Self::Add { tool, text, server } => {
                // The tools of MCP servers and of requests are not known here, so their names pass unchecked.
                let is_known = !config.tools.is_empty() && config.mcp.files.is_empty();
                let catalog = is_known.then(|| config.catalog()).transpose()?;
                corrections::add(Correction { text, tool, server }.checked(catalog.as_deref())?)?;
            }
            Self::List { json: true } => {
                corrections::list()?
                    .iter()
                    .try_for_each(|correction| writeln!(out, "{}", json!(correction)))?;
            }
            Self::List { json: false } => {
                let row = |Correction { text, tool, server }| {
                    vec![server.map_or(tool.clone(), |server| format!("{server}: {tool}")), text]
                };
                let rows: Vec<_> = corrections::list()?.into_iter().map(row).collect();
                table(&rows, 2).lines().try_for_each(|line| writeln!(out, "{}", printable(line)))?;
            }
            Self::Remove { text } => {
                corrections::remove(&text)?
                    .context("no correction has these words; `examples list` shows them")?;
            }
            Self::Export => export(config)?,
            Self::Generate => write!(out, "{}", generate(config)?)?,
        }
        Ok(())
    }
}

/// Examples name only the tool, so the model fills in the arguments.
fn export(config: &Config) -> Result<()> {
    let (asker, mut options) = (Asker::load(config)?, config.options()?);
    let toolbox = asker.toolbox()?;
    options.budget.get_or_insert(asker.service.model.planner.default_budget());
    for (position, tool) in toolbox.catalog().tools().iter().enumerate() {
        let label = toolbox.catalog().label(position);
        for text in &tool.examples {
            let tool_choice = ToolChoice::Named(label.into());
            let options = Options { tool_choice, parallel_calls: false, ..options.clone() };
            match training_row(&asker, &toolbox, label, text, options) {
                Ok(line) => writeln!(io::stdout(), "{line}")?,
                Err(error) => tracing::warn!("{text:?} of {tool} is left out: {error:#}"),
            }
        }
    }
    Ok(())
}

fn training_row(
    asker: &Asker,
    toolbox: &Toolbox,
    label: &str,
    text: &str,
    options: Options,
) -> Result<Value> {
    let (catalog, request) = (toolbox.catalog(), Request { conversation: Conversation::of(text), options });
    let mut menu = search(&asker.service.model.planner, toolbox, &request)?.tools;
    menu.iter().find(|found| found.definition.name == label).context("the menu lacks the tool")?;
    // In the order of a prompt. In the ranking's, a model would learn to pick the first.
    menu.sort_by_cached_key(|found| catalog.find(&found.name, found.server.as_deref()));
    let answer = asker.ask(&request, Compare::No)?.answer;
    let Call { arguments, .. } = answer.calls.first().context("the model's call was cut off")?;
    let function = json!({"name": label, "arguments": arguments.to_string()});
    let call = json!({"id": "call_0", "type": "function", "function": function});
    let tools = menu.iter().map(|found| found.definition.to_json());
    let messages = json!([{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]);
    Ok(json!({"messages": messages, "tools": tools.collect::<Value>()}))
}

fn generate(config: &Config) -> Result<String> {
    let asker = Asker::load(config)?;
    let toolbox = asker.toolbox()?;
    let mut examples = BTreeMap::new();
    for tool in toolbox.catalog().tools().iter().filter(|tool| tool.examples.is_empty()) {
        let key = tool.server.as_ref().map_or(tool.name.clone(), |server| format!("{server}/{}", tool.name));
        let answer = asker.ask(&request_for_examples(tool), Compare::No);
        match answer.and_then(|reply| Ok(serde_json::from_str(&reply.answer.text)?)) {
            Ok(texts) => _ = examples.insert(key, texts),
            Err(error) => tracing::warn!("no examples for {tool}: {error:#}"),
        }
    }
    side_file(examples)
}

fn request_for_examples(tool: &Tool) -> Request {
    let prompt = format!(
        "An assistant can do this: {} ({}).\nWrite {GENERATED} different short sentences that a person would say to \
         the assistant to get that done, in everyday words. Answer with a JSON list of strings.",
        head(tool.description.trim(), MAX_PROMPTED_BYTES),
        crate::retrieval::spoken(&tool.name)
    );
    let sentence = json!({"type": "string", "minLength": 8, "maxLength": 120});
    let format = json!({"type": "array", "items": sentence, "minItems": GENERATED, "maxItems": GENERATED});
    let options = Options { tool_choice: ToolChoice::None, format: Some(format), ..Options::default() };
    Request { conversation: Conversation::of(prompt), options }
}
