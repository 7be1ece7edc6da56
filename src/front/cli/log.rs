//! `shortlist log`: the daemon's records as JSON Lines, as CSV, or as a suite for `bench`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::app::Config;
use crate::app::log::{Entry, LoggedCall, Reader};
use crate::base::csv::cell;
use crate::base::paths;
use crate::catalog::{Catalog, Tool};
use crate::router::Finish;

/// Each column's name, and where an entry holds it.
const COLUMNS: [(&str, &str); 25] = [
    ("time", "/time"),
    ("id", "/record/id"),
    ("model", "/record/model"),
    ("strategy", "/record/strategy"),
    ("finish", "/record/finish"),
    ("catalog_tools", "/record/catalog_tools"),
    ("menu", "/record/menu"),
    ("calls", "/calls"),
    ("prompt_tokens", "/record/prompt_tokens"),
    ("cached_tokens", "/record/cached_tokens"),
    ("completion_tokens", "/record/completion_tokens"),
    ("full_prompt_tokens", "/record/full_prompt_tokens"),
    ("latency_ms", "/record/latency_ms/total"),
    ("queue_ms", "/record/latency_ms/queue"),
    ("cpu_ms", "/record/cpu_ms"),
    ("joules", "/record/energy/joules"),
    ("above_idle_joules", "/record/energy/above_idle_joules"),
    ("energy_low_confidence", "/record/energy/low_confidence"),
    ("energy_simulated", "/record/energy/simulated"),
    ("baseline_prompt_tokens", "/baseline/record/prompt_tokens"),
    ("baseline_latency_ms", "/baseline/record/latency_ms/total"),
    ("baseline_joules", "/baseline/record/energy/joules"),
    ("baseline_same_calls", "/baseline/same_calls"),
    ("request", "/request"),
    ("text", "/text"),
];

#[derive(clap::Args)]
pub struct Log {
    /// The log to read [default: the one that `serve` writes]
    #[arg(long, value_name = "FILE", env = "SHORTLIST_LOG")]
    log: Option<PathBuf>,
    /// Print CSV in place of JSON Lines
    #[arg(long, conflicts_with = "suite")]
    csv: bool,
    /// Write the requests as a suite for `bench`, with --tools and the requests' own tools
    #[arg(long, value_name = "DIR")]
    suite: Option<PathBuf>,
}

impl Log {
    pub fn run(self, config: &Config) -> Result<()> {
        let log = Reader::open(&self.log.unwrap_or_else(|| config.serve.log_path()))?;
        if let Some(folder) = &self.suite {
            return write_suite(&log, config, folder);
        }
        let mut out = BufWriter::new(io::stdout().lock());
        if self.csv {
            out.write_all(&csv_line(COLUMNS.map(|(name, _)| name.into()))?)?;
            log.for_each(|entry| Ok(out.write_all(&csv_line(row(&entry))?)?))?;
        } else {
            log.for_each(|entry| Ok(writeln!(out, "{}", json!(entry))?))?;
        }
        Ok(out.flush()?)
    }
}

fn csv_line(cells: [String; COLUMNS.len()]) -> Result<Vec<u8>> {
    let mut line = csv::Writer::from_writer(Vec::new());
    line.write_record(cells)?;
    Ok(line.into_inner()?)
}

fn row(entry: &Entry) -> [String; COLUMNS.len()] {
    let mut fields = json!(entry);
    let request = entry.messages.iter().flatten().rfind(|message| message["role"] == "user");
    fields["request"] = request.map(|message| message["content"].clone()).unwrap_or_default();
    COLUMNS.map(|(_, place)| fields.pointer(place).map(cell).unwrap_or_default())
}

fn write_suite(log: &Reader, config: &Config, folder: &Path) -> Result<()> {
    let (tools_path, cases_path) = (folder.join("tools.json"), folder.join("cases.jsonl"));
    ensure!(!tools_path.exists() && !cases_path.exists(), "{} already holds a suite", folder.display());
    let catalog = Catalog::new([log.request_tools()?, config.catalog()?.tools().to_vec()].concat())?;
    catalog.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let (mut cases, mut with_text, mut unknown) = (Vec::new(), 0, 0);
    log.for_each(|entry| {
        with_text += usize::from(entry.messages.is_some());
        if entry.messages.is_some() && !entry.record.menu.is_empty() && entry.record.finish != Finish::Length
        {
            match entry.calls.iter().all(|call| catalog.find(&call.name, call.server.as_deref()).is_some()) {
                true => cases.push(format!("{}\n", case(&entry))),
                false => unknown += 1,
            }
        }
        Ok(())
    })?;
    ensure!(with_text > 0, "the log holds no requests' text; serve with --log-text to keep it");
    ensure!(!catalog.is_empty(), "the log holds no tools; add the --tools that were served");
    if unknown > 0 {
        tracing::warn!("{unknown} requests are left out, because --tools lacks a tool that they called");
    }
    ensure!(!cases.is_empty(), "no logged request was offered these tools and answered in full");
    let tools: Value = catalog.tools().iter().map(|tool| definition(tool)).collect();
    paths::write_atomically(&tools_path, format!("{tools:#}\n").as_bytes())?;
    paths::write_atomically(&cases_path, cases.concat().as_bytes())?;
    eprintln!("wrote {} cases; each expects what the model answered, so review them", cases.len());
    Ok(())
}

fn definition(tool: &Tool) -> Value {
    let mut definition =
        json!({"name": tool.name, "description": tool.description, "inputSchema": tool.schema});
    if let Some(server) = &tool.server {
        definition["server"] = json!(server);
    }
    if !tool.examples.is_empty() {
        definition["examples"] = json!(tool.examples);
    }
    definition
}

fn case(entry: &Entry) -> Value {
    let expected = |call: &LoggedCall| {
        let mut expected = json!({"name": call.name, "arguments": call.arguments.as_ref().map(acceptable)});
        if let Some(server) = &call.server {
            expected["server"] = json!(server);
        }
        expected
    };
    let expect: Value = entry.calls.iter().map(expected).collect();
    json!({"id": entry.record.id, "tag": "model-labelled", "messages": entry.messages, "expect": expect})
}

/// A suite lists the acceptable values of each key, at every depth.
fn acceptable(value: &Value) -> Value {
    match value {
        Value::Object(fields) => Value::Object(
            fields.iter().map(|(key, value)| (key.clone(), json!([acceptable(value)]))).collect(),
        ),
        Value::Array(items) => items.iter().map(acceptable).collect(),
        other => other.clone(),
    }
}
