"""Saving and loading against torch.save, torch.load and safetensors. `--quick` skips 1 GB.

Checksums are on and fsync is off, as the peers have neither. Every load touches every page.
Loads are timed as they mostly happen, once in a new process, and again in a loop, where a peer's
allocator hands back memory that has been touched already.

`np.fromfile` shows what the memory alone costs. Like a load, it fills new huge pages, and those
take over ten times as long in a virtual machine that has handed its idle memory back to its host.
"""

import argparse
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

import mindlayers as ml
from benchmarks.harness import Race, against, duration, print_table, race
from mindlayers import layers as L

MIB = 1 << 20
HEADINGS = "Work", "mindlayers", "Peer", "Peer's time", "Ratio"


def dense_model(layers, width):
    random = np.random.default_rng(0)

    def weights(*shape):
        return random.random(shape, np.float32)

    return ml.Sequential(
        [
            L.Linear(width, width, weight=weights(width, width), bias=weights(width))
            for _ in range(layers)
        ]
    )


def arrays_of(model):
    """The weights themselves. `numpy()` would copy them, which takes longer than loading them."""
    return {name: parameter._readable() for name, parameter in model.named_parameters().items()}


def state_dict(model):
    return {name: torch.from_numpy(array.copy()) for name, array in arrays_of(model).items()}


def touch(arrays):
    return sum(int(array.reshape(-1).view(np.uint8)[::4096].sum()) for array in arrays.values())


def load_and_touch(path, verify):
    arrays = arrays_of(ml.load(path, verify))
    return arrays, touch(arrays)


def load_safetensors_and_touch(path):
    arrays = safetensors.numpy.load_file(path)
    return arrays, touch(arrays)


def seconds_for(work):
    """After a tiny load by everyone, so that imports are not counted."""
    ml.use_device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        path, tiny = Path(folder) / "tiny", dense_model(1, 2)
        tiny.save(path, "sidecar", durable=False)
        ml.load(path)
        torch.save(state_dict(tiny), path)
        torch.load(path)
        safetensors.numpy.load(safetensors.numpy.save(arrays_of(tiny)))
    start = time.perf_counter()
    _kept = work()
    return time.perf_counter() - start


def race_afresh(contestants, rounds):
    """Like `race`, with each call in a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "safetensors.numpy", "mindlayers"])
    seconds = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            with context.Pool(1) as pool:
                seconds[name].append(pool.apply(seconds_for, (contestants[name],)))
    return Race(seconds)


def row(work, result, ours, peer, target):
    ratio = against(result.ratio(ours, peer), target)
    return work, duration(result.median(ours)), peer, duration(result.median(peer)), ratio


def against_torch(folder, label, model, rounds, save_target, load_target):
    state = state_dict(model)
    ours, theirs = folder / "model.json", folder / "model.pt"
    saves = {
        "ours": lambda: model.save(ours, durable=False),
        "torch.save": lambda: torch.save(state, theirs),
    }
    # The pause lets the file system finish with the file that was replaced.
    yield row(f"Save {label}", race(saves, rounds, pause=0.2), "ours", "torch.save", save_target)
    os.sync()
    loads = {"ours": partial(ml.load, ours), "torch.load": partial(torch.load, theirs)}
    yield row(f"Load {label}", race_afresh(loads, rounds), "ours", "torch.load", load_target)
    yield row(f"Load {label}, in a loop", race(loads, rounds), "ours", "torch.load", None)


def sidecar(folder, model):
    ours, theirs = folder / "sidecar.json", folder / "peer.safetensors"
    model.save(ours, weights="sidecar")
    safetensors.numpy.save_file(arrays_of(model), theirs)
    os.sync()
    loads = {
        "verified": partial(load_and_touch, ours, True),
        "verify=False": partial(load_and_touch, ours, False),
        "safetensors": partial(load_safetensors_and_touch, theirs),
        "np.fromfile": partial(np.fromfile, theirs, np.uint8),
    }
    afresh, looped = race_afresh(loads, 11), race(loads, 11)
    for name, target in ("verified", 0.5), ("verify=False", 0.25):
        yield row(f"Load 100 MB, sidecar, {name}", afresh, name, "safetensors", target)
        yield row(f"Load 100 MB, sidecar, {name}, in a loop", looped, name, "safetensors", None)
    yield row("Load 100 MB, sidecar, verified", afresh, "verified", "np.fromfile", None)


def fsync(folder, model):
    path = folder / "model.json"
    saves = {
        "ours": lambda: model.save(path),
        "durable=False": lambda: model.save(path, durable=False),
    }
    yield row("Save 100 MB with fsync", race(saves, 3), "ours", "durable=False", None)


def scaling(folder, few, many):
    paths = folder / "few.json", folder / "many.json"
    saves = {
        "2,000 layers": lambda: few.save(paths[0], durable=False),
        "ours": lambda: many.save(paths[1], durable=False),
    }
    yield row("Save 20,000 layers", race(saves, 9), "ours", "2,000 layers", 12)
    loads = {"2,000 layers": lambda: ml.load(paths[0]), "ours": lambda: ml.load(paths[1])}
    yield row("Load 20,000 layers", race(loads, 9), "ours", "2,000 layers", 12)


_PEAK = """
import re, sys
import mindlayers as ml

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

def extra_peak(work):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    result = work()
    print(status("VmHWM") - before)
    return result

ml.from_json(ml.layers.Linear(1, 1).to_json())
model = extra_peak(lambda: ml.load(sys.argv[1]))
extra_peak(lambda: model.save(sys.argv[1], durable=False))
"""


def memory(folder, label, model):
    """In a fresh process, whose allocator has nothing to reuse. Needs Linux."""
    path = folder / "model.json"
    model.save(path, durable=False)
    output = subprocess.check_output([sys.executable, "-c", _PEAK, path], text=True)
    load, save = map(int, output.split())
    weights = sum(array.nbytes for array in arrays_of(model).values())
    return label, against(save / MIB, 32), against(load / weights, 1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    ml.use_device("cpu")
    medium, few = dense_model(80, 560), dense_model(2_000, 8)
    sized = {"100 MB": medium}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def large():
            if not quick:
                sized["1 GB"] = dense_model(80, 1768)
                yield from against_torch(folder, "1 GB", sized["1 GB"], 7, 1.0, 1.3)

        rows = itertools.chain(
            against_torch(folder, "100 MB in 160 tensors", medium, 11, 1.0, 1.0),
            sidecar(folder, medium),
            fsync(folder, medium),
            against_torch(folder, "2,000 layers", few, 7, 1.5, 0.7),
            scaling(folder, few, dense_model(20_000, 8)),
            large(),
        )
        print_table(HEADINGS, rows)
        if sys.platform == "linux":
            print_table(
                ("Weights", "Extra peak when saving, MiB", "Extra peak when loading ÷ weights"),
                (memory(folder, label, model) for label, model in sized.items()),
            )


if __name__ == "__main__":
    main()
