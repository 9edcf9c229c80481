"""Checks for unit tests of layers and models. Each raises `AssertionError` at the first fault."""

from typing import TYPE_CHECKING

from mindlayers.testing._check_layer import check_layer
from mindlayers.testing._round_trip import assert_round_trip

__all__ = ["assert_round_trip", "check_layer", "each_device"]

if TYPE_CHECKING:
    from mindlayers.testing._fixtures import each_device
else:

    def __getattr__(name: str) -> object:
        if name != "each_device":
            raise AttributeError(f"module 'mindlayers.testing' has no attribute {name!r}")
        from mindlayers.testing._fixtures import each_device  # only this needs pytest

        return each_device
