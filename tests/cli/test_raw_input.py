"""`predict` on tables with text and gaps, on texts, and with class names and ids in its answers."""

import csv
import datetime as dt
import html
import json
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main
from tests.cli.predicting import answer, in_a_new_folder, mirror, predict, read, saved  # noqa: F401

FRAME = pd.DataFrame(
    {
        "id": ["001", "002", "003", "004"],
        "age": [31.5, None, 1200.25, 48.0],
        "zip": ["007", "7", None, "007"],
        "city": ["Oslo", "St. John's, NL", "# 1", "Total"],
        "joined": pd.to_datetime(["2024-01-02", "2023-12-31", None, "2022-05-06"]),
        "member": [True, False, True, True],
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def features():
    """Saves a model that gives its features back, and gives those of `FRAME`."""
    columns = L.Columns.fit(FRAME, exclude="id", kinds={"zip": "category", "city": "category"})
    return saved(ml.Sequential([columns])).predict(FRAME).tolist()


def of_text(text, *options, name="x.csv"):
    Path(name).write_bytes(text.encode())
    return answer(name, *options)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_column_of_free_text_gives_the_features_that_python_gives(delimiter):
    notes = ['"Good", he said', "bad; late\nagain", None, "Total", "1,5", 'a 5" disk\tgood', "NA"]
    frame = pd.DataFrame({"note": notes, "age": range(7)})
    expected = saved(ml.Sequential([L.Columns.fit(frame, kinds={"note": "text"})])).predict(frame)
    assert of_text(frame.to_csv(index=False, sep=delimiter)) == expected.tolist()


def spelt(**options):
    return FRAME.to_csv(**{"index": False, **options})


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        spelt(index=True, na_rep="NA", lineterminator="\r\n"),
        spelt(sep=";", decimal=",", date_format="%d.%m.%Y"),
        spelt(sep="\t", date_format="%m/%d/%Y"),
        spelt(sep="|", date_format="%d/%m/%Y %H:%M", quoting=csv.QUOTE_ALL),
        spelt(date_format="%b %d, %Y", header=[name.upper() for name in FRAME]),
        spelt(columns=["city", "member", "joined", "zip", "age"]),
        "\ufeffCustomers, 2024\n\n" + CLEAN + "\n# the end\n",
        "Customers,,,,,\n" + CLEAN + ",,,,,\n,,,,,\n",
        "sep=;\n" + spelt(sep=";"),
        CLEAN.replace("1200.25", '"1,200.25"'),
    ],
)
def test_each_spelling_of_a_table_reads_like_the_frame(text, features):
    assert of_text(text) == features


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("31.5", "old", "x.csv: line 2, column 2 ('age'): expected a number"),
        ("False", "maybe", "line 3, column 6 ('member'): expected true or false"),
        ("2024-01-02", "01/02/2024", "line 2, column 5 ('joined'): 01/02/2024 could have the day"),
        ("2024-01-02", "13/02/24", "--date-format"),
        ("city", "town", "lacks the columns ['city']"),
        ("Oslo", "Oslo,Norway", "line 2: expected 6 cell(s)"),
        ("Oslo,", "", "line 2: expected 6 cell(s)"),
        ("003", ",,,,,\n003", "line 4 could be a sample without values"),
        ("003", "id,age,zip,city,joined,member\n003", "line 4 repeats the header"),
        ("003", "Source: our shops,,,,,\n003", "line 4 could be a note"),
        ("Oslo", "#REF!", "line 2, column 4 ('city'): it holds the error #REF!"),
        ("003", "Total", "line 4 looks like a total"),
        ("id,", "0,5,7,Oslo,,True\nid,", "line 1 may be a sample"),
        ("# 1,,True\n004,48.0,007,Total", '"# 1,,True\n004,48.0,007,Total"', "swallows"),
        ("id,age,zip,city,joined,member\n", "", "expected a header with the columns"),
    ],
)
def test_a_fault_or_a_doubt_is_named(old, new, message, features):
    assert message in of_text(CLEAN.replace(old, new))


