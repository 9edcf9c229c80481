"""What a portable file records about a custom layer, so that it can run without its class."""

from typing import Any, ClassVar, NamedTuple

from mindlayers._ir.program import Program, Value
from mindlayers._module.module import Module, Place
from mindlayers._module.walk import layers_reading
from mindlayers._tree import named_leaves


class TracedCall(NamedTuple):
    """One way in which a layer is called, and what it then does in each mode."""

    arguments: dict[str, Any]  # as `flat_arguments` gives them, with a `Value` for each tensor
    inference: Program
    training: Program


class StandIn(Module):
    """The base of `PortableLayer`, with the fields that saving and loading use."""

    _layer_class: ClassVar[type["StandIn"]]  # `PortableLayer`, which sets this

    saved_type: str
    saved_version: int
    settings: dict[str, Any]
    calls: tuple[TracedCall, ...]

    def _held_programs(self) -> list[Program]:
        return [program for call in self.calls for program in (call.inference, call.training)]

    def _layers_fed(self, place: Place) -> list[tuple[Module, Place]]:
        return [
            fed
            for call in self.calls
            if type(value := call.arguments.get(str(place))) is Value
            for fed in layers_reading(call.inference, value)
        ]

    def _saved_settings(self) -> dict[str, Any]:
        values = self._values()
        return {"name": values["name"], "precision": values["precision"], **self.settings}


def flat_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every leaf of a call's arguments, by its dotted position or keyword."""
    return dict([*named_leaves(args), *named_leaves(kwargs)])
