"""Learns what a user's `forward` does with one of its inputs, by running it on a stand-in."""

import inspect
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from mindlayers._context import scope
from mindlayers._core.symbolic import Input, Tracer
from mindlayers._core.tensor import Tensor
from mindlayers._errors import TraceError
from mindlayers._module.attributes import attributes_restored
from mindlayers._module.columns import input_name
from mindlayers._module.module import Module, Place
from mindlayers._module.raw_input import RawInput
from mindlayers._tree import leaves

_TENSOR_TYPES = re.compile(r"\b(Tensor|TensorLike|ndarray|NDArray)\b")
_TEXT_TYPES = re.compile(r"\b(str|Path|PathLike)\b")


class Probe:
    """Stands for an input of a user's `forward`. A layer that gets it calls `arrive_at`."""

    def arrive_at(self, layer: Module, place: Place) -> Any:
        """What the layer is to take in place of the probe."""
        raise NotImplementedError


def run_with(probe: Probe, layer: Module, place: Place) -> Any:
    """Trace `forward` with the probe as this input. Gives its outputs, or what it raises."""
    names = layer._positional_inputs()
    parameters = inspect.signature(layer.forward).parameters.values()
    given: dict[str, Any] = {
        p.name: Input(None)
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    further = []
    if isinstance(place, int) and place >= len(names):
        further = [*(Input(None) for _ in range(len(names), place)), probe]
    else:
        given[input_name(layer, place)] = probe
    leading = [given.pop(name) for name in takewhile(given.__contains__, names)]
    with (
        attributes_restored(layer),
        scope.using(scope.tape, None),
        scope.using(scope.deferral, None),
        scope.using(scope.running, scope.Running(None, None, (layer,), scope.Narrowing())),
        scope.using(scope.tracer, Tracer(training=False, inline=False)),
    ):
        try:
            return layer.forward(*leading, *further, **given)
        except Exception as error:  # The rest of `forward` may need real values or shapes.
            return error.with_traceback(None)


def takes_as_text(layer: Module, place: Place) -> bool | None:
    """Whether this input ends in a user's code that wants a text or a path, and not a tensor.

    The parameter's annotation or default tells, or else the first use that only one of the two
    allows. The answer is None if there is no such use before `forward` needs real values.
    """
    if isinstance(layer, RawInput):
        return True
    if layer._declared_inputs() is not None:
        return False
    if not layer._is_custom:
        return next((takes_as_text(*fed) for fed in layer._layers_fed(place)), False)
    key = f"takes as text {place!r}"
    if key not in layer._cache:
        declared = _is_declared_as_text(layer, place)
        layer._cache[key] = _is_used_as_text(layer, place) if declared is None else declared
    answer: bool | None = layer._cache[key]
    return answer


def _is_declared_as_text(layer: Module, place: Place) -> bool | None:
    parameter = inspect.signature(layer.forward).parameters.get(input_name(layer, place))
    if parameter is None:
        return None
    annotation = str(parameter.annotation)  # It may be a text that names types of another module.
    if _TENSOR_TYPES.search(annotation):
        return False
    return bool(_TEXT_TYPES.search(annotation)) or isinstance(parameter.default, str | Path) or None


def _is_used_as_text(layer: Module, place: Place) -> bool | None:
    probe = _TextOrTensor()
    outputs = run_with(probe, layer, place)
    if probe.answers:
        return probe.answers[0]
    if isinstance(outputs, Exception):  # Compiled code, such as `re`, says what it expected.
        return bool(re.search(rf"\bstr.*{_TextOrTensor.__name__}", str(outputs))) or None
    return not any(output is probe for output in leaves(outputs))


class _TextOrTensor(Probe):
    """Stops a `forward` at the first use that shows whether it wants a text or a tensor."""

    def __init__(self) -> None:
        self.answers: list[bool | None] = []

    def _answer(self, is_text: bool | None) -> NoReturn:
        self.answers.append(is_text)
        raise TraceError("an input has no value while its use is traced")

    def arrive_at(self, layer: Module, place: Place) -> NoReturn:
        self._answer(takes_as_text(layer, place))

    def __getattr__(self, name: str) -> NoReturn:
        is_of_texts = any(hasattr(kind, name) for kind in (str, Path, list))
        self._answer(is_of_texts and not hasattr(Tensor, name))

    def _as_text(self, *_: Any) -> NoReturn:
        self._answer(True)

    def _as_tensor(self, *_: Any) -> NoReturn:
        self._answer(False)

    def _as_other(self, other: Any) -> NoReturn:
        self._answer(isinstance(other, str | Path))

    def __eq__(self, other: object) -> bool:
        self._as_other(other)

    # Texts, lists of them and tensors all have a length and items.
    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator["_TextOrTensor"]:
        yield self

    def __getitem__(self, key: Any) -> "_TextOrTensor":
        return self if isinstance(key, int | slice) else self._answer(False)

    __hash__ = __str__ = __format__ = __fspath__ = __contains__ = _as_text
    __add__ = __radd__ = __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _as_other
    __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __pow__ = __neg__ = __abs__ = _as_tensor
