"""What the rule for one Keras layer is given: its settings, its weights and a place in a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers._ir.dims import expression_of, known
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._tree import join, leaves, map_leaves
from mindlayers.interop._common.building import parameter
from mindlayers.interop._keras.config import Spec
from mindlayers.interop._keras.files import Version

Config = dict[str, Any]
Arrange = Callable[[NDArray[Any]], NDArray[Any]]


class Rule(NamedTuple):
    """How to import one class. A setting or keyword that it does not list is refused."""

    function: Callable[..., Any]  # from a site and the call's arguments to the outputs
    reads: str = ""  # the settings that it implements for every value
    only: Mapping[str, tuple[Any, ...]] = {}  # the settings that it implements for these values
    # The names of its weights, in Keras's order. None takes whatever the file holds.
    weights: Callable[[Config], list[str]] | None = lambda config: []
    is_replacement: bool = False


@dataclass(eq=False)
class Flow:
    """A Keras tensor on its way through the graph, with its mask.

    Our layers want channels on axis 1. To spare a transposition around each of them, a tensor
    stays that way until a layer needs Keras's own layout.
    """

    tensor: Tensor
    is_moved: bool = False  # whether axis 1 is what Keras has last
    mask: Tensor | None = None

    @cached_property
    def plain(self) -> Tensor:
        """The tensor in Keras's layout."""
        return ops.moveaxis(self.tensor, 1, -1) if self.is_moved else self.tensor

    @cached_property
    def moved(self) -> Tensor:
        """The tensor with Keras's last axis as axis 1."""
        is_there = self.is_moved or self.tensor.ndim < 3
        return self.tensor if is_there else ops.moveaxis(self.tensor, -1, 1)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    def axis(self, axis: int) -> int:
        """Where an axis of Keras's layout lies in `tensor`."""
        if not -self.ndim <= axis < self.ndim:
            raise SettingError(f"there is no axis {axis} in a tensor of {self.ndim} axes")
        axis %= self.ndim
        if not self.is_moved or axis == 0:
            return axis
        return 1 if axis == self.ndim - 1 else axis + 1

    def like(self, tensor: Tensor) -> Flow:
        """Another tensor in this layout, with this mask."""
        return Flow(tensor, self.is_moved, self.mask)


@dataclass
class Build:
    """What holds for a whole file."""

    place: str
    version: Version
    precision: str
    rules: dict[Spec, Rule]
    replacements: Mapping[str, Callable[..., Any]]
    parameters: dict[tuple[Spec, str], Parameter] = field(default_factory=dict)
    roles: dict[Parameter, tuple[Spec, str]] = field(default_factory=dict)  # each one's source
    groups: dict[Any, tuple[Graph, Any]] = field(default_factory=dict)
    # The arguments of each call of `Site.leave_out`, with the layers that it concerns.
    omissions: dict[tuple[str, bool], list[Spec]] = field(default_factory=dict)
    calls: int = 0


@dataclass
class Scope:
    """The parts of one graph, while it is being built."""

    parts: dict[str, Layer | Parameter] = field(default_factory=dict)
    ends: dict[str, Any] = field(default_factory=dict)  # see `Graph.part_ends`
    makers: dict[int, tuple[Tensor, str]] = field(default_factory=dict)  # by the id of a result

    def graph(self, inputs: Any, outputs: Any, precision: str | None = None) -> Graph:
        graph = Graph(inputs, outputs, names=self.parts, precision=precision)
        graph._set_part_ends(self.ends)
        return graph


@contextmanager
def as_format_errors(place: str) -> Iterator[None]:
    """A setting that is missing, or of a wrong type or shape, is a fault of the file at `place`."""
    try:
        yield
    except FormatError:
        raise
    except MindLayersError as error:
        raise FormatError(f"{place}: {error}") from error.__cause__
    except KeyError as error:
        raise FormatError(f"{place}: {error} is missing") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise FormatError(f"{place}: is not as Keras writes it: {error}") from error


