"""From process start to a first prediction or to a command's end, and installed size."""

import compileall
import configparser
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import mindlayers as ml
from benchmarks import networks
from benchmarks.files import dense_model
from benchmarks.harness import against, duration, print_table, race

ROOT = Path(__file__).parents[1]
PROGRAMS = {
    "ours": """
import numpy, mindlayers
y = mindlayers.load("model.json").predict(numpy.ones((1, 784), "float32"))
""",
    "pytorch": """
import torch
from torch.nn import Linear, ReLU, Sequential
model = Sequential(Linear(784, 512), ReLU(), Linear(512, 512), ReLU(), Linear(512, 10))
model.load_state_dict(torch.load("model.pt"))
with torch.no_grad():
    y = model(torch.ones(1, 784))
""",
    "onnxruntime": """
import numpy, onnxruntime
y = onnxruntime.InferenceSession("model.onnx").run(None, {"x": numpy.ones((1, 784), "float32")})[0]
""",
}


def process(folder: str, *words: str, prints: str = "") -> Callable[[], None]:
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}

    def run() -> None:
        command = [sys.executable, *words]
        assert prints in subprocess.check_output(command, cwd=folder, env=environment, text=True)

    return run


def first_prediction() -> list[str]:
    """Of a saved 2.7 MB network."""
    module, x = networks.dense(784, 512, 512, 10).eval(), torch.ones(1, 784)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        ml.interop.from_torch(module, (x,)).save(Path(folder, "model.json"))
        torch.save(module.state_dict(), Path(folder, "model.pt"))
        torch.onnx.export(module, (x,), f"{folder}/model.onnx", input_names=["x"], dynamo=False)
        check = f"assert abs(float(y[0, 0]) - {module(x)[0, 0].item()}) < 1e-5"
        runs = {name: process(folder, "-c", text + check) for name, text in PROGRAMS.items()}
        times = race(runs, 11)
    ratios = (
        against(times.ratio("ours", "pytorch"), 0.2),
        against(times.ratio("ours", "onnxruntime"), 1.15),
    )
    return ["Process start to first prediction", duration(times.median("ours")), *ratios]


def commands() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        dense_model(80, 1532).save(Path(folder, "model.json"))  # 1.0 GB as base64
        runs = {
            "`mindlayers --help`": process(folder, "-m", "mindlayers", "--help", prints="usage"),
            "`mindlayers inspect` on a 1 GB file": process(
                folder, "-m", "mindlayers", "inspect", "model.json", prints="187,884,480"
            ),
        }
        times = race({**runs, "peer": process(folder, "-c", "import numpy, marshmallow")}, 15)
    for name in runs:
        yield [name, duration(times.median(name)), against(times.ratio(name, "peer"), 2)]


def installed_bytes(*requirements: str) -> int:
    """The files of these packages and of all that they require, compiled Python included."""
    sizes: dict[str, int] = {}
    pending = list(map(Requirement, requirements))
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        if name not in sizes and (wanted.marker is None or wanted.marker.evaluate({"extra": ""})):
            package = metadata.distribution(name)
            files = (Path(file.locate()) for file in package.files or ())
            sizes[name] = sum(file.stat().st_size for file in files if file.is_file())
            pending += map(Requirement, package.requires or ())
    return sum(sizes.values())


def install_size() -> list[str]:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    folders = (ROOT / name for name in ("mindlayers", "compat", "serialization", "models"))
    own = sum(
        Path(top, name).stat().st_size
        for f in folders
        for top, _, names in os.walk(f)
        for name in names
    )
    ours = own + installed_bytes(*config["options"]["install_requires"].split())
    ratios = (
        against(ours / installed_bytes("torch"), 0.12),
        against(ours / installed_bytes("onnxruntime"), None),
    )
    return ["Installed size, with dependencies", f"{ours / 2**20:.0f} MiB", *ratios]


def main() -> None:
    compileall.compile_dir(ROOT / "mindlayers", quiet=2)  # as an install does
    print_table(
        ["Work", "Ours", "Of PyTorch", "Of ONNX Runtime"], [first_prediction(), install_size()]
    )
    print_table(["Command", "Ours", "Of importing NumPy and marshmallow"], commands())


if __name__ == "__main__":
    main()
