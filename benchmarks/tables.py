"""`mindlayers predict` on a CSV file of a million rows, against numpy.loadtxt on the same file.

Each contestant is a process of its own, so both figures include starting Python. The command also
runs a model and writes its results.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import against, duration, print_table
from mindlayers import layers as L

ROOT = Path(__file__).parents[1]
NAMES = [f"x{column}" for column in range(10)]
# For each file: what starts a line, the delimiter, the decimal mark, and what loadtxt needs.
FORMS = {
    "Plain": ("", ",", ".", ""),
    "With a quoted name in each row": (
        '"Doe, J",',
        ",",
        ".",
        "usecols=range(1, 11), quotechar='\"'",
    ),
    "Semicolons and decimal commas": ("", ";", ",", ""),
}
# A small process starts the contestant, because a child's peak memory begins at its parent's.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def write_table(path: Path, rows: int, start: str, delimiter: str, mark: str) -> None:
    numbers = np.random.default_rng(0).normal(size=(1000, len(NAMES)))
    lines = (delimiter.join(f"{x:.6f}" for x in row).replace(".", mark) for row in numbers)
    block = "".join(f"{start}{line}\n" for line in lines)
    with open(path, "w") as file:
        file.write(delimiter.join(["name"] * bool(start) + NAMES) + "\n")
        file.writelines([block] * (rows // 1000))


def measure(folder: str, *words: str) -> tuple[float, float]:
    """The CPU seconds and the peak bytes of memory of a Python process."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MINDLAYERS_DEVICE": "cpu"}
    command = [sys.executable, "-c", MEASURE, *words]
    seconds, peak = subprocess.check_output(command, cwd=folder, env=environment).split()
    return float(seconds), float(peak)


def comparisons(folder: str, rows: int, rounds: int) -> Iterator[list[str]]:
    model = L.Linear(len(NAMES), 2)
    model.metadata["columns"] = NAMES
    model.save(Path(folder, "model.json"))
    for form, (start, delimiter, mark, options) in FORMS.items():
        write_table(Path(folder, "ours.csv"), rows, start, delimiter, mark)
        write_table(Path(folder, "peer.csv"), rows, start, delimiter, ".")  # loadtxt needs points
        command = "-m", "mindlayers", "predict", "model.json", "ours.csv", "-o", "y.npy"
        call = f"loadtxt('peer.csv', delimiter='{delimiter}', skiprows=1, {options})"
        peer = f"import numpy; numpy.{call}"
        runs = np.array(
            [[measure(folder, *command), measure(folder, "-c", peer)] for _ in range(rounds)]
        )
        assert np.load(Path(folder, "y.npy"), "r").shape == (rows // 1000 * 1000, 2)
        ours, ratios = runs[:, 0], runs[:, 0] / runs[:, 1]
        yield [
            form,
            duration(statistics.median(ours[:, 0])),
            against(statistics.median(ratios[:, 0]), None),
            f"{statistics.median(ours[:, 1]) / 2**20:.0f} MiB",
            against(statistics.median(ratios[:, 1]), None),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ["File", "CPU time", "Of numpy.loadtxt", "Peak memory", "Of numpy.loadtxt"],
            comparisons(folder, arguments.rows, arguments.rounds),
        )


if __name__ == "__main__":
    main()
