"""Weights: tensors that layers own, optimisers change and files store."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._backends import to_host
from mindlayers._core import scope
from mindlayers._core.refcount import Counted
from mindlayers._core.tensor import Tensor, TensorLike, as_tensor, own_copy
from mindlayers._dtypes import COMPLEXES, FLOATS, Array, promote
from mindlayers._errors import InputError, MindLayersWarning, SettingError, TraceError


class Parameter(Tensor, Counted):
    """A weight. Two layers that hold the same one are tied.

    >>> weight = Parameter([1.0, 2.0], "float32")
    >>> weight.assign([3, 4])
    >>> weight.numpy()
    array([3., 4.], dtype=float32)
    """

    _frozen = False
    _buffer = False  # a running statistic or the like, which is never trainable
    _overwrites = 0
    _attachments: dict[Any, Any]  # caches and optimiser state, which die with the parameter

    def __init__(self, array: TensorLike, dtype: object = None, *, trainable: bool = True) -> None:
        super().__init__(array, dtype)
        self._frozen = not trainable

    def _fill(self, data: Array, dtype: str) -> None:
        super()._fill(data, dtype)
        self._attachments = {}
        self._start_counting()

    @property
    def trainable(self) -> bool:
        """Whether a tape gives this parameter a gradient. Running statistics never get one."""
        return not (self._frozen or self._buffer) and self._dtype in FLOATS

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._check_alive()
        self._frozen = not trainable
        self._changed()

    def numpy(self) -> NDArray[Any]:
        """The values, read-only and valid until the next update; bfloat16 comes as float32."""
        return self._host_view()

    def _host_view(self) -> NDArray[Any]:
        if scope.tracer.get() is not None:
            raise TraceError("a parameter's values cannot be read while its layer is traced")
        return super()._host_view()

    def assign(self, array: TensorLike) -> None:
        """Copy in new values of the same shape. The storage type stays."""
        self._check_alive()
        new = as_tensor(array)
        if new.shape != self.shape:
            raise InputError(f"expected values of shape {self.shape}, found {new.shape}")
        if new.dtype in COMPLEXES and self._dtype not in COMPLEXES:
            raise InputError(f"expected {self._dtype} values, found {new.dtype}")
        values = own_copy(new._readable(), self._dtype)
        if self._dtype in FLOATS and promote(new.dtype, self._dtype) != self._dtype:
            overflowed = np.count_nonzero(np.isinf(to_host(values)) & np.isfinite(new._host_view()))
            if overflowed:
                message = (
                    f"stored as {self._dtype}, {overflowed} of the values overflow to infinity"
                )
                warnings.warn(message, MindLayersWarning, stacklevel=2)
        self._replace(values, self._dtype)

    def _replace(self, data: Array, dtype: str) -> None:
        """Take over `data` as the new values."""
        if dtype != self._dtype:
            scope.Changes.precisions += 1
        self._data, self._dtype = data, dtype
        self._changed()

    def _overwritten(self) -> None:
        self._overwrites += 1  # for tapes
        self._changed()

    def _readable(self) -> Array:
        if self._data is None:
            self._check_alive()
        return self._data

    def _drop_arrays(self) -> None:
        self._data = None
        self._attachments.clear()
        self._changed()

    def _describe(self) -> str:
        return f"a parameter of shape {self._shape}"

    def _own_bytes(self) -> int:
        return int(self._data.nbytes)

    def __eq__(self, other: object) -> Any:
        # Identity, so that `in` and `==` work on lists of parameters.
        return self is other if isinstance(other, Parameter) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return self is not other if isinstance(other, Parameter) else super().__ne__(other)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        flags = {"_frozen": self._frozen, "_buffer": self._buffer}
        return Parameter, (self._host_view(), self._dtype), flags

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        twin = Parameter(self._host_view(), self._dtype, trainable=not self._frozen)
        twin._buffer = self._buffer
        return twin

    def __repr__(self) -> str:
        state = ", freed" if self._freed_at else "" if self.trainable else ", trainable=False"
        return f"Parameter(shape={self._shape}, dtype={self._dtype!r}{state})"


def as_parameter(value: object, storage: str) -> Parameter:
    """A parameter as it is, or a new one from an array, with floats stored as `storage`."""
    if isinstance(value, Parameter):
        return value
    if isinstance(value, bool | str | dict | np.bool_):
        raise SettingError(f"expected a Parameter or an array, found {value!r:.60}")
    tensor = as_tensor(value)  # type: ignore[arg-type]
    return Parameter(tensor, None if tensor.dtype in COMPLEXES else storage)
