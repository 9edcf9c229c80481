"""Each pass maps a program to a program, whose text shows what it has done."""

import textwrap

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._compile.affine import fold_affine
from mindlayers._compile.casts import insert_casts, upload_inputs
from mindlayers._compile.chains import fuse_chains, split_biases
from mindlayers._compile.constants import fold_constants
from mindlayers._compile.epilogues import fuse_epilogues
from mindlayers._module.tracing import trace
from tests.cases import floats
from tests.compile.plans import latest

X = ml.Input(("batch", 3))


def assert_text(program, expected):
    assert str(program) == textwrap.dedent(expected).strip()


def rewritten(model, *passes):
    program = trace(model, model.inputs)
    for rewrite in passes:
        program = rewrite(program)
    return program


@pytest.fixture
def block():
    return ml.Graph(X, ops.relu(L.Linear(3, 3, name="dense")(X) * 2 + X))


def test_a_trace_shows_its_values_and_names_its_weights(block):
    assert_text(
        rewritten(block),
        """
        program(%0: float32[batch, 3]):
          %1: float32[batch, 3] = linear(%0, dense.weight, dense.bias)
          %2: float32[batch, 3] = multiply(%1, 2)
          %3: float32[batch, 3] = add(%2, %0)
          %4: float32[batch, 3] = relu(%3)
          return %4
        """,
    )


def test_a_scale_goes_into_the_weights_and_the_rest_into_the_product(block):
    weights = (
        "scaled_weight(dense.weight, 2, 'float32'), scaled_bias(dense.bias, 2, None, 3, 'float32')"
    )
    assert_text(
        rewritten(block, fold_affine, fuse_epilogues),
        f"""
        program(%0: float32[batch, 3]):
          %1: float32[batch, 3] = fused_linear(%0, packed_linear({weights}, 'float32'), %0, clamp=(0.0, inf))
          return %1
        """,  # noqa: E501
    )


def test_a_gpu_uploads_once_and_runs_a_chain_as_one_step(block):
    assert_text(
        rewritten(block, upload_inputs, split_biases, fuse_chains),
        """
        program(%0: float32[batch, 3]):
          %1: float32[batch, 3] = upload(%0)
          %2: float32[batch, 3] = linear(%1, dense.weight, None)
          %3: float32[batch, 3] = fused_chain(%2, bias_column(dense.bias, 0, 'float32'), %1, chain={program(%0: float32[batch, 3], %1: float32[3], %2: float32[batch, 3]):
            %3: float32[batch, 3] = add(%0, %1)
            %4: float32[batch, 3] = multiply(%3, 2)
            %5: float32[batch, 3] = add(%4, %2)
            %6: float32[batch, 3] = relu(%5)
            return %6
          })
          return %3
        """,  # noqa: E501
    )


def test_casts_become_steps_and_those_of_weights_are_folded():
    ids, weight = ml.Input(("batch", 3), "int64"), ml.Parameter(floats(3), "float32")
    model = ml.Graph(ids, ids * ops.exp(weight), names={"w": weight})
    assert_text(
        rewritten(model, insert_casts, fold_constants),
        """
        program(%0: int64[batch, 3]):
          %1: float32[batch, 3] = astype(%0, dtype='float32') in int64
          %2: float32[batch, 3] = multiply(%1, exp(w))
          return %2
        """,
    )


def test_a_loop_shows_its_body():
    def total(weights):
        return ops.scan(lambda carry, w: (carry + w, None), ops.zeros(3), weights)[0]

    text = str(rewritten(ml.Graph(X, total(X)), fold_constants)).splitlines()
    assert "= scan(" in text[1] and text[1].endswith("(%0: float32[3], %1: float32[3]):")
    assert text[2:4] == ["    %2: float32[3] = add(%0, %1)", "    return (%2,)"]


def test_weights_that_stop_being_finite_are_no_longer_folded():
    model, x = ml.Sequential([L.Linear(3, 3), L.BatchNorm1d(3)]), floats(2, 3)
    model.predict(x)
    assert "batch_norm(" not in str(latest(model).program)
    model[1].weight.assign([1, np.inf, 1])
    np.testing.assert_allclose(model.predict(x), model(x), atol=1e-5)
    assert "batch_norm(" in str(latest(model).program)
