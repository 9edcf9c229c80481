"""A GPU's speed, against PyTorch eager on the same card and against a plain copy.

    python -m benchmarks.gpu [words that pick rows] [--tf32]

Both sides use the same precision and TF32 setting, and PyTorch has cuDNN with its autotuner.
Predictions go from NumPy to NumPy on both, and training steps take their batches from NumPy.
"""

import argparse
import itertools
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import mindlayers as ml
from benchmarks import networks
from benchmarks.harness import against, duration, print_table
from mindlayers import layers as L

ROUNDS = 7
ROUND_SECONDS = 0.2
STEPS = 200  # of training, in each timed call
COPY_SHARE = 0.8
AGREEMENT = {"float32": 1e-3, "tf32": 2e-2, "float16": 5e-2}  # of the largest output


class Work(NamedTuple):
    name: str
    network: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    target: float
    precision: str = "float32"
    trains: bool = False


def resnet18() -> torch.nn.Module:
    return networks.resnet(18)


def resnet50() -> torch.nn.Module:
    return networks.resnet(50)


def dense() -> torch.nn.Module:
    return networks.dense(784, 512, 512, 10)


WORK = [
    Work("Training step, 784-512-512-10, batch 128", dense, (128, 784), 0.5, trains=True),
    Work(
        "Training step, small CNN, batch 128",
        networks.small_cnn_with_batch_norm,
        (128, 1, 28, 28),
        0.5,
        trains=True,
    ),
    Work("ResNet-18, batch 1", resnet18, (1, 3, 224, 224), 0.5),
    Work("MiniLM-shaped, 1 x 128 tokens", networks.minilm, (1, 128), 0.5),
    Work("ResNet-50, batch 64, float16", resnet50, (64, 3, 224, 224), 1.0, "float16"),
    Work("BERT-shaped, 64 x 128 tokens, float16", networks.bert, (64, 128), 1.0, "float16"),
]
# A rehearsal runs narrow networks of the same kinds in place of these.
STAND_INS: dict[Callable[[], torch.nn.Module], Callable[[], torch.nn.Module]] = {
    dense: partial(networks.dense, 784, 16, 16, 10),
    **dict.fromkeys((resnet18, resnet50), partial(networks.resnet, 18, 4)),
    **dict.fromkeys((networks.minilm, networks.bert), partial(networks.encoder, 8, 2, 1)),
}


def seconds_for(run: Callable[[], object], calls: int) -> float:
    """Timed with events on the default stream, which both libraries use."""
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    cupy.cuda.runtime.deviceSynchronize()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) / 1e3 / calls


def race(contestants: Mapping[str, Callable[[], object]], rehearsal: bool) -> dict[str, float]:
    """The median time of each, over interleaved rounds after a warm-up."""
    if rehearsal:
        return {name: seconds_for(run, 1) for name, run in contestants.items()}
    calls = {}
    for name, run in contestants.items():
        seconds_for(run, 5)
        calls[name] = max(1, int(ROUND_SECONDS / seconds_for(run, 5)))
    rounds = [
        {n: seconds_for(run, calls[n]) for n, run in contestants.items()} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in contestants}


def predictors(module: Any, model: ml.Layer, x: np.ndarray, work: Work, device: str) -> dict:
    dtype = getattr(torch, work.precision)
    module.to(device, dtype)
    model.set_precision(work.precision, storage=work.precision)

    @torch.inference_mode()
    def theirs() -> np.ndarray:
        given = torch.from_numpy(x).to(device)
        return module(given.to(dtype) if given.is_floating_point() else given).cpu().numpy()

    return {"ours": lambda: model.predict(x), "pytorch": theirs}


