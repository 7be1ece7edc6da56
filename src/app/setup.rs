//! Assembles the parts from the config, and gives each module only its own settings.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytesize::ByteSize;

use super::config::Config;
use super::daemon::Daemon;
use super::log;
use super::model::Model;
use super::recorder::Recorder;
use super::serve_settings::ServeSettings;
use super::served::Served;
use super::service::Service;
use super::warm_up::Room;
use crate::base::settings::Usage;
use crate::callers::{FallbackSettings, LengthCounter, Local, Scripted, Upstream};
use crate::catalog::Catalog;
use crate::llm::plan::{Plan, Shape, Wishes};
use crate::llm::{Device, DeviceChoice, Prompter};
use crate::machine::board::{self, Root};
use crate::machine::budget::Budget;
use crate::machine::measure::{self, Meter};
use crate::machine::scheduling;
use crate::mcp::Pool;
use crate::models::{self, Llm, Trained};
use crate::policy::{Examples, History, OverlayFiles, Policy, Thresholds, ValueLists};
use crate::retrieval::{Embedder, Fusion};
use crate::router::{Indexer, Options, Planner, Router, Strategy};

const SCRIPTED_BUDGET_TOKENS: usize = 400;
const DEFAULT_PREFIX_DISK: ByteSize = ByteSize::gib(1);
/// Decoding is bound by memory, so more threads than this only spin.
const MAX_DEFAULT_THREADS: usize = 8;
/// What a board sold with 8 GB reports as its total is a little over this.
const LARGE_BOARD_BYTES: u64 = 6_500 << 20;
const UNUSED_GPU: &str = "this binary was built without CUDA, so the Jetson's GPU stays idle; install the CUDA \
    package for your JetPack or build with scripts/run, or set --device cpu if that is what you want";

impl Config {
    pub fn root(&self) -> Root {
        Root::new(self.sysfs_root.clone())
    }

    /// The router's options where a request gives none.
    pub fn options(&self) -> Result<Options> {
        let dense_weight = match self.dense_weight {
            None if self.script.is_none() => models::dense_weight(self.embedder.as_deref())?,
            given => given,
        };
        Ok(Options {
            strategy: self.strategy.unwrap_or_default(),
            budget: self.budget.map(NonZeroUsize::get),
            top_k: only(&self.top_k, "--top-k")?.map(|k| k.get()),
            fusion: dense_weight.map_or_else(Fusion::default, Fusion::Weighted),
            rewrites: self.rewrite.unwrap_or_default(),
            min_confidence: Thresholds::default().with(&self.min_confidence),
            phrases: self.serve.phrases.clone().into(),
            prefill_speedup: self
                .prefill_tokens_per_s
                .zip(self.decode_tokens_per_s)
                .map(|(prefill, decode)| prefill / decode),
            ..Options::default()
        })
    }

    /// The tools of `--tools`. What had to be skipped or repaired goes to stderr.
    pub fn catalog(&self) -> Result<Arc<Catalog>> {
        let catalog = Catalog::load(&self.tools)?;
        catalog.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(Arc::new(catalog))
    }

    pub fn indexer(&self) -> Result<Indexer> {
        self.indexer_with(self.history_for_sets())
    }

    fn history_for_sets(&self) -> History {
        if self.sets == Some(true) { log::history(&self.serve.log_path()) } else { History::default() }
    }

    fn indexer_with(&self, history: History) -> Result<Indexer> {
        let trained = self.trained()?;
        let policy = Policy {
            trained_on: trained.as_ref().and_then(|trained| trained.catalog.clone()),
            scopes: self.scopes.clone(),
            toolset: self.toolset.clone(),
            examples: Examples::load(&self.examples)?,
            overlay: OverlayFiles::load(&self.overlay, self.confirm_destructive)?,
            values: ValueLists::load(&self.values)?.into(),
            thresholds: Thresholds::default().with(&self.min_confidence),
            phrases: self.serve.phrases.clone(),
            history,
            uses_sets: self.sets.unwrap_or_default(),
        };
        let files = || models::embedder(self.embedder.as_deref());
        let embedder = match (&self.script, trained) {
            (Some(_), _) => Embedder::hashed(),
            (None, Some(trained)) => Embedder::load(&trained.on_embedder(files()?)?)?,
            (None, None) => Embedder::load(&files()?)?,
        };
        Ok(Indexer::new(embedder, policy))
    }

