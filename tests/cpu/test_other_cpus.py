"""The forms for narrower CPUs give the same results here, and compile to their own instructions."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fastbin.kernels.cpu import target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64" or not target.AVX2, reason="needs AVX2")


def assembly(run_as, features, triple, name):
    environment = os.environ | {"NUMBA_CPU_NAME": run_as, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "tests.cpu.other_cpu", triple, name]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_avx2_form():
    kernels = assembly("haswell", "+avx2,+fma", "x86_64-linux-gnu", "haswell")
    assert re.search(r"vpshufb.*%ymm", kernels["bits"])
    assert "vpmaddubsw" in kernels["small bytes"]
    assert "vpmaddubsw" not in kernels["bytes"]


def test_the_arm_form():
    """With no features listed, the code that runs here is Arm's: four lanes, and signed bytes."""
    kernels = assembly("generic", "", "aarch64-linux-gnu", "neoverse-n1")
    assert re.search(r"\bcnt\s+v\d+\.16b", kernels["bits"])
    assert re.search(r"\bsdot\s+v\d+\.4s", kernels["bytes"])
