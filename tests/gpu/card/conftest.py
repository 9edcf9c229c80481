from collections import Counter
from contextlib import contextmanager

import pytest

from mindlayers._backends.cuda import faults
from tests.gpu.cupy_on_cpu import card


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
def traffic(emulated):
    """`with traffic() as seen:` counts launches, products, uploads, downloads and syncs."""

    @contextmanager
    def counting():
        seen = Counter()
        before = emulated.counts + emulated.launches + emulated.products
        yield seen
        seen.update(emulated.counts + emulated.launches + emulated.products - before)

    return counting
