//! Ends the process with a message, not a crash, on a CPU that lacks this binary's instructions.
//!
//! The check runs before `main` and before llama.cpp's static initialisers, which may use them too.

use std::ffi::c_int;

const CURE: &str = if cfg!(target_arch = "aarch64") {
    "install the `armv8` package, or build shortlist on this machine\n"
} else {
    "build shortlist on this machine\n"
};

/// The linker sorts these sections by their number, and puts those without one last.
#[used]
#[unsafe(link_section = ".init_array.00001")]
static AT_START: extern "C" fn() = at_start;

/// The check may itself be compiled to instructions that the CPU lacks, so it runs under a handler.
extern "C" fn at_start() {
    // SAFETY: no other thread exists yet, and the handler makes only calls that are safe in one.
    unsafe {
        let before = libc::signal(libc::SIGILL, on_illegal_instruction as *const () as libc::sighandler_t);
        check();
        libc::signal(libc::SIGILL, before);
    }
}

extern "C" fn on_illegal_instruction(_: c_int) {
    refuse("error: this binary was built for instructions that this CPU lacks; ");
}

#[inline(never)]
fn check() {
    let missing: Vec<_> = missing().collect();
    if !missing.is_empty() {
        let names = missing.join(", ");
        refuse(&format!("error: this binary was built for instructions that this CPU lacks ({names}); "));
    }
}

fn refuse(cause: &str) -> ! {
    // SAFETY: each pointer comes with its string's length.
    unsafe {
        libc::write(libc::STDERR_FILENO, cause.as_ptr().cast(), cause.len());
        libc::write(libc::STDERR_FILENO, CURE.as_ptr().cast(), CURE.len());
        libc::_exit(1)
    }
}

/// Asks the kernel: the standard library's macros answer yes to whatever was compiled in.
#[cfg(target_arch = "aarch64")]
fn missing() -> impl Iterator<Item = &'static str> {
    use llama_cpp_sys_2 as ggml;
    // SAFETY: `getauxval` takes any key, and each probe returns a constant fixed when ggml was compiled.
    let features = unsafe {
        let (first, second) = (libc::getauxval(libc::AT_HWCAP), libc::getauxval(libc::AT_HWCAP2));
        [
            ("lse", cfg!(target_feature = "lse"), first >> 8),
            ("fp16", ggml::ggml_cpu_has_fp16_va() != 0, first >> 10),
            ("dotprod", ggml::ggml_cpu_has_dotprod() != 0, first >> 20),
            ("sve", ggml::ggml_cpu_has_sve() != 0, first >> 22),
            ("i8mm", ggml::ggml_cpu_has_matmul_int8() != 0, second >> 13),
        ]
    };
    features.into_iter().filter(|&(_, needed, bits)| needed && bits & 1 == 0).map(|(name, ..)| name)
}

/// Asks the CPU, for the same reason. Here llama.cpp is compiled for the same features as Rust.
#[cfg(target_arch = "x86_64")]
fn missing() -> impl Iterator<Item = &'static str> {
    use std::arch::x86_64::{__cpuid, __cpuid_count};
    let basic = __cpuid(1);
    let extended = |subleaf| (__cpuid(0).eax >= 7).then(|| __cpuid_count(7, subleaf));
    let [b, c, d] = extended(0).map_or([0; 3], |leaf| [leaf.ebx, leaf.ecx, leaf.edx]);
    let a = extended(1).map_or(0, |leaf| leaf.eax);
    // SAFETY: the probe returns a constant fixed when ggml was compiled.
    let amx = unsafe { llama_cpp_sys_2::ggml_cpu_has_amx_int8() } != 0;
    let features = [
        ("sse4.2", cfg!(target_feature = "sse4.2"), basic.ecx >> 20),
        ("avx", cfg!(target_feature = "avx"), basic.ecx >> 28),
        ("fma", cfg!(target_feature = "fma"), basic.ecx >> 12),
        ("f16c", cfg!(target_feature = "f16c"), basic.ecx >> 29),
        ("avx2", cfg!(target_feature = "avx2"), b >> 5),
        ("bmi2", cfg!(target_feature = "bmi2"), b >> 8),
        ("avx_vnni", cfg!(target_feature = "avxvnni"), a >> 4),
        ("avx512", cfg!(target_feature = "avx512f"), b >> 16),
        ("avx512_vbmi", cfg!(target_feature = "avx512vbmi"), c >> 1),
        ("avx512_vnni", cfg!(target_feature = "avx512vnni"), c >> 11),
        ("avx512_bf16", cfg!(target_feature = "avx512bf16"), a >> 5),
        ("avx512_fp16", cfg!(target_feature = "avx512fp16"), d >> 23),
        ("amx_int8", amx, d >> 25),
    ];
    features.into_iter().filter(|&(_, needed, bits)| needed && bits & 1 == 0).map(|(name, ..)| name)
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn missing() -> impl Iterator<Item = &'static str> {
    std::iter::empty()
}
