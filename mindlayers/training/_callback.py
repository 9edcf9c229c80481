"""Hooks into a trainer's loop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mindlayers.serialization.fields import Referenced

if TYPE_CHECKING:
    from mindlayers.training._trainer import Trainer


class Callback(Referenced):
    """Override either method. Both may read the trainer, change settings, `save` or `stop`.

    Callbacks run on every rank, and are not saved.
    """

    def on_step(self, trainer: Trainer) -> None:
        """Called after each step."""

    def on_epoch(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Called after each epoch and its validation, with its entry in the history."""
