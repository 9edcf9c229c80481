"""Finds out whether a GPU works and, if it does not, why and what to do about it."""

import ctypes
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mindlayers._backends.cuda import cards
from mindlayers._backends.cuda.status import FORKED, SPAWN, lacks_memory
from mindlayers._errors import brief_error

if TYPE_CHECKING:
    from mindlayers._backends.cuda.backend import CudaBackend

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
OLDEST_CUPY = 14
_UPDATE_DRIVER = "Update the NVIDIA driver."

# CUDA's status codes
_NOT_INITIALISED = 3
_DRIVER_INSUFFICIENT = 35
_BUSY = 46
_NO_DEVICE = 100
_INVALID_DEVICE = 101
_DRIVER_MISMATCH = (803, 804)


@dataclass(frozen=True)
class Failure:
    """Why a card cannot be used, and what to do about it."""

    reason: str
    remedy: str
    cause: BaseException | None = None
    out_of_memory: bool = False


NO_DRIVER = Failure(
    "no NVIDIA driver was found",
    "To use a GPU, install NVIDIA's driver, or start the container with --gpus all. Then run "
    'pip install "mindlayers[cuda13]" (or [cuda12] for a driver older than 580).',
)

# Both are keyed by process, because CUDA does not survive a fork.
_backends: dict[tuple[int, int, bool], "CudaBackend"] = {}
_failures: dict[tuple[int, int], Failure] = {}


def probe(index: int | None, tf32: bool, look_for_driver: bool) -> "CudaBackend | Failure":
    """Test a card with a kernel and a matrix product, and give its back end if both are right.

    With no `index`, this tests card 0, or in an MPI job the card that is assigned to this process.
    With `look_for_driver`, it skips CuPy's slow import if there is no driver, and does not test
    again a card that has already failed.
    """
    if any(process != os.getpid() for process, *_ in _backends):
        return Failure(FORKED, SPAWN)
    if look_for_driver and "cupy" not in sys.modules and not _has_driver():
        return NO_DRIVER
    index = _own_card() if index is None else index
    card = (os.getpid(), index)
    if (backend := _backends.get((*card, tf32))) is not None:
        return backend
    if look_for_driver and card in _failures:
        return _failures[card]
    if (failure := _try_card(index)) is not None:
        if not failure.out_of_memory:
            _failures[card] = failure
        return failure

    from mindlayers._backends.cuda.backend import CudaBackend

    backend = _backends[*card, tf32] = CudaBackend(index, tf32)
    return backend


def started_backends() -> list["CudaBackend"]:
    return [backend for key, backend in _backends.items() if key[0] == os.getpid()]


def _own_card() -> int:
    if not (rank := cards.local_rank()):
        return 0
    try:
        import cupy

        return rank % int(cupy.cuda.runtime.getDeviceCount())
    except Exception:  # trying card 0 finds the reason
        return 0


def _has_driver() -> bool:
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def _cuda_of_driver() -> int:
    """The newest major version of CUDA that the driver supports, or 0 if that is unknown."""
    version = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def installed_cupy() -> dict[str, str]:
    """The version of each installed CuPy package. This does not import CuPy, which may fail."""
    from importlib import metadata

    names = "cupy-cuda13x", "cupy-cuda12x", "cupy"
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _install() -> str:
    """How to add CuPy, or its missing libraries, without installing a second CuPy beside it."""
    packages, cuda = list(installed_cupy()), _cuda_of_driver() or 13
    if packages in (["cupy-cuda12x"], ["cupy-cuda13x"]):
        cuda = 12 if "12" in packages[0] else 13
    elif packages or cuda < 12:
        return _install_afresh()
    return f'Run pip install "mindlayers[cuda{min(cuda, 13)}]".'


def _install_afresh(cuda: int | None = None) -> str:
    """How to replace CuPy. Uninstalling it would leave libraries that the next CuPy would load."""
    cuda = cuda or min(_cuda_of_driver() or 13, 13)
    if cuda < 12:
        return _UPDATE_DRIVER
    return (
        f"Make a new virtual environment, and install mindlayers there with its cuda{cuda} extra. "
        f'In a clone, that is pip install ".[cuda{cuda}]".'
    )


def _try_card(index: int) -> Failure | None:
    try:
        import cupy
    except Exception as error:  # a broken installation can raise anything
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return Failure("CuPy is not installed", _install(), error)
        return Failure(f"CuPy cannot be imported ({brief_error(error)})", _install_afresh(), error)
    version = str(getattr(cupy, "__version__", "0"))
    if int(version.partition(".")[0]) < OLDEST_CUPY:
        return Failure(f"CuPy {version} is older than {OLDEST_CUPY}.0", _install_afresh())
    try:
        return _check_card(cupy, index)
    except Exception as error:
        return _diagnose(cupy, index, error)