def test_options_settle_the_doubts(features):
    text = CLEAN.replace("2024-01-02", "02/01/24")
    assert of_text(text, "--date-format", "%d/%m/%y") == features
    text = CLEAN.replace("003", ",,,,,\n003")
    assert of_text(text, "--skip", "empty") == of_text(text, "--skip", "4") == features
    gaps = ml.load("model.json").predict([dict.fromkeys(FRAME)]).tolist()
    assert of_text(text, "--empty-samples") == features[:2] + gaps + features[2:]
    assert of_text(spelt(header=False, columns=FRAME.columns[1:]), "--no-header") == features


WRITERS = {
    "x.parquet": lambda frame: frame.set_axis(frame.index[::-1] * 3).to_parquet("x.parquet"),
    "x.xlsx": lambda frame: frame.to_excel("x.xlsx", index=False, startrow=2, startcol=1),
    "x.json": lambda frame: frame.to_json("x.json", orient="records", date_format="iso"),
    "y.json": lambda frame: frame.to_json("y.json", date_format="iso"),
    "x.csv": lambda frame: frame.to_csv("x.csv"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_rows_with_their_ids(name, features):
    WRITERS[name](FRAME)
    rows = [list(row.values()) for row in answer(name, "--keep", "id")]
    assert rows == [[key, *row] for key, row in zip(FRAME["id"], features)]

    WRITERS[name](pd.DataFrame({"b": [2.5, 4.5], "key": ["07", " x"], "a": [1, 0]}))
    saved(mirror("a,b"))
    assert answer(name) == [[1, 2.5], [0, 4.5]]
    assert answer(name, "--keep", "KEY") == [
        {"key": "07", "output_0": 1, "output_1": 2.5},
        {"key": " x", "output_0": 0, "output_1": 4.5},
    ]


def test_errors_name_the_cell_or_the_row_of_other_formats():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [1.5, None, 2.5]})
    saved(mirror("a,b"))
    for name, place in {
        "x.xlsx": "sheet 'Sheet1', cell C5",
        "x.parquet": "row 2, column 'b'",
    }.items():
        WRITERS[name](frame)
        assert f"{name}: {place}" in answer(name)
        Path(name).write_bytes(Path(name).read_bytes()[:200])
        assert f"{name}: expected a " in answer(name)
    with pd.ExcelWriter("two.xlsx") as book:
        pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="read me")
        frame.fillna(0).to_excel(book, sheet_name="new")
    assert answer("two.xlsx") == [[1, 1.5], [2, 0], [3, 2.5]]
    with pd.ExcelWriter("two.xlsx") as book:
        frame.to_excel(book, sheet_name="old")
        frame.fillna(0).to_excel(book, sheet_name="new")
    assert "--sheet" in answer("two.xlsx")
    assert answer("two.xlsx", "--sheet", "new") == [[1, 1.5], [2, 0], [3, 2.5]]


def test_ids_stay_beside_their_rows_in_a_long_file():
    rows = "".join(f"{n:06},{n},{n % 7}.5\n" + "\n" * (n % 1000 == 0) for n in range(9000))
    found = read("key,a,b\n" + rows, 2, "--keep", "key")
    assert [(row["key"], row["output_0"]) for row in found] == [(f"{n:06}", n) for n in range(9000)]


def test_answers_name_the_classes_and_keep_text_as_text(capsys):
    columns = L.Columns.fit(FRAME[["age", "joined"]])
    head = L.Linear(columns.out_features, 3)
    model = saved(ml.Sequential([columns, head]), classes=["=low", "mid", "high, very"])
    keys = ["007", "=1+1", 'a "b"\n\x1b[2J', "-5"]
    FRAME.assign(id=keys, city="").to_csv("x.csv", index=False)
    names = model.classify(FRAME).tolist()
    found = answer("x.csv", "--keep", "id", "--batch-size", "3")
    assert [(row["id"], row["class"]) for row in found] == list(zip(keys, names))
    odds = np.exp(model.predict(FRAME))
    np.testing.assert_allclose(
        [row["probability"] for row in found], odds.max(1) / odds.sum(1), 1e-5
    )
    np.testing.assert_allclose(answer("x.csv", "--numbers"), model.predict(FRAME), 1e-5)

    for _ in range(2):  # the second run replaces the first one's answers
        assert predict("x.csv", "--keep", "id", "-o", "out.csv") == 0
    written = pd.read_csv("out.csv", dtype=str)
    assert list(written) == ["id", "class", "probability"]
    assert written["id"].tolist() == ["007", "'=1+1", keys[2], "-5"]
    assert written["class"].tolist() == [name.replace("=", "'=") for name in names]
    assert predict("x.csv", "--keep", "id") == 0 and "\x1b" not in capsys.readouterr().out
    Path("labels.csv").write_text("id,class\n1,mid\n")
    assert predict("x.csv", "--keep", "id", "-o", "labels.csv") == 2


