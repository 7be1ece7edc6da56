//! A catalog with labelled requests. Every label names a tool of the catalog, or loading fails.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use tracing::warn;

pub use super::case::Case;
use super::case::{Expected, Strictness, find_tool};
use super::sheet;
use crate::base::digest::Digest;
use crate::base::document;
use crate::base::text::read_text;
use crate::catalog::{Catalog, Tool};
use crate::chat::{Message, parse_messages};

pub const MAX_FILE_BYTES: u64 = 64 << 20;
const EXAMPLE_TOOLS: &str = include_str!("../../examples/robot/tools.json");
const EXAMPLE_CASES: &str = include_str!("../../examples/robot/cases.jsonl");

pub struct Suite {
    pub name: String,
    pub catalog: Arc<Catalog>,
    /// How many of the catalog's first tools are the suite's own. The rest are padding.
    pub own_tools: usize,
    pub cases: Vec<Case>,
}

impl Suite {
    /// The robot example, which is part of the binary.
    pub fn example() -> Result<Self> {
        let tools: Vec<Value> = serde_json::from_str(EXAMPLE_TOOLS)?;
        let tools = tools.iter().map(|tool| Tool::from_value(tool).map(Arc::new)).collect::<Result<_>>()?;
        let catalog = Arc::new(Catalog::new(tools)?);
        let cases = json_cases(EXAMPLE_CASES, &catalog)?;
        Ok(Self { name: "robot".into(), own_tools: catalog.len(), catalog, cases })
    }

    /// Reads a folder's `tools.json`, or else all its tool files, and its cases unless `cases` names others.
    pub fn load(folder: &Path, cases: Option<&Path>) -> Result<Self> {
        ensure!(folder.is_dir(), "the suite {} is not a folder", folder.display());
        let first = |names: &[&str]| names.iter().map(|name| folder.join(name)).find(|path| path.exists());
        let cases = (cases.map(Path::to_owned).or(first(&["cases.jsonl", "cases.csv", "cases.tsv"])))
            .with_context(|| format!("{} has no cases.jsonl or cases.csv", folder.display()))?;
        let catalog = Catalog::load(&[first(&["tools.json", "tools.yaml"]).unwrap_or(folder.into())])?;
        catalog.warnings().iter().for_each(|warning| warn!("{warning}"));
        let name = folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(Self { name, ..Self::with_cases(Arc::new(catalog), &cases)? })
    }

    /// Reads a file of cases, JSON Lines or CSV, for `catalog`.
    pub fn with_cases(catalog: Arc<Catalog>, path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let cases = if matches!(&*extension, "jsonl" | "ndjson" | "json") {
            json_cases(&document::read(path, MAX_FILE_BYTES)?, &catalog)
        } else {
            sheet::cases(&read_text(path, MAX_FILE_BYTES)?, &catalog)
        };
        let cases = cases.with_context(|| path.display().to_string())?;
        ensure!(!cases.is_empty(), "{} has no cases", path.display());
        let name = path.file_stem().unwrap_or_default().to_string_lossy().into();
        Ok(Self { name, own_tools: catalog.len(), catalog, cases })
    }

    /// Appends the tools of `decoys`, but for namesakes of the suite's own, which could be right too.
    pub fn pad(&mut self, decoys: &Catalog) -> Result<()> {
        let new = decoys.tools().iter().filter(|tool| self.catalog.named(&tool.name).is_empty());
        self.catalog = Arc::new(Catalog::new(self.catalog.tools().iter().chain(new).cloned().collect())?);
        Ok(())
    }

    /// Changes whenever a tool, a request or a label does.
    pub fn digest(&self) -> Digest {
        let cases = self.cases.iter().map(|case| {
            let messages: Vec<_> = case.conversation.iter().map(Message::to_json).collect();
            let expect: Vec<_> = case.expect.iter().map(|call| (call.tool, &call.arguments)).collect();
            // Other cases keep the digest that they had in runs that are already stored.
            let strictness = (case.strictness != Strictness::default()).then(|| json!(case.strictness));
            let labels = json!([case.id, case.tag, messages, expect]);
            format!("{labels}{}", strictness.map(|strictness| strictness.to_string()).unwrap_or_default())
        });
        Digest::of(cases.chain([self.catalog.digest().to_string(), self.own_tools.to_string()]))
    }
}

