"""The shell scripts that run on a board, on the simulated boards of tests/boards."""

import os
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
