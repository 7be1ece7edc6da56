//! The charts of a report. One without data is left out.

use std::collections::BTreeSet;

use super::document::Chart;
use super::svg::{self, Heat, Panel, Series};
use crate::bench::figures::{Cell, Metric};
use crate::bench::ranking::{Measure, Method};
use crate::bench::summary::{Needle, Summary};
use crate::bench::trial::{Arm, Sweep, group};

const CATALOG_AXIS: &str = "Tools in the catalog (log scale)";
const MENU_AXIS: &str = "Tools in the menu (log scale)";
const FIFTHS: [&str; 5] = ["first fifth", "second", "middle", "fourth", "last fifth"];

pub fn overview(runs: &[Summary]) -> Option<Chart> {
    let panels = [latency(runs, Sweep::Size), right_tool(runs, Sweep::Size)];
    let note = "The full list's prefix is cached before it is timed.";
    chart("overview", "Latency and accuracy against the size of the catalog", runs, panels, note)
}

/// The halves of the overview, as figures of their own.
pub fn halves(runs: &[Summary]) -> impl Iterator<Item = Chart> {
    let latency =
        chart("latency", "Latency against the size of the catalog", runs, [latency(runs, Sweep::Size)], "");
    let panels =
        [right_tool(runs, Sweep::Size), percent(runs, Sweep::Size, "Right call (%)", Metric::RightCall)];
    latency.into_iter().chain(chart("accuracy", "Accuracy against the size of the catalog", runs, panels, ""))
}

pub fn tokens(runs: &[Summary]) -> Option<Chart> {
    let panels =
        [("Prompt tokens, mean", Metric::PromptTokens), ("Tokens evaluated, mean", Metric::EvaluatedTokens)];
    let panels = panels.map(|(title, metric)| panel(runs, Sweep::Size, title, metric, 1.0));
    let note = "Cached tokens are not evaluated.";
    chart("tokens", "Tokens against the size of the catalog", runs, panels, note)
}

pub fn energy(runs: &[Summary]) -> Option<Chart> {
    let panels =
        [("Joules per query", Metric::Joules), ("Joules per right call", Metric::JoulesPerRightCall)];
    let panels = panels.map(|(title, metric)| panel(runs, Sweep::Size, title, metric, 1.0));
    let sensors: BTreeSet<_> = runs.iter().filter_map(super::tables::sensor).collect();
    let note = format!("Idle power included. Sensor: {}.", Vec::from_iter(sensors).join("; "));
    chart("energy", "Energy against the size of the catalog", runs, panels, &note)
}

pub fn menu(runs: &[Summary]) -> Option<Chart> {
    let panels = [latency(runs, Sweep::TopK), right_tool(runs, Sweep::TopK)];
    let note = "On the largest catalog.";
    chart("menu", "Latency and accuracy against the size of the menu", runs, panels, note)
}

pub fn retrieval(runs: &[Summary]) -> Option<Chart> {
    let panel = |title, measure| {
        let mut series = Vec::new();
        for (number, run) in runs.iter().enumerate() {
            let others = [Method::Dense, Method::RankFusion, Method::Bm25, Method::Random];
            for (look, method) in
                run.method_in_use().map(|used| (0, used)).into_iter().chain((1..).zip(others))
            {
                let rows = run.retrieval.iter().filter(|row| row.method == method && row.tag.is_none());
                let points =
                    rows.map(|row| (row.k, row.metrics.get(&measure).map(|rate| rate.map(|p| 100.0 * p))));
                let label = label(runs, run, &method);
                series.push(Series { label, look, run: number, points: points.collect() });
            }
        }
        series.retain(|series| !series.points.is_empty());
        Panel { title, x_label: "Tools retrieved, k (log scale)", top: Some(100.0), series }
    };
    let panels = [
        panel("Recall at k (%)", Measure::Recall),
        panel("All wanted tools found at k (%)", Measure::AllFound),
    ];
    let suites: BTreeSet<_> =
        runs.iter().map(|run| format!("{}, {} tools", run.header.suite, run.header.suite_tools)).collect();
    let note = format!("Bars are 95% intervals. Suite: {}.", Vec::from_iter(suites).join("; "));
    draw("retrieval", "Retrieval alone", panels, &note)
}

