//! The rows of the CSV files: one observation a row, one variable a column.

use serde::Serialize;
use serde_json::{Value, json};

use crate::bench::stats::Estimate;
use crate::bench::summary::Summary;
use crate::bench::trial::{Arm, Sweep, Trial, Variant};

/// A row for each figure of `summary.json`.
pub fn summary(run: &Summary) -> Vec<Value> {
    let row = |variant: Variant, size: usize, tag: &Option<String>, metric: Value, estimate: &Estimate| {
        let Variant { sweep, strategy, top_k } = variant;
        let place =
            json!({"run": run.label, "sweep": sweep, "strategy": strategy, "size": size, "top_k": top_k});
        joined(joined(place, json!({"tag": tag, "metric": metric})), estimate)
    };
    let mut rows = Vec::new();
    for cell in &run.cells {
        let misfits = Estimate::point(cell.misfit_share(), cell.cases);
        let figures = cell.metrics.iter().map(|(metric, estimate)| (json!(metric), estimate));
        let figures = figures.chain([(json!("does_not_fit"), &misfits)]);
        rows.extend(
            figures.map(|(metric, estimate)| row(cell.variant, cell.size, &cell.tag, metric, estimate)),
        );
    }
    for place in &run.needle {
        let (variant, fifth) =
            (Variant::new(Sweep::Needle, Arm::Full), Some(format!("fifth {}", place.fifth + 1)));
        rows.extend(
            place.right_tool.map(|rate| row(variant, place.size, &fifth, json!("right_tool"), &rate)),
        );
    }
    rows
}

pub fn retrieval(run: &Summary) -> Vec<Value> {
    let rows = run.retrieval.iter().flat_map(|row| {
        row.metrics.iter().map(|(metric, estimate)| {
            let method = row.method.to_string();
            joined(
                json!({"run": run.label, "method": method, "tag": row.tag, "k": row.k, "metric": metric}),
                estimate,
            )
        })
    });
    rows.collect()
}

pub fn trials(run: &Summary) -> Vec<Value> {
    let row = |trial: &&Trial| {
        let (record, share) = (json!(trial.record), json!(trial.block_share));
        let mut row = joined(json!({"run": run.label}), &trial.slot);
        let result = json!({
            "tag": trial.tag, "request": trial.request, "expected": trial.expected.join(" + "),
            "called": trial.called.join(" + "), "position": trial.position, "outcome": trial.outcome,
            "right_tool": trial.right_tool, "right_call": trial.right_call, "ran": record["strategy"],
        });
        row = joined(row, result);
        for key in
            ["prefix", "prompt_tokens", "cached_tokens", "evaluated_tokens", "completion_tokens", "cpu_ms"]
        {
            row[key] = record[key].clone();
        }
        for stage in ["total", "retrieval", "prefill", "decode"] {
            row[format!("{stage}_ms")] = record["latency_ms"][stage].clone();
        }
        let harmful = trial.harmful_calls.as_ref().map(Vec::len);
        let simulated = &record["energy"]["simulated"];
        joined(
            row,
            json!({"joules": share["joules"], "above_idle_joules": share["above_idle_joules"], "simulated": simulated, "harmful_calls": harmful}),
        )
    };
    run.trials.iter().map(row).collect()
}

fn joined(mut row: Value, more: impl Serialize) -> Value {
    if let (Value::Object(row), Value::Object(more)) = (&mut row, json!(more)) {
        row.extend(more);
    }
    row
}
