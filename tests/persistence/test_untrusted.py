import gzip
import io
import json
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers.serialization import limits
from tests.persistence import Holder, assert_same, holding, load_json, unsealed
from tests.systems import needs_links


def test_types_are_never_imported_and_all_missing_ones_are_listed():
    document = unsealed(ml.Sequential([L.ReLU(), L.Tanh(), L.Sigmoid()]))
    document["layers"][0]["type"], document["layers"][2]["type"] = "this.s", "acme.Swish"
    with pytest.raises(ml.FormatError, match=r"found 'acme.Swish', 'this.s'; .*portable=True"):
        load_json(document)
    assert "this" not in sys.modules


def test_a_sound_file_loads_without_marshmallow(tmp_path):
    L.Linear(2, 2).save(tmp_path / "model.json")
    code = "import sys, mindlayers as ml; ml.load(sys.argv[1]); print('marshmallow' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.json"])
    assert output.strip() == b"False"


@pytest.fixture
def apart(tmp_path):
    """A model in a folder of its own, with its sidecar moved to the folder above."""
    (tmp_path / "inner").mkdir()
    path = tmp_path / "inner" / "model.json"
    L.Linear(2, 2).save(path, "sidecar")
    (sidecar,) = path.parent.glob("*.safetensors")
    return path, sidecar.rename(tmp_path / sidecar.name)


@pytest.mark.parametrize("spelling", ["../{name}", "..\\{name}", "{path}", "..", ""])
def test_a_sidecar_cannot_be_named_outside_the_folder(apart, spelling):
    path, sidecar = apart
    name = spelling.format(name=sidecar.name, path=sidecar)
    path.write_text(json.dumps({**json.loads(path.read_text()), "sidecar": name}))
    with pytest.raises(ml.FormatError, match="a bare file name"):
        ml.load(path)


@needs_links
def test_a_sidecar_cannot_be_linked_outside_the_folder(apart):
    path, sidecar = apart
    (path.parent / sidecar.name).symlink_to(sidecar)
    with pytest.raises(ml.FormatError, match="a link that leaves the model's folder"):
        ml.load(path)
    # A download cache links both files to one store, and that is the model's folder too.
    path.symlink_to(path.rename(sidecar.parent / "blob"))
    (path.parent / sidecar.name).unlink()
    (path.parent / sidecar.name).symlink_to(sidecar.rename(sidecar.parent / "other blob"))
    assert ml.load(path).in_features == 2


def test_tensors_cannot_overlap_in_a_sidecar(tmp_path):
    holding(np.ones(1), np.ones(1)).save(tmp_path / "model.json", "sidecar")
    (sidecar,) = tmp_path.glob("*.safetensors")
    sidecar.write_bytes(sidecar.read_bytes().replace(b"[8,16]", b"[0, 8]"))
    with pytest.raises(ml.IntegrityError, match="overlaps"):
        ml.load(tmp_path / "model.json")


@pytest.mark.parametrize("weights", ["base64", "numbers"])
@pytest.mark.parametrize("shape", [[10**6, 10**6], [0, 2**52, 2**52], [1] * 100])
def test_declared_sizes_are_checked_before_allocating(tmp_path, weights, shape):
    document = unsealed(holding(np.ones(20_000)), weights=weights)
    document["tensors"][0]["shape"] = shape
    (tmp_path / "model.json").write_text(json.dumps(document))
    tracemalloc.start()
    try:
        with pytest.raises(ml.FormatError, match=r"value\.0"):
            ml.load(tmp_path / "model.json")
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def tower(levels, width):
    records = [{"id": "0", "type": "ReLU"}]
    for level in range(levels):
        settings = {"layers": [{"$layer": str(level)}] * width}
        records.append({"id": str(level + 1), "type": "Sequential", "settings": settings})
    return {
        "format": "mindlayers",
        "version": 1,
        "model": {"$layer": str(levels)},
        "layers": records,
    }


def test_the_deepest_model_allowed_runs_and_one_deeper_is_refused():
    deepest = load_json(tower(limits.LAYER_DEPTH - 1, 1))
    assert deepest.predict([-1.0, 2.0]).tolist() == [0, 2]
    assert_same(deepest, ml.from_json(deepest.to_json()))
    with pytest.raises(ml.FormatError, match="at most 100 levels of layers"):
        load_json(tower(limits.LAYER_DEPTH, 1))
    with pytest.raises(ml.FormatError, match="at most 100 levels of layers"):
        ml.Sequential([deepest]).to_json()


