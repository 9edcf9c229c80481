"""Tensors, ops and the tape. Private: import the names from `mindlayers`."""
