//! Spreadsheet files: cases as a spreadsheet saves them, and CSV that is safe to open in one.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tracing::warn;

use super::case::{Case, Expected, find_tool};
use crate::base::csv::cell;
use crate::catalog::Catalog;
use crate::chat::Conversation;

const DELIMITERS: [u8; 4] = *b"|\t;,";
const BETWEEN_TOOLS: [char; 5] = [',', ';', '+', '|', '\n'];
const REQUEST_HEADINGS: [&str; 6] = ["request", "query", "prompt", "question", "utterance", "text"];
const TOOL_HEADINGS: [&str; 5] = ["tool", "toolname", "expected", "expectedtool", "function"];
const NO_TOOL: [&str; 4] = ["", "none", "-", "n/a"];
/// A title, notes and the header lie within this many rows of the top.
const HEAD_ROWS: usize = 20;

/// The trimmed cells of a row that is not empty.
struct Row {
    line: u64,
    cells: Vec<String>,
}

impl Row {
    fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }

    fn heading(&self, names: &[&str]) -> Option<usize> {
        self.cells.iter().position(|cell| {
            let word = cell.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
            names.contains(&word.strip_suffix('s').unwrap_or(&word))
        })
    }

    fn as_header(&self) -> Option<Columns> {
        let (request, tool) = (self.heading(&REQUEST_HEADINGS)?, self.heading(&TOOL_HEADINGS)?);
        Some(Columns { request, tool, tag: self.heading(&["tag"]) })
    }
}

struct Columns {
    request: usize,
    tool: usize,
    tag: Option<usize>,
}

/// Reads rows of a request and its tool. The delimiter is the one that makes sense of the most rows.
pub fn cases(text: &str, catalog: &Catalog) -> Result<Vec<Case>> {
    let plausibility = |rows: &Vec<Row>| {
        let head = || rows.iter().take(HEAD_ROWS).filter(|row| row.cells.len() > 1);
        let labelled = head().filter(|row| row.cells.iter().any(|cell| names_tools(cell, catalog)));
        (head().any(|row| row.as_header().is_some()), labelled.count(), head().count())
    };
    let readings = DELIMITERS.iter().map(|&delimiter| rows(text, delimiter)).collect::<Result<Vec<_>>>()?;
    let rows = readings.into_iter().max_by_key(plausibility).unwrap_or_default();
    let header =
        rows.iter().take(HEAD_ROWS).enumerate().find_map(|(at, row)| Some((row.as_header()?, at + 1)));
    let (columns, start) = header.map_or_else(|| without_header(&rows, catalog), Ok)?;
    let case = |row: &Row| {
        let request = row.cell(columns.request);
        ensure!(!request.is_empty(), "the request is empty");
        if row.cells.len() <= columns.tool {
            warn!("line {} has no cell for a tool, so it wants no call", row.line);
        }
        let tools = tools(row.cell(columns.tool), catalog)?;
        Ok(Case {
            id: format!("line {}", row.line),
            tag: columns.tag.map(|tag| row.cell(tag).to_owned()).filter(|tag| !tag.is_empty()),
            conversation: Conversation::of(request),
            expect: tools.into_iter().map(|tool| Expected { tool, arguments: None }).collect(),
            strictness: Default::default(),
        })
    };
    let body = rows[start..].iter().filter(|row| row.as_header().is_none());
    body.map(|row| case(row).with_context(|| format!("line {}", row.line))).collect()
}

fn rows(text: &str, delimiter: u8) -> Result<Vec<Row>> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let mut rows = Vec::new();
    for record in reader.into_records() {
        let record = record?;
        let cells: Vec<String> = record.iter().map(|cell| cell.trim().to_owned()).collect();
        // The reader's position is before the empty lines that it skipped.
        let line = record.position().map_or(0, |at| {
            at.line() + text[at.byte() as usize..].bytes().take_while(|&byte| byte == b'\n').count() as u64
        });
        let is_directive = (line == 1 && cells[0].starts_with("sep=")) || cells[0].starts_with("```");
        if !is_directive && cells.iter().any(|cell| !cell.is_empty()) {
            rows.push(Row { line, cells });
        }
    }
    Ok(rows)
}

