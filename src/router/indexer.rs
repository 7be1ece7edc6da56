//! Makes every [`Toolbox`], with one policy, one embedder and one cache of its vectors.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use super::error::RouteError;
use super::hashes::Hashes;
use super::toolbox::{Origin, Toolbox};
use crate::base::cancel::Cancel;
use crate::base::sync::lock;
use crate::catalog::Catalog;
use crate::policy::{Policy, Wording};
use crate::retrieval::{Embedder, Index, Persist, VectorCache};

pub struct Indexer {
    embedder: Arc<Embedder>,
    cache: VectorCache,
    policy: Policy,
    warned: Mutex<HashSet<String>>,
}

impl Indexer {
    pub fn new(embedder: Embedder, policy: Policy) -> Self {
        Self {
            cache: VectorCache::open(&embedder),
            embedder: embedder.into(),
            policy,
            warned: Mutex::default(),
        }
    }

    pub fn embedder(&self) -> &Arc<Embedder> {
        &self.embedder
    }

    pub fn wording(&self) -> Wording {
        self.policy.overlay.current().wording
    }

    /// A caller's hashes, with those that a request for `tools` would record now.
    pub fn hashes(&self, tools: &Catalog, caller: &Hashes) -> Hashes {
        caller.with_tools(tools, self.policy.overlay.current().digest(), &self.embedder)
    }

    /// The tools that a request with this toolset may call, for a path that needs no index.
    pub fn in_scope(&self, tools: &Arc<Catalog>, toolset: Option<&str>) -> Result<Arc<Catalog>> {
        let tools = &self.policy.overlay.current().apply(tools, &self.policy.scopes)?;
        self.policy.scopes.apply(tools, toolset.or(self.policy.toolset.as_deref()))
    }

    /// Indexes `tools` with their examples, for the default toolset.
    pub fn toolbox(&self, tools: Arc<Catalog>, persist: Persist, cancel: &Cancel) -> Result<Toolbox> {
        if persist == Persist::Disk && !tools.is_empty() {
            let declared = self.policy.overlay.current().apply(&tools, &self.policy.scopes)?;
            self.policy.phrases.iter().try_for_each(|phrase| phrase.call_in(&declared).map(drop))?;
            let is_new = |warning: &String| lock(&self.warned).insert(warning.clone());
            self.policy
                .warnings(&tools)
                .into_iter()
                .filter(is_new)
                .for_each(|warning| tracing::warn!("{warning}"));
        }
        let (toolset, examples) = (self.policy.toolset.clone(), self.policy.examples.current());
        let overlay = self.policy.overlay.current();
        self.build(Origin { tools, toolset, examples, overlay, persist }, cancel)
    }

    /// A toolbox of some of the tools of `whole`.
    pub fn subset(&self, whole: &Toolbox, tools: Arc<Catalog>) -> Result<Toolbox> {
        self.build(Origin { tools, ..whole.origin.clone() }, &Cancel::default())
    }

    /// The toolbox for one request: `toolbox` itself, unless the request selects another toolset or the
    /// side files have changed. Whatever outlives a request calls this before each one.
    pub fn current(
        &self,
        toolbox: &Arc<Toolbox>,
        toolset: Option<&str>,
        cancel: &Cancel,
    ) -> Result<Arc<Toolbox>, RouteError> {
        self.policy.scopes.check(toolset).map_err(|error| RouteError::BadRequest(error.to_string()))?;
        let toolset = toolset.map(String::from).or(self.policy.toolset.clone());
        let (examples, overlay) = (self.policy.examples.current(), self.policy.overlay.current());
        let mut variants = lock(&toolbox.variants);
        let serves = |built: &&Arc<Toolbox>| {
            let origin = &built.origin;
            origin.toolset == toolset
                && origin.examples.is_same(&examples)
                && origin.overlay.is_same(&overlay)
        };
        if let Some(found) = [toolbox].into_iter().chain(variants.get(&toolset)).find(serves) {
            return Ok(found.clone());
        }
        let origin = Origin { toolset: toolset.clone(), examples, overlay, ..toolbox.origin.clone() };
        let variant = Arc::new(self.build(origin, cancel)?);
        // The cache of requests' own lists expects each to take about one index, so those keep one variant.
        variants.retain(|_, _| toolbox.is_persistent());
        variants.insert(toolset, variant.clone());
        Ok(variant)
    }

    fn build(&self, origin: Origin, cancel: &Cancel) -> Result<Toolbox> {
        let declared = origin.overlay.apply(&origin.tools, &self.policy.scopes)?;
        let tools = origin.examples.apply(&declared);
        let is_unchanged = tools.iter().map(Arc::as_ptr).eq(declared.tools().iter().map(Arc::as_ptr));
        let catalog = if is_unchanged { declared } else { Arc::new(Catalog::new(tools)?) };
        let cancelled = || cancel.is_cancelled();
        let index = Index::build(catalog, self.embedder.clone(), &self.cache, origin.persist, &cancelled)?;
        Toolbox::new(index, origin, &self.policy)
    }
}
