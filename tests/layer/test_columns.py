"""`Columns` gives the same features for the same values, however they arrive."""

import csv
import datetime as dt
import io
import json
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers import layers as L

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

OSLO = ZoneInfo("Europe/Oslo")
BIG = 2**60
DATA = {
    "age": [31.5, None, 58.0, 22.0],
    "visits": [3, 1, None, 8],
    "member": [True, False, None, True],
    "city": ["Oslo", None, "Rome", "Oslo"],
    "shop": [BIG + 1, BIG + 2, None, BIG + 1],
    "born": [dt.date(1990, 5, 1), dt.date(1961, 1, 9), None, dt.date(2004, 2, 29)],
    "seen": [
        dt.datetime(2024, 1, 5, 9, 30, tzinfo=OSLO),
        None,
        dt.datetime(2024, 7, 5, 23, 1, 2, 345678, tzinfo=OSLO),
        dt.datetime(2025, 3, 1, tzinfo=OSLO),
    ],
}
ROWS = [dict(zip(DATA, values)) for values in zip(*DATA.values())]
KINDS = {"shop": "embedding"}


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def pandas_frame():
    return pd.DataFrame({**DATA, "shop": pd.array(DATA["shop"], "Int64")})


ROUTES = {
    "rows": lambda: ROWS,
    "tuple of rows": lambda: tuple(ROWS),
    "pandas": pandas_frame,
    "nullable pandas": lambda: pandas_frame().convert_dtypes(),
    "pandas objects": lambda: pandas_frame().astype(object),
    "pandas on Arrow": lambda: pa.table(DATA).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categoricals": lambda: pandas_frame().astype({"city": "category", "shop": "category"}),
    "pandas with an index": lambda: pandas_frame().set_axis([9, 9, 2, 0]),
    "records": lambda: pandas_frame().to_dict("records"),
    "named tuples": lambda: list(pandas_frame().itertuples(index=False)),
    "dict of series": lambda: dict(pandas_frame().items()),
    "polars": lambda: pl.DataFrame(DATA),
    "polars categoricals": lambda: pl.DataFrame(DATA).cast({"city": pl.Categorical}),
    "lazy polars": lambda: pl.LazyFrame(DATA),
    "arrow": lambda: pa.table(DATA),
    "arrow batch": lambda: pa.record_batch(DATA),
    "arrow dictionary": lambda: pa.table(
        {**DATA, "city": pa.array(DATA["city"]).dictionary_encode()}
    ),
    "pandas csv": lambda: csv_rows(pandas_frame().to_csv(index=False)),
    "polars csv": lambda: csv_rows(pl.DataFrame(DATA).write_csv()),
}


def classifier(table=DATA, **options):
    columns = L.Columns.fit(table, **({"kinds": KINDS} if table is DATA else options))
    return ml.Sequential([columns, L.Linear(columns.out_features, 2)])


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_fits_and_encodes_alike(route):
    columns, table = L.Columns.fit(DATA, kinds=KINDS), ROUTES[route]()
    assert list(columns.kinds.values()) == (
        ["number", "number", "boolean", "category", "embedding", "date", "date"]
    )
    assert columns.columns["shop"]["categories"] == [str(BIG + 1), str(BIG + 2)]
    assert_array_equal(columns.predict(table), columns.predict(DATA))
    assert L.Columns.fit(table, kinds=KINDS).columns == columns.columns


def test_one_row_and_none():
    columns = L.Columns.fit(DATA, kinds=KINDS)
    whole = columns.predict(DATA)
    for number, row in enumerate(ROWS):
        shuffled = {"extra": [1, 2], **dict(reversed(row.items()))}
        for given in shuffled, [shuffled], pandas_frame().iloc[number], pa.table(DATA)[number:][:1]:
            assert_array_equal(columns.predict(given), whole[[number]])
    for empty in [], pandas_frame()[:0], pl.DataFrame(DATA)[:0]:
        assert columns.predict(empty).shape == (0, columns.out_features)


def test_features_equal_scikit_learns():
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"c": random.choice(list("abcd"), 50), "x": random.normal(5, 3, 50)})
    frame.loc[[3, 7], "x"] = np.nan
    new = pd.concat([frame, pd.DataFrame({"c": ["unseen"], "x": [40.0]})])
    scaler = preprocessing.StandardScaler().fit(frame[["x"]])
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore").fit(frame[["c"]])
    expected = [
        scaler.transform(new[["x"]].fillna(frame["x"].median())),
        new[["x"]].isna(),
        one_hot.transform(new[["c"]]).toarray(),
    ]
    columns = L.Columns.fit(frame)
    assert_allclose(columns.predict(new), np.hstack(expected), rtol=1e-6)
    assert columns.feature_names == ["x", "x is missing", "c=a", "c=b", "c=c", "c=d"]