pub fn needles(runs: &[Summary]) -> Vec<Chart> {
    let map = |(number, run): (usize, &Summary)| {
        let row = |(size, places): (usize, Vec<&Needle>)| {
            let fits = places.iter().any(|place| place.right_tool.is_some());
            let absent = if fits { "no case" } else { "does not fit" };
            let rate = |fifth| places.iter().find(|place| place.fifth == fifth)?.right_tool;
            let square = |fifth| rate(fifth).map_or(Heat::Words(absent), Heat::Rate);
            (size, (0..FIFTHS.len()).map(square).collect())
        };
        let rows: Vec<_> = group(&run.needle, |place| Some(place.size)).into_iter().map(row).collect();
        let design = match run.header.settings.design.needle {
            true => "Every case ran at every position.",
            false => "Each case ran only where the shuffle put its tool; --needle runs it at every position.",
        };
        let title = "Right tool with the full list, by the tool's position";
        let note = format!("Under each rate are its 95% interval and its cases. {design} {}.", setting(run));
        let svg =
            svg::heat_map(title, ["Position of the right tool in the list", "Tools"], &FIFTHS, &rows, &note);
        let file = if number == 0 { "needle.svg".into() } else { format!("needle-{}.svg", number + 1) };
        Chart { file, title: title.into(), svg }
    };
    runs.iter().filter(|run| !run.needle.is_empty()).enumerate().map(map).collect()
}

fn latency(runs: &[Summary], sweep: Sweep) -> Panel {
    panel(runs, sweep, "Latency, median (s)", Metric::LatencyP50Ms, 1e-3)
}

fn right_tool(runs: &[Summary], sweep: Sweep) -> Panel {
    percent(runs, sweep, "Right tool (%)", Metric::RightTool)
}

fn percent(runs: &[Summary], sweep: Sweep, title: &'static str, metric: Metric) -> Panel {
    Panel { top: Some(100.0), ..panel(runs, sweep, title, metric, 100.0) }
}

fn panel(runs: &[Summary], sweep: Sweep, title: &'static str, metric: Metric, scale: f64) -> Panel {
    let point = |cell: &Cell| {
        let estimate = cell.metrics.get(&metric).map(|estimate| estimate.map(|value| value * scale));
        (estimate.is_some() || cell.never_fits())
            .then_some((cell.variant.top_k.unwrap_or(cell.size), estimate))
    };
    let mut series = Vec::new();
    for (number, run) in runs.iter().enumerate() {
        let strategy = |cell: &&Cell| Some(cell.variant.strategy).filter(|&strategy| strategy != Arm::Oracle);
        for (strategy, cells) in group(run.sweep(sweep), strategy) {
            let points = cells.into_iter().filter_map(point).collect();
            let label = label(runs, run, &strategy);
            series.push(Series { label, look: strategy as usize, run: number, points });
        }
    }
    series.retain(|series| !series.points.is_empty());
    Panel { title, x_label: if sweep == Sweep::TopK { MENU_AXIS } else { CATALOG_AXIS }, top: None, series }
}

fn label(runs: &[Summary], run: &Summary, name: &dyn ToString) -> String {
    if runs.len() == 1 { name.to_string() } else { format!("{} ({})", name.to_string(), run.label) }
}

/// What a figure needs to stand by itself.
fn setting(run: &Summary) -> String {
    let cases = run.sweep(Sweep::Size).map(|cell| cell.cases).max().unwrap_or(0);
    let unfinished = if run.complete { "" } else { ", unfinished" };
    let machine = super::tables::machine(run);
    format!("{} on {machine}; suite {}, {cases} cases{unfinished}", run.label, run.header.suite)
}

fn chart<const N: usize>(
    name: &str,
    title: &str,
    runs: &[Summary],
    panels: [Panel; N],
    note: &str,
) -> Option<Chart> {
    let settings: Vec<_> = runs.iter().filter(|run| run.model.is_some()).map(setting).collect();
    draw(name, title, panels, &format!("{}. Bars are 95% intervals. {note}", settings.join(". ")))
}

fn draw<const N: usize>(name: &str, title: &str, panels: [Panel; N], note: &str) -> Option<Chart> {
    let has_data = |panel: &Panel| panel.points().any(|point| point.1.is_some());
    let panels: Vec<_> = panels.into_iter().filter(has_data).collect();
    (!panels.is_empty()).then(|| Chart {
        file: format!("{name}.svg"),
        title: title.into(),
        svg: svg::lines(title, &panels, note),
    })
}
