"""Loops that depend on tensors, and that a graph or a file can hold."""

from collections.abc import Callable, Container, Sequence
from typing import Annotated, Any, TypeVar, overload

from mindlayers._context import scope
from mindlayers._core.body import (
    Body,
    Traced,
    control_op,
    distinct,
    is_recording,
    trace_function,
)
from mindlayers._core.cast import _astype, cast
from mindlayers._core.symbolic import is_symbolic, placeholder_for, spec_of
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError, SettingError, TraceError
from mindlayers._ir.dims import Dim, differ, shapes_differ
from mindlayers._ir.program import Spec
from mindlayers._tree import map_leaves
from mindlayers.compat.kernel import Context
from mindlayers.ops._control import (
    as_condition,
    as_weak_as,
    check_functions,
    in_order_of,
    is_true,
    is_weak,
    joined_type,
    marked_as_chosen,
    may_differ_later,
    refuse_under_tape,
    shaped_like,
    tensors_in,
)
from mindlayers.ops._creation import zeros
from mindlayers.ops._joining import split, stack
from mindlayers.ops._shaping import reshape
from mindlayers.serialization.fields import Count, Max, Min, checked_argument

__all__ = ["scan", "while_loop"]

T = TypeVar("T")
Steps = Annotated[int, Min(0), Max(2**31 - 1)]
# Takes the carry and one item of each sequence, and gives the new carry and the step's outputs.
FlatStep = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _kept_shapes(
    old: Sequence[Array], new: Sequence[Array], growing: Container[int] = ()
) -> Sequence[Array]:
    """Check the new carry's shapes at run time, as a trace cannot if they depend on values."""
    if any(a.shape != b.shape and i not in growing for i, (a, b) in enumerate(zip(old, new))):
        raise InputError("expected each step to keep the carry's shape, but a step changed it")
    return new


def _next_carry(old: list[Tensor], new: list[Tensor], growing: Container[int] = ()) -> list[Tensor]:
    """The carry after a step. Only what is `growing` may change shape, and types can only widen."""
    if len(old) != len(new):
        raise InputError(f"expected a carry of {len(old)} tensors, found {len(new)}")
    for place, (before, after) in enumerate(zip(old, new)):
        is_checked = place not in growing and None not in (before._shape, after._shape)
        if is_checked and shapes_differ(before.shape, after.shape):
            raise InputError(
                f"expected each step to keep the carry's shape {before.shape}, found "
                f"{after.shape}: start from a tensor of the final shape, such as ops.zeros(shape)"
            )
    return [cast(after, joined_type(before, after)) for before, after in zip(old, new)]


def _trace_step(
    step: FlatStep, carry: list[Tensor], items: list[Tensor], growing: Sequence[int] = ()
) -> tuple[list[Tensor], Traced]:
    """Trace one step of a loop. The first carry is converted to the types that the steps give."""

    def traced(start: list[Tensor]) -> Traced:
        def once(*_: Tensor) -> list[Tensor]:
            new, outputs = step(start, items)
            return [*_next_carry(start, new, growing), *outputs]

        return trace_function(once, [x for x in (*start, *items) if is_symbolic(x)])

    while True:
        is_settled = not any(is_weak(x) and x.dtype in FLOATS for x in carry)
        start = [x if is_weak(x) and x.dtype in FLOATS else placeholder_for(x) for x in carry]
        for place in growing:
            start[place] = Tensor._symbolic(None, carry[place].dtype)
        found = traced(start)
        if is_settled and all(old.dtype == new.dtype for old, new in zip(carry, found.outputs)):
            return carry, found
        carry = [_astype(old, dtype=new.dtype) for old, new in zip(carry, found.outputs)]


def _scan_counts(operands: int, results: int, *, carries: int, sequences: int, **_: Any) -> Any:
    fits = carries <= results and carries + sequences <= operands
    return {"step": (operands if fits else -1, results)}


@control_op(_scan_counts)
def _scan(
    k: Context,
    *operands: Array,
    step: Body,
    carries: Count,
    sequences: Count,
    length: Steps | None,
    reverse: bool,
    dtypes: tuple[str, ...],
) -> list[Array]:
    carry, xs = operands[:carries], operands[carries : carries + sequences]
    lengths = {x.shape[0] if x.ndim else 0 for x in xs} | (
        {length} if length is not None else set()
    )
    if len(lengths) != 1 or 0 in lengths:
        raise TraceError("a compiled scan needs sequences of one length, with at least one step")
    order = range(lengths.pop())
    rows: list[Any] = [None] * len(order)
    for t in order[::-1] if reverse else order:
        found = step(*carry, *[x[t, ...] for x in xs], *operands[carries + sequences :])
        carry, rows[t] = tuple(_kept_shapes(carry, found[:carries])), found[carries:]
    for row in rows:
        _kept_shapes(rows[0], row)
    return [*carry, *(k.xp.stack(column) for column in zip(*rows))]