@dataclass(frozen=True)
class Site:
    build: Build
    scope: Scope
    spec: Spec
    name: str  # of the part that stands for the layer
    training: bool | None = None  # the mode, if a call has fixed it
    is_given_mask: bool = False  # whether the call has a keyword `mask`

    def __getitem__(self, setting: str) -> Any:
        return self.spec.config[setting]

    def get(self, setting: str, default: Any = None) -> Any:
        value = self.spec.config.get(setting)
        return default if value is None else value

    @property
    def is_keras_3(self) -> bool:
        return self.build.version >= (3, 0)

    def array(self, role: str) -> NDArray[Any]:
        return (self.spec.original or self.spec).arrays[role]

    def required(self, role: str, arrange: Arrange = np.asarray, key: str = "") -> Parameter:
        """A weight in our layout. Every call of the layer gets the same one.

        Where one array of Keras's is several weights of ours, each has a `key` of its own.
        """
        spec = self.spec.original or self.spec
        if (spec, key or role) not in self.build.parameters:
            weight = parameter(arrange(spec.arrays[role]), self.build.precision)
            weight.trainable = self.spec.trains
            self.build.parameters[spec, key or role] = weight
            self.build.roles[weight] = spec, role
        return self.build.parameters[spec, key or role]

    def weight(self, role: str, arrange: Arrange = np.asarray) -> Parameter | None:
        """As `required`, but None if the layer has no such weight."""
        is_there = role in (self.spec.original or self.spec).arrays
        return self.required(role, arrange) if is_there else None

    def fixed(self, key: str, values: NDArray[Any]) -> Parameter:
        """A value for a weight that our layer has and Keras's lacks. It never trains."""
        place = self.spec.original or self.spec, key
        if place not in self.build.parameters:
            self.build.parameters[place] = parameter(values, self.build.precision)
            self.build.parameters[place]._buffer = True
        return self.build.parameters[place]

    def constant(self, values: Any) -> NDArray[Any]:
        return np.asarray(values, self.build.precision)

    def floats(self, x: Tensor) -> Tensor:
        return x if x.dtype in FLOATS else ops.astype(x, self.build.precision)

    def channels_first(self, x: Flow) -> Flow:
        """The input of a layer that has a `data_format`, as our layers want it and with no mask."""
        if self.get("data_format", "channels_last") == "channels_last":
            return Flow(self.floats(x.moved), is_moved=True)
        return Flow(self.floats(x.plain))

    def is_random(self) -> bool:
        """Whether the noise of this layer acts in training. It may have been turned off."""
        if self.training:
            raise SettingError("it is called with training=True, so it would vary in `predict` too")
        return self.training is None

    def leave_out(self, what: str, unless_frozen: bool = False) -> None:
        """Note something that Keras does to this layer in training, and that we cannot.

        With `unless_frozen`, it matters only while a weight of the layer trains. The user may
        freeze or unfreeze the layer later, so its state in the file does not decide that.
        """
        self.build.omissions.setdefault((what, unless_frozen), []).append(self.spec)

    def apply(self, layer: Layer, *args: Any, part: str = "", **kwargs: Any) -> Any:
        """Call a layer that has the Keras layer's name, or is a named `part` of it."""
        key = stem = join(self.name, part) if part else self.name
        number = 1
        # A shared layer is one part, unless its calls need different layers of ours.
        while not _is_same(self.scope.parts.setdefault(key, layer), layer):
            number += 1
            key = f"{stem}#{number}"
        known_layer: Any = self.scope.parts[key]
        outputs = known_layer(*args, **kwargs)
        if isinstance(outputs, Tensor):
            self.scope.makers[id(outputs)] = outputs, key
        return outputs

    def group(self, function: Callable[..., Any], *args: Any, part: str = "") -> Any:
        """Call `function(site, *args)` as a graph of its own, which is one part of this one.

        The arguments and results are tensors, flows and plain values, in any containers.
        """
        given = [leaf for leaf in leaves(_unpacked(args)) if isinstance(leaf, Tensor)]
        stand_ins = _stand_ins(given)
        pending = iter(stand_ins)
        inner_args = _repacked(args, lambda _: next(pending))
        outline = repr(_repacked(inner_args, lambda x: (x.shape, x.dtype)))
        key = (self.spec.original or self.spec, part, function.__qualname__, self.training, outline)
        if key not in self.build.groups:
            scope = Scope()
            results = function(replace(self, scope=scope, name=""), *inner_args)
            self.build.groups[key] = _as_graph(scope, stand_ins, results)
        graph, slots = self.build.groups[key]
        outputs = [*given, *leaves(self.apply(graph, *given, part=part))]
        return map_leaves(lambda slot: _filled(slot, outputs), slots)

    def formula(self, function: Callable[..., Any], *args: Any, part: str = "") -> Any:
        """As `group`, for a function that needs no site."""

        def with_site(site: Site, *inner: Any) -> Any:
            return function(*inner)

        with_site.__qualname__ = getattr(function, "__qualname__", "")
        return self.group(with_site, *args, part=part)

    def mark_end(self, output: Flow) -> Flow:
        """Record which part gives the Keras layer's output, so that `up_to` ends there."""
        if not self.name or self.name in self.scope.ends:
            return output
        maker = self.scope.makers.get(id(output.tensor), (None, ""))[1]
        if maker != self.name and not maker.startswith((f"{self.name}.", f"{self.name}#")):
            part = "output" if self.name in self.scope.parts else ""
            return self.mark_end(
                output.like(self.apply(layers.Identity(), output.tensor, part=part))
            )
        axes = (0, *range(2, output.ndim), 1) if output.is_moved else ()
        if maker != self.name or axes:
            self.scope.ends[self.name] = maker, axes
        return output


