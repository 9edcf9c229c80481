"""Finds the call in a checkpoint's log that a script is repeating, or says how they differ."""

from __future__ import annotations

from mindlayers.training._calls import PATIENCE, Call, checksum, summed
from mindlayers.training._fit import Fit
from mindlayers.training._remaining import steps_left
from mindlayers.training._run import Saved
from mindlayers.training._settings import WEIGHTS, digest_of_weights, seeds_of

_OTHER_DATA = {
    "rows": "The run has trained on other rows, or on these in another order",
    "validation": "The run was validated on other rows",
}


def logged_call(fit: Fit, saved: Saved) -> tuple[Call, bool]:
    """The entry in which this call ends, and whether the call brings other data than that had."""
    step, calls = fit.state.step, saved.run.state.log.calls
    if step > saved.run.state.step:
        raise saved.mismatch(
            f"The file is at step {saved.run.state.step}, but this trainer is already at step "
            f"{step}"
        )
    number = next((n for n, call in enumerate(calls) if call.end.step > step), len(calls) - 1)
    has_other_data = _check_settings(fit, saved, number)
    if calls[number].merged is None or saved is not fit.state.ahead:
        _check_past(fit, saved, number)
    call = calls[number]
    for later in calls[number + 1 :]:  # one call may stand for several that changed nothing
        if steps_left(call.end, fit) <= 0 or _stops_again(fit, call):
            break
        if changed := later.before or (call.merged and call.before):
            raise saved.mismatch(
                f"The saved run changed {min(changed)} by {_end_of(call)}, and this call would "
                "train past that point without the change"
            )
        call = later
    if steps_left(call.end, fit) < 0 and call.merged is None:
        raise saved.mismatch(
            f"This call would end before {_end_of(call)}, which the same call reached in the "
            "saved run"
        )
    return call, has_other_data


def _end_of(call: Call) -> str:
    return f"step {call.end.step} (epochs={call.end.epoch})"


def _stops_again(fit: Fit, call: Call) -> bool:
    """Whether whatever stopped the logged call early is part of this one."""
    names = {PATIENCE, *(mark.split()[0] for mark in fit.stop_marks)}
    return (call.stopped_by or "").partition(" ")[0] in names


def _check_settings(fit: Fit, saved: Saved, number: int) -> bool:
    """Refuse other settings or data. `new_epoch` lets the last call go on with other data."""
    calls, own = saved.run.state.log.calls, fit.state.log
    call = calls[number]
    mine, theirs = (
        summed(own.calls) | own.changes_for(fit.asked()),
        summed(calls[:number]) | call.before,
    )
    unknown = {WEIGHTS, *(call.before if call.merged else ())}  # the checksum tells, after them
    names = [n for n, value in theirs.items() if n not in unknown and mine.get(n) != value]
    if not names:
        return False
    is_data = call is calls[-1] and steps_left(call.end, fit) > 0 and {*names} <= fit.data.keys()
    if is_data and fit.new_epoch:
        return True
    name, hint = names[0], ", which new_epoch=True would allow" * is_data
    found = f"{name} is {theirs[name]:.200} in the file, and {mine.get(name)!s:.200} here"
    raise saved.mismatch(_OTHER_DATA.get(name, found) + hint)


def _check_past(fit: Fit, saved: Saved, number: int) -> None:
    """Refuse a trainer that has come to this call by another way, or with other weights."""
    (setup, state), calls, own = fit.run, saved.run.state.log.calls, fit.state.log
    call, start = calls[number], calls[number - 1].end.step if number else 0
    is_unchecked = saved is not state.ahead or calls[number - 1].merged is not None
    if start < state.step:  # it has come part of this call's way by itself
        if own.changes_for(fit.asked()) or not fit.run.mark().leads_to(saved.run.mark()):
            raise saved.mismatch(
                f"The saved run and this trainer have trained differently since step {start}"
            )
    elif is_unchecked and checksum(own.calls) != checksum(calls[:number]):
        raise saved.mismatch(f"The saved run had other settings or data before step {start}")
    elif state.ahead is not None:  # so the true weights are not there to compare
        if WEIGHTS not in call.before and WEIGHTS in own.changes_for(fit.asked()):
            raise saved.mismatch(
                f"The script changes the weights at step {start}, but the saved run did not"
            )
    elif fit.ranks.rank == 0:  # whose weights all ranks start from
        weights = digest_of_weights(setup, seeds_of(setup))
        if call.first_weights not in (None, weights):
            raise saved.mismatch(
                f"The saved run had other weights at step {start}, so this script must have "
                "loaded, trained or seeded them differently"
            )
