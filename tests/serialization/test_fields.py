from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from numpy.typing import NDArray

from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization.fields import Above, Min, Probability, Referenced, Size, field_type
from mindlayers.serialization.records import RecordType


class Part(Referenced):
    pass


@pytest.mark.parametrize(
    ("annotation", "given", "normal"),
    [
        (int, np.int64(3), 3),
        (float, 2, 2.0),
        (float, np.float16(0.5), 0.5),
        (complex, 2, 2 + 0j),
        (bool, np.True_, True),
        (str, np.str_("é"), "é"),
        (Literal["a", 1], np.int8(1), 1),
        (float | int, 1, 1),
        (int | float, 1.0, 1.0),
        (float | None, 1, 1.0),
        (Size | tuple[Size, Size], [1, np.int32(2)], (1, 2)),
        (tuple[float, ...] | tuple[int, ...], (1, 2), (1, 2)),
        (list[int] | tuple[int, ...], (1,), (1,)),
        (Sequence[float], [1], (1.0,)),
        (dict[int, list[float]], OrderedDict({2: (1,)}), {2: [1.0]}),
        (tuple, [1, [np.float32(2)]], (1, [2.0])),
        (Any, {(1, "a"): slice(np.int8(1), None)}, {(1, "a"): slice(1, None)}),
    ],
)
def test_values_take_their_normal_form(annotation, given, normal):
    assert repr(field_type(annotation).coerce(given)) == repr(normal)


@pytest.mark.parametrize(
    ("annotation", "given", "message"),
    [
        (int, True, "expected an integer, found True"),
        (int, 3.9, "expected an integer, found 3.9"),
        (float, "1e-3", "expected a number, found '1e-3'"),
        (float, 10**400, "expected a number"),
        (bool, 1, "expected True or False, found 1"),
        (str, b"a", "expected a string"),
        (str, "\ud800", "expected valid Unicode"),
        (Literal[1, 2], True, "expected 1 or 2, found True"),
        (Size, 0, "an integer that is at least 1, found 0"),
        (Probability, float("nan"), "at least 0 and at most 1, found nan"),
        (Annotated[float, Above(0)], 0, "above 0, found 0.0"),
        (Annotated[int | tuple[int, int], Min(1)], (1, 0), "at least 1, found 0 in item 1"),
        (tuple[int, int], (1, 2, 3), "a tuple of 2 items"),
        (list[int], {1, 2}, "expected a list"),
        (int | None, "a", "expected an integer or None, found 'a'"),
        (dict[str, int], {1: 1}, "expected a string, found 1 as a key"),
        (dict, {Part(): 1}, "as keys, found a Part"),
        (Any, [print], "found <built-in function print>"),
        (np.ndarray, np.array(["a"]), "expected a NumPy array of numbers"),
        (Part, 1, "expected a Part, found 1"),
    ],
)
def test_wrong_values_are_refused(annotation, given, message):
    with pytest.raises(SettingError, match=message):
        field_type(annotation).coerce(given)


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(SettingError, match="levels of nesting"):
        field_type(list).coerce(endless)


def test_arrays_are_copied_and_read_only():
    given = np.arange(6, dtype=">f4").reshape(2, 3).T
    kept = field_type(NDArray[np.float32]).coerce(given)
    given[0, 0] = 9
    assert kept.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert kept.dtype.isnative and not kept.flags.writeable


@pytest.mark.parametrize("annotation", [set[int], Callable[[], int], list[bytes], Literal[b"a"]])
def test_annotations_that_cannot_be_saved_are_refused(annotation):
    with pytest.raises(SettingError, match="a type that can be saved"):
        field_type(annotation)


def test_may_refer():
    assert field_type(dict[str, list[Part | None]]).may_refer
    assert not field_type(dict[str, list[int | None]]).may_refer


def test_a_record_may_use_marshmallows_own_names():
    names = "Meta", "load", "fields", "opts"
    record = RecordType(dict.fromkeys(names, field_type(int)), names)
    assert record.schema.load(dict.fromkeys(names, 1)) == dict.fromkeys(names, 1)
    with pytest.raises(FormatError, match=r"^Meta: expected an integer, found 'x'$"):
        record.load({**dict.fromkeys(names, 1), "Meta": "x"})


def test_a_record_reports_keys_that_are_not_strings():
    with pytest.raises(FormatError, match=r"^unknown key 'b' .*; unknown key 1 \(expected a\)$"):
        RecordType({"a": field_type(int)}, ()).load({1: 0, "b": 0})
