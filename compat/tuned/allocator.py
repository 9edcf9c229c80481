"""Keeping glibc from handing a step's memory back to the system, only to fault it in again."""

import numpy as np

_BELOW_GLIBCS_CEILING = 31 << 20  # bytes


def keep_freed_memory() -> None:
    """Make and drop one large array, whose pages are never touched.

    glibc keeps free memory up to twice the largest block that it has unmapped. Without this, a
    small network's gradients are unmapped after each step, which takes a tenth of the step's time.
    A process that has set glibc's thresholds itself, or has another allocator, is not affected.
    """
    np.empty(_BELOW_GLIBCS_CEILING, np.uint8)
