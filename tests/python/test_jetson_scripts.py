"""The shell scripts that run on a board, on the simulated boards of tests/boards."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import pytest

try:
    import tomllib
except ImportError:  # Before Python 3.11, where pytest brings it.
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist"))


def board(name, tree):
    for folder, files in tomllib.loads((ROOT / f"tests/boards/{name}.toml").read_text()).items():
        (tree / folder[1:]).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (tree / folder[1:] / file).write_text(f"{text}\n")
    return tree


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def build_settings(tree, **variables):
    script = """source scripts/setup; source cross/jetson.sh; cargo_flags=(); nproc() { echo 6; }
        setup_jetson "$0"; echo "${cargo_flags[*]}|${CMAKE_CUDA_ARCHITECTURES:-}|${CMAKE_BUILD_PARALLEL_LEVEL:-}" """
    environment = {"PATH": os.environ["PATH"], "HOME": str(tree), **variables}
    return subprocess.run(
        ["bash", "-c", script, tree], cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("orin-nano", "87|2"), ("xavier-nx", "72|2"), ("agx-orin", "87|6"), ("thor", "110|6")],
)
def test_a_board_builds_one_cuda_architecture_with_the_jobs_that_its_memory_allows(name, expected, tmp_path):
    program(board(name, tmp_path) / "usr/local/cuda/bin/nvcc", "")
    assert build_settings(tmp_path).stdout == f"--features cuda|{expected}\n"


def test_a_board_without_nvcc_is_not_built_for_the_cpu_unless_asked(tmp_path):
    assert build_settings(tmp_path).stdout == "||\n"
    refused = build_settings(board("orin-nano", tmp_path))
    assert refused.returncode == 1 and "nvidia-jetpack" in refused.stderr
    assert build_settings(tmp_path, SHORTLIST_DEVICE="cpu").stdout == "||2\n"


@pytest.fixture
def cross_machine(tmp_path):
    """The container of the CUDA targets, with Rust off the PATH, and stand-ins for all that is Arm's or NVIDIA's.

    The build leaves an empty x86 program, and the emulator runs the real binary in its place.
    """
    search = f"{os.environ['PATH']}:{Path.home() / '.cargo/bin'}"
    cargo_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
    real = {name: shutil.which(name, path=search) for name in ["cargo", "rustc"]}
    build = f"""[ "$1" = build ] || CARGO_HOME={cargo_home} exec {real["cargo"]} "$@"
        echo "$* $CMAKE_CUDA_ARCHITECTURES $(readlink "$CUDA_LIBRARY_PATH/lib64")" >{tmp_path}/built
        mkdir -p "$7/$5/release" && echo 'int main() {{}}' | cc -x c -o "$7/$5/release/shortlist" -"""
    stand_ins = {
        "cargo/bin/cargo": build,
        "cargo/bin/rustc": f'[ "$2" = target-libdir ] && echo / || exec {real["rustc"]} "$@"',
        "cuda/bin/nvcc": 'echo "Cuda compilation tools, release $RELEASE, V$RELEASE.0"',
        "cuda/bin/cuobjdump": "echo sm_87 sm_110",
        "bin/qemu-aarch64": f'shift 5; exec {BINARY} "$@"',
        "bin/aarch64-linux-gnu-g++": "",
        "bin/aarch64-linux-gnu-strip": 'exec strip "$@"',
        "bin/aarch64-linux-gnu-readelf": """readelf "$@" | sed 's/Machine:.*/Machine: AArch64/'""",
        "bin/aarch64-linux-gnu-objdump": 'echo "<${1#*=}>: sdot fmla v0.8h"',
    }
    for name, script in stand_ins.items():
        program(tmp_path / name, script)
    (tmp_path / "cargo/registry").symlink_to(cargo_home / "registry")
    for platform in ["aarch64-linux", "sbsa-linux"]:
        for library in ["cudart_static", "cublas_static", "cublasLt_static", "culibos"]:
            program(tmp_path / f"cuda/targets/{platform}/lib/lib{library}.a", "")
    folders = {
        "CARGO_HOME": "cargo",
        "CUDA_HOME": "cuda",
        "SHORTLIST_CROSS_DIR": "work",
        "SHORTLIST_DIST": "dist",
    }
    environment = os.environ | {name: str(tmp_path / folder) for name, folder in folders.items()}
    environment |= {"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "SHORTLIST_XZ_LEVEL": "0"}

    def cross_build(target, release):
        options = {"env": environment | {"RELEASE": release}, "capture_output": True, "text": True}
        return subprocess.run([ROOT / "cross/build", target], check=False, **options)

    return cross_build


def test_a_cuda_target_is_compiled_inspected_and_packaged_without_cargo_on_the_path(cross_machine, tmp_path):
    done = cross_machine("jetpack7-cuda", "13.2")
    assert done.returncode == 0, done.stderr
    libraries = tmp_path / "cuda/targets/sbsa-linux/lib"
    assert (tmp_path / "built").read_text().endswith(f"static-runtime,cuda 87-real;110-real {libraries}\n")
    package = done.stdout.split()[0]
    assert subprocess.check_output(["dpkg-deb", "--field", package, "Architecture"], text=True) == "arm64\n"
    subprocess.run(["dpkg-deb", "--extract", package, tmp_path / "files"], check=True)
    licences = tmp_path / "files/usr/share/doc/shortlist/third-party.txt.gz"
    assert b"== llama-cpp-sys-2 " in gzip.decompress(licences.read_bytes())


def test_a_toolkit_that_cannot_serve_the_target_is_refused_before_the_build(cross_machine, tmp_path):
    assert "needs CUDA 13.2 or newer" in cross_machine("jetpack7-cuda", "13.0").stderr
    (tmp_path / "cuda/targets/aarch64-linux/lib/libculibos.a").unlink()
    assert "libculibos.a; install its package" in cross_machine("jetpack6-cuda", "12.6").stderr
    assert not (tmp_path / "built").exists()


def test_the_service_opens_the_sensors_of_jetpack_5_for_reading_only(tmp_path):
    chip = board("xavier-nx", tmp_path) / "sys/bus/i2c/drivers/ina3221/7-0040/hwmon/hwmon4"
    (chip / "curr1_crit").touch()
    for file in chip.iterdir():
        file.chmod(0o600)
    subprocess.run([ROOT / "cross/debian/prepare", tmp_path], check=True)
    modes = {file.name: file.stat().st_mode & 0o777 for file in chip.iterdir()}
    assert {
        modes[name] for name in ["in1_label", "in1_input", "curr1_input", "samples", "update_interval"]
    } == {0o644}
    assert modes["curr1_crit"] == 0o600


def test_the_report_covers_the_allowed_modes_and_restores_the_first(tmp_path):
    tree = board("orin-nano", tmp_path / "board")
    status = tree / "var/lib/nvpmodel/status"
    # Mode 0 stands for one that needs a reboot.
    program(
        tmp_path / "bin/nvpmodel",
        f'echo "$2" >>{tmp_path}/asked; [ "$2" != 0 ] && echo "pmode:000$2" >{status}',
    )
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "SHORTLIST_BIN": BINARY, "SHORTLIST_SYSFS_ROOT": str(tree)}
    options = ["--modes", "0,1", "--out", tmp_path / "out"]
    options += ["--", "--strategies", "routed", "--sizes", "5", "--limit", "1"]
    done = subprocess.run(
        [ROOT / "cross/board-report", *options], env=environment, capture_output=True, text=True, check=False
    )

    report = (tmp_path / "out/report.md").read_text()
    assert all(f"Passed: {step}" in report for step in ["doctor", "search", "ask", "serve"]), report
    assert (done.returncode, report.count("**Failed:**")) == (1, 1), done.stderr
    assert "mode 0 could not be set" in report and "simulated" in report
    assert "routed" in report.split("## Power mode 1 25W")[1]
    assert (tmp_path / "asked").read_text().split() == ["0", "1", "2"]
    assert status.read_text() == "pmode:0002\n"
