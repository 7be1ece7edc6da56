//! The tables of a report. One without rows is left out, and so is a column without figures.

use bytesize::ByteSize;

use super::document::Table;
use crate::bench::faults::{AlwaysWrong, Harm};
use crate::bench::figures::{Cell, Metric};
use crate::bench::ranking::{Measure, Retrieval};
use crate::bench::stats::{self, Estimate};
use crate::bench::store::Header;
use crate::bench::summary::Summary;
use crate::bench::trial::{Arm, Outcome, Sweep};
use crate::machine::measure::Conditions;

const ABSENT: &str = "-";
/// The rows in a list of faults. `summary.json` has them all.
const MOST_FAULTS: usize = 12;

type Row = Vec<String>;

fn row<const N: usize>(cells: [&dyn ToString; N]) -> Row {
    cells.iter().map(|cell| cell.to_string()).collect()
}

fn table(
    runs: &[Summary],
    texts: &[&str],
    numbers: &[&str],
    rows: impl Fn(&Summary) -> Vec<Row>,
) -> Option<Table> {
    let labelled = |label: &str, row: Row| {
        (runs.len() > 1).then(|| label.into()).into_iter().chain(row).collect::<Row>()
    };
    let header = labelled("run", texts.iter().chain(numbers).map(|&name| name.into()).collect());
    let text_columns = header.len() - numbers.len();
    let body: Vec<_> =
        runs.iter().flat_map(|run| rows(run).into_iter().map(|row| labelled(&run.label, row))).collect();
    let kept: Vec<_> = (0..header.len())
        .filter(|&at| at < text_columns || body.iter().any(|row| row[at] != ABSENT))
        .collect();
    let narrow = |row: &Row| kept.iter().map(|&at| row[at].clone()).collect();
    (!body.is_empty())
        .then(|| Table { rows: [&header].into_iter().chain(&body).map(narrow).collect(), text_columns })
}

fn percent(rate: &Estimate) -> String {
    // Adding zero turns a negative zero positive.
    match rate.map(|p| (100.0 * p).round() + 0.0) {
        Estimate { value, low: Some(low), high: Some(high), .. } if low < 0.0 => {
            format!("{value}% ({low} to {high})")
        }
        Estimate { value, low: Some(low), high: Some(high), .. } => format!("{value}% ({low}–{high})"),
        Estimate { value, .. } => format!("{value}%"),
    }
}

fn figure(cell: &Cell, metric: Metric) -> String {
    use Metric::*;
    let Some(estimate) = cell.metrics.get(&metric) else { return ABSENT.into() };
    match metric {
        RightTool | RightCall | HarmfulCalls | ChanceCorrected | UnwantedCalls => percent(estimate),
        CacheHitRate | HandedOver | EnergyInDoubt => format!("{:.0}%", 100.0 * estimate.value),
        Joules | AboveIdleJoules | JoulesPerRightCall => format!("{:.2}", estimate.value),
        _ => format!("{:.0}", estimate.value),
    }
}

/// A row's figures. A prompt that does not fit says so in the first of them.
fn figures(cell: &Cell, columns: &[(&str, Metric)]) -> Row {
    let mut row: Row = columns.iter().map(|&(_, metric)| figure(cell, metric)).collect();
    match cell.count(Outcome::DoesNotFit) {
        0 => {}
        _ if cell.never_fits() => row[0] = "does not fit".into(),
        misfits => row[0] += &format!("; {misfits} of {} do not fit", cell.trials()),
    }
    row
}

/// A row for each cell that `keys` names.
fn cells(
    runs: &[Summary],
    names: &[&str],
    keys: impl Fn(&Cell) -> Option<Row>,
    columns: &[(&str, Metric)],
) -> Option<Table> {
    let numbers: Vec<_> = ["cases"].into_iter().chain(columns.iter().map(|column| column.0)).collect();
    table(runs, names, &numbers, |run| {
        let mut cells: Vec<_> = run.cells.iter().collect();
        cells.sort_by_key(|cell| &cell.tag);
        let row =
            |cell: &Cell| Some([keys(cell)?, vec![cell.cases.to_string()], figures(cell, columns)].concat());
        cells.into_iter().filter_map(row).collect()
    })
}

