//! Takes one model through the stages of a plan, and decides what is cached when.
//!
//! Strategies take turns in short blocks. Each block starts with only the prefixes that an idle daemon
//! would have made, so no request finds a menu that it left behind under another strategy, size or repeat.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use super::attempt::{Bench, settle};
use super::plan::Stage;
use super::progress::{Progress, check_interrupt, interrupt};
use super::store::{Settings, Store, WarmUp};
use super::suite::Suite;
use super::trial::{Arm, Slot, Sweep, Variant, group};
use crate::callers::FallbackSettings;
use crate::catalog::Catalog;
use crate::chat::{Message, Role};
use crate::llm::{EngineSettings, Lane, Prefixes};
use crate::machine::board::Root;
use crate::machine::measure::millis;
use crate::models::Llm;
use crate::policy::Threshold;
use crate::retrieval::Persist;
use crate::router::{Control, Indexer, Options, Request, Router, Strategy, Warm};

const BLOCK_CASES: usize = 5;

/// The cases that one variant runs before the next has its turn.
pub struct Block {
    variant: Variant,
    repeat: usize,
    cases: Vec<usize>,
}

/// The blocks of a stage: cold requests first, then the variants in an order that keeps shifting.
pub fn blocks(stage: &Stage, suite: &Suite, settings: &Settings) -> Vec<Block> {
    let is_largest = settings.design.sizes.last() == Some(&stage.tools.len());
    let has_cold = |variant: &&Variant| match variant.strategy {
        _ if variant.sweep != Sweep::Size => false,
        Arm::Full => true,
        Arm::Oracle => false,
        // A short prompt costs the same from any catalog, and emptying its cache undoes the warm-up.
        _ => is_largest && stage.catalog == 0,
    };
    let cold = |variant: &Variant| Block {
        variant: Variant::new(Sweep::Cold, variant.strategy),
        repeat: 0,
        cases: vec![typical_case(stage, suite)],
    };
    let mut blocks: Vec<_> = stage.variants.iter().filter(has_cold).map(cold).collect();
    let mut variants = stage.variants.clone();
    variants.rotate_left((stage.catalog + stage.tools.len()) % stage.variants.len().max(1));
    for repeat in 0..settings.design.repeats {
        for cases in stage.cases.chunks(BLOCK_CASES) {
            blocks.extend(variants.iter().map(|&variant| Block { variant, repeat, cases: cases.into() }));
            variants.rotate_left(stage.variants.len().min(1));
        }
    }
    blocks
}

pub fn planned_trials(stages: &[Stage], suite: &Suite, settings: &Settings) -> usize {
    stages.iter().flat_map(|stage| blocks(stage, suite, settings)).map(|block| block.cases.len()).sum()
}

/// A case with the stage's commonest system prompt, and if possible one that wants a call.
fn typical_case(stage: &Stage, suite: &Suite) -> usize {
    let system = |&case: &usize| {
        Some(Vec::from_iter(suite.cases[case].conversation.system().iter().map(|m| &m.content)))
    };
    let alike =
        group(stage.cases.iter().copied(), system).into_values().max_by_key(Vec::len).unwrap_or_default();
    alike.into_iter().min_by_key(|&case| suite.cases[case].expect.is_empty()).unwrap_or(0)
}

/// What a run measures, and the settings that its results depend on.
pub struct Rig {
    /// None of them is loaded yet. Without any, retrieval is measured alone.
    pub llms: Vec<(Llm, EngineSettings)>,
    /// The fallback of each model that has one, by the model's name.
    pub fallbacks: BTreeMap<String, FallbackSettings>,
    pub indexer: Indexer,
    pub options: Options,
    /// Take a lookup with a wrong tool to have failed, and recover from it.
    pub recovers: bool,
    pub root: Root,
    pub thresholds: Vec<Threshold>,
    pub value_files: Vec<PathBuf>,
    /// The limits on memory and context that the user set, the checksums of `--adapter`, and the methods
    /// that were switched on, by name.
    pub limits: BTreeMap<String, serde_json::Value>,
}

pub struct Runner<'a> {
    model: &'a str,
    router: Router,
    suite: &'a Suite,
    rig: &'a Rig,
    store: &'a mut Store,
    /// The prefixes of single tools, which serve one stage after another.
    tool_prefixes: Prefixes,
    /// What each of the suite's tools took to warm.
    warm_ms: HashMap<usize, f64>,
    progress: Progress,
}

