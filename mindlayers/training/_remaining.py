"""Refuses a call of `fit` that would change no weight, and says what to pass instead."""

from __future__ import annotations

from mindlayers._errors import SettingError
from mindlayers.training._best import starts_anew
from mindlayers.training._calls import NEW_EPOCH, Position, summed
from mindlayers.training._descent import Descent
from mindlayers.training._fit import Fit


def steps_left(position: Position, fit: Fit) -> int:
    """How many steps lie between a position and the call's totals. It is negative past them."""
    limits = [] if fit.max_steps is None else [fit.max_steps - position.step]
    if fit.epochs is not None:
        done = 0 if fit.new_epoch and fit.epochs > position.epoch else position.batch
        limits.append((fit.epochs - position.epoch) * fit.layout.batch_count - done)
    return min(limits)


def has_steps(fit: Fit) -> bool:
    """Whether the call has anything to do from where its trainer stands."""
    state, left = fit.state, steps_left(fit.state.position, fit)
    if left == 0:  # the end of the epoch may still be missing
        return state.batch >= fit.layout.batch_count and not fit.new_epoch
    return left > 0 and (starts_anew(fit) or not fit.run.stopped_early)


def check_is_repeated(fit: Fit, is_in_file: bool) -> None:
    """Refuse a call with nothing to do, unless it repeats the one that the run has finished.

    `is_in_file` says that `resume=True` found a state of this run in the checkpoint.
    """
    state, log = fit.state, fit.state.log
    changed = log.changes_for(fit.asked()).keys() & summed(log.calls).keys()
    changed -= {NEW_EPOCH} if fit.validation else {NEW_EPOCH, "validation"}
    is_restart = state.step and (log.is_loaded or is_in_file)
    if changed or not is_restart or steps_left(state.position, fit) < 0:
        raise _nothing_left(fit)


def _nothing_left(fit: Fit) -> SettingError:
    setup, state = fit.run
    if steps_left(state.position, fit) > 0:
        return SettingError(
            f"fit() would take no step, as the run has stopped early: {state.waited} epochs "
            f"brought no better score. To go on, set trainer.patience = "
            f"{state.waited + (setup.patience or 1)}, or None"
        )
    name, asked, done = "epochs", fit.epochs or 0, state.epoch
    if fit.max_steps is not None and fit.max_steps <= state.step:
        name, asked, done = "max_steps", fit.max_steps, state.step
    return SettingError(
        f"fit({name}={asked}) would take no step: {name} counts from the start of the run, which "
        f"has reached {done}. For {asked or 1} more, pass {name}={done + (asked or 1)}"
    )


def check_weights_would_move(fit: Fit) -> None:
    """Refuse steps that only accumulate, or whose rate a finished schedule has brought to zero."""
    state, optimizer = fit.state, fit.setup.optimizer
    steps, is_loaded = steps_left(state.position, fit), state.log.is_loaded
    # `max_steps` asks for a pause at a certain step, and a loaded run may be near its end.
    may_stop_short = fit.max_steps is not None or is_loaded
    needed = optimizer.accumulate - optimizer._held_steps if isinstance(optimizer, Descent) else 1
    if 0 < steps < needed and not may_stop_short:
        more = -(-(needed - steps) // fit.layout.batch_count)
        raise SettingError(
            f"fit() would take {steps} steps, but the optimiser accumulates {needed} before it "
            f"updates. Lower optimizer.accumulate, or pass epochs={(fit.epochs or 0) + more}"
        )
    schedule, update = optimizer.schedule, optimizer._updates
    if schedule is not None and update and steps > 0 and not optimizer._factor():
        was_over = is_loaded and not schedule.factor(update - 1)  # a restart, past it
        if not was_over and not any(map(schedule.factor, range(update, update + steps))):
            raise SettingError(
                f"fit() would change no weight, as {schedule!r} has brought the rate to zero. "
                "Assign a longer schedule to optimizer.schedule, or None"
            )
