import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import mindlayers as ml
from mindlayers._cli.main import main
from mindlayers.interop import from_onnx
from tests.interop.onnx_import.building import model_of, normal

LINEAR = "(float[n, 40] x) => (float[] y) { p = MatMul(x, w) y = Add(p, b) }"


def refusal(model):
    with pytest.raises(ml.FormatError) as caught:
        from_onnx(model)
    return str(caught.value)


@pytest.fixture
def path(tmp_path):
    onnx.save(model_of(LINEAR, w=(40, 30), b=(30,)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def split(tmp_path):
    """A model in a folder of its own, with its weight in an external file."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    model = model_of(LINEAR, w=(40, 30), b=(30,))
    onnx.save(model, path, save_as_external_data=True, location="model.data")
    return path


def point(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_one_error_lists_every_operator_and_attribute_with_its_node():
    text = """(float[n, 2, 2] x, string[n] words) => (float[] y, float[] z) {
        [first] a = Det(x)
        [second] b = Det(a)
        [own] c = acme.Fancy(b)
        [memory] d = LSTM<hidden_size = 1, clip = 2.0, input_forget = 1>(c, w, w)
        [narrow] e = Cast<to = 17>(d)
        [odd] y = Relu<slope = 1.0>(e)
        [misfit] z = MatMul(x, w)
    }"""
    lines = refusal(model_of(text, w=(3, 3))).splitlines()
    assert lines[:-1] == [
        "the model cannot be imported:",
        "  input 'words': the element type string is not supported",
        "  Det at nodes 'first', 'second': this operator is not supported",
        "  acme.Fancy at node 'own': this operator is not supported",
        "  LSTM at node 'memory': the attribute clip=2.0 is not supported",
        "  LSTM at node 'memory': the attribute input_forget=1 is not supported",
        "  Cast at node 'narrow': the attribute to=17 is not supported",
        "  Relu at node 'odd': the attribute 'slope' is unknown",
    ]
    assert lines[-1].startswith("  MatMul at node 'misfit': ")
    assert "('n', 2, 2)" in lines[-1]


@pytest.mark.parametrize(
    ("opset", "nodes", "cause"),
    [
        (6, "y = Add(x, x)", "its definition of opset 6 is not supported"),
        (99, "y = Relu(x)", "expected an opset up to"),
        (13, "y = Gelu(x)", "opset 13 has no such operator"),
        (18, "y = Add(x)", "the input B is missing"),
        (18, "y = Concat(x, x)", "the attribute axis is missing"),
        (18, 'y = Softmax<axis = "last">(x)', "expected axis to be of type int, found string"),
        (18, "y = Softmax<axis = 4>(x)", "found 4"),
        (18, "y = Relu(nowhere)", "no earlier node gives its input 'nowhere'"),
        (18, "a = Relu(x)", "output 'y': no node gives it"),
        (18, "y = SequenceConstruct(x)", "output 'y': expected a tensor, found a sequence"),
        (18, "y, z = Split<axis = 1>(x)", "expected a length that divides by 2, found 3"),
        (18, "y = Loop<body = b() => (float[] t) { [in] t = Det(x) }>(,)", "Det at node 'in'"),
        (
            18,
            "c = Constant<value = bool {1}>() y = If<then_branch = a() => (float[] t) "
            "{ [in] t = Det(x) }, else_branch = b() => (float[] e) { e = Neg(x) }>(c)",
            "Det at node 'in'",
        ),
        (
            18,
            "s = Constant<value_ints = [1000000, 1000000, 1000000]>() y = ConstantOfShape(s)",
            "ConstantOfShape at node number 1",
        ),
    ],
)
def test_a_faulty_graph_is_refused_with_the_cause(opset, nodes, cause):
    assert cause in refusal(model_of(f"(float[n, 3] x) => (float[] y) {{ {nodes} }}", opset))


def test_names_cannot_drive_a_terminal():
    model = model_of("(float[n] x) => (float[] y) { y = Relu(x) }")
    model.graph.node[0].op_type = model.graph.node[0].name = "\x1b[2J"
    assert "\x1b" not in refusal(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b"PK\x03\x04", "a zip archive"),
        (b'{"format": "mindlayers"}', "JSON"),
        (b"some notes\n", "cut short, damaged or of another kind"),
    ],
)
def test_other_files_are_named(path, content, cause):
    path.write_bytes(content)
    assert refusal(path).startswith(f"{path}: expected an ONNX model")
    assert cause in refusal(path)


def test_a_pickle_is_never_opened(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "opened"),)

    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        path.write_bytes(pickle.dumps(Marker(), protocol))
        assert ("a pickle" if protocol >= 2 else "another kind") in refusal(path)
    assert not (tmp_path / "opened").exists()


def test_a_missing_file_a_folder_and_a_wrong_argument(tmp_path):
    assert "absent.onnx: cannot be read" in refusal(tmp_path / "absent.onnx")
    assert "cannot be read" in refusal(tmp_path)
    with pytest.raises(ml.SettingError, match="expected a path or a ModelProto, found int"):
        from_onnx(3)


def test_a_file_cut_anywhere_is_refused(path):
    model = onnx.load(path)
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for size in [*range(1, 200), *range(200, len(whole), 97), *range(len(whole) - 40, len(whole))]:
        path.write_bytes(whole[:size])
        assert "cut short" in refusal(path)


def test_damage_anywhere_gives_a_model_or_an_error(path):
    text = """(float[n, 2, 4, 4] x) => (float[] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, k) s = Shape<end = 1>(c) m = Constant<value_ints = [-1]>()
        t = Concat<axis = 0>(s, m) r = Reshape(c, t) y = Softmax<axis = 1>(r)
    }"""
    whole, refused = model_of(text, k=(1, 2, 1, 1)).SerializeToString(), 0
    for place in range(len(whole)):
        for bit in 1, 128:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            try:
                from_onnx(path).to_json()
            except ml.FormatError:
                refused += 1
    assert refused > len(whole)


def test_a_tensor_with_too_few_bytes(path):
    model = onnx.load(path)
    model.graph.initializer[0].dims[0] = 2**40
    assert refusal(model).startswith("tensor 'w': expected 131,941,395,333,120 bytes")


def test_external_data_is_read(split, path, monkeypatch):
    assert from_onnx(split).equals(from_onnx(path))
    monkeypatch.chdir(split.parent)
    assert from_onnx("model.onnx").equals(from_onnx(onnx.load(path)))


def test_external_data_linked_as_in_a_hub_cache(split, path, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name in "model.onnx", "model.data":
        (snapshot / name).symlink_to((split.parent / name).rename(split.parent / f"blob-{name}"))
    assert from_onnx(snapshot / "model.onnx").equals(from_onnx(path))


def test_external_data_that_is_missing_or_cut(split):
    data = split.with_name("model.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert "'model.data' is cut short: expected 4,800 bytes or more, found 4,799" in refusal(split)
    data.unlink()
    assert "tensor 'w': the external file 'model.data' is missing" in refusal(split)
    data.mkdir()
    assert "a regular file" in refusal(split)
    assert "pass the model's path" in refusal(onnx.load(split, load_external_data=False))


@pytest.mark.parametrize("entry", [{"offset": "-1"}, {"offset": "x"}, {"length": "4"}])
def test_external_data_with_a_bad_range(split, entry):
    point(split, **entry)
    assert "expected an offset from 0 and a length of 4800" in refusal(split)


def test_external_data_outside_the_folder(split, tmp_path):
    outside = split.with_name("model.data").rename(tmp_path / "outside.data")
    split.with_name("link.data").symlink_to(outside)
    for location in "../outside.data", "..\\outside.data", str(outside), "link.data":
        point(split, location=location)
        assert "lies outside the model's folder" in refusal(split)


def test_a_failed_conversion_leaves_no_file(tmp_path, capsys):
    onnx.save(model_of("(float[2, 2] x) => (float y) { y = Det(x) }"), tmp_path / "model.onnx")
    assert main(["convert", str(tmp_path / "model.onnx"), str(tmp_path / "model.json")]) == 2
    assert "\n  Det at node number 0" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_a_converted_file_needs_neither_onnx_nor_the_importer(path, tmp_path):
    assert main(["convert", str(path), str(tmp_path / "model.json")]) == 0
    script = """if True:
        import sys, mindlayers
        print(mindlayers.load(sys.argv[1]).predict([[1.0] * 40]).sum())
        assert not [name for name in sys.modules if "onnx" in name or "interop" in name]
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.json"])
    wanted = normal(40, 30, seed="w").sum() + normal(30, seed="b").sum()
    np.testing.assert_allclose(float(printed), wanted, 1e-4)


def test_the_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install "mindlayers[onnx]"' in refusal(path)
