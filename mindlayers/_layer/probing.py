"""Runs a model on placeholders, and guesses the shapes of its inputs if it declares none.

Only a `Graph` declares its inputs. For any other model, inputs of each usual rank are tried with
free sizes. The sizes that its weights demand are then filled in.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from typing import Any, NamedTuple

from mindlayers._context import scope
from mindlayers._core.symbolic import Input, Tracer, placeholder_for
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError, TraceError
from mindlayers._ir.dims import Dim, evaluate, example_of
from mindlayers._ir.program import Program, Spec, Value
from mindlayers._module import calling, withheld
from mindlayers._module.attributes import attributes_restored
from mindlayers._module.module import Module
from mindlayers._module.ownership import LAST_CALL
from mindlayers._module.raw_routes import raw_reader, raw_readers
from mindlayers._module.stand_in import StandIn
from mindlayers._module.tracing import trace_once
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves, map_leaves

_USUAL_INPUTS: list[tuple[tuple[int | str | None, ...], str]] = [
    (("batch", None), "float32"),
    (("batch", 2), "int64"),  # The length is fixed, since code often compares it with a limit.
    (("batch", None, None), "float32"),
    (("batch", None, None, None), "float32"),
    (("batch", None, None, None, None), "float32"),
    (("batch", None), "int64"),
    (("batch",), "int64"),
]
_MOST_MIXED_INPUTS = 3  # For more inputs than this, only calls with all of one kind are tried.
_LONGEST_SIDE = 1024


class Call(NamedTuple):
    """The arguments of a call, with a symbolic tensor for each array."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves(self) if isinstance(leaf, Tensor)]


@contextmanager
def trying(model: Module) -> Iterator[None]:
    """Let the block run the model on placeholders, and leave no sign of that in its layers."""
    notes = [(part, part._cache.get(LAST_CALL)) for part in layers_in(model) if part._is_custom]
    try:
        with (
            withheld.ignored(),
            attributes_restored(model),
            scope.using(scope.tape, None),
            scope.using(scope.running, None),
        ):
            yield
    finally:
        for part, last_call in notes:
            part._cache.pop(LAST_CALL, None)
            if last_call is not None:
                part._cache[LAST_CALL] = last_call


