"""A base for `with` blocks whose setting is undone wherever Ctrl-C lands.

Python may raise `KeyboardInterrupt` just after `__enter__` or just as `__exit__` starts, and then
no cleanup runs. However, a `with` statement always drops its bound `__exit__` when it is left.
So a weak reference to that object tells when a block has been left without its cleanup.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")


class _WatchedExit:
    def __get__(self, block: "Block | None", owner: "type[Block]") -> Callable[..., None]:
        if block is None:
            return owner._leave
        leave = partial(block._leave)
        if block._watch is None:
            block._watch = weakref.ref(leave, block._abandon)
        return leave


class Block:
    """A subclass changes a setting in `__enter__`, and changes it back in `_undo`."""

    _watch: weakref.ref[Any] | None = None

    def _undo(self) -> None:
        """Restore the setting. This may run twice, or after only a part of `__enter__`."""
        raise NotImplementedError

    def _leave(self, *failure: Any) -> None:
        self._undo()
        self._watch = None

    def _abandon(self, _: object) -> None:
        self._undo()
        self._watch = None

    if TYPE_CHECKING:

        def __exit__(self, *failure: Any) -> None: ...
    else:
        __exit__ = _WatchedExit()


class Setting(Block, Generic[T]):
    """Gives a context variable a value for the length of the block."""

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value, self._before = variable, value, variable.get()

    def __enter__(self) -> None:
        self._variable.set(self._value)

    def _undo(self) -> None:
        self._variable.set(self._before)
