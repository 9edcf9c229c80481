import enum
import gc
import gzip
import io
import json
import os
import struct
import sys
from collections import namedtuple
from typing import Literal

import numpy as np
import pytest
import safetensors.torch
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._dtypes import IN_MEMORY
from mindlayers._layer.files import load_with_extra
from mindlayers._module.registry import LAYER_TYPES
from mindlayers._persistence.saving import save, to_json
from mindlayers.serialization.reader import Document
from tests.persistence import ENCODINGS, Holder, X, assert_same, holding, large_model, small_model


@pytest.mark.parametrize("name", ["model.json", "model.json.gz"])
@pytest.mark.parametrize("weights", ENCODINGS)
def test_save_load_save_gives_the_same_bytes(tmp_path, weights, name):
    model, path = small_model(), tmp_path / name
    model["linear"].bias.trainable = False
    model.save(path, weights)
    first = path.read_bytes()
    loaded = ml.load(path)
    assert_same(model, loaded)
    assert loaded["linear"] is loaded["sequential.second"]
    assert loaded["sequential.1"].weight is loaded["linear"].weight
    assert list(loaded.predict(X)) == ["z", "a"]
    loaded.save(path, weights)
    assert path.read_bytes() == first
    text = gzip.decompress(first) if name.endswith(".gz") else first
    assert len(json.loads(text, parse_constant=pytest.fail)["tensors"]) == 4


@pytest.mark.parametrize("weights", ENCODINGS)
@pytest.mark.parametrize("dtype", list(IN_MEMORY))
def test_every_bit_pattern_survives(tmp_path, dtype, weights):
    bits = np.random.default_rng(0).integers(0, 256, 4800, np.uint8)
    values = bits % 2 == 0 if dtype == "bool" else bits.view(IN_MEMORY[dtype])
    if dtype == "bfloat16":
        values = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    elif dtype == "float16":
        values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    elif values.dtype.kind in "fc":
        values[:5] = np.nan, -np.nan, np.inf, -np.inf, -0.0
    if dtype == "float32":
        values.view(np.uint32)[5] = 0x15AE43FD  # its shortest decimal is misread through a double
    arrays = values.reshape(2, 2, -1), values[:1].reshape(()), values[:0].reshape(2, 0, 3)
    model = Holder([ml.Parameter._wrap(array, dtype) for array in arrays])
    model.save(tmp_path / "model.json", weights)
    for array, loaded in zip(arrays, ml.load(tmp_path / "model.json").parameters(), strict=True):
        assert (loaded.dtype, loaded.shape) == (dtype, array.shape)
        assert loaded.numpy().tobytes() == array.tobytes()
        assert loaded._readable().flags.writeable


@pytest.mark.parametrize("weights", ["base64", "sidecar"])
def test_views_are_saved_by_value(tmp_path, weights):
    base = np.random.default_rng(0).random((1000, 1001), np.float32)
    views = (
        base.T,
        base[::-2, 1::3],
        base.reshape(2, -1)[:, ::2],
        np.broadcast_to(base[0], (200, 1001)),
    )
    Holder([ml.Parameter._wrap(view) for view in views]).save(tmp_path / "model.json", weights)
    for view, loaded in zip(views, ml.load(tmp_path / "model.json").parameters(), strict=True):
        np.testing.assert_array_equal(loaded.numpy(), view)
    assert len(Holder(ml.Parameter._wrap(base[0, :5])).to_json()) < 600


@pytest.mark.parametrize("name", ["model.json", "model.json.gz"])
def test_a_large_model_is_written_the_same_by_every_route(tmp_path, name):
    model = large_model()
    model.save(tmp_path / name, durable=False)
    assert_same(model, ml.load(tmp_path / name))
    with (gzip.open if name.endswith(".gz") else open)(tmp_path / name, "rb") as file:
        assert file.read() == model.to_json().encode()


ODD_NAN = struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]


@pytest.mark.parametrize(
    "value",
    [
        (1, [2, (3.0,)], ()),
        {1: "a", "1": "b", (1, 2.0): None, True + 1: []},
        {"b": 1, "a": {"10": 0, "9": 0}},
        {"$layer": "(model)", "$order": []},
        [float("nan"), float("inf"), -float("inf"), -0.0, 0.0, 1e300, 2.0**60, 5e-324],
        [2**53 - 1, 2**53 + 1, -(2**200)],
        [1 - 0j, complex("nan+infj"), slice(1, None, -1), ...],
        [np.arange(6).reshape(2, 3).T, np.array(1.5, np.float16), ml.Tensor([1.5], "bfloat16")],
        '"weights": {"\\',
        {"weights": {"a": "AAAA"}},
    ],
    ids=lambda value: repr(value)[:20],
)
def test_settings_and_metadata_keep_their_types(value):
    model = Holder(value)
    model.metadata["value"] = value
    text = model.to_json()
    loaded = ml.from_json(json.dumps(json.loads(text, parse_constant=pytest.fail), sort_keys=True))
    assert repr(loaded.value) == repr(model.value)
    assert repr(loaded.metadata["value"]) == repr(model.value)
    assert ml.from_json(text).to_json() == loaded.to_json() == text


