"""What the rest of mindlayers asks of a device. The base class is the NumPy back end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import InputError, MindLayersError
from mindlayers.compat.kernel import Context

Batch: TypeAlias = tuple[Array, ...]
Locate: TypeAlias = Callable[[MindLayersError], None]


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
    engine = "numpy"
    xp: Any = np
    description: str | None = None  # of the card

    def __init__(self) -> None:
        self.contexts = {
            (dtype, taped): self._make_context(dtype, taped)
            for dtype in IN_MEMORY
            for taped in (False, True)
        }

    def _make_context(self, precision: str, taped: bool) -> Context:
        return Context(np, precision, taped)

    def select(self) -> None:
        """Make this thread's new arrays and kernels go to this device."""

    def adopt(self, array: Array) -> Array:
        """The array on this device, from any device; itself if it is here already."""
        return array if isinstance(array, np.ndarray) else to_host(array)

    def adopt_weights(self, array: Array) -> Array:
        """Like `adopt`, but the host's copy is no longer needed or held when this returns."""
        return self.adopt(array)

    def prefetch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches. A GPU reads one ahead, and sends it while the last is worked on."""
        return iter(batches)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Elementwise code `function(k, *operands)`, as one kernel where the device can do that.

        It gives an array or a tuple of them, each in the shape that its arrays broadcast to.
        """
        return function

    def fault_flag(self) -> Array | None:
        """One integer, nonzero if a bad index awaits its error; None where there can be none."""
        return None

    def unless_faulted(self, new: Array, old: Array) -> Array:
        """`new`, or `old` if a bad index awaits its error."""
        flag = self.fault_flag()
        if flag is None:
            return new
        with self.explaining_out_of_memory():
            return self.xp.where(flag[0], self.adopt(old), new)

    def check_indices(
        self, indices: Array, allowed: IndexRange, locate: Locate | None = None
    ) -> None:
        """Raise for the first value out of range. `indices` may still be on the host.

        A GPU raises for its own arrays only at the next read, when the op and the layers have
        returned. So it calls `locate` now, to have them named in the error.
        """
        values = to_host(indices)
        outside = (values < allowed.low) | (values >= allowed.high)
        if allowed.ignored is not None:
            outside &= values != allowed.ignored
        if outside.any():
            raise allowed.error(int(values[outside].flat[0]))

    def raise_if_out_of_memory(self, error: Exception) -> None:
        """Call this with any error from work on the device: a GPU has several ways to say so."""
        if isinstance(error, MemoryError):
            raise error

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """`raise_if_out_of_memory` for a block, where a microsecond does not matter."""
        try:
            yield
        except Exception as error:
            self.raise_if_out_of_memory(error)
            raise

    def trim_memory(self) -> None:
        """Hand cached blocks back to the device."""


HOST = Backend()


def to_host(array: Array) -> np.ndarray[Any, Any]:
    """The array in host memory; itself if it is there already."""
    if isinstance(array, np.ndarray):
        return array
    from mindlayers._backends.cuda.backend import download

    return download(array)
