"""One run through a module in one mode, which records it and each module inside it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import NoneType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from mindlayers import ops
from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.symbolic import Input, Tracer
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError
from mindlayers._ir.dims import Dim, shapes_differ
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._torch.aliases import View, place_of
from mindlayers.interop._torch.calls import PLAIN_FORWARDS, call_layer, sizes_required
from mindlayers.interop._torch.draws import is_random
from mindlayers.interop._torch.example import (
    READS_VALUES,
    Example,
    Unsupported,
    copied,
    named_tensors,
    tensors_in,
    with_tensors,
)
from mindlayers.interop._torch.following import Follower
from mindlayers.interop._torch.gradients import intercepting_functions
from mindlayers.interop._torch.packing import is_packed
from mindlayers.interop._torch.recording import (
    CannotStandAlone,
    Concessions,
    Recording,
    kind_of,
    only_tensors,
)
from mindlayers.interop._torch.sizes import has_free_size
from mindlayers.ops._norms import _moving_average

_GIVE_VIEWS = nn.Flatten, nn.Identity, nn.Unflatten


@contextmanager
def _announced() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true: libraries then avoid reading tensors' values."""
    # Code that imported the function by name sees only the flag, which later releases lack.
    with patch.multiple(
        torch.compiler, is_compiling=lambda: True, _is_compiling_flag=True, create=True
    ):
        yield


def _is_opaque(argument: Any) -> bool:
    """Whether an argument holds something that cannot be an input of a graph."""
    return has_free_size(argument) or is_packed([argument])


