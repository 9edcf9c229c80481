"""Which of a module's tensors share memory.

Our tensors never do. So a change in place is written back into the tensor of which it is a view,
and any other view of that is taken afresh when it is next read.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.overrides import TorchFunctionMode

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import count
from mindlayers.interop._torch.example import Unsupported

_VIEWS = frozenset(
    """
    H T alias broadcast_to chunk data detach diagonal expand expand_as mH moveaxis movedim mT narrow
    permute select slice split split_with_sizes squeeze swapaxes t transpose unbind unflatten unfold
    unsqueeze view view_as
    """.split()  # noqa: SIM905
)
# Whether these give a view or a copy depends on how the tensor lies in memory.
_VIEWS_AT_TIMES = frozenset(("contiguous", "flatten", "reshape", "reshape_as"))

Place = tuple[Any, ...]  # a function's name, and where the module's code calls it
Sharing = dict[Place, set[bool]]


class NeedsSharing(Exception):
    """A tensor was changed in place, and only a real run can tell which others are its views."""


def may_give_views(name: str, args: tuple[Any, ...]) -> bool:
    """Whether PyTorch's function of this name may give a view for such arguments."""
    if name != "getitem":
        return name in _VIEWS or name in _VIEWS_AT_TIMES
    parts = args[1] if isinstance(args[1], tuple) else args[1:]
    return not any(isinstance(part, list) or getattr(part, "_shape", ()) != () for part in parts)


def place_of(name: str) -> Place | None:
    """Where the module is calling this function, if that does not always give a view."""
    if name not in _VIEWS_AT_TIMES:
        return None
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "mindlayers.")):
        frame = frame.f_back
    return (name, frame.f_code, frame.f_lineno) if frame else (name,)


class SharingWatch(TorchFunctionMode):  # type: ignore[misc]
    """Notes in a real run which calls of `reshape` and its like give views."""

    def __init__(self) -> None:
        super().__init__()
        self.sharing: Sharing = defaultdict(set)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if args and (place := place_of(function.__name__)):
            self.sharing[place].add(result.data_ptr() == args[0].data_ptr())
        return result


@dataclass
class View:
    source: Any
    # Takes the view of a value of the source. It is an error where that cannot be done.
    take: Callable[[Tensor], Tensor] | Exception
    is_whole: bool = False  # it has the source's values in the same shape
    is_detached: bool = False
    place: Place | None = None
    key: Any = None  # of `source[key]`

    def written_back(self, source: Tensor, value: Tensor) -> Tensor:
        """The source after the view has been given this value."""
        assert callable(self.take)
        if self.is_whole:
            return value
        places = self.take(ops.arange(count(source.shape)).reshape(source.shape))
        return ops.scatter(ops.flatten(source), places, value).reshape(source.shape)


class Aliases:
    """Tracks which tensors are views of which, by id. It keeps them alive, so no id is reused."""

    def __init__(self, sharing: Sharing | None) -> None:
        self._sharing = sharing
        self._views: dict[int, View] = {}
        self._viewers: dict[int, list[Any]] = defaultdict(list)
        self.outdated: set[int] = set()
        self.unreadable: dict[int, Exception] = {}  # each with what reading it raises

    def add(self, tensor: Any, view: View) -> None:
        if tensor is not view.source and id(tensor) not in self._views:
            self._views[id(tensor)] = view
            self._viewers[id(view.source)].append(tensor)

    def root_of(self, tensor: Any) -> Any:
        view = self._views.get(id(tensor))
        return tensor if view is None else self.root_of(view.source)

    def is_item(self, tensor: Any, source: Any, key: Any) -> bool:
        """Whether it is `source[key]`, as in `x[key] += y`, which assigns it after changing it."""
        view = self._views.get(id(tensor))
        return view is not None and view.source is source and view.key is key is not None

    def view_of(self, tensor: Any) -> View | None:
        """How a tensor shares another's memory, if it does."""
        view = self._views.get(id(tensor))
        if view is None or view.place is None:
            return view
        if self._sharing is None:
            raise NeedsSharing
        seen = self._sharing.get(view.place, set())
        if len(seen) != 1:
            reason = (
                f"it changes a tensor in place after a {view.place[0]} that may or may not copy"
            )
            return View(view.source, Unsupported(reason))
        return view if True in seen else None

    def note_change(self, tensor: Any, through: Any = None) -> None:
        """Mark the views of a changed tensor as outdated, except the one that changed it."""
        for other in self._viewers[id(tensor)]:
            if other is not through and (view := self.view_of(other)) is not None:
                if isinstance(view.take, Exception):
                    self.spoil(other, view.take)
                else:
                    self.outdated.add(id(other))
                    self.note_change(other)

    def spoil(self, tensor: Any, error: Exception, but: Any = None) -> None:
        """Make it an error to read a tensor or its views."""
        self.unreadable.update((id(other), error) for other in self._family(tensor, but))

    def _family(self, tensor: Any, but: Any) -> Iterator[Any]:
        if tensor is not but:
            yield tensor
            for other in self._viewers[id(tensor)]:
                yield from self._family(other, but)

    def move(self, tensor: Any, to: Any) -> None:
        """Let another tensor take this one's place among the views."""
        if (view := self._views.pop(id(tensor), None)) is not None:
            viewers = self._viewers[id(view.source)]
            viewers[:] = [other for other in viewers if other is not tensor]
            self.add(to, view)
        self._viewers[id(to)] = self._viewers.pop(id(tensor), [])
        for other in self._viewers[id(to)]:
            self._views[id(other)].source = to
