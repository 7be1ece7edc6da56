//! The tables that compare runs case by case.

use super::document::Table;
use crate::bench::changes::{Changed, Changes, Cost, Ratio, Shift};
use crate::bench::trial::Outcome;
use crate::chat::Call;

/// The rows in the list of cases. `summary.json` has them all.
const MOST_CASES: usize = 30;
const COSTS: [(&str, Cost); 3] =
    [("latency", Cost::Latency), ("joules", Cost::Joules), ("evaluated", Cost::EvaluatedTokens)];

pub fn legend(all: &[Changes]) -> Option<String> {
    let first = &all.first()?.before.run;
    Some(format!(
        "Against {first}, on the cases that both runs have. Ratios are the later run's over the first's. A \
         star marks a difference that exceeds noise."
    ))
}

pub fn overview(all: &[Changes]) -> Option<Table> {
    let has = |(_, cost): &&(&str, Cost)| all.iter().any(|changes| changes.ratios.contains_key(cost));
    let costs: Vec<_> = COSTS.iter().filter(has).collect();
    let header = ["run", "tools", "strategy", "cases", "broke", "mended", "right", "harmful"].into_iter();
    let header = header.chain(costs.iter().map(|(name, _)| *name)).map(String::from).collect();
    let row = |changes: &Changes| {
        let counts =
            [changes.cases, changes.broke.len(), changes.mended.len()].map(|count| count.to_string());
        let shifts =
            [Some(&changes.right), changes.harmful.as_ref()].map(|one| one.map_or("-".into(), shift));
        let ratios = costs.iter().map(|(_, cost)| changes.ratios.get(cost).map_or("-".into(), ratio));
        place(changes).into_iter().chain(counts).chain(shifts).chain(ratios).collect()
    };
    let rows = [header].into_iter().chain(all.iter().map(row)).collect();
    (!all.is_empty()).then_some(Table { rows, text_columns: 3 })
}

/// What broke comes first, and within that the largest catalogs.
pub fn cases(all: &[Changes]) -> Option<Table> {
    let mut rows = Vec::new();
    let mut by_size: Vec<_> = all.iter().collect();
    by_size.sort_by_key(|changes| std::cmp::Reverse(changes.after.size));
    for (kind, name) in ["broke", "became harmful", "mended"].into_iter().enumerate() {
        for changes in &by_size {
            let row = |case: &Changed| {
                let before = reply(&case.calls_before, case.outcome_before);
                let after = reply(&case.calls_after, case.outcome_after);
                [&place(changes)[..], &[name.into(), case.request.clone(), before, after]].concat()
            };
            rows.extend([&changes.broke, &changes.became_harmful, &changes.mended][kind].iter().map(row));
        }
    }
    let header =
        ["run", "tools", "strategy", "change", "request", "before", "after"].map(String::from).to_vec();
    let (left_out, text_columns) = (rows.len().saturating_sub(MOST_CASES), header.len());
    rows.truncate(MOST_CASES);
    if left_out > 0 {
        let mut more = vec![String::new(); text_columns];
        more[4] = format!("and {left_out} more, in summary.json");
        rows.push(more);
    }
    (!rows.is_empty()).then(|| Table { rows: [vec![header], rows].concat(), text_columns })
}

fn place(Changes { before, after, .. }: &Changes) -> [String; 3] {
    let both = |old: String, new: String| if old == new { new } else { format!("{old} to {new}") };
    let sizes = both(before.size.to_string(), after.size.to_string());
    [after.run.clone(), sizes, both(before.strategy.to_string(), after.strategy.to_string())]
}

fn star(exceeds_noise: bool) -> &'static str {
    if exceeds_noise { " *" } else { "" }
}

fn shift(shift: &Shift) -> String {
    format!("{:.0}% to {:.0}%{}", 100.0 * shift.before, 100.0 * shift.after, star(shift.exceeds_noise))
}

fn ratio(Ratio { estimate, exceeds_noise }: &Ratio) -> String {
    let interval = estimate.low.zip(estimate.high).map(|(low, high)| format!(" ({low:.2}–{high:.2})"));
    format!("{:.2}x{}{}", estimate.value, interval.unwrap_or_default(), star(*exceeds_noise))
}

fn reply(calls: &[Call], outcome: Outcome) -> String {
    match outcome {
        Outcome::DoesNotFit => "does not fit".into(),
        Outcome::Failed => "failed".into(),
        _ if calls.is_empty() => "no call".into(),
        _ => calls
            .iter()
            .map(|call| format!("{} {}", call.name, call.arguments))
            .collect::<Vec<_>>()
            .join(", "),
    }
}
