"""Importing the 90 MB MiniLM from ONNX: time, memory, and the speed of the result.

python -m benchmarks.onnx_import
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import mindlayers as ml
from benchmarks.harness import against, duration, print_table, race
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.serialization.atomic import atomic_write

WIDTH, HEADS, DEPTH = 384, 12, 6

_PEAK = """
import sys
import mindlayers as ml

def status(key):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if key in line)

import onnx
before = status("VmRSS")
ml.interop.from_onnx(sys.argv[1]).save(sys.argv[2])
print(status("VmHWM") - before, status("VmHWM"))
"""


def written_with_layers(imported):
    """The same network from the catalogue's own transformer layer, with the same weights."""

    def block(name):
        projections = [
            imported[f"{name}.attention.self.{part}"] for part in ("query", "key", "value")
        ]
        attention = L.MultiheadAttention(
            WIDTH,
            HEADS,
            in_proj_weight=np.concatenate([part.weight.numpy() for part in projections]),
            in_proj_bias=np.concatenate([part.bias.numpy() for part in projections]),
            out_proj=imported[f"{name}.attention.output.dense"],
        )
        return L.TransformerEncoderLayer(
            WIDTH,
            HEADS,
            4 * WIDTH,
            activation="gelu",
            self_attn=attention,
            linear1=imported[f"{name}.intermediate.dense"],
            linear2=imported[f"{name}.output.dense"],
            norm1=imported[f"{name}.attention.output.LayerNorm"],
            norm2=imported[f"{name}.output.LayerNorm"],
        )

    ids, mask, kinds = inputs = imported.inputs
    x = imported["embeddings.word_embeddings"](ids)
    x = x + imported["embeddings.token_type_embeddings"](kinds)
    x = x + imported["embeddings.position_embeddings"](ops.arange(ids.shape[1]))
    x, padding = imported["embeddings.LayerNorm"](x), ops.equal(mask, 0)
    for number in range(DEPTH):
        x = block(f"encoder.layer.{number}")(x, src_key_padding_mask=padding)
    return ml.Graph(inputs, x)


def conversion(path, target):
    ml.interop.from_onnx(path).save(target)
    saved = os.urandom(target.stat().st_size)  # a plain write refuses to replace a model

    def write_and_sync():
        with atomic_write(target.with_suffix(".bytes")) as file:
            file.write(saved)

    floor = "Writing as many bytes with fsync, and nothing else"
    ours = {
        "from_onnx": lambda: ml.interop.from_onnx(path),
        "from_onnx and save": lambda: ml.interop.from_onnx(path).save(target, durable=False),
        "from_onnx and save with fsync": lambda: ml.interop.from_onnx(path).save(target),
        floor: write_and_sync,
    }
    result = race({"peer": lambda: onnx.load(path), **ours})
    for name in ours:
        times = duration(result.median(name)), f"onnx.load, {duration(result.median('peer'))}"
        yield name, *times, against(result.ratio(name, "peer"), None if name == floor else 5)


def memory(path, target):
    """In a fresh process, whose allocator has nothing to reuse. Needs Linux."""
    peaks = subprocess.check_output([sys.executable, "-c", _PEAK, path, target], text=True).split()
    size = os.path.getsize(path)
    for label, peak in zip(("Memory added by converting", "Peak of the whole process"), peaks):
        ratio = against(int(peak) / size, 3)
        yield label, f"{int(peak) / 1e6:.0f} MB", f"the file, {size / 1e6:.0f} MB", ratio


def prediction(path):
    imported = ml.interop.from_onnx(path)
    written = written_with_layers(imported)
    rng = np.random.default_rng(0)
    for batch, length, calls in (1, 16, 10), (1, 128, 3), (8, 128, 1):
        ids = rng.integers(0, 30522, (batch, length))
        mask = np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))
        inputs = ids, mask.astype(np.int64), np.zeros_like(ids)
        np.testing.assert_allclose(imported.predict(*inputs), written.predict(*inputs), atol=1e-4)
        models = {"imported": imported, "written": written}
        result = race(
            {name: lambda m=model, x=inputs: m.predict(*x) for name, model in models.items()},
            calls=calls,
        )
        yield (
            f"predict, {batch} x {length} tokens",
            duration(result.median("imported")),
            f"written with layers, {duration(result.median('written'))}",
            against(result.ratio("imported", "written"), 1.2),
        )


def main():
    ml.use_device("cpu")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "minilm.json"
        parts = conversion(path, target), memory(path, target), prediction(path)
        print_table(["MiniLM", "Ours", "Peer", "Ratio"], (row for part in parts for row in part))


if __name__ == "__main__":
    main()
