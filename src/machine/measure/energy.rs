//! The energy figure in a record, with what it covers and why it may be off.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The energy of one query, or of a block of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Energy {
    /// All that was drawn while it ran, idle power included.
    pub joules: f64,
    /// What it added to an idle machine. Absent while no idle level is known.
    pub above_idle_joules: Option<f64>,
    pub mean_watts: f64,
    /// `ina3221`, `ina3221x`, `ina238`, `tegrastats`, `rapl`, `nvml` or `rapl+nvml`.
    pub source: String,
    /// Whether the sensor had caught up with the end of the query.
    pub settled: bool,
    /// Whether there is any doubt.
    pub low_confidence: bool,
    #[serde(default)]
    pub doubts: Vec<Doubt>,
    /// Whether it was read under `--sysfs-root`.
    pub simulated: bool,
    pub scope: Scope,
}

/// A reason not to quote a figure by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doubt {
    /// The sensor had not caught up yet.
    Unsettled,
    /// The query was not much longer than the sensor's averaging.
    Short,
    /// Other queries ran so close that the readings had to be divided among them.
    Apportioned,
    /// The machine was never seen idle.
    NoIdle,
    /// The idle level is minutes old.
    StaleIdle,
    /// The idle level differed before and after.
    IdleDrift,
    /// Something else was drawing power.
    OtherLoad,
    /// Some readings were missed.
    Gaps,
}

/// What the sensor measures. Figures of different scopes do not compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Module,
    ModuleAndCarrier,
    /// The processor packages, and memory where it is reported.
    Cpu,
    Gpu,
    CpuAndGpu,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Module => "module",
            Self::ModuleAndCarrier => "module and carrier",
            Self::Cpu => "CPU only",
            Self::Gpu => "GPU only",
            Self::CpuAndGpu => "CPU and GPU",
        })
    }
}
