"""Tables are read by the names of their columns, by every route."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import mindlayers as ml
from mindlayers import layers as L

COLUMNS = {"Kids": [0, 3], "city": ["Oslo", "Rome"], "owner": [True, False], "age": [30.5, 50.0]}
ROWS = [[30.5, 0, 1], [50, 3, 0]]
TABLES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "records": lambda columns: pd.DataFrame(columns).to_records(index=False).view(np.ndarray),
}


def passing(columns=("age", "kids", "owner")):
    model = L.Linear(len(columns), len(columns), False, weight=np.eye(len(columns)))
    model.metadata["columns"] = list(columns)
    return model


def in_graph(layer):
    x = ml.Input(("batch", 3))
    return ml.Graph(x, layer(x))


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: ml.Sequential([m, L.ReLU()]), in_graph])
def test_columns_are_found_by_name(make, wrap):
    model, table = wrap(passing()), make(COLUMNS)
    assert model.predict(table).tolist() == model(table).tolist() == ROWS
    file = io.BytesIO()
    model.save(file, examples=(table,))
    assert ml.load(io.BytesIO(file.getvalue())).predict(table).tolist() == ROWS


def test_a_labelled_row_and_a_slice_go_by_name_and_unnamed_columns_by_position():
    model = ml.Sequential([L.Identity(), L.ReLU()])
    model.metadata["columns"] = ["age", "kids", "owner"]
    assert model.predict(pd.DataFrame(COLUMNS).iloc[1]).tolist() == ROWS[1]
    frame = pd.DataFrame(COLUMNS)
    assert model.predict([frame.iloc[0], frame.iloc[1][::-1]]).tolist() == ROWS
    assert model.predict(list(frame.itertuples())).tolist() == ROWS
    assert model.predict([frame, frame.iloc[:, ::-1]]).tolist() == [ROWS, ROWS]
    assert passing(["1", "0"]).predict(pd.DataFrame([[5, 6]])).tolist() == [[6, 5]]
    assert model[:1].predict(pd.DataFrame(COLUMNS)).tolist() == ROWS
    assert model.predict(pd.DataFrame(ROWS)).tolist() == ROWS


def test_each_of_several_tables_has_its_own_columns():
    a, b = ml.Input(("batch", 2), name="a"), ml.Input(("batch", 2), name="b")
    model = ml.Graph((a, b), a * 10 + b)
    model.metadata["columns"] = {"a": ["age", "kids"], "b": ["owner", "kids"]}
    table = pd.DataFrame(COLUMNS)
    expected = [[306, 0], [500, 33]]
    assert (
        model.predict(table, b=table).tolist() == model.predict((table, table)).tolist() == expected
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"age": [1], "kid": [1]}), r"lacks the columns \['kids', 'owner'\]"),
        (pd.DataFrame({**COLUMNS, "KIDS": 1}), "'kids' could be column 1 or 5"),
        (pd.DataFrame({**COLUMNS, "age": ["1", "2"]}), "column 'age': .*'1' in row 0"),
        (pl.DataFrame({**COLUMNS, "owner": [True, None]}), "column 'owner': .*None in row 1"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(table, message):
    with pytest.raises(ml.InputError, match=message):
        passing().predict(table)


def test_an_order_that_only_an_inner_layer_knows_is_checked():
    model = ml.Sequential([L.Dropout(), passing(["age", "kids"])])
    table = pd.DataFrame(COLUMNS)
    assert model.predict(table[["age", "Kids"]]).tolist() == [row[:2] for row in ROWS]
    with pytest.raises(ml.InputError, match="takes the columns in the order"):
        model.predict(table[["Kids", "age"]])


def test_an_export_keeps_the_columns_of_a_wrapped_model(tmp_path):
    ml.interop.to_onnx(in_graph(passing()), tmp_path / "model.onnx")
    imported = ml.interop.from_onnx(tmp_path / "model.onnx")
    assert imported.predict(pd.DataFrame(COLUMNS)).tolist() == ROWS
