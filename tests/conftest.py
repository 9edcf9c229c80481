import os
from pathlib import Path

import pytest

# A default only, so that the same tests can run on a real or an emulated card.
os.environ.setdefault("MINDLAYERS_DEVICE", "cpu")

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a skip that set-up can cure")


@pytest.fixture(autouse=True)
def _repeatable():
    import mindlayers as ml

    ml.seed(0)
    yield
    ml.set_default_precision(None)


def _fail_if_needlessly_skipped(report, config):
    """Only outside files and an unreachable model hub are beyond a machine's own set-up."""
    if report.skipped and config.getoption("--forbid-skips"):
        reason = str(report.longrepr[-1])
        if "hub" not in reason.lower() and ("shared" not in reason or SHARED.exists()):
            report.outcome, report.longrepr = "failed", f"this could have run here. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_needlessly_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_needlessly_skipped((yield), collector.config)