@pytest.mark.parametrize(
    "fitted_on, kind, spellings",
    [
        ([3, 4], "category", [3, 3.0, "3", " 3.0", np.int8(3), np.float32(3), Decimal("3.00")]),
        (["0150", "0151"], None, ["0150", 150, 150.0]),
        (np.float32([0.1, 0.2]), "category", [0.1, "0.1", np.float32(0.1)]),
        ([True, False], None, [True, np.True_, 1, 1.0, "true", "TRUE", "yes", "Y", "1"]),
        ([True, False], "category", [True, "True", "yes"]),
        (["NA", "SE"], None, ["NA", None, np.nan]),
        (pd.cut([1, 3], [0, 2, 4]), None, [pd.Interval(0, 2), "(0, 2]"]),
        ([0, 1], None, [1, True, "true", "1e0"]),
        (["é", "e"], None, ["é", "e\u0301", " é ", "é".encode(), np.str_("é")]),
        (
            [dt.timedelta(1), dt.timedelta(2)],
            None,
            [86400, pd.Timedelta("1D"), np.timedelta64(1, "D")],
        ),
        (
            DATA["seen"],
            None,
            [
                dt.date(2024, 6, 1),
                "2024-06-01",
                "2024-06-01T02:00:00+02:00",
                "2024-06-01 00:00Z",
                np.datetime64("2024-06-01T00", "ns"),
                pd.Timestamp("2024-06-01 02:00", tz="Europe/Oslo"),
                dt.datetime(2024, 6, 1, 2, tzinfo=OSLO),
            ],
        ),
    ],
)
def test_spellings_of_one_value(fitted_on, kind, spellings):
    columns = L.Columns.fit({"x": fitted_on}, kinds={"x": kind} if kind else None)
    alone = np.vstack([columns.predict({"x": value}) for value in spellings])
    assert alone.any() and (alone == alone[0]).all()
    assert_array_equal(columns.predict({"x": spellings}), alone)


