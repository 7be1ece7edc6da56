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
/// No single conversion cycle is this slow unless someone set it so.
const MAX_CYCLE_MS: f64 = 10.0;
/// Where reads take turns, one in this many is of a voltage, which hardly moves.
const VOLTAGE_TURNS: usize = 64;

struct Channel {
    label: String,
    driver: &'static str,
    folder: PathBuf,
    /// The files whose product, times `scale`, is in watts.
    factors: Vec<PathBuf>,
    /// What each file held when it was last read.
    values: Vec<f64>,
    scale: f64,
}

impl Channel {
    fn new(label: String, driver: &'static str, folder: &Path, factors: &[String], scale: f64) -> Self {
        let values = vec![0.0; factors.len()];
        let factors = factors.iter().map(|file| folder.join(file)).collect();
        Self { label, driver, folder: folder.to_owned(), factors, values, scale }
    }

    fn read(&mut self, factor: usize) -> Result<(), Problem> {
        self.values[factor] = read_integer(&self.factors[factor])? as f64;
        Ok(())
    }

    fn read_all(&mut self) -> Result<f64, Problem> {
        (0..self.factors.len()).try_for_each(|factor| self.read(factor)).map(|()| self.watts())
    }

    fn watts(&self) -> f64 {
        self.values.iter().fold(self.scale, |product, value| product * value)
    }

    fn setting(&self, file: &str) -> Option<f64> {
        read_integer(&self.folder.join(file)).ok().filter(|n| *n > 0).map(|n| n as f64)
    }

    /// Linux 5.10's driver waits for the chip's next average in each read. It is also the one whose
    /// `update_interval` includes the averaging.
    fn reads_block(&self) -> bool {
        self.driver == "ina3221" && self.setting("update_interval").is_some_and(|ms| ms > MAX_CYCLE_MS)
    }
}

fn latest_total(channels: &[Channel]) -> Result<f64, Problem> {
    rails::sum(channels.iter().map(|channel| Ok(channel.watts())))
}

/// Reads one file for each sample, so that a sample waits for one average and not for two on each rail.
fn by_turns(mut channels: Vec<Channel>) -> Sensor {
    let (mut currents, mut voltages) = (0, 0);
    Box::new(move || {
        let is_voltage = (currents + voltages + 1) % VOLTAGE_TURNS == 0;
        let (turns, count) = (if is_voltage { &mut voltages } else { &mut currents }, channels.len());
        // A file that fails keeps its turn, so that the others cannot hide its failure.
        channels[*turns % count].read(usize::from(!is_voltage))?;
        *turns += 1;
        latest_total(&channels).map(Value::Watts)
    })
}

pub fn find(root: &Root, description: &mut Description) -> Option<Sensor> {
    let mut readable = Vec::new();
    for mut channel in channels(root, &mut description.problems) {
        // One chip shows under several paths.
        if description.rails.iter().any(|rail| rail.name == channel.label) {
            continue;
        }
        let watts = channel.read_all().map_err(|problem| description.problems.push(problem)).ok();
        description.rails.push(Rail { name: channel.label.clone(), counted: false, watts });
        readable.extend(watts.map(|_| channel));
    }
    let labels: Vec<_> = readable.iter().map(|channel| channel.label.as_str()).collect();
    let is_only_problem = !labels.is_empty() && description.problems.is_empty();
    let report = |unknown| description.problems.extend(is_only_problem.then_some(unknown));
    let (total, scope) = rails::total(&labels).map_err(report).ok()?;
    readable.retain(|channel| total.contains(&channel.label.as_str()));
    latest_total(&readable).map_err(|problem| description.problems.push(problem)).ok()?;
    description.rails.iter_mut().for_each(|rail| rail.counted = total.contains(&rail.name.as_str()));
    description.source = Some(readable[0].driver.to_owned());
    description.scope = Some(scope);
    description.lag_ms = readable.iter().map(lag_ms).reduce(f64::max);
    if readable.iter().all(Channel::reads_block) {
        // Each rail is then seen once in a round of them all.
        description.lag_ms = description.lag_ms.map(|lag| (lag * readable.len() as f64).min(MAX_LAG_MS));
        return Some(by_turns(readable));
    }
    Some(Box::new(move || rails::sum(readable.iter_mut().map(Channel::read_all)).map(Value::Watts)))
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
    let lag = match (channel.setting("samples"), channel.setting("update_interval")) {
        (_, Some(interval)) if interval > MAX_CYCLE_MS => interval,
        (Some(samples), Some(cycle)) if cycle > 1.0 => samples * cycle,
        (Some(samples), _) => samples * CYCLE_MS,
        (None, _) => JETSON_LAG_SECONDS * 1e3,
    };
    lag.round().clamp(1.0, MAX_LAG_MS)
}
