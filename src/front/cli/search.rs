//! `shortlist search`: the ranking and its parts.

use std::num::NonZeroUsize;

use anyhow::Result;

use super::input::{Report, for_each_request, printable};
use super::setup;
use super::table::table;
use crate::app::Config;
use crate::router::{Found, Request, search};

#[derive(clap::Args)]
pub struct Search {
    /// Text, or {"messages": [...]}; without it, one query is read from each line of stdin
    query: Option<String>,
    /// How many tools to show [default: 5, or as many as fit --budget]
    #[arg(short, value_name = "N")]
    k: Option<NonZeroUsize>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Search {
    pub fn run(self, config: &Config) -> Result<()> {
        let mut options = config.options()?;
        options.top_k = self.k.map(NonZeroUsize::get).or(options.top_k);
        let toolbox = setup::toolbox(&*setup::served(config)?)?;
        let planner = config.planner(None)?;
        for_each_request(self.query, self.json, |conversation| {
            let found = search(&planner, &toolbox, &Request { conversation, options: options.clone() })?;
            found.warnings.iter().for_each(|warning| tracing::warn!("{}", printable(warning)));
            Ok(Report { json: serde_json::to_value(&found)?, text: listing(&found) })
        })
    }
}

fn listing(found: &Found) -> String {
    let mut rows = vec![["tool", "score", "dense", "bm25", "tokens"].map(String::from).to_vec()];
    for tool in &found.tools {
        let name =
            tool.server.as_ref().map_or(tool.name.clone(), |server| format!("{server}: {}", tool.name));
        let scores = [tool.score, tool.dense, tool.bm25].map(|score| format!("{score:.3}"));
        rows.push([name].into_iter().chain(scores).chain([tool.tokens.to_string()]).collect());
    }
    format!("{}\n{} tokens, {:.1} ms", table(&rows, 1), found.tokens, found.latency_ms)
}
