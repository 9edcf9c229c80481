import base64
import gzip
import io
import json
import struct
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mindlayers._errors import FormatError, SettingError
from mindlayers.interop import nd4j
from tests.interop.java.files import header, resaved, shape_record, stream, utf, zipped

MATRIX = np.arange(6.0).reshape(2, 3)
PLAIN = stream(range(6), (2, 3), (3, 1))


def assert_same(found, expected, dtype):
    assert_array_equal(found, np.asarray(expected, dtype), strict=True)
    assert found.flags.writeable


def compressed(codec, payload, count, width=4, ordinal=None):
    new = ordinal is not None
    return (
        shape_record((count,), (1,), "MIXED_DATA_TYPES" if new else "LONG_SHAPE")
        + header("MIXED_DATA_TYPES" if new else "JAVACPP", len(payload), "COMPRESSED")
        + utf(codec)
        + struct.pack(">3q", len(payload), count * width, count)
        + (struct.pack(">i", ordinal) if new else b"")
        + payload
    )


@pytest.mark.parametrize("mode", ["MIXED_DATA_TYPES", "LONG_SHAPE", "JAVACPP", "HEAP", "DIRECT"])
def test_every_generation_of_the_stream(mode):
    assert_same(nd4j.read(stream(range(6), (2, 3), (3, 1), mode=mode)), MATRIX, "f8")


def test_the_layout_from_before_shape_info():
    head = struct.pack(">5i", 2, 3, 2, 1, 3) + utf("double") + utf("real")
    data = head + header("HEAP", 6, "DOUBLE") + MATRIX.astype(">f8").tobytes()
    assert_same(nd4j.read(data), MATRIX.T, "f8")


@pytest.mark.parametrize(
    ("name", "code"),
    {
        "DOUBLE": "f8",
        "FLOAT": "f4",
        "HALF": "f2",
        "LONG": "i8",
        "INT": "i4",
        "SHORT": "i2",
        "BYTE": "i1",
        "UBYTE": "u1",
        "UINT16": "u2",
        "UINT32": "u4",
        "UINT64": "u8",
    }.items(),
)
def test_every_element_type(name, code):
    limits = np.finfo(code) if code[0] == "f" else np.iinfo(code)
    values = [limits.min, 1, limits.max]
    assert_same(nd4j.read(stream(values, (3,), (1,), name, code)), values, code)


def test_types_that_numpy_stores_differently():
    assert_same(nd4j.read(stream([0, 1], (2,), (1,), "BOOL", "u1")), [False, True], bool)
    assert_same(nd4j.read(stream([0x3FC0, 0xC000], (2,), (1,), "BFLOAT16", "u2")), [1.5, -2], "f4")


def test_elements_are_placed_by_the_strides_and_not_by_the_order_letter():
    found = nd4j.read(stream(range(24), (2, 3, 4), (1, 8, 2)))
    assert_same(found, np.fromfunction(lambda i, j, k: i + 8 * j + 2 * k, (2, 3, 4)), "f8")


def test_an_old_offset_is_followed():
    assert_same(nd4j.read(stream(range(6), (2,), (2,), mode="JAVACPP", flags=3)), [3, 5], "f8")


def test_scalars_and_empty_arrays():
    assert_same(nd4j.read(stream([7], (), ())), 7, "f8")
    padded = header("MIXED_DATA_TYPES", 6, "LONG") + struct.pack(">6q", 0, 0, 1, 16384, 1, 99)
    assert_same(nd4j.read(padded + header("LONG_SHAPE", 1, "INT") + b"\0\0\0\7"), 7, "i4")
    assert_same(nd4j.read(stream([], (), (), flags=16384 + 8)), [], "f8")
    assert_same(nd4j.read(stream([], (0, 3), (3, 1), flags=16384 + 8)), np.empty((0, 3)), "f8")


@pytest.mark.parametrize(
    ("code", "flags", "ordinal", "dtype"),
    [("i", 0, 2, "i4"), ("q", 0, 3, "f2"), ("q", 262144, 3, "i8"), ("q", 4096, 2, "f2")],
)
@pytest.mark.parametrize(("shape", "strides"), [((2, 3), (1, 2)), ((), ())])
def test_every_generation_of_the_buffer(code, flags, ordinal, dtype, shape, strides):
    array = (MATRIX if shape else np.array(5)).astype("<" + dtype)
    info = [len(shape), *shape, *strides, flags, 1, 102]
    head = struct.pack(f"<2i{len(info)}{code}", len(shape), ordinal, *info)
    assert_same(nd4j.read(head + array.tobytes("F")), array, dtype)


