"""The back end that runs on the host's cores, in pure NumPy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mindlayers._backends.base import Backend, download
from mindlayers._backends.native.library import Unavailable, load
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.tuned.overrides import OVERRIDES


class NumpyBackend(Backend):
    """Runs each kernel's tuned override, or else its reference version.

    With no overrides it is the oracle that tests hold other back ends against. Another engine for
    host arrays can subclass it, and lay its own overrides over the tuned ones.
    """

    name = "cpu"
    engine = "numpy"
    xp = np
    reads_wait = False
    shares_host_memory = True
    uses_host_threads = True
    reads_float16 = False
    is_pure_numpy = True

    def __init__(self, overrides: Mapping[str, Callable[..., Any]] = OVERRIDES) -> None:
        self.overrides = overrides
        super().__init__()

    def _make_context(self, precision: str, taped: bool) -> Context:
        return Context(np, precision, taped, self.overrides)

    def about_engine(self) -> tuple[str, str | None]:
        if isinstance(library := load(), Unavailable):
            return library
        return "the device 'numpy' was asked for", "Use the device 'cpu' for the compiled engine"

    def adopt(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else download(array)
