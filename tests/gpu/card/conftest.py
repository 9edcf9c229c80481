import os
import warnings
from collections import Counter
from contextlib import contextmanager

import cupy
import pytest

from mindlayers._backends.cuda import faults, verdicts
from tests.gpu.cupy_on_cpu import card

if os.environ.get("MINDLAYERS_TEST_POOL") == "off":
    cupy.cuda.set_allocator(None)


@pytest.fixture(autouse=True)
def _no_fallback_hides_a_fault():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(failed its check|graph gave other numbers)")
        yield


@pytest.fixture(autouse=True)
def _no_bad_index_left_unread():
    yield
    faults.raise_flagged(0)


@pytest.fixture
def emulated():
    if not card.installed:
        pytest.skip("only the emulated card can be looked into")
    return card


@pytest.fixture
def traffic(emulated, monkeypatch):
    """`with traffic() as seen:` counts launches, products, uploads, downloads and syncs.

    A kernel's trial counts only as one of the "trials", as an earlier run may have made it.
    """
    counters, outcome = (emulated.counts, emulated.launches, emulated.products), verdicts._outcome

    def uncounted(trial):
        before = [counter.copy() for counter in counters]
        try:
            return outcome(trial)
        finally:
            for counter, counts in zip(counters, before):
                counter.clear()
                counter.update(counts)
            emulated.counts["trials"] += 1

    monkeypatch.setattr(verdicts, "_outcome", uncounted)

    @contextmanager
    def counting():
        seen = Counter()
        before = emulated.counts + emulated.launches + emulated.products
        yield seen
        seen.update(emulated.counts + emulated.launches + emulated.products - before)

    return counting
