"""`Layer`, `Sequential` and `Graph`, which add saving and `predict` to declared layers."""

from mindlayers._layer import portable

__all__ = ["portable"]  # Importing it registers the class that loading uses for portable layers.
