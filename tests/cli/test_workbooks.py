"""`predict` reads what a sheet shows, and refuses the cells that have no value to read."""

import io
import struct
import zipfile
from pathlib import Path

import openpyxl
import pytest
import xlwt

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.sheet_xml import read_details
from tests.cli.predicting import answer, in_a_new_folder, mirror, saved  # noqa: F401

HEADER = ["id", "n", "zip", "note"]
FIRST, SECOND = [-1, 1, 0], [1, 0, 1]  # the features of the two rows that the model is fitted on


@pytest.fixture(autouse=True)
def model(in_a_new_folder):  # noqa: F811
    saved(ml.Sequential([L.Columns.fit({"n": [1, 3], "zip": ["007", "7"]})]))


def write(*rows, merged=(), formats=None, edit=("", "")):
    """Save x.xlsx. `edit` replaces a piece of the XML, for what openpyxl cannot write."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for cell, code in (formats or {}).items():
        book.active[cell].number_format = code
    book.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as old, zipfile.ZipFile("x.xlsx", "w") as new:
        parts = {name: old.read(name).decode().replace("<v />", "<v/>") for name in old.namelist()}
        parts = {name: text.replace("<v></v>", "<v/>") for name, text in parts.items()}
        assert edit[0] in "".join(parts.values())
        for name, text in parts.items():
            new.writestr(name, text.replace(*edit))
    return "x.xlsx"


@pytest.mark.parametrize(("value", "cause"), [("#DIV/0!",) * 2, ("#N/A",) * 2, ("=1+1", "formula")])
def test_a_cell_without_a_value_is_refused_only_where_it_is_read(value, cause):
    for column, cell in enumerate(["A3 ('id')", "B3 ('n')", "C3 ('zip')"]):
        row = [2, 3, "7"]
        row[column] = value
        message = answer(write(HEADER, [1, 1, "007"], row), "--keep", "id")
        assert f"cell {cell}" in message and cause in message
        assert answer("x.xlsx", "--skip", "3") == [FIRST]
    assert "cell B3" in answer(write(HEADER, [1, 1, "007"], [None, value]))
    assert answer(write([value], HEADER, [value, 1, "007", value], [None] * 3 + [value])) == [FIRST]

    saved(mirror(2))
    assert "cell B1" in answer(write([1.5, value], [2.5, 3]))
    assert "cell A1" in answer(write([value, value], [2.5, 3]))
    assert "cell B2" in answer(write(["a", "b"], [1.5, value], [2.5, value]))


def test_an_error_is_no_text():
    saved(ml.Sequential([L.Tokenizer.fit(["some words"])]))
    assert "cell A3" in answer(write(["text"], ["some"], ["#REF!"]))


def test_a_formula_counts_as_its_saved_value_but_not_as_a_placeholder():
    rows = HEADER, [1, "=1+2", "7"]
    assert answer(write(*rows, edit=("<v/>", "<v>3</v>"))) == [SECOND]
    empty_text = "><f>1+2</f><v/>", ' t="str"><f>1+2</f><v/>'
    assert answer(write(*rows, edit=empty_text)) == [[0, 0, 1]]
    assert "no saved value" in answer(write(*rows, edit=("<v/>", "<v>0</v>")))


def test_a_formula_that_nothing_calculated_is_refused_in_the_old_format_too():
    book = xlwt.Workbook()
    book.add_sheet("notes").write(0, 0, "n")
    sheet = book.add_sheet("rows")
    for r, row in enumerate([HEADER, [1, 1, "007"], [2, xlwt.Formula("1+2"), "7"]]):
        for c, value in enumerate(row):
            sheet.write(r, c, value)
    book.save("x.xls")
    assert "cell B3 ('n'): its formula has no saved value" in answer("x.xls")
    assert answer("x.xls", "--skip", "3") == [FIRST]
    content, empty_text = Path("x.xls").read_bytes(), b"\x03" + bytes(5) + b"\xff\xff"
    Path("x.xls").write_bytes(content.replace(empty_text, struct.pack("<d", 0)))
    assert "no saved value" in answer("x.xls")
    Path("x.xls").write_bytes(content.replace(empty_text, struct.pack("<d", 3)))
    assert answer("x.xls") == [FIRST, SECOND]


def test_merged_cells_are_no_gaps():
    rows = ["Title"], HEADER, [1, 1, "007"], [2, 1], [3, 3, "7"]
    assert answer(write(*rows, merged=["A1:D1", "C3:C4"])) == [FIRST, FIRST, SECOND]
    assert "cell C4 ('zip'): it is merged" in answer(write(*rows, merged=["B4:C4"]))


def test_zeros_that_a_format_shows_are_kept():
    write(HEADER, [42, 1, 7], [43, 3, 7], formats={"A2": "00000", "B2": "00", "C2": "000"})
    rows = [list(row.values()) for row in answer("x.xlsx", "--keep", "id")]
    assert rows == [["00042", *FIRST], ["43", *SECOND]]


def test_a_text_with_a_comma_does_not_make_thousands_of_a_fraction():
    saved(mirror("a"))
    assert "--decimal" in answer(write(["a"], ["1,5"], [1.234]))
    assert answer("x.xlsx", "--decimal", ",") == [[1.5], [1.234]]


def test_a_zipped_part_of_a_binary_workbook_is_not_taken_for_the_workbook():
    zipped = Path(write(HEADER, [1, "=1+1"])).read_bytes()
    assert read_details(io.BytesIO(zipped), "Sheet").unsaved == [(1, 1)]
    assert read_details(io.BytesIO(b"\xd0\xcf\x11\xe0" + zipped), "Sheet").unsaved == []


def cell(shown="", attributes='office:value-type="string"'):
    return (
        f"<table:table-cell {attributes}>{shown and f'<text:p>{shown}</text:p>'}</table:table-cell>"
    )


def number(shown, more=""):
    return cell(shown, f'office:value-type="float" office:value="{int(shown)}" {more}')


def write_ods(*rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = "".join(
        f"<table:table-row>{row}</table:table-row>" for row in [cell("n") + cell("zip"), *rows]
    )
    with zipfile.ZipFile("x.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="s">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return "x.ods"


def test_an_open_document_is_read_in_the_same_way():
    merged = number("1") + number("007", 'table:number-rows-spanned="2"')
    covered = number("1") + "<table:covered-table-cell/>"
    assert answer(write_ods(merged, covered, number("3") + number("7"))) == [FIRST, FIRST, SECOND]
    formula = 'table:formula="of:=1/0"'
    error = cell("#DIV/0!", formula + ' office:value-type="string" office:string-value=""')
    assert "cell B2 ('zip'): it holds the error" in answer(write_ods(number("1") + error))
    assert "cell A2 ('n'): its formula" in answer(write_ods(cell("", formula) + number("7")))
