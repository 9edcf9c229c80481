"""Everything about a run that a script or a callback can change, as text by name."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module import drawn, walk
from mindlayers._tree import join, leaves, map_leaves, named_leaves
from mindlayers.serialization.checksums import Hasher
from mindlayers.training._configured import Configured, emptied
from mindlayers.training._order import Layout
from mindlayers.training._setup import Setup

Settings: TypeAlias = dict[str, str]

LAYERS = ("model", "loss", "metrics")
WEIGHTS = "weights"  # the name of a digest of their values
_FROZEN = "the list of frozen weights"


def parts_of(setup: Setup) -> dict[str, Layer | Parameter]:
    """Every layer and parameter of the model, the loss and the metrics, by dotted name."""
    return {
        join(top, path).rstrip("."): part
        for top, layer in named_leaves({name: getattr(setup, name) for name in LAYERS})
        if isinstance(layer, Layer)
        for path, part in walk.walk(layer)
    }


def weights_of(setup: Setup) -> dict[str, Parameter]:
    return {name: p for name, p in parts_of(setup).items() if isinstance(p, Parameter)}


def seeds_of(setup: Setup) -> dict[Parameter, int | None]:
    """The seed of each weight that has not changed since it was drawn, if it had a seed."""
    layers = [
        part for part in leaves([getattr(setup, n) for n in LAYERS]) if isinstance(part, Layer)
    ]
    return {weight: seed for layer in layers for weight, seed in drawn.seeds_in(layer).items()}


@contextmanager
def following_unseeded(setup: Setup, is_saved: bool) -> Iterator[None]:
    """Mark the weights that the block trains as unseeded if any weight was so before it.

    Weights that go into a checkpoint need no seed, as a restart loads them.
    """
    before = {weight for weight, seed in seeds_of(setup).items() if seed is None}
    yield
    if before or is_saved:
        trained = {weight for weight in weights_of(setup).values() if not weight._frozen}
        for layer in setup.model, setup.loss:
            drawn.note_unseeded(layer, set() if is_saved else before | trained)


def digest_of_weights(setup: Setup, seeds: dict[Parameter, int | None] | None = None) -> str:
    """A digest of the weights' values. For a weight in `seeds`, its seed stands in for them."""
    return _digest(weights_of(setup).values(), seeds)


def _digest(weights: Iterable[Parameter], seeds: dict[Parameter, int | None] | None = None) -> str:
    hasher = Hasher()
    for weight in weights:
        if seeds and weight in seeds:
            hasher.update(repr(seeds[weight]).encode())
        else:
            hasher.update(np.ascontiguousarray(weight._host_view()).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def _fields(owner: Configured, path: str = "") -> Iterator[tuple[str, Configured, str]]:
    """Each setting of a trainer and of the parts inside it: its dotted name, owner and field."""
    for field in owner._fields:
        if path or field not in LAYERS:
            yield join(path, field), owner, field
            for inner, leaf in named_leaves(getattr(owner, field), join(path, field)):
                if isinstance(leaf, Configured):
                    yield from _fields(leaf, inner)


def settings_of(setup: Setup) -> Settings:
    """The trainer's and the optimiser's settings, and the state of the weights."""
    parts = parts_of(setup)
    weights = {name: part for name, part in parts.items() if isinstance(part, Parameter)}
    names = {id(weight): name for name, weight in weights.items()}

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Configured):
            return leaf._type or type(leaf).__name__
        return names.get(id(leaf), "a tensor") if isinstance(leaf, Tensor) else leaf

    values = {
        name: map_leaves(plain, emptied(getattr(owner, field)))
        for name, owner, field in _fields(setup)
    }
    if setup.average is None:
        del values["average"]  # so that files from before this setting still match their scripts
    types = {n: p.dtype if isinstance(p, Parameter) else p.precision for n, p in parts.items()}
    values["precision"] = {n: t for n, t in types.items() if t not in (None, "float32")}
    values[_FROZEN] = [name for name, weight in weights.items() if weight._frozen]
    return {**{name: repr(v) for name, v in values.items()}, WEIGHTS: _digest(weights.values())}


def settings_of_layout(layout: Layout) -> Settings:
    names = "the number of rows", *layout._fields[1:]
    return dict(zip(names, map(repr, layout)))


def changes(earlier: Settings, later: Settings) -> Settings:
    return {name: value for name, value in later.items() if earlier.get(name) != value}


def restore(setup: Setup, wanted: Settings) -> None:
    """Assign those settings that are plain values, and the frozen flags. Others stay as they are.

    The text may come from any file. It is only parsed, and each setting checks its value.
    """
    changed = changes(settings_of(setup), wanted)
    unreadable = ValueError, TypeError, SyntaxError, RecursionError, MemoryError
    for name, owner, field in list(_fields(setup)):
        if name in changed:
            with suppress(*unreadable):
                setattr(owner, field, ast.literal_eval(changed[name]))
    if _FROZEN in changed:
        with suppress(*unreadable):
            frozen = set(ast.literal_eval(changed[_FROZEN]))
            for name, weight in weights_of(setup).items():
                weight.trainable = name not in frozen
