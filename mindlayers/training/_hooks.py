"""A call's callbacks, in the form in which the training loop calls them."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from mindlayers._errors import SettingError
from mindlayers._module.source_code import outside_values
from mindlayers._tree import leaves
from mindlayers.serialization.checksums import Hasher

_MOST_VALUES = 1000


class Hook(NamedTuple):
    """One callback, with its methods bound to the trainer."""

    name: str
    on_step: Callable[[], None]
    on_epoch: Callable[[dict[str, float]], None]
    mark: str  # see `stop_mark`
    does_nothing: bool  # whether its class overrides neither method


def check_hooks(hooks: Sequence[Hook]) -> None:
    for hook in hooks:
        if hook.does_nothing:
            raise SettingError(
                f"callbacks: expected {hook.name} to define on_step or on_epoch, "
                "found neither, so it would never be called"
            )


def stop_mark(callback: Any, totals: object) -> str:
    """Identify a callback by its name, and a digest of the numbers and texts that it holds.

    A restarted call with the same mark would stop at the same step. One whose callback has a new
    deadline, or that asks for more, has another mark.
    """
    variables = [list(outside_values(hook)) for hook in (callback.on_step, callback.on_epoch)]
    values = islice(leaves([totals, getattr(callback, "__dict__", {}), variables]), _MOST_VALUES)
    plain = [value for value in values if isinstance(value, int | float | str)]
    return f"{type(callback).__name__} {Hasher(repr(plain).encode()).hexdigest()}"
