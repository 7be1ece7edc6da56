//! How much memory the whole process may take, and what set that limit.

use std::fmt;

use serde::Serialize;

use crate::machine::board::Memory;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Available,
    Setting,
    Cgroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Budget {
    pub bytes: u64,
    pub source: Source,
    /// What was taken off for programs that start later.
    pub reserved_bytes: u64,
}

impl Budget {
    /// `held` is the memory that this process uses already. The system no longer counts it as available, but
    /// the plan includes it, so it is added back.
    ///
    /// The reserve does not come out of a control group's room, since other programs run outside it.
    pub fn new(memory: &Memory, held: u64, setting: Option<u64>, reserve: u64) -> Self {
        let source = if setting.is_some() { Source::Setting } else { Source::Available };
        let bytes = setting.unwrap_or(memory.available_bytes.saturating_add(held)).saturating_sub(reserve);
        let group = memory.cgroup_remaining.zip(memory.cgroup_limit);
        match group.map(|(remaining, limit)| remaining.saturating_add(held).min(limit)) {
            Some(room) if room < bytes => Self { bytes: room, source: Source::Cgroup, reserved_bytes: 0 },
            _ => Self { bytes, source, reserved_bytes: reserve },
        }
    }

    /// Tells the user how to get a larger budget.
    pub fn remedy(&self) -> &'static str {
        match self.source {
            _ if self.reserved_bytes > 0 => "lower --reserve",
            Source::Available => "stop other programs (a Jetson's desktop takes about 800 MB)",
            Source::Setting => "raise --memory",
            Source::Cgroup => "raise the memory limit of the service or container",
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match self.source {
            Source::Available => "available",
            Source::Setting => "allowed by --memory",
            Source::Cgroup => "left in the control group",
        };
        write!(f, "{} {source}", Megabytes(self.bytes))?;
        if self.reserved_bytes > 0 {
            write!(f, " after a reserve of {}", Megabytes(self.reserved_bytes))?;
        }
        Ok(())
    }
}

/// Rounded up, so that a need can be pasted into `--memory`.
pub struct Megabytes(pub u64);

impl fmt::Display for Megabytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MB", self.0.div_ceil(1_000_000))
    }
}
