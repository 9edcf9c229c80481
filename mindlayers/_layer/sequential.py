"""A chain of layers."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

from mindlayers._core.parameter import Parameter
from mindlayers._dtypes import Precision
from mindlayers._errors import SettingError
from mindlayers._layer.labels import describe_cut
from mindlayers._layer.layer import Ends, Layer, Part
from mindlayers._layer.padding import may_be_padded, run_chain
from mindlayers._layer.probing import Call
from mindlayers._layer.rebuilding import route_to, scope_at
from mindlayers._layer.watching import call_to
from mindlayers._module.module import Outputs, Place
from mindlayers._module.picture_routes import inherit_preparation, note_preparation, only_augments
from mindlayers._tree import leaves


class Sequential(Layer, type="Sequential"):
    """Runs layers one after another. The first gets the inputs, and each passes its output on.

    Give a list or a dict of layers. Each is named by its key, or else by its `name` or position.

    Sequences of different lengths are padded, and each layer that needs to know is told where the
    padding is. A layer whose answers the padding would change is refused.

    >>> from mindlayers import layers as L
    >>> model = Sequential([L.Linear(4, 3), L.Linear(3, 2, name="head")])
    >>> list(model.named_parameters())
    ['0.weight', '0.bias', 'head.weight', 'head.bias']
    """

    layers: list[Layer] | dict[str, Layer]

    _inline = ("layers",)

    if TYPE_CHECKING:  # Without this, a type checker would refuse a list[Linear].

        def __init__(
            self,
            layers: Sequence[Layer] | Mapping[str, Layer],
            *,
            name: str | None = None,
            precision: Precision | None = None,
        ) -> None: ...

    def _construct(self, given: dict[str, Any], fresh: bool) -> None:
        super()._construct(given, fresh)
        if fresh:
            inherit_preparation(self)
        note_preparation(self)

    def forward(self, *inputs: Any, **named: Any) -> Outputs:
        chain = list(self._members.values())
        if not chain:
            return inputs[0] if len(inputs) == 1 else inputs
        if self._chain() and may_be_padded(self, inputs, named):
            return run_chain(self, inputs, named)
        x = chain[0](*inputs, **named)
        for layer in chain[1:]:
            x = layer(x)
        return x

    def _chain(self) -> list[Layer]:
        return list(self._members.values()) if type(self).forward is Sequential.forward else []

    def _positional_inputs(self) -> list[str]:
        return self[0]._positional_inputs() if self._members else []

    def _layers_fed(self, place: Place) -> list[tuple[Layer, Place]]:
        return [(self[0], place)] if self._members else []

    def _find_members(self) -> dict[str, Any]:
        if isinstance(self.layers, dict):
            return dict(self.layers)
        members: dict[str, Any] = {}
        for position, layer in enumerate(self.layers):
            key = layer.name or str(position)
            if members.get(key) is layer:
                key = str(position)
            if key in members:
                raise SettingError(f"expected distinct names, found two layers named {key!r}")
            members[key] = layer
        return members

    @overload  # type: ignore[override]
    def __getitem__(self, key: int) -> Layer: ...
    @overload
    def __getitem__(self, key: slice) -> Sequential: ...
    @overload
    def __getitem__(self, key: str) -> Part: ...
    def __getitem__(self, key: int | str | slice) -> Layer | Parameter:
        """A child by position, a part by dotted name, or a slice that shares these children."""
        note_preparation(self)
        if not isinstance(key, slice) or type(self).forward is not Sequential.forward:
            return super().__getitem__(key)
        self._check_alive()
        piece = self._chain_of(dict(list(self._members.items())[key]), keeps_keys=False)
        kept = range(len(self))[key]
        same_inputs = bool(kept) and all(map(only_augments, self._children()[: kept[0]]))
        describe_cut(piece, self, same_inputs=same_inputs)
        return piece

    def _as_field(self, members: dict[str, Any], keeps_keys: bool = True) -> Any:
        """These members as `layers`: a list if that is what it was, and their keys allow it."""
        own_keys = [layer.name or str(i) for i, layer in enumerate(members.values())]
        is_list = isinstance(self.layers, list) and (not keeps_keys or own_keys == list(members))
        return list(members.values()) if is_list else members

    def _chain_of(self, members: dict[str, Any], keeps_keys: bool = True) -> Sequential:
        layers = self._as_field(members, keeps_keys)
        return Sequential._restore({"layers": layers, "precision": self.precision})

    def _with_parts(self, changed: Mapping[str, Any]) -> Self:
        self._refuse_to_lose_attributes()
        layers = self._as_field({**self._members, **changed})
        return self._restore({**self._values(), "layers": layers})

    def _up_to(self, ends: Ends, call: Call | None) -> Layer:
        if type(self).forward is not Sequential.forward:
            return super()._up_to(ends, call)
        keys = list(self._members)
        parts = [found[0] if (found := scope_at(self, name)) else name for name in leaves(ends)]
        last = max(keys.index(route_to(self, name)[0][1]) for name in parts)
        members = {key: self._members[key] for key in keys[: last + 1]}
        if not isinstance(ends, str):
            return Layer._truncate(self._chain_of(members), ends, call)
        key = keys[last]
        if ends != key:
            inner = call_to(members[key], self._chain_of(members), call)
            members[key] = members[key]._cut_at(ends.removeprefix(f"{key}."), inner)
        return self._chain_of(members)

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Layer]:
        self._check_alive()
        note_preparation(self)
        return iter(list(self._members.values()))

    def __repr__(self) -> str:
        if self._freed_at is not None or not self._members:
            return super().__repr__()
        keyed = isinstance(self.layers, dict)
        rows = (f"{key!r}: " * keyed + f"{layer!r},\n" for key, layer in self._members.items())
        opening, closing = "{}" if keyed else "[]"
        extras = {"name": self.name, "precision": self.precision}
        tail = "".join(f", {key}={value!r}" for key, value in extras.items() if value is not None)
        body = textwrap.indent("".join(rows), "    ")
        return f"{type(self).__name__}({opening}\n{body}{closing}{tail})"


def entry_of(model: Layer) -> Layer:
    """The layer that takes the model's inputs."""
    while isinstance(model, Sequential) and len(model):
        model = model[0]
    return model
