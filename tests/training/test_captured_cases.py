"""A captured step gives the eager tape's numbers, bit for bit, for every layer and op."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._compile.step import GradientArrays
from mindlayers._compile.step_cache import Pass, StepCache, run_eagerly
from mindlayers._core.random import NoiseStream
from mindlayers._dtypes import FLOATS
from mindlayers._tree import leaves
from tests.cases import all_cases, floats

CASES = all_cases()


def three_passes(case, precision, run):
    """The bytes of each pass's outputs, gradients and statistics, and whether it was captured.

    Float inputs are multiplied by weights, so that every backward kernel has work to do.
    """
    model = case.build()
    if precision is not None:
        model.set_precision(precision)
    inputs = [ml.Tensor(x) for x in case.inputs]
    gains = [ml.Parameter(np.ones(x.shape), x.dtype) if x.dtype in FLOATS else None for x in inputs]
    weights = [*(gain for gain in gains if gain is not None), *model.parameters()]
    anchor = ml.Parameter(1.0, "float32")

    def objective(*given):
        outputs = model(*(x if gain is None else x * gain for x, gain in zip(given, gains)))
        total = anchor * 1
        for y in leaves(outputs):
            if isinstance(y, ml.Tensor) and y.dtype in FLOATS:
                total = total + (y * floats(*y.shape, seed=1)).sum()
        return total, outputs

    found = []
    for step in range(3):
        wanted = Pass(objective, inputs, [anchor, *weights], NoiseStream(5, step), True, None)
        outputs, gradients = run(wanted)
        tensors = [*leaves(outputs), *gradients.values(), *weights]
        found.append([(y.dtype, y.shape, y.numpy().tobytes()) for y in tensors if y is not None])
    return found, type(gradients) is GradientArrays


def outcome(case, precision, run):
    try:
        return three_passes(case, precision, run)
    except ml.InputError as error:  # such as a gradient through complex numbers
        return str(error), False


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_every_case_gives_the_eager_numbers(precision):
    eager_only = []
    for case in CASES:
        expected, _ = outcome(case, precision, run_eagerly)
        for route in StepCache.run_built_in, StepCache.run_custom:
            cache = StepCache()
            found, is_captured = outcome(case, precision, lambda p, r=route, c=cache: r(c, p, ()))
            assert found == expected, (case.name, route.__name__)
            eager_only += [] if is_captured else [(case.name, route.__name__)]
    assert len(eager_only) < len(CASES) / 10, eager_only  # shapes or branches that follow values
