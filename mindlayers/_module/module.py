"""`Module`: what calling, walking, compiling and saving know about a layer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from mindlayers._core.parameter import Parameter
from mindlayers._core.refcount import Counted
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._ir.program import Program
from mindlayers._module.fields import Field
from mindlayers.serialization.fields import Referenced

Migration: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]
Place: TypeAlias = int | str  # an argument's position or keyword

# What a layer gives when its class does not say: usually one tensor, but perhaps a tuple or a dict.
# A type checker checks each use against `Tensor`, and still lets a subclass declare any other type.
Outputs: TypeAlias = Tensor | Any

# The settings that every layer has. They take effect even where a layer's class is missing.
COMMON_SETTINGS = ("name", "precision")


class Module(Referenced, Counted):
    """The base of `Layer`, for the code that `Layer` itself is built on.

    It holds a layer's state, and the questions that a subclass such as `Graph` may answer in its
    own way. `Declared` adds the constructor, and `Layer` adds the methods that users call.
    """

    _fields: ClassVar[dict[str, Field]] = {}
    _type: ClassVar[str | None] = None  # the name under which files record the class
    _version: ClassVar[int] = 1
    _migrations: ClassVar[Mapping[int, Migration]] = {}
    # Fields whose parts are named without the field's own name: "0.weight", not "layers.0.weight".
    _inline: ClassVar[tuple[str, ...]] = ()
    # Fields that hold a `Program`, which no annotation can declare.
    _program_fields: ClassVar[tuple[str, ...]] = ()
    _is_custom: ClassVar[bool] = False  # a user wrote the class, so `forward` may read anything

    name: str | None
    precision: str | None
    _members: dict[str, Any]  # the child layers and the layer's own parameters, by name
    _metadata: dict[str, Any]
    _cache: dict[str, Any]  # whatever can be worked out again, such as compiled programs
    _host_only = False  # it runs on NumPy, whatever the current device is

    def forward(self, *args: Any, **kwargs: Any) -> Outputs:
        """Compute the outputs with `ops` and child layers. Call the layer itself, not this."""
        raise SettingError("expected the class to define forward()")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def predict(self, /, *arrays: Any, **named: Any) -> Any:
        raise NotImplementedError

    def parameters(self) -> list[Parameter]:
        raise NotImplementedError

    def _values(self) -> dict[str, Any]:
        """Every field's value by name, in the form that `_restore` takes."""
        raise NotImplementedError

    @classmethod
    def _restore(cls, values: dict[str, Any], metadata: dict[str, Any] | None = None) -> Self:
        """Rebuild a layer from checked fields, without converting them or drawing weights."""
        raise NotImplementedError

    def _describe(self) -> str:
        name = self.__dict__.get("name")
        return type(self).__name__ + ("" if name is None else f" {name!r}")

    def _children(self) -> Sequence[Module]:
        """The child layers in order. They are listed once, so that `model[i]` takes no search."""
        children: Sequence[Module] | None = self._cache.get("children")
        if children is None:
            children = tuple(part for part in self._members.values() if isinstance(part, Module))
            if children:  # a layer that is still being built has no members yet
                self._cache["children"] = children
        return children

    def _positional_inputs(self) -> list[str]:
        """The names of the inputs that can be given by position."""
        return positional_names(self.forward)

    def _declared_inputs(self) -> tuple[Input, ...] | None:
        """Symbolic tensors like the inputs, if the layer knows their shapes, as a `Graph` does."""
        return None

    def _layers_fed(self, place: Place) -> Sequence[tuple[Module, Place]]:
        """The children that are known to get this input unchanged, and where each takes it."""
        return []

    def _chain(self) -> Sequence[Module]:
        """The children that run one after another, if that is all that the layer does."""
        return ()

    def _scope_names(self) -> Collection[str]:
        """The names that stand for a run of this layer's steps, and not for one part."""
        return ()

    def _watched_scope(self, name: str) -> object:
        """What stands for this scope when watchers are told of its outputs."""
        raise NotImplementedError

    def _opened_to_new_parts(self, original: Module) -> Module:
        """This variant of `original`, with no fixed sizes for inputs that only new parts read."""
        return self

    def _held_programs(self) -> list[Program]:
        """The programs that `forward` runs, in a layer that holds its computation as data."""
        return [self.__dict__[name] for name in self._program_fields]

    def _saved_settings(self) -> dict[str, Any]:
        """The settings that a file records for this layer."""
        return self._values()

    def _widen_casts(self, narrow: Collection[str], wide: str) -> None:
        """Make a held program's casts to the `narrow` types give at least the `wide` type."""

    def _forget_training_differences(self) -> None:
        """Let a converted `Graph` train. Other layers have nothing to forget."""


def positional_names(function: Callable[..., Any]) -> list[str]:
    """The names of the arguments that a function takes by position."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
