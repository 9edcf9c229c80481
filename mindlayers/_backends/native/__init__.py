"""The compiled CPU engine: a C library in `csrc/`, and the Python that calls it.

Each kernel in `kernels/` is written once, against a *machine*. The immediate machine runs it at
once on NumPy's arrays. A recorder notes it down instead, so that a whole stretch of a program runs
from one call. Both give the same bits.
"""
