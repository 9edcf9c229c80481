"""Finds out whether a model gives logits or probabilities, and which of them a loss takes.

The evidence is the ops that make and read the outputs, and the outputs' values on a few rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mindlayers._core.op import OPS, Op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, HALVES, Array
from mindlayers._errors import SettingError
from mindlayers._ir.program import Program, Step, Value
from mindlayers._layer.layer import Layer
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._module.tracing import trace
from mindlayers._tree import leaves

PROBABILITIES = {"softmax", "sigmoid", "hardsigmoid"}
OVER_CLASSES = {"cross_entropy", "soft_cross_entropy", "softmax", "log_softmax"}
OVER_SINGLE_LOGITS = {"binary_cross_entropy_with_logits", "sigmoid"}
# These leave probabilities probabilities, as do the ops that only move values.
_KEEPING = {"astype", "clip", "dropout", "mean", "max", "avg_pool", "adaptive_avg_pool", "resize"}


class Use(NamedTuple):
    """An op of a loss or a metric that reads one of the model's output tensors."""

    output: int
    op: str
    settings: dict[str, Any]
    is_last: bool  # whether its result is the whole loss


def traced(layer: Layer, *args: Any, training: bool = False, **kwargs: Any) -> Program | None:
    """The layer's ops, or None if its `forward` needs real values."""
    try:
        with side_effects_undone(layer):
            return trace(layer, args, kwargs, training=training)
    except Exception:  # a user's code may raise anything when it is given symbolic tensors
        return None


def traced_on(model: Layer, inputs: Any, training: bool) -> Program | None:
    """`traced`, for one input, a tuple of them, or a dict of them."""
    if isinstance(inputs, dict):
        return traced(model, training=training, **inputs)
    return traced(model, *(inputs if isinstance(inputs, tuple) else [inputs]), training=training)


def tensors_among(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def final_activations(model: Layer, inputs: Any, outputs: Any, training: bool) -> list[str | None]:
    """For each output tensor, the op that makes it probabilities or their logarithms, if any."""
    tensors = tensors_among(outputs)
    values = [tensor._host_view() if tensor.dtype in FLOATS else None for tensor in tensors]
    makers: list[set[Any]] = [set() for _ in tensors]
    has_one_sign = any(v is not None and ((v >= 0).all() or (v <= 0).all()) for v in values)
    if has_one_sign and (found := traced_on(model, inputs, training)) is not None:
        ends = (o for o in leaves(found.outputs) if isinstance(o, Value | Tensor))
        steps = _steps_by_result(found)
        makers = [_sources(steps, end) for end in ends]
    return [
        "softmax"
        if v is not None and _sums_to_one(v, 0.01 if tensor.dtype in HALVES else 1e-5)
        else min(ops)
        if ops and (ops <= PROBABILITIES or ops == {"log_softmax"})
        else None
        for tensor, v, ops in zip(tensors, values, makers)
    ]


def _sums_to_one(values: Array, tolerance: float) -> bool:
    """Whether the values look like a softmax that is written out with `exp`."""
    if values.ndim < 2 or not values.size or not 0 < values.min() < values.max() < 1:
        return False
    return any(abs(values.sum(axis, "float64") - 1).max() < tolerance for axis in (1, -1))


def uses_of_outputs(layer: Layer, outputs: Any, targets: Any) -> list[Use]:
    """The ops by which a loss or a metric first reads the outputs."""
    found = traced(layer, outputs, targets)
    if found is None:
        return []
    steps, count = _steps_by_result(found), len(tensors_among(outputs))
    return [
        Use(source, step.target.name, step.kwargs, step.results == found.outputs)
        for step in found.steps
        if isinstance(step.target, Op) and step.args
        for source in _sources(steps, step.args[0])
        if isinstance(source, int) and source < count
    ]


def _steps_by_result(found: Program) -> dict[Value, Step]:
    return {value: step for step in found.steps for value in leaves(step.results)}


def _sources(steps: dict[Value, Step], value: Any) -> set[Any]:
    """Where a value's numbers come from: ops by name, inputs by position, None for a constant."""
    sources: set[Any] = set()
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, Value):
            sources.add(None)
        elif value not in steps:
            sources.add(value.index)
        elif value not in seen:
            seen.add(value)
            op, args, *_ = steps[value]
            assert isinstance(op, Op)
            if op.name not in _KEEPING and (op.style != "movement" or "full" in op.name):
                sources.add("sigmoid" if _is_sigmoid(steps, value) else op.name)
            elif op.name in ("concatenate", "stack", "where"):
                pending += [arg for arg in args[op.name == "where" :] if isinstance(arg, Value)]
            else:
                pending.append(args[0])
    return sources


def _is_sigmoid(steps: dict[Value, Step], value: Value) -> bool:
    """Whether a value is `1 / (1 + exp(...))`, written out."""

    def beside_one(value: Any, name: str) -> Any:
        step = steps.get(value) if isinstance(value, Value) else None
        if step is None or getattr(step.target, "name", None) != name:
            return None
        first, second = step.args if name == "divide" else sorted(step.args, key=_is_one)[::-1]
        return second if _is_one(first) else None

    power = beside_one(beside_one(value, "divide"), "add")
    return isinstance(power, Value) and power in steps and steps[power].target is OPS["exp"]


def _is_one(operand: Any) -> bool:
    return isinstance(operand, int | float) and operand == 1


def check_uses(layer: Layer, uses: list[Use], outputs: Any, activations: list[str | None]) -> None:
    """Refuse a loss or a metric that takes the outputs for something that they are not."""
    for fault in _faults(uses, tensors_among(outputs), activations):
        raise SettingError(f"{layer._describe()} {fault}")


def _faults(uses: list[Use], outputs: list[Tensor], activations: list[str | None]) -> Iterator[str]:
    for use in uses:
        output, activation = outputs[use.output], activations[use.output]
        is_single = use.op in OVER_SINGLE_LOGITS
        if activation in PROBABILITIES and (is_single or use.op in OVER_CLASSES):
            other = "use BCELoss" if is_single else "put ops.log after it"
            yield (
                f"takes logits, but the model ends in {activation} and gives probabilities. Leave "
                f"that last step out, as in trainer.model = trainer.model[:-1], or {other}"
            )
        if activation == "log_softmax" and is_single:
            yield "takes logits, but the model ends in log_softmax. Leave that last step out"
        if use.is_last and use.op in ("nll_loss", "kl_div") and _exceeds_certainty(output):
            found = "probabilities" if activation in PROBABILITIES else "other values"
            remedy = "ops.log" if activation in PROBABILITIES else "LogSoftmax"
            yield f"takes log-probabilities, but the model gives {found}. End it with {remedy}"
        is_cross_entropy = use.op in ("cross_entropy", "soft_cross_entropy")
        if use.is_last and is_cross_entropy and output.shape[1:] in ((), (1,)):
            yield (
                "takes a logit for each of two or more classes, but the model gives one value "
                "for each row. Use BCEWithLogitsLoss"
            )


def _exceeds_certainty(output: Tensor) -> bool:
    """Whether the exponentials add up to more than 1 along every axis that could hold classes."""
    with np.errstate(all="ignore"):
        chances = np.exp(output._host_view().astype(np.float64))
    axes: list[Any] = [axis for axis in range(1, chances.ndim) if chances.shape[axis] > 1]
    return all((chances.sum(axis) > 1.05).any() for axis in axes or [()])
