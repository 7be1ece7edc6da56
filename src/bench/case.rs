//! One labelled request of a suite.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::catalog::Catalog;
use crate::chat::Conversation;

#[derive(Clone, Debug, PartialEq)]
pub struct Case {
    pub id: String,
    pub tag: Option<String>,
    pub conversation: Conversation,
    /// Empty if no call is wanted.
    pub expect: Vec<Expected>,
    pub strictness: Strictness,
}

/// What a case asks beyond the usual rules, which take calls in any order and compare strings loosely.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Strictness {
    /// The calls must come in the order of their labels.
    pub ordered: bool,
    /// Strings must equal their labels exactly.
    pub verbatim: bool,
}

impl Strictness {
    /// What holds where a case says nothing but its tag.
    pub fn of_tag(tag: Option<&str>) -> Self {
        Self { ordered: tag == Some("steps"), verbatim: tag == Some("verbatim") }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    /// A position in the suite's catalog.
    pub tool: usize,
    /// The acceptable values of each argument. Absent if only the tool is labelled.
    pub arguments: Option<Map<String, Value>>,
}

impl Case {
    /// The distinct tools that the case wants called.
    pub fn tools(&self) -> BTreeSet<usize> {
        self.expect.iter().map(|expected| expected.tool).collect()
    }
}

/// The position of a tool that a label names.
pub fn find_tool(catalog: &Catalog, name: &str, server: Option<&str>) -> Result<usize> {
    catalog.find(name, server).with_context(|| {
        let labels: Vec<_> = catalog.named(name).iter().map(|&tool| catalog.label(tool)).collect();
        match server {
            _ if labels.is_empty() => format!("the catalog has no tool named {name:?}"),
            Some(server) => format!("the server {server:?} has no tool named {name:?}"),
            None => format!("several tools are named {name:?}; write one of {}", labels.join(", ")),
        }
    })
}
