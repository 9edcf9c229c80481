"""Puts a saved run into the user's own trainer, model, loss and optimiser."""

from __future__ import annotations

from typing import Any

import numpy as np

from mindlayers._context import scope
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import own_copy
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import drawn, withheld
from mindlayers._module.compare import array_difference, first_difference
from mindlayers.training._run import Run
from mindlayers.training._settings import LAYERS, parts_of, weights_of
from mindlayers.training._setup import Setup


def difference_of_layers(setup: Setup, saved: Setup) -> str | None:
    """How the saved model, loss or metrics are built in another way than the script's."""
    mine = parts_of(setup)
    pairs = [(part, mine.get(name)) for name, part in parts_of(saved).items()]
    held = [_changeable(part) for part, _ in pairs]
    for part, counterpart in pairs:  # so that what training changes is left out of the comparison
        if counterpart is not None and _shape(part) == _shape(counterpart):
            _set_changeable(part, _changeable(counterpart))
    old, new = ({name: getattr(run, name) for name in LAYERS} for run in (saved, setup))
    with withheld.ignored():
        difference = first_difference(old, new)
    for (part, _), values in zip(pairs, held):
        _set_changeable(part, values)
    for key in saved.model.metadata.keys() & setup.model.metadata.keys() & {"classes", "columns"}:
        was, now = (run.model.metadata[key] for run in (saved, setup))
        if np.asarray(was, object).tolist() != np.asarray(now, object).tolist():
            difference = difference or f"metadata[{key!r}]: {was!r:.100} against {now!r:.100}"
    return difference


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


def _swapped(value: Any, replacements: dict[int, Any]) -> Any:
    """The same containers, with objects replaced by their `id`, also where they are keys."""
    if isinstance(value, dict):
        return {_swapped(k, replacements): _swapped(v, replacements) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_swapped(item, replacements) for item in value)
    return replacements.get(id(value), value)


def lend_weights(setup: Setup, saved: Setup) -> list[Parameter]:
    """Copy the saved weights in, and give those that this has changed.

    A script that prunes between two calls then finds the weights that it has pruned before.
    """
    changed = []
    for own, theirs in zip(weights_of(setup).values(), weights_of(saved).values()):
        if array_difference(own, theirs):
            is_alike = theirs.storage == own.storage
            values = theirs._data.copy() if is_alike else own_copy(theirs._data, own.dtype)
            own._replace(values, own.dtype)
            changed.append(own)
    return changed


def take_over(run: Run, saved_run: Run) -> None:
    """Give the trainer the saved run's whole state and settings. `saved_run` is then used up."""
    setup, saved = run.setup, saved_run.setup
    if saved.average is None and setup.average is not None:
        raise SettingError(
            "cannot resume with an average of the weights, as the checkpoint's run kept none. To "
            "begin one now, open the run with Trainer.load and set trainer.average"
        )
    mine, theirs = parts_of(setup), parts_of(saved)
    replacements = {id(part): mine[name] for name, part in theirs.items()}
    record = _swapped(saved.optimizer._record(), replacements)
    optimizer = type(saved.optimizer)._from_record(record)
    for name, part in theirs.items():
        _set_changeable(own := mine[name], _changeable(part))
        if isinstance(own, Layer) and isinstance(part, Layer):
            own.metadata.update(part.metadata)
    if type(optimizer) is type(setup.optimizer):
        setup.optimizer._become(optimizer)
    else:
        setup.optimizer = optimizer
    if setup.average is not None and saved.average is not None:
        setup.average._become(saved.average)
        saved.average = setup.average  # the object that the user holds stays in use
    for name in setup._fields.keys() - {*LAYERS, "optimizer"}:
        setup.__dict__[name] = getattr(saved, name)
    for layer in setup.model, setup.loss:
        drawn.note_unseeded(layer, ())
    run.restore_state(saved_run.saved_state())
    run.state.lineage.headers |= saved_run.state.lineage.headers
