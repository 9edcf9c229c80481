"""Symbolic tensors: each remembers the call that made it, instead of holding values."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import dtype_name
from mindlayers._errors import SettingError
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import Spec
from mindlayers._tree import leaves, map_leaves

_serials = itertools.count()

LARGE_CONSTANT = 1024  # elements


def placeholder_for(like: Spec | Tensor) -> Tensor:
    """A symbolic tensor of the same shape and type."""
    return Tensor._symbolic(like._shape if isinstance(like, Tensor) else like.shape, like.dtype)


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor._shape, tensor._dtype)


@dataclass(eq=False)
class Node:
    """One call of an op or a layer."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # a Spec for each tensor, in the containers that the call returns
    dtype: str | None = None  # the type in which an op computes, if an inline trace has fixed it
    layers: tuple[Any, ...] = ()  # the layers that were running, outermost first
    depth: int = 0  # the number of ops since a parameter, for a result that also has values
    serial: int = field(default_factory=_serials.__next__)

    def outputs(self) -> Any:
        """Symbolic tensors for the results."""
        return self.mark(
            map_leaves(lambda r: placeholder_for(r) if type(r) is Spec else r, self.results)
        )

    def mark(self, outputs: Any) -> Any:
        tensors = (leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor))
        for position, tensor in enumerate(tensors):
            tensor._origin = (self, position)
        return outputs


@dataclass
class Tracer:
    """The state of a trace, which lasts while a `forward` runs on symbolic tensors."""

    training: bool
    inline: bool  # whether to go inside child layers, or record each as one call
    layers: tuple[Any, ...] = ()
    updates: list[Node] = field(default_factory=list)  # calls that matter although none uses them
    observer: Callable[[tuple[Any, ...], Any], None] | None = None  # told of each layer's outputs
    # Whether to record ops on large constants too, so that a model's plans share the results.
    for_plan: bool = False


def is_symbolic(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value._is_deferred and value._data is None and not isinstance(value, Parameter)
    return isinstance(value, Dim)


def held(value: Any, tracing: bool) -> Any:
    """An argument for a node to keep, with a copy in place of what may change later.

    A caller's array may be refilled. A value such as `weight.T` follows its weight in a graph, but
    in a trace it must stay as it is, as it does in a plain call.
    """
    if not isinstance(value, Tensor) or value._data is None:
        return value
    return copy.copy(value) if value._borrowed or (tracing and value._origin) else value


class Input(Tensor):
    """A symbolic input of a `Graph`.

    A string in `shape` names a free axis, and None is a free axis of its own. A `shape` of None
    leaves even the rank free.

    >>> Input(("batch", 3)).shape
    ('batch', 3)
    """

    __slots__ = ("name",)

    def __init__(
        self,
        shape: Sequence[int | str | None] | None,
        dtype: object = "float32",
        name: str | None = None,
    ) -> None:
        if shape is not None and not isinstance(shape, tuple | list):
            raise SettingError(f"Input: expected a tuple of sizes as the shape, found {shape!r}")
        if name is not None and not isinstance(name, str):
            raise SettingError(f"Input: expected a string as the name, found {name!r}")
        self._fill(None, dtype_name(dtype))
        self._shape = None if shape is None else tuple(map(_input_size, shape))
        self.name = name


UNNAMED_AXIS = "?"


def _input_size(size: object) -> Any:
    if size is None:
        return Dim(f"{UNNAMED_AXIS}{next(_serials)}")
    if isinstance(size, Dim):
        return size
    if isinstance(size, str) and size:
        return Dim(size)
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return int(size)
    raise SettingError(
        f"Input: expected each size to be a whole number from 0, a name or None, found {size!r}"
    )
