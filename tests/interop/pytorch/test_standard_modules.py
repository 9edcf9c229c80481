"""Each standard module becomes the layer of the same name, and each function its ops."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers import layers as L
from tests.interop.pytorch.comparing import (
    Function,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)

ACTIVATIONS = "ReLU ReLU6 SELU SiLU Mish Sigmoid Tanh Hardswish Identity Flatten"
BY_RANK = {
    "Conv": ((4, 6, 3), {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect"}),
    "ConvTranspose": ((4, 2, 3), {"stride": 2, "output_padding": 1, "bias": False}),
    "MaxPool": ((2,), {"ceil_mode": True}),
    "AvgPool": ((3, 2, 1), {"count_include_pad": False}),
    "AdaptiveAvgPool": ((2,), {}),
    "AdaptiveMaxPool": ((3,), {}),
    "BatchNorm": ((4,), {"momentum": 0.3}),
    "ConstantPad": ((1, 0.5), {}),
    **{f"{name}Pad": ((2,), {}) for name in ("Zero", "Reflection", "Replication", "Circular")},
}
IMAGE, SEQUENCE = (2, 4, 5, 5), (2, 5, 4)
MODULES = [
    *((getattr(nn, name), (), {}, IMAGE) for name in ACTIVATIONS.split()),
    *(
        (getattr(nn, f"{name}{rank}d"), *settings, (2, 4, *[5] * rank))
        for name, settings in BY_RANK.items()
        for rank in (1, 2, 3)
    ),
    (nn.Linear, (5, 3), {"bias": False}, IMAGE),
    (nn.Conv2d, (4, 2, (3, 5)), {"padding": "same"}, IMAGE),
    (nn.ZeroPad2d, ((1, 2, 3, 0),), {}, IMAGE),
    (nn.BatchNorm2d, (4,), {"momentum": None, "affine": False}, IMAGE),
    (nn.InstanceNorm2d, (4,), {"affine": True}, IMAGE),
    (nn.GroupNorm, (2, 4), {}, IMAGE),
    (nn.LayerNorm, ((5, 5),), {"bias": False}, IMAGE),
    (nn.RMSNorm, (5,), {}, IMAGE),
    (nn.LocalResponseNorm, (3, 0.1), {}, IMAGE),
    (nn.LeakyReLU, (0.3, True), {}, IMAGE),
    (nn.PReLU, (4,), {}, IMAGE),
    (nn.ELU, (0.5,), {}, IMAGE),
    (nn.GELU, ("tanh",), {}, IMAGE),
    (nn.Softplus, (2, 1), {}, IMAGE),
    (nn.Hardtanh, (-0.5, 0.2), {}, IMAGE),
    (nn.Softmax, (1,), {}, IMAGE),
    (nn.LogSoftmax, (2,), {}, IMAGE),
    (nn.Dropout, (0.0,), {}, IMAGE),
    (nn.Dropout2d, (0.0,), {}, IMAGE),
    (nn.Unflatten, (1, (2, 2)), {}, IMAGE),
    (nn.Upsample, (None, 2, "bilinear", True), {}, IMAGE),
    (nn.PixelShuffle, (2,), {}, IMAGE),
    (nn.PixelUnshuffle, (5,), {}, IMAGE),
    *(
        (cls, sizes, {"batch_first": first, **settings}, SEQUENCE)
        for first in (True, False)
        for cls, sizes, settings in [
            (nn.RNN, (4, 3), {"nonlinearity": "relu", "bias": False}),
            (nn.GRU, (4, 3, 2), {}),
            (nn.LSTM, (4, 3, 2), {"bidirectional": True, "proj_size": 2}),
            (nn.TransformerEncoderLayer, (4, 2, 8, 0.0), {"activation": "gelu"}),
            (nn.TransformerEncoderLayer, (4, 2, 8, 0.0, nn.SiLU()), {"norm_first": True}),
        ]
    ),
]


@pytest.mark.parametrize("row", MODULES, ids=lambda row: row[0].__name__)
def test_standard_module(row):
    cls, args, settings, shape = row
    module = Function(
        lambda m, x: m.part(x * m.gain), gain=nn.Parameter(randn()), part=cls(*args, **settings)
    )
    model = converted(module, randn(*shape))
    assert type(model["part"]) is getattr(L, cls.__name__)
    assert_same_training(model, module, randn(3, *shape[1:]))
    assert_same_outputs(model, module, randn(1, *shape[1:]))


@pytest.mark.parametrize("first", [True, False])
def test_a_bare_module_keeps_its_names_and_its_layout(first):
    module = nn.LSTM(4, 3, batch_first=first)
    model = converted(module, randn(2, 5, 4))
    assert isinstance(model, L.LSTM) == first
    assert_same_training(model, module, randn(3, 6, 4))


def test_losses_keep_their_class_weights():
    module = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]), label_smoothing=0.1)
    inputs = randn(4, 3), torch.tensor([0, 2, 1, 2])
    assert_same_outputs(converted(module, *inputs), module, *inputs)


def assigned(x):
    y = x.clone()
    y[:, 0] = x[:, 1] * 2
    y[y > 1] = 0
    y[..., 1:3] += 1
    return y


def in_place(x):
    y = x * 2
    alias = y.contiguous()
    y += 1
    F.relu(y, inplace=True)
    return alias.mul_(x).masked_fill_(x > 0, 3)


# Each is converted for the shape (2, 3, 4) and then run on (5, 3, 4).
EXPRESSIONS = {
    "operators": lambda x: (1 - x, 2 / x, -x + 1, 2**x, x**2, x % 2, x // 0.3, x @ x.mT, abs(x)),
    "named": lambda x: (
        torch.add(x, x, alpha=2),
        x.sub(1),
        x.rsqrt(),
        torch.atan2(x, -x),
        x.clamp(min=0),
    ),
    "division": lambda x: [torch.div(x, 0.3, rounding_mode=m) for m in (None, "floor", "trunc")],
    "logic": lambda x: ((x > 0) & ~(x >= 1), (x == 0) | (x != 1), torch.where(x < 0, x, 0.5)),
    "types": lambda x: (
        x.long(),
        (x > 0).to(x),
        x.to("cpu", torch.int32),
        x.float().type_as(x).sign(),
    ),
    "reductions": lambda x: (
        x.sum(),
        x.mean((1, 2), keepdim=True),
        x.amax(dim=1),
        x.argmin(-1),
        x.logsumexp(1),
    ),
    "statistics": lambda x: (
        x.var(1),
        x.std(-1, unbiased=False),
        x.norm(dim=1),
        x.norm(1),
        x.cumsum(0),
    ),
    "extremes": lambda x: (
        *x.max(1),
        x.min(dim=2, keepdim=True).values,
        x.max(),
        torch.max(x, -x),
        *x.topk(2),
    ),
    "shapes": lambda x: (
        x.view(x.size(0), -1),
        x.reshape((*x.shape[:-1], 2, 2)),
        torch.flatten(x, 1),
    ),
    "axes": lambda x: (
        x.permute(2, 0, 1),
        x.transpose(1, 2),
        x.unsqueeze(1).squeeze(1),
        x.flip(1, 2),
        x.roll(1, 1),
    ),
    "repeats": lambda x: (
        x[:, :1].expand(-1, 2, -1),
        x[:1].expand(x.size(0), -1, -1),
        x.repeat(2, 1, 1),
        x.repeat_interleave(2, 1),
    ),
    "joining": lambda x: (torch.cat([x, x], dim=1), torch.stack((x, x), -1), *x.unbind(1)),
    "cutting": lambda x: (*x.chunk(2, 1), *x.split(3, dim=-1), *x.split([1, 2], 1)),
    "indexing": lambda x: (
        x[:, -1],
        x[..., None, ::2],
        x[torch.arange(x.size(0)), 1],
        x.gather(2, x.argsort(2)),
    ),
    "creation": lambda x: (
        torch.zeros(x.size(0), 2, dtype=x.dtype, device=x.device),
        x.new_ones((x.shape[0], 1)),
        torch.ones(x.size(0), x.size(0), dtype=torch.bool).tril(),
        torch.full_like(x, 2),
        x + torch.linspace(0, 1, 4),
        x / x.size(0),
        x.size(0) * x,
    ),
    "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x),
    "assignment": assigned,
    "in_place": in_place,
    "activations": lambda x: (
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x, 0.2),
        F.elu(x),
        F.silu(x),
        torch.sigmoid(x),
        F.softmax(x, 1),
        x.log_softmax(-1),
        F.logsigmoid(x),
        F.softsign(x),
        F.glu(x),
        F.hardsigmoid(x),
    ),
    "norms": lambda x: (
        F.layer_norm(x, (4,)),
        F.group_norm(x, 1),
        F.normalize(x),
        F.cosine_similarity(x, x + 1),
    ),
    "windows": lambda x: (
        F.max_pool1d(x, 2),
        F.avg_pool1d(x, 2, 1),
        F.adaptive_avg_pool1d(x, 1),
        F.pad(x, (1, 2, 0, 1), value=3),
        F.pad(x, (1, 0), "reflect"),
        F.conv1d(x, torch.ones(2, 3, 2).double(), padding=1),
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=x.size(0) + 3, mode="linear"),
    ),
    "weights": lambda x: (
        F.linear(x, x[0], x[0, :, 0]),
        F.embedding(x.argmax(2), x[0].T, 1),
        F.prelu(x, x[0, :, 0]),
        F.batch_norm(x, x[0, :, 0], x[1, :, 0].exp(), eps=0.1),
        F.batch_norm(x, None, None, training=True),
        F.conv_transpose1d(x, x[:2].transpose(0, 1), stride=2),
        F.rms_norm(x, (4,), x[0, 0]),
        torch.addmm(x[0, :, 0], x[0], x[1].t()),
        torch.outer(x[0, 0], x[1, 0]),
    ),
    "images": lambda x: (
        F.pixel_shuffle(x.view(-1, 4, 3, 1), 2),
        F.pixel_unshuffle(x.view(-1, 3, 2, 2), 2),
        F.adaptive_max_pool2d(x[:, None], 2),
        F.avg_pool2d(x[:, None], 2, padding=1),
        F.local_response_norm(x, 2),
        F.interpolate(x[:, None], size=[5, 2], mode="bicubic"),
    ),
    "picking": lambda x: (
        x.select(1, -1),
        x.index_select(2, torch.tensor([3, 0])),
        x.scatter(2, x.argsort(2), x),
        x.scatter_add(1, x.argmax(1, keepdim=True), x[:, :1]),
        x.diff(dim=1, prepend=x[:, :1]),
        x.movedim(0, -1),
        x.unflatten(2, (2, 2)),
        x[:, :1].expand_as(x),
        *iter(x[0]),
    ),
    "grouped_attention": lambda x: F.scaled_dot_product_attention(
        x.repeat(1, 2, 1)[..., None], x[..., None], x[..., None], enable_gqa=True
    ),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_functions(name):
    module = Function(lambda _, x: EXPRESSIONS[name](x))
    model = ml.from_json(converted(module, randn(2, 3, 4)).to_json())
    assert_same_outputs(model, module, randn(5, 3, 4))


def test_every_setting_of_a_standard_module_is_kept_or_known():
    """A setting that a later PyTorch adds would otherwise be ignored."""
    known = """self args kwargs device dtype inplace bias batch_first reduce size_average min_value
        max_value _weight _freeze sparse max_norm norm_type scale_grad_by_freq"""
    for name in set(ml.layers.__all__) & set(nn.__dict__):
        settings = inspect.signature(getattr(nn, name).__init__).parameters
        assert set(settings) <= {*getattr(ml.layers, name)._fields, *known.split()}, name
