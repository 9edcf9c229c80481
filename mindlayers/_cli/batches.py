"""Runs a model on its inputs a batch at a time, where that cannot change an answer."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import mindlayers as ml
from mindlayers._cli.results import Outputs
from mindlayers._cli.samples import Inputs
from mindlayers._cli.spool import Spool
from mindlayers._compile.batching import batch_axes
from mindlayers._ir.dims import Dim, evaluate
from mindlayers._ir.program import Program
from mindlayers._layer.sequential import entry_of
from mindlayers._module.tracing import trace
from mindlayers._tree import map_leaves, named_leaves

_BATCH = Dim("batch")


class Batches:
    """Splits the inputs into batches, runs the model on each, and joins the outputs."""

    def __init__(self, model: ml.Layer, inputs: Inputs, size: int) -> None:
        self._model, self._inputs = model, (tuple(inputs.args), inputs.named)
        arrays = [*inputs.args, *inputs.named.values()]
        self._count = count = arrays[0].shape[0] if arrays and arrays[0].shape else 0
        self._size: int | None = None  # None if samples may affect one another, so run together
        self._axes: list[int] | None = None  # the batch axis of each output
        fixed = _fixed_batch(model)
        size = fixed or size
        if count > size and all(x.shape[:1] == (count,) for x in arrays):
            sizes = {size} if fixed else {size, count, count % size or size}
            self._axes = self._output_axes(sizes)
            if count % size == 0 if fixed else self._axes is not None:
                self._size = size

    def _trace(self, rows: Any) -> Program:
        def placeholder(x: Any) -> ml.Input:
            has_rows = x.shape[:1] == (self._count,)
            return ml.Input((rows, *x.shape[1:]) if has_rows else x.shape, x.dtype)

        return trace(self._model, *map_leaves(placeholder, self._inputs))

    def _output_axes(self, sizes: set[int]) -> list[int] | None:
        """The batch axis of each output, or None unless batches of these sizes do the same work."""
        try:
            free = self._trace(_BATCH)
            # The model might have asked whether the batch has a certain size.
            if any(_outline(free, n) != _outline(self._trace(n), n) for n in sizes):
                return None
        except Exception:  # whatever a forward raises for a batch of another size
            return None
        axes = batch_axes(free, _BATCH)
        return None if axes is None else axes.outputs

    def trace(self) -> Program | None:
        """The ops of one call, or None if the model cannot be traced."""
        try:
            return self._trace(self._size or self._count)
        except Exception:  # whatever a forward raises when it is given placeholders
            return None

    def run(self) -> Iterator[Outputs]:
        """Run the model, and yield the outputs of each batch."""
        from tqdm import tqdm

        if self._size is None:
            yield self._predict(slice(None))
            return
        hidden = not sys.stderr.isatty()
        with tqdm(total=self._count, unit=" samples", disable=hidden, leave=False) as bar:
            for start in range(0, self._count, self._size):
                yield self._predict(slice(start, start + self._size))
                bar.update(min(self._size, self._count - start))

    def join(self, first: Outputs, others: Iterator[Outputs]) -> Outputs:
        """The outputs of all calls together."""
        if self._size is None:
            return first
        axes = self._axes or self._axes_of_fixed_batch(first, self._size)
        parts: dict[str, Any] = {
            name: [y] if axis else Spool(np.atleast_1d(y))
            for (name, y), axis in zip(first.items(), axes)
        }
        for outputs in others:
            for name, y in outputs.items():
                if y.shape[1:] != first[name].shape[1:] and isinstance(parts[name], Spool):
                    raise ml.InputError(
                        f"the output {name!r} has the shape {first[name].shape} in one batch and "
                        f"{y.shape} in another; run those samples in separate commands"
                    )
                parts[name].append(np.atleast_1d(y))
        return {
            name: np.concatenate(found, axis) if axis else found
            for (name, found), axis in zip(parts.items(), axes)
        }

    def _predict(self, rows: slice) -> Outputs:
        args, named = map_leaves(lambda x: x[rows] if x.shape else x, self._inputs)
        found = named_leaves(self._model.predict(*args, **named))
        return {key or "output": y for key, y in found if isinstance(y, np.ndarray)}

    def _axes_of_fixed_batch(self, first: Outputs, size: int) -> list[int]:
        """The batch axes of a graph that takes one batch size, where its ops do not show them.

        A batch that starts one sample later must give the same answers for the samples that it
        shares with the first. If not, the answers depend on how the samples are grouped.
        """
        later = self._predict(slice(1, size + 1)) if size > 1 else first
        axes = []
        for name, y in first.items():
            fitting = [
                axis
                for axis, length in enumerate(y.shape)
                if length == size and _agree(y.swapaxes(0, axis), later[name].swapaxes(0, axis))
            ]
            if not fitting and size > 1:
                raise ml.InputError(
                    f"the model takes {size} samples at once, and they affect one another in its "
                    f"output {name!r}; give it exactly {size} samples, and not {self._count}"
                )
            axes.append(fitting[0] if fitting else 0)
        return axes


def _outline(program: Program, rows: int) -> list[Any]:
    """The program's calls and shapes for a batch of this many rows."""

    def settle(leaf: Any) -> Any:
        return evaluate(leaf.expression, {str(_BATCH): rows}) if type(leaf) is Dim else leaf

    calls = [(s.target, repr(map_leaves(settle, (s.args, s.kwargs)))) for s in program.steps]
    return [calls, [map_leaves(settle, value.spec.shape) for value in program.values]]


def _agree(first: Any, later: Any) -> bool:
    if first.shape != later.shape:
        return False
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first[1:], later[:-1], 1e-3, 1e-4 * scale, equal_nan=True)


def _fixed_batch(model: ml.Layer) -> int | None:
    """The batch size of a graph that takes only one, as exported models often do."""
    entry = entry_of(model)
    shape = (
        entry.program.inputs[0].shape
        if isinstance(entry, ml.Graph) and entry.program.inputs
        else None
    )
    return shape[0] if shape and len(shape) > 1 and isinstance(shape[0], int) else None
