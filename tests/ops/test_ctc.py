"""The CTC loss against PyTorch's."""

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

LOGITS = np.random.default_rng(0).normal(size=(4, 7, 5)) * 3
TARGETS = np.array([[1, 1, 2], [3, 2, 1], [2, 2, 2], [1, 3, 3]])


def in_pytorch(x, steps, counts, **settings):
    given = map(torch.tensor, (TARGETS, steps, counts))
    return torch.nn.functional.ctc_loss(x.log_softmax(2).transpose(0, 1), *given, **settings)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("blank", [0, 4])
def test_values_and_gradients(reduction, blank):
    steps, counts = [7, 3, 4, 5], [3, 2, 3, 0]  # the third row has too few steps
    settings = {"blank": blank, "reduction": reduction, "zero_infinity": True}
    wanted = in_pytorch(
        theirs := torch.tensor(LOGITS, requires_grad=True), steps, counts, **settings
    )
    wanted.sum().backward()
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor(LOGITS, "float64"))
        total = (found := ops.ctc_loss(x, TARGETS, steps, counts, **settings)).sum()
    np.testing.assert_allclose(tape.gradients(total, [x])[x].numpy(), theirs.grad, atol=1e-9)
    np.testing.assert_allclose(found.numpy(), wanted.detach(), atol=1e-9)


def test_padding_and_impossible_rows():
    steps, counts = [7, 3, 4, 5], [3, 2, 3, 0]
    wanted = in_pytorch(torch.tensor(LOGITS), steps, counts, reduction="none")
    assert wanted[2] == np.inf
    for padding in 0, -100:
        padded = np.where(np.arange(3) < np.c_[counts], TARGETS, padding)
        found = L.CTCLoss(reduction="none").predict(LOGITS, padded, steps)
        np.testing.assert_allclose(found, wanted, 1e-5)


def test_the_trainer_takes_lists_of_labels_and_a_models_lengths():
    x, n = ml.Input(("batch", "steps", 5)), ml.Input(("batch",), "int64")
    model = ml.Graph((x, n), {"logits": L.Bias(5)(x), "lengths": n})
    steps, counts = [7, 3, 6, 5], [3, 2, 3, 1]
    labels = [row[:count].tolist() for row, count in zip(TARGETS, counts)]
    trainer = ml.training.Trainer(model, L.CTCLoss(4), ml.training.SGD())
    found = trainer.evaluate((LOGITS, np.array(steps)), labels, batch_size=3)["loss"]
    assert found == pytest.approx(
        in_pytorch(torch.tensor(LOGITS), steps, counts, blank=4).item(), 1e-5
    )


@pytest.mark.parametrize(
    "arguments",
    [
        (LOGITS, TARGETS + 2),
        (LOGITS, TARGETS / 1),
        (LOGITS, TARGETS[:2]),
        (LOGITS[0], TARGETS),
        (LOGITS, TARGETS, [8, 1, 1, 1]),
        (LOGITS, TARGETS, None, [-1, 1, 1, 1]),
        (LOGITS, TARGETS, None, None, 5),
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(ml.InputError, match="expected"):
        ops.ctc_loss(*arguments)
