"""A model's plans, kept for as long as its precisions and its device stay the same."""

from __future__ import annotations

import logging
import math
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mindlayers._backends import Backend
from mindlayers._compile.admission import Extent, Scope, compile_admission
from mindlayers._compile.backoff import Backoff
from mindlayers._compile.plan import Plan
from mindlayers._compile.sizes import FREEDOMS, Layout, guarded_sizes
from mindlayers._context import scope
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import TraceError
from mindlayers._ir.dims import Dim
from mindlayers._ir.guards import Guards
from mindlayers._ir.program import Program
from mindlayers._module import precision
from mindlayers._module.attributes import has_custom_code
from mindlayers._module.module import Module
from mindlayers._module.raw_routes import has_raw_input
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

Sizes: TypeAlias = Sequence[Any]
TraceAt: TypeAlias = Callable[[Sizes], Program]  # traces a call with these sizes, which may be free

_MOST_PLANS = 32
_MOST_SHORTCUTS = 64
# A model that needs this many plans has sizes that keep changing, and compiling for each would cost
# more than it saves. From then on a small call gets a plan only if it keeps coming.
_MANY_PLANS = 8
_CALLS_WORTH_A_PLAN = 4
_CALLS_WORTH_AN_EVICTION = 32
_MOST_COUNTED_CALLS = 512
_SMALL_CALL = 32 << 20  # bytes of activations


class _Entry(NamedTuple):
    signature: Hashable
    sizes: Sizes  # of the call that was traced
    admit: Callable[..., Extent | None]
    plan: Plan | None


