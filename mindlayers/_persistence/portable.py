"""Traces the custom layers of a model, so that its file can run without their classes."""

from contextlib import suppress
from typing import Any

from mindlayers._context import scope
from mindlayers._core.symbolic import Input, Node
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import FormatError, MindLayersError
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import Program, Value
from mindlayers._module import precision
from mindlayers._module.attributes import has_custom_code
from mindlayers._module.calling import recorded_calls
from mindlayers._module.module import Module
from mindlayers._module.raw_input import RawInput
from mindlayers._module.raw_routes import raw_readers, symbolic_inputs, with_raw_inputs
from mindlayers._module.registry import is_built_in
from mindlayers._module.stand_in import TracedCall, flat_arguments
from mindlayers._module.tracing import trace
from mindlayers._module.walk import layers_in, parts_of, walk
from mindlayers._tree import leaves, map_leaves


def trace_custom_layers(
    model: Module, examples: tuple[tuple[Any, ...], dict[str, Any]] | None
) -> dict[int, list[TracedCall]]:
    """The calls of each custom layer in the model, by its `id`."""
    tracer = _Tracer(model)
    _refuse_code_on_raw_input(model)
    args: tuple[Any, ...] = symbolic_inputs(model) or (Input(None),)
    kwargs: dict[str, Any] = {}
    if examples:
        symbolic = with_raw_inputs(model, *examples, lambda reader, _: reader.input())
        args, kwargs = map_leaves(_free_batch, symbolic)
    try:
        tracer.visit(model, args, kwargs, None)
    except _Untraceable as error:
        advice = "" if examples or model._declared_inputs() is not None else _SHAPES_ADVICE
        raise FormatError(f"{error}{advice}") from None
    return tracer.calls


def _refuse_code_on_raw_input(model: Module) -> None:
    """Refuse a user's `forward` that works on raw input, as a trace holds only ops on tensors."""
    inside = [part for part in layers_in(model) if isinstance(part, RawInput)]
    if has_custom_code(model) and inside and not raw_readers(model):
        raise FormatError(
            f"{model._describe()} cannot be made portable: a forward must pass its raw input on "
            f"unchanged, to {inside[0]._describe()} alone"
        )


_SHAPES_ADVICE = "; put the model in a Graph or pass examples=, so that its inputs are known"


class _Untraceable(FormatError):
    pass


def _free_batch(leaf: Any) -> Any:
    shape = getattr(leaf, "shape", None)
    if shape is None or isinstance(leaf, Input):
        return leaf
    return Input(("batch", *shape[1:]) if shape else (), leaf.dtype)


class _Tracer:
    def __init__(self, model: Module) -> None:
        self.calls: dict[int, list[TracedCall]] = {}
        self._paths = {id(part): path for path, part in walk(model)}
        # The values keep each layer alive, so that the id of a temporary one is not reused.
        self._visited: dict[tuple[int, str], Module] = {}

    def visit(
        self, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any], chosen: str | None
    ) -> None:
        """Trace the custom layers in this call. `chosen` is the precision set by outer layers."""
        if all(is_built_in(type(part)) for part in layers_in(layer)):
            return
        chosen = layer.precision or chosen
        if is_built_in(type(layer)) and (declared := layer._declared_inputs()) is not None:
            args, kwargs = declared, {}
        args, kwargs = _placeholders((args, kwargs), chosen or precision.implied(layer))
        signature = map_leaves(
            lambda leaf: (leaf._shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf,
            (args, kwargs),
        )
        key = id(layer), repr(signature)
        if key in self._visited:
            return
        self._visited[key] = layer
        calls: list[Node] = []
        with scope.using(recorded_calls, calls):
            traces = [self._trace(layer, args, kwargs, chosen, mode) for mode in (False, True)]
        if not is_built_in(type(layer)):
            self._keep(layer, flat_arguments(args, kwargs), *traces)
        # The calls include those inside branches and loops, and some whose results go unused.
        used = {id(part) for program in traces for part in parts_of(program)}
        for call in calls:
            if isinstance(call.target, Module) and id(call.target) in used:
                self.visit(call.target, call.args, call.kwargs, chosen)

    def _trace(
        self, layer: Module, args: Any, kwargs: Any, chosen: str | None, training: bool
    ) -> Program:
        try:
            with scope.using(scope.running, scope.Running(chosen, chosen, (), scope.Narrowing())):
                return trace(layer, args, kwargs, training=training, inline=False)
        except MindLayersError as error:
            raise self._refusal(layer, str(error)) from None

    def _keep(
        self, layer: Module, given: dict[str, Any], inference: Program, training: Program
    ) -> None:
        own = {id(parameter) for parameter in layer.parameters()}
        for part in (*parts_of(inference), *parts_of(training)):
            used = part.parameters() if isinstance(part, Module) else [part]
            if any(id(parameter) not in own for parameter in used):
                raise self._refusal(layer, "it uses a weight that none of its fields holds")
        numbers = {declared.name: Value(i) for i, declared in enumerate(inference.inputs)}
        axes = {
            str(old): new
            for name, shape, _ in inference.inputs
            for old, new in zip(given[name]._shape or (), shape or ())
        }
        arguments = {}
        for name, leaf in given.items():
            with suppress(KeyError):
                arguments[name] = axes[str(leaf)] if type(leaf) is Dim else numbers.get(name, leaf)
        if len(arguments) < len(given):
            raise self._refusal(layer, "it takes a free size that none of its inputs has")
        self.calls.setdefault(id(layer), []).append(TracedCall(arguments, inference, training))

    def _refusal(self, layer: Module, reason: str) -> _Untraceable:
        place = f" at {path!r}" if (path := self._paths.get(id(layer))) else ""
        return _Untraceable(f"{layer._describe()}{place} cannot be made portable: {reason}")


def _placeholders(arguments: Any, compute: str | None) -> Any:
    """Replace the tensors among the arguments with symbolic ones to trace with.

    Floats get the compute type, so that the trace holds no cast that would fix a precision.
    A size such as `height // 2` becomes an axis of its own, which the input can supply.
    """
    axes: dict[Dim, Dim] = {}

    def axis(size: Any) -> Any:
        if type(size) is not Dim:
            return size
        return axes.setdefault(size, size if type(size.expression) is str else Dim(f"({size})"))

    def placeholder(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return axis(leaf)
        dtype = compute if compute and leaf.dtype in FLOATS else leaf.dtype
        return Tensor._symbolic(map_leaves(axis, leaf._shape), dtype)

    return map_leaves(placeholder, arguments)


def check_call(call: TracedCall) -> None:
    """Refuse a call from a file whose arguments do not match the inputs of its programs."""
    numbers = [leaf.index for leaf in leaves(call.arguments) if type(leaf) is Value]
    direct = [leaf.index for leaf in call.arguments.values() if type(leaf) is Value]
    expected = list(range(len(call.inference.inputs)))
    if not numbers == direct == expected or call.inference.inputs != call.training.inputs:
        raise FormatError("expected one argument, in order, for each input of both programs")
