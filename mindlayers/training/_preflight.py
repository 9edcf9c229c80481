"""Checks that refuse a run before its first step."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from mindlayers._context import scope
from mindlayers._core.body import calls_in
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.attributes import attributes_restored, has_custom_code
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._tree import leaves, map_leaves
from mindlayers.training._fixed_batch import fixed_batch
from mindlayers.training._readings import traced_on
from mindlayers.training._samples import Samples, apply
from mindlayers.training._scores import Scorer

_TRIAL_ROWS = 2
_SCANNED_AT_ONCE = 1 << 20  # values


@contextmanager
def rehearsal(layers: list[Layer], noise: NoiseStream) -> Iterator[Tape]:
    """Run the block in training mode, and then restore the layers and the random state."""
    held = [(p, p._data, p.dtype, p._version) for layer in layers for p in layer.parameters()]
    try:
        with side_effects_undone(*layers), ExitStack() as stack, Tape(training=True) as tape:
            for layer in layers:
                stack.enter_context(attributes_restored(layer))
            tape._noise = noise
            yield tape
            tape._updates.clear()
    finally:
        for parameter, values, dtype, version in held:
            if parameter._version != version:
                parameter._replace(values, dtype)  # a `forward` may assign to its statistics


def check_single_row(model: Layer, samples: Samples) -> None:
    """Try a batch of one row now. Batch norm would otherwise refuse it at the end of an epoch."""
    try:
        with rehearsal([model], NoiseStream(0, 0)):
            apply(model, samples.split(samples.take(np.arange(1)))[0])
    except InputError as error:
        raise InputError(
            f"a batch would have a single row, which the model refuses ({error}): "
            "choose another batch_size, or pass drop_last=True"
        ) from None


def check_data(
    model: Layer, scorer: Scorer, samples: Samples, batch: int, scan_labels: bool, training: bool
) -> None:
    """Try the model and the loss on a few rows, and then the loss on every label that may be bad.

    The loss itself decides which labels are bad, so this also works for a user's own loss.
    """
    check = partial(_check_rows, model, scorer, samples, scan_labels, training)
    count = fixed_batch(model) or _TRIAL_ROWS
    try:
        check(count)
    except Exception as error:  # a user's code may raise anything for a size that it does not take
        is_custom = has_custom_code(model) or any(map(has_custom_code, scorer.layers))
        if count == batch or not is_custom:
            raise
        try:
            check(batch)
        except Exception:
            raise error from error.__cause__


def _check_rows(
    model: Layer, scorer: Scorer, samples: Samples, scan_labels: bool, training: bool, count: int
) -> None:
    rows = np.arange(count) % samples.size
    columns = list(samples.take(rows))
    inputs, targets = samples.split(columns)
    with rehearsal([model, *scorer.layers], NoiseStream(0, 0)) as tape:
        with _on_trial(len(rows)), scope.using(scope.tape, tape if training else None):
            outputs = apply(model, inputs)
        with scope.using(scope.tape, None):
            samples.check_head(outputs, targets)
            if scan_labels:
                _check_labels(scorer, samples, outputs, columns)
            with _on_trial(len(rows)):
                tensors, weights = map_leaves(as_tensor, targets), samples.weights_in(columns)
                count = samples.scored_rows(columns)
                scorer.study(model, inputs, outputs, targets, count, weights)
                scorer.score(outputs, tensors, targets, count, 1.0, weights)
        is_idle = training and not any(map(tape._follows, leaves(outputs)))
        is_idle = is_idle and not tape._follows(scorer.loss_of(outputs, targets))
    if is_idle and not _may_take_other_ways(model, inputs):
        raise SettingError(
            "fit() would change nothing, as the loss depends on no trainable parameter: "
            "unfreeze a part of the model"
        )


def _may_take_other_ways(model: Layer, inputs: Any) -> bool:
    """Whether other rows might reach a trainable weight, through a branch of the model."""
    if not any(weight.trainable for weight in model.parameters()):
        return False
    program = traced_on(model, inputs, training=True)  # None if it branches in Python
    return program is None or any(depth for _, depth in calls_in(program))


def _check_labels(scorer: Scorer, samples: Samples, outputs: Any, columns: list[Array]) -> None:
    @cache
    def loss_with(place: int, filling: Any) -> float:
        trial = [np.zeros_like(column) for column in columns]
        trial[place] = np.full_like(columns[place], filling)
        return float(scorer.loss_of(outputs, samples.split(trial)[1]))

    for place, value, row in _suspects(samples, columns[samples.input_count : len(samples.names)]):
        if (fault := _fault(partial(loss_with, place), value)) is not None:
            raise InputError(f"{samples.names[place]}, row {row}: {fault}")


def rows_not_finite(samples: Samples, most: int) -> Array:
    """The first rows in which an input that is held as an array has NaN or infinity."""
    found: set[int] = set()
    for array in samples.arrays[: samples.input_count]:
        if array is not None and array.dtype.kind == "f":
            step = max(1, _SCANNED_AT_ONCE // max(1, array[0].size))
            for rows in samples.in_order(0, samples.size, step):
                finite = np.isfinite(array[samples.original(rows)])
                found.update(rows[~finite.reshape(len(rows), -1).all(1)][:most])
                if len(found) >= most:
                    break
    return np.array(sorted(found)[:most], np.int64)


@contextmanager
def _on_trial(rows: int) -> Iterator[None]:
    """Say why an error speaks of a batch size that the user did not choose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} (in a trial on the first {rows} of the rows)") from None


