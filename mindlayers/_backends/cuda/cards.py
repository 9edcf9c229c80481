"""Which card a thread works on.

CUDA keeps a current card for each thread, and CuPy and PyTorch share it. Selecting a card opens a
context there, so `with cupy.cuda.Device(n)` is of no use: its exit would open one on card 0.
"""

import os
import sys
import threading
from types import FrameType
from typing import Any

# What MPI's launchers call a process's number on its own machine.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


class _PerThread(threading.local):
    is_going_back = False


_thread = _PerThread()


def local_rank() -> int:
    """This process's number among a job's processes on this machine; 0 outside a job."""
    found = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return next((int(rank) for rank in found if rank.isdecimal()), 0)


def select(card: int) -> None:
    """Send this thread's work to `card`. Its former card is restored when mindlayers returns."""
    import cupy

    previous = cupy.cuda.runtime.getDevice()
    if previous != card:
        if not _thread.is_going_back and cupy.cuda.driver.ctxGetCurrent():
            _go_back_on_return(cupy.cuda.runtime, previous)
        cupy.cuda.runtime.setDevice(card)


def _go_back_on_return(runtime: Any, card: int) -> None:
    """Select `card` when the user's call of mindlayers returns or raises.

    That call may be any public function, so Python's hook for debuggers is used to see it end.
    The usual program never changes cards, and so never installs the hook.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("mindlayers."):
            outermost = frame
        frame = frame.f_back
    if sys.gettrace() is not None and sys.getprofile() is not None:
        return
    install = sys.settrace if sys.gettrace() is None else sys.setprofile
    wanted = id(outermost)  # the frame itself would keep its arrays alive, through a cycle

    def watch(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and id(frame) == wanted:
            install(None)
            _thread.is_going_back = False
            runtime.setDevice(card)

    if install is sys.settrace:
        outermost.f_trace, outermost.f_trace_lines = watch, False
    del outermost
    _thread.is_going_back = True
    install(watch)
