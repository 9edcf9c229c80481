"""The CuPy back end. Only `probe` may be imported before a GPU is known to work."""
