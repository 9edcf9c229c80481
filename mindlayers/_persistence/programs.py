"""A graph's program as JSON. Reading checks that it could run, and runs nothing."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from mindlayers._core.body import Body, ControlOp
from mindlayers._core.op import OPS, Op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY
from mindlayers._errors import FormatError, MindLayersError
from mindlayers._ir.dims import Dim, evaluate
from mindlayers._ir.program import UNKNOWN, Program, ProgramInput, Step, Value
from mindlayers._module.module import Module
from mindlayers._persistence.settings import LAYER
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization import limits
from mindlayers.serialization.errors import ForeignFileError, located
from mindlayers.serialization.field_types import ANYTHING, PLAIN_TYPES, Choice, show
from mindlayers.serialization.fields import Count, field_type
from mindlayers.serialization.records import RecordType, Unparsed
from mindlayers.serialization.values import Refer, Resolvers, decode, encode

_LIST, _OBJECT, _ANY = Unparsed(list), Unparsed(dict), Unparsed(object)
PROGRAM_RECORD = RecordType(
    {"inputs": _LIST, "steps": _LIST, "outputs": _ANY}, required=("inputs", "steps", "outputs")
)
INPUT_RECORD = RecordType(
    {
        "name": PLAIN_TYPES[str],
        "shape": field_type(tuple[Count | Dim, ...] | None),
        "dtype": Choice(list(IN_MEMORY)),
    },
    required=("name", "shape", "dtype"),
)
OP_STEP = RecordType(
    {"op": PLAIN_TYPES[str], "args": _LIST, "settings": _OBJECT, "results": _ANY},
    required=("op", "args", "results"),
)
LAYER_STEP = RecordType(
    {"layer": LAYER, "args": _LIST, "kwargs": _OBJECT, "results": _ANY},
    required=("layer", "args", "results"),
)
# A body is given its layers as inputs, and calls them by number.
INNER_LAYER_STEP = RecordType({**LAYER_STEP.fields, "layer": _ANY}, LAYER_STEP.required)
BODY_RECORD = RecordType(
    {"inputs": field_type(Count), "steps": _LIST, "outputs": _LIST},
    required=("inputs", "steps", "outputs"),
)
_OPERANDS = (Value, Tensor, Dim, int, float, complex)


def _step_to_json(step: Step, refer: Refer) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return encode(value, ANYTHING, refer)

    if isinstance(step.target, Op):
        call: dict[str, Any] = {"op": step.target.name, "args": plain(list(step.args))}
        if step.kwargs:
            call["settings"] = _settings_to_json(step.target, step.kwargs, refer)
    else:
        call = {"layer": plain(step.target), "args": plain(list(step.args))}
        if step.kwargs:
            call["kwargs"] = plain(step.kwargs)
    return {**call, "results": plain(step.results)}


def _body_to_json(body: Body, refer: Refer) -> dict[str, Any]:
    return {
        "inputs": len(body.program.inputs),
        "steps": [_step_to_json(step, refer) for step in body.program.steps],
        "outputs": encode(list(body.program.outputs), ANYTHING, refer),
    }


def program_to_json(program: Program, refer: Refer) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return encode(value, ANYTHING, refer)

    return {
        "inputs": [
            {"name": name, "shape": None if shape is None else plain(list(shape)), "dtype": dtype}
            for name, shape, dtype in program.inputs
        ],
        "steps": [_step_to_json(step, refer) for step in program.steps],
        "outputs": plain(program.outputs),
    }


def _settings_to_json(op: Op, settings: dict[str, Any], refer: Refer) -> dict[str, Any]:
    return {
        name: _body_to_json(value, refer)
        if isinstance(value, Body)
        else encode(value, ANYTHING if _is_free(value) else op.setting_types[name], refer)
        for name, value in settings.items()
    }


def _is_free(setting: Any) -> bool:
    """Whether a setting is known only when the program runs."""
    return any(isinstance(leaf, Value | Dim) for leaf in leaves(setting))


def size_to_json(size: Dim, refer: Refer) -> Any:
    def as_lists(part: Any) -> Any:
        return list(map(as_lists, part)) if isinstance(part, tuple) else part

    return encode(_checked_size(as_lists(size.expression)), ANYTHING, refer)


def parse_size(json: Any) -> Any:
    """Read a size: a tree of numbers, names and five operators. It is never run as Python."""
    return evaluate(_checked_size(decode(json, {})))


def _checked_size(expression: Any) -> Any:
    parts = list(leaves(expression))
    limits.check_limit(len(parts), limits.SIZE_TERMS, "terms in a size")
    if not all((type(p) is str and p) or (type(p) is int and abs(p) < 2**64) for p in parts):
        raise FormatError(f"expected an expression of sizes, found {show(expression)}")
    return expression


def program_from_json(json: Any, resolvers: Resolvers) -> Program:
    record = PROGRAM_RECORD.load(json)
    resolvers = {**resolvers, "$value": parse_value}
    inputs = []
    try:
        for declared in decode(record["inputs"], resolvers):
            inputs.append(ProgramInput(**INPUT_RECORD.load(declared)))
        if len({declared.name for declared in inputs}) < len(inputs):
            raise FormatError("expected distinct names, found one used twice")
    except MindLayersError as error:
        raise located("inputs", error) from None
    steps, outputs = _steps_and_outputs(
        record, len(inputs), partial(decode, resolvers=resolvers), 0
    )
    return Program(tuple(inputs), steps, outputs)


def _steps_and_outputs(
    record: dict[str, Any], inputs: int, decoded: Callable[[Any], Any], depth: int
) -> tuple[tuple[Step, ...], Any]:
    """Read the steps of a program, or of a body inside `depth` others."""
    steps, place = [], ""
    usable = [True] * inputs  # for each value so far
    try:
        for position, step_json in enumerate(record["steps"]):
            place = f"steps[{position}]"
            step = _step(decoded(step_json), depth)
            _check_usable((step.target, step.args, step.kwargs), usable, depth)
            is_update = isinstance(step.target, Op) and step.target.role == "update"
            for result in leaves(step.results):
                if type(result) is Value:
                    if result.index != len(usable):
                        raise FormatError(
                            f"expected result {len(usable)} next, found {result.index}"
                        )
                    usable.append(not is_update)
            steps.append(step)
        place = "outputs"
        outputs = decoded(record["outputs"])
        _check_usable(outputs, usable, depth)
    except MindLayersError as error:
        raise located(place, error) from None
    return tuple(steps), outputs


def _body(json: Any, depth: int) -> Body:
    limits.check_limit(depth, limits.BODY_DEPTH, "branches and loops inside one another")
    record = BODY_RECORD.load(json)
    limits.check_limit(record["inputs"], limits.TENSORS, "inputs")
    steps, outputs = _steps_and_outputs(record, record["inputs"], lambda part: part, depth)
    if not all(type(output) is Value or output is None for output in outputs):
        raise FormatError(f"outputs: expected values, found {show(outputs)}")
    return Body([UNKNOWN] * record["inputs"], steps, outputs)


def parse_value(json: Any) -> Value:
    index = decode(json, {})
    if type(index) is not int or index < 0:
        raise FormatError(f"expected the number of a value, found {show(json)}")
    return Value(index)


def _check_usable(used: Any, usable: list[bool], depth: int) -> None:
    if depth and any(isinstance(leaf, Tensor | Module | Dim) for leaf in leaves(used)):
        raise FormatError("expected a body to get its tensors, layers and sizes as inputs")
    for index in (leaf.index for leaf in leaves(used) if type(leaf) is Value):
        if index >= len(usable):
            raise FormatError(f"expected one of the {len(usable)} earlier values, found {index}")
        if not usable[index]:
            raise FormatError(f"value {index} is the result of an update, and cannot be used")


def _step(json: Any, depth: int) -> Step:
    if type(json) is dict and "layer" in json:
        call = (INNER_LAYER_STEP if depth else LAYER_STEP).load(json)
        if depth and type(call["layer"]) is not Value:
            raise FormatError(f"layer: expected a value, found {show(call['layer'])}")
        kwargs = call.get("kwargs", {})
        if not all(type(key) is str for key in kwargs):
            raise FormatError(f"kwargs: expected names as keys, found {show(list(kwargs))}")
        return Step(call["layer"], tuple(call["args"]), kwargs, call["results"])
    call = OP_STEP.load(json)
    op = OPS.get(call["op"])
    if op is None:
        raise ForeignFileError(
            f"expected a known op, found {show(call['op'])}; a newer mindlayers may have it"
        )
    try:
        _check_operands(op, call["args"])
        settings = _op_settings(op, _with_bodies(op, call.get("settings", {}), depth + 1))
        if isinstance(op, ControlOp):
            op.check_step(len(call["args"]), len(list(leaves(call["results"]))), settings)
        _check_results(call["results"])
    except MindLayersError as error:
        raise located(op.name, error) from None
    return Step(op, tuple(call["args"]), settings, call["results"])


def _with_bodies(op: Op, given: dict[Any, Any], depth: int) -> dict[Any, Any]:
    """The settings, with those that are sub-programs read."""
    settings = dict(given)
    for name, kind in op.setting_types.items():
        if Body in kind.accepts and name in given:
            try:
                settings[name] = _body(given[name], depth)
            except MindLayersError as error:
                raise located(name, error) from None
    return settings


@cache
def _arity(op: Op) -> tuple[int, float]:
    signature = inspect.getfullargspec(op.function)
    named = len(signature.args) - 1  # the first is the context
    return named - len(signature.defaults or ()), float("inf") if signature.varargs else named


def _check_operands(op: Op, operands: list[Any]) -> None:
    least, most = _arity(op)
    if not least <= len(operands) <= most:
        bound = f"at least {least}" if len(operands) < least else f"at most {most}"
        raise FormatError(f"expected {bound} inputs, found {len(operands)}")
    for position, operand in enumerate(operands):
        left_out = operand is None and position in op.optional_inputs
        if not (
            left_out
            or isinstance(operand, _OPERANDS)
            or (op.is_control and isinstance(operand, Module))
        ):
            raise FormatError(f"expected tensors or numbers as inputs, found {show(operand)}")


def _check_results(results: Any) -> None:
    several = type(results) is tuple and all(type(result) is Value for result in results)
    if not (several or type(results) is Value):
        raise FormatError(
            f"expected a value or a tuple of values as results, found {show(results)}"
        )


@cache
def _op_settings_type(op: Op) -> RecordType:
    return RecordType(op.setting_types, op.setting_types.keys() - op.defaults.keys())


def _op_settings(op: Op, given: dict[Any, Any]) -> dict[str, Any]:
    declared = _op_settings_type(op)
    free = {name: value for name, value in given.items() if _is_free(value)}
    if free:
        # A size stands for an integer. What a tensor holds is checked when the op runs.
        waiting = [n for n, v in free.items() if any(type(leaf) is Value for leaf in leaves(v))]
        fields = {n: _ANY if n in waiting else kind for n, kind in declared.fields.items()}
        declared = RecordType(fields, declared.required)
        given = map_leaves(lambda leaf: 1 if type(leaf) is Dim else leaf, given)
    settings = {**op.defaults, **declared.load(given), **free}
    return {name: settings[name] for name in op.setting_types}
