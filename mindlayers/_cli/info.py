"""`mindlayers info`: the device, why it was chosen, and what a bug report needs."""

import argparse
import dataclasses
import platform
from importlib import metadata

import numpy as np

from mindlayers._backends import current_backend, current_device
from mindlayers._cli._output import say_json
from mindlayers._version import __version__

EXAMPLE = "mindlayers info --json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    device, card = current_device(), current_backend().description
    versions = {
        "mindlayers": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "cupy": _installed_cupy(),
    }
    if arguments.json:
        fields = dataclasses.asdict(device)
        report = {"device": fields.pop("name"), **fields, "card": card, "versions": versions}
        say_json(report)
        return 0
    lines = {"device": device, "reason": device.reason, "remedy": device.remedy, "card": card}
    if card is not None:
        lines["tf32"] = "on" if device.tf32 else "off"
    lines |= {name: version or "not installed" for name, version in versions.items()}
    for name, value in lines.items():
        if value is not None:
            print(f"{name:<12}{value}")
    return 0


def _installed_cupy() -> str | None:
    """Read from the packages' records, as importing CuPy is slow and may be what fails."""
    found = []
    for name in ("cupy-cuda13x", "cupy-cuda12x", "cupy"):
        found += [f"{package.version} ({name})" for package in metadata.distributions(name=name)]
    return ", ".join(dict.fromkeys(found)) or None
