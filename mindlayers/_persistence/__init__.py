"""Saves and loads layers and tensors, by way of the plain records in `serialization`."""
