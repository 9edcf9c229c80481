"""What differs from one engine to another when a model is compiled for inference."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from mindlayers._backends import Backend
from mindlayers._compile.affine import fold_affine
from mindlayers._compile.casts import insert_casts, upload_inputs
from mindlayers._compile.chains import fuse_chains, narrow_weights, split_biases
from mindlayers._compile.constants import fold_constants, widen_weights
from mindlayers._compile.epilogues import fuse_epilogues, fused_conv, fused_linear
from mindlayers._compile.recurrences import prepare_lstms
from mindlayers._core.op import Op
from mindlayers._host.threads import available_threads
from mindlayers._ir.program import Program

Pass: TypeAlias = Callable[[Program], Program]

_MIB = 1 << 20


class Load(NamedTuple):
    """The memory that one call works through, in bytes."""

    largest: int  # the largest activation
    total: int  # all activations together
    weights: int


class Engine(Protocol):
    passes: Sequence[Pass]  # they run in order, on a program whose constants are folded
    allocating_ops: Collection[Op]  # each gives a new host array, which can be returned as it is

    def count_parts(self, load: Load, batch: int) -> int:
        """Into how many parts a batch is best split, if its samples are independent."""


class NumpyEngine:
    passes: Sequence[Pass] = (
        fold_affine,
        fuse_epilogues,
        prepare_lstms,
        insert_casts,
        fold_constants,
        widen_weights,
    )
    allocating_ops: Collection[Op] = (fused_linear, fused_conv)
    # Each part of a batch reads all the weights again. To make that worthwhile, its largest
    # activation is about as big as the weights, within these bounds.
    part_bytes = 2 * _MIB, 32 * _MIB
    worth_a_thread = 2 * _MIB  # bytes of activations in all

    def count_parts(self, load: Load, batch: int) -> int:
        least, most = self.part_bytes
        parts = math.ceil(load.largest / min(max(load.weights, least), most))
        threads = available_threads()
        if load.total >= threads * self.worth_a_thread and batch >= threads:
            parts = math.ceil(parts / threads) * threads
        return min(batch, parts)


class NativeEngine(NumpyEngine):
    """The compiled engine, which fuses its own instructions. For float64 it uses NumPy's passes."""

    passes: Sequence[Pass] = (
        fold_affine,
        partial(fuse_epilogues, dtypes=["float64"]),
        partial(prepare_lstms, dtypes=["float64"]),
        insert_casts,
        fold_constants,
        widen_weights,
    )


class CudaEngine:
    passes: Sequence[Pass] = (
        fold_affine,
        upload_inputs,
        split_biases,
        insert_casts,
        fold_constants,
        narrow_weights,
        fuse_chains,
    )
    allocating_ops: Collection[Op] = ()
    part_bytes = 1024 * _MIB

    def count_parts(self, load: Load, batch: int) -> int:
        return min(batch, math.ceil(load.largest / self.part_bytes))


_ENGINES: dict[str, Engine] = {
    "numpy": NumpyEngine(),
    "native": NativeEngine(),
    "cuda": CudaEngine(),
}


def engine_of(backend: Backend) -> Engine:
    return _ENGINES[backend.engine]
