"""What the rule for one layer is given: its share of the coefficients, and a place in the graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from numpy.typing import ArrayLike, NDArray

from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import printable
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.building import Parts, parameter
from mindlayers.interop._dl4j.config import Typed


@dataclass
class Build:
    """What holds for a whole file."""

    coefficients: NDArray[Any]
    precision: str
    used: int = 0
    parts: Parts = field(default_factory=Parts)
    weights: list[Parameter] = field(default_factory=list)
    # What DL4J would also do in training. For a frozen layer it maps to that layer's name.
    omissions: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    build: Build
    name: str
    conf: Typed
    drops_weights: bool = False  # whether an old `dropOut` is meant for the weights
    is_frozen: bool = False

    def within(self, conf: Typed, suffix: str = "") -> "Site":
        return replace(self, name=self.name + suffix, conf=conf)

    def sizes(self) -> tuple[int, int]:
        conf = self.conf
        ins, outs = conf.spelling("nin", "nIn"), conf.spelling("nout", "nOut")
        return conf.integer(ins, low=1), conf.integer(outs, low=1)

    def take(self, *shape: int, order: Literal["C", "F"] = "C") -> NDArray[Any]:
        """The next coefficients."""
        build, size = self.build, math.prod(shape)
        if build.used + size > build.coefficients.size:
            raise self.conf.error(
                f"needs {size:,} coefficients for the shape {shape}, but only"
                f" {build.coefficients.size - build.used:,} of {build.coefficients.size:,} are left"
            )
        build.used += size
        return build.coefficients[build.used - size : build.used].reshape(shape, order=order)

    def leave_out(self, what: str) -> None:
        """Note something that DL4J does to this layer in training, and that we cannot.

        In a frozen layer it matters only once the user unfreezes that.
        """
        cause = f"the {what} of the DL4J layer {self.name!r} is left out"
        self.build.omissions[cause] = printable(self.name) if self.is_frozen else None

    def parameter(self, values: ArrayLike) -> Parameter:
        self.build.weights.append(parameter(values, self.build.precision))
        self.build.weights[-1].trainable = not self.is_frozen
        return self.build.weights[-1]

    def bias(self, size: int) -> Parameter | None:
        return self.parameter(self.take(size)) if self.conf.flag("hasBias", True) else None

    def apply(self, layer: Layer, x: Tensor, suffix: str = "") -> Tensor:
        self.build.parts.add(self.name + suffix, layer)
        result: Tensor = layer(x)
        return result


class Rule(NamedTuple):
    function: Callable[..., Tensor]  # from a site and the inputs to the output
    rank: int | None = None  # of the input, if only one will do
