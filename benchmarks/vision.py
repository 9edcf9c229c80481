"""Convolution, pooling, resizing and padding beside PyTorch, forward and backward, in float32.

Both sides get the same contiguous NCHW input, and every result is compared.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import mindlayers as ml
from benchmarks.harness import against, duration, print_table, race
from mindlayers import layers, ops

TARGET = 1.0
# A layer's name, its settings, and the input's shape.
WORK: list[tuple[str, tuple[Any, ...], tuple[int, ...]]] = [
    ("Conv2d", (3, 64, 7, 2, 3), (8, 3, 112, 112)),
    ("Conv2d", (64, 64, 3, 1, 1), (8, 64, 56, 56)),
    ("Conv2d", (256, 256, 3, 1, 1), (8, 256, 14, 14)),
    ("Conv2d", (64, 128, 3, 2, 1), (8, 64, 56, 56)),
    ("Conv2d", (256, 64, 1), (8, 256, 28, 28)),
    ("Conv2d", (32, 32, 5, 1, 4, 2), (8, 32, 32, 32)),
    ("Conv2d", (128, 128, 3, 1, 1, 1, 32), (8, 128, 28, 28)),
    ("Conv2d", (192, 192, 3, 1, 1, 1, 192), (8, 192, 28, 28)),
    ("Conv1d", (64, 64, 5, 1, 2), (16, 64, 1000)),
    ("Conv3d", (16, 32, 3, 1, 1), (2, 16, 16, 24, 24)),
    ("ConvTranspose2d", (128, 64, 4, 2, 1), (8, 128, 16, 16)),
    ("ConvTranspose2d", (64, 3, 4, 2, 1), (8, 64, 32, 32)),
    ("MaxPool2d", (2,), (16, 64, 56, 56)),
    ("MaxPool2d", (3, 2, 1), (16, 64, 56, 56)),
    ("AvgPool2d", (2,), (16, 64, 56, 56)),
    ("AvgPool2d", (3, 1, 1), (16, 64, 28, 28)),
    ("AdaptiveAvgPool2d", (1,), (32, 512, 14, 14)),
    ("AdaptiveAvgPool2d", (6,), (16, 256, 20, 20)),
    ("Upsample", (None, 2), (8, 64, 56, 56)),
    ("Upsample", (None, 2, "bilinear"), (8, 64, 56, 56)),
    ("Upsample", (None, 2, "bicubic"), (8, 16, 56, 56)),
    ("PixelShuffle", (2,), (8, 128, 56, 56)),
    ("ReflectionPad2d", (3,), (16, 64, 56, 56)),
]


def measure(name: str, settings: tuple[Any, ...], shape: tuple[int, ...]) -> Iterator[str]:
    layer, module = getattr(layers, name)(*settings), getattr(torch.nn, name)(*settings)
    for key, weight in module.named_parameters():
        layer[key].assign(weight.detach().numpy())
    source = torch.randn(shape, requires_grad=True)
    upstream = torch.randn_like(module(source))
    x, gradient = ml.Tensor(source.detach().numpy()), ml.Tensor(upstream.numpy())

    def our_pass() -> list[Any]:
        with ml.Tape() as tape:
            tape.watch(x)
            y = layer(x)
            total = ops.sum(y * gradient)
        return [y, *tape.gradients(total, [x, *layer.parameters()]).values()]

    def their_pass() -> list[Any]:
        y = module(source)
        total = (y * upstream).sum()
        return [y.detach(), *torch.autograd.grad(total, [source, *module.parameters()])]

    for ours, theirs in zip(our_pass(), their_pass(), strict=True):
        scale = theirs.abs().max().item()
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=1e-4 * scale)

    yield f"{name}({', '.join(map(str, settings))})"
    yield " x ".join(map(str, shape))
    forward = {"ours": lambda: layer(x), "theirs": torch.no_grad()(lambda: module(source))}
    for threads in 1, 2:
        ml.set_threads(threads)
        torch.set_num_threads(threads)
        for contestants in forward, {"ours": our_pass, "theirs": their_pass}:
            result = race(contestants, rounds=5, pause=0.02 * (threads - 1))
            ratio = against(result.ratio("ours", "theirs"), TARGET)
            yield f"{duration(result.median('ours'))}, {ratio}"


def main() -> None:
    torch.manual_seed(0)
    passes = [
        f"{kind}, {n}" for n in ("1 thread", "2 threads") for kind in ("Forward", "With backward")
    ]
    print("Our time, and its ratio to PyTorch's.\n")
    with ml.use_device("cpu"):
        print_table(["Layer", "Input", *passes], (list(measure(*work)) for work in WORK))


if __name__ == "__main__":
    main()
