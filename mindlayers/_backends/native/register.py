"""A stand-in for an array, on which a kernel runs while a program is recorded.

It has the few methods of NumPy's arrays that the engine can repeat exactly. Anything else raises,
and the op that asked for it then stays in Python.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends.native.formulas import Operators
from mindlayers._backends.native.library import MOST_AXES, Declined
from mindlayers._backends.native.machine import Order, need
from mindlayers._ir.dims import Dim, known

# A slice without a start or a stop has one of these in its place.
BEFORE_ALL, AFTER_ALL = -(2**62), 2**62
_UNKNOWN = Dim("?")  # the length of a slice, until the op's own shape rule replaces it


class Outside(NamedTuple):
    """An array that Python hands in. `source` means something only to the recorder's caller."""

    source: Any
    is_constant: bool
    store: Callable[[], Register] | None = None  # gives the place for its prepared forms


class Fresh(NamedTuple):
    """Memory that the engine takes. Its axes are in `order`, or else as those of `like`."""

    order: Order
    like: tuple[Register, ...]
    step: int  # the number of the op that asked for it


class View(NamedTuple):
    """A view of another register. `kind` is "same", or one of the engine's view instructions."""

    parent: Register
    kind: str
    numbers: tuple[Any, ...] = ()


class Register(Operators):
    __slots__ = ("dtype", "origin", "recorder", "shape")

    def __init__(
        self, recorder: Any, shape: Sequence[Any], dtype: Any, origin: Outside | Fresh | View
    ) -> None:
        need(len(shape) <= MOST_AXES)
        self.recorder, self.origin = recorder, origin
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)

    @property
    def root(self) -> Register:
        """The array whose memory this shows, unless a reshape has to copy."""
        return self.origin.parent.root if type(self.origin) is View else self

    @property
    def views(self) -> list[str]:
        """The kinds of the views that lead here from the root."""
        origin = self.origin
        return [*origin.parent.views, origin.kind] if type(origin) is View else []

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def T(self) -> Register:
        return self.transpose(range(self.ndim)[::-1])

    def __len__(self) -> int:
        return int(self.shape[0])

    def _apply(self, name: str, *operands: Any) -> Any:
        return self.recorder.numpy.apply(name, *operands)

    def _in_place(self, name: str, other: Any) -> Any:
        """Record an update in place as a new register. This one then becomes unusable."""
        need(self.recorder.is_own(self) and not self.views)
        result = self.recorder.numpy.apply(name, self, other, like=(self,))
        need(result.shape == self.shape and result.dtype == self.dtype)
        self.recorder.spoilt.add(self)
        return result

    def __iadd__(self, other: Any) -> Any:
        return self._in_place("add", other)

    def __isub__(self, other: Any) -> Any:
        return self._in_place("subtract", other)

    def __imul__(self, other: Any) -> Any:
        return self._in_place("multiply", other)

    def __itruediv__(self, other: Any) -> Any:
        return self._in_place("divide", other)

    def viewed(self, kind: str, shape: Sequence[Any], numbers: Sequence[Any] = ()) -> Register:
        return Register(self.recorder, shape, self.dtype, View(self, kind, tuple(numbers)))

    def reshape(self, *shape: Any) -> Register:
        sizes = list(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape)
        if -1 in sizes:
            sizes[sizes.index(-1)] = self.size // -math.prod(sizes)
        return self if tuple(sizes) == self.shape else self.viewed("reshape", sizes, sizes)

    def transpose(self, *given: Any) -> Register:
        axes = [axis % self.ndim for axis in (given if type(given[0]) is int else given[0])]
        is_same = axes == list(range(self.ndim))
        return self if is_same else self.viewed("transpose", [self.shape[a] for a in axes], axes)

    def swapaxes(self, first: int, second: int) -> Register:
        axes = list(range(self.ndim))
        axes[first], axes[second] = axes[second], axes[first]
        return self.transpose(axes)

    def broadcast_to(self, shape: Sequence[Any]) -> Register:
        return self if tuple(shape) == self.shape else self.viewed("broadcast", shape, shape)

    def __getitem__(self, key: Any) -> Register:
        items = key if type(key) is tuple else (key,)
        view, axis = self, 0
        for item in items:
            if item is ...:
                axis += self.ndim - sum(other is not None for other in items) + 1
            elif item is None:
                view, axis = view.reshape(*view.shape[:axis], 1, *view.shape[axis:]), axis + 1
            elif type(item) is slice:
                view, axis = view._sliced(axis, item.start, item.stop, item.step or 1), axis + 1
            else:
                need(type(item) in (int, Dim))
                shape = view.shape[:axis] + view.shape[axis + 1 :]
                view = view.viewed("slice", shape, (axis, item, 0, 0))
        return view

    def _sliced(self, axis: int, start: Any, stop: Any, step: int) -> Register:
        if start is None and stop is None and step == 1:
            return self
        size: Any = _UNKNOWN
        if known(start, stop, self.shape[axis]):
            size = len(range(self.shape[axis])[start:stop:step])
        ends = (BEFORE_ALL, AFTER_ALL)[:: 1 if step > 0 else -1]
        edges = [end if edge is None else edge for edge, end in zip((start, stop), ends)]
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.viewed("slice", shape, (axis, *edges, step))

    def __setitem__(self, key: Any, value: Any) -> None:
        value = self.recorder.as_register(value)
        need(value.dtype == self.dtype and "reshape" not in self.views)
        *whole, last = key if type(key) is tuple else (key,)
        if type(last) is Register:
            need(all(item == slice(None) for item in whole) and value.ndim == self.ndim)
            need(
                last.ndim == 1
                and last.dtype.kind == "i"
                and value.shape[len(whole)] == last.shape[0]
            )
            self.recorder.write(self, "pick", (value, self, last), (len(whole), 1))
        else:
            target = self[key]
            need(self.recorder.is_own(self) and "reshape" not in target.views)
            self.recorder.write(self, "copy", (target, value))

    def copy(self, order: str = "C") -> Register:
        recorder = self.recorder
        y: Register = recorder.like(*[self] * (order == "K"), shape=self.shape, dtype=self.dtype)
        recorder.run("copy", (y, self))
        return y

    def astype(self, dtype: Any, copy: bool = True) -> Register:
        if np.dtype(dtype) == self.dtype:
            return self.copy("K") if copy else self
        converted: Register = self.recorder.numpy.convert(self, np.dtype(dtype))
        return converted

    def repeat(self, count: Any, axis: int) -> Register:
        before, size, after = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        spread = self.reshape(*before, size, 1, *after).broadcast_to((*before, size, count, *after))
        return spread.copy().reshape(*before, size * count, *after)

    def take(self, indices: Any, axis: int) -> Register:
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        if indices.ndim and math.prod(n for n in (*before, *after) if known(n)) < 16:
            raise Declined("")  # NumPy is quicker at picking single values
        y: Register = self.recorder.empty((*before, indices.size, *after), self.dtype)
        self.recorder.run("pick", (y, self, indices.reshape(-1)), (axis, 0))
        return y.reshape(*before, *indices.shape, *after)
