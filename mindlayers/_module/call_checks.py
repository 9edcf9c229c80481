"""Checks inputs against the signature of `forward`. It is slow, so only doubtful calls use it."""

import inspect
from collections.abc import Callable
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._module.module import Module
from mindlayers.serialization.field_types import show


class _CallError(InputError, TypeError):
    """Inputs that do not fit the signature of `forward`."""


def check_call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse arguments that `forward` does not take, and non-arrays where it expects a `Tensor`."""
    signature = _signature(forward)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        expected = ", ".join(signature.parameters)
        raise _CallError(
            f"expected the inputs ({expected}), found {len(args) + len(kwargs)}: {error}"
        ) from None
    for name, value in given.items():
        parameter = signature.parameters[name]
        wanted = parameter.annotation
        one = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if one and wanted in (Tensor, Tensor | None) and not isinstance(value, wanted):
            raise not_an_array(name, value)


def outputs_by_name(layer: Module, outputs: dict[Any, Any]) -> dict[str, Any] | None:
    """The entries of another layer's dict of outputs that this layer takes by name.

    None means that the layer takes the dict whole, as its one argument.
    """
    if not all(isinstance(value, Tensor) for value in outputs.values()):
        return None
    if layer._declared_inputs() is not None:
        names = layer._positional_inputs()
        return {name: outputs[name] for name in names} if outputs.keys() >= set(names) else None
    if "parameters of forward" not in layer._cache:
        layer._cache["parameters of forward"] = dict(_signature(layer.forward).parameters)
    parameters: dict[str, inspect.Parameter] = layer._cache["parameters of forward"]
    first = next(iter(parameters.values()), None)
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    if first is None or first.name not in outputs or first.kind not in by_name:
        return None
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return outputs
    named = {name: value for name, value in outputs.items() if name in parameters}
    # `forward(self, x)` may well want the whole of {"x": ..., "y": ...}.
    is_meant = len(named) > 1 or first.annotation is Tensor or first.name == "input_ids"
    return named if is_meant else None


def _signature(forward: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(forward, eval_str=True)
    except Exception:  # an annotation that only a type checker can resolve
        return inspect.signature(forward)


def not_an_array(name: str, value: object) -> InputError:
    found = f"a {type(value).__name__}" if isinstance(value, tuple | list | dict) else show(value)
    if isinstance(value, tuple) and value and isinstance(value[0], Tensor):
        found += f" of {len(value)}: pick one of a layer's outputs, as in layer(x)[0]"
    elif isinstance(value, tuple):
        found += ", which stands for several inputs: write one array's numbers as a list"
    return _CallError(f"expected an array as {name}, found {found}")
