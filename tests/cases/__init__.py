"""A small example of every layer and op. Each module beside this one lists its own in `CASES`.

Every case goes through `check_layer`, the golden files, the GPU and ONNX export.
"""

import importlib
import pkgutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import mindlayers as ml


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable[[], ml.Layer]
    inputs: tuple
    options: dict = field(default_factory=dict)  # keywords for check_layer

    def build(self):
        ml.seed(0)
        return self.make()


def layer_case(name, make, *inputs, **options):
    return Case(name, make, inputs, options)


def op_case(name, function, *inputs, **options):
    """A graph that applies `function` to inputs of exactly these shapes."""

    def make():
        symbols = tuple(ml.Input(x.shape, x.dtype) for x in inputs)
        return ml.Graph(symbols, function(*symbols))

    return Case(f"ops.{name}", make, inputs, {"batch_independent": False, **options})


def floats(*shape, seed=0, low=-2.0, high=2.0):
    """Repeatable float32 values, spread out so that none are tied."""
    count = int(np.prod(shape))
    order = np.random.RandomState(zlib.crc32(repr((shape, seed)).encode())).permutation(count)
    return (low + (high - low) * (order + 0.37) / max(count, 1)).astype(np.float32).reshape(shape)


def integers(high, *shape, seed=0):
    return np.random.RandomState(seed).randint(high, size=shape).astype(np.int64)


def all_cases():
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return [case for module in modules for case in module.CASES]
