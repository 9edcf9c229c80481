"""The compatibility layer: kernels on bare arrays, in pure NumPy. Private to mindlayers.

`reference` has each kernel in its plainest form, written against `k.xp` so that CuPy can run it
too. `tuned` has faster routes for the CPU, which override those just as CUDA's kernels do.
"""
