"""Weights count in a loss and its gradient as they do in Keras."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers.training._weighting import one_number
from tests.training import runs

RANDOM = np.random.default_rng(0)
Z, P, W = RANDOM.normal(size=(6, 3)), RANDOM.dirichlet([1, 1, 1], 6), RANDOM.random(6) * 3
LABELS, BY_CLASS = np.array([0, 2, -100, 1, 2, 0]), (1.0, 3.0, 0.5)


class Squares(ml.Layer):
    def forward(self, z, y):
        return ((z - y) ** 2).sum(axis=1)


def smoothed(z, y, reduction):
    weight = torch.tensor(BY_CLASS, dtype=z.dtype)
    return F.cross_entropy(z, y, weight, reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("loss", "reference", "z", "y", "divisor"),
    [
        (L.MSELoss(), F.mse_loss, Z, P, 18),
        (L.L1Loss("sum"), F.l1_loss, Z, P, 1),
        (L.HuberLoss(), F.huber_loss, Z, P, 18),
        (L.BCELoss(), F.binary_cross_entropy, P[::-1].copy(), P, 18),
        (L.BCEWithLogitsLoss(), F.binary_cross_entropy_with_logits, Z, P, 18),
        (L.KLDivLoss("batchmean"), F.kl_div, Z, P, 6),
        (L.NLLLoss(), F.nll_loss, Z, LABELS, 5),
        (L.CrossEntropyLoss(), F.cross_entropy, Z, P, 6),
        (L.CrossEntropyLoss(BY_CLASS, label_smoothing=0.1), smoothed, Z, LABELS, 6),
        (Squares(), F.mse_loss, Z, P, 6),
    ],
)
def test_a_weighted_loss_and_its_gradient(loss, reference, z, y, divisor):
    theirs = torch.tensor(z, requires_grad=True)
    losses = reference(theirs, torch.tensor(y), reduction="none").reshape(6, -1).sum(1)
    (expected := (losses * torch.tensor(W)).sum() / divisor).backward()
    with ml.Tape() as tape:
        value = one_number(loss, ours := tape.watch(ml.Tensor(z)), y, W)
    assert value.item() == pytest.approx(expected.item())
    np.testing.assert_allclose(tape.gradients(value, ours)[ours].numpy(), theirs.grad, atol=1e-9)
    plain = one_number(loss, ours, y).item()
    assert one_number(loss, ours, y, np.ones(6)).item() == pytest.approx(plain)


def by_row(z, y):
    return ml.ops.cross_entropy(z, y, reduction="none")


@pytest.mark.parametrize("loss", [L.CrossEntropyLoss(), by_row])
def test_captured_and_accumulated_steps_follow_pytorchs_weighted_ones(loss):
    (x, y), weights = runs.data(48), RANDOM.random(48) * 2
    model, twin = L.Linear(5, 3), torch.nn.Linear(5, 3)
    twin.load_state_dict({n: torch.tensor(p.numpy()) for n, p in model.named_parameters().items()})
    trainer = T.Trainer(model, loss, T.SGD(0.5, accumulate=2))
    history = trainer.fit(
        x, y, batch_size=8, shuffle=False, sample_weight=weights, class_weight={2: 3.0}
    )
    optimizer, losses = torch.optim.SGD(twin.parameters(), 0.5), []
    columns = map(torch.tensor, (x, y, weights * np.where(y == 2, 3, 1)))
    for inputs, labels, shares in zip(*(column.split(16) for column in columns)):
        optimizer.zero_grad()
        losses.append((F.cross_entropy(twin(inputs), labels, reduction="none") * shares).mean())
        losses[-1].backward()
        optimizer.step()
    assert trainer._run_state.programs.captured
    assert history[0]["loss"] == pytest.approx(torch.stack(losses).mean().item(), 1e-5)
    np.testing.assert_allclose(model.weight.numpy(), twin.weight.detach(), atol=1e-5)


def test_a_loss_that_gives_one_number_cannot_be_weighted():
    trainer = runs.trainer(loss=ml.ops.cross_entropy)
    with pytest.raises(ml.InputError, match="need a loss for each row"):
        trainer.fit(*runs.data(), class_weight="balanced")
    assert trainer.step == 0


def test_a_weighted_loss_of_the_users_is_that_of_the_whole_set():
    trainer = T.Trainer(L.Identity(), lambda z, y: (z - z.mean(0) - y) ** 2, T.SGD())
    expected = ((Z - Z.mean(0) - P) ** 2 * W[:, None]).mean()
    assert trainer.evaluate(Z, P, sample_weight=W, batch_size=4)["loss"] == pytest.approx(expected)


def test_the_function_that_the_refusal_spells_out_is_weighted_as_the_layer_is():
    with pytest.raises(ml.InputError, match=r"Leave out its last \.mean\(\)") as refusal:
        runs.trainer(loss=ml.ops.cross_entropy).fit(*runs.data(), class_weight={0: 3})
    advised = "lambda" + str(refusal.value).partition("lambda")[2].partition(". The")[0]
    found, expected = (
        runs.trainer(loss=loss).fit(*runs.data(), class_weight={0: 3})[0]["loss"]
        for loss in (eval(advised, {"ops": ml.ops}), L.CrossEntropyLoss())
    )
    assert found == pytest.approx(expected, 1e-5)
