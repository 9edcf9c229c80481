"""What the rule for one class of layer is given, and the pieces that rules are made of."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindlayers import layers, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.building import parameter
from mindlayers.interop._common.records import Record
from mindlayers.interop._mindseye.structure import Entry, Survey
from mindlayers.interop._mindseye.tensors import TensorReader

Era: TypeAlias = Literal["auto", "old", "new"]

_PRECISIONS = {"Double": "float64", "Float": "float32"}
_IMAGE_AXES = ("batch", "bands", "height", "width")


@dataclass
class Reading:
    """What holds for a whole file."""

    tensors: TensorReader
    survey: Survey
    dense_order: Era
    pooling: Era


class Spec(Record):
    """One layer's settings, and the number of inputs that its network gives it, if any."""

    def __init__(self, entry: Entry, reading: Reading, arity: int | None) -> None:
        super().__init__(entry.record.values, entry.record.place)
        self.kind = entry.kind
        self.reading = reading
        self.arity = arity
        # Only files from when double was the default leave the precision out.
        self.precision = entry.package_precision or "float64"
        if entry.kind.startswith("cudnn.") and "precision" in self:
            self.precision = self.choice("precision", _PRECISIONS)
        self._weights: dict[str, Parameter] = {}

    def tensor(self, key: str) -> NDArray[np.float64]:
        array = self.reading.tensors.read(self.get(key), self.at(key))
        if not array.size:
            raise self.unexpected(key, "at least one value")
        return array

    def flat(self, key: str, size: int) -> NDArray[np.float64]:
        array = self.tensor(key)
        if array.size != size:
            raise self.error(f"expected {key} to hold {size:,} values, found {array.size:,}")
        return array.ravel()

    def parameter(self, values: ArrayLike) -> Parameter:
        return parameter(values, self.precision)

    def weight(self, name: str, values: ArrayLike) -> Parameter:
        """A parameter that a formula reads directly."""
        self._weights[name] = self.parameter(values)
        return self._weights[name]

    def per_axis(self, stem: str, default: int | None = None, **low: int) -> tuple[int, int]:
        """The setting for the height, then for the width."""
        return self.integer(stem + "Y", default, **low), self.integer(stem + "X", default, **low)

    def scaled(self, x: Tensor) -> Tensor:
        alpha = self.number("alpha", 1.0)
        return x if alpha == 1 else x * alpha

    def graph(self, function: Callable[..., Tensor], images: bool = False) -> Graph:
        """A layer that computes `function(self, *inputs)`, on images or on any shape."""
        names = list(inspect.signature(function).parameters)[1:]
        inputs = {
            name: Input(_shape(name, names) if images else None, self.precision) for name in names
        }
        output = function(self, *inputs.values())
        return Graph(inputs, output, names=self._weights)


def _shape(name: str, names: list[str]) -> tuple[str, ...]:
    return _IMAGE_AXES if len(names) == 1 else tuple(f"{name}_{axis}" for axis in _IMAGE_AXES)


Rule: TypeAlias = Callable[[Spec], Layer]


def formula(function: Callable[..., Tensor]) -> Rule:
    """The rule of a layer that is `function(spec, *inputs)`, whatever their shapes."""
    return lambda spec: spec.graph(function)


def image_formula(function: Callable[..., Tensor]) -> Rule:
    """The same for images, whose free sizes the function can compute with."""
    return lambda spec: spec.graph(function, images=True)


def rows(x: Tensor) -> Any:
    """Each sample as its flat elements."""
    return layers.Flatten()(x)


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Unlike a reshape to `ops.shape(x)`, this lets the shape be inferred from the input's."""
    shaped: Tensor = layers.Add(flat=True)(ops.zeros_like(x), y)
    return shaped