GZIPPED = gzip.compress(header("JAVACPP", 2, "FLOAT") + struct.pack(">2f", 1.5, -2))
PAYLOADS = {
    "NOOP": (struct.pack("<2f", 1.5, -2), [1.5, -2]),
    "GZIP": (GZIPPED, [1.5, -2]),
    "FLOAT16": (b"\x00\x3e\x00\xfc", [1.5, -np.inf]),
    "INT8": (b"\x7f\xfd", [127, -3]),
    "UINT8": (b"\xff\x03", [255, 3]),
    "INT16": (struct.pack("<2h", 1005, -3), [1005, -3]),
    "FLOAT8": (
        bytes([0x30, 0xB8, 0x6F, 0x01, 0x10, 0x70, 0x71]),
        [1, -1.5, 15.5, 1 / 64, 0.25, np.inf, np.nan],
    ),
    "THRESHOLD": (struct.pack("<2if3i", 2, 4, 0.25, 0, 4, -1), [-0.25, 0, 0, 0.25]),
}


@pytest.mark.parametrize("codec", PAYLOADS)
def test_every_codec_in_a_stream(codec):
    payload, values = PAYLOADS[codec]
    assert_same(nd4j.read(compressed(codec, payload, len(values))), values, "f4")


@pytest.mark.parametrize(
    ("ordinal", "codec"), list(enumerate(["FLOAT8", "FLOAT16", "GZIP", "INT8", "INT16", "NOOP"]))
)
@pytest.mark.parametrize("new", [False, True])
def test_every_codec_in_a_buffer(ordinal, codec, new):
    payload, values = PAYLOADS[codec]
    count = len(values)
    data = struct.pack("<2i6q", 1, 10 if new else 4, 1, count, 1, 8192 * new, 1, 99)
    data += struct.pack("<2i4q", 1, ordinal, 4 * count, len(payload), count, 4)
    assert_same(nd4j.read(data + b"\1\0\0\0" * new + payload), values, "f4")


def test_a_codec_restores_the_original_type():
    assert_same(nd4j.read(compressed("INT8", b"\x05", 1, width=8)), [5], "f8")
    assert_same(nd4j.read(compressed("NOOP", b"\5\0\0\0", 1, ordinal=4)), [5], "i4")


def test_data_sets():
    mask = stream([1, 0], (2,), (1,))
    full = nd4j.read_all(bytes([1 + 2 + 16]) + PLAIN + stream([4], (1,), (1,)) + mask)
    assert {name: array.tolist() for name, array in full.items()} == {
        "features": MATRIX.tolist(),
        "labels": [4],
        "labels_mask": [1, 0],
    }
    same = bytes([1 + 4 + 8]) + PLAIN + mask
    assert_same(nd4j.read(same, "labels"), MATRIX, "f8")
    assert_same(nd4j.read(same, "features_mask"), [1, 0], "f8")
    with pytest.raises(FormatError, match=r"holds 3 arrays; choose with key=.* 'features', "):
        nd4j.read(same)
    with pytest.raises(SettingError, match="key: expected a name"):
        nd4j.read(same, 0)


def test_arrays_written_one_after_another():
    assert_same(nd4j.read(PLAIN + stream([4], (1,), (1,)), "1"), [4], "f8")


DUMP = {"shapeField": [2, 2], "strideField": [1, 2], "offsetField": 1, "typeField": "real"}
JSON_FORMS = [
    ({"array": base64.b64encode(PLAIN).decode()}, MATRIX, "f8"),
    ({"array": base64.encodebytes(PLAIN).decode().replace("\n", "\r\n")}, MATRIX, "f8"),
    ({"dataType": "HALF", "shape": [2, 1], "data": [0.5, "NaN"]}, [[0.5], [np.nan]], "f2"),
    ({"dataType": "LONG", "shape": [1], "data": [2**63 - 1]}, [2**63 - 1], "i8"),
    ({"dataType": "BOOL", "shape": [2], "data": [0, 1]}, [False, True], bool),
    ({"dataType": "UTF8", "shape": [2], "data": ["a", "é"]}, ["a", "é"], object),
    ({"dataType": "DOUBLE", "shape": [], "data": [2]}, 2, "f8"),
    ([1e-4, np.nan, -np.inf, "Infinity"], [1e-4, np.nan, -np.inf, np.inf], "f8"),
    ({"dataBuffer": [9, 1, 2, 3, 4], **DUMP}, [[1, 3], [2, 4]], "f8"),
]