def _fault(loss_with: Callable[[Any], float], value: Any) -> str | None:
    """Why the loss refuses `value` in one column of targets, if it is the value that is wrong."""
    try:
        neutral = loss_with(0)
    except InputError:
        return None  # a wrong shape or the like, which the real labels will show
    try:
        loss = loss_with(value)
    except InputError as error:
        return str(error)
    if not np.isfinite(value) and math.isfinite(neutral) and not math.isfinite(loss):
        return f"expected a finite target, found {value}"
    return None


def _suspects(samples: Samples, trial: list[Array]) -> Iterator[tuple[int, Any, int]]:
    """`(column, value, row)` for each column's extreme values, and for one that is not finite.

    There are two of each extreme, as one may be the label that the loss ignores.
    """
    width = max(1, sum(column[0].size for column in trial))
    in_memory = all(array is not None for array in samples.arrays[samples.input_count :])
    step = max(1, _SCANNED_AT_ONCE // width) if in_memory else 64
    found: list[dict[Any, int]] = [{} for _ in trial]
    for targets, rows in map(samples.take_targets, samples.in_order(0, samples.size, step)):
        for first_rows, column in zip(found, targets):
            values = column.reshape(-1)
            for value, index in _extremes(values):
                first_rows.setdefault(value, int(rows[index * len(rows) // values.size]))
    for place, first_rows in enumerate(found, samples.input_count):
        finite = sorted(value for value in first_rows if math.isfinite(value))
        odd = [value for value in first_rows if not math.isfinite(value)]
        for value in sorted({*finite[:2], *finite[-2:], *odd[:1]}, key=first_rows.__getitem__):
            yield place, value, first_rows[value]


def _extremes(values: Array) -> Iterator[tuple[Any, int]]:
    if not values.size or values.dtype.kind not in "iuf":
        return
    low, high = values.min(), values.max()
    if values.dtype.kind == "f" and not np.isfinite([low, high]).all():
        index = int(np.isfinite(values).argmin())
        yield values[index].item(), index
        return
    picked = [low, high]
    if values.dtype.kind != "f" and (inner := values[(values > low) & (values < high)]).size:
        picked += [inner.min(), inner.max()]
    for value in picked:
        yield value.item(), int((values == value).argmax())
