"""`fit(resume=True)`: matches a script's calls, one after another, to those in its checkpoint.

A call that the file is past is replayed: the trainer's counters and history move on, but no step is
taken. The trainer is then *behind* the file, and its weights are withheld, as the file has only the
latest ones. The call that reaches the file's state takes it over, and goes on from there.
"""

from __future__ import annotations

import io
import os
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from mindlayers._errors import SettingError
from mindlayers._module import withheld
from mindlayers.training import _best, _remaining, _settings, _takeover, _upgrade
from mindlayers.training._calls import Call, Position, summed
from mindlayers.training._lineage import regular_file
from mindlayers.training._matching import Saved, logged_call
from mindlayers.training._ranks import Ranks
from mindlayers.training._remaining import steps_left
from mindlayers.training._settings import WEIGHTS

if TYPE_CHECKING:
    from mindlayers.training._fit import Fit
    from mindlayers.training._trainer import Trainer


def saved_run(trainer: Trainer, path: Any, ranks: Ranks) -> tuple[bool, Saved | None]:
    """Whether the file exists, and its run unless the trainer has been through that state.

    Only the first rank reads the file, as the others may be on machines that lack it.
    """
    loaded: list[Trainer] = []
    path, ahead = os.fspath(path), trainer._ahead

    def read() -> tuple[bool, bytes | None]:
        exists = ranks.rank == 0 and regular_file(path) is not None
        if exists and not (ahead.path == path if ahead else trainer._lineage.owns(path)):
            loaded.append(trainer.load(path))
            if ranks.count > 1:
                loaded[0]._write(copy := io.BytesIO())
                return True, copy.getvalue()
        return exists, None

    exists, content = ranks.together("fit with resume=True", read)[0]
    if content is not None and not loaded:
        loaded.append(trainer.load(io.BytesIO(content)))
    return exists, Saved(path, loaded[0]) if loaded else ahead


def check_same_layers(trainer: Trainer, saved: Saved) -> None:
    """Refuse a file with other layers. Its model then gets the metadata that it lacks."""
    if saved is not trainer._ahead:
        if (difference := _takeover.difference_of_layers(trainer, saved.run)) is not None:
            raise saved.mismatch(f"The file against the script, at {difference}")
        _upgrade.take_modes(saved.run, trainer)
    saved.run.model.metadata = {**trainer.model.metadata, **saved.run.model.metadata}


def has_work(fit: Fit, saved: Saved | None, is_in_file: bool) -> bool:
    """Whether the call has to train, once the file's part of it is done. It may be refused."""
    if saved is not None and _remaining.has_steps(fit):
        call, has_other_data = logged_call(fit, saved)
        if call is not saved.run._log.calls[-1]:
            _replay(fit, saved, call)
            return False
        _reach(fit, saved, call, has_other_data)
    elif _is_earlier_stage(fit):
        return False
    _upgrade.recognise_data(fit)
    if _remaining.has_steps(fit):
        return True
    _remaining.check_is_repeated(fit, is_in_file)
    return False


def _reach(fit: Fit, saved: Saved, call: Call, has_other_data: bool) -> None:
    """Take over the file's state, from which its last call goes on."""
    trainer, run = fit.trainer, saved.run
    if steps_left(call.end, fit) == 0:  # the script will again make any changes that it made next
        _settings.restore(run, logged := summed(run._log.calls))
        if edited := _settings.changes(logged, _settings.settings_of(run)):
            raise saved.mismatch(f"It was saved with other {min(edited)} than its last fit() left")
    _takeover.take_over(trainer, run)
    withheld.release(_settings.weights_of(trainer).values())
    trainer._ahead, trainer._data = None, None if has_other_data else trainer._data
    fit.new_epoch = has_other_data  # or else the same call goes on, also in mid-epoch
    fit.is_over = call.stopped_by in fit.stop_marks
    trainer._log.update(trainer, call.stopped_by)


def _replay(fit: Fit, saved: Saved, call: Call) -> None:
    """Bring all but the weights and the optimiser's moments to where the logged call ended."""
    trainer, optimizer, end = fit.trainer, fit.trainer.optimizer, call.end
    fit.begin()
    if steps_left(end, fit) < 0:  # somewhere among merged calls
        steps = steps_left(trainer._position, fit)
        epochs, batch = divmod(trainer._batch + steps, fit.layout.batch_count)
        end = Position(trainer._step + steps, trainer._epoch + epochs, batch)
    for entry in saved.run._history[trainer._epoch : end.epoch]:
        _best.judge(fit, entry, keeps_model=False)
        trainer._epoch += 1
        trainer._history.append(entry)
    optimizer._steps += end.step - trainer._step
    optimizer._updates = optimizer._steps // getattr(optimizer, "accumulate", 1)
    trainer._step, trainer._epoch, trainer._batch = end
    if call.during.keys() - {WEIGHTS}:
        _settings.restore(trainer, call.during)
    if saved is not trainer._ahead:
        lent = _takeover.lend_weights(trainer, saved.run)
        withheld.withhold(lent, _why_withheld(repr(saved.path)))
    trainer._ahead = saved
    trainer._log.update(trainer, None)


def _is_earlier_stage(fit: Fit) -> bool:
    """Whether a trainer from `Trainer.load` is given a call of a stage that its run is past.

    Its weights are then withheld, until a call reaches its state with the settings that it has.
    """
    trainer, log = fit.trainer, fit.trainer._log
    weights = _settings.weights_of(trainer).values()
    if not log.is_loaded:
        return False
    if steps_left(trainer._position, fit) < 0:
        ends = (call.end for call, after in pairwise(log.calls) if after.before)
        if is_earlier := any(steps_left(end, fit) == 0 for end in ends):
            withheld.withhold(weights, _why_withheld("the loaded run"))
        return is_earlier
    if withheld.holds_any(weights) and (changed := log.changes_for(fit)):
        raise SettingError(
            f"the script has changed {min(changed)} of a loaded run that was past that point: "
            "build the trainer as at the start, and pass resume=True to each call of fit()"
        )
    withheld.release(weights)
    return False


def _why_withheld(checkpoint: str) -> str:
    """Why the model cannot be used now, and what to do."""
    return (
        f"the script is repeating calls of fit() that {checkpoint} is past, and the weights from "
        "after them were not kept. To use the model between two calls, give each call a new "
        "checkpoint file of its own. For the latest state, use Trainer.load"
    )
