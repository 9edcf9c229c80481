"""Runs the tests in card/ on the emulated card, a part in each process."""

import os
import subprocess
import sys

import pytest

from tests.gpu.launcher import ROOT, environment, missing_for_emulation

CARD = ROOT / "tests/gpu/card"
PROTOTYPE = ROOT.parent / "shared/prototypes/cupy_on_cpu"
PARTS = ["kernels", *sorted(path.name for path in CARD.glob("test_*.py"))]

MISSING = missing_for_emulation()
pytestmark = pytest.mark.skipif(MISSING is not None, reason=str(MISSING))


def run(*arguments, variables):
    done = subprocess.run(
        [sys.executable, *arguments], env=variables, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-4000:]
    assert "Traceback" not in done.stderr, done.stderr[-4000:]  # from a callback or a finaliser
    return done.stdout


@pytest.mark.parametrize("part", PARTS)
def test_on_the_emulated_card(part, request):
    options = ["--forbid-skips"] if request.config.getoption("--forbid-skips") else []
    options += ["-q", "--tb=short", "-p", "no:cacheprovider"]
    run("-m", "pytest", CARD / part, *options, variables=environment())


@pytest.mark.skipif(not PROTOTYPE.exists(), reason="../shared is not here")
def test_under_the_plainer_emulation_that_this_one_grew_from():
    """It has no streams and fewer intrinsics, so this keeps the back end's demands low."""
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (PROTOTYPE, ROOT))),
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUPY_ON_CPU_CACHE": str(ROOT / ".cache/cupy_on_cpu_prototype"),
    }
    script = """
import cupy_on_cpu
from tests.gpu.networks import assert_devices_agree
assert_devices_agree()
assert cupy_on_cpu.stats["launches"] and not cupy_on_cpu.errors, cupy_on_cpu.errors
"""
    run("-c", script, variables=variables)


def test_the_benchmark_runs_and_its_outputs_agree_with_pytorch():
    printed = run("-m", "benchmarks.gpu", "--rehearse", variables=environment())
    assert printed.count("target") + printed.count("MISSES") == 12
