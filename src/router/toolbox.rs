//! A catalog made ready for routing.
//!
//! The user's policy is applied here and nowhere else, so a tool that is out of scope is in no toolbox's
//! catalog, and no strategy or front end can offer it.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::withheld::Withheld;
use super::{RouteError, Thresholds};
use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::catalog::{Catalog, Tool};
use crate::chat::{Message, Role};
use crate::models::EmbedderFiles;
use crate::policy::{ExampleIndex, ExampleSet, Policy, ValueLists, Values};
use crate::retrieval::{Embedder, Index, Persist, RankOptions, Ranking, VectorCache};

/// Puts the tool of a repeated example ahead of any other, since scores reach about 1.
const TAUGHT_GAIN: f32 = 1.0;

/// An immutable catalog with its index.
pub struct Toolbox {
    index: Index,
    always: Vec<usize>,
    /// Present if some tools are out of scope.
    pub(super) withheld: Option<Withheld>,
    taught: ExampleIndex,
    values: Arc<ValueLists>,
    /// The tools came from the user's files, not from a request, so what derives from them may reach disk.
    pub(super) persistent: bool,
    /// The sum of the tools' tokens, for each vocabulary that has counted them.
    pub(super) tokens: Mutex<Vec<(Digest, usize)>>,
    /// What it was made from.
    source: Arc<Catalog>,
    toolset: Option<String>,
    lessons: ExampleSet,
    /// The same source under other toolsets or newer examples.
    variants: Mutex<HashMap<Option<String>, Arc<Toolbox>>>,
}

impl Toolbox {
    /// The tools in scope.
    pub fn catalog(&self) -> &Arc<Catalog> {
        self.index.catalog()
    }

    /// Every tool that it was made from, in scope or not. Only another toolbox may be made of these.
    pub fn source(&self) -> &Arc<Catalog> {
        &self.source
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// The memory that its indexes hold.
    pub fn index_bytes(&self) -> usize {
        self.index.bytes() + self.withheld.as_ref().map_or(0, |withheld| withheld.index.bytes())
    }

    /// The positions of the tools that every menu holds.
    pub fn always(&self) -> &[usize] {
        &self.always
    }

    /// The tool that has the conversation's last message, give or take its courtesies, among its examples.
    pub fn taught(&self, messages: &[Message]) -> Option<usize> {
        self.taught.tool(&messages.last().filter(|last| last.role == Role::User)?.content)
    }

    pub fn values(&self, messages: &[Message]) -> Values {
        self.values.current(messages)
    }

    /// The index's ranking, in favour of a repeated example's tool and of those that take a value named.
    pub fn rank(&self, messages: &[Message], options: &RankOptions) -> Result<Ranking> {
        let values = self.values(messages);
        let is_new = messages.last().is_some_and(|last| last.role == Role::User);
        self.index.rank_with(messages, options, &|request, scores| {
            values.boost(request, self.catalog(), scores);
            self.taught
                .tool(request)
                .filter(|_| is_new)
                .into_iter()
                .for_each(|tool| scores[tool] += TAUGHT_GAIN);
        })
    }
}

/// Makes every [`Toolbox`], with one policy, one embedder and one cache of its vectors.
pub struct Indexer {
    embedder: Arc<Embedder>,
    cache: VectorCache,
    policy: Policy,
    /// Only to warn of those that name no tool.
    thresholds: Thresholds,
    warned: Mutex<HashSet<String>>,
}

impl Indexer {
    pub fn load(files: &EmbedderFiles, policy: Policy, thresholds: Thresholds) -> Result<Self> {
        let embedder = Arc::new(Embedder::load(files)?);
        Ok(Self {
            cache: VectorCache::open(&embedder),
            embedder,
            policy,
            thresholds,
            warned: Mutex::default(),
        })
    }

    pub fn embedder(&self) -> &Arc<Embedder> {
        &self.embedder
    }

