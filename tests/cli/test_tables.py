"""How `mindlayers predict` reads CSV files."""

import os
import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.cli.predicting import answer, in_a_new_folder, mirror, predict, read, saved  # noqa: F401

TABLE = [[1.5, -2, 1300], [0.25, 4, 6]]
MANY = 9000  # rows that fill more than two blocks


@pytest.mark.parametrize("columns", [3, "a,b,c"])
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,1300\n0.25,4,6",
        "\ufeffa,b,c\r\n1.5,-2,1300\r\n\r\n0.25,4,6\r\n",
        "Report,,\n,,\na,b,c\n1.5,-2,1300\n0.25,4,6\n,,\n,,\n",
        ",a,b,c\n0,1.5,-2,1300\n1,0.25,4,6\n,,,\n",
        "# a b c\n1.5 -2 1300\n# a b c\n0.25 4 6\n",
        "# my own data\n# Source: the survey\n1.5 -2 1300\n0.25 4 6\n",
        "Report 2024,,\nMade on,2024\n\na,b,c\n1.5,-2,1300\n0.25,4,6\n",
        "Sizes,,Costs\nA ,B,C\n1.5,-2,1300\n  \n0.25,4,6\n\x1a",
        "A title\n1.5|-2|1300\n0.25|4|6\n",
        "a;b;c\n1,5;-2;1.300\n0,25;4;6\n",
        "a\tb\tc\n1.5\t-2\t1300\n0.25\t4\t6\n".encode("utf-16"),
        "sep=;\n1,5;-2;1 300\n0,25;4;6\n",
        "1,5 -2 1300\n0,25 4 6\n",
        '"1.5","-2","1,300"\n"0.25","4","6"\n',
        '"1,5",-2,1300\n"0,25",4,6\n',
        ",0,1,2\n0,1.5,-2,1300\n1,0.25,4,6\n",
        "Unnamed: 0,a,b,c\n7,1.5,-2,1300\n3,0.25,4,6\n",
        '"","a","b","c"\n"Al",1.5,-2,1300\n"Bo",0.25,4,6\n',
        '"a" "b" "c"\n"Al B" 1.5 -2 1300\n"Bo" 0.25 4 6\n',
        "a\tb\tc\n1\t1.5\t-2\t1300\n2\t0.25\t4\t6\n",
        ",,,\n,a,b,c\n,1.5,-2,1300\n,0.25,4,6\n",
        "a, b, c,\r1.5, -2, 1300,\r.25, 4, 6\r",
        "a,b,c\r\r\n1.5,-2,1300,\r\r\n.25,4,6,\r\r\n",
        "# by numpy\n1.5e+00 -2e0  1.3e3\n# half way\n2.5e-01\t4 6\n# the end\n",
        "a\tb\tc\n1.5\t\N{MINUS SIGN}2\t1\N{NO-BREAK SPACE}300\n0.25\t4\t6\n",
    ],
)
def test_a_table_as_people_save_it(text, columns):
    assert read(text, columns) == TABLE


@pytest.mark.parametrize(
    "text",
    [
        "B,note,A\n2,call 5551234 now,1\n4,call 5551234 now,3\n",
        'b,note,a\n2,"two\nlines, and ""quotes""",1\n4,5" wide,3\n',
        "Year,2024\n\nb,a\n2,1\n4,3\n",
        "# b,a\n2,1\n4,3\n",
        "# b,a\n2 1\n4 3\n",
        "# b a\n# in metres\n2,1\n4,3\n",
        "#b;a\n2;1\n4;3\n",
        "#,b,a\n# 1,2,1\n#2,4,3\n",
        "   b  a\n0  2  1\n1  4  3\n",
        "b\ta\tplace\n2\t1\troom 12\n4\t3\troom 13\n",
        "n\tb\ta\n\t2\t1\n\t4\t3\n",
        "mark,b,a\nAverage,2,1\nAverage,4,3\n",
        "# b a\n2 1\n4 3\n",
        "# run 5\n# b, a\n2 1\n4 3\n",
        "# b a id\n2 1 7\n4 3 8\n",
        "b a\n2,1\n4,3\n",
        "b a note\n2,0 1,0 x\n4,0 3,0 y\n",
        "Week one\nday,b,a\nDay 1,2,1\nDay 2,4,3\n",
        "b,a,id\n2,1,x\n4,3,y\n,,\n",
    ],
)
def test_the_header_decides_which_column_is_which(text):
    assert read(text, "a,b") == [[1, 2], [3, 4]]


