"""Compiles the engine's C library. It needs only the standard library, so `setup.py` can use it.

python -m mindlayers._backends.native.build [OUTPUT]
"""

import os
import platform
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_FILES = runpy.run_path(str(Path(__file__).with_name("files.py")))  # as nothing is installed yet
SOURCES, LIBRARY = Path(_FILES["SOURCES"]), Path(_FILES["LIBRARY"])

# Floats keep their IEEE meaning: nothing here lets the compiler assume that they are finite.
_FLAGS = ["-std=gnu11", "-O2"]
_FLAGS += ["-fno-math-errno", "-ffp-contract=fast"]
_FLAGS += ["-fwrapv", "-Wall", "-Wno-psabi", "-Wno-unused-value"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
_X86_SETS = {"avx512": _AVX512, "avx2": _AVX2, "baseline": []}


class BuildError(Exception):
    """The library could not be compiled. The message says why."""


def find_compiler() -> list[str]:
    """The command in `CC`, or else the first of GCC and Clang that is installed."""
    if command := shlex.split(os.environ.get("CC", ""), posix=os.name != "nt"):
        return command
    for name in "gcc", "clang", "cc":
        if shutil.which(name):
            return [name]
    raise BuildError("found no C compiler: install GCC or Clang")


def build(
    output: Path,
    compiler: Sequence[str] | None = None,
    machine: str | None = None,
    options: Sequence[str] = (),
) -> None:
    """Write the library to `output`. A cross-compiler needs the `machine` that it compiles for."""
    compiler = compiler or find_compiler()
    for_system, libraries = _system_options(compiler, is_windows=output.suffix == ".dll")
    command = [*compiler, *_FLAGS, *for_system, *options]
    command.append(f"-DFINGERPRINT={_FILES['fingerprint']()}")
    is_x86 = (machine or platform.machine()).lower() in ("x86_64", "amd64")
    units = [
        [str(SOURCES / "kernels.c"), f"-DTABLE={name}_kernels", *flags]
        for name, flags in (_X86_SETS if is_x86 else {"baseline": []}).items()
    ]
    units += [[str(path)] for path in sorted(SOURCES.glob("*.c")) if path.name != "kernels.c"]
    with tempfile.TemporaryDirectory(dir=output.parent) as folder, ThreadPoolExecutor() as pool:
        objects = [os.path.join(folder, f"{number}.o") for number in range(len(units))]
        list(pool.map(_run, [[*command, "-c", *u, "-o", o] for u, o in zip(units, objects)]))
        linked = os.path.join(folder, output.name)
        _run([*command, "-shared", *objects, "-o", linked, *libraries])
        os.replace(linked, output)  # a process that has loaded the old file keeps it whole


def _system_options(compiler: Sequence[str], is_windows: bool) -> tuple[list[str], list[str]]:
    """The options that the operating system needs for compiling, and those for linking."""
    if not is_windows:
        return ["-fPIC", "-fvisibility=hidden"], ["-pthread", "-lm"]
    if "clang" in _run([*compiler, "--version"]):
        return [], []
    # GCC does not align the stack for AVX on Windows, so its aligned moves would crash there.
    # Static linking keeps the library from needing any of the compiler's own DLLs.
    return ["-Wa,-muse-unaligned-vector-move"], ["-static"]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"could not run {command[0]}: {error}") from None
    if done.returncode:
        raise BuildError(f"{shlex.join(command)} failed:\n{done.stderr}")
    sys.stderr.write(done.stderr)
    return done.stdout


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]) if sys.argv[1:] else LIBRARY)
    except BuildError as problem:
        sys.exit(str(problem))
