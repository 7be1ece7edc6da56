//! Indexes the tool lists that requests bring.
//!
//! A list is indexed once, joined with the served tools, and then recognised by the digest of its
//! text. Nothing that derives from it reaches the disk.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::error::Error;
use super::queue::Ticket;
use super::served::Served;
use super::tool_list::ToolList;
use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::base::lru::SizedLru;
use crate::base::sync::lock;
use crate::catalog::Catalog;
use crate::machine::measure::{Meter, Reading, cpu_time};
use crate::retrieval::Persist;
use crate::router::{Planner, Toolbox};

const CACHE_BYTES: usize = 32 << 20;
/// What a byte of JSON comes to as parsed schemas, their grammars and their validators.
const BYTES_PER_JSON_BYTE: usize = 24;
/// What a catalog holds for each tool, apart from the tool.
const BYTES_PER_ENTRY: usize = 32;
/// Warnings about a list are repeated in each record, so only the first few are.
const MAX_WARNINGS: usize = 8;

/// The tools that one request may be offered.
#[derive(Clone)]
pub struct ResolvedTools {
    pub toolbox: Arc<Toolbox>,
    pub warnings: Vec<String>,
    /// Present if this request had to index them.
    pub indexing: Option<Indexing>,
}

/// What indexing a request's tools cost.
#[derive(Clone)]
pub struct Indexing {
    pub time: Duration,
    pub cpu: Duration,
    pub reading: Reading,
}

pub struct RequestTools {
    served: Arc<Served>,
    planner: Arc<Planner>,
    meter: Meter,
    /// By the digests of the list and of the catalog that it was joined with.
    known: Mutex<SizedLru<(Digest, Digest), ResolvedTools>>,
    /// One list is indexed at a time, so clients that send the same one share the work.
    indexing: tokio::sync::Mutex<()>,
}

impl RequestTools {
    pub fn new(served: Arc<Served>, planner: Arc<Planner>, meter: Meter) -> Self {
        let known = SizedLru::new(CACHE_BYTES).into();
        Self { served, planner, meter, known, indexing: Default::default() }
    }

    /// The estimated memory of the remembered lists.
    pub fn cached_bytes(&self) -> usize {
        lock(&self.known).size()
    }

    /// The client's tools followed by `beside_client_tools`, or `without_client_tools` if it sent none. The
    /// request's toolset and the latest examples apply.
    pub async fn offer(
        self: &Arc<Self>,
        list: Option<&ToolList>,
        without_client_tools: Arc<Toolbox>,
        beside_client_tools: Arc<Catalog>,
        toolset: Option<String>,
        ticket: &Ticket,
    ) -> Result<ResolvedTools, Error> {
        let offered = match list {
            Some(list) => self.joined(list, beside_client_tools, ticket).await?,
            None => ResolvedTools { toolbox: without_client_tools, warnings: Vec::new(), indexing: None },
        };
        let served = self.served.clone();
        let current = move |cancel: &Cancel| {
            let toolbox = served.indexer.current(&offered.toolbox, toolset.as_deref(), cancel)?;
            Ok(ResolvedTools { toolbox, ..offered })
        };
        ticket.blocking(current).await
    }

    async fn joined(
        self: &Arc<Self>,
        list: &ToolList,
        served: Arc<Catalog>,
        ticket: &Ticket,
    ) -> Result<ResolvedTools, Error> {
        let key = (list.digest, served.digest());
        let known = || lock(&self.known).get(&key).cloned();
        if let Some(known) = known() {
            return Ok(known);
        }
        let _turn = ticket.within(self.indexing.lock()).await?;
        if let Some(known) = known() {
            return Ok(known);
        }
        let (tools, list) = (self.clone(), list.clone());
        let index = move |cancel: &Cancel| {
            let (started, cpu, span) = (Instant::now(), cpu_time(), tools.meter.begin());
            let offered = tools.index(&list, &served, cancel)?;
            let bytes = offered.toolbox.index().bytes()
                + offered.toolbox.catalog().len() * BYTES_PER_ENTRY
                + list.json.len() * BYTES_PER_JSON_BYTE;
            // A list that is over the bound by itself is still kept, or each of its requests would index it.
            lock(&tools.known).insert(key, offered.clone(), bytes.min(CACHE_BYTES - 1));
            let (time, cpu) = (started.elapsed(), cpu_time().saturating_sub(cpu));
            Ok(ResolvedTools { indexing: Some(Indexing { time, cpu, reading: span.end() }), ..offered })
        };
        ticket.blocking(index).await
    }

    fn index(&self, list: &ToolList, served: &Catalog, cancel: &Cancel) -> Result<ResolvedTools, Error> {
        let (catalog, mut warnings) = list.joined(served).map_err(Error::bad_request)?;
        let toolbox =
            Arc::new(self.served.indexer.toolbox(Arc::new(catalog), Persist::MemoryOnly, cancel)?);
        self.planner.catalog_tokens(&toolbox)?;
        if warnings.len() > MAX_WARNINGS {
            let more = warnings.split_off(MAX_WARNINGS).len();
            warnings.push(format!("and {more} more warnings about the tools"));
        }
        Ok(ResolvedTools { toolbox, warnings, indexing: None })
    }
}
