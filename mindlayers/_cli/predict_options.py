"""The options of `mindlayers predict`: how each is parsed, and which inputs it applies to."""

import argparse

from mindlayers._cli._paths import is_same_file
from mindlayers._cli.choice import TableOptions
from mindlayers._cli.samples import Inputs
from mindlayers._errors import SettingError
from mindlayers._layer.scores import KINDS


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, found {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(character) != 1 or character in '"\r\n':
        raise argparse.ArgumentTypeError(f"expected a character, 'tab' or 'space', found {text!r}")
    return character


def _encoding(text: str) -> str:
    try:
        same_as_utf8 = "é".encode(text, "replace") == "é".encode()
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(
            f"expected an encoding such as cp1252 or utf-16, found {text!r}"
        ) from None
    return "utf-8-sig" if same_as_utf8 else text


def _lines(text: str) -> list[tuple[str, int | str]]:
    """Parse `--skip` into pairs of a file's name, which may be "", and a line."""
    file, _, words = text.rpartition(":")
    return [(file, word if word == "empty" else _positive(word)) for word in words.split(",")]


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file")
    add(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="CSV, Parquet, Excel, JSON, .npy, .npz, lines of text, pictures or a folder of them",
    )
    add("-o", "--output", metavar="OUT", help="write .npy, .npz, .json or .csv instead of printing")
    add(
        "--overwrite",
        action="store_true",
        help="replace OUT even if it does not look like an earlier result",
    )
    add("--json", action="store_true", help="print JSON")
    add(
        "--keep",
        type=_names,
        action="extend",
        default=[],
        metavar="COLUMNS",
        help="columns to copy beside each answer, such as id",
    )
    add("--numbers", action="store_true", help="give the model's numbers, and not class names")
    add("--top", type=_positive, metavar="N", help="print the N likeliest classes of each sample")
    add(
        "--scores",
        choices=KINDS,
        help="the kind of scores that the model gives, if its last layers do not show it",
    )
    add(
        "--batch-size",
        type=_positive,
        default=256,
        metavar="N",
        help="how many samples run at a time (default: 256)",
    )
    add(
        "--shape",
        type=lambda text: tuple(map(_positive, text.split(","))),
        help="the shape of one sample, such as 1,8,8, if the model does not declare it",
    )
    add(
        "--columns",
        type=_names,
        help="the columns of a table to use, by name or number, such as 2,3,age",
    )
    add = parser.add_argument_group("options for an ambiguous CSV file or workbook").add_argument
    add("--delimiter", type=_delimiter, help="the character between cells, 'tab' or 'space'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add(
        "--encoding",
        type=_encoding,
        help="the encoding of a CSV file that is not Unicode, such as cp1252",
    )
    add(
        "--skip",
        type=_lines,
        action="extend",
        default=[],
        metavar="LINES",
        help="lines that are not samples, such as 2,40 or a.csv:2, or 'empty' for empty rows",
    )
    add(
        "--no-totals",
        action="store_true",
        default=None,
        help="treat rows that look like totals as samples",
    )
    add("--empty-samples", action="store_true", default=None, help="treat empty rows as samples")
    add("--date-format", metavar="FORMAT", help="how dates are spelt, such as %%d/%%m/%%Y")
    add("--sheet", help="the name or the number of a workbook's sheet")


def table_options(arguments: argparse.Namespace, path: str) -> TableOptions:
    skipped = set()
    for file, line in arguments.skip:
        if not file and line != "empty" and len(arguments.inputs) > 1:
            raise SettingError(
                f"--skip {line} could mean a line of any input; name it, as in --skip {path}:{line}"
            )
        if file in ("", path) or is_same_file(file, path):
            skipped.add(line)
    return TableOptions(
        delimiter=arguments.delimiter,
        decimal=arguments.decimal,
        header=arguments.header,
        encoding=arguments.encoding,
        skip=frozenset(skipped - {"empty"}),
        skip_empty="empty" in skipped,
        empty_samples=bool(arguments.empty_samples),
        find_totals=not arguments.no_totals,
        date_format=arguments.date_format,
        sheet=arguments.sheet,
    )


def check_options_apply(arguments: argparse.Namespace, inputs: Inputs) -> None:
    tables = inputs.csv_files | inputs.workbooks
    for names, applies, purpose in [
        (["delimiter", "encoding"], inputs.csv_files, "CSV files"),
        (["decimal", "header", "skip", "no_totals"], tables, "CSV files and workbooks"),
        (["sheet"], inputs.workbooks, "workbooks"),
        (["date_format"], inputs.is_raw, "tables that go to a Columns layer"),
        (
            ["empty_samples"],
            tables and inputs.is_raw,
            "CSV files and workbooks that go to a Columns layer",
        ),
    ]:
        for name in names:
            if not applies and getattr(arguments, name) not in (None, []):
                option = "--" + name.replace("_", "-")
                raise SettingError(
                    f"{option} is for {purpose}, and none of the inputs is of that kind; leave it "
                    "out"
                )
    for file, line in arguments.skip:
        if file and not any(file == path or is_same_file(file, path) for path in tables):
            raise SettingError(
                f"--skip {file}:{line}: {file} is not one of the CSV files or workbooks in INPUT"
            )
