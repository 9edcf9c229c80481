"""Runs the tests in card/ on the emulated card, a part in each process."""

import subprocess
import sys

import pytest

from tests.gpu.launcher import ROOT, environment, missing_for_emulation

CARD = ROOT / "tests/gpu/card"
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


def test_the_benchmark_runs_and_its_outputs_agree_with_pytorch():
    printed = run("-m", "benchmarks.gpu", "--rehearse", variables=environment())
    assert printed.count("target") + printed.count("MISSES") == 12
