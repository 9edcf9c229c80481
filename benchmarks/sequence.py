"""Norms, softmax, losses, embedding, attention and recurrent layers beside PyTorch, in float32.

Both passes run in training mode, and every result is compared.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import mindlayers as ml
from benchmarks.harness import against, duration, print_table, race
from mindlayers import layers, ops
from mindlayers._host.threads import limited_blas

TARGET = 1.0


@dataclass
class Work:
    name: str
    settings: tuple[Any, ...]
    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)  # of the call
    channels_last: bool = False

    def inputs(self) -> list[torch.Tensor]:
        if self.name == "Embedding":
            return [torch.randint(self.settings[0], self.shape)]
        x = torch.randn(self.shape)
        x = x.to(memory_format=torch.channels_last) if self.channels_last else x
        labels = [torch.randint(self.shape[1], self.shape[:1])] if "Loss" in self.name else []
        return [x.requires_grad_(), *labels]


WORK = [
    Work("BatchNorm1d", (1024,), (1024, 1024)),
    Work("BatchNorm2d", (64,), (32, 64, 28, 28)),
    Work("BatchNorm2d", (64,), (32, 64, 28, 28), channels_last=True),
    Work("GroupNorm", (8, 64), (32, 64, 28, 28)),
    Work("GroupNorm", (8, 64), (32, 64, 28, 28), channels_last=True),
    Work("LayerNorm", (384,), (32, 128, 384)),
    Work("RMSNorm", (384,), (32, 128, 384)),
    Work("LocalResponseNorm", (5,), (8, 96, 27, 27)),
    Work("GELU", (), (8, 128, 1536)),
    Work("Softmax", (-1,), (8, 12, 128, 128)),
    Work("CrossEntropyLoss", (), (1024, 2000)),
    Work("Embedding", (10000, 384), (32, 128)),
    Work("RNN", (256, 256, 2), (32, 50, 256)),
    Work("GRU", (256, 256, 2), (32, 50, 256)),
    Work("LSTM", (256, 256, 2), (32, 50, 256)),
    Work("MultiheadAttention", (384, 12), (8, 128, 384), {"need_weights": False}),
    Work("MultiheadAttention", (256, 4), (1, 2048, 256), {"need_weights": False}),
    Work("TransformerEncoderLayer", (384, 12, 1536, 0.0, "gelu"), (8, 128, 384)),
]


def measure(work: Work, thread_counts: list[int]) -> Iterator[str]:
    sequences = any(
        word in work.name for word in ("RNN", "GRU", "LSTM", "Attention", "Transformer")
    )
    layer = getattr(layers, work.name)(*work.settings)
    module = getattr(torch.nn, work.name)(
        *work.settings, **{"batch_first": True} if sequences else {}
    )
    weights = dict(module.named_parameters())
    for key, weight in weights.items():
        layer[key].assign(weight.detach().numpy())
    sources = work.inputs()
    tensors = [ml.Tensor._wrap(source.detach().numpy()) for source in sources]  # in the same layout
    learning = int(sources[0].requires_grad)

    def call(function: Any, inputs: list[Any]) -> Any:
        y = function(*inputs * (3 if work.name == "MultiheadAttention" else 1), **work.options)
        return y[0] if isinstance(y, tuple) else y

    upstream = torch.randn_like(call(module, sources))
    gradient = ml.Tensor._wrap(upstream.numpy())

    def our_forward() -> Any:
        with ml.Tape(training=True):
            return call(layer, tensors)

    def our_pass() -> list[Any]:
        with ml.Tape(training=True) as tape:
            watched = [tape.watch(x) for x in tensors[:learning]]
            y = call(layer, tensors)
            total = ops.sum(y * gradient)
        return [y, *tape.gradients(total, [*watched, *(layer[key] for key in weights)]).values()]

    def their_pass() -> list[Any]:
        y = call(module, sources)
        total = (y * upstream).sum()
        return [y.detach(), *torch.autograd.grad(total, [*sources[:learning], *weights.values()])]

    for ours, theirs in zip(our_pass(), their_pass(), strict=True):
        scale = theirs.abs().max().item()
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=1e-4 * scale)

    yield f"{work.name}({', '.join(map(str, work.settings))})"
    yield " x ".join(map(str, work.shape)) + ", channels last" * work.channels_last
    forward = {"ours": our_forward, "theirs": lambda: call(module, sources)}
    for threads in thread_counts:
        ml.set_threads(threads)
        torch.set_num_threads(threads)
        for contestants in forward, {"ours": our_pass, "theirs": their_pass}:
            with limited_blas():
                calls = 1 if sequences else 3
                result = race(contestants, rounds=9, calls=calls, pause=0.02 * (threads - 1))
            ratio = against(result.ratio("ours", "theirs"), TARGET)
            yield f"{duration(result.median('ours'))}, {ratio}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the layers whose names contain one")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    torch.manual_seed(0)
    chosen = [work for work in WORK if any(word in work.name for word in options.words or [""])]
    passes = [
        f"{kind}, {n} thread{'s' * (n > 1)}"
        for n in options.threads
        for kind in ("Forward", "With backward")
    ]
    print("Our time, and its ratio to PyTorch's.\n")
    with ml.use_device("cpu"):
        rows = (list(measure(work, options.threads)) for work in chosen)
        print_table(["Layer", "Input", *passes], rows)


if __name__ == "__main__":
    main()
