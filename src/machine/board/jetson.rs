//! Which Jetson this is, the system release that it runs, and its power mode.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Root;

/// Module part numbers in the device tree. The first match wins.
const MODULES: [(&str, &str); 12] = [
    ("p3767-0000", "Jetson Orin NX"),
    ("p3767-0001", "Jetson Orin NX"),
    ("p3767-0002", "Jetson Orin NX"),
    ("p3767-0003", "Jetson Orin Nano"),
    ("p3767-0004", "Jetson Orin Nano"),
    ("p3767-0005", "Jetson Orin Nano"),
    ("p3701", "Jetson AGX Orin"),
    ("p3834", "Jetson AGX Thor"),
    ("p3668", "Jetson Xavier NX"),
    ("p2888", "Jetson AGX Xavier"),
    ("p3310", "Jetson TX2"),
    ("p3448", "Jetson Nano"),
];

/// Each chip, the family named after it, and its CUDA architecture.
const CHIPS: [(&str, &str, u32); 5] = [
    ("tegra210", "Jetson TX1 or Nano", 53),
    ("tegra186", "Jetson TX2", 62),
    ("tegra194", "Jetson Xavier", 72),
    ("tegra234", "Jetson Orin", 87),
    ("tegra264", "Jetson Thor", 110),
];

/// A Jetson module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jetson {
    /// Such as `Jetson Orin Nano`; only the family if the module is unknown.
    pub name: String,
    /// Such as `tegra234`.
    pub soc: String,
    /// The value for `CMAKE_CUDA_ARCHITECTURES`, if the chip is known.
    pub cuda_arch: Option<u32>,
}

/// Identifies the board by its device tree's `compatible` list, since the `model` text varies.
pub fn jetson(root: &Root) -> Option<Jetson> {
    let compatible = root
        .text("/sys/firmware/devicetree/base/compatible")
        .or_else(|| root.text("/proc/device-tree/compatible"))?;
    let entries = || compatible.split(['\0', '\n']).filter_map(|entry| entry.strip_prefix("nvidia,"));
    let soc = entries().rfind(|entry| entry.starts_with("tegra"))?;
    // On JetPack 5 the chip is followed by its family, such as `tegra23x`.
    let chip = CHIPS.iter().find(|(chip, ..)| entries().any(|entry| entry.starts_with(chip)));
    let module = MODULES.iter().find(|(part, _)| compatible.contains(part));
    let name = module.map(|module| module.1).or(chip.map(|chip| chip.1)).unwrap_or("Jetson");
    Some(Jetson {
        name: name.to_owned(),
        soc: chip.map_or(soc, |chip| chip.0).to_owned(),
        cuda_arch: chip.map(|chip| chip.2),
    })
}

/// Whether this is a Jetson. A container may hide the device tree and still show the release.
pub fn is_jetson(root: &Root) -> bool {
    jetson(root).is_some() || release(root).is_some()
}

/// A release of Jetson Linux (L4T). It displays as `36.4.4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Release {
    /// The JetPack version that ships this release, as exactly as it is known.
    pub fn jetpack(self) -> Option<&'static str> {
        Some(match (self.major, self.minor, self.patch) {
            (32, 7, _) => "4.6",
            (32, ..) => "4",
            (34 | 35, ..) => "5",
            (36, 4, 3) => "6.2",
            (36, 4, 4 | 7) => "6.2.1",
            (36, 5, 0) => "6.2.2",
            (36, ..) => "6",
            (39, 2, _) => "7.2",
            (38 | 39, ..) => "7",
            _ => return None,
        })
    }

    /// What is known to be wrong with this release, and the cure.
    pub fn warning(self) -> Option<&'static str> {
        match (self.major, self.minor, self.patch) {
            (36, 4, 7) => Some(
                "L4T 36.4.7 can refuse CUDA allocations above about 1 GB while memory is free \
                 (NvMapMemAllocInternalTagged error 12); upgrade to L4T 36.5.2 or later",
            ),
            (..=32, ..) => {
                Some("JetPack 4 is not supported; install JetPack 5 or later if the board takes it")
            }
            _ => None,
        }
    }

    fn parse(version: &str) -> Option<Self> {
        let mut parts = version.split('.').map(|part| part.trim().parse().ok());
        Some(Self { major: parts.next()??, minor: parts.next()??, patch: parts.next().unwrap_or(Some(0))? })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// The L4T release, from `/etc/nv_tegra_release` or else the version of its core package.
pub fn release(root: &Root) -> Option<Release> {
    release_from_file(root).or_else(|| release_from_package(root))
}

fn release_from_file(root: &Root) -> Option<Release> {
    let text = root.text("/etc/nv_tegra_release")?;
    let major = text.strip_prefix("# R")?.split_whitespace().next()?;
    let revision = text.split_once("REVISION:")?.1.split([',', '\n']).next()?;
    Release::parse(&format!("{major}.{revision}"))
}

fn release_from_package(root: &Root) -> Option<Release> {
    // The package list is megabytes long, so it is read only where a Jetson is certain.
    jetson(root)?;
    let path = root.path("/var/lib/dpkg/status");
    let status = path.is_file().then(|| std::fs::read(path).ok())??;
    let status = String::from_utf8_lossy(&status);
    let package = status.split("\n\n").find(|entry| entry.starts_with("Package: nvidia-l4t-core\n"))?;
    let version = package.lines().find_map(|line| line.strip_prefix("Version:"))?;
    Release::parse(version.split('-').next()?)
}

/// An `nvpmodel` mode. Its name states a cap, not what the board draws.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PowerMode {
    pub id: u32,
    /// From the board's own `/etc/nvpmodel.conf`: one id means different modes on different boards.
    pub name: Option<String>,
}

