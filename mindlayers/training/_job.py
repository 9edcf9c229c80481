"""The MPI job that this process may belong to, and how an error ends it. This starts no MPI."""

import os
import signal
import sys
import time
from functools import cache
from typing import Any


def launched_count() -> int:
    """How many ranks the launcher says that it started."""
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return 1


def end_job_on_uncaught_errors() -> None:
    """Under a launcher, make an uncaught error end the whole job. Elsewhere this does nothing."""
    if launched_count() > 1:
        abort_on_uncaught_errors()


@cache
def abort_on_uncaught_errors() -> None:
    """Extend `sys.excepthook`, or the other ranks would wait for a failed one for ever."""
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        earlier(kind, error, trace)
        abort(error)

    sys.excepthook = hook


def abort(error: BaseException) -> None:
    library = sys.modules.get("mpi4py.MPI")
    joined = library is not None and library.Is_initialized()
    if library is not None and library.Is_finalized():
        return
    rank = library.COMM_WORLD.rank if library and joined else os.environ.get("PMI_RANK")
    if rank is None:
        return  # Open MPI's launcher ends the job when a rank exits with an error
    print(f"rank {rank} ends the job: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    time.sleep(0.2)  # lets the launcher pass the message on
    if library and joined:
        library.COMM_WORLD.Abort(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
    # MPICH's launcher overlooks a rank that exits before joining, unless it dies of a signal.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
