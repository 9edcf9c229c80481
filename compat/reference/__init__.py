"""Each kernel in its plainest NumPy, written against `k.xp` with no branch on the device.

These are the oracle for every override, and what a GPU runs where it has no kernel of its own.
"""
