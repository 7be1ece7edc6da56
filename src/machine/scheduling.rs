//! Which cores the process runs on, and at what priority.
//!
//! Linux keeps both for each thread, and new threads inherit them, so they are set before any starts.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::str::FromStr;
use std::{io, mem};

use anyhow::{Context, Result};
use serde::Deserialize;

/// Core numbers, written as for `taskset`: `0-3,6`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Cpus(BTreeSet<usize>);

impl FromStr for Cpus {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let limit = libc::CPU_SETSIZE as usize;
        let number = |text: &str| text.trim().parse().ok().filter(|&core: &usize| core < limit);
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
        let ranges = ranges.ok_or(format!("expected core numbers below {limit}, such as 0-3,6"))?;
        Ok(Self(ranges.into_iter().flatten().collect()))
    }
}

impl TryFrom<String> for Cpus {
    type Error = String;

    fn try_from(list: String) -> Result<Self, String> {
        list.parse()
    }
}

impl Cpus {
    /// Confines this thread to the cores, and returns those of them that cannot be used.
    pub fn confine(&self) -> Result<Vec<usize>> {
        // SAFETY: an all-zero set is empty, each core is below `CPU_SETSIZE`, and the size is the set's.
        unsafe {
            let mut set: libc::cpu_set_t = mem::zeroed();
            self.0.iter().for_each(|&core| libc::CPU_SET(core, &mut set));
            checked(libc::sched_setaffinity(0, size_of_val(&set), &set))
                .context("--cpus names no core that is online and allowed")?;
            checked(libc::sched_getaffinity(0, size_of_val(&set), &mut set))?;
            Ok(self.0.iter().copied().filter(|&core| !libc::CPU_ISSET(core, &set)).collect())
        }
    }
}

pub fn set_niceness(niceness: i32) -> Result<()> {
    // SAFETY: the call takes only numbers.
    checked(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, niceness) }).with_context(|| {
        format!("--nice {niceness} would raise the priority, which needs root or CAP_SYS_NICE")
    })
}

/// Has the kernel kill the command's process when the thread that starts it ends, even if we are killed.
pub fn end_with_parent(command: &mut Command) {
    let ask_kernel = || {
        // SAFETY: the call takes only numbers.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        Ok(())
    };
    // SAFETY: `prctl` is safe to call between fork and exec.
    unsafe { command.pre_exec(ask_kernel) };
}

fn checked(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_taskset_reads_them() {
        assert_eq!("0-2, 6,1".parse(), Ok(Cpus([0, 1, 2, 6].into())));
        for bad in ["", "3-1", "0,", "-1", "a", "0-99999999999", "1024"] {
            assert!(bad.parse::<Cpus>().is_err(), "{bad}");
        }
    }
}
