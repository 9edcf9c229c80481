import gc
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mindlayers as ml
from mindlayers import layers as L
from mindlayers.interop import from_torch
from tests.interop.pytorch.comparing import (
    Function,
    assert_same_outputs,
    assert_same_training,
    converted,
    randn,
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.bn(self.relu(self.conv(x)))
        out += x
        return self.relu(out)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stage, self.fc, self.unused = nn.Sequential(Block(), Block()), nn.Linear(3, 2), Block()

    def forward(self, image):
        return self.fc(F.adaptive_avg_pool2d(self.stage(image), 1).view(image.size(0), -1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("allowed", torch.ones(16, 16).tril())

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = (
            t.view(batch, length, 2, width // 2).transpose(1, 2) for t in self.qkv(x).chunk(3, 2)
        )
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.allowed[:length, :length] == 0, -math.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(batch, length, width)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.positions = nn.Parameter(torch.randn(1, 16, 8))
        self.blocks = nn.ModuleList(Attention() for _ in range(2))

    def forward(self, ids):
        assert ids.size(1) <= 16, "too long"
        x = self.tokens(ids) + self.positions[:, : ids.size(1)]
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def test_structure_names_and_free_sizes():
    module = Network()
    module.stage[0].conv.requires_grad_(False)
    model = converted(module, randn(1, 3, 4, 4))
    assert [type(model[name]) for name in ("stage", "stage.1", "stage.1.bn")] == [
        ml.Sequential,
        ml.Graph,
        L.BatchNorm2d,
    ]
    assert [(x.name, x.shape) for x in model.inputs] == [
        ("image", ("batch", 3, "image_2", "image_3"))
    ]
    x = randn(3, 3, 5, 6)
    assert_same_training(model, module, x)
    assert_same_outputs(model, module, x)
    ml.testing.assert_round_trip(model, x.numpy())


def test_a_tied_language_model_takes_any_length():
    module = Gpt()
    model = ml.from_json(converted(module, torch.randint(11, (2, 4))).to_json())
    assert model["head.weight"] is model["tokens.weight"]
    assert_same_training(model, module, torch.randint(11, (3, 7)))
    assert_same_outputs(model, module, torch.randint(11, (1, 1)))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("first", [True, False])
def test_a_whole_transformer_with_masks(first):
    def inputs(batch, source, target):
        padding = torch.arange(source) >= torch.randint(1, source + 1, (batch, 1))
        causal = torch.ones(target, target, dtype=torch.bool).triu(1)
        src, tgt = (randn(batch, n, 4) if first else randn(n, batch, 4) for n in (source, target))
        return src, tgt, causal, padding

    module = Function(
        lambda m, src, tgt, causal, padding: m.inner(
            src, tgt, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding
        ),
        inner=nn.Transformer(4, 2, 2, 1, 8, 0.0, batch_first=first),
    )
    model = converted(module, *inputs(2, 3, 3))
    assert isinstance(model["inner.encoder.layers.1"], L.TransformerEncoderLayer)
    assert_same_training(model, module, *inputs(3, 5, 4))


def test_attention_and_recurrent_states():
    def forward(m, x, memory):
        y, weights = m.attention(x, memory, memory, need_weights=False)
        state = torch.zeros(1, x.size(0), 3, dtype=x.dtype)
        y, (hidden, _) = m.lstm(y, (state, state + 1))
        return {"last": y[:, -1], "hidden": hidden, "weights": weights}

    module = Function(
        forward,
        attention=nn.MultiheadAttention(4, 2, kdim=3, vdim=3, add_bias_kv=True, batch_first=True),
        lstm=nn.LSTM(4, 3, batch_first=True),
    )
    model = converted(module, randn(2, 3, 4), randn(2, 5, 3))
    inputs = randn(4, 2, 4), randn(4, 3, 3)
    assert list(model(*inputs)) == ["last", "hidden"]
    assert_same_training(model, module, *inputs)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.dropout(x),
        lambda m, x: F.dropout(x, 0.5, m.training),
        lambda m, x: F.dropout(x) if m.training else x,
        lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * m.training),
    ],
)
def test_dropout_follows_the_mode(forward):
    x = torch.ones(1000, 1, 1, dtype=torch.float64)
    model = converted(Function(forward, dropout=nn.Dropout()).eval(), x)
    assert (model.predict(x.numpy()) == 1).all()
    with ml.Tape(training=True):
        y = model(x).numpy()
    assert set(y.flat) == {0, 2}
    assert 0.9 < y.mean() < 1.1


def remembering(m, x):
    m.seen.append(x * 2)
    return x + 1


def partly_frozen(m, x):
    with torch.no_grad():
        features = m.a(x).max(1, keepdim=True).values * 2
    return m.b(features + x) * m.b.bn.weight.data.sum()


def deep(weight):
    for _ in range(12):
        weight = weight.tanh()
    return weight


ENTANGLED = {
    "called twice": lambda: Function(lambda m, x: m.a(m.a(x)[:, :, 1:]), a=Block()),
    "changes its input": lambda: Function(
        lambda m, x: m.a(x) + x, a=nn.Sequential(nn.ReLU(True), Block())
    ),
    "leaks a tensor": lambda: Function(
        lambda m, x: m.b(m.a(x) + m.a.seen.pop()), a=Function(remembering, seen=[]), b=Block()
    ),
    "is given a size": lambda: Function(
        lambda m, x: m.b(m.a(x, x.size(0))), a=Function(lambda _, x, n: x * n), b=Block()
    ),
    "is given a weight": lambda: Function(
        lambda m, x: m.a(x, m.b.bn.bias),
        a=Function(lambda _, x, w: x * w[:, None, None]),
        b=Block(),
    ),
    "switches gradients off": lambda: Function(partly_frozen, a=Block(), b=Block()),
    "normalises a weight": lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 2, 2)),
    "computes a weight": lambda: Function(lambda m, x: x * deep(m.w), w=nn.Parameter(randn(1))),
    "is parametrized": lambda: nn.Sequential(
        nn.utils.parametrize.register_parametrization(nn.Conv2d(3, 2, 1), "weight", nn.Tanh())
    ),
}


