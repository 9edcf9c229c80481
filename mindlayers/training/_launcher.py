"""Ends a rank that waits to join an MPI job which another rank has already left.

MPICH's launcher overlooks a rank that exits before it joins, and the others then wait for ever.
If that rank has started MPI by itself, its process even stays, to wait for them in MPI_Finalize.
Joining holds Python's lock, so a thread cannot watch for that. This file is therefore also the
script of a small process that watches while its parent joins. It imports nothing from mindlayers.
"""

import atexit
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PAUSE = 1.0  # seconds between two counts of the ranks
_EXITING = b"python exiting"  # the name that a rank gives its process when its script has ended


@contextmanager
def watching_for_lost_ranks() -> Iterator[None]:
    """Within the block, end this process if one of the job's ranks on this machine has exited."""
    launcher, ranks = _launcher_process(), os.environ.get("MPI_LOCALNRANKS", "")
    if launcher is None or not ranks.isdecimal():
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(launcher), ranks]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def _launcher_process() -> int | None:
    """The process that started this machine's ranks, if it is MPICH's and runs on Linux."""
    with suppress(KeyError, ValueError, OSError, AttributeError):
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as line:
            peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        process: int = struct.unpack("3i", peer)[0]
        if Path(f"/proc/{process}/comm").read_text().startswith("hydra"):
            return process
    return None


def _mark_as_exiting() -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_bytes(_EXITING)


def _count_children(process: int) -> int:
    """Count the child processes that have neither ended nor marked themselves as exiting."""
    count = 0
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has ended meanwhile
            name, _, rest = status.read_bytes().rpartition(b")")
            state, parent = rest.split()[:2]
            count += int(parent) == process and state != b"Z" and not name.endswith(_EXITING)
    return count


def _watch(rank_process: int, launcher: int, ranks: int) -> None:
    """Count the launcher's children until the rank ends, which closes this process's input."""
    misses = 0
    while not select.select([sys.stdin], [], [], _PAUSE)[0]:
        misses = misses + 1 if _count_children(launcher) < ranks else 0
        if misses == 2:
            print("a rank has exited before joining, so the job ends", file=sys.stderr, flush=True)
            os.kill(rank_process, signal.SIGKILL)  # a handler in Python could not run
            return


if __name__ == "__main__":
    _watch(*map(int, sys.argv[1:]))
elif "MPI_LOCALNRANKS" in os.environ:
    atexit.register(_mark_as_exiting)
