"""A few short-lived threads for decoding, hashing and writing, all of which release the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_THREADS = 4  # memory and the page cache are the limit by then
_LEAST_TOTAL_BYTES = 8 << 20
_LEAST_MEAN_BYTES = 64 << 10  # on smaller jobs, threads only contend for the GIL


def worth_threads(jobs: int, total_bytes: int) -> bool:
    return total_bytes >= max(_LEAST_TOTAL_BYTES, jobs * _LEAST_MEAN_BYTES)


def run_all(work: Callable[[Job], Result], jobs: Sequence[Job], total_bytes: int) -> list[Result]:
    """`[work(job) for job in jobs]`. No thread outlives the call, even on Ctrl-C."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = min(cores or 1, _MOST_THREADS, len(jobs))
    if count < 2 or not worth_threads(len(jobs), total_bytes):
        return [work(job) for job in jobs]
    waiting = list(reversed(range(len(jobs))))
    results: dict[int, Result] = {}
    failures: dict[int, BaseException] = {}

    def drain() -> None:
        while not failures:
            try:
                index = waiting.pop()
            except IndexError:
                return
            try:
                results[index] = work(jobs[index])
            except BaseException as error:
                failures[index] = error

    threads = []
    try:
        for _ in range(count - 1):
            thread = threading.Thread(target=drain)
            try:
                thread.start()
            except RuntimeError:  # the process may have no more, or is exiting
                break
            threads.append(thread)
        drain()
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[min(failures)]
    return [results[index] for index in range(len(jobs))]
