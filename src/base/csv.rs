//! Cells of CSV that are safe to open in a spreadsheet.

use serde_json::Value;

/// The text of a cell. None of it can be taken for a formula.
pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => without_formulas(text),
        other => without_formulas(&other.to_string()),
    }
}

/// A spreadsheet may split at semicolons or tabs instead of commas, so each such part is guarded.
fn without_formulas(text: &str) -> String {
    let guarded = |part: &str| {
        let start = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        format!("{}{part}", if start.starts_with(['=', '+', '-', '@']) { "'" } else { "" })
    };
    text.split_inclusive([';', '\t', '\n', '\r']).map(guarded).collect()
}
