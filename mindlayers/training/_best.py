"""Keeps a trainer's best score, its patience and its plateau schedule up to date."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from mindlayers.training._divergence import diverged
from mindlayers.training._monitoring import improves

if TYPE_CHECKING:
    from mindlayers.training._fit import Fit


def starts_anew(fit: Fit) -> bool:
    """Whether the call follows another score than the best so far, or one of other data."""
    trainer = fit.trainer
    return trainer._basis not in (None, fit.followed(trainer.monitor, trainer.mode).basis)


def follow(fit: Fit) -> None:
    """Make the call's score the one that the trainer follows."""
    trainer = fit.trainer
    if starts_anew(fit):
        trainer._best, trainer._to_beat, trainer._best_model, trainer._waited = None, None, None, 0
    trainer._basis = fit.followed(trainer.monitor, trainer.mode).basis


def judge(fit: Fit, scores: dict[str, float], keeps_model: bool) -> None:
    """Take the scores of the epoch that is ending."""
    trainer = fit.trainer
    followed, plateau = fit.followed(trainer.monitor, trainer.mode), trainer._plateau()
    heeded = [followed] if trainer.keep_best or trainer.patience is not None else []
    heeded += [fit.followed(plateau.monitor, plateau.mode)] if plateau else []
    for name, rises, _ in heeded:
        if not improves(scores[name], None, 0, rises):
            raise diverged(trainer._step, f"the monitored score {name} is {scores[name]}")
    follow(fit)
    score, rises = scores[followed.name], followed.rises
    if improves(score, trainer._best and trainer._best[1], 0, rises):
        trainer._best_model = copy.deepcopy(trainer.model) if keeps_model else None
        trainer._best = followed.name, score, trainer._epoch + 1
    if improves(score, trainer._to_beat, trainer.min_delta, rises):
        trainer._to_beat, trainer._waited = score, 0
    else:
        trainer._waited += 1
    if plateau is not None:
        plateau._observe(scores[heeded[-1].name], *heeded[-1][1:])
