"""The example inputs, and the check that a converted model gives PyTorch's outputs for them."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mindlayers._core.structure import leaves, map_leaves, named_leaves
from mindlayers._core.tensor import as_array
from mindlayers._errors import InputError, SettingError

# Relative to the largest output. Deep networks gather this much from the order of their sums.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-3, "float16": 0.03, "bfloat16": 0.1}


class Unsupported(Exception):
    """Why a module cannot be converted in the way that is being tried."""


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def twin(module: Any, visit: Callable[[Any, Any], None]) -> Any:
    """A copy that shares the tensors, so that running it leaves the user's module alone.

    `visit` is given each original module with its copy.
    """
    copies: dict[int, Any] = {}

    def copied(original: Any) -> Any:
        if original is None or id(original) in copies:
            return copies.get(id(original))
        copy = copies[id(original)] = object.__new__(type(original))
        state = vars(copy)
        for name, value in vars(original).items():
            state[name] = value.copy() if isinstance(value, list | dict | set) else value
        state["_modules"] = {name: copied(child) for name, child in original._modules.items()}
        visit(original, copy)
        return copy

    return copied(module)


def for_inference(module: Any) -> Any:
    if isinstance(module, torch.jit.ScriptModule):
        raise SettingError("from_torch: expected the module itself, found its TorchScript")
    return twin(module, lambda original, copy: vars(copy).update(training=False))


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def named_tensors(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The tensors among a call's arguments, in order, by the names that `forward` gives them."""
    declared = inspect.signature(type(module).forward).parameters.values()
    names = [p.name for p in declared if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
    names += [f"input_{place}" for place in range(len(names), len(args))]
    named = named_leaves({**dict(zip(names, args)), **kwargs})
    return {name.replace(".", "_"): x for name, x in named if isinstance(x, torch.Tensor)}


class Example:
    def __init__(self, module: Any, inputs: Any) -> None:
        if isinstance(inputs, torch.Tensor | np.ndarray):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | list):
            raise SettingError(
                f"from_torch: expected a tuple of example inputs, found {type(inputs).__name__}"
            )
        self._given = tuple(inputs)
        self._device = next(module.parameters(), torch.empty(0)).device
        self.outputs = tensors_in(self._run(for_inference(module)))
        if not self.outputs:
            raise InputError("from_torch: expected the module to give tensors, found none")

    def arguments(self) -> tuple[Any, ...]:
        """Fresh copies, as a module may change its inputs in place."""

        def fresh(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return torch.tensor(leaf.copy(), device=self._device)
            return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

        arguments: tuple[Any, ...] = map_leaves(fresh, self._given)
        return arguments

    def _run(self, module: Any) -> Any:
        # PyTorch's fused route for transformers leaves padded positions out.
        fused = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad():
                return module(*self.arguments())
        except Exception as error:
            raise InputError(
                f"from_torch: the module fails on the example inputs: {error}"
            ) from error
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)

    def check(self, outputs: Any) -> None:
        found = [leaf.numpy() for leaf in leaves(outputs) if leaf is not None]
        shapes = [y.shape for y in found], [tuple(y.shape) for y in self.outputs]
        if shapes[0] != shapes[1]:
            raise Unsupported("the outputs have shapes {}, and PyTorch's {}".format(*shapes))
        for ours, theirs in zip(found, self.outputs):
            wanted = as_array(theirs)
            if ours.dtype.kind != wanted.dtype.kind:
                raise Unsupported(f"an output is {ours.dtype}, and PyTorch's {wanted.dtype}")
            largest = max(float(abs(wanted[np.isfinite(wanted)]).max(initial=0)), 0.01)
            tolerance = _TOLERANCES.get(dtype_name(theirs.dtype), 1e-3 * theirs.is_complex())
            if not np.allclose(ours, wanted, 0, tolerance * largest, equal_nan=True):
                raise Unsupported("the outputs differ from PyTorch's, or are random")
