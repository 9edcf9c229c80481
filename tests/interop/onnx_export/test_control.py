"""Branches, loops, random ops and custom gradients, through onnxruntime."""

import numpy as np
import onnxruntime
import pytest
from scipy import stats

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats
from tests.cases.control import halving, log1p_exp, recurrence, switch
from tests.interop.onnx_export.running import Exported


def test_the_file_chooses_and_loops_by_its_input(tmp_path):
    exported = Exported(switch(), tmp_path)
    for shift in -1, 1:
        exported.agrees(floats(4, 3) + np.float32(shift))
    exported = Exported(halving(), tmp_path)
    for scale in 0.1, 10, 1e6:
        exported.agrees(floats(2, 3) * np.float32(scale))
    exported = Exported(recurrence(), tmp_path)
    for steps in 0, 1, 7:
        exported.agrees(floats(3, steps, 3))


def test_nested_bodies_use_the_tensors_and_sizes_around_them(tmp_path):
    x, dense = ml.Input((None, None, 3)), L.Linear(3, 3)

    def step(total, row):
        def shrink(v):
            return ops.cond(v.sum() > 0, lambda: dense(v) * 0.1, lambda: v / (x.shape[1] + 1))

        row = ops.while_loop(lambda v: abs(v).max() > 0.3, shrink, row, max_steps=5)
        return total + row.sum(), row.reshape(x.shape[1] * 3)

    exported = Exported(ml.Graph(x, ops.scan(step, 0.0, x, reverse=True)), tmp_path)
    exported.agrees(floats(4, 2, 3)).agrees(floats(1, 5, 3))


def test_branches_of_different_lengths(tmp_path):
    x = ml.Input(("n",))
    exported = Exported(ml.Graph(x, ops.cond(x[0] > 0, lambda: x[:2], lambda: x) * 2), tmp_path)
    exported.agrees(np.float32([1, 2, 3])).agrees(np.float32([-1, 2, 3]))


def test_each_random_op_draws_its_own_values_at_each_run(tmp_path):
    x = ml.Input(("n",))
    draws = [ops.random_normal(x.shape, x, 2), ops.random_normal(x.shape, x, 2)]
    exported = Exported(ml.Graph(x, [*draws, ops.random_uniform((5000,), 1, 3)]), tmp_path)
    (first, second, even), again = (exported.run(np.ones(5000, "float32")) for _ in range(2))
    assert stats.kstest(first, "norm", (1, 2)).pvalue > 1e-6
    assert stats.kstest(even, "uniform", (1, 2)).pvalue > 1e-6
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1 and (even != again[2]).any()


def test_a_file_says_that_it_lacks_a_custom_gradient(tmp_path):
    x = ml.Input(("batch", 3))
    back = ml.interop.from_onnx(Exported(ml.Graph(x, log1p_exp(L.Linear(3, 3)(x))), tmp_path).path)
    with pytest.raises(ml.SettingError, match="the gradient of log1p_exp"), ml.Tape():
        back(floats(2, 3))


def test_a_broadcast_to_length_0_survives_the_runtime_s_optimiser(tmp_path):
    x = ml.Input((2, 1, 3))
    model = ml.Graph(x, ops.reshape(ops.broadcast_to(x, (2, 0, 3)), (0, 3)))
    ml.interop.to_onnx(model, tmp_path / "empty.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "empty.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: np.ones((2, 1, 3), np.float32)})
    assert y.shape == (0, 3)
