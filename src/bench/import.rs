//! Makes a suite from the question files of the Berkeley Function Calling Leaderboard (BFCL).
//!
//! BFCL gives each question its own few functions. They are pooled here, the first definition of each
//! name, and a question is kept only if the functions that answer it are the pooled ones.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::suite::{MAX_FILE_BYTES, json_objects};
use crate::base::document;
use crate::base::paths::write_atomically;
use crate::catalog::Tool;
use crate::chat::parse_messages;

const SOURCE: &str = "# Source\n\nQuestions, functions and labels of the Berkeley Function Calling Leaderboard \
    (UC Berkeley, Apache-2.0), pooled into one catalog by `shortlist bench import`. Choosing among all of \
    them is harder than BFCL's own task, so figures do not compare with the leaderboard's.\n";

#[derive(Default)]
pub struct Import {
    pub tools: Vec<Value>,
    pub cases: Vec<Value>,
    /// How many questions were left out, by the reason.
    pub skipped: BTreeMap<&'static str, usize>,
    positions: HashMap<String, usize>,
    ids: HashSet<String>,
}

impl Import {
    /// `answers` is the folder of BFCL's answers; by default `possible_answer` beside each file.
    pub fn read(files: &[PathBuf], answers: Option<&Path>) -> Result<Self> {
        let mut import = Self::default();
        for file in files {
            let name = file.file_name().unwrap_or_default();
            let category = name.to_string_lossy();
            let after_version = category.split_once("_v").and_then(|(_, rest)| rest.split_once('_'));
            let category = after_version.map_or(&*category, |(_, rest)| rest);
            let tag = category.trim_end_matches(".jsonl").trim_end_matches(".json");
            let questions = objects(file)?;
            let (mut truths, wants_no_call) = (HashMap::new(), tag.contains("irrelevance"));
            if !wants_no_call {
                let path = answers.map_or(file.with_file_name("possible_answer"), Path::to_owned).join(name);
                for (_, answer) in
                    objects(&path).context("the answers are needed; --answers names their folder")?
                {
                    truths.insert(answer["id"].to_string(), answer["ground_truth"].clone());
                }
            }
            for (place, question) in questions {
                let is_question = question["id"].is_string() && question["question"].is_array();
                ensure!(is_question, "{}, {place}: a BFCL question has `id` and `question`", file.display());
                let truth = truths.remove(&question["id"].to_string()).or(wants_no_call.then(|| json!([])));
                match import.case(&question, truth, tag) {
                    Ok(case) => import.cases.push(case),
                    Err(reason) => *import.skipped.entry(reason).or_default() += 1,
                }
            }
        }
        let reasons: Vec<_> = import.skipped.keys().copied().collect();
        ensure!(!import.cases.is_empty(), "no question can be used: {}", reasons.join("; "));
        Ok(import)
    }

    fn case(&mut self, question: &Value, truth: Option<Value>, tag: &str) -> Result<Value, &'static str> {
        let messages = match question["question"].as_array().map(Vec::as_slice) {
            Some([turn]) if turn.is_array() => turn,
            Some([first, ..]) if first.is_object() => &question["question"],
            _ => return Err("they have several turns"),
        };
        let functions = question["function"].as_array().map_or(&[][..], Vec::as_slice);
        let pooled: Vec<_> = functions.iter().filter(|function| self.pool(function)).collect();
        parse_messages(messages).map_err(|_| "their messages cannot be read")?;
        let truth = truth.ok_or("they have no answer")?;
        let mut expect = Vec::new();
        for call in truth.as_array().ok_or("their answer is no list of calls")? {
            let call = call.as_object().and_then(|call| call.iter().next()).filter(|call| call.1.is_object());
            let (name, arguments) = call.ok_or("their answer is no list of calls")?;
            if !pooled.iter().any(|function| function["name"] == **name) {
                return Err("their function is unusable, or an earlier one has its name");
            }
            expect.push(json!({"name": name, "arguments": arguments}));
        }
        if !self.ids.insert(question["id"].to_string()) {
            return Err("an earlier question has their id");
        }
        Ok(json!({"id": question["id"], "tag": tag, "messages": messages, "expect": expect}))
    }

    /// Adds a function if its name is new. Returns whether the pool has this very definition.
    fn pool(&mut self, function: &Value) -> bool {
        let Ok(Tool { name, .. }) = Tool::from_value(function) else { return false };
        let tool = json!({"name": name, "description": function["description"], "inputSchema": function["parameters"]});
        let position = *self.positions.entry(name).or_insert(self.tools.len());
        if position == self.tools.len() {
            self.tools.push(tool.clone());
        }
        self.tools[position] == tool
    }

    /// Never overwrites a suite.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let cases: String = self.cases.iter().map(|case| format!("{case}\n")).collect();
        let tools = serde_json::to_string_pretty(&self.tools)? + "\n";
        let files = [("tools.json", &*tools), ("cases.jsonl", &cases), ("SOURCE.md", SOURCE)];
        if let Some((name, _)) = files.iter().find(|(name, _)| folder.join(name).exists()) {
            bail!("{} already has {name}; choose another --out", folder.display());
        }
        files.iter().try_for_each(|(name, text)| write_atomically(&folder.join(name), text.as_bytes()))
    }
}

fn objects(path: &Path) -> Result<Vec<(String, Value)>> {
    json_objects(&document::read(path, MAX_FILE_BYTES)?).with_context(|| path.display().to_string())
}