def test_names_may_be_numbers_or_start_with_a_hash_or_be_spelled_another_way():
    assert read("2022,2021\n1,2\n", "2021,2022") == [[2, 1]]
    assert read("# of cars,x\n1,2\n", "x,# of cars") == [[2, 1]]
    assert read("x,GRO\u0308SSE\n1,2\n", "größe") == [[2]]


@pytest.mark.parametrize(
    ("text", "columns", "message", "options", "expected"),
    [
        ("1.234;5\n", 2, "line 1.* fraction or thousands", "--decimal ,", [[1234, 5]]),
        ("1,234\t5\n", 2, "line 1.* fraction or thousands", "--decimal .", [[1234, 5]]),
        ("1,5\n2,25\n", 1, r"found \(2, 2\)", "--decimal ,", [[1.5], [2.25]]),
        ("0,1\n5,3\n", 2, "line 1 could name", "--header", [[5, 3]]),
        ("0,1\n5,3\n", "a,b", "line 1 could name", "--no-header", [[0, 1], [5, 3]]),
        ("0,1\n5,3\n", "a,b", "line 1 could name", "--header", [[5, 3]]),
        ("2021,2022\n15,3\n", 2, "line 1 could name", "--header", [[15, 3]]),
        (
            "1,2\n.5,.1\n.2,.3\n.4,.6\n",
            2,
            "line 1",
            "--header",
            [[0.5, 0.1], [0.2, 0.3], [0.4, 0.6]],
        ),
        ("5kg,6kg\n7,8\n1,2\n", 2, "line 1 could name", "--header", [[7, 8], [1, 2]]),
        ("1.5m\n1.7\n", 1, "line 1 could name", "--header", [[1.7]]),
        ("25%,75%\n1,2\n", 2, "line 1, column 1", "--header", [[1, 2]]),
        ("id,x\nab,1\n", 1, r"line 2, column 1 \('id'\).*'ab'", "--columns x", [[1]]),
        ("id,x\n7,1\n", 1, r"found \(1, 2\)", "--columns 2", [[1]]),
        ("1,2\n#N/A,3\n", 1, "line 2, column 1.*#N/A", "--columns 2", [[2], [3]]),
        ("1,,3\n4,,6\n", 2, "line 1, column 2.*nothing", "--columns 1,3", [[1, 3], [4, 6]]),
        ("x,y\n1,2\n", "a,b", "line 1.*lacks the columns", "--columns y,x", [[2, 1]]),
        ("a,1,2\nb,3,4\n", "a,b", "line 1, column 1", "--columns 2,3", [[1, 2], [3, 4]]),
        (
            "a,b\n1,5,2\n2,3\n",
            "a,b",
            "line 2: expected 2 cell",
            "--skip 2",
            [[2, 3]],
        ),
        ("a,b\nm,kg\n1,2\n", "a,b", "line 2, column 1", "--skip 2", [[1, 2]]),
        ("1,2\n# 3,4\n", 2, "line 2 may be a sample", "--skip 2", [[1, 2]]),
        ("1,2\n,\n3,4\n", 2, "line 2 could be a sample", "--skip empty", [[1, 2], [3, 4]]),
        ("x\n1\n\n3\n\n", 1, "line 3 could be a sample", "--skip empty", [[1], [3]]),
        ('x\n1\n""\n', 1, "line 3 could be a sample", "--skip empty", [[1]]),
        ("1:2\n", 2, "found none", "--delimiter :", [[1, 2]]),
        ("n,a\nx,1\ny,2\nTotal:,9\n", "a", "line 4 looks like a total", "--skip 4", [[1], [2]]),
        ("n,a\nx,1\nx Total,1\ny,2\n", "a", "line 3 looks like a total", "--skip 3", [[1], [2]]),
        ("n,a\nx,1\ny,2\nMean,1.5\n", "a", "line 4 looks like a total", "--skip 4", [[1], [2]]),
        ("n,a\nTotal,3\nx,1\ny,2\n", "a", "line 2 looks like a total", "--skip 2", [[1], [2]]),
        ("n,a\nAll,9\nx,1\ny,2\n", "a", "line 2 looks like a total", "--skip 2", [[1], [2]]),
        (",a\n0,1\n1,2\nmin,1\nmax,2\n", 1, "line 5 looks like", "--skip 4,5", [[1], [2]]),
        ("n,a\nx,1\nTotal (kg),1\n", "a", "line 3 looks like a total", "--no-totals", [[1], [1]]),
        ("1,5\n2,3\n4,1\n7,9\n", 2, "line 4 looks like", "--skip 4", [[1, 5], [2, 3], [4, 1]]),
        ("a,b\n1.0,2.0\n,\n,\n", 2, "line 3 .*pandas.*spreadsheets", "--skip empty", [[1, 2]]),
        ("3,2\n1.5,2.5\n", "1,2", "line 1 could name", "--no-header", [[3, 2], [1.5, 2.5]]),
        ("7,8\n1,2\n8,7\n3,4\n", "7,8", "line 3 repeats", "--skip 3", [[1, 2], [3, 4]]),
        (",0\n0,5\n,0\n0,6\n", 1, "line 3 repeats the header", "--skip 3", [[5], [6]]),
        ("# a,b\n1,2\n# b,a\n4,3\n", 2, "line 3 .* in another way", "--skip 3,4", [[1, 2]]),
        ("# a b\n1 2\n# b a\n4 3\n", "a,b", "line 3 .* in another way", "--skip 3,4", [[1, 2]]),
        ("# b [m] a [s]\n2 1\n", "a,b", "line 1.*lacks", "--columns 2,1 --skip 1", [[1, 2]]),
        ("é,b\n1,2\n".encode("cp1252"), "b,é", "line 1.*not UTF-8", "--encoding cp1252", [[2, 1]]),
    ],
)
def test_a_doubt_is_named_with_the_option_that_settles_it(
    text, columns, message, options, expected
):
    refusal = read(text, columns)
    assert re.search(f"x.csv: .*{message}", refusal) and options.split()[0] in refusal
    assert read(text, columns, *options.split()) == expected


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("Title\n\nx\n1\n2\n", 1, [[1], [2]]),
        ("id,x\n# 1,5\n# 2,6\n", "x", [[5], [6]]),
        ("# 2022,2021\n1,2\n", "2021,2022", [[2, 1]]),
        (" b a\n7 2 1\n3 4 3\n", "a,b", [[1, 2], [3, 4]]),
        ("x\n1,5\n2\n", 1, [[1.5], [2]]),
        (",x\n7,1\n3,2\n", 1, [[1], [2]]),
        ("Title\n1,5\n2,25\n", 2, [[1, 5], [2, 25]]),
        ("0,1\n2,3\n", 2, [[0, 1], [2, 3]]),
        ("0,0\n0,1\n1,0\n1,1\n", 2, [[0, 0], [0, 1], [1, 0], [1, 1]]),
        ("170,120\n165,133\n", 2, [[170, 120], [165, 133]]),
        ("1,2\n3.5,4.5\n", 2, [[1, 2], [3.5, 4.5]]),
        ("1.234,2\n", 2, [[1.234, 2]]),
        ("1 200\n3 400\n", 2, [[1, 200], [3, 400]]),
        ("1\n2\n4\n7\n", 1, [[1], [2], [4], [7]]),
        ("1,2,3,4\n5,6,7,8\n", 4, [[1, 2, 3, 4], [5, 6, 7, 8]]),
        ("1.234\t5,5\n", 2, [[1234, 5.5]]),
        ("400.0,410.0\n1,2\n", "410,400", [[2, 1]]),
        (",1,2\n0,5,6\n", 2, [[5, 6]]),
        ("n,a\nAl,1\nMax,5\nTotal Recall,2\nBo,3\n", "a", [[1], [5], [2], [3]]),
    ],
)
def test_ordinary_samples_raise_no_doubt(text, columns, expected):
    assert read(text, columns) == expected


