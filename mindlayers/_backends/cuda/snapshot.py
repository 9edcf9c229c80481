"""Lets work that changes arrays in place run twice from the same values."""

from collections.abc import Sequence

import cupy

from mindlayers._backends.cuda.overrides.copies import copy_each
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context


class Snapshot:
    """Copies of C-ordered arrays from `before` a change, and room for copies from `after` it."""

    def __init__(self, k: Context, arrays: Sequence[Array]) -> None:
        self._k, self._arrays = k, arrays
        self.before = [cupy.empty(array.shape, array.dtype) for array in arrays]
        self.after = [cupy.empty(array.shape, array.dtype) for array in arrays]
        copy_each(k, arrays, self.before)

    @staticmethod
    def size_of(arrays: Sequence[Array]) -> int:
        return 2 * sum(int(array.nbytes) for array in arrays)

    def note_and_undo(self) -> None:
        copy_each(self._k, self._arrays, self.after)
        self.undo()

    def undo(self) -> None:
        copy_each(self._k, self.before, self._arrays)
