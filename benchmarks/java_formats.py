"""Reading a large ND4J stream, and importing a long MindsEye network."""

import json
import tempfile
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import against, duration, print_table, race
from mindlayers.interop import from_mindseye, nd4j

STREAM_BYTES = 100_000_000


def stream_row(folder: Path, dtype: str, order: str) -> tuple[str, ...]:
    path = folder / "array.bin"
    array = np.random.default_rng(0).random(
        (5000, STREAM_BYTES // 5000 // np.dtype(dtype).itemsize)
    )
    nd4j.write(array.astype(dtype), path, order="f" if order == "f" else "c")
    stored, header = np.dtype(dtype).newbyteorder(">"), path.stat().st_size - STREAM_BYTES
    times = race(
        {
            "ours": lambda: nd4j.read(path),
            "in place": lambda: np.fromfile(path, stored, offset=header).byteswap(inplace=True),
            "by copy": lambda: np.fromfile(path, stored, offset=header).astype(dtype),
        }
    )
    peer = min("in place", "by copy", key=times.median)
    tracemalloc.start()
    nd4j.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (
        f"{dtype}, {order} order",
        duration(times.median("ours")),
        duration(times.median(peer)),
        against(times.ratio("ours", peer), 2),
        against(peak / STREAM_BYTES, 2.2),
    )


def network(nodes: int) -> bytes:
    """A chain of dense layers, biases, activations and skip connections."""
    kinds = [
        (
            "FullyConnectedLayer",
            {"inputDims": [2], "outputDims": [2], "weights": np.eye(2).tolist()},
        ),
        ("BiasLayer", {"bias": [0.0, 0.0]}),
        ("SigmoidActivationLayer", {"balanced": True}),
        ("SumInputsLayer", {}),
    ]
    layers, links = {}, {}
    for node in range(1, nodes + 1):
        kind, keys = kinds[(node - 1) % len(kinds)]
        layers[node] = {
            "class": f"com.simiacryptus.mindseye.layers.java.{kind}",
            "id": str(node),
            **keys,
        }
        links[node] = (
            [str(node - 1), str(node - 4)] if kind == "SumInputsLayer" else [str(node - 1)]
        )
    document = {
        "class": "com.simiacryptus.mindseye.network.PipelineNetwork",
        "inputs": ["0"],
        "nodes": {node: str(node) for node in layers},
        "layers": layers,
        "links": links,
        "head": str(nodes),
    }
    return json.dumps(document).encode()


def network_rows() -> Iterator[tuple[object, ...]]:
    files = {nodes: network(nodes) for nodes in (500, 5000, 20_000)}
    # A small import is repeated, or it would catch the machine at only one of its speeds.
    repeats = {nodes: max(1, 5000 // nodes) for nodes in files}

    def load(nodes: int) -> None:
        for _ in range(repeats[nodes]):
            from_mindseye(files[nodes], "new")

    times = race({str(nodes): lambda nodes=nodes: load(nodes) for nodes in files}, rounds=3)
    for nodes in files:
        per_node = times.ratio(str(nodes), "500") * 5000 / (nodes * repeats[nodes])
        yield (
            f"{nodes:,}",
            duration(times.median(str(nodes)) / repeats[nodes]),
            against(per_node, None),
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["100 MB ND4J stream", "Read", "fromfile and swap", "Time ratio", "Peak memory / size"],
            (
                stream_row(Path(folder), *case)
                for case in [("float32", "c"), ("float64", "c"), ("float32", "f")]
            ),
        )
    print_table(["MindsEye nodes", "Import", "Time per node / that of 500"], network_rows())


if __name__ == "__main__":
    main()
