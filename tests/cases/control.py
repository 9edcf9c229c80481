"""Branches, loops and custom gradients."""

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import Case, floats, op_case


def switch():
    x, up, down = ml.Input(("batch", 3)), L.Linear(3, 2, name="up"), L.Linear(3, 2, name="down")
    return ml.Graph(x, ops.cond(x.sum() > 0, up, down, x))


def recurrence(steps="steps"):
    x, drive = ml.Input(("batch", steps, 3)), L.Linear(3, 2, name="drive")
    feedback = ml.Parameter(floats(2, 2) / 2)

    def step(state, inputs):
        state = ops.tanh(drive(inputs) + state @ feedback)
        return state, state

    last, states = ops.scan(step, ops.zeros_like(x.sum(1)[:, :2]), x.swapaxes(0, 1))
    return ml.Graph(x, (last, states.swapaxes(0, 1)), names={"feedback": feedback})


def halving():
    x = ml.Input(("batch", 3))
    loop = (lambda s: abs(s[0]).max() > 1, lambda s: (s[0] / 2, s[1] + 1))
    return ml.Graph(x, ops.while_loop(*loop, (x, 0), max_steps=12))


@ml.custom_gradient
def log1p_exp(x):
    growth = ops.exp(x)
    return ops.log1p(growth), lambda g: g * (1 - 1 / (1 + growth))


WHOLE_BATCH = {"batch_independent": False}
CASES = [
    Case("ops.cond", switch, (floats(2, 3, low=-1),), WHOLE_BATCH),
    Case("ops.scan", lambda: recurrence(4), (floats(2, 4, 3),)),
    Case("ops.while_loop", halving, (floats(2, 3, low=-5, high=6),), WHOLE_BATCH),
    op_case("custom_gradient", log1p_exp, floats(2, 3)),
    op_case("random_normal", lambda x: ops.random_normal(x.shape, x, abs(x)), floats(2, 3)),
    op_case("random_uniform", lambda x: ops.random_uniform(x.shape, x, 3.0), floats(2, 3)),
]
