"""Lets the best scores in a checkpoint of version 1 count on, though it says less about them."""

import math

import numpy as np

from mindlayers._errors import SettingError
from mindlayers._module.side_effects import side_effects_undone
from mindlayers.training._evaluation import own_tally, scores_of, tally
from mindlayers.training._fit import Fit
from mindlayers.training._ranks import ALONE
from mindlayers.training._run import Run
from mindlayers.training._scores import Scorer
from mindlayers.training._upgrade import UNKNOWN


def take_modes(saved: Run, script: Run) -> None:
    """Let a resuming script give the `mode` that version 1 guessed from a score's name."""
    if saved.setup.mode == "auto" and _is_old(saved.state.basis):
        saved.setup.mode = script.setup.mode
        saved.load_log([])
    old, new = saved.plateau, script.plateau
    if old and new and old.mode == "auto" and _is_old(old._basis):
        old.mode = new.mode
        saved.load_log([])


def recognise_data(fit: Fit) -> None:
    """Record that the best scores are of this call's data, if they are."""
    fit.state.basis = _recognised(fit, fit.state.basis)
    if (plateau := fit.run.plateau) is not None:
        plateau._basis = _recognised(fit, plateau._basis)


def _is_old(basis: str | None) -> bool:
    return basis is not None and basis.endswith(UNKNOWN)


def _recognised(fit: Fit, basis: str | None) -> str | None:
    if basis is not None and _is_old(basis):
        prefix = "val_" if basis.startswith("val_") else ""
        if (
            prefix in fit.digests
            and not _has_new_meaning(fit, basis)
            and _is_same_data(fit, prefix)
        ):
            return f"{basis.removesuffix(UNKNOWN)}{fit.digests[prefix]}"
    return basis


def _has_new_meaning(fit: Fit, basis: str) -> bool:
    """Whether the score is an accuracy of whole rows, of which version 1 counted each label."""
    setup, name = fit.run.setup, basis.rsplit(" ", 2)[0].removeprefix("val_")
    if name == "loss":
        return False
    scorer, rows = Scorer(setup.loss, setup.metrics), np.arange(min(2, fit.samples.size))
    with side_effects_undone(setup.model, *scorer.layers):
        tally(setup.model, scorer, fit.samples, [fit.samples.take(rows)])
    if scorer.counts_whole_rows(name) and fit.state.best_model is not None and not fit.new_epoch:
        raise SettingError(
            f"this run's best model was chosen by a {name!r} that counted each label, which now "
            "counts whole rows. Save best_model(), and pass new_epoch=True to look for a new best"
        )
    return scorer.counts_whole_rows(name)


def _is_same_data(fit: Fit, prefix: str) -> bool:
    """Whether the weights of some epoch give its validation loss again.

    Where the file has no such weights, the caller's word counts: other data needs `new_epoch`.
    """
    (setup, state), losses = fit.run, dict(enumerate(fit.state.history, 1))
    model, epoch = state.best_model, state.best[2] if state.best else 0
    if model is None:
        model, epoch = setup.model, 0 if state.batch else state.epoch
    if not prefix or fit.validation is None or "val_loss" not in losses.get(epoch, {}):
        return not fit.new_epoch
    samples = fit.validation[1]
    scorer = Scorer(setup.loss, (), samples.size)
    own = own_tally(model, scorer, samples, fit.layout.batch_size, ALONE)
    found = scores_of(scorer, samples, [own])["loss"]
    return math.isclose(found, losses[epoch]["val_loss"], rel_tol=1e-3, abs_tol=1e-7)
