//! The processor, and whether this binary's llama.cpp kernels make use of it.

use std::ffi::c_int;

use llama_cpp_sys_2 as ggml;
use serde::{Deserialize, Serialize};

use super::Root;

/// ARM kernels give no model name, only the implementer and part numbers.
const ARM_CORES: [(&str, &str, &str); 7] = [
    ("0x41", "0xd07", "Cortex-A57"),
    ("0x41", "0xd08", "Cortex-A72"),
    ("0x41", "0xd0b", "Cortex-A76"),
    ("0x41", "0xd42", "Cortex-A78AE"),
    ("0x41", "0xd83", "Neoverse V3AE"),
    ("0x4e", "0x003", "Denver 2"),
    ("0x4e", "0x004", "Carmel"),
];

/// The processor as `/proc/cpuinfo` describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpu {
    pub name: Option<String>,
    /// Logical cores that are online. A power mode may switch some off.
    pub cores: usize,
}

/// The processor. A simulated board without `/proc/cpuinfo` has that of the machine it runs on.
pub fn cpu(root: &Root) -> Cpu {
    let info =
        root.text("/proc/cpuinfo").or_else(|| Root::default().text("/proc/cpuinfo")).unwrap_or_default();
    let fields = || info.lines().filter_map(|line| line.split_once(':')).map(|(k, v)| (k.trim(), v.trim()));
    let field = |name| fields().find(|(key, _)| *key == name).map(|(_, value)| value);
    let id = field("CPU implementer").zip(field("CPU part"));
    let core = ARM_CORES.iter().find(|core| id == Some((core.0, core.1))).map(|core| core.2);
    Cpu {
        name: core.or_else(|| field("model name")).map(str::to_owned),
        cores: fields().filter(|(key, _)| *key == "processor").count(),
    }
}

/// The instruction sets of llama.cpp's CPU kernels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kernels {
    /// Built into this binary.
    pub compiled: Vec<String>,
    /// Offered by this CPU, decisive for speed, and not built in.
    pub missing: Vec<String>,
}

impl Kernels {
    /// Says that this binary is needlessly slow here, and how to get a fast one.
    pub fn warning(&self) -> Option<String> {
        let package = if cfg!(target_arch = "aarch64") { "install the `orin` package, or " } else { "" };
        (!self.missing.is_empty()).then(|| {
            format!(
                "this binary was built without the {} kernels that this CPU supports, so CPU inference is \
                 several times slower than it could be; {package}rebuild in the source folder with: \
                 RUSTFLAGS=\"-C target-cpu=native\" cargo install --locked --force --path .",
                self.missing.join(", ")
            )
        })
    }

    fn compare(compiled: &[&str], wanted: &[&str]) -> Self {
        let missing = wanted.iter().filter(|name| !compiled.contains(name));
        Self {
            compiled: compiled.iter().map(ToString::to_string).collect(),
            missing: missing.map(ToString::to_string).collect(),
        }
    }
}

/// Compares the kernels in this binary with the real CPU, whatever the root.
pub fn kernels() -> Kernels {
    let probes: [(&str, unsafe extern "C" fn() -> c_int); 13] = [
        ("avx", ggml::ggml_cpu_has_avx),
        ("avx2", ggml::ggml_cpu_has_avx2),
        ("fma", ggml::ggml_cpu_has_fma),
        ("f16c", ggml::ggml_cpu_has_f16c),
        ("avx_vnni", ggml::ggml_cpu_has_avx_vnni),
        ("avx512", ggml::ggml_cpu_has_avx512),
        ("avx512_vnni", ggml::ggml_cpu_has_avx512_vnni),
        ("amx_int8", ggml::ggml_cpu_has_amx_int8),
        ("neon", ggml::ggml_cpu_has_neon),
        ("fp16", ggml::ggml_cpu_has_fp16_va),
        ("dotprod", ggml::ggml_cpu_has_dotprod),
        ("i8mm", ggml::ggml_cpu_has_matmul_int8),
        ("sve", ggml::ggml_cpu_has_sve),
    ];
    // SAFETY: each probe takes no arguments and returns a constant fixed when ggml was compiled.
    let compiled = probes.iter().filter(|(_, probe)| unsafe { probe() } != 0);
    Kernels::compare(&compiled.map(|(name, _)| *name).collect::<Vec<_>>(), &wanted())
}

/// The instruction sets that this CPU offers, and that decide the speed.
fn wanted() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    let offered = [
        ("avx2", is_x86_feature_detected!("avx2")),
        ("fma", is_x86_feature_detected!("fma")),
        ("f16c", is_x86_feature_detected!("f16c")),
    ];
    // The tuned package needs both. Xavier has only fp16, and the baseline is the right build for it.
    #[cfg(target_arch = "aarch64")]
    let offered = {
        use std::arch::is_aarch64_feature_detected as offers;
        ["dotprod", "fp16"].map(|name| (name, offers!("dotprod") && offers!("fp16")))
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let offered: [(&str, bool); 0] = [];
    offered.into_iter().filter_map(|(name, offered)| offered.then_some(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::board::simulated::Tree;

    #[test]
    fn an_arm_core_is_named_by_its_part_number() {
        let tree = Tree::of("orin-nano");
        assert_eq!(cpu(&Root::new(Some(tree.folder()))), Cpu { name: Some("Cortex-A78AE".into()), cores: 6 });
    }

    #[test]
    fn a_generic_build_is_told_what_it_lacks_and_the_cure() {
        let warning = Kernels::compare(&["avx", "fma"], &["avx2", "fma", "f16c"]).warning().unwrap();
        assert!(warning.contains("avx2, f16c") && warning.contains("target-cpu=native"), "{warning}");
        assert_eq!(Kernels::compare(&["avx2"], &["avx2"]).warning(), None);
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn llama_cpp_has_the_kernels_that_rust_was_told_to_use() {
        assert_eq!(kernels().compiled.contains(&"avx2".to_owned()), cfg!(target_feature = "avx2"));
    }
}
