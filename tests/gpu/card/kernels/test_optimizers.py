import cupy
import numpy as np
import pytest

from mindlayers._backends import HOST, current_backend
from mindlayers._backends.cuda import rules
from mindlayers._backends.cuda.overrides.optimizers import CHUNK, NORM_CAPACITY, STEP_CAPACITY
from mindlayers.compat.reference import optimizers
from mindlayers.compat.reference.optimizers import Settings, apply_updates, squared_norm
from tests.gpu.card.kernels.compare import on_card, values

ADAM = Settings(0.01, beta1=0.9, beta2=0.999, eps=1e-8)
RULES = {
    "sgd": (optimizers.sgd_rule, Settings(0.1), 0),
    "sgd with everything": (
        optimizers.sgd_rule,
        Settings(0.1, 0.5, True, 0.01, 0.02, 0.03, momentum=0.9, dampening=0.3, nesterov=True),
        1,
    ),
    "adamw": (optimizers.adam_rule, ADAM._replace(weight_decay=0.1, decoupled=True), 2),
    "amsgrad": (optimizers.adam_rule, ADAM._replace(amsgrad=True), 3),
    "rmsprop": (optimizers.rmsprop_rule, ADAM._replace(beta2=0.9, centered=True, momentum=0.5), 3),
    "adagrad": (optimizers.adagrad_rule, Settings(0.1, eps=1e-10, lr_decay=0.1), 1),
}
SIZES = [1, 0, CHUNK, 2 * CHUNK + 5, 37]
ONE_ULP = {"float64": 1e-12, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


class Run:
    def __init__(self, backend, name, storage, sizes=SIZES):
        self.k, self.adopt = backend.contexts["float32", False], backend.adopt
        self.rule, self.settings, count = RULES[name]
        self.storage = storage * (len(sizes) // len(storage))
        self.wide = ["float64" if dtype == "float64" else "float32" for dtype in self.storage]
        self.weights = [self.adopt(values(*pair)) for pair in zip(self.storage, sizes)]
        self.states = [
            tuple(self.adopt(np.zeros(*pair)) for _ in range(count))
            for pair in zip(sizes, self.wide)
        ]
        self.steps = [self.adopt(np.array([n % 3])) for n in range(len(sizes))]

    def gradients(self, seed):
        return [self.adopt(values(t, w.size, seed=seed)) for t, w in zip(self.wide, self.weights)]

    def step(self, gradients, factor=None, skip=None):
        arrays = self.weights, gradients, self.states, self.steps, self.storage
        factor, skip = (v if v is None else self.adopt(np.array([v])) for v in (factor, skip))
        apply_updates(self.k, self.rule, self.settings, *arrays, factor, skip)

    def snapshot(self):
        arrays = [*self.weights, *(s for own in self.states for s in own), *self.steps]
        return np.concatenate([cupy.asnumpy(array) for array in arrays])


def assert_steps_agree(name, storage, sizes=SIZES):
    host, card = (Run(backend, name, storage, sizes) for backend in (HOST, current_backend()))
    for run in host, card:
        for seed, factor in enumerate([None, 0.25, None], 1):
            run.step(run.gradients(seed), factor, skip=0)
    tolerance = max(map(ONE_ULP.get, storage))
    np.testing.assert_allclose(card.snapshot(), host.snapshot(), rtol=tolerance, atol=tolerance)
    return card


@pytest.mark.parametrize("name", RULES)
def test_every_rule(name):
    assert_steps_agree(name, ["float32"])


def test_a_new_learning_rate_is_used_without_tracing_the_rule_again(monkeypatch):
    host, card = (Run(backend, "adamw", ["float32"]) for backend in (HOST, current_backend()))
    for rate in 0.3, 0.0, 0.02:
        for run in host, card:
            run.settings = run.settings._replace(lr=rate)
            run.step(run.gradients(1))
        monkeypatch.setattr(rules, "_RuleCode", None)
    np.testing.assert_allclose(card.snapshot(), host.snapshot(), rtol=2e-6, atol=2e-6)


def test_every_storage(precision):
    card = assert_steps_agree("adamw", [precision])
    if precision == "bfloat16":
        assert not (card.weights[3].get().view(np.uint32) & 0xFFFF).any()


def test_mixed_storage_and_more_tensors_than_one_launch_takes():
    assert_steps_agree("adamw", ["float32", "float64"], [3] * (2 * STEP_CAPACITY + 2))


def test_a_skipped_step_changes_nothing():
    run = Run(current_backend(), "amsgrad", ["float32"])
    before = run.snapshot()
    run.step(run.gradients(1), skip=7)
    np.testing.assert_array_equal(run.snapshot(), before)


def test_a_step_is_one_launch_whatever_the_rate(traffic):
    run = Run(current_backend(), "adamw", ["float32"], [5] * 200)
    run.step(run.gradients(1))
    gradients, run.settings = run.gradients(2), run.settings._replace(lr=0.003)
    with traffic() as seen:
        run.step(gradients)
    assert seen == {"launches": 1, "optimizer_step": 1}


def test_a_replaced_weight_is_the_one_that_is_stepped():
    run = Run(current_backend(), "sgd", ["float32"], [2, 2])
    run.step(run.gradients(1))
    old, run.weights[1] = run.weights[1], on_card(np.zeros(2, np.float32))
    before, gradients = old.get(), run.gradients(2)
    run.step(gradients)
    np.testing.assert_allclose(run.weights[1].get(), -0.1 * gradients[1].get(), rtol=1e-6)
    np.testing.assert_array_equal(old.get(), before)


def test_squared_norm(precision):
    arrays = [values(precision, size) for size in [*SIZES, *[2] * NORM_CAPACITY]]
    arrays.append(np.float32([3e30, 4e30]) if precision == "bfloat16" else values("float32", 3))
    found = squared_norm(current_backend().contexts["float32", False], list(map(on_card, arrays)))
    expected = sum(np.square(array, dtype=np.float64).sum() for array in arrays)
    np.testing.assert_allclose(found.get(), [expected], rtol=1e-12, strict=True)
