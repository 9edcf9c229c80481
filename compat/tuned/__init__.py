"""Faster routes in pure NumPy. `overrides` puts them in the place of the reference kernels."""
