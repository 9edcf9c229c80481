"""Rules for branches, loops and random numbers."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from mindlayers._core.body import Body
from mindlayers._ir.dims import Shape
from mindlayers.interop._onnx_export.wires import (
    MADE_UP,
    Builder,
    Rules,
    Unexportable,
    Wire,
    rules_for,
)
from mindlayers.ops._axes import as_tuple

# Writes the nodes of a body for its inputs, and gives its outputs.
Lower = Callable[[Body, Sequence[Any]], list[Wire]]


def _portable_shape(*shapes: Shape | None) -> Shape | None:
    """The sizes on which the shapes agree. A size that a subgraph made up means nothing outside."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len({len(shape) for shape in ranked}) > 1:
        return None
    return tuple(
        sizes[0] if len(set(map(str, sizes))) == 1 and MADE_UP not in str(sizes[0]) else None
        for sizes in zip(*ranked)
    )


def _as_truth(wire: Wire) -> Wire:
    return wire.to("bool").reshape(()).shaped(())


def _cond(
    graph: Builder,
    lower: Lower,
    predicate: Any,
    *outside: Any,
    if_true: Body,
    if_false: Body,
    dtypes: Any,
) -> list[Wire]:
    def branch(body: Body) -> Callable[[], list[Wire]]:
        return lambda: [y.to(t) for y, t in zip(lower(body, outside), dtypes)]

    return _if(_as_truth(graph.scalar(predicate, "bool")), branch(if_true), branch(if_false))


def _if(truth: Wire, *branches: Callable[[], list[Wire]]) -> list[Wire]:
    first, second = (truth.graph.subgraph([], branch) for branch in branches)
    attributes = {"then_branch": first, "else_branch": second}
    made = truth.graph.new_node("If", [truth], [y.dtype for y in first.outputs], attributes)
    return [
        y.shaped(_portable_shape(a.sizes, b.sizes)).of_rank_among(a.ranks | b.ranks)
        for y, a, b in zip(made, first.outputs, second.outputs)
    ]


def for_each_rank(x: Wire, ranks: list[int], lower: Callable[[Wire], list[Wire]]) -> list[Wire]:
    """Write an op once for each rank that its operand may have, as rules need to know that."""

    def with_first_rank() -> list[Wire]:
        sizes = tuple(x.graph.new_size(x.size(axis)) for axis in range(ranks[0]))
        return lower(x.reshape(sizes).shaped(sizes))

    if len(ranks) == 1:
        return with_first_rank()
    rank = x.op("Shape", dtype="int64").op("Size")
    return _if(rank.equals(ranks[0]), with_first_rank, lambda: for_each_rank(x, ranks[1:], lower))


def for_each_choice(
    axes: Wire, rank: int, lower: Callable[[tuple[int, ...]], list[Wire]]
) -> list[Wire]:
    """Write an op once for each set of axes that a computed vector may name, in any order."""
    chosen = (axes.like(2) ** (axes % rank)).reduce("Sum", [0], keepdims=False)
    choices = {sum(2**a for a in some): some for some in combinations(range(rank), axes.shape[0])}

    def among(keys: list[int]) -> list[Wire]:
        if len(keys) == 1:
            return lower(choices[keys[0]])
        low, high = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        return _if(chosen < high[0], partial(among, low), partial(among, high))

    return among(sorted(choices))


def _loop(
    graph: Builder,
    steps: Wire,
    starts: Wire,
    carry: Sequence[Wire],
    step: Callable[[Wire, list[Wire]], list[Wire]],
    growing: Container[int] = (),
) -> tuple[list[Wire], list[Wire]]:
    """A Loop node's results, and one step's outputs. `step` gives first whether to go on."""
    number, goes_on = Wire(graph, "int64", ()), Wire(graph, "bool", ())
    now = [Wire(graph, x.dtype) for x in carry]
    for inner, x in zip(now, carry):
        inner.open_ranks = x.ranks
    shapes = [
        x.sizes and (None,) * x.ndim if i in growing else x.sizes for i, x in enumerate(carry)
    ]
    body = graph.subgraph(
        [number, goes_on, *now], lambda: step(number, list(map(Wire.shaped, now, shapes)))
    )
    dtypes = [y.dtype for y in body.outputs[1:]]
    made = graph.new_node("Loop", [steps, starts, *carry], dtypes, {"body": body})
    for last, first, shape, after in zip(made, carry, shapes, body.outputs[1:]):
        if not after.ranks <= first.ranks:
            raise Unexportable("a step of the loop changes the number of axes of its state")
        last.shaped(shape).of_rank_among(first.ranks)
    return made, body.outputs[1:]


def _scan(
    graph: Builder,
    lower: Lower,
    *operands: Any,
    step: Body,
    carries: int,
    sequences: int,
    length: Any,
    reverse: bool,
    dtypes: Any,
) -> list[Wire]:
    xs, outside = operands[carries : carries + sequences], operands[carries + sequences :]
    count = xs[0].shape[0] if xs else length
    steps, always = graph.scalar(count), graph.constant(True)

    def one_step(number: Wire, now: list[Wire]) -> list[Wire]:
        place = steps - 1 - number if reverse else number
        items = [x.op("Gather", place, axis=0).shaped(x.shape[1:]) for x in xs]
        return [always, *lower(step, [*now, *items, *outside])]

    made, outputs = _loop(graph, steps, always, operands[:carries], one_step)
    for place, y in enumerate(outputs[carries:], carries):
        shape = (count, *(_portable_shape(y.shape) or ()))
        # After no steps a runtime cannot know the free sizes of what the steps would have given.
        stacked = made[place] if None in shape else made[place].reshape(shape)
        stacked = stacked.op("Slice", [-1], [-(2**63)], [0], [-1]) if reverse else stacked
        made[place] = stacked.shaped(shape)
    return made


def _while_loop(
    graph: Builder,
    lower: Lower,
    *operands: Any,
    condition: Body,
    body: Body,
    carries: int,
    max_steps: int,
    dtypes: Any,
    growing: tuple[int, ...] = (),
) -> list[Wire]:
    first, outside = operands[:carries], operands[carries:]

    def goes_on(carry: Sequence[Wire]) -> Wire:
        return _as_truth(lower(condition, [*carry, *outside])[0])

    def one_step(number: Wire, now: list[Wire]) -> list[Wire]:
        new = lower(body, [*now, *outside])
        return [goes_on(new), *new]

    return _loop(graph, graph.scalar(max_steps), goes_on(first), first, one_step, growing)[0]


def _draw(operator: str, zero: Wire, shape: Any, dtype: str | None) -> Wire:
    like = zero.to("float64" if dtype == "float64" else zero.dtype).expand(as_tuple(shape))
    return zero.graph.new_node(operator, [like], [like.dtype], {})[0]


# The rule of a control op also takes the graph, and a function that lowers a body.
RULES: Rules = rules_for(
    {
        "cond": _cond,
        "scan": _scan,
        "while_loop": _while_loop,
        "random_normal": partial(_draw, "RandomNormalLike"),
        "random_uniform": partial(_draw, "RandomUniformLike"),
    }
)