def test_amounts_are_names_if_the_model_has_them():
    assert read("6kg,5kg\n7,8\n", "5kg,6kg") == [[8, 7]]
    saved(ml.Sequential([L.Columns.fit(np.array([[1.5, 2.5], [3.5, 5.5]]))]))
    Path("x.csv").write_text("5kg,6kg\n7,8\n")
    assert "line 1 could name" in answer("x.csv")


def test_the_header_option_takes_a_commented_header_rather_than_a_sample():
    assert read("# a,b\n1,2\n3,4\n", 2, "--header") == [[1, 2], [3, 4]]


def test_a_further_cell_is_not_taken_for_a_rows_name_where_all_cells_are_quoted():
    assert "line 2: expected 2 cell(s)" in read('"a";"b"\n"4";"7";"6"\n', "a,b")


def test_columns_does_not_mix_names_and_numbers_that_disagree():
    text = ",0,1,2\n0,5,6,7\n"
    assert read(text, 2, "--columns", "1,2") == [[6, 7]]
    assert "2 in --columns could be column 2" in read(text, 2, "--columns", "2,3")


@pytest.mark.parametrize("header", ["", "a,b,c\n", "Title\na,b,c\n"])
@pytest.mark.parametrize(
    "row", ["NA,NA,NA", "1,,NA", "1%,2%,3%", "#N/A,#DIV/0!,", "$1,$2,$3", "-,-,-", "<5,,", "1,x,y"]
)
def test_a_flawed_first_sample_is_never_dropped(header, row):
    line = header.count("\n") + 1
    assert f"line {line}, column" in read(f"{header}{row}\n1,2,3\n4,5,6\n", 3)


