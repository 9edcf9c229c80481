"""Packed sequences. They stay padded here, as our recurrent layers take the lengths beside them."""

from typing import Any, NamedTuple

from torch.nn.utils.rnn import PackedSequence

from mindlayers import ops
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._layer.graph import Graph
from mindlayers.interop._torch.sizes import FreeSize

# The name of the part that refuses a batch, and so what the error shows.
_CHECK = "cut the padding to the longest sequence, as the PyTorch code needs its length"


class _Packed(NamedTuple):
    steps: Tensor  # (batch, steps, ...)
    lengths: Tensor


class Packing:
    """The packed sequences of one run. With `keeps_shapes`, unpacking gives a known shape."""

    def __init__(self, follower: Any, keeps_shapes: bool) -> None:
        self._follower, self._keeps_shapes = follower, keeps_shapes
        self._packed: dict[int, _Packed] = {}  # by the id of the stand-in for the data or the sizes
        self._longest: list[FreeSize] = []
        self.was_cut = False  # whether some result has a shape that depends on the lengths

    def handles(self, name: str, args: Any) -> bool:
        is_asked = name in ("size", "_pad_packed_sequence") and id(args[0]) in self._packed
        return is_asked or name == "_pack_padded_sequence"

    def follow(self, name: str, args: Any) -> Any:
        if name == "size":  # how `pad_packed_sequence` asks for the longest length
            self._longest.append(FreeSize(self._of(args[0]).steps.shape[1], self._follower.sizes))
            return self._longest[-1]
        if name == "_pad_packed_sequence":
            return self._unpacked(self._of(args[0]), *args[2:])
        steps, lengths = self._follower.read(args[:2])
        packed = _Packed(steps if args[2] else ops.swapaxes(steps, 0, 1), lengths)
        return self._stand_in(packed, steps), self._stand_in(packed, lengths)

    def _of(self, stand_in: Any) -> _Packed:
        if id(stand_in) not in self._packed:
            raise InputError("it makes a packed sequence other than with pack_padded_sequence")
        return self._packed[id(stand_in)]

    def _stand_in(self, packed: _Packed, like: Tensor) -> Any:
        stand_in = self._follower.stand_in(like)
        self._packed[id(stand_in)] = packed
        self._follower.aliases.spoil(stand_in, InputError("it reads a packed sequence's data"))
        return stand_in

    def through(self, module: Any, layer: Any, sequence: Any, hx: Any = None) -> Any:
        """What a recurrent module gives for a packed sequence."""
        follower, (steps, lengths) = self._follower, self._of(sequence.data)
        follower.sizes.require(steps.shape[-1])
        hx = None if hx is None else module.permute_hidden(hx, sequence.sorted_indices)
        y, state = follower.detached_if_asked(layer(steps, follower.read(hx), lengths=lengths))
        state = module.permute_hidden(follower.stand_in(state), sequence.unsorted_indices)
        return PackedSequence(self._stand_in(_Packed(y, lengths), y), *sequence[1:]), state

    def _unpacked(self, packed: _Packed, batch_first: bool, value: float, total: Any) -> Any:
        steps, lengths = packed
        is_real = ops.arange(steps.shape[1]) < lengths[:, None]
        steps = ops.where(ops.expand_dims(is_real, tuple(range(2, steps.ndim))), steps, value)
        if not any(total is longest for longest in self._longest):
            more = self._follower.ours(total) - steps.shape[1]
            steps = ops.pad(steps, [(0, more), *[(0, 0)] * (steps.ndim - 2)], value=value)
        elif self._keeps_shapes:
            parts = self._follower.parts
            parts.padding_check = parts.padding_check or _padding_check()
            zero = parts.padding_check(steps.shape[1] - lengths.max().astype("int64"))
            steps = steps + zero.astype(steps.dtype)
        else:
            self.was_cut = True
            steps = steps if batch_first else ops.swapaxes(steps, 0, 1)
            cut = steps[:, : lengths.max()] if batch_first else steps[: lengths.max()]
            return self._follower.stand_in((cut, lengths))
        steps = steps if batch_first else ops.swapaxes(steps, 0, 1)
        return self._follower.stand_in((steps, lengths))


def _padding_check() -> Graph:
    """Gives zero, or refuses any other number of unused steps, as its table has only one row."""
    unused = Input((), "int64")
    return Graph(unused, ops.embedding(unused, ops.zeros((1, 1))).sum(), name=_CHECK)


def is_packed(args: Any) -> bool:
    return bool(args) and isinstance(args[0], PackedSequence)
