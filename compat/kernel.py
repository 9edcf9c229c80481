"""How a kernel is declared, and how a call finds its route on a device.

A call goes to the back end's override of the kernel, or else to the reference version. Kernels may
overflow on the way to a right answer, so callers run them under `np.errstate(all="ignore")`.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from mindlayers._dtypes import Array

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


def _unchanged(array: Array) -> Array:
    return array


def _call(function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    return function(*args, **kwargs)


@dataclass(frozen=True)
class Context:
    """What a kernel knows about its call. It is every kernel's first argument, `k`.

    Back ends make these. The defaults run the reference kernels on NumPy.
    """

    xp: Any = np
    precision: str = "float32"  # tells bfloat16 from float32, which the arrays cannot
    taped: bool = False  # whether a backward pass may follow
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    reads_float16: bool = False  # whether the overrides take float16 arrays as they are
    upload: Callable[[Array], Array] = _unchanged  # brings a host array to the device
    run_in_numpy: Callable[..., Any] = _call  # runs a `host_kernel`, moving arrays if it must
    # If the device holds bfloat16 results in two bytes, the ops that take those as they are.
    bfloat16_readers: Collection[str] = ()


class Overrides(dict[str, Callable[..., Any]]):
    """A back end's replacements for reference kernels, by the kernels' names."""

    def of(self, reference: Callable[..., Any]) -> Callable[[F], F]:
        """Decorate a function that replaces `reference`. It declines with `NotImplemented`."""

        def register(function: F) -> F:
            self[reference.__name__] = function
            return function

        return register


def widen(value: Any) -> Any:
    """An array of float16, or a GPU's array of bfloat16, as float32; anything else as it is."""
    dtype = getattr(value, "dtype", None)
    return value.astype(np.float32) if dtype is not None and dtype.char in "eE" else value


def exact_kernel(
    reference: Callable[Concatenate[Context, P], R],
) -> Callable[Concatenate[Context, P], R]:
    """Declare a kernel that takes its arrays as they are, float16 included."""
    name = reference.__name__

    @functools.wraps(reference)
    def route(k: Context, /, *args: P.args, **kwargs: P.kwargs) -> R:
        override = k.overrides.get(name)
        if override is not None:
            result: R = override(k, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return reference(k, *args, **kwargs)

    return route


def kernel(reference: Callable[Concatenate[Context, P], R]) -> Callable[Concatenate[Context, P], R]:
    """Declare a kernel that computes in at least float32.

    Its positional float16 arrays are widened, except for an override that reads float16 itself.
    The result may be float16 or float32: the op rounds it.
    """
    name = reference.__name__
    call: Callable[..., R] = reference

    @functools.wraps(reference)
    def route(k: Context, /, *args: Any, **kwargs: Any) -> R:
        override = k.overrides.get(name)
        if override is None or not k.reads_float16:
            for value in args:
                if getattr(value, "itemsize", None) == 2:  # far quicker than comparing types
                    args = tuple(map(widen, args))
                    break
        if override is None:
            return call(k, *args, **kwargs)
        result: R = override(k, *args, **kwargs)
        return call(k, *map(widen, args), **kwargs) if result is NotImplemented else result

    return route


def host_kernel(
    reference: Callable[Concatenate[Context, P], R],
) -> Callable[Concatenate[Context, P], R]:
    """Declare a kernel that only NumPy can run. A GPU makes a round trip, with one warning."""

    @functools.wraps(reference)
    def in_numpy(k: Context, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return k.run_in_numpy(reference, k, *args, **kwargs)

    return kernel(in_numpy)