def test_a_nan_setting_keeps_its_bits():
    loaded = ml.from_json(Holder(ODD_NAN).to_json())
    assert struct.pack(">d", loaded.value).hex() == "fff8000000000123"


class Typed(ml.Layer, type="tests.Typed"):
    rate: float = 1.0
    either: int | float = 1.0
    size: int | tuple[int, int] | Literal["same"] = (1, 2)
    sequence: list[float] | tuple[float, ...] = (1.0,)
    table: dict[str, tuple[float, ...]] = {"a": (1.0,)}


def test_tags_appear_only_where_the_type_leaves_a_doubt():
    text = Typed().to_json()
    assert json.loads(text)["layers"][0]["settings"] == {
        "name": None,
        "precision": None,
        "rate": 1.0,
        "either": {"$float": "1.0"},
        "size": [1, 2],
        "sequence": {"$tuple": [{"$float": "1.0"}]},
        "table": {"a": [1.0]},
    }
    assert_same(Typed(), ml.from_json(text))


@pytest.mark.parametrize(
    "value", [{1, 2}, print, np.dtype("f4"), enum.Enum("E", "a").a, "\ud800", ml.Input((1,))]
)
def test_what_cannot_be_stored_is_refused_by_name(tmp_path, value):
    model = ml.Sequential({"inner": Holder([])})
    model[0].metadata["odd"] = value
    with pytest.raises(ml.FormatError, match="Holder at 'inner' cannot be saved: metadata"):
        model.save(tmp_path / "model.json")
    model[0].metadata.clear()
    list.append(model[0].value, value)  # past the field's own refusal
    with pytest.raises(ml.FormatError, match="Holder at 'inner' cannot be saved: value"):
        model.to_json()
    assert not os.listdir(tmp_path)


def test_other_refusals():
    class Unnamed(L.Linear):
        pass

    with pytest.raises(ml.FormatError, match=r'class Unnamed\(Linear, type="myproject\.Unnamed"'):
        Unnamed(1, 1).to_json()
    x = ml.Input((1,))
    with pytest.raises(ml.FormatError, match=r"Graph cannot be saved: program.*Pair"):
        ml.Graph(x, namedtuple("Pair", "a b")(x, x)).to_json()
    vain = Holder()
    vain.metadata["me"] = vain
    with pytest.raises(ml.FormatError, match="refers to itself"):
        vain.to_json()


def test_names_that_clash_stay_apart(tmp_path):
    long = "x" * 200  # only this much of a name is kept
    model = ml.Sequential({name: L.Linear(1, 1) for name in (f"a{long}", f"b{long}", "(model)")})
    x = ml.Input((1,))
    weight = ml.Parameter([2.0])
    for tricky in model, ml.Graph(x, x * weight, names={"__metadata__": weight}):
        tricky.save(tmp_path / "model.json", "sidecar")
        assert_same(tricky, ml.load(tmp_path / "model.json"))


def test_a_bare_tensor():
    tensor = ml.Tensor([[1.5, -0.0]], "bfloat16")
    assert_same(tensor, ml.Tensor.from_json(tensor.to_json()))
    with pytest.raises(ml.FormatError, match="expected a model, found a bare tensor"):
        ml.load(io.BytesIO(tensor.to_json().encode()))


class Trickle(io.RawIOBase):
    """Like a pipe: it cannot seek, and moves a few bytes at a time."""

    def __init__(self):
        self.data = bytearray()

    def write(self, data):
        self.data += data[:7]
        return len(data[:7])

    def read(self, size):
        piece, self.data = self.data[:7], self.data[7:]
        return piece


def test_file_objects(tmp_path):
    model, pipe = small_model(), Trickle()
    model.save(pipe)
    assert_same(model, ml.load(pipe))
    assert not pipe.closed
    with open(tmp_path / "framed", "wb") as file:
        file.write(b"before")
        model.save(file)
    with open(tmp_path / "framed", "rb") as file:
        file.read(6)
        assert_same(model, ml.load(file))
    model.save(tmp_path / "model.json", "sidecar")
    with open(tmp_path / "model.json", "rb") as file:
        assert_same(model, ml.load(file))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (io.StringIO(), {}, "expected a binary file"),
        (io.BytesIO(), {"weights": "sidecar"}, "needs a path"),
        (io.BytesIO(), {"weights": "hex"}, "found 'hex'"),
        (io.BytesIO(), {"quantize": "int4"}, "found 'int4'"),
        ("", {}, "expected a path, found ''"),
        ('{"format": "mindlayers"}', {}, "found JSON text"),
        (3, {}, "expected a path or a binary file object, found 3"),
    ],
)
def test_wrong_arguments(target, options, message):
    with pytest.raises(ml.SettingError, match=message):
        small_model().save(target, **options)


