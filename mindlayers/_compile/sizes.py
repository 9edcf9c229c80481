"""Chooses which sizes of a call are free in its trace, and which of them share one name."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from mindlayers._ir.guards import Guards

Freedom = Literal["all", "batch", "none"]
# What is tried in turn, until the model can be traced.
FREEDOMS: tuple[Freedom, ...] = "all", "batch", "none"

_LARGEST_AXIS_NUMBER = 4


class Layout(NamedTuple):
    """Describes the *sizes* of a call: the inputs' shapes in a row, and then any other numbers.

    A user's `forward` runs on real sizes, so its ops only show them as numbers.
    """

    ranks: Sequence[int]  # of the inputs
    # Positions among the sizes of the numbers that may well be the batch size, or another axis's.
    maybe_batch: Collection[int] = ()
    maybe_axis: Collection[int] = ()

    @property
    def axes(self) -> int:
        return sum(self.ranks)

    @property
    def starts(self) -> list[int]:
        """The position of each input's first axis."""
        return [sum(self.ranks[:place]) for place in range(len(self.ranks))]

    def shapes(self, sizes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(sizes[start : start + rank]) for start, rank in zip(self.starts, self.ranks)]


def guarded_sizes(
    guards: Guards, layout: Layout, calls: Sequence[Sequence[Any]], freedom: Freedom
) -> list[Any]:
    """The sizes of the last of these calls, with a guarded size for each that is to be free.

    Sizes that have been equal in all the calls may share a name. A wrong guess costs one more
    trace, and never a wrong result, since a plan checks all that it has assumed.
    """
    histories = list(zip(*calls))
    axes = histories[: layout.axes]
    maybe_batch = {*layout.maybe_batch, *(s for s, n in zip(layout.starts, layout.ranks) if n)}
    sizes: list[Any] = []
    for position, history in enumerate(histories):
        value, varies = history[-1], len(set(history)) > 1
        is_batch = bool(axes) and position in maybe_batch and history == histories[0]
        like: int | None = None  # the first position with the same name
        if is_batch or position < len(axes):
            like = 0 if is_batch else position
        elif type(value) is not int:
            like = position if varies else None
        elif varies:
            like = next(i for i, h in enumerate(histories) if h == history and type(h[-1]) is int)
        elif position in layout.maybe_axis and value > _LARGEST_AXIS_NUMBER and history in axes[1:]:
            like = axes.index(history, 1)
        if like is None or freedom == "none" or (freedom == "batch" and like != 0):
            sizes.append(value)
        else:
            sizes.append(sizes[like] if like < position else guards.new_size(f"#{like}", value))
    return sizes
