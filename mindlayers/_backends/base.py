"""What the rest of mindlayers asks of a device. The base class is the NumPy back end."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import InputError
from mindlayers.compat.kernel import Context


@dataclass(frozen=True)
class IndexRange:
    """The values that an array of indices or labels may hold: `low <= value < high`."""

    what: str
    low: int
    high: int
    ignored: int | None = None

    def error(self, found: int) -> InputError:
        return InputError(
            f"expected every {self.what} to be from {self.low} to {self.high - 1}, found {found}"
        )


class Backend:
    name = "cpu"
    xp: Any = np

    def __init__(self) -> None:
        self.contexts = {
            (dtype, taped): self._make_context(dtype, taped)
            for dtype in IN_MEMORY
            for taped in (False, True)
        }

    def _make_context(self, precision: str, taped: bool) -> Context:
        return Context(np, precision, taped)

    def adopt(self, array: Array) -> Array:
        """The array on this device, from any device; itself if it is here already."""
        return array if isinstance(array, np.ndarray) else to_host(array)

    def check_indices(self, indices: Array, allowed: IndexRange) -> None:
        """Raise for the first value out of range. `indices` may still be on the host."""
        values = to_host(indices)
        outside = (values < allowed.low) | (values >= allowed.high)
        if allowed.ignored is not None:
            outside &= values != allowed.ignored
        if outside.any():
            raise allowed.error(int(values[outside].flat[0]))

    def explain_out_of_memory(self, error: MemoryError) -> BaseException:
        """The exception to raise for an allocation that failed inside an op."""
        return error

    def trim_memory(self) -> None:
        """Hand cached blocks back to the device."""


HOST = Backend()


def to_host(array: Array) -> np.ndarray[Any, Any]:
    """The array in host memory; itself if it is there already."""
    if isinstance(array, np.ndarray):
        return array
    from mindlayers._backends.cuda.backend import download

    return download(array)
