"""Follows padded sequences through the ops of a user's `forward` or a graph.

`_module/unmasked.py` says where padding starts, and refuses the layers that would mix it in.
"""

from collections.abc import Sequence
from typing import Any

from mindlayers._errors import InputError


class Padding:
    """The tensors of one call that are computed from padded sequences, by their keys."""

    def __init__(self) -> None:
        self.sizes: dict[int, tuple[Any, ...]] = {}  # the (batch, steps) of each source
        self.spoilt: dict[int, str] = {}  # values that padding has changed, and why

    def add(self, tensor: Any, size: tuple[Any, ...]) -> None:
        self.sizes[tensor._key] = (size,)

    def follow(self, op: str, operands: Sequence[Any], results: Any) -> None:
        """Note that an op's results hold its operands' padding, unless it has pooled the steps."""
        sizes: dict[int, Any] = {}
        had_steps = False
        # The steps of attention's result are those of its queries.
        for operand in operands[:1] if "attention" in op else operands:
            key = getattr(operand, "_key", -1)
            if key in self.spoilt:
                if op != "astype":  # A layer casts all its inputs, even those that it ignores.
                    raise InputError(self.spoilt[key])
                self.spoilt[results._key] = self.spoilt[key]
            for size in self.sizes.get(key, ()):
                sizes[id(size)] = size
                had_steps = had_steps or len(operand._shape or ()) > 2
        if not sizes:
            return
        for result in results if isinstance(results, tuple) else (results,):
            if hasattr(result, "_key"):
                is_pooled = had_steps and op != "reshape" and len(result._shape or ()) < 3
                self.sizes[result._key] = () if is_pooled else tuple(sizes.values())
