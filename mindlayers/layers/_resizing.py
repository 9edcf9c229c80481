"""Layers that change an image's resolution."""

from typing import Literal

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import known
from mindlayers._layer.layer import Layer
from mindlayers.ops._resizing import Factor, scaled
from mindlayers.ops._windows import PerAxis, layout, per_axis, spatial_rank
from mindlayers.serialization.fields import Size

__all__ = ["PixelShuffle", "PixelUnshuffle", "Upsample"]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


class Upsample(Layer, type="Upsample"):
    """Resize the axes after batch and channels, up or down, to a `size` or by a `scale_factor`.

    `align_corners` lines up the centres of the corner pixels rather than their outer edges.
    `recompute_scale_factor` interpolates by the ratio of the whole sizes. `ops.resize` has more
    options.

    >>> Upsample(scale_factor=2, mode="linear").predict([[[0, 4]]])
    array([[[0., 1., 3., 4.]]], dtype=float32)
    """

    size: PerAxis | None = None
    scale_factor: Factor | tuple[Factor, ...] | None = None
    mode: Literal[
        "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"
    ] = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def validate(self) -> None:
        if (self.size is None) == (self.scale_factor is None):
            raise SettingError(
                "expected either a size or a scale_factor, "
                f"found {self.size} and {self.scale_factor}"
            )
        if self.mode in _RANKS:
            per_axis("size", self.size, _RANKS[self.mode])
            per_axis("scale_factor", self.scale_factor, _RANKS[self.mode])
        elif self.align_corners:
            raise SettingError(
                f"align_corners: expected a mode that interpolates, found {self.mode!r}"
            )

    def forward(self, x: Tensor) -> Tensor:
        size, scale = self.size, self.scale_factor
        rank = spatial_rank(x.shape, size, scale)
        if rank != _RANKS.get(self.mode, rank):
            wanted = layout(_RANKS[self.mode])
            raise InputError(
                f"expected an input of shape {wanted} for {self.mode}, found {x.shape}"
            )
        if scale is not None:
            sizes = tuple(map(scaled, x.shape[2:], per_axis("scale_factor", scale, rank)))
            if 0 in sizes:
                raise InputError(
                    f"expected an input that is not scaled to nothing, found {x.shape}"
                )
            if self.recompute_scale_factor or self.mode == "area":
                size, scale = sizes, None
        if self.mode == "area":
            assert size is not None
            return ops.adaptive_avg_pool(x, size)
        if self.mode == "nearest":
            return ops.resize(
                x, size, scale, method="nearest", coordinates="asymmetric", rounding="floor"
            )
        if self.mode == "nearest-exact":
            return ops.resize(x, size, scale, method="nearest", rounding="round_prefer_ceil")
        return ops.resize(
            x,
            size,
            scale,
            method="cubic" if self.mode == "bicubic" else "linear",
            coordinates="align_corners" if self.align_corners else "half_pixel",
        )


class PixelShuffle(Layer, type="PixelShuffle"):
    """Enlarges an image `r` times by moving channels into pixels, where `r` is `upscale_factor`.

    It turns `(..., channels * r * r, height, width)` into `(..., channels, height * r, width * r)`.

    >>> PixelShuffle(2).predict([[[[1]], [[2]], [[3]], [[4]]]])
    array([[[[1, 2],
             [3, 4]]]])
    """

    upscale_factor: Size

    def forward(self, x: Tensor) -> Tensor:
        r = self.upscale_factor
        if x.ndim < 3 or (known(x.shape[-3]) and x.shape[-3] % (r * r)):
            raise InputError(
                f"expected an input of shape (..., a multiple of {r * r}, height, width), "
                f"found {x.shape}"
            )
        *batch, channels, height, width = x.shape
        channels //= r * r
        split = ops.reshape(x, (*batch, channels, r, r, height, width))
        moved = ops.transpose(split, (*range(len(batch) + 1), -2, -4, -1, -3))
        return ops.reshape(moved, (*batch, channels, height * r, width * r))


class PixelUnshuffle(Layer, type="PixelUnshuffle"):
    """Shrinks an image `r` times by moving pixels into channels, where `r` is `downscale_factor`.

    It turns `(..., channels, height * r, width * r)` into `(..., channels * r * r, height, width)`.
    """

    downscale_factor: Size

    def forward(self, x: Tensor) -> Tensor:
        r = self.downscale_factor
        if x.ndim < 3 or any(known(n) and n % r for n in x.shape[-2:]):
            raise InputError(
                f"expected an input of shape (..., channels, height, width) with sizes that are "
                f"multiples of {r}, found {x.shape}"
            )
        *batch, channels, height, width = x.shape
        split = ops.reshape(x, (*batch, channels, height // r, r, width // r, r))
        moved = ops.transpose(split, (*range(len(batch) + 1), -3, -1, -4, -2))
        return ops.reshape(moved, (*batch, channels * r * r, height // r, width // r))