@_scan.definition
def _(
    *operands: Any, step: Body, carries: int, sequences: int, dtypes: Any, **how: Any
) -> list[Tensor]:
    own, outside = operands[: carries + sequences], operands[carries + sequences :]

    def one_step(carry: list[Tensor], items: list[Tensor]) -> Any:
        found = step(*carry, *items, *outside)
        return found[:carries], found[carries:]

    carry, outputs = scan(one_step, [*own[:carries]], [*own[carries:]], **how)
    return [*carry, *outputs]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`.

    It returns the last carry, and all the `y`s stacked. The carry is the state that one step passes
    to the next, and it must keep its shapes. `carry`, `xs` and `y` are tensors, None, or tuples,
    lists and dicts of them. Without `xs`, give the number of steps as `length`. `reverse` starts at
    the end, but still returns the `y`s in the order of `xs`.

    >>> import numpy as np
    >>> total, so_far = scan(lambda c, x: (c + x, c + x), 0, np.array([1, 2, 3]))
    >>> total.item(), so_far.tolist()
    (6, [1, 3, 6])
    """
    check_functions("scan", step=step)
    first, sequences = tensors_in(carry), tensors_in(xs)
    outlines: list[Any] = []  # the containers of the first step's `y`
    steps = _number_of_steps(sequences, length)

    def flat_step(now: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = step(shaped_like(carry, now), shaped_like(xs, items))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("scan: expected the step to give a pair, (carry, y); y may be None")
        if not outlines:
            outlines.append(map_leaves(lambda y: None if y is None else 0, result[1]))
        outputs = in_order_of(outlines[0], result[1], "every step's y")
        return in_order_of(carry, result[0], "the carry"), outputs

    # Under a tape a trace has the steps one by one, so that their gradients are traced too.
    unrolls = scope.tracer.get() is not None and scope.tape.get() is not None
    if type(steps) is int and (unrolls or not is_recording(first, sequences)):
        final, stacked = _scan_now(flat_step, first, sequences, steps, reverse)
    else:
        refuse_under_tape("scan")
        final, stacked = _record_scan(flat_step, first, sequences, steps, length, reverse)
    return shaped_like(carry, final), shaped_like(outlines[0], stacked)


def _number_of_steps(sequences: list[Tensor], length: Any) -> Any:
    """The number of steps, which may be free. It is None if the shapes are not known."""
    if length is not None and not isinstance(length, Dim):
        length = checked_argument("scan: length", length, Steps)
    if any(x._shape == () for x in sequences) or (not sequences and length is None):
        raise InputError("scan: expected xs with an axis to loop over, or else a length")
    lengths = [x._shape[0] for x in sequences if x._shape] + [length] * (length is not None)
    if any(differ(a, b) for a in lengths for b in lengths):
        raise InputError(f"scan: expected sequences of one length, found {lengths}")
    return next((n for n in lengths if type(n) is int), lengths[0] if lengths else None)


def _item_like(x: Tensor) -> Tensor:
    return as_weak_as(Tensor._symbolic(x._shape and x._shape[1:], x.dtype), x)


def _scan_now(
    step: FlatStep, carry: list[Tensor], sequences: list[Tensor], steps: int, reverse: bool
) -> tuple[list[Tensor], list[Tensor]]:
    if not steps:
        with scope.using(scope.tape, None):
            found = _trace_step(step, carry, list(map(_item_like, sequences)))[1].outputs
        carry = [cast(old, new.dtype) for old, new in zip(carry, found)]
        return carry, [zeros((0, *y.shape), y.dtype) for y in found[len(carry) :]]
    # One split has one gradient, where a slice for each step would make an array for each.
    pieces = [split(x, tuple(range(1, steps))) for x in sequences]
    outputs = []
    for t in reversed(range(steps)) if reverse else range(steps):
        items = [reshape(part[t], part[t].shape[1:]) for part in pieces]
        new, ys = step(carry, list(map(as_weak_as, items, sequences)))
        carry = _next_carry(carry, new)
        outputs.append(ys)
    return carry, [as_weak_as(stack(ys[::-1] if reverse else ys), *ys) for ys in zip(*outputs)]


def _record_scan(
    step: FlatStep,
    carry: list[Tensor],
    sequences: list[Tensor],
    steps: Any,
    length: Any,
    reverse: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    carry, traced = _trace_step(step, carry, list(map(_item_like, sequences)))
    specs = list(map(spec_of, traced.outputs))
    for place, spec in enumerate(specs[len(carry) :], len(carry)):
        is_known = steps is not None and spec.shape is not None
        specs[place] = Spec((steps, *(spec.shape or ())) if is_known else None, spec.dtype)
    found = _scan.record(
        [*carry, *sequences, *traced.outside],
        specs,
        step=traced.body(traced.outside),
        carries=len(carry),
        sequences=len(sequences),
        length=length,
        reverse=bool(reverse),
    )
    found = list(map(as_weak_as, found, traced.outputs))
    return found[: len(carry)], found[len(carry) :]


def _while_counts(operands: int, results: int, *, carries: int, **others: Any) -> Any:
    fits = max(others.get("growing", ()), default=-1) < results == carries <= operands
    return {"condition": (operands, 1), "body": (operands if fits else -1, carries)}


@control_op(_while_counts)
def _while_loop(
    k: Context,
    *operands: Array,
    condition: Body,
    body: Body,
    carries: Count,
    max_steps: Steps,
    growing: tuple[Count, ...] = (),
    dtypes: tuple[str, ...],
) -> Sequence[Array]:
    carry: Sequence[Array] = operands[:carries]
    for _ in range(max_steps):
        if not is_true(condition(*carry, *operands[carries:])[0]):
            break
        carry = _kept_shapes(carry, body(*carry, *operands[carries:]), growing)
    return carry


@_while_loop.definition
def _(
    *operands: Any, condition: Body, body: Body, carries: int, dtypes: Any, **how: Any
) -> list[Tensor]:
    outside = operands[carries:]
    last: list[Tensor] = while_loop(
        lambda carry: condition(*carry, *outside)[0],
        lambda carry: body(*carry, *outside),
        list(operands[:carries]),
        **how,
    )
    return last


@overload
def while_loop(
    condition: Callable[[Tensor], TensorLike],
    body: Callable[[Tensor], TensorLike],
    carry: Tensor | float,
    max_steps: int | None = None,
    growing: Sequence[int] = (),
) -> Tensor: ...


@overload
def while_loop(
    condition: Callable[[Any], TensorLike],
    body: Callable[[Any], T],
    carry: Any,
    max_steps: int | None = None,
    growing: Sequence[int] = (),
) -> T: ...


def while_loop(
    condition: Callable[[Any], TensorLike],
    body: Callable[[Any], Any],
    carry: Any,
    max_steps: int | None = None,
    growing: Sequence[int] = (),
) -> Tensor | Any:
    """Repeat `carry = body(carry)` while `condition(carry)` holds, at most `max_steps` times.

    `carry` is a tensor, or tuples, lists and dicts of them. Its tensors must keep their shapes from
    step to step, except those whose positions are listed in `growing`. A loop in a graph or a file
    needs `max_steps`.

    >>> while_loop(lambda n: n < 100, lambda n: n * 3, 1, max_steps=10).item()
    243
    """
    check_functions("while_loop", condition=condition, body=body)
    bound = max_steps
    if bound is not None:
        bound = checked_argument("while_loop: max_steps", bound, Steps)

    def goes_on(now: list[Tensor]) -> Tensor:
        return as_condition(condition(shaped_like(carry, now)), "the condition")

    def step(now: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return in_order_of(carry, body(shaped_like(carry, now)), "the carry"), []

    now = first = tensors_in(carry)
    is_listed = isinstance(growing, tuple | list)
    if not is_listed or not all(type(i) is int and 0 <= i < len(first) for i in growing):
        raise SettingError(
            f"while_loop: expected growing to list positions below {len(first)}, "
            f"found {growing!r:.60}"
        )
    taken, may_differ = 0, False
    while not is_recording(now) and (taken == bound or not is_symbolic(truth := goes_on(now))):
        may_differ = may_differ or (taken != bound and may_differ_later(truth))
        if taken == bound or not truth.item():
            return shaped_like(carry, marked_as_chosen(may_differ, now))
        now, taken = _next_carry(now, step(now, [])[0], growing), taken + 1
    refuse_under_tape("while_loop")
    if bound is None:
        raise TraceError(
            "while_loop: expected max_steps, as a loop in a graph or file needs a bound"
        )
    first, stepped = _trace_step(step, first, [], growing)
    specs = [Spec(None if i in growing else x._shape, x.dtype) for i, x in enumerate(first)]
    asked = trace_function(lambda *now: goes_on(list(now)), list(map(placeholder_for, specs)))
    outside = distinct(asked.outside, stepped.outside)
    found = _while_loop.record(
        [*first, *outside],
        [
            Spec(None, y.dtype) if i in growing else spec_of(y)
            for i, y in enumerate(stepped.outputs)
        ],
        condition=asked.body(outside),
        body=stepped.body(outside),
        carries=len(first),
        max_steps=bound,
        growing=tuple(growing),
    )
    return shaped_like(carry, list(map(as_weak_as, found, stepped.outputs)))
