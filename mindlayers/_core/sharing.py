"""Keeps track of results that are views of an operand's memory.

A tensor that wraps a caller's array is *borrowed*: the caller may change that array at any time.
Such memory is copied before a tape keeps it, and before a result that shares it is handed back.
"""

from collections.abc import Sequence
from typing import Any

from mindlayers._backends import Backend
from mindlayers._compact import stored_array
from mindlayers._core.tensor import Tensor


def note_views(backend: Backend, results: Sequence[Tensor], operands: Sequence[Any]) -> None:
    """Link each result that shares an operand's memory to the tensor which owns that memory."""
    for result in results:
        data = result._data
        memory = data if data.base is None else data.base
        # NumPy and CuPy make the array that owns the memory the base of every view of it.
        has_plain_base = type(memory) is type(data) and memory.base is None
        for operand in operands:
            source = stored_array(operand._data) if isinstance(operand, Tensor) else None
            if source is not None and (
                memory is source
                or memory is source.base
                or (not has_plain_base and backend.xp.may_share_memory(data, source))
            ):
                result._owner = owner = operand if operand._owner is None else operand._owner
                result._borrowed, owner._lent = operand._borrowed, True


def unborrowed(value: Any) -> Any:
    """Give a borrowed tensor its own copy of its values. Anything else passes through."""
    if isinstance(value, Tensor) and value._borrowed:
        value._data, value._owner, value._borrowed = value._data.copy(order="K"), None, False
    return value