@pytest.mark.parametrize("name", DATA)
def test_spellings_of_a_gap(name):
    columns = L.Columns.fit({name: DATA[name]})
    gaps = [None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT"), pa.scalar(None), "", " ", "NA"]
    found = columns.predict({name: gaps})
    assert (found == found[0]).all()
    assert found[0, columns.feature_names.index(f"{name} is missing")] == 1


def test_names_that_only_look_alike_stay_apart():
    names = ["01", "1", "1.1", "1.10", "NA", "None", "x"]
    columns = L.Columns.fit({"x": names})
    assert_array_equal(columns.predict({"x": [*names, None]}), np.eye(8, 7))


def test_dates_give_their_place_in_each_cycle():
    hours = np.datetime64("2020-01-01T00") + np.arange(0, 20_000, 7)
    columns = L.Columns.fit({"t": hours})
    features = pd.DataFrame(columns.predict({"t": hours}), columns=columns.feature_names)
    angle = pd.DatetimeIndex(hours).hour * 2 * np.pi / 24
    assert_allclose(features["t: sin of day"], np.sin(angle), atol=1e-6)
    assert_allclose(features["t: cos of week"][24:], features["t: cos of week"][:-24], atol=1e-6)
    assert L.Columns.fit({"t": hours.astype("M8[D]")}).columns["t"]["cycles"] == ["year", "week"]


@pytest.mark.parametrize("offset, step", [(1_700_000_000_000, 1), (0, 1e300), (0, 1e-300)])
def test_large_and_small_numbers_keep_their_differences(offset, step):
    table = {"x": [offset + step * i for i in range(3)]}
    assert_allclose(
        L.Columns.fit(table).predict(table)[:, 0], np.array([-1, 0, 1]) * 1.5**0.5, atol=1e-6
    )


def test_columns_that_teach_nothing_cannot_disturb_an_answer():
    table = {"same": [0.1] * 60, "empty": [None] * 60, "id": [f"u{i}" for i in range(60)]}
    with pytest.warns(ml.MindLayersWarning) as caught:
        columns = L.Columns.fit(table)
    assert ["'empty'" in str(caught[0].message), "'id'" in str(caught[1].message)] == [True, True]
    assert columns.predict({"same": 1e9}).tolist() == [[0]]
    kinds = {"empty": "number", "id": "category"}
    assert L.Columns.fit(table, kinds=kinds, exclude="same").out_features == 62


@pytest.mark.parametrize("repeats", [0, 15])
@pytest.mark.parametrize("moods", [("Good", "bad"), ("好", "坏")])
def test_free_text_is_read_by_its_words(moods, repeats):
    texts = [f"Order {row} was {moods[row % 2]}!" for row in range(60)]
    columns = L.Columns.fit({"note": [*texts, *texts[:repeats], None]})
    good, bad = (f"note has {mood.lower()}" for mood in moods)
    assert sorted(columns.feature_names) == sorted([good, bad, "note is missing"])
    rows = {"note": [f"so {moods[0].upper()}", "-".join(moods), "other", None, "NA"]}
    found = dict(zip(columns.feature_names, ml.from_json(columns.to_json()).predict(rows).T))
    assert_array_equal(found[good], [1, 1, 0, 0, 0])
    assert_array_equal(found[bad], [0, 1, 0, 0, 0])
    assert_array_equal(found["note is missing"], [0, 0, 0, 1, 1])


def test_a_common_value_among_ids_is_kept_and_random_ids_give_no_feature():
    generator = np.random.default_rng(0)
    ids = [str(uuid.UUID(bytes=generator.bytes(16), version=4)) for _ in range(1000)]
    with pytest.warns(ml.MindLayersWarning, match="'id', because it looks like an id"):
        columns = L.Columns.fit({"id": ids, "user": ["guest"] * 50 + ids[50:]})
    assert columns.feature_names == ["user has guest"]


@pytest.mark.parametrize(
    "spell",
    [
        lambda row: f"{'case' if row < 100 else 'control'}_{row}",
        lambda row: f"INV-2024-{row // 20:02}-{row % 20:02}",
        lambda row: f"a{row % 16:x}:b{row // 16:x}:0c",
        lambda row: f"{row // 10}.{row % 10} {'kg' if row % 2 else 'lb'}",
    ],
)
def test_the_parts_of_ids_and_amounts_are_not_taken_for_words(spell):
    table = {"id": list(map(spell, range(200))), "age": range(200)}
    with pytest.warns(ml.MindLayersWarning, match="'id', because it looks like an id"):
        assert L.Columns.fit(table).feature_names == ["age"]
    assert L.Columns.fit(table, kinds={"id": "text"}).out_features > 2


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["दिन", "दान।", "दीन"], ["दान", "दिन", "दीन"]),
        (["படம்", "பாடம்"], ["படம்", "பாடம்"]),
        (["كِتَاب", "İyi", "iyi"], ["iyi", "كِتَاب"]),
    ],
)
def test_a_word_includes_its_vowel_signs(texts, words):
    assert L.Columns.fit({"x": texts}, kinds={"x": "text"}).columns["x"]["words"] == words


def test_rare_categories_share_the_code_for_unseen_ones():
    values = [f"c{i}" for i in range(40)] * 2 + ["rare"]
    columns = L.Columns.fit({"x": values}, embedding_dim=3)
    assert columns["x_embedding"].shape == (41, 3)
    found = columns.predict({"x": ["rare", "unseen", "c0"]})
    assert_array_equal(found, columns["x_embedding"].numpy()[[0, 0, 1]])


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float64"])
def test_codes_are_exact_in_every_precision(precision):
    table = {"x": [f"{i:05}" for i in range(3000)]}
    columns = L.Columns.fit(table, kinds={"x": "embedding"})
    x = columns.input()
    model = ml.Sequential([ml.Graph(x, columns(x))])
    model.set_precision(precision, storage=precision)
    for found in model.predict(table), model(table).numpy():
        assert_array_equal(found, columns["x_embedding"].numpy()[1:])


