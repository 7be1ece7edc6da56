//! The settings that commands share. Flags override the environment, which overrides the config file.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use serde::Deserialize;

use super::serve_settings::ServeSettings;
use crate::base::document::{self, Header};
use crate::base::settings::{Usage, list_or, one_or_many};
use crate::base::{http, paths};
use crate::callers::UpstreamSettings;
use crate::llm::{DeviceChoice, KvType};
use crate::machine::scheduling::Cpus;
use crate::mcp;
use crate::policy::{Phrase, Scopes, Threshold};
use crate::router::Strategy;

/// The version of the config file's format.
const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_THREADS: usize = 512;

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
    /// A file that gives tools units, bounds, confirmation and replies, read again when it changes; may be repeated
    #[arg(long, global = true, value_name = "FILE", env = "SHORTLIST_OVERLAY")]
    #[serde(deserialize_with = "one_or_many")]
    pub overlay: Vec<PathBuf>,
    /// Ask before calling any tool that MCP marks as destructive
    #[arg(long, global = true, env = "SHORTLIST_CONFIRM_DESTRUCTIVE")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub confirm_destructive: bool,
    #[command(flatten)]
    pub scopes: Scopes,
    /// Also offer the tools of this toolset
    #[arg(long, global = true, value_name = "NAME", env = "SHORTLIST_TOOLSET")]
    pub toolset: Option<String>,
    /// The language model: a name from `models list`, or a GGUF file
    #[arg(long, global = true, value_name = "NAME|FILE", env = "SHORTLIST_MODEL")]
    #[serde(deserialize_with = "one_or_many")]
    pub model: Vec<String>,
    /// A larger model that takes unsure requests and writes the text: a name, a GGUF file, a server's URL or
    /// `none` [default: Qwen3-4B with CUDA and 8 GB, unless --model is given]
    #[arg(
        long,
        global = true,
        value_name = "NAME|FILE|URL",
        env = "SHORTLIST_FALLBACK",
        hide_env_values = true
    )]
    pub fallback: Option<String>,
    /// The confidence under which the fallback takes a request, from 0 to 1 [default: 0.5]
    #[arg(long, global = true, value_name = "N", env = "SHORTLIST_FALLBACK_BELOW")]
    pub fallback_below: Option<f32>,
    /// The embedding model, by name
    #[arg(long, global = true, value_name = "NAME", env = "SHORTLIST_EMBEDDER")]
    pub embedder: Option<String>,
    /// A folder of adapters that were trained on your tools, to use in place of the shipped ones
    #[arg(long, global = true, value_name = "DIR", env = "SHORTLIST_ADAPTER")]
    pub adapter: Option<PathBuf>,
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
    #[arg(long, global = true, value_name = "[TOOL=]N", env = "SHORTLIST_MIN_CONFIDENCE")]
    #[arg(value_delimiter = ',')]
    #[serde(deserialize_with = "Threshold::list")]
    pub min_confidence: Vec<Threshold>,
    /// The weight of embeddings against BM25, from 0 to 1
    #[arg(long, global = true, value_name = "WEIGHT", env = "SHORTLIST_DENSE_WEIGHT")]
    pub dense_weight: Option<f32>,
    /// If no tool suits, have the model describe the one that it needs, and search for that [default: false]
    #[arg(long, global = true, value_name = "BOOL", env = "SHORTLIST_REWRITE")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub rewrite: Option<bool>,
    /// Let tools that were called together, in the log or in one example, lift one another [default: false]
    #[arg(long, global = true, value_name = "BOOL", env = "SHORTLIST_SETS")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    pub sets: Option<bool>,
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
    /// For tests: follow this script in place of a model, and load no weights
    #[arg(long, global = true, hide = true, value_name = "FILE", env = "SHORTLIST_SCRIPT")]
    #[serde(skip)]
    pub script: Option<PathBuf>,
    #[command(flatten)]
    pub mcp: mcp::Settings,
    #[command(flatten)]
    pub upstream: UpstreamSettings,
    #[arg(skip)]
    pub serve: ServeSettings,
    /// The device's rates, which `shortlist tune` measures.
    #[arg(skip)]
    pub(super) prefill_tokens_per_s: Option<f32>,
    #[arg(skip)]
    pub(super) decode_tokens_per_s: Option<f32>,
    #[arg(skip)]
    version: Option<u32>,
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
        let source = document::read(path, MAX_FILE_BYTES)?;
        let named = || format!("in the config file {}", path.display());
        document::from_toml::<Header>(&source).with_context(named)?.check(path, VERSION)?;
        let config = document::from_toml(&source).map_err(|error| misplaced_key(&source).unwrap_or(error));
        let mut config: Self = config.with_context(named)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let lists = [
            &mut config.tools,
            &mut config.values,
            &mut config.examples,
            &mut config.overlay,
            &mut config.mcp.files,
        ];
        let (serve, upstream) = (&mut config.serve, &mut config.upstream);
        let singles = [
            &mut config.adapter,
            &mut config.sysfs_root,
            &mut upstream.key_file,
            &mut serve.api_key_file,
            &mut serve.log,
        ];
        let files = lists.into_iter().flatten().chain(singles.into_iter().flatten());
        let located = |path: &Path| folder.join(paths::expand_home(path));
        files.for_each(|path| *path = located(path));
        let models = config.model.iter_mut().chain(&mut config.embedder).chain(&mut config.fallback);
        for model in models.filter(|model| located(model.as_ref()).is_file()) {
            *model = located(model.as_ref()).to_string_lossy().into();
        }
        config.config = Some(path.into());
        Ok(config)
    }

    fn over(self, file: Self) -> Self {
        Self {
            tools: list_or(self.tools, file.tools),
            values: list_or(self.values, file.values),
            examples: list_or(self.examples, file.examples),
            // A flag never lifts a guard of the config file.
            overlay: [file.overlay, self.overlay].concat(),
            confirm_destructive: self.confirm_destructive || file.confirm_destructive,
            scopes: self.scopes.and(file.scopes),
            toolset: self.toolset.or(file.toolset),
            model: list_or(self.model, file.model),
            fallback: self.fallback.or(file.fallback),
            fallback_below: self.fallback_below.or(file.fallback_below),
            embedder: self.embedder.or(file.embedder),
            adapter: self.adapter.or(file.adapter),
            strategy: self.strategy.or(file.strategy),
            budget: self.budget.or(file.budget),
            top_k: list_or(self.top_k, file.top_k),
            min_confidence: [file.min_confidence, self.min_confidence].concat(),
            dense_weight: self.dense_weight.or(file.dense_weight),
            rewrite: self.rewrite.or(file.rewrite),
            sets: self.sets.or(file.sets),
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
            script: self.script,
            mcp: self.mcp.over(file.mcp),
            upstream: self.upstream.over(file.upstream),
            ..file
        }
    }

    /// `--fallback`, if it is a server's address.
    pub(super) fn fallback_url(&self) -> Option<&str> {
        self.fallback.as_deref().filter(|spec| spec.contains("://"))
    }

    fn check(&self) -> Result<()> {
        let has_fallback = self.fallback.as_ref().is_some_and(|spec| !spec.eq_ignore_ascii_case("none"));
        ensure!(
            !has_fallback || self.upstream.url.is_none(),
            "--upstream answers every request, so it takes no --fallback"
        );
        self.fallback_url()
            .map(http::parse_url)
            .transpose()
            .map_err(|error| anyhow!("--fallback: {error}"))?;
        ensure!(
            (0.0..=1.0).contains(&self.fallback_below.unwrap_or(0.0)),
            "--fallback-below must be from 0 to 1"
        );
        self.mcp.check()?;
        self.upstream.base()?;
        self.serve.phrases.iter().try_for_each(Phrase::check)?;
        self.scopes.check(self.toolset.as_deref())?;
        let (weight, threads) = (self.dense_weight.unwrap_or(0.0), self.threads.map_or(1, NonZeroUsize::get));
        ensure!((0.0..=1.0).contains(&weight), "--dense-weight must be from 0 to 1");
        ensure!(threads <= MAX_THREADS, "--threads must be at most {MAX_THREADS}");
        ensure!(self.nice.is_none_or(|nice| (-20..=19).contains(&nice)), "--nice must be from -20 to 19");
        if let Some(root) = self.sysfs_root.as_ref().filter(|root| !root.is_dir()) {
            bail!("--sysfs-root {} is not a folder", root.display());
        }
        Ok(())
    }
}

/// Says where a key belongs, if the file has it under the wrong heading.
fn misplaced_key(source: &str) -> Option<anyhow::Error> {
    let top: toml::Table = source.parse().ok()?;
    let is_read = |heading: &str, key: &String, value: &toml::Value| {
        let setting = toml::Table::from_iter([(key.clone(), value.clone())]);
        let file = if heading.is_empty() {
            setting
        } else {
            [(heading.into(), setting.into())].into_iter().collect()
        };
        document::from_toml::<Config>(&file.to_string()).is_ok()
    };
    let headings = ["", "serve", "scopes", "mcp", "upstream"];
    headings.into_iter().find_map(|heading| {
        let table = if heading.is_empty() { &top } else { top.get(heading)?.as_table()? };
        let mut unread = table.iter().filter(|(key, value)| !is_read(heading, key, value));
        unread.find_map(|(key, value)| {
            match headings.into_iter().find(|other| is_read(other, key, value))? {
                "" => Some(anyhow!("`{key}` belongs at the top, before any heading such as [{heading}]")),
                other => Some(anyhow!("`{key}` belongs under the heading [{other}]")),
            }
        })
    })
}
