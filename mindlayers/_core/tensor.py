"""Arrays that follow the device and can be differentiated."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindlayers._backends import Backend, backend_of, to_host
from mindlayers._compact import Compact, expanded, stored_array
from mindlayers._context import scope
from mindlayers._core import habits, numpy_results
from mindlayers._core.frames import is_table, table_as_array
from mindlayers._core.lineage import Lineage, descent_from
from mindlayers._core.operators import Operators
from mindlayers._dtypes import IN_MEMORY, INEXACT, Array, dtype_name, dtype_of
from mindlayers._errors import InputError, TraceError
from mindlayers._ir.dims import Shape
from mindlayers.compat.reference.rounding import convert
from mindlayers.serialization.fields import Referenced
from mindlayers.serialization.tensors import TensorRecord

_keys = itertools.count()
_NATIVE = frozenset(IN_MEMORY.values())
_PLAIN_NUMBERS = frozenset((bool, int, float))


def next_key() -> int:
    """A number larger than every existing tensor's key, and smaller than every later one."""
    return next(_keys)


@habits.explains(habits.ON_TENSORS)
class Tensor(Operators, Referenced):
    """An array on the current device. `Tensor(array)` copies values in, and `numpy()` out.

    >>> (Tensor([1.0, 2.0], "float32") * 2).numpy()
    array([2., 4.], dtype=float32)
    """

    __slots__ = (
        "__weakref__",
        "_borrowed",
        "_data",
        "_dtype",
        "_key",
        "_lent",
        "_lineage",
        "_origin",
        "_owner",
        "_shape",
        "_version",
    )

    _tag: ClassVar[str] = "$tensor"  # how a file refers to a tensor of this class
    _is_deferred: ClassVar[bool] = False  # `predict` has not computed its values yet
    _borrowed: bool  # its memory is a caller's array, which may change without notice
    _data: Array  # None in a symbolic tensor, and a `Compact` in a weight that is stored narrow
    _dtype: str
    _key: int  # identifies it to a tape; unlike id(), a key is never reused
    _lent: bool  # another tensor is a view of its memory
    _lineage: Lineage  # the tensors from which it was computed
    _origin: tuple[Any, int] | None  # the `Node` of the call that made it, and its place there
    _owner: Tensor | None  # the tensor whose memory it shares, if it is a view
    _shape: Shape | None  # None if even the rank is unknown
    _version: int  # counts the changes to its values

    def __init__(self, array: TensorLike, dtype: object = None) -> None:
        source = as_tensor(array)
        name = source._dtype if dtype is None else dtype_name(dtype)
        self._fill(own_copy(source._checked_values(), name), name)
        if name in INEXACT:
            self._lineage = descent_from([source])
            if (tape := scope.tape.get()) is not None:
                tape._note_copy(source, self)

    def _fill(self, data: Array, dtype: str) -> None:
        self._data = data
        self._shape = None if data is None else data.shape
        self._dtype = dtype
        self._key = next(_keys)
        self._origin = self._owner = self._lineage = None
        self._borrowed = self._lent = False
        self._version = 0

    @classmethod
    def _wrap(cls, data: Array, dtype: str | None = None) -> Self:
        """Make a tensor around an array of either device, without copying or checking it."""
        tensor = cls.__new__(cls)
        tensor._fill(data, dtype or dtype_of(data))
        return tensor

    @classmethod
    def _symbolic(cls, shape: Shape | None, dtype: str) -> Self:
        tensor = cls._wrap(None, dtype)
        tensor._shape = shape
        return tensor

    @property
    def shape(self) -> Shape:
        """The size of each axis. In a symbolic tensor, a size may be free."""
        if self._shape is None:
            raise TraceError(
                "the shape of this symbolic tensor is not known until the model runs: "
                "use ops.shape(x), or give the Input a shape"
            )
        return self._shape

    @property
    def dtype(self) -> str:
        """The element type by name, such as `"float32"` or `"bfloat16"`."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        size: int = math.prod(self.shape)
        return size

    def _held(self) -> Array | Compact:
        """The values in the form that they have in memory, on whichever device they are."""
        if self._data is None:
            scope.note_unanswered_question()
            raise TraceError(
                "a symbolic tensor has no values to read; use ops such as ops.where or ops.cond"
            )
        return self._data

    def _held_on(self, backend: Backend) -> Array | Compact:
        """Move the values to `backend` if they are elsewhere, and return them as they are held."""
        held = self._held()
        array = stored_array(held)
        if (moved := backend.adopt(array)) is not array:
            is_plain = array is held
            self._data = held = (
                moved if is_plain else Compact(moved, held.scales).map(backend.adopt)
            )
        return held

    def _readable(self) -> Array:
        """The array, on whichever device it is. A compact weight gives a wide copy."""
        return expanded(self._held())

    def _on(self, backend: Backend) -> Array:
        """Move the values to `backend` if they are elsewhere, and give an array for its kernels."""
        if type(self._data) is np.ndarray and backend.shares_host_memory:
            return self._data
        if type(held := self._held()) is Compact:
            return backend.unpack(self._held_on(backend))
        self._data = data = backend.adopt(held)
        return data

    def _refuse_int8(self, action: str) -> None:
        """Raise if this is a weight that is stored as int8, which cannot take small changes."""

    def _checked_values(self) -> Array:
        """The array, for code that reads it outside an op. A parameter may refuse such a read."""
        return self._readable()

    def _is_weight(self) -> bool:
        """Whether this is a parameter that training could change."""
        return False

    def _changed(self) -> None:
        """Tell cached plans that the values change. Call it both before and after the change.

        The first call matters if Ctrl-C interrupts the change. The second matters if another
        thread makes a plan during the change.
        """
        self._version += 1
        scope.Changes.values += 1

    def _overwritten(self) -> None:
        """Do as `_changed`, and tell open tapes that values they may have kept were overwritten."""
        self._version += 1
        scope.Changes.values += 1
        if self._owner is not None:
            self._owner._overwritten()
        elif scope.open_tapes:
            for reference in list(scope.open_tapes.values()):
                if (tape := reference()) is not None:
                    tape._note_overwrite(self)

    def _unshare(self) -> None:
        """Copy shared memory before an optimiser's update, so that no other tensor changes too."""
        self._refuse_int8("changed in place")
        if self._lent or self._borrowed or self._owner is not None:
            self._changed()
            self._data, self._owner = self._data.copy(), None
            self._lent = self._borrowed = False

    def _host_view(self) -> NDArray[Any]:
        view = to_host(self._checked_values()).view()
        view.flags.writeable = False
        return view

    def _refuse_to_lose_gradient(self, route: str) -> None:
        tape = scope.tape.get()
        if tape is not None and tape._follows(self):
            raise InputError(
                f"{route} would lose this tensor's gradient: compute with mindlayers.ops, "
                "or call .numpy() or .item() to read it on purpose"
            )

    def numpy(self) -> NDArray[Any]:
        """The values as a new NumPy array; bfloat16 comes as float32."""
        data = self._checked_values()
        host = to_host(data)
        return host.copy() if host is data else host

    def item(self) -> Any:
        """The only value, as a Python number."""
        values = self._host_view()
        if values.size != 1:
            raise InputError(f"expected a tensor of one value, found shape {values.shape}")
        return values.item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers, or as one number if there are no axes."""
        self._refuse_to_lose_gradient("tolist()")
        return self._host_view().tolist()

    def to_json(self) -> str:
        """The tensor as a strict JSON document, from which `from_json` restores every bit."""
        from mindlayers._core import tensor_json

        self._refuse_to_lose_gradient("to_json()")
        values = self._readable()
        return tensor_json.write(self._tag, self._record("tensor"), values)

    @classmethod
    def from_json(cls, text: str | bytes) -> Tensor:
        """Read the tensor that `to_json` wrote."""
        from mindlayers._core import tensor_json

        tag, record, values = tensor_json.read(text, TENSOR_CLASSES)
        return TENSOR_CLASSES[tag]._from_record(record, values)

    def _record(self, name: str) -> TensorRecord:
        """What a file says about this tensor, apart from its values."""
        return TensorRecord(name, self._dtype, self._held().shape)

    @classmethod
    def _from_record(cls, record: TensorRecord, values: Array) -> Self:
        return cls._wrap(values, record.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        self._refuse_to_lose_gradient("a NumPy function")
        if copy is False:
            raise ValueError("a tensor may change later, so NumPy can only be given a copy")
        # A weight's own `numpy` is read-only, but a copy that was asked for may be changed.
        values = Tensor.numpy(self) if copy else self.numpy()
        return values.astype(dtype or IN_MEMORY[self._dtype], copy=False)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return numpy_results.wrap_result(self, array, context, return_scalar)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return numpy_results.call_function(function, args, kwargs)

    def __dlpack__(self, **options: Any) -> Any:
        self._refuse_to_lose_gradient("another library")
        if options.get("copy") is False:
            raise BufferError("a tensor may change later, so it can only be shared as a copy")
        return own_copy(self._checked_values(), self._dtype).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._readable().__dlpack_device__()

    def __float__(self) -> float:
        self._refuse_to_lose_gradient("float()")
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        self._refuse_to_lose_gradient("pickling")
        values = self._host_view()  # first, as reading a deferred tensor changes its class
        return type(self), (values, self._dtype)

    def __copy__(self) -> Tensor:
        return Constant(self) if type(self) is Constant else Tensor(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.__copy__()

    def __repr__(self) -> str:
        data, name = self._data, type(self).__name__
        if data is None:
            return f"{name}(shape={self._shape}, dtype={self._dtype!r})"
        values = np.array2string(to_host(data), separator=", ", prefix=f"{name}(")
        return f"{name}({values}, dtype={self._dtype!r})"


class Constant(Tensor):
    """A bare array given to an op. Its floats take the precision of the tensors beside it."""

    __slots__ = ()
    _tag = "$constant"


# The class that each tag in a file stands for. `Parameter` adds itself.
TENSOR_CLASSES: dict[str, type[Tensor]] = {cls._tag: cls for cls in (Tensor, Constant)}

TensorLike: TypeAlias = Tensor | ArrayLike


def as_array(value: Any) -> Array:
    """A NumPy or CuPy array of numbers in native byte order, without a copy where possible."""
    if type(value) is np.ndarray and value.dtype in _NATIVE:
        return value
    if (type(value) is not np.ndarray or value.dtype.names) and is_table(value):
        value = table_as_array(value)
    if not isinstance(value, np.ndarray):
        if type(value).__module__.partition(".")[0] == "cupy":
            return value
        if _is_from_pytorch(value):
            value = value.detach().cpu()
            value = value.float() if str(value.dtype) == "torch.bfloat16" else value
            return value.resolve_conj().numpy()
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        tape = scope.tape.get()
        if tape is not None and any(map(tape._follows, _tensors_inside(value))):
            raise InputError(
                f"expected one tensor, found a {type(value).__name__} of them, "
                "whose gradients would be lost: join them with ops.stack"
            )
    if type(value) is not np.ndarray:
        refuse_masked(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"expected an array of numbers: {_uneven_part(value) or error}") from None
    if array.dtype.kind == "O":
        found = "dtype object" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(f"expected an array of numbers, found {found}")
    in_memory = IN_MEMORY[dtype_of(array)]
    return array if array.dtype == in_memory else array.astype(in_memory)


def _uneven_part(value: Any, place: str = "") -> str | None:
    """Say which item of nested lists has another shape than the first."""
    first = None
    for number, item in enumerate(value if isinstance(value, list | tuple) else ()):
        try:
            shape = np.shape(item)
        except ValueError:
            return _uneven_part(item, f"{place}[{number}]") if len(place) < 200 else None
        first = shape if first is None else first
        if shape != first:
            return f"item {place}[{number}] has shape {shape}, but item {place}[0] has {first}"
    return None


def refuse_masked(value: Any) -> None:
    """Refuse a masked array, or a list of them, because NumPy would use the hidden values."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked is None:
        return
    for part in value if isinstance(value, list | tuple) else (value,):
        if isinstance(part, masked) and part.dtype.names is None and part.mask.any():
            raise InputError(
                "expected a value in every place, found a masked array that hides some: "
                "use its filled(), or leave those rows out"
            )


def _is_from_pytorch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _tensors_inside(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple) and not _PLAIN_NUMBERS.issuperset(map(type, value)):
        for item in value:
            yield from (item,) if isinstance(item, Tensor) else _tensors_inside(item)


def as_tensor(value: TensorLike, kind: type[Tensor] = Tensor) -> Tensor:
    """`value` as a tensor, sharing its memory where possible."""
    if isinstance(value, Tensor):
        return value
    tensor = kind._wrap(as_array(value))
    if isinstance(value, (list, tuple)):
        tensor._lineage = descent_from(_tensors_inside(value))
    else:
        tensor._borrowed = True
        if isinstance(value, (numpy_results.Marked, numpy_results.MarkedNumber)):
            tensor._lineage = value._lineage
    return tensor


def own_copy(data: Array, dtype: str) -> Array:
    """A new C-ordered array of `dtype`, on the device where `data` is."""
    data = expanded(data)
    backend = backend_of(data)
    with np.errstate(all="ignore"):
        converted = convert(backend.contexts[dtype, False], backend.adopt(data), dtype)
    fresh = converted is not data and converted.flags.c_contiguous
    return converted if fresh else converted.copy(order="C")
