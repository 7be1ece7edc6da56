//! The tools that a request brings with it.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::digest::Digest;
use crate::catalog::{Catalog, Tool};

const MAX_REQUEST_TOOLS: usize = 2048;

/// The JSON array of a request's own tools, as it was sent. It is never empty.
#[derive(Clone)]
pub struct ToolList {
    pub json: Arc<str>,
    pub digest: Digest,
}

impl ToolList {
    pub fn new(json: &str) -> Result<Option<Self>> {
        match json.strip_prefix('[') {
            None if json == "null" => Ok(None),
            None => bail!("`tools` must be an array"),
            Some(rest) if rest.trim_start() == "]" => Ok(None),
            Some(_) => Ok(Some(Self { json: json.into(), digest: Digest::of([json]) })),
        }
    }

    /// The tools, and a warning for each that cannot be served. One such tool does not fail the rest.
    pub fn parse(&self) -> Result<(Vec<Arc<Tool>>, Vec<String>)> {
        let entries: Vec<&RawValue> = serde_json::from_str(&self.json)?;
        let count = entries.len();
        ensure!(count <= MAX_REQUEST_TOOLS, "{count} tools are over the limit of {MAX_REQUEST_TOOLS}");
        let (mut tools, mut warnings) = (Vec::new(), Vec::new());
        for (index, entry) in entries.iter().enumerate() {
            let place = || format!("tools[{index}]");
            let entry: Value = serde_json::from_str(entry.get()).with_context(place)?;
            let has_name = entry["function"]["name"].is_string() || entry["name"].is_string();
            let is_function = entry["type"].as_str().is_none_or(|kind| kind == "function");
            match Tool::from_value(&entry).with_context(place) {
                Ok(tool) => tools.push(Arc::new(tool)),
                Err(error) if is_function && !has_name => return Err(error),
                Err(error) => warnings.push(format!("{error:#}; it was left out")),
            }
        }
        ensure!(!tools.is_empty(), "no tool can be used: {}", warnings.first().map_or("", String::as_str));
        Ok((tools, warnings))
    }

    pub fn names(&self) -> Result<HashSet<String>> {
        Ok(self.parse()?.0.iter().map(|tool| tool.name.clone()).collect())
    }

    /// These tools and the served ones as one catalog. Where both have a name, the request's stands.
    pub fn joined(&self, served: &Catalog) -> Result<(Catalog, Vec<String>)> {
        let (own, mut warnings) = self.parse()?;
        let own = Catalog::new(own)?;
        warnings.extend_from_slice(own.warnings());
        let taken: HashSet<_> = own.tools().iter().map(|tool| &tool.name).collect();
        let others = served.tools().iter().filter(|tool| !taken.contains(&tool.name));
        Ok((Catalog::new(own.tools().iter().chain(others).cloned().collect())?, warnings))
    }
}
