import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import mindlayers as ml
from mindlayers import layers as L
from mindlayers.interop import load_safetensors, save_safetensors


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def ours():
    first = L.Linear(3, 3)
    return ml.Sequential([first, L.BatchNorm1d(3), L.Linear(3, 3, weight=first.weight)])


def theirs():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    module[2].weight = module[0].weight
    module(torch.randn(8, 3))
    return module.eval()


def assert_same_weights(model, module):
    state = module.state_dict()
    for name, parameter in model.named_parameters().items():
        np.testing.assert_array_equal(parameter.numpy(), state[name].float().numpy())


def write(path, header, data=b""):
    text = json.dumps(header, indent=1).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_both_ways_with_pytorch(path, dtype):
    module, model = theirs().to(getattr(torch, dtype)), ours()
    safetensors.torch.save_model(module, path)
    assert not load_safetensors(model, path)
    assert {p.dtype for p in model.parameters()} == {"float32"}
    assert_same_weights(model, module)

    model.set_precision(dtype, dtype)
    save_safetensors(model, path)
    written = safetensors.torch.load_file(path)
    assert written["0.weight"].dtype == getattr(torch, dtype)
    assert "2.weight" not in written
    other = theirs()
    safetensors.torch.load_model(other, path)
    assert_same_weights(model, other)


def test_a_tied_weight_may_have_any_of_its_names_but_one_value(path):
    state = {name: x.clone() for name, x in theirs().state_dict().items()}
    for left_out in "0.weight", "2.weight", None:
        safetensors.torch.save_file({n: x for n, x in state.items() if n != left_out}, path)
        model = ours()
        load_safetensors(model, path)
        assert model["2.weight"] is model["0.weight"]
        assert model["0.weight"].tolist() == state["0.weight"].tolist()
    safetensors.torch.save_file({**state, "2.weight": state["0.weight"] + 1}, path)
    with pytest.raises(ml.FormatError, match=r"'0.weight' and '2.weight' are one tied"):
        load_safetensors(model, path)


def test_one_error_lists_everything_and_changes_nothing(path):
    state = {name: x.clone() for name, x in theirs().state_dict().items()}
    del state["0.bias"], state["1.running_var"]
    state.update({"2.bias": torch.ones(4), "extra\x1b": torch.ones(1)})
    state["1.bias"] = state["1.bias"].to(torch.float8_e5m2)
    safetensors.torch.save_file(state, path)
    model = ours()
    before = model.to_json()
    with pytest.raises(ml.FormatError) as raised:
        load_safetensors(model, path)
    for part in (
        str(path),
        "2 missing from the file: '0.bias', '1.running_var'",
        r"1 surplus in the file: 'extra\x1b'",
        "'2.bias' (expected (3,), found (4,))",
        "'1.bias' (expected float32 values, found 'F8_E5M2')",
    ):
        assert part in str(raised.value)
    assert model.to_json() == before

    report = load_safetensors(model, path, strict=False)
    assert (report.missing, report.surplus) == (["0.bias", "1.running_var"], ["extra\x1b"])
    assert report.misshapen.keys() == {"1.bias", "2.bias"}
    assert model["0.weight"].tolist() == state["0.weight"].tolist()


def test_loading_reaches_predict_and_training(path):
    model, x = L.Scale(), np.float32([1])
    assert model.predict(x) == 1
    for dtype in torch.float32, torch.bfloat16:
        safetensors.torch.save_file({"weight": torch.tensor(3, dtype=dtype)}, path)
        load_safetensors(model, path)
        assert model.predict(x) == 3
        ml.training.SGD(lr=1).step({model.weight: ml.Tensor(1, "float32")})
        assert model.predict(x) == 2


def test_values_that_overflow_are_refused(path):
    safetensors.torch.save_file({"weight": torch.tensor([1e6, 1.0])}, path)
    model = L.Scale(2)
    model.set_precision("float16", "float16")
    with pytest.raises(ml.FormatError, match="too large or too small for float16"):
        load_safetensors(model, path)