def trainers(
    steps: int, module: Any, model: ml.Layer, x: np.ndarray, work: Work, device: str
) -> dict:
    """Each takes `steps` more steps, and gives their mean loss."""
    labels = np.random.default_rng(0).integers(10, size=len(x))
    all_x, all_labels = np.concatenate([x] * steps), np.tile(labels, steps)
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(lr=1e-5))
    optimizer = torch.optim.Adam(module.to(device).train().parameters(), lr=1e-5, fused=True)
    epochs = itertools.count(1)

    def ours() -> float:
        settings = {"batch_size": len(x), "shuffle": False, "progress": False}
        return trainer.fit(all_x, all_labels, epochs=next(epochs), **settings)[-1]["loss"]

    def theirs() -> torch.Tensor:
        losses = []
        for batch in zip(*(torch.from_numpy(a).split(len(x)) for a in (all_x, all_labels))):
            inputs, wanted = (tensor.to(device, non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(inputs), wanted)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    return {"ours": ours, "pytorch": theirs}


def disagreement(contestants: Mapping[str, Callable[[], Any]], calls: int) -> float:
    """Of the results of their last calls."""
    results = []
    for run in contestants.values():
        result = [run() for _ in range(calls)][-1]
        results.append(np.asarray(result.cpu() if torch.is_tensor(result) else result, np.float64))
    return float(np.abs(results[0] - results[1]).max() / np.abs(results[1]).max())


def network_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    for work in WORK:
        if not picked(work.name, options):
            continue
        torch.manual_seed(0)
        shape = (2, *(min(n, 32) if n in (128, 224) else n for n in work.shape[1:]))
        shape = shape if options.rehearse else work.shape
        x = torch.randint(30522, shape) if "tokens" in work.name else torch.randn(shape)
        network = STAND_INS.get(work.network, work.network) if options.rehearse else work.network
        module = network().eval()
        steps = (4 if options.rehearse else STEPS) if work.trains else 1
        with ml.interop.from_torch(module, (x,)) as model:
            make = partial(trainers, steps) if work.trains else predictors
            contestants = make(
                module, model, x.numpy(), work, "cpu" if options.rehearse else "cuda"
            )
            # Only the fourth prediction comes from a graph.
            error = disagreement(contestants, 1 if work.trains or options.rehearse else 4)
            if not error <= max(AGREEMENT[work.precision], AGREEMENT["tf32"] * options.tf32):
                options.wrong.append(f"{work.name}: it differs from PyTorch by {error:.1e}")
                continue
            times = {n: t / steps for n, t in race(contestants, options.rehearse).items()}
        ratio = against(times["ours"] / times["pytorch"], work.target)
        yield [
            work.name,
            duration(times["ours"]),
            duration(times["pytorch"]),
            ratio,
            f"{error:.0e}",
        ]


def bandwidth_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    import cupy

    samples, side = (1, 8) if options.rehearse else (256, 64)
    images = np.random.default_rng(0).standard_normal((samples, 64, side, side), np.float32)
    x, rows = ml.Tensor(images), ml.Tensor(images.reshape(-1, 1024))
    weight, adam = ml.Parameter(images), ml.training.Adam()
    padding, layer_norm = L.ImgPadding(side + 8, side + 8), L.LayerNorm(1024)
    batch_norm, group_norm = L.BatchNorm2d(64), L.GroupNorm(8, 64)
    source, target = cupy.asarray(images), cupy.empty(images.shape, images.dtype)

    def in_training() -> ml.Tensor:
        with ml.Tape(training=True):
            return batch_norm(x)

    # Each with the least that it must read and write, in sizes of the input.
    kernels = {
        "ImgPadding": (lambda: padding(x), 1 + (1 + 8 / side) ** 2),
        "LayerNorm": (lambda: layer_norm(rows), 2),
        "BatchNorm2d, training": (in_training, 3),
        "GroupNorm": (lambda: group_norm(x), 3),
        "Softmax": (lambda: ml.ops.softmax(rows, -1), 2),
        "Adam step": (lambda: adam.step({weight: x}), 7),
    }
    for name, (run, passes) in kernels.items():
        if picked(name, options):
            times = race(
                {"ours": run, "copy": lambda: cupy.copyto(target, source)}, options.rehearse
            )
            rate, copy_rate = passes / times["ours"], 2 / times["copy"]
            verdict = "target" if rate >= COPY_SHARE * copy_rate else "MISSES"
            rates = (f"{each * images.nbytes / 1e9:.0f} GB/s" for each in (rate, copy_rate))
            yield [name, *rates, f"{rate / copy_rate:.0%} ({verdict} {COPY_SHARE:.0%})"]


def picked(name: str, options: argparse.Namespace) -> bool:
    return all(word.lower() in name.lower() for word in options.words)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*", help="run only the rows whose names hold all of these")
    parser.add_argument("--tf32", action="store_true", help="allow TF32 on both sides")
    parser.add_argument(
        "--rehearse", action="store_true", help="check the script: tiny inputs, PyTorch on the CPU"
    )
    options = parser.parse_args(namespace=argparse.Namespace(wrong=[]))
    try:
        ml.use_device("cuda", tf32=options.tf32)
    except ml.DeviceError as error:
        sys.exit(str(error))
    if options.rehearse:
        print("A rehearsal: these times mean nothing.\n")
    elif torch.cuda.is_available():
        tf32 = "on" if options.tf32 else "off"
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, TF32 {tf32}\n")
    else:
        sys.exit("This PyTorch cannot use the GPU. Install a CUDA build of it.")
    warnings.filterwarnings("ignore", "stored as float16", ml.MindLayersWarning)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.tf32
    print_table(["Work", "mindlayers", "PyTorch", "Ratio", "Difference"], network_rows(options))
    print_table(["Kernel", "mindlayers", "Copy", "Share"], bandwidth_rows(options))
    if options.wrong:
        sys.exit("\n".join(options.wrong))


if __name__ == "__main__":
    main()
