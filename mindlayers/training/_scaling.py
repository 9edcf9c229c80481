"""Dynamic loss scaling. Its state is in arrays, so that a GPU never has to report an overflow."""

from typing import Annotated

import numpy as np

from mindlayers._backends import Backend, current_backend
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import precision, walk
from mindlayers.serialization.fields import Above, Max, Min, Size
from mindlayers.training._configured import Configured, Record

_SMALLEST, _LARGEST = 2.0**-24, 2.0**64


def computes_in_float16(model: Layer) -> bool:
    layers = walk.layers_in(model)
    return any((layer.precision or precision.implied(layer)) == "float16" for layer in layers)


class LossScale(Configured, type="LossScale"):
    """Keeps small float16 gradients from rounding to zero.

    The loss is multiplied by a scale, and the gradients are divided by it before the update.

    An update whose gradients overflow is skipped, and the scale is multiplied by
    `backoff_factor`. After `growth_interval` good updates in a row it is multiplied by
    `growth_factor`.
    """

    init_scale: Annotated[float, Min(_SMALLEST), Max(_LARGEST)] = 65536.0
    growth_factor: Annotated[float, Min(1)] = 2.0
    backoff_factor: Annotated[float, Above(0), Max(1)] = 0.5
    growth_interval: Size = 2000

    _saved = {"scale": Tensor, "streak": Tensor}

    def _start(self) -> None:
        self._scale = Tensor._wrap(np.array(self.init_scale, np.float32))
        self._streak = Tensor._wrap(np.array(0, np.int64))

    @property
    def value(self) -> float:
        """The factor by which the loss is multiplied at present."""
        return float(self._scale)

    @property
    def _exhausted(self) -> bool:
        """Whether updates have been skipped so often that overflow cannot be the cause."""
        return self.value <= _SMALLEST < self.init_scale

    def _set_state(self, state: Record) -> None:
        scale, streak = state["scale"], state["streak"]
        found = scale.shape, scale.dtype, streak.shape, streak.dtype
        if found != ((), "float32", (), "int64") or not _SMALLEST <= scale.item() <= _LARGEST:
            raise SettingError(f"expected a positive scale and a count, found {scale}, {streak}")
        super()._set_state(state)

    def _inverse(self, backend: Backend) -> Array:
        return 1 / self._scale._on(backend).reshape(1).astype(np.float64)

    def _adjust(self, overflowed: Array, halted: Array | None) -> None:
        backend = current_backend()
        xp = backend.xp
        scale, streak = self._scale._on(backend), self._streak._on(backend)
        new_streak = xp.where(overflowed, 0, streak + 1)
        grows = new_streak >= self.growth_interval
        change = xp.where(overflowed, self.backoff_factor, xp.where(grows, self.growth_factor, 1.0))
        new_scale = xp.clip(scale * change, _SMALLEST, _LARGEST).astype(np.float32)
        new_streak = xp.where(grows, 0, new_streak)
        if halted is not None:
            new_scale = xp.where(halted != 0, scale, new_scale)
            new_streak = xp.where(halted != 0, streak, new_streak)
        self._scale = Tensor._wrap(new_scale.reshape(()))
        self._streak = Tensor._wrap(new_streak.reshape(()))
