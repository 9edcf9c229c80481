"""Layers that rearrange their input. Axes count from 0, which is the batch."""

from typing import Annotated, Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.module import Outputs
from mindlayers.ops._axes import along
from mindlayers.ops._joining import Sections
from mindlayers.ops._shaping import check_sizes
from mindlayers.serialization.fields import Max, Min

__all__ = ["Flatten", "Identity", "Permute", "Reshape", "Slice", "Split", "Unflatten"]

Axis = Annotated[int, Min(-64), Max(63)]
Sizes = Annotated[tuple[int, ...], Min(-1)]


class Identity(Layer, type="Identity"):
    """Gives its input back.

    >>> Identity().predict([1.0, 2.0])
    array([1., 2.])
    """

    def forward(self, x: Any) -> Outputs:
        return x


class Flatten(Layer, type="Flatten"):
    """Merges the axes from `start_dim` to `end_dim`; by default, all but the batch.

    >>> Flatten().predict([[[1.0, 2.0], [3.0, 4.0]]])
    array([[1., 2., 3., 4.]])
    """

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return ops.flatten(x, self.start_dim, self.end_dim)


class Unflatten(Layer, type="Unflatten"):
    """Turns axis `dim` into several. One of their sizes may be -1, for the rest.

    >>> Unflatten(1, (2, -1)).predict([[1.0, 2.0, 3.0, 4.0]]).shape
    (1, 2, 2)
    """

    dim: int
    unflattened_size: Sizes

    def validate(self) -> None:
        check_sizes(self.unflattened_size)

    def forward(self, x: Tensor) -> Tensor:
        return ops.unflatten(x, self.dim, self.unflattened_size)


class Reshape(Layer, type="Reshape"):
    """Gives each sample a new `shape`, which leaves out the batch. One size may be -1.

    >>> Reshape((2, -1)).predict([[1.0, 2.0, 3.0, 4.0]]).shape
    (1, 2, 2)
    """

    shape: Sizes

    def validate(self) -> None:
        check_sizes(self.shape)

    def forward(self, x: Tensor) -> Tensor:
        samples = ops.expand_dims(x, 1) if x._shape and x.ndim == 1 else ops.flatten(x, 1)
        return ops.unflatten(samples, 1, self.shape)


class Permute(Layer, type="Permute"):
    """Puts all the axes, the batch included, in the order `dims`.

    >>> Permute((0, 2, 1)).predict([[[1.0, 2.0, 3.0]]]).shape
    (1, 3, 1)
    """

    dims: tuple[int, ...]

    def validate(self) -> None:
        rank = len(self.dims)
        if sorted(axis + rank * (axis < 0) for axis in self.dims) != list(range(rank)):
            raise SettingError(f"expected dims to name each of {rank} axes once, found {self.dims}")

    def forward(self, x: Tensor) -> Tensor:
        return ops.transpose(x, self.dims)


class Slice(Layer, type="Slice"):
    """Python's slice `start:stop:step` of one axis.

    >>> Slice(1, None, 2).predict([[0.0, 1.0, 2.0, 3.0]])
    array([[1., 3.]])
    """

    start: int | None = None
    stop: int | None = None
    step: int = 1
    axis: Axis = 1

    def validate(self) -> None:
        if self.step == 0:
            raise SettingError("expected a step other than 0")

    def forward(self, x: Tensor) -> Tensor:
        return ops.getitem(x, along(self.axis, slice(self.start, self.stop, self.step)))


class Split(Layer, type="Split"):
    """Cuts an axis into a number of equal parts, or at the positions listed, as NumPy does.

    >>> Split((1,)).predict([[0.0, 1.0, 2.0]])
    (array([[0.]]), array([[1., 2.]]))
    """

    indices_or_sections: Sections
    axis: int = 1

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return ops.split(x, self.indices_or_sections, self.axis)