class Attempt:
    def __init__(self, follower: Follower, concessions: Concessions, training: bool) -> None:
        self.follower, self.parts, self.sizes = follower, follower.parts, follower.sizes
        self.concessions, self.training = concessions, training
        follower.attention.is_training = training
        # Under a tracer, what is computed from weights alone is recorded too.
        self.tracer = Tracer(training=True, inline=False)
        self.recordings: dict[int, Recording] = {}
        self.built: dict[int, Layer] = {}  # graphs that stand in for the modules meanwhile
        self.running: list[Any] = []  # left as it was by a failure, to say where that happened
        self._effective: set[int] = set()  # the graphs to call even if their outputs are unused
        self._stored: dict[int, Tensor] = {}  # the last value recorded for each changed buffer

    def run(self, example: Example, switch: Callable[[], None]) -> None:
        """Record `switch` and the module, which this changes: it must be restored afterwards."""
        root, follower = self.parts.root, self.follower
        inputs, arguments = self.concessions.inputs(example), copied(example.arguments)
        for x, symbolic in zip(tensors_in(arguments), inputs.values()):
            follower.bind(x, symbolic)
        for module in root.modules():
            self._intercept(module)
        with (
            scope.using(scope.tracer, self.tracer),
            _announced(),
            torch.enable_grad(),
            intercepting_functions(follower.involves, follower.apply),
            follower,
        ):
            switch()
            outputs = map_leaves(self._squeezed_again, follower.read(example.call(root, arguments)))
            self._record(root, inputs, only_tensors(outputs), (0, 0, 0))

    def _squeezed_again(self, y: Any) -> Any:
        """Make an output of `squeeze()` also lose the free axes that turn out to have size 1."""
        shape = [*map(self.sizes.rooted, getattr(y, "_shape", None) or ())]
        return ops.squeeze(y) if str(shape) in self.follower.squeezed else y

    def _intercept(self, module: Any) -> None:
        # A backward hook is left to the check of the gradients, which shows whether it matters.
        vars(module).update(_backward_hooks={}, _backward_pre_hooks={})
        plain = PLAIN_FORWARDS.get(type(module).forward)
        forward = partial(plain, module) if plain else module.forward
        call = self._call_layer if id(module) in self.parts.layers else self._call_module

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if not torch._C._is_torch_function_mode_enabled():  # a custom gradient is being tried
                return forward(*args, **kwargs)
            self.running.append(module)
            skipped = self.follower.skips.take()
            given = None if skipped is None else self.follower.read(tensors_in((args, kwargs))[0])
            result = call(module, forward, args, kwargs)
            self.follower.skips.require_settled()
            self.running.pop()
            return result if skipped is None else self._unless(skipped, given, result)

        vars(module)["forward"] = intercepted

    def _unless(self, skipped: Tensor, given: Any, result: Any) -> Any:
        """A module's result, with its input in place of its first output where it is skipped."""
        first = tensors_in(result)[0]
        output = self.follower.read(first)
        if output.ndim != given.ndim or shapes_differ(output.shape, given.shape):
            raise Unsupported(READS_VALUES)
        chosen = self.follower.stand_in(ops.where(skipped, given, output))
        return with_tensors(lambda y: chosen if y is first else y, result)

    def _call_layer(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        self.follower.progress()
        if any(self._changed_state(module)):  # our layer would read the stored weights
            return forward(*args, **kwargs)
        layer = self.parts.layers[id(module)]
        if is_packed(args):
            return self.follower.packing.through(module, layer, *args, **kwargs)
        inputs, keywords = self.follower.read((args, kwargs))
        first = next(leaves((inputs, keywords)))
        if not isinstance(first, Tensor):
            return forward(*args, **kwargs)
        if first._shape is not None:
            self.sizes.require(*sizes_required(layer, first.shape))
        result = self.follower.detached_if_asked(call_layer(module, layer, inputs, keywords))
        if getattr(module, "inplace", False):
            return self.follower.changed(args[0], result)
        result = self.follower.stand_in(result)
        if args and isinstance(module, _GIVE_VIEWS):
            place = place_of("flatten") if isinstance(module, nn.Flatten) else None
            view = View(args[0], layer, isinstance(module, nn.Identity), place=place)
            self.follower.aliases.add(result, view)
        return result

    def _call_module(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if module is self.parts.root or kind_of(module) in self.concessions.merged:
            return forward(*args, **kwargs)
        follower = self.follower
        named = named_tensors(module, args, kwargs).items()
        # A tensor passed twice is one input, and constants stay inside.
        given = {id(x): (name, x) for name, x in reversed(named) if follower.involves(x)}
        given = dict(reversed(given.items()))
        if id(module) in self.built or any(map(_is_opaque, (*args, *kwargs.values()))):
            raise CannotStandAlone(module)
        outer = {key: follower.read(x) for key, (_, x) in given.items()}
        inner = {key: self._input_like(x) for key, x in outer.items()}
        follower.values.update(inner)
        earlier = tuple(map(len, self._findings()))
        returned = forward(*args, **kwargs)
        inputs = {given[key][0]: x for key, x in inner.items()}
        if any(id(x) in follower.aliases.unreadable for x in tensors_in(returned)):
            raise CannotStandAlone(module)
        try:
            outputs = only_tensors(follower.read(returned), (NoneType, int, float, str))
            graph = self._record(module, inputs, outputs, earlier)
        except MindLayersError:
            raise CannotStandAlone(module) from None
        changed = any(follower.values[key] is not x for key, x in inner.items())
        if changed or len(graph.parts) > len(self.parts.names(module, self.built)):
            raise CannotStandAlone(module)
        follower.values.update(outer)
        results = graph(*outer.values())
        if id(graph) in self._effective:
            self.tracer.updates += [y._origin[0] for y in leaves(results)][:1]
        each = leaves(follower.stand_in(results))
        results = with_tensors(lambda _: next(each), returned)
        # A change in place cannot cross the edge of a graph.
        roots = [follower.aliases.root_of(x) for x in tensors_in(((args, kwargs), returned))]
        for original, result in zip(tensors_in(returned), tensors_in(results)):
            root = follower.aliases.root_of(original)
            if id(root) in self.parts.parameters or sum(root is other for other in roots) > 1:
                follower.aliases.add(result, View(original, CannotStandAlone(module)))
        return results

    def _input_like(self, x: Tensor) -> Input:
        def named(size: Any) -> Any:
            if not isinstance(size, Dim) or isinstance(size.expression, str):
                return size
            origins, origin = self.sizes.origins, self.sizes.rooted(size)
            known = (n for n, o in origins.items() if str(o) == str(origin))
            name = next(known, f"size_{len(origins)}")
            origins[name] = origin
            return name

        return Input(None if x._shape is None else [*map(named, x.shape)], x.dtype)

    def _findings(self) -> tuple[list[Any], ...]:
        """What has been found beside the steps, and has not yet gone into a recording."""
        return self.tracer.updates, self.sizes.conditions, self.follower.lost_gradients

    def _record(self, module: Any, inputs: Any, outputs: Any, earlier: tuple[int, ...]) -> Graph:
        if self.training:
            self._store_changes(module)
        updates, conditions, lost = (found[n:] for found, n in zip(self._findings(), earlier))
        for found, count in zip(self._findings(), earlier):
            del found[count:]
        self.follower.attention.check(outputs, updates)
        graph = Graph(inputs, outputs, names=self.parts.names(module, self.built))
        self.built[id(module)] = graph
        if updates or conditions:
            self._effective.add(id(graph))
        trace = linearize(inputs, outputs, updates)
        if not self.training and any(map(is_random, trace.steps)):
            raise Unsupported("it is random in inference")
        free = {str(size) for x in inputs.values() for size in x._shape or ()}
        if not all(free >= set(condition.local_axes()) for condition in conditions):
            raise CannotStandAlone(module)
        modules = {id(self.built[key]): r.module for key, r in self.recordings.items()}
        steps = [s._replace(target=modules.get(id(s.target), s.target)) for s in trace.steps]
        trace = trace.with_steps(steps)
        self.recordings[id(module)] = Recording(module, trace, conditions, lost)
        return graph

    def _changed_state(self, module: Any) -> Iterator[tuple[Any, str, Any]]:
        """The weights and buffers inside a module that this run has changed or replaced."""
        for holder in module.modules():
            for name, x in self.parts.state.get(id(holder), {}).items():
                if id(x) in self.follower.written or getattr(holder, name, None) is not x:
                    yield holder, name, x

    def _store_changes(self, module: Any) -> None:
        """Record the updates that give changed weights and buffers their new values."""
        for holder, name, x in self._changed_state(module):
            parameter, value = (
                self.parts.parameters[id(x)],
                self.follower.read(getattr(holder, name)),
            )
            if value is parameter or value is self._stored.get(id(x)):
                continue
            if value is None or str(value._shape) != str(parameter.shape) or parameter._frozen:
                raise Unsupported(f"it changes {name!r} in a way that cannot be stored")
            self._stored[id(x)] = value
            value = ops.stop_gradient(value)
            _moving_average(parameter, value, None, momentum=1.0, values=1, unbias=False)
