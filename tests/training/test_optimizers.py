import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import training as T
from mindlayers.compat.tuned.overrides import optimizers as kernels

SHAPES = [(), (3,), (4, 5), (0, 2), (70001,)]
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.5}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]


class Pair:
    """The same weights here and in PyTorch, given the same gradients."""

    def __init__(self, shapes=((3,), (4, 5)), dtype="float64"):
        self.generator, self.dtype = np.random.default_rng(0), dtype
        arrays = [self.draw(shape) for shape in shapes]
        self.ours = [ml.Parameter(array) for array in arrays]
        self.theirs = [torch.tensor(array, requires_grad=True) for array in arrays]

    def draw(self, shape):
        return np.asarray(self.generator.normal(size=shape), self.dtype)

    def gradients(self):
        arrays = [self.draw(weight.shape) for weight in self.ours]
        for weight, array in zip(self.theirs, arrays):
            weight.grad = torch.tensor(array)
        return dict(zip(self.ours, arrays))

    def assert_equal(self, tolerance=1e-12):
        for ours, theirs in zip(self.ours, self.theirs):
            np.testing.assert_allclose(ours.numpy(), theirs.detach(), tolerance, tolerance)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-5)])
def test_matches_pytorch_step_for_step(name, settings, dtype, tolerance):
    pair = Pair(SHAPES, dtype)
    ours, theirs = getattr(T, name)(**settings), getattr(torch.optim, name)(pair.theirs, **settings)
    for step in range(6):
        gradients = pair.gradients()
        if step in (0, 3):  # a weight that has no gradient keeps its own count of steps
            del gradients[pair.ours[1]]
            pair.theirs[1].grad = None
        given = [array.copy() for array in gradients.values()]
        ours.step(gradients)
        theirs.step()
        pair.assert_equal(tolerance)
        assert all(map(np.array_equal, given, gradients.values()))


def test_groups_override_rates_and_decay_and_the_last_decides():
    pair = Pair([(2,), (3,), (4,)])
    groups = [
        T.Group(pair.ours[1:], lr=0.5, weight_decay=0.2),
        T.Group(pair.ours[2], weight_decay=0),
    ]
    ours = T.AdamW(0.1, groups=groups, schedule=T.StepSchedule(2, 0.5))
    theirs = torch.optim.AdamW(
        [
            {"params": pair.theirs[0]},
            {"params": pair.theirs[1], "lr": 0.5, "weight_decay": 0.2},
            {"params": pair.theirs[2], "lr": 0.5, "weight_decay": 0},
        ],
        0.1,
    )
    schedule = torch.optim.lr_scheduler.StepLR(theirs, 2, 0.5)
    for _ in range(5):
        ours.step(pair.gradients())
        theirs.step()
        schedule.step()
    pair.assert_equal()


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_matches_pytorch(limit):
    pair = Pair()
    ours, theirs = T.SGD(0.1, clip_norm=limit, clip_value=0.1), torch.optim.SGD(pair.theirs, 0.1)
    for _ in range(3):
        ours.step(pair.gradients())
        torch.nn.utils.clip_grad_norm_(pair.theirs, limit)
        torch.nn.utils.clip_grad_value_(pair.theirs, 0.1)
        theirs.step()
    pair.assert_equal()


def test_a_norm_beyond_float32_is_still_clipped():
    weight = ml.Parameter([0.0, 0.0], "float32")
    T.SGD(1.0, clip_norm=5.0).step({weight: np.float32([3e30, 4e30])})
    np.testing.assert_allclose(weight.numpy(), [-3, -4], 1e-6)


def test_penalties_are_the_gradient_of_their_formula():
    pair = Pair()
    ours, theirs = T.Adam(0.1, l1=0.3, l2=0.2), torch.optim.Adam(pair.theirs, 0.1)
    for _ in range(3):
        ours.step(pair.gradients())
        sum(0.3 * w.abs().sum() + 0.2 * (w**2).sum() for w in pair.theirs).backward()
        theirs.step()
    pair.assert_equal()