impl<'a> Runner<'a> {
    pub fn new(model: &'a str, router: Router, suite: &'a Suite, rig: &'a Rig, store: &'a mut Store) -> Self {
        let (tool_prefixes, warm_ms) = Default::default();
        let progress = Progress::new(model, 0.0);
        Self { model, router, suite, rig, store, tool_prefixes, warm_ms, progress }
    }

    /// Runs the trials that the store lacks.
    pub fn run(mut self, stages: &'a [Stage]) -> Result<()> {
        let done: HashSet<Slot> = self.store.results.trials.iter().map(|trial| trial.slot.clone()).collect();
        let mut pending: Vec<_> = stages.iter().map(|stage| (stage, self.pending(stage, &done))).collect();
        pending.retain(|(_, blocks)| !blocks.is_empty());
        self.progress = Progress::new(self.model, self.total_work(&pending));
        let is_cold_and_short =
            |block: &mut Block| block.variant.sweep == Sweep::Cold && block.variant.strategy != Arm::Full;
        for (stage, blocks) in &mut pending {
            for block in blocks.extract_if(.., is_cold_and_short) {
                let bench = self.bench(stage)?;
                self.rehearse(&bench, stage);
                self.router.forget_prefixes();
                self.block(&bench, stage, &block)?;
            }
        }
        pending.iter().try_for_each(|(stage, blocks)| self.stage(stage, blocks))
    }

    fn settings(&self) -> &Settings {
        &self.store.results.header.settings
    }

    fn slot(&self, stage: &Stage, block: &Block, case: usize) -> Slot {
        Slot {
            model: self.model.into(),
            variant: block.variant,
            size: stage.tools.len(),
            catalog: stage.catalog,
            turn: stage.turn,
            case: self.suite.cases[case].id.clone(),
            repeat: block.repeat,
        }
    }

    fn pending(&self, stage: &Stage, done: &HashSet<Slot>) -> Vec<Block> {
        let rest = |block: Block| {
            let is_new = |&case: &usize| !done.contains(&self.slot(stage, &block, case));
            let cases: Vec<_> = block.cases.iter().copied().filter(is_new).collect();
            (!cases.is_empty()).then_some(Block { cases, ..block })
        };
        blocks(stage, self.suite, self.settings()).into_iter().filter_map(rest).collect()
    }

