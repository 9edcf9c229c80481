"""Weights: tensors that layers own, optimisers change and files store."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mindlayers._backends import to_host
from mindlayers._compact import Compact
from mindlayers._context import scope
from mindlayers._core.lineage import has_weights
from mindlayers._core.refcount import Counted
from mindlayers._core.tensor import TENSOR_CLASSES, Tensor, TensorLike, as_tensor, own_copy
from mindlayers._dtypes import COMPLEXES, FLOATS, Array, dtype_name, promote
from mindlayers._errors import InputError, SettingError, TraceError
from mindlayers.serialization.quantization import to_int8
from mindlayers.serialization.tensors import TensorRecord


class Parameter(Tensor, Counted):
    """A tensor that a layer owns, an optimiser updates and a file stores.

    Two layers that hold the same parameter share it: their weights are tied.

    >>> weight = Parameter([1.0, 2.0], "float32")
    >>> weight.assign([3, 4])
    >>> weight.numpy()
    array([3., 4.], dtype=float32)
    """

    _tag = "$parameter"
    _frozen = False
    _buffer = False  # a running statistic or the like, which is never trainable
    _attachments: dict[Any, Any]  # caches and optimiser state, which are freed with the parameter

    def __init__(self, array: TensorLike, dtype: object = None, *, trainable: bool = True) -> None:
        source = as_tensor(array)
        source._refuse_to_lose_gradient("a new Parameter")
        name = source._dtype if dtype is None else dtype_name(dtype)
        self._fill(_stored_as(source, name), name)
        self._frozen = not trainable

    def _fill(self, data: Array, dtype: str) -> None:
        super()._fill(_packed(data, dtype), dtype)
        self._attachments = {}
        self._start_counting()

    @property
    def storage(self) -> str:
        """The type in which the values are held and saved: `"int8"`, or the same as `dtype`."""
        return self._data.kind if type(self._data) is Compact else self._dtype

    @property
    def trainable(self) -> bool:
        """Whether a tape gives this parameter a gradient. Running statistics never get one."""
        return not (self._frozen or self._buffer) and self._dtype in FLOATS

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._check_alive()
        scope.run_deferred_ops()
        self._frozen = not trainable
        self._changed()

    def numpy(self) -> NDArray[Any]:
        """A read-only copy of the values, with bfloat16 as float32. Use `assign` to change them."""
        values = super().numpy()
        values.flags.writeable = False
        return values

    def _checked_values(self) -> Array:
        if scope.tracer.get() is not None:
            raise TraceError(
                "a parameter's values cannot be read while its layer is traced: use mindlayers.ops"
            )
        self._note_use()
        return self._readable()

    def _note_use(self) -> None:
        """Report this use to every running custom layer, which checks that it owns the weight."""
        if (running := scope.running.get()) is not None:
            for call in running.custom:
                call.note_use(self)

    def _is_weight(self) -> bool:
        return not self._buffer and self._dtype in FLOATS

    def assign(self, array: TensorLike) -> None:
        """Replace the values with a copy of `array`, which needs the same shape. The type stays."""
        self._check_alive()
        new = as_tensor(array)
        if not self._buffer:
            new._refuse_to_lose_gradient("assign()")
        if new.shape != self.shape:
            raise InputError(f"expected values of shape {self.shape}, found {new.shape}")
        if new.dtype in COMPLEXES and self._dtype not in COMPLEXES:
            raise InputError(f"expected {self._dtype} values, found {new.dtype}")
        self._replace(_stored_as(new, self._dtype), self._dtype)

    def _replace(self, data: Array, dtype: str) -> None:
        """Use `data` as the new values, without copying it. An int8 weight stays int8."""
        is_int8 = self.storage == "int8" and dtype == self._dtype
        if is_int8 and type(data) is not Compact and (data := to_int8(to_host(data))) is None:
            raise InputError("expected finite values for a weight that is stored as int8")
        self._hold(data, dtype)

    def _hold(self, data: Array | Compact, dtype: str) -> None:
        """Use `data` as the new values, and `dtype` as their type."""
        data = _packed(data, dtype)
        scope.run_deferred_ops()
        self._changed()
        scope.Changes.precisions += dtype != self._dtype
        self._data, self._dtype, self._lent = data, dtype, False
        self._changed()

    def _held(self) -> Array | Compact:
        if self._data is None:
            self._check_alive()
        return self._data

    def _refuse_int8(self, action: str) -> None:
        if self.storage == "int8":
            raise InputError(
                f"{self._describe()} is stored as int8, which is too coarse to be {action}. "
                "Train adapters with training.add_lora, freeze the weight, or widen the model "
                'with set_precision("float32", storage="float32")'
            )

    def _drop_arrays(self) -> None:
        self._data = None
        self._attachments.clear()
        self._changed()

    def _describe(self) -> str:
        return f"a parameter of shape {self._shape}"

    def _own_bytes(self) -> int:
        return int(self._data.nbytes)

    def _refuse_update(self, other: object) -> Any:
        """Refuse `weight -= step` outside a computation, as it would only rebind the variable."""
        if scope.tape.get() is not None or scope.running.get() is not None:
            return NotImplemented
        raise InputError(
            "an operator such as -= makes a new tensor and leaves the weight as it is: "
            "write weight.assign(weight - step)"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_update

    def __eq__(self, other: object) -> Any:
        # Two parameters are compared by identity, so that `in` and `==` work on lists of them.
        return self is other if isinstance(other, Parameter) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return self is not other if isinstance(other, Parameter) else super().__ne__(other)

    __hash__ = object.__hash__

    def _record(self, name: str) -> TensorRecord:
        record = super()._record(name)
        record.is_parameter, record.frozen, record.buffer = True, self._frozen, self._buffer
        return record

    @classmethod
    def _from_record(cls, record: TensorRecord, values: Array) -> Self:
        parameter = super()._from_record(record, values)
        parameter._frozen, parameter._buffer = record.frozen, record.buffer
        return parameter

    def __reduce__(self) -> tuple[Any, ...]:
        flags = {"_frozen": self._frozen, "_buffer": self._buffer}
        if type(self._data) is Compact:
            self._note_use()
            return Parameter._wrap, (self._data.map(to_host).copy(), self._dtype), flags
        return Parameter, (self._host_view(), self._dtype), flags

    def __copy__(self) -> Parameter:
        make, arguments, flags = self.__reduce__()
        twin: Parameter = make(*arguments)
        vars(twin).update(flags)
        return twin

    def __repr__(self) -> str:
        state = ", freed" if self._freed_at else "" if self.trainable else ", trainable=False"
        storage = ", storage='int8'" if self.storage == "int8" else ""
        return f"Parameter(shape={self._shape}, dtype={self._dtype!r}{storage}{state})"


TENSOR_CLASSES[Parameter._tag] = Parameter


def _packed(data: Array | Compact, dtype: str) -> Array | Compact:
    """Put a bfloat16 weight's rounded values in two bytes each. Other values stay as they are."""
    is_wide = dtype == "bfloat16" and data is not None and type(data) is not Compact
    return Compact.of_bfloat16(data) if is_wide else data


