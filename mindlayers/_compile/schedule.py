"""How a batch is run: whole, or in parts that bound the memory and share the cores."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._backends import HOST, Backend, to_host
from mindlayers._compile.plan import Plan
from mindlayers._core.linearize import Trace
from mindlayers._core.parameter import Parameter
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._host.threads import limited_blas, run_parallel, split_evenly
from mindlayers._tree import leaves

_MIB = 1 << 20
# A part's largest activation is about as big as the weights, whose reading it has to pay for,
# within these bounds.
_HOST_PART_BYTES = 2 * _MIB, 32 * _MIB
_GPU_PART_BYTES = 1024 * _MIB
_WORTH_A_THREAD = 2 * _MIB  # bytes of activations in all


def count_parts(trace: Trace, batch: int, backend: Backend, threads: int) -> int:
    inputs = len(trace.program.inputs)
    sizes = [math.prod(s.shape or ()) * IN_MEMORY[s.dtype].itemsize for s in trace.specs[inputs:]]
    largest = max(sizes, default=0)
    if backend is not HOST:
        return min(batch, math.ceil(largest / _GPU_PART_BYTES))
    weights = {id(p): p.size * 4 for p in leaves(trace.program.steps) if isinstance(p, Parameter)}
    least, most = _HOST_PART_BYTES
    parts = math.ceil(largest / min(max(sum(weights.values()), least), most))
    if sum(sizes) >= threads * _WORTH_A_THREAD and batch >= threads:
        parts = math.ceil(parts / threads) * threads
    return min(batch, parts)


class Whole:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.structure = plan, plan.structure

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        if self.plan.tiny:
            outputs = self.plan(inputs)
        else:
            with limited_blas():
                outputs = self.plan(inputs)
        return list(map(_owned, outputs, self.plan.fresh))


def _owned(array: Array, fresh: bool) -> Array:
    """A C-ordered host array that shares memory with nothing."""
    if not isinstance(array, np.ndarray):
        return np.asarray(to_host(array), order="C")
    return array if fresh and array.flags.c_contiguous else array.copy()


class InParts:
    """Runs rows of the `batched` inputs at a time, and joins each output along its batch axis."""

    def __init__(
        self,
        plans: dict[int, Plan],  # by the number of rows
        batch: int,
        parts: int,
        batched: list[bool],
        outputs: list[tuple[Any, int]],
        in_threads: bool,
    ) -> None:
        self.plans, self.batch, self.parts = plans, batch, split_evenly(batch, parts)
        self.batched, self.outputs, self.in_threads = batched, outputs, in_threads
        self.structure = next(iter(self.plans.values())).structure

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        joined = [np.empty(spec.shape, IN_MEMORY[spec.dtype]) for spec, _ in self.outputs]

        def run(part: slice) -> None:
            rows = [x[part] if batched else x for x, batched in zip(inputs, self.batched)]
            results = self.plans[part.stop - part.start](rows)
            for whole, result, (_, axis) in zip(joined, results, self.outputs):
                each = whole.shape[axis] // self.batch
                place = slice(part.start * each, part.stop * each)
                whole[(*(slice(None),) * axis, place)] = to_host(result)

        if self.in_threads:
            run_parallel(run, self.parts)
        else:
            for part in self.parts:
                run(part)
        return joined
