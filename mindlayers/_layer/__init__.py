"""`Layer`, `Sequential` and `Graph`, which add saving and `predict` to declared layers."""

from mindlayers._layer import portable, truncated

__all__ = ["portable", "truncated"]  # Importing them registers classes that loading needs.
