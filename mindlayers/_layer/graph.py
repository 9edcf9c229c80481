"""A model of any wiring, built from calls on symbolic tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any, Literal, Self

from mindlayers import ops
from mindlayers._context import scope
from mindlayers._core import interpret
from mindlayers._core.body import Body
from mindlayers._core.cast import cast
from mindlayers._core.lineage import may_change
from mindlayers._core.linearize import linearize
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import Input, is_symbolic
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import COMPLEXES, FLOATS, HALVES, INEXACT, promote
from mindlayers._errors import InputError, MindLayersError, SettingError, printable
from mindlayers._ir.dims import Dim, known
from mindlayers._ir.program import (
    UNKNOWN,
    Program,
    ProgramInput,
    Step,
    Value,
    last_uses,
    value_maker,
)
from mindlayers._layer.graph_cutting import needed_for, parts_in_use, step_that_runs
from mindlayers._layer.graph_scopes import Span, moved, positions_of, result_of, step_in_place_of
from mindlayers._layer.layer import Ends, Layer
from mindlayers._layer.probing import Call, outputs_or_none
from mindlayers._layer.rebuilding import carry_over, renumbered, with_parts_swapped
from mindlayers._layer.watching import call_to, watchers
from mindlayers._module.declared import Declared
from mindlayers._module.fields import Field
from mindlayers._module.frozen import frozen
from mindlayers._module.module import Module, Outputs, Place
from mindlayers._module.walk import layers_reading, parts_of, walk
from mindlayers._tree import leaves, map_leaves
from mindlayers.ops._shaping import _transpose

_WATCHED = "watched scopes"


class Graph(Layer, type="Graph"):
    """A model made of the layer calls and ops that lead from `inputs` to `outputs`.

    `inputs` and `outputs` are each one tensor, a tuple or a dict. When you call the graph, give its
    inputs in order or by name. A layer in it is named by its key in `names`, or else by its own
    `name`, or else after its type, as in "linear" and "linear_1".

    >>> from mindlayers import layers as L
    >>> x = Input(("batch", 4))
    >>> twice = L.Linear(4, 4)
    >>> list(Graph(x, x + twice(twice(x))).named_parameters())
    ['linear.weight', 'linear.bias']
    """

    # These fields are for files, not for users, who reach a part as `graph["name"]`.
    parts: dict[str, Layer | Parameter]
    program: Any  # a Program
    # The ways in which a converted graph differs from its original, until the user accepts them.
    # Each maps to where it matters: only under `Tape(training=True)`, or in every gradient. Or it
    # maps to the names of some weights, and matters in training unless all of those are frozen.
    training_differences: dict[str, Literal["training", "gradients"] | tuple[str, ...]] = {}
    # The modules of an imported model that are no one part, each with the range of its steps.
    scopes: dict[str, tuple[int, int]] = {}
    # The inputs that a call may leave out. Each is then filled with a number, in another's shape.
    optional_inputs: dict[str, tuple[str, int]] = {}
    # Where one layer of a converted model became several parts, `up_to` ends at the last of them.
    # Each name maps to that part, and to the order in which the original has its axes, if any.
    part_ends: dict[str, tuple[str, tuple[int, ...]]] = {}

    _inline = ("parts",)
    _program_fields = ("program",)

    def __init__(
        self,
        inputs: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
        outputs: Any,
        *,
        names: Mapping[str, Layer | Parameter] | None = None,
        name: str | None = None,
        precision: str | None = None,
    ) -> None:
        try:
            if not all(isinstance(leaf, Tensor) for leaf in leaves(outputs)):
                raise SettingError(f"expected tensors as the outputs, found {outputs!r:.80}")
            if names is not None and not isinstance(names, Mapping):
                raise SettingError(f"expected a dict as names, found {names!r:.60}")
            program = linearize(_named_inputs(inputs), outputs)
            _refuse_false_constants(program)
            parts = name_parts(program, names or {})
        except MindLayersError as error:
            error._layer = "Graph"
            raise
        Declared.__init__(self, parts, program, name=name, precision=precision)

    def validate(self) -> None:
        for name, (start, stop) in self.scopes.items():
            if not 0 <= start < stop <= len(self.program.steps):
                raise SettingError(
                    f"expected the scope {name!r} to be a range of the {len(self.program.steps)} "
                    f"steps, found {[start, stop]}"
                )

    def _scope_names(self) -> Collection[str]:
        return self.scopes.keys()

    def _watched_scope(self, name: str) -> object:
        return self._cache.setdefault(_WATCHED, {}).setdefault(name, object())

    def _run_watched(self, tensors: list[Tensor]) -> Any:
        """Run the program, and tell the watchers what the scopes that they asked for give."""
        watched = dict(self._cache[_WATCHED])
        results = [result_of(self.program, self.scopes[name]) for name in watched]
        program = self.program._replace(outputs=(self.program.outputs, results))
        outputs, found = interpret.run(program, tensors, last_uses(program))
        for scope_key, result in zip(watched.values(), found):
            for note in watchers.get():
                note(scope_key, Call(tuple(tensors), {}), result)
        return outputs

    def _set_scopes(self, scopes: Mapping[str, Span]) -> None:
        self.__dict__["scopes"] = frozen(dict(scopes))

    def _with_scope_replaced(self, name: str, layer: Layer) -> Graph:
        start, stop = span = self.scopes[name]
        steps = list(self.program.steps)
        steps[start:stop] = [step_in_place_of(self.program, name, span, layer)]
        program = with_parts_swapped(renumbered(self.program.with_steps(steps)), self, {})
        positions = [*range(start), *[start] * (stop - start), *range(start + 1, len(steps))]
        others = {k: v for k, v in self.scopes.items() if not f"{k}.".startswith(f"{name}.")}
        parts = {**parts_in_use(self.parts, program), name: layer}
        order = {id(part): i for i, part in reversed(list(enumerate(parts_of(program))))}
        parts = dict(sorted(parts.items(), key=lambda item: order.get(id(item[1]), len(order))))
        values = {"parts": name_parts(program, parts), "program": program}
        return Graph._restore({**self._values(), **values, "scopes": moved(others, positions)})

    def _replaced(self, changes: dict[str, Any]) -> Self:
        # The program calls the layers that it was built from, whatever `parts` says.
        if fixed := [name for name in changes if name not in ("name", "precision")]:
            raise SettingError(
                f"{self._describe()}: expected name or precision to replace, found {fixed[0]}: "
                'name a part instead, as in replace({"head": new})'
            )
        return super()._replaced(changes)

    def _with_parts(self, changed: Mapping[str, Any]) -> Self:
        # The program cannot tell two names of one part apart, so both get the new part.
        by_part = {id(self.parts[key]): new for key, new in changed.items()}
        if any(by_part[id(self.parts[key])] is not new for key, new in changed.items()):
            raise SettingError(
                f"two of {list(changed)} name the same part, so give both the same replacement"
            )
        parts = {key: by_part.get(id(part), part) for key, part in self.parts.items()}
        program = with_parts_swapped(self.program, self, changed)
        return self._restore({**self._values(), "parts": parts, "program": program})

    def _opened_to_new_parts(self, original: Module) -> Graph:
        old = set(map(id, original._members.values()))
        inputs = list(self.program.inputs)
        for position, declared in enumerate(inputs):
            readers = [step.target for step in self.program.steps if Value(position) in step.reads]
            if declared.shape and all(isinstance(r, Layer) and id(r) not in old for r in readers):
                sizes = enumerate(declared.shape)
                free = tuple(Dim(f"input_{position}_axis_{i}") if known(n) else n for i, n in sizes)
                inputs[position] = declared._replace(shape=free)
        program = self.program._replace(inputs=tuple(inputs))
        return carry_over(self._restore({**self._values(), "program": program}), self, {})  # type: ignore[no-any-return]

    def _up_to(self, ends: Ends, call: Call | None) -> Layer:
        steps = list(self.program.steps)
        lasts = {name: self.part_ends.get(name, (name, ())) for name in leaves(ends)}
        parts = [name for name in leaves(ends) if name not in self.scopes]
        found = {name: step_that_runs(self, self.program, lasts[name][0]) for name in parts}
        outputs = {
            name: steps[found[name][0]].results
            if name in found
            else result_of(self.program, self.scopes[name])
            for name in leaves(ends)
        }
        new_value = value_maker(self.program)
        for name, (_, axes) in lasts.items():
            if axes:
                steps.append(Step(_transpose, (outputs[name],), {"axes": axes}, new_value(UNKNOWN)))
                outputs[name] = steps[-1].results
        if not any(rest for _, rest in found.values()):
            return self._giving(outputs[ends] if isinstance(ends, str) else outputs, steps)
        if isinstance(ends, str):  # The part is inside a layer, which is cut short in its turn.
            position, rest = found[ends]
            layer, key = steps[position].target, ends.removesuffix(f".{rest}")
            inner = call_to(layer, self, call)
            shorter = layer._cut_at(rest, inner)
            if (
                self.parts.get(key) is layer
                and (seen := outputs_or_none(shorter, inner)) is not None
            ):
                results = map_leaves(
                    lambda y: new_value(UNKNOWN) if isinstance(y, Tensor) else None, seen
                )
                steps[position] = steps[position]._replace(target=shorter, results=results)
                return self._giving(results, steps, {key: shorter})
        return Layer._truncate(self._giving(outputs, steps), ends, call)

    def _giving(
        self, outputs: Any, steps: list[Step], changed: Mapping[str, Layer] | None = None
    ) -> Graph:
        """A graph of those steps that lead to these outputs."""
        kept = needed_for(self.program.with_steps(steps), outputs)
        program = renumbered(Program(self.program.inputs, tuple(compress(steps, kept)), outputs))
        parts = parts_in_use({**self.parts, **(changed or {})}, program)
        values = {"parts": name_parts(program, parts), "program": program, "name": None}
        values["part_ends"] = {k: end for k, end in self.part_ends.items() if end[0] in parts}
        scopes = moved(self.scopes, positions_of(kept))
        return Graph._restore({**self._values(), **values, "scopes": scopes})

    def _checked(self, field: Field, value: Any) -> Any:
        return value if isinstance(value, Program) else super()._checked(field, value)

    def _find_members(self) -> dict[str, Any]:
        return dict(self.parts)

    def _widen_casts(self, narrow: Collection[str], wide: str) -> None:
        def widened(step: Step) -> Step:
            if not isinstance(step.target, Op):
                return step
            kwargs = {
                name: value.mapped(widened) if isinstance(value, Body) else value
                for name, value in step.kwargs.items()
            }
            if isinstance(dtype := kwargs.get("dtype"), str) and dtype in narrow:
                kwargs["dtype"] = promote(dtype, wide)
            return step._replace(kwargs=kwargs)

        steps = tuple(map(widened, self.program.steps))
        self.__dict__["program"] = self.program._replace(steps=steps)

    def _positional_inputs(self) -> list[str]:
        return [declared.name for declared in self.program.inputs]

    def _declared_inputs(self) -> tuple[Input, ...]:
        return self.inputs

    def _saved_settings(self) -> dict[str, Any]:
        settings = self._values()
        for name in "training_differences", "scopes", "optional_inputs", "part_ends":
            if not settings[name]:
                del settings[name]  # Readers older than this setting refuse it.
        return settings

    def _layers_fed(self, place: Place) -> list[tuple[Module, Place]]:
        names = self._positional_inputs()
        value = Value(names.index(place)) if place in names else Value(place)  # type: ignore[arg-type]
        return layers_reading(self.program, value)

    def _add_training_difference(self, cause: str, shows_in: str | tuple[str, ...]) -> None:
        """Make the graph refuse to train until the user accepts this difference."""
        differences = {**self.training_differences, cause: shows_in}
        self.__dict__["training_differences"] = frozen(differences)

    def _with_optional_inputs(self, optional: Mapping[str, tuple[str, int]]) -> Self:
        self.__dict__["optional_inputs"] = frozen(dict(optional))
        return self

    def _set_part_ends(self, ends: dict[str, tuple[str, tuple[int, ...]]]) -> None:
        self.__dict__["part_ends"] = frozen(ends)

    def _forget_training_differences(self) -> None:
        self.__dict__["training_differences"] = frozen({})

    def _refuse_to_differ(self) -> None:
        tape = scope.tape.get()
        causes = [
            printable(cause)
            for cause, shows_in in self.training_differences.items()
            if tape is not None and (tape.training or shows_in == "gradients")
            if isinstance(shows_in, str)
            or any(getattr(self._find(name), "trainable", False) for name in shows_in)
        ]
        if causes:
            raise SettingError(
                "this converted model predicts as its original does, but would not train like it: "
                f"{'; '.join(causes)}. To train it anyway, call model.accept_training_differences()"
            )

    @property
    def inputs(self) -> tuple[Input, ...]:
        """An `Input` for each of the graph's inputs, with its name, shape and dtype."""
        return tuple(Input(shape, dtype, name) for name, shape, dtype in self.program.inputs)

    def forward(self, /, *inputs: Any, **named: Any) -> Outputs:
        if self.training_differences:
            self._refuse_to_differ()
        if "dying" not in self._cache:
            self._cache["dying"] = last_uses(self.program)
        given = _in_order(self._positional_inputs(), inputs, named, self.optional_inputs)
        tensors = list(map(_as_declared, self.program.inputs, given))
        if _WATCHED in self._cache and watchers.get():
            outputs: Outputs = self._run_watched(tensors)
        else:
            outputs = interpret.run(self.program, tensors, self._cache["dying"])
        tape, running = scope.tape.get(), scope.running.get()
        outer = running.layers[:-1] if running else ()
        if tape is not None and tape._staged and not any(isinstance(o, Graph) for o in outer):
            tape._publish_staged()
        return outputs

    def __repr__(self) -> str:
        if self._freed_at is not None:
            return super().__repr__()
        inputs = ", ".join(
            f"{name!r} {dtype} {shape}" for name, shape, dtype in self.program.inputs
        )
        return f"<{self._describe()} of {len(self.program.steps)} steps on {inputs}>"


