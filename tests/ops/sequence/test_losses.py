import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.ops.sequence.oracle import (
    assert_slopes_match_differences,
    compare,
    flip,
    pick,
    scattered,
    seeds,
    sizes,
)


def pair(name, **settings):
    theirs = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}
    return getattr(L, name)(**settings), getattr(torch.nn, name)(**theirs)


def reduction(rng):
    return pick(rng, "mean", "sum", "none")


def any_shape(rng):
    return pick(rng, (), sizes(rng, 1), sizes(rng, 2), sizes(rng, 4), (300, 150))


def maybe_weights(rng, shape):
    return pick(rng, None, rng.uniform(0.2, 3, shape))


@seeds(10)
@pytest.mark.parametrize("name", ["MSELoss", "L1Loss", "HuberLoss"])
def test_distances_match_pytorch(name, rng):
    shape, settings = any_shape(rng), {"delta": 0.6} if name == "HuberLoss" else {}
    arrays = (scattered(rng, rng.standard_normal(shape)) for _ in range(2))
    compare(*pair(name, reduction=reduction(rng), **settings), *arrays)


@seeds(16)
def test_binary_losses_match_pytorch(rng):
    shape = any_shape(rng)
    x, target = (scattered(rng, rng.uniform(0, 1, shape)) for _ in range(2))
    shared = {
        "reduction": reduction(rng),
        "weight": maybe_weights(rng, pick(rng, shape, shape[-1:])),
    }
    compare(*pair("BCELoss", **shared), x, target)
    logistic = pair("BCEWithLogitsLoss", pos_weight=maybe_weights(rng, shape[-1:]), **shared)
    compare(*logistic, rng.normal(0, pick(rng, 1, 500), shape), target)


def test_binary_loss_is_bounded_at_certainty():
    losses = L.BCELoss(reduction="none")([0.0, 1.0, 0.0, 1.0], [0, 1, 1, 0])
    assert losses.tolist() == [0, 0, 100, 100]


def test_weights_of_binary_losses_have_gradients():
    def loss(x, target, weight, positive):
        return ops.binary_cross_entropy_with_logits(x, target, weight, pos_weight=positive)

    rng = np.random.default_rng(0)
    assert_slopes_match_differences(loss, *rng.uniform(0, 1, (2, 3, 4)), *rng.uniform(1, 2, (2, 4)))


@seeds(12)
@pytest.mark.filterwarnings("ignore:reduction")
def test_kl_divergence_matches_pytorch(rng):
    shape, logs = sizes(rng, pick(rng, 1, 2, 3)), flip(rng)
    how = pick(rng, "batchmean", reduction(rng))
    losses = pair("KLDivLoss", reduction=how, log_target=logs)
    compare(*losses, rng.standard_normal(shape), rng.uniform(0.1, 1, shape))


def test_an_impossible_class_costs_nothing():
    x = np.array([[0.0, -np.inf]])
    assert ops.kl_div(x, [[1.0, 0.0]]).item() == 0
    assert ops.kl_div(x, x, log_target=True).item() == 0
    assert ops.cross_entropy(x, [[1.0, 0.0]]).item() == 0
    assert ops.cross_entropy(x, [0]).item() == 0


@seeds(30)
@pytest.mark.parametrize("name", ["NLLLoss", "CrossEntropyLoss"])
def test_labelled_losses_match_pytorch(name, rng):
    classes, positions = pick(rng, 2, 5, 300), sizes(rng, pick(rng, 0, 1, 1, 2, 3))
    ignored = pick(rng, -100, 1, 999)
    labels = np.asarray(rng.integers(classes, size=positions))
    labels[rng.random(positions) < 0.3] = ignored
    labels.flat[0] = 0
    settings = {"label_smoothing": pick(rng, 0.0, 0.2, 1.0)} if name != "NLLLoss" else {}
    weight = maybe_weights(rng, classes)
    losses = pair(name, weight=weight, ignore_index=ignored, reduction=reduction(rng), **settings)
    x = rng.normal(0, pick(rng, 1, 1000), (*positions[:1], classes, *positions[1:]))
    compare(*losses, scattered(rng, x), labels)


@seeds(12)
def test_cross_entropy_with_probabilities_matches_pytorch(rng):
    shape = sizes(rng, pick(rng, 1, 2, 4))
    weight, smoothing = maybe_weights(rng, shape[:2][-1]), pick(rng, 0.0, 0.2)
    losses = pair(
        "CrossEntropyLoss", weight=weight, reduction=reduction(rng), label_smoothing=smoothing
    )
    compare(*losses, rng.standard_normal(shape), rng.uniform(0, 1, shape))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint64"])
def test_labels_may_be_any_integers(dtype):
    x, labels = np.random.default_rng(0).standard_normal((3, 4)), np.array([3, 0, 1])
    assert ops.cross_entropy(x, labels.astype(dtype)).item() == ops.cross_entropy(x, labels).item()


@pytest.mark.parametrize(
    ("loss", "shape", "target"),
    [
        (L.MSELoss, (0, 3), np.zeros((0, 3))),
        (L.CrossEntropyLoss, (0, 3), np.zeros(0, int)),
        (L.CrossEntropyLoss, (2, 3), np.full(2, -100)),
        (L.NLLLoss, (2, 3), np.full(2, -100)),
    ],
)
def test_the_mean_of_nothing_is_zero(loss, shape, target):
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor(np.ones(shape)))
        total = loss()(x, target)
    assert total.item() == 0
    np.testing.assert_array_equal(tape.gradients(total, [x])[x].numpy(), np.zeros(shape))