def test_several_labels_are_listed_with_all_their_probabilities():
    saved(ml.Sequential([mirror(2), L.Sigmoid()]), classes=["red", "round"])
    found = of_text("0,9.5\n9.5,9.5\n-9.5,-9.5\n")
    assert [row["classes"] for row in found] == ["round", "red|round", ""]
    assert found[0]["probability_red"] == 0.5


def test_a_layer_that_was_fitted_on_an_array_reads_columns_in_order():
    rows = [[1.5, "a", dt.date(2024, 1, 1)], [None, "b", dt.date(2024, 3, 1)]]
    expected = saved(L.Columns.fit(rows)).predict(rows).tolist()
    text = "1.5,a,2024-01-01\n,b,2024-03-01\n"
    assert of_text(text) == of_text("size,kind,day\n" + text) == expected
    assert (
        of_text('[[1.5, "a", "2024-01-01"], [null, "b", "2024-03-01"]]', name="x.json") == expected
    )


def test_texts_come_from_lines_or_from_a_column(capsys):
    texts = ['[1] good, "very" good', "", "# 2 bad\u2028film", "total"]
    tokenizer = L.Tokenizer.fit(texts, vocab_size=40)
    layers = [tokenizer, L.Embedding(tokenizer.vocab_size, 3), L.MaskedMean()]
    expected = saved(ml.Sequential(layers)).predict(texts)
    frame = pd.DataFrame({"n": range(4), "review": texts})
    WRITERS["x.parquet"](frame), WRITERS["x.xlsx"](frame)
    for found in [
        of_text("\r\n".join(texts) + "\r\n", "--batch-size", "3", name="x.txt"),
        of_text(json.dumps(texts), name="x.json"),
        of_text(frame.rename(columns={"review": "Text"}).to_csv(sep=";")),
        of_text(frame.to_csv(), "--columns", "review"),
        answer("x.parquet", "--columns", "review"),
        answer("x.xlsx", "--columns", "review"),
        [[*row.values()][1:] for row in of_text(frame.to_csv(index=False), "--keep", "n")],
    ]:
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with warnings.catch_warnings(action="always"):
        assert predict("x.txt") == 0 and "1 blank line(s)" in capsys.readouterr().err
    assert len(answer("x.txt", "--skip", "empty")) == 3
    assert "--columns" in of_text(frame.to_csv())
    assert "--no-header" in of_text("review\ngood\n")


def test_inspect_and_diff_describe_columns_and_vocabularies(capsys):
    for name, cities in {"a": ["Oslo", "Rome"], "b": ["Lima", "Oslo", "Rome"]}.items():
        columns = L.Columns.fit({"city": cities * 2, "age": [20, 40] * len(cities)})
        ml.Sequential([columns, L.Linear(columns.out_features, 7)]).save(f"{name}.json")
        L.Tokenizer.fit(cities).save(f"{name}_text.json")
    assert main(["inspect", "a.json", "--html", "a.html"]) == 0
    for text in capsys.readouterr().out, html.unescape(Path("a.html").read_text()):
        assert '2 categories: "Oslo", "Rome"' in text and "mean=30 scale=10" in text
        assert "left out" not in text
    assert main(["diff", "a.json", "b.json"]) == main(["diff", "a_text.json", "b_text.json"]) == 1
    printed = capsys.readouterr().out
    assert "3 in all, with Lima" in printed
    assert f"of {ml.load('b_text.json').vocab_size} tokens" in printed


def test_unseen_categories_are_pointed_out_but_gaps_are_not(features, capsys):
    Path("x.csv").write_text(CLEAN.replace("Oslo", "OSLO").replace("# 1", "NA"))
    with warnings.catch_warnings(action="always"):
        assert predict("x.csv") == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert "1 cell(s)" in warning and "'OSLO' at line 2, column 4 ('city')" in warning


