import pytest

from mindlayers._backends.cuda import launch
from tests.gpu.cupy_on_cpu import card


@pytest.fixture(autouse=True, params=["forwards", "backwards"] if card.installed else ["real"])
def thread_order(request, monkeypatch):
    monkeypatch.setattr(card, "backwards", request.param == "backwards")
    if request.param == "backwards":
        # Few blocks, so that each thread also has to loop over several items.
        monkeypatch.setattr(launch, "MOST_BLOCKS", 2)


@pytest.fixture(params=["float64", "float32", "float16", "bfloat16"])
def precision(request, monkeypatch):
    if request.param == "float64":
        # Arrays that need 64-bit indices would not fit, so one precision always takes them.
        monkeypatch.setattr(launch, "NARROW_INDEX_LIMIT", 0)
    return request.param
