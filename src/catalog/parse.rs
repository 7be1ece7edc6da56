//! Finds the tool definitions in the text of one file.
//!
//! JSON is parsed one tool at a time, which keeps the peak of memory low and gives each tool its line.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use super::limits::{MAX_DEPTH, MAX_TOOLS, Unusable};
use super::tool::Tool;
use crate::base::document::{json_fault, strict_json};

/// Keys that hold the list: in an MCP result or its JSON-RPC envelope, and in OpenAI and Gemini requests.
const WRAPPERS: [&str; 5] = ["tools", "result", "functions", "functionDeclarations", "function_declarations"];
const MAX_WRAPPERS: usize = 6;

/// What one file holds.
#[derive(Default)]
pub(super) struct Contents {
    pub tools: Vec<Tool>,
    /// Definitions that are well-formed but cannot be served, each with its place.
    pub skipped: Vec<String>,
    /// The first entry that is no tool definition, with its place.
    pub fault: Option<anyhow::Error>,
    /// The file is one page of an MCP listing, and not the last.
    pub has_next_page: bool,
}

impl Contents {
    fn add(&mut self, tool: Result<Tool>, place: impl FnOnce() -> String) {
        match tool {
            Ok(tool) => self.tools.push(tool),
            Err(error) if error.is::<Unusable>() => self.skipped.push(format!("{}: {error:#}", place())),
            Err(error) if self.fault.is_none() => self.fault = Some(error.context(place())),
            Err(_) => {}
        }
    }
}

/// Reads JSON or JSON Lines, with or without comments. The error is a fault of syntax.
pub(super) fn json(text: &str) -> Result<Contents> {
    let text = &strict_json(text);
    let mut reader = JsonReader { text, offset: 0, line: 1, contents: Contents::default() };
    let mut documents = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut end_of_last = 0;
    while let Some(document) = documents.next() {
        let document = document.map_err(|error| {
            // A line that lacks its last brace is noticed only on the next one.
            let start = reader.line_of(text[end_of_last..].trim_start());
            let fault = json_fault(text, &error);
            match end_of_last > 0 && start != error.line() {
                true => anyhow!("invalid JSON in the value that starts at line {start}: {fault}"),
                false => anyhow!("invalid JSON: {fault}"),
            }
        })?;
        end_of_last = documents.byte_offset();
        reader.entry(document.get(), MAX_WRAPPERS)?;
    }
    Ok(reader.contents)
}

struct JsonReader<'a> {
    text: &'a str,
    /// A position in `text` and its line, so that counting lines takes one pass in all.
    offset: usize,
    line: usize,
    contents: Contents,
}

impl JsonReader<'_> {
    fn entry(&mut self, entry: &str, depth: usize) -> Result<()> {
        if depth > 0 && entry.starts_with('[') {
            let list: Vec<&RawValue> = serde_json::from_str(entry)?;
            return list.iter().try_for_each(|item| self.entry(item.get(), depth - 1));
        }
        if depth > 0
            && let Ok(fields) = serde_json::from_str::<HashMap<String, &RawValue>>(entry)
            && let Some(list) =
                wrapped(|key| fields.get(key).map(|value| value.get()), |value| value.starts_with(['[', '{']))
        {
            self.contents.has_next_page =
                fields.get("nextCursor").is_some_and(|cursor| cursor.get() != "null");
            return self.entry(list, depth - 1);
        }
        let tool = match serde_json::from_str(entry) {
            Ok(value) => Tool::from_value(&value),
            // The syntax was checked above, so what remains is depth, or a number or escape out of range.
            Err(error) if error.to_string().starts_with("recursion") => {
                Err(Unusable(format!("a tool is nested more than {MAX_DEPTH} levels deep")).into())
            }
            Err(error) => Err(Unusable(format!("a tool cannot be read: {error} of its definition")).into()),
        };
        let line = self.line_of(entry);
        self.contents.add(tool, || format!("line {line}"));
        Ok(())
    }

    /// The line on which `part` starts. It is a slice of the text, not before the one asked about last.
    fn line_of(&mut self, part: &str) -> usize {
        let offset = part.as_ptr().addr() - self.text.as_ptr().addr();
        self.line += self.text[self.offset..offset].matches('\n').count();
        self.offset = offset;
        self.line
    }
}

/// The list of tools inside an object, if it is a wrapper.
fn wrapped<T>(field: impl Fn(&str) -> Option<T>, is_collection: impl Fn(&T) -> bool) -> Option<T> {
    // A tool may describe its `result`, while a named set of tools has `tools`.
    let keys = if field("name").is_some() { &WRAPPERS[..1] } else { &WRAPPERS };
    keys.iter().filter_map(|key| field(key)).find(is_collection)
}

/// Reads YAML, of one document or several. The error is a fault of syntax.
pub(super) fn yaml(text: &str) -> Result<Contents> {
    let options = serde_saphyr::options! {
        // An enum of `on` and `off`, or of `yes` and `no`, is text.
        strict_booleans: true,
        // So is a room called `007`, or a shelf called `3_1`.
        leading_zero_numbers_as_strings: true,
        allow_numeric_underscores: false,
        with_snippet: false,
        // The size of the file bounds these. The limits on aliases stay, since they bound expansion.
        budget: serde_saphyr::budget! {
            max_events: 20_000_000,
            max_nodes: 10_000_000,
            max_documents: MAX_TOOLS,
            max_depth: 2 * MAX_DEPTH,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(text, options).context("invalid YAML")?;
    let mut contents = Contents::default();
    for document in documents.iter().filter(|document| !document.is_null()) {
        yaml_entry(document, &mut contents)?;
    }
    Ok(contents)
}

fn yaml_entry(entry: &Value, contents: &mut Contents) -> Result<()> {
    if let Value::Array(list) = entry {
        return list.iter().try_for_each(|item| yaml_entry(item, contents));
    }
    if let Some(list) = wrapped(|key| entry.get(key), |value| value.is_array() || value.is_object()) {
        contents.has_next_page = !entry["nextCursor"].is_null();
        return yaml_entry(list, contents);
    }
    let number = contents.tools.len() + contents.skipped.len() + 1;
    ensure!(number <= MAX_TOOLS, "it is over the limit of {MAX_TOOLS} tools");
    contents.add(Tool::from_value(entry), || format!("entry {number}"));
    Ok(())
}
