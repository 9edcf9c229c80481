"""Noticing random numbers that come from a generator which the module does not hold."""

import gc
import random
from itertools import compress
from typing import Any
from unittest import mock

import numpy as np

from mindlayers.interop._torch.snapshot import spelt, state_access

_KINDS = frozenset((np.random.Generator, np.random.RandomState, random.Random))


class Chance:
    """After a `with` block, `was_used` says whether it drew from any generator, or seeded one.

    These generators are never rewound, as other code may be using them.
    """

    def __init__(self) -> None:
        live = gc.get_objects()  # there are so many that a loop in Python would be slow
        found = map(state_access, compress(live, map(_KINDS.__contains__, map(type, live))))
        self._getters = [access[0] for access in found if access]
        self.was_used = False

    def _states(self) -> list[str]:
        return [spelt(get()) for get in self._getters]

    def __enter__(self) -> None:
        self._before = self._states()
        # NumPy seeds a fresh generator through this function, and `secrets` draws through it.
        self._patch = mock.patch("random._urandom", wraps=vars(random)["_urandom"])
        self._entropy = self._patch.start()

    def __exit__(self, *_: Any) -> None:
        self._patch.stop()
        self.was_used = self._entropy.called or self._states() != self._before
