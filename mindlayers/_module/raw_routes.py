"""Finds the layer that reads each raw input of a model, and encodes a call's raw inputs with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from mindlayers._core.frames import is_table
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor, as_array
from mindlayers._errors import InputError, TraceError
from mindlayers._module.columns import input_name
from mindlayers._module.input_probes import Probe, run_with, takes_as_text
from mindlayers._module.module import Module, Place
from mindlayers._module.picture_routes import PictureReader
from mindlayers._module.pictures import are_paths, are_pictures
from mindlayers._module.raw_input import RawInput, encode, is_numeric
from mindlayers._module.walk import layers_in

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def has_raw_input(model: Module) -> bool:
    """Whether this layer, or one inside it, takes raw input."""
    if "raw input" not in model._cache:
        model._cache["raw input"] = any(isinstance(part, RawInput) for part in layers_in(model))
    found: bool = model._cache["raw input"]
    return found


def raw_reader(model: Module, place: Place = 0) -> RawInput | None:
    """The one layer that gets this input of the model as it is, if that layer takes raw input.

    It is None too if a user's `forward` looks into the input itself, or gives it to several layers.
    """
    if isinstance(model, RawInput):
        return model if input_name(model, place) == input_name(model, 0) else None
    if not has_raw_input(model):
        return None
    key = f"raw reader {place!r}"
    if key not in model._cache:
        fed = _passed_on(model, place) if model._is_custom else model._layers_fed(place)
        readers = {id(found): found for found in (raw_reader(*where) for where in fed)}
        if len(readers) > 1 and not model._is_custom:
            raise InputError(
                f"its input {input_name(model, place)!r} goes to a layer that takes raw input, and "
                "to another layer too: give each of them an input of its own"
            )
        model._cache[key] = next(iter(readers.values())) if len(readers) == 1 else None
    reader: RawInput | None = model._cache[key]
    return reader


def reader_for(model: Module, place: Place, value: Any) -> RawInput | None:
    """What encodes this value for the model, or None if the model takes the value as it is."""
    if isinstance(value, Tensor):
        return None
    reader = raw_reader(model, place)
    if reader is None and _are_pictures_for(model, place, value):
        return PictureReader(model, place)
    return None if reader is None or reader._is_encoded(value) else reader


def _are_pictures_for(model: Module, place: Place, value: Any) -> bool:
    """Whether to read the value as pictures. Any model takes them, unless it wants the paths."""
    if not are_pictures(value):
        return False
    is_text = takes_as_text(model, place) if are_paths(value) else False
    if is_text is None and (place != 0 or reaches_users_code(model, place)):
        return are_pictures(value, on_disk=True)  # Either may be meant, so only real files count.
    return not is_text


def has_pictures(args: Arguments, kwargs: Keywords) -> bool:
    """Whether any input of a call is pictures or a probe. Inputs may come in one tuple or dict."""
    given = [*args, *kwargs.values()]
    if len(given) == 1 and type(bundle := given[0]) in (tuple, dict):
        given = list(bundle.values() if isinstance(bundle, dict) else bundle)
    return any(issubclass(type(value), Probe) or are_pictures(value) for value in given)


def raw_readers(model: Module) -> dict[str, RawInput]:
    """The layer that reads each of the model's raw inputs, by the input's name."""
    if not has_raw_input(model):
        return {}
    places = range(len(model._positional_inputs()) or 1)
    found = {input_name(model, place): raw_reader(model, place) for place in places}
    return {name: reader for name, reader in found.items() if reader is not None}


def symbolic_inputs(model: Module) -> tuple[Input, ...] | None:
    """Symbolic tensors like the inputs of a `Graph`, or of a model that takes only raw input."""
    if (declared := model._declared_inputs()) is not None:
        return declared
    readers = raw_readers(model)
    if readers and len(readers) >= len(model._positional_inputs()):
        return tuple(reader.input(name) for name, reader in readers.items())
    return None


def is_one_raw_input(model: Module, value: Any) -> bool:
    """Whether a dict or a tuple is the model's first input, such as a dict of columns.

    Otherwise it holds several inputs, by name or in order.
    """
    if are_pictures(value) and len(model._positional_inputs()) <= 1:
        return True
    if not has_raw_input(model):
        return False
    names, reader = model._positional_inputs(), raw_reader(model)
    if isinstance(value, Mapping):
        columns = reader._raw_columns() if reader is not None else []
        if not columns:
            return len(names) <= 1 and not any(name in value for name in names)
        # A column may have an input's name, so only a whole table under that name marks an input.
        if names and _is_whole_table(value.get(names[0])):
            return False
        return len(names) <= 1 or any(name in value for name in columns)
    holds_whole_inputs = all(isinstance(v, list) or is_table(v) or is_numeric(v) for v in value)
    return reader is not None and len(names) <= 1 and not (len(value) == 1 and holds_whole_inputs)


def _is_whole_table(value: Any) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping | list) or is_table(value)
    return isinstance(value, Mapping | Tensor) or is_table(value) or getattr(value, "ndim", 0) > 1


def with_raw_inputs(
    model: Module,
    args: Arguments,
    kwargs: Keywords,
    convert: Callable[[RawInput, Any], Any],
) -> tuple[Arguments, Keywords]:
    """The arguments of a call, with `convert(reader, raw)` in place of each raw input."""
    bundle = args[0] if len(args) == 1 and not kwargs else None
    if type(bundle) in (dict, tuple) and not is_one_raw_input(model, bundle):
        if isinstance(bundle, dict):  # a Graph also takes all its inputs as one dict or tuple
            return (with_raw_inputs(model, (), bundle, convert)[1],), kwargs
        return (with_raw_inputs(model, args[0], {}, convert)[0],), kwargs

    def converted(place: Place, value: Any) -> Any:
        if issubclass(type(value), Probe):
            return value.arrive_at(model, place)
        reader = reader_for(model, place, value)
        return value if reader is None else convert(reader, value)

    return (
        tuple(converted(place, value) for place, value in enumerate(args)),
        {name: converted(name, value) for name, value in kwargs.items()},
    )


def encoded_tensor(reader: RawInput, raw: Any) -> Tensor:
    return Tensor._wrap(as_array(encode(reader, raw)))


def reaches_users_code(model: Module, place: Place) -> bool:
    """Whether this input goes to a user's `forward` that may hand parts of it on as raw input."""
    if not has_raw_input(model):
        return False
    return model._is_custom or any(reaches_users_code(*fed) for fed in model._layers_fed(place))


class _Probe(Probe):
    """Stands for a raw input in a user's `forward`, to learn which layers get it unchanged."""

    def __init__(self) -> None:
        self.fed: list[tuple[Module, Place]] = []
        self.is_used = False  # `forward` has done something with it other than pass it on

    def arrive_at(self, layer: Module, place: Place) -> Input:
        reader = raw_reader(layer, place)
        if reader is None:
            self._use()
        self.fed.append((layer, place))
        return reader.input()

    def _use(self, *_: Any) -> NoReturn:
        self.is_used = True
        raise TraceError("a raw input has no values while its route is traced")

    __getattr__ = __getitem__ = __iter__ = __len__ = __contains__ = __str__ = _use
    __class__ = property(_use)  # `isinstance` reads this


def _passed_on(layer: Module, place: Place) -> Sequence[tuple[Module, Place]]:
    """The layers to which a user's `forward` gives this input, if it does nothing else with it."""
    probe = _Probe()
    run_with(probe, layer, place)
    return [] if probe.is_used else probe.fed
