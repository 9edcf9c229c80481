"""The environment of a process whose device is a GPU. Its own children inherit the card."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
MARK = "MINDLAYERS_TEST_CARD"  # "emulated" or "real"


def missing_for_emulation():
    """What this machine lacks to emulate a card, or None."""
    if sys.platform != "linux":
        return "the emulated card needs Linux"
    if find_spec("cupy") is None:
        return "the emulated card needs CuPy, from the test extra"
    return None if shutil.which("g++") else "the emulated card needs g++"


def environment(real=False, sanitize=False, backwards=False):
    variables = os.environ | {"MINDLAYERS_DEVICE": "cuda", MARK: "real" if real else "emulated"}
    paths = [ROOT] if real else [ROOT / "tests/gpu/cupy_on_cpu/startup", ROOT]
    inherited = os.environ.get("PYTHONPATH")
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*paths, inherited] if inherited else paths))
    if not real:  # the emulated card's verdicts stay out of the user's own cache
        variables.setdefault("CUPY_CACHE_DIR", str(ROOT / ".cache" / "verdicts"))
    if backwards:
        variables["CUPY_ON_CPU_BACKWARDS"] = "1"
    if sanitize:
        # The sanitizer must be loaded first, and needs the C++ library by then.
        libraries = [
            subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
            for name in ("libasan.so", "libstdc++.so")
        ]
        variables["LD_PRELOAD"] = " ".join(libraries)
        variables["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
        variables["CUPY_ON_CPU_SANITIZE"] = "1"
    return variables
