//! A whole run: its models, its settings and its folder, with retrieval first and then each model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::plan::{Design, Stage};
use super::progress::interrupt;
use super::ranking;
use super::run::{Runner, planned_trials};
use super::store::{Header, Settings, Sitting, Store};
use super::suite::Suite;
use crate::app::config::Config;
use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::base::settings::Usage;
use crate::llm::EngineSettings;
use crate::machine::measure::{Conditions, Meter, Setup};
use crate::models::{self, Llm};
use crate::retrieval::{Fusion, Persist};
use crate::router::{Indexer, Options, Router, Toolbox};

/// Runs without `--out` go under this folder, each in one named for its settings.
const DEFAULT_FOLDER: &str = "bench-results";

pub struct Session<'a> {
    config: &'a Config,
    suite: Suite,
    options: Options,
    llms: Vec<(Llm, EngineSettings)>,
    indexer: Indexer,
    toolbox: Toolbox,
    stages: Vec<Stage>,
    pub store: Store,
}

impl<'a> Session<'a> {
    /// Plans the run and opens its folder. A design without strategies needs no language model.
    pub fn open(
        config: &'a Config,
        suite: Suite,
        design: Design,
        options: Options,
        warm: usize,
        out: Option<&Path>,
    ) -> Result<Self> {
        let llms = if design.strategies.is_empty() { Vec::new() } else { llms(config)? };
        let indexer = config.indexer()?;
        let toolbox = indexer.toolbox(suite.catalog.clone(), Persist::Disk, &Cancel::default())?;
        let hidden = suite.catalog.len() - toolbox.catalog().len();
        let advice = "bench needs them all, so give it a --config without `deny` or toolsets";
        ensure!(hidden == 0, Usage(format!("{hidden} of the suite's tools are out of scope; {advice}")));
        let stages = if llms.is_empty() {
            Vec::new()
        } else {
            design.stages(&suite, |a, b| toolbox.index().similarity(a, b))
        };
        ensure!(
            llms.is_empty() || !stages.is_empty(),
            "every case needs too many tools for a catalog of {}; start --sizes higher",
            design.sizes[0]
        );
        let settings = Settings {
            suite_sha256: suite.digest().to_string(),
            policy_sha256: policy_digest(config, &toolbox).to_string(),
            design,
            embedder: indexer.embedder().name().into(),
            dense_weight: if let Fusion::Weighted(weight) = options.fusion { Some(weight) } else { None },
            budget: options.budget,
            top_k: options.top_k,
            max_tokens: options.max_tokens,
            warm,
            models: llms
                .iter()
                .map(|(llm, _)| Ok((llm.name.clone(), llm.sha256()?)))
                .collect::<Result<_>>()?,
            platform: platform(config, &llms)?,
        };
        let folder = out.map_or(PathBuf::from(DEFAULT_FOLDER).join(settings.fingerprint()?), Path::to_owned);
        let header = Header {
            suite: suite.name.clone(),
            suite_tools: suite.catalog.len(),
            suite_cases: suite.cases.len(),
            planned_trials: planned_trials(&stages, &suite, &settings),
            planned_rankings: ranking::plan(&suite, &settings).len(),
            settings,
            ..Header::default()
        };
        ensure!(
            header.planned_trials + header.planned_rankings > 0,
            "no case wants a call, so there is nothing to retrieve"
        );
        let store = Store::open(&folder, header)?;
        Ok(Self { config, suite, options, llms, indexer, toolbox, stages, store })
    }

    /// Does what is left to do. Whatever it finished is in the store, even if it fails.
    pub fn run(&mut self) -> Result<()> {
        interrupt();
        self.announce();
        if self.llms.is_empty() && self.store.results.header.sittings.is_empty() {
            self.begin_sitting(Setup::default())?;
        }
        ranking::run(&self.suite, &self.toolbox, &mut self.store)?;
        for (llm, engine) in self.llms.clone() {
            let results = &self.store.results;
            if results.trials.iter().filter(|trial| trial.slot.model == llm.name).count()
                < results.header.planned_trials
            {
                self.run_model(&llm, &engine)?;
            }
        }
        Ok(())
    }