@pytest.mark.parametrize("rows_above", [1, MANY])
@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        ("x,1.5,2", "x,1,234.5,2", "expected 3 cell"),
        ("x,1.5,2", "1.5,2", "expected 3 cell"),
        ("x,1.5,2", "x;1.5;2", "expected 3 cell"),
        ("x,1.5,2", "n,b,a", "expected a number"),
        ("x,1.5,2", "x,1_0,2", "expected a number"),
        ("x,1.5,2", 'x,"1"5,2', "a quote is not closed"),
        ("x,1.5,2", '"x,1,2', "a quote is not closed"),
        ("x,1.5,2", '"x,1,2\ny",3,4', "a quote opens a cell"),
        ("x,1.5,2", ",,", "could be a sample"),
        ("x,1,2", 'x,"1,234",2', "fraction or thousands"),
        ("x;1;2", "x;1.234;2", "fraction or thousands"),
        ("x;1,5;2", "x;2.5;2", "another decimal mark"),
        ("x;1.5;2", "x;2,5;2", "another decimal mark"),
        ("x,1.5,2", "\udcff,1,2", "the text is not UTF-8"),
    ],
)
def test_a_line_that_breaks_the_pattern_is_named_wherever_it_is(usual, odd, message, rows_above):
    lines = [usual[1].join("nab"), "", *[usual] * rows_above, odd, usual, usual]
    refusal = read("\r\n".join(lines).encode(errors="surrogateescape"), "a,b")
    assert re.search(f"line {rows_above + 3}[ :,].*{message}", refusal)


@pytest.mark.parametrize(("last", "value"), [("2,5", 2.5), ("2.5", 2.5), ("1e30", 1e30)])
def test_fractions_may_follow_many_whole_numbers(last, value):
    assert read("1;2\n" * MANY + f"{last};3\n", 2) == [[1, 2]] * MANY + [[value, 3]]


def test_whole_numbers_stay_exact_and_can_be_indices():
    Path("x.csv").write_text(f"{2**53 + 1},2\n")
    saved(L.Identity())
    assert answer("x.csv") == [[2**53 + 1, 2]]
    Path("x.csv").write_text("2,1\n")
    saved(L.Embedding(3, 1, weight=[[0.0], [10.0], [20.0]]))
    assert answer("x.csv") == [[[20], [10]]]


def test_a_late_value_in_a_column_that_was_empty_is_not_ignored():
    assert f"line {MANY + 1}: expected 2" in read("1,2,\n" * MANY + "1,2,3\n", 2)


def test_a_late_decimal_comma_does_not_turn_earlier_fractions_into_thousands():
    assert "another decimal mark" in read("1.234\t2\n" * MANY + "2,5\t2\n", 2)


@pytest.mark.parametrize("text", ["a;b\n1;2\n3,4\n", "1;2\n3,4\n", "n,a\nx,1\n# 4,7,2\n"])
def test_a_sample_of_another_form_is_no_title_or_comment(text):
    assert "correct the line" in read(text, 2, "--columns", "2,2")


@pytest.mark.parametrize(
    "header", ["1x1,1x2", "400nm,410nm", "3d_x,3d_y", "1st,2nd", "2020-01,2020-02"]
)
def test_names_may_begin_with_a_digit(header):
    assert read(f"{header}\n1,2\n", 2) == [[1, 2]]


@pytest.mark.parametrize(
    ("names", "scale"),
    [
        (range(1, 65), 256),
        ([1, 2, 3, 4], 256),
        ([0, 2, 3, 5, 8, 9, 11], 17),
        ([400.5, 401.5, 402.5], 1.0),
        ([2, 0, 5], 1.0),
        ([2024, 2021], 50),
        ([False, True], 2),
    ],
)
def test_a_header_of_numbers_is_asked_about_and_the_table_without_it_is_not(names, scale):
    values = np.random.default_rng(2).random((30, len(names))) * scale
    frame = pd.DataFrame(values.astype(type(scale)), columns=names)
    text, rows = frame.to_csv(index=False), frame.to_numpy().tolist()
    assert "line 1 could name the columns" in read(text, len(names))
    assert read(text, len(names), "--header") == rows
    assert read(text.partition("\n")[2], len(names)) == rows


