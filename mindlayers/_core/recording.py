"""Records a call of an op instead of computing it, for a graph or a trace."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from mindlayers._context import scope
from mindlayers._core.facts import Facts
from mindlayers._core.lineage import may_change
from mindlayers._core.op_settings import checked_settings
from mindlayers._core.operands import shape_of
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import LARGE_CONSTANT, Node, Tracer, held, spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import HALVES
from mindlayers._errors import TraceError
from mindlayers._ir.dims import Dim, example_of, is_guarded
from mindlayers._ir.program import Spec
from mindlayers._tree import leaves, map_leaves

# The most ops that are tracked from a parameter, as in `weight.T`. A graph that uses such a value
# repeats those ops, and so trains the weight. The limit keeps a long loop from holding its history.
_DEEPEST_REMEMBERED = 8
_LARGEST_HALF = 65504


def record(op: Facts, operands: Sequence[Any], settings: dict[str, Any], dtype: str) -> Any:
    """Give symbolic results that remember this call."""
    shapes: Any = None
    settings = _with_guarded_sizes_checked(op, settings)
    sizes = (v for v in operands if is_guarded(v) and type(v.example) is int)
    if dtype in HALVES and any(abs(size) > _LARGEST_HALF for size in sizes):
        raise TraceError("a free size is too large for the 16-bit type in which this op computes")
    if not any(isinstance(leaf, Tensor) for leaf in leaves(settings)) and not any(
        isinstance(operand, Tensor) and operand._shape is None for operand in operands
    ):
        try:
            shapes = op.shape(*map(shape_of, operands), **settings)
        except TraceError:
            shapes = None  # the rule needs the value of a free size
    if shapes is not None:
        op.index_ranges(operands, settings)
    dtypes = op.result_dtypes(dtype, settings)
    if isinstance(dtypes, str):
        results: Any = Spec(shapes, dtypes)
    else:
        results = tuple(map(Spec, shapes or [None] * len(dtypes), dtypes))
    node = _node(op, operands, settings, results, dtype)
    tracer = scope.tracer.get()
    # A draw of random numbers changes all later draws, even if nothing uses its result.
    if tracer is not None and op.role != "pure" and (tracer.inline or op.role == "update"):
        tracer.updates.append(node)
    return None if op.role == "update" else node.outputs()


def _with_guarded_sizes_checked(op: Facts, settings: dict[str, Any]) -> dict[str, Any]:
    """Validate settings that hold guarded sizes, for every call that meets the guards.

    A setting's bounds lie at -1, 0 or 1, so a size only has to stay on its side of those.
    """
    sizes = [leaf for leaf in leaves(settings) if is_guarded(leaf)]
    if not sizes or not op.setting_types:
        return settings
    for size in sizes:
        if size < 1 and size >= -1:
            size.guards.fix(size)
    example = map_leaves(example_of, settings)
    checked, is_free = checked_settings(op.setting_types, op.defaults, example)
    if is_free or checked == example:
        return settings
    for size in sizes:  # the checks have changed the settings' form
        size.guards.fix(size)
    return checked


def remember(
    op: Facts,
    operands: Sequence[Any],
    settings: dict[str, Any],
    dtype: str,
    result: Any,
    depth: int,
) -> None:
    """Let a result that was computed from parameters remember its call, as a symbolic one does."""
    if 0 < depth <= _DEEPEST_REMEMBERED:
        node = _node(op, operands, settings, map_leaves(spec_of, result), dtype)
        node.depth = depth
        node.mark(result)


def _node(
    op: Facts, operands: Sequence[Any], settings: dict[str, Any], results: Any, dtype: str
) -> Node:
    tracer = scope.tracer.get()
    kept = tuple(held(operand, tracer is not None) for operand in operands)
    target = cast(Callable[..., Any], op)
    if tracer is None or not tracer.inline:
        return Node(target, kept, settings, results)
    return Node(target, kept, settings, results, dtype, tracer.layers)


def ancestry(operands: Sequence[Any], tracer: Tracer | None) -> tuple[bool, int]:
    """Whether any operand is symbolic, and how many ops lie between a parameter and the result.

    The count is 0 if no parameter is tracked. A trace tracks only parameters themselves, and for a
    plan it treats a large constant like one.
    """
    symbolic, remembered, untracked = False, 0, False
    for operand in operands:
        if isinstance(operand, Parameter):
            operand._check_alive()
            remembered = remembered or 1
        elif isinstance(operand, Tensor):
            if operand._data is None:
                symbolic = True
            elif tracer is not None:
                remembered = remembered or (tracer.for_plan and operand.size >= LARGE_CONSTANT)
            elif operand._origin is not None:
                remembered = max(remembered, operand._origin[0].depth + 1)
            elif may_change(operand._lineage):
                untracked = True
        elif isinstance(operand, Dim):
            symbolic = True
    return symbolic, 0 if untracked else remembered
