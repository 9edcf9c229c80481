"""Remembers whether each kernel passed its check on this card, in CuPy's kernel cache on disk."""

import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cupy

from mindlayers._backends.cuda.memory import from_own_pool, raise_if_exhausted
from mindlayers._context import scope
from mindlayers._errors import MindLayersWarning, brief_error, printable
from mindlayers._version import __version__
from mindlayers.compat.reference.rounding import overflows

_RIGHT, _WRONG = "right", "wrong: "
_named: set[str] = set()  # the kernels whose failure has been reported


def problem_with(text: str, trial: Callable[[], str | None]) -> str | None:
    """What is wrong with the kernel that `text` defines, or None. Runs `trial` the first time."""
    with suppress(OSError, ValueError):
        saved = _path(text).read_text("utf-8")
        if saved == _RIGHT or saved.startswith(_WRONG):
            return None if saved == _RIGHT else saved.removeprefix(_WRONG)
    problem = _outcome(trial)
    save(text, problem)
    return problem


def _outcome(trial: Callable[[], str | None]) -> str | None:
    # An error of earlier work surfaces here, and is not held against this kernel.
    cupy.cuda.get_current_stream().synchronize()
    try:
        # The trial's own values may overflow float16, which must not count as the caller's doing.
        with from_own_pool(), scope.using(overflows, None):
            return trial()
    except Exception as error:
        raise_if_exhausted(error, cupy.cuda.runtime.getDevice())
        if isinstance(error, MemoryError | Warning):
            raise
        return brief_error(error)


def save(text: str, problem: str | None) -> None:
    """Keep a verdict for later processes, unless the cache is switched off or cannot be written."""
    if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") not in ("", "0"):
        return
    path = _path(text)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("wb", dir=path.parent, delete=False) as file:
            file.write((_RIGHT if problem is None else _WRONG + problem).encode())
        os.replace(file.name, path)


def forget() -> None:
    """Have later processes try every kernel on this card again."""
    shutil.rmtree(_folder(), ignore_errors=True)


def name_once(kernel: str, problem: str) -> None:
    if kernel not in _named:
        _named.add(kernel)
        message = (
            f"the GPU kernel {kernel} failed its check on this card ({printable(problem[:300])}), "
            "so a slower route takes its place. After a repair, run "
            "`mindlayers info --check` to try it again"
        )
        warnings.warn(message, MindLayersWarning, stacklevel=2)


def _path(text: str) -> Path:
    return _folder() / _digest(text)


def _folder() -> Path:
    cache = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    return Path(cache, f"mindlayers-{_digest(_setting(cupy.cuda.runtime.getDevice()))}")


@functools.cache
def _setting(card: int) -> str:
    """All that a verdict depends on besides the kernel: the card, its driver and the versions."""
    runtime = cupy.cuda.runtime
    properties = runtime.getDeviceProperties(card)
    driver: object = runtime.driverGetVersion()  # this gives only the CUDA that it supports
    with suppress(OSError):
        driver = driver, Path("/proc/driver/nvidia/version").read_bytes()
    versions = cupy.cuda.nvrtc.getVersion(), cupy.__version__, __version__
    return repr((properties["name"], properties.get("uuid"), driver, versions))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
