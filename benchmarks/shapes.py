"""What new sizes cost in `predict`: `python -m benchmarks.shapes`.

The model is a BERT encoder of 6 layers, 64 wide, which is small enough for any overhead to show.
"""

import argparse
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import nn

import mindlayers as ml
from benchmarks.harness import against, duration, print_table, race
from mindlayers import layers as L
from mindlayers import ops

WORDS, WIDTH, HEADS, DEPTH, LONGEST = 1000, 64, 4, 6, 512
LENGTHS = range(8, 104)


class TorchBert(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(TorchBlock() for _ in range(DEPTH))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        bias = (1.0 - mask[:, None, None, :].float()) * -1e9
        for block in self.blocks:
            x = block(x, bias)
        return x


class TorchBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            project(x).reshape(batch, length, HEADS, -1).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, bias)
        x = self.norm1(x + self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH)))
        return self.norm2(x + self.down(nn.functional.gelu(self.up(x))))


def encoder_layer() -> ml.Layer:
    return L.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, activation="gelu")


class CustomBert(ml.Layer):
    words: ml.Layer = ml.child(lambda _: L.Embedding(WORDS, WIDTH))
    places: ml.Layer = ml.child(lambda _: L.Embedding(LONGEST, WIDTH))
    blocks: ml.Sequential = ml.child(
        lambda _: ml.Sequential([encoder_layer() for _ in range(DEPTH)])
    )

    def forward(self, ids: ml.Tensor, mask: ml.Tensor) -> ml.Tensor:
        x, padding = self.words(ids) + self.places(ops.arange(ids.shape[1])), ops.equal(mask, 0)
        for block in self.blocks:
            x = block(x, src_key_padding_mask=padding)
        return x


class Doubling(ml.Layer):
    def forward(self, x: ml.Tensor) -> ml.Tensor:
        return x * 2


def text(length: int) -> tuple[Any, Any]:
    return np.arange(length)[None] % WORDS, np.ones((1, length), np.int64)


def export(module: nn.Module, path: Path) -> None:
    names = ["ids", "mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    example = tuple(map(torch.from_numpy, text(9)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, example, path, input_names=names, dynamic_axes=axes, dynamo=False)


def berts(module: nn.Module, path: Path) -> dict[str, ml.Layer]:
    inputs = [ml.Input(("batch", "length"), "int64") for _ in range(2)]
    example = [np.tile(x, (2, 1)) for x in text(9)]
    return {
        "built-in layers": ml.Graph(inputs, CustomBert().forward(*inputs)),
        "a user's forward": CustomBert(),
        "from_onnx": ml.interop.from_onnx(path),
        "from_torch": ml.interop.from_torch(module, tuple(example)),
    }


def new_against_repeated(name: str, model: ml.Layer) -> list[str]:
    """Each length is timed at its first call and at its third."""
    model.predict(*text(5))
    ratios, first, third = [], [], []
    for length in LENGTHS:
        inputs = text(length)
        times = [timed(model.predict, inputs) for _ in range(3)]
        first.append(times[0])
        third.append(times[2])
        ratios.append(times[0] / times[2])
    plain = np.median([timed(model, text(length)) for length in LENGTHS])
    return [
        name,
        *(duration(float(seconds)) for seconds in (np.median(first), np.median(third), plain)),
        against(float(np.median(ratios)), 1.3),
    ]


def timed(run: Callable[..., Any], inputs: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    run(*inputs)
    return time.perf_counter() - start


def dense() -> ml.Sequential:
    return ml.Sequential([L.Linear(64, 64), L.ReLU(), L.Linear(64, 64), L.ReLU(), L.Linear(64, 10)])


def against_plain_calls() -> Iterator[list[str]]:
    row, changing = np.ones((1, 64), np.float32), dense()
    weight = changing.parameters()[0]
    batches = itertools.cycle([np.ones((rows, 64), np.float32) for rows in range(1, 100)])

    def after_a_change() -> Any:
        weight.assign(weight)
        return row

    cases: dict[str, tuple[ml.Layer, Callable[[], Any]]] = {
        "64-64-64-10, one sample": (dense(), lambda: row),
        "the same, 99 batch sizes in turn": (dense(), batches.__next__),
        "the same, a weight assigned before each call": (changing, after_a_change),
        "a user's layer of one op": (Doubling(), lambda: row),
    }
    for name, (model, given) in cases.items():
        yield compared(name, model, given)


def compared(name: str, model: ml.Layer, given: Callable[[], Any]) -> list[str]:
    runs = {"predict": lambda: model.predict(given()), "plain": lambda: model(given()).numpy()}
    times = race(runs, rounds=15, calls=99)
    medians = (duration(times.median(contestant)) for contestant in runs)
    return [name, *medians, against(times.ratio("predict", "plain"), 1)]


def stream(model: ml.Layer, path: Path, threads: int) -> list[str]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    texts = [text(int(n)) for n in np.random.default_rng(0).permutation(LENGTHS)]
    runs: dict[str, Callable[[], Any]] = {
        "ours": lambda: [model.predict(*inputs) for inputs in texts],
        "theirs": lambda: [session.run(None, {"ids": ids, "mask": mask}) for ids, mask in texts],
    }
    times = race(runs, rounds=5, pause=0.1)
    medians = (duration(times.median(name) / len(texts)) for name in runs)
    return [f"{len(texts)} lengths", *medians, against(times.ratio("ours", "theirs"), None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    ml.use_device("cpu")
    ml.set_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        module, path = TorchBert().eval(), Path(folder) / "bert.onnx"
        export(module, path)
        models = berts(module, path)
        print_table(
            ["BERT", "new length", "repeated", "plain call", "new / repeated"],
            itertools.starmap(new_against_repeated, models.items()),
        )
        print_table(["Model", "predict", "plain call", "ratio"], against_plain_calls())
        print_table(
            ["Stream", "predict", "ONNX Runtime", "ratio"],
            [stream(models["from_onnx"], path, threads)],
        )


if __name__ == "__main__":
    main()
