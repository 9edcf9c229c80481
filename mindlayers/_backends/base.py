"""What the rest of mindlayers may ask of a back end.

Code outside a back end never asks which one it has. It calls a method, or reads one of the facts
that `Backend` lists.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from mindlayers._compact import Compact
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import InputError, MindLayersError
from mindlayers.compat.kernel import Context

Batch: TypeAlias = tuple[Array, ...]
Locate: TypeAlias = Callable[[MindLayersError], None]


@dataclass(frozen=True)
class IndexRange:
    """The values that an array of indices or labels may hold: `low <= value < high`."""

    what: str
    low: int
    high: int
    ignored: int | None = None

    def error(self, found: int) -> InputError:
        return InputError(
            f"expected every {self.what} to be from {self.low} to {self.high - 1}, found {found}"
        )


class Work(NamedTuple):
    """One call of a compiled program, which alters nothing but the arrays in `changes`."""

    function: Callable[..., list[Array]]
    inputs: Sequence[Array]  # on the host or on the device
    key: Hashable  # all else that its launches depend on, apart from what follows here
    reads: Callable[[], Sequence[object]]  # gives the owners of the other arrays that it reads
    step: int | None = None  # the training step whose noise it draws
    numbers: Sequence[float] = ()  # these may differ at each call; see `Replays.number`
    changes: Sequence[Array] = ()  # it writes to these C-ordered arrays, which are among its reads


class Replays(Protocol):
    """Runs the calls of one program, and repeats the launches of earlier calls where it can."""

    def to_host(self, work: Work) -> list[Array]:
        """The results as new C-ordered host arrays."""

    def on_device(self, work: Work, kept: int) -> list[Array]:
        """The results. The next call may overwrite all but the first `kept` of them."""

    def in_place(self, work: Work) -> list[Array] | None:
        """The results of work that has `changes`, as new arrays. If it raises, nothing changed.

        None means that nothing was done, because this work is not replayed, or not yet.
        """

    def number(self, value: float) -> Any:
        """The next of the running work's `numbers`, in a form that can change between replays.

        The optimiser's kernel takes its learning rate from them by itself.
        """


class Backend(ABC):
    """A place for arrays, and the kernels that run there.

    A subclass states the facts below and writes the abstract methods. The other methods suit a
    back end that finishes each kernel before it returns.
    """

    name: str  # the device, as `use_device` names it
    engine: str  # what runs the kernels; compile passes are registered under this name
    xp: Any  # the module that makes its arrays
    description: str | None = None  # the hardware's own name, for reports

    # Whether work is only queued, so that reading a value back makes the host wait for all of it.
    reads_wait: bool
    # Whether its arrays are NumPy arrays, so that `adopt` and `to_host` copy none of those.
    shares_host_memory: bool
    # Whether its kernels run on the threads of `_host.threads`, so that work may be shared there.
    uses_host_threads: bool
    # Whether it is the pure-NumPy layer, on which a `compatibility_layer()` has to run.
    is_pure_numpy = False
    # Whether its kernels read float16 as it is. Otherwise they widen it again on every call.
    reads_float16: bool

    def __init__(self) -> None:
        # The first argument of every kernel, by precision and by whether a tape is recording.
        self.contexts = {
            (dtype, taped): self._make_context(dtype, taped)
            for dtype in IN_MEMORY
            for taped in (False, True)
        }

    @abstractmethod
    def _make_context(self, precision: str, taped: bool) -> Context:
        """A context that holds this back end's overrides of the reference kernels."""

    @abstractmethod
    def adopt(self, array: Array) -> Array:
        """The array on this device, from any device; itself if it is here already."""

    def adopt_weights(self, array: Array) -> Array:
        """Like `adopt`, but the device has finished reading the given array when this returns."""
        return self.adopt(array)

    def unpack(self, weight: Compact) -> Array:
        """A compact weight on this device, as an array that kernels can read."""
        wide = weight.expanded()
        wide.flags.writeable = False  # writing to a view of this copy would not change the weight
        return wide

    def select(self) -> None:
        """Make this thread's new arrays and kernels go to this device."""
        return None

    def number(self, array: Array) -> Any:
        """An array's only value, without waiting: a Python number, or a float64 on the device."""
        return array.item()

    def prefetch(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the same batches. A GPU uploads the next one while it works on the current one."""
        return iter(batches)

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Elementwise code `function(k, *operands)`, as one kernel where the device can do that.

        It gives an array or a tuple of them, each in the shape that its arrays broadcast to.
        """
        return function

    def about_engine(self) -> tuple[str, str | None]:
        """Why this engine runs the kernels, and what would give a faster one, if anything."""
        return "it is the only one for this device", None

    def replays(self, patience: int) -> Replays | None:
        """An object that replays recorded launches, or None if the device cannot record them.

        A call is recorded once it has been seen `patience` times.
        """
        return None

    def new_recorder(self, is_exact: bool) -> Any:
        """A recorder for whole stretches of a program, or None if the engine cannot run those."""
        return None

    def under_check(self) -> AbstractContextManager[None]:
        """A block in which every override runs as it is, even one that the device distrusts."""
        return nullcontext()

    def interconnect(self) -> Any:
        """The module that joins several such devices directly, like `cuda.nccl`, or None."""
        return None

    def check_indices(
        self, indices: Array, allowed: IndexRange, locate: Locate | None = None
    ) -> None:
        """Raise for the first value out of range. `indices` may be on any device.

        A GPU raises for its own arrays only at the next read, when the op and the layers have
        returned. So it calls `locate` now, to have them named in the error.
        """
        values, low, high = to_host(indices), allowed.low, allowed.high
        # On a few values, `argmin` takes a fraction of the time that `min` does.
        if not values.size or (
            low <= values.item(values.argmin()) and values.item(values.argmax()) < high
        ):
            return
        outside = (values < low) | (values >= high)
        if allowed.ignored is not None:
            outside &= values != allowed.ignored
        if outside.any():
            raise allowed.error(int(values[outside].flat[0]))

    def fault_flag(self) -> Array | None:
        """One integer that is nonzero if a bad index has yet to raise, or None if none can."""
        return None

    def unless_faulted(self, new: Array, old: Array) -> Array:
        """`new`, or `old` if a bad index has yet to raise its error."""
        flag = self.fault_flag()
        return new if flag is None else self.unless(flag, [new], [old])[0]

    def unless(self, flag: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
        """The `new` arrays, or the `old` ones if the integer in `flag` is nonzero. Never waits."""
        with self.explaining_out_of_memory():
            is_set = flag[0].astype(bool) if new else None
            return [self.xp.where(is_set, self.adopt(was), now) for now, was in zip(new, old)]

    def raise_if_out_of_memory(self, error: Exception) -> None:
        """Raise a `MemoryError` if `error`, from work on this device, means that it is full."""
        if isinstance(error, MemoryError):
            raise error

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Apply `raise_if_out_of_memory` to any error in a block. It costs about a microsecond."""
        try:
            yield
        except Exception as error:
            self.raise_if_out_of_memory(error)
            raise

    def trim_memory(self) -> None:
        """Hand cached blocks of memory back to the device."""
        return None


def to_host(array: Array) -> np.ndarray[Any, Any]:
    """The array in host memory; itself if it is there already."""
    return array if isinstance(array, np.ndarray) else download(array)


@singledispatch
def download(array: Array) -> np.ndarray[Any, Any]:
    """Copy a device's array to the host. A back end registers its own way when it starts.

    Until then any such array is the user's own, and none of our work on it can be pending.
    """
    host: np.ndarray[Any, Any] = array.get()
    return host