def _named_inputs(inputs: Any) -> dict[str, Tensor]:
    if isinstance(inputs, Mapping):
        pairs = list(inputs.items())
    else:
        listed = inputs if isinstance(inputs, tuple | list) else [inputs]
        numbered = ("input" if len(listed) == 1 else f"input_{i}" for i in range(len(listed)))
        pairs = [(getattr(x, "name", None) or default, x) for x, default in zip(listed, numbered)]
    for name, tensor in pairs:
        if not isinstance(name, str) or not (isinstance(tensor, Tensor) and is_symbolic(tensor)):
            raise SettingError(f"expected input {name!r} to be an Input, found {tensor!r:.60}")
    if len(dict(pairs)) < len(pairs):
        raise SettingError(f"expected distinct input names, found {[name for name, _ in pairs]}")
    return dict(pairs)


def _refuse_false_constants(program: Program) -> None:
    """Refuse a tensor computed from weights or random numbers, which the graph would hold fixed."""
    for leaf in leaves((program.steps, program.outputs)):
        if isinstance(leaf, Tensor) and may_change(leaf._lineage):
            raise SettingError(
                f"a tensor of shape {leaf.shape} was computed from weights or random numbers "
                "before it joined the graph, for example by NumPy or by a layer called on real "
                "values. Those weights would not be trained or saved, and those numbers would "
                "never be drawn again. Use a weight itself, as in ops.exp(table.weight[:n]), or "
                "compute the tensor in a layer's forward. For a constant, call .numpy() on the "
                "tensor, or on the weight before NumPy reads it"
            )


