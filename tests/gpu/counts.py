"""Launches, transfers and peak memory of whole models: python -m tests.gpu -m tests.gpu.counts"""

import copy
from collections import Counter
from unittest import mock

import cupy
import numpy as np

import mindlayers as ml
from benchmarks.harness import print_table
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers._backends.cuda.backend import CudaBackend
from tests.gpu.cupy_on_cpu import card
from tests.gpu.networks import resnet18

POOL = cupy.get_default_memory_pool()


class Peak(cupy.cuda.MemoryHook):
    """The most that the pool has had in use, above its level at the start."""

    def __init__(self):
        self.level, self.most = POOL.used_bytes(), 0

    def malloc_postprocess(self, **_):
        self.most = max(self.most, POOL.used_bytes() - self.level)


def dense():
    hidden = [L.Linear(784, 512), L.ReLU(), L.Linear(512, 512), L.ReLU()]
    return ml.Sequential([*hidden, L.Linear(512, 10)])


def predictions(model, x):
    for _ in range(4):
        before = Counter(card.counts)
        model.predict(x)
    return card.counts - before


def steps(model, x):
    class Counts(T.Callback):
        def on_step(self, trainer):
            counts.append(Counter(card.counts))

    counts, rows = [], np.concatenate([x] * 6)
    trainer = T.Trainer(model, L.CrossEntropyLoss(), T.Adam())
    labels = np.arange(len(rows)) % 10
    trainer.fit(rows, labels, batch_size=len(x), callbacks=[Counts()], progress=False)
    return counts[4] - counts[3]


def row(name, work, network, shape, precision, storage):
    with ml.use_device("cpu"):
        model = network()
        model.set_precision(precision, storage=storage)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with Peak() as plain, mock.patch.object(CudaBackend, "replays", lambda *_, **__: None):
        work(copy.deepcopy(model), x)
    with Peak() as peak:
        seen = work(model, x)
    others = sum(seen[kind] for kind in ("launches", "products", "fills", "device_copies"))
    numbers = seen["graphs"], seen["replayed"], others, seen["uploads"], seen["downloads"]
    return [
        f"{name}, {precision} on {storage} weights",
        *map(str, numbers),
        f"{plain.most / 2**20:.0f}, {peak.most / 2**20:.0f}",
    ]


if __name__ == "__main__":
    wide, mixed, narrow = ("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")
    works = [
        ("ResNet-18, batch 1", predictions, resnet18, (1, 3, 224, 224), [wide, narrow]),
        (
            "Training step, 784-512-512-10, batch 2048",
            steps,
            dense,
            (2048, 784),
            [wide, mixed, narrow],
        ),
    ]
    print_table(
        [
            "Work",
            "Graphs",
            "Launches in it",
            "Other launches",
            "Uploads",
            "Reads",
            "Peak MiB without graphs, and with",
        ],
        (row(*work, *types) for *work, all_types in works for types in all_types),
    )
