import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import mindlayers as ml
from mindlayers import training as T


def their_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2.0)


def warm_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 1 / 4, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 8),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (T.StepSchedule(3, 0.5), lambda o: lr_scheduler.StepLR(o, 3, 0.5)),
        (T.CosineSchedule(11, 0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 11, 0.2)),
        (T.WarmupSchedule(4, T.CosineSchedule(8)), warm_cosine),
    ],
)
def test_rates_match_pytorch(ours, theirs):
    weight, sgd, peer = ml.Parameter(0.0), T.SGD(2.0, schedule=ours), their_optimizer()
    schedule = theirs(peer)
    for _ in range(12):
        rate, before = peer.param_groups[0]["lr"], weight.item()
        assert sgd.current_lr == pytest.approx(rate)
        sgd.step({weight: 1.0})
        assert before - weight.item() == pytest.approx(rate)
        peer.step()
        schedule.step()


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_matches_pytorch(mode):
    shared = {"patience": 1, "threshold": 0.05, "cooldown": 2, "mode": mode}
    ours, peer = T.PlateauSchedule(0.5, minimum=0.02, **shared), their_optimizer()
    theirs = lr_scheduler.ReduceLROnPlateau(peer, factor=0.5, min_lr=0.04, **shared)
    for score in np.random.default_rng(0).uniform(1, 2, 40):
        ours.observe(score)
        theirs.step(score)
        assert 2 * ours.factor(0) == pytest.approx(peer.param_groups[0]["lr"])
    assert ours.factor(0) == 0.02


@pytest.mark.parametrize("first", [np.inf, np.nan])
def test_plateau_recovers_from_a_first_score_that_is_not_finite(first):
    ours, peer = T.PlateauSchedule(0.5, patience=1), their_optimizer()
    theirs = lr_scheduler.ReduceLROnPlateau(peer, factor=0.5, patience=1)
    for score in first, 3.0, 2.0, 1.0, 1.0, 1.0:
        ours.observe(score)
        theirs.step(score)
        assert 2 * ours.factor(0) == peer.param_groups[0]["lr"]
    assert ours.factor(0) == 0.5


def test_a_schedule_of_ones_own_is_saved_by_its_type(tmp_path):
    class Halving(T.Schedule, type="tests.Halving"):
        every: int

        def factor(self, update):
            return 0.5 ** (update // self.every)

    class Nameless(Halving):
        pass

    model, path = ml.layers.Linear(1, 1), tmp_path / "run.json"
    T.save(path, model, T.SGD(schedule=Halving(3)))
    assert repr(T.load(path)[1].schedule) == "Halving(every=3)"
    with pytest.raises(ml.FormatError, match="Nameless cannot be saved without a type"):
        T.save(path, model, T.SGD(schedule=Nameless(3)))


def test_a_bad_factor_changes_nothing():
    class Broken(T.Schedule):
        def factor(self, update):
            return float("nan")

    weight = ml.Parameter(1.0)
    with pytest.raises(ml.SettingError, match=r"Broken\.factor: expected a number"):
        T.SGD(schedule=Broken()).step({weight: 1.0})
    assert weight.item() == 1
