"""A call to export: its arguments, with names for the tensors and for their free axes."""

from typing import Any, NamedTuple

from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INTEGERS
from mindlayers._ir.dims import Shape
from mindlayers._ir.program import Program
from mindlayers._layer.layer import Layer
from mindlayers._module.tracing import trace
from mindlayers._tree import leaves, map_leaves

BATCH = "batch"
_AXES = {
    2: ("features",),
    3: ("sequence", "length"),
    4: ("channels", "height", "width"),
    5: ("channels", "depth", "height", "width"),
}
_ID_AXES = {2: ("sequence",), 3: ("height", "width")}


def numbered(count: int) -> list[str]:
    return ["input"] if count == 1 else [f"input_{i}" for i in range(count)]


def free_shape(rank: int, dtype: str, owner: str | None) -> Shape:
    """The usual names of the axes. Those after the batch start with `owner`, if there is one."""
    usual = (_ID_AXES if dtype in INTEGERS else {}).get(rank) or _AXES.get(rank)
    axes = usual or [f"axis_{axis}" for axis in range(1, rank)]
    return (BATCH, *(f"{owner}_{axis}" if owner else axis for axis in axes))


class Signature(NamedTuple):
    """The arguments of a call, and a name for each tensor among them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: list[str]
    is_guess: bool = False  # other ranks would do, and no weight speaks for this one

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor)]

    def trace(self, model: Layer) -> Program:
        return trace(model, self.args, self.kwargs)

    def with_shapes(self, shapes: list[Shape]) -> "Signature":
        each = iter(shapes)

        def reshaped(leaf: Any) -> Any:
            return Input(next(each), leaf.dtype) if isinstance(leaf, Tensor) else leaf

        return Signature(*map_leaves(reshaped, (self.args, self.kwargs)), self.names)  # type: ignore[call-arg]

    def fits(self, model: Layer) -> bool:
        return self.ops(model) is not None

    def ops(self, model: Layer) -> list[Any] | None:
        """The ops that the model runs for this call, or None if it refuses."""
        model._check_alive()
        try:
            return [step.target for step in self.trace(model).steps]
        except Exception:  # a user's forward may object to a shape in any way
            return None