fn place(cell: &Cell) -> Row {
    vec![cell.size.to_string(), cell.variant.strategy.to_string()]
}

fn by_size(runs: &[Summary], columns: &[(&str, Metric)]) -> Option<Table> {
    let keys = |cell: &Cell| (cell.variant.sweep == Sweep::Size && cell.tag.is_none()).then(|| place(cell));
    cells(runs, &["tools", "strategy"], keys, columns)
}

const ACCURACY: [(&str, Metric); 5] = [
    ("right tool", Metric::RightTool),
    ("right call", Metric::RightCall),
    ("harmful calls", Metric::HarmfulCalls),
    ("chance-corrected", Metric::ChanceCorrected),
    ("unwanted calls", Metric::UnwantedCalls),
];
const LATENCY: [(&str, Metric); 2] = [("p50 ms", Metric::LatencyP50Ms), ("p95 ms", Metric::LatencyP95Ms)];
const TOKENS: [(&str, Metric); 3] = [
    ("prompt tokens", Metric::PromptTokens),
    ("evaluated", Metric::EvaluatedTokens),
    ("cache hits", Metric::CacheHitRate),
];

pub fn overview(runs: &[Summary]) -> Option<Table> {
    let rest = [("joules", Metric::Joules), ("handed over", Metric::HandedOver)];
    by_size(runs, &[&ACCURACY[..3], &LATENCY, &TOKENS, &rest].concat())
}

pub fn accuracy(runs: &[Summary]) -> Option<Table> {
    by_size(runs, &ACCURACY)
}

pub fn by_tag(runs: &[Summary]) -> Option<Table> {
    let keys = |cell: &Cell| Some(vec![cell.tag.clone()?, cell.variant.strategy.to_string()]);
    cells(runs, &["tag", "strategy"], keys, &[&ACCURACY[..3], &LATENCY[..1]].concat())
}

pub fn latency(runs: &[Summary]) -> Option<Table> {
    let stages = [
        ("retrieval p50", Metric::RetrievalP50Ms),
        ("retrieval p95", Metric::RetrievalP95Ms),
        ("prefill p50", Metric::PrefillP50Ms),
        ("prefill p95", Metric::PrefillP95Ms),
        ("decode p50", Metric::DecodeP50Ms),
        ("decode p95", Metric::DecodeP95Ms),
    ];
    by_size(runs, &[&LATENCY[..], &stages].concat())
}

pub fn cost(runs: &[Summary]) -> Option<Table> {
    let rest = [
        ("CPU ms", Metric::CpuMs),
        ("joules", Metric::Joules),
        ("above idle", Metric::AboveIdleJoules),
        ("per right call", Metric::JoulesPerRightCall),
        ("energy in doubt", Metric::EnergyInDoubt),
    ];
    by_size(runs, &[&TOKENS[..], &rest].concat())
}

pub fn menu(runs: &[Summary]) -> Option<Table> {
    let keys = |cell: &Cell| Some(vec![cell.variant.top_k?.to_string()]);
    let rest = [("menu tokens p95", Metric::MenuTokensP95), ("joules", Metric::Joules)];
    cells(runs, &["menu size"], keys, &[&ACCURACY[..3], &LATENCY, &TOKENS[1..], &rest].concat())
}

pub fn cold(runs: &[Summary]) -> Option<Table> {
    let columns = [
        ("cold request ms", Metric::LatencyP50Ms),
        ("evaluated", Metric::EvaluatedTokens),
        ("joules", Metric::Joules),
    ];
    let numbers: Vec<_> = columns.iter().map(|column| column.0).chain(["warm-up of all tools ms"]).collect();
    table(runs, &["tools", "strategy"], &numbers, |run| {
        let warm_up = |cell: &Cell| {
            let warm_ups = run.header.warm_ups.iter().filter(|warm_up| warm_up.size == cell.size);
            let ms = stats::mean(&warm_ups.map(|warm_up| warm_up.ms).collect::<Vec<_>>());
            let is_short = cell.variant.strategy < Arm::Menu;
            if is_short { ms.map_or("not warmed".into(), |ms| format!("{ms:.0}")) } else { ABSENT.into() }
        };
        run.sweep(Sweep::Cold)
            .map(|cell| [place(cell), figures(cell, &columns), vec![warm_up(cell)]].concat())
            .collect()
    })
}

