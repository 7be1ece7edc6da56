//! A catalog made ready for routing.
//!
//! The owner's scopes are applied here and nowhere else. A tool that is out of scope is in no toolbox's
//! catalog, so no strategy or front end can offer it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::hashes::Hashes;
use crate::base::digest::Digest;
use crate::catalog::Catalog;
use crate::chat::Message;
use crate::policy::{ExampleIndex, ExampleSet, Overlay, Policy, Sets, ValueLists, Values};
use crate::retrieval::{Index, Persist};

/// What a toolbox was made from.
#[derive(Clone)]
pub(super) struct Origin {
    pub tools: Arc<Catalog>,
    pub toolset: Option<String>,
    pub examples: ExampleSet,
    pub overlay: Overlay,
    pub persist: Persist,
}

/// An immutable catalog with its index.
pub struct Toolbox {
    catalog: Arc<Catalog>,
    index: Index,
    /// The position in the index of each tool of the catalog, in rising order.
    positions: Vec<usize>,
    always: Vec<usize>,
    example_index: ExampleIndex,
    values: Arc<ValueLists>,
    /// By positions in the index.
    pub(super) sets: Sets,
    /// How often the model has been shown each tool of the catalog.
    pub(super) uses: Vec<u32>,
    pub(super) origin: Origin,
    /// The sum of the tools' tokens, for each vocabulary that has counted them.
    pub(super) tokens: Mutex<Vec<(Digest, usize)>>,
    /// The same tools under other toolsets or newer side files.
    pub(super) variants: Mutex<HashMap<Option<String>, Arc<Toolbox>>>,
}

impl Toolbox {
    pub(super) fn new(index: Index, origin: Origin, policy: &Policy) -> Result<Self> {
        let (all, toolset) = (index.catalog(), origin.toolset.as_deref());
        let catalog = policy.scopes.apply(all, toolset)?;
        Ok(Self {
            positions: (0..all.len())
                .filter(|&tool| policy.scopes.offers(&all.tools()[tool], toolset))
                .collect(),
            always: (0..catalog.len())
                .filter(|&tool| policy.scopes.is_always(&catalog.tools()[tool]))
                .collect(),
            example_index: ExampleIndex::of(&catalog),
            values: policy.values.clone(),
            sets: if policy.uses_sets { Sets::of(all, &policy.history) } else { Sets::default() },
            uses: policy.history.uses(&catalog),
            tokens: Mutex::default(),
            variants: Mutex::default(),
            catalog,
            index,
            origin,
        })
    }

    /// The tools in scope.
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    /// Every tool that it was made from, in scope or not. Only another toolbox may be made of these.
    pub fn source(&self) -> &Arc<Catalog> {
        &self.origin.tools
    }

    /// The index of every tool, in scope or not, so that a request for a denied one is recognised.
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub(super) fn position_in_index(&self, tool: usize) -> usize {
        self.positions[tool]
    }

    pub(super) fn position_in_scope(&self, indexed: usize) -> Option<usize> {
        self.positions.binary_search(&indexed).ok()
    }

    /// How alike two tools of the catalog are described, from about 0 to 1.
    pub fn similarity(&self, a: usize, b: usize) -> f32 {
        self.index.similarity(self.positions[a], self.positions[b])
    }

    /// The positions of the tools that every menu holds.
    pub fn always(&self) -> &[usize] {
        &self.always
    }

    /// The tool that has `request`, give or take its courtesies, among its examples.
    pub fn example_tool(&self, request: &str) -> Option<usize> {
        self.example_index.tool(request)
    }

    pub fn values(&self, messages: &[Message]) -> Values {
        self.values.current(messages)
    }

    pub fn overlay(&self) -> &Overlay {
        &self.origin.overlay
    }

    /// A caller's hashes, with those of these tools.
    pub(super) fn hashes(&self, caller: &Hashes) -> Hashes {
        caller.with_tools(self.source(), self.overlay().digest(), self.index.embedder())
    }

    /// The tools came from the owner's files, not from a request, so what derives from them may reach disk.
    pub fn is_persistent(&self) -> bool {
        self.origin.persist == Persist::Disk
    }
}
