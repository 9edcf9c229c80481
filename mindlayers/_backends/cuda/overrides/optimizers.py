"""An optimiser's step, and the norm of its gradients, each as one launch over many tensors."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import cupy
import numpy as np

from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.launch import (
    THREADS,
    Grid,
    accumulator,
    launch,
    packed,
    prepared,
    rows_as_struct,
)
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._backends.cuda.rules import compile_rule
from mindlayers._compact import Compact, stored_array
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import optimizers
from mindlayers.compat.reference.optimizers import Rule, Settings, States

T = TypeVar("T")

CHUNK = 16 * THREADS
MOST_STATES = 3
# Gradients move at every step, so their addresses go among a launch's 4 KiB of parameters.
STEP_CAPACITY = 448
NORM_CAPACITY = 160


class _Update(NamedTuple):
    weight: Array
    gradient: Array
    states: States
    counter: Array


# By the id of a launch's first step counter, and for as long as that lives.
_tables: dict[int, tuple[list[list[int]], Array]] = {}


@overrides(optimizers.apply_updates)
def apply_updates(
    k: Context,
    rule: Rule,
    settings: Settings,
    weights: Sequence[Array | Compact],
    gradients: Sequence[Array],
    states: Sequence[States],
    steps: Sequence[Array],
    storage: Sequence[str],
    factor: Array | None,
    skip: Array | None,
) -> Any:
    if any(len(own) > MOST_STATES for own in states):
        return NotImplemented
    alike = defaultdict(list)
    for held, gradient, own, counter, dtype in zip(weights, gradients, states, steps, storage):
        weight = stored_array(held)
        gradient = packed(gradient, accumulator(weight.dtype))
        alike[dtype, len(own), type(held) is Compact].append(
            _Update(weight, gradient, own, counter)
        )
    # Every launch is prepared first, so that no failure can leave half a step.
    launches = [
        (compile_rule(rule, settings, *kind), updates, _table(updates))
        for kind, all_updates in alike.items()
        for updates in _batches(all_updates, STEP_CAPACITY)
    ]
    on_card = recording.number_on_card(settings.lr)
    # A graph that read the rate passed by value would give NaN, and so fail its first comparison.
    rates = np.float64(settings.lr if on_card is None else np.nan), on_card
    ready = []
    for (macros, constants), updates, table in launches:
        addresses = rows_as_struct(
            [[update.gradient.data.ptr] for update in updates], STEP_CAPACITY
        )
        grid = Grid((sum(_blocks(update.weight) for update in updates),), (THREADS,))
        arguments = table, addresses, constants, *rates, factor, skip, len(updates)
        sizes = {"T": updates[0].weight.dtype, "CHUNK": CHUNK, "CAPACITY": STEP_CAPACITY}
        ready.append(prepared("optimizer.cu:optimizer_step", grid, *arguments, **sizes, **macros))
    for queue in ready:
        queue()
    recording.count_number()
    return None


@overrides(optimizers.squared_norm)
def squared_norm(k: Context, gradients: Sequence[Array]) -> Array:
    alike = defaultdict(list)
    for gradient in gradients:
        alike[gradient.dtype].append(packed(gradient))
    sums, done = cupy.empty(sum(map(_blocks, gradients)), np.float64), 0
    for dtype, all_arrays in alike.items():
        for arrays in _batches(all_arrays, NORM_CAPACITY):
            rows = [[first, a.size, a.data.ptr] for first, a in zip(_first_blocks(arrays), arrays)]
            grid = Grid((sum(map(_blocks, arrays)),), (THREADS,))
            arguments = rows_as_struct(rows, NORM_CAPACITY), sums[done:], len(arrays)
            sizes = {"T": dtype, "CHUNK": CHUNK, "CAPACITY": NORM_CAPACITY}
            launch("squared_norm.cu:squared_norm", grid, *arguments, **sizes)
            done += grid.blocks[0]
    return sums.sum(keepdims=True)


def _table(updates: list[_Update]) -> Array:
    """The kernel's array of `Tensor`s, which is uploaded again only if an address has changed."""
    rows = [
        [first, weight.size, *(array.data.ptr for array in (weight, counter, *states))]
        + [0] * (MOST_STATES - len(states))
        for first, (weight, _, states, counter) in zip(
            _first_blocks([update.weight for update in updates]), updates
        )
    ]
    owner = updates[0].counter
    known = _tables.get(id(owner))
    if known is None or known[0] != rows:
        recording.refuse("an upload")
        _tables[id(owner)] = rows, cupy.asarray(np.array(rows, np.uint64))
    if known is None:
        weakref.finalize(owner, _tables.pop, id(owner))
    return recording.keep(_tables[id(owner)][1])


def _blocks(array: Array) -> int:
    return int(-(-array.size // CHUNK)) or 1  # an empty tensor counts its steps too


def _first_blocks(arrays: list[Array]) -> Iterator[int]:
    return itertools.accumulate(map(_blocks, arrays), initial=0)


def _batches(items: list[T], size: int) -> Iterator[list[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
