"""Schedules, which multiply an optimiser's rates by a factor that changes as it works."""

import math
from dataclasses import KW_ONLY
from typing import Any, Literal

from mindlayers._errors import SettingError
from mindlayers.serialization.fields import Count, Size, checked_argument
from mindlayers.training._configured import Configured, Fraction, Rate
from mindlayers.training._metrics import built_in_metric_rises
from mindlayers.training._monitoring import improves, rising


class Schedule(Configured):
    """The base of learning-rate schedules. For your own, declare fields and define `factor`.

    A schedule is saved like a layer, so give its class a `type`.

    >>> class InverseRoot(Schedule, type="example.InverseRoot"):
    ...     scale: float = 1.0
    ...     def factor(self, update):
    ...         return (1 + update / self.scale) ** -0.5
    >>> InverseRoot().factor(3)
    0.5
    """

    def factor(self, update: int) -> float:
        """The factor on the learning rates in this update. Updates are counted from 0."""
        raise SettingError(f"{type(self).__name__}: expected the class to define factor()")

    def _plateau(self) -> "PlateauSchedule | None":
        """The part of this schedule that follows a score."""
        return None


class StepSchedule(Schedule, type="StepSchedule"):
    """Multiply the learning rate by `gamma` after every `step_size` updates.

    >>> [StepSchedule(2, gamma=0.5).factor(update) for update in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    step_size: Size
    gamma: Fraction = 0.1

    def factor(self, update: int) -> float:
        return self.gamma ** (update // self.step_size)


class CosineSchedule(Schedule, type="CosineSchedule"):
    """Lower the learning rate along half a cosine, to `final` times itself after `steps` updates.

    >>> [CosineSchedule(2).factor(update) for update in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """

    steps: Size
    final: Rate = 0.0

    def factor(self, update: int) -> float:
        height = (1 + math.cos(math.pi * min(update / self.steps, 1))) / 2
        return self.final + (1 - self.final) * height


class WarmupSchedule(Schedule, type="WarmupSchedule"):
    """Raise the learning rate evenly over `steps` updates, and then follow the schedule `then`.

    >>> [WarmupSchedule(2, then=StepSchedule(1, 0.5)).factor(update) for update in range(4)]
    [0.5, 1.0, 1.0, 0.5]
    """

    steps: Count
    then: Schedule | None = None

    def factor(self, update: int) -> float:
        if update < self.steps:
            return (update + 1) / self.steps
        return 1.0 if self.then is None else self.then.factor(update - self.steps)

    def _plateau(self) -> "PlateauSchedule | None":
        return None if self.then is None else self.then._plateau()


class PlateauSchedule(Schedule, type="PlateauSchedule"):
    """Multiply the learning rate by `gamma` whenever a score has stopped improving.

    That is when more than `patience` scores in a row have not beaten the best by the fraction
    `threshold`. After each cut, the next `cooldown` scores do not count against the patience. The
    factor on the rate never falls below `minimum`.

    A trainer reports the score `monitor` after each epoch. The default is "val_loss", or "loss"
    without validation. For your own metric, also give `mode`. In your own loop, call `observe`.

    >>> schedule = PlateauSchedule(gamma=0.5, patience=1)
    >>> for score in (1.0, 1.1, 1.2):
    ...     schedule.observe(score)
    >>> schedule.factor(0)
    0.5
    """

    gamma: Fraction = 0.1
    patience: Count = 10
    _: KW_ONLY
    threshold: Rate = 1e-4
    cooldown: Count = 0
    minimum: Fraction = 0.0
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"

    _saved = {
        "factor": Fraction,
        "best": float | None,
        "basis": str | None,
        "waited": Count,
        "resting": Count,
    }

    def _start(self) -> None:
        self._factor = 1.0
        self._best: float | None = None
        self._basis: str | None = None  # which score the best one is, and of which data
        self._waited = self._resting = 0

    def factor(self, update: int) -> float:
        return self._factor

    def observe(self, score: Any) -> None:
        """Report the latest score, which may lower the rate. A trainer does this by itself."""
        score = checked_argument("score", score.item() if hasattr(score, "item") else score, float)
        name = (self.monitor or "loss").removeprefix("val_")
        natural = False if name == "loss" else built_in_metric_rises(name)
        rises = rising(self.mode, natural, self.monitor)
        self._observe(score, rises, f"{self.monitor} {'max' if rises else 'min'}")

    def _observe(self, score: float, rises: bool, basis: str) -> None:
        if self._basis not in (None, basis):
            self._best, self._waited = None, 0
        self._basis = basis
        if improves(score, self._best, self.threshold * abs(self._best or 0), rises):
            self._best, self._waited = score, 0
        else:
            self._waited += 1
        if self._resting:
            self._resting, self._waited = self._resting - 1, 0
        if self._waited > self.patience:
            self._factor = max(self._factor * self.gamma, self.minimum)
            self._resting, self._waited = self.cooldown, 0

    def _plateau(self) -> "PlateauSchedule":
        return self
