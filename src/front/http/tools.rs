//! The served catalog, and the tool lists that requests bring.
//!
//! A list is indexed once, joined with the served tools, and then recognised by the digest of its
//! text. Nothing that derives from it reaches the disk.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use lru::LruCache;
use serde_json::Value;
use serde_json::value::RawValue;

use super::admission::Ticket;
use super::error::ApiError;
use super::lock;
use super::mcp::Offers;
use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::catalog::{Catalog, Tool};
use crate::machine::measure::{self, Meter, Reading};
use crate::retrieval::{Embedder, Persist};
use crate::router::{Indexer, Planner, Toolbox};

const MAX_REQUEST_TOOLS: usize = 2048;
const CACHE_BYTES: usize = 32 << 20;
/// What a byte of JSON comes to as parsed schemas, their grammars and their validators.
const BYTES_PER_JSON_BYTE: usize = 24;
/// What a catalog holds for each tool, apart from the tool.
const BYTES_PER_ENTRY: usize = 32;
/// Warnings about a list are repeated in each record, so only the first few are.
const MAX_WARNINGS: usize = 8;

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
}

/// The tools that one request may be offered.
#[derive(Clone)]
pub struct Offer {
    pub toolbox: Arc<Toolbox>,
    pub warnings: Vec<String>,
}

/// What indexing a request's tools cost.
pub struct Indexing {
    pub time: Duration,
    pub cpu: Duration,
    pub reading: Reading,
}

struct Lists {
    /// By the digests of the list and of the catalog that it was joined with. Each has its size.
    offers: LruCache<(Digest, Digest), (Offer, usize)>,
    bytes: usize,
}

pub struct Tools {
    indexer: Indexer,
    planner: Arc<Planner>,
    meter: Meter,
    served: Mutex<Arc<Toolbox>>,
    lists: Mutex<Lists>,
    /// One list is indexed at a time, so clients that send the same one share the work.
    indexing: tokio::sync::Mutex<()>,
}

impl Tools {
    /// Starts with an empty catalog.
    pub fn new(indexer: Indexer, planner: Arc<Planner>, meter: Meter) -> Result<Self> {
        let empty = Arc::new(Catalog::new(Vec::new())?);
        let served = Arc::new(indexer.toolbox(empty, Persist::Disk, &Cancel::default())?).into();
        let lists = Lists { offers: LruCache::unbounded(), bytes: 0 }.into();
        Ok(Self { indexer, planner, meter, served, lists, indexing: Default::default() })
    }

    pub fn embedder(&self) -> &Arc<Embedder> {
        self.indexer.embedder()
    }

    pub fn served(&self) -> Arc<Toolbox> {
        lock(&self.served).clone()
    }

    /// It may index, so it blocks.
    pub fn served_with_latest_examples(&self) -> Result<Arc<Toolbox>> {
        Ok(self.indexer.current(&self.served(), None, &Cancel::default())?)
    }

    /// Indexes `catalog` to the side, then swaps it in whole. Requests in progress keep the old one.
    pub(super) fn replace(&self, catalog: Arc<Catalog>) -> Result<Arc<Toolbox>> {
        let toolbox = self.index_served(catalog)?;
        *lock(&self.served) = toolbox.clone();
        Ok(toolbox)
    }

    /// Indexes tools that the user configured.
    pub(super) fn index_served(&self, catalog: Arc<Catalog>) -> Result<Arc<Toolbox>> {
        let _busy = self.meter.begin();
        let toolbox = Arc::new(self.indexer.toolbox(catalog, Persist::Disk, &Cancel::default())?);
        self.planner.catalog_tokens(&toolbox)?;
        Ok(toolbox)
    }

    /// The estimated memory of the remembered lists.
    pub fn cached_bytes(&self) -> usize {
        lock(&self.lists).bytes
    }

    pub fn is_in_scope(&self, tool: &Tool, toolset: Option<&str>) -> bool {
        self.indexer.offers(tool, toolset)
    }

