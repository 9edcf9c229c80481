"""Run the tests under Wine, on ARM and an old x86-64 under QEMU, and on the newest Python.

python scripts/check_platforms.py [--quick] [--zig] [--only PLATFORM ...] [-- pytest arguments]

It runs on x86-64 Linux, and docs/platforms.md lists the programs that it needs. Each platform gets
its own real Python and wheels, which are kept in .cache/platforms.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from build_release import NATIVE, ROOT, TARGETS, compile_engine
from check_versions import EXTRAS, TESTS_WITHOUT_TORCH, requirements

EXCHANGE = "tests/test_platforms.py::test_a_model_from_any_platform_loads_with_the_same_bytes"
ENGINE_TESTS = [f"tests/native/test_{name}.py" for name in ("kernels", "programs")]
# One case of each kernel's test, and a model that is trained, saved and read by the others.
QUICK = [ENGINE_TESTS[0], EXCHANGE, "-k", "[0] or any_platform"]
# The core, file, training and command-line tests. Many of them compare with PyTorch.
TESTS = [
    *(f"tests/{name}" for name in ("core", "module", "golden", "persistence", "serialization")),
    *(f"tests/{name}" for name in ("training", "cli", "test_platforms.py", "test_scenarios.py")),
    "--ignore=tests/training/test_mpi.py",
]
TOOLS = ["jsonschema", "openpyxl", "pandas", "polars", "xlwt"]
DEVICES = ["cpu", "numpy"]  # the compiled engine, and NumPy alone
PEERS = ["onnx", "safetensors"]


class Platform(NamedTuple):
    target: str  # a key of TARGETS
    conda_name: str
    wheels_for: str
    gcc: str
    emulator: str = ""
    python: str = "3.12"
    tests: Sequence[str] = ()  # these run on each engine, after the quick ones
    peers: Sequence[str] = ()  # the libraries that those tests compare with


_X86 = "linux-x86-64", "linux-64", "x86_64-manylinux_2_28", "gcc"
PLATFORMS = {
    "windows": Platform(
        "windows",
        "win-64",
        "windows",
        "x86_64-w64-mingw32-gcc",
        "wine",
        python="3.11",  # later ones call functions that Wine 8 lacks
        tests=[*ENGINE_TESTS, *TESTS],
        peers=[*PEERS, "onnxruntime", "torch==2.13.0"],
    ),
    "arm": Platform(
        "linux-arm",
        "linux-aarch64",
        "aarch64-manylinux_2_28",
        "aarch64-linux-gnu-gcc",
        "qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu",
        tests=TESTS,
        # This PyTorch does not bring CUDA along. ONNX Runtime crashes under QEMU.
        peers=[*PEERS, "torch==2.9.1"],
    ),
    "no-avx": Platform(*_X86, "qemu-x86_64 -cpu Nehalem"),
    "newest-python": Platform(*_X86, python="3.15", tests=TESTS_WITHOUT_TORCH),
}
# Packages written in Rust take their random numbers from this function, which Wine 8 lacks.
PROCESS_PRNG = """
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL ProcessPrng(void *to, SIZE_T count) { return RtlGenRandom(to, count); }
"""


def install(platform: Platform, home: Path, packages: list[str]) -> list[str]:
    """Install the platform's Python and packages. Gives the command that starts that Python."""
    is_windows = platform.target == "windows"
    python = home / ("python.exe" if is_windows else f"bin/python{platform.python}")
    if not python.exists():
        create = ["micromamba", "create", "-qy", "-p", str(home), "-c", "conda-forge"]
        wanted = ["--platform", platform.conda_name, f"python={platform.python}"]
        subprocess.run([*create, *wanted], check=True)
    uv = [sys.executable, "-m", "uv", "pip", "install", "-q", *packages]
    if not platform.emulator:  # a package that has no wheel for this Python is compiled
        subprocess.run([*uv, "--python", str(python)], check=True)
        return [str(python)]
    site = home / ("Lib" if is_windows else f"lib/python{platform.python}") / "site-packages"
    wheels = ["--python-platform", platform.wheels_for, "--python-version", platform.python]
    subprocess.run([*uv, *wheels, "--only-binary=:all:", "--target", str(site)], check=True)
    if is_windows:
        if not (home / "wine").exists():  # Python does not start on Wine's default, Windows 7
            subprocess.run(["wine", "winecfg", "-v", "win10"], env=_variables(home), check=True)
        if not (library := home / "bcryptprimitives.dll").exists():
            compile_library = [platform.gcc, "-shared", "-xc", "-", "-o", str(library)]
            subprocess.run(compile_library, input=PROCESS_PRNG, text=True, check=True)
        return ["wine", str(python)]
    # Python takes this script for its own program, so its child processes are emulated too.
    launcher = home / "bin" / "emulated-python"
    start = f'exec {platform.emulator} -0 "$0" {shlex.quote(str(python))} "$@"'
    launcher.write_text(f"#!/bin/sh\n{start}\n", "utf-8")
    launcher.chmod(0o755)
    return [str(launcher)]


