//! Writes what the vote sees of a suite's cases, for `scripts/fit_judge.py`.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::turn::Turn;
use super::{Control, Request};
use crate::app::config::Config;
use crate::base::cancel::Cancel;
use crate::chat::{Role, parse_messages};
use crate::machine::measure::{Meter, Record};
use crate::retrieval::Persist;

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
    let toolbox = config.indexer()?.toolbox(config.catalog()?, Persist::MemoryOnly, &Cancel::default())?;
    let mut router = config.router(Meter::start(&config.root()))?;
    let mut out = File::create(env::var("JUDGE_EVIDENCE")?)?;
    for line in fs::read_to_string(suite.join("cases.jsonl"))?.lines() {
        let case: Value = serde_json::from_str(line)?;
        let request = Request { messages: parse_messages(&case["messages"])?, ..Request::default() };
        let opens = request.messages.iter().filter(|message| message.role != Role::System).count() == 1;
        let mut turn = Turn::new(&mut router, &toolbox, &request, Control::default(), Record::default());
        let mut tools: Vec<_> =
            turn.rank(toolbox.catalog().len())?.candidates.into_iter().enumerate().collect();
        let is_right = |tool| case["expect"][0]["name"] == toolbox.catalog().label(tool);
        tools.retain(|(rank, candidate)| *rank < CANDIDATES || is_right(candidate.tool));
        let mut candidates = Vec::new();
        for &(rank, candidate) in &tools {
            let (leaning, likelihood) = turn.appraise(&request.messages, candidate.tool, opens)?;
            candidates.push(json!({
                "right": is_right(candidate.tool), "rank": rank, "score": candidate.score, "dense": candidate.dense,
                "similarity": toolbox.index().similarity(tools[0].1.tool, candidate.tool),
                "likelihood": likelihood, "state": leaning.hidden_state,
            }));
        }
        router.engine.end_request();
        writeln!(
            out,
            "{}",
            json!({"id": case["id"], "tag": case["tag"], "opens": opens, "candidates": candidates})
        )?;
    }
    Ok(())
}