def call_like(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """A symbolic call with the shapes of a real one."""
    given = calling.as_inputs(model, args, kwargs)
    return Call(*map_leaves(lambda x: placeholder_for(x) if isinstance(x, Tensor) else x, given))


def outputs_of(model: Module, call: Call, inline: bool = False) -> Any:
    """Run `forward` on a symbolic call. Unless `inline`, each child layer is recorded whole."""
    try:
        with trying(model):
            return calling.enter_traced(model, call.args, call.kwargs, Tracer(False, inline))
    except MindLayersError as error:
        error._passed_through(model)
        raise


def outputs_or_none(model: Module, call: Call | None, inline: bool = False) -> Any:
    """`outputs_of`, or None if there is no call or the model cannot be traced on it."""
    try:
        return None if call is None else outputs_of(model, call, inline)
    except Exception:  # A user's code may raise anything for placeholders.
        return None


def fitting_calls(model: Module) -> Iterator[tuple[Call, int | None]]:
    """Calls that the model takes, likeliest first.

    Each comes with the side of the square pictures that the model needs, if it needs one.
    """
    for call in _candidates(model):
        with suppress(Exception):  # A user's code may raise anything for a wrong input.
            side = _side_needed(_demands(model, call))
            check(model, call, side)
            yield call, side


def likeliest_call(model: Module) -> Call | None:
    """A call that the model takes, or None if none is found."""
    found = next(fitting_calls(model), None)
    return None if found is None else _filled_in(model, *found)


def check(model: Module, call: Call, side: int | None) -> None:
    """Raise what the model raises for this call, once its sizes are filled in."""
    filled = _filled_in(model, call, side)
    try:
        outputs_of(model, filled, inline=True)
    except TraceError:
        outputs_of(model, filled)  # This goes on past a child that needs values.


def _candidates(model: Module) -> Iterator[Call]:
    entry = model
    readers = raw_readers(model) if model._declared_inputs() is None else {}
    if len(readers) == 1 and raw_reader(model) is not None:
        yield Call(tuple(reader.input() for reader in readers.values()), {})
    elif readers:
        yield Call((), {name: reader.input() for name, reader in readers.items()})
    while entry._declared_inputs() is None and (fed := entry._layers_fed(0)):
        entry = fed[0][0]
    if (declared := entry._declared_inputs()) is not None:
        yield Call(declared, {})
        return
    for traced in entry.calls if isinstance(entry, StandIn) else ():
        inputs = [Input(shape, dtype) for _, shape, dtype in traced.inference.inputs]
        given = {k: inputs[v.index] if type(v) is Value else v for k, v in traced.arguments.items()}
        positional = tuple(given.pop(key) for key in list(given) if key.isdigit())
        yield Call(positional, given)
    if (last_call := entry._cache.get(LAST_CALL)) is not None:
        yield Call(*map_leaves(_free_input, last_call))
        yield Call(*map_leaves(_fixed_input, last_call))
    parameters = inspect.signature(entry.forward).parameters.values()
    count = sum(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in parameters)
    choices = [(usual,) * count for usual in _USUAL_INPUTS]
    if count <= _MOST_MIXED_INPUTS:
        choices += [mix for mix in product(_USUAL_INPUTS[:4], repeat=count) if mix not in choices]
    for choice in choices:
        yield Call(tuple(Input(shape, dtype) for shape, dtype in choice), {})


def _free_input(leaf: Any) -> Any:
    if type(leaf) is not Spec:
        return leaf
    return Input(leaf.shape and ("batch", *[None] * (len(leaf.shape) - 1)), leaf.dtype)


def _fixed_input(leaf: Any) -> Any:
    if type(leaf) is not Spec:
        return leaf
    return Tensor._symbolic(leaf.shape and tuple(map(example_of, leaf.shape)), leaf.dtype)


def _demands(model: Module, call: Call) -> list[tuple[Any, int]]:
    """Each expression of free sizes that meets a weight, with the size that the weight needs."""
    if model._declared_inputs() is not None:
        return []
    try:
        with trying(model):
            program = trace_once(model, call.args, call.kwargs)
    except TraceError:
        return []
    names = _axis_names(program, call)
    found = []
    for step in program.steps:
        if step.target.name in ("linear", "conv") and type(x := step.args[0]) is Value:
            weight = step.args[1]
            shape = weight.spec.shape if type(weight) is Value else weight.shape
            size = x.spec.shape and x.spec.shape[-1 if step.target.name == "linear" else 1]
            if type(size) is Dim and shape and type(shape[1]) is int:
                wanted = shape[1] * step.kwargs.get("groups", 1)
                found.append((evaluate(size.expression, names).expression, wanted))
    return found


def _axis_names(program: Program, call: Call) -> dict[str, Any]:
    """The call's free size for each of the program's, since tracing numbers them anew."""
    return {
        str(traced.expression): given
        for declared, tensor in zip(program.inputs, call.tensors)
        for traced, given in zip(declared.shape or (), tensor._shape or ())
        if type(traced) is Dim
    }


class _Square(dict[str, int]):
    """Sizes of free axes, in which every axis that is not listed has the same side."""

    def __init__(self, sizes: dict[str, int], side: int) -> None:
        super().__init__(sizes)
        self._side = side

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> int:
        return self._side


def _plain_sizes(demands: list[tuple[Any, int]]) -> dict[str, int]:
    """The sizes of the input's axes that meet a weight just as they are."""
    return {axis: size for axis, size in reversed(demands) if isinstance(axis, str)}


def _side_needed(demands: list[tuple[Any, int]]) -> int | None:
    """The side of a square input that gives each weight its size, as after a `Flatten`."""
    plain = _plain_sizes(demands)
    computed = [(formula, size) for formula, size in demands if not isinstance(formula, str)]
    for side in range(1, _LONGEST_SIDE + 1) if computed else ():
        if all(evaluate(formula, _Square(plain, side)) == size for formula, size in computed):
            return side
    return None


def _filled_in(model: Module, call: Call, side: int | None) -> Call:
    plain = _plain_sizes(_demands(model, call))

    def filled(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf._shape:
            return leaf
        batch, *sizes = leaf._shape
        sizes = [plain.get(str(n.expression), side or n) if type(n) is Dim else n for n in sizes]
        return Tensor._symbolic((batch, *sizes), leaf.dtype)

    return Call(*map_leaves(filled, tuple(call)))
