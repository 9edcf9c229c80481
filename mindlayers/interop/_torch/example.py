"""The example inputs, and further inputs made from them for the checks."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from mindlayers._errors import SettingError
from mindlayers._tree import leaves, map_leaves, named_leaves

READS_VALUES = "it reads a tensor's values in Python, as `if x > 0` or `float(x)` does"
# Inputs that, by the convention of transformers, have the shape of one of the others.
_COMPANIONS = {
    "attention_mask": ("input_ids", "input_values"),
    "token_type_ids": ("input_ids",),
    "decoder_attention_mask": ("decoder_input_ids",),
}


class Unsupported(Exception):
    """The module cannot be converted in the way that is being tried. The message says why."""


class Untranslated(Unsupported):
    """No op of ours takes the place of this function, with these arguments."""


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def with_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Containers of the very same classes, holding `function` of each tensor."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = with_tensors(function, item)
        return result
    if isinstance(value, tuple | list):
        items = [with_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return function(value) if isinstance(value, torch.Tensor) else value


def named_tensors(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The tensors among a call's arguments, in order, by the names that `forward` gives them."""
    declared = inspect.signature(type(module).forward).parameters.values()
    names = [p.name for p in declared if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
    names += [f"input_{place}" for place in range(len(names), len(args))]
    named = named_leaves({**dict(zip(names, args)), **kwargs})
    return {name.replace(".", "_"): x for name, x in named if isinstance(x, torch.Tensor)}


def copied(arguments: Any) -> Any:
    """Fresh copies, as a module may change its inputs in place."""
    return map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, arguments)


class Example:
    def __init__(self, module: Any, inputs: Any) -> None:
        if isinstance(inputs, torch.Tensor | np.ndarray):
            inputs = (inputs,)
        self._names: list[str] = []  # of the arguments, if they are given by name
        if isinstance(inputs, Mapping):
            declared = inspect.signature(type(module).forward).parameters
            self._names = list(dict.fromkeys(n for n in (*declared, *inputs) if n in inputs))
            inputs = [inputs[name] for name in self._names]
        if not isinstance(inputs, tuple | list):
            raise SettingError(
                "from_torch: expected a tuple or a dict of example inputs, "
                f"found {type(inputs).__name__}"
            )
        device = next(module.parameters(), torch.empty(0)).device

        def own(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return torch.tensor(leaf.copy(), device=device)
            return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

        self.arguments: tuple[Any, ...] = map_leaves(own, tuple(inputs))
        self.tensors = named_tensors(module, *self._apart(self.arguments))
        # The names of each input's axes, and the size of each axis.
        self.axes = {
            name: [f"{name}_{axis}" if place or axis else "batch" for axis in range(x.ndim)]
            for place, (name, x) in enumerate(self.tensors.items())
        }
        for name, leaders in _COMPANIONS.items():
            for leader in self.tensors.keys() & leaders if name in self.tensors else ():
                if self.tensors[leader].shape == self.tensors[name].shape:
                    self.axes[name] = self.axes[leader]
        if rows := self.axes.get("decoder_input_ids"):
            first = next(iter(self.tensors.values()))
            if first.shape[:1] == self.tensors["decoder_input_ids"].shape[:1]:
                rows[0] = "batch"
        self.sizes: dict[str, int] = {
            axis: size
            for name, x in self.tensors.items()
            for axis, size in zip(self.axes[name], x.shape)
        }

    def _apart(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return ((), dict(zip(self._names, arguments))) if self._names else (arguments, {})

    def call(self, module: Any, arguments: tuple[Any, ...]) -> Any:
        """Call the module with arguments like the example's, in order or by name as those came."""
        args, kwargs = self._apart(arguments)
        return module(*args, **kwargs)

    def like(self, axis: str, *, anywhere: bool = False) -> frozenset[str]:
        """The axes that may have to match this one: those of its size, in its place or anywhere."""
        places = {name: place for names in self.axes.values() for place, name in enumerate(names)}
        return frozenset(
            name
            for name, size in self.sizes.items()
            if size == self.sizes[axis] and (anywhere or places[name] == places[axis])
        )

    def variant(self, sizes: Mapping[str, int], noise: float = 0.0) -> tuple[Any, ...]:
        """The example cut or repeated to other sizes, with noise on its floats.

        The noise is relative to their largest value. It makes an example of zeros show something.
        """
        axes = iter(self.axes.values())
        generator = torch.Generator().manual_seed(0)

        def vary(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            for place, name in enumerate(next(axes)):
                if x.shape[place] not in (0, sizes.get(name, x.shape[place])):
                    rows = torch.arange(sizes[name], device=x.device) % x.shape[place]
                    x = x.index_select(place, rows)
            if noise and x.is_floating_point() and x.numel():
                scale = noise * (x.nan_to_num(0, 0, 0).abs().max().item() or 1)
                x = x + (torch.rand(x.shape, generator=generator) * scale).to(x)
            return x

        varied: tuple[Any, ...] = map_leaves(vary, self.arguments)
        return varied
