"""Loop and Scan. They become `ops.scan` if the steps can be counted first, or else `while_loop`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._ir.dims import Dim, larger
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.flow import RANDOM
from mindlayers.interop._onnx_import.late_sizes import Outline, is_late
from mindlayers.interop._onnx_import.model import (
    JOIN_SEQUENCE,
    PART_SEQUENCE,
    Body,
    ItemKind,
    Known,
    Stacked,
    Unsupported,
    Value,
)
from mindlayers.interop._onnx_import.operators import ragged
from mindlayers.interop._onnx_import.operators.axes import as_first_axis, with_first_axis_at
from mindlayers.interop._onnx_import.operators.branches import common_outline, in_body
from mindlayers.interop._onnx_import.operators.ragged import ENDLESS
from mindlayers.interop._onnx_import.sizes import least

_MOST_STEPS_ON_IMPORT = 1024


def _true() -> Known:
    return Known(np.array(True), "bool")


def _starts(call: Call) -> Value:
    return call.input(1) if call.has(1) else _true()


def _is_true(value: Value) -> bool:
    return value is None or (isinstance(value, Known) and value.is_all(1))


def _truth(call: Call, value: Value) -> Tensor:
    x = cast(call.as_tensor(value), "bool")
    return x if x._shape == () else ops.reshape(x, ())


@operator("Loop", never_folds=True)
def _loop(call: Call) -> Any:
    body, state = call["body"], call.inputs[2:]
    if len(body.inputs) != len(state) + 2 or len(body.outputs) <= len(state):
        raise Unsupported(
            f"expected a body of {len(state) + 2} inputs and {len(state) + 1} or more outputs, "
            f"found {len(body.inputs)} and {len(body.outputs)}"
        )
    lists = [place for place, value in enumerate(state) if ragged.is_sequence(value)]
    added = {place: _appended_item(body, place) for place in lists if _is_empty(state[place])}
    if not all(map(added.get, lists)):
        return _reworking_sequences(call, body, state)
    # A list that starts empty and gets one item in each step is the same as a stacked output.
    kept = [place for place in range(len(state)) if place not in added]
    own_outputs = body.outputs[len(state) + 1 :]
    outputs = [body.outputs[0], *(body.outputs[i + 1] for i in kept), *added.values(), *own_outputs]
    inputs = [*body.inputs[:2], *(body.inputs[i + 2] for i in kept)]
    plain = replace(body.leading_to(outputs), inputs=inputs)
    first = [state[place] for place in kept]
    if added:
        items = _settled_shapes(call, plain, first)[0][len(kept) :][: len(added)]
        if any(shape is None or None in shape for shape in items):  # they may not stack
            return _reworking_sequences(call, body, state)
    results = _run(call, plain, first)
    by_place: dict[int, Any] = dict(zip([*kept, *added], results))
    last = [Stacked(by_place[i]) if i in added else by_place[i] for i in range(len(state))]
    return *last, *results[len(state) :]


def _is_empty(sequence: Value) -> bool:
    return isinstance(sequence, list) and not sequence


def _appended_item(body: Body, place: int) -> str:
    """The name of what each step adds to the end of a list, if the body does no more with it."""
    before, after = body.inputs[place + 2].name, body.origin_of(body.outputs[place + 1])
    for node in body.nodes:
        if node.operator == "SequenceInsert" and node.outputs == (after,) and not node.input(2):
            others = [*body.outputs[: place + 1], *body.outputs[place + 2 :], node.input(1)]
            if node.input(0) == before and before not in _needed(body, others):
                return node.input(1)
    return ""


def _needed(body: Body, outputs: Sequence[str]) -> set[str]:
    return set(outputs).union(*(node.reads() for node in body.leading_to(outputs).nodes))


def _limit(call: Call) -> Any:
    """The most steps: a number, a free size or a tensor."""
    limit = call.number(0, default=ENDLESS)
    if isinstance(limit, Dim):
        return limit if least(limit) >= 0 else larger(limit, 0)
    return limit if isinstance(limit, Tensor) else min(max(limit, 0), ENDLESS)


def _steps_now(call: Call, body: Body, state: list[Value]) -> list[list[Value]] | None:
    """Each step's outputs, converted one after another. None unless constants decide how many."""
    limit, goes_on = _limit(call), _starts(call)
    steps: list[list[Value]] = []
    while isinstance(limit, int) and isinstance(goes_on, Known):
        if len(steps) == limit or not goes_on.array.all():
            return steps
        if len(steps) == _MOST_STEPS_ON_IMPORT:
            break
        number = Known.of(np.int64(len(steps)))
        asked, *outputs = call.workspace.convert_body(body, [number, goes_on, *state])
        goes_on, state = asked if call.has(1) else goes_on, outputs[: len(state)]
        steps.append(outputs)
    return None


