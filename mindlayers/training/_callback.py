"""Hooks into a trainer's loop."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

from mindlayers._module.ownership import _outside_values
from mindlayers._tree import leaves
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.fields import Referenced

if TYPE_CHECKING:
    from mindlayers.training._trainer import Trainer

_MOST_VALUES = 1000


class Callback(Referenced):
    """Override either method. Both may read the trainer, change settings, `save` or `stop`.

    Callbacks run on every rank, and are not saved.
    """

    def on_step(self, trainer: Trainer) -> None:
        """Called after each step."""

    def on_epoch(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Called after each epoch and its validation, with its entry in the history."""


def stop_mark(callback: Callback, totals: object) -> str:
    """The callback's name, and a digest of the numbers and texts that it starts a call with.

    A restarted call with the same mark would stop at the same step. One whose callback has a new
    deadline, or that asks for more, has another mark.
    """
    variables = [list(_outside_values(hook)) for hook in (callback.on_step, callback.on_epoch)]
    values = islice(leaves([totals, getattr(callback, "__dict__", {}), variables]), _MOST_VALUES)
    plain = [value for value in values if isinstance(value, int | float | str)]
    return f"{type(callback).__name__} {Hasher(repr(plain).encode()).hexdigest()}"
