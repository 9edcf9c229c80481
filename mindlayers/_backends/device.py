"""Which device the process uses, and why."""

import os
import re
import threading
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from mindlayers._backends.base import HOST, Backend
from mindlayers._context.blocks import Setting
from mindlayers._errors import DeviceError, SettingError


@dataclass(frozen=True)
class Device:
    """Where models run: `name` is "cpu" or "cuda", and `reason` says why.

    After a fall back to the CPU, `remedy` says what would make a GPU work. `index` is the number
    of the card, and `tf32` tells whether its float32 products may be rounded to TF32.
    """

    name: str
    reason: str
    remedy: str | None = None
    index: int | None = None
    tf32: bool = False

    def __str__(self) -> str:
        return f"{self.name}:{self.index}" if self.index else self.name


class _Request(NamedTuple):
    name: str
    tf32: bool
    source: str


class _Choice(NamedTuple):
    device: Device
    backend: Backend


_request: _Request | None = None  # None leaves it to the environment
_choice: _Choice | None = None  # made on first use
_choosing = threading.RLock()
# While this holds a back end, the thread or task uses it in place of the chosen one.
pinned_backend: ContextVar[Backend | None] = ContextVar("pinned_backend", default=None)


def current_backend() -> Backend:
    backend = pinned_backend.get() or (_choice or _choose()).backend
    if backend is not HOST:
        backend.select()  # an op may make an array before it adopts one
    return backend


def current_device() -> Device:
    """The device that models run on. The first call looks for a working GPU."""
    return (_choice or _choose()).device


def use_device(name: str, *, tf32: bool = False) -> AbstractContextManager[Device]:
    """Run models on "auto", "cpu", "cuda" or a numbered card such as "cuda:1".

    The call sets the device for the whole process; as a `with` block, until the block ends.
    Models follow at their next use. "auto" falls back to the CPU where "cuda" raises
    `DeviceError`. `tf32` lets float32 products on a GPU round their inputs to 10 bits for speed.

    >>> with use_device("cpu") as device:
    ...     device.name
    'cpu'
    """
    global _request, _choice
    if not isinstance(tf32, bool):
        raise SettingError(f"use_device: expected tf32 to be True or False, found {tf32!r}")
    request = _Request(name, tf32, "use_device")
    with _choosing:
        choice = _resolve(request)
        block = _Block(choice.device, _request, _choice)
        _request, _choice = request, choice
    return block


def trim_memory() -> None:
    """Give the GPU memory that CuPy keeps for reuse back to the driver, for other programs."""
    from mindlayers._backends.cuda.probe import started_backends

    for backend in started_backends():
        backend.trim_memory()


def host_only() -> AbstractContextManager[None]:
    """Run on NumPy inside the block, in this thread alone."""
    return Setting(pinned_backend, HOST)


@dataclass
class _Block(AbstractContextManager[Device]):
    device: Device
    earlier_request: _Request | None
    earlier_choice: _Choice | None

    def __enter__(self) -> Device:
        return self.device

    def __exit__(self, *exception: object) -> None:
        global _request, _choice
        with _choosing:
            _request, _choice = self.earlier_request, self.earlier_choice

    def __repr__(self) -> str:
        return repr(self.device)


def _choose() -> _Choice:
    global _choice
    with _choosing:
        if _choice is None:
            _choice = _resolve(_request or _request_of_environment())
        return _choice


def _request_of_environment() -> _Request:
    tf32 = os.environ.get("MINDLAYERS_TF32", "").strip() or "0"
    if tf32 not in ("0", "1"):
        raise SettingError(f"MINDLAYERS_TF32: expected 0 or 1, found {tf32!r}")
    name = os.environ.get("MINDLAYERS_DEVICE", "").strip().lower() or "auto"
    return _Request(name, tf32 == "1", "MINDLAYERS_DEVICE")


def _resolve(request: _Request) -> _Choice:
    name = request.name
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", name):
        raise SettingError(
            f"{request.source}: expected a device ('auto', 'cpu', 'cuda' or 'cuda:N'), "
            f"found {name!r}"
        )
    asked = f"{request.source} asked for {name!r}"
    if name == "cpu":
        return _Choice(Device("cpu", asked), HOST)

    from mindlayers._backends.cuda.probe import Failure, probe

    index = int(name.partition(":")[2] or 0)
    found = probe(index, request.tf32, look_for_driver=name == "auto")
    if not isinstance(found, Failure):
        reason = f"{found.description} passed the self-check" if name == "auto" else asked
        return _Choice(Device("cuda", reason, None, index, request.tf32), found)
    if name == "auto" and not found.out_of_memory:
        return _Choice(Device("cpu", found.reason, found.remedy), HOST)
    raise DeviceError(f"{asked}, but {found.reason}. {found.remedy}") from found.cause


def _choose_again_in_child() -> None:
    """CUDA does not survive a fork, so a child does not inherit a choice of GPU."""
    global _choice, _choosing
    _choosing = threading.RLock()
    if _choice is not None and _choice.backend is not HOST:
        _choice = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_choose_again_in_child)
