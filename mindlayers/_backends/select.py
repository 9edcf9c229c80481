"""Chooses the back end for a process or a block. No other module names them all."""

import os
import re
import threading
import time
import weakref
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mindlayers._backends.base import Backend
from mindlayers._backends.numpy import NumpyBackend
from mindlayers._context.blocks import Block, Setting
from mindlayers._dtypes import Array
from mindlayers._errors import DeviceError, SettingError

HOST: Backend = NumpyBackend()

_TIME_TO_ENTER = 0.25  # seconds from a call of `use_device` to the start of its block, at most


@dataclass(frozen=True)
class Device:
    """Where models run: `name` is "cpu" or "cuda", and `reason` says why.

    After a fall back to the CPU, `remedy` says what would make a GPU work. `index` is the number
    of the card, and `tf32` tells whether its float32 products may be rounded to TF32. `engine`
    names what runs the kernels: "native" for the compiled CPU engine, "numpy" or "cuda".
    """

    name: str
    reason: str
    remedy: str | None = None
    index: int | None = None
    tf32: bool = False
    engine: str = "numpy"

    def __str__(self) -> str:
        return f"{self.name}:{self.index}" if self.index else self.name


class _Request(NamedTuple):
    name: str
    tf32: bool
    source: str


class _Choice(NamedTuple):
    device: Device
    backend: Backend
    request: _Request


class _Call:
    """A call of `use_device`. It sets the device for the process, unless a `with` takes it back."""

    def __init__(self, choice: _Choice, block: "_DeviceBlock") -> None:
        self.choice, self.block = choice, weakref.ref(block)
        self.thread, self.deadline = threading.get_ident(), time.monotonic() + _TIME_TO_ENTER

    def is_about_to_be_entered(self) -> bool:
        """Whether another thread may be between this call and the start of its `with` block."""
        elsewhere = self.thread != threading.get_ident()
        return elsewhere and self.block() is not None and time.monotonic() < self.deadline


class _Process:
    """The device of all code that is in no block."""

    def __init__(self, request: _Request | None = None) -> None:
        self.lock = threading.RLock()
        self.request = request  # what holds before any call; None leaves that to the environment
        self.default: _Choice | None = None  # the answer to that request
        self.calls: list[_Call] = []  # the last one decides
        self.choice: _Choice | None = None  # what `choose` found, until the calls change

    def choose(self) -> _Choice:
        while True:
            with self.lock:
                if not self.calls:
                    self.default = self.default or _resolve(self.request or _from_environment())
                    self.choice = self.default
                    return self.default
                call = self.calls[-1]
                if not call.is_about_to_be_entered():
                    self.choice = call.choice
                    return call.choice
            time.sleep(0.001)  # so that another thread's block never shows here, even briefly

    def add(self, call: _Call) -> None:
        with self.lock:
            # A call whose result was dropped cannot be taken back, so those before it are spent.
            final = [i for i, earlier in enumerate(self.calls) if earlier.block() is None]
            self.choice, self.calls = None, [*self.calls[max(final, default=0) :], call]

    def take_back(self, call: _Call) -> None:
        with self.lock:
            self.choice, self.calls = None, [other for other in self.calls if other is not call]


_process = _Process()
_block_choice: ContextVar[_Choice | None] = ContextVar("block_choice", default=None)
# While this holds a back end, the thread or task uses it in place of the chosen one.
pinned_backend: ContextVar[Backend | None] = ContextVar("pinned_backend", default=None)


def current_backend() -> Backend:
    """The back end that this thread's ops run on, ready to make arrays."""
    backend = (
        pinned_backend.get()
        or (_block_choice.get() or _process.choice or _process.choose()).backend
    )
    if not backend.shares_host_memory:
        backend.select()
    return backend


def backend_of(array: Array) -> Backend:
    """A back end that can work on `array` with as little copying as possible."""
    return HOST if isinstance(array, np.ndarray) else current_backend()


def current_device() -> Device:
    """The device that models run on. The first call looks for a working GPU."""
    return (_block_choice.get() or _process.choice or _process.choose()).device


