"""Which of a module's tensors share memory.

Our tensors never do, so a change in place reaches only the one that it was made through. The others
are then out of date, and reading one would give a model that is right for the example at best.
"""

from typing import Any

import torch

from mindlayers._tree import leaves
from mindlayers.interop._torch.example import Unsupported, tensors_in

_MAY_GIVE_VIEWS = frozenset(
    """
    H T broadcast_to chunk contiguous data detach expand expand_as flatten mH moveaxis movedim mT
    permute reshape reshape_as select split squeeze swapaxes t transpose unbind unflatten unsqueeze
    view view_as
    """.split()  # noqa: SIM905
)


def may_give_views(name: str, args: tuple[Any, ...]) -> bool:
    if name != "getitem":
        return name in _MAY_GIVE_VIEWS
    parts = args[1] if isinstance(args[1], tuple) else args[1:]
    return not any(isinstance(part, torch.Tensor | list) for part in parts)


class Aliases:
    def __init__(self) -> None:
        # All by id. The tensors are kept, so that no id is used twice.
        self._sharers: dict[int, list[Any]] = {}
        self._changed_through: dict[int, set[int]] = {}
        self._items: dict[int, tuple[int, int, Any]] = {}

    def share(self, source: Any, views: Any) -> None:
        sharers = self._sharers.setdefault(id(source), [source])
        for view in tensors_in(views):
            if id(view) not in self._sharers:
                self._sharers[id(view)] = sharers
                sharers.append(view)

    def is_shared(self, tensor: Any) -> bool:
        return len(self._sharers.get(id(tensor), ())) > 1

    def note_item(self, source: Any, key: Any, item: Any) -> None:
        self._items[id(item)] = id(source), id(key), key

    def note_change(self, tensor: Any) -> None:
        for other in self._sharers.get(id(tensor), ()):
            if other is not tensor:
                self._changed_through.setdefault(id(other), set()).add(id(tensor))

    def note_same(self, first: Any, second: Any) -> None:
        """Both tensors have been given the same change, so neither outdates the other."""
        for one, other in (first, second), (second, first):
            self._changed_through.get(id(one), set()).discard(id(other))

    def note_assignment(self, target: Any, key: Any, value: Any) -> None:
        """`x[key] += y` changes the item and then assigns it, which brings `x` up to date."""
        is_own_item = self._items.get(id(value), ())[:2] == (id(target), id(key))
        if is_own_item and self._changed_through.get(id(target)) == {id(value)}:
            del self._changed_through[id(target)]

    def require_current(self, value: Any) -> None:
        if any(self._changed_through.get(id(leaf)) for leaf in leaves(value)):
            raise Unsupported("it reads a tensor that was changed in place through a view")
