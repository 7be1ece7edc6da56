//! A workstation's energy counters: RAPL for processors and memory, NVML for NVIDIA cards.

use std::path::PathBuf;
use std::rc::Rc;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::interface::{CHECK_DRIVER, Description, Problem, Rail, Search, Sensor, Value, read_integer};
use crate::machine::board::{Root, entries, read_text};
use crate::machine::measure::Scope;

/// RAPL steps every millisecond, so the sampler's own period is what blurs it.
const RAPL_LAG_MS: f64 = 20.0;
/// NVML's counter steps every 20 to 100 ms.
const NVML_LAG_MS: f64 = 100.0;
/// A second of quick sampling. A running machine's counters never stand still that long.
const MAX_UNCHANGED_READS: u32 = 50;

struct Counter {
    name: String,
    read_microjoules: Box<dyn Fn() -> Result<i64, Problem>>,
    /// Where it wraps to zero, if it does.
    range: Option<i64>,
    last: i64,
}

impl Counter {
    fn new(
        name: String,
        range: Option<i64>,
        read: impl Fn() -> Result<i64, Problem> + 'static,
    ) -> Result<Self, Problem> {
        Ok(Self { name, range, last: read()?, read_microjoules: Box::new(read) })
    }

    /// Joules since the last value. A counter that fell without a range was reset, and counts anew.
    fn advance(&mut self, now: i64) -> f64 {
        let last = std::mem::replace(&mut self.last, now);
        let wrapped = if now < last { self.range.filter(|range| *range >= last).unwrap_or(last) } else { 0 };
        (now as f64 - last as f64 + wrapped as f64).max(0.0) / 1e6
    }
}

/// Adds the counters up into one running total.
fn sensor(mut counters: Vec<Counter>) -> Sensor {
    let (mut joules, mut unchanged_reads) = (0.0, 0u32);
    Box::new(move || {
        let values = counters.iter().map(|c| (c.read_microjoules)()).collect::<Result<Vec<_>, _>>()?;
        let gained: f64 = counters.iter_mut().zip(values).map(|(counter, now)| counter.advance(now)).sum();
        unchanged_reads = if gained > 0.0 { 0 } else { unchanged_reads.saturating_add(1) };
        if unchanged_reads > MAX_UNCHANGED_READS {
            return Err(Problem::new("the energy counters stand still", CHECK_DRIVER));
        }
        joules += gained;
        Ok(Value::Joules(joules))
    })
}

pub fn find(root: &Root, search: Search, description: &mut Description) -> Option<Sensor> {
    let counters = rapl(root).map_err(|problem| description.problems.push(problem)).unwrap_or_default();
    // The library talks to the real card, which is no part of a simulated machine.
    let cards = if search == Search::Full && !root.is_simulated() { nvml() } else { Vec::new() };
    combined(counters, cards, description)
}

/// A card that gives no energy is reported, and hides no other.
fn combined(
    mut counters: Vec<Counter>,
    cards: Vec<Result<Counter, Problem>>,
    description: &mut Description,
) -> Option<Sensor> {
    let working =
        |card: Result<Counter, Problem>| card.map_err(|problem| description.problems.push(problem)).ok();
    let cards: Vec<_> = cards.into_iter().filter_map(working).collect();
    let (source, scope, lag_ms) = match (counters.is_empty(), cards.is_empty()) {
        (true, true) => return None,
        (false, true) => ("rapl", Scope::Cpu, RAPL_LAG_MS),
        (true, false) => ("nvml", Scope::Gpu, NVML_LAG_MS),
        (false, false) => ("rapl+nvml", Scope::CpuAndGpu, NVML_LAG_MS),
    };
    counters.extend(cards);
    let rail = |counter: &Counter| Rail { name: counter.name.clone(), counted: true, watts: None };
    description.rails.extend(counters.iter().map(rail));
    description.source = Some(source.to_owned());
    description.scope = Some(scope);
    description.lag_ms = Some(lag_ms);
    Some(sensor(counters))
}

/// Packages and their memory. Cores lie inside a package, and `psys` and the MMIO zones repeat it.
fn rapl(root: &Root) -> Result<Vec<Counter>, Problem> {
    let top = entries(&root.path("/sys/class/powercap"), "intel-rapl:");
    // The kernel lists a subzone both beside its package and inside it.
    let mut zones: Vec<PathBuf> = top.iter().flat_map(|zone| entries(zone, "intel-rapl:")).collect();
    zones.retain(|inner| !top.iter().any(|zone| zone.file_name() == inner.file_name()));
    let named =
        top.into_iter().chain(zones).filter_map(|zone| Some((read_text(&zone.join("name")).ok()?, zone)));
    named
        .filter(|(name, _)| name.starts_with("package") || name == "dram")
        .map(|(name, zone)| {
            let range = read_integer(&zone.join("max_energy_range_uj")).ok();
            Counter::new(name, range, move || read_integer(&zone.join("energy_uj")))
        })
        .collect()
}

/// Every card. A machine without the library or its driver simply has none.
fn nvml() -> Vec<Result<Counter, Problem>> {
    let nvml = match Nvml::init() {
        Ok(nvml) => Rc::new(nvml),
        Err(NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound | NvmlError::DriverNotLoaded) => {
            return Vec::new();
        }
        Err(error) => return vec![Err(nvml_problem(error))],
    };
    let count = match nvml.device_count() {
        Ok(count) => count,
        Err(error) => return vec![Err(nvml_problem(error))],
    };
    (0..count)
        .map(|index| {
            let name = nvml.device_by_index(index).and_then(|card| card.name()).map_err(nvml_problem)?;
            let nvml = Rc::clone(&nvml);
            let counter = Counter::new(name.clone(), None, move || {
                let millijoules =
                    nvml.device_by_index(index).and_then(|card| card.total_energy_consumption());
                Ok(millijoules.map_err(nvml_problem)?.cast_signed().saturating_mul(1000))
            });
            counter.map_err(|problem| Problem { message: format!("{name}: {}", problem.message), ..problem })
        })
        .collect()
}

fn nvml_problem(error: NvmlError) -> Problem {
    let cure = match error {
        NvmlError::NotSupported => "only Volta and later cards count their energy",
        _ => "check that `nvidia-smi` works for this user",
    };
    Problem::new(format!("NVML gives no energy: {error}"), cure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_from_before_volta_hides_no_other() {
        let cards =
            vec![Err(nvml_problem(NvmlError::NotSupported)), Counter::new("new".into(), None, || Ok(1))];
        let mut found = Description::default();
        assert!(combined(Vec::new(), cards, &mut found).is_some());
        assert_eq!((found.source.as_deref(), &*found.rails[0].name), (Some("nvml"), "new"));
        assert!(found.problems[0].cure.contains("Volta"));
    }

    #[test]
    fn a_counter_without_a_range_counts_anew_after_a_reset() {
        let mut card = Counter::new("card".into(), None, || Ok(9_000_000)).unwrap();
        assert_eq!((card.advance(11_000_000), card.advance(500_000)), (2.0, 0.5));
    }
}
