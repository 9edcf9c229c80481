"""`mindlayers info`: the device, why it was chosen, and what a bug report needs.

With `--check` it also compares each of the device's kernels with plain NumPy.
"""

import argparse
import dataclasses
import platform
from collections import Counter
from collections.abc import Iterable

import numpy as np

from mindlayers._backends import current_backend, current_device
from mindlayers._backends.checks.report import Finding, check_overrides
from mindlayers._backends.cuda.probe import installed_cupy
from mindlayers._cli._output import say, say_json
from mindlayers._version import __version__

_MOST_PROBLEMS = 3  # printed for each kernel
EXAMPLE = "mindlayers info --check"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--check", action="store_true", help="check the device's kernels; exit with 1 if one fails"
    )


def run(arguments: argparse.Namespace) -> int:
    device, card = current_device(), current_backend().description
    engine_reason, engine_remedy = current_backend().about_engine()
    versions = {
        "mindlayers": __version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "cupy": ", ".join(f"{v} ({name})" for name, v in installed_cupy().items()) or None,
    }
    findings = check_overrides(current_backend(), device.tf32) if arguments.check else ()
    if arguments.json:
        fields = dataclasses.asdict(device)
        report = {"device": fields.pop("name"), **fields, "card": card, "versions": versions}
        report |= {"engine_reason": engine_reason, "engine_remedy": engine_remedy}
        checks = [finding._asdict() for finding in findings]
        say_json(report | {"checks": checks} if arguments.check else report)
        return int(any(check["verdict"] == "wrong" for check in checks))
    lines = {"device": device, "reason": device.reason, "remedy": device.remedy, "card": card}
    lines |= {"engine": f"{device.engine}: {engine_reason}", "engine fix": engine_remedy}
    if card is not None:
        lines["tf32"] = "on" if device.tf32 else "off"
    lines |= {name: version or "not installed" for name, version in versions.items()}
    for name, value in lines.items():
        if value is not None:
            print(f"{name:<12}{value}")
    return _report(findings) if arguments.check else 0


def _report(findings: Iterable[Finding]) -> int:
    """Print each finding as it comes, as a GPU takes a while to compile, and give the status."""
    counts: Counter[str] = Counter()
    say()
    for kernel, verdict, cases, problems in findings:
        counts[verdict] += 1
        say(f"{kernel:<32}{verdict:<11}{cases - len(problems)} of {cases} cases agree")
        for problem in problems[:_MOST_PROBLEMS]:
            say(f"    {problem}")
    say(f"{counts['ok']} kernels ok, {counts['wrong']} wrong, {counts['unchecked']} unchecked")
    return int(counts["wrong"] > 0)
