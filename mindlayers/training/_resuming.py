"""`fit(resume=True)`: checks a checkpoint against the script, and puts its run into the trainer.

A run may change its own settings, as when a callback lowers the rate. So a script is compared with
the settings that each stage of the run began with. A stage begins at each call of `fit` before
which the settings or the data were changed.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mindlayers._core import scope, walk
from mindlayers._core.compare import first_difference
from mindlayers._core.layer import Layer
from mindlayers._core.parameter import Parameter
from mindlayers._core.structure import join, leaves, named_leaves
from mindlayers._core.tensor import own_copy
from mindlayers._errors import SettingError
from mindlayers.serialization.checksums import Hasher
from mindlayers.training._configured import Configured
from mindlayers.training._lineage import regular_file
from mindlayers.training._order import Layout
from mindlayers.training._ranks import Ranks
from mindlayers.training._remaining import steps_left

if TYPE_CHECKING:
    from mindlayers.training._fit import Fit
    from mindlayers.training._trainer import Trainer

_LAYERS = ("model", "loss", "metrics")


class Stage(NamedTuple):
    epoch: int
    step: int
    settings: str  # a digest
    data: str | None


def _layers(trainer: Trainer) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in _LAYERS}


def _parts(trainer: Trainer) -> dict[str, Layer | Parameter]:
    """Every layer and parameter of the model, the loss and the metrics, by dotted name."""
    layers = (
        (path, leaf) for path, leaf in named_leaves(_layers(trainer)) if type(leaf) is not str
    )
    return {
        join(top, path).rstrip("."): part
        for top, layer in layers
        for path, part in walk.walk(layer)
    }


def settings_of(trainer: Trainer) -> dict[str, str]:
    """Everything that a script can change between two calls of `fit`, as text by name."""
    parts = _parts(trainer)
    names = {id(part): name for name, part in parts.items()}

    def entries(path: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, Configured):
            yield path, value._type or type(value).__name__
            for name in value._fields:
                if value is not trainer or name not in _LAYERS:
                    yield from entries(join(path, name), getattr(value, name))
        elif any(isinstance(leaf, Configured) for leaf in leaves(value)):
            for inner, leaf in named_leaves(value, path):
                yield from entries(inner, leaf)
        else:
            yield path, repr(_swapped(value, names))

    settings = dict(entries("", trainer))
    for name, part in parts.items():
        if isinstance(part, Parameter):
            settings[name] = part.dtype + ", frozen" * part._frozen
        elif part.precision is not None:
            settings[join(name, "precision")] = part.precision
    return settings


def digest_of(settings: dict[str, str]) -> str:
    return Hasher(repr(sorted(settings.items())).encode()).hexdigest()


def _swapped(value: Any, replacements: dict[int, Any]) -> Any:
    """The same containers, with objects replaced by their `id`, also where they are keys."""
    if isinstance(value, dict):
        return {_swapped(k, replacements): _swapped(v, replacements) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_swapped(item, replacements) for item in value)
    return replacements.get(id(value), value)


def saved_run(trainer: Trainer, path: Any, ranks: Ranks) -> tuple[bool, Trainer | None]:
    """Whether the file exists, and its run unless the trainer has been through that state.

    Only the first rank reads the file, as the others may be on machines that lack it.
    """
    loaded: list[Trainer] = []

    def read() -> tuple[bool, bytes | None]:
        exists = ranks.rank == 0 and regular_file(path) is not None
        if exists and (trainer._is_behind or not trainer._lineage.owns(path)):
            loaded.append(trainer.load(path))
            if ranks.count > 1:
                loaded[0]._write(copy := io.BytesIO())
                return True, copy.getvalue()
        return exists, None

    exists, content = ranks.together("fit with resume=True", read)[0]
    if content is not None and not loaded:
        loaded.append(trainer.load(io.BytesIO(content)))
    return exists, next(iter(loaded), None)


def _mismatch(path: Any, difference: str) -> SettingError:
    return SettingError(
        f"cannot resume from {str(path)!r}, which differs from this script. {difference}. "
        "To change a run, open it with Trainer.load; to start anew, choose another checkpoint"
    )


def check_same_layers(trainer: Trainer, saved: Trainer, path: Any) -> None:
    """Refuse a file whose model, loss or metrics are built in another way than the script's.

    The saved model then gets the metadata that only the script's has.
    """
    mine, theirs = _parts(trainer), _parts(saved)
    pairs = [(part, mine.get(name)) for name, part in theirs.items()]
    held = [_changeable(part) for part, _ in pairs]
    for part, counterpart in pairs:  # so that what training changes is left out of the comparison
        if counterpart is not None and _shape(part) == _shape(counterpart):
            _set_changeable(part, _changeable(counterpart))
    difference = first_difference(_layers(saved), _layers(trainer))
    for (part, _), values in zip(pairs, held):
        _set_changeable(part, values)
    for key in saved.model.metadata.keys() & trainer.model.metadata.keys() & {"classes", "columns"}:
        old, new = (run.model.metadata[key] for run in (saved, trainer))
        if np.asarray(old, object).tolist() != np.asarray(new, object).tolist():
            difference = difference or f"metadata[{key!r}]: {old!r:.100} against {new!r:.100}"
    if difference is not None:
        raise _mismatch(path, f"The file against the script, at {difference}")
    saved.model.metadata = {**trainer.model.metadata, **saved.model.metadata}


def _shape(part: Layer | Parameter) -> Any:
    return part.shape if isinstance(part, Parameter) else None


def _changeable(part: Layer | Parameter) -> Any:
    return (part._data, part.dtype, part._frozen) if isinstance(part, Parameter) else part.precision


def _set_changeable(part: Layer | Parameter, values: Any) -> None:
    if isinstance(part, Parameter):
        part._frozen = values[2]
        part._replace(*values[:2])
    elif part.precision != values:
        part.__dict__["precision"] = values
        scope.Changes.precisions += 1
        scope.Changes.values += 1


def _is_last_stage(trainer: Trainer, saved: Trainer, path: Any, has_steps_left: bool) -> bool:
    """Whether the script has the settings of the file's last stage, and not an earlier one's.

    A call that belongs to an earlier stage is accepted only if the run is past its end.
    """
    mine, theirs = settings_of(trainer), settings_of(saved)
    stages = [Stage(*stage).settings for stage in saved._stages]
    if mine == theirs or digest_of(mine) in stages[-1:]:
        return True
    if digest_of(mine) in stages and not has_steps_left:
        return False
    name = next(name for name in theirs | mine if mine.get(name) != theirs.get(name))
    old, new = (settings.get(name, "not set") for settings in (theirs, mine))
    raise _mismatch(path, f"{name} is {old:.200} in the file, and {new:.200} here")


def _take_over(trainer: Trainer, saved: Trainer, with_settings: bool) -> None:
    """Put the saved run into the user's own trainer, model, loss and optimiser."""
    mine, theirs = _parts(trainer), _parts(saved)
    replacements = {id(part): mine[name] for name, part in theirs.items()}
    record = _swapped(saved.optimizer._record(), replacements)
    optimizer = type(saved.optimizer)._from_record(record)
    for name, part in theirs.items():
        own = mine[name]
        if with_settings:
            _set_changeable(own, _changeable(part))
        elif isinstance(own, Parameter) and isinstance(part, Parameter):
            own._replace(own_copy(part._data, own.dtype), own.dtype)
        if isinstance(own, Layer) and isinstance(part, Layer):
            own.metadata.update(part.metadata)
    if type(optimizer) is type(trainer.optimizer):
        trainer.optimizer._become(optimizer, with_settings)
    elif with_settings:
        trainer.optimizer = optimizer
    for name in trainer._fields.keys() - {*_LAYERS, "optimizer"} if with_settings else ():
        trainer.__dict__[name] = getattr(saved, name)
    trainer._set_state(saved._state())
    trainer._lineage = saved._lineage


