"""A model compiled for all the sizes that one trace holds for, and how it runs a batch."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mindlayers._backends import Backend, to_host
from mindlayers._compile.admission import Extent, Scope, compile_admission
from mindlayers._compile.batching import BatchAxes, batch_axes
from mindlayers._compile.bodies import rewrite_bodies, with_bodies
from mindlayers._compile.compact import keep_weights_compact
from mindlayers._compile.constants import fold_constants
from mindlayers._compile.derived import derived_in
from mindlayers._compile.engines import Load, engine_of
from mindlayers._compile.executable import compile_program
from mindlayers._compile.replay import LARGEST_PADDED, PlanReplay, bucket_of
from mindlayers._compile.sizes import Layout
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._host.threads import limited_blas, run_parallel, split_evenly
from mindlayers._ir.dims import Dim, evaluate, expression_of
from mindlayers._ir.program import Program, Value, values_in
from mindlayers._tree import leaves

# BLAS starts no threads if no value has more elements, so it need not be told how many it may use.
_TINY = 512
_NEVER_SPLIT = 1 << 20  # bytes of activations


class Plan:
    """A compiled model. It keeps nothing between calls, so many threads may run it at once."""

    @np.errstate(all="ignore")
    def __init__(self, traced: Program, scope: Scope, layout: Layout, backend: Backend) -> None:
        self.scope, self._backend, self._engine = scope, backend, engine_of(backend)
        self._unfused = program = self._folded(traced)
        # Gives the extent of a call from its sizes, or None if this plan does not hold for them.
        self.admit = compile_admission(scope, program)
        program = self._fused(program)
        numbers = {name: place for name, place in scope.positions.items() if place >= layout.axes}
        self._number_places = list(numbers.values())
        self._executable = compile_program(program, backend, fixed_weights=True, numbers=[*numbers])
        self.program = self._executable.program
        self._replay = PlanReplay.on(backend, self.program)
        self._derived = derived_in(
            [(p.outputs, [(s.args, s.kwargs) for s in p.steps]) for p in with_bodies(program)]
        )
        weights = {id(x): x for s in traced.steps for x in s.args if isinstance(x, Parameter)}
        self._weight_bytes = 4 * sum(weight.size for weight in weights.values())
        new = [s.results for s in program.steps if s.target in self._engine.allocating_ops]
        new += self._executable.new_outputs
        returned = values_in(program.outputs)
        self._is_new = [
            type(y) is Value and y in new and returned.count(y) == 1
            for y in leaves(program.outputs)
            if isinstance(y, Value | Tensor)
        ]

    def _folded(self, program: Program) -> Program:
        program = rewrite_bodies(program, lambda body: self._fused(self._folded(body)))
        return fold_constants(keep_weights_compact(program))

    def _fused(self, program: Program) -> Program:
        for rewrite in self._engine.passes:
            program = rewrite(program)
        return program

    @np.errstate(all="ignore")
    def follow_weights(self) -> None:
        """Take in the new values of weights that have kept their shapes and types."""
        for constant in self._derived:
            constant.refresh()
        self._executable.read_constants()

    @np.errstate(all="ignore")
    def __call__(
        self, inputs: Sequence[Array], sizes: Sequence[Any], extent: Extent
    ) -> list[Array]:
        """A new host array for each value or tensor among the program's outputs."""
        numbers = [sizes[place] for place in self._number_places] if self._number_places else ()
        try:
            if self._replay is not None and len(self.parts(sizes, extent)) <= 1:
                return self._replayed(self._replay, inputs, numbers, sizes, extent)
            if extent[0] <= _TINY:
                outputs = self._executable.run(*inputs, *numbers)
            elif len(parts := self.parts(sizes, extent)) > 1:
                return self._run_in_parts(inputs, numbers, sizes, parts)
            elif self._executable.is_all_native:
                outputs = self._executable.run(*inputs, *numbers)
            else:
                with limited_blas():
                    outputs = self._executable.run(*inputs, *numbers)
            return list(map(_owned, outputs, self._is_new))
        except Exception as error:
            self._backend.raise_if_out_of_memory(error)
            raise

    @property
    def shortcut(self) -> Callable[[Array], list[Array]]:
        """The compiled function alone. It raises for a call that the engine declines."""
        return self._executable.run_or_raise

    def has_shortcut(self, extent: Extent) -> bool:
        """Whether calls of this extent need nothing that `__call__` adds to that function."""
        is_plain = type(self.program.outputs) is Value and self._is_new[0]
        is_native = self._executable.is_all_native and not self._number_places
        return is_plain and is_native and extent[2] <= _NEVER_SPLIT

    @cached_property
    def _batch_axes(self) -> BatchAxes | None:
        """Find the batch axes. The batch is the first axis of the first input that has one."""
        batch = self.scope.sizes[0] if any(x.shape for x in self.program.inputs) else None
        return batch_axes(self._unfused, batch) if type(batch) is Dim else None

    def parts(self, sizes: Sequence[Any], extent: Extent) -> list[slice]:
        """The rows of each part of a batch, which bound the memory and share the cores.

        The list is empty if the batch stays whole.
        """
        batch = sizes[0] if sizes else 1
        count = self._engine.count_parts(Load(extent[1], extent[2], self._weight_bytes), batch)
        if count <= 1 or self._batch_axes is None:
            return []
        for tried in count, min(count, batch // 2):  # a trace may not hold for a single row
            parts = split_evenly(batch, tried)
            lengths = {part.stop - part.start for part in parts}
            if all(self.admit(*self._with_batch(sizes, rows)) is not None for rows in lengths):
                return parts
        return []

    def _replayed(
        self,
        replay: PlanReplay,
        inputs: Sequence[Array],
        numbers: Sequence[Any],
        sizes: Sequence[Any],
        extent: Extent,
    ) -> list[Array]:
        """Run by replay. Batches of similar sizes are padded alike, to share one recording."""
        run, axes = self._executable.run, self._batch_axes
        if (
            axes is None
            or (rows := bucket_of(sizes[0])) == sizes[0]
            or extent[2] > LARGEST_PADDED
            or not all(isinstance(x, np.ndarray) for x in inputs)
            or self.admit(*self._with_batch(sizes, rows)) is None
        ):
            return replay(run, inputs, numbers)
        return replay.padded(run, inputs, numbers, axes, sizes[0])

    def _with_batch(self, sizes: Sequence[Any], rows: int) -> list[Any]:
        batch = str(self.scope.sizes[0])
        return [rows if str(free) == batch else n for free, n in zip(self.scope.sizes, sizes)]

    def _run_in_parts(
        self,
        inputs: Sequence[Array],
        numbers: Sequence[Any],
        sizes: Sequence[Any],
        parts: list[slice],
    ) -> list[Array]:
        axes, batch = self._batch_axes, sizes[0]
        assert axes is not None
        named = {name: sizes[place] for name, place in self.scope.positions.items()}
        joined = [
            np.empty(
                [evaluate(expression_of(n), named) for n in spec.shape or ()], IN_MEMORY[spec.dtype]
            )
            for spec in (value.spec for value in values_in(self.program.outputs))
        ]

        def rows_of(array: Array, axis: int | None, part: slice) -> Array:
            if axis is None:
                return array
            each = array.shape[axis] // batch
            return array[(*(slice(None),) * axis, slice(part.start * each, part.stop * each))]

        def run(part: slice) -> None:
            given = [rows_of(x, axis, part) for x, axis in zip(inputs, axes.inputs)]
            results = self._executable.run(*given, *numbers)
            for whole, axis, result in zip(joined, axes.outputs, results):
                rows_of(whole, axis, part)[...] = to_host(result)

        if self._backend.uses_host_threads:
            run_parallel(run, parts)
        else:
            for part in parts:
                run(part)
        return joined


def _owned(array: Array, is_new: bool) -> Array:
    """A C-ordered host array that shares memory with nothing."""
    if is_new and array.flags.c_contiguous:
        return array
    host = to_host(array)
    return host.copy() if host is array else np.asarray(host, order="C")
