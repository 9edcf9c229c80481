"""`mindlayers predict` on gzipped files and on folders of Parquet files."""

import gzip
import io
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from tests.cli.predicting import answer, in_a_new_folder, mirror, read, saved  # noqa: F401

ROWS = np.arange(24.0).reshape(12, 2) ** 2


def test_a_gzipped_file_is_read_as_its_content():
    np.save(array := io.BytesIO(), [[1.0, 2.0]])
    for name, content in (
        ("x.csv.gz", b"b,a\n2,1\n"),
        ("X.TSV.GZ", "a\tb\n1\t2\n".encode("utf-16")),
        ("x.jsonl.gz", b'{"b": 2, "a": 1}\n'),
        ("x.npy.gz", array.getvalue()),
        ("x.csv", b"a,b\n1,2\n"),
    ):
        assert read(gzip.compress(content), "a,b", name=name) == [[1, 2]]
    joined = gzip.compress(b"a,b\n1,2\n") + gzip.compress(b"3,5\n")
    assert read(joined, "a,b", name="x.csv.gz") == [[1, 2], [3, 5]]


def test_a_damaged_gzipped_file_gives_no_answers():
    whole = gzip.compress(b"a,b\n" + b"1,2\n3,5\n" * 20_000)
    for content in whole[:-1], whole[:99], whole[:-8] + bytes(8), whole + b"more":
        assert "x.csv.gz: the gzip data is cut short" in read(content, "a,b", name="x.csv.gz")


@pytest.fixture
def table():
    frame = pytest.importorskip("pandas").DataFrame(ROWS, columns=["a", "b"])
    Path("table").mkdir()
    for row in range(13):  # the last part is empty
        frame[row : row + 1][["b", "a"] if row % 2 else ["a", "b"]].to_parquet(
            f"table/part.{row}.parquet"
        )
    Path("table/_SUCCESS").touch()
    Path("table/.part.0.parquet.crc").write_bytes(b"crc")
    saved(mirror("a,b"))
    return frame


def test_numbers_that_parquet_holds_as_text_are_read_and_the_bad_one_is_named():
    pd = pytest.importorskip("pandas")
    saved(mirror("a,b"))
    columns = {"a": ["1.5", " 31"], "b": [Decimal("0.25"), Decimal("2")]}
    pd.DataFrame(columns).to_parquet("x.parquet")
    assert answer("x.parquet") == [[1.5, 0.25], [31, 2]]
    for bad in "1,300", "(3.5)", None:
        pd.DataFrame(columns | {"a": ["1.5", bad]}).to_parquet("x.parquet")
        assert "row 2, column 'a': expected a number" in answer("x.parquet")


def test_a_folder_of_parquet_files_is_one_table(table):
    assert answer("table") == ROWS.tolist()
    assert [row["a"] for row in answer("table", "--keep", "a")] == ROWS[:, 0].tolist()
    saved(mirror(2))
    assert answer("table") == ROWS.tolist()


def test_a_folder_that_is_no_plain_table_is_refused(table):
    table[["a"]].to_parquet("table/part.5.parquet")
    assert "part.5.parquet: expected the column 'b'" in answer("table")
    Path("table/notes.txt").touch()
    assert "found 'notes.txt'" in answer("table")
    table.assign(city="Oslo").to_parquet("parted", partition_cols=["city"])
    assert "'city=Oslo'" in answer("parted") and "picture" not in answer("parted")
    Path("empty").mkdir()
    assert "pictures or of Parquet files" in answer("empty")
