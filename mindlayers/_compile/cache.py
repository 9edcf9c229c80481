"""A model's plans, kept for as long as its weights, precisions and device stay the same."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from mindlayers._backends import HOST, Backend
from mindlayers._compile.batching import split_axes, with_batch
from mindlayers._compile.plan import Plan
from mindlayers._compile.schedule import InParts, Whole, count_parts
from mindlayers._context import scope
from mindlayers._core.linearize import Trace
from mindlayers._core.tensor import Tensor
from mindlayers._host.threads import split_evenly
from mindlayers._layer.layer import Layer
from mindlayers._module import precision
from mindlayers._module.attributes import has_custom_code
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

Schedule = Whole | InParts
TraceFor = Callable[[Any], Trace]  # traces the model for some arguments

_MOST_PLANS = 32


class Plans:
    """It holds no reference to the model, so that dropping the model frees both at once."""

    def __init__(self, model: Layer, backend: Backend) -> None:
        self.backend = backend
        self.checked_at = scope.Changes.values
        self.has_custom_code, self.has_halves = has_custom_code(model), precision.has_halves(model)
        layers = layers_in(model)
        self.precisions = [(weakref.ref(layer), layer.precision) for layer in layers]
        self.partly_on_host = backend is not HOST and any(layer._host_only for layer in layers)
        self.versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by key
        self._watch(model.parameters())
        # Tracing works out at once whatever follows from a small constant alone.
        self._watch([getattr(layer, name) for layer in layers for name in layer._fields])
        self.by_signature: dict[Hashable, Schedule | None] = {}
        self.shared: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._locks: dict[int, threading.RLock] = {}

    @property
    def lock(self) -> threading.RLock:
        """One for each process: a forked child lacks the thread that may hold its parent's."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _watch(self, values: Any) -> None:
        for leaf in leaves(values):
            if isinstance(leaf, Tensor) and leaf._data is not None:
                self.versions.setdefault(leaf._key, (weakref.ref(leaf), leaf._version))

    def still_fit(self) -> bool:
        now = scope.Changes.values
        with self.lock:
            for reference, version in self.versions.values():
                if (tensor := reference()) is not None and tensor._version != version:
                    return False
            for layer_reference, chosen in self.precisions:
                if (layer := layer_reference()) is not None and layer.precision != chosen:
                    return False
        self.checked_at = now
        return True

    def add(
        self, signature: Hashable, trace_for: TraceFor, arguments: Any, threads: int
    ) -> Schedule | None:
        """Find or make the schedule for these arguments; None if they have to run op by op."""
        with self.lock:
            if signature not in self.by_signature:
                try:
                    schedule: Schedule | None = self._schedule(trace_for, arguments, threads)
                except Exception as error:  # if the fault is real, the plain route raises it
                    self.backend.raise_if_out_of_memory(error)
                    logging.getLogger("mindlayers").debug("predict runs without a plan: %s", error)
                    schedule = None
                if len(self.by_signature) >= _MOST_PLANS:
                    del self.by_signature[next(iter(self.by_signature))]
                    self.versions = {k: v for k, v in self.versions.items() if v[0]() is not None}
                self.by_signature[signature] = schedule
            return self.by_signature[signature]

    def _schedule(self, trace_for: TraceFor, arguments: Any, threads: int) -> Schedule | None:
        if self.partly_on_host:
            return None
        whole = trace_for(arguments)
        # A user's forward may use weights that the model does not own.
        self._watch(([(node.args, node.kwargs) for node in whole.nodes], whole.program.outputs))
        shapes = [declared.shape or () for declared in whole.program.inputs]
        batch = shapes[0][0] if shapes and shapes[0] else 1
        parts = count_parts(whole, batch, self.backend, threads)
        sizes = sorted({part.stop - part.start for part in split_evenly(batch, parts)})
        traces = {batch: whole}

        def trace_at(rows: Any) -> Trace:
            if rows not in traces:
                traces[rows] = trace_for(with_batch(arguments, rows))
            return traces[rows]

        axes = split_axes(trace_at, batch, *sizes) if parts > 1 else None
        if axes is None:
            return Whole(Plan(whole, self.backend, self.shared))
        plans = {rows: Plan(traces[rows], self.backend, self.shared) for rows in sizes}
        outputs = [whole.specs[value.index] for value in leaves(whole.program.outputs)]
        batched = [shape[:1] == (batch,) for shape in shapes]
        return InParts(plans, batch, parts, batched, list(zip(outputs, axes)), self.backend is HOST)
