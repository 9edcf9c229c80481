"""Joins the outputs and targets of several batches, for a layer that has to see them all."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._tree import map_leaves
from mindlayers.training._readings import tensors_among

# The output tensors and then the target tensors of some rows.
Piece: TypeAlias = list[Tensor]


class RowForm:
    """The containers in which outputs and targets come, learnt from one batch.

    An output that is a single number, such as a penalty, counts for each row and is averaged.
    """

    def __init__(self, outputs: Any, targets: Any, rows: int) -> None:
        tensors = tensors_among((outputs, targets))
        self._containers = map_leaves(_hollow, (outputs, targets))
        self._is_single = [not tensor.shape and tensor.dtype in FLOATS for tensor in tensors]
        self.has_rows = all(
            single or tensor.shape[:1] == (rows,)
            for single, tensor in zip(self._is_single, tensors)
        )
        self.values_per_row = sum(max(1, tensor.size // rows) for tensor in tensors)

    def piece(self, outputs: Any, targets: Any, rows: int) -> Piece:
        tensors = tensors_among((outputs, targets))
        return [tensor if tensor.shape else ops.broadcast_to(tensor, (rows,)) for tensor in tensors]

    def whole(self, pieces: Sequence[Piece]) -> tuple[Any, Any] | None:
        """The outputs and targets of all the pieces, or None if they do not fit together."""
        merged = merge(pieces)
        if len(merged) != 1 or len(merged[0]) != len(self._is_single):
            return None
        return self.filled(merged[0])

    def filled(self, piece: Piece) -> tuple[Any, Any]:
        """A piece as outputs and targets, in their containers."""
        tensors = (t.mean() if single else t for single, t in zip(self._is_single, piece))
        outputs, targets = map_leaves(
            lambda v: next(tensors) if v is Tensor else v, self._containers
        )
        return outputs, targets


def _hollow(leaf: Any) -> Any:
    return Tensor if isinstance(leaf, Tensor) else leaf


def merge(pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces as one, or as they are if their shapes do not allow that."""
    shapes = {tuple(tensor.shape[1:] for tensor in piece) for piece in pieces}
    if len(shapes) != 1 or any(len({t.shape[:1] for t in piece}) != 1 for piece in pieces):
        return list(pieces)
    return [[ops.concatenate(parts) for parts in zip(*pieces)]]


def detached(piece: Piece) -> Piece:
    """A copy that no tape follows and no later step changes."""
    return [Tensor._wrap(tensor._readable().copy(), tensor.dtype) for tensor in piece]