def _reworking_sequences(call: Call, body: Body, state: list[Value]) -> tuple[Value, ...]:
    """Convert a loop that does more to its sequences than append. A constant count is unrolled."""
    if steps := _steps_now(call, body, state):
        columns = list(zip(*steps))[len(state) :]
        stacked = (ops.stack(list(map(call.as_tensor, column))) for column in columns)
        return *steps[-1][: len(state)], *stacked
    kinds = _item_kinds(call, body, state)
    first: list[Value] = []
    inputs, outputs, before, after = body.inputs[:2], body.outputs[:1], [], []
    for place, (given, result) in enumerate(zip(body.inputs[2:], body.outputs[1:])):
        if (kind := kinds.get(place)) is None:
            first.append(state[place])
            inputs.append(given)
            outputs.append(result)
            continue
        sequence = ragged.as_ragged(call, state[place], kind)
        first += [sequence.values, sequence.shapes]
        taken, made = (
            tuple(f"<{name} {place}.{i}>" for i in (0, 1))
            for name in (given.name, f"next {result}")
        )
        inputs += [given._replace(name=name) for name in taken]
        outputs += made
        like = replace(call.node.step(), attributes={"kind": kind})
        before.append(replace(like, operator=JOIN_SEQUENCE, inputs=taken, outputs=(given.name,)))
        after.append(replace(like, operator=PART_SEQUENCE, inputs=(result,), outputs=made))
    outputs += body.outputs[len(state) + 1 :]
    plain = replace(body, inputs=inputs, nodes=[*before, *body.nodes, *after], outputs=outputs)
    results = iter(_run(call, plain, first))
    last = [
        ragged.ragged_of(call, next(results), next(results), kinds[i])
        if i in kinds
        else next(results)
        for i in range(len(state))
    ]
    return *last, *results


def _item_kinds(call: Call, body: Body, state: list[Value]) -> dict[int, ItemKind]:
    """What the items of each sequence have in common in every step, as trials show."""
    late_sizes = call.workspace.late_sizes
    kinds = {i: ragged.kind_of(call, [x]) for i, x in enumerate(state) if ragged.is_sequence(x)}
    tensors = {i: call.as_tensor(x) for i, x in enumerate(state) if i not in kinds}
    shapes: dict[int, Outline] = {i: x._shape for i, x in tensors.items()}

    def trial(place: int) -> Value:
        if place in tensors:
            return late_sizes.shaped(Tensor._symbolic(None, tensors[place].dtype), shapes[place])
        if (kind := kinds[place]) is None:
            return []
        parts = Tensor._symbolic(None, kind.dtype), Tensor._symbolic(None, "int64")
        return ragged.ragged_of(call, *parts, kind)

    while True:
        with late_sizes.of_a_body():
            now = list(map(trial, range(len(state))))
            new = call.workspace.convert_body(body, [Tensor._symbolic((), "int64"), _true(), *now])
            found = {i: ragged.kind_of(call, [now[i], new[i + 1]]) for i in kinds}
            outlines = {i: late_sizes.outline(call.as_tensor(new[i + 1])) for i in shapes}
        wider = {i: common_outline(shapes[i], outlines[i]) for i in shapes}
        if (found, wider) == (kinds, shapes):
            return {i: kind or ItemKind("float32", ()) for i, kind in kinds.items()}
        kinds, shapes = found, wider


