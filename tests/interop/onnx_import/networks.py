"""Small PyTorch networks of the common kinds, to be exported and brought back in."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 5, stride=2, padding=2, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8)
        self.grouped = nn.Conv2d(8, 8, (1, 3), padding=(0, 1), groups=2, padding_mode="reflect")
        self.gate = nn.Conv2d(8, 8, 1)
        self.slope = nn.PReLU(8)
        self.late_norm = nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.stem(x))), 3, 2, 1, ceil_mode=True)
        x = x + self.slope(self.grouped(F.relu6(self.depthwise(x))))
        x = self.late_norm(x * F.hardsigmoid(self.gate(x.mean((2, 3), keepdim=True))))
        x = F.avg_pool2d(F.hardswish(x), 2, 1, 1, count_include_pad=False)
        return self.head(F.adaptive_avg_pool2d(F.silu(x), 1).flatten(1)).log_softmax(1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 8, 3, 2, 1)
        self.group_norm = nn.GroupNorm(2, 8)
        self.up = nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1, groups=2)
        self.instance_norm = nn.InstanceNorm2d(4, affine=True)
        self.out = nn.Conv2d(12, 8, 3, padding="same")

    def forward(self, x):
        low = F.mish(self.group_norm(self.down(x)))
        high = F.leaky_relu(self.instance_norm(self.up(low)), 0.2)
        skip = F.interpolate(low, size=high.shape[2:], mode="bilinear")
        y = F.pixel_shuffle(self.out(torch.cat([high, skip], 1)), 2)
        y = F.pad(F.interpolate(y, scale_factor=2.0), (1, 0, 2, -1), value=0.5)
        return torch.tanh(y[:, :, 1:, ::2])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 6)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 96, batch_first=True)  # too large for the exporter to rearrange
        self.mix = nn.Conv1d(96, 96, 3, padding=1)
        self.head = nn.Linear(96, 3)

    def forward(self, ids):
        y, (_, cell) = self.lstm(self.words(ids))
        y, last = self.gru(y)
        y = self.mix(y.transpose(1, 2)).transpose(1, 2)
        return self.head(y) + self.head(last[-1])[:, None], cell


class Gpt(nn.Module):
    """Attention and its mask written out, and the embedding tied to the output layer."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.places = nn.Embedding(16, 8)
        self.norm = nn.LayerNorm(8)
        self.qkv = nn.Linear(8, 24)
        self.gain = nn.Parameter(torch.rand(8))
        self.wide = nn.Linear(8, 16)
        self.narrow = nn.Linear(16, 8, bias=False)
        self.register_buffer("causal", torch.ones(16, 16).tril())

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places(torch.arange(length))
        heads = self.qkv(self.norm(x)).split(8, -1)
        q, k, v = (part.view(batch, length, 2, 4).transpose(1, 2) for part in heads)
        scores = q @ k.transpose(-1, -2) / math.sqrt(4)
        scores = scores.masked_fill(self.causal[:length, :length] == 0, -math.inf)
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, -1)
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        x = x + self.narrow(F.gelu(self.wide(y), approximate="tanh"))
        return F.linear(x, self.words.weight)


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, 4)
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.places = nn.Parameter(torch.randn(1, 5, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.places
        return F.normalize(self.head(self.block(x)[:, 0]))


class Indexing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(6, 6)

    def forward(self, x):
        x = self.mix(x)
        y = x.clone()
        y[:, 1:3] = x[:, -2:] * 2
        first, second = y.chunk(2, -1)
        y = torch.stack([first, second.flip(1)], -1).flatten(2).roll(1, 2)
        y = torch.where(y > 0, y.clamp(max=0.5), y.abs().sqrt()) + y.cumsum(1) / x.shape[1]
        y = y + y.gather(2, y.argmax(2, keepdim=True)) + y.topk(2).values.repeat(1, 1, 3)
        heads = y.unflatten(2, (2, 3)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return torch.einsum("bhld,blk->bhk", mixed, y) + y.std(1, keepdim=True)


class Network(NamedTuple):
    build: type
    shapes: tuple  # the first is exported; an axis in which the second differs is free
    ids: bool = False

    def example(self, shape):
        return torch.randint(20, shape) if self.ids else torch.randn(shape)


NETWORKS = {
    "cnn": Network(Cnn, ((2, 3, 20, 24), (3, 3, 33, 19))),
    "unet": Network(UNet, ((2, 3, 8, 12), (3, 3, 10, 6))),
    "tagger": Network(Tagger, ((2, 5), (3, 5)), ids=True),
    "gpt": Network(Gpt, ((2, 5), (3, 9)), ids=True),
    "vit": Network(Vit, ((2, 3, 8, 8), (3, 3, 8, 8))),
    "indexing": Network(Indexing, ((2, 5, 6), (3, 7, 6))),
}


def build(name):
    torch.manual_seed(0)
    module = NETWORKS[name].build().eval()
    for key, value in module.state_dict().items():
        if ("norm" in key or "bias" in key or "slope" in key) and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    return module


def export(name, path, dynamo, opset=None):
    """Write a network as ONNX with its free axes, and give the module."""
    module, network = build(name), NETWORKS[name]
    free = [axis for axis, (a, b) in enumerate(zip(*network.shapes)) if a != b]
    if dynamo:
        axes = {"dynamic_shapes": [dict.fromkeys(free, torch.export.Dim.DYNAMIC)], "verbose": False}
    else:
        axes = {"dynamic_axes": {"x": {axis: f"axis_{axis}" for axis in free}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (network.example(network.shapes[0]),),
            path,
            input_names=["x"],
            dynamo=dynamo,
            opset_version=opset,
            **axes,
        )
    return module
