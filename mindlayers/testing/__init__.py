"""Checks for unit tests of layers and models. Each raises `AssertionError` at the first fault."""

from mindlayers.testing._check_layer import check_layer
from mindlayers.testing._round_trip import assert_round_trip

__all__ = ["assert_round_trip", "check_layer"]
