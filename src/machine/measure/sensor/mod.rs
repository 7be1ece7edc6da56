//! Finds the machine's power sensor and reads its total, with no rail counted twice.
//!
//! Files are opened afresh for each reading, and never written.

mod counters;
mod ina;
mod interface;
mod rails;
mod tegrastats;

pub use self::interface::{CHECK_DRIVER, Description, JETSON_LAG_SECONDS, Problem, Search, Sensor, Value};
use crate::machine::board::{self, Root};

/// Finds the best sensor that works, and describes it with all that stood in the way.
pub fn find(root: &Root, search: Search) -> (Option<Sensor>, Description) {
    let mut description = Description { simulated: root.is_simulated(), ..Description::default() };
    let mut sensor = ina::find(root, &mut description);
    if sensor.is_none() && search == Search::Full {
        sensor = tegrastats::find(root, &mut description);
    }
    if sensor.is_none() && !board::is_jetson(root) {
        sensor = counters::find(root, search, &mut description);
    } else if sensor.is_none() && description.problems.is_empty() {
        let cure = "load its driver with `sudo modprobe ina3221`; in a container, mount /sys";
        let problem = Problem::new("no power monitor was found", cure);
        description.problems.push(Problem { warns: false, ..problem });
    }
    (sensor, description)
}

#[cfg(test)]
mod tests;
