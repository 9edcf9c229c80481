"""A model compiled for one set of input shapes."""

import math
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import HOST, Backend
from mindlayers._compile.affine import fold_affine
from mindlayers._compile.chains import fuse_chains, split_biases, upload_inputs_once
from mindlayers._compile.constants import fold_constants
from mindlayers._compile.draft import Draft
from mindlayers._compile.epilogues import fuse_epilogues
from mindlayers._compile.lowering import lower
from mindlayers._compile.recurrences import prepare_lstms
from mindlayers._core.linearize import Trace
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._ir.program import Value
from mindlayers._tree import leaves, map_leaves

_TINY = 512  # elements in the largest value
_HOST_PASSES = fold_constants, fold_affine, fuse_epilogues, prepare_lstms
_GPU_PASSES = fold_constants, fold_affine, upload_inputs_once, split_biases, fuse_chains


class _Instruction(NamedTuple):
    run: Callable[..., Any]
    reads: list[int]
    writes: list[int]
    dead: list[int]


class Plan:
    """It holds no state between calls, so any number of threads may run it at once."""

    def __init__(
        self, trace: Trace, backend: Backend, shared: MutableMapping[Hashable, Any]
    ) -> None:
        draft = Draft.of(trace, backend, shared)
        with np.errstate(all="ignore"):
            for rewrite in _HOST_PASSES if backend is HOST else _GPU_PASSES:
                rewrite(draft)
            runs = [lower(draft, call) for call in draft.calls]
        self._kept = draft.kept
        # BLAS starts no threads for such products, so it need not be told how many it may use.
        self.tiny = all(s.shape is not None and math.prod(s.shape) <= _TINY for s in draft.specs)
        self._blank: list[Any] = [None] * (len(draft.specs) - draft.inputs)
        self.structure = map_leaves(lambda leaf: self._as_value(leaf, draft.inputs), draft.outputs)
        self._outputs = [leaf.index for leaf in leaves(self.structure) if isinstance(leaf, Value)]
        needed = set(self._outputs)
        self._instructions = []
        for call, run in zip(reversed(draft.calls), reversed(runs)):
            reads, writes = (
                [value.index for value in part] for part in (call.reads(), call.results)
            )
            dead = [index for index in {*reads, *writes} if index not in needed]
            needed.update(reads)
            self._instructions.append(_Instruction(run, reads, writes, dead))
        self._instructions.reverse()
        # A prepared product always gives a new array; any other result might be a view.
        fresh = {call.results[0].index for call in draft.calls if call.run is not None}
        self.fresh = [i in fresh and self._outputs.count(i) == 1 for i in self._outputs]

    def _as_value(self, leaf: Any, inputs: int) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        self._blank.append(leaf._readable())
        return Value(inputs + len(self._blank) - 1)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The output arrays, in the order of `structure`'s leaves."""
        values = [*inputs, *self._blank]
        for run, reads, writes, dead in self._instructions:
            if len(writes) > 1:
                for index, result in zip(writes, run(*[values[i] for i in reads])):
                    values[index] = result
            elif len(reads) == 1:
                values[writes[0]] = run(values[reads[0]])
            else:
                values[writes[0]] = run(*[values[i] for i in reads])
            for index in dead:
                values[index] = None
        return [values[index] for index in self._outputs]