/// The columns and the first row of cases, told from where the catalog's names stand.
fn without_header(rows: &[Row], catalog: &Catalog) -> Result<(Columns, usize)> {
    let head = || rows.iter().take(HEAD_ROWS);
    let width = head().map(|row| row.cells.len()).max().unwrap_or(0);
    let used: Vec<_> = (0..width).filter(|&column| head().any(|row| !row.cell(column).is_empty())).collect();
    let &[left, right] = &used[..] else {
        anyhow::bail!("two columns are needed, or a header that names `request` and `tool`");
    };
    let named = |column| head().filter(|row| names_tools(row.cell(column), catalog)).count();
    let (request, tool) = if named(left) > named(right) { (right, left) } else { (left, right) };
    let is_header = named(tool) > 0 && tools(rows[0].cell(tool), catalog).is_err();
    if is_header {
        warn!("line {} is taken as the header: {:?} is no tool", rows[0].line, rows[0].cell(tool));
    }
    Ok((Columns { request, tool, tag: None }, is_header.into()))
}

fn names_tools(cell: &str, catalog: &Catalog) -> bool {
    tools(cell, catalog).is_ok_and(|tools| !tools.is_empty())
}

/// The tools that a cell names: one, several, or none.
fn tools(cell: &str, catalog: &Catalog) -> Result<Vec<usize>> {
    // Spreadsheets capitalise the first letter of what is typed.
    let find = |name: &str| {
        let mut alike = (0..catalog.len()).filter(|&tool| catalog.label(tool).eq_ignore_ascii_case(name));
        find_tool(catalog, name, None)
            .or_else(|error| alike.next().filter(|_| alike.next().is_none()).ok_or(error))
    };
    match find(cell) {
        Ok(tool) => Ok(vec![tool]),
        Err(_) if NO_TOOL.contains(&&*cell.to_lowercase()) => Ok(Vec::new()),
        Err(_) => {
            cell.split(BETWEEN_TOOLS).map(str::trim).filter(|name| !name.is_empty()).map(find).collect()
        }
    }
}

/// Writes objects as CSV under the first one's keys. No text can be taken for a formula.
pub fn write(rows: &[Value]) -> Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let keys: Vec<_> =
        rows.first().and_then(Value::as_object).into_iter().flat_map(|row| row.keys()).collect();
    writer.write_record(&keys)?;
    for row in rows {
        writer.write_record(keys.iter().map(|key| cell(&row[key])))?;
    }
    Ok(writer.into_inner()?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::suite::Suite;
    use super::*;

    fn read_cases(text: &str) -> Result<Vec<(String, Vec<String>)>> {
        let catalog = Suite::example()?.catalog;
        let names = |case: &Case| case.expect.iter().map(|call| catalog.label(call.tool).into()).collect();
        Ok(cases(text, &catalog)?
            .iter()
            .map(|case| (case.conversation[0].content.clone(), names(case)))
            .collect())
    }

    #[test]
    fn every_way_of_saving_a_sheet_reads_the_same() {
        let want = vec![("Let go, now".into(), vec!["open_gripper".into()]), ("Hi".into(), vec![])];
        for text in [
            "request,tool\n\"Let go, now\",open_gripper\nHi,\n",
            "\"Let go, now\",open_gripper\nHi,none",
            "sep=;\nMy cases;\n;\n Tool ;Request\nOpen_gripper;Let go, now\n;Hi\n;\n",
            "\tid\tQuery\tExpected tool\tnotes\n\t1\tLet go, now\topen_gripper\tx\n\t2\tHi\t-\t\n",
            "```csv\nrequest,tool\n\"Let go, now\",open_gripper\nHi,\n```\n",
            "Anfrage;Werkzeug\nLet go, now;open_gripper\nHi;\n",
        ] {
            assert_eq!(read_cases(text).unwrap(), want, "{text}");
        }
    }

    #[test]
    fn a_cell_may_name_several_tools_and_an_unknown_one_gives_its_line() {
        let both = read_cases("request,tool\nFlex,open_gripper; close_gripper\n").unwrap();
        assert_eq!(both[0].1, ["open_gripper", "close_gripper"]);
        let error = read_cases("request,tool\n\nFly,take_off\n").unwrap_err();
        assert_eq!(format!("{error:#}"), "line 3: the catalog has no tool named \"take_off\"");
    }

    #[test]
    fn text_never_becomes_a_formula_and_numbers_stay_numbers() {
        let csv = write(&[json!({"a": "=1+1", "b": " @x;+2", "c": -0.5, "d": null, "e": "a-b"})]).unwrap();
        assert_eq!(String::from_utf8(csv).unwrap(), "a,b,c,d,e\n'=1+1,' @x;'+2,-0.5,,a-b\n");
    }
}
