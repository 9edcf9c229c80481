"""Tensors, ops, the tape, layers and graphs. Private: import the names from `mindlayers`."""
