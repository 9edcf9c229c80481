"""What crosses between the host and the card, and how many launches the work takes."""

import tracemalloc

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import current_backend
from tests.gpu.networks import attending, batch_for, convolutional, resnet18, step

each_network = pytest.mark.parametrize("network", [convolutional, attending])


@each_network
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_step_uploads_only_its_batch_and_reads_nothing(network, precision, traffic):
    model, optimizer = network(), ml.training.AdamW(lr=0.01)
    model.set_precision(precision)
    step(model, optimizer, *batch_for(network))
    x, y = batch_for(network, seed=1)
    with traffic() as seen:
        step(model, optimizer, x, y)
    assert (seen["uploads"], seen["uploaded_bytes"]) == (2, x.nbytes + y.nbytes)
    assert (seen["downloads"], seen["syncs"], seen["check_indices"]) == (0, 0, 0)
    assert seen["optimizer_step"] == 1


@each_network
def test_predict_uploads_its_input_and_reads_its_output(network, traffic):
    model, (x, _) = network(), batch_for(network)
    for _ in range(3):
        model.predict(x)
    with traffic() as seen:
        model.predict(x)
    assert (seen["uploads"], seen["downloads"], seen["syncs"]) == (1, 1, 1)


@pytest.mark.parametrize(
    "precision, tolerance", [("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 5e-2)]
)
def test_resnet18_on_one_image_takes_at_most_70_launches(precision, tolerance, traffic):
    model, image = (
        resnet18(),
        np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32),
    )
    with ml.use_device("cpu"):
        expected = model.predict(image)
    model.set_precision(precision)
    model.predict(image)
    with traffic() as seen:
        found = model.predict(image)
    assert seen["products"] == 21
    queued = seen["launches"] + seen["products"] + seen["fills"] + seen["device_copies"]
    assert queued + 1 <= 70, seen  # CUB takes one more for the mean on a real card
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def test_a_chain_of_elementwise_ops_is_one_launch(traffic):
    x, y = ml.Input(("batch", 6)), ml.Input(("batch", 1))
    model = ml.Graph((x, y), ops.tanh(ops.gelu(x * 2 - y) / (ops.exp(-x) + 1)) + ops.relu(x))
    inputs = np.linspace(-2, 2, 18, dtype="f4").reshape(3, 6), np.float32([[1], [0], [-1]])
    with ml.use_device("cpu"):
        expected = model.predict(*inputs)
    model.predict(*inputs)
    with traffic() as seen:
        np.testing.assert_allclose(model.predict(*inputs), expected, atol=1e-6)
    assert seen["launches"] == 1


def test_batches_are_sent_on_a_side_stream_through_pinned_memory(traffic):
    batches = [batch_for(convolutional, seed) for seed in range(3)]
    with traffic() as seen:
        arriving = current_backend().prefetch(batches)
        first = next(arriving)
    assert (seen["uploads"], seen["side_stream_copies"], seen["syncs"]) == (1, 1, 0)
    for (x, y), (images, labels) in zip([first, *arriving], batches, strict=True):
        np.testing.assert_array_equal(x.get(), images)
        assert y is labels


def test_a_loader_may_refill_its_buffer_and_fails_in_its_turn():
    def batches():
        buffer = np.empty((3, 2), np.float32).T
        for value in range(2):
            buffer[...] = value
            yield (buffer,)
        raise OSError("the third file is missing")

    arriving = current_backend().prefetch(batches())
    assert [float(next(arriving)[0].sum()) for _ in range(2)] == [0, 6]
    with pytest.raises(OSError, match="third"):
        next(arriving)


@pytest.mark.parametrize("encoding", ["base64", "sidecar"])
def test_load_streams_weights_to_the_card(encoding, tmp_path, traffic):
    model = ml.Sequential([L.Linear(512, 512) for _ in range(16)])
    size = sum(parameter.numpy().nbytes for parameter in model.parameters())
    model.save(tmp_path / "model.json", weights=encoding)
    ml.load(tmp_path / "model.json")  # what it imports is not to be counted
    ml.trim_memory()
    tracemalloc.start()
    try:
        with traffic() as seen:
            loaded = ml.load(tmp_path / "model.json")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(isinstance(parameter._data, cupy.ndarray) for parameter in loaded.parameters())
    assert peak + seen["pinned_bytes"] < size / 3
    assert loaded.equals(model)