def _run(call: Call, body: Body, state: list[Value]) -> list[Tensor]:
    """The last state and the stacked outputs of a loop whose state is all tensors."""
    shapes, always = _settled_shapes(call, body, state)
    first = list(map(call.as_tensor, state))
    grows = any(shape is None or None in shape for shape in shapes[: len(state)])
    count = None if grows else _limit(call) if always else _count(call, body, state, shapes)
    if count is None or (type(count) is int and count == ENDLESS):
        return _while(call, body, first, shapes)[1:]
    outlines: list[Outline] = []

    def step(carry: list[Tensor], _: None) -> tuple[list[Tensor], list[Tensor]]:
        number, *now = carry
        quiet = replace(body, outputs=body.outputs[1:])

        def convert() -> list[Value]:
            return call.workspace.convert_body(quiet, [number, _true(), *now])

        results = in_body(call, convert, outlines)
        return [number + 1, *results[: len(now)]], results[len(now) :]

    late_sizes, start = call.workspace.late_sizes, [ops.zeros((), "int64"), *first]
    if isinstance(count, Tensor) or is_late(count):
        numbers = late_sizes.shaped(ops.arange(count), [None])
        (last, stacked), count = ops.scan(step, start, numbers), numbers.shape[0]
    else:
        last, stacked = ops.scan(step, start, length=count)
    shapes[len(state) :] = [None if s is None else (count, *s) for s in shapes[len(state) :]]
    return list(map(late_sizes.shaped, [*last[1:], *stacked], shapes))


def _settled_shapes(call: Call, body: Body, state: list[Value]) -> tuple[list[Outline], bool]:
    """The shapes that the outputs have in every step, and whether the loop never stops early.

    The body is converted for trial until no more sizes of the state turn out to vary.
    """
    first, late_sizes = list(map(call.as_tensor, state)), call.workspace.late_sizes
    shapes: list[Outline] = [x._shape for x in first]
    while True:
        with late_sizes.of_a_body():
            now = [
                late_sizes.shaped(Tensor._symbolic(None, x.dtype), s) for x, s in zip(first, shapes)
            ]
            inputs: list[Value] = [Tensor._symbolic((), "int64"), _true(), *now]
            goes_on, *outputs = call.workspace.convert_body(body, inputs)
            found = [late_sizes.outline(call.as_tensor(y)) for y in outputs]
        wider = list(map(common_outline, shapes, found))
        if wider == shapes:
            always = not call.has(1) or (_is_true(call.input(1)) and _is_true(goes_on))
            return [*shapes, *found[len(state) :]], always
        shapes = wider


def _count(call: Call, body: Body, state: list[Value], shapes: list[Outline]) -> Any:
    """Count the steps by looping over the counters alone. None if other values decide too."""
    places: list[int] = []
    while True:
        outputs = [body.outputs[0], *(body.outputs[i + 1] for i in places)]
        needed = _needed(body, outputs)
        wanted = [i for i, given in enumerate(body.inputs[2:]) if given.name in needed]
        if wanted == places:
            break
        places = wanted
    inputs = [*body.inputs[:2], *(body.inputs[i + 2] for i in places)]
    counting, counters = (
        replace(body.leading_to(outputs), inputs=inputs),
        [state[i] for i in places],
    )
    first = list(map(call.as_tensor, counters))
    draws = any(node.operator in RANDOM for node in counting.all_nodes())
    if draws or any(x.dtype in FLOATS for x in first):
        return None
    if (steps := _steps_now(call, counting, counters)) is not None:
        return len(steps)
    return _while(call, counting, first, [shapes[i] for i in places])[0]


