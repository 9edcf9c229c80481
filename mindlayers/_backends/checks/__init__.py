"""Holds a back end's overrides against the reference kernels, on small awkward inputs.

`cases` has the inputs for each kernel, `comparison` runs one of them, and `report` runs them all.
"""
