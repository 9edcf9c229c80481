import os

import pytest

# A default only, so that the same tests can run on a real or an emulated card.
os.environ.setdefault("MINDLAYERS_DEVICE", "cpu")


@pytest.fixture(autouse=True)
def _repeatable():
    import mindlayers as ml

    ml.seed(0)
    yield
    ml.set_default_precision(None)