def _while(call: Call, body: Body, first: list[Tensor], shapes: list[Outline]) -> list[Tensor]:
    """The number of steps that were taken, the last state and the stacked outputs."""
    late_sizes, limit, held = call.workspace.late_sizes, _limit(call), len(first)
    with late_sizes.of_a_body():  # for the types of the outputs
        trial = [
            late_sizes.shaped(Tensor._symbolic(None, x.dtype), s) for x, s in zip(first, shapes)
        ]
        number = Tensor._symbolic((), "int64")
        items = call.workspace.convert_body(body, [number, _true(), *trial])[held + 1 :]
    # Each output is gathered as a flat vector, since its sizes may not be known before it is.
    gathered = [ops.zeros((0,), call.as_tensor(item).dtype) for item in items]
    open_sizes = [i for i, shape in enumerate(shapes[held:]) if shape is None or None in shape]
    if any(shapes[held + i] is None for i in open_sizes):
        raise Unsupported("expected a fixed number of axes in what each step gives")
    sizes = [ops.zeros((len(shapes[held + i] or ()),), "int64") for i in open_sizes]

    def step(carry: list[Tensor]) -> list[Tensor]:
        number, goes_on, *now = carry

        def convert() -> list[Value]:
            given = list(map(late_sizes.shaped, now[:held], shapes))
            asked, *outputs = call.workspace.convert_body(body, [number, _true(), *given])
            new = list(map(call.as_tensor, outputs[held:]))
            return [
                number + 1,
                _truth(call, asked) if call.has(1) else goes_on,
                *outputs[:held],
                *(ops.concatenate([old, ops.reshape(y, (-1,))]) for old, y in zip(now[held:], new)),
                *(call.as_tensor(Known.of(new[i].shape)) for i in open_sizes),
            ]

        return in_body(call, convert, [])

    def goes_on(carry: list[Tensor]) -> Tensor:
        return (
            carry[1] if type(limit) is int else ops.logical_and(carry[1], ops.less(carry[0], limit))
        )

    start = [ops.zeros((), "int64"), _truth(call, _starts(call)), *first]
    grows = [shape is None or None in shape for shape in shapes[:held]] + [True] * len(gathered)
    count, _, *last = ops.while_loop(
        goes_on,
        step,
        [*start, *gathered, *sizes],
        max_steps=limit if type(limit) is int else ENDLESS,
        growing=[place + 2 for place, is_open in enumerate(grows) if is_open],
    )
    results = [late_sizes.shaped(count, ()), *map(late_sizes.shaped, last[:held], shapes)]
    measured = dict(zip(open_sizes, last[held + len(gathered) :]))
    for i, (flat, shape) in enumerate(zip(last[held:], shapes[held:])):
        each = [measured[i][axis] if n is None else n for axis, n in enumerate(shape or ())]
        results.append(late_sizes.shaped(ops.reshape(flat, (count, *each)), (None, *(shape or ()))))
    return results


@operator("Scan", never_folds=True)
def _scan(call: Call) -> Any:
    if call.opset < 9:
        raise Unsupported("its definition of opset 8 is not supported; use 9 or later")
    tensors, late_sizes = list(map(call.as_tensor, call.inputs)), call.workspace.late_sizes
    held = len(tensors) - call["num_scan_inputs"]
    if not 0 <= held < len(tensors) or len(call["body"].outputs) < held:
        raise Unsupported(f"num_scan_inputs={call['num_scan_inputs']} does not fit the inputs")

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        lists = (call[f"scan_{side}_{name}"] or (0,) * count for name in ("axes", "directions"))
        return [(axis, back) for axis, back, _ in zip(*lists, range(count), strict=True)]

    xs = [
        ops.flip(as_first_axis(x, axis), 0) if backwards else as_first_axis(x, axis)
        for x, (axis, backwards) in zip(tensors[held:], settings("input", len(tensors) - held))
    ]
    outlines: list[Outline] = []

    def step(carry: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        body, inputs = call["body"], [*carry, *items]
        results = in_body(call, lambda: call.workspace.convert_body(body, inputs), outlines)
        return results[:held], results[held:]

    last, ys = ops.scan(step, tensors[:held], xs)
    results = [late_sizes.shaped(y, x._shape) for y, x in zip(last, tensors)]
    for y, outline, (axis, backwards) in zip(ys, outlines[held:], settings("output", len(ys))):
        late_sizes.shaped(y, None if outline is None else (xs[0].shape[0], *outline))
        results.append(with_first_axis_at(ops.flip(y, 0) if backwards else y, axis))
    return tuple(results)
