"""Decides when a compiled program runs as a CUDA graph, and keeps its graphs.

A call that keeps repeating is run with ordinary launches, and then recorded. The next such call is
run both ways, and the graph is used from then on only if it gave the same bits. That call has new
inputs and new noise, so the comparison also finds whatever the graph has wrongly frozen.
"""

import logging
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.base import Backend, Work, to_host
from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.graph import Graph
from mindlayers._backends.cuda.launch import packed
from mindlayers._backends.cuda.overrides.copies import copy_each
from mindlayers._backends.cuda.snapshot import Snapshot
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, MindLayersWarning, brief_error

MOST_GRAPHS = 16  # of one program
SHARE_OF_CARD = 8  # all graphs together hold at most an eighth of its memory
_CALLS_WORTH_AN_EVICTION = 32
_MOST_PATIENCE = 256
_MOST_COUNTED_CALLS = 512

_all: weakref.WeakSet["GraphReplays"] = weakref.WeakSet()
_all_lock = threading.Lock()


class GraphReplays:
    """The graphs of one program. It records a call once it has been made `patience` times."""

    def __init__(self, backend: Backend, card: int, patience: int) -> None:
        self._backend, self._card = backend, card
        self._least_patience = self._patience = patience
        # The least recently used comes first. None stands for work that is never to be recorded.
        self._graphs: dict[Hashable, Graph | None] = {}
        self._calls: Counter[Hashable] = Counter()
        self._reads: list[weakref.ref[Any]] = []
        self._lock = threading.Lock()
        with _all_lock:
            _all.add(self)

    def to_host(self, work: Work) -> list[Array]:
        return self._run(work, lambda outputs, _: [_host_copy(y) for y in outputs])

    def on_device(self, work: Work, kept: int) -> list[Array]:
        def take(outputs: list[Array], are_the_graphs: bool) -> list[Array]:
            if not are_the_graphs:
                return outputs
            copies = [cupy.empty(y.shape, y.dtype) for y in outputs[:kept]]
            copy_each(self._backend.contexts["float32", False], outputs[:kept], copies)
            return [*copies, *outputs[kept:]]

        return self._run(work, take)

    def in_place(self, work: Work) -> list[Array] | None:
        if (key := self._key(work)) is None or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._changed_by(work, key)
        finally:
            self._lock.release()

    def number(self, value: float) -> Any:
        on_card = recording.number_on_card(value)
        recording.count_number()
        return value if on_card is None else on_card

    def _key(self, work: Work) -> Hashable:
        """None for a call that no graph can take."""
        self._backend.select()
        key = work.key, *map(self._described, work.inputs)
        return None if None in key[1:] or cupy.cuda.get_current_stream().ptr else key

    def _run(self, work: Work, take: Callable[[list[Array], bool], list[Array]]) -> list[Array]:
        if (key := self._key(work)) is None or not self._lock.acquire(blocking=False):
            return take(work.function(*work.inputs), False)
        try:
            return take(*self._outputs(work, key))
        finally:
            self._lock.release()

    def _described(self, x: Array) -> Hashable:
        """None for an input that a graph cannot take."""
        on_host = isinstance(x, np.ndarray)
        fits = on_host or (x.flags.c_contiguous and x.data.device_id == self._card)
        return (x.shape, x.dtype, on_host) if fits and x.dtype.isnative else None

    def _outputs(self, work: Work, key: Hashable) -> tuple[list[Array], bool]:
        """The work's outputs, and whether they are a graph's own arrays."""
        reads = work.reads()  # this variable keeps them alive during the replay
        self._follow(reads)
        graph = self._find(key)
        if isinstance(graph, Graph):
            try:
                outputs = graph.replay(work)
            except InputError:
                graph = None  # plain launches raise it again, and know in which layer
            else:
                return (outputs, True) if graph.is_trusted else self._compared(work, key, outputs)
        outputs = work.function(*work.inputs)
        if graph is _UNKNOWN:
            self._follow(work.reads())  # weights move to the card at their first use
            if self._is_worth_recording(key):
                self._record(work, key)
        return outputs, False

    def _changed_by(self, work: Work, key: Hashable) -> list[Array] | None:
        reads = work.reads()  # this variable keeps them alive during the replay
        self._follow(reads)
        graph = self._find(key)
        if graph is _UNKNOWN and self._is_worth_recording(key):
            if Snapshot.size_of(work.changes) > _room(self._card):
                self._graphs[key] = None  # there is no room to compare its first replay
                return None
            outputs = work.function(*work.inputs)
            self._follow(work.reads())
            self._record(work, key)
            return outputs
        if not isinstance(graph, Graph):
            return None
        try:
            if not graph.is_trusted:
                return self._compared_in_place(work, key, graph)
            copies = [cupy.empty(y.shape, y.dtype) for y in graph.outputs]  # before any change
            outputs = graph.replay(work)
        except InputError:
            return None  # the other route raises it again, and knows in which layer
        copy_each(self._backend.contexts["float32", False], outputs, copies)
        return copies

    def _compared_in_place(self, work: Work, key: Hashable, graph: Graph) -> list[Array] | None:
        """Replay, undo that, and run ordinary launches. Compare the results and changed arrays."""
        try:
            snapshot = Snapshot(self._backend.contexts["float32", False], work.changes)
        except MemoryError:
            self._graphs[key] = None
            return None
        try:
            replayed = graph.replay(work)
            snapshot.note_and_undo()
            plain = work.function(*work.inputs)
            if not _same_bits([*replayed, *snapshot.after], [*plain, *work.changes]):
                self._distrust(key)
            elif _differ(snapshot.before, snapshot.after):  # a skipped update proves nothing
                graph.is_trusted, self._patience = True, self._least_patience
        except BaseException:
            snapshot.undo()
            raise
        return plain

    def _find(self, key: Hashable) -> Any:
        """The graph, which becomes the most recently used, or None, or `_UNKNOWN`."""
        graph = self._graphs.pop(key, _UNKNOWN)
        if graph is not _UNKNOWN:
            self._graphs[key] = graph
        return graph

    def _follow(self, reads: Sequence[Any]) -> None:
        """Forget the graphs if they read other objects than these, or as soon as one is freed."""
        known = self._reads
        if len(known) != len(reads) or any(old() is not new for old, new in zip(known, reads)):
            self._graphs.clear()
            self._calls.clear()
            forget = partial(_clear, self._graphs)
            self._reads = [weakref.ref(item, forget) for item in reads]

    def _is_worth_recording(self, key: Hashable) -> bool:
        if len(self._calls) >= _MOST_COUNTED_CALLS:
            self._calls.clear()
        self._calls[key] += 1
        is_full = len(self._graphs) >= MOST_GRAPHS
        if self._calls[key] < max(self._patience, _CALLS_WORTH_AN_EVICTION * is_full):
            return False
        del self._calls[key]
        for oldest in list(self._graphs)[: int(is_full)]:
            self._graphs.pop(oldest, None)
        # Patience grows until a graph is used, in case weights or sizes never stay the same.
        self._patience = min(2 * self._patience, _MOST_PATIENCE)
        return True

    def _record(self, work: Work, key: Hashable) -> None:
        try:
            graph = Graph(self._backend, work, _room(self._card))
        except Exception as error:
            logging.getLogger("mindlayers").debug("no CUDA graph: %s", brief_error(error))
            graph = None
        self._graphs[key] = graph

    def _compared(self, work: Work, key: Hashable, replayed: list[Array]) -> tuple[Any, bool]:
        graph, plain = self._graphs.get(key), work.function(*work.inputs)
        if not _same_bits(replayed, list(map(self._backend.adopt, plain))):
            self._distrust(key)
        elif graph is not None:
            graph.is_trusted, self._patience = True, self._least_patience
        return plain, False

    def _distrust(self, key: Hashable) -> None:
        self._graphs[key] = None
        message = (
            "a CUDA graph gave other numbers than ordinary launches, so it is not used. "
            "The results are not affected, but these calls are slower"
        )
        warnings.warn(message, MindLayersWarning, stacklevel=3)


