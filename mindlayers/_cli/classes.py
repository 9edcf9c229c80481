"""The likeliest classes of each sample, with probabilities where the model's ops give them."""

import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli._output import say, say_table
from mindlayers._cli.spool import blocks
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.program import Program, Step, Value
from mindlayers._layer.layer import Layer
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


def kind_of_scores(traced: Program, model: Layer) -> str | None:
    """What the ops that lead to the model's one output make it, or None if they do not show it.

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
    outputs = [kinds[v.index] for v in leaves(traced.outputs) if type(v) is Value]
    kind = outputs[0] if outputs else None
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


def _probabilities(scores: NDArray[Any], kind: str) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if kind == "probabilities":
            return scores
        if kind == "log-probabilities":
            return np.exp(scores)  # type: ignore[no-any-return]
        if kind == "multilabel-logits" or scores.shape[1] == 1:
            return 1 / (1 + np.exp(-scores))  # type: ignore[no-any-return]
        shares = np.exp(scores - scores.max(axis=1, keepdims=True))
        return shares / shares.sum(axis=1, keepdims=True)  # type: ignore[no-any-return]


class Ranking:
    """The classes of each sample in order. Scores of an unknown kind are shown as they are."""

    def __init__(
        self, scores: Any, kind: str | None, classes: Any, samples: Sequence[str] | None
    ) -> None:
        self._scores, self._kind, self._samples = scores, kind, samples
        listed = list(map(str, classes)) if isinstance(classes, list | tuple) else []
        # One score is that of class 1 against class 0, unless the model names only one class.
        self._width = math.prod(scores.shape[1:])
        self._binary = self._width == 1 and len(listed) != 1
        count = self._width + self._binary
        self._names: Sequence[str | None] = listed if len(listed) == count else [None] * count
        if self._binary and kind is None:
            raise SettingError("--top: the model's one score could mean anything; say --scores")
        for start, shown, _ in self._blocks():
            wrong = ~np.isfinite(shown) if kind is None else ~((shown >= 0) & (shown <= 1 + 1e-3))
            if wrong.any():
                row = int(wrong.any(axis=1).argmax())
                found = scores[start + row : start + row + 1][0].tolist()
                raise InputError(
                    f"{self._sample(start + row)}: expected {kind or 'finite scores'} from the "
                    f"model, found {found!r:.100}, so no class is the likeliest"
                )

    def _blocks(self) -> Iterator[tuple[int, NDArray[Any], NDArray[Any]]]:
        """The first row of each block, the values to show, and those to sort by."""
        start = 0
        for block in blocks(self._scores):
            scores = block.astype(np.float64).reshape(-1, self._width)
            shown = scores if self._kind is None else _probabilities(scores, self._kind)
            if self._binary:
                scores = shown = np.hstack([1 - shown, shown])
            yield start, shown, scores
            start += len(block)

    def _sample(self, row: int) -> str:
        return self._samples[row] if self._samples else f"sample {row + 1}"

    def _best(self, top: int) -> Iterator[tuple[str, list[tuple[int, str | None, float]]]]:
        for start, shown, scores in self._blocks():
            order = np.argsort(-scores, axis=1, kind="stable")[:, :top].tolist()
            for row, best in enumerate(order):
                found = [(c, self._names[c], float(shown[row, c])) for c in best]
                yield self._sample(start + row), found

    def show(self, top: int) -> None:
        style = "{:.1%}" if self._kind else "score {:.4g}"
        for sample, best in self._best(top):
            say(sample)
            say_table([("", style.format(p), f"class {c}", name or "") for c, name, p in best], [1])

    def show_json(self, top: int) -> None:
        key, separator = "probability" if self._kind else "score", "\n"
        print("[", end="")
        for sample, best in self._best(top):
            found = [{"class": c, "name": name, key: p} for c, name, p in best]
            entry = json.dumps({"input": sample, "top": found}, indent=2)
            print(separator + textwrap.indent(entry, "  "), end="")
            separator = ",\n"
        print("\n]")