impl fmt::Display for PowerMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => f.write_str(name),
            None => write!(f, "mode {}", self.id),
        }
    }
}

/// The power mode in force. Needs no privileges.
pub fn power_mode(root: &Root) -> Option<PowerMode> {
    let status = root.text("/var/lib/nvpmodel/status")?;
    let id = field(&status, "pmode:")?.parse().ok()?;
    let modes = root.text("/etc/nvpmodel.conf").unwrap_or_default();
    let name = modes
        .lines()
        .filter_map(|line| line.trim().strip_prefix('<')?.trim_start().strip_prefix("POWER_MODEL"))
        .find(|mode| field(mode, "ID=").and_then(|text| text.parse().ok()) == Some(id))
        .and_then(|mode| field(mode, "NAME="))
        .map(str::to_owned);
    Some(PowerMode { id, name })
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(|c: char| c.is_whitespace() || c == '>').find_map(|word| word.strip_prefix(key))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::board::simulated::Tree;

    #[test]
    fn each_board_is_told_with_its_release_and_mode() {
        for (tree, name, arch, l4t, jetpack, mode) in [
            ("nano", "Jetson Nano", 53, "32.7.4", "4.6", "MAXN"),
            ("xavier-nx", "Jetson Xavier NX", 72, "35.4.1", "5", "MODE_20W_6CORE"),
            ("orin-nano", "Jetson Orin Nano", 87, "36.4.7", "6.2.1", "MAXN_SUPER"),
            ("agx-orin", "Jetson AGX Orin", 87, "36.4.3", "6.2", "MODE_30W"),
            ("thor", "Jetson AGX Thor", 110, "38.2.0", "7", "120W"),
        ] {
            let tree = Tree::of(tree);
            let root = Root::new(Some(tree.folder()));
            let (board, release) = (jetson(&root).unwrap(), release(&root).unwrap());
            assert_eq!((board.name.as_str(), board.cuda_arch), (name, Some(arch)));
            assert_eq!((release.to_string().as_str(), release.jetpack()), (l4t, Some(jetpack)));
            assert_eq!(release.warning().is_some(), ["36.4.7", "32.7.4"].contains(&l4t));
            assert_eq!(power_mode(&root).unwrap().to_string(), mode);
        }
    }

    #[test]
    fn an_orin_on_jetpack_5_has_its_architecture() {
        let tree = Tree::empty();
        tree.write(
            "/proc/device-tree/compatible",
            "nvidia,p3768-0000+p3767-0002\0nvidia,tegra234\0nvidia,tegra23x\0",
        );
        let expected = Jetson { name: "Jetson Orin NX".into(), soc: "tegra234".into(), cuda_arch: Some(87) };
        assert_eq!(jetson(&Root::new(Some(tree.folder()))), Some(expected));
    }

    #[test]
    fn another_arm_board_is_no_jetson() {
        let tree = Tree::empty();
        tree.write("/proc/device-tree/compatible", "raspberrypi,5-model-b\0brcm,bcm2712\0");
        assert!(!is_jetson(&Root::new(Some(tree.folder()))));
    }
}
