"""Faster routes in pure NumPy, which override the reference kernels on the CPU."""
