"""Arrays that follow the device and can be differentiated."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindlayers._backends import HOST, Backend, current_backend, to_host
from mindlayers._core import scope
from mindlayers._core.dims import Shape
from mindlayers._core.frames import is_table, table_as_array
from mindlayers._core.operators import Operators
from mindlayers._core.structure import leaves
from mindlayers._dtypes import IN_MEMORY, Array, dtype_name, dtype_of
from mindlayers._errors import FormatError, InputError, TraceError, with_article
from mindlayers.compat.rounding import convert
from mindlayers.serialization.fields import Referenced

if TYPE_CHECKING:
    from mindlayers._core.symbolic import Node

_keys = itertools.count()


def next_key() -> int:
    """A number above the key of every tensor so far, and below that of every later one."""
    return next(_keys)


class Tensor(Operators, Referenced):
    """An array on the current device. `Tensor(array)` copies; `numpy()` reads it back.

    >>> (Tensor([1.0, 2.0], "float32") * 2).numpy()
    array([2., 4.], dtype=float32)
    """

    __slots__ = (
        "__weakref__",
        "_data",
        "_dtype",
        "_from_layer",
        "_key",
        "_origin",
        "_shape",
        "_version",
    )

    _data: Array  # None in a symbolic tensor
    _dtype: str
    _from_layer: bool  # a layer's weights went into its values, and no origin says how
    _key: int  # what a tape knows it by; unlike id(), it is never reused
    _origin: tuple[Node, int] | None  # the call that made it, and which of its results it is
    _shape: Shape | None  # None if even the rank is unknown
    _version: int  # how often it has changed

    def __init__(self, array: TensorLike, dtype: object = None) -> None:
        if isinstance(array, Tensor):
            data, found = array._readable(), array._dtype
        else:
            data = as_array(array)
            found = dtype_of(data)
        name = found if dtype is None else dtype_name(dtype)
        self._fill(own_copy(data, name), name)

    def _fill(self, data: Array, dtype: str) -> None:
        self._data = data
        self._shape = data.shape
        self._dtype = dtype
        self._key = next(_keys)
        self._origin = None
        self._from_layer = False
        self._version = 0

    @classmethod
    def _wrap(cls, data: Array, dtype: str | None = None) -> Self:
        """Take over an array of either device, without copying or checking it."""
        tensor = cls.__new__(cls)
        tensor._fill(data, dtype or dtype_of(data))
        return tensor

    @classmethod
    def _symbolic(cls, shape: Shape | None, dtype: str) -> Self:
        tensor = cls.__new__(cls)
        tensor._data, tensor._shape, tensor._dtype = None, shape, dtype
        tensor._key, tensor._origin, tensor._from_layer = next(_keys), None, False
        return tensor

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            raise TraceError("the shape of this symbolic tensor is not known until it runs")
        return self._shape

    @property
    def dtype(self) -> str:
        """The element type by name, such as `"float32"` or `"bfloat16"`."""
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        size: int = math.prod(self.shape)
        return size

    def _readable(self) -> Array:
        """The array, on whichever device it is."""
        if self._data is None:
            raise TraceError("a symbolic tensor has no values to read")
        return self._data

    def _on(self, backend: Backend) -> Array:
        """The array on `backend`, where it then stays."""
        self._data = data = backend.adopt(self._readable())
        return data

    def _changed(self) -> None:
        """Tell cached plans."""
        self._version += 1
        scope.Changes.values += 1

    def _overwritten(self) -> None:
        """Whoever updates the array in place must call this."""
        self._changed()

    def _host_view(self) -> NDArray[Any]:
        view = to_host(self._readable()).view()
        view.flags.writeable = False
        return view

    def numpy(self) -> NDArray[Any]:
        """The values as a new NumPy array; bfloat16 comes as float32."""
        data = self._readable()
        return data.copy() if isinstance(data, np.ndarray) else to_host(data)

    def item(self) -> Any:
        """The only value, as a Python number."""
        values = self._host_view()
        if values.size != 1:
            raise InputError(f"expected a tensor of one value, found shape {values.shape}")
        return values.item()

    def tolist(self) -> Any:
        return self._host_view().tolist()

    def to_json(self) -> str:
        """The tensor as one strict JSON document, bit for bit."""
        from mindlayers import _persistence

        return _persistence.to_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Tensor:
        from mindlayers import _persistence

        found: object = _persistence.from_json(text)
        if not isinstance(found, Tensor):
            raise FormatError(
                f"expected a tensor, found {with_article(type(found).__name__)} layer"
            )
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        tape = scope.tape.get()
        if tape is not None and scope.running.get() is not None and tape._follows(self):
            raise InputError(
                "a NumPy function would lose this tensor's gradient: "
                "use mindlayers.ops, or call .numpy() to read it on purpose"
            )
        return np.array(self._host_view(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        # A consumer may write to what it gets, and PyTorch aborts on negative strides.
        data = self._readable()
        if options.get("copy") is not False:
            data = data.copy()
        elif min(data.strides, default=0) < 0:
            raise BufferError("a reversed view cannot be shared without a copy")
        return data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._readable().__dlpack_device__()

    def __float__(self) -> float:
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
        return type(self), (self._host_view(), self._dtype)

    def __repr__(self) -> str:
        name = type(self).__name__
        if self._data is None:
            return f"{name}(shape={self._shape}, dtype={self._dtype!r})"
        values = np.array2string(to_host(self._data), separator=", ", prefix=f"{name}(")
        return f"{name}({values}, dtype={self._dtype!r})"


class Constant(Tensor):
    """A bare array given to an op. Its floats take the precision of the tensors beside it."""

    __slots__ = ()


TensorLike: TypeAlias = Tensor | ArrayLike


def as_array(value: Any) -> Array:
    """A NumPy or CuPy array of numbers in native byte order, without a copy where possible."""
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
        raise InputError(f"expected an array of numbers: {error}") from None
    if array.dtype.kind == "O":
        found = "dtype object" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(f"expected an array of numbers, found {found}")
    in_memory = IN_MEMORY[dtype_of(array)]
    return array if array.dtype == in_memory else array.astype(in_memory)


def refuse_masked(value: Any) -> None:
    """NumPy would drop the mask of an array, or of a list's rows, and use what it hides."""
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
    if isinstance(value, list | tuple):
        yield from (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def as_tensor(value: TensorLike, kind: type[Tensor] = Tensor) -> Tensor:
    """`value` as a tensor, sharing its memory where possible."""
    return value if isinstance(value, Tensor) else kind._wrap(as_array(value))


def own_copy(data: Array, dtype: str) -> Array:
    """A new C-ordered array of `dtype`, on the device where `data` is."""
    backend = HOST if isinstance(data, np.ndarray) else current_backend()
    with np.errstate(all="ignore"):
        converted = convert(backend.contexts[dtype, False], backend.adopt(data), dtype)
    fresh = converted is not data and converted.flags.c_contiguous
    return converted if fresh else converted.copy(order="C")