def name_parts(program: Program, names: Mapping[str, Layer | Parameter]) -> dict[str, Any]:
    """Name all that a program uses. Parts inside those in `names` need no name of their own."""
    parts: dict[str, Any] = dict(names)
    for key, part in parts.items():
        if not isinstance(part, Layer | Parameter):
            raise SettingError(
                f"expected names[{key!r}] to be a layer or a parameter, found {part!r:.60}"
            )
    used = list({id(part): part for part in parts_of(program)}.values())
    named = {id(item) for part in parts.values() for item in _with_insides(part)}
    # A weight that a step reads directly keeps the name that it has in its layer.
    inside = {id(p) for part in used if isinstance(part, Module) for p in part.parameters()}
    taken = {*parts, *(part.name for part in used if isinstance(part, Module))}
    counts: Counter[str] = Counter()
    for part in used:
        if id(part) in named or id(part) in inside:
            continue
        key = getattr(part, "name", None) or ""
        if key in parts:
            raise SettingError(f"expected distinct names, found two parts named {key!r}")
        stem = type(part).__name__.lower()
        while not key:
            candidate = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
            key = "" if candidate in taken else candidate
        parts[key] = part
    return parts


def _with_insides(part: Layer | Parameter) -> list[Any]:
    return [item for _, item in walk(part)] if isinstance(part, Layer) else [part]


