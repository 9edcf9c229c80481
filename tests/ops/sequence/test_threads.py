import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.ops.sequence.oracle import assert_close


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    ml.set_threads(None)


def attend_with_learned_mask(x):
    return ops.scaled_dot_product_attention(x, x, x, x[0, 0, :, :1], dropout_p=0.1, is_causal=True)


@pytest.mark.parametrize(
    "make",
    [
        L.ReLU,
        L.GELU,
        L.Dropout,
        L.Softmax,
        lambda: L.PReLU(6),
        lambda: L.BatchNorm2d(6),
        lambda: L.GroupNorm(2, 6),
        lambda: L.LayerNorm(211),
        lambda: attend_with_learned_mask,
        lambda: lambda x: ops.scaled_dot_product_attention(x, x, x),
    ],
)
def test_threads_agree_with_one_and_repeat_exactly(make):
    values = np.random.default_rng(0).standard_normal((9, 97, 211, 6), np.float32)

    def run(threads):
        ml.seed(0)
        ml.set_threads(threads)
        with ml.Tape(training=True) as tape:
            x = tape.watch(ml.Tensor._wrap(values.transpose(0, 3, 1, 2)))
            y = make()(x)
            total = ops.sum(y * y)
        return y.numpy(), tape.gradients(total, [x])[x].numpy()

    for alone, shared, again in zip(run(1), run(3), run(3)):
        assert_close(shared, alone, 1e-5)
        np.testing.assert_array_equal(shared, again)
