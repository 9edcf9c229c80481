import io
import json
import os
import random
from functools import partial

import numpy as np
import pytest
from PIL import Image

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats
from tests.cli.predicting import answer, in_a_new_folder, predict, saved  # noqa: F401
from tests.systems import needs


@pytest.mark.parametrize("source", ["x.npy", "x.npz", "x.json", "x.csv", "tensor.json"])
@pytest.mark.parametrize("target", ["y.npy", "y.json", "y.csv"])
def test_every_format_in_and_out(source, target, tmp_path):
    model, x = saved(L.Linear(3, 2)), floats(5, 3)
    np.save("x.npy", x)
    np.savez("x.npz", samples=x)
    np.savetxt("x.csv", x, delimiter=",")
    (tmp_path / "x.json").write_text(json.dumps(x.tolist()))
    (tmp_path / "tensor.json").write_text(ml.Tensor(x).to_json())
    assert predict(source, "-o", target, "--batch-size", "2") == 0
    read = {
        "y.npy": np.load,
        "y.json": lambda name: json.loads((tmp_path / name).read_text()),
        "y.csv": lambda name: np.loadtxt(name, delimiter=","),
    }
    np.testing.assert_allclose(read[target](target), model.predict(x), atol=1e-6)


def test_named_inputs_and_outputs_with_the_batch_on_another_axis():
    a, b = ml.Input(("n", 2)), ml.Input(("n", 2))
    saved(ml.Graph({"a": a, "b": b}, {"gap": a - b, "turned": a.T}))
    x, y = floats(5, 2), floats(5, 2, seed=1)
    np.savez("in.npz", b=y, a=x)
    assert predict("in.npz", "-o", "out.npz", "--batch-size", "2") == 0
    with np.load("out.npz") as found:
        assert np.array_equal(found["gap"], x - y) and np.array_equal(found["turned"], x.T)


def test_samples_that_affect_one_another_are_not_split():
    x = ml.Input(("n", 2))
    model = saved(ml.Graph(x, ops.softmax(x, axis=0)))
    np.save("x.npy", floats(5, 2))
    predict("x.npy", "-o", "y.npy", "--batch-size", "2")
    np.testing.assert_array_equal(np.load("y.npy"), model.predict(floats(5, 2)))


def test_flat_rows_fill_a_graph_with_a_fixed_batch(tmp_path, capsys):
    x = ml.Input((1, 2, 2))
    saved(ml.Graph(x, ops.log(ops.sum(x, axis=1))))
    (tmp_path / "x.csv").write_text("1,0,0,0\n0,1,1,0\n")
    assert predict("x.csv", "--json") == 0
    assert json.loads(capsys.readouterr().out) == [[0, "-inf"], [0, 0]]


def test_pictures_are_classified_by_the_metadata(capsys):
    model = ml.Sequential([L.GlobalAvgPool()])
    model.metadata = {
        "classes": ["red", "green\x1b[2J", "blue"],
        "preprocessing": {"size": [4, 4], "std": [0.1]},
    }
    saved(model)
    Image.new("RGB", (9, 7), "lime").save("a.jpg")
    Image.new("P", (5, 5), "blue").save("b.png")
    assert predict("a.jpg", "b.png", "--top", "1") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ["a.jpg"],
        ["100.0%", "class", "1", "green\\x1b[2J"],
        ["b.png"],
        ["100.0%", "class", "2", "blue"],
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.csv", b"1,2\n", "x.csv: Linear: expected an input of shape (..., 3), found (1, 2)"),
        ("x.csv", b"", "x.csv: expected rows of numbers"),
        ("x.json", b"[[1, 2, 3], [4]]", "item [1] has shape (1,), but item [0] has (3,)"),
        (
            "x.json",
            b"[[1, 2, 3], [4, 5, [6]]]",
            "x.json: expected an array of numbers: item [1][2]",
        ),
        ("x.json", b"[1, 2,", "x.json: expected JSON"),
        ("x.json", b"[[1, 2, 3], [4, null, 6]]", "x.json: expected a number at [1][1], found null"),
        ("x.json", b'{"x": [1, {"a": 1}]}', "expected a number at ['x'][1], found {"),
        ("x.json", b'{"a": [1], "b": [2]}', "expected the inputs (x)"),
        ("x.npy", b"\x93NUMPY\x01\x00", "x.npy: expected arrays of numbers"),
        ("x.npz", b"PK\x03\x04", "x.npz: expected arrays of numbers"),
        ("x.png", b"\x89PNG....", "x.png: expected a picture"),
        ("x.bin", b"\x80\x04\x95\x00\x01", "x.bin: expected .npy"),
        ("missing.csv", None, "missing.csv: cannot be read"),
    ],
)
def test_bad_input_gets_one_message_and_no_output(name, data, message, tmp_path, capsys):
    saved(L.Linear(3, 2))
    if data is not None:
        (tmp_path / name).write_bytes(data)
    assert predict(name, "-o", "y.npy") == 2
    errors = capsys.readouterr().err.splitlines()
    assert len(errors) == 1 and message in errors[0]
    assert not (tmp_path / "y.npy").exists()


