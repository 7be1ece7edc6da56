//! What a request cost: the clocks and sensors behind its record.
//!
//! A figure is measured or absent. Energy is never estimated from time, and a sensor that fails
//! neither fails nor delays a request. `docs/energy.md` gives the method.

mod conditions;
mod energy;
mod estimate;
mod filter;
mod meter;
mod process;
mod sampler;
mod sensor;
mod trace;

pub use conditions::{Conditions, LLAMA_CPP_CRATE_VERSION, Setup};
pub use energy::{Doubt, Energy, Scope};
pub use meter::{Meter, Reading};
pub use process::{cpu_time, held_memory_bytes, millis, peak_memory_bytes, resident_bytes};
pub use sensor::Description;

/// The median wall time of `work` in microseconds, for micro-benchmarks.
#[cfg(test)]
pub fn median_micros<T, E>(mut work: impl FnMut() -> Result<T, E>) -> Result<u128, E> {
    let timed = |_| {
        let started = std::time::Instant::now();
        work().map(|result| (started.elapsed().as_micros(), std::hint::black_box(result)).0)
    };
    let mut times = (0..101).map(timed).collect::<Result<Vec<_>, E>>()?;
    Ok(*times.select_nth_unstable(50).1)
}
