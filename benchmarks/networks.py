"""The networks that the benchmarks time, written in PyTorch with random weights."""

from itertools import pairwise

import torch
from torch import nn


def _conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    norm = nn.BatchNorm2d(outputs)
    norm.running_mean.normal_(0, 0.1)
    norm.running_var.uniform_(0.5, 1.5)
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
    return nn.Sequential(conv, norm)


class _Block(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut, self.after = nn.Sequential(*body), shortcut, after

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.after(self.body(x) + self.shortcut(x))


def _classifier(layers: list[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def resnet(depth: int, base_width: int = 64) -> nn.Module:
    layers = [_conv_norm(3, base_width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    width = base_width
    for stage, count in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        for block in range(count):
            inner, stride = base_width << stage, 2 if stage and not block else 1
            if depth == 18:
                out = inner
                body = [_conv_norm(width, out, 3, stride), nn.ReLU(True), _conv_norm(out, out, 3)]
            else:
                out = 4 * inner
                body = [
                    _conv_norm(width, inner, 1),
                    nn.ReLU(True),
                    _conv_norm(inner, inner, 3, stride),
                ]
                body += [nn.ReLU(True), _conv_norm(inner, out, 1)]
            shortcut = nn.Identity() if out == width else _conv_norm(width, out, 1, stride)
            layers.append(_Block(body, shortcut, nn.ReLU(True)))
            width = out
    return _classifier(layers, width)


def mobilenet_v2() -> nn.Module:
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    layers, width = [_conv_norm(3, 32, 3, 2), nn.ReLU6(True)], 32
    for expansion, out, count, stride in (*stages, (6, 160, 3, 2), (6, 320, 1, 1)):
        for block in range(count):
            inner = width * expansion
            body = [_conv_norm(width, inner, 1), nn.ReLU6(True)] if expansion > 1 else []
            body += [_conv_norm(inner, inner, 3, 1 if block else stride, inner), nn.ReLU6(True)]
            body.append(_conv_norm(inner, out, 1))
            layers.append(
                _Block(body, nn.Identity(), nn.Identity()) if block else nn.Sequential(*body)
            )
            width = out
    return _classifier([*layers, _conv_norm(width, 1280, 1), nn.ReLU6(True)], 1280)


class _EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        q, k, v = (
            project(x).reshape(batch, length, self.heads, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        x = self.norm1(x + self.out(mixed.transpose(1, 2).reshape(batch, length, width)))
        return self.norm2(x + self.feed(x))


def encoder(width: int, heads: int, depth: int) -> nn.Module:
    layers = [_EncoderLayer(width, heads) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(30522, width), nn.LayerNorm(width), *layers)


def minilm() -> nn.Module:
    """BERT's encoder at MiniLM's size: 6 layers, 384 wide, 12 heads."""
    return encoder(384, 12, 6)


def bert() -> nn.Module:
    """BERT's encoder at its base size: 12 layers, 768 wide, 12 heads."""
    return encoder(768, 12, 12)


def dense(*widths: int) -> nn.Module:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Recurrent(nn.Module):
    def __init__(self, kind: str, width: int, layers: int, bidirectional: bool = False) -> None:
        super().__init__()
        self.cell = getattr(nn, kind)(
            width, width, layers, batch_first=True, bidirectional=bidirectional
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.cell(x)[0]


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()

        def block(inputs: int, out: int) -> nn.Module:
            return nn.Sequential(
                _conv_norm(inputs, out, 3), nn.ReLU(), _conv_norm(out, out, 3), nn.ReLU()
            )

        self.down = nn.ModuleList(block(a, b) for a, b in pairwise((3, *widths)))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.up = nn.ModuleList(block(a, b) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for depth, down in enumerate(self.down):
            x = down(nn.functional.max_pool2d(x, 2) if depth else x)
            skipped.append(x)
        for grow, up, earlier in zip(self.grow, self.up, skipped[-2::-1]):
            x = up(torch.cat([earlier, grow(x)], 1))
        return self.head(x)


def small_cnn_with_batch_norm() -> nn.Module:
    def stage(inputs: int, out: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, out, 3, padding=1),
            nn.BatchNorm2d(out),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*stage(1, 32), *stage(32, 64), *head)


class TextClassifier(nn.Module):
    """A transformer encoder of 4 layers, 128 wide."""

    def __init__(self) -> None:
        super().__init__()
        encoder = [_EncoderLayer(128, 4) for _ in range(4)]
        self.body, self.head = nn.Sequential(nn.Embedding(5000, 128), *encoder), nn.Linear(128, 10)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(ids).mean(1))
