"""Checks inputs against the signature of `forward`. It is slow, so only doubtful calls use it."""

import inspect
from collections.abc import Callable
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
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