def test_integers_that_overflow_a_float_are_refused(path):
    safetensors.torch.save_file({"weight": torch.tensor([10**6, 1])}, path)
    model = L.Scale(2)
    model.set_precision("float16", "float16")
    with pytest.raises(ml.FormatError, match="too large or too small for float16"):
        load_safetensors(model, path)


def test_a_file_of_which_nothing_fits_is_refused_even_if_not_strict(path):
    safetensors.torch.save_file({"module.weight": torch.ones(2)}, path)
    with pytest.raises(ml.FormatError, match=r"found none.*'weight'.*'module.weight'"):
        load_safetensors(L.Scale(2), path, strict=False)


def test_integers_that_do_not_fit_are_refused(path):
    model = L.Constant((2,), value=ml.Parameter(np.int8([0, 0])))
    safetensors.torch.save_file({"value": torch.tensor([127, -1])}, path)
    load_safetensors(model, path)
    safetensors.torch.save_file({"value": torch.tensor([300, -1])}, path)
    with pytest.raises(ml.FormatError, match=r"'value': expected .* fit int8, found -1 to 300"):
        load_safetensors(model, path)
    assert model.value.tolist() == [127, -1]


def test_a_header_may_be_padded_in_front(path):
    text = b'\n  {"weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}'
    path.write_bytes(len(text).to_bytes(8, "little") + text + np.array(3, "<f4").tobytes())
    model = L.Scale(1)
    load_safetensors(model, path)
    assert model.weight.tolist() == safetensors.torch.load_file(path)["weight"].tolist() == [3]


def test_empty_and_strided_parameters(path):
    model = ml.Sequential([L.Constant((0, 2)), L.Constant((2, 3))])
    model["1.value"]._replace(np.arange(6, dtype=np.float32).reshape(3, 2).T, "float32")
    save_safetensors(model, path)
    assert safetensors.torch.load_file(path)["1.value"].tolist() == [[0, 2, 4], [1, 3, 5]]
    assert not load_safetensors(model, path)


def test_every_cut_is_refused(path):
    model = L.Linear(1, 1)
    save_safetensors(model, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ml.FormatError, match="cut short" if length > 8 else "expected a safe"):
            load_safetensors(model, path)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": [2**40]}, r"expected F32 values of shape \[1099511627776\], found 4 bytes"),
        ({"shape": [-1]}, "expected a dtype, a shape and data_offsets"),
        ({"shape": [True]}, "expected a dtype, a shape and data_offsets"),
        ({"dtype": None}, "expected a dtype, a shape and data_offsets"),
        ({"dtype": "float32"}, "expected float32 values, found 'FLOAT32'"),
        ({"data_offsets": [4, 8]}, "expected it to start at offset 0, found 4"),
        ({"shape": [0], "data_offsets": [0, 0]}, "it has bytes after its tensors"),
    ],
)
def test_a_damaged_header(path, entry, message):
    write(
        path, {"weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4], **entry}}, bytes(4)
    )
    with pytest.raises(ml.FormatError, match=message):
        load_safetensors(L.Scale(1), path)


def test_other_files_are_named(path):
    model = L.Linear(1, 1)
    for make, message in [
        (lambda: None, "cannot be read"),
        (lambda: torch.save(theirs().state_dict(), path), "a PyTorch checkpoint"),
        (lambda: model.save(path, overwrite=True), "a mindlayers model; use ml.load"),
        (lambda: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda: path.write_text('{"metadata": {}, "weight_map": {}}'), "index of a sharded"),
    ]:
        make()
        with pytest.raises(ml.FormatError, match=message):
            load_safetensors(model, path)
    with pytest.raises(ml.SettingError, match="expected a layer and a path"):
        load_safetensors(path, model)
    with pytest.raises(ml.SettingError, match="expected a path"):
        load_safetensors(model, "a\0")


def test_a_failed_save_leaves_no_file(path):
    with pytest.raises(ml.FormatError, match="cannot hold a complex128 tensor named 'value'"):
        save_safetensors(L.Constant(value=np.array(1j)), path)
    assert not list(path.parent.iterdir())
