"""Keeps a trainer's best score, its patience and its plateau schedule up to date."""

from __future__ import annotations

import copy

from mindlayers.training._divergence import diverged
from mindlayers.training._fit import Fit
from mindlayers.training._monitoring import improves


def starts_anew(fit: Fit) -> bool:
    """Whether the call monitors another score, or other data, than the best score came from."""
    setup, state = fit.run
    return state.basis not in (None, fit.followed(setup.monitor, setup.mode).basis)


def follow(fit: Fit) -> None:
    """Monitor this call's score from now on, and forget a best that cannot be compared with it."""
    setup, state = fit.run
    if starts_anew(fit):
        state.best, state.to_beat, state.best_model, state.waited = None, None, None, 0
    state.basis = fit.followed(setup.monitor, setup.mode).basis


def judge(fit: Fit, scores: dict[str, float], keeps_model: bool) -> None:
    """Update the best score, the patience and the plateau schedule from an epoch's scores."""
    setup, state = fit.run
    followed, plateau = fit.followed(setup.monitor, setup.mode), fit.run.plateau
    heeded = [followed] if setup.keep_best or setup.patience is not None else []
    heeded += [fit.followed(plateau.monitor, plateau.mode)] if plateau else []
    for name, rises, _ in heeded:
        if not improves(scores[name], None, 0, rises):
            raise diverged(state.step, f"the monitored score {name} is {scores[name]}")
    follow(fit)
    score, rises = scores[followed.name], followed.rises
    if improves(score, state.best and state.best[1], 0, rises):
        state.best_model = copy.deepcopy(setup.model) if keeps_model else None
        state.best = followed.name, score, state.epoch + 1
    if improves(score, state.to_beat, setup.min_delta, rises):
        state.to_beat, state.waited = score, 0
    else:
        state.waited += 1
    if plateau is not None:
        plateau._observe(scores[heeded[-1].name], *heeded[-1][1:])
