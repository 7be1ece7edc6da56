//! Jetson's power monitors in sysfs: the INA3221 under both its drivers, and Thor's INA238.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::interface::{Description, JETSON_LAG_SECONDS, Problem, Rail, Sensor, Value, read_integer};
use super::rails;
use crate::machine::board::{self, Root, entries, read_text};

/// One conversion of all three channels, as NVIDIA's boot script sets it.
const CYCLE_MS: f64 = 0.84;
/// Beyond any setting in use. It keeps every wait short when a file holds nonsense.
const MAX_LAG_MS: f64 = 2000.0;

struct Channel {
    label: String,
    driver: &'static str,
    folder: PathBuf,
    /// The files whose product, times `scale`, is in watts.
    factors: Vec<PathBuf>,
    scale: f64,
}

impl Channel {
    fn new(label: String, driver: &'static str, folder: &Path, factors: &[String], scale: f64) -> Self {
        let factors = factors.iter().map(|file| folder.join(file)).collect();
        Self { label, driver, folder: folder.to_owned(), factors, scale }
    }

    fn watts(&self) -> Result<f64, Problem> {
        self.factors.iter().try_fold(self.scale, |product, file| Ok(product * read_integer(file)? as f64))
    }
}

pub fn find(root: &Root, description: &mut Description) -> Option<Sensor> {
    let mut readable = Vec::new();
    for channel in channels(root, &mut description.problems) {
        // One chip shows under several paths.
        if description.rails.iter().any(|rail| rail.name == channel.label) {
            continue;
        }
        let watts = channel.watts().map_err(|problem| description.problems.push(problem)).ok();
        description.rails.push(Rail { name: channel.label.clone(), counted: false, watts });
        readable.extend(watts.map(|_| channel));
    }
    let labels: Vec<_> = readable.iter().map(|channel| channel.label.as_str()).collect();
    let is_only_problem = !labels.is_empty() && description.problems.is_empty();
    let report = |unknown| description.problems.extend(is_only_problem.then_some(unknown));
    let (total, scope) = rails::total(&labels).map_err(report).ok()?;
    readable.retain(|channel| total.contains(&channel.label.as_str()));
    let total_watts = |channels: &[Channel]| rails::sum(channels.iter().map(Channel::watts));
    total_watts(&readable).map_err(|problem| description.problems.push(problem)).ok()?;
    description.rails.iter_mut().for_each(|rail| rail.counted = total.contains(&rail.name.as_str()));
    description.source = Some(readable[0].driver.to_owned());
    description.scope = Some(scope);
    description.lag_ms = readable.iter().map(lag_ms).reduce(f64::max);
    Some(Box::new(move || total_watts(&readable).map(Value::Watts)))
}

fn channels(root: &Root, problems: &mut Vec<Problem>) -> Vec<Channel> {
    let mut label = |file: PathBuf| match read_text(&file) {
        Ok(label) => Some(label).filter(|label| !label.is_empty() && label != "NC"),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => {
            let problem = Problem::unreadable(&file, &error);
            if !problems.iter().any(|known| known.cure == problem.cure) {
                problems.push(problem);
            }
            None
        }
    };
    let mut channels = Vec::new();
    for chip in hwmon_chips(root, "ina3221") {
        // Higher numbers are shunt voltages and sums.
        for n in 1..=3 {
            let millivolts_milliamps = [format!("in{n}_input"), format!("curr{n}_input")];
            let channel = |label| Channel::new(label, "ina3221", &chip, &millivolts_milliamps, 1e-6);
            channels.extend(label(chip.join(format!("in{n}_label"))).map(channel));
        }
    }
    for device in entries(&root.path("/sys/bus/i2c/drivers/ina3221x"), "") {
        for chip in entries(&device, "iio") {
            for n in 0..=2 {
                let channel =
                    |label| Channel::new(label, "ina3221x", &chip, &[format!("in_power{n}_input")], 1e-3);
                channels.extend(label(chip.join(format!("rail_name_{n}"))).map(channel));
            }
        }
    }
    for chip in hwmon_chips(root, "ina238") {
        // It has no label, and only on Thor is it known what it is wired to.
        let thor = board::jetson(root).is_some_and(|jetson| jetson.soc == "tegra264");
        let label = if thor { rails::CARRIER_INPUT } else { "ina238" };
        channels.push(Channel::new(label.to_owned(), "ina238", &chip, &["power1_input".to_owned()], 1e-6));
    }
    channels
}

/// The hwmon folders of one driver, wherever they show. Their numbers change from boot to boot.
fn hwmon_chips(root: &Root, driver: &str) -> Vec<PathBuf> {
    let below = |devices: &str| -> Vec<PathBuf> {
        let devices = entries(&root.path(devices), "");
        devices.iter().flat_map(|device| entries(&device.join("hwmon"), "hwmon")).collect()
    };
    let mut chips = entries(&root.path("/sys/class/hwmon"), "hwmon");
    chips.extend(below("/sys/bus/i2c/devices"));
    chips.retain(|chip| read_text(&chip.join("name")).is_ok_and(|name| name == driver));
    chips.extend(below(&format!("/sys/bus/i2c/drivers/{driver}")));
    let mut seen = std::collections::HashSet::new();
    chips.retain(|chip| seen.insert(chip.canonicalize().unwrap_or_else(|_| chip.clone())));
    chips
}

/// The chip's averaging time. `update_interval` includes the averaging on Linux 5.10, but not on 5.15.
fn lag_ms(channel: &Channel) -> f64 {
    let setting = |file| read_integer(&channel.folder.join(file)).ok().filter(|n| *n > 0).map(|n| n as f64);
    // No single conversion cycle is this slow unless someone set it so.
    let includes_averaging = |interval: f64| interval > 10.0;
    let lag = match (setting("samples"), setting("update_interval")) {
        (_, Some(interval)) if includes_averaging(interval) => interval,
        (Some(samples), Some(cycle)) if cycle > 1.0 => samples * cycle,
        (Some(samples), _) => samples * CYCLE_MS,
        (None, _) => JETSON_LAG_SECONDS * 1e3,
    };
    lag.round().clamp(1.0, MAX_LAG_MS)
}
