"""Whole networks on the CPU: `predict` against ONNX Runtime, and `fit` against PyTorch.

python -m benchmarks.cpu [words that pick rows] [--threads 1] [--rounds 9]
"""

import argparse
import copy
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import mindlayers as ml
from benchmarks import networks
from benchmarks.harness import against, duration, print_table, race
from mindlayers._backends import current_backend

FOLDER = tempfile.TemporaryDirectory()
IMAGE = 3, 224, 224
Feed = dict[str, np.ndarray]
Contestants = dict[str, Callable[[], Any]]


class Subject(NamedTuple):
    """A model, and the same as ONNX files. The peer is the quickest of those."""

    model: ml.Layer
    files: list[str]


def from_torch(make: Callable[[], torch.nn.Module], *shape: int) -> Callable[[], Subject]:
    @cache
    def subject() -> Subject:
        torch.manual_seed(0)
        module, x = make().eval(), torch.randn(2, *shape)
        path = str(Path(tempfile.mkdtemp(dir=FOLDER.name), "model.onnx"))
        free = {"x": {0: "batch"}}
        torch.onnx.export(
            module, (x[:1],), path, input_names=["x"], dynamic_axes=free, dynamo=False
        )
        return Subject(ml.interop.from_torch(module, (x,)), [path])

    return subject