@pytest.mark.parametrize("name", ENTANGLED)
def test_a_module_that_is_no_plain_function(name):
    module = ENTANGLED[name]()
    model = converted(module, randn(2, 3, 4, 4))
    assert_same_training(model, module, randn(3, 3, 5, 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_gradient_mode_does_not_matter(mode):
    module, x = Block().double(), randn(2, 3, 4, 4)
    with mode():
        model = from_torch(module, (x,))
    assert_same_training(model, module, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNNCell(3, 2),
        lambda: nn.RNNCell(3, 2, False, "relu"),
        lambda: nn.GRUCell(3, 2),
        lambda: nn.LSTMCell(3, 2),
    ],
)
def test_recurrent_cells(make):
    module = Function(lambda m, x: m.cell(x[:, 1], m.cell(x[:, 0])), cell=make())
    assert_same_training(converted(module, randn(2, 2, 3)), module, randn(4, 2, 3))


def test_whole_channels_are_dropped():
    x = torch.ones(20, 5, 3, dtype=torch.float64)
    model = converted(nn.Dropout1d(), x)
    with ml.Tape(training=True):
        assert set(model(x).numpy().sum(2).flat) == {0, 6}


def test_hooks_are_followed():
    module = nn.Linear(2, 2)
    module.register_forward_hook(lambda _, inputs, y: y * 2)
    assert_same_training(converted(module, randn(2, 2)), module, randn(3, 2))


def test_freeing_reaches_every_weight_at_once():
    gc.disable()
    try:
        model = converted(Network(), randn(2, 3, 4, 4))
        parameters = model.parameters()
        model.free_ref()
        assert {p.ref_count for p in parameters} == {0}
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_precision_is_kept(dtype):
    module = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(getattr(torch, dtype))
    model = from_torch(module, torch.randn(2, 3).to(getattr(torch, dtype)))
    assert model["0.weight"].dtype == dtype
    assert model["0.weight"].tolist() == module[0].weight.tolist()


def with_view(view_of, change_view=True):
    """The example lies within the limits, so its outputs cannot show a change that was lost."""

    def forward(m, x):
        y = x * 2
        view = view_of(m, y)
        (view if change_view else y).clamp_(-3, 3)
        return y if change_view else view

    first = Function(lambda _, x: x[:, 0])
    return Function(forward, same=nn.Identity(), flat=nn.Flatten(), first=first)


@pytest.mark.parametrize(
    "module",
    [
        with_view(lambda m, y: y[:, :2]),
        with_view(lambda m, y: y.view(-1), change_view=False),
        with_view(lambda m, y: y.select(1, 0).transpose(0, 1)),
        with_view(lambda m, y: m.flat(m.same(y))),
        with_view(lambda m, y: m.first(y), change_view=False),
        with_view(lambda m, y: m.first(y)),
        with_view(lambda m, y: y.mT.reshape(-1)),  # a copy
        with_view(lambda m, y: y.mT.contiguous(), change_view=False),
        with_view(lambda m, y: y.contiguous().reshape(-1, 2).chunk(2, 1)[1]),
        with_view(lambda m, y: y[:, 1].unsqueeze_(0)),
        with_view(lambda m, y: y.diagonal(1, 1, 2)),
    ],
)
def test_a_change_through_a_view_is_not_lost(module):
    model = converted(module, randn(2, 3, 4) / 9)
    assert_same_outputs(model, module, randn(5, 3, 4) * 9)


def updating_parts(m, x):
    y, total = m.a(x), torch.zeros(2, 4, dtype=x.dtype)
    y[:, 0] += y[:, 1]
    y[..., 1:] *= 2
    total[1] += y.sum((0, 1))
    return y.flatten(1).relu_()[:, :4] + total.sum(0)


def test_changes_in_place_that_are_kept():
    module = Function(updating_parts, a=nn.Linear(4, 4))
    assert_same_training(converted(module, randn(2, 3, 4)), module, randn(5, 3, 4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: (x > 5).type(torch.DoubleTensor) + (x > 6).type(torch.DoubleTensor),
        lambda _, x: x.long().masked_fill(x > 5, 2.5),
        lambda _, x: x + torch.ones(x.size(0), 1, dtype=x.dtype, requires_grad=False),
    ],
)
def test_types_and_options_that_the_example_does_not_show(forward):
    module = Function(forward)
    assert_same_outputs(converted(module, randn(2, 3) / 9), module, randn(9, 3) * 9)


def test_a_branch_on_values_is_refused():
    module = Function(lambda _, x: x if x.sum() > 0 else -x)
    with pytest.raises(ml.FormatError, match="reads a tensor's values"):
        from_torch(module, (torch.ones(2, 3),))


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        ({}, (), "expected a torch.nn.Module, found dict"),
        (nn.LazyLinear(2), (torch.ones(3),), "'weight' has no values yet: call the lazy module"),
        (nn.ReLU(), None, "expected a tuple or a dict of example inputs, found NoneType"),
        (nn.Linear(2, 2), (torch.ones(3),), "the module fails on the example inputs"),
        (Function(lambda _, x: None), (torch.ones(3),), "expected the module to give tensors"),
    ],
)
def test_bad_arguments(module, inputs, message):
    with pytest.raises(ml.MindLayersError, match=message):
        from_torch(module, inputs)


def test_a_window_larger_than_any_image_averages_the_image():
    module = nn.AvgPool2d(1280, ceil_mode=True)  # as the EfficientNet of transformers pools
    assert_same_outputs(converted(module, randn(2, 3, 7, 7)), module, randn(1, 3, 4, 9))
