//! Writes summaries out for people and for programs. Every file is made from the stored results alone.

mod changes;
mod charts;
mod document;
mod svg;
mod tables;
mod tidy;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use self::document::Part;
pub use self::document::Table;
use super::advice::FEW_CASES;
use super::capacity::Capacity;
use super::changes::Changes;
use super::sheet;
use super::store::VERSION;
use super::summary::Summary;
use super::trial::{Outcome, Sweep};
use crate::base::paths::write_atomically;

#[derive(Serialize)]
struct SummaryFile<'a> {
    version: u64,
    runs: &'a [Summary<'a>],
    changes: &'a [Changes],
}

/// Writes the reports, `summary.json`, the CSV files and the charts into `folder`.
pub fn write(runs: &[Summary], folder: &Path) -> Result<()> {
    let save = |name: &str, bytes: &[u8]| write_atomically(&folder.join(name), bytes);
    let suites: BTreeSet<_> = runs.iter().map(|run| &*run.header.suite).collect();
    let (title, changes) =
        (format!("shortlist bench: {}", Vec::from_iter(suites).join(", ")), Changes::of_runs(runs));
    let parts = parts(runs, &changes);
    save(
        "summary.json",
        &serde_json::to_vec_pretty(&SummaryFile { version: VERSION, runs, changes: &changes })?,
    )?;
    save("report.md", document::markdown(&title, &parts).as_bytes())?;
    save("report.html", document::html(&title, &parts).as_bytes())?;
    for part in parts.into_iter().chain(charts::halves(runs).map(Part::Chart)) {
        if let Part::Chart(chart) = part {
            save(&chart.file, chart.svg.as_bytes())?;
        }
    }
    let sheets = [
        ("summary.csv", tidy::summary as fn(&Summary) -> Vec<Value>),
        ("results.csv", tidy::trials),
        ("retrieval.csv", tidy::retrieval),
    ];
    for (name, rows) in sheets {
        let rows: Vec<_> = runs.iter().flat_map(rows).collect();
        if !rows.is_empty() {
            save(name, &sheet::write(&rows)?)?;
        }
    }
    Ok(())
}

/// The tables that the terminal shows.
pub fn brief(runs: &[Summary]) -> Vec<Table> {
    let is_one_size = runs.iter().all(|run| run.header.settings.design.sizes.len() == 1);
    let tables = match tables::overview(runs) {
        None => vec![tables::retrieval(runs), tables::retrieval_by_tag(runs)],
        overview => vec![
            overview,
            tables::by_tag(runs).filter(|_| is_one_size),
            tables::menu(runs),
            tables::cold(runs),
        ],
    };
    tables.into_iter().flatten().collect()
}

/// The comparison of several runs for the terminal: a legend, and its tables.
pub fn case_by_case(runs: &[Summary]) -> Option<(String, Vec<Table>)> {
    let all = Changes::of_runs(runs);
    Some((changes::legend(&all)?, changes::overview(&all).into_iter().chain(changes::cases(&all)).collect()))
}

pub fn capacity(runs: &[Summary]) -> Vec<String> {
    each(runs, |run| run.capacity.iter().map(Capacity::sentence).collect())
}

pub fn recommendation(runs: &[Summary]) -> Vec<String> {
    each(runs, |run| run.recommendation.sentences())
}

/// What a reader must know before quoting a figure.
pub fn cautions(runs: &[Summary]) -> Vec<String> {
    let mut cautions = each(runs, |run| {
        let (done, planned) = (run.trials.len(), run.header.planned_trials);
        let cases = run.sweep(Sweep::Size).map(|cell| cell.cases).max().filter(|&cases| cases < FEW_CASES);
        let failed: Vec<_> = run.trials.iter().filter(|trial| trial.outcome == Outcome::Failed).collect();
        let mut cautions = Vec::new();
        if !run.complete {
            cautions.push(format!(
                "The run is unfinished ({done} of {planned} trials), so rows may cover different cases."
            ));
        }
        if run.header.sittings.iter().any(|sitting| sitting.before.simulated) {
            cautions.push("The board and its sensor are simulated.".into());
        }
        if let Some(cases) = cases {
            cautions.push(format!(
                "With {cases} cases, treat all this as a first look; --limit sets how many run."
            ));
        }
        if let (count, Some(error)) = (failed.len(), failed.first().and_then(|trial| trial.error.as_ref())) {
            cautions
                .push(format!("{count} trials gave no usable reply and count as wrong. The first: {error}."));
        }
        cautions
    });
    let ran = || runs.iter().filter(|run| run.complete && run.model.is_some());
    let cases =
        |run: &Summary| run.trials.iter().map(|trial| trial.slot.case.clone()).collect::<BTreeSet<_>>();
    if ran().map(|run| (&run.header.settings.suite_sha256, cases(run))).collect::<BTreeSet<_>>().len() > 1 {
        cautions.push(
            "The runs differ in their tools or cases, so their figures do not compare directly.".into(),
        );
    }
    if runs.iter().filter_map(tables::sensor).collect::<BTreeSet<_>>().len() > 1 {
        cautions.push("The runs' sensors differ, and may cover different parts of their machines.".into());
    }
    cautions
}