def test_a_pickled_array_is_never_opened(capsys):
    saved(L.Linear(3, 2))
    np.save("x.npy", np.array([{}], object))
    assert predict("x.npy") == 2 and "Python objects" in capsys.readouterr().err


def test_arrays_saved_one_after_another_are_not_cut_to_the_first():
    saved(L.Linear(3, 2))
    with open("x.npy", "wb") as file:
        np.save(file, floats(2, 3))
        np.save(file, floats(2, 3))
    assert "x.npy: expected one array" in answer("x.npy")


@pytest.mark.parametrize("target", ["model.json", "x.npy", "other.json", "run.json", "link.csv"])
def test_the_output_replaces_no_model_checkpoint_or_input(target, tmp_path):
    model = saved(L.Linear(3, 2))
    L.Linear(2, 2).save("other.json")
    ml.training.Trainer(model, L.MSELoss(), ml.training.Adam()).save("run.json")
    os.link("other.json", "link.csv")
    np.save("x.npy", floats(1, 3))
    before = (tmp_path / target).read_bytes()
    assert predict("x.npy", "-o", target) == 2 and (tmp_path / target).read_bytes() == before


@needs("file modes")
@pytest.mark.parametrize("target", ["y.npy", "y.npz", "y.json", "y.csv"])
def test_an_earlier_result_is_replaced_and_keeps_its_mode(target, tmp_path):
    saved(L.Linear(3, 2))
    sizes = []
    for rows in 1, 5:
        np.save("x.npy", floats(rows, 3))
        assert predict("x.npy", "-o", target) == 0
        sizes.append(os.path.getsize(target))
        if rows == 1:
            os.chmod(target, 0o640)
    kept = 0o666 if os.name == "nt" else 0o640  # Windows has only a flag for read-only files
    assert sizes[1] > sizes[0] and os.stat(target).st_mode & 0o777 == kept


@pytest.mark.parametrize(
    ("target", "write"),
    [
        ("y.csv", lambda path: path.write_text("a,label\n1.5,cat\n")),
        ("y.csv", lambda path: path.write_text("0\n2\n1\n")),
        ("y.json", lambda path: path.write_text('{"name": "shop", "version": 1.5}')),
        ("y.json", lambda path: path.write_text('["ant", "bee"]')),
        ("y.npy", lambda path: np.save(path, np.arange(3))),
        ("y.npz", lambda path: np.savez(path, weight=floats(2, 2))),
        ("y.npz", lambda path: path.write_text("notes")),
    ],
)
def test_a_file_that_is_no_earlier_result_is_replaced_only_on_request(target, write, tmp_path):
    saved(L.Linear(3, 2))
    np.save("x.npy", floats(1, 3))
    write(path := tmp_path / target)
    before = path.read_bytes()
    assert "--overwrite" in answer("x.npy", "-o", target) and path.read_bytes() == before
    assert predict("x.npy", "-o", target, "--overwrite") == 0 and path.read_bytes() != before


@pytest.mark.parametrize("target", ["y.npy", "y.npz", "y.json", "y.csv"])
@pytest.mark.parametrize("forward", [ops.log, lambda x: x > 0, partial(ops.argmax, axis=1)])
def test_results_of_every_kind_can_be_written_again(target, forward):
    x = ml.Input(("n", 2))
    several = target in ("y.npz", "y.json")
    saved(ml.Graph(x, {"größe": forward(x), "b": forward(-x)} if several else forward(x)))
    np.save("x.npy", floats(9000, 2))
    with np.errstate(invalid="ignore"):
        assert [predict("x.npy", "-o", target) for _ in range(2)] == [0, 0]


def test_damage_to_a_checkpoints_run_stops_the_command(tmp_path):
    trainer = ml.training.Trainer(L.Linear(3, 2), L.MSELoss(), ml.training.Adam())
    trainer.fit(floats(4, 3), floats(4, 2), checkpoint="model.json")
    np.save("x.npy", floats(1, 3))
    assert predict("x.npy") == 0
    document = json.loads((tmp_path / "model.json").read_text())
    name, text = list(document["weights"].items())[-1]
    document["weights"][name] = "AB"[text[0] == "A"] + text[1:]
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert ml.load("model.json").equals(trainer.model) and name in answer("x.npy")


