//! The tools that a request brings with it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::digest::Digest;
use crate::base::text::head;
use crate::catalog::{Catalog, Tool};

const MAX_REQUEST_TOOLS: usize = 2048;
/// How much of an unknown name an error repeats.
const QUOTED_BYTES: usize = 256;

/// The JSON array of a request's own tools, as it was sent. It is never empty.
#[derive(Clone)]
pub struct ToolList {
    pub json: Arc<str>,
    /// Covers the text and `allowed`.
    pub digest: Digest,
    /// The only tools that may be offered, be they of this list or served ones.
    allowed: Option<Arc<BTreeSet<String>>>,
}

impl ToolList {
    pub fn new(json: &str) -> Result<Option<Self>> {
        match json.strip_prefix('[') {
            None if json == "null" => Ok(None),
            None => bail!("`tools` must be an array"),
            Some(rest) if rest.trim_start() == "]" => Ok(None),
            Some(_) => Ok(Some(Self { json: json.into(), digest: Digest::of([json]), allowed: None })),
        }
    }

    /// The same list, of which only the tools with these labels may be offered.
    pub fn only(&self, labels: Vec<String>) -> Self {
        let allowed = BTreeSet::from_iter(labels);
        let digest = Digest::of([&self.digest.0[..]].into_iter().chain(allowed.iter().map(String::as_bytes)));
        Self { json: self.json.clone(), digest, allowed: Some(allowed.into()) }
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
        let all = Catalog::new(own.tools().iter().chain(others).cloned().collect())?;
        let Some(allowed) = &self.allowed else { return Ok((all, warnings)) };
        let find = |label: &String| {
            let unknown = || {
                format!("`allowed_tools` names {:?}, which is not a usable tool", head(label, QUOTED_BYTES))
            };
            all.find(label, None).with_context(unknown)
        };
        let positions = allowed.iter().map(find).collect::<Result<BTreeSet<_>>>()?;
        Ok((Catalog::new(positions.into_iter().map(|tool| all.tools()[tool].clone()).collect())?, warnings))
    }
}
