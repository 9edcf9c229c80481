"""Functions for which we have no op, most of which are followed through PyTorch's definitions."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import mindlayers as ml
from tests.interop.pytorch.comparing import (
    Function,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)


def sampled(x):
    grid = F.affine_grid(x[:, :2, 0, :3].tanh(), x.shape, False)
    return F.grid_sample(x, grid, align_corners=False)


def rotated(x):
    pairs = torch.view_as_complex(x.detach().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(pairs.abs(), pairs.real)).flatten(-2) + x


def spectrum(x):
    window = torch.hann_window(4, dtype=x.dtype)
    return torch.stft(x.detach().flatten(1), 4, 2, window=window, return_complex=True).abs()


def rows(x):
    return torch.tensor([1, 0, 1])


# Each is given (batch, 3, height, 4).
FUNCTIONS = {
    "activations": lambda x: F.celu(x, 2) + F.threshold(x, 0.1, 3) + F.softshrink(x) + x.asinh(),
    "special": lambda x: torch.logaddexp(x, -x) + x.sigmoid().logit() + x.erfc() + x.nan_to_num(),
    "products": lambda x: torch.baddbmm(x[:, 0], x[:, 1], x[:, 2].mT @ x[:, 2], beta=2, alpha=3),
    "addcmul": lambda x: torch.addcmul(x, x, x, value=2).addcdiv_(x, x.exp()),
    "tensordot": lambda x: torch.tensordot(x, x[0, :, 0], ([1, 3], [0, 1])),
    "moments": lambda x: sum(torch.var_mean(x, 2)) + F.instance_norm(x).sin().sum(2),
    "sorting": lambda x: x.sort(2, descending=True).values + x.where(x > 0, -x),
    "one hot": lambda x: F.one_hot(x.argmax(1), 3) * x[:, 0, ..., None],
    "image patches": lambda x: F.unfold(x, 2, padding=1),
    "folding": lambda x: F.fold(F.unfold(x, 2), x.shape[2:], 2),
    "windows": lambda x: x.unfold(2, 2, 1) + x.narrow(2, 1, 1)[..., None],
    "sampling": sampled,
    "antialias": lambda x: F.interpolate(x, (3, 2), mode="bilinear", antialias=True),
    "index_add": lambda x: x.index_add(1, rows(x), x * 2).index_fill(3, rows(x), 5),
    "scatter_reduce": lambda x: x.scatter_reduce(1, (x > 0).long(), x, "mean", include_self=False),
    "distances": lambda x: torch.cdist(x[:, 0], x[:, 1], 1) + F.pairwise_distance(x, -x)[:, :1],
    "sizes": lambda x: x * torch.linspace(0, 1, x.size(2), dtype=x.dtype)[:, None],
    "grids": lambda x: x + torch.eye(x.size(2), 4) + torch.meshgrid(x[0, 0, :, 0], x[0, 0, 0])[0],
    "losses": lambda x: F.smooth_l1_loss(x, x.sin()) + F.soft_margin_loss(x, x.sign().detach()),
    "pooling": lambda x: F.max_unpool2d(*F.max_pool2d(x, (1, 2), return_indices=True), (1, 2)),
    "stacking": lambda x: torch.hstack([x, x.rot90(2, (2, 3))]).tensor_split(2, 1)[1],
    "a number": lambda x: x / x.abs().max().item(),
    "selection": lambda x: x.masked_select(x > 0).sum() + x[torch.where(x > 1)].sum(),
    "complex": rotated,
    "fourier": lambda x: x + torch.fft.irfft2(torch.fft.rfft2(x.detach()) ** 2, x.shape[2:]),
    "stft": lambda x: x.sum() + spectrum(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_converts_with_free_sizes(name):
    module = Function(lambda m, x: FUNCTIONS[name](m.a(x)), a=nn.Linear(4, 4))
    model = ml.from_json(converted(module, randn(2, 3, 6, 4)).to_json())
    assert_same_outputs(model, module, randn(5, 3, 7, 4))
    assert_same_training(model, module, randn(4, 3, 5, 4))


def test_a_function_that_comes_down_to_no_op_of_ours_is_named():
    module = nn.Sequential(Function(lambda _, x: torch.linalg.svdvals(x)))
    with pytest.raises(ml.FormatError, match=r"in Function at '0', it calls .*svd.*no op"):
        ml.interop.from_torch(module, (randn(3, 3),))


def tagger(finish, first=True, **unpacking):
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), first, enforce_sorted=False)
        state = x.sum(int(first))[None].repeat(2, 1, 1)
        y, hidden = m.rnn(packed, state)
        return finish(pad_packed_sequence(y, first, **unpacking)[0]), hidden

    return Function(forward, rnn=nn.GRU(3, 3, batch_first=first, bidirectional=True))


@pytest.mark.parametrize(
    "settings", [{}, {"first": False, "padding_value": -1.0}, {"total_length": 9}], ids=str
)
def test_packed_sequences(settings):
    module = tagger(torch.sin, **settings)
    steps = lambda *shape: randn(*shape, 3).transpose(0, int("first" in settings))  # noqa: E731
    model = ml.from_json(converted(module, steps(2, 5), torch.tensor([3, 5])).to_json())
    for lengths in [2, 6, 4], [1, 3, 3]:
        assert_same_outputs(model, module, steps(3, 6), torch.tensor(lengths))
    assert_same_training(model, module, steps(3, 6), torch.tensor([2, 5, 4]))


def test_code_that_needs_the_unpacked_shape_is_given_no_other_one():
    module = tagger(lambda y: y.reshape(y.size(0) * y.size(1), -1))
    model = converted(module, randn(2, 5, 3), torch.tensor([3, 5]))
    assert_same_outputs(model, module, randn(3, 6, 3), torch.tensor([2, 6, 4]))
    with pytest.raises(ml.InputError, match="cut the padding"):
        model.predict(np.ones((2, 6, 3)), [2, 4])
