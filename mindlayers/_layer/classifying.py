"""Turns a model's scores into the names of classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import InputError, MindLayersError, SettingError
from mindlayers._ir.program import Program
from mindlayers._layer import probing
from mindlayers._layer.labels import Meaning, meaning_of, plain_names
from mindlayers._layer.probing import Call
from mindlayers._layer.scores import kind_of_scores, probabilities, scores_among
from mindlayers._module.module import Module
from mindlayers._module.tracing import trace_once
from mindlayers._module.walk import layers_in


def classify(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NDArray[Any]:
    """Predict, and give the name of each sample's likeliest class."""
    outputs = model.predict(*args, **kwargs)
    try:
        return class_names(model, outputs, lambda: probing.call_like(model, args, kwargs))
    except MindLayersError as error:
        error._passed_through(model)
        raise


def class_names(model: Module, outputs: Any, call: Callable[[], Call]) -> NDArray[Any]:
    """The likeliest class names for these outputs. `call` gives a call like the one that ran."""
    scores = scores_among(outputs)
    if not isinstance(scores, np.ndarray) or scores.dtype.kind != "f":
        found = getattr(scores, "dtype", list(outputs) if isinstance(outputs, dict) else "several")
        raise SettingError(
            f'expected one output of scores, or a dict that holds "logits", found {found}: '
            "use predict, or choose the output with up_to"
        )
    meaning, kind = _study(model, scores.ndim, call)
    names = _checked_names(meaning.classes)
    axis = _class_axis(scores.shape, len(names), meaning)
    scores = scores[..., None] if axis is None else np.moveaxis(scores, axis, -1)
    if scores.shape[-1] == 1:
        return np.asarray(names[_second_is_likelier(scores, kind).astype(np.intp)])
    if meaning.is_multilabel:
        raise SettingError(
            "it scores each label by itself, so a sample may have several or none: compare what "
            "predict gives with a threshold. If a sample has just one class, set "
            'metadata["scores"] to "logits" or "probabilities"'
        )
    best = scores.max(axis=-1, keepdims=True)
    is_tied_at_infinity = np.isinf(best) & ((scores == best).sum(-1, keepdims=True) > 1)
    _refuse_any(np.isnan(best) | is_tied_at_infinity, scores, "finite scores")
    return np.asarray(names[scores.argmax(axis=-1)])


def _study(model: Module, rank: int, call: Callable[[], Call]) -> tuple[Meaning, str | None]:
    """The meaning and the kind of the scores. They are kept until some metadata changes."""
    recorded = [
        (plain_names(part._metadata.get("classes")), part._metadata.get("scores"))
        for part in layers_in(model)
    ]
    key = f"meaning of scores {rank}"
    if key not in model._cache or model._cache[key][0] != recorded:
        symbolic = call()
        kind = kind_of_scores(model, lambda: _trace(model, symbolic))
        model._cache[key] = recorded, meaning_of(model, symbolic), kind
    _, meaning, kind = model._cache[key]
    return meaning, kind


def _trace(model: Module, call: Call) -> Program | None:
    try:
        with probing.trying(model):
            return trace_once(model, call.args, call.kwargs)
    except Exception:  # A user's code may raise anything for placeholders.
        return None


def _checked_names(classes: Any) -> NDArray[Any]:
    if classes is None:
        raise SettingError(
            'its outputs have no class names: set metadata["classes"], or train it on text labels'
        )
    is_flat = isinstance(classes, list) and all(np.ndim(name) == 0 for name in classes)
    if not is_flat or len(classes) < 2:
        raise SettingError(
            f'expected a list of two or more names as metadata["classes"], found {classes!r:.60}'
        )
    # NumPy would turn every name into text if one of them is.
    return np.array(classes, object if len({isinstance(n, str) for n in classes}) > 1 else None)


def _class_axis(shape: tuple[int, ...], count: int, meaning: Meaning) -> int | None:
    """The axis that holds the classes, or None if each value is the one score of two classes."""
    if meaning.axis is not None and shape:
        axes = [meaning.axis]
    elif count == 2 and (meaning.is_one_score or len(shape) < 2):
        return None
    else:
        axes = [1, -1] if len(shape) > 2 else [-1] * (len(shape) > 0)
    fitting = [axis for axis in axes if shape[axis] == count or (shape[axis], count) == (1, 2)]
    if not fitting:
        raise SettingError(
            f'metadata["classes"] has {count} names, which do not fit scores of shape {shape}'
        )
    if len(fitting) > 1:
        raise SettingError(
            f"in scores of shape {shape}, the classes could be on the second axis or the last: "
            "end the model with a Softmax over the right one"
        )
    return fitting[0]


def _second_is_likelier(scores: NDArray[Any], kind: str | None) -> NDArray[Any]:
    if kind is None:
        raise SettingError(
            "the model gives one score for each sample, and does not say whether it is a logit "
            'or a probability. Set metadata["scores"] to "logits" or "probabilities"'
        )
    shares = probabilities(scores.reshape(-1, 1).astype(np.float64), kind).reshape(scores.shape)
    _refuse_any(~((shares >= 0) & (shares <= 1 + 1e-3)), scores, kind)
    return np.asarray(scores[..., 0] > 0 if kind.endswith("logits") else shares[..., 0] > 0.5)


def _refuse_any(wrong: NDArray[Any], scores: NDArray[Any], wanted: str) -> None:
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0][:-1].tolist())
        raise InputError(
            f"expected {wanted} for the sample at index {place[0] if place else 0}, found "
            f"{scores[place].tolist()!r:.100}, so no class is the likeliest"
        )
