"""The kernels of processors that this machine may not have, against the baseline build that the suite checks."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from oracle import TOLERANCE, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.skipif(platform.machine() != "x86_64", reason="starts from x86-64")]
NATIVE, SOURCES = Path(__file__).parent / "native", Path(__file__).parent.parent / "csrc"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def results(program, compiler, *flags, runner=()):
    for tool in (compiler, *runner):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    sources = [NATIVE / "print_results.cpp", SOURCES / "cpu" / "kernels.cpp"]
    common = ["-std=c++17", "-O1", "-static", "-ffp-contract=off", "-fno-strict-aliasing", "-DAGRON_ISA=tested"]
    subprocess.run([compiler, *common, *flags, "-I", SOURCES, *sources, "-o", program], check=True)
    lines = subprocess.check_output([*runner, program], text=True).splitlines()
    return [(DTYPES[int(code)], torch.tensor(list(map(float, values)))) for code, *values in map(str.split, lines)]


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return results(tmp_path_factory.mktemp("baseline") / "program", "g++")


@pytest.mark.parametrize(
    ("build", "runner"),
    [(["aarch64-linux-gnu-g++"], ["qemu-aarch64"]), (["g++", "-Wno-psabi", f"-I{NATIVE / 'avx512'}"], [])],
    ids=["aarch64 under qemu", "avx512 with emulated intrinsics"],
)
def test_same_results(baseline, build, runner, tmp_path):
    found = results(tmp_path / "program", *build, runner=runner)
    assert len(found) > 80
    for (dtype, values), (_, expected) in zip(found, baseline, strict=True):
        assert_close(values, expected, 2 * TOLERANCE[dtype])  # each side rounds once
