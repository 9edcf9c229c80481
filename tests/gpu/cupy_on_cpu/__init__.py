"""An emulated card, on which the real CuPy runs with no GPU and no driver.

CuPy's compiled modules reach CUDA through two tables of C function pointers, which `driver`
fills with host versions. `compiler` builds each kernel with g++, `blas` turns cuBLAS into NumPy,
and `graphs` records streams. Arrays, type rules, the pool and the generated kernels are CuPy's own.

All this leans on CuPy's private names, so the test extra pins its version.
"""

import os
import sys
from collections import Counter
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Card:
    """What the card has been asked to do, and how it should do it."""

    installed: bool = False
    backwards: bool = os.environ.get("CUPY_ON_CPU_BACKWARDS") == "1"  # the order of threads
    counts: Counter = field(default_factory=Counter)
    launches: Counter = field(default_factory=Counter)  # by kernel name
    products: Counter = field(default_factory=Counter)  # by input type and cuBLAS compute type
    number_of_cards: int = int(os.environ.get("CUPY_ON_CPU_CARDS", "1"))
    opened: set = field(default_factory=set)  # the cards on which a context has been opened


card = Card()


def install():
    """Put the card in place. CuPy must not have been imported yet."""
    if "cupy" in sys.modules:
        raise RuntimeError("the emulated card must be installed before cupy is imported")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is precompiled device code

    from tests.gpu.cupy_on_cpu import blas, compiler, driver, graphs

    driver.install()
    blas.install()
    import cupy

    cupy.cuda.compiler._compile_module_with_cache = compiler.compile_module
    graphs.install(cupy)
    # These are precompiled too, and would answer with garbage.
    cupy.random.default_rng = cupy.random.Generator = _unavailable("cupy.random")
    cupy.fft.fft, cupy.fft.ifft = _through_numpy(np.fft.fft), _through_numpy(np.fft.ifft)
    cupy.argsort = _through_numpy(lambda x, axis: np.argsort(x, axis, kind="stable"))
    if compiler.SANITIZE:
        cupy.cuda.set_allocator(None)  # the pool's rounding would hide small overruns
    card.installed = True


def _through_numpy(function):
    """Stands in for a library that would run on the card, and so counts no transfer."""
    import cupy

    def run(array, *arguments):
        counts = card.counts.copy()
        result = cupy.asarray(function(array.get(), *arguments))
        card.counts.clear()
        card.counts.update(counts)
        return result

    return run


def _unavailable(name):
    def refuse(*args, **kwargs):
        raise NotImplementedError(f"{name} is device code that the emulated card cannot run")

    return refuse