def test_accumulation_updates_by_the_mean_and_clips_that():
    pair = Pair()
    ours = T.SGD(0.1, 0.9, accumulate=3, clip_norm=1.0)
    theirs = torch.optim.SGD(pair.theirs, 0.1, 0.9)
    for _ in range(2):
        parts = [pair.gradients() for _ in range(3)]
        for part in parts:
            pair.assert_equal()
            ours.step(part)
        for weight, twin in zip(pair.ours, pair.theirs):
            twin.grad = torch.tensor(np.mean([part[weight] for part in parts], axis=0))
        torch.nn.utils.clip_grad_norm_(pair.theirs, 1.0)
        theirs.step()
    pair.assert_equal()
    assert ours.steps == 6


def test_threads_change_no_bit(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_THREADS", 1)
    results = []
    for threads in (1, 3):
        pair = Pair([(200000,)], "float32")
        ml.set_threads(threads)
        try:
            T.Adam().step(pair.gradients())
        finally:
            ml.set_threads(None)
        results.append(pair.ours[0].numpy())
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_weights_have_float32_moments(dtype, tmp_path):
    model = ml.layers.Linear(2, 2, use_bias=False)
    model.set_precision(dtype, storage=dtype)
    start, adam = model.weight.numpy().astype(np.float32), T.Adam(0.25)
    adam.step({model.weight: np.full((2, 2), 1e-5, np.float32)})
    rounded = torch.tensor(start - 0.25 / (1 + 1e-3)).to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(model.weight.numpy(), rounded)
    T.save(tmp_path / "run.json", model, adam)
    model, loaded = T.load(tmp_path / "run.json")
    square = loaded._slots.of(model.weight)["exp_avg_sq"]
    assert square.dtype == np.float32 and model.weight.dtype == dtype
    np.testing.assert_allclose(square, 1e-13, 1e-5)


def test_moments_follow_a_change_of_precision():
    model, adam = ml.layers.Linear(2, 2), T.Adam()
    adam.step({model.weight: np.ones((2, 2))})
    model.set_precision("float64")
    adam.step({model.weight: np.ones((2, 2))})
    mean = adam._slots.of(model.weight)["exp_avg"]
    assert mean.dtype == np.float64
    np.testing.assert_allclose(mean, 0.19, 1e-6)


def test_moments_do_not_linger_as_subnormals():
    weight, sgd = ml.Parameter([1.0], "float32"), T.SGD(momentum=0.9)
    sgd.step({weight: [1e-37]})
    for _ in range(31):
        sgd.step({weight: [0.0]})
    assert sgd._slots.of(weight)["momentum_buffer"][0] == 0


def test_predict_sees_an_update():
    model, x = ml.layers.Linear(2, 1), np.ones((1, 2), np.float32)
    before = model.predict(x)
    T.SGD(1.0).step({model.bias: [1.0]})
    np.testing.assert_allclose(model.predict(x), before - 1, 1e-6)


def test_an_input_is_optimised_without_touching_the_callers_array():
    model = ml.layers.Linear(3, 3).freeze()
    array, target = np.zeros(3, np.float32), model.predict(np.float32([[1, 2, 3]]))
    x, adam = ml.ops.reshape(array, (1, 3)), T.Adam(0.1)
    losses = [adam.minimize(lambda: ml.ops.mse_loss(model(x), target), x) for _ in range(100)]
    assert losses[-1].item() < losses[0].item() / 50
    assert not array.any()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda w: {w: np.ones(3)}, r"gradient 1: expected real values of shape \(2,\)"),
        (lambda w: {w: np.ones(2, complex)}, "found complex128"),
        (lambda w: {w: None}, "gradient 1: expected an array"),
        (lambda w: {"weight": np.ones(2)}, "as key, found 'weight'"),
        (lambda w: {ml.Parameter([1, 2]): np.ones(2)}, "found int64 values"),
        (lambda w: w.free_ref() or {w: np.ones(2)}, "was freed"),
    ],
)
def test_a_bad_mapping_changes_nothing(bad, message):
    good, adam = ml.Parameter([1.0]), T.Adam()
    with pytest.raises(ml.MindLayersError, match=message):
        adam.step({good: [1.0], **bad(ml.Parameter([1.0, 2.0]))})
    assert good.item() == 1 and adam.steps == 0


