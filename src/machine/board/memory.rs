//! How much memory this process may still take, from the machine and from its control groups.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::root::read_number;
use super::{Root, read_text};

/// Version 1 writes "no limit" as a number near 2^63.
const UNLIMITED_BYTES: u64 = 1 << 62;

/// Memory in bytes, without swap. On a Jetson the GPU draws on the same pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub total_bytes: u64,
    /// The kernel's `MemAvailable`: free memory and the cache that can be dropped.
    pub available_bytes: u64,
    /// The tightest limit of this process's control group and those above it.
    pub cgroup_limit: Option<u64>,
    /// The least room left under any of those limits, counting file cache as free.
    pub cgroup_remaining: Option<u64>,
}

impl Memory {
    /// What can be allocated now without swapping or meeting a limit.
    pub fn usable_bytes(&self) -> u64 {
        self.available_bytes.min(self.cgroup_remaining.unwrap_or(u64::MAX))
    }
}

/// Memory now. A simulated board without `/proc/meminfo` has the memory of the machine it runs on.
pub fn memory(root: &Root) -> Memory {
    let (total_bytes, available_bytes) =
        meminfo(root).or_else(|| meminfo(&Root::default())).unwrap_or_default();
    let membership = root.text("/proc/self/cgroup").unwrap_or_default();
    let limits = CONTROLLERS.iter().flat_map(|controller| controller.limits(root, &membership));
    let (limits, remaining): (Vec<_>, Vec<_>) = limits.unzip();
    let (cgroup_limit, cgroup_remaining) = (limits.into_iter().min(), remaining.into_iter().min());
    Memory { total_bytes, available_bytes, cgroup_limit, cgroup_remaining }
}

/// The total and the available bytes.
fn meminfo(root: &Root) -> Option<(u64, u64)> {
    let info = root.text("/proc/meminfo")?;
    let bytes = |key| Some(value(&info, key)?.saturating_mul(1024));
    Some((bytes("MemTotal:")?, bytes("MemAvailable:").or_else(|| bytes("MemFree:"))?))
}

/// The number after `key` in a file of `key number` lines.
fn value(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// The file names of one version of the memory controller.
struct Controller {
    name: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    cache: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        mount: "/sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        mount: "/sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

impl Controller {
    /// The limits of this process's group and all above it. In a container only the top one may exist.
    fn limits(&self, root: &Root, membership: &str) -> Vec<(u64, u64)> {
        let own = membership.lines().find_map(|line| {
            let (names, path) = line.split_once(':')?.1.split_once(':')?;
            names.split(',').any(|name| name == self.name).then_some(path)
        });
        let own = Path::new(own.unwrap_or_default().trim_start_matches('/'));
        own.ancestors().filter_map(|group| self.limit(&root.path(self.mount).join(group))).collect()
    }

    /// The group's limit, and the room left under it.
    fn limit(&self, group: &Path) -> Option<(u64, u64)> {
        let bytes = self.limits.iter().filter_map(|file| read_number::<u64>(&group.join(file))).min()?;
        let stat = read_text(&group.join("memory.stat")).unwrap_or_default();
        let cache = self.cache.iter().filter_map(|key| value(&stat, key)).fold(0, u64::saturating_add);
        let used = read_number::<u64>(&group.join(self.usage)).unwrap_or(0).saturating_sub(cache);
        (bytes < UNLIMITED_BYTES).then(|| (bytes, bytes.saturating_sub(used)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::board::simulated::Tree;

    #[test]
    fn a_crowded_parent_group_binds_before_a_tighter_child() {
        let tree = Tree::of("orin-nano");
        tree.write("/proc/self/cgroup", "0::/robot.slice/shortlist.service");
        tree.write("/sys/fs/cgroup/memory.max", "max");
        tree.write("/sys/fs/cgroup/robot.slice/memory.max", "2000");
        tree.write("/sys/fs/cgroup/robot.slice/memory.current", "1900");
        tree.write("/sys/fs/cgroup/robot.slice/memory.stat", "inactive_file 200\nactive_file 50");
        tree.write("/sys/fs/cgroup/robot.slice/shortlist.service/memory.max", "1000");
        tree.write("/sys/fs/cgroup/robot.slice/shortlist.service/memory.current", "100");
        let memory = memory(&Root::new(Some(tree.folder())));
        assert_eq!((memory.total_bytes, memory.available_bytes), (7_802_880 * 1024, 5_900_000 * 1024));
        assert_eq!((memory.cgroup_limit, memory.usable_bytes()), (Some(1000), 350));
    }

    #[test]
    fn version_1_limits_are_found_and_its_huge_number_is_none() {
        let tree = Tree::empty();
        let root = Root::new(Some(tree.folder()));
        tree.write("/proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/a/b\n0::/");
        tree.write("/sys/fs/cgroup/memory/a/b/memory.limit_in_bytes", "9223372036854771712");
        assert_eq!(memory(&root).cgroup_limit, None);
        tree.write("/sys/fs/cgroup/memory/a/memory.limit_in_bytes", "4096");
        tree.write("/sys/fs/cgroup/memory/a/memory.usage_in_bytes", "1024");
        assert_eq!((memory(&root).cgroup_limit, memory(&root).cgroup_remaining), (Some(4096), Some(3072)));
    }
}
