"""The parameters and layers that an import makes, and the names that they get."""

import re
from collections.abc import Collection, Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from mindlayers._compact import Compact
from mindlayers._core.parameter import Parameter
from mindlayers._layer.layer import Layer
from mindlayers._module.module import Module
from mindlayers.interop._onnx_import.model import Known
from mindlayers.interop._onnx_import.origins import is_made_up
from mindlayers.serialization.quantization import is_vector

_WEIGHT_SUFFIX = re.compile(
    r"(.+?)[._/](weights?|bias(es)?|kernel|gamma|beta|scale|running_mean|running_var|[wWbB])"
)
_BLOCK = 16


class Parts:
    def __init__(self) -> None:
        self._claimed: dict[int, Any] = {}  # by id: memory that a parameter has taken over
        self._names: dict[int, list[str]] = {}  # by id: what the model calls a part, best first
        self._made: dict[Any, Layer | Parameter] = {}

    def parameter(self, known: Known) -> Parameter:
        """The one parameter that holds these values. A constant becomes a buffer."""
        if "parameter" not in known.forms:
            values = _as_int8(known) or self._own(known)
            made = known.forms["parameter"] = Parameter._wrap(values, known.dtype)
            made._frozen, made._buffer = known.is_frozen, not known.is_weight
            self._made[id(made)], self._names[id(made)] = made, [known.name]
        parameter: Parameter = known.forms["parameter"]
        return parameter

    def _own(self, known: Known) -> NDArray[Any]:
        """The values in memory that no other parameter or constant uses."""
        array = known.array
        memory = array if array.base is None else array.base
        usable = known.is_weight and array.flags.c_contiguous and array.flags.writeable
        if not usable or id(memory) in self._claimed:
            return _copy(array)
        self._claimed[id(memory)] = memory
        return array

    def layer(self, kind: type[Layer], scope: str, settings: dict[str, Any]) -> Layer:
        """A layer, or the same one again where a model applies its weights twice."""
        weights = [value for value in settings.values() if isinstance(value, Parameter)]
        described = {k: id(v) if isinstance(v, Parameter) else v for k, v in settings.items()}
        key = (kind, repr(described)) if weights else object()
        if key not in self._made:
            layer = self._made[key] = kind(**settings)
            stored = [self._names[id(weight)][0] for weight in weights]
            owners = [match[1] for match in map(_WEIGHT_SUFFIX.fullmatch, stored) if match]
            owners.sort(key=lambda owner: owner != scope)  # a tied weight has another's name
            chosen = [name for name in stored[:1] if not is_made_up(name)]
            self._names[id(layer)] = [*owners, _within(scope, layer), *chosen]
        made = self._made[key]
        assert isinstance(made, Layer)
        return made

    def named(
        self, used: Iterable[Module | Parameter], blocks: Collection[str]
    ) -> dict[str, Layer | Parameter]:
        """A name for each part. The weights' full names are distinct too.

        A layer without weights is never named as one of `blocks`, which are larger modules.
        """
        parts = list({id(part): cast("Layer | Parameter", part) for part in used}.values())
        inside = {id(p) for part in parts if isinstance(part, Layer) for p in part.parameters()}
        parts = [part for part in parts if id(part) not in inside]
        names: dict[int, str] = {}
        taken: set[str] = set()
        repeats: dict[str, int] = {}
        # Weights choose first, since it is by their names that people look for them.
        for part in sorted(parts, key=lambda p: isinstance(p, Layer) and not p.parameters()):
            inner = part.named_parameters() if isinstance(part, Layer) else {}
            offered = [name for name in self._names.get(id(part), ()) if name]
            if isinstance(part, Layer) and not inner:
                kind = type(part).__name__.lower()
                offered = [f"{name}.{kind}" if name in blocks else name for name in offered]
            name = stem = next(
                (name for name in offered if name not in taken),
                offered[0] if offered and not inner else type(part).__name__.lower(),
            )
            while not taken.isdisjoint(paths := [name, *(f"{name}.{key}" for key in inner)]):
                repeats[stem] = repeats.get(stem, 0) + 1
                name = f"{stem}_{repeats[stem]}"
            taken.update(paths)
            names[id(part)] = name
        return {names[id(part)]: part for part in parts}

    def release_unused(self) -> None:
        """Drop the drafts that a pattern replaced. What the model owns stays."""
        for part in self._made.values():
            part.free_ref()


def _within(scope: str, layer: Layer) -> str:
    """A layer's name: that of its module, or a name inside it for a mere call such as `F.relu`."""
    kind = type(layer).__name__.lower()
    leaf = scope.rpartition(".")[2].lower()
    is_module = (
        layer.parameters() or leaf.isdigit() or leaf.replace("_", "") in kind or kind in leaf
    )
    return scope if is_module else f"{scope}.{kind}"


def _as_int8(known: Known) -> Compact | None:
    """A dequantised weight as int8 with a scale for each row, if that gives its very values."""
    array, scales = known.array, known.scales
    if scales is None or known.dtype != "float32" or is_vector(array.shape) or not array.size:
        return None
    if scales.size not in (1, len(array)) or not (np.isfinite(scales) & (scales > 0)).all():
        return None
    scales = np.broadcast_to(scales.ravel(), len(array)).astype(np.float32)
    with np.errstate(all="ignore"):
        steps = np.rint(array / scales.reshape(-1, *(1,) * (array.ndim - 1)))
        compact = Compact(steps.astype(np.int8, order="C"), scales)
    return compact if np.array_equal(compact.expanded(), array) else None


def _copy(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim != 2 or array.flags.c_contiguous:
        return array.copy(order="C")
    # Transposing in strips keeps both sides in the cache.
    owned = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _BLOCK):
        owned[:, start : start + _BLOCK] = array[:, start : start + _BLOCK]
    return owned
