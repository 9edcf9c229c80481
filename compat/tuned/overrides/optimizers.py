"""Optimiser updates in place: small tensors joined into one, and large ones cut into runs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mindlayers._compact import Compact, expanded, stored_array
from mindlayers._dtypes import HALVES, Array
from mindlayers._host.allocator import keep_freed_memory
from mindlayers._host.threads import available_threads, split_evenly
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import optimizers
from mindlayers.compat.reference.optimizers import Rule, Settings, States
from mindlayers.compat.reference.pieces import runs
from mindlayers.compat.reference.rounding import convert
from mindlayers.compat.tuned.chunks import CHUNK, SHARED_CHUNK, each
from mindlayers.compat.tuned.overrides.registry import overrides

_FLUSH_EVERY = 16  # steps
_WORTH_THREADS = 1 << 19  # elements
_COST_OF_A_RUN = 8192  # its calls to NumPy take as long as this many elements
_WORTH_JOINING = 8192  # up to this many elements, copying costs less than a rule's calls to NumPy

Flat = list[Array]  # a weight, its gradient and its states, each with one axis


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
) -> None:
    """A rule is elementwise, so neither joining nor cutting changes any bit of the result."""
    if skip is not None and skip.item():
        return
    keep_freed_memory()
    gain = 1.0 if factor is None else factor.item()

    def update(flat: Flat, step: int, dtype: str) -> None:
        weight, gradient, *state = flat
        gradient = gradient if gain == 1 else gradient * gain
        is_half = dtype in HALVES
        if is_half and weight.dtype == np.uint16:
            weight = Compact(weight)
        wide = widen(expanded(weight)) if is_half else weight
        new, new_state = rule(np, wide, gradient, tuple(state), settings, step)
        if is_half:
            weight[...] = convert(k, new, dtype)
        for old, value in zip(state, new_state):
            if value is not old:
                old[...] = value
            if step % _FLUSH_EVERY == 0:
                # A dead unit's moments decay to subnormals and stay there, which a CPU is slow at.
                old *= np.abs(old) >= np.finfo(old.dtype).tiny

    alike: dict[tuple[int, str, int, int, int], list[Flat]] = {}
    large, joined = [], 0
    for weight, gradient, state, counter, dtype in zip(
        map(stored_array, weights), gradients, states, steps, storage, strict=True
    ):
        step = counter.item() + 1
        counter.fill(step)
        is_small = weight.size <= _WORTH_JOINING
        # A rule with no state makes too few calls to repay the copies.
        if is_small and not state and weight.ndim and gain == 1 and dtype not in HALVES:
            rule(np, weight, gradient, (), settings, step)
            continue
        flat = [array.ravel() for array in (weight, gradient, *state)]
        if is_small:
            joined += weight.size
            kind = step, dtype, weight.itemsize, len(state), joined // CHUNK
            alike.setdefault(kind, []).append(flat)
        else:
            large.append((flat, step, dtype))
    for (step, dtype, *_), tensors in alike.items():
        if len(tensors) == 1:
            update(tensors[0], step, dtype)
        else:
            whole = [np.concatenate(parts) for parts in zip(*tensors)]
            update(whole, step, dtype)
            _copy_back(whole, tensors)
    if large:
        _in_runs(update, large)


def _copy_back(whole: Flat, tensors: list[Flat]) -> None:
    """Give each tensor its part of the joined weight and states."""
    start, written = 0, (0, *range(2, len(whole)))
    for flat in tensors:
        part = slice(start, start + len(flat[0]))
        for position in written:
            flat[position][...] = whole[position][part]
        start = part.stop


def _in_runs(
    update: Callable[[Flat, int, str], None], tensors: list[tuple[Flat, int, str]]
) -> None:
    """Update cache-sized runs of the tensors, over the cores if there are enough elements."""
    sizes = [len(flat[0]) for flat, _, _ in tensors]
    if sum(sizes) <= 2 * CHUNK:
        for tensor in tensors:
            update(*tensor)
        return

    def update_share(share: list[tuple[int, slice]]) -> None:
        for index, run in share:
            flat, step, dtype = tensors[index]
            update([array[run] for array in flat], step, dtype)

    each(update_share, _shares(sizes, available_threads() if sum(sizes) >= _WORTH_THREADS else 1))


def _shares(sizes: list[int], threads: int) -> list[list[tuple[int, slice]]]:
    """For each thread, runs of the tensors by index, with about as many elements for all."""
    # Threads need long runs, or they spend their time handing over the interpreter.
    length = 2 * (CHUNK if threads == 1 else SHARED_CHUNK)
    shares: list[list[tuple[int, slice]]] = [[] for _ in range(threads)]
    loads = [0] * threads
    for index, size in sorted(enumerate(sizes), key=lambda item: -item[1]):
        cuts = threads if size >= threads * 2 * CHUNK else 1
        for run in split_evenly(size, cuts * -(-size // (cuts * length))):
            lightest = loads.index(min(loads))
            shares[lightest].append((index, run))
            loads[lightest] += run.stop - run.start + _COST_OF_A_RUN
    return shares


@overrides(optimizers.squared_norm)
def squared_norm(k: Context, gradients: Sequence[Array]) -> Array:
    total = 0.0
    for gradient in gradients:
        flat = gradient.ravel()
        for run in runs(flat.size, 1, CHUNK):
            piece = flat[run]
            part = float(piece.dot(piece))
            total += part if math.isfinite(part) else np.square(piece, dtype=np.float64).sum()
    return np.array([total])
