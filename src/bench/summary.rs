//! All that a run says about one model: an entry of `summary.json`, and the source of every report.

use std::collections::HashSet;

use serde::Serialize;

use super::advice::Advice;
use super::capacity::Capacity;
use super::faults::Faults;
use super::figures::{Cell, rate};
use super::plan::NEEDLE_POSITIONS;
use super::ranking::{self, Method, Retrieval};
use super::stats::Estimate;
use super::store::{Header, Results};
use super::trial::{Arm, Sweep, Trial, group};

#[derive(Serialize)]
pub struct Summary<'a> {
    /// Tells this run from the others in the report.
    pub label: String,
    /// Absent in a run of retrieval alone.
    pub model: Option<&'a str>,
    pub complete: bool,
    #[serde(flatten)]
    pub header: Header,
    /// Of the whole process, with every strategy's context and cache.
    pub peak_memory_bytes: Option<u64>,
    pub cells: Vec<Cell>,
    pub needle: Vec<Needle>,
    pub faults: Faults,
    pub retrieval: Vec<Retrieval>,
    pub recommendation: Advice,
    /// Empty without limits.
    pub capacity: Vec<Capacity>,
    #[serde(skip)]
    pub trials: Vec<&'a Trial>,
}

/// How often the full list's model chose a tool that stood in one fifth of the list.
#[derive(Serialize)]
pub struct Needle {
    pub size: usize,
    /// From 0, the start, to 4.
    pub fifth: usize,
    /// Absent if the list does not fit.
    pub right_tool: Option<Estimate>,
}

impl<'a> Summary<'a> {
    /// A summary of each model of each run, labelled by what tells them apart.
    pub fn of_runs(runs: &'a [Results]) -> Vec<Self> {
        let (mut summaries, mut attributes) = (Vec::new(), Vec::new());
        for run in runs {
            let models: Vec<_> =
                run.header.settings.models.keys().map(|model| Some(model.as_str())).collect();
            for (number, model) in if models.is_empty() { vec![None] } else { models }.into_iter().enumerate()
            {
                let mut summary = Self::of(run, model);
                // Retrieval is the same under every model.
                if number == 0 {
                    summary.retrieval = ranking::summarise(&run.rankings);
                }
                attributes.push(summary.attributes(run));
                summaries.push(summary);
            }
        }
        for (summary, label) in summaries.iter_mut().zip(labels(&attributes)) {
            summary.label = label;
        }
        summaries
    }

    fn of(run: &'a Results, model: Option<&'a str>) -> Self {
        let trials: Vec<_> = run.trials.iter().filter(|trial| Some(&*trial.slot.model) == model).collect();
        let mut header = run.header.clone();
        header.sittings.retain(|sitting| model.is_none_or(|model| sitting.before.setup.model == model));
        header.warm_ups.retain(|warm_up| Some(&*warm_up.model) == model);
        let cells = cells(&trials, header.settings.design.sizes.last().copied());
        Self {
            label: String::new(),
            model,
            complete: trials.len() >= header.planned_trials && run.rankings.len() >= header.planned_rankings,
            peak_memory_bytes: trials.iter().filter_map(|trial| trial.peak_memory_bytes).max(),
            needle: needle(&trials),
            faults: Faults::of(&trials),
            retrieval: Vec::new(),
            recommendation: Advice::of(&trials, &cells, &run.rankings, &header.settings),
            capacity: Capacity::of_each(&cells, &header.limits),
            header,
            cells,
            trials,
        }
    }

    /// What may tell runs apart, the most telling first.
    fn attributes(&self, run: &Results) -> Vec<String> {
        let settings = &self.header.settings;
        let platform = ["board", "power_mode", "device"].map(|key| {
            settings.platform.get(key).and_then(|value| value.as_str()).unwrap_or_default().to_owned()
        });
        let folder = run.folder.file_name().unwrap_or_default().to_string_lossy().into();
        let rest = [self.header.suite.clone(), folder, run.folder.display().to_string()];
        [&[self.model.unwrap_or(&settings.embedder).to_owned()][..], &platform, &rest].concat()
    }

