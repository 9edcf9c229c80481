"""How a kernel is declared, and how a call finds its route on a device."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._errors import MindLayersWarning

P = ParamSpec("P")
R = TypeVar("R")

_HALF = np.dtype(np.float16)


def _unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True)
class Context:
    """What a kernel knows about its call. It is every kernel's first argument, `k`."""

    xp: Any = np
    precision: str = "float32"  # tells bfloat16 from float32, which the arrays cannot
    taped: bool = False  # whether a backward pass may follow
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    upload: Callable[[Array], Array] = _unchanged
    download: Callable[[Array], Array] = _unchanged

    @property
    def on_host(self) -> bool:
        return self.xp is np


def widen(value: Any) -> Any:
    """A float16 array as float32; anything else as it is."""
    dtype = getattr(value, "dtype", None)
    return value.astype(np.float32) if dtype is not None and dtype == _HALF else value


def _routed(portable: Callable[..., R], widens: bool) -> Callable[..., R]:
    name = portable.__name__

    @functools.wraps(portable)
    def route(k: Context, /, *args: Any, **kwargs: Any) -> R:
        if name in k.overrides:
            result: R = k.overrides[name](k, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return portable(k, *(map(widen, args) if widens else args), **kwargs)

    return route


def exact_kernel(
    portable: Callable[Concatenate[Context, P], R],
) -> Callable[Concatenate[Context, P], R]:
    """Declare a kernel that takes its arrays as they are, float16 included.

    A device may override it by name. An override that returns `NotImplemented` declines.
    """
    return _routed(portable, widens=False)


def kernel(portable: Callable[Concatenate[Context, P], R]) -> Callable[Concatenate[Context, P], R]:
    """Declare a kernel that computes in at least float32.

    An override sees float16 arrays as they are; the portable code gets its positional ones
    widened. Either may answer in float16 or float32: the op rounds the result.
    """
    return _routed(portable, widens=True)


def host_kernel(
    portable: Callable[Concatenate[Context, P], R],
) -> Callable[Concatenate[Context, P], R]:
    """Declare a kernel that only NumPy can run. A GPU makes a round trip, with one warning."""
    call: Callable[..., R] = portable
    warned = False

    @functools.wraps(portable)
    def on_host(k: Context, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        nonlocal warned
        if k.on_host:
            return call(k, *args, **kwargs)
        if not warned:
            warned = True
            message = f"{portable.__name__} has no GPU route and runs on the host"
            warnings.warn(message, MindLayersWarning, stacklevel=2)
        arrays = [k.download(a) if isinstance(a, k.xp.ndarray) else a for a in args]
        result = call(Context(np, k.precision, k.taped), *arrays, **kwargs)
        return tuple(map(k.upload, result)) if isinstance(result, tuple) else k.upload(result)

    return kernel(on_host)
