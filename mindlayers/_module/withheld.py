"""Stops a model from being called, saved or copied while its weights are out of date.

A restarted training script skips the `fit` calls that its checkpoint has already finished. Until it
reaches the checkpoint, the weights are not those that the script expects at that point. They can
still be read, assigned and frozen, because a script may do that between two `fit` calls.
"""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from mindlayers._context import scope
from mindlayers._core.parameter import Parameter
from mindlayers._errors import SettingError
from mindlayers._module.module import Module
from mindlayers._module.walk import parameters_in

_reasons: dict[int, str] = {}  # by each weight's key
_is_ignored = ContextVar("withheld weights may be used", default=False)


def withhold(weights: Iterable[Parameter], reason: str) -> None:
    """Make every layer that holds one of these weights raise `reason` when it is used."""
    for weight in weights:
        if weight._key not in _reasons:
            weakref.finalize(weight, _reasons.pop, weight._key, None)
        _reasons[weight._key] = reason


def release(weights: Iterable[Parameter]) -> None:
    for weight in weights:
        _reasons.pop(weight._key, None)


def holds_any(weights: Iterable[Parameter]) -> bool:
    return any(weight._key in _reasons for weight in weights)


def ignored() -> AbstractContextManager[Any]:
    """Allow withheld weights within the block, for work that needs only the model's structure."""
    return scope.using(_is_ignored, True)


def check(layer: Module) -> None:
    """Raise if the layer holds a withheld weight."""
    if _reasons and not _is_ignored.get():
        for weight in parameters_in(layer).values():
            if (reason := _reasons.get(weight._key)) is not None:
                raise SettingError(reason)