    /// A request's own tools, followed by the served ones, under its toolset and the latest examples.
    pub async fn offer(
        self: &Arc<Self>,
        list: Option<&ToolList>,
        offers: Offers,
        toolset: Option<String>,
        ticket: &Ticket,
    ) -> Result<(Offer, Option<Indexing>), ApiError> {
        let ((offer, indexing), tools) = (self.joined_offer(list, offers, ticket).await?, self.clone());
        let current = move |cancel: &Cancel| {
            let toolbox = tools.indexer.current(&offer.toolbox, toolset.as_deref(), cancel)?;
            Ok((Offer { toolbox, ..offer }, indexing))
        };
        ticket.blocking(current).await
    }

    async fn joined_offer(
        self: &Arc<Self>,
        list: Option<&ToolList>,
        Offers { alone, beside_own: served }: Offers,
        ticket: &Ticket,
    ) -> Result<(Offer, Option<Indexing>), ApiError> {
        let Some(list) = list else { return Ok((Offer { toolbox: alone, warnings: Vec::new() }, None)) };
        let key = (list.digest, served.digest());
        let known = || lock(&self.lists).offers.get(&key).map(|(offer, _)| (offer.clone(), None));
        if let Some(known) = known() {
            return Ok(known);
        }
        let _turn = ticket.within(self.indexing.lock()).await?;
        if let Some(known) = known() {
            return Ok(known);
        }
        let (tools, list) = (self.clone(), list.clone());
        let index = move |cancel: &Cancel| {
            let (started, cpu, span) = (Instant::now(), measure::cpu_time(), tools.meter.begin());
            let offer = tools.index(&list, &served, cancel)?;
            let bytes = offer.toolbox.index_bytes()
                + offer.toolbox.catalog().len() * BYTES_PER_ENTRY
                + list.json.len() * BYTES_PER_JSON_BYTE;
            lock(&tools.lists).insert(key, offer.clone(), bytes);
            let cpu = measure::cpu_time().saturating_sub(cpu);
            Ok((offer, Some(Indexing { time: started.elapsed(), cpu, reading: span.end() })))
        };
        ticket.blocking(index).await
    }

    fn index(&self, list: &ToolList, served: &Catalog, cancel: &Cancel) -> Result<Offer, ApiError> {
        let (catalog, mut warnings) = joined(list, served).map_err(ApiError::bad)?;
        let toolbox = Arc::new(self.indexer.toolbox(Arc::new(catalog), Persist::MemoryOnly, cancel)?);
        self.planner.catalog_tokens(&toolbox)?;
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.split_off(MAX_WARNINGS).len();
            warnings.push(format!("and {more} more warnings about the tools"));
        }
        Ok(Offer { toolbox, warnings })
    }
}

/// A request's tools and the served ones as one catalog. Where both have a name, the request's stands.
pub fn joined(list: &ToolList, served: &Catalog) -> Result<(Catalog, Vec<String>)> {
    let (own, mut warnings) = list.parse()?;
    let own = Catalog::new(own)?;
    warnings.extend_from_slice(own.warnings());
    let taken: HashSet<_> = own.tools().iter().map(|tool| &tool.name).collect();
    let others = served.tools().iter().filter(|tool| !taken.contains(&tool.name));
    Ok((Catalog::new(own.tools().iter().chain(others).cloned().collect())?, warnings))
}

impl Lists {
    /// The newest list stays even if it is over the bound alone, or each of its requests would index it.
    fn insert(&mut self, key: (Digest, Digest), offer: Offer, bytes: usize) {
        self.bytes += bytes;
        self.bytes -= self.offers.put(key, (offer, bytes)).map_or(0, |(_, replaced)| replaced);
        while self.bytes > CACHE_BYTES && self.offers.len() > 1 {
            self.bytes -= self.offers.pop_lru().map_or(0, |(_, (_, evicted))| evicted);
        }
    }
}
