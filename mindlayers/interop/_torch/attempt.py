"""One run through a module, which builds a graph for it and for each module inside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from mindlayers._core import scope
from mindlayers._core.dims import Dim
from mindlayers._core.graph import Graph
from mindlayers._core.layer import Layer
from mindlayers._core.program import Value
from mindlayers._core.sequential import Sequential
from mindlayers._core.structure import join, leaves
from mindlayers._core.symbolic import Input, Tracer
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError
from mindlayers.interop._torch.calls import PLAIN_FORWARDS, call_layer, sizes_required
from mindlayers.interop._torch.example import (
    Unsupported,
    dtype_name,
    named_tensors,
    tensors_in,
    twin,
)
from mindlayers.interop._torch.following import Follower
from mindlayers.interop._torch.parts import Parts, own_state
from mindlayers.interop._torch.sizes import Sizes, has_free_size

_GIVE_VIEWS = nn.Flatten, nn.Identity, nn.Unflatten


@dataclass
class Concessions:
    """What earlier attempts found that they could not have."""

    fixed_axes: set[str] = field(default_factory=set)
    inference_only: set[type] = field(default_factory=set)  # run with `training` false
    merged: set[Any] = field(default_factory=set)  # part of the caller's graph


class CannotStandAlone(Exception):
    """A module's call is no graph of its own: it is repeated, or shares more than tensors."""


@contextmanager
def _announced() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true: libraries then avoid reading tensors' values."""
    before = getattr(torch.compiler, "_is_compiling_flag", False)
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def kind_of(module: Any) -> Any:
    """A concession reaches all modules of a class, except that chains differ from one another."""
    return id(module) if type(module) is nn.Sequential else type(module)