def use_device(name: str, *, tf32: bool = False) -> AbstractContextManager[Device]:
    """Run models on "auto", "cpu", "numpy", "cuda" or a numbered card such as "cuda:1".

    "cpu" uses the compiled engine where it is installed, and "numpy" never does.

    A bare call sets the device for the whole process. A `with` block sets it until the block ends,
    and only for its own thread or task. Models follow at their next use. "auto" falls back to the
    CPU where "cuda" raises `DeviceError`. `tf32` lets float32 products on a GPU round their inputs
    to 10 bits for speed.

    >>> with use_device("cpu") as device:
    ...     device.name
    'cpu'
    """
    if not isinstance(tf32, bool):
        raise SettingError(f"use_device: expected tf32 to be True or False, found {tf32!r}")
    with _process.lock:
        return _DeviceBlock(_resolve(_Request(name, tf32, "use_device")))


def trim_memory() -> None:
    """Release the memory that the CPU engine and CuPy have cached, so other programs can use it."""
    from mindlayers._backends.cuda.probe import started_backends

    for backend in _fastest_on_host(), *started_backends():
        backend.trim_memory()


def host_only() -> AbstractContextManager[None]:
    """Run on NumPy inside the block, in this thread alone."""
    return Setting(pinned_backend, HOST)


class _DeviceBlock(Block):
    """What `use_device` returns. It sets the device for the process, or for a `with` block."""

    def __init__(self, choice: _Choice) -> None:
        self._choice, self._outer = choice, _block_choice.get()
        self._call = _Call(choice, self)
        _process.add(self._call)
        if self._outer is not None:  # a bare call also holds for the rest of the block it is in
            _block_choice.set(choice)

    def __enter__(self) -> Device:
        _process.take_back(self._call)
        if (around := _block_choice.get()) is not self._choice:
            self._outer = around
        _block_choice.set(self._choice)
        return self._choice.device

    def _undo(self) -> None:
        _process.take_back(self._call)
        _block_choice.set(self._outer)

    def __repr__(self) -> str:
        return repr(self._choice.device)


def _from_environment() -> _Request:
    tf32 = os.environ.get("MINDLAYERS_TF32", "").strip() or "0"
    if tf32 not in ("0", "1"):
        raise SettingError(f"MINDLAYERS_TF32: expected 0 or 1, found {tf32!r}")
    name = os.environ.get("MINDLAYERS_DEVICE", "").strip().lower() or "auto"
    return _Request(name, tf32 == "1", "MINDLAYERS_DEVICE")


def _resolve(request: _Request) -> _Choice:
    name = request.name
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|numpy|cuda(:[0-9]{1,4})?", name):
        raise SettingError(
            f"{request.source}: expected a device ('auto', 'cpu', 'numpy', 'cuda' or 'cuda:N'), "
            f"found {name!r}"
        )

    def chosen(
        backend: Backend, reason: str, remedy: str | None = None, index: int | None = None
    ) -> _Choice:
        tf32 = request.tf32 and index is not None
        device = Device(backend.name, reason, remedy, index, tf32, backend.engine)
        return _Choice(device, backend, request)

    asked = f"{request.source} asked for {name!r}"
    if name in ("cpu", "numpy"):
        return chosen(HOST if name == "numpy" else _fastest_on_host(), asked)

    from mindlayers._backends.cuda.probe import Failure, probe

    number = name.partition(":")[2]
    found = probe(int(number) if number else None, request.tf32, look_for_driver=name == "auto")
    if not isinstance(found, Failure):
        reason = f"{found.description} passed the self-check" if name == "auto" else asked
        return chosen(found, reason, index=found.index)
    if name == "auto" and not found.out_of_memory:
        return chosen(_fastest_on_host(), found.reason, found.remedy)
    raise DeviceError(f"{asked}, but {found.reason}. {found.remedy}") from found.cause


def _fastest_on_host() -> Backend:
    from mindlayers._backends.native.backend import native_backend

    return found if isinstance(found := native_backend(), Backend) else HOST


def _choose_again_in_child() -> None:
    """Make a forked child repeat its parent's request, because CUDA does not survive a fork."""
    global _process
    inherited = _process.calls[-1].choice if _process.calls else _process.default
    in_block = _block_choice.get()
    if in_block is not None and not in_block.backend.shares_host_memory:
        inherited = in_block
        _block_choice.set(None)
    _process = _Process(_process.request if inherited is None else inherited.request)
    if inherited is not None and inherited.backend.shares_host_memory:
        _process.default = inherited


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_choose_again_in_child)
