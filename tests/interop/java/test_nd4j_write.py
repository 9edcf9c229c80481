import gzip
import io
import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mindlayers._errors import InputError, SettingError
from mindlayers.interop import nd4j
from tests.interop.java.files import (
    count_refusals,
    damaged_bytes,
    damaged_documents,
    header,
    shape_record,
    stream,
    utf,
)

MATRIX = np.arange(6.0).reshape(2, 3)
DTYPES = ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u1", "?", "u2", "u4", "u8"]


def written(array, **options):
    file = io.BytesIO()
    nd4j.write(array, file, **options)
    return file.getvalue()


def test_the_stream_is_the_default(tmp_path):
    nd4j.write(np.array([[1, 2]], np.float32), tmp_path / "a.bin")
    data = (tmp_path / "a.bin").read_bytes()
    assert data == stream([1, 2], (1, 2), (1, 1), "FLOAT", "f4", flags=8192)
    assert len(data) == 137


def test_the_buffer():
    head = struct.pack("<2i8q", 2, 0, 2, 2, 3, 1, 2, 16384, 1, 102)
    assert written(MATRIX, form="buffer", order="f") == head + struct.pack("<6d", 0, 3, 1, 4, 2, 5)


def test_float16_is_written_for_the_releases_that_have_it():
    head = shape_record((2,), (1,), "LONG_SHAPE") + header("JAVACPP", 4, "COMPRESSED")
    tail = utf("FLOAT16") + struct.pack(">3q", 4, 16, 2) + b"\x00\x3e\x00\x7c"
    assert written([1.5, np.inf], codec="float16") == head + tail


def test_values_that_a_form_cannot_hold_are_refused(tmp_path):
    with pytest.raises(InputError, match="1 of the values are too large for float16"):
        nd4j.write([1.5, 1e6], tmp_path / "array.bin", codec="float16")
    for form in "list", "dump", "txt":
        with pytest.raises(InputError, match="would round"):
            nd4j.write([2**53 + 1], tmp_path / "array.json", form=form)
        assert nd4j.read(written([-(2**60)], form=form)).item() == -(2**60)
    assert not list(tmp_path.iterdir())


def test_gzip_holds_a_whole_record():
    data = written(MATRIX, codec="gzip")
    head, magic, rest = data.partition(b"\x1f\x8b\x08")
    assert head.endswith(utf("GZIP") + struct.pack(">3qi", len(magic + rest), 48, 6, 0))
    record = header("MIXED_DATA_TYPES", 6, "DOUBLE") + MATRIX.astype(">f8").tobytes()
    assert gzip.decompress(magic + rest) == record


def test_numbers_are_printed_as_java_prints_them():
    values = [1e-4, 0.001, 1e7, 9999999, -0.0, np.nan, -np.inf]
    expected = b'[1.0E-4, 0.001, 1.0E7, 9999999.0, -0.0, "NaN", "-Infinity"]'
    assert written(values, form="list") == expected
    assert json.loads(written(np.float32([0.1]), form="text"))["data"] == [0.1]


def test_the_dump_keeps_javas_order_of_keys():
    assert written(MATRIX, form="dump", order="f") == (
        b'{"dataBuffer": [0.0, 3.0, 1.0, 4.0, 2.0, 5.0], "shapeField": [2, 3],'
        b' "strideField": [1, 2], "offsetField": 0, "typeField": "real", "rankField": 2,'
        b' "numElements": 6, "orderingField": "f"}'
    )


def test_write_txt():
    assert written([[0.25, 0], [-10, np.inf]], form="txt").decode() == (
        '{\n"filefrom": "dl4j",\n"ordering": "c",\n"shape":\t[2, 2],\n"data":\n'
        "[[  2.500000000000000000E-1,                        0], \n"
        " [  -1.000000000000000000E1,                        ∞]]\n}\n"
    )
    assert written(np.zeros((2, 2, 1)), form="txt").endswith(
        b"[[[0], \n  [0]], \n\n [[0], \n  [0]]]\n}\n"
    )


