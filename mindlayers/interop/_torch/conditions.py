"""What a module's code assumes about free sizes, and the steps that make a graph insist on it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mindlayers import ops
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, axis_names, evaluate, expression_of, larger, smaller
from mindlayers._layer.graph import Graph
from mindlayers.interop._common.bounds import bounds_of
from mindlayers.interop._torch.draws import is_training

# For each relation: its opposite, and by how much a difference of two sizes breaks it.
_RELATIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "==": ("!=", lambda gap: larger(gap, -gap)),
    "!=": ("==", lambda gap: larger(0, smaller(1 - gap, 1 + gap))),
    ">=": ("<", lambda gap: larger(0, -gap)),
    "<": (">=", lambda gap: larger(0, gap + 1)),
    "<=": (">", lambda gap: larger(0, gap)),
    ">": ("<=", lambda gap: larger(0, 1 - gap)),
}


def opposite(relation: str) -> str:
    return _RELATIONS[relation][0]


def breach(first: Any, relation: str, second: Any) -> Any:
    """A size that is zero exactly where the relation holds."""
    return _RELATIONS[relation][1](first - second)


class Condition(NamedTuple):
    """A relation between sizes, without which the recorded steps may not be the module's."""

    text: str
    breach: Any  # in terms of the axes of the whole model's inputs
    local_breach: Any  # in terms of the axes of the graph in which it was found

    @classmethod
    def of(cls, first: Any, relation: str, second: Any) -> "Condition":
        size = breach(first, relation, second)
        return cls(f"{first} {relation} {second}", size, size)

    def either(self, other: "Condition") -> "Condition":
        """The condition that one of two on the whole model's inputs holds."""
        size = smaller(self.breach, other.breach)
        return Condition(f"{self.text} or {other.text}", size, size)

    def local_axes(self) -> set[str]:
        return set(axis_names([expression_of(self.local_breach)]))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return bool(evaluate(expression_of(self.breach), sizes) == 0)

    def holds_from(self, least: int) -> bool:
        """Whether it is certain to hold where no axis is shorter than `least`."""
        return bounds_of(self.breach, least)[1] <= 0

    def fails_only_at_one(self) -> bool:
        """Whether it only sets a size of 1 apart, as shortcuts for one row or one token do."""
        return self.holds_from(2) and not self.holds_from(1)


def size_check(always: Sequence[Condition], in_training: Sequence[Condition]) -> tuple[Graph, Any]:
    """A graph that refuses sizes which break the conditions, and the arguments to call it with.

    It takes an array for each condition, which has to be empty. The input's name says why.
    """
    arguments = {}
    for condition in (*always, *in_training):
        broken = ops.ones((smaller(condition.local_breach, 1),), "bool")
        when = "" if condition in always else " in training"
        name = (
            f"these sizes break the condition {condition.text}, which the PyTorch code needed"
            f"{when} for the example; to use them, convert it with an example of such sizes"
        )
        arguments[name] = broken[broken & is_training()] if when else broken
    return Graph({name: Input((0,), "bool") for name in arguments}, ()), arguments.values()


def tied_to(x: Tensor, conditions: Sequence[Condition]) -> Tensor:
    """Pass `x` through a reshape that fails if a condition is broken.

    An export keeps only the steps that lead to an output, so it would lose `size_check` alone.
    """
    if not conditions or not x._shape or not any(isinstance(size, Dim) for size in x.shape):
        return x
    excess = sum(condition.local_breach for condition in conditions)
    return ops.reshape(ops.reshape(x, (*x.shape[:-1], x.shape[-1] + excess)), x.shape)
