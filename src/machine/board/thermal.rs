//! Heat and what the board does about it: temperatures, throttling and over-current events.

use std::collections::BTreeMap;

use super::root::read_number;
use super::{Root, entries, read_text};

/// Degrees Celsius by zone, under one name on every release: `cpu`, `gpu`, `tj`.
pub fn temperatures(root: &Root) -> BTreeMap<String, f64> {
    let zones = entries(&root.path("/sys/class/thermal"), "thermal_zone");
    let readings = zones.iter().filter_map(|zone| {
        let kind = read_text(&zone.join("type")).ok()?.to_lowercase();
        let celsius = read_number::<f64>(&zone.join("temp"))? / 1000.0;
        // A zone that is powered off fails or reads -256, and the PMIC always reads 100.
        let real = (-60.0..200.0).contains(&celsius) && !kind.starts_with("pmic");
        real.then(|| (kind.trim_end_matches("-thermal").trim_end_matches("-therm").to_owned(), celsius))
    });
    let mut hottest = BTreeMap::new();
    for (zone, celsius) in readings {
        hottest.entry(zone).and_modify(|known| *known = celsius.max(*known)).or_insert(celsius);
    }
    hottest
}

/// The cooling devices that are holding a clock down now. A running fan is not throttling.
pub fn throttled(root: &Root) -> Vec<String> {
    entries(&root.path("/sys/class/thermal"), "cooling_device")
        .iter()
        .filter(|device| read_number::<u64>(&device.join("cur_state")).is_some_and(|state| state > 0))
        .filter_map(|device| read_text(&device.join("type")).ok())
        .filter(|kind| kind.contains("cpufreq") || kind.contains("devfreq") || kind == "Processor")
        .collect()
}

/// Over-current and under-voltage events since boot. Each one throttled the board for a moment.
pub fn over_current_events(root: &Root) -> Option<u64> {
    let monitor = entries(&root.path("/sys/class/hwmon"), "hwmon")
        .into_iter()
        .find(|monitor| read_text(&monitor.join("name")).is_ok_and(|name| name == "soctherm_oc"))?;
    (1..=3)
        .filter_map(|alarm| read_number::<u64>(&monitor.join(format!("oc{alarm}_event_cnt"))))
        .reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::board::simulated::Tree;

    #[test]
    fn dead_zones_and_the_fan_are_left_out() {
        let tree = Tree::of("xavier-nx");
        let root = Root::new(Some(tree.folder()));
        assert_eq!(temperatures(&root), BTreeMap::from([("cpu".into(), 46.5), ("gpu".into(), 45.0)]));

        let tree = Tree::of("orin-nano");
        let root = Root::new(Some(tree.folder()));
        assert_eq!(temperatures(&root).keys().collect::<Vec<_>>(), ["cpu", "tj"]);
        assert_eq!(over_current_events(&root), Some(7));
        assert!(throttled(&root).is_empty());
        tree.write("/sys/class/thermal/cooling_device0/cur_state", "3");
        assert_eq!(throttled(&root), ["cpufreq-cpu0"]);
    }
}
