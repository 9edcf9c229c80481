"""Convolution with one filter for all positions and all channels of its small side.

The convolution's input and the deconvolution's output are the *big* side, and the other is the
*small* side. Position `i` of the small side's window touches the big side's cells from
`window start + offset + i * stride` on.
"""

from dataclasses import KW_ONLY
from typing import Any, Literal, TypeAlias

from mindlayers import init, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ, known, larger
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.compat.reference.windows import Pads
from mindlayers.ops._padding import hold_margin
from mindlayers.ops._windows import PerAxis, layout, per_axis
from mindlayers.serialization.fields import Count, Size

__all__ = ["SharedConv2d", "SharedDeconv2d"]

# A (start, stop) for rows and columns, or for channels, rows and columns.
_Ranges: TypeAlias = tuple[tuple[Count, Count], ...]


def _ranges(window: _Ranges | None, buffer: Shape) -> Pads:
    """A window as three ranges within a (channels, height, width)."""
    given = window or ()
    return (*((0, n) for n in buffer[: 3 - len(given)]), *given)


def _margins(window: Pads, buffer: Shape) -> Pads:
    return tuple((start, n - stop) for (start, stop), n in zip(window, buffer))


def _overruns(pads: Pads) -> bool:
    return any(known(amount) and amount < 0 for pair in pads for amount in pair)


def _padded(x: Tensor, pads: Pads) -> Tensor:
    return x if all(pair == (0, 0) for pair in pads) else ops.pad(x, pads)


def _cropped(x: Tensor, margins: Pads) -> Tensor:
    return _padded(x, tuple((-before, -after) for before, after in margins))


def _filter_shape(layer: Any, window: _Ranges | None, channels: int) -> Shape:
    start, stop = _ranges(window, (channels, 0, 0))[0]
    return (stop - start, *layer._kernel)


class _Shared(Layer):
    in_channels: Size
    out_channels: Size
    kernel_size: PerAxis
    stride: PerAxis = 1
    _: KW_ONLY
    offset: int | tuple[int, ...] = 0
    input_window: _Ranges | None = None
    output_window: _Ranges | None = None
    output_size: PerAxis | None = None
    activation: Literal["relu", "sigmoid", "tanh"] | Layer | None = None

    def validate(self) -> None:
        self._kernel = per_axis("kernel_size", self.kernel_size, 2)
        self._stride = per_axis("stride", self.stride, 2)
        self._offset = per_axis("offset", self.offset, 2)
        self._size = per_axis("output_size", self.output_size, 2)
        for name, window, buffer in (
            ("input_window", self.input_window, (self.in_channels, None, None)),
            ("output_window", self.output_window, (self.out_channels, *self._size)),
        ):
            if window is not None and (
                len(window) not in (2, 3)
                or any(not a < b <= (n or b) for (a, b), n in zip(window[::-1], buffer[::-1]))
            ):
                raise SettingError(
                    f"{name}: expected a (start, stop) for rows and columns, or for channels, rows "
                    f"and columns, within {tuple(n or 'any' for n in buffer)}, found {window}"
                )

    def _starts(self, window: _Ranges | None) -> list[int]:
        """Where the first kernel lies in the big side, whose window this is."""
        starts = [start + n for (start, _), n in zip(_ranges(window, (0, 0, 0))[1:], self._offset)]
        if min(starts) < 0:
            raise SettingError(
                f"offset: expected the kernel to stay inside the array, found {self.offset} "
                f"from the window {window}"
            )
        return starts

    def _input_ranges(self, x: Tensor) -> Pads:
        if x.ndim != 4 or differ(x.shape[1], self.in_channels):
            wanted = layout(2, self.in_channels)
            raise InputError(f"expected an input of shape {wanted}, found {x.shape}")
        window = _ranges(self.input_window, x.shape[1:])
        if _overruns(_margins(window, x.shape[1:])):
            raise InputError(f"expected an input that holds the window {window}, found {x.shape}")
        return window

    def _output_buffer(self, natural: Shape) -> Shape:
        return (self.out_channels, *(natural if self.output_size is None else self._size))

    def _activated(self, a: Tensor) -> Tensor:
        function = (
            getattr(ops, self.activation) if isinstance(self.activation, str) else self.activation
        )
        return a if function is None else function(a)