def test_skipped_lines_belong_to_one_file():
    Path("y.csv").write_text("a\n4\n5\n")
    assert "--skip x.csv:2" in read("a\nkg\n1\n", 1, "y.csv", "--skip", "2")
    assert answer("x.csv", "y.csv", "--skip", "./x.csv:2") == [[1], [4], [5]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.csv", "--skip 1,9", "--skip 9 names no line, as the file has 2"),
        ("x.csv", "--skip y.csv:1", "y.csv is not one of the CSV files"),
        ("x.csv", "--scores logits", "add --top"),
        ("x.json", "--skip 1", "--skip is for CSV files"),
        ("x.json", "--no-header", "--header is for CSV files"),
    ],
)
def test_an_option_that_matches_nothing_is_refused(name, options, message):
    text = "1,2\n3,4\n" if name == "x.csv" else "[[1, 2]]"
    assert message in read(text, 2, *options.split(), name=name)


def test_a_total_is_noticed_below_many_rows():
    text = "n,a\n" + "x,2\n" * MANY + f"Subtotal,{2 * MANY}\nx,2\n"
    assert f"line {MANY + 2} looks like a total" in read(text, "a")


@pytest.mark.parametrize("seed", range(40))
def test_what_pandas_and_polars_write_is_read_back(seed, monkeypatch):
    monkeypatch.setattr("mindlayers._cli.tables.BLOCK", 20)  # so quoted cells cross blocks
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    rows = draw.choice([1, 2, 30, 300])
    notes = ["", "plain", "a, b; c", 'say "1"', "two\nlines", "# 5", "12 345 678", "1.5", "é|ü\t"]
    frame = pd.DataFrame(
        {
            "size": numbers.normal(size=rows) * 10.0 ** numbers.integers(-6, 6, rows),
            "Count of": numbers.integers(-2000, 2000, rows),
            "flag": numbers.random(rows) < 0.5,
            "note": draw.choices(notes, k=rows),
        }
    ).sample(frac=1, random_state=seed)
    frame = frame[draw.sample(list(frame), 4)]
    delimiter = draw.choice(",;\t|")
    if seed % 4:
        mark, quoting = draw.choice(".,"), draw.choice([0, 1])
        text = frame.to_csv(sep=delimiter, decimal=mark, quoting=quoting, index=seed % 2 == 0)
    else:
        text = pl.DataFrame(frame.to_dict("list")).write_csv(separator=delimiter)
    expected = frame[["flag", "size", "Count of"]].to_numpy(float)
    assert read(text, "flag,size,count of") == expected.tolist()


def test_no_mixture_of_characters_ends_in_a_traceback():
    saved(mirror(2))
    draw, pieces = random.Random(0), [*',,,;\t "#.\n\n\n\n0112a-', "# ", "\0", "sep="]
    refused = set()
    for _ in range(300):
        Path("x.csv").write_text("".join(draw.choices(pieces, k=draw.randrange(16))))
        options = draw.choice([[], [], ["--header"], ["--columns", "2,1"], ["--decimal", ","]])
        refused.add(isinstance(answer("x.csv", *options), str))
    assert refused == {True, False}


@pytest.mark.parametrize("target", ["y.npy", "y.npz", "y.json"])
def test_memory_does_not_grow_with_the_rows(target, monkeypatch):
    monkeypatch.setattr("mindlayers._cli.spool.BLOCK", 1000)
    monkeypatch.setattr("mindlayers._cli.spool._IN_MEMORY", 1000)
    saved(mirror(4))
    peaks = []
    for rows in 10, 12_000, 48_000:
        Path("x.csv").write_text("0.5,1.5,2.5,3.5\n" * rows)
        tracemalloc.start()
        assert predict("x.csv", "-o", target) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 36_000 * 4 * 8 / 4  # a quarter of the further rows as an array


def test_a_late_error_leaves_the_earlier_result_and_nothing_else():
    saved(ml.Sequential([L.Embedding(3, 1)]))
    Path("y.csv").write_text("1.0\n")
    for last in "x", "7":  # the reader refuses one, and the model the other
        Path("x.csv").write_text("1\n" * MANY + last)
        assert predict("x.csv", "-o", "y.csv") == 2 and Path("y.csv").read_text() == "1.0\n"
    assert sorted(os.listdir()) == ["model.json", "x.csv", "y.csv"]