@pytest.mark.parametrize(("value", "expected", "dtype"), JSON_FORMS)
def test_json_forms_however_they_were_saved(value, expected, dtype):
    text = json.dumps(value)
    for data in [text.encode(), *resaved(text)]:
        assert_same(nd4j.read(data), expected, dtype)
    document = json.dumps({"names": ["a"], "runs": [{"scores": value}], "count": 2}).encode()
    assert_same(nd4j.read(document, "runs.0.scores"), expected, dtype)


@pytest.mark.parametrize("key", ['"{}":', '"{}:"'])
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_write_txt_old_and_new(key, newline, encoding):
    lines = ["{", key.format("filefrom") + ' "dl4j",', key.format("ordering") + ' "f",']
    lines += [key.format("shape") + "\t[2, 2],", '"data":', "[[ 2.50E-1,  -∞], ", " [0,NaN]]", "}"]
    found = nd4j.read(newline.join(lines).encode(encoding))
    assert_same(found, [[0.25, -np.inf], [0, np.nan]], "f8")


def test_paths_bytes_and_files(tmp_path):
    path = tmp_path / "a.bin"
    path.write_bytes(PLAIN)
    file = io.BytesIO(b"skip" + PLAIN)
    file.seek(4)
    for source in [path, str(path), bytearray(PLAIN), memoryview(PLAIN), file]:
        assert_same(nd4j.read(source), MATRIX, "f8")
    with pytest.raises(FormatError, match=r"absent\.bin: cannot be read: No such file"):
        nd4j.read(tmp_path / "absent.bin")
    with pytest.raises(SettingError, match="expected a path, bytes or a binary file, found int"):
        nd4j.read(3)


HUGE = 2**31 - 1
BAD = {
    "an empty file": b"",
    "found a DL4J model": zipped({"coefficients.bin": b""}),
    "none of ND4J's forms": b'{"a": "b"}',
    "nested too deeply": b"[" * 100_000,
    "needs 48 bytes, but 47 are left": PLAIN[:-1],
    "found 2 more bytes": PLAIN + b"xx",
    "needs 8,796,093,022,208 bytes": shape_record((2**40,), (1,))
    + header("LONG_SHAPE", 2**40, "LONG"),
    "reaches elements 0 to 6, outside a buffer of 6": stream(range(6), (2, 3), (4, 1)),
    "reaches elements -3 to 2": stream(range(6), (2, 3), (-3, 1)),
    "needs 1,099,511,627,776 elements, found 1": stream([1], (2**20, 2**20), (0, 0)),
    "not the shape of an array": stream([], (0, 2**62), (1, 1)),
    "expected an element type .*found 'UTF8'": stream([1], (1,), (1,), "UTF8"),
    "expected a codec .*found 'ZSTD'": compressed("ZSTD", b"", 1),
    "past the limit": compressed("THRESHOLD", struct.pack("<4i", 0, HUGE, 0, 0), HUGE),
    "expected positions from 1 to 2, found -3": compressed(
        "THRESHOLD", struct.pack("<5i", 1, 2, 0, 0, -3), 2
    ),
    "past the limit of 134,217,728; raise max_bytes": compressed(
        "GZIP", gzip.compress(header("JAVACPP", HUGE, "FLOAT") + bytes(10**6)), HUGE
    ),
    "unpacks to exactly 24 bytes": compressed(
        "GZIP", gzip.compress(header("JAVACPP", 1, "FLOAT") + bytes(10**7)), 1
    ),
    "expected a value of type uint8, found 256": b'{"dataType":"UBYTE","shape":[1],"data":[256]}',
    "expected a number, found '1.5'": b'{"dataType":"FLOAT","shape":[1],"data":["1.5"]}',
    "needs 3 values, found 1": b'{"dataType":"FLOAT","shape":[3],"data":[1]}',
    "not valid base64": b'{"array": "AB$D"}',
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_are_refused_before_anything_is_allocated(message):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=f"^<bytes>: .*{message}"):
            nd4j.read(BAD[message])
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_the_limit_can_be_changed():
    data = compressed("GZIP", GZIPPED, 2)
    assert nd4j.read(data, max_bytes=28).size == 2
    with pytest.raises(FormatError, match="expands to 28 bytes, past the limit of 27"):
        nd4j.read(data, max_bytes=27)