def _check_card(cupy: Any, index: int) -> Failure | None:
    count = cupy.cuda.runtime.getDeviceCount()
    if index >= count:
        return _no_such_card(index, count)
    values = np.arange(16, dtype=np.float32).reshape(4, 4)
    cards.select(index)
    uploaded = cupy.asarray(values)
    if np.array_equal(((uploaded + uploaded) @ uploaded).get(), (values + values) @ values):
        return None
    return Failure(
        "the GPU gave a wrong answer to a small matrix product",
        f"Check the card with nvidia-smi, and reinstall the driver. {_install_afresh()}",
    )


def _no_such_card(index: int, count: int, cause: Exception | None = None) -> Failure:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if count:
        return Failure(
            f"there is no GPU number {index} among the {count} that CUDA sees",
            f"Choose a number from 0 to {count - 1}, or check CUDA_VISIBLE_DEVICES.",
        )
    if visible is not None:
        return Failure(
            f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU visible",
            "Unset CUDA_VISIBLE_DEVICES, or set it to a number that nvidia-smi lists.",
            cause,
        )
    return Failure(
        "the NVIDIA driver sees no GPU",
        "Check that nvidia-smi lists a card. A container has to be started with --gpus all.",
        cause,
    )


def _diagnose(cupy: Any, index: int, error: Exception) -> Failure:
    status = getattr(error, "status", None) if "CUDA" in type(error).__name__ else None
    if isinstance(error, MemoryError) or lacks_memory(error):
        remedy = (
            "Stop a program that nvidia-smi lists. Or run on the CPU: set MINDLAYERS_DEVICE=cpu, "
            "or, if the program names its device, call use_device('cpu')."
        )
        return Failure(f"GPU {index} is out of memory", remedy, error, out_of_memory=True)
    if status in (_NO_DEVICE, _INVALID_DEVICE):
        return _no_such_card(index, 0, error)
    reason, remedy = _explain_status(cupy, status) or _explain_library(cupy, index, error)
    return Failure(reason, remedy, error)


def _explain_status(cupy: Any, status: int | None) -> tuple[str, str] | None:
    if status == _DRIVER_INSUFFICIENT:
        version = cupy.cuda.runtime.driverGetVersion()
        if not version:
            return NO_DRIVER.reason, NO_DRIVER.remedy
        major, minor = version // 1000, version % 1000 // 10
        return (
            f"the NVIDIA driver supports only CUDA {major}.{minor}, too old for this CuPy",
            f"{_install_afresh(12)} Or update the driver." if major == 12 else _UPDATE_DRIVER,
        )
    if status in _DRIVER_MISMATCH:
        return (
            "the NVIDIA driver's library does not match its kernel module",
            "Reboot after a driver update. In a container, use the host's driver library.",
        )
    if status == _NOT_INITIALISED:
        return FORKED, SPAWN
    if status == _BUSY:
        return (
            "the GPU is in exclusive use by another process",
            "Wait for the program that nvidia-smi lists, or choose another card with 'cuda:N'.",
        )
    return None


def _explain_library(cupy: Any, index: int, error: Exception) -> tuple[str, str]:
    text = f"{type(error).__name__} {error}".lower()
    if "gpu-architecture" in text or "unsupported gpu" in text or "no kernel image" in text:
        capability = cupy.cuda.Device(index).compute_capability
        if int(capability) >= 75:
            remedy = _install_afresh(13)
            if 0 < _cuda_of_driver() < 13:
                remedy = f"{_UPDATE_DRIVER} {remedy}"
            return f"the card (sm_{capability}) is newer than this CUDA supports", remedy
        return (
            f"the card (sm_{capability}) is older than this CUDA supports",
            _install_afresh(12) if int(capability) >= 50 else "Use a card of sm_50 or newer.",
        )
    if isinstance(error, ImportError) or "libnotfound" in text:
        for library in ("NVRTC", "cuBLAS", "cuRAND"):
            if library.lower() in text:
                return f"CUDA's {library} library was not found", _install()
    if "header" in text or "open source file" in text:
        return "CUDA's headers were not found", _install()
    return (
        f"the GPU failed its self-check ({brief_error(error)})",
        'Run python -c "import cupy; cupy.show_config()" to see what CuPy finds.',
    )
