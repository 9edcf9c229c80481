"""Models that take batches of one size only, as most ONNX files that PyTorch exports do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.symbolic import spec_of
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._errors import InputError
from mindlayers._module.module import Module
from mindlayers._tree import leaves, map_leaves
from mindlayers.training._columns import on_host


def fixed_batch(model: Module | None) -> int | None:
    """The number of rows that the model declares for all its inputs, if there is one."""
    while model is not None and model._declared_inputs() is None:
        model = next((child for child, _ in model._layers_fed(0)), None)
    declared = () if model is None else model._declared_inputs() or ()
    sizes = {shape[0] if shape else None for shape in (spec_of(x).shape for x in declared)}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) and size else None


def for_any_rows(function: Callable[..., Any], size: int | None) -> Callable[..., Any]:
    """Wrap a function that takes exactly `size` rows so that it takes any number, in inference."""
    if size is None:
        return function

    def call(*args: Any, **named: Any) -> Any:
        count = len(next(leaves((args, named))))
        if count == size:
            return function(*args, **named)
        given = map_leaves(on_host, (args, named))
        parts = [_part(function, given, start, count, size) for start in range(0, count, size)]
        joined = (
            ops.concatenate(column) if isinstance(column[0], Tensor) else np.concatenate(column)
            for column in zip(*map(leaves, parts))
        )
        return map_leaves(lambda _: next(joined), parts[0])

    return call


def _part(function: Callable[..., Any], given: Any, start: int, count: int, size: int) -> Any:
    """The outputs for one batch. A short one is filled up, if that does not change its answers."""
    kept = min(size, count - start)

    def outputs(fill: Callable[[Any], Any]) -> Any:
        args, named = map_leaves(
            lambda x: np.concatenate([x[start : start + kept], *[fill(x[-1:])] * (size - kept)]),
            given,
        )
        found = function(*args, **named)
        if any(y.shape[:1] != (size,) for y in leaves(found)):
            raise InputError(f"expected every output to have a row for each of {size} inputs")
        return map_leaves(lambda y: y[:kept], found)

    found = outputs(lambda last: last)
    if kept < size and not are_close(found, outputs(np.zeros_like)):
        raise InputError(
            f"the model takes exactly {size} rows, and each affects the others' answers, so a "
            f"batch of {kept} cannot be filled up: give a multiple of {size} rows"
        )
    return found


def are_close(first: Any, second: Any) -> bool:
    """Whether two results of a model differ by no more than rounding. Their shapes broadcast."""
    pairs = zip(*([as_tensor(y)._host_view() for y in leaves(one)] for one in (first, second)))
    return all(np.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True) for a, b in pairs)
