"""The table of cases, and the repeatable values that cases are made of."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.rounding import convert

Arguments: TypeAlias = tuple[Any, ...]


class Values:
    """Makes host arrays in one precision.

    If a real call has led to the check, `like` holds that call's arguments. Otherwise it is empty.
    """

    def __init__(self, precision: str, like: Arguments = ()) -> None:
        self.precision, self.like = precision, like
        self._random = np.random.default_rng(0)

    def floats(self, *shape: int, scale: float = 1.0, offset: float = 0.0) -> Array:
        return self.rounded(self._random.standard_normal(shape) * scale + offset)

    def between(self, low: float, high: float, *shape: int) -> Array:
        return self.rounded(self._random.uniform(low, high, shape))

    def huge(self, *shape: int) -> Array:
        """Values whose squares overflow float32, or float16 if they may be stored in that."""
        types = [a.dtype.name for a in self.like if hasattr(a, "strides")] or [self.precision]
        if "float16" in types:
            return self.floats(*shape, scale=1e3, offset=2e3)
        wide = Values("float32") if self.precision == "float16" else self
        return wide.floats(*shape, scale=1e25, offset=2e25)

    def ids(self, count: int, *shape: int) -> Array:
        """Integers from 0 up to `count`."""
        return self._random.integers(count, size=shape)

    def flags(self, *shape: int) -> Array:
        return self._random.random(shape) < 0.7

    def rounded(self, array: Array) -> Array:
        return convert(Context(), np.asarray(array), self.precision)

    def result(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        """What a reference kernel gives, for the case of a backward kernel to start from."""
        return kernel(Context(precision=self.precision), *arguments)


class Rounded(NamedTuple):
    """A case whose results are rounded to `precision`, although their type does not show it."""

    precision: str
    arguments: Arguments


Maker: TypeAlias = Callable[[Values], Iterable[Arguments]]


class Cases(NamedTuple):
    kernel: Callable[..., Any]
    make: Maker
    multiplies: bool
    compared: Callable[[Any], Any] | None


CASES: dict[str, Cases] = {}


def cases_of(
    *kernels: Callable[..., Any],
    multiplies: bool = False,
    compared: Callable[[Any], Any] | None = None,
) -> Callable[[Maker], Maker]:
    """Decorate a function that yields arguments for these kernels, without the context.

    `multiplies` allows for tensor cores, which round what they multiply. `compared` picks the part
    of a result that all back ends have to agree on.
    """

    def register(make: Maker) -> Maker:
        for kernel in kernels:
            CASES[kernel.__name__] = Cases(kernel, make, multiplies, compared)
        return make

    return register
