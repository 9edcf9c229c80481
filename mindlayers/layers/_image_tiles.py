"""Running a network over a large image one tile at a time."""

from typing import NamedTuple

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers.layers._image import image_size
from mindlayers.serialization.fields import Count, Size

__all__ = ["ImgTileSubnet"]


class _Span(NamedTuple):
    """One axis of a tile: the pixels it reads, and within those the ones it answers for."""

    read: slice
    start: int
    stop: int | None  # None for the last tile, which keeps all that follows


class ImgTileSubnet(Layer, type="ImgTileSubnet"):
    """Run `layer` on tiles of `size_y` by `size_x` and join the results, to save memory.

    Each tile is read with `overlap` more pixels on every side, which are then cut off its result.
    The outcome equals that for the whole image if `overlap` is at least the distance at which an
    input pixel still affects an output. The layer may enlarge or shrink the image by a whole
    factor. If it shrinks the image, the factor must divide the tile size and the overlap.

    >>> import numpy as np
    >>> from mindlayers.layers import Conv2d
    >>> conv, x = Conv2d(1, 2, 3, padding=1), np.ones((1, 1, 20, 30))
    >>> np.allclose(ImgTileSubnet(conv, 8, 8, overlap=1).predict(x), conv.predict(x), atol=1e-5)
    True
    """

    layer: Layer
    size_x: Size
    size_y: Size
    overlap: Count = 0

    def forward(self, x: Tensor) -> Tensor:
        height, width = image_size(x)
        rows, columns = self._spans(height, self.size_y), self._spans(width, self.size_x)
        scales: dict[int, float] = {}
        strips = [_joined([self._tile(x, r, c, scales) for c in columns], 3) for r in rows]
        return _joined(strips, 2)

    def _spans(self, length: int, size: int) -> list[_Span]:
        spans = []
        for start in range(0, length or 1, size):
            low, high = max(start - self.overlap, 0), min(start + size + self.overlap, length)
            stop = start + size - low if start + size < length else None
            spans.append(_Span(slice(low, high), start - low, stop))
        return spans

    def _tile(self, x: Tensor, row: _Span, column: _Span, scales: dict[int, float]) -> Tensor:
        """One tile's part of the output. The first tile sets `scales`, and all must keep to it."""
        tile = x[:, :, row.read, column.read]
        y = self.layer(tile)
        if not isinstance(y, Tensor) or y.ndim != 4:
            found = f"shape {y.shape}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise InputError(f"expected the layer to give one batch of images, found {found}")
        kept = [slice(None)] * 4
        for axis, span in (2, row), (3, column):
            if span.read == slice(0, x.shape[axis]) and span.start == 0 and span.stop is None:
                continue
            given, made = tile.shape[axis], max(y.shape[axis], 1)
            scale = scales.setdefault(
                axis, round(made / given) if made >= given else 1 / round(given / made)
            )
            edges = [edge * scale for edge in (span.start, span.stop or 0)]
            if abs(made - given * scale) >= 1 or any(abs(e - round(e)) > 1e-6 for e in edges):
                raise InputError(
                    "expected the layer to keep the size, or to scale it by a whole factor that "
                    f"suits the tile size and overlap, found {tile.shape} turned into {y.shape}"
                )
            kept[axis] = slice(round(edges[0]), span.stop and round(edges[1]))
        return y[tuple(kept)]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis)
