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
from mindlayers._cli._paths import check_output
from mindlayers._cli.answers import TEXT_SUFFIXES, Answers
from mindlayers._cli.batches import Batches
from mindlayers._cli.choice import Kept
from mindlayers._cli.classes import Ranking
from mindlayers._cli.containers import inputs_at
from mindlayers._cli.doubts import counts
from mindlayers._cli.pictures import Pictures
from mindlayers._cli.predict_options import add_options, check_options_apply, table_options
from mindlayers._cli.samples import Inputs
from mindlayers._layer.labels import classes_of, meaning_of, plain_names
from mindlayers._layer.scores import kind_of_scores, scores_among
from mindlayers._persistence.loading import build_model
from mindlayers.serialization.reader import Document, read_document

EXAMPLE = "mindlayers predict model.json customers.csv --keep id -o answers.csv"
add_arguments = add_options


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
    options = {path: table_options(arguments, path) for path in paths}
    model = read_document(arguments.model, True, _whole_model)
    inputs = Inputs(model, options, arguments.columns, arguments.shape, Kept(arguments.keep))
    inputs.read(paths)
    pictures = paths if inputs.args and isinstance(inputs.args[0], Pictures) else None
    prints = arguments.output is None or arguments.top or arguments.json
    check_options_apply(arguments, inputs)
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
