"""What the trainer costs, whether its memory is flat, and what a second rank gains.

python -m benchmarks.training [small] [overhead] [memory] [ranks]
"""

import argparse
import gc
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import mindlayers as ml
from benchmarks.harness import against, duration, print_table, race
from mindlayers import layers as L
from mindlayers import training
from mindlayers.models import _fashion_mnist

BATCH = 128
Rows = Iterator[list[str]]


def random_data(rows: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    return generator.random((rows, *shape), np.float32), generator.integers(10, size=rows)


def dense() -> ml.Layer:
    ml.seed(0)
    hidden = [L.Linear(784, 512), L.ReLU(), L.Linear(512, 512), L.ReLU()]
    return ml.Sequential([*hidden, L.Linear(512, 10)])


def small() -> Rows:
    """Whole calls of `fit`, checks included, against PyTorch's plain loop, on one thread."""
    import torch

    torch.set_num_threads(1)
    threads = ml.get_threads()
    ml.set_threads(1)
    for optimizer, loss in itertools.product(("Adam", "SGD"), ("CrossEntropyLoss", "MSELoss")):
        yield _small_row(torch, optimizer, loss)
    ml.set_threads(threads)


def _small_row(torch: Any, optimizer: str, loss: str) -> list[str]:
    steps, batch, nn = 100, 32, torch.nn
    x, y = random_data(steps * batch, 64)
    y = np.eye(10, dtype=np.float32)[y] if loss == "MSELoss" else y
    hidden = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    module, criterion = nn.Sequential(*hidden, nn.Linear(64, 10)), getattr(nn, loss)()
    theirs = getattr(torch.optim, optimizer)(module.parameters(), lr=1e-3)
    batches = list(zip(torch.tensor(x).split(batch), torch.tensor(y).split(batch)))
    model = ml.Sequential(
        [L.Linear(64, 64), L.ReLU(), L.Linear(64, 64), L.ReLU(), L.Linear(64, 10)]
    )
    trainer = training.Trainer(model, getattr(L, loss)(), getattr(training, optimizer)(lr=1e-3))

    def pytorch() -> None:
        for inputs, targets in batches:
            theirs.zero_grad()
            criterion(module(inputs), targets).backward()
            theirs.step()

    fit = partial(trainer.fit, x, y, batch_size=batch, progress=False)
    times = race({"trainer": fit, "pytorch": pytorch}, rounds=25)
    return [
        f"Trainer over PyTorch's loop, 64-64-64-10, batch 32, {optimizer}, {loss}",
        f"{duration(times.median('trainer') / steps)} a step",
        against(times.ratio("trainer", "pytorch"), 0.8),
    ]


def overhead() -> Rows:
    """Whole calls of `fit`, checks included, against a loop that takes the same batches."""
    steps = 100
    x, y = random_data(steps * BATCH, 784)
    trainer = training.Trainer(dense(), L.CrossEntropyLoss(), training.Adam(1e-4))
    model, adam = dense(), training.Adam(1e-4)
    parameters = model.parameters()

    def plain() -> None:
        epochs = adam.steps // steps + 1
        for inputs, labels in training.batches(
            x, y, batch_size=BATCH, epochs=epochs, start=adam.steps
        ):
            with ml.Tape(training=True) as tape:
                loss = ml.ops.cross_entropy(model(inputs), labels)
            adam.step(tape.gradients(loss, parameters))

    times = race(
        {"trainer": lambda: trainer.fit(x, y, batch_size=BATCH, progress=False), "plain": plain},
        rounds=15,
    )
    assert model.equals(trainer.model)
    yield [
        "Trainer over the plain loop, 784-512-512-10, batch 128",
        f"{duration(times.median('trainer') / steps)} a step",
        against(times.ratio("trainer", "plain"), 1.05),
    ]


def memory() -> Rows:
    sizes = {}

    class Gauge(training.Callback):
        def on_step(self, trainer: training.Trainer) -> None:
            if trainer.step in (1000, 10_000):
                sizes[trainer.step] = tracemalloc.get_traced_memory()[0]

    hidden = [L.Linear(64, 128), L.BatchNorm1d(128), L.ReLU(), L.Dropout(0.1)]
    model = ml.Sequential([*hidden, L.Linear(128, 10)])
    trainer = training.Trainer(model, L.CrossEntropyLoss(), training.Adam(), metrics=["accuracy"])
    x, y = random_data(1000 * 16, 64)
    gc.disable()
    tracemalloc.start()
    trainer.fit(x, y, batch_size=16, max_steps=10_000, callbacks=[Gauge()], progress=False)
    tracemalloc.stop()
    gc.enable()
    yield [
        "Memory held at step 10,000 over step 1,000, cycle collector off",
        f"{(sizes[10_000] - sizes[1000]) / 1024:+.0f} KiB",
        against(sizes[10_000] / sizes[1000], 1.05),
    ]


def one_rank(batch: int = BATCH) -> None:
    """Print the seconds that a step takes in this job."""
    x, y = random_data(40 * BATCH, 1, 28, 28)
    trainer = training.Trainer(_fashion_mnist.network(), L.CrossEntropyLoss(), training.AdamW())
    trainer.fit(x, y, batch_size=batch, max_steps=5, distributed=True, progress=False)
    start = time.perf_counter()
    trainer.fit(x, y, max_steps=35, distributed=True, progress=False)
    if training.rank() == 0:
        print((time.perf_counter() - start) / 30)


def ranks() -> Rows:
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=search) or sys.exit("mpiexec is not installed")

    def step_time(count: int, jobs: int = 1) -> float:
        script = f"from benchmarks.training import one_rank; one_rank({BATCH // jobs})"
        command = [launcher, "-n", str(count), sys.executable, "-c", script]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        running = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(jobs)
        ]
        return max(float(job.communicate()[0]) for job in running)

    rounds = [(step_time(1), step_time(2), step_time(1, jobs=2)) for _ in range(7)]
    gain = statistics.median(one / two for one, two, _ in rounds)
    yield [
        "Throughput of two single-threaded ranks over one, Fashion-MNIST network, batch 128",
        f"{BATCH / statistics.median(two for _, two, _ in rounds):,.0f} images a second",
        f"{gain:.2f} ({'target' if gain >= 1.6 else 'MISSES'} 1.6 or more)",
    ]
    yield [
        "The machine's ceiling: two unconnected jobs at once, with half the batch each",
        f"{BATCH / statistics.median(apart for *_, apart in rounds):,.0f} images a second",
        f"{statistics.median(one / apart for one, _, apart in rounds):.2f}",
    ]


def main() -> None:
    parts = {part.__name__: part for part in (small, overhead, memory, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    print_table(["Work", "Measured", "Ratio"], (row for name in chosen for row in parts[name]()))


if __name__ == "__main__":
    main()
