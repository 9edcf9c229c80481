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
from mindlayers._cli.main import main
from mindlayers._cli.pictures import Preprocessing
from mindlayers._cli.tables import TableOptions, read_table
from tests.cases import floats

TABLE = [[1.5, -2, 1300], [0.25, 4, 6]]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model):
    model.save("model.json", durable=False)
    return model


def predict(*words):
    return main(["predict", "model.json", *words])


@pytest.mark.parametrize(
    "data",
    [
        b"1.5,-2,1300\n0.25,4,6",
        b"\xef\xbb\xbfa,b,c\r\n1.5,-2,1300\r\n\r\n0.25,4,6\r\n,,\r\n",
        b"Report 2024,,\nMade on,2024\n\na,b,c\n1.5,-2,1300\n0.25,4,6\n",
        b"L\xe4nge;b;c\n1,5;-2;1.300\n0,25;4;6\n",
        b"sep=;\n1,5;-2;1 300\n0,25;4;6\n",
        b'"1.5","-2","1,300"\n"0.25","4","6"\n',
        b",0,1,2\n0,1.5,-2,1300\n1,0.25,4,6\n",
        b"a, b, c,\r1.5, -2, 1300,\r.25, 4, 6,\r",
        b"# saved by numpy\n1.5e+00 -2e0  1.3e3\n2.5e-01 4 6\n",
        "a\tb\tc\n1.5\t\N{MINUS SIGN}2\t1300\n0.25\t4\t6\n".encode("utf-16"),
    ],
)
def test_a_table_as_people_save_it(data):
    assert read_table(data, TableOptions()).tolist() == TABLE


@pytest.mark.parametrize(
    ("data", "message", "options", "expected"),
    [
        (
            b"1.234;5\n",
            "line 1: 1.234 could be a fraction or thousands",
            {"decimal": ","},
            [[1234, 5]],
        ),
        (b"0,1\n2.5,3\n", "line 1 could be column numbers or data", {"header": True}, [[2.5, 3]]),
        (b"0,1\n2.5,3\n", "--no-header", {"header": False}, [[0, 1], [2.5, 3]]),
        (b"id,x\nab,1\n", r"line 2, column 1 \('id'\).*'ab'", {"columns": ("x",)}, [[1]]),
        (b"1,2\n#N/A,3\n", "line 2, column 1.*#N/A", {"columns": ("2",)}, [[2], [3]]),
        (b"a,b,c\n1,,3\n", "column 'b' is empty", {"columns": ("a", "c")}, [[1, 3]]),
        (b"1,2,x\n4,5,6\n", "line 1, column 3", {"columns": ("2", "1")}, [[2, 1], [5, 4]]),
        (
            b"1,2\n3,\n",
            "line 2, column 2: expected a number, found nothing",
            {"columns": ("1",)},
            [[1], [3]],
        ),
    ],
)
def test_what_is_ambiguous_or_wrong_is_said_and_an_option_settles_it(
    data, message, options, expected
):
    with pytest.raises(ml.FormatError, match=message):
        read_table(data, TableOptions())
    assert read_table(data, TableOptions(**options)).tolist() == expected


def test_the_model_tells_one_column_of_decimal_commas_from_two_columns():
    assert read_table(b"1,5\n2,25\n", TableOptions(), width=1).tolist() == [[1.5], [2.25]]
    assert read_table(b"1,5\n2,25\n", TableOptions(), width=2).tolist() == [[1, 5], [2, 25]]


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


