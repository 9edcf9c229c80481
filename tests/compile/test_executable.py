"""A compiled program computes what the eager tape does, bit for bit."""

import tracemalloc

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import current_backend, to_host
from mindlayers._compile.executable import compile_program
from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.symbolic import Tracer
from tests.cases import floats, integers


def compiled(function, *inputs):
    tracer = Tracer(training=True, inline=True)
    with scope.using(scope.tracer, tracer):
        outputs = function(*inputs)
    named = {str(place): x for place, x in enumerate(inputs)}
    return compile_program(linearize(named, outputs, tracer.updates), current_backend())


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "float64"])
def test_gradients_equal_the_tapes_and_follow_the_weights(precision):
    model = ml.Sequential([L.Linear(4, 8), L.LayerNorm(8), L.GELU(), L.Dropout(), L.Linear(8, 3)])
    model.set_precision(precision)

    def step(x, labels):
        with ml.Tape(training=True) as tape:
            ops.dropout(x)  # nothing uses it, but it draws
            loss = ops.cross_entropy(model(x), labels)
        return [loss, *tape.gradients(loss, model.parameters()).values()]

    x, labels = floats(5, 4), integers(3, 5)
    executable = compiled(step, ml.Input(x.shape, x.dtype), ml.Input((5,), labels.dtype))
    for seed in range(2):
        model[0].weight.assign(floats(8, 4, seed=seed))
        ml.seed(seed)
        expected = step(ml.Tensor(x), ml.Tensor(labels))
        ml.seed(seed)
        with ml.Tape():  # which numbers the draws of one step
            results = executable([x, labels])
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(to_host(found), wanted.numpy(), strict=True)
    with pytest.raises(ml.InputError, match="found 7"):
        executable([x, np.full_like(labels, 7)])


def test_free_sizes_are_read_from_the_inputs_whatever_their_names():
    def function(x):
        rows = x.shape[0]
        return ops.take(x.reshape(rows * 2), rows, 0) * rows

    executable = compiled(function, ml.Input(("no ) identifier\n", 2)))
    for rows in 1, 4:
        x = floats(rows, 2)
        assert to_host(executable([x])[0]) == x.ravel()[rows] * rows
    with pytest.raises(ml.InputError, match="empty axis"):
        executable([floats(0, 2)])


def test_values_are_dropped_after_their_last_use():
    def function(x):
        for _ in range(20):
            x = x + 1
        return x

    x = np.zeros(100_000, np.float32)
    executable = compiled(function, ml.Input(x.shape))
    tracemalloc.start()
    (y,) = executable([x])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (to_host(y) == 20).all() and peak < 3 * x.nbytes
