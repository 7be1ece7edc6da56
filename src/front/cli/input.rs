//! Reads requests from an argument or from stdin, and writes one result for each.

use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Value, json};

use crate::chat::{Conversation, parse_messages};

/// The longest request.
const MAX_LINE_BYTES: usize = 1 << 20;

/// What a request gave, for programs and for people.
pub struct Report {
    pub json: Value,
    pub text: String,
}

/// Answers `argument`, or else each line of stdin. A request that fails does not stop the others.
pub fn for_each_request(
    argument: Option<String>,
    as_json: bool,
    mut answer: impl FnMut(Conversation) -> Result<Report>,
) -> Result<()> {
    let single = argument.is_some();
    if !single && io::stdin().is_terminal() {
        eprintln!("Type one request a line, and Ctrl-D to end.");
    }
    let lines: Box<dyn Iterator<Item = Result<String>>> = match argument {
        Some(request) => Box::new([Ok(request)].into_iter()),
        None => Box::new(stdin_lines()),
    };
    let (mut failed, mut total, mut out) = (0, 0, io::stdout());
    for (line, number) in lines.zip(1..) {
        // With `--json`, even a blank line gets its result, so that the two streams stay in step.
        if !single && !as_json && line.as_ref().is_ok_and(|line| line.trim().is_empty()) {
            continue;
        }
        total += 1;
        let result = line.and_then(|line| parse(&line)).and_then(&mut answer);
        failed += usize::from(result.is_err());
        match (result, as_json) {
            (Ok(report), true) => writeln!(out, "{}", report.json)?,
            (Ok(report), false) => writeln!(out, "{}", printable(&report.text))?,
            (Err(error), true) => writeln!(out, "{}", error_json(&error))?,
            (Err(error), false) if single => return Err(error),
            (Err(error), false) => tracing::error!("line {number}: {error:#}"),
        }
        out.flush()?;
    }
    ensure!(failed == 0, "{failed} of {total} requests failed");
    Ok(())
}

pub fn error_json(error: &anyhow::Error) -> Value {
    json!({"error": {"message": format!("{error:#}")}})
}

/// Text from a model or a catalog must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}")
}

fn stdin_lines() -> impl Iterator<Item = Result<String>> {
    // A byte order mark selects UTF-16, which is what PowerShell writes.
    let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(io::stdin());
    let mut input = Some(BufReader::new(decoded));
    std::iter::from_fn(move || match read_line(input.as_mut()?) {
        Ok(line) => line,
        Err(error) => {
            input = None;
            Some(Err(error).context("cannot read stdin"))
        }
    })
}

fn read_line(input: &mut impl BufRead) -> io::Result<Option<Result<String>>> {
    let mut line = Vec::new();
    if input.by_ref().take(MAX_LINE_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
        input.skip_until(b'\n')?;
        return Ok(Some(Err(anyhow::anyhow!("the request is over the limit of {MAX_LINE_BYTES} bytes"))));
    }
    Ok(Some(String::from_utf8(line).context("the request is not UTF-8 text")))
}

/// A request is text, or a JSON object with `messages`.
fn parse(line: &str) -> Result<Conversation> {
    let line = line.trim();
    ensure!(!line.is_empty(), "the request is empty");
    if !line.strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with(['"', '}'])) {
        return Ok(Conversation::of(line));
    }
    let request: Value =
        serde_json::from_str(line).context("the request starts like JSON but is not valid")?;
    match request.get("messages") {
        Some(messages) => Ok(parse_messages(messages)?.into_iter().collect()),
        None => bail!("a JSON request needs `messages`"),
    }
}
