"""At every size a converted model gives PyTorch's answer or refuses."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from tests.interop.pytorch.comparing import (
    Function,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)


def at_most_16(x):
    assert x.size(1) <= 16
    return x + 1


# Each is converted for the shape (2, 6). They are followed by shapes to accept and to refuse.
BRANCHES = {
    "a threshold": (lambda x: x * 2 if x.size(1) > 512 else x + 1, [(1, 1), (3, 512)], [(2, 513)]),
    "an assertion": (at_most_16, [(5, 16)], [(2, 17)]),
    "a remainder": (lambda x: x * 2 if x.size(1) % 2 else x + 1, [(3, 40)], [(2, 7)]),
    "one row": (lambda x: x - x.mean(0) if x.size(0) > 1 else x, [(3, 1)], [(1, 6)]),
    "two axes": (lambda x: x + 1 if x.size(0) < x.size(1) else x, [(8, 9)], [(9, 9)]),
    "no columns": (lambda x: x.mean(1) if x.size(1) else x.sum(1), [(1, 1)], [(2, 0)]),
    "a test of type": (
        lambda x: x * (isinstance(n := x.size(1), int) and n > 30),
        [(1, 30)],
        [(2, 31)],
    ),
    "a harmless shortcut": (lambda x: x.mean(1) if x.size(1) > 1 else x[:, 0], [(3, 1)], []),
    "a squeeze inside": (lambda x: x.squeeze().sum(-1), [(3, 2)], [(3, 1)]),
    "a squeeze at the end": (lambda x: x.sum(1, keepdim=True).squeeze(), [(1, 4), (3, 1)], []),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_sizes_holds_for_every_size_accepted(name):
    function, accepted, refused = BRANCHES[name]
    module = Function(lambda _, x: function(x))
    model = ml.from_json(converted(module, randn(2, 6)).to_json())
    for shape in accepted:
        assert_same_outputs(model, module, randn(*shape))
    for shape in refused:
        with pytest.raises(ml.InputError, match="which the PyTorch code needed"):
            model.predict(np.ones(shape))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: sum(x[:, step] for step in range(x.size(1))),
        lambda _, x: x * x.size(1) ** 0.5,
        lambda _, x: x + 1 if x.size(1) == 3 else x,
    ],
)
def test_a_size_that_is_needed_as_a_number_is_fixed(forward):
    module = Function(forward)
    model = converted(module, randn(2, 3))
    assert_same_outputs(model, module, randn(5, 3))
    with pytest.raises(ml.InputError, match=r"shape \('batch', 3\), found \(2, 2\)"):
        model.predict(np.ones((2, 2)))


def test_a_size_that_escapes_the_tracing_is_found_by_trying_others():
    module = Function(lambda _, x: x + (type(x.size(1)) is int and x.size(1) != 6))
    assert converted(module, randn(2, 6)).inputs[0].shape == ("batch", 6)


def test_an_example_of_one_row_leaves_the_batch_free():
    module = Function(lambda m, x: x + (m.w if x.size(0) == 1 else m.w.expand(x.size(0), 3)))
    module.w = nn.Parameter(randn(1, 3))
    model = converted(module, randn(1, 3))
    for rows in 1, 4:
        assert_same_outputs(model, module, randn(rows, 3))


def test_an_axis_that_must_have_size_one_keeps_it():
    module = Function(lambda _, x: x.squeeze(1) + 1)
    assert converted(module, randn(2, 1, 3)).inputs[0].shape == ("batch", 1, "input_0_2")


def test_a_condition_of_training_leaves_inference_free():
    module = Function(
        lambda m, x: m.a(-x if m.training and x.size(0) > 3 else x), a=nn.Linear(4, 4)
    )
    model = converted(module, randn(8, 4))
    assert_same_training(model, module, randn(4, 4))
    assert_same_outputs(model, module, randn(2, 4))
    with pytest.raises(ml.InputError, match=r"batch > 3.*in training"), ml.Tape(training=True):
        model(np.ones((2, 4)))


def test_a_condition_goes_with_its_part_and_into_onnx(tmp_path):
    module = nn.Sequential(nn.Tanh(), Function(lambda _, x: at_most_16(x)))
    part = ml.interop.from_torch(module, (torch.randn(2, 6),))[1]
    with pytest.raises(ml.InputError, match="input_1 <= 16"):
        part.predict(np.ones((1, 17)))
    ml.interop.to_onnx(part, tmp_path / "part.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "part.onnx")
    assert (session.run(None, {"input_0": np.ones((3, 16), np.float32)})[0] == 2).all()
    with pytest.raises(Exception, match="Reshape"):
        session.run(None, {"input_0": np.ones((3, 17), np.float32)})


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 22},
        {"size": (300, 44), "mode": "nearest-exact"},
        {"scale_factor": 1.1},
        {"scale_factor": 0.7},
        {"scale_factor": 1.3, "recompute_scale_factor": True},
        {"scale_factor": 1.2, "mode": "bilinear"},
    ],
    ids=str,
)
def test_resizing_reads_pytorchs_pixels_at_every_size(settings):
    module = nn.Sequential(nn.Upsample(**settings), nn.Conv2d(1, 1, 2, 2, 1))
    model = ml.from_json(ml.interop.from_torch(module, (torch.randn(2, 1, 26, 8),)).to_json())
    for side in (*range(2, 30), 52, 90, 98, 126, 186):
        assert_same_outputs(model, module, torch.randn(1, 1, side, 4), tolerance=1e-4)


@pytest.mark.parametrize("resizes", [False, True])
def test_a_size_that_must_be_fixed_leaves_the_batch_free(resizes):
    def forward(m, x):
        if resizes:
            return F.interpolate(x.asinh(), scale_factor=0.7)[..., ::2].flatten(1)
        return m.a(x.view(-1, 2, 2).reshape(x.size(0) * x.size(2) // 2, 2, -1))

    module = Function(forward, a=nn.Linear(4, 4))
    model = converted(module, randn(2, 1, 8, 4))
    assert_same_outputs(model, module, randn(5, 1, 8, 4))
