"""`fit(resume=True)`: matches a script's calls, one after another, to those in its checkpoint.

A call that the file is past is replayed: the trainer's counters and history move on, but no step is
taken. The trainer is then *behind* the file, and its weights are withheld, as the file has only the
latest ones. The call that reaches the file's state takes it over, and goes on from there.
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from mindlayers._errors import SettingError
from mindlayers._module import withheld
from mindlayers.training import _best, _old_scores, _remaining, _settings, _takeover
from mindlayers.training._calls import Call, Position, summed
from mindlayers.training._fit import Fit
from mindlayers.training._lineage import regular_file
from mindlayers.training._loop import begin
from mindlayers.training._matching import logged_call
from mindlayers.training._ranks import Ranks
from mindlayers.training._remaining import steps_left
from mindlayers.training._run import Run, RunState, Saved
from mindlayers.training._settings import WEIGHTS


def saved_run(
    state: RunState, path: Any, ranks: Ranks, load: Callable[[Any], Run]
) -> tuple[bool, Saved | None]:
    """Whether the file exists, and its run unless the trainer has been through that state.

    Only the first rank reads the file, as the others may be on machines that lack it.
    """
    loaded: list[Run] = []
    path, ahead = os.fspath(path), state.ahead

    def read() -> tuple[bool, bytes | None]:
        exists = ranks.rank == 0 and regular_file(path) is not None
        if exists and not (ahead.path == path if ahead else state.lineage.owns(path)):
            loaded.append(load(path))
            if ranks.count > 1:
                loaded[0].write(copy := io.BytesIO())
                return True, copy.getvalue()
        return exists, None

    exists, content = ranks.together("fit with resume=True", read)[0]
    if content is not None and not loaded:
        loaded.append(load(io.BytesIO(content)))
    return exists, Saved(path, loaded[0]) if loaded else ahead


def check_same_layers(run: Run, saved: Saved) -> None:
    """Refuse a file with other layers. Its model then gets the metadata that it lacks."""
    setup, state = run
    if saved is not state.ahead:
        if (difference := _takeover.difference_of_layers(setup, saved.run.setup)) is not None:
            raise saved.mismatch(f"Comparing the file with the script, they differ at {difference}")
        _old_scores.take_modes(saved.run, run)
    saved.run.setup.model.metadata = {**setup.model.metadata, **saved.run.setup.model.metadata}


def has_work(fit: Fit, saved: Saved | None, is_in_file: bool) -> bool:
    """Whether the call has to train, once the file's part of it is done. It may be refused."""
    if saved is not None and _remaining.has_steps(fit):
        call, has_other_data = logged_call(fit, saved)
        if call is not saved.run.state.log.calls[-1]:
            _replay(fit, saved, call)
            return False
        _reach(fit, saved, call, has_other_data)
    elif _is_earlier_stage(fit):
        return False
    _old_scores.recognise_data(fit)
    if _remaining.has_steps(fit):
        return True
    _remaining.check_is_repeated(fit, is_in_file)
    return False


def _reach(fit: Fit, saved: Saved, call: Call, has_other_data: bool) -> None:
    """Take over the file's state, from which its last call goes on."""
    (setup, state), theirs = fit.run, saved.run.setup
    if steps_left(call.end, fit) == 0:  # the script will again make any changes that it made next
        _settings.restore(theirs, logged := summed(saved.run.state.log.calls))
        if edited := _settings.changes(logged, _settings.settings_of(theirs)):
            raise saved.mismatch(
                f"The saved run changed {min(edited)} between its last fit() and the save"
            )
    _takeover.take_over(fit.run, saved.run)
    withheld.release(_settings.weights_of(setup).values())
    state.ahead, state.data = None, None if has_other_data else state.data
    is_inexact = fit.new_epoch and fit.stream is not None and not fit.stream.repeats()
    fit.new_epoch = has_other_data or is_inexact  # or else the same call goes on, also in mid-epoch
    fit.is_over = call.stopped_by in fit.stop_marks
    fit.run.update_log(call.stopped_by)


def _replay(fit: Fit, saved: Saved, call: Call) -> None:
    """Bring all but the weights and the optimiser's moments to where the logged call ended."""
    (setup, state), optimizer, end = fit.run, fit.setup.optimizer, call.end
    begin(fit)
    if steps_left(end, fit) < 0:  # somewhere among merged calls
        if fit.stream is not None:
            raise saved.mismatch(
                "The saved run trained on ready-made batches, in too many calls of fit() to "
                "match them one by one"
            )
        steps = steps_left(state.position, fit)
        epochs, batch = divmod(state.batch + steps, fit.layout.batch_count)
        end = Position(state.step + steps, state.epoch + epochs, batch)
    for entry in saved.run.state.history[state.epoch : end.epoch]:
        _best.judge(fit, entry, keeps_model=False)
        state.epoch += 1
        state.history.append(entry)
    optimizer._steps += end.step - state.step
    optimizer._updates = optimizer._steps // getattr(optimizer, "accumulate", 1)
    state.step, state.epoch, state.batch = end
    if call.during.keys() - {WEIGHTS}:
        _settings.restore(setup, call.during)
    if saved is not state.ahead:
        lent = _takeover.lend_weights(setup, saved.run.setup)
        withheld.withhold(lent, _why_withheld(repr(saved.path)))
    state.ahead = saved
    fit.run.update_log(None)


def _is_earlier_stage(fit: Fit) -> bool:
    """Whether a trainer from `Trainer.load` is given a call of a stage that its run is past.

    Its weights are then withheld, until a call reaches its state with the settings that it has.
    """
    (setup, state), log = fit.run, fit.state.log
    weights = _settings.weights_of(setup).values()
    if not log.is_loaded:
        return False
    if steps_left(state.position, fit) < 0:
        ends = (call.end for call, after in pairwise(log.calls) if after.before)
        if is_earlier := any(steps_left(end, fit) == 0 for end in ends):
            withheld.withhold(weights, _why_withheld("the loaded run"))
        return is_earlier
    if withheld.holds_any(weights) and (changed := log.changes_for(fit.asked())):
        raise SettingError(
            f"the script has changed {min(changed)} at a point that the loaded run has already "
            "passed. Build the trainer in the script instead of loading it, and pass resume=True "
            "to each call of fit()"
        )
    withheld.release(weights)
    return False


def _why_withheld(checkpoint: str) -> str:
    """Why the model cannot be used now, and what to do."""
    return (
        f"the script is repeating calls of fit() that {checkpoint} has already finished, and the "
        "weights from between those calls were not kept. To use the model between two calls, "
        "give each call a new checkpoint file of its own. For the latest state, use Trainer.load"
    )