def resume(fit: Fit, saved: Trainer) -> bool:
    """Put the saved run into the fit's trainer, and say whether this call has work left."""
    trainer, path, data = fit.trainer, fit.checkpoint, fit.digests[""]
    left = steps_left(saved, fit)
    is_epoch_full = saved._layout is not None and saved._batch >= Layout(*saved._layout).batch_count
    goes_on = (is_epoch_full and left == 0) or (left > 0 and not saved.stopped_early)
    if trainer._step > saved._step:
        raise _mismatch(path, f"It is at step {saved._step}, and this trainer at {trainer._step}")
    is_last = _is_last_stage(trainer, saved, path, goes_on)
    is_earlier_data = data != saved._data and data in [Stage(*s).data for s in saved._stages]
    is_behind = not goes_on and (left < 0 or not is_last or is_earlier_data)
    change = _change_of_data(fit, saved, whole=not is_behind)
    if (
        change is not None
        and not (goes_on and fit.new_epoch)
        and not (is_behind and is_earlier_data)
    ):
        raise _mismatch(path, change + ", which new_epoch=True would allow" * goes_on)
    fit.new_epoch = change is not None  # a restart of the same call goes on in mid-epoch
    _take_over(trainer, saved, with_settings=is_last)
    trainer._is_behind = is_behind
    return goes_on


def _change_of_data(fit: Fit, saved: Trainer, whole: bool) -> str | None:
    """How the call's rows differ from the saved run's, and with `whole` how its batches do."""
    if saved._layout is None:
        return None
    if saved._data not in (None, fit.digests[""]) or saved._layout[0] != fit.layout.size:
        return "The run has trained on other rows, or on these in another order"
    for name, old, new in zip(Layout._fields, saved._layout, fit.layout):
        if whole and old != new:
            return f"{name} is {old} in the file, and {new} here"
    if whole and saved._validation not in (None, fit.digests.get("val_", saved._validation)):
        return "The run was validated on other rows"
    return None
