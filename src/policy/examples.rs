//! Adds example requests to tools, from `--examples` files and from users' corrections, and recognises a
//! request that repeats an example.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::corrections::{self, Correction, wording};
use super::watched::{VERSION, Watched, read_versioned};
use crate::catalog::{Catalog, Tool};

/// No example is longer, so a longer request repeats none.
const MAX_REQUEST_BYTES: usize = 4000;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SideFile {
    version: Option<u32>,
    /// By `NAME` or `SERVER/NAME`.
    examples: BTreeMap<String, Vec<String>>,
}

/// The text of a side file with these examples.
pub fn side_file(examples: BTreeMap<String, Vec<String>>) -> Result<String> {
    Ok(serde_saphyr::to_string(&SideFile { version: Some(VERSION), examples })?)
}

/// The side files and the store of corrections.
#[derive(Default)]
pub struct Examples {
    files: Vec<Watched<SideFile>>,
    corrections: Option<Watched<Vec<Correction>>>,
}

impl Examples {
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let watch = |path: &PathBuf| Watched::load(path, |path: &Path| read_versioned(path));
        Ok(Self {
            files: files.iter().map(watch).collect::<Result<_>>()?,
            corrections: Some(corrections::watch()?),
        })
    }

    pub fn current(&self) -> ExampleSet {
        ExampleSet {
            files: self.files.iter().map(Watched::current).collect(),
            corrections: self.corrections.as_ref().map(Watched::current),
        }
    }
}

/// A snapshot of all the examples. It stays the same when their files change.
#[derive(Clone)]
pub struct ExampleSet {
    files: Vec<Arc<SideFile>>,
    corrections: Option<Arc<Vec<Correction>>>,
}

impl ExampleSet {
    /// Whether no file was read again between the two.
    pub fn is_same(&self, other: &Self) -> bool {
        self.files.iter().map(Arc::as_ptr).eq(other.files.iter().map(Arc::as_ptr))
            && self.corrections.as_ref().map(Arc::as_ptr) == other.corrections.as_ref().map(Arc::as_ptr)
    }

    /// The catalog's tools with their examples. A correction takes its request away from every other tool.
    pub fn apply(&self, catalog: &Catalog) -> Vec<Arc<Tool>> {
        let mut examples: Vec<Vec<String>> =
            catalog.tools().iter().map(|tool| tool.examples.clone()).collect();
        for (key, texts) in self.files.iter().flat_map(|file| &file.examples) {
            let texts = texts.iter().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
            tools_named(catalog, key).into_iter().for_each(|tool| examples[tool].extend(texts.clone()));
        }
        let corrections = self.corrections.iter().flat_map(|all| all.iter());
        let tool_of = |correction: &Correction| catalog.find(&correction.tool, correction.server.as_deref());
        let corrected: Vec<_> = corrections.filter_map(|one| Some((tool_of(one)?, &one.text))).collect();
        if !corrected.is_empty() {
            let taken: HashSet<_> = corrected.iter().map(|(_, text)| wording(text)).collect();
            examples.iter_mut().for_each(|texts| texts.retain(|text| !taken.contains(&wording(text))));
            corrected.into_iter().for_each(|(tool, text)| examples[tool].push(text.clone()));
        }
        let with_examples = |(tool, examples): (&Arc<Tool>, Vec<String>)| {
            if tool.examples == examples { tool.clone() } else { Arc::new(tool.with_examples(examples)) }
        };
        catalog.tools().iter().zip(examples).map(with_examples).collect()
    }

    pub fn warnings(&self, catalog: &Catalog) -> Vec<String> {
        let keys = self.files.iter().flat_map(|file| file.examples.keys());
        let unknown = keys.filter(|key| tools_named(catalog, key).is_empty());
        unknown.map(|key| format!("the examples of {key:?} name no tool of the catalog")).collect()
    }
}

/// The tools that a key of a side file names. The names themselves may hold slashes, so each split is tried.
fn tools_named(catalog: &Catalog, key: &str) -> Vec<usize> {
    let on_server =
        key.match_indices('/').filter_map(|(at, _)| catalog.find(&key[at + 1..], Some(&key[..at])));
    catalog.named(key).iter().copied().chain(on_server).collect()
}

/// Finds the tool whose example a request repeats. An example that several tools share finds none.
pub struct ExampleIndex(HashMap<String, Option<usize>>);

impl ExampleIndex {
    pub fn of(catalog: &Catalog) -> Self {
        let mut tools = HashMap::new();
        for (position, tool) in catalog.tools().iter().enumerate() {
            for words in tool.examples.iter().map(|text| wording(text)).filter(|words| !words.is_empty()) {
                let owner = tools.entry(words).or_insert(Some(position));
                *owner = owner.filter(|&owner| owner == position);
            }
        }
        Self(tools)
    }

    pub fn tool(&self, request: &str) -> Option<usize> {
        if self.0.is_empty() || request.len() > MAX_REQUEST_BYTES {
            return None;
        }
        *self.0.get(&wording(request))?
    }
}