def test_rotation_grey_alpha_and_depth_are_honoured():
    pixels = np.uint8([[0, 51, 102], [153, 204, 255]])
    upright = np.stack([pixels / 255] * 3)
    turned, exif = Image.fromarray(np.rot90(pixels)), Image.Exif()
    exif[0x0112] = 6
    turned.save("turned.png", exif=exif)
    Image.fromarray(pixels.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.dstack([np.zeros_like(pixels), 255 - pixels])).save("alpha.png")
    for name in "turned.png", "deep.png", "alpha.png":
        np.testing.assert_allclose(Preprocessing().read(name), upright, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.csv", b"1,2\n", "x.csv: Linear: expected an input of shape (..., 3), found (1, 2)"),
        ("x.csv", b"", "x.csv: expected rows of numbers"),
        ("x.json", b"[[1, 2, 3], [4]]", "x.json: expected an array of numbers"),
        ("x.json", b"[1, 2,", "x.json: expected JSON"),
        ("x.json", b"[[1, 2, 3], [4, null, 6]]", "x.json: expected a number at [1][1], found null"),
        ("x.json", b'{"x": [{"a": 1}]}', "expected a number at ['x'][0], found {"),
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


def test_the_model_is_not_overwritten(tmp_path):
    model = saved(L.Linear(3, 2))
    np.save("x.npy", floats(1, 3))
    assert predict("x.npy", "-o", "model.json") == 2
    assert ml.load("model.json").equals(model)


@pytest.mark.parametrize("header", [b"", b"a,b,c\n", b"Title\na,b,c\n"])
@pytest.mark.parametrize("row", [b"NA,NA,NA", b"1,,NA", b"1%,2%,3%", b"#N/A,#DIV/0!,", b"$1,$2,$3"])
def test_a_flawed_first_sample_is_never_dropped_as_a_header(header, row):
    line = header.count(b"\n") + 1
    with pytest.raises(ml.FormatError, match=f"line {line}, column .*expected a number"):
        read_table(header + row + b"\n1,2,3\n4,5,6\n", TableOptions())


def test_a_header_may_look_like_data_or_have_units_below_it():
    with pytest.raises(ml.FormatError, match=r"line 1.*--header"):
        read_table(b"25%,75%\n1,2\n", TableOptions())
    assert read_table(b"25%,75%\n1,2\n", TableOptions(header=True)).tolist() == [[1, 2]]
    assert read_table(b"a,b,c\nm,1/s,-\n1,2,3\n", TableOptions()).tolist() == [[1, 2, 3]]
    with pytest.raises(ml.FormatError, match=r"line 2, column 2 \('b'\)"):
        read_table(b"a,b,c\n1,,unknown\n1,2,3\n4,5,6\n", TableOptions())


@pytest.mark.parametrize("header", ["PK,b,c", "[m],[s],[kg]"])
def test_a_header_is_not_taken_for_another_format(header, tmp_path, capsys):
    saved(L.ReLU())
    (tmp_path / "x.csv").write_text(f"{header}\n1,-2,3\n")
    assert predict("x.csv") == 0 and capsys.readouterr().out == "1.0,0.0,3.0\n"


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/fd")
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


def test_a_folder_of_pictures_for_a_chain_that_takes_grey(tmp_path, capsys):
    saved(ml.Sequential([L.Conv2d(1, 1, 1, weight=[[[[1.0]]]], bias=[0.0]), L.GlobalAvgPool()]))
    (tmp_path / "photos" / "more").mkdir(parents=True)
    Image.new("RGB", (4, 4), "white").save("photos/a.png")
    Image.new("RGB", (4, 4), "black").save("photos/more/b.png")
    for stray in "notes.txt", "._a.png":
        (tmp_path / "photos" / stray).write_text("no picture")
    assert predict("photos") == 0 and capsys.readouterr().out == "1.0\n0.0\n"


def test_shape_overrides_the_metadata_and_float_pixels_are_refused(capsys):
    model = L.ReLU()
    model.metadata["preprocessing"] = {"size": [4, 4]}
    saved(model)
    Image.new("RGB", (9, 7)).save("a.png")
    assert predict("a.png", "--shape", "1,2,3", "-o", "y.npy") == 0
    assert np.load("y.npy").shape == (1, 1, 2, 3)
    Image.new("F", (4, 4), 0.5).save("a.tif")
    assert predict("a.tif") == 2 and "a.tif: floating-point" in capsys.readouterr().err


def test_columns_are_found_by_the_names_in_the_metadata(tmp_path, capsys):
    model = L.ReLU()
    model.metadata["columns"] = ["a", "b", "c"]
    saved(model)
    for text, *options in [
        ["kind,c,b,a\ncat,3,2,1\n"],
        ["Title\n1,2,3\n"],
        ["C,B,A,a\n3,2,9,1\n"],
        ["x,y,z\n3,2,1\n", "--columns", "z, y, x"],
    ]:
        (tmp_path / "x.csv").write_text(text)
        assert predict("x.csv", *options) == 0 and capsys.readouterr().out == "1.0,2.0,3.0\n"
    assert predict("x.csv") == 2 and "no column 'a'; --columns" in capsys.readouterr().err
    (tmp_path / "x.csv").write_text("a,b,c,b\n1,2,3,4\n")
    assert predict("x.csv") == 2 and "'b' could be column 2 or 4" in capsys.readouterr().err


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
    assert "second.npz: expected each input once, found 'a' again" in capsys.readouterr().err


def test_a_model_without_outputs_is_refused(capsys):
    saved(ml.Graph(ml.Input(("batch", 1)), ()))
    np.save("x.npy", floats(2, 1))
    assert predict("x.npy") == 2 and "a model that gives arrays" in capsys.readouterr().err
