"""Constants that passes compute from weights, and that can be computed again when those change."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from mindlayers._backends import Backend, current_backend
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import RESIDUAL, Array
from mindlayers._tree import leaves, map_leaves


class Unusable(Exception):
    """The weights have values for which a pass's rewrite would be wrong."""


class Derived(Tensor):
    """The result of `make(*args)`. A packed weight, or any other object, is a residual."""

    __slots__ = ("_args", "_make", "_sources", "_stamp")

    _args: tuple[Any, ...]
    _make: Callable[..., Any]
    _sources: list[Tensor]  # the tensors among `_args`
    _stamp: list[int]  # their versions when it was computed

    @property
    def recipe(self) -> tuple[str, tuple[Any, ...]]:
        """A function's name and its arguments, as a printed program shows them."""
        if hasattr(self._make, "shown"):
            shown: tuple[str, tuple[Any, ...]] = self._make.shown(*self._args)
            return shown
        return self._make.__name__.lstrip("_"), self._args

    def _on(self, backend: Backend) -> Array:
        return self._data if self._dtype == RESIDUAL else super()._on(backend)

    def _computed(self) -> tuple[Any, Any, str]:
        made = self._make(*self._args)
        if isinstance(made, Tensor):
            return made._held(), made._shape, made._dtype
        return made, (), RESIDUAL

    def refresh(self) -> None:
        """Compute it again if a source has changed. Derived sources have to be fresh already."""
        stamp = [source._version for source in self._sources]
        if stamp != self._stamp:
            data, shape, dtype = self._computed()
            if (shape, dtype) != (self._shape, self._dtype):
                raise Unusable
            self._data, self._stamp, self._version = data, stamp, self._version + 1


# All programs share what follows from the same weights, for as long as any of them holds it.
_shared: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()


def derive(make: Callable[..., Any], *args: Any) -> Derived:
    """`make(*args)` as a constant. The arguments are constant tensors, ops and plain data."""
    key = current_backend(), make, repr(map_leaves(_identity, args))
    derived = _shared.get(key)
    if derived is not None:
        try:
            derived.refresh()
            return derived
        except Unusable:
            pass
    derived = Derived._symbolic((), RESIDUAL)
    derived._make, derived._args = make, args
    derived._sources = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
    derived._stamp = [source._version for source in derived._sources]
    derived._data, derived._shape, derived._dtype = derived._computed()
    _shared[key] = derived
    return derived


def _identity(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return {"tensor": leaf._key}
    is_plain = leaf is None or isinstance(leaf, int | float | complex | str)
    return leaf if is_plain else {"object": id(leaf)}


def derived_in(tree: Any) -> list[Derived]:
    """The derived constants that these leaves need, each after those that it follows from."""
    found: dict[int, Derived] = {}
    pending = list(leaves(tree))
    while pending:
        if type(leaf := pending.pop()) is Derived and leaf._key not in found:
            found[leaf._key] = leaf
            pending.extend(leaf._sources)
    return [found[key] for key in sorted(found)]
