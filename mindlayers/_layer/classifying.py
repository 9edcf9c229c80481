"""Turns a model's scores into the names of classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, MindLayersError, SettingError
from mindlayers._ir.dims import known
from mindlayers._ir.program import Program
from mindlayers._layer import probing
from mindlayers._layer.labels import Meaning, meaning_of, plain_names
from mindlayers._layer.probing import Call
from mindlayers._layer.scores import kind_of_scores, probabilities, scores_among
from mindlayers._module.calling import as_inputs
from mindlayers._module.masks import LENGTHS, MASK, PADDING
from mindlayers._module.module import Module
from mindlayers._module.raw_routes import raw_reader
from mindlayers._module.tracing import trace_once
from mindlayers._module.unmasked import inputs_by_name
from mindlayers._module.walk import layers_in
from mindlayers._tree import map_leaves


def classify(model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NDArray[Any]:
    """Predict, and give the name of each sample's likeliest class."""
    outputs = model.predict(*args, **kwargs)
    try:
        names = _class_names(model, outputs, lambda: probing.call_like(model, args, kwargs))
        if names.ndim != 2:
            return names
        return _without_padding(names, model, Call(*as_inputs(model, args, kwargs)))
    except MindLayersError as error:
        error._passed_through(model)
        raise


def _class_names(model: Module, outputs: Any, call: Callable[[], Call]) -> NDArray[Any]:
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
            "the model scores each label separately, so a sample may have several labels or none. "
            "Compare what predict gives with a threshold. If a sample has just one class, set "
            'metadata["scores"] to "logits" or "probabilities"'
        )
    best = scores.max(axis=-1, keepdims=True)
    is_tied_at_infinity = np.isinf(best) & ((scores == best).sum(-1, keepdims=True) > 1)
    _refuse_any(np.isnan(best) | is_tied_at_infinity, scores, "finite scores")
    return np.asarray(names[scores.argmax(axis=-1)])


def _without_padding(names: NDArray[Any], model: Module, call: Call) -> NDArray[Any]:
    """If there is a name for each step, put "" in the padding, or None among other labels."""
    is_padding = _padding_of(model, call, names.shape[1])
    if is_padding is None or is_padding.shape != names.shape or not is_padding.any():
        return names
    if "scores each step" not in model._cache:
        model._cache["scores each step"] = _scores_each_step(model, call, names.shape)
    if not model._cache["scores each step"]:
        return names
    blank: Any = "" if names.dtype.kind == "U" else None
    return np.where(is_padding, blank, names)


def _padding_of(model: Module, call: Call, steps: int) -> NDArray[Any] | None:
    """Which steps of a call's sequences are padding, if the call says so."""
    named = inputs_by_name(model, *call).items()
    given = {name: x.numpy() for name, x in named if isinstance(x, Tensor)}
    if "decoder_input_ids" in given:  # The scores are for the decoder's steps.
        given = {name.removeprefix("decoder_"): x for name, x in given.items() if name != MASK}
    if MASK in given or PADDING in given:
        return np.asarray(given[MASK] == 0 if MASK in given else given[PADDING] != 0)
    if LENGTHS in given:
        return np.asarray(np.arange(steps) >= given[LENGTHS][..., None])
    reader = raw_reader(model)
    is_text = reader is not None and reader._raw_kind == "text"
    return np.asarray(call.tensors[0].numpy() < 0) if is_text else None


def _scores_each_step(model: Module, call: Call, sizes: tuple[int, ...]) -> bool:
    """Whether the scores have as many steps as the input by more than chance."""

    def with_free_steps(x: Any) -> Any:
        if not isinstance(x, Tensor) or x.shape[:2] != sizes:
            return x
        return Input((sizes[0], "steps", *x.shape[2:]), x.dtype)

    free = Call(*map_leaves(with_free_steps, tuple(call)))
    shape = getattr(scores_among(probing.outputs_or_none(model, free)), "_shape", None)
    return shape is None or not known(*shape)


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
            'the model has no class names: set metadata["classes"], or train it on text labels'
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