@pytest.mark.parametrize(
    "name, value",
    [
        ("age", "old"),
        ("age", "1,5"),
        ("age", True),
        ("age", np.inf),
        ("age", 1e300),
        ("age", 10**400),
        ("age", dt.date(2020, 1, 1)),
        ("age", [1]),
        ("member", 2),
        ("member", "maybe"),
        ("city", 7),
        ("born", "01/02/2020"),
        ("born", "2020-13-01"),
        ("born", 20200101),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_unreadable_cell_is_named(name, value):
    with pytest.raises(ml.InputError, match=f"column '{name}', row 2: ") as caught:
        classifier().predict([*ROWS[:2], {**ROWS[0], name: value}])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    "table, message",
    [
        (pl.DataFrame(DATA).rename({"city": "cty"}), "lacks the columns .'city'"),
        ([ROWS[0], {"age": 1}], "column 'visits', row 1: the row lacks"),
        ({**DATA, "city": ["Oslo"]}, "column 'city': expected 4 rows"),
        ({**DATA, "city": "Oslo"}, "column 'city': expected a list"),
        (np.zeros((4, 7)), "named columns"),
        (ml.Tensor(np.zeros((4, 7))), "named columns"),
        (["Oslo"], "named columns"),
        ("table.csv", "named columns"),
    ],
)
def test_a_wrong_table_is_refused(table, message):
    with pytest.raises(ml.InputError, match=message):
        classifier().predict(table)


@pytest.mark.parametrize(
    "values, options, message",
    [
        ([1.5, 2.5, "?"], {}, "row 2: expected a number"),
        (["1,5", "2,5"], {}, "row 0: expected a number"),
        (["01/02/2020", "02/02/2020"], {}, "row 0: expected a date"),
        ([1.0, -np.inf], {}, "row 1: expected a finite number"),
        ([], {}, "at least one row"),
        ([None], {}, "gives features"),
        ([1], {"kinds": {"x": "prose"}}, "expected a kind"),
        ([1], {"exclude": ["y"]}, "no column 'y'"),
    ],
)
def test_fit_refuses_to_guess(values, options, message):
    with pytest.raises(ml.MindLayersError, match=message):
        L.Columns.fit({"x": values}, **options)


def test_an_array_is_read_by_position_if_it_was_fitted_on_one():
    array = np.array([[1.0, 5, 2], [3, 6, np.nan]])
    columns = L.Columns.fit(array, exclude=[1], kinds={2: "category"})
    for given in array, array.tolist(), array.astype(object), pd.DataFrame(array):
        assert columns.predict(given).tolist() == [[-1, 1, 0], [1, 0, 1]]
    with pytest.raises(ml.InputError, match="expected 3 columns"):
        columns(array[:, :2])


def test_a_file_is_readable_and_needs_no_table_library(tmp_path):
    model = classifier()
    model.save(tmp_path / "model.json", examples=pandas_frame())
    text = json.dumps(json.loads((tmp_path / "model.json").read_text()))
    assert '"categories": ["Oslo", "Rome"]' in text and '["Oslo", null, "Rome", "Oslo"]' in text
    rows = csv_rows(pandas_frame().to_csv())
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['pandas', 'polars', 'pyarrow', 'narwhals']))\n"
        f"import mindlayers as ml; print(ml.load(sys.argv[1]).predict({rows}).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.json"])
    assert_allclose(json.loads(printed), model.predict(DATA), rtol=1e-5)


def test_awkward_column_names_are_saved():
    table = {name: ["a", "b"] for name in ["$ref", "", "a.b", "name", "Name", "table"]}
    columns = L.Columns.fit(table, kinds=dict.fromkeys(table, "embedding"))
    assert_array_equal(ml.Layer.from_json(columns.to_json()).predict(table), columns.predict(table))


@pytest.mark.parametrize(
    "entry",
    [
        {"kind": "number", "mean": 0.0, "scale": -1.0, "fill": 0.0},
        {"kind": "number", "mean": np.nan, "scale": 1.0, "fill": 0.0},
        {"kind": "number"},
        {"kind": "category", "categories": ["a", "a"]},
        {"kind": "date", "mean": "soon", "scale_in_days": 1.0, "fill": "2020-01-01", "cycles": []},
        {"kind": ["number"]},
    ],
)
def test_edited_values_are_checked(entry):
    with pytest.raises(ml.SettingError, match="column 'x'"):
        L.Columns({"x": entry})


def test_a_float32_is_the_same_category_once_it_is_widened():
    frame = pd.DataFrame({"dose": np.float32([0.1, 0.2])})
    for fitted, given in [(frame, frame.to_dict("records")), (frame.to_dict("records"), frame)]:
        columns = L.Columns.fit(fitted, kinds={"dose": "category"})
        assert_array_equal(columns.predict(given), np.eye(2))


def test_a_long_code_that_a_float_has_rounded_is_refused():
    columns = L.Columns.fit({"shop": [BIG, BIG + 1]}, kinds={"shop": "category"})
    with pytest.raises(ml.InputError, match=r"'shop', row 1.*lost digits"):
        columns.predict(pd.DataFrame({"shop": [None, BIG + 1]}))


def test_saved_row_numbers_are_no_feature():
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0]}, index=[7, 2, 9])
    text = frame.to_csv().encode()
    for table in pa.Table.from_pandas(frame), pd.read_csv(io.BytesIO(text)), pl.read_csv(text):
        with pytest.warns(ml.MindLayersWarning, match="row numbers"):
            assert L.Columns.fit(table).feature_names == ["a"]


def test_series_in_different_orders_are_not_paired_by_position():
    series = pd.Series([3, 1, 2])
    with pytest.raises(ml.InputError, match="'b' has its rows in another order"):
        L.Columns.fit({"a": series, "b": series.sort_values()})