def test_an_array_keeps_its_order_and_a_view_is_written_by_value():
    assert written(np.asfortranarray(MATRIX)) == written(MATRIX, order="f") != written(MATRIX)
    assert written(MATRIX.T) == written(MATRIX.T.tolist())


def random_view(rng, dtype):
    shape = rng.integers(0 if rng.random() < 0.1 else 1, 4, rng.integers(0, 4))
    base = np.asarray(rng.uniform(0, 100, 2 * shape)).astype(rng.choice(["<", ">"]) + dtype)
    view = base[(*(slice(None, None, rng.choice([2, -2])) for _ in shape), ...)]
    base.flags.writeable = view.flags.writeable = False
    return view.transpose(rng.permutation(len(shape)))


@pytest.mark.parametrize("form", ["stream", "buffer", "base64", "text", "list", "dump", "txt"])
def test_random_views_round_trip(form):
    rng = np.random.default_rng(0)
    is_binary = form in ("stream", "buffer", "base64")
    for _ in range(150):
        dtype = rng.choice(DTYPES[:9] if form == "text" else DTYPES)
        array = random_view(rng, dtype)
        options = {"form": form, "order": rng.choice(["c", "f"])}
        expected = array.astype(dtype if is_binary or form == "text" else "f8")
        if is_binary:
            options["codec"] = rng.choice([None, "gzip", "float16" if "f" in dtype else None])
            if dtype in DTYPES[:5]:
                options["mode"] = rng.choice([None, "MIXED_DATA_TYPES", "LONG_SHAPE", "JAVACPP"])
            if options["codec"] == "float16":
                expected = expected.astype("f4").astype("f2").astype(dtype if array.size else "f4")
        if form == "list":
            expected = expected.ravel(options["order"].upper())
        found = nd4j.read(written(array, **options))
        assert_array_equal(found, expected, strict=array.size > 0, err_msg=str(options))


@pytest.mark.parametrize(
    ("array", "options", "error", "message"),
    [
        ([1j], {}, InputError, "expected an array of real numbers, found complex128"),
        (["a"], {}, InputError, "expected an array of numbers"),
        ([[1], [1, 2]], {}, InputError, "expected an array"),
        ([1], {"codec": "float16"}, InputError, "takes floats, found int64"),
        ([True], {"mode": "JAVACPP"}, InputError, "have no type BOOL"),
        (np.uint16([1]), {"form": "text"}, InputError, "cannot hold UINT16"),
        ([1], {"order": "k"}, SettingError, "order: expected one of None, 'c', 'f', found 'k'"),
        ([1], {"form": "list", "codec": "gzip"}, SettingError, "has no codec"),
    ],
)
def test_a_refused_write_leaves_the_old_file(tmp_path, array, options, error, message):
    path = tmp_path / "a.bin"
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        nd4j.write(array, path, **options)
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("form", ["stream", "buffer", "base64"])
@pytest.mark.parametrize("codec", [None, "gzip", "float16"])
def test_damaged_binary_forms_raise_only_our_errors(form, codec):
    for mode in ("MIXED_DATA_TYPES", "JAVACPP"):
        data = written(MATRIX, form=form, codec=codec, mode=mode)
        cuts = [data[:size] for size in range(len(data))]
        assert count_refusals(nd4j.read, cuts) == len(cuts)
        assert count_refusals(nd4j.read, damaged_bytes(data, 400)) > 150


@pytest.mark.parametrize("form", ["text", "dump", "txt"])
@pytest.mark.parametrize("dtype", ["f2", "i1", "?"])
def test_damaged_json_forms_raise_only_our_errors(form, dtype):
    data = written(MATRIX.astype(dtype), form=form)
    documents = [json.dumps(copy).encode() for copy in damaged_documents(json.loads(data), 300)]
    assert count_refusals(nd4j.read, [*documents, *damaged_bytes(data, 200)]) > 150