def _stored_as(source: Tensor, dtype: str) -> Array:
    """Copy the values into a weight's storage type. Raises if one of them would overflow."""
    values = own_copy(source._checked_values(), dtype)
    narrows = dtype in FLOATS and (
        source.dtype not in FLOATS or promote(source.dtype, dtype) != dtype
    )
    if narrows and (example := first_overflow(source._readable(), values)) is not None:
        raise InputError(
            f"expected values that {dtype} can hold, found {example:g}: "
            "store this weight in a wider type"
        )
    return values


def first_overflow(before: Array, after: Array) -> float | None:
    """The first finite value that narrowing has turned into an infinity, if there is one."""
    infinite = np.isinf(to_host(after))
    lost = to_host(before)[infinite] if infinite.any() else ()
    return next((float(value.real) for value in lost if np.isfinite(value)), None)


def as_parameter(value: object, storage: str) -> Parameter:
    """Give a parameter back as it is, or make one from an array and store it as `storage`."""
    if isinstance(value, Parameter):
        return value
    if isinstance(value, bool | str | dict | np.bool_):
        raise SettingError(f"expected a Parameter or an array, found {value!r:.60}")
    tensor = as_tensor(value)  # type: ignore[arg-type]
    refuse_lookalike(tensor)
    return Parameter(tensor, None if tensor.dtype in COMPLEXES else storage)


def refuse_lookalike(value: object) -> None:
    """Refuse a field that was computed from weights, as it would not change when they train."""
    if isinstance(value, Tensor) and has_weights(value._lineage):
        raise SettingError(
            "this value is computed from a weight, but would not stay tied to it. To tie them, "
            "pass the weight itself, or use it in a Graph or a forward, as in x @ other.weight. "
            "For starting values only, call .numpy()"
        )