class SharedConv2d(_Shared, type="SharedConv2d"):
    """A convolution with a single filter, whose result is repeated in every output channel.

    Each position gives `activation(sum(x * weight))`. `weight` has the shape
    `(input channels, *kernel_size)`, and there is no bias.

    A window is a `(start, stop)` for rows and columns, or for channels, rows and columns. The cells
    outside it are the margin. The filter starts `offset` cells from the corner of `input_window`.
    It may read the margin, which gets no gradient, but it must stay inside the input.

    The output has the size `output_size`, and is zero outside `output_window`. If neither is given,
    there is an output for every position where the filter fits.

    >>> SharedConv2d(1, 2, 2, weight=[[[4, 1], [-1, -2]]]).predict([[[[1, 2], [3, 4]]]]).ravel()
    array([-5., -5.], dtype=float32)
    """

    _: KW_ONLY
    weight: OrArray[Parameter] = param(
        lambda s: _filter_shape(s, s.input_window, s.in_channels), init.uniform(1)
    )

    def validate(self) -> None:
        super().validate()
        self._first = self._starts(self.input_window)

    def forward(self, x: Tensor) -> Tensor:
        big = self._input_ranges(x)
        geometry = list(zip(self._first, self._stride, self._kernel))
        if self.output_window is None:
            natural = [
                larger((n - at - k) // s + 1, 1) for n, (at, s, k) in zip(x.shape[2:], geometry)
            ]
        else:
            natural = [stop for _, stop in self.output_window[-2:]]
        buffer = self._output_buffer(tuple(natural))
        small = _ranges(self.output_window, buffer)
        counts = [stop - start for start, stop in small]
        read = [(at, at + (n - 1) * s + k) for n, (at, s, k) in zip(counts[1:], geometry)]
        unread = _margins((big[0], *read), x.shape[1:])
        if _overruns(unread):
            needed = tuple(stop for _, stop in read)
            raise InputError(f"expected an input of size {needed} or more, found shape {x.shape}")
        if self.input_window is not None:
            x = hold_margin(x, ((0, 0), *_margins(big, x.shape[1:])))
        y = self._activated(ops.conv(_cropped(x, unread), self.weight[None], stride=self._stride))
        y = ops.pad(y, ((0, counts[0] - 1), (0, 0), (0, 0)), "replicate")
        return _padded(y, _margins(small, buffer))


class SharedDeconv2d(_Shared, type="SharedDeconv2d"):
    """The transpose of `SharedConv2d`: each position adds `weight` times the sum of its channels.

    `weight` is `(output channels, *kernel_size)`, so `weight=encoder.weight` ties the two. The
    kernel starts `offset` from the corner of `output_window`, and what lands in the margin is
    dropped. The activation comes after all overlaps are added. `output_size` defaults to the least
    that holds every kernel and the window.

    >>> SharedDeconv2d(2, 1, (1, 2), weight=[[[4, 1]]]).predict([[[[1]], [[2]]]])
    array([[[[12.,  3.]]]], dtype=float32)
    """

    _: KW_ONLY
    weight: OrArray[Parameter] = param(
        lambda s: _filter_shape(s, s.output_window, s.out_channels), init.uniform(1)
    )

    def validate(self) -> None:
        super().validate()
        self._first = self._starts(self.output_window)

    def forward(self, x: Tensor) -> Tensor:
        inside = _cropped(x, _margins(self._input_ranges(x), x.shape[1:]))
        summed = ops.sum(inside, axis=1, keepdims=True)
        a = ops.conv_transpose(summed, self.weight[None], stride=self._stride)
        ends = natural = tuple(at + n for at, n in zip(self._first, a.shape[2:]))
        if self.output_window is not None:
            natural = tuple(larger(n, stop) for n, (_, stop) in zip(ends, self.output_window[-2:]))
        buffer = self._output_buffer(natural)
        if _overruns(tuple((0, n - end) for n, end in zip(buffer[1:], ends))):
            raise InputError(
                f"expected an input whose kernels fit the output size {buffer[1:]}, "
                f"found shape {x.shape}, which needs {ends}"
            )
        big = _ranges(self.output_window, buffer)
        to_window = [
            (at - start, stop - end) for at, end, (start, stop) in zip(self._first, ends, big[1:])
        ]
        return _padded(self._activated(_padded(a, tuple(to_window))), _margins(big, buffer))
