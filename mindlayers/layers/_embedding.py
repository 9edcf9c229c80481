"""A table of learned vectors."""

from dataclasses import KW_ONLY
from typing import Any

from numpy.typing import NDArray

from mindlayers import init, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.ops._embedding import check_padding_idx
from mindlayers.serialization.fields import Size

__all__ = ["Embedding"]


class Embedding(Layer, type="Embedding"):
    """Looks up a learned vector for each id, from integers of any shape to `(..., embedding_dim)`.

    Row `padding_idx` starts at zero and gets no gradient.

    >>> Embedding(3, 2, weight=[[0, 1], [2, 3], [4, 5]]).predict([2, 0])
    array([[4., 5.],
           [0., 1.]], dtype=float32)
    """

    num_embeddings: Size
    embedding_dim: Size
    padding_idx: int | None = None
    _: KW_ONLY
    weight: OrArray[Parameter] = param(
        lambda s: (s.num_embeddings, s.embedding_dim), init.per_layer(lambda s: s._first_table)
    )

    def validate(self) -> None:
        check_padding_idx(self.padding_idx, self.num_embeddings)

    def _first_table(self, shape: tuple[int, ...]) -> NDArray[Any]:
        table = init.normal()(shape)
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        return table

    def forward(self, ids: Tensor) -> Tensor:
        return ops.embedding(ids, self.weight, self.padding_idx)
