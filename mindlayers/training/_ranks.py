"""The processes that share a run. The base class is a process on its own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array

T = TypeVar("T")


class Ranks:
    rank = 0
    count = 1

    def share(self, rows: int, least: int = 1) -> slice:
        """This rank's part of some rows. Parts have `least` rows or more, so some may be empty."""
        parts = max(1, min(self.count, rows // least))
        rank = min(self.rank, parts)
        return slice(rows * rank // parts, min(rows, rows * (rank + 1) // parts))

    def together(self, purpose: str, work: Callable[[], T]) -> list[T]:
        """Each rank's result of `work`, in order. If any rank fails, all raise."""
        return [work()]

    def in_lockstep(self) -> AbstractContextManager[None]:
        """Mark a block that all ranks run together. An error in it on any rank ends the job."""
        return nullcontext()

    def gather(self, value: T) -> list[T]:
        return [value]

    def add_numbers(self, numbers: list[float]) -> list[float]:
        return numbers

    def add_arrays(self, arrays: Sequence[Array], gains: Sequence[float]) -> list[Array]:
        """The sums over ranks of float32 or float64 arrays on the device, each times its gain."""
        return [array * gain for array, gain in zip(arrays, gains)]

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the first one's values."""

    def write_once(self, step: int, write: Callable[[], object]) -> None:
        """Only the first rank writes. Another that calls this waits for it."""
        write()


ALONE = Ranks()
