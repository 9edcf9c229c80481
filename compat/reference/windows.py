"""The geometry of a window that slides over the trailing axes of an array."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

Sizes: TypeAlias = tuple[int, ...]
Pads: TypeAlias = tuple[tuple[int, int], ...]  # (before, after) for each axis; negative crops


class Window(NamedTuple):
    """On each axis, tap `t` of output `o` reads input `o * stride + t * dilation - before`."""

    kernel: Sizes
    stride: Sizes
    dilation: Sizes
    pads: Pads
    ceil_mode: bool = False  # pooling only: keep a last window that overhangs the padding

    def span(self, axis: int) -> int:
        """The distance from the first tap to the last, both included."""
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def output_length(self, axis: int, length: Any) -> Any:
        """The number of outputs on an axis. `length` may be symbolic."""
        stride, (before, after) = self.stride[axis], self.pads[axis]
        if self.ceil_mode:
            # The last window may overhang, but has to start before the input ends.
            after = min(after + stride - 1, self.span(axis) - 1)
        return (length + (before + after - self.span(axis))) // stride + 1

    def output_size(self, size: Sequence[int]) -> Sizes:
        return tuple(self.output_length(axis, length) for axis, length in enumerate(size))

    def reach(self, axis: int, tap: int, length: int) -> tuple[slice, slice]:
        """The outputs whose `tap` falls inside the input, and the inputs that it reads."""
        stride = self.stride[axis]
        offset = tap * self.dilation[axis] - self.pads[axis][0]
        first = max(0, -(offset // stride))
        stop = min(self.output_length(axis, length), (length - 1 - offset) // stride + 1)
        if stop <= first:
            return slice(0, 0), slice(0, 0)
        start = first * stride + offset
        return slice(first, stop), slice(start, start + (stop - first - 1) * stride + 1, stride)

    def taps(self, size: Sequence[int]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """`reach` on all axes at once, as two indices, for each tap in row-major order."""
        reaches = [
            [self.reach(axis, tap, length) for tap in range(self.kernel[axis])]
            for axis, length in enumerate(size)
        ]
        for pairs in itertools.product(*reaches):
            outputs, inputs = zip(*pairs)
            yield (..., *outputs), (..., *inputs)

    def band(self, rows: slice, height: int) -> tuple[slice, "Window"]:
        """The input rows that some output rows read, and the window that maps one to the other."""
        start = rows.start * self.stride[0] - self.pads[0][0]
        stop = start + (rows.stop - rows.start - 1) * self.stride[0] + self.span(0)
        low, high = (min(max(edge, 0), height) for edge in (start, stop))
        return slice(low, high), self._replace(pads=((low - start, stop - high), *self.pads[1:]))