def test_half_precision_losses_are_summed_in_float32():
    x = ml.Tensor(np.full((5000, 2), [6e4, -6e4]), "float16")
    assert ops.mse_loss(x, np.zeros((5000, 2))).item() == pytest.approx(3.6e9)
    assert ops.cross_entropy(x, np.ones(5000, int)).item() == pytest.approx(1.2e5)
    assert ops.cross_entropy(np.full((1, 2), 3e38, np.float32), [0]).item() == pytest.approx(
        np.log(2)
    )


@pytest.mark.parametrize(
    "loss", [lambda: L.CrossEntropyLoss([1, 5, 2], 1, label_smoothing=0.1), L.NLLLoss, L.MSELoss]
)
def test_parts_of_a_batch_combine_by_their_mean_weights(loss):
    rng, loss = np.random.default_rng(0), loss()
    x = rng.standard_normal((7, 3))
    target = x[::-1] if isinstance(loss, L.MSELoss) else np.array([1, 1, 0, 2, 2, 1, 0])
    parts = [(x[s], target[s]) for s in (slice(2), slice(2, 3), slice(3, 7))]
    total = sum(loss(*part).item() * loss._mean_weight(part[1]) for part in parts)
    assert total / loss._mean_weight(target) == pytest.approx(loss(x, target).item())


def test_booleans_are_labels_or_one_hot_rows():
    logits, labels = np.array([[0.5, -1.0], [2.0, 0.0]]), np.array([True, False])
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor([1, 0])).item()
    assert ops.cross_entropy(logits, labels).item() == pytest.approx(expected)
    assert ops.nll_loss(ops.log_softmax(logits), labels).item() == pytest.approx(expected)
    assert ops.cross_entropy(logits, np.eye(2, dtype=bool)[[1, 0]]).item() == pytest.approx(
        expected
    )


X = np.full((2, 3), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.MSELoss()(X[:, :1], X[:, 0]), r"MSELoss.*\(2, 1\), found \(2,\)"),
        (lambda: L.MSELoss("average"), r"MSELoss.*reduction.*'average'"),
        (lambda: L.HuberLoss(delta=0), r"HuberLoss.*delta"),
        (lambda: L.BCELoss()(X + 1, X).item(), r"BCELoss.*not a logit.*above 1"),
        (lambda: L.BCELoss()(X, -X).item(), r"BCELoss.*target.*below 0"),
        (lambda: L.BCEWithLogitsLoss()(X, -X).item(), r"BCEWithLogitsLoss.*target.*below 0"),
        (lambda: L.BCELoss([1, 2])(X, X), r"BCELoss.*broadcast.*\(2, 3\).*\(2,\)"),
        (lambda: L.CrossEntropyLoss()(X, [0, 3]), r"CrossEntropyLoss.*label.*0 to 2, found 3"),
        (lambda: L.NLLLoss()(X, [0, -1]), r"NLLLoss.*label.*0 to 2, found -1"),
        (lambda: L.NLLLoss()(X, [0.0, 1.0]), r"NLLLoss.*integer, found float64"),
        (lambda: L.CrossEntropyLoss()(X, [0.0, 1.0]), r"integer labels of shape \(2,\).*floats"),
        (lambda: L.CrossEntropyLoss()(X, [[0], [1]]), r"labels of shape \(2,\).*\(2, 1\)"),
        (lambda: L.CrossEntropyLoss([1, 2])(X, [0, 1]), r"each class.*\(2, 3\).*\(2,\)"),
        (lambda: L.CrossEntropyLoss(X), r"CrossEntropyLoss.*each class.*\(2, 3\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()


@pytest.mark.parametrize("kind", [torch.tensor, torch.nn.Parameter, ml.Tensor])
def test_weights_may_be_any_tensor(kind):
    weight, x = torch.tensor([1.0, 3.0]), torch.tensor([[0.5, -1.0], [2.0, 0.0]])
    given = kind(weight.tolist() if kind is torch.tensor else weight)
    for name, setting, target in (
        ("CrossEntropyLoss", "weight", torch.tensor([0, 1])),
        ("BCEWithLogitsLoss", "pos_weight", torch.eye(2)),
    ):
        loss = ml.from_json(getattr(L, name)(**{setting: given}).to_json())
        wanted = getattr(torch.nn, name)(**{setting: weight})(x, target)
        assert loss(x, target).item() == pytest.approx(wanted.item())


@pytest.mark.parametrize(
    ("weight", "message"), [(ml.Parameter([1.0]), "a Parameter"), (np.array([1j]), "complex")]
)
def test_weights_that_a_loss_could_not_follow_are_refused(weight, message):
    with pytest.raises(ml.SettingError, match=f"weight: .*found {message}"):
        L.NLLLoss(weight)


@pytest.mark.parametrize("gap", [-1e30, -200.0, -80.0, -30.0, 0.0, 30.0, 80.0, 200.0, np.inf])
def test_cross_entropy_keeps_its_digits_however_sure_the_logits_are(gap):
    logits = np.float32([[0, -gap, -gap - 1], [1, 2, 3], [np.nan, 0, 0]])
    losses = ops.cross_entropy(logits, [0, 1, -100], reduction="none").numpy()
    rivals = np.logaddexp(*logits[0, 1:].astype(float))
    expected = [np.logaddexp(0, rivals), np.logaddexp.reduce([1.0, 2.0, 3.0]) - 2, 0]
    np.testing.assert_allclose(losses, np.float32(expected), rtol=1e-5)
    alone = ops.cross_entropy(logits[:1], [0]).item()
    np.testing.assert_allclose(alone, np.float32(expected[0]), rtol=1e-5)
    compare(
        ops.cross_entropy,
        torch.nn.functional.cross_entropy,
        logits[:2],
        np.array([0, 1]),
        dtype="float32",
    )