/// The objects of JSON Lines or of one JSON array, each with its place.
pub fn json_objects(text: &str) -> Result<Vec<(String, Value)>> {
    let text = &document::strict_json(text);
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut objects, mut line, mut counted) = (Vec::new(), 1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        let invalid =
            |error| anyhow!("invalid JSON from line {line}: {}", document::json_fault(text, &error));
        match values.next().transpose().map_err(invalid)? {
            None => return Ok(objects),
            Some(Value::Array(list)) => objects.extend((1..).map(|n| format!("entry {n}")).zip(list)),
            Some(value) => objects.push((format!("line {line}"), value)),
        }
    }
}

fn json_cases(text: &str, catalog: &Catalog) -> Result<Vec<Case>> {
    let mut ids = HashSet::new();
    let read = |(place, value): (String, Value)| {
        let case = json_case(&value, &place, catalog).with_context(|| place.clone())?;
        ensure!(ids.insert(case.id.clone()), "{place}: the id {:?} is used twice", case.id);
        Ok(case)
    };
    json_objects(text)?.into_iter().map(read).collect()
}

fn json_case(value: &Value, place: &str, catalog: &Catalog) -> Result<Case> {
    let word = |key: &str| match &value[key] {
        Value::Null => None,
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        other => Some(other.to_string()),
    };
    let expect =
        value["expect"].as_array().context("a case needs `expect`, a list of calls; [] means none")?;
    let flag = |key: &str, default: bool| match &value[key] {
        Value::Null => Ok(default),
        given => given.as_bool().with_context(|| format!("`{key}` must be true or false")),
    };
    let tag = word("tag");
    let Strictness { ordered, verbatim } = Strictness::of_tag(tag.as_deref());
    Ok(Case {
        id: word("id").unwrap_or(place.into()),
        tag,
        strictness: Strictness { ordered: flag("ordered", ordered)?, verbatim: flag("verbatim", verbatim)? },
        conversation: parse_messages(&value["messages"])?.into_iter().collect(),
        expect: expect.iter().map(|call| expected(call, catalog)).collect::<Result<_>>()?,
    })
}

fn expected(call: &Value, catalog: &Catalog) -> Result<Expected> {
    let name = call["name"].as_str().or(call.as_str()).context("an expected call needs a `name`")?;
    let arguments = match &call["arguments"] {
        Value::Null => None,
        Value::Object(arguments) => Some(arguments.clone()),
        _ => bail!("the `arguments` of {name:?} must be an object"),
    };
    Ok(Expected { tool: find_tool(catalog, name, call["server"].as_str())?, arguments })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_example_is_its_folder() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/robot");
        let (example, loaded) = (Suite::example().unwrap(), Suite::load(&folder, None).unwrap());
        assert_eq!((example.catalog.len(), example.cases.len()), (70, 130));
        assert_eq!((example.digest(), example.name), (loaded.digest(), loaded.name));
    }

    #[test]
    fn a_bad_case_is_named_by_its_line() {
        let catalog = Suite::example().unwrap().catalog;
        let good = r#"{"id": 1, "messages": [{"role": "user", "content": "hi"}], "expect": []}"#;
        for (bad, message) in [
            (good.into(), "line 3: the id \"1\" is used twice"),
            (good.replace("[]", r#"[{"name": "fly"}]"#), "line 3: the catalog has no tool named \"fly\""),
            (good.replace("expect", "expects"), "line 3: a case needs `expect`"),
            (good.replace("[]}", "[]"), "invalid JSON from line 3"),
            (good.replace("[]", r#"[], "ordered": "yes""#), "line 3: `ordered` must be true or false"),
        ] {
            let error = format!("{:#}", json_cases(&format!("{good}\n\n{bad}\n"), &catalog).unwrap_err());
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn a_case_is_strict_by_its_own_word_or_else_by_its_tag() {
        let catalog = Suite::example().unwrap().catalog;
        for (keys, ordered, verbatim) in [
            (r#""tag": "multi""#, false, false),
            (r#""tag": "steps""#, true, false),
            (r#""tag": "verbatim", "ordered": true"#, true, true),
            (r#""tag": "steps", "ordered": false, "verbatim": true"#, false, true),
        ] {
            let case =
                format!(r#"{{{keys}, "messages": [{{"role": "user", "content": "hi"}}], "expect": []}}"#);
            assert_eq!(json_cases(&case, &catalog).unwrap()[0].strictness, Strictness { ordered, verbatim });
        }
    }
}