def _is_same(first: Any, second: Layer) -> bool:
    return first is second or (first.parameters() == second.parameters() and first.equals(second))


def _unpacked(value: Any) -> Any:
    return map_leaves(lambda x: (x.tensor, x.mask) if isinstance(x, Flow) else x, value)


def _repacked(value: Any, swap: Callable[[Tensor], Any]) -> Any:
    """The same flows and containers, with `swap` of each tensor in the order of `_unpacked`."""

    def swapped(leaf: Any) -> Any:
        if isinstance(leaf, Flow):
            return Flow(swap(leaf.tensor), leaf.is_moved, swapped(leaf.mask))
        return swap(leaf) if isinstance(leaf, Tensor) else leaf

    return map_leaves(swapped, value)


def _stand_ins(tensors: list[Tensor]) -> list[Tensor]:
    """An `Input` like each tensor. Free sizes that are known to be equal get one name."""
    names: dict[Any, str] = {}

    def size(n: Any) -> Any:
        return n if known(n) else names.setdefault(expression_of(n), f"size_{len(names)}")

    return [Input([size(n) for n in x.shape], x.dtype) for x in tensors]


@dataclass(frozen=True)
class _Slot:
    """Where a result of a group lies, among the group's inputs followed by its outputs."""

    position: int


def _as_graph(scope: Scope, inputs: list[Tensor], results: Any) -> tuple[Graph, Any]:
    """The graph that gives these results, and the results with a slot in place of each tensor."""
    outputs: list[Tensor] = []

    def slot(x: Tensor) -> Any:
        outputs.append(x)
        return _Slot(len(inputs) + len(outputs) - 1)

    def slots(leaf: Any) -> Any:
        if not isinstance(leaf, Flow):
            return slot(leaf) if isinstance(leaf, Tensor) else leaf
        # A mask that only passes through need not be an output.
        passed: Any = next((_Slot(i) for i, x in enumerate(inputs) if x is leaf.mask), None)
        return Flow(slot(leaf.tensor), leaf.is_moved, passed or slots(leaf.mask))

    outline = map_leaves(slots, results)
    return scope.graph(inputs, outputs[0] if len(outputs) == 1 else tuple(outputs)), outline


def _filled(slot: Any, values: list[Tensor]) -> Any:
    if isinstance(slot, Flow):
        return Flow(_filled(slot.tensor, values), slot.is_moved, _filled(slot.mask, values))
    return values[slot.position] if isinstance(slot, _Slot) else slot