    fn bench(&self, stage: &'a Stage) -> Result<Bench<'a>> {
        let _busy = self.router.meter().begin();
        let tools = stage.tools.iter().map(|&tool| self.suite.catalog.tools()[tool].clone()).collect();
        let toolbox =
            self.rig.indexer.toolbox(Arc::new(Catalog::new(tools)?), Persist::MemoryOnly, interrupt())?;
        self.router.planner().catalog_tokens(&toolbox)?;
        Ok(Bench {
            suite: self.suite,
            tools: &stage.tools,
            toolbox,
            options: &self.rig.options,
            recovers: self.rig.recovers,
        })
    }

    fn stage(&mut self, stage: &'a Stage, blocks: &[Block]) -> Result<()> {
        let bench = self.bench(stage)?;
        let conversation = self.suite.cases[typical_case(stage, self.suite)].conversation.clone();
        let typical = &Request { conversation, options: self.rig.options.clone() };
        self.router.caller().keep_prefixes(Lane::Full, &Prefixes::default());
        if self.is_warmed(stage, blocks) {
            self.warm_tools(&bench, stage, typical)?;
        } else if stage.tools.len() > self.settings().warm {
            // The targets were warmed in smaller catalogs, and must not be the only warm tools here.
            self.router.forget_prefixes();
        }
        self.router.caller().keep_prefixes(Lane::Short, &self.tool_prefixes);
        self.rehearse(&bench, stage);
        let at_rest = self.router.caller().prefixes();
        for block in blocks {
            if block.variant.strategy == Arm::Full && block.variant.sweep != Sweep::Cold {
                // What fails here fails again in each trial, which records it.
                _ = self.router.warm(&bench.toolbox, Warm::FullList, typical, interrupt());
            }
            self.router.caller().keep_prefixes(Lane::Short, &at_rest);
            self.block(&bench, stage, block)?;
        }
        Ok(())
    }

    fn is_warmed(&self, stage: &Stage, blocks: &[Block]) -> bool {
        stage.tools.len() <= self.settings().warm
            && blocks.iter().any(|block| matches!(block.variant.strategy, Arm::Auto | Arm::Routed))
    }

    fn warm_tools(&mut self, bench: &Bench, stage: &Stage, typical: &Request) -> Result<()> {
        let (catalog, size) = (stage.catalog, stage.tools.len());
        self.progress.begin(format!("warming {size} tools"));
        self.router.caller().keep_prefixes(Lane::Short, &self.tool_prefixes);
        let has_later_turns =
            stage.cases.iter().any(|&case| !self.suite.cases[case].conversation.is_opening());
        for (position, &tool) in stage.tools.iter().enumerate() {
            let started = Instant::now();
            _ = self.router.warm(&bench.toolbox, Warm::Tool(position), typical, interrupt());
            if has_later_turns {
                _ = self.router.warm(
                    &bench.toolbox,
                    Warm::ToolInConversation(position),
                    typical,
                    interrupt(),
                );
            }
            check_interrupt()?;
            if let std::collections::hash_map::Entry::Vacant(first_time) = self.warm_ms.entry(tool) {
                first_time.insert(millis(started.elapsed()));
                self.progress.advance(TOOL_WORK);
            }
        }
        self.tool_prefixes = self.router.caller().prefixes();
        let warm_ups = &mut self.store.results.header.warm_ups;
        warm_ups.retain(|old| (&*old.model, old.catalog, old.size) != (self.model, catalog, size));
        let ms = stage.tools.iter().map(|tool| self.warm_ms[tool]).sum();
        warm_ups.push(WarmUp { model: self.model.into(), catalog, size, ms });
        self.store.save_header()
    }

    /// An untimed request of no case. It pages the weights in, and caches what every prompt starts with.
    fn rehearse(&mut self, bench: &Bench, stage: &Stage) {
        let system = self.suite.cases[typical_case(stage, self.suite)].conversation.system();
        let conversation = system.iter().cloned().chain([Message::new(Role::User, "Hello")]).collect();
        let options = Options {
            strategy: Strategy::Auto,
            max_tokens: 1,
            fresh: true,
            is_rehearsal: true,
            ..self.rig.options.clone()
        };
        _ = self.router.answer(&bench.toolbox, &Request { conversation, options }, Control::new(interrupt()));
    }

    /// Saves each trial at once, or with a power sensor when the block's energy has settled.
    fn block(&mut self, bench: &Bench, stage: &Stage, block: &Block) -> Result<()> {
        let Variant { sweep, strategy, .. } = block.variant;
        let cold = if sweep == Sweep::Cold { ", cold" } else { "" };
        self.progress.begin(format!("{strategy} on {} tools{cold}", stage.tools.len()));
        self.router.meter().wait_for_idle();
        let mut unsettled = Vec::new();
        let ran = block.cases.iter().try_for_each(|&case| {
            check_interrupt()?;
            let slot = self.slot(stage, block, case);
            let attempt = bench.attempt(&mut self.router, slot, &self.suite.cases[case])?;
            self.progress.advance(work(block.variant, stage));
            if attempt.reading.is_none() {
                return self.store.add_trial(attempt.trial);
            }
            unsettled.push(attempt);
            Ok(())
        });
        settle(unsettled).into_iter().try_for_each(|trial| self.store.add_trial(trial)).and(ran)
    }

    fn total_work(&self, pending: &[(&Stage, Vec<Block>)]) -> f64 {
        let warmed = pending.iter().filter(|(stage, blocks)| self.is_warmed(stage, blocks));
        let tools: HashSet<_> = warmed.flat_map(|(stage, _)| &stage.tools).collect();
        let blocks =
            pending.iter().flat_map(|(stage, blocks)| blocks.iter().map(move |block| (stage, block)));
        let trials = blocks.map(|(stage, block)| block.cases.len() as f64 * work(block.variant, stage));
        trials.sum::<f64>() + tools.len() as f64 * TOOL_WORK
    }
}

/// Work is counted in the time that one tool's definition takes to evaluate. It serves only the time left.
const TOOL_WORK: f64 = 1.0;

fn work(variant: Variant, stage: &Stage) -> f64 {
    let size = stage.tools.len() as f64;
    // Attention makes each token of a long prompt dearer.
    let drag = 1.0 + size / 70.0;
    match (variant.sweep, variant.strategy) {
        (Sweep::Cold, Arm::Full) => size * drag,
        (Sweep::Needle, _) => (2.0 + size / stage.cases.len() as f64) * drag,
        (_, Arm::Full) => 2.0 * drag,
        (_, Arm::Menu) => 1.0 + variant.top_k.unwrap_or(4) as f64,
        _ => 2.0,
    }
}
