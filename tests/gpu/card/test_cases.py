"""Every layer and op on the card, against NumPy."""

import warnings

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers._backends.cuda.fusion import Fused
from mindlayers._dtypes import FLOATS
from mindlayers.testing._probe import (
    Inputs,
    difference,
    outputs_and_gradients,
    outputs_of,
    read,
    record,
    sources_of,
)
from tests.cases import all_cases

CASES = all_cases()
TOLERANCES = {"float64": 1e-11, "float32": 5e-5, "float16": 1e-2, "bfloat16": 6e-2}

# Their results' shapes, or the steps that they run, depend on values that the host has to read.
READ_VALUES = {"ops.argwhere", "ops.masked", "ops.cond", "ops.while_loop"}
# They pass sizes as tensors, which op-by-op execution reads. A plan has them as constants.
READ_SIZES = {"ops.arange", "ops.ones"}
# C's division, shifts and integer powers differ from NumPy's, so these keep CuPy's own kernels.
NOT_GENERATED = {"ops.bits", "ops.integers", "ops.remainders"}
# Their kernels run on the host. For any other op, that is an error.
ON_HOST = {"ops.non_max_suppression", "ops.roi_align"}


def with_rule_for_the_host(case):
    action = "ignore" if case.name in ON_HOST else "error"
    rule = pytest.mark.filterwarnings(f"{action}:.* has no GPU route")
    return pytest.param(case, id=case.name, marks=rule)


each_case = pytest.mark.parametrize("case", list(map(with_rule_for_the_host, CASES)))


def prepared(case, precision=None):
    layer = case.build()
    inputs = Inputs.of(layer, case.inputs, {})
    if precision is None:
        return layer, inputs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.MindLayersWarning)
        layer.set_precision(precision, storage=precision)
    return layer, inputs.astype(precision)


def assert_same_on_both(case, precision):
    def results():
        layer, inputs = prepared(case, precision)
        predicted = {f"predicted {name}": y for name, y in inputs.predict(layer).items()}
        return predicted | outputs_and_gradients(layer, inputs, training=True)

    with ml.use_device("cpu"):
        expected = results()
    found = results()
    assert difference(expected, found, TOLERANCES[precision or "float32"]) is None
    assert [y.dtype for y in found.values()] == [y.dtype for y in expected.values()]


@each_case
def test_as_declared(case):
    assert_same_on_both(case, None)


@each_case
@pytest.mark.parametrize("precision", ["float64", "float16", "bfloat16"])
def test_other_precisions(case, precision):
    if precision in case.options.get("precisions", FLOATS):
        assert_same_on_both(case, precision)


@each_case
def test_a_step_stays_on_the_card(case, traffic):
    layer, inputs = prepared(case)

    def step():
        tape, result, loss = record(layer, inputs, training=True, keep_statistics=True)
        # The test's own loss uploads a weight for each element of an output.
        weighings = sum(tape._follows(y) for y in outputs_of(result).values() if y.shape)
        return weighings, {} if loss is None else tape.gradients(loss, sources_of(layer, inputs))

    step()
    with traffic() as seen:
        weighings, gradients = step()
    assert all(isinstance(g._data, cupy.ndarray) for g in gradients.values())
    if case.name not in READ_VALUES | READ_SIZES | ON_HOST:
        assert (seen["downloads"], seen["syncs"]) == (0, 0)
        assert seen["uploads"] <= weighings


@each_case
def test_a_plan_moves_only_its_inputs_and_outputs(case, traffic):
    layer = case.build()
    layer.predict(*case.inputs)
    with traffic() as seen:
        outputs = read(layer.predict(*case.inputs))
    if case.name in ON_HOST:
        assert seen["downloads"] > len(outputs)
        return
    # Indices go up once for each op that checks them.
    assert seen["uploads"] <= len(case.inputs) or any(x.dtype.kind in "iu" for x in case.inputs)
    if case.name not in READ_VALUES:
        assert seen["downloads"] <= len(outputs) + bool(seen["check_indices"])


@each_case
def test_a_replay_equals_plain_launches(case):
    layer, results = case.build(), []
    for _ in range(4):
        ml.seed(0)
        results.append(read(layer.predict(*case.inputs)))
    assert difference(results[0], results[3], 0) is None


@each_case
def test_saving_leaves_the_model_on_the_card_and_names_no_device(case):
    with ml.use_device("cpu"):
        expected = case.build().to_json()
    layer = ml.from_json(expected)
    assert layer.to_json() == expected
    assert not any(isinstance(p._data, np.ndarray) for p in layer.parameters())


@each_case
def test_every_chain_in_a_plan_becomes_a_kernel(case, monkeypatch, caplog):
    caplog.set_level("DEBUG", "mindlayers")
    with ml.use_device("cpu"):
        case.build().predict(*case.inputs)
    planless_on_the_host = "without a plan" in caplog.text
    caplog.clear()
    declined, trace = [], Fused._trace

    def recording(self, *signatures):
        run = trace(self, *signatures)
        if run is None:
            declined.append(signatures)
        return run

    monkeypatch.setattr(Fused, "_trace", recording)
    case.build().predict(*case.inputs)
    assert bool(declined) == (case.name in NOT_GENERATED)
    assert ("without a plan" in caplog.text) == planless_on_the_host