    fn announce(&self) {
        let results = &self.store.results;
        let (suite, tools, folder) = (&self.suite.name, self.suite.catalog.len(), results.folder.display());
        let mut cases: Vec<_> = self.stages.iter().flat_map(|stage| &stage.cases).collect();
        cases.sort();
        cases.dedup();
        let (done, planned) = (results.trials.len(), results.header.planned_trials * self.llms.len());
        let work = match planned {
            0 => "retrieval alone".into(),
            _ => format!("{} of {} cases, {planned} trials", cases.len(), self.suite.cases.len()),
        };
        let resumed = if done > 0 { format!(", which has {done} of them already") } else { String::new() };
        eprintln!("{suite}: {tools} tools, {work}; results go to {folder}{resumed}");
    }

    fn run_model(&mut self, llm: &Llm, engine: &EngineSettings) -> Result<()> {
        let setup = self.begin_sitting(Setup {
            model: llm.name.clone(),
            model_sha256: self.store.results.header.settings.models.get(&llm.name).cloned(),
            device: engine.device.to_string(),
            threads: engine.threads,
            ..Setup::default()
        })?;
        let router = Router::load(llm, engine, Meter::start(&self.config.root()))?;
        let runner =
            Runner::new(&llm.name, router, &self.suite, &self.indexer, &self.options, &mut self.store);
        let ran = runner.run(&self.stages);
        if let Some(sitting) = self.store.results.header.sittings.last_mut() {
            sitting.after = Some(Conditions::capture(&self.config.root(), setup));
        }
        ran.and(self.store.save_header())
    }

    fn begin_sitting(&mut self, setup: Setup) -> Result<Setup> {
        let header = &mut self.store.results.header;
        let setup = Setup { seed: header.settings.design.seed, ..setup };
        let before = Conditions::capture(&self.config.root(), setup.clone());
        header.sittings.push(Sitting {
            started: format!("{:.0}", jiff::Timestamp::now()),
            before,
            after: None,
        });
        self.store.save_header().map(|()| setup)
    }
}

/// Every model is found and fitted into memory before the first one runs.
fn llms(config: &Config) -> Result<Vec<(Llm, EngineSettings)>> {
    config.machine_warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    let device = config.select_device()?;
    let named = config.model.iter().map(|spec| Some(spec.as_str()));
    let mut llms = Vec::<(Llm, _)>::new();
    for spec in named.chain(config.model.is_empty().then_some(None)) {
        let mut llm = models::llm(spec, config.is_accelerated(&device))?;
        if llms.iter().any(|(other, _)| other.name == llm.name) {
            llm.name = format!("{} ({})", llm.name, llms.len() + 1);
        }
        let plan = config.plan(&llm, device.clone())?;
        // No prefix comes from disk, so cold is cold; and the cache may grow to hold all that is warmed.
        let mut engine = EngineSettings { prefix_disk_bytes: 0, ..plan.engine_settings() };
        if config.prefix_cache.is_none() {
            engine.prefix_cache_bytes += (plan.budget.bytes.saturating_sub(plan.total_bytes) / 2) as usize;
        }
        llms.push((llm, engine));
    }
    Ok(llms)
}

fn policy_digest(config: &Config, toolbox: &Toolbox) -> Digest {
    let rules = format!("{} {:?} {:?}", toolbox.catalog().digest(), toolbox.always(), config.min_confidence);
    let values = config.values.iter().map(|path| std::fs::read(path).unwrap_or_default());
    Digest::of(values.chain([rules.into_bytes()]))
}

fn platform(config: &Config, llms: &[(Llm, EngineSettings)]) -> Result<BTreeMap<String, Value>> {
    let now = Conditions::capture(&config.root(), Setup::default());
    let engine = llms.first().map(|(_, engine)| engine);
    let bytes = |size: Option<ByteSize>| size.map(|size| size.as_u64());
    Ok(serde_json::from_value(json!({
        "board": now.board.or(now.cpu.name),
        "power_mode": now.power_mode,
        "simulated": now.simulated,
        "device": engine.map(|engine| engine.device.to_string()),
        "threads": engine.map(|engine| engine.threads),
        "kv_type": llms.iter().map(|(_, engine)| engine.kv_type).collect::<Vec<_>>(),
        "ctx": config.ctx,
        "memory": bytes(config.memory),
        "reserve": bytes(config.reserve),
        "prefix_cache": bytes(config.prefix_cache),
        "kernels": now.kernels.compiled,
        "shortlist": now.shortlist_version,
        "llama_cpp_crate": now.llama_cpp_crate_version,
    }))?)
}
