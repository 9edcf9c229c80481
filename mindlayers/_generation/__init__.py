"""Generating tokens from a causal model, with a cache that is derived from its program."""
