"""The rules for what lies between layers: a graph's other vertices, and preprocessors."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, count
from mindlayers.interop._dl4j.config import Typed
from mindlayers.interop._dl4j.site import Rule, Site

BATCH = "batch"

_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": ops.add,
    "Average": ops.add,
    "Subtract": ops.subtract,
    "Product": ops.multiply,
    "Max": ops.maximum,
}


def _merge(site: Site, *inputs: Tensor) -> Tensor:
    return ops.concatenate(inputs, site.conf.integer("mergeAxis", 1))


def _elementwise(site: Site, *inputs: Tensor) -> Tensor:
    y = reduce(site.conf.choice("op", _ELEMENTWISE), inputs)
    return y / len(inputs) if site.conf.text("op") == "Average" else y


def _subset(site: Site, x: Tensor) -> Tensor:
    first = site.conf.integer("from", low=0)
    return x[:, first : site.conf.integer("to", low=first) + 1]


JOINS = {"mergevertex": Rule(_merge), "elementwisevertex": Rule(_elementwise)}
RULES: dict[str, Rule] = {
    **JOINS,
    "subsetvertex": Rule(_subset),
    "scalevertex": Rule(lambda site, x: x * site.conf.number("scaleFactor")),
    "shiftvertex": Rule(lambda site, x: x + site.conf.number("shiftFactor")),
    "lasttimestepvertex": Rule(lambda site, x: x[:, :, -1], 3),
}


def image_shape(conf: Typed) -> tuple[int, ...]:
    return tuple(conf.integer(key, low=1) for key in ("numChannels", "inputHeight", "inputWidth"))


def _flat(x: Tensor) -> Tensor:
    return ops.reshape(x, (x.shape[0], count(x.shape[1:])))


def _steps_as_rows(x: Tensor) -> Tensor:
    """All sequences' first steps, then all their second steps, and so on."""
    if x.ndim != 3:
        return x
    batch, features, steps = x.shape
    return ops.reshape(ops.transpose(x, (2, 0, 1)), (steps * batch, features))


def _rows_as_steps(x: Tensor) -> Tensor:
    if x.ndim != 2:
        return x
    batch: Any = Dim(BATCH)
    return ops.transpose(ops.reshape(x, (x.shape[0] // batch, batch, x.shape[1])), (1, 2, 0))


def _as_images(conf: Typed, x: Tensor) -> Tensor:
    return x if x.ndim == 4 else ops.reshape(x, (x.shape[0], *image_shape(conf)))


# The sizes that a preprocessor states for its input are not needed, and real files get them wrong.
PREPROCESSORS: dict[str, Rule] = {
    "cnntofeedforward": Rule(lambda conf, x: _flat(x), 4),
    "cnntornn": Rule(lambda conf, x: _rows_as_steps(_flat(x)), 4),
    "feedforwardtocnn": Rule(_as_images, 2),
    "feedforwardtornn": Rule(lambda conf, x: _rows_as_steps(x), 2),
    "rnntocnn": Rule(lambda conf, x: _as_images(conf, _steps_as_rows(x)), 3),
    "rnntofeedforward": Rule(lambda conf, x: _steps_as_rows(x), 3),
}
