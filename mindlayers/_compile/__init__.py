"""Compiles traced programs, for `predict` and for the training step.

`predict` traces a model with free sizes (`cache.py`), rewrites the program with the passes of the
device's engine (`engines.py`), compiles it into one function (`executable.py`), and runs that on
the whole batch or on its parts (`plan.py`).
"""

from mindlayers._compile.predict import predict

__all__ = ["predict"]
