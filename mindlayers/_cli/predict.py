"""`mindlayers predict`: run a model on files, a batch at a time."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import mindlayers as ml
from mindlayers._cli import results
from mindlayers._cli._output import say
from mindlayers._cli._paths import check_output, is_same_file
from mindlayers._cli.answers import TEXT_SUFFIXES, Answers
from mindlayers._cli.batches import Batches
from mindlayers._cli.choice import Kept, TableOptions
from mindlayers._cli.classes import Ranking
from mindlayers._cli.containers import inputs_at
from mindlayers._cli.doubts import counts
from mindlayers._cli.pictures import Pictures
from mindlayers._cli.samples import Inputs
from mindlayers._layer.labels import classes_of, meaning_of, plain_names
from mindlayers._layer.scores import KINDS, kind_of_scores, scores_among
from mindlayers._persistence.loading import build_model
from mindlayers.serialization.reader import Document, read_document

EXAMPLE = "mindlayers predict model.json customers.csv --keep id -o answers.csv"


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


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> int:
    paths = [file for path in arguments.inputs for file in inputs_at(path)]
    if arguments.output is not None:
        _check_output(arguments.output, [arguments.model, *paths])
    if arguments.keep and arguments.output is not None and not _can_hold_text(arguments.output):
        raise ml.SettingError(
            f"{arguments.output} can hold only numbers; with --keep, write a .csv or .json file"
        )
    if arguments.numbers and arguments.top:
        raise ml.SettingError("--numbers and --top cannot be used together; leave one of them out")
    options = {path: _table_options(arguments, path) for path in paths}
    model = read_document(arguments.model, True, _whole_model)
    inputs = Inputs(model, options, arguments.columns, arguments.shape, Kept(arguments.keep))
    inputs.read(paths)
    pictures = paths if inputs.args and isinstance(inputs.args[0], Pictures) else None
    prints = arguments.output is None or arguments.top or arguments.json
    _check_options_apply(arguments, inputs)
    batches = Batches(model, inputs, arguments.batch_size)
    outputs = _predict(batches, arguments, inputs.has_table)

    ranking = _ranking(model, batches, outputs, inputs, arguments, pictures, prints)
    is_named = ranking is not None and ranking.has_names and not pictures
    if arguments.scores and ranking is None:
        raise ml.SettingError("--scores has an effect only when classes are printed; add --top")
    answers = Answers(outputs, inputs.kept, ranking, arguments.top)
    writes_answers = (is_named or arguments.keep) and _can_hold_text(arguments.output)
    if writes_answers:
        answers.write(arguments.output, arguments.overwrite)
    elif arguments.output is not None:
        _check_numbers_fit(outputs, arguments)
        results.write(outputs, arguments.output)
    if arguments.keep or (is_named and not arguments.top):
        if prints:
            answers.show(arguments.json)
        return 0
    if ranking is not None:
        (ranking.show_json if arguments.json else ranking.show)(arguments.top or 5)
        return 0
    if pictures and any(map(os.path.isdir, arguments.inputs)):
        # The results hold only numbers, and the user did not choose the order of the pictures.
        with redirect_stdout(sys.stderr if prints else sys.stdout):
            for row, path in enumerate(paths, 1):
                say(f"{row} {path}")
    if prints:
        results.show(outputs, arguments.json)
    return 0


def _ranking(
    model: ml.Layer,
    batches: Batches,
    outputs: results.Outputs,
    inputs: Inputs,
    arguments: argparse.Namespace,
    pictures: list[str] | None,
    prints: bool,
) -> Ranking | None:
    """The classes of each sample, unless the command gives only the model's numbers."""
    names, scores = plain_names(classes_of(model)), scores_among(outputs)
    # scikit-learn's converter gives each sample's label, and then the scores.
    has_labels = scores is not None and len(outputs) == 2 and "logits" not in outputs
    if has_labels and not (names and next(iter(outputs.values())).shape == scores.shape[:1]):
        scores = None
    count = 0 if scores is None or arguments.numbers else _count_classes(scores, inputs)
    if arguments.top and not count:
        shapes = [y.shape for y in outputs.values()]
        raise ml.SettingError(
            f"--top needs one output of shape (samples, classes), but the model's outputs have the "
            f"shapes {shapes}; leave it out to get the numbers"
        )
    if not count or not (prints or _can_hold_text(arguments.output)):
        return None
    has_names = isinstance(names, list) and len(names) == max(count, 2)
    # The names 0, 1, 2... add nothing to the scores of a model that takes plain numbers.
    names_help = has_names and (inputs.is_raw or has_labels or not counts([*map(str, names)]))
    if not arguments.top and not (prints and count > 1 if pictures else names_help):
        return None
    kind = arguments.scores or kind_of_scores(model, batches.trace)
    if kind is None and count == 1 and not arguments.top:
        return None
    is_multilabel = kind == "multilabel-logits" or bool(names and meaning_of(model).is_multilabel)
    return Ranking(scores, kind, names, pictures, is_multilabel)