def packages_for(platform: Platform, is_quick: bool) -> list[str]:
    if is_quick or not platform.tests:
        return ["pytest", *requirements()]
    return ["pytest", *requirements(*EXTRAS), *TOOLS, *platform.peers]


def runs_for(arguments: argparse.Namespace) -> Iterator[tuple[str, str, Sequence[str]]]:
    """The platform, the device and pytest's arguments of each run."""
    if not arguments.tests:
        yield from ((name, "cpu", QUICK) for name in arguments.only)
    for device, name in product([] if arguments.quick else arguments.devices, arguments.only):
        if tests := arguments.tests or PLATFORMS[name].tests:
            yield name, device, [t for t in tests if device == "cpu" or t not in ENGINE_TESTS]


def engine_for(platform: Platform, cache: Path, with_zig: bool) -> Path:
    """The platform's engine, which is compiled again when its sources or options have changed."""
    target = TARGETS[platform.target]
    library = cache / f"{platform.target}-{'zig' if with_zig else 'gcc'}-{target.library}"
    sources = [ROOT / NATIVE / "build.py", *(ROOT / NATIVE).glob("csrc/*")]
    if not library.exists() or library.stat().st_mtime < max(map(os.path.getmtime, sources)):
        compile_engine(target, library, None if with_zig else platform.gcc)
    return library


def _variables(home: Path) -> dict[str, str]:
    # A core type that was chosen for this machine would crash OpenBLAS on an emulated one.
    unwanted = "PYTHONDONTWRITEBYTECODE", "PYTHONUTF8", "OPENBLAS_CORETYPE"
    return {key: value for key, value in os.environ.items() if key not in unwanted} | {
        "PYTHONPATH": str(ROOT),
        "WINEPREFIX": str(home / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b",  # NumPy calls functions that Wine's own copy lacks
        "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP cannot read the processors under Wine
    }


def passes(python: list[str], tests: Sequence[str], variables: dict[str, str]) -> bool:
    command = [*python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    # Python under Wine can write to a pipe, but not to every file or terminal.
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as tester:
        assert tester.stdout
        while printed := os.read(tester.stdout.fileno(), 4096):
            os.write(sys.stdout.fileno(), printed)
    return tester.returncode == 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few tests of the compiled engine")
    parser.add_argument("--zig", action="store_true", help="compile as for the release's wheels")
    parser.add_argument("--only", nargs="+", choices=PLATFORMS, default=list(PLATFORMS))
    parser.add_argument("--cache", type=Path, default=ROOT / ".cache" / "platforms")
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=DEVICES)
    parser.add_argument("tests", nargs="*", help="pytest's arguments, in place of the usual tests")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    cache, chosen = arguments.cache.resolve(), {name: PLATFORMS[name] for name in arguments.only}
    programs = {"micromamba", *(p.emulator.split()[0] for p in chosen.values() if p.emulator)}
    programs.update(p.gcc for p in chosen.values())
    if missing := sorted(name for name in programs if not shutil.which(name)):
        sys.exit(f"Not installed: {', '.join(missing)}. docs/platforms.md says how to get them.")
    pythons = {
        name: install(platform, cache / name, packages_for(platform, arguments.quick))
        for name, platform in chosen.items()
    }
    failed = []
    # Each run leaves a model in this folder and checks all that are there. This machine's own
    # Python goes first and last, and from its second run each platform sees every other's model.
    with tempfile.TemporaryDirectory() as folder:
        exchange = {"MINDLAYERS_TEST_EXCHANGE": folder}
        if not passes([sys.executable], [EXCHANGE], {**os.environ, **exchange}):
            failed.append("this machine")
        for name, device, tests in runs_for(arguments):
            print(f"== {name}, with MINDLAYERS_DEVICE={device}", flush=True)
            library = str(engine_for(chosen[name], cache, arguments.zig))
            engine = {"MINDLAYERS_DEVICE": device, "MINDLAYERS_ENGINE_LIBRARY": library}
            if not passes(pythons[name], tests, _variables(cache / name) | exchange | engine):
                failed.append(f"{name} ({device})")
        if not passes([sys.executable], [EXCHANGE], {**os.environ, **exchange}):
            failed.append("this machine, with the others' models")
    if failed:
        sys.exit(f"Failed on: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
