//! Writes what the vote sees of a suite's cases, for `scripts/fit_judge.py`.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::Local;
use super::session::Session;
use crate::app::Config;
use crate::base::cancel::Cancel;
use crate::chat::{Conversation, parse_messages};
use crate::retrieval::{Persist, RankOptions};
use crate::router::{Control, Options, Task, rank};

const CANDIDATES: usize = 4;

#[test]
#[ignore = "run by scripts/fit_judge.py"]
fn write_evidence() -> anyhow::Result<()> {
    let suite = PathBuf::from(env::var("JUDGE_SUITE")?);
    let mut config = Config::default();
    config.tools = vec![suite.join("tools.json")];
    config.model = env::var("JUDGE_MODEL").into_iter().collect();
    config.threads = env::var("JUDGE_THREADS").ok().and_then(|n| n.parse().ok());
    config.prefix_cache = Some(bytesize::ByteSize::gib(2));
    let toolbox = &config.indexer()?.toolbox(config.catalog()?, Persist::MemoryOnly, &Cancel::default())?;
    let ((llm, plan), planner) = (config.planned_llm()?, &config.planner(None)?);
    let (mut local, catalog) = (Local::load(&llm, &plan.engine_settings())?, toolbox.catalog());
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
