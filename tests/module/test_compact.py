"""Weights that are held in one or two bytes a value."""

import copy
import gc
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends.numpy import NumpyBackend
from mindlayers._cli.main import main
from mindlayers._compact import Compact
from mindlayers.compat.reference.linear import compact_linear
from tests.cases import floats, integers
from tests.compile.plans import latest

BYTES = {"int8": 1, "bfloat16": 2, "float16": 2}
every_storage = pytest.mark.parametrize("storage", BYTES)


def tied_network():
    """It reads weights by id, as a dense layer, in thirds, transposed and in a convolution."""
    ids = ml.Input((None, 5), "int64")
    table = L.Embedding(300, 160)
    x = table(ids)
    x = L.MultiheadAttention(160, 4)(x, x * 2, x * 3)[0]
    x = L.Linear(160, 160)(x) * np.linspace(1, 2, 160)
    x = ops.transpose(L.Conv1d(160, 160, 1)(ops.transpose(x, (0, 2, 1))), (0, 2, 1))
    return ml.Graph(ids, x @ table.weight.T)


def dense(width=160):
    return ml.Sequential([L.Linear(width, width), L.ReLU(), L.Linear(width, width)])


def narrowed(model, storage, compute="float32"):
    model.set_precision(compute, storage=storage)
    return model


def widened(model):
    return narrowed(copy.deepcopy(model), "float32")


def storages(model):
    return {p.storage for p in model.parameters() if p.ndim > 1}


@every_storage
@pytest.mark.parametrize("compute", ["float64", "float32", "float16", "bfloat16"])
def test_narrow_weights_give_what_their_values_give(storage, compute):
    model, ids = narrowed(tied_network(), storage, compute), integers(300, 3, 5)
    expected = widened(model).predict(ids)
    tolerance = {"float16": 5e-3, "bfloat16": 4e-2}.get(compute, 1e-5) * np.abs(expected).max()
    for found in model(ids).numpy(), model.predict(ids), model.predict(ids):
        np.testing.assert_allclose(found, expected, atol=tolerance)
    assert storages(model) == {storage}


@every_storage
def test_a_plan_widens_only_what_is_not_a_dense_layer_or_a_table(storage):
    model = narrowed(tied_network(), storage)
    model.predict(integers(300, 3, 5))
    steps = latest(model).program.steps
    assert [s.args[0].shape for s in steps if s.target.name == "expand_weight"] == [(160, 160, 1)]


def test_int8_rounds_each_row_to_its_own_scale():
    weight = floats(7, 9) * np.logspace(-20, 20, 7, dtype=np.float32)[:, None]
    layer = narrowed(L.Linear(9, 7, weight=weight), "int8")
    step = np.abs(weight).max(axis=1, keepdims=True) / 127
    np.testing.assert_allclose(layer.weight.numpy(), np.round(weight / step) * step, rtol=1e-6)
    assert layer.bias.storage == "float32"


def test_int8_keeps_a_weight_that_it_would_spoil():
    masked, divisors = np.triu(np.full((3, 3), -np.inf)), np.logspace(-18, 0, 9).reshape(3, 3)
    model = ml.Sequential([L.Linear(3, 3, weight=w) for w in (masked, divisors, floats(3, 3))])
    assert model.set_precision("float32", storage="int8").kept == ["0.weight", "1.weight"]


@every_storage
@pytest.mark.parametrize("rows", [0, 1, 300])
def test_the_tuned_product_equals_the_reference(storage, rows):
    weight = narrowed(L.Linear(701, 1013), storage).weight
    compact = weight._data if storage != "float16" else Compact(weight._data)
    x = floats(rows, 701)
    for backend in NumpyBackend({}), NumpyBackend():
        found = compact_linear(backend.contexts["float32", False], x, compact)
        np.testing.assert_allclose(found, x.astype(float) @ weight.numpy().T, atol=2e-5)