def test_a_fixed_batch_is_joined_along_each_outputs_own_axis():
    x = ml.Input((2, 3))
    saved(ml.Graph(x, {"plain": x, "turned": ops.reshape(x, (2, 3)).T}))
    np.save("x.npy", rows := floats(6, 3))
    assert answer("x.npy") == {"plain": rows.tolist(), "turned": rows.T.tolist()}


def test_samples_that_affect_one_another_are_not_grouped_to_fit_a_fixed_batch():
    x = ml.Input((2, 3))
    saved(ml.Graph(x, x - ops.mean(x, axis=0)))
    np.save("x.npy", floats(4, 3))
    assert "they affect one another" in answer("x.npy")


@pytest.mark.parametrize("rows", [0, 1, 7])
@pytest.mark.parametrize("size", ["1", "3", "256"])
def test_outputs_of_every_shape_and_type_are_written_as_predict_gives_them(rows, size):
    x = ml.Input(("n", 2))
    outputs = {"flags": x > 0, "index": ops.argmax(x, axis=1), "half": ops.astype(x, "float16")}
    np.save("x.npy", floats(rows, 2))
    for more in {}, {"total": ops.sum(x)}:
        expected = saved(ml.Graph(x, outputs | more)).predict(floats(rows, 2))
        found = answer("x.npy", "-o", "y.npz", "--batch-size", size)
        assert found == {name: y.tolist() for name, y in expected.items()}
        with np.load("y.npz") as written:
            for name, y in expected.items():
                np.testing.assert_array_equal(written[name], y, strict=True)


@pytest.mark.parametrize("header", ["PK,b,c", "[m],[s],[kg]"])
def test_a_header_is_not_taken_for_another_format(header, tmp_path, capsys):
    saved(L.ReLU())
    (tmp_path / "x.csv").write_text(f"{header}\n1,-2,3\n")
    assert predict("x.csv") == 0 and capsys.readouterr().out == "1.0,0.0,3.0\n"


@needs("/dev/fd")
@pytest.mark.parametrize("write", [np.save, np.savez, partial(np.savetxt, fmt="%d")])
def test_a_pipe_is_read_whole(write):
    saved(L.ReLU())
    x, data = np.arange(3000, dtype=np.int16).reshape(-1, 3), io.BytesIO()
    write(data, x)
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(data.getvalue())
    with open(reading, "rb"):
        assert predict(f"/dev/fd/{reading}", "-o", "y.npy") == 0
    np.testing.assert_array_equal(np.load("y.npy"), x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_no_damaged_numpy_file_ends_in_a_traceback(write, tmp_path):
    saved(L.Linear(3, 2))
    data, draw = io.BytesIO(), random.Random(0).randrange
    write(data, floats(2, 3))
    statuses = set()
    for _ in range(100):
        damaged = bytearray(data.getvalue())
        damaged[draw(len(damaged))] ^= 1 << draw(8)
        (tmp_path / "x.npy").write_bytes(damaged)
        statuses.add(predict("x.npy"))
    assert statuses == {0, 2}


def test_an_output_may_have_any_name():
    x = ml.Input(("n", 2))
    saved(ml.Graph(x, {"file": -x, "allow_pickle": x * 2}))
    np.save("x.npy", np.ones((1, 2)))
    assert predict("x.npy", "-o", "y.npz") == 0
    with np.load("y.npz") as found:
        assert {name: y[0, 0] for name, y in found.items()} == {"file": -1, "allow_pickle": 2}


@pytest.mark.parametrize("terminal", [True, False])
def test_the_bar_shows_only_on_a_terminal(terminal, monkeypatch):
    saved(L.Linear(3, 2))
    np.save("x.npy", floats(5, 3))
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    assert predict("x.npy", "-o", "y.npy", "--batch-size", "2") == 0
    assert ("/5 [" in screen.getvalue()) == terminal


def test_an_input_named_in_two_files_is_refused(capsys):
    a, b = ml.Input(("batch", 1)), ml.Input(("batch", 1))
    saved(ml.Graph({"a": a, "b": b}, a + b))
    for name in "first.npz", "second.npz":
        np.savez(name, a=floats(2, 1), b=floats(2, 1))
    assert predict("first.npz", "second.npz") == 2
    assert "second.npz: the input 'a' is also in an earlier file" in capsys.readouterr().err


def test_a_model_without_outputs_is_refused(capsys):
    saved(ml.Graph(ml.Input(("batch", 1)), ()))
    np.save("x.npy", floats(2, 1))
    assert predict("x.npy") == 2 and "returns no array" in capsys.readouterr().err
