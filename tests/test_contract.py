"""Every registered layer keeps the contract that users' own layers are checked against."""

import pytest

import mindlayers as ml
from mindlayers._core.op import OPS, Op
from mindlayers._module.registry import all_layer_types, is_built_in
from mindlayers._module.tracing import trace
from mindlayers._module.walk import layers_in
from tests.cases import all_cases

CASES = all_cases()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_check_layer(case):
    ml.testing.check_layer(case.build(), *case.inputs, **case.options)


def test_case_names_are_unique():
    names = [case.name for case in CASES]
    assert sorted(names) == sorted(set(names))


def test_every_layer_has_a_case():
    built_in = {name for name, cls in all_layer_types().items() if is_built_in(cls)}
    reached = {part._type for case in CASES for part in layers_in(case.build())}
    assert not built_in - reached


def test_every_op_has_a_case():
    reached = set()
    for case in CASES:
        if isinstance(model := case.build(), ml.Graph):  # a trace folds sizes that are known
            reached.update(s.target.name for s in model.program.steps if isinstance(s.target, Op))
        for training in False, True:
            try:
                steps = trace(case.build(), case.inputs, training=training).steps
            except ml.TraceError:
                continue
            reached.update(step.target.name for step in steps)
    built_in = {name for name, op in OPS.items() if is_built_in(op.function)}
    assert not built_in - reached
