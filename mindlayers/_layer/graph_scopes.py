"""Treats a run of a graph's steps as one part, such as the module "layer1" of an imported model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from mindlayers._errors import SettingError
from mindlayers._ir.program import Program, Step, Value, values_in

Span: TypeAlias = tuple[int, int]  # the position of the first step, and the one after the last


def inputs_of(program: Program, span: Span) -> list[Value]:
    """The values that these steps read from earlier ones, or from the program's inputs."""
    steps = program.steps[slice(*span)]
    own = {value for step in steps for value in step.writes}
    return list(dict.fromkeys(value for step in steps for value in step.reads if value not in own))


def outputs_of(program: Program, span: Span) -> list[Value]:
    """The results of these steps that are used after them, in the order they are computed."""
    used = {value for step in program.steps[span[1] :] for value in step.reads}
    used.update(values_in(program.outputs))
    return [value for step in program.steps[slice(*span)] for value in step.writes if value in used]


def result_of(program: Program, span: Span) -> Value | tuple[Value, ...]:
    """What these steps give: one value, or a tuple of several."""
    outputs = outputs_of(program, span)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def step_in_place_of(program: Program, name: str, span: Span, layer: Any) -> Step:
    """A call of this layer that reads and gives what the scope's steps do."""
    inputs, outputs = inputs_of(program, span), outputs_of(program, span)
    if len(inputs) != 1 or len(outputs) != 1:
        raise SettingError(
            f"{name!r} cannot be replaced as a whole: it reads {len(inputs)} tensors and gives "
            f"{len(outputs)}, and the file does not say in which order. Replace the parts inside it"
        )
    return Step(layer, (inputs[0],), {}, outputs[0])


def moved(scopes: Mapping[str, Span], positions: Sequence[int | None]) -> dict[str, Span]:
    """The scopes after each step has gone to its new position. One that loses a step is dropped."""
    found = {}
    for name, span in scopes.items():
        new = positions[slice(*span)]
        if len(kept := [position for position in new if position is not None]) == len(new):
            found[name] = (kept[0], kept[-1] + 1)
    return found


def positions_of(kept: Sequence[bool]) -> list[int | None]:
    """The new position of each step once only some are kept."""
    counter = iter(range(len(kept)))
    return [next(counter) if is_kept else None for is_kept in kept]
