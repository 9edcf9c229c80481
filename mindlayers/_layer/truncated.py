"""The model that `up_to` gives where the steps after a part cannot simply be left out."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from mindlayers import ops
from mindlayers._context import scope
from mindlayers._core.symbolic import Input
from mindlayers._errors import SettingError
from mindlayers._layer.graph_cutting import end_of
from mindlayers._layer.layer import Ends, Layer
from mindlayers._layer.probing import Call
from mindlayers._layer.rebuilding import carry_over, scope_at
from mindlayers._layer.watching import Seen, calls_of, check_called_once, watching
from mindlayers._module.module import Module, Outputs, Place
from mindlayers._module.walk import find
from mindlayers._tree import leaves

_WHOLE = "(whole)"


class _Finished(BaseException):
    """Stops a `forward` that has run far enough. A user's `except Exception` lets it pass."""


class Truncated(Layer, type="Truncated"):
    """Runs `whole` until the parts named in `ends` have run, and gives their outputs.

    The parts keep the names that they have in `whole`. Unless `stops_early`, every call runs to
    the end, to check that each of those parts is called once.
    """

    whole: Layer
    ends: str | list[str]
    stops_early: bool = False

    @classmethod
    def _of(cls, model: Layer, ends: Ends, call: Call | None) -> Self:
        """End a model at these parts. If it can be traced on `call`, check them at once."""
        whole = model.whole if isinstance(model, Truncated) else model
        parts = _parts_at(whole, ends)
        seen = calls_of(list(parts.values()), model, call)
        if seen is not None:
            _outputs(parts, seen)
        settings = {"whole": whole, "ends": ends, "stops_early": seen is not None}
        return cls._restore({**settings, "precision": whole.precision})

    def validate(self) -> None:
        _parts_at(self.whole, self.ends)

    def forward(self, /, *args: Any, **kwargs: Any) -> Outputs:
        tracer = scope.tracer.get()
        if tracer is not None and not tracer.inline:
            # A trace of whole layers must list this call, but can reach the parts only from inside.
            recorded = leaves(self.whole(*args, **kwargs))
            tracer.updates.extend({y._origin[0] for y in recorded if getattr(y, "_origin", None)})
            with scope.using(scope.tracer, dataclasses.replace(tracer, inline=True)):
                return self.forward(*args, **kwargs)
        parts, finished = _parts_at(self.whole, self.ends), _Finished()
        with watching(list(parts.values()), finished if self.stops_early else None) as seen:
            try:
                self.whole(*args, **kwargs)
            except _Finished as stop:
                if stop is not finished:
                    raise
                stop.__traceback__ = None  # Its frames hold the tensors of the call.
        outputs = {
            name: ops.transpose(y, axes) if (axes := end_of(self.whole, name)[1]) else y
            for name, y in _outputs(parts, seen).items()
        }
        return outputs[self.ends] if isinstance(self.ends, str) else outputs

    def _find_members(self) -> dict[str, Any]:
        key = _WHOLE
        while key in self.whole._members:
            key = f"({key})"
        return {**self.whole._members, key: self.whole}

    def _with_parts(self, changed: Mapping[str, Any]) -> Self:
        *inner, last = self._members
        whole = changed.get(last, self.whole)
        if own := {k: changed[k] for k in inner if k in changed and changed[k] is not whole[k]}:
            whole = whole._with_parts(own)
        return self._restore({**self._values(), "whole": whole})

    def _scope_names(self) -> Collection[str]:
        return self.whole._scope_names()

    def _watched_scope(self, name: str) -> object:
        return self.whole._watched_scope(name)

    def _with_scope_replaced(self, name: str, layer: Layer) -> Self:
        whole: Any = self.whole
        changed = carry_over(whole._with_scope_replaced(name, layer), whole, {})
        return self._restore({**self._values(), "whole": changed})

    def _positional_inputs(self) -> list[str]:
        return self.whole._positional_inputs()

    def _declared_inputs(self) -> tuple[Input, ...] | None:
        return self.whole._declared_inputs()

    def _layers_fed(self, place: Place) -> Sequence[tuple[Module, Place]]:
        return [(self.whole, place)]


def _parts_at(whole: Layer, ends: Ends) -> dict[str, object]:
    parts: dict[str, object] = {}
    for name in [ends] if isinstance(ends, str) else ends:
        if found := scope_at(whole, name):
            path, scope_name = found
            parts[name] = (whole[path] if path else whole)._watched_scope(scope_name)
        elif isinstance(find(whole, name), Module):
            parts[name] = whole[end_of(whole, name)[0]]
        else:
            raise SettingError(f"expected a layer named {name!r} to end at, found none")
    return parts


def _outputs(parts: dict[str, object], seen: dict[int, list[Seen]]) -> dict[str, Any]:
    for name, part in parts.items():
        check_called_once(name, len(seen[id(part)]), any(s.is_in_body for s in seen[id(part)]))
    return {name: seen[id(part)][0].outputs for name, part in parts.items()}


Layer._truncate = Truncated._of
