from collections import Counter
from contextlib import contextmanager

import cupy  # noqa: F401  (installs the emulated card, where that is the one in use)
import pytest

from tests.gpu.cupy_on_cpu import card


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
