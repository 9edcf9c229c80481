"""A chain of layers."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from mindlayers._core.parameter import Parameter
from mindlayers._dtypes import Precision
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer, Part
from mindlayers._layer.padding import may_be_padded, run_chain
from mindlayers._module.module import Outputs, Place

# The metadata that says how to prepare inputs. A slice that starts at the first layer keeps it.
_ABOUT_INPUTS = ("columns", "preprocessing")


class Sequential(Layer, type="Sequential"):
    """Each layer takes the output of the one before; the first takes all the inputs.

    Children are known by their key in a dict, or else by their `name` or position.

    A list of sequences of different lengths is padded, and the mask goes along to each layer that
    needs it, as does a `Tokenizer`'s. A layer that would mix the padding in is refused.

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
        if not isinstance(key, slice) or type(self).forward is not Sequential.forward:
            return super().__getitem__(key)
        self._check_alive()
        keyed = isinstance(self.layers, dict)
        layers = dict(list(self._members.items())[key]) if keyed else self._children()[key]
        same_inputs = range(len(self))[key][:1] == range(1)
        about_inputs = {k: v for k, v in self._metadata.items() if k in _ABOUT_INPUTS}
        return Sequential._restore(
            {"layers": layers, "precision": self.precision},
            copy.deepcopy(about_inputs) if same_inputs else None,
        )

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Layer]:
        self._check_alive()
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
