"""The contract that every layer keeps."""

import copy
import gc
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._backends import current_device, use_device
from mindlayers._core.refcount import track_leaks
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, precision_name, promote
from mindlayers._errors import InputError
from mindlayers._ir.dims import evaluate, expression_of
from mindlayers._layer.layer import Layer
from mindlayers._module.compare import first_difference
from mindlayers.testing._gradients import check_gradients
from mindlayers.testing._probe import (
    TOLERANCES,
    Inputs,
    difference,
    failing_on_errors,
    outputs_and_gradients,
    outputs_of,
    read,
    record,
    require,
    require_layer,
    tolerance_of,
)
from mindlayers.testing._round_trip import assert_round_trip


def check_layer(
    layer: Layer,
    /,
    *inputs: Any,
    batch_independent: bool = True,
    gradients: bool = True,
    precisions: Sequence[str] = FLOATS,
    **named: Any,
) -> None:
    """Check a layer's round trip, shapes, gradients, batching, precisions, devices and leaks.

    Use small inputs with a batch of two or more. Pass `batch_independent=False` if samples are
    meant to affect one another, `gradients=False` if the layer has none by design, and fewer
    `precisions` if it does not follow them all. `layer` is left as it was.
    """
    require_layer(layer)
    if not inputs and not named:
        _require_no_inputs(layer)
    given = Inputs.of(layer, inputs, named)
    precisions = [precision_name(name) for name in precisions]
    assert_round_trip(layer, *inputs, **named)
    with failing_on_errors():
        _check_predict(layer, given)
        batch = _batch_size(layer, given) if batch_independent else None
        _check_shapes(layer, given, batch)
        if gradients:
            check_gradients(layer, given)
        if batch is not None:
            _check_batching(layer, given, batch)
        for precision in precisions:
            _check_precision(layer, given, precision)
        _check_devices(layer, given)
        _check_leaks(layer, given)


def _require_no_inputs(layer: Layer) -> None:
    try:
        layer()
    except InputError as error:
        raise InputError(f"check_layer needs example inputs: {error}") from None


def _check_predict(layer: Layer, inputs: Inputs) -> None:
    before = read(inputs.tensors())
    called = read(inputs.call(layer))
    require(None if called else "expected a tensor, found none", "the result of forward")
    require(difference(before, read(inputs.tensors())), "the layer changed its inputs")
    require(
        difference(called, inputs.predict(layer), tolerance_of(layer, inputs)),
        "a call and predict differ",
    )


def _batch_size(layer: Layer, inputs: Inputs) -> int | None:
    """The length of the first axis, if every input and output shares it and it can be split."""
    arrays: list[Any] = [*inputs.tensors().values(), *inputs.predict(layer).values()]
    sizes = {x.shape[0] if x.shape else 0 for x in arrays}
    return sizes.pop() if inputs.tensors() and len(sizes) == 1 and min(sizes) > 1 else None


def _check_shapes(layer: Layer, inputs: Inputs, batch: int | None) -> None:
    real = outputs_of(inputs.call(layer))
    fixed = inputs.map(lambda x: Input(x.shape, x.dtype))
    free = inputs.map(lambda x: Input(("batch", *x.shape[1:]), x.dtype))
    for symbols in (fixed, free) if batch else (fixed,):
        inferred = outputs_of(symbols.call(layer))
        if any(y._shape is None for y in inferred.values()):
            continue  # it says that it cannot know
        sizes = {"batch": batch}
        told = {
            name: (y.dtype, tuple(evaluate(expression_of(size), sizes) for size in y.shape))
            for name, y in inferred.items()
        }
        found = {name: (y.dtype, y.shape) for name, y in real.items()}
        require(None if told == found else f"inferred {told}, found {found}", "shape inference")


def _check_batching(layer: Layer, inputs: Inputs, batch: int) -> None:
    """A sample gives the same result alone, and in a larger batch of nothing but itself."""
    whole = inputs.predict(layer)
    for row in 0, batch - 1:
        for rows in [row] * (batch + 1), [row]:
            try:
                found = inputs.rows(rows).predict(layer)
            except InputError as error:
                raise AssertionError(
                    f"a batch of {batch} works, but not one of {len(rows)} (if the size is meant "
                    f"to be fixed, or an input has no batch axis, batch_independent=False): {error}"
                ) from error
            expected = {name: y[rows] for name, y in whole.items()}
            require(
                difference(expected, found, tolerance_of(layer, inputs)),
                f"batch independence of sample {row} (if mixing is meant, batch_independent=False)",
            )


def _check_precision(layer: Layer, inputs: Inputs, precision: str) -> None:
    """Compare with float64 on the same rounded inputs and weights."""
    context = f"precision {precision}"
    narrow, given = copy.deepcopy(layer), inputs.astype(precision)
    narrow.set_precision(precision, storage=precision)
    require(first_difference(narrow, Layer.from_json(narrow.to_json())), f"{context}, reloaded")
    wide = copy.deepcopy(narrow)
    wide.set_precision("float64")
    expected = read(given.astype("float64").call(wide))
    outputs = given.call(narrow)
    for name, y in outputs_of(outputs).items():
        total = not y.shape and y.dtype == promote(precision, "float32")  # such as a loss
        if y.dtype in FLOATS and y.dtype != precision and not total:
            require(f"{name} is {y.dtype}", context)
    require(difference(expected, read(outputs), TOLERANCES[precision]), context)
    require(
        difference(expected, given.predict(narrow), TOLERANCES[precision]), f"{context}, predict"
    )
    exact = outputs_and_gradients(wide, given.astype("float64"), training=True)
    for name, values in outputs_and_gradients(narrow, given, training=True).items():
        if np.abs(exact[name]).max(initial=0) < 1e4 and not np.isfinite(values).all():
            require(f"{name} is not finite in training", context)


def _check_devices(layer: Layer, inputs: Inputs) -> None:
    """Compare NumPy with the GPU, where there is one."""
    with use_device("auto"):
        if current_device().name == "cpu":
            return
        twin, on_host = copy.deepcopy(layer), layer.compatibility_layer()
        tolerance = tolerance_of(layer, inputs)
        require(
            difference(inputs.predict(on_host), inputs.predict(twin), tolerance),
            "cpu and cuda differ",
        )
        expected, found = (
            outputs_and_gradients(one, inputs, training=True) for one in (on_host, twin)
        )
        require(difference(expected, found, tolerance), "cpu and cuda differ in training")


def _check_leaks(layer: Layer, inputs: Inputs) -> None:
    with track_leaks() as report, copy.deepcopy(layer) as twin:
        activations = _run_and_forget(twin, inputs.map(Tensor))
        if any(tensor() is not None for tensor in activations.values()):
            gc.collect()
        kept = [name for name, tensor in activations.items() if tensor() is not None]
    require(f"the layer keeps its {kept[0]} alive after a call" if kept else None, "leaks")
    require(repr(report) if report else None, "leaks")


def _run_and_forget(layer: Layer, inputs: Inputs) -> dict[str, weakref.ref[Tensor]]:
    inputs.predict(layer)
    _, result, _ = record(layer, inputs, training=True)
    made = {name: y for name, y in outputs_of(result).items() if type(y) is Tensor}
    return {name: weakref.ref(x) for name, x in (inputs.tensors() | made).items()}
