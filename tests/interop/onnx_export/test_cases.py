"""Every registered layer and op, through onnx's checker and onnxruntime."""

import warnings

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._core.op import OPS
from mindlayers._module.registry import is_built_in
from mindlayers.interop._onnx_export.lowering import RULES
from tests.cases import all_cases
from tests.interop.onnx_export.running import Exported, assert_same

# Random ops are in test_control.py, and a layer that takes raw input cannot be exported.
RAW = "Columns", "LogMelSpectrogram", "Tokenizer", "Waveform"
CASES = [c for c in all_cases() if "random" not in c.name and c.name not in RAW]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
NEEDS_FIXED_SIZES = {"ImgTileSubnet"}
# Every op goes the same way in bfloat16, as float32 that is then rounded.
IN_BFLOAT16 = {"BatchNorm2d", "Conv2d", "Embedding", "LSTM", "TransformerDecoderLayer"}


def resized(x, shape):
    """The same values, cut or repeated along each axis."""
    return x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape)))]


def test_every_op_of_inference_has_a_rule():
    built_in = {op for op in OPS.values() if is_built_in(op.function)}
    inlined = {OPS["custom_gradient"]}
    assert set(RULES) == {op for op in built_in if op.role in ("pure", "random")} - inlined


@every_case
def test_from_example_arrays_and_back(case, tmp_path):
    exported = Exported(case.build(), tmp_path, case.inputs).agrees(*case.inputs)
    assert_same(ml.interop.from_onnx(exported.path)(*case.inputs), exported.model(*case.inputs))
    if case.options.get("batch_independent", True):
        assert {shape[0] for shape in exported.inputs.values()} == {"batch"}
    for batch in 1, 5:
        shapes = [[batch if n == "batch" else n for n in s] for s in exported.inputs.values()]
        exported.agrees(*map(resized, case.inputs, shapes))


@every_case
def test_with_every_size_free(case, tmp_path):
    """Axes of equal size share a name. Each name in turn takes other sizes, if the model allows."""
    model = case.build()
    if isinstance(model, ml.Graph):
        inputs = [x._replace(shape=None) for x in model.program.inputs]
        model.__dict__["program"] = model.program._replace(inputs=tuple(inputs))
    free = tuple(ml.Input([f"n{n}" if n > 1 else 1 for n in x.shape], x.dtype) for x in case.inputs)
    if case.name in NEEDS_FIXED_SIZES:
        with pytest.raises(ml.FormatError, match=f"{case.name}.*is free.*example_inputs"):
            Exported(model, tmp_path, free)
        return
    exported = Exported(model, tmp_path, free).agrees(*case.inputs)
    for size in {n for x in case.inputs for n in x.shape} - {1}:
        for other in size + 1, size + 4:
            arrays = [resized(x, [other if n == size else n for n in x.shape]) for x in case.inputs]
            try:
                wanted = model(*arrays)
            except ml.InputError:
                continue
            exported.agrees(*arrays, wanted=wanted, tolerance=1e-4)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(case, precision, id=f"{case.name}-{precision}")
        for case in CASES
        for precision in ("float64", "float16", *["bfloat16"] * (case.name in IN_BFLOAT16))
    ],
)
def test_in_other_precisions(case, precision, tmp_path):
    model = case.build()
    model.set_precision(precision, precision)
    with warnings.catch_warnings(record=True) as narrowed:
        warnings.simplefilter("always")
        exported = Exported(model, tmp_path, case.inputs)
    assert precision == "float64" or not narrowed
    tolerances = {"float64": 2e-5 if narrowed else 1e-7, "float16": 6e-3, "bfloat16": 2e-2}
    exported.agrees(*case.inputs, tolerance=tolerances[precision])
