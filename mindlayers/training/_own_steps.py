"""Wraps the `step` of a user's optimiser, so that it behaves as a built-in one does."""

import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from mindlayers._errors import SettingError
from mindlayers._module.registry import is_built_in

# `current_lr` stands for these two settings.
_READ_THROUGH = {"lr": "current_lr", "schedule": "current_lr"}


def supervised(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, run through the optimiser's `_supervise` unless a subclass's step is calling it."""

    @functools.wraps(step)
    def outermost(self: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        if self._supervising:
            return step(self, gradients, *args, **kwargs)
        _refuse_unread_settings(self)
        try:
            self._supervising = True
            return self._supervise(lambda given: step(self, given, *args, **kwargs), gradients)
        finally:
            self._supervising = False

    return outermost


def _refuse_unread_settings(optimizer: Any) -> None:
    """Refuse an inherited setting that is in use, but that the subclass's code never mentions."""
    kind: Any = type(optimizer)
    base = next(base for base in kind.__mro__ if is_built_in(base))
    names = _names_used(kind)
    if "step" in names and hasattr(base, "_rule"):
        return  # it calls the built-in step, which applies every setting
    for name, field in base._fields.items():
        in_use = (value := getattr(optimizer, name)) != field.default_value() and value != []
        if in_use and name != "loss_scale" and not names & {name, _READ_THROUGH.get(name)}:
            raise SettingError(
                f"{kind.__name__}.step never reads self.{_READ_THROUGH.get(name, name)}, so "
                f"{name}={value!r:.60} would have no effect: apply it there, or leave it out"
            )


@functools.cache
def _names_used(kind: type) -> frozenset[str]:
    """The attribute names and strings in the methods that the user wrote for this class."""
    members = (m for base in kind.__mro__ if not is_built_in(base) for m in vars(base).values())
    seen: set[CodeType] = set()
    return frozenset(name for member in members for name in _names_in(member, seen))


def _names_in(function: Any, seen: set[CodeType]) -> Iterator[str]:
    """The names in a function or a property, and in the functions of its module that it calls."""
    for wrapper in ("fget", "__func__", "__wrapped__"):
        function = getattr(function, wrapper, function)
    pending = [getattr(function, "__code__", None)]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
            called = function.__globals__.get(item)
            if getattr(called, "__globals__", None) is function.__globals__:
                yield from _names_in(called, seen)
        elif isinstance(item, tuple):
            pending += item
        elif isinstance(item, CodeType) and item not in seen:
            seen.add(item)
            pending += [*item.co_names, *item.co_consts]
