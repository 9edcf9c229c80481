"""What a layer says when it is given something other than an array."""

import inspect

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.cases import all_cases, floats

CASES = [case for case in all_cases() if not case.name.startswith("ops.")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_no_layer_takes_a_dict_or_text_for_an_array(case):
    layer, inputs = case.build(), case.inputs
    if isinstance(layer, L.Identity):
        return
    optional = list(inspect.signature(layer.forward).parameters.values())[len(inputs) :]
    takes_text = isinstance(layer, L.Tokenizer | L.Waveform | L.LogMelSpectrogram)  # or a path
    for junk in {"a": np.ones(2)}, b"bytes" if takes_text else "text":
        calls = [((*inputs[:i], junk, *inputs[i + 1 :]), {}) for i in range(len(inputs))]
        calls += [(inputs, {p.name: junk}) for p in optional if p.default is None]
        for args, named in calls:
            for run in layer, layer.predict:
                with pytest.raises(ml.InputError):
                    run(*args, **named)


def test_the_input_at_fault_is_named():
    x = floats(2, 3, 4)
    with pytest.raises(ml.InputError, match="MultiheadAttention: expected an array as key, found"):
        L.MultiheadAttention(4, 2).predict(x, {"key": x})


@pytest.mark.parametrize(
    "make",
    [
        lambda: ml.Sequential([L.GRU(4, 4), L.Flatten()]),
        lambda: ml.Sequential([L.MultiheadAttention(4, 2), L.ReLU()]),
        lambda: L.Residual(L.GRU(4, 4)),
        lambda: L.Residual(L.Identity(), L.GRU(4, 4)),
    ],
)
def test_several_outputs_are_not_stacked_into_one_input(make):
    # With one step of one sample, a GRU's outputs and its state have the same shape.
    for run, x in (make().predict, floats(1, 1, 4)), (make(), ml.Input(("batch", 5, 4))):
        with pytest.raises(ml.InputError, match="found a tuple of 2: pick one"):
            run(x)


def test_a_tuple_of_numbers_is_told_to_be_a_list():
    layer = L.Linear(2, 1)
    for run in layer, layer.predict:
        with pytest.raises(ml.InputError, match=r"several inputs: write .* as a list"):
            run((1.0, 2.0))
        assert run([1.0, 2.0]).shape == (1,)
