"""Deciding when tensors are decoded, hashed and written by several of the host's threads."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from mindlayers._host.threads import run_in_threads

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 4  # memory and the page cache are the limit by then
_LEAST_TOTAL_BYTES = 8 << 20
_LEAST_MEAN_BYTES = 64 << 10  # on smaller jobs, threads only contend for the GIL


def worth_threads(jobs: int, total_bytes: int) -> bool:
    return total_bytes >= max(_LEAST_TOTAL_BYTES, jobs * _LEAST_MEAN_BYTES)


def run_all(work: Callable[[Job], Result], jobs: Sequence[Job], total_bytes: int) -> list[Result]:
    """`[work(job) for job in jobs]`, in several threads if there are enough bytes to share."""
    if not worth_threads(len(jobs), total_bytes):
        return [work(job) for job in jobs]
    return run_in_threads(work, jobs, _MOST_THREADS)