    /// The retrieval method of the run's own requests, if that is a weighted one.
    pub fn method_in_use(&self) -> Option<Method> {
        self.header.settings.dense_weight.map(Method::Weighted)
    }

    /// The cells of a sweep, over all cases.
    pub fn sweep(&self, sweep: Sweep) -> impl Iterator<Item = &Cell> {
        self.cells.iter().filter(move |cell| cell.variant.sweep == sweep && cell.tag.is_none())
    }

    /// The cell that the gates guard: the first strategy on the largest catalog.
    pub fn headline(&self) -> Option<&Cell> {
        let design = &self.header.settings.design;
        let wanted = (design.strategies.first(), design.sizes.last());
        self.sweep(Sweep::Size).find(|cell| (Some(&cell.variant.strategy), Some(&cell.size)) == wanted)
    }
}

/// Joins the attributes that differ, up to the first that leaves no two labels alike.
fn labels(attributes: &[Vec<String>]) -> Vec<String> {
    let mut labels: Vec<Vec<&str>> = vec![Vec::new(); attributes.len()];
    let distinct = |labels: &[Vec<&str>]| labels.iter().collect::<HashSet<_>>().len();
    for at in 0..attributes.first().map_or(0, Vec::len) {
        let longer: Vec<_> =
            labels.iter().zip(attributes).map(|(label, own)| [&label[..], &[&*own[at]]].concat()).collect();
        if at == 0 || distinct(&longer) > distinct(&labels) {
            labels = longer;
        }
    }
    labels.iter_mut().for_each(|parts| parts.retain(|part| !part.is_empty()));
    labels.iter().map(|parts| parts.join(", ")).collect()
}

fn cells(trials: &[&Trial], largest: Option<usize>) -> Vec<Cell> {
    let place = |trial: &&Trial| {
        let (variant, size) = (trial.slot.variant, trial.slot.size);
        (variant.sweep != Sweep::Needle).then_some((size, variant))
    };
    let mut cells = Vec::new();
    for ((size, variant), trials) in group(trials.iter().copied(), place) {
        cells.push(Cell::of(variant, size, None, &trials));
        if variant.sweep == Sweep::Size && Some(size) == largest {
            let tagged = group(trials, |trial| trial.tag.clone());
            cells.extend(tagged.into_iter().map(|(tag, trials)| Cell::of(variant, size, Some(tag), &trials)));
        }
    }
    cells
}

fn needle(trials: &[&Trial]) -> Vec<Needle> {
    let place = |trial: &&Trial| {
        let (variant, size) = (trial.slot.variant, trial.slot.size);
        let position =
            trial.position.filter(|_| variant.strategy == Arm::Full && variant.sweep != Sweep::Cold)?;
        Some((size, (position * NEEDLE_POSITIONS).checked_div(size)?))
    };
    let places = group(trials.iter().copied(), place).into_iter();
    let right_tool = |trials: Vec<&Trial>| rate(&trials, |trial| trial.right_tool);
    places.map(|((size, fifth), trials)| Needle { size, fifth, right_tool: right_tool(trials) }).collect()
}

#[cfg(test)]
mod tests {
    use super::super::trial::Outcome;
    use super::*;

    #[test]
    fn labels_hold_only_what_tells_runs_apart() {
        let attributes =
            [["m", "orin", "15W", "a"], ["m", "orin", "25W", "b"]].map(|run| run.map(String::from).to_vec());
        assert_eq!(labels(&attributes), ["m, 15W", "m, 25W"]);
        assert_eq!(labels(&attributes[..1]), ["m"]);
    }

    #[test]
    fn a_list_that_does_not_fit_has_a_cell_and_no_accuracy() {
        let sample = Trial::sample(Arm::Full, 9, 0, false);
        let trial = Trial { outcome: Outcome::DoesNotFit, right_tool: None, record: None, ..sample };
        let cells = cells(&[&trial], Some(9));
        assert!(cells[0].never_fits() && cells[0].metrics.is_empty());
    }
}
