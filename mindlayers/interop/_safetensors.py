"""A model's weights, by dotted name, to and from a safetensors file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindlayers._core.parameter import Parameter, first_overflow
from mindlayers._core.tensor import own_copy
from mindlayers._dtypes import IN_MEMORY, INTEGERS, promote
from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import withheld
from mindlayers._module.walk import layers_in
from mindlayers._tree import join
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.quantization import loses_small_values
from mindlayers.serialization.safetensors_format import (
    METADATA,
    Entry,
    read_array,
    read_entries,
    write_tensors,
)
from mindlayers.serialization.sources import name_of
from mindlayers.serialization.tensors import Payload, TensorRecord

__all__ = ["load_safetensors", "save_safetensors"]

# The training difference of a converted model that is right only at the weights that it came with.
STALE_WEIGHTS = "with other weights its outputs would differ from PyTorch's"


@dataclass(frozen=True)
class LoadReport:
    """The dotted names of the tensors that did not fit. The report is false if all of them fit."""

    missing: list[str]  # in the model only
    surplus: list[str]  # in the file only
    misshapen: dict[str, str]  # with what was expected and found

    def __bool__(self) -> bool:
        return bool(self.missing or self.surplus or self.misshapen)

    def __str__(self) -> str:
        kinds = {
            "missing from the file": [repr(name) for name in self.missing],
            "surplus in the file": [repr(name) for name in self.surplus],
            "misshapen": [f"{name!r} ({how})" for name, how in self.misshapen.items()],
        }
        lines = (
            f"{len(names)} {kind}: {', '.join(names)}" for kind, names in kinds.items() if names
        )
        return "\n".join(lines) or "every tensor fits"


def _paths(part: Any, path: str = "") -> Iterator[tuple[str, Parameter]]:
    if isinstance(part, Parameter):
        yield path, part
    else:
        for key, member in part._members.items():
            yield from _paths(member, join(path, key))


def _names_by_parameter(model: Layer, path: object) -> dict[Parameter, list[str]]:
    """Every name of each parameter: a tied one has several."""
    if not isinstance(model, Layer) or not isinstance(path, str | os.PathLike):
        found = f"{type(model).__name__} and {type(path).__name__}"
        raise SettingError(f"expected a layer and a path, found {found}")
    model._check_alive()
    names: dict[Parameter, list[str]] = {}
    owners: dict[str, Parameter] = {}
    for name, parameter in _paths(model):
        if owners.setdefault(name, parameter) is not parameter:
            raise SettingError(
                f"two parameters are both named {name!r}; rename one of their layers"
            )
        names.setdefault(parameter, []).append(name)
    return names


def _misfit(parameter: Parameter, entry: Entry) -> str | None:
    if entry.shape != parameter.shape:
        return f"expected {parameter.shape}, found {entry.shape}"
    readable = entry.dtype in IN_MEMORY
    if not readable or not np.can_cast(
        IN_MEMORY[entry.dtype], IN_MEMORY[parameter.dtype], "same_kind"
    ):
        return f"expected {parameter.dtype} values, found {entry.dtype!r}"
    return None


def _compare(names: dict[Parameter, list[str]], entries: dict[str, Entry]) -> LoadReport:
    owners = {name: parameter for parameter, own in names.items() for name in own}
    fitted = {name: _misfit(owners[name], e) for name, e in entries.items() if name in owners}
    return LoadReport(
        [own[0] for own in names.values() if entries.keys().isdisjoint(own)],
        # PyTorch counts batches in every batch norm; ours only where the count is used.
        [n for n in entries if n not in owners and n.rpartition(".")[2] != "num_batches_tracked"],
        {name: how for name, how in fitted.items() if how},
    )


def load_safetensors(
    model: Layer, path: str | os.PathLike[str], *, strict: bool = True
) -> LoadReport:
    """Fill a model's parameters from a file, by dotted name. Each keeps its storage type.

    If any tensor is missing, surplus or of the wrong shape, one `FormatError` lists them all, and
    no weight is changed. With `strict=False`, the tensors that fit are loaded, and the result lists
    the others; it is still an error if none fits. A tied weight may be under any of its names.
    """
    names = _names_by_parameter(model, path)
    if any(STALE_WEIGHTS in getattr(p, "training_differences", ()) for p in layers_in(model)):
        raise SettingError(
            f"this model was converted, and {STALE_WEIGHTS}. Load the weights in PyTorch and "
            "convert it again, or call model.accept_training_differences()"
        )
    loaded = {}
    with naming_file(name_of(path), "read"), open(path, "rb") as file:
        entries = read_entries(file)
        report = _compare(names, entries)
        if strict and report:
            raise FormatError(
                f"the tensors do not fit the model; strict=False loads those that do\n{report}"
            )
        for parameter, own in names.items():
            usable = [name for name in own if name in entries and name not in report.misshapen]
            if not usable:
                continue
            first, *others = usable
            values, dtype = read_array(file, entries[first]), parameter.dtype
            for other in others:
                if not np.array_equal(values, read_array(file, entries[other]), equal_nan=True):
                    raise FormatError(
                        f"{first!r} and {other!r} are one tied weight in the model, but differ in "
                        "the file; load it into a model in which they are not tied"
                    )
            loaded[parameter] = values if entries[first].dtype == dtype else own_copy(values, dtype)
            if dtype in INTEGERS and not np.array_equal(values, loaded[parameter]):
                raise FormatError(
                    f"tensor {first!r}: expected values that fit {dtype}, "
                    f"found {values.min()} to {values.max()}"
                )
            stored = entries[first].dtype
            narrows = stored in INTEGERS or promote(stored, dtype) != dtype
            if narrows and (
                first_overflow(values, loaded[parameter]) is not None
                or loses_small_values(values, loaded[parameter])
            ):
                raise FormatError(
                    f"tensor {first!r}: its values are too large or too small for {dtype}. "
                    "Load it into a wider model, and call set_precision afterwards"
                )
        if entries and names and not loaded:
            raise FormatError(
                "expected a tensor that fits the model, found none: the model has names such as "
                f"{next(iter(names.values()))[0]!r}, and the file such as {next(iter(entries))!r}"
            )
    for parameter, values in loaded.items():
        parameter._replace(values, parameter.dtype)
    return report


def save_safetensors(model: Layer, path: str | os.PathLike[str]) -> None:
    """Write a model's parameters by dotted name, atomically, each in its storage type.

    A tied weight is written once. The file's metadata maps its other names to the first, as
    `safetensors.torch.save_model` does.
    """
    names = _names_by_parameter(model, path)
    withheld.check(model)
    payloads = [
        Payload.of(TensorRecord(own[0], p.dtype, p.shape), p._readable())
        for p, own in names.items()
    ]
    aliases = {name: own[0] for own in names.values() for name in own[1:]}
    with naming_file(name_of(path), "written"), atomic_write(path) as file:
        for record in (payload.record for payload in payloads):
            if record.name == METADATA or record.dtype == "complex128":
                raise FormatError(
                    f"safetensors cannot hold a {record.dtype} tensor named {record.name!r}"
                )
        write_tensors(file, payloads, metadata={**aliases, "format": "pt"})
