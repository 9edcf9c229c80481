"""An optimiser's arrays for each tensor. They are freed with the tensor or with the optimiser."""

import weakref
from typing import Any

import numpy as np

from mindlayers._backends import Backend
from mindlayers._compact import Compact, stored_array
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor, own_copy
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import SettingError
from mindlayers.training._configured import Record

# Plain tensors have no room for attachments, so theirs are kept here by key.
_of_plain_tensors: dict[int, dict[Any, Any]] = {}


def working_dtype(tensor: Tensor) -> str:
    """The type of a tensor's moments and of the arithmetic that updates it."""
    return "float64" if tensor._dtype == "float64" else "float32"


def writable(tensor: Tensor, backend: Backend) -> Array | Compact:
    """Prepare a tensor's values for an update in place, and return them. No view shares them."""
    tensor._unshare()
    data = tensor._held_on(backend)
    flags = stored_array(data).flags
    if not flags.c_contiguous or not getattr(flags, "writeable", True):
        tensor._data = data = data.copy(order="C")
    return data


class Slots(dict[str, Array]):
    """One tensor's arrays by name. Each is made on first use, and follows device and precision."""

    def like(self, name: str, tensor: Tensor, backend: Backend, fill: float = 0.0) -> Array:
        dtype = working_dtype(tensor)
        found = self.get(name)
        if found is None:
            found = backend.xp.full(tensor.shape, fill, dtype)
        self[name] = found = backend.adopt(found).astype(dtype, copy=False)
        return found

    def counter(self, backend: Backend) -> Array:
        found = self.get("step")
        found = backend.xp.zeros(1, np.int64) if found is None else backend.adopt(found)
        self["step"] = found
        return found


class SlotTable:
    """The slots of every tensor that one optimiser has met, in the order in which it met them."""

    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Loaded tensors outside any layer: nothing else holds them until the user asks for them.
        self._unowned: list[Tensor] = []
        self.lookups = 0  # how often `Buffers` has looked slots up, which may replace their arrays

    def of(self, tensor: Tensor) -> Slots:
        attachments = _attachments(tensor)
        by_table = attachments.get(SlotTable)
        if by_table is None:
            by_table = attachments[SlotTable] = weakref.WeakKeyDictionary()
        slots: Slots | None = by_table.get(self)
        if slots is None:
            slots = by_table[self] = Slots()
            self._tensors[tensor._key] = tensor
        return slots

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors.values() if tensor._data is not None]

    def records(self) -> list[Record]:
        return [
            {"of": tensor, **{name: Tensor._wrap(a) for name, a in sorted(self.of(tensor).items())}}
            for tensor in self.tensors()
        ]

    def restore(self, records: list[dict[str, Tensor]]) -> None:
        for number, record in enumerate(records):
            tensor = record.get("of")
            if tensor is None or tensor.dtype not in FLOATS or tensor._key in self._tensors:
                raise SettingError(f"tensors.{number}: expected 'of' to be a new tensor of floats")
            if not isinstance(tensor, Parameter) or not tensor._has_owner():
                self._unowned.append(tensor)
            slots = self.of(tensor)
            for name, value in record.items():
                if name != "of":
                    _check_slot(f"tensors.{number}.{name!r:.40}", name == "step", value, tensor)
                    slots[name] = own_copy(value._data, value.dtype)


class Buffers:
    """The arrays that an update changes in place. They are looked up again only after a change."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.weights: list[Array | Compact] = []
        self.states: list[tuple[Array, ...]] = []
        self.counters: list[Array] = []
        self.storage: list[str] = []
        self._found_for: object = None

    def fill(
        self, table: SlotTable, tensors: list[Tensor], moments: dict[str, float], backend: Backend
    ) -> None:
        """Hold the arrays of these tensors, and make the moments that they lack."""
        if self._found_for == (table, table.lookups, moments, backend) and self._holds(tensors):
            return
        table.lookups += 1
        self.tensors, self._found_for = tensors, None
        self.weights, self.states, self.counters = [], [], []
        first_moment = next(iter(moments), None)
        for tensor in tensors:
            slots = table.of(tensor)
            if first_moment and first_moment not in slots:
                slots.pop("step", None)  # momentum that is turned on later has its own first step
            self.states.append(
                tuple([slots.like(n, tensor, backend, v) for n, v in moments.items()])
            )
            self.weights.append(writable(tensor, backend))
            self.counters.append(slots.counter(backend))
        self.storage = [tensor._dtype for tensor in tensors]
        self._found_for = table, table.lookups, moments, backend

    def _holds(self, tensors: list[Tensor]) -> bool:
        if len(tensors) != len(self.tensors):
            return False
        for tensor, held, array in zip(tensors, self.tensors, self.weights):
            if tensor is not held or tensor._data is not array or tensor._lent:
                return False
        return True


def _check_slot(place: str, is_counter: bool, value: Tensor, tensor: Tensor) -> None:
    shape, dtypes = ((1,), ["int64"]) if is_counter else (tensor.shape, ["float32", "float64"])
    if value.shape != shape or value.dtype not in dtypes:
        raise SettingError(
            f"{place}: expected {' or '.join(dtypes)} of shape {shape}, "
            f"found {value.dtype} of shape {value.shape}"
        )
    if is_counter and value.item() < 0:
        raise SettingError(f"{place}: expected a count, found {value.item()}")


def _attachments(tensor: Tensor) -> dict[Any, Any]:
    if isinstance(tensor, Parameter):
        return tensor._attachments
    if tensor._key not in _of_plain_tensors:
        # An op's result may share its memory with the caller's array, which must not change.
        tensor._data, tensor._origin = own_copy(tensor._data, tensor._dtype), None
        _of_plain_tensors[tensor._key] = {}
        weakref.finalize(tensor, _of_plain_tensors.pop, tensor._key)
    return _of_plain_tensors[tensor._key]