class Attempt:
    def __init__(
        self, root: Any, parts: Parts, concessions: Concessions, reverse: Any = None
    ) -> None:
        self.root, self.parts, self.concessions = root, parts, concessions
        self.sizes = Sizes(reverse)
        self.follower = Follower(parts.parameters, self.sizes)
        self.axes: dict[str, tuple[int, int]] = {}  # each free one's position and example size
        self.built: dict[int, Layer] = {}
        self.containers: list[Layer] = []
        self.running: list[Any] = []  # left as it was by a failure, to say where that happened

    def run(self, arguments: tuple[Any, ...]) -> Layer:
        inputs: dict[str, Input] = {}
        for name, x in named_tensors(self.root, arguments, {}).items():
            shape = [
                self._size("batch" if not inputs and not axis else f"{name}_{axis}", axis, size)
                for axis, size in enumerate(x.shape)
            ]
            inputs[name] = Input(shape, dtype_name(x.dtype))
            self.follower.bind(x, inputs[name])
        module = twin(self.root, self._intercept)
        # Under a tracer, what is computed from weights alone is recorded too.
        tracer = Tracer(training=True, inline=False)
        with scope.using(scope.tracer, tracer), _announced(), torch.enable_grad(), self.follower:
            outputs = self.follower.read(module(*arguments))
        if not all(isinstance(leaf, Tensor) for leaf in leaves(outputs)):
            outputs = _only_tensors(outputs)
        return self._container(self.root, Graph(inputs, outputs, names=self._names(self.root)))

    def _size(self, name: str, axis: int, size: int) -> Any:
        if name in self.concessions.fixed_axes:
            return size
        self.axes[name] = axis, size
        self.sizes.examples[name], self.sizes.origins[name] = size, Dim(name)
        return name

    def _intercept(self, module: Any, copy: Any) -> None:
        state = vars(copy)
        state["training"] = type(module) not in self.concessions.inference_only
        if id(module) in self.parts.layers:
            state["forward"] = partial(self._call_layer, module)
        else:
            plain = PLAIN_FORWARDS.get(type(module).forward)
            forward = partial(plain, copy) if plain else copy.forward
            state["forward"] = partial(self._call_module, module, forward)

    def _call_layer(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.follower.progress()
        self.running.append(module)
        layer = self.parts.layers[id(module)]
        inputs, keywords = self.follower.read((args, kwargs))
        first = next(leaves((inputs, keywords)))
        if not isinstance(first, Tensor) or isinstance(next(iter(args), None), tuple):
            raise Unsupported("it is given a packed sequence")
        if first._shape is not None:
            self.sizes.require(*sizes_required(layer, first.shape))
        result = self.follower.detached_if_asked(call_layer(module, layer, inputs, keywords))
        self.running.pop()
        if getattr(module, "inplace", False):
            return self.follower.changed(args[0], result)
        result = self.follower.stand_in(result)
        if args and isinstance(module, _GIVE_VIEWS):
            self.follower.aliases.share(args[0], result)
        return result

    def _call_module(self, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append(module)
        if module is self.root or kind_of(module) in self.concessions.merged:
            result = forward(*args, **kwargs)
        else:
            result = self._call_alone(module, forward, args, kwargs)
        self.running.pop()
        return result

    def _call_alone(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        follower = self.follower
        named = named_tensors(module, args, kwargs).items()
        # A tensor passed twice is one input, and constants stay inside.
        given = {id(x): (name, x) for name, x in reversed(named) if follower.involves(x)}
        given = dict(reversed(given.items()))
        if id(module) in self.built or has_free_size((args, kwargs)):
            raise CannotStandAlone
        outer = {key: follower.ours(x) for key, (_, x) in given.items()}
        inner = {key: self._input_like(x) for key, x in outer.items()}
        follower.values.update(inner)
        returned = forward(*args, **kwargs)
        outputs = follower.read(returned)
        names = self._names(module)
        try:
            graph = Graph({given[key][0]: x for key, x in inner.items()}, outputs, names=names)
        except MindLayersError:
            raise CannotStandAlone from None
        layer = self.built[id(module)] = self._container(module, graph)
        changed = any(follower.values[key] is not x for key, x in inner.items())
        if changed or len(graph.parts) > len(names):
            raise CannotStandAlone
        follower.values.update(outer)
        results = follower.stand_in(layer(*outer.values()))
        for original, result in zip(tensors_in(returned), tensors_in(results)):
            follower.aliases.share(original, result)
        return results

    def _input_like(self, x: Tensor) -> Input:
        def named(size: Any) -> Any:
            if not isinstance(size, Dim) or isinstance(size.expression, str):
                return size
            origins, origin = self.sizes.origins, self.sizes.rooted(size)
            name = next((n for n, o in origins.items() if o == origin), f"size_{len(origins)}")
            origins[name] = origin
            return name

        return Input(None if x._shape is None else [*map(named, x.shape)], x.dtype)

    def _names(self, module: Any, path: str = "") -> dict[str, Any]:
        """Everything that a module holds, used or not, so that a state dict still fits."""
        if (layer := self.parts.layers.get(id(module))) is not None:
            return dict(layer._members)
        parameters = self.parts.parameters
        names: dict[str, Any] = {
            join(path, name): parameters[id(x)] for name, x in own_state(module).items()
        }
        for name, child in module._modules.items():
            whole = self.parts.layers.get(id(child), self.built.get(id(child)))
            if whole is not None:
                names[join(path, name)] = whole
            elif child is not None:
                names.update(self._names(child, join(path, name)))
        return names

    def _container(self, module: Any, graph: Graph) -> Layer:
        """The graph, or for a plain chain of its children a `Sequential`."""
        self.containers.append(graph)
        parts: dict[str, Any] = graph.parts
        program = graph.program
        chain: list[Any] = [
            (part, (Value(place),), {}) for place, part in enumerate(parts.values())
        ]
        if (
            type(module).forward is not nn.Sequential.forward
            or list(parts) != list(module._modules)
            or [step[:3] for step in program.steps] != chain
            or program.outputs != Value(len(chain))
        ):
            return graph
        numbered = list(parts) == [str(place) for place in range(len(parts))]
        self.containers.append(Sequential(list(parts.values()) if numbered else parts))
        return self.containers[-1]


def _only_tensors(outputs: Any) -> Any:
    """A graph gives tensors only, so the None of an optional output is left out."""
    if isinstance(outputs, dict):
        return {key: _only_tensors(item) for key, item in outputs.items() if item is not None}
    if isinstance(outputs, tuple | list):
        return tuple(_only_tensors(item) for item in outputs if item is not None)
    return outputs
