//! What a catalog's cached tools will take, and how many of them the caches hold.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use super::config::Config;
use super::warm_up::room_for_tools;
use crate::llm::Prompter;
use crate::llm::plan::{Plan, Shape};
use crate::machine::budget::Megabytes;
use crate::models::Llm;
use crate::router::Planner;

/// Of a larger catalog, only this many tools are counted, at even steps.
const SAMPLED_TOOLS: usize = 500;

#[derive(Serialize)]
pub struct Footprint {
    tools: usize,
    tokens: usize,
    bytes: u64,
    /// How many tools of the mean size the warm-up keeps in each cache.
    in_memory: usize,
    on_disk: usize,
    /// To evaluate every tool once. Absent until `tune --save` has measured the device.
    seconds: Option<f32>,
}

impl Config {
    /// That of the tools of `--tools`, if there are any. It reads the model's vocabulary, but not its weights.
    pub fn footprint(&self, llm: &Llm, plan: &Plan) -> Result<Option<Footprint>> {
        let catalog = self.catalog()?;
        if catalog.is_empty() {
            return Ok(None);
        }
        let prompter = Arc::new(Prompter::load(llm)?.for_adapter_of(llm)?);
        let planner = Planner::new(prompter.clone(), llm.budget);
        let budget = self.budget.map_or(llm.budget, usize::from);
        // A tool that cannot be shortened to fit is never cached.
        let tokens_of = |tool| {
            let menu = planner.menu(&catalog, [tool], budget).ok()?;
            let block = || prompter.tuned_prompt(&[], &menu.entries[0].definition, false).ok();
            Some(if llm.adapter.is_some() { block()?.block_tokens() } else { menu.tokens() })
        };
        let (tools, engine) = (catalog.len(), plan.engine_settings());
        let sample = (0..tools).step_by(tools.div_ceil(SAMPLED_TOOLS));
        let tokens = sample.clone().filter_map(tokens_of).sum::<usize>() * tools / sample.len();
        let shape = Shape::read(&llm.path)?;
        let [bytes, token_bytes] = [tokens, 1].map(|tokens| shape.kv_bytes(tokens, engine.kv_type));
        let held = |room: u64| {
            let room_tokens = room_for_tools((room / token_bytes.max(1)) as usize);
            tools.min(room_tokens.saturating_mul(tools) / tokens.max(1))
        };
        let (in_memory, on_disk) = (held(engine.prefix_cache_bytes as u64), held(engine.prefix_disk_bytes));
        let seconds = self.prefill_tokens_per_s.map(|rate| tokens as f32 / rate);
        Ok(Some(Footprint { tools, tokens, bytes, in_memory, on_disk, seconds }))
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tools, tokens, in_memory, on_disk, .. } = self;
        write!(f, "{tools} tools, about {tokens} tokens and {} when all are cached", Megabytes(self.bytes))?;
        self.seconds.iter().try_for_each(|seconds| write!(f, ", which takes {seconds:.0} s"))?;
        write!(
            f,
            "\nroom for {in_memory} in memory (--prefix-cache), and {on_disk} on disk (--prefix-disk)"
        )?;
        if in_memory.max(on_disk) < tools {
            write!(f, "\nthe most used are kept, and any other is evaluated when a request reaches it")?;
        }
        Ok(())
    }
}
