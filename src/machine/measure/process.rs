//! What this process has used: CPU time and memory.

use std::path::Path;
use std::time::Duration;

use crate::machine::board::read_text;

/// CPU time since the process started, over all its threads.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing, and the call keeps no pointer to it.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The most memory that was ever resident at once. GPU buffers are not in it.
pub fn peak_memory_bytes() -> Option<u64> {
    // Unlike `getrusage`, this does not inherit the peak of the process that started us.
    status_bytes("VmHWM:")
}

/// The memory that is resident now and that no file backs.
pub fn held_memory_bytes() -> Option<u64> {
    status_bytes("RssAnon:")
}

/// All the memory that is resident now.
pub fn resident_bytes() -> Option<u64> {
    status_bytes("VmRSS:")
}

fn status_bytes(key: &str) -> Option<u64> {
    let status = read_text(Path::new("/proc/self/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(key))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Milliseconds, rounded to the microsecond.
pub fn millis(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 1e6).round() / 1e3
}

/// Seconds of CPU that other processes have used, from an arbitrary origin.
pub(super) fn others_cpu_seconds() -> Option<f64> {
    /// The unit of `/proc/stat`, the same on every architecture that Linux still supports.
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = read_text(Path::new("/proc/stat")).ok()?;
    let user_nice_system = stat.strip_prefix("cpu ")?.split_whitespace().take(3);
    let ticks: f64 = user_nice_system.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<_>>()?;
    Some(ticks / TICKS_PER_SECOND - cpu_time().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_shows_in_cpu_time_and_peak_memory() {
        let before = cpu_time();
        let touched = std::hint::black_box(vec![1u8; 64 << 20]);
        assert!(peak_memory_bytes().unwrap() > touched.len() as u64 / 2);
        assert!(cpu_time() > before);
    }

    #[test]
    fn milliseconds_round_to_microseconds() {
        assert_eq!(millis(Duration::from_nanos(12_345_678)), 12.346);
    }
}
