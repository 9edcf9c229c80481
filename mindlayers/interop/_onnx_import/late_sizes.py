"""Sizes that depend on values, such as the count of non-zero items or a computed shape.

While a model is converted each is a free axis like any other, so that converters always have a
shape to work with. At the end, every mention of one is replaced by a measurement of its tensor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from typing import Any

from mindlayers import ops
from mindlayers._core import symbolic
from mindlayers._core.linearize import calls_behind
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, Expression, axis_names, evaluate, expression_of
from mindlayers._ir.program import Spec
from mindlayers._tree import map_leaves

_PREFIX = "<size "

# A shape in which None is a size that depends on values. It is None itself for an unknown rank.
Outline = Sequence[Any] | None


def is_late(size: Any) -> bool:
    return any(name.startswith(_PREFIX) for name in axis_names([expression_of(size)]))


class LateSizes:
    def __init__(self) -> None:
        self._numbers = count()
        self._axes: dict[str, tuple[Tensor, int]] = {}
        self._measured: dict[Expression, Any] = {}
        self._first_call = -1

    def shaped(self, tensor: Tensor, outline: Outline) -> Tensor:
        """Give a shape to a tensor that has none."""
        if tensor._shape is None and outline is not None:
            sizes = enumerate(outline)
            tensor._shape = tuple(self._new(tensor, i) if n is None else n for i, n in sizes)
        return tensor

    def as_size(self, number: Any) -> Any:
        """A count as a size, even if it is a tensor."""
        if not isinstance(number, Tensor):
            return number
        return self.shaped(ops.arange(number), [None]).shape[0]

    def _new(self, tensor: Tensor, axis: int) -> Dim:
        name = f"{_PREFIX}{next(self._numbers)}>"
        self._axes[name] = tensor, axis
        return Dim(name)

    @contextmanager
    def of_a_body(self) -> Iterator[None]:
        """Keep apart the sizes that arise in a branch or a loop, which has to resolve them."""
        around = self._axes, self._measured, self._first_call
        self._axes, self._measured, self._first_call = {}, {}, next(symbolic._serials)
        try:
            yield
        finally:
            self._axes, self._measured, self._first_call = around

    def outline(self, tensor: Tensor) -> Outline:
        """What is known of a tensor's shape outside the present body."""
        return tensor._shape and tuple(None if self._is_late(n) else n for n in tensor._shape)

    def resolve(self, outputs: list[Tensor]) -> None:
        if not self._axes:
            return
        sources = [tensor for tensor, _ in self._axes.values()]
        for node in calls_behind([outputs, sources]):
            if node.serial > self._first_call:
                node.args, node.kwargs = map_leaves(self._resolved, (node.args, node.kwargs))
                node.results = map_leaves(self._forgotten, node.results)
                node.serial = next(symbolic._serials)  # after the measurements that it now reads
        for tensor in (*sources, *outputs):
            if any(map(self._is_late, tensor._shape or ())):
                tensor._shape = None

    def _is_late(self, size: Any) -> bool:
        names = axis_names([size.expression]) if isinstance(size, Dim) else ()
        return any(name in self._axes for name in names)

    def _forgotten(self, spec: Any) -> Any:
        late = isinstance(spec, Spec) and any(map(self._is_late, spec.shape or ()))
        return Spec(None, spec.dtype) if late else spec

    def _resolved(self, leaf: Any) -> Any:
        return self._measure(leaf.expression) if self._is_late(leaf) else leaf

    def _measure(self, expression: Expression) -> Any:
        if not self._is_late(size := evaluate(expression)):
            return size
        if expression not in self._measured:
            if isinstance(expression, str):
                tensor, axis = self._axes[expression]
                tensor._shape = None
                self._measured[expression] = ops.shape(tensor)[axis]
            else:
                symbol, *operands = expression
                self._measured[expression] = reduce(_OPS[symbol], map(self._measure, operands))
        return self._measured[expression]


_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "+": ops.add,
    "*": ops.multiply,
    "//": ops.floor_divide,
    "max": ops.maximum,
    "min": ops.minimum,
}
