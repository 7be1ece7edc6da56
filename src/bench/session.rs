//! A whole run: its models, its settings and its folder, with retrieval first and then each model.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::plan::{Design, Stage};
use super::progress::interrupt;
use super::ranking;
pub use super::run::Rig;
use super::run::{Runner, planned_trials};
use super::store::{Header, Settings, Sitting, Store};
use super::suite::Suite;
use crate::base::cancel::Cancel;
use crate::base::digest::Digest;
use crate::base::settings::Usage;
use crate::callers::{FallbackSettings, Local};
use crate::llm::EngineSettings;
use crate::machine::measure::{Conditions, Meter, Setup};
use crate::models::Llm;
use crate::retrieval::{Fusion, Persist};
use crate::router::Toolbox;

/// Runs without `--out` go under this folder, each in one named for its settings.
const DEFAULT_FOLDER: &str = "bench-results";

pub struct Session {
    rig: Rig,
    suite: Suite,
    toolbox: Toolbox,
    stages: Vec<Stage>,
    pub store: Store,
}

impl Session {
    /// Plans the run and opens its folder.
    pub fn open(rig: Rig, suite: Suite, design: Design, warm: usize, out: Option<&Path>) -> Result<Self> {
        let Rig { llms, indexer, options, .. } = &rig;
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
        let checksums = llms.iter().map(|(llm, _)| Ok((llm.name.clone(), llm.sha256()?)));
        let settings = Settings {
            suite_sha256: suite.digest().to_string(),
            policy_sha256: policy_digest(&rig, &toolbox).to_string(),
            design,
            embedder: indexer.embedder().name().into(),
            dense_weight: if let Fusion::Weighted(weight) = options.fusion { Some(weight) } else { None },
            budget: options.budget,
            top_k: options.top_k,
            max_tokens: options.max_tokens,
            warm,
            models: checksums.collect::<Result<_>>()?,
            platform: platform(&rig)?,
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
        Ok(Self { rig, suite, toolbox, stages, store })
    }

    /// Does what is left to do. Whatever it finished is in the store, even if it fails.
    pub fn run(&mut self) -> Result<()> {
        interrupt();
        self.announce();
        if self.rig.llms.is_empty() && self.store.results.header.sittings.is_empty() {
            self.begin_sitting(Setup::default())?;
        }
        ranking::run(&self.suite, &self.toolbox, &mut self.store)?;
        for (llm, engine) in self.rig.llms.clone() {
            let results = &self.store.results;
            let done = results.trials.iter().filter(|trial| trial.slot.model == llm.name).count();
            if done < results.header.planned_trials {
                self.run_model(&llm, &engine)?;
            }
        }
        Ok(())
    }

    fn announce(&self) {
        let results = &self.store.results;
        let (suite, tools, folder) = (&self.suite.name, self.suite.catalog.len(), results.folder.display());
        let cases: HashSet<_> = self.stages.iter().flat_map(|stage| &stage.cases).collect();
        let (done, planned) = (results.trials.len(), results.header.planned_trials * self.rig.llms.len());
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
        let mut router = Local::router(llm, engine, Meter::start(&self.rig.root))?;
        if let Some(fallback) = self.rig.fallbacks.get(&llm.name) {
            router = fallback.behind(router)?;
        }
        let ran = Runner::new(&llm.name, router, &self.suite, &self.rig, &mut self.store).run(&self.stages);
        if let Some(sitting) = self.store.results.header.sittings.last_mut() {
            sitting.after = Some(Conditions::capture(&self.rig.root, setup));
        }
        ran.and(self.store.save_header())
    }

    fn begin_sitting(&mut self, setup: Setup) -> Result<Setup> {
        let header = &mut self.store.results.header;
        let setup = Setup { seed: header.settings.design.seed, ..setup };
        let before = Conditions::capture(&self.rig.root, setup.clone());
        let started = format!("{:.0}", jiff::Timestamp::now());
        header.sittings.push(Sitting { started, before, after: None });
        self.store.save_header().map(|()| setup)
    }
}

fn policy_digest(rig: &Rig, toolbox: &Toolbox) -> Digest {
    let rules = format!("{} {:?} {:?}", toolbox.catalog().digest(), toolbox.always(), rig.thresholds);
    let values = rig.value_files.iter().map(|path| std::fs::read(path).unwrap_or_default());
    let phrases =
        (!rig.options.phrases.is_empty()).then(|| format!("{:?}", rig.options.phrases).into_bytes());
    Digest::of(values.chain([rules.into_bytes()]).chain(phrases))
}

fn platform(Rig { llms, fallbacks, root, limits, .. }: &Rig) -> Result<BTreeMap<String, Value>> {
    let now = Conditions::capture(root, Setup::default());
    let engine = llms.first().map(|(_, engine)| engine);
    let facts: BTreeMap<String, Value> = serde_json::from_value(json!({
        "board": now.board.or(now.cpu.name),
        "power_mode": now.power_mode,
        "simulated": now.simulated,
        "device": engine.map(|engine| engine.device.to_string()),
        "threads": engine.map(|engine| engine.threads),
        "kv_type": llms.iter().map(|(_, engine)| engine.kv_type).collect::<Vec<_>>(),
        "kernels": now.kernels.compiled,
        "shortlist": now.shortlist_version,
        "llama_cpp_crate": now.llama_cpp_crate_version,
    }))?;
    let fallback = fallbacks.values().next().map(FallbackSettings::identity).transpose()?;
    Ok(facts.into_iter().chain(limits.clone()).chain(fallback.map(|one| ("fallback".into(), one))).collect())
}
