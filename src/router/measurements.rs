//! A micro-benchmark of budgeting. It prints figures, so it runs only when asked for.

use std::sync::Arc;

use anyhow::Result;

use super::Planner;
use crate::catalog::Catalog;
use crate::llm::Prompter;
use crate::machine::measure::median_micros;
use crate::models;

#[test]
#[ignore = "prints timings"]
fn budgeting() -> Result<()> {
    let (llm, catalog) = (models::llm(None, false)?, Catalog::load(&["examples/robot".into()])?);
    let prompter = Arc::new(Prompter::load(&llm)?);
    let fit = |planner: &Planner| planner.menu(&catalog, 0..catalog.len(), llm.budget);
    let uncounted = median_micros(|| fit(&Planner::new(prompter.clone(), llm.budget)))?;
    let planner = Planner::new(prompter.clone(), llm.budget);
    println!(
        "menu of new tools: {uncounted} µs\nmenu of counted tools: {} µs",
        median_micros(|| fit(&planner))?
    );
    Ok(())
}