const OUTCOMES: [(&str, Outcome); 8] = [
    ("right", Outcome::Right),
    ("retrieval miss", Outcome::RetrievalMiss),
    ("wrong tool", Outcome::WrongTool),
    ("wrong arguments", Outcome::WrongArguments),
    ("no call", Outcome::NoCall),
    ("unwanted call", Outcome::UnwantedCall),
    ("failed", Outcome::Failed),
    ("does not fit", Outcome::DoesNotFit),
];

pub fn outcomes(runs: &[Summary]) -> Option<Table> {
    let row = |cell: &Cell| {
        [place(cell), OUTCOMES.map(|(_, outcome)| cell.count(outcome).to_string()).into()].concat()
    };
    table(runs, &["tools", "strategy"], &OUTCOMES.map(|(name, _)| name), |run| {
        run.sweep(Sweep::Size).map(row).collect()
    })
}

pub fn confused(runs: &[Summary]) -> Option<Table> {
    table(runs, &["wanted", "called instead"], &["cases", "trials"], |run| {
        let pairs = run.faults.confused.iter().take(MOST_FAULTS);
        pairs.map(|pair| row([&pair.wanted, &pair.called, &pair.cases, &pair.trials])).collect()
    })
}

pub fn magnets(runs: &[Summary]) -> Option<Table> {
    table(runs, &["magnet: wrongly called in several cases"], &["cases", "trials"], |run| {
        let magnets = run.faults.magnets.iter().take(MOST_FAULTS);
        magnets.map(|magnet| row([&magnet.tool, &magnet.cases, &magnet.trials])).collect()
    })
}

pub fn always_wrong(runs: &[Summary]) -> Option<Table> {
    let describe = |AlwaysWrong { case, request, expected, outcome, trials }: &AlwaysWrong| {
        let wanted = if expected.is_empty() { "no call".into() } else { expected.join(", ") };
        let name = OUTCOMES.iter().find(|(_, known)| known == outcome).map_or("", |(name, _)| name);
        row([case, request, &wanted, &name, trials])
    };
    table(runs, &["always wrong", "request", "wanted", "mostly"], &["trials"], |run| {
        run.faults.always_wrong.iter().take(MOST_FAULTS).map(describe).collect()
    })
}

pub fn harmful(runs: &[Summary]) -> Option<Table> {
    let describe = |Harm { case, request, calls, trials }: &Harm| {
        let calls: Vec<_> = calls.iter().map(|call| format!("{} {}", call.name, call.arguments)).collect();
        row([case, request, &calls.join(", "), trials])
    };
    table(runs, &["harmful", "request", "called"], &["trials"], |run| {
        run.faults.harmful.iter().take(MOST_FAULTS).map(describe).collect()
    })
}

const MEASURES: [(&str, Measure, usize); 8] = [
    ("hit@1", Measure::Hit, 1),
    ("hit@5", Measure::Hit, 5),
    ("recall@5", Measure::Recall, 5),
    ("all-found@5", Measure::AllFound, 5),
    ("all-found@10", Measure::AllFound, 10),
    ("set-F1@3", Measure::SetF1, 3),
    ("nDCG@5", Measure::Ndcg, 5),
    ("MRR@10", Measure::Mrr, 10),
];

pub fn retrieval(runs: &[Summary]) -> Option<Table> {
    retrieval_by(runs, "method", |_, row| row.tag.is_none().then(|| row.method.to_string()))
}

pub fn retrieval_by_tag(runs: &[Summary]) -> Option<Table> {
    retrieval_by(runs, "tag, at the weight in use", |run, row| {
        row.tag.clone().filter(|_| run.method_in_use() == Some(row.method))
    })
}