    /// Reads the catalog files and starts the MCP servers, without waiting for those.
    pub fn served(&self) -> Result<Arc<Served>> {
        self.served_with(self.history_for_sets())
    }

    fn served_with(&self, history: History) -> Result<Arc<Served>> {
        let (files, pool) = (self.catalog()?, Pool::start(&self.mcp)?);
        Ok(Served::new(&self.tools, files, pool, self.indexer_with(history)?)?.into())
    }

    pub fn select_device(&self) -> Result<Device> {
        Device::select(self.device.unwrap_or_default())
    }

    /// Whether the hardware calls for the default fallback. Free memory plays no part, and on a
    /// Jetson nor does whether CUDA came up this time.
    pub fn is_accelerated(&self, device: &Device) -> bool {
        let root = self.root();
        let on_jetson =
            cfg!(feature = "cuda") && self.device != Some(DeviceChoice::Cpu) && board::is_jetson(&root);
        (*device != Device::Cpu || on_jetson) && board::memory(&root).total_bytes >= LARGE_BOARD_BYTES
    }

    pub fn model_name(&self) -> Result<Option<&str>> {
        Ok(only(&self.model, "--model")?.map(String::as_str))
    }

    /// The language model, pulled if it is missing.
    pub fn llm(&self, device: &Device) -> Result<Llm> {
        self.named_llm(self.model_name()?, device)
    }

    /// The language model of a name or a file, with the routing adapter of `--adapter`.
    pub fn named_llm(&self, spec: Option<&str>, device: &Device) -> Result<Llm> {
        let (trained, llm) = (self.trained()?, models::llm(spec, self.is_accelerated(device))?);
        match trained {
            Some(trained) => trained.on_llm(llm),
            None => Ok(llm),
        }
    }

    pub fn trained(&self) -> Result<Option<Trained>> {
        self.adapter.as_deref().map(Trained::read).transpose()
    }

    /// The same tools and examples, with `model`, the default embedder, and their shipped adapters.
    pub fn for_training(&self, model: &str) -> Self {
        let mut config = self.clone();
        (config.model, config.embedder, config.adapter) = (vec![model.into()], None, None);
        config
    }

    /// Reads the model's vocabulary, but not its weights. `budget` stands in for the model's own default.
    pub fn planner(&self, budget: Option<usize>) -> Result<Arc<Planner>> {
        if self.script.is_some() {
            return Ok(Planner::new(Arc::new(LengthCounter), budget.unwrap_or(SCRIPTED_BUDGET_TOKENS)).into());
        }
        let llm = models::vocabulary(self.model_name()?, self.is_accelerated(&self.select_device()?))?;
        Ok(Planner::new(Arc::new(Prompter::load(&llm)?), budget.unwrap_or(llm.budget)).into())
    }

    /// Applies `--cpus` and `--nice`. Only threads that start afterwards follow them.
    pub fn schedule(&self) -> Result<()> {
        if let Some(cpus) = &self.cpus {
            let unusable = cpus.confine()?;
            if !unusable.is_empty() {
                tracing::warn!("--cpus: the cores {unusable:?} are offline or not allowed");
            }
        }
        self.nice.map_or(Ok(()), scheduling::set_niceness)
    }

    /// Fits `llm` into the memory that there is now, or refuses it. Reads only the file's header.
    pub fn plan(&self, llm: &Llm, device: Device) -> Result<Plan> {
        let root = self.root();
        let held = measure::held_memory_bytes().filter(|_| !root.is_simulated()).unwrap_or(0);
        let bytes = |size: Option<ByteSize>| size.map(|size| size.as_u64());
        let reserve = bytes(self.reserve).unwrap_or(0);
        let budget = Budget::new(&board::memory(&root), held, bytes(self.memory), reserve);
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let wishes = Wishes {
            device,
            threads: self.threads.map_or(cores.min(MAX_DEFAULT_THREADS), NonZeroUsize::get),
            context_tokens: self.ctx.map(NonZeroUsize::get),
            kv_type: self.kv_type,
            prefix_cache_bytes: bytes(self.prefix_cache),
            prefix_disk_bytes: self.prefix_disk.unwrap_or(DEFAULT_PREFIX_DISK).as_u64(),
            embedder_bytes: models::embedder_bytes(self.embedder.as_deref())?,
            full_list_first: self.strategy == Some(Strategy::Full),
        };
        Ok(Plan::new(&llm.name, &Shape::of_llm(llm)?, &wishes, budget)?)
    }