    /// Whether a tool is in scope, for a path that needs no index.
    pub fn offers(&self, tool: &Tool, toolset: Option<&str>) -> bool {
        self.policy.scopes.offers(tool, toolset.or(self.policy.toolset.as_deref()))
    }

    /// Indexes the tools that are in scope for the default toolset, with their examples.
    pub fn toolbox(&self, catalog: Arc<Catalog>, persist: Persist, cancel: &Cancel) -> Result<Toolbox> {
        if persist == Persist::Disk && !catalog.is_empty() {
            self.warn(&catalog);
        }
        self.build(catalog, self.policy.toolset.clone(), persist, cancel)
    }

    /// The toolbox for one request: `toolbox` itself, unless the request selects another toolset or the
    /// examples have changed. Whatever outlives a request calls this before each one.
    pub fn current(
        &self,
        toolbox: &Arc<Toolbox>,
        toolset: Option<&str>,
        cancel: &Cancel,
    ) -> Result<Arc<Toolbox>, RouteError> {
        self.policy.scopes.check(toolset).map_err(|error| RouteError::BadRequest(error.to_string()))?;
        let toolset = toolset.map(String::from).or(self.policy.toolset.clone());
        let lessons = self.policy.examples.current();
        let mut variants = toolbox.variants.lock().unwrap_or_else(PoisonError::into_inner);
        let serves = |built: &&Arc<Toolbox>| built.toolset == toolset && built.lessons.is_same(&lessons);
        if let Some(found) = [toolbox].into_iter().chain(variants.get(&toolset)).find(serves) {
            return Ok(found.clone());
        }
        let persist = if toolbox.persistent { Persist::Disk } else { Persist::MemoryOnly };
        let variant = Arc::new(self.build(toolbox.source.clone(), toolset.clone(), persist, cancel)?);
        // Requests' own lists are many, and their cache counts on each being about the size of one index.
        variants.retain(|_, _| toolbox.persistent);
        variants.insert(toolset, variant.clone());
        Ok(variant)
    }

    fn build(
        &self,
        source: Arc<Catalog>,
        toolset: Option<String>,
        persist: Persist,
        cancel: &Cancel,
    ) -> Result<Toolbox> {
        let (scopes, lessons) = (&self.policy.scopes, self.policy.examples.current());
        let index = |tools: Vec<Arc<Tool>>| {
            let is_unchanged = tools.iter().map(Arc::as_ptr).eq(source.tools().iter().map(Arc::as_ptr));
            let catalog = if is_unchanged { source.clone() } else { Arc::new(Catalog::new(tools)?) };
            Index::build(catalog, self.embedder.clone(), &self.cache, persist, &|| cancel.is_cancelled())
        };
        let offers = |tool: &Arc<Tool>| scopes.offers(tool, toolset.as_deref());
        let mut tools = lessons.apply(&source);
        let mut withheld = None;
        if !tools.iter().all(offers) {
            let index = index(tools.clone())?;
            withheld =
                Some(Withheld { is_offered: index.catalog().tools().iter().map(offers).collect(), index });
            tools.retain(offers);
        }
        let index = index(tools)?;
        let catalog = index.catalog();
        Ok(Toolbox {
            always: (0..catalog.len()).filter(|&tool| scopes.is_always(&catalog.tools()[tool])).collect(),
            taught: ExampleIndex::of(catalog),
            index,
            withheld,
            values: self.policy.values.clone(),
            persistent: persist == Persist::Disk,
            tokens: Mutex::default(),
            source,
            toolset,
            lessons,
            variants: Mutex::default(),
        })
    }

    /// Reports each part of the policy that names no tool, once.
    fn warn(&self, catalog: &Catalog) {
        let Policy { scopes, examples, values, .. } = &self.policy;
        let warnings = [
            scopes.warnings(catalog),
            examples.current().warnings(catalog),
            values.warnings(catalog),
            self.thresholds.warnings(catalog),
        ];
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        for warning in warnings.concat().into_iter().filter(|warning| warned.insert(warning.clone())) {
            eprintln!("warning: {warning}");
        }
    }
}
