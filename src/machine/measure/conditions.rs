//! The conditions of a run: what someone needs to repeat it, or to know that two runs do not compare.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::machine::board::{self, Root};

/// `Cargo.toml` pins this exactly, and a test keeps the two alike.
pub const LLAMA_CPP_CRATE_VERSION: &str = "0.1.161";

/// What the caller chose for a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub model: String,
    /// Of the GGUF file.
    pub model_sha256: Option<String>,
    pub device: String,
    pub threads: usize,
    pub seed: u64,
}

/// The machine and the software at one moment. Capture it before and after a run to see what changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    pub board: Option<String>,
    pub l4t: Option<String>,
    pub power_mode: Option<String>,
    pub temperatures_celsius: BTreeMap<String, f64>,
    /// The cooling devices that were holding a clock down.
    pub throttled: Vec<String>,
    /// Since boot.
    pub over_current_events: Option<u64>,
    pub memory: board::Memory,
    pub cpu: board::Cpu,
    pub kernels: board::Kernels,
    #[serde(flatten)]
    pub setup: Setup,
    pub shortlist_version: String,
    pub llama_cpp_crate_version: String,
    /// Whether the board's facts were read under `--sysfs-root`.
    pub simulated: bool,
}

impl Conditions {
    /// Reads the conditions now.
    pub fn capture(root: &Root, setup: Setup) -> Self {
        Self {
            board: board::jetson(root).map(|jetson| jetson.name),
            l4t: board::release(root).map(|release| release.to_string()),
            power_mode: board::power_mode(root).map(|mode| mode.to_string()),
            temperatures_celsius: board::temperatures(root),
            throttled: board::throttled(root),
            over_current_events: board::over_current_events(root),
            memory: board::memory(root),
            cpu: board::cpu(root),
            kernels: board::kernels(),
            setup,
            shortlist_version: env!("CARGO_PKG_VERSION").to_owned(),
            llama_cpp_crate_version: LLAMA_CPP_CRATE_VERSION.to_owned(),
            simulated: root.is_simulated(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::board::simulated::Tree;

    #[test]
    fn the_recorded_library_version_is_the_pinned_one() {
        let manifest: toml::Table = include_str!("../../../Cargo.toml").parse().unwrap();
        let pin = manifest["dependencies"]["llama-cpp-2"]["version"].as_str().unwrap();
        assert_eq!(pin, format!("={LLAMA_CPP_CRATE_VERSION}"));
    }

    #[test]
    fn conditions_of_a_simulated_board_say_so_and_survive_storage() {
        let tree = Tree::of("agx-orin");
        let setup = Setup { seed: u64::MAX, ..Setup::default() };
        let conditions = Conditions::capture(&Root::new(Some(tree.folder())), setup);
        assert!(conditions.simulated);
        assert_eq!(conditions.power_mode.as_deref(), Some("MODE_30W"));
        let stored = serde_json::to_string(&conditions).unwrap();
        assert_eq!(serde_json::from_str::<Conditions>(&stored).unwrap(), conditions);
    }
}