@every_storage
def test_loading_and_predicting_make_no_wide_copy(storage, tmp_path):
    model, x = narrowed(dense(900), storage), floats(2, 900)  # small enough for traced memory
    model.save(tmp_path / "model.json")
    ml.load(tmp_path / "model.json").predict(x)
    gc.collect()
    tracemalloc.start()
    try:
        loaded = ml.load(tmp_path / "model.json")
        for _ in range(3):
            loaded.predict(x)
        loaded(x)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    stored = 2 * 900 * 900 * BYTES[storage]
    assert stored < held < 1.2 * stored and peak < stored + 0.8 * 900 * 900 * 4


@every_storage
@pytest.mark.parametrize("weights", ["base64", "numbers", "sidecar"])
def test_files_and_copies_stay_narrow_and_equal(storage, weights, tmp_path):
    model = narrowed(dense(), storage)
    model.save(tmp_path / "model.json", weights=weights, examples=floats(2, 160))
    assert main(["verify", str(tmp_path / "model.json")]) == 0
    loaded = ml.load(tmp_path / "model.json")
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.compatibility_layer()
    for twin in loaded, *twins, model.replace({"1": copy.copy(model[1])}):
        assert twin.equals(model) and storages(twin) == {storage}
        assert twin[0].weight._own_bytes() <= 160 * 160 * BYTES[storage] + 160 * 4
    assert not model.equals(widened(model))


@pytest.mark.parametrize("storage", ["int8", "bfloat16"])
@pytest.mark.parametrize("quantize", ["int8", "float16"])
def test_a_narrow_model_can_be_quantized_too(storage, quantize, tmp_path):
    model, x = narrowed(dense(), storage), floats(2, 160)
    first, second, third = (str(tmp_path / f"{name}.json") for name in "abc")
    model.save(first, examples=x)
    model.save(second, quantize=quantize, examples=x)
    assert main(["convert", first, third, "--quantize", quantize]) == 0
    for path in second, third:
        assert main(["verify", path]) == 0 and storages(ml.load(path)) == {storage}
        np.testing.assert_allclose(ml.load(path).predict(x), model.predict(x), atol=0.02)


def test_compact_is_refused_on_a_tensor_that_is_not_int8():
    document = json.loads(dense(4).to_json())
    document["tensors"][0]["compact"] = True
    with pytest.raises(ml.FormatError, match='"compact" only on'):
        ml.from_json(json.dumps(document), verify=False)


@every_storage
def test_exports_hold_the_same_values(storage, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = narrowed(dense(), storage), floats(2, 160)
    ml.interop.to_onnx(model, tmp_path / "model.onnx", x)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [found] = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(found, model.predict(x), atol=1e-5)
    ml.interop.save_safetensors(model, tmp_path / "model.safetensors")
    other = narrowed(dense(), storage)
    ml.interop.load_safetensors(other, tmp_path / "model.safetensors")
    np.testing.assert_allclose(other.predict(x), model.predict(x), atol=1e-5)
    assert storages(other) == {storage}


@every_storage
def test_plans_follow_assigned_and_restored_weights(storage):
    model, x = narrowed(dense(), storage), floats(2, 160)
    model.predict(x)
    model[0].weight.assign(floats(160, 160))
    assert storages(model) == {storage}
    for again in storage, "float32", "int8":
        model.set_precision("float32", storage=again)
        np.testing.assert_allclose(model.predict(x), widened(model).predict(x), atol=1e-4)


def fit(model, **options):
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.Adam(1e-2), seed=0)
    trainer.fit(floats(32, 160), floats(32, 160, seed=1), batch_size=8, **options)
    return model


@every_storage
def test_lora_trains_over_narrow_weights(storage, tmp_path):
    tuned = ml.training.add_lora(narrowed(dense(), storage), "0", rank=2)
    wide, x = copy.deepcopy(tuned), floats(2, 160)
    for weight in wide.parameters():
        if not weight.trainable:
            weight._hold(weight.numpy().astype(np.float32), "float32")
    before = tuned.predict(x)
    fit(tuned, epochs=2, checkpoint=tmp_path / "run.json"), fit(wide, epochs=2)
    assert np.abs(tuned.predict(x) - before).max() > 0.02
    np.testing.assert_allclose(tuned.predict(x), wide.predict(x), atol=2e-3)
    assert tuned[2].weight._own_bytes() <= 160 * 160 * BYTES[storage] + 160 * 4
    merged = ml.training.merge_lora(ml.load(tmp_path / "run.json"))
    np.testing.assert_allclose(merged.predict(x), tuned.predict(x), atol=1e-2)


