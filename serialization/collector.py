"""Pausing the garbage collector while a model of very many layers is saved or loaded.

A file's records hold no cycles, yet each full collection visits them all. A pause saves nothing
at 200 layers, 15 to 30% of the time at 2,000, and 40 to 45% at 20,000. It reaches every thread of
the process, so it is kept for the models that gain from it.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

MANY_PARAMETERS = 1000
LONG_HEADER_BYTES = 128 << 10  # roughly the header of a model with that many parameters


@contextmanager
def collector_paused(when: bool) -> Iterator[None]:
    """A block in which the collector does not run, if `when` is true."""
    # A collector that is off is left alone, because another thread's pause may be about to end.
    pauses = when and gc.isenabled()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
