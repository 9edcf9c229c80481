"""`mindlayers predict`: run a model on files, a batch at a time."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mindlayers as ml
from mindlayers._cli import results
from mindlayers._cli._paths import check_output
from mindlayers._cli.samples import Pictures, entry_of, read_inputs
from mindlayers._cli.tables import TableOptions
from mindlayers._core.structure import map_leaves, named_leaves
from mindlayers._core.tracing import trace
from mindlayers._inference.batching import split_axes, with_batch

EXAMPLE = "mindlayers predict model.json samples.csv -o scores.npy"


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, found {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    if text not in ("tab", "\\t") and (len(text) != 1 or text in '"\r\n'):
        raise argparse.ArgumentTypeError(f"expected one character or 'tab', found {text!r}")
    return text if len(text) == 1 else "\t"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model file")
    add(
        "inputs", metavar="INPUT", nargs="+", help=".npy, .npz, JSON, CSV, pictures or their folder"
    )
    add("-o", "--output", metavar="OUT", help="write .npy, .npz, .json or .csv instead of printing")
    add("--json", action="store_true", help="print JSON")
    add("--top", type=_positive, metavar="N", help="print the N likeliest classes of each sample")
    add("--batch-size", type=_positive, default=256, metavar="N", help="samples at a time (256)")
    add(
        "--shape",
        type=lambda text: tuple(map(_positive, text.split(","))),
        help="the shape of one sample, such as 1,8,8, where the model does not tell it",
    )
    add = parser.add_argument_group("where a CSV file is ambiguous").add_argument
    add("--delimiter", type=_delimiter, help="the character between cells, or 'tab'")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add(
        "--columns",
        type=lambda text: tuple(name.strip() for name in text.split(",")),
        help="names or numbers, such as 2,3,age",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None:
        _check_output(arguments.output, [arguments.model, *arguments.inputs])
    model = ml.load(arguments.model)
    table = TableOptions(
        arguments.delimiter, arguments.decimal, arguments.header, arguments.columns, _columns(model)
    )
    args, named = read_inputs(model, arguments.inputs, table, arguments.shape)
    try:
        outputs = _in_batches(model, args, named, arguments.batch_size)
    except ml.InputError as error:
        files = arguments.inputs[0] + ", ..." * (len(arguments.inputs) > 1)
        raise ml.InputError(f"{files}: {error}") from None
    if not outputs:
        raise ml.FormatError(f"{arguments.model}: expected a model that gives arrays, found none")
    if arguments.top and not _classifies(outputs):
        shapes = [y.shape for y in outputs.values()]
        raise ml.SettingError(f"--top needs one output of shape (samples, classes), found {shapes}")
    if arguments.output is not None:
        results.write(outputs, arguments.output)
    if arguments.output is None or arguments.top or arguments.json:
        _print(model, outputs, args[0] if args else None, arguments)
    return 0


def _columns(model: ml.Layer) -> tuple[str, ...] | None:
    names = model.metadata.get("columns")
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(names) if names and listed else None


def _check_output(path: str, read: list[str]) -> None:
    check_output(path, read)
    if Path(path).suffix.lower() not in results.SUFFIXES:
        raise ml.SettingError(f"{path}: expected a name that ends in {', '.join(results.SUFFIXES)}")


def _in_batches(
    model: ml.Layer, args: list[Any], named: dict[str, Any], size: int
) -> results.Outputs:
    from tqdm import tqdm

    arrays = [*args, *named.values()]
    count = arrays[0].shape[0] if arrays and arrays[0].shape else 0
    axes: list[int] | None = None
    if all(x.shape[:1] == (count,) for x in arrays):
        if (fixed := _fixed_batch(model)) and count % fixed == 0:
            size, axes = fixed, []
        elif count > size:
            inputs = map_leaves(lambda x: ml.Input(x.shape, x.dtype), (tuple(args), named))
            axes = split_axes(lambda rows: trace(model, *with_batch(inputs, rows)), count, size)
    # Samples that may affect one another have to run together.
    parts = (
        [slice(i, i + size) for i in range(0, count, size)]
        if axes is not None and count
        else [slice(None)]
    )
    pieces = []
    with tqdm(total=count, unit=" samples", disable=not sys.stderr.isatty(), leave=False) as bar:
        for part in parts:
            rows, named_rows = map_leaves(partial(_rows, part), (args, named))
            found = named_leaves(model.predict(*rows, **named_rows))
            pieces.append({key or "output": y for key, y in found if isinstance(y, np.ndarray)})
            bar.update(len(range(count)[part]))
    if len(pieces) == 1:
        return pieces[0]
    return {
        name: np.concatenate(
            [np.atleast_1d(piece[name]) for piece in pieces], axes[i] if axes else 0
        )
        for i, name in enumerate(pieces[0])
    }


def _rows(part: slice, x: Any) -> Any:
    return x[part] if x.shape else x


def _fixed_batch(model: ml.Layer) -> int | None:
    """The batch size of a graph that takes only one, as exported models often do."""
    entry = entry_of(model)
    shape = (
        entry.program.inputs[0].shape
        if isinstance(entry, ml.Graph) and entry.program.inputs
        else None
    )
    return shape[0] if shape and len(shape) > 1 and isinstance(shape[0], int) else None


def _classifies(outputs: results.Outputs) -> bool:
    scores, *others = outputs.values()
    return not others and scores.ndim == 2 and scores.shape[1] > 1 and scores.dtype.kind == "f"


def _print(
    model: ml.Layer, outputs: results.Outputs, first: Any, arguments: argparse.Namespace
) -> None:
    scores = next(iter(outputs.values()))
    pictures = isinstance(first, Pictures)
    if not _classifies(outputs) or not (arguments.top or pictures):
        results.show(outputs, arguments.json)
        return
    classes = model.metadata.get("classes")
    classes = (
        classes if isinstance(classes, list | tuple) and len(classes) == scores.shape[1] else None
    )
    samples = first.paths if pictures else [f"sample {row + 1}" for row in range(len(scores))]
    results.show_classes(scores, samples, classes, arguments.top or 5, arguments.json)
