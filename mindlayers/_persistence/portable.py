"""Custom layers stored as their traces, and the layer that stands in where the class is missing."""

from contextlib import suppress
from typing import Any, NamedTuple, Self

from mindlayers._context import scope
from mindlayers._core import interpret
from mindlayers._core.linearize import Trace
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import FormatError, InputError, MindLayersError, SettingError, printable
from mindlayers._ir.dims import Dim, evaluate
from mindlayers._ir.program import Program, Value, last_uses
from mindlayers._layer.graph import Graph, parts_of
from mindlayers._layer.layer import Layer
from mindlayers._module import precision
from mindlayers._module.compare import first_difference
from mindlayers._module.fields import Field
from mindlayers._module.registry import is_built_in
from mindlayers._module.tracing import trace
from mindlayers._module.walk import layers_in, walk
from mindlayers._tree import leaves, map_leaves, named_leaves


class Call(NamedTuple):
    """One way in which a layer is called, and what it then does in each mode."""

    arguments: dict[str, Any]  # by dotted position or keyword; a Value for each tensor
    inference: Program
    training: Program


class PortableLayer(Layer):
    """A custom layer whose class this process lacks. It runs the traces that its file holds.

    Its record is kept, so that a program with the class gets the real layer from a later save.
    """

    saved_type: str
    saved_version: int
    settings: dict[str, Any]
    parts: dict[str, Layer | Parameter]
    calls: tuple[Any, ...]

    _inline = ("parts",)

    def _checked(self, field: Field, value: Any) -> Any:
        return value if field.name == "calls" else super()._checked(field, value)

    def _replaced(self, changes: dict[str, Any]) -> Self:
        if changes.keys() - {"name", "precision"}:
            raise SettingError(
                f"{self._describe()} runs the trace that its file holds, which would ignore the "
                "change: define or import its class, and load the file again"
            )
        return super()._replaced(changes)

    def _find_members(self) -> dict[str, Any]:
        return dict(self.parts)

    def _describe(self) -> str:
        return printable(self.saved_type) + ("" if self.name is None else f" {self.name!r}")

    def __repr__(self) -> str:
        return f"<{self._describe()}, {'freed' if self._freed_at else 'run from its saved trace'}>"

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        given = _flat(args, kwargs)
        for number, call in enumerate(self.calls):
            tensors = _match(call, given)
            if tensors is not None:
                training = scope.is_training()
                program = call.training if training else call.inference
                key = f"dying {number} {training}"
                if key not in self._cache:
                    self._cache[key] = last_uses(program)
                return interpret.run(program, tensors, self._cache[key])
        traced = [[shape for _, shape, _ in call.inference.inputs] for call in self.calls]
        found = [leaf._shape if isinstance(leaf, Tensor) else leaf for leaf in given.values()]
        raise InputError(
            f"expected inputs like those that it was saved with, of shapes {traced}, "
            f"found {found}; define its class to call it in other ways"
        )


