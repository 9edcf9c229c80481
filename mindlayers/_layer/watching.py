"""Notes what the parts of a running model are given and what they give."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from mindlayers._context import scope
from mindlayers._core import body
from mindlayers._errors import SettingError
from mindlayers._layer import probing
from mindlayers._layer.probing import Call
from mindlayers._module.module import Module


class Seen(NamedTuple):
    """One finished call of a layer."""

    call: Call
    outputs: Any
    is_in_body: bool  # it was made inside a branch or a loop


# Each is called with every layer or watched scope that finishes, its arguments and outputs.
watchers: ContextVar[tuple[Callable[[object, Call, Any], None], ...]] = ContextVar(
    "watchers", default=()
)


@contextmanager
def watching(
    parts: Collection[object], when_all_seen: BaseException | None = None
) -> Iterator[dict[int, list[Seen]]]:
    """Collect the calls of these parts in the block, by `id`. The block may be stopped early."""
    seen: dict[int, list[Seen]] = {id(part): [] for part in parts}
    depth = body._depth.get()

    def note(layer: object, call: Call, outputs: Any) -> None:
        if id(layer) in seen:
            seen[id(layer)].append(Seen(call, outputs, body._depth.get() > depth))
            if when_all_seen is not None and all(seen.values()):
                raise when_all_seen

    with scope.using(watchers, (*watchers.get(), note)):
        yield seen


def calls_of(
    parts: Collection[object], model: Module, call: Call | None
) -> dict[int, list[Seen]] | None:
    """The calls of these parts when the model is traced, or None if it cannot be."""
    with watching(parts) as seen:
        return None if probing.outputs_or_none(model, call, inline=True) is None else seen


def call_to(part: Module, model: Module, call: Call | None) -> Call | None:
    """A symbolic call like the first that the model makes to the part, if one can be found."""
    seen = (calls_of([part], model, call) or {}).get(id(part))
    return probing.call_like(part, *seen[0].call) if seen else probing.likeliest_call(part)


def check_called_once(name: str, count: int, is_in_body: bool) -> None:
    """Refuse to end a model at a part that is not called exactly once."""
    if is_in_body:
        raise SettingError(
            f"{name!r} is called inside a branch or a loop, so a model cannot end at it"
        )
    if count == 0:
        raise SettingError(f"{name!r} is never called, so it has no output to end at")
    if count > 1:
        raise SettingError(
            f"{name!r} is called {'twice' if count == 2 else f'{count} times'}, so it is unclear "
            "which output to end at: choose a part that is called once"
        )
