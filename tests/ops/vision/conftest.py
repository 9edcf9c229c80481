import pytest

import mindlayers as ml
from mindlayers.compat.tuned import tiles


@pytest.fixture(params=[False, True], ids=["whole", "in blocks"])
def blocks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(tiles, "CACHE", 40)
        ml.set_threads(2)
    yield
    ml.set_threads(None)