fn each(runs: &[Summary], sentences: impl Fn(&Summary) -> Vec<String>) -> Vec<String> {
    let named = |run: &Summary, sentence| {
        if runs.len() == 1 { sentence } else { format!("{}: {sentence}", run.label) }
    };
    runs.iter().flat_map(|run| sentences(run).into_iter().map(move |sentence| named(run, sentence))).collect()
}

fn parts(runs: &[Summary], changed: &[Changes]) -> Vec<Part> {
    let list = |items: Vec<String>| (!items.is_empty()).then_some(Part::List(items));
    let table = |make: fn(&[Summary]) -> Option<Table>| make(runs).map(Part::Table);
    let chart = |make: fn(&[Summary]) -> Option<document::Chart>| make(runs).map(Part::Chart);
    let mut parts: Vec<_> = chart(charts::overview).into_iter().chain(list(cautions(runs))).collect();
    let mut section = |heading: &str, text: &str, body: Vec<Option<Part>>| {
        if body.iter().any(Option::is_some) {
            parts.push(Part::Heading(heading.into()));
            parts.extend((!text.is_empty()).then(|| Part::Text(text.into())));
            parts.extend(body.into_iter().flatten());
        }
    };
    section("Capacity", CAPACITY, vec![list(capacity(runs))]);
    let compared = [changes::overview(changed), changes::cases(changed)].map(|table| table.map(Part::Table));
    section("Case by case", &changes::legend(changed).unwrap_or_default(), compared.into());
    section("Recommendation", "", vec![list(recommendation(runs))]);
    section("Accuracy", ACCURACY, vec![table(tables::accuracy)]);
    section("Accuracy by tag", "On the largest catalog.", vec![table(tables::by_tag)]);
    section("Latency by stage", "In milliseconds, after the warm-up.", vec![table(tables::latency)]);
    let costs = vec![chart(charts::tokens), chart(charts::energy), table(tables::cost)];
    section("Tokens, CPU time and energy", COST, costs);
    section("Cold costs", COLD, vec![table(tables::cold)]);
    section("Size of the menu", "", vec![chart(charts::menu), table(tables::menu)]);
    let needles = charts::needles(runs).into_iter().map(Part::Chart);
    section("Position in the list", "", needles.map(Some).collect());
    let faults = [tables::outcomes, tables::harmful, tables::confused, tables::magnets, tables::always_wrong];
    section("Why it went wrong", FAULTS, faults.map(table).into());
    let retrieval = vec![chart(charts::retrieval), table(tables::retrieval), table(tables::retrieval_by_tag)];
    section("Retrieval alone", "On the whole catalog, over the cases that want a call.", retrieval);
    section("Conditions", "", vec![table(tables::conditions)]);
    parts
}

const CAPACITY: &str = "The interval runs from the largest catalog that surely meets the limits to the largest \
    that may, by each figure's 95% interval. With under 73 cases no latency is sure.";
const ACCURACY: &str = "Right tool: exactly the wanted set of tools was called. Right call: so were the \
    arguments. Harmful calls: the share of cases with a call that was not wanted, of a tool that does more \
    than read. Chance-corrected: right tool, over the cases that want a call, with a blind guess at 0%. \
    Unwanted calls: the share of the other cases that got one. Brackets hold 95% intervals. The oracle is \
    a menu of just the wanted tools: what perfect retrieval would give that strategy.";
const COST: &str = "Means for one request. A cache hit is a request whose tools were all in a cached prefix.";
const COLD: &str = "A cold request has the model loaded and nothing cached. The warm-up caches each tool's \
    prefix, as the daemon does while idle. Neither is part of the other tables.";
const FAULTS: &str = "Trials by outcome. A retrieval miss never showed the model a wanted tool; the other \
    errors are the model's. The lists after it span all sizes, and leave out the oracle.";
