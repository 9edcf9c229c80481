"""Building a model from the recordings of a module and of those inside it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.symbolic import Input, Node, Tracer
from mindlayers._ir.program import Program, Value
from mindlayers._layer.graph import Graph, name_parts
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._torch.calls import is_batch_first
from mindlayers.interop._torch.conditions import Condition, size_check, tied_to
from mindlayers.interop._torch.merging import Merger, outline
from mindlayers.interop._torch.parts import Parts, has_forward_hooks
from mindlayers.interop._torch.recording import CannotStandAlone, Draft, ModuleFault, Recording

# Each training difference: its cause, where it shows, and its modules, or None if unknown.
Differences = list[tuple[str, str, list[Any] | None]]


@dataclass
class Verdicts:
    """What the checks have decided about a draft."""

    # The texts of conditions that need no check, as the model is right where they fail too.
    waived: set[str] = field(default_factory=set)
    waived_in_training: set[str] = field(default_factory=set)
    further: list[Condition] = field(default_factory=list)  # for the whole model
    fixes_axes: bool = False  # whether the model must declare its inputs, to keep an axis fixed
    differences: Differences = field(default_factory=list)


class Assembly:
    def __init__(self, draft: Draft, parts: Parts, verdicts: Verdicts, made: list[Layer]) -> None:
        self.draft, self.parts, self.verdicts, self.made = draft, parts, verdicts, made
        self.built: dict[int, Layer] = {}

    def model(self) -> Layer:
        """The model. A standard module becomes its layer, and a plain chain a `Sequential`."""
        with scope.using(scope.tracer, Tracer(training=True, inline=False)):
            return self._layer(self.parts.root)

    def _layer(self, module: Any) -> Layer:
        if id(module) not in self.built:
            found = [mode[id(module)] for mode in self.draft if id(module) in mode]
            for recording in found:
                for child in _called(recording):
                    self._layer(child)
            self.built[id(module)] = self._build(module, found[0], found[-1])
        return self.built[id(module)]

    def _build(self, module: Any, inference: Recording, training: Recording) -> Layer:
        traces = inference.trace, training.trace
        if len({repr(trace.inputs) for trace in traces}) > 1:
            raise CannotStandAlone(module, "it is given other inputs in training")
        if len({outline(trace.outputs) for trace in traces}) > 1:
            raise ModuleFault(module, "it gives other outputs in training")
        inputs: Any = {x.name: Input(x.shape, x.dtype) for x in inference.trace.inputs}
        given, names = list(inputs.values()), self.parts.names(module, self.built)
        always, in_training = self._conditions(module, inference, training)
        checks = []
        if always or in_training:
            check, arguments = size_check(always, in_training)
            checks.append(Node(check, tuple(arguments), {}, ()))
            names[_unused_name("size_check", names)] = check
            given = [tied_to(x, always) for x in given]
        merger = Merger(given, lambda t: self.built[id(t)] if isinstance(t, nn.Module) else t)
        outputs = merger.merge(*traces)
        program = linearize(inputs, outputs, [*checks, *merger.nodes])
        parts = name_parts(program, names)
        differences = self._differences(module, inference, training)
        must_declare = self.verdicts.fixes_axes and module is self.parts.root
        layer = None if differences or must_declare else self._plain(module, program, parts)
        if layer is None:
            layer = graph = Graph._restore({"parts": parts, "program": program})
            for cause, shows_in in differences.items():
                graph._add_training_difference(cause, shows_in)
        self.made.append(layer)
        return layer

    def _conditions(
        self, module: Any, inference: Recording, training: Recording
    ) -> tuple[list[Condition], list[Condition]]:
        """The conditions to check at every call, and those to check only in training."""
        verdicts = self.verdicts
        further = verdicts.further if module is self.parts.root else []
        always = _needed([*inference.conditions, *further], verdicts.waived)
        settled = verdicts.waived_in_training | {condition.text for condition in always}
        return always, _needed(training.conditions, settled)

    def _differences(
        self, module: Any, inference: Recording, training: Recording
    ) -> dict[str, str]:
        """The training differences whose causes may lie in this module's own steps."""
        found = dict.fromkeys(training.lost_gradients, "training")
        found |= dict.fromkeys(inference.lost_gradients, "gradients")
        inside = set(map(id, self._merged_into(module)))
        for cause, shows_in, modules in self.verdicts.differences:
            if modules is None or not inside.isdisjoint(map(id, modules)):
                found[cause] = shows_in
        return found

    def _merged_into(self, module: Any) -> Iterator[Any]:
        yield module
        for child in module.children():
            if id(child) not in self.built:
                yield from self._merged_into(child)

    def _plain(self, module: Any, program: Program, parts: dict[str, Any]) -> Layer | None:
        """A standard layer or a `Sequential`, if that is all there is to the program."""
        targets = [step.target for step in program.steps]
        if (layer := self.parts.layers.get(id(module))) is not None:
            is_bare = targets == [layer] and not has_forward_hooks(module)
            return layer if is_bare and is_batch_first(module) else None
        chain: Any = [((Value(place),), {}) for place in range(len(parts))], Value(len(parts))
        if (
            type(module).forward is not nn.Sequential.forward
            or list(parts) != list(module._modules)
            or targets != list(parts.values())
            or repr(([step[1:3] for step in program.steps], program.outputs)) != repr(chain)
        ):
            return None
        numbered = list(parts) == [str(place) for place in range(len(parts))]
        return Sequential(targets if numbered else parts)


def _called(recording: Recording) -> list[Any]:
    return [s.target for s in recording.trace.steps if isinstance(s.target, nn.Module)]


def _needed(conditions: Iterable[Condition], settled: set[str]) -> list[Condition]:
    distinct = {c.text: c for c in conditions if c.text not in settled and not c.holds_from(0)}
    return list(distinct.values())


def _unused_name(name: str, taken: dict[str, Any]) -> str:
    return _unused_name(f"{name}_", taken) if name in taken else name