def test_frozen_parameters_are_passed_over():
    weight = ml.Parameter([1.0], trainable=False)
    T.AdamW(1.0).step({weight: [1.0]})
    assert weight.item() == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: T.Adam(ml.layers.Linear(1, 1).parameters()), "takes no parameters"),
        (lambda: T.Adam(ml.layers.Linear(1, 1).parameters(), lr=0.1), "takes no parameters"),
        (lambda: T.Adam(T.CosineSchedule(3)), "as schedule="),
        (lambda: T.Adam(-1), "Adam: lr: expected a number that is at least 0, found -1"),
        (lambda: T.Adam(float("inf")), "finite"),
        (lambda: T.Adam(float("nan")), "lr"),
        (lambda: T.Adam(betas=(0.9, 1)), "below 1"),
        (lambda: T.SGD(nesterov=True), "momentum above 0"),
        (lambda: T.SGD(learning_rate=1), "unknown setting 'learning_rate'"),
        (lambda: setattr(T.SGD(), "learning_rate", 1), "unknown setting 'learning_rate'"),
        (lambda: setattr(T.SGD(), "lr", "fast"), "lr: expected a number"),
        (lambda: T.Group(["weight"]), "expected layers or parameters, found str"),
        (lambda: T.SGD().step([1.0]), "found list"),
        (lambda: T.LBFGS().step({}), "minimize"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ml.MindLayersError, match=message):
        mistake()


def test_a_step_inside_the_tape_is_refused():
    with ml.Tape(), pytest.raises(ml.SettingError, match="after the tape"):
        T.SGD().step({})


@pytest.mark.parametrize("end", ["free", "drop parameter", "drop tensor", "drop optimizer"])
def test_state_dies_with_its_tensor_or_its_optimiser(end):
    weight, adam = (ml.Tensor if end == "drop tensor" else ml.Parameter)([1.0]), T.Adam()
    adam.step({weight: [1.0]})
    moment = weakref.ref(adam._slots.of(weight)["exp_avg"])
    gc.disable()
    try:
        assert moment() is not None
        if end == "free":
            weight.free_ref()
        elif end == "drop optimizer":
            del adam
        else:
            del weight
        assert moment() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_goes_on_independently(clone):
    model = ml.layers.Linear(2, 2)
    adam = T.Adam(0.1, groups=[T.Group(model.bias, lr=0.3)], schedule=T.StepSchedule(1, 0.5))
    adam.step({model.bias: [1.0, 2.0]})
    twin, twin_adam = clone((model, adam))
    adam.step({model.bias: [3.0, -1.0]})
    twin_adam.step({twin.bias: [3.0, -1.0]})
    assert twin.equals(model)


@pytest.mark.parametrize(
    "change",
    [lambda t: T.SGD(1.0).step({t: [1.0, 1.0]}), lambda t: ml.ops.subtract(t, 1, out=t)],
)
def test_predict_follows_a_plain_tensor_that_is_changed_in_place(change):
    class Holding(ml.Layer):
        log_gain: ml.Tensor

        def forward(self, x):
            return x * ml.ops.exp(self.log_gain) + outside

    field, outside, x = ml.Tensor([1.0, 2.0]), ml.Tensor([5.0, 6.0]), np.ones(2)
    model = Holding(field)
    for tensor in field, outside:
        model.predict(x)
        change(tensor)
        np.testing.assert_allclose(model.predict(x), np.exp(field.numpy()) + outside.numpy())
    assert (field.tolist(), outside.tolist()) == ([0, 1], [4, 5])


def test_momentum_that_is_turned_on_later_starts_undampened():
    pair = Pair()
    ours, theirs = T.SGD(lr=0.1, dampening=0.5), torch.optim.SGD(pair.theirs, 0.1, dampening=0.5)
    for momentum in 0, 0, 0.9, 0.9, 0, 0.5:
        ours.momentum = theirs.param_groups[0]["momentum"] = momentum
        ours.step(pair.gradients())
        theirs.step()
        pair.assert_equal()


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_a_weight_that_the_loss_does_not_use_is_left_alone_as_in_pytorch(name):
    ours = [ml.Parameter([1.0], "float32") for _ in range(2)]
    theirs = [torch.ones(1, requires_grad=True) for _ in range(2)]
    settings = {"lr": 0.1, "weight_decay": 0.5}
    optimizer, peer = getattr(T, name)(**settings), getattr(torch.optim, name)(theirs, **settings)
    for used in 0, 0, 1, 0:
        optimizer.minimize(lambda used=used: (ours[used] ** 2).sum(), ours)
        peer.zero_grad()
        (theirs[used] ** 2).sum().backward()
        peer.step()
        assert [w.item() for w in ours] == pytest.approx([w.item() for w in theirs], rel=1e-5)
