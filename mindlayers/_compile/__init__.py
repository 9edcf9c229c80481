"""`predict`: plans built from a trace, and the plain route for models that have none."""

from mindlayers._compile.predict import predict

__all__ = ["predict"]
