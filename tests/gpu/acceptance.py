"""Accepts mindlayers on a machine with a card. It needs no network, and writes one report.

    python -m tests.gpu.acceptance                 every stage, on the real card
    python -m tests.gpu.acceptance tests racecheck only these, added to the same report
    python -m tests.gpu.acceptance --rehearse      the same steps in small, on the emulated card
    python -m tests.gpu.acceptance --pack wheels   with a network: download what the stages import
    python -m tests.gpu.acceptance --wheels wheels without one: install what is missing from there

Every stage runs whether or not an earlier one has failed, and is stopped at its time limit.
"""

import argparse
import configparser
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from tests.gpu.launcher import ROOT, environment

STAGES = "check", "tests", "memcheck", "racecheck", "benchmark"
CARD = "tests/gpu/card"
_MOST_WORKERS = 12  # each opens a context of about half a gigabyte on the card
_TIME_TO_REPORT = 20  # seconds from Ctrl-C to the end of a stage that has run out of time
_MOST_LINES = 300  # of a stage's output
_HEADING = re.compile(r"^## (\w+): ", re.MULTILINE)


class Stage(NamedTuple):
    command: list[str]
    variables: dict[str, str]


def requirements():
    """What the stages import, apart from CuPy and PyTorch, which have to suit the machine."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    return [*setup["options"]["install_requires"].split(), "pytest", "pytest-xdist"]


def install_missing(wheels, folder):
    """Install into `folder`, so that the machine's own packages stay as they are."""
    names = {re.match(r"[\w-]+", line)[0]: line for line in requirements()}
    missing = [line for name, line in names.items() if not list(metadata.distributions(name=name))]
    if missing:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", folder]
        subprocess.run([*pip, "--find-links", wheels, *missing], check=True)
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.environ.get("PYTHONPATH"), folder])
        )


def stage(name, rehearsal, workers):
    """A stage's command, or else a sentence that says why it cannot run."""
    python, variables = [sys.executable, "-m"], environment(real=not rehearsal)
    variables |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    pytest = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", str(workers)]
    if name == "check":
        return Stage([*python, "mindlayers", "info", "--check"], variables)
    if name == "benchmark":
        del variables["OMP_NUM_THREADS"]
        return Stage([*python, "benchmarks.gpu", *["--rehearse"] * rehearsal], variables)
    if name == "tests":
        chosen = f"{CARD}/test_replay.py" if rehearsal else CARD
        # That file compiles for other cards, which needs no card at all.
        return Stage([*pytest, chosen, f"--ignore={CARD}/test_nvrtc.py"], variables)
    if rehearsal:  # the emulated card's counterparts of the two tools
        variables = environment(sanitize=name == "memcheck", backwards=name == "racecheck")
        return Stage([*pytest, "--capture=sys", f"{CARD}/kernels/test_sums.py"], variables)
    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    search = os.pathsep.join([os.environ.get("PATH", ""), str(toolkit)])
    if (sanitizer := shutil.which("compute-sanitizer", path=search)) is None:
        return "compute-sanitizer was not found. It comes with the CUDA toolkit; set CUDA_PATH."
    options = ["--tool", name, "--target-processes", "all", "--error-exitcode", "1"]
    variables["MINDLAYERS_TEST_POOL"] = "off"  # the pool's large blocks would hide an overrun
    return Stage([sanitizer, *options, *pytest, f"{CARD}/kernels"], variables)


def run(stage, seconds):
    """Give the stage's verdict and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            stage.command,
            env=stage.variables,
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        grace = min(_TIME_TO_REPORT, seconds / 2)
        try:
            verdict = "FAILED" if process.wait(seconds - grace) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
            os.killpg(process.pid, signal.SIGINT)  # pytest then reports what it has run
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return verdict, output.read()


def add_to_report(path, name, heading, text):
    """Put a stage's section in the report, in place of any that an earlier run wrote."""
    old = path.read_text("utf-8") if path.exists() else ""
    _, *parts = _HEADING.split(old)
    sections = dict(zip(parts[::2], parts[1::2]))
    lines = text.splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 3 : -2 * _MOST_LINES // 3] = ["[lines left out]"]
    sections[name] = f"{heading}\n\n" + "".join(f"    {line}\n" for line in lines) + "\n"
    body = "".join(f"## {each}: {sections[each]}" for each in STAGES if each in sections)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"# mindlayers on a GPU\n\n{body}", "utf-8")


def accept(names, report, rehearsal, seconds):
    workers, verdicts = min(os.cpu_count() or 1, _MOST_WORKERS), []
    for name in names:
        start, found = time.monotonic(), stage(name, rehearsal, workers)
        verdict, text = ("NOT RUN", found) if isinstance(found, str) else run(found, seconds)
        card = "the emulated card, as a rehearsal" if rehearsal else "a real card"
        heading = f"{verdict} ({time.monotonic() - start:.0f} s, for {card})"
        add_to_report(report, name, heading, text)
        print(f"{name}: {heading}", flush=True)
        verdicts.append(verdict)
    print(f"The report is {report}")
    return int(set(verdicts) != {"passed"})


def main(words=None):
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu.acceptance",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", help=", ".join(STAGES))
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for each stage")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--pack", metavar="FOLDER")
    parser.add_argument("--wheels", metavar="FOLDER")
    options = parser.parse_args(words)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"expected stages among {', '.join(STAGES)}, found {unknown.pop()}")
    if options.pack:
        download = [sys.executable, "-m", "pip", "download", "-q", "--dest", options.pack]
        return subprocess.call([*download, *requirements()])
    with tempfile.TemporaryDirectory() as folder:
        if options.wheels:
            install_missing(options.wheels, folder)
        names = options.stages or STAGES
        return accept(names, options.report, options.rehearse, 60 * options.minutes)


if __name__ == "__main__":
    sys.exit(main())
