"""The table in which a CUDA kernel takes the place of a portable one."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

OVERRIDES: dict[str, Callable[..., Any]] = {}


def overrides(portable: Callable[..., Any]) -> Callable[[F], F]:
    """Run the decorated function in place of `portable`, unless it returns `NotImplemented`."""

    def register(function: F) -> F:
        OVERRIDES[portable.__name__] = function
        return function

    return register
