//! A micro-benchmark of grammars and their masks. It prints figures, so it runs only when asked for.

use anyhow::Result;
use serde_json::json;

use super::grammar::{Callable, Grammars};
use crate::llm::prompt::prompter::Prompter;
use crate::machine::measure::median_micros;
use crate::models;

#[test]
#[ignore = "prints timings"]
fn grammar_masks() -> Result<()> {
    let prompter = Prompter::load(&models::llm(None, false)?)?;
    let mut grammars = Grammars::new(prompter.vocab.clone(), prompter.syntax)?;
    let properties =
        json!({"text": {"type": "string"}, "count": {"type": "integer"}, "mode": {"enum": ["a", "b"]}});
    let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
    let mut names = (0..).map(|n| format!("tool{n}"));
    let mut compile = |name: &str| grammars.calls(&[Callable { name, schema: &schema }], 1);
    println!("compile a new tool: {} µs", median_micros(|| compile(&names.next().unwrap_or_default()))?);
    println!("copy a compiled tool: {} µs", median_micros(|| compile("tool"))?);
    for (place, written) in
        [("a key", "{\""), ("a string", "{\"text\": \"one"), ("a number", "{\"count\": 1")]
    {
        let mut matcher = compile("tool")?;
        matcher.consume_tokens(&prompter.vocab.tokenize(&(prompter.syntax.head(true, "tool") + written)))?;
        println!("mask in {place}: {} µs", median_micros(|| matcher.deep_clone().compute_mask())?);
    }
    Ok(())
}
