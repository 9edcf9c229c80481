"""The compatibility layer: kernels on bare arrays, in pure NumPy. Private to mindlayers.

Each kernel is written once against `k.xp`, so that CuPy can run the same code.
"""

from mindlayers.compat.tuned.allocator import keep_freed_memory

keep_freed_memory()
