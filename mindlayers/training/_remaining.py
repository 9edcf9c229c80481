"""Refuses a call of `fit` that would change no weight, and says what to pass instead."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mindlayers._errors import SettingError
from mindlayers.training._descent import Descent

if TYPE_CHECKING:
    from mindlayers.training._fit import Fit
    from mindlayers.training._trainer import Trainer


def steps_left(run: Trainer, fit: Fit) -> int:
    """How many steps lie between a run and the call's totals. It is negative past them."""
    limits = [] if fit.max_steps is None else [fit.max_steps - run._step]
    if fit.epochs is not None:
        done = 0 if fit.new_epoch and fit.epochs > run._epoch else run._batch
        limits.append((fit.epochs - run._epoch) * fit.layout.batch_count - done)
    return min(limits)


def nothing_left(fit: Fit) -> SettingError:
    trainer = fit.trainer
    if steps_left(trainer, fit) > 0:
        return SettingError(
            f"fit() would take no step, as the run has stopped early: {trainer._waited} epochs "
            f"brought no better score. To go on, set trainer.patience = "
            f"{trainer._waited + (trainer.patience or 1)}, or None"
        )
    name, asked, done = "epochs", fit.epochs or 0, trainer._epoch
    if fit.max_steps is not None and fit.max_steps <= trainer._step:
        name, asked, done = "max_steps", fit.max_steps, trainer._step
    return SettingError(
        f"fit({name}={asked}) would take no step: {name} counts from the start of the run, which "
        f"has reached {done}. For {asked or 1} more, pass {name}={done + (asked or 1)}"
    )


def check_weights_would_move(fit: Fit) -> None:
    """Refuse steps that only accumulate, or whose rate a finished schedule has brought to zero."""
    trainer, optimizer, steps = fit.trainer, fit.trainer.optimizer, steps_left(fit.trainer, fit)
    # `max_steps` asks for a pause at a certain step, and a loaded run may be near its end.
    may_stop_short = fit.max_steps is not None or trainer._just_loaded
    needed = optimizer.accumulate - optimizer._held_steps if isinstance(optimizer, Descent) else 1
    if 0 < steps < needed and not may_stop_short:
        more = -(-(needed - steps) // fit.layout.batch_count)
        raise SettingError(
            f"fit() would take {steps} steps, and the optimiser accumulates {needed} before it "
            f"updates. Lower its accumulate, or pass epochs={(fit.epochs or 0) + more}"
        )
    schedule, update = optimizer.schedule, optimizer._updates
    if schedule is not None and update and steps > 0 and not optimizer._factor():
        was_over = trainer._just_loaded and not schedule.factor(update - 1)  # a restart, past it
        if not was_over and not any(map(schedule.factor, range(update, update + steps))):
            raise SettingError(
                f"fit() would change no weight, as {schedule!r} has brought the rate to zero. "
                "Assign a longer schedule to optimizer.schedule, or None"
            )
