//! What every kind of sensor provides: its readings, its description, and what is wrong with it.

use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use serde::{Deserialize, Serialize};

use crate::machine::board::read_text;
use crate::machine::measure::Scope;

/// What NVIDIA's boot script sets on Xavier and Orin: 512 samples of 0.84 ms.
pub const JETSON_LAG_SECONDS: f64 = 0.43;
pub const CHECK_DRIVER: &str = "look for errors of the sensor's driver in `sudo dmesg`, or reboot";

/// One reading of a sensor's total.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Watts(f64),
    /// A running total that never wraps.
    Joules(f64),
}

/// Each call takes a reading.
pub type Sensor = Box<dyn FnMut() -> Result<Value, Problem>>;

/// The sensor in use and what is wrong, for `doctor` and the dashboard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// Absent if no sensor gives a total.
    pub source: Option<String>,
    pub scope: Option<Scope>,
    /// The time over which the sensor averages.
    pub lag_ms: Option<f64>,
    pub rails: Vec<Rail>,
    pub problems: Vec<Problem>,
    pub simulated: bool,
}

/// A power rail, or an energy counter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rail {
    pub name: String,
    /// Whether it is part of the total. The others lie inside a counted rail, or are unknown.
    pub counted: bool,
    /// When it was found. Absent for a counter.
    pub watts: Option<f64>,
}

/// Why a sensor cannot be used, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}; {cure}")]
pub struct Problem {
    pub message: String,
    pub cure: String,
    /// False where there may simply be no sensor, which is not worth a warning at every start.
    #[serde(skip)]
    pub warns: bool,
}

impl Problem {
    pub fn new(message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self { message: message.into(), cure: cure.into(), warns: true }
    }

    pub fn unreadable(path: &Path, error: &io::Error) -> Self {
        let cure = match (error.kind(), path.parent()) {
            (io::ErrorKind::PermissionDenied, Some(folder)) => {
                // All of a chip's files have the same mode, but RAPL's zones are sibling folders.
                let files = match folder.parent().filter(|_| path.ends_with("energy_uj")) {
                    Some(zones) => zones.join("*/energy_uj"),
                    None => folder.join("*"),
                };
                format!("allow reading until the next boot with: sudo chmod a+r {}", files.display())
            }
            _ => CHECK_DRIVER.to_owned(),
        };
        Self::new(format!("cannot read {}: {error}", path.display()), cure)
    }
}

/// How far a search goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// Only reads files.
    FilesOnly,
    /// Also starts `tegrastats` or loads NVML.
    Full,
}

/// Reads a whole number. An empty file is tried again, since it may be in the middle of a rewrite.
pub fn read_integer(path: &Path) -> Result<i64, Problem> {
    let mut text = read_text(path);
    for pause_ms in [0, 1, 4, 15] {
        if !text.as_ref().is_ok_and(String::is_empty) {
            break;
        }
        thread::sleep(Duration::from_millis(pause_ms));
        text = read_text(path);
    }
    let text = text.map_err(|error| Problem::unreadable(path, &error))?;
    text.parse().map_err(|_| {
        let start: String = text.chars().take(20).collect();
        Problem::new(format!("{} holds {start:?}, not a number", path.display()), CHECK_DRIVER)
    })
}
