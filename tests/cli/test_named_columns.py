"""`mindlayers predict` matches columns by name in every format."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.cli.predicting import answer, in_a_new_folder, mirror, read, saved  # noqa: F401

FRAME = pd.DataFrame({"B": [2.5, 4.5], "who": ["Al", "Bo"], "a": [True, False]})
ROWS = [[1, 2.5], [0, 4.5]]


def written(form, frame, stem="x"):
    name = f"{stem}.{form.split()[0]}"
    {
        "csv": lambda: frame.to_csv(name),
        "json records": lambda: frame.to_json(name, orient="records"),
        "json of pandas": lambda: frame.to_json(name),
        "json lists": lambda: Path(name).write_text(json.dumps(frame.to_dict("list"))),
        "json nested": lambda: Path(name).write_text(json.dumps({"x": frame.to_dict("records")})),
        "npz": lambda: np.savez(name, **{key: frame[key].to_numpy() for key in frame}),
        "npy": lambda: np.save(name, frame.to_records(False, column_dtypes={"who": "U2"})),
    }[form]()
    return name


FORMS = ["csv", "json records", "json of pandas", "json lists", "json nested", "npz", "npy"]


@pytest.mark.parametrize("form", FORMS)
def test_columns_are_found_by_the_model_by_a_model_inside_it_or_by_the_option(form):
    name = written(form, FRAME)
    saved(mirror("a,b"))
    assert answer(name) == ROWS
    saved(ml.Sequential([mirror("a,b"), L.ReLU()]))
    assert answer(name) == ROWS
    saved(mirror(2))
    assert answer(name, "--columns", "a,b") == ROWS


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("columns", [["B"], ["B", "who"]])
def test_a_missing_column_is_named(form, columns):
    saved(mirror("a,b"))
    assert "lacks the columns ['a']" in answer(written(form, FRAME[columns]))


@pytest.mark.parametrize("form", ["csv", "json records", "npy"])
def test_each_of_several_inputs_has_its_own_columns(form):
    left, right = ml.Input(("n", 2)), ml.Input(("n", 2))
    model = ml.Graph({"left": left, "right": right}, left - right)
    saved(model, columns={"left": ["a", "b"], "right": ["b", "a"]})
    name = written(form, FRAME)
    assert answer(name, name) == [[-1.5, 1.5], [-4.5, 4.5]]


def test_an_input_by_name_may_be_a_table():
    left, right = ml.Input(("n", 2)), ml.Input(("n", 2))
    saved(ml.Graph({"left": left, "right": right}, left + right), columns={"right": ["a", "b"]})
    Path("x.json").write_text('{"right": {"b": [2], "a": [1]}, "left": [[10, 20]]}')
    assert answer("x.json") == [[11, 22]]


@pytest.mark.parametrize("form", ["csv", "json records", "npz", "npy"])
def test_joined_files_follow_the_first_header(form):
    saved(mirror(2))
    first = written("csv", FRAME[["a", "B"]], "first")
    assert answer(first, written(form, FRAME[["B", "a"]])) == ROWS + ROWS


@pytest.mark.parametrize("form", ["csv", "npy"])
def test_an_order_that_a_layer_deep_inside_contradicts_is_refused(form):
    saved(ml.Sequential([L.ReLU(), mirror("a,b")]))
    assert answer(written(form, FRAME[["a", "B"]])) == ROWS
    assert "in the order ['a', 'b']" in answer(written(form, FRAME[["B", "a"]]))


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ('{"b": 2, "a": 1}', "a,b", [[1, 2]]),
        ('[{"b": 2, "a": 1}, {"A": 3, "c": null, "b": 4}]', "a,b", [[1, 2], [3, 4]]),
        ('{"y": [2], "x": [1]}', "x,y", [[1, 2]]),
        ('{"x": [1, 2]}', "x", [[1], [2]]),
        ('{"x": [[1], [2]]}', "x", [[1], [2]]),
        ('{"x": [[1, 2]]}', "x,y", [[1, 2]]),
        ('{"samples": [[1, 2]]}', "a,b", [[1, 2]]),
        ('{"a": {"0": 1, "1": 3}, "b": {"1": 4, "0": 2}}', "a,b", [[1, 2], [3, 4]]),
    ],
)
def test_json_as_people_write_it(text, columns, expected):
    assert read(text, columns, name="x.json") == expected


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ('[{"a": 1, "b": 2}, {"a": 3}]', "a,b", "record [1]: the table lacks the columns ['b']"),
        ('[{"a": 1, "b": 2}, [3, 4]]', "a,b", "expected an object with columns at [1]"),
        ('[{"a": 1, "b": null}]', "a,b", "expected a number at [0]['b'], found null"),
        ('{"a": [1, 2], "b": [3]}', "a,b", "expected the column 'b' to hold 2 numbers"),
        ('{"a": {"0": 1}, "b": {"1": 2}}', "a,b", "column 'b' to have the same rows as 'a'"),
        ('{"a": [1], "b": [2], "a": [3]}', "a,b", "'a' appears twice"),
        ('{"x": [1, 2]}', "x,y", "lacks the columns ['y']"),
        ('[{"b": 2, "a": 1}]', 2, "in order with --columns"),
        ("[[1, 2]]\n[[3, 4]]", 2, "Extra data: line 2"),
        (b'[{"a": 1,\n"\xe9": 2}]', "a", "line 2: the text is not UTF-8"),
    ],
)
def test_json_that_has_no_one_meaning(text, columns, message):
    assert message in read(text, columns, name="x.json")


def test_columns_is_not_ignored_for_a_plain_array():
    assert "--columns needs a table" in read("[[1, 2]]", 2, "--columns", "2,1", name="x.json")
