//! Writes what the vote sees of a suite's cases, for `scripts/fit_judge.py`.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};

use super::Local;
use super::session::Session;
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::{Conversation, parse_messages};
use crate::llm::{Device, EngineSettings, KvType};
use crate::models;
use crate::policy::Policy;
use crate::retrieval::{Embedder, Persist, RankOptions};
use crate::router::{Control, Indexer, Options, Planner, Task, rank};

const CANDIDATES: usize = 4;

#[test]
#[ignore = "run by scripts/fit_judge.py"]
fn write_evidence() -> anyhow::Result<()> {
    let suite = PathBuf::from(env::var("JUDGE_SUITE")?);
    let catalog = &Arc::new(Catalog::load(&[suite.join("tools.json")])?);
    let indexer = Indexer::new(Embedder::load(&models::embedder(None)?)?, Policy::default());
    let toolbox = &indexer.toolbox(catalog.clone(), Persist::MemoryOnly, &Cancel::default())?;
    let llm = models::llm(Some(&env::var("JUDGE_MODEL")?), false)?;
    let settings = EngineSettings {
        device: Device::Cpu,
        threads: std::thread::available_parallelism()?.get(),
        context_tokens: 8192,
        full_context_tokens: 8192,
        kv_type: KvType::F16,
        prefix_cache_bytes: 2 << 30,
        full_prefix_cache_bytes: 0,
        prefix_disk_bytes: 0,
        prefix_folder: PathBuf::new(),
    };
    let mut local = Local::load(&llm, &settings)?;
    let planner = &Planner::new(local.engine.prompter().clone(), llm.budget);
    let mut out = File::create(env::var("JUDGE_EVIDENCE")?)?;
    for line in fs::read_to_string(suite.join("cases.jsonl"))?.lines() {
        let case: Value = serde_json::from_str(line)?;
        let conversation: &Conversation = &parse_messages(&case["messages"])?.into_iter().collect();
        let opens = conversation.len() == conversation.system().len() + 1;
        let ranking =
            &rank(toolbox, conversation, RankOptions { k: catalog.len(), ..RankOptions::default() })?;
        let (task, mut control) = (
            Task { toolbox, planner, conversation, options: &Options::default(), ranking },
            Control::default(),
        );
        let mut session = Session::new(&mut local.engine, &local.judge, &task, &mut control);
        let is_right = |tool| case["expect"][0]["name"] == catalog.label(tool);
        let mut candidates = Vec::new();
        for (rank, candidate) in ranking.whole.candidates.iter().enumerate() {
            if rank < CANDIDATES || is_right(candidate.tool) {
                let (appraisal, likelihood) = session.appraise(conversation, candidate.tool, opens)?;
                let (right, score, state) =
                    (is_right(candidate.tool), candidate.score, appraisal.hidden_state);
                candidates.push(json!({"right": right, "rank": rank, "score": score, "likelihood": likelihood, "state": state}));
            }
        }
        writeln!(out, "{}", json!({"id": case["id"], "candidates": candidates}))?;
    }
    Ok(())
}