def test_int8_weights_refuse_to_train_but_pass_gradients_on():
    model = narrowed(dense(), "int8")
    before, gradients = copy.deepcopy(model), []
    with pytest.raises(ml.InputError, match=r"stored as int8.*add_lora"):
        fit(model)
    with pytest.raises(ml.InputError, match="stored as int8"):
        ml.training.SGD(0.1).step({p: np.ones(p.shape) for p in model.parameters()[::-1]})
    assert model.equals(before)
    for each in model, widened(model):
        with ml.Tape() as tape:
            total = ops.sum(each(x := tape.watch(ml.Tensor(floats(2, 160)))))
        gradients.append(tape.gradients(total, [x])[x].numpy())
    np.testing.assert_allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("storage", ["bfloat16", "float16"])
def test_16_bit_weights_train_and_resume_exactly(storage, tmp_path):
    start = narrowed(dense(), storage)
    whole = fit(copy.deepcopy(start), epochs=2)
    fit(copy.deepcopy(start), epochs=1, checkpoint=tmp_path / "run.json")
    resumed = fit(copy.deepcopy(start), epochs=2, checkpoint=tmp_path / "run.json", resume=True)
    assert resumed.equals(whole) and not whole.equals(start) and storages(whole) == {storage}
    assert all(p._own_bytes() == 2 * p.size for m in (whole, resumed) for p in m.parameters())


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "LBFGS"])
def test_bfloat16_weights_are_stepped_in_two_bytes_as_rounded_float32_would_be(name):
    def stepped(kind):
        optimizer = getattr(ml.training, name)(1.0 if name == "LBFGS" else 0.1)
        last = (2, 3) if name == "LBFGS" else (3, 3001)  # too large to be joined with the others
        tensors = [kind(floats(*shape), "bfloat16") for shape in ((), (0,), (5,), last)]
        for _ in range(2):
            optimizer.minimize(lambda: sum(ops.sum((x - 3) * (x - 3)) for x in tensors), tensors)
        return tensors

    weights = stepped(ml.Parameter)
    for weight, tensor in zip(weights, stepped(ml.Tensor)):
        np.testing.assert_array_equal(weight.numpy(), tensor.numpy(), strict=True)
        assert weight._own_bytes() == 2 * weight.size
    assert np.abs(weights[2].numpy() - floats(5)).min() > 0.01


def test_training_a_bfloat16_model_changes_none_of_its_copies():
    model, x = narrowed(dense(), "bfloat16"), floats(2, 160)
    expected, text = model.predict(x), model.to_json()
    copies = [copy.deepcopy(model), ml.training.add_lora(model, "0", rank=2)]
    view, bias = model[0].weight.T, copy.copy(model[0].bias)
    fit(model)
    for twin in copies:
        np.testing.assert_allclose(twin.predict(x), expected, atol=1e-5)
    before = ml.from_json(text)[0]
    np.testing.assert_array_equal(view.numpy(), before.weight.numpy().T)
    np.testing.assert_array_equal(bias.numpy(), before.bias.numpy())
    np.testing.assert_allclose(model.predict(x), widened(model).predict(x), atol=1e-4)
    assert np.abs(model.predict(x) - expected).max() > 0.02


def test_out_writes_into_a_bfloat16_weight_and_never_into_a_copy_of_it():
    weight = ml.Parameter([1, 2, 3], "bfloat16")
    ops.add(weight, 1, out=weight)
    assert weight.tolist() == [2, 3, 4] and weight._own_bytes() == 6
    try:
        ops.add(weight[:2], 1, out=weight[:2])
    except ml.InputError:  # only a GPU has views of two-byte values
        assert weight.tolist() == [2, 3, 4]
    else:
        assert weight.tolist() == [3, 4, 4]
