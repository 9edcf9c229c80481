"""Whole networks on the CPU, against PyTorch and ONNX Runtime, at 1 and 2 threads.

python -m benchmarks.cpu [words that pick rows] [--threads 1] [--rounds 15]
"""

import argparse
import copy
import io
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
from threadpoolctl import threadpool_limits
from torch.utils.flop_counter import FlopCounterMode

import mindlayers as ml
from benchmarks import networks, start
from benchmarks.harness import against, duration, print_table, race


@dataclass(frozen=True)
class Work:
    name: str
    network: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    of_pytorch: tuple[float, float]  # the targets at 1 and at 2 threads
    of_onnxruntime: tuple[float | None, float | None] = (None, None)
    trains: bool = False
    calls: int = 1


IMAGE = 3, 224, 224
WORK = [
    Work("ResNet-18, batch 16", lambda: networks.resnet(18), (16, *IMAGE), (0.7, 0.7), (1.1, 1.1)),
    Work(
        "ResNet-18, batch 1",
        lambda: networks.resnet(18),
        (1, *IMAGE),
        (0.9, 1.1),
        (1.5, 2),
        calls=3,
    ),
    Work("MiniLM-shaped, 8 x 128 tokens", networks.minilm, (8, 128), (1.45, 1.45), (1.25, 1.25)),
    Work(
        "Training step, small CNN, batch 128",
        networks.small_cnn,
        (128, 1, 28, 28),
        (1, 1),
        trains=True,
    ),
    Work(
        "Training step, 784-512-512-10, batch 128",
        lambda: networks.dense(784, 512, 512, 10),
        (128, 784),
        (1.15, 1.15),
        trains=True,
        calls=10,
    ),
    Work("ResNet-50, batch 8", lambda: networks.resnet(50), (8, *IMAGE), (1, 1)),
    Work("MobileNetV2-shaped, batch 8", networks.mobilenet_v2, (8, *IMAGE), (2, 2)),
    Work("2-layer LSTM, 256 wide, 32 x 100", networks.Lstm, (32, 100, 256), (1.5, 1.5)),
    Work(
        "One sample, 64-64-64-10",
        lambda: networks.dense(64, 64, 64, 10),
        (1, 64),
        (0.7, 0.7),
        calls=1000,
    ),
]
Contestants = dict[str, Callable[[], Any]]


def example(work: Work) -> torch.Tensor:
    return (
        torch.randint(30522, work.shape)
        if work.network is networks.minilm
        else torch.randn(work.shape)
    )


def channels_last(module: Any, x: torch.Tensor) -> tuple[Any, torch.Tensor]:
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    return copy.deepcopy(module).to(memory_format=layout), x.to(memory_format=layout)


def predictors(module: Any, model: ml.Layer, x: torch.Tensor, threads: int) -> Contestants:
    exported = io.BytesIO()
    torch.onnx.export(module, (x,), exported, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(exported.getvalue(), options)
    array, (tuned, tuned_x) = x.numpy(), channels_last(module, x)
    return {
        "ours": lambda: model.predict(array),
        "pytorch": lambda: module(x),
        "tuned": lambda: tuned(tuned_x),
        "onnxruntime": lambda: session.run(None, {"x": array})[0],
    }


def trainers(module: Any, model: ml.Layer, x: torch.Tensor) -> Contestants:
    labels, adam = torch.randint(10, x.shape[:1]), ml.training.Adam(lr=1e-4)

    def ours() -> float:
        with ml.Tape(training=True) as tape:
            loss = ml.ops.cross_entropy(model(x.numpy()), labels.numpy())
        adam.step(tape.gradients(loss, model.parameters()))
        return float(loss)

    def theirs(network: Any, inputs: torch.Tensor, fused: bool | None) -> Callable[[], float]:
        optimizer = torch.optim.Adam(network.parameters(), lr=1e-4, fused=fused)

        def step() -> float:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(inputs), labels)
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return {
        "ours": ours,
        "tuned": theirs(*channels_last(module, x), True),
        "pytorch": theirs(module, x, None),
    }


def sgemm_rate() -> float:
    a = np.ones((1536, 1536), np.float32)
    return 2 * 1536**3 / min(race({"sgemm": lambda: a @ a}, rounds=5).seconds["sgemm"])


def measure(work: Work, threads: int, rounds: int, peak_rate: float) -> list[str]:
    torch.manual_seed(0)
    module, x = work.network().eval(), example(work)
    model = ml.interop.from_torch(module, (x[:2],))
    with torch.set_grad_enabled(work.trains):
        contestants = (
            trainers(module, model, x) if work.trains else predictors(module, model, x, threads)
        )
        for _ in range(1 + work.trains):  # a second step's loss shows the first one's update
            results = {name: np.asarray(run()) for name, run in contestants.items()}
        times = race(contestants, rounds, work.calls, pause=0.15 * (threads > 1))
        with FlopCounterMode(display=False) as counter:
            contestants["pytorch"]()
    error = (
        max(abs(y - results["ours"]).max() for y in results.values())
        / abs(results["pytorch"]).max()
    )
    if not error < 1e-4:
        raise AssertionError(f"{work.name}: outputs differ by {error:.1e} of their scale")
    column, flops = min(threads, 2) - 1, counter.get_total_flops()
    return [
        work.name,
        duration(times.median("ours")),
        against(times.ratio("ours", "pytorch"), work.of_pytorch[column]),
        ""
        if work.trains
        else against(times.ratio("ours", "onnxruntime"), work.of_onnxruntime[column]),
        against(times.ratio("ours", "tuned"), None),
        f"{flops / times.median('ours') / peak_rate:.0%}" if flops else "",
        f"{error:.0e}",
    ]


def scaling() -> Iterator[list[str]]:
    """ResNet-18 at ten times the batch."""
    model = ml.interop.from_torch(networks.resnet(18).eval(), (torch.randn(2, *IMAGE),))
    batches = {
        name: np.ones((n, *IMAGE), np.float32) for name, n in (("small", 20), ("large", 200))
    }
    times = race({name: lambda x=x: model.predict(x) for name, x in batches.items()}, rounds=3)
    peaks = []
    for x in batches.values():
        tracemalloc.start()
        model.predict(x)
        peaks.append(f"{tracemalloc.get_traced_memory()[1] / 2**20:.0f} MiB")
        tracemalloc.stop()
    yield [
        "ResNet-18, batch 200 over batch 20",
        against(times.ratio("large", "small"), 11),
        " over ".join(peaks[::-1]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ml.use_device("cpu")
    chosen = [w for w in WORK if not options.words or any(word in w.name for word in options.words)]
    for threads in options.threads:
        torch.set_num_threads(threads)
        ml.set_threads(threads)
        with threadpool_limits(threads, "blas"):
            rate = sgemm_rate()
            print(f"{threads} thread{'s' * (threads > 1)}; sgemm {rate / 1e9:.0f} GFLOP/s\n")
            headings = [
                "Work",
                "Time",
                "Of PyTorch",
                "Of ONNX Runtime",
                "Of tuned PyTorch",
                "Of sgemm",
                "Error",
            ]
            print_table(headings, (measure(work, threads, options.rounds, rate) for work in chosen))
    if not options.words:
        print_table(["Work", "Time", "Peak memory"], scaling())
        start.main()


if __name__ == "__main__":
    main()