def test_the_sidecar_is_standard_safetensors(tmp_path):
    arrays = X.astype("f2")[0, :3], X, X > 0, X.astype("f8"), np.arange(3), X.astype("c8")
    model = Holder([*map(ml.Parameter, arrays), ml.Parameter(X, "bfloat16")])
    model.save(tmp_path / "model.json", "sidecar")
    (path,) = tmp_path.glob("*.safetensors")
    theirs = safetensors.torch.load_file(path)
    expected = [*map(torch.from_numpy, arrays), torch.from_numpy(X).bfloat16()]
    for name, tensor in zip(model.named_parameters(), expected, strict=True):
        torch.testing.assert_close(theirs[name], tensor, rtol=0, atol=0)


def test_changing_a_loaded_weight_leaves_the_file_alone(tmp_path):
    holding(X).save(tmp_path / "model.json", "sidecar")
    ml.load(tmp_path / "model.json").parameters()[0]._data[...] = 0
    assert_same(holding(X), ml.load(tmp_path / "model.json"))


@pytest.mark.parametrize("weights", ENCODINGS)
def test_an_extra_section_shares_the_models_parts(tmp_path, monkeypatch, weights):
    model, path = L.Linear(4, 4), tmp_path / "run.json"
    state = {"of": model.weight, "moment": ml.Tensor(X, "float64"), "loss": Holder(2**100)}
    save(model, path, weights=weights, extras={"training": state})
    loaded, found = load_with_extra(path, "training")
    assert found["of"] is loaded.weight
    assert_same(state, found)
    monkeypatch.delitem(LAYER_TYPES, "tests.Holder")
    assert_same(model, ml.load(path))
    with pytest.raises(ml.FormatError, match="expected a model with its other state"):
        load_with_extra(path, "other")


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ml.FormatError):
            ml.from_json(small_model().to_json()[:-9])
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize("weights", ["base64", "sidecar"])
def test_freeing_part_of_a_loaded_model_returns_its_memory(tmp_path, weights):
    arrays = [np.full(2**18 + 1, index, np.float32) for index in range(32)]
    holding(*arrays).save(tmp_path / "model.json", weights, durable=False)
    with ml.use_device("cpu"):
        model = ml.load(tmp_path / "model.json")
    kept = [parameter[1:] for parameter in model.parameters()[::4]]  # views of the weights
    before = resident_mib()
    model.free_ref()
    assert before - resident_mib() > 20
    for index, view in enumerate(kept):
        assert (view.numpy() == 4 * index).all()


def test_a_load_leaves_nothing_for_the_cycle_collector():
    text = small_model().to_json()
    ml.from_json(text)
    gc.collect()
    gc.disable()
    try:
        _model = ml.from_json(text)
        assert Document not in map(type, gc.get_objects())
    finally:
        gc.enable()


def test_a_lone_parameter_keeps_its_class_and_flags_by_either_reader():
    weight = ml.Parameter([1.5, -2.0], "bfloat16", trainable=False)
    text = weight.to_json()
    assert text == to_json(weight)  # A model's writer gives the same document.
    for found in ml.Tensor.from_json(text), ml.from_json(text):
        assert (type(found), found.dtype, found.trainable) == (ml.Parameter, "bfloat16", False)
        assert found.tolist() == [1.5, -2.0]


def test_a_tensor_is_read_only_from_a_tensors_intact_document():
    with pytest.raises(ml.FormatError, match="expected a tensor, found a Linear layer"):
        ml.Tensor.from_json(L.Linear(2, 2).to_json())
    text = ml.Tensor([1.0]).to_json()
    with pytest.raises(ml.IntegrityError):
        ml.Tensor.from_json(text.replace("$tensor", "$parameter"))
    unsealed = {key: value for key, value in json.loads(text).items() if key != "checksum"}
    for model in (
        {"$tensor": "other"},
        {"$tensor": ["tensor"]},
        {"$array": "tensor"},
        {"$layer": "tensor"},
    ):
        with pytest.raises(ml.FormatError):
            ml.Tensor.from_json(json.dumps({**unsealed, "model": model}))
