"""Layers with a low-rank adapter, as `training.add_lora` makes them.

Each is a subclass of the layer that it adapts, so it fits wherever that one does. Its member
"weight" is the frozen weight. Its attribute `weight` is that plus `alpha / rank * lora_b @ lora_a`,
so the inherited `forward`, and any other code that reads the weight, sees the adapter too.
"""

import math
from dataclasses import KW_ONLY
from typing import Annotated, Any, Final, Literal

from mindlayers import init, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.layers import _convolution as convolution
from mindlayers.layers._attention import MultiheadAttention
from mindlayers.layers._embedding import Embedding
from mindlayers.layers._linear import Linear
from mindlayers.serialization.fields import Above, Size

PROJECTIONS: Final = "query", "key", "value"


class LowRank(Layer):
    """The settings of every adapter."""

    _: KW_ONLY
    rank: Size = 8
    alpha: Annotated[float, Above(0)] = 8.0

    def _adapted(self, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        return weight + ops.reshape((up * (self.alpha / self.rank)) @ down, weight.shape)

    def _adapted_weights(self) -> dict[str, Tensor]:
        """Each of the layer's own weights that has an adapter, with that adapter folded in."""
        return {}


class _OneAdapter(LowRank):
    """An adapter for one weight, whose axes after the first count as one."""

    _: KW_ONLY
    lora_a: OrArray[Parameter] = param(lambda s: (s.rank, math.prod(s._shape()[1:])))
    lora_b: OrArray[Parameter] = param(lambda s: (s._shape()[0], s.rank), init.zeros)

    def _shape(self) -> tuple[int, ...]:
        raise NotImplementedError


class LoRAWeight(_OneAdapter, type="LoRAWeight"):
    """Adds an adapter to the weight that it is given. It serves steps that read one directly."""

    weight_shape: tuple[Size, ...]

    def _shape(self) -> tuple[int, ...]:
        return self.weight_shape

    def forward(self, weight: Tensor) -> Tensor:
        return self._adapted(weight, self.lora_a, self.lora_b)


class _AdaptsOwnWeight(_OneAdapter):
    @property
    def weight(self) -> Any:
        return self._adapted(self.__dict__["weight"], self.lora_a, self.lora_b)

    def _shape(self) -> tuple[int, ...]:
        return tuple(self.__dict__["weight"].shape)

    def _adapted_weights(self) -> dict[str, Tensor]:
        return {"weight": self.weight}


class LoRALinear(_AdaptsOwnWeight, Linear, type="LoRALinear"):
    """`Linear` with an adapter. It never forms the whole update, which would be far slower."""

    def forward(self, x: Tensor) -> Tensor:
        narrow = ops.linear(x, self.lora_a) * (self.alpha / self.rank)
        return ops.linear(x, self._members["weight"], self.bias) + ops.linear(narrow, self.lora_b)


class LoRAEmbedding(_AdaptsOwnWeight, Embedding, type="LoRAEmbedding"):
    """`Embedding` with an adapter. It forms the update only for the rows that it looks up."""

    def forward(self, ids: Tensor) -> Tensor:
        narrow = ops.embedding(ids, self.lora_b, self.padding_idx) * (self.alpha / self.rank)
        return ops.embedding(ids, self._members["weight"], self.padding_idx) + narrow @ self.lora_a


class LoRAConv1d(_AdaptsOwnWeight, convolution.Conv1d, type="LoRAConv1d"):
    """`Conv1d` with an adapter."""


class LoRAConv2d(_AdaptsOwnWeight, convolution.Conv2d, type="LoRAConv2d"):
    """`Conv2d` with an adapter."""


class LoRAConv3d(_AdaptsOwnWeight, convolution.Conv3d, type="LoRAConv3d"):
    """`Conv3d` with an adapter."""


class LoRAConvTranspose1d(
    _AdaptsOwnWeight, convolution.ConvTranspose1d, type="LoRAConvTranspose1d"
):
    """`ConvTranspose1d` with an adapter."""


class LoRAConvTranspose2d(
    _AdaptsOwnWeight, convolution.ConvTranspose2d, type="LoRAConvTranspose2d"
):
    """`ConvTranspose2d` with an adapter."""


class LoRAConvTranspose3d(
    _AdaptsOwnWeight, convolution.ConvTranspose3d, type="LoRAConvTranspose3d"
):
    """`ConvTranspose3d` with an adapter."""


def _with_adapters(name: str) -> Any:
    return property(lambda layer: layer._adapted_weights().get(name, layer.__dict__[name]))


class LoRAMultiheadAttention(LowRank, MultiheadAttention, type="LoRAMultiheadAttention"):
    """`MultiheadAttention` with an adapter on each of the input projections in `projections`."""

    _: KW_ONLY
    projections: tuple[Literal["query", "key", "value"], ...] = PROJECTIONS
    lora_a: dict[str, OrArray[Parameter]] = param(
        lambda s: {
            f"{name}_lora_a": (s.rank, s._widths()[PROJECTIONS.index(name)])
            for name in s.projections
        }
    )
    lora_b: dict[str, OrArray[Parameter]] = param(
        lambda s: {f"{name}_lora_b": (s.embed_dim, s.rank) for name in s.projections}, init.zeros
    )

    in_proj_weight = _with_adapters("in_proj_weight")
    q_proj_weight = _with_adapters("q_proj_weight")
    k_proj_weight = _with_adapters("k_proj_weight")
    v_proj_weight = _with_adapters("v_proj_weight")

    def _projection(self, name: str, weight: Tensor) -> Tensor:
        if name not in self.projections:
            return weight
        return self._adapted(weight, self.lora_a[f"{name}_lora_a"], self.lora_b[f"{name}_lora_b"])

    def _adapted_weights(self) -> dict[str, Tensor]:
        if self._packed():
            thirds = ops.split(self._members["in_proj_weight"], 3)
            joined = ops.concatenate(list(map(self._projection, PROJECTIONS, thirds)))
            return {"in_proj_weight": joined}
        fields = {name: f"{name[0]}_proj_weight" for name in self.projections}
        return {key: self._projection(name, self._members[key]) for name, key in fields.items()}


# The class with an adapter for each class of layer that can have one.
WITH_ADAPTER: dict[type[Layer], type[LowRank]] = {
    cls.__bases__[1]: cls for cls in (*_AdaptsOwnWeight.__subclasses__(), LoRAMultiheadAttention)
}
