"""A model, its files and its errors are the same whichever device it is on."""

import subprocess
import sys
import threading

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import current_backend
from mindlayers.compat.kernel import host_kernel
from tests.gpu.cupy_on_cpu import card
from tests.gpu.networks import (
    CLASSES,
    TOKENS,
    assert_devices_agree,
    attending,
    batch_for,
    convolutional,
    step,
    weights,
)
from tests.ops import test_casts


def trained(network, steps=2):
    model, optimizer = network(), ml.training.Adam(lr=0.01)
    for seed in range(steps):
        step(model, optimizer, *batch_for(network, seed))
    return model, optimizer


def test_auto_chooses_a_card_that_works():
    with ml.use_device("auto") as chosen:
        assert (chosen.name, chosen.remedy) == ("cuda", None)
        assert "passed the self-check" in chosen.reason


def test_training_and_prediction_agree():
    assert_devices_agree()


def test_the_testing_kit_passes_on_the_card():
    ml.testing.check_layer(L.Linear(3, 2), np.linspace(-1, 1, 6, dtype="f4").reshape(2, 3))


def test_the_next_dropout_mask_survives_a_change_of_device(tmp_path):
    ml.training.save(tmp_path / "run.json", *trained(convolutional))

    def next_mask():
        with ml.Tape(training=True):
            return L.Dropout(0.5)(np.ones(200, np.float32)).numpy()

    unbroken = next_mask()
    with ml.use_device("cpu"):
        ml.seed(123)
        ml.training.load(tmp_path / "run.json")
        np.testing.assert_array_equal(next_mask(), unbroken)


def test_a_checkpoint_from_the_card_is_rewritten_byte_for_byte_without_cupy(tmp_path):
    ml.training.save(tmp_path / "card.json", *trained(convolutional))
    script = """
import sys
sys.modules["cupy"] = None
import mindlayers as ml
ml.use_device("auto")
ml.training.save("host.json", *ml.training.load("card.json"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "host.json").read_bytes() == (tmp_path / "card.json").read_bytes()


def test_weights_statistics_and_moments_all_follow_the_device():
    with ml.use_device("cpu"):
        expected = weights(trained(convolutional, steps=4)[0])
        model, optimizer = trained(convolutional, steps=0)
    for seed, (name, kind) in enumerate([("cuda", cupy.ndarray), ("cpu", np.ndarray)] * 2):
        with ml.use_device(name):
            step(model, optimizer, *batch_for(convolutional, seed))
        moments = [t for record in optimizer._slots.records() for t in record.values()]
        assert all(isinstance(tensor._data, kind) for tensor in [*model.parameters(), *moments])
    np.testing.assert_allclose(weights(model), expected, atol=2e-5)


def test_a_compatibility_layer_never_touches_the_card(traffic):
    model, (x, _) = trained(convolutional)[0], batch_for(convolutional)
    on_host = model.compatibility_layer()
    on_host.predict(x)
    with traffic() as seen:
        found = on_host.predict(x)
    assert not seen
    np.testing.assert_allclose(found, model.predict(x), atol=1e-5)


def test_a_kernel_with_no_gpu_route_runs_on_the_host_with_one_warning():
    @host_kernel
    def median(k, x):
        return np.median(x, keepdims=True)

    k, x = current_backend().contexts["float32", False], cupy.asarray([3.0, 1.0, 2.0])
    with pytest.warns(ml.MindLayersWarning, match="median has no GPU route") as warned:
        assert [median(k, x).get().item() for _ in range(2)] == [2, 2]
    assert len(warned) == 1


def test_the_same_seed_gives_the_same_bits_whatever_the_order_of_threads(monkeypatch):
    files = []
    for backwards in False, True:
        monkeypatch.setattr(card, "backwards", backwards)
        model, optimizer = attending(), ml.training.Adam(lr=0.01)
        for seed in range(2):  # each id is repeated about fifty times
            step(model, optimizer, *batch_for(attending, seed, size=60))
        files.append(model.to_json() + trained(convolutional)[0].to_json())
    assert files[0] == files[1]


def bad_batch(kind):
    x, y = batch_for(attending)
    if kind == "token":
        x[2, 3] = TOKENS
    else:
        y[1] = CLASSES
    return x, y


def error_of(work):
    with pytest.raises(ml.InputError) as caught:
        work()
    return str(caught.value)


@pytest.mark.parametrize("kind", ["token", "label"])
def test_a_bad_index_from_the_host_raises_at_once_as_on_the_cpu(kind):
    model, optimizer = trained(attending)
    before = weights(model)
    found = error_of(lambda: step(model, optimizer, *bad_batch(kind)))
    with ml.use_device("cpu"):
        assert error_of(lambda: step(model, optimizer, *bad_batch(kind))) == found
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("kind", ["token", "label"])
def test_a_bad_index_made_on_the_card_stops_updates_and_raises_at_the_next_read(kind):
    expected = weights(trained(attending, steps=3)[0])
    model, optimizer = trained(attending)
    with ml.use_device("cpu"):
        on_the_cpu = error_of(lambda: step(attending(), ml.training.SGD(), *bad_batch(kind)))
    step(model, optimizer, *(ml.Tensor(part) + 0 for part in bad_batch(kind)))
    loss = step(model, optimizer, *batch_for(attending, seed=7))
    assert error_of(loss.item) == on_the_cpu
    # Neither step has left a trace in the weights, the moments or the count of steps.
    step(model, optimizer, *batch_for(attending, seed=2))
    np.testing.assert_array_equal(weights(model), expected)


def test_a_bad_index_leaves_running_statistics_alone():
    model, optimizer = trained(convolutional)
    before, (x, y) = weights(model), batch_for(convolutional)
    error_of(step(model, optimizer, x, ml.Tensor(y) + CLASSES).item)
    np.testing.assert_array_equal(weights(model), before)


def test_a_bad_index_inside_a_plan_raises_as_on_the_cpu():
    ids = ml.Input(("batch",), "int64")
    model = ml.Graph(ids, ml.Sequential([L.Embedding(4, 2)])(ids + 1))
    for _ in range(3):
        model.predict(np.array([0, 2]))
    found = error_of(lambda: model.predict(np.array([0, 3])))
    assert model.predict(np.array([0, 2])).shape == (2, 2)
    with ml.use_device("cpu"):
        assert error_of(lambda: model.predict(np.array([0, 3]))) == found


def test_one_threads_bad_index_does_not_fail_another():
    rows = ops.embedding(ml.Tensor([9]) + 0, np.ones((3, 2), np.float32))
    read = []
    other = threading.Thread(target=lambda: read.append((ml.Tensor(1.0) + 1).item()))
    other.start()
    other.join()
    assert read == [2]
    assert "found 9" in error_of(rows.numpy)


test_a_cast_to_integers_saturates = test_casts.test_a_cast_to_integers_saturates