_UNKNOWN: Any = object()


def _clear(graphs: dict[Hashable, Graph | None], _: object) -> None:
    graphs.clear()


def _host_copy(array: Array) -> Array:
    host = to_host(array)
    return host.copy() if host is array else np.asarray(host, order="C")


def _same_bits(first: list[Array], second: list[Array]) -> bool:
    return not _differ(first, second)


def _differ(first: list[Array], second: list[Array]) -> bool:
    """Whether any bit differs. The card compares them, so only one byte is read back."""
    differ = cupy.zeros((), bool)
    for pair in zip(first, second, strict=True):
        if pair[0].size:
            one, other = (packed(array).reshape(-1).view(np.uint8) for array in pair)
            differ |= (one != other).any()
    return bool(differ.get())


def _on(card: int) -> list[GraphReplays]:
    with _all_lock:
        return [replays for replays in _all if replays._card == card]


def _room(card: int) -> int:
    """The bytes that one more graph may take. It leaves most of the free memory alone."""
    pool, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free += pool.free_bytes()
    if limit := pool.get_limit():
        free, total = min(free, limit - pool.used_bytes()), limit
    graphs = [graph for replays in _on(card) for graph in list(replays._graphs.values())]
    held = sum(graph.size for graph in graphs if graph is not None)
    return int(min(total // SHARE_OF_CARD - held, free // 4))


def forget_graphs(card: int) -> None:
    """Give the memory of all graphs back to the pool."""
    for replays in _on(card):
        replays._graphs.clear()
