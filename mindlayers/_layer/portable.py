"""The layer that stands in for a custom one whose class is missing."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from mindlayers._context import scope
from mindlayers._core import interpret
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Input, Tracer
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import InputError, MindLayersError, SettingError, printable
from mindlayers._ir.dims import Dim, evaluate
from mindlayers._ir.program import Program, Value, last_uses
from mindlayers._layer.layer import Layer
from mindlayers._layer.rebuilding import with_parts_swapped
from mindlayers._module.compare import first_difference
from mindlayers._module.fields import Field
from mindlayers._module.module import Outputs
from mindlayers._module.stand_in import StandIn, TracedCall, flat_arguments
from mindlayers._module.walk import layers_in, parts_of, walk
from mindlayers._tree import leaves, map_leaves


class PortableLayer(StandIn, Layer):
    """A custom layer whose class this process lacks. It runs the traces that its file holds.

    Saving it writes the original record again, so a program that has the class still loads the
    real layer.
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
                f"{self._describe()} was loaded without its class and runs a saved trace, which "
                "would ignore the change: define or import its class, and load the file again"
            )
        return super()._replaced(changes)

    def _with_parts(self, changed: Mapping[str, Any]) -> Self:
        calls = []
        for call in self.calls:
            programs = [
                with_parts_swapped(p, self, changed) for p in (call.inference, call.training)
            ]
            for before, after in zip((call.inference, call.training), programs):
                if reason := _why_unsound(self, changed, before, after):
                    raise SettingError(
                        f"{self._describe()} was loaded without its class and runs a saved trace, "
                        f"and {reason}: define or import its class, and load the file again"
                    )
            calls.append(TracedCall(call.arguments, *programs))
        by_part = {id(self.parts[key]): new for key, new in changed.items()}
        parts, settings = map_leaves(
            lambda leaf: by_part.get(id(leaf), leaf), (self.parts, self.settings)
        )
        values = {"parts": parts, "settings": settings, "calls": tuple(calls)}
        return self._restore({**self._values(), **values})

    def _find_members(self) -> dict[str, Any]:
        return dict(self.parts)

    def _describe(self) -> str:
        return printable(self.saved_type) + ("" if self.name is None else f" {self.name!r}")

    def __repr__(self) -> str:
        return f"<{self._describe()}, {'freed' if self._freed_at else 'run from its saved trace'}>"

    def forward(self, /, *args: Any, **kwargs: Any) -> Outputs:
        given = flat_arguments(args, kwargs)
        for number, call in enumerate(self.calls):
            tensors = _match(call, given)
            if tensors is not None:
                training = scope.is_training() or self._needs_kept_dropout(call)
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

    def _needs_kept_dropout(self, call: TracedCall) -> bool:
        """Whether `keep_dropout` is in force, and needs ops that only the training trace has."""
        if not scope.keeps_dropout.get():
            return False
        if _rates_of_dropout(call.training) == _rates_of_dropout(call.inference):
            return False
        in_training, at_rest = (
            [step.target for step in program.steps if getattr(step.target, "role", "") != "noise"]
            for program in (call.training, call.inference)
        )
        if in_training != at_rest:
            raise SettingError(
                f"{self._describe()} was loaded without its class and runs a saved trace, which "
                "cannot switch on dropout alone: define or import its class, and load it again"
            )
        return True


def _rates_of_dropout(program: Program) -> list[Any]:
    names = [(step, getattr(step.target, "dropout_rate", None)) for step in program.steps]
    return [step.kwargs.get(name) for step, name in names if name]


def _why_unsound(
    layer: PortableLayer, changed: Mapping[str, Any], before: Program, after: Program
) -> str | None:
    """Say why the real class might do something else with the new parts than its trace does."""
    used = set(map(id, parts_of(before)))
    for key, new in changed.items():
        old = layer.parts[key]
        if isinstance(old, Parameter):
            continue
        kinds = [{path: type(part) for path, part in walk(one)} for one in (old, new)]
        for path, part in list(walk(old))[1:]:
            owner = path.rpartition(".")[0]
            if id(part) in used and (
                kinds[0].get(owner) is not kinds[1].get(owner)
                or len(layers_in(old)) != len(layers_in(new))
            ):
                return f"that trace reaches into {key!r} for {path!r}"
    for step, was, now in zip(before.steps, _input_shapes(before), _input_shapes(after)):
        # A number in a step may have been computed from a size, as in `x / x.shape[1]`.
        given = leaves((step.args, {k: v for k, v in step.kwargs.items() if k != "axis"}))
        has_numbers = any(type(v) in (int, float, Dim, Constant) for v in given)
        if was != now and has_numbers and not isinstance(step.target, Layer):
            return f"its step {step.target.name} may depend on a size that would change"
    return None


def _input_shapes(program: Program) -> list[str]:
    """The shapes that each step is given, as far as the steps can be run on placeholders."""
    shapes = []

    def noting(target: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            shapes.append(repr([x._shape for x in leaves(args) if isinstance(x, Tensor)]))
            return target(*args, **kwargs)

        return call

    noted = program.with_steps(step._replace(target=noting(step.target)) for step in program.steps)
    inputs = [Input(shape, dtype) for _, shape, dtype in program.inputs]
    with suppress(MindLayersError), scope.using(scope.tracer, Tracer(False, inline=False)):
        interpret.run(noted, inputs, last_uses(program))
    return shapes


def _match(call: TracedCall, given: dict[str, Any]) -> list[Tensor] | None:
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


StandIn._layer_class = PortableLayer
