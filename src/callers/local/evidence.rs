//! Writes what the model makes of the best tools for each case of a suite, for `scripts/fit_judge.py` and
//! `training/calibrate.py`.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};

use super::session::Session;
use super::{Local, tuned};
use crate::base::cancel::Cancel;
use crate::catalog::Catalog;
use crate::chat::{Conversation, parse_messages};
use crate::llm::{Device, DeviceChoice, EngineSettings, KvType, TunedAppraisal};
use crate::models;
use crate::policy::Policy;
use crate::retrieval::{Embedder, Fusion, Persist, RankOptions};
use crate::router::{Control, Indexer, Options, Planner, Task, rank};

const CANDIDATES: usize = 4;

#[test]
#[ignore = "run by the scripts that fit a judge or a calibration"]
fn write_evidence() -> anyhow::Result<()> {
    let suite = PathBuf::from(env::var("JUDGE_SUITE")?);
    let catalog = &Arc::new(Catalog::load(&[suite.join("tools.json")])?);
    let embedder = env::var("JUDGE_EMBEDDER").ok();
    let fusion = models::dense_weight(embedder.as_deref())?.map_or_else(Fusion::default, Fusion::Weighted);
    let indexer = Indexer::new(Embedder::load(&models::embedder(embedder.as_deref())?)?, Policy::default());
    let toolbox = &indexer.toolbox(catalog.clone(), Persist::MemoryOnly, &Cancel::default())?;
    let llm = models::llm(Some(&env::var("JUDGE_MODEL")?), false)?;
    let settings = EngineSettings {
        device: Device::select(DeviceChoice::Auto)?,
        threads: std::thread::available_parallelism()?.get(),
        context_tokens: 8192,
        full_context_tokens: 8192,
        kv_type: KvType::F16,
        prefix_cache_bytes: 2 << 30,
        full_prefix_cache_bytes: 0,
        device_cache_bytes: 0,
        prefix_disk_bytes: 0,
        prefix_folder: PathBuf::new(),
    };
    let mut local = Local::load(&llm, &settings)?;
    let planner = &Planner::new(local.engine.prompter().clone(), llm.budget);
    let is_for_adapter = env::var("JUDGE_ADAPTER").is_ok();
    let mut out = File::create(env::var("JUDGE_EVIDENCE")?)?;
    for line in fs::read_to_string(suite.join("cases.jsonl"))?.lines() {
        let case: Value = serde_json::from_str(line)?;
        let conversation: &Conversation = &parse_messages(&case["messages"])?.into_iter().collect();
        let opens = conversation.len() == conversation.system().len() + 1;
        let ranking = &rank(toolbox, conversation, RankOptions { k: catalog.len(), fusion })?;
        let (task, mut control) = (
            Task { toolbox, planner, conversation, options: &Options::default(), ranking },
            Control::default(),
        );
        let mut session = Session::new(&mut local.engine, &local.judge, &task, &mut control);
        let is_right = |tool| case["expect"][0]["name"] == catalog.label(tool);
        let mut candidates = Vec::new();
        for (rank, candidate) in ranking.whole.candidates.iter().enumerate() {
            if is_for_adapter {
                if rank < CANDIDATES {
                    let (_, prompt) = tuned::prompt(&session, conversation, candidate.tool)?;
                    let TunedAppraisal { call, need } =
                        session.engine.appraise_tuned(&prompt, None, &mut session.run)?;
                    let name = catalog.label(candidate.tool);
                    candidates
                        .push(json!({"name": name, "score": candidate.score, "odds": call, "need": need}));
                }
            } else if rank < CANDIDATES || is_right(candidate.tool) {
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