def _flat(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict([*named_leaves(args), *named_leaves(kwargs)])


def _match(call: Call, given: dict[str, Any]) -> list[Tensor] | None:
    """The program's inputs, if the arguments are like the call's."""
    if given.keys() != call.arguments.keys():
        return None
    tensors = [given[name] for name, wanted in call.arguments.items() if type(wanted) is Value]
    for tensor, declared in zip(tensors, call.inference.inputs):
        if not isinstance(tensor, Tensor) or _family(tensor.dtype) != _family(declared.dtype):
            return None
    try:
        sizes = interpret.bind_axes(call.inference, tensors)
    except InputError:
        return None
    for name, wanted in call.arguments.items():
        wanted = evaluate(wanted.expression, sizes) if type(wanted) is Dim else wanted
        if type(wanted) is not Value and first_difference(wanted, given[name]):
            return None
    return tensors


def _family(dtype: str) -> str:
    return "float" if dtype in FLOATS else dtype.rstrip("0123456789").removeprefix("u")


def trace_custom_layers(
    model: Layer, examples: tuple[tuple[Any, ...], dict[str, Any]] | None
) -> dict[int, list[Call]]:
    """The calls of each custom layer in the model, by its `id`."""
    tracer = _Tracer(model)
    args, kwargs = map_leaves(_free_batch, examples) if examples else ((Input(None),), {})
    try:
        tracer.visit(model, args, kwargs, None)
    except _Untraceable as error:
        advice = "" if examples or isinstance(model, Graph) else _SHAPES_ADVICE
        raise FormatError(f"{error}{advice}") from None
    return tracer.calls


_SHAPES_ADVICE = "; put the model in a Graph or pass examples=, so that its inputs are known"


class _Untraceable(FormatError):
    pass


def _free_batch(leaf: Any) -> Any:
    shape = getattr(leaf, "shape", None)
    if shape is None:
        return leaf
    return Input(("batch", *shape[1:]) if shape else (), leaf.dtype)


class _Tracer:
    def __init__(self, model: Layer) -> None:
        self.calls: dict[int, list[Call]] = {}
        self._paths = {id(part): path for path, part in walk(model)}
        # Holds each layer too: one made inside `forward` must keep its id to itself.
        self._visited: dict[tuple[int, str], Layer] = {}

    def visit(
        self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any], chosen: str | None
    ) -> None:
        """`chosen` is the precision that the layers around this one set."""
        if all(is_built_in(type(part)) for part in layers_in(layer)):
            return
        chosen = layer.precision or chosen
        if type(layer) is Graph:
            args, kwargs = layer.inputs, {}
        args, kwargs = _placeholders((args, kwargs), chosen or precision.implied(layer))
        signature = map_leaves(
            lambda leaf: (leaf._shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf,
            (args, kwargs),
        )
        key = id(layer), repr(signature)
        if key in self._visited:
            return
        self._visited[key] = layer
        traces = [self._trace(layer, args, kwargs, chosen, mode) for mode in (False, True)]
        if not is_built_in(type(layer)):
            self._keep(layer, _flat(args, kwargs), *(found.program for found in traces))
        for node in (node for found in traces for node in found.nodes):
            if isinstance(node.target, Layer):
                self.visit(node.target, node.args, node.kwargs, chosen)

    def _trace(
        self, layer: Layer, args: Any, kwargs: Any, chosen: str | None, training: bool
    ) -> Trace:
        try:
            with scope.using(scope.running, scope.Running(chosen, chosen, (), scope.Narrowing())):
                return trace(layer, args, kwargs, training=training, inline=False)
        except MindLayersError as error:
            raise self._refusal(layer, str(error)) from None

    def _keep(
        self, layer: Layer, given: dict[str, Any], inference: Program, training: Program
    ) -> None:
        own = {id(parameter) for parameter in layer.parameters()}
        for part in (*parts_of(inference), *parts_of(training)):
            used = part.parameters() if isinstance(part, Layer) else [part]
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
        self.calls.setdefault(id(layer), []).append(Call(arguments, inference, training))

    def _refusal(self, layer: Layer, reason: str) -> _Untraceable:
        place = f" at {path!r}" if (path := self._paths.get(id(layer))) else ""
        return _Untraceable(f"{layer._describe()}{place} cannot be made portable: {reason}")


def _placeholders(arguments: Any, compute: str | None) -> Any:
    """Floats come in the compute type already, so that the trace fixes no precision.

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


def check_call(call: Call) -> None:
    """For a call read from a file."""
    numbers = [leaf.index for leaf in leaves(call.arguments) if type(leaf) is Value]
    direct = [leaf.index for leaf in call.arguments.values() if type(leaf) is Value]
    expected = list(range(len(call.inference.inputs)))
    if not numbers == direct == expected or call.inference.inputs != call.training.inputs:
        raise FormatError("expected one argument, in order, for each input of both programs")
