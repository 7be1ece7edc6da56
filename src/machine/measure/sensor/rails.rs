//! Which rails add up to a Jetson's power. The labels decide, so sysfs and `tegrastats` agree.

use super::interface::{CHECK_DRIVER, Problem};
use crate::machine::measure::Scope;

/// The input of Thor's carrier board.
pub const CARRIER_INPUT: &str = "VIN";
/// Several times what the largest Jetson draws.
const MAX_WATTS: f64 = 1000.0;

/// The first set whose rails are all present is the total.
const TOTALS: [(&[&str], Scope); 6] = [
    // TX2, Xavier NX, Orin Nano and Orin NX. Their other rails are fed from this one.
    (&["VDD_IN"], Scope::Module),
    // Nano.
    (&["POM_5V_IN"], Scope::Module),
    // AGX Orin. VDDQ_VDD2_1V8AO lies inside VIN_SYS_5V0.
    (&["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], Scope::Module),
    // Thor.
    (&["VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0"], Scope::Module),
    // AGX Xavier.
    (&["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"], Scope::Module),
    (&[CARRIER_INPUT], Scope::ModuleAndCarrier),
];

/// The rails to add, out of those present, and what their sum covers.
pub fn total(present: &[&str]) -> Result<(&'static [&'static str], Scope), Problem> {
    TOTALS.into_iter().find(|(rails, _)| rails.iter().all(|rail| present.contains(rail))).ok_or_else(|| {
        Problem::new(
            format!("no total is known for the power rails {}", present.join(", ")),
            "one may lie inside another, so report the board and these names to have it added",
        )
    })
}

/// Adds rails up, and refuses what no running board could draw. One rail may dip just below zero.
pub fn sum(rails: impl IntoIterator<Item = Result<f64, Problem>>) -> Result<f64, Problem> {
    let rails = rails.into_iter().collect::<Result<Vec<_>, _>>()?;
    let watts = rails.iter().sum();
    if watts > 0.0 && watts < MAX_WATTS && rails.iter().all(|rail| *rail > -1.0) {
        Ok(watts)
    } else {
        Err(Problem::new(format!("the power rails read {rails:?} W, which cannot be right"), CHECK_DRIVER))
    }
}
