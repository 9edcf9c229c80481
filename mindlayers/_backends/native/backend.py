"""The back end that runs the engine's kernels, and NumPy's for whatever they decline."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mindlayers._backends.native.kernels import KERNELS
from mindlayers._backends.native.library import Declined, Library, Unavailable, load
from mindlayers._backends.native.machine import Immediate, Machine
from mindlayers._backends.native.recorder import Recorder
from mindlayers._backends.numpy import NumpyBackend
from mindlayers.compat.kernel import Context
from mindlayers.compat.tuned.overrides import OVERRIDES


class NativeBackend(NumpyBackend):
    engine = "native"
    is_pure_numpy = False

    def __init__(self, library: Library) -> None:
        self.library, machine = library, Immediate(library)
        own = {name: _or_else(machine, f, OVERRIDES.get(name)) for name, f in KERNELS.items()}
        super().__init__({**OVERRIDES, **own})

    def about_engine(self) -> tuple[str, None]:
        return f"the compiled engine is installed, and uses {self.library.instruction_set}", None

    def new_recorder(self, is_exact: bool) -> Recorder:
        return Recorder(self.library, is_exact)

    def trim_memory(self) -> None:
        self.library.trim()


def _or_else(
    machine: Machine, kernel: Callable[..., Any], tuned: Callable[..., Any] | None
) -> Callable[..., Any]:
    def override(k: Context, *arguments: Any) -> Any:
        try:
            return kernel(machine, k, *arguments)
        except Declined:
            pass
        return NotImplemented if tuned is None else tuned(k, *arguments)

    return override


@cache
def native_backend() -> NativeBackend | Unavailable:
    library = load()
    return library if isinstance(library, Unavailable) else NativeBackend(library)
