"""`Layer`, `Sequential` and `Graph`, which add saving and `predict` to declared layers."""