def _in_order(
    names: list[str],
    inputs: tuple[Any, ...],
    named: dict[str, Any],
    optional: Mapping[str, tuple[str, int]],
) -> list[Any]:
    if len(inputs) == 1 and not named and isinstance(inputs[0], tuple | list | dict):
        # In a Sequential, the previous layer's outputs arrive as one tuple, list or dict.
        inputs, named = ((), inputs[0]) if isinstance(inputs[0], dict) else (tuple(inputs[0]), {})
        if "token_type_ids" in names and named.keys() == {"input_ids", "attention_mask"}:
            # These are a tokenizer's single texts, whose tokens all have the first type.
            named = {**named, "token_type_ids": ops.zeros_like(named["input_ids"])}
    given = {**dict(zip(names, inputs)), **named}
    for name, (like, value) in optional.items():
        if given.get(name) is None and name not in names[: len(inputs)] and like in given:
            named = {**named, name: ops.full_like(given[like], value, "int64")}
    if len(inputs) > len(names) or named.keys() != set(names[len(inputs) :]):
        found = f"{len(inputs)} by position" + (f" and {list(named)} by name" if named else "")
        raise InputError(f"expected the inputs {names}, found {found}")
    return [*inputs, *(named[name] for name in names[len(inputs) :])]


def _as_declared(declared: ProgramInput, value: Any) -> Tensor:
    """Check an input's dtype, and cast it to the layer's precision or to the declared type."""
    x = as_tensor(value)
    if (x.dtype in INEXACT and declared.dtype not in INEXACT) or (
        x.dtype in COMPLEXES and declared.dtype not in COMPLEXES
    ):
        raise InputError(
            f"expected input {declared.name!r} to be {declared.dtype}, found {x.dtype}"
        )
    running = scope.running.get()
    if declared.dtype in FLOATS and running is not None and running.compute is not None:
        spared = x.dtype == "float32" and running.compute in HALVES  # see `narrowing.py`
        return x if spared else cast(x, running.compute)
    # An integer is never narrowed, which would wrap a bad index into range.
    return cast(x, "bool" if declared.dtype == "bool" else promote(x.dtype, declared.dtype))