def test_several_inputs_and_several_files_keep_their_rows_together():
    frame = FRAME[["id", "age"]].assign(note=["good", "bad, very", "", "good good"])
    frame.to_csv("x.csv", index=False)
    columns, tokenizer = L.Columns.fit(frame[["age"]]), L.Tokenizer.fit(frame["note"])
    table, note = columns.input(), tokenizer.input("note")
    words = ml.Sequential([tokenizer, L.Embedding(tokenizer.vocab_size, 2), L.MaskedMean()])
    model = saved(ml.Graph([table, note], ml.ops.concatenate([columns(table), words(note)], 1)))
    expected = model.predict(frame, frame["note"])
    Path("x.json").write_text(
        json.dumps({"note": [*frame["note"]], "table": {"age": [31.5, None, 1200.25, 48]}})
    )
    np.testing.assert_allclose(answer("x.json"), expected, atol=1e-6)
    found = pd.DataFrame(answer("x.csv", "x.csv", "--keep", "id")).set_index("id")
    assert found.index.tolist() == frame["id"].tolist()
    np.testing.assert_allclose(found, expected, atol=1e-6)

    saved(columns)
    frame[::-1].to_parquet("x.parquet")
    found = pd.DataFrame(answer("x.csv", "x.parquet", "--keep", "id")).set_index("id")
    assert found.index.tolist() == [*frame["id"], *frame["id"][::-1]]
    np.testing.assert_array_equal(found[:4], found[:3:-1])


@pytest.mark.parametrize("name", ["x.jsonl", "x.json", "x"])
def test_json_lines_are_a_table(name, features):
    text = FRAME.to_json(orient="records", lines=True, date_format="iso")
    assert of_text(text, name=name) == features
    assert of_text("\ufeff" + text.replace("\n", "\r\n\r\n"), name=name) == features
    assert "line 4" in of_text(text[:-5], name=name)
    assert of_text(FRAME.to_json(orient="records", date_format="iso"), name=name) == features

    tokenizer = L.Tokenizer.fit(["good bad"])
    model = saved(ml.Sequential([tokenizer, L.Embedding(tokenizer.vocab_size, 2), L.MaskedMean()]))
    found = of_text('{"text": "good"}\n{"text": "bad"}\n', name=name)
    np.testing.assert_allclose(found, model.predict(["good", "bad"]), 1e-5)


def test_texts_between_tabs_may_be_quoted_or_not():
    texts = ['"open', 'shut"', '"Jaws" is fun', '"whole"', 'a\n"b" c']
    tokenizer = L.Tokenizer.fit(texts)
    model = saved(ml.Sequential([tokenizer, L.Embedding(tokenizer.vocab_size, 2), L.MaskedMean()]))
    plain = "text\tid\n" + "".join(f"{text}\t1\n" for text in texts[:4])
    np.testing.assert_allclose(of_text(plain, name="x.tsv"), model.predict(texts[:4]), 1e-5)
    quoted = pd.DataFrame({"text": texts, "id": 1}).to_csv(sep="\t", index=False)
    np.testing.assert_allclose(of_text(quoted, name="x.tsv"), model.predict(texts), 1e-5)


@pytest.mark.parametrize("name", WRITERS)
def test_durations_are_read_as_each_format_spells_them(name):
    waits = pd.to_timedelta([86_400, 95_400.5, -3600, None, 59], "s")
    frame = pd.DataFrame({"id": list("abcde"), "wait": waits})
    expected = saved(ml.Sequential([L.Columns.fit(frame[["wait"]])])).predict(frame)
    if name == "x.xlsx":  # pandas would write plain numbers of days
        book = openpyxl.Workbook()
        for row in [frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy()]:
            book.active.append(list(row))
        book.save(name)
    else:
        WRITERS[name](frame)
    np.testing.assert_allclose(answer(name), expected, atol=1e-6)
    saved(ml.Sequential([L.Columns.fit({"wait": [1, 2]})]))
    assert "expected a number, found '1 days'" in of_text("wait\n1 days\n")


@pytest.mark.parametrize("name", WRITERS)
def test_dates_held_as_text_are_read_alike_in_each_format(name, features):
    for spelling, options in [
        ("%d/%m/%Y", []),
        ("%Y-%m-%d %H:%M:%S UTC", []),
        ("%m/%d/%y", ["--date-format", "%m/%d/%y"]),
    ]:
        WRITERS[name](FRAME.assign(joined=FRAME["joined"].dt.strftime(spelling)))
        assert answer(name, *options) == features
    assert "--date-format" in answer(name)