@cache
def minilm(name: str) -> Subject:
    """ONNX Runtime also gets the file with its own fused attention."""
    path, fused = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}"),
        f"{FOLDER.name}/{name}",
    )
    optimize_model(path, num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(fused)
    return Subject(ml.interop.from_onnx(path), [path, fused])


def floats(*shape: int) -> list[Feed]:
    return [{"x": np.random.default_rng(0).standard_normal(shape, np.float32)}]


def texts(batch: int, lengths: Sequence[int]) -> list[Feed]:
    every = (np.random.default_rng(n).integers(30522, size=(batch, n)) for n in lengths)
    return [
        {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        for ids in every
    ]


class Inference(NamedTuple):
    name: str
    subject: Callable[[], Subject]
    feeds: list[Feed]  # a round makes one call for each
    target: float | None
    tolerance: float = 1e-4


RESNET = from_torch(partial(networks.resnet, 18), *IMAGE)
MOBILENET = from_torch(networks.mobilenet_v2, *IMAGE)
MINILM, MINILM_INT8 = partial(minilm, "model.onnx"), partial(minilm, "model_quantized.onnx")
LENGTHS = np.random.default_rng(0).permutation(range(5, 60)).tolist()


def recurrent(kind: str, width: int, layers: int, both: bool, batch: int, steps: int) -> Inference:
    name = f"{'Bidirectional ' * both}{kind}, {layers} x {width}, {batch} x {steps} steps"
    subject = from_torch(partial(networks.Recurrent, kind, width, layers, both), steps, width)
    return Inference(name, subject, floats(batch, steps, width) * (1 if batch > 1 else 10), 1.0)


INFERENCE = [
    Inference("ResNet-18, batch 1", RESNET, floats(1, *IMAGE) * 4, 0.6),
    Inference("ResNet-18, batch 16", RESNET, floats(16, *IMAGE), 0.6),
    Inference(
        "ResNet-50, batch 4",
        from_torch(partial(networks.resnet, 50), *IMAGE),
        floats(4, *IMAGE),
        None,
    ),
    Inference("MobileNetV2, batch 1", MOBILENET, floats(1, *IMAGE) * 10, 0.9),
    Inference("MobileNetV2, batch 8", MOBILENET, floats(8, *IMAGE), 0.9),
    Inference(
        "U-Net, 128 x 128", from_torch(networks.UNet, 3, 128, 128), floats(1, 3, 128, 128) * 5, 1.0
    ),
    Inference("MiniLM, 8 x 128 tokens", MINILM, texts(8, [128]), 0.95),
    Inference("MiniLM, 5 to 59 tokens", MINILM, texts(1, LENGTHS), 0.85),
    # One value that rounds to the other side changes a quantised model's output by a whole step.
    Inference("MiniLM in int8, 8 x 128 tokens", MINILM_INT8, texts(8, [128]), 1.2, 0.1),
    Inference("MiniLM in int8, 5 to 59 tokens", MINILM_INT8, texts(1, LENGTHS), 1.2, 0.1),
    recurrent("LSTM", 256, 2, False, 32, 100),
    recurrent("LSTM", 256, 2, False, 1, 100),
    recurrent("GRU", 256, 2, False, 32, 100),
    recurrent("LSTM", 32, 1, False, 1, 50),
    recurrent("GRU", 32, 1, True, 1, 50),
    Inference(
        "One sample, 64-64-64-10",
        from_torch(partial(networks.dense, 64, 64, 64, 10), 64),
        floats(1, 64) * 2000,
        0.7,
    ),
]


def predictors(work: Inference, threads: int) -> Contestants:
    (model, files), options = work.subject(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    sessions = [onnxruntime.InferenceSession(path, options) for path in files]
    arrays = [tuple(feed.values()) for feed in work.feeds]
    peers = {
        path: lambda s=s: [s.run(None, feed)[0] for feed in work.feeds]
        for path, s in zip(files, sessions)
    }
    return {"ours": lambda: [model.predict(*given) for given in arrays], **peers}


class Training(NamedTuple):
    name: str
    network: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    steps: int
    target: float


TRAINING = [
    Training(
        "Small CNN with batch norm, batch 128",
        networks.small_cnn_with_batch_norm,
        (128, 1, 28, 28),
        10,
        0.6,
    ),
    Training(
        "784-512-512-10, batch 128",
        partial(networks.dense, 784, 512, 512, 10),
        (128, 784),
        100,
        0.9,
    ),
    Training(
        "Transformer encoder, 4 x 128, 32 x 64 tokens", networks.TextClassifier, (32, 64), 8, 0.9
    ),
    Training("64-64-64-10, batch 32", partial(networks.dense, 64, 64, 64, 10), (32, 64), 1000, 0.3),
]


def trainers(work: Training) -> Contestants:
    """Whole calls of `fit`, against PyTorch's loop with fused Adam. Each gives its mean loss."""
    torch.manual_seed(0)
    module, (batch, *rest) = work.network(), work.shape
    shape = batch * work.steps, *rest
    x = (
        torch.randint(5000, shape)
        if work.network is networks.TextClassifier
        else torch.randn(shape)
    )
    labels, model = torch.randint(10, shape[:1]), ml.interop.from_torch(module.eval(), (x[:2],))
    trainer = ml.training.Trainer(model, ml.layers.CrossEntropyLoss(), ml.training.Adam(1e-4))

    def ours() -> list[float]:
        history = trainer.fit(
            x.numpy(), labels.numpy(), batch_size=batch, shuffle=False, progress=False
        )
        return [history[-1]["loss"]]

    def theirs(layout: torch.memory_format) -> Callable[[], list[float]]:
        network = copy.deepcopy(module).train().to(memory_format=layout)
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-4, fused=True)
        batches = list(zip(x.to(memory_format=layout).split(batch), labels.split(batch)))

        def epoch() -> list[float]:
            total = 0.0
            for inputs, targets in batches:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(network(inputs), targets)
                loss.backward()
                optimizer.step()
                total += loss.item()
            return [total / len(batches)]

        return epoch

    layouts = [torch.preserve_format, torch.channels_last][: 1 + (x.ndim == 4)]
    return {"ours": ours, **{str(layout): theirs(layout) for layout in layouts}}


def measure(
    name: str, contestants: Contestants, tolerance: float, rounds: int
) -> tuple[float, float]:
    """Our time, and its ratio to the quickest peer's. The answers have to agree first."""
    ours, theirs, *_ = (run() for run in contestants.values())
    error = max(np.abs(np.subtract(a, b)).max() / np.abs(b).max() for a, b in zip(ours, theirs))
    if not error < tolerance:
        raise AssertionError(f"{name}: outputs differ by {error:.1e} of their scale")
    times = race(contestants, rounds, pause=0.06 * (ml.get_threads() > 1))
    return times.median("ours"), max(times.ratio("ours", peer) for peer in list(contestants)[1:])


def row(work: Inference | Training, thread_counts: Sequence[int], rounds: int) -> Iterator[str]:
    yield work.name
    for threads in thread_counts:
        torch.set_num_threads(threads)
        ml.set_threads(threads)
        if isinstance(work, Inference):
            contestants, calls, tolerance = (
                predictors(work, threads),
                len(work.feeds),
                work.tolerance,
            )
        else:
            contestants, calls, tolerance = trainers(work), work.steps, 1e-3
        seconds, ratio = measure(work.name, contestants, tolerance, rounds)
        yield from (duration(seconds / calls), against(ratio, work.target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", choices=["cpu", "numpy"], default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ml.use_device(options.device)
    print(f"Engine: {current_backend().about_engine()[0]}.\n")
    for title, peer, table in (
        ("`predict`", "ONNX Runtime", INFERENCE),
        ("A step of `fit`", "PyTorch", TRAINING),
    ):
        chosen = [
            w for w in table if not options.words or any(word in w.name for word in options.words)
        ]
        columns = ((f"{n} thread{'s' * (n > 1)}", f"Of {peer}") for n in options.threads)
        rows = (list(row(work, options.threads, options.rounds)) for work in chosen)
        print_table([title, *itertools.chain(*columns)], rows)


if __name__ == "__main__":
    main()