    /// What makes this binary needlessly slow or unreliable here. Each is a cause, a semicolon, and a cure.
    pub fn machine_warnings(&self) -> Vec<String> {
        let root = self.root();
        let wants_gpu = self.device != Some(DeviceChoice::Cpu);
        let unused_gpu = wants_gpu && !cfg!(feature = "cuda") && board::is_jetson(&root);
        let release = board::release(&root).and_then(board::Release::warning);
        let others = [unused_gpu.then_some(UNUSED_GPU), release].into_iter().flatten().map(String::from);
        board::kernels().warning().into_iter().chain(others).collect()
    }

    /// The model, pulled if it is missing, and its plan. Warnings about the machine go to stderr.
    pub fn planned_llm(&self) -> Result<(Llm, Plan)> {
        let device = self.select_device()?;
        self.machine_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let llm = self.llm(&device)?;
        let plan = self.plan(&llm, device)?;
        Ok((llm, plan))
    }

    /// Loads whichever model answers. A daemon always prints its memory plan, and others only if memory is short.
    fn load_model(&self, meter: &Meter, is_daemon: bool) -> Result<Model> {
        let meter = meter.clone();
        if let Some(upstream) = Upstream::new(&self.upstream)? {
            return Ok(Model::upstream(
                upstream,
                self.planner(Some(Upstream::DEFAULT_BUDGET_TOKENS))?,
                meter,
            ));
        }
        if let Some(script) = &self.script {
            let (caller, planner) = (Scripted::load(script)?, self.planner(None)?);
            let room = Room { memory_tokens: usize::MAX, disk_tokens: 0 };
            let fallback = self.remote_fallback();
            return Model::local(|| backed(Router::new(caller, planner, meter), fallback), 0, room);
        }
        let (llm, plan) = self.planned_llm()?;
        let (plan, fallback) = self.with_fallback(&llm, plan)?;
        if is_daemon || plan.reduced {
            tracing::info!("memory plan: {plan}");
        }
        let (engine, bytes) = (plan.engine_settings(), llm.path.metadata()?.len());
        let token_bytes = Shape::read(&llm.path)?.kv_bytes(1, engine.kv_type).max(1) as usize;
        let room = Room {
            memory_tokens: engine.prefix_cache_bytes / token_bytes,
            disk_tokens: engine.prefix_disk_bytes as usize / token_bytes,
        };
        Model::local(move || backed(Local::router(&llm, &engine, meter)?, fallback), bytes, room)
    }

    /// Indexes the `served` tools and loads the model. Settings that no request could meet are refused here.
    pub fn service(&self, served: Arc<Served>, is_daemon: bool) -> Result<Service> {
        if self.mcp.recovers() && !self.mcp.executes() {
            tracing::warn!("--recover does nothing without --execute");
        }
        let (options, meter) = (self.options()?, Meter::start(&self.root()));
        let _loading = meter.begin();
        let model = self.load_model(&meter, is_daemon)?;
        let service = Service { model, served, meter: meter.clone(), root: self.root(), options };
        let ready = service.model.profile.check(&service.options).map_err(Into::into);
        ready.and_then(|()| service.served.refresh()).inspect_err(|_| service.stop())?;
        Ok(service)
    }

    /// The daemon's settings: the flags of `serve` over the config file's table.
    pub fn serve_settings(&self, flags: ServeSettings) -> Result<ServeSettings> {
        let settings = flags.over(self.serve.clone())?;
        let can_compare = !self.mcp.executes() && self.upstream.url.is_none();
        let conflict = "--compare-rate cannot be used with --execute or --upstream";
        ensure!(can_compare || settings.compare_rate() == 0.0, Usage(conflict.into()));
        Ok(settings)
    }

    pub fn daemon(&self, settings: &ServeSettings) -> Result<Arc<Daemon>> {
        if self.mcp.executes() && self.mcp.allow.is_empty() {
            tracing::warn!("--execute runs nothing until --allow names some tools");
        }
        let recorder = Recorder::start(settings)?;
        let served = self.served_with(log::history(&settings.log_path()))?;
        Ok(Daemon::new(self.service(served, true)?, recorder, settings).into())
    }
}

fn backed(router: Router, fallback: Option<FallbackSettings>) -> Result<Router> {
    match fallback {
        Some(fallback) => fallback.behind(router),
        None => Ok(router),
    }
}

fn only<'a, T>(values: &'a [T], flag: &str) -> Result<Option<&'a T>> {
    ensure!(values.len() <= 1, Usage(format!("only `bench` takes several values of {flag}")));
    Ok(values.first())
}