def _can_hold_text(path: str | None) -> bool:
    return path is not None and Path(path).suffix.lower() in TEXT_SUFFIXES


def _whole_model(document: Document) -> ml.Layer:
    """Build the model. Unlike `load`, also check a checkpoint's run and any stored examples."""
    if "extras" in document.content or "examples" in document.content:
        document.check_whole()
    model = build_model(document)["model"]
    if not isinstance(model, ml.Layer):
        raise ml.FormatError("expected a model, but this file holds only a saved Tensor")
    return model


def _table_options(arguments: argparse.Namespace, path: str) -> TableOptions:
    skipped = set()
    for file, line in arguments.skip:
        if not file and line != "empty" and len(arguments.inputs) > 1:
            raise ml.SettingError(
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


def _check_options_apply(arguments: argparse.Namespace, inputs: Inputs) -> None:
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
                raise ml.SettingError(
                    f"{option} is for {purpose}, and none of the inputs is of that kind; leave it "
                    "out"
                )
    for file, line in arguments.skip:
        if file and not any(file == path or is_same_file(file, path) for path in tables):
            raise ml.SettingError(
                f"--skip {file}:{line}: {file} is not one of the CSV files or workbooks in INPUT"
            )


def _check_output(path: str, read: list[str]) -> None:
    check_output(path, read)
    if Path(path).suffix.lower() not in results.SUFFIXES:
        raise ml.SettingError(f"{path}: expected a name that ends in {', '.join(results.SUFFIXES)}")


def _predict(batches: Batches, arguments: argparse.Namespace, has_table: bool) -> results.Outputs:
    """Run all batches. If OUT cannot hold the outputs, refuse as soon as the first has run."""
    try:
        calls = batches.run()
        first = next(calls)
        if not first:
            raise ml.FormatError(
                f"{arguments.model}: the model returns no array, so there is nothing to show"
            )
        if arguments.output is not None and not _can_hold_text(arguments.output):
            _check_numbers_fit(first, arguments)
        return batches.join(first, calls)
    except ml.InputError as error:
        files = arguments.inputs[0] + ", ..." * (len(arguments.inputs) > 1)
        hint = "; --columns, --delimiter and --decimal change how a table is read" * has_table
        raise ml.InputError(f"{files}: {error}{hint}") from None


def _check_numbers_fit(outputs: results.Outputs, arguments: argparse.Namespace) -> None:
    results.check_fit(outputs, arguments.output)
    if not arguments.overwrite:
        results.check_earlier_result(outputs, arguments.output)


def _count_classes(scores: Any, inputs: Inputs) -> int:
    """How many scores each sample has, or 0 unless there is a row for each sample."""
    first = next(iter([*inputs.args, *inputs.named.values()]), None)
    has_rows = first is not None and len(first.shape) > 1 and first.shape[:1] == scores.shape[:1]
    if scores.dtype.kind != "f" or (isinstance(first, Pictures) and not has_rows):
        return 0
    return int(scores.shape[1]) if scores.ndim == 2 else int(scores.ndim == 1 and has_rows)