fn retrieval_by(
    runs: &[Summary],
    name: &str,
    key: impl Fn(&Summary, &Retrieval) -> Option<String>,
) -> Option<Table> {
    let numbers: Vec<_> =
        ["cases"].into_iter().chain(MEASURES.map(|measure| measure.0)).chain(["p50 ms"]).collect();
    table(runs, &[name], &numbers, |run| {
        let row = |cutoffs: &[Retrieval]| {
            let estimate = |measure, k| cutoffs.iter().find(|row| row.k == k)?.metrics.get(&measure);
            let mut row = vec![key(run, &cutoffs[0])?, estimate(Measure::Hit, 1)?.n.to_string()];
            for (_, measure, k) in MEASURES {
                let estimate = estimate(measure, k)?;
                row.push(match measure {
                    Measure::Hit if k == 1 => percent(estimate),
                    Measure::Hit | Measure::Recall | Measure::AllFound => {
                        format!("{:.0}%", 100.0 * estimate.value)
                    }
                    _ => format!("{:.2}", estimate.value),
                });
            }
            row.push(format!("{:.1}", cutoffs[0].latency_p50_ms?));
            Some(row)
        };
        run.retrieval.chunk_by(|a, b| (a.method, &a.tag) == (b.method, &b.tag)).filter_map(row).collect()
    })
}

pub fn machine(run: &Summary) -> String {
    let Some(sitting) = run.header.sittings.first() else { return "an unknown machine".into() };
    let Conditions { board, power_mode, cpu, setup, simulated, .. } = &sitting.before;
    let engine = run.model.map(|_| format!("{}, {} threads", setup.device, setup.threads));
    let (name, simulated) = (board.clone().or(cpu.name.clone()), simulated.then(|| "simulated board".into()));
    [name, power_mode.clone(), engine, simulated].into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub fn sensor(run: &Summary) -> Option<String> {
    let energy = run.trials.iter().find_map(|trial| trial.record.as_ref()?.energy.as_ref())?;
    Some(format!("{}, {}{}", energy.source, energy.scope, if energy.simulated { ", simulated" } else { "" }))
}

pub fn conditions(runs: &[Summary]) -> Option<Table> {
    table(runs, &["condition", "value"], &[], |run| {
        let (header, settings) = (&run.header, &run.header.settings);
        let moments =
            || header.sittings.iter().flat_map(|sitting| [&sitting.before].into_iter().chain(&sitting.after));
        let Some(first) = moments().next() else { return Vec::new() };
        let hottest =
            moments().flat_map(|moment| moment.temperatures_celsius.values().copied()).reduce(f64::max);
        let throttled =
            moments().map(|moment| moment.throttled.join(", ")).find(|devices| !devices.is_empty());
        let Header { suite, suite_tools, suite_cases, .. } = header;
        let Conditions { shortlist_version: ours, llama_cpp_crate_version: llama, .. } = first;
        let starts: Vec<_> = header.sittings.iter().map(|sitting| &*sitting.started).collect();
        let sensor = sensor(run).unwrap_or("none, so no energy is reported".into());
        let peak_memory = run.peak_memory_bytes.map(ByteSize);
        let rows = [
            ("machine", Some(machine(run))),
            ("model", run.model.map(|model| format!("{model}, SHA-256 {}", settings.models[model]))),
            ("fallback", settings.platform.get("fallback").map(ToString::to_string)),
            ("embedder", Some(settings.embedder.clone())),
            ("suite", Some(format!("{suite}: {suite_tools} tools, {suite_cases} cases"))),
            ("seed", Some(settings.design.seed.to_string())),
            ("repeats", run.model.map(|_| settings.design.repeats.to_string())),
            ("started", Some(starts.join(", "))),
            ("power sensor", run.model.map(|_| sensor)),
            ("peak memory", peak_memory.map(|size| format!("{size}, for the whole process"))),
            ("free memory at the start", Some(ByteSize(first.memory.usable_bytes()).to_string())),
            ("hottest at a start or end", hottest.map(|celsius| format!("{celsius:.0} °C"))),
            ("throttled", throttled),
            ("CPU kernels", Some(first.kernels.compiled.join(" "))),
            ("software", Some(format!("shortlist {ours}, llama-cpp-2 {llama}"))),
        ];
        rows.into_iter().filter_map(|(name, value)| Some(vec![name.into(), value?])).collect()
    })
}
