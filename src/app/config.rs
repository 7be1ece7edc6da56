//! The settings that commands share. Flags override the environment, which overrides the config file.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;

use crate::base::paths;
use crate::base::settings::{Usage, list_or, one_or_many};
use crate::base::text;
use crate::callers::upstream::{self, Upstream};
use crate::catalog::Catalog;
use crate::llm::plan::{Plan, Shape, Wishes};
use crate::llm::{Device, DeviceChoice, KvType, Prompter};
use crate::machine::board::{self, Root};
use crate::machine::budget::Budget;
use crate::machine::measure::{self, Meter};
use crate::machine::scheduling::{self, Cpus};
use crate::mcp;
use crate::models::{self, Llm};
use crate::policy::{Policy, Scopes};
use crate::retrieval::Fusion;
use crate::router::{Indexer, Options, Planner, Router, Strategy, Threshold, Thresholds};

/// The version of the config file's format.
const VERSION: i64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const DEFAULT_PREFIX_DISK: ByteSize = ByteSize::gib(1);
/// Decoding is bound by memory, so more threads than this only spin.
const MAX_DEFAULT_THREADS: usize = 8;
const MAX_THREADS: usize = 512;
/// What a board sold with 8 GB reports as its total is a little over this.
const LARGE_BOARD_BYTES: u64 = 6_500 << 20;
const UNUSED_GPU: &str = "this binary was built without CUDA, so the Jetson's GPU stays idle; install the CUDA \
    package for your JetPack or build with scripts/run, or set --device cpu if that is what you want";

// Each field is at once a flag, an environment variable and a key of the config file.
#[derive(Clone, Debug, Default, clap::Args, Deserialize)]
#[command(next_help_heading = "Common options")]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A file or folder of tools; may be repeated
    #[arg(long, global = true, value_name = "PATH", env = "SHORTLIST_TOOLS")]
    #[serde(deserialize_with = "one_or_many")]
    pub tools: Vec<PathBuf>,
    /// A file of the values that parameters take, read again when it changes; may be repeated
    #[arg(long, global = true, value_name = "FILE", env = "SHORTLIST_VALUES")]
    #[serde(deserialize_with = "one_or_many")]
    pub values: Vec<PathBuf>,
    /// A file of example requests for each tool, read again when it changes; may be repeated
    #[arg(long, global = true, value_name = "FILE", env = "SHORTLIST_EXAMPLES")]
    #[serde(deserialize_with = "one_or_many")]
    pub examples: Vec<PathBuf>,
    #[command(flatten)]
    pub scopes: Scopes,
    /// Also offer the tools of this toolset
    #[arg(long, global = true, value_name = "NAME", env = "SHORTLIST_TOOLSET")]
    pub toolset: Option<String>,
    /// The language model: a name from `models list`, or a GGUF file
    #[arg(long, global = true, value_name = "NAME|FILE", env = "SHORTLIST_MODEL")]
    #[serde(deserialize_with = "one_or_many")]
    pub model: Vec<String>,
    /// The embedding model, by name
    #[arg(long, global = true, value_name = "NAME", env = "SHORTLIST_EMBEDDER")]
    pub embedder: Option<String>,
    /// What the prompt lists [default: auto]
    #[arg(long, global = true, env = "SHORTLIST_STRATEGY")]
    pub strategy: Option<Strategy>,
    /// The most tokens that a menu of tools may take [default: the model's]
    #[arg(long, global = true, value_name = "TOKENS", env = "SHORTLIST_BUDGET")]
    pub budget: Option<NonZeroUsize>,
    /// The most tools in a menu; `bench` sweeps a list
    #[arg(long, global = true, value_name = "N", value_delimiter = ',', env = "SHORTLIST_TOP_K")]
    #[serde(deserialize_with = "one_or_many")]
    pub top_k: Vec<NonZeroUsize>,
    /// Make no call below this confidence, from 0 to 1; TOOL=N sets one tool's
    #[arg(
        long,
        global = true,
        value_name = "[TOOL=]N",
        value_delimiter = ',',
        env = "SHORTLIST_MIN_CONFIDENCE"
    )]
    #[serde(deserialize_with = "Threshold::list")]
    pub min_confidence: Vec<Threshold>,
    /// The weight of embeddings against BM25, from 0 to 1
    #[arg(long, global = true, value_name = "WEIGHT", env = "SHORTLIST_DENSE_WEIGHT")]
    pub dense_weight: Option<f32>,
    /// Where the model runs [default: auto]
    #[arg(long, global = true, env = "SHORTLIST_DEVICE")]
    pub device: Option<DeviceChoice>,
    /// CPU threads for the model [default: one for each core, up to 8]
    #[arg(long, global = true, value_name = "N", env = "SHORTLIST_THREADS")]
    pub threads: Option<NonZeroUsize>,
    /// The most tokens in a prompt and its reply [default: what fits, up to 8192, and 32768 for the full list]
    #[arg(long, global = true, value_name = "TOKENS", env = "SHORTLIST_CTX")]
    pub ctx: Option<NonZeroUsize>,
    /// The precision of the attention cache [default: f16, or q8 if memory is short]
    #[arg(long, global = true, env = "SHORTLIST_KV_TYPE")]
    pub kv_type: Option<KvType>,
    /// Memory for cached prefixes, such as 256MB; 0 turns the cache off [default: what fits, up to 336MiB]
    #[arg(long, global = true, value_name = "SIZE", env = "SHORTLIST_PREFIX_CACHE")]
    pub prefix_cache: Option<ByteSize>,
    /// Disk for the prefixes of catalog files; 0 keeps none [default: 1GiB]
    #[arg(long, global = true, value_name = "SIZE", env = "SHORTLIST_PREFIX_DISK")]
    pub prefix_disk: Option<ByteSize>,
    /// The memory to plan for, such as 2GB [default: what is available at the start]
    #[arg(long, global = true, value_name = "SIZE", env = "SHORTLIST_MEMORY")]
    pub memory: Option<ByteSize>,
    /// Memory to leave for programs that start later [default: 0]
    #[arg(long, global = true, value_name = "SIZE", env = "SHORTLIST_RESERVE")]
    pub reserve: Option<ByteSize>,
    /// The cores to run on, such as 2-5 [default: all]
    #[arg(long, global = true, value_name = "LIST", env = "SHORTLIST_CPUS")]
    pub cpus: Option<Cpus>,
    /// Niceness, from -20 (first) to 19 (last)
    #[arg(long, global = true, value_name = "N", allow_negative_numbers = true, env = "SHORTLIST_NICE")]
    pub nice: Option<i32>,
    /// Read /sys, /proc, /etc and /var under this folder, and mark figures as simulated
    #[arg(long, global = true, value_name = "DIR", env = "SHORTLIST_SYSFS_ROOT")]
    pub sysfs_root: Option<PathBuf>,
    /// The config file [default: shortlist/config.toml under XDG_CONFIG_HOME, if it exists]
    #[arg(long, global = true, value_name = "FILE", env = "SHORTLIST_CONFIG")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub mcp: mcp::Settings,
    #[command(flatten)]
    pub upstream: upstream::Settings,
    #[arg(skip)]
    pub serve: crate::front::http::Settings,
    /// The device's rates, which `shortlist tune` measures.
    #[arg(skip)]
    prefill_tokens_per_s: Option<f32>,
    #[arg(skip)]
    decode_tokens_per_s: Option<f32>,
    #[arg(skip)]
    version: Option<i64>,
}

