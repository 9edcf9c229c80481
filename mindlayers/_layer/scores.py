"""Tells whether a model's scores are logits or probabilities, from the ops that make them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, INTEGERS
from mindlayers._ir.program import Program, Step, Value
from mindlayers._module.module import Module
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

# What a model's scores can be. Multi-label logits look like any others, so the metadata has to say.
KINDS = "logits", "multilabel-logits", "probabilities", "log-probabilities"

# Ops whose results are logits, whatever they are given.
_MAKE_LOGITS = {
    *("linear", "matmul", "einsum", "conv", "conv_transpose", "embedding"),
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm"),
}
# Ops that move, pick or average values, so that probabilities stay probabilities.
_KEEP_KIND = {
    *("astype", "copy", "stop_gradient", "reshape", "flatten", "unflatten", "squeeze"),
    *("expand_dims", "transpose", "slice", "take", "split", "flip", "concatenate", "stack"),
    *("mean", "avg_pool", "adaptive_avg_pool", "max", "max_pool", "adaptive_max_pool"),
}
_KEEP_LOGITS = {"add", "subtract", "multiply", "negative", "sum", "logsumexp", "where", "maximum"}
# What these give is no logit, but its average over a picture is, as at the end of SqueezeNet.
_ACTIVATIONS = {"relu", "leaky_relu", "prelu", "elu", "selu", "gelu", "silu", "mish", "hardswish"}
_AVERAGES = {"mean", "avg_pool", "adaptive_avg_pool"}
# While a trace is read, a kind is one of KINDS, "activations", None if it is unknown, or a number.
# That stands for probabilities multiplied by it, as the terms of an ensemble's average are.
_Kind = str | float | None


def scores_among(outputs: Any) -> Any:
    """The output that holds the classes' scores: the only one, or "logits". Otherwise None.

    Of a pair of integer labels and their scores, as scikit-learn's converter writes, it is those.
    """
    if isinstance(outputs, dict) and "logits" in outputs:
        return outputs["logits"]
    given = [leaf for leaf in leaves(outputs) if leaf is not None]
    types = [str(getattr(getattr(y, "spec", y), "dtype", "")) for y in given]
    is_labelled = len(given) == 2 and types[0] in INTEGERS and types[1] in FLOATS
    return given[-1] if len(given) == 1 or is_labelled else None


def kind_of_scores(model: Module, trace: Callable[[], Program | None]) -> str | None:
    """What the model's scores are, by its metadata or else by its trace. None if neither tells."""
    if (recorded := model._metadata.get("scores")) in KINDS:
        return str(recorded)
    traced = trace()
    return None if traced is None else _kind_in_trace(traced, model)


def _kind_in_trace(traced: Program, model: Module) -> str | None:
    """What the ops that lead to the model's scores make them.

    A part of the model may record the kind of its own scores. That goes for what its weights make.
    """
    recorded: dict[int, _Kind] = {}  # by the id of a weight, or of a value made of weights alone
    for part in reversed(layers_in(model)):
        if (scores := part.metadata.get("scores")) in KINDS:
            own = 1.0 if scores == "probabilities" else scores
            recorded.update((id(weight), own) for weight in part.parameters())
    kinds: dict[int, _Kind] = dict.fromkeys(range(len(traced.inputs)), "logits")
    shares: list[Value] = []  # the results of softmax
    for step in traced.steps:
        assert isinstance(step.target, Op)
        operands = [v for v in leaves(step.args) if type(v) is Value]
        kind = _kind_after(step.target.name, step, [kinds[v.index] for v in operands])
        if kind == "logits" and len(operands) == 1 and operands[0] in shares:
            kind = None  # a matrix may add the probabilities of classes up in groups
        if owned := [recorded[id(v)] for v in leaves(step.args) if id(v) in recorded]:
            if all(id(v) in recorded for v in operands):
                recorded.update((id(v), owned[0]) for v in leaves(step.results))
            if kind == "logits":
                kind = owned[0]
        if step.target.name == "softmax":
            shares.append(step.results)
        kinds.update((v.index, kind) for v in leaves(step.results) if type(v) is Value)
    output = scores_among(traced.outputs)
    kind = kinds[output.index] if type(output) is Value else None
    if isinstance(kind, float):
        return "probabilities" if math.isclose(kind, 1, rel_tol=1e-5) else None
    return kind if kind in KINDS else None


def _kind_after(name: str, step: Step, given: list[_Kind]) -> _Kind:
    """The kind of a step's result. `given` has the kinds of its operands that are not constant."""
    same = given[0] if len(set(given)) == 1 else None
    weights = [kind for kind in given if isinstance(kind, float)]
    if name in ("softmax", "log_softmax") and step.kwargs["axis"] not in (1, -1):
        return None  # these are shares of something other than the classes
    if name in ("softmax", "sigmoid", "hardsigmoid"):
        return 1.0
    if name == "log_softmax" or (name == "log" and same == 1.0):
        return "log-probabilities"
    if name == "exp" and same == "log-probabilities":
        return 1.0
    if name in _MAKE_LOGITS or not given:
        return "logits"
    if name == "mean" and same == "log-probabilities":
        return "logits"  # an average of logarithms has to be normalised again
    if name in _ACTIVATIONS and same in ("logits", "multilabel-logits"):
        return "activations" if same == "logits" else None
    if name in _AVERAGES and same == "activations":
        return "logits"
    if name in _KEEP_KIND:
        return same
    if name == "add" and len(weights) == 2:
        return sum(weights)
    first, second = [*map(_scalar, step.args), None][:2]
    if name == "subtract" and first == 1 and same == 1.0:
        return 1.0
    if name == "multiply" and weights and (factor := first or second):
        return weights[0] * factor
    if name == "divide" and second and weights:
        return weights[0] / second
    by_constant = name == "divide" and type(step.args[1]) is not Value
    keeps = same in ("logits", "multilabel-logits") and (name in _KEEP_LOGITS or by_constant)
    return same if keeps else None


def _scalar(operand: Any) -> float | None:
    if isinstance(operand, Tensor) and operand.size == 1:
        operand = operand.numpy().item()
    return float(operand) if isinstance(operand, int | float) else None


def probabilities(scores: NDArray[Any], kind: str) -> NDArray[Any]:
    """The probabilities that `(samples, classes)` scores of this kind stand for."""
    with np.errstate(all="ignore"):
        if kind == "probabilities":
            return scores
        if kind == "log-probabilities":
            return np.exp(scores)  # type: ignore[no-any-return]
        if kind == "multilabel-logits" or scores.shape[1] == 1:
            return 1 / (1 + np.exp(-scores))  # type: ignore[no-any-return]
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        return shares / shares.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]
