"""What saving and loading do to the rest of the process: its threads and its garbage collector."""

import gc
import threading

import numpy as np
import pytest

import mindlayers as ml
from mindlayers.serialization import reader, sinks
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.collector import MANY_PARAMETERS
from tests.systems import needs


@pytest.fixture
def on_hashing(monkeypatch):
    """Have a function called whenever a tensor is about to be written or read."""

    def watch(observe):
        def hasher(*data):
            observe()
            return Hasher(*data)

        monkeypatch.setattr(reader, "Hasher", hasher)
        monkeypatch.setattr(sinks, "Hasher", hasher)

    with ml.use_device("cpu"):
        yield watch
    ml.set_threads(None)


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=needs("pwrite"))])
@pytest.mark.parametrize("weights", ["base64", "sidecar"])
def test_files_use_as_many_threads_as_are_set(tmp_path, on_hashing, weights, threads):
    model = ml.Sequential([ml.layers.Linear(1024, 1024, use_bias=False) for _ in range(4)])
    seen, together = set(), threading.Barrier(threads, timeout=60)
    on_hashing(lambda: (seen.add(threading.get_ident()), together.wait()))
    ml.set_threads(threads)
    model.save(tmp_path / "model.json", weights, durable=False)
    assert len(seen) == threads
    seen.clear()
    loaded = ml.load(tmp_path / "model.json")
    assert len(seen) == threads
    for saved, read in zip(model.parameters(), loaded.parameters(), strict=True):
        np.testing.assert_array_equal(saved.numpy(), read.numpy())


@pytest.mark.parametrize(("layers", "collects"), [(10, True), (MANY_PARAMETERS // 2, False)])
def test_the_collector_is_paused_only_for_very_many_layers(tmp_path, on_hashing, layers, collects):
    model = ml.Sequential([ml.layers.Linear(1, 1) for _ in range(layers)])
    states = set()
    on_hashing(lambda: states.add(gc.isenabled()))
    model.save(tmp_path / "model.json", durable=False)
    ml.load(tmp_path / "model.json")
    assert states == {collects}
    assert gc.isenabled()