impl Config {
    /// Fills what the flags and the environment left open from the config file, and checks the whole.
    pub fn resolve(self) -> Result<Self> {
        let default = Some(paths::config_dir().join("config.toml")).filter(|path| path.exists());
        let config = match self.config.clone().or(default) {
            Some(path) => self.over(Self::read(&path).map_err(|error| Usage(format!("{error:#}")))?),
            None => self,
        };
        config.check().map_err(|error| Usage(error.to_string()))?;
        Ok(config)
    }

    fn read(path: &Path) -> Result<Self> {
        let source = text::read_text(path, MAX_FILE_BYTES)?;
        let named = || format!("in the config file {}", path.display());
        // The version comes first: a newer file's unknown keys are not the cause to report.
        let table: toml::Table = source.parse().with_context(named)?;
        if let Some(version) = table.get("version").and_then(toml::Value::as_integer).filter(|&v| v > VERSION)
        {
            bail!("{} has version {version}, and this shortlist reads up to {VERSION}", path.display());
        }
        let mut config: Self = toml::from_str(&source).with_context(named)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let files = [&mut config.tools, &mut config.values, &mut config.examples].into_iter().flatten();
        files.chain(&mut config.sysfs_root).for_each(|path| *path = folder.join(&path));
        config
            .mcp
            .files
            .iter_mut()
            .chain(&mut config.upstream.key_file)
            .for_each(|path| *path = folder.join(&path));
        for model in config.model.iter_mut().filter(|model| folder.join(model).is_file()) {
            *model = folder.join(&model).to_string_lossy().into();
        }
        config.config = Some(path.into());
        Ok(config)
    }

