"""Declared layers: their fields, how they are called, their precision, and tracing."""
