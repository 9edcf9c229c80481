"""Every layer and op on the card, against NumPy."""

import warnings

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers._dtypes import FLOATS
from mindlayers.testing._probe import (
    Inputs,
    difference,
    outputs_and_gradients,
    record,
    sources_of,
)
from tests.cases import all_cases

CASES = all_cases()
TOLERANCES = {"float64": 1e-11, "float32": 5e-5, "float16": 1e-2, "bfloat16": 6e-2}

# A case is named here by the start of its name.
RUNS_ON_THE_HOST = ()
READS_ITS_VALUES = ()

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def no_unexpected_host_route(case):
    with warnings.catch_warnings():
        action = "ignore" if case.name.startswith(RUNS_ON_THE_HOST) else "error"
        warnings.filterwarnings(action, ".* has no GPU route", ml.MindLayersWarning)
        yield


def prepared(case, precision=None):
    layer, inputs = case.build(), Inputs.of(case.inputs, {})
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
        tape, _, loss = record(layer, inputs, training=True, keep_statistics=True)
        return {} if loss is None else tape.gradients(loss, sources_of(layer, inputs))

    step()
    with traffic() as seen:
        gradients = step()
    assert all(isinstance(g._data, cupy.ndarray) for g in gradients.values())
    waits = seen["downloads"] + seen["syncs"]
    assert not waits or case.name.startswith(RUNS_ON_THE_HOST + READS_ITS_VALUES)


@each_case
def test_saving_leaves_the_model_on_the_card_and_names_no_device(case):
    with ml.use_device("cpu"):
        expected = case.build().to_json()
    layer = ml.from_json(expected)
    assert layer.to_json() == expected
    assert not any(isinstance(p._data, np.ndarray) for p in layer.parameters())