    fn over(self, file: Self) -> Self {
        Self {
            tools: list_or(self.tools, file.tools),
            values: list_or(self.values, file.values),
            examples: list_or(self.examples, file.examples),
            scopes: self.scopes.and(file.scopes),
            toolset: self.toolset.or(file.toolset),
            model: list_or(self.model, file.model),
            embedder: self.embedder.or(file.embedder),
            strategy: self.strategy.or(file.strategy),
            budget: self.budget.or(file.budget),
            top_k: list_or(self.top_k, file.top_k),
            min_confidence: [file.min_confidence, self.min_confidence].concat(),
            dense_weight: self.dense_weight.or(file.dense_weight),
            device: self.device.or(file.device),
            threads: self.threads.or(file.threads),
            ctx: self.ctx.or(file.ctx),
            kv_type: self.kv_type.or(file.kv_type),
            prefix_cache: self.prefix_cache.or(file.prefix_cache),
            prefix_disk: self.prefix_disk.or(file.prefix_disk),
            memory: self.memory.or(file.memory),
            reserve: self.reserve.or(file.reserve),
            cpus: self.cpus.or(file.cpus),
            nice: self.nice.or(file.nice),
            sysfs_root: self.sysfs_root.or(file.sysfs_root),
            mcp: self.mcp.over(file.mcp),
            upstream: self.upstream.over(file.upstream),
            ..file
        }
    }

    fn check(&self) -> Result<()> {
        self.mcp.check()?;
        self.upstream.base()?;
        self.scopes.check(self.toolset.as_deref())?;
        ensure!(
            self.dense_weight.is_none_or(|w| (0.0..=1.0).contains(&w)),
            "--dense-weight must be from 0 to 1"
        );
        ensure!(
            self.threads.is_none_or(|n| n.get() <= MAX_THREADS),
            "--threads must be at most {MAX_THREADS}"
        );
        ensure!(self.nice.is_none_or(|nice| (-20..=19).contains(&nice)), "--nice must be from -20 to 19");
        if let Some(root) = self.sysfs_root.as_ref().filter(|root| !root.is_dir()) {
            bail!("--sysfs-root {} is not a folder", root.display());
        }
        Ok(())
    }

    pub fn root(&self) -> Root {
        Root::new(self.sysfs_root.clone())
    }

    /// The router's options where a request gives none.
    pub fn options(&self) -> Result<Options> {
        Ok(Options {
            strategy: self.strategy.unwrap_or_default(),
            budget: self.budget.map(NonZeroUsize::get),
            top_k: only(&self.top_k, "--top-k")?.map(|k| k.get()),
            fusion: self.dense_weight.map_or_else(Fusion::default, Fusion::Weighted),
            min_confidence: Thresholds::default().with(&self.min_confidence),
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
        catalog.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
        Ok(Arc::new(catalog))
    }

    pub fn indexer(&self) -> Result<Indexer> {
        let policy = Policy::load(self.scopes.clone(), self.toolset.clone(), &self.examples, &self.values)?;
        Indexer::load(
            &models::embedder(self.embedder.as_deref())?,
            policy,
            Thresholds::default().with(&self.min_confidence),
        )
    }

    pub fn select_device(&self) -> Result<Device> {
        Device::select(self.device.unwrap_or_default())
    }

    /// Whether the hardware calls for the larger default model. Free memory plays no part, and on a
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
        models::llm(self.model_name()?, self.is_accelerated(device))
    }

    /// The server of `--upstream`, if there is one.
    pub fn upstream(&self, meter: &Meter) -> Result<Option<Upstream>> {
        let connect = |base| Upstream::new(base, &self.upstream, self.planner()?, meter.clone());
        self.upstream.base()?.map(connect).transpose()
    }

    /// Reads the model's vocabulary, but not its weights.
    pub fn planner(&self) -> Result<Arc<Planner>> {
        let llm = self.llm(&self.select_device()?)?;
        Ok(Arc::new(Planner::new(Arc::new(Prompter::load(&llm)?), llm.budget)))
    }

    /// Applies `--cpus` and `--nice`. Only threads that start afterwards follow them.
    pub fn schedule(&self) -> Result<()> {
        if let Some(cpus) = &self.cpus {
            let unusable = cpus.confine()?;
            if !unusable.is_empty() {
                eprintln!("warning: --cpus: the cores {unusable:?} are offline or not allowed");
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
        Ok(Plan::new(&llm.name, &Shape::read(&llm.path)?, &wishes, budget)?)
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
        self.machine_warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
        let llm = self.llm(&device)?;
        let plan = self.plan(&llm, device)?;
        Ok((llm, plan))
    }

    /// Loads the model. Its plan is printed only if memory is short.
    pub fn router(&self, meter: Meter) -> Result<Router> {
        let (llm, plan) = self.planned_llm()?;
        if plan.reduced {
            eprintln!("memory plan: {plan}");
        }
        Router::load(&llm, &plan.engine_settings(), meter)
    }
}

fn only<'a, T>(values: &'a [T], flag: &str) -> Result<Option<&'a T>> {
    ensure!(values.len() <= 1, Usage(format!("only `bench` takes several values of {flag}")));
    Ok(values.first())
}
