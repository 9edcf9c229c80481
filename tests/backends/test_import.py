"""Importing mindlayers changes nothing in the process."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import ctypes, gc, json, logging, os, signal, sys, threading, tracemalloc, warnings
import numpy as np, threadpoolctl

def state():
    return {
        "hooks": repr((sys.excepthook, sys.unraisablehook, threading.excepthook)),
        "threads": threading.active_count(),
        "blas": [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
        "gc": [gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), len(gc.callbacks)],
        "numpy": repr((np.geterr(), np.getbufsize(), np.get_printoptions())),
        "signals": repr([signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)]),
        "interpreter": [sys.getrecursionlimit(), sys.getswitchinterval(), list(sys.path)],
        "warnings": repr(warnings.filters),
        "logging": [logging.root.level, len(logging.root.handlers)],
        "environment": dict(os.environ),
    }

before = state()
tracemalloc.start()
import mindlayers
held, peak = tracemalloc.get_traced_memory()
tracemalloc.stop()
from mindlayers._host.allocator import keep_freed_memory
after = state()
print(json.dumps({
    "changed": [name for name in before if before[name] != after[name]],
    "large block": peak - held > 16 << 20 or keep_freed_memory.cache_info().currsize > 0,
    "loaded": [name for name in ("cupy", "mpi4py", "mindlayers.training") if name in sys.modules],
}))
"""


def test_importing_changes_nothing_even_under_mpi():
    environment = os.environ | {"PMI_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "2"}
    environment.pop("PYTHONPATH", None)  # the emulated card's start-up file imports CuPy
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], env=environment, text=True
    )
    assert json.loads(printed) == {"changed": [], "large block": False, "loaded": []}