class Plans:
    """The plans of one model.

    It holds no reference to the model, so that dropping the model frees both at once. A *signature*
    stands for all that a trace depends on apart from sizes, such as ranks and dtypes.
    """

    def __init__(self, model: Module, backend: Backend) -> None:
        self.backend = backend
        self.checked_at = scope.Changes.values
        self.has_custom_code, self.has_halves = has_custom_code(model), precision.has_halves(model)
        self.has_raw_input = has_raw_input(model)
        self.backoff = Backoff()
        layers = layers_in(model)
        self._precisions = [(weakref.ref(layer), layer.precision) for layer in layers]
        self._spans_devices = not backend.is_pure_numpy and any(x._host_only for x in layers)
        self._versions: dict[int, tuple[weakref.ref[Tensor], int, str]] = {}  # by the tensor's key
        self._watch(model.parameters())
        # Tracing works out at once whatever follows from a small constant alone.
        self._watch([getattr(layer, name) for layer in layers for name in layer._fields])
        self._entries: list[_Entry] = []  # oldest first
        self._by_signature: dict[Hashable, list[_Entry]] = {}
        self._calls_without_plan: Counter[int] = Counter()  # by a hash of signature and sizes
        self._bytes_per_element = 0.0  # the most activations that an input's element has led to
        # For small calls of one array, by its shape and type: a function that gives a new array.
        self.shortcuts: dict[Hashable, Callable[[Any], list[Any]]] = {}
        self._locks: dict[int, threading.RLock] = {}

    @property
    def plans(self) -> list[Plan | None]:
        """The plans, oldest first. None stands for calls that cannot be traced."""
        return [entry.plan for entry in self._entries]

    @property
    def _lock(self) -> threading.RLock:
        """This process's lock. A forked child needs its own, as the parent's may stay held."""
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())

    def _watch(self, values: Any) -> None:
        for x in leaves(values):
            if isinstance(x, Tensor) and x._data is not None and x._key not in self._versions:
                self._versions[x._key] = weakref.ref(x), x._version, x._dtype

    def follow_changes(self) -> bool:
        """Bring the plans up to date with the weights. False means that they have to be remade."""
        now = scope.Changes.values
        with self._lock:
            for layer_reference, chosen in self._precisions:
                if (layer := layer_reference()) is not None and layer.precision != chosen:
                    return False
            changed = {}
            for key, (reference, version, dtype) in self._versions.items():
                if (tensor := reference()) is not None and tensor._version != version:
                    if not isinstance(tensor, Parameter) or tensor._dtype != dtype:
                        return False
                    changed[key] = reference, tensor._version, dtype
            if changed:
                self.shortcuts = {}
            try:
                for plan in filter(None, self.plans if changed else ()):
                    plan.follow_weights()
            except Exception:  # making the plans again shows whether the fault is real
                return False
            self._versions.update(changed)
            self.checked_at = now
        return True

    def find(self, signature: Hashable, sizes: Sizes) -> tuple[Plan | None, Extent] | None:
        """The plan that holds for a call and the call's extent, or None if none is known yet."""
        for _, _, admit, plan in self._by_signature.get(signature, ()):
            if (extent := admit(*sizes)) is not None:
                return plan, extent
        return None

    def note_shortcut(self, key: Hashable, plan: Plan, extent: Extent) -> None:
        if self.has_raw_input or self.has_halves or not plan.has_shortcut(extent):
            return
        with self._lock:  # so that the plan is not one for weights that were just replaced
            if len(self.shortcuts) < _MOST_SHORTCUTS:
                self.shortcuts[key] = plan.shortcut

    def add(
        self, signature: Hashable, sizes: Sizes, layout: Layout, trace_at: TraceAt
    ) -> tuple[Plan | None, Extent]:
        """Make the plan for a call. It is None if the call has to run op by op."""
        elements = max(1, sum(map(math.prod, layout.shapes(sizes))))
        with self._lock:
            if found := self.find(signature, sizes):  # another thread has made it meanwhile
                return found
            if self._spans_devices or not self._is_worth_a_plan(signature, sizes, elements):
                return None, (0, 0, 0)
            entry = self._compile(signature, sizes, layout, trace_at)
            self._keep(entry)
            extent = entry.admit(*sizes)
            assert extent is not None, "a trace holds for its own example"
            self._bytes_per_element = max(self._bytes_per_element, extent[2] / elements)
            return entry.plan, extent

    def _is_worth_a_plan(self, signature: Hashable, sizes: Sizes, elements: int) -> bool:
        if len(self._entries) < _MANY_PLANS or elements * self._bytes_per_element > _SMALL_CALL:
            return True
        calls, key = self._calls_without_plan, hash((signature, *sizes))
        if len(calls) >= _MOST_COUNTED_CALLS:
            calls.clear()
        calls[key] += 1
        is_full = len(self._entries) >= _MOST_PLANS
        if calls[key] < (_CALLS_WORTH_AN_EVICTION if is_full else _CALLS_WORTH_A_PLAN):
            return False
        del calls[key]
        return True

    def _keep(self, entry: _Entry) -> None:
        entries = [*self._entries, entry][-_MOST_PLANS:]
        by_signature: dict[Hashable, list[_Entry]] = {}
        for kept in reversed(entries):  # a later trace has learnt more about which sizes vary
            by_signature.setdefault(kept.signature, []).append(kept)
        self._entries, self._by_signature = entries, by_signature
        if len(entries) == _MOST_PLANS:
            self._versions = {k: v for k, v in self._versions.items() if v[0]() is not None}

    def _compile(
        self, signature: Hashable, sizes: Sizes, layout: Layout, trace_at: TraceAt
    ) -> _Entry:
        """Trace with as many free sizes as the model allows."""
        calls = [*(entry.sizes for entry in self._by_signature.get(signature, ())), sizes]
        failed: list[Scope] = []
        needs_values = False
        for freedom in FREEDOMS:
            guards = Guards()
            guarded = guarded_sizes(guards, layout, calls, freedom)
            try:
                traced = trace_at(guarded)
                # A user's forward may use weights that the model does not own.
                self._watch([traced.outputs, *((step.args, step.kwargs) for step in traced.steps)])
                plan = Plan(traced, _scope_of(guards, guarded), layout, self.backend)
                return _Entry(signature, sizes, plan.admit, plan)
            except Exception as error:  # if the fault is real, the plain route raises it
                self.backend.raise_if_out_of_memory(error)
                message = "predict found no plan with %s of the sizes free: %s"
                logging.getLogger("mindlayers").debug(message, freedom, error)
                failed.append(_scope_of(guards, guarded))
                needs_values = isinstance(error, TraceError)
            finally:
                guards.forget_sizes()
        # A model that reads values does so at other sizes too. Any other fault may be this call's.
        return _Entry(
            signature, sizes, compile_admission(failed[0 if needs_values else -1], None), None
        )


def _scope_of(guards: Guards, guarded: Sizes) -> Scope:
    sizes = [guards.settled(size) if type(size) is Dim else size for size in guarded]
    return Scope(sizes, guards.conditions())
