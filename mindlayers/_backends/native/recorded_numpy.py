"""The functions of NumPy that the engine can repeat, as a kernel sees them in `k.xp`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends.native.formulas import APPROXIMATE, EXACT, LOGIC, TESTS, Node
from mindlayers._backends.native.machine import FLOAT32, need
from mindlayers._backends.native.register import Register
from mindlayers._ir.dims import Dim
from mindlayers._ir.shapes import broadcast

_BOOL = np.dtype(bool)
_READABLE = tuple(map(np.dtype, ("f4", "f8", "?", "u1", "i1", "i4", "i8")))


class RecordedNumpy:
    """Stands in for NumPy during recording. A function that it lacks raises `AttributeError`.

    With `is_exact`, it lacks any whose results would differ from NumPy's in the last bit.
    """

    ndarray = Register

    def __init__(self, recorder: Any, is_exact: bool) -> None:
        self._recorder = recorder
        self._builders = EXACT | TESTS | LOGIC | ({} if is_exact else APPROXIMATE)

    def __getattr__(self, name: str) -> Callable[..., Register]:
        if name not in self._builders:
            raise AttributeError(name)
        return partial(self.apply, name)

    def apply(self, name: str, *given: Any, like: Sequence[Register] = ()) -> Register:
        """One elementwise function, where NumPy would compute it in float32 or on booleans."""
        values = given[1:] if name == "where" else given
        types = [x.dtype for x in values if hasattr(x, "dtype")]
        if name in LOGIC:
            need(len(types) == len(values) and set(types) == {_BOOL})
        else:
            need(FLOAT32 in types and set(types) <= {FLOAT32, _BOOL})
            need(name != "where" or given[0].dtype == _BOOL)
        operands = list(map(self._operand, given))
        arrays = [x for x in operands if type(x) is Register]
        shape = broadcast((), *(x.shape for x in arrays))
        dtype = _BOOL if name in TESTS or name in LOGIC else FLOAT32
        y = self._recorder.like(*(like or arrays), shape=shape, dtype=dtype)
        return self._filled(y, self._builders[name](*operands))

    def _operand(self, x: Any) -> Any:
        if type(x) is Register or type(x) is Dim:
            return x
        return self._recorder.as_register(x) if np.ndim(x) else float(x)

    def _filled(self, y: Register, node: Node) -> Register:
        self._recorder.fill(y, node)
        return y

    def convert(self, x: Register, dtype: np.dtype[Any]) -> Register:
        need(x.dtype in _READABLE and (dtype == FLOAT32 or (dtype == _BOOL and x.dtype != "f8")))
        node = Node("copy", x) if dtype == FLOAT32 else Node("not_equal", x, 0.0)
        return self._filled(self._recorder.like(x, dtype=dtype), node)

    def asarray(self, x: Any) -> Register:
        register: Register = self._recorder.as_register(x)
        return register

    def empty(self, shape: Sequence[Any], dtype: Any) -> Register:
        y: Register = self._recorder.empty(shape, dtype)
        return y

    def full(self, shape: Sequence[Any], value: Any, dtype: Any = None) -> Any:
        if not shape and type(value) not in (Register, Dim):
            return np.full((), value, dtype)
        need(np.dtype(dtype) == FLOAT32)
        return self._filled(self.empty(shape, dtype), Node("copy", self._operand(value)))

    def zeros(self, shape: Sequence[Any], dtype: Any) -> Any:
        return self.full(shape, 0, dtype)

    def broadcast_to(self, x: Any, shape: Sequence[Any]) -> Register:
        return self.asarray(x).broadcast_to(shape)

    def moveaxis(self, x: Register, source: int, target: int) -> Register:
        axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
        axes.insert(target % x.ndim, source)
        return x.transpose(axes)

    def concatenate(self, given: Sequence[Any], axis: int) -> Register:
        arrays = list(map(self.asarray, given))
        first, start = arrays[0], 0
        axis %= first.ndim
        shape = [*first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :]]
        y: Register = self._recorder.like(*arrays, shape=shape, dtype=first.dtype)
        for x in arrays:
            y[(*(slice(None),) * axis, slice(start, start + x.shape[axis]))] = x
            start += x.shape[axis]
        return y

    def stack(self, arrays: Sequence[Any], axis: int) -> Register:
        axis %= arrays[0].ndim + 1
        return self.concatenate([x[(*(slice(None),) * axis, None)] for x in arrays], axis)