def test_sharing_cannot_expand_without_bound():
    with pytest.raises(ml.FormatError, match="calls once shared layers are expanded"):
        load_json(tower(60, 2))


def test_nested_graphs_count_each_call_once():
    model = L.ReLU()
    for _ in range(25):
        x = ml.Input((1,))
        model = ml.Graph(x, model(x))
    assert_same(model, ml.from_json(model.to_json()))


def test_a_long_chain_needs_no_recursion():
    x = y = ml.Input((1,))
    for _ in range(1500):
        y = L.ReLU()(y)
    model = ml.Graph(x, y)
    assert_same(model, ml.from_json(model.to_json()))


@pytest.mark.parametrize("depth", [200, 1000, 10**6])
def test_deep_json_is_refused(depth):
    text = L.ReLU().to_json().replace('"name":null', '"name":' + "[" * depth + "]" * depth)
    with pytest.raises(ml.FormatError, match=r"nesting|depth"):
        ml.from_json(text, verify=False)


@pytest.mark.parametrize(
    ("limit", "value", "weights", "message"),
    [
        ("LAYERS", 2, "base64", "at most 2 layers"),
        ("TENSORS", 3, "base64", "at most 3 tensors"),
        ("HEADER_BYTES", 1000, "base64", "bytes of header"),
        ("TEXT_BYTES", 110_000, "numbers", "limit of the format"),
    ],
)
def test_a_save_refuses_what_a_load_would(monkeypatch, limit, value, weights, message):
    model = ml.Sequential([L.Linear(50, 50), L.Linear(50, 50)])
    model.metadata["filler"] = "x" * 100_000
    text = model.to_json(weights=weights)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(ml.FormatError, match=message):
        ml.from_json(text)
    with pytest.raises(ml.FormatError, match=message):
        model.to_json(weights=weights)


def adding_a_size(size_of):
    x = ml.Input(tuple("abcdef"))
    return ml.Graph(x, x + size_of(x.shape))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: adding_a_size(lambda shape: math.prod(n + 2 for n in shape)), "256 terms"),
        (lambda: adding_a_size(lambda shape: shape[0] * 2**70), "an expression of sizes"),
        (lambda: Holder(np.empty((0, 2**50), np.uint8)), "elements"),
        (lambda: ml.Graph(x := ml.Input((1,)), {"a\udcff": x}), r"valid Unicode, found 'a\\udcff'"),
    ],
)
def test_a_save_refuses_values_that_no_file_can_hold(make, message):
    with pytest.raises(ml.MindLayersError, match=message):
        make().to_json()


def nested(levels, leaf):
    return [nested(levels - 1, leaf)] if levels else leaf


@pytest.mark.parametrize("leaf", [1, "text"])
def test_nesting_is_limited_where_the_format_says(leaf):
    document = unsealed(L.ReLU())
    load_json({**document, "extras": {"a.b": nested(126, leaf)}})
    with pytest.raises(ml.FormatError, match="128 levels"):
        load_json({**document, "extras": {"a.b": nested(127, leaf)}})
    document["layers"][0]["metadata"] = {"a": nested(31, leaf)}
    load_json(document).to_json()
    document["layers"][0]["metadata"] = {"a": nested(32, leaf)}
    with pytest.raises(ml.FormatError, match="metadata: expected at most 32 levels"):
        load_json(document)


def test_gzip_cannot_expand_without_bound(tmp_path, monkeypatch):
    model = holding(np.zeros(500_000))
    packed = gzip.compress(model.to_json().encode())
    monkeypatch.setattr(limits, "GZIP_ALLOWANCE", limits.MIB)
    with pytest.raises(ml.FormatError, match="expand to at most 1 MiB"):
        ml.load(io.BytesIO(packed))
    with pytest.raises(ml.FormatError, match="keep this model uncompressed"):
        model.save(tmp_path / "model.json.gz")
    assert not list(tmp_path.iterdir())


def test_text_from_a_file_cannot_drive_a_terminal():
    document = unsealed(L.ReLU())
    for change in (
        {"type": "\x1b[2J"},
        {"settings": {"\x1b[2J": 1}},
        {"settings": {"\x1b": {"$": 1}}},
    ):
        with pytest.raises(ml.FormatError) as caught:
            load_json({**document, "layers": [{**document["layers"][0], **change}]})
        assert "\x1b" not in str(caught.value)
