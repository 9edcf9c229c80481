"""The rules for activations, reductions, merges and losses."""

import math
from collections.abc import Callable
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import larger, smaller
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._mindseye.spec import Rule, Spec, formula, rows, shaped_like


def _activation(spec: Spec) -> Layer:
    layer: Layer = spec.choice("mode", {0: layers.Sigmoid, 1: layers.ReLU})()
    return layer if spec.number("alpha", 1.0) == 1 else spec.graph(lambda s, x: s.scaled(layer(x)))


def _sigmoid(spec: Spec, x: Tensor) -> Tensor:
    y = ops.sigmoid(ops.clip(x, -20.0, 20.0))
    return 2 * y - 1 if spec.flag("balanced", True) else y


def _softmax(spec: Spec) -> Layer:
    algorithms = {"ACCURATE": ops.softmax, "FAST": ops.softmax, "LOG": ops.log_softmax}
    softmax = spec.choice("algorithm", algorithms, "ACCURATE")
    if spec.choice("mode", {"INSTANCE": False, "CHANNEL": True}, "INSTANCE"):
        return spec.graph(lambda s, x: softmax(x, 1))
    return spec.graph(lambda s, x: shaped_like(softmax(rows(x), 1), x))


def _log(spec: Spec, x: Tensor) -> Tensor:
    return ops.log(ops.where(ops.equal(x, 0.0), 1.0, abs(x)))


def _power(spec: Spec, x: Tensor) -> Tensor:
    power = spec.number("power")
    if power == 0:
        return x**power
    valid = ops.logical_and(ops.isfinite(x**power), abs(x) >= 1e-20)
    # The inner `where` keeps NaN out of the gradient.
    return ops.where(valid, ops.where(valid, x, 1.0) ** power, 0.0)


def _bounded(spec: Spec) -> Layer:
    limit = spec.number("maxValue")
    return (
        layers.Identity() if limit == math.inf else spec.graph(lambda s, x: ops.minimum(x, limit))
    )


def _l1_normalization(spec: Spec, x: Tensor) -> Tensor:
    flat = rows(x)
    total = ops.sum(flat, 1, keepdims=True)
    return shaped_like(flat / ops.where(ops.equal(total, 0.0), 1.0, total), x)


def _dropout(spec: Spec) -> Layer:
    """Dropout. Since 2018 MindsEye divides the kept values by the rate, not by one minus it."""
    rate, survey, era = spec.number("value"), spec.reading.survey, spec.reading.dense_order
    is_dated = survey.is_old or survey.is_new
    is_old = survey.is_old if is_dated else era == "old"

    def drop(spec: Spec, x: Tensor) -> Any:
        mask = layers.Dropout(rate)(ops.ones_like(x))
        return x * ops.where(mask > 1, 1.0 if is_old or rate == 0 else 1 / rate, mask)

    graph = spec.graph(drop)
    if rate and not is_dated and era == "auto":
        graph._add_training_difference(
            "MindsEye's dropout did not scale its output before 2018, and the file does not show "
            "its age, which you can give to from_mindseye as dense_order='old' or 'new'",
            "training",
        )
    return graph


def _reduction(reduce: Callable[..., Tensor], shape: tuple[int, ...] = ()) -> Rule:
    return formula(lambda s, x: ops.reshape(reduce(rows(x), 1), (-1, 1, *shape)))


def _gate(combine: Callable[[Any, Any], Tensor], neutral: float) -> Rule:
    """The second input broadcasts. With `bypassOnError`, one that does not fit has no effect."""

    def bypassing(spec: Spec, a: Tensor, b: Tensor) -> Tensor:
        misfit = 0
        for wanted, found in zip(a.shape[1:], b.shape[1:]):
            misfit = larger(misfit, smaller(larger(found - wanted, wanted - found), found - 1))
        misfit = smaller(misfit, 1)
        fitted = ops.pad(b, [(0, misfit * (1 - size)) for size in b.shape[1:]])
        return combine(a, ops.where(ops.equal(misfit, 0), fitted, neutral))

    def rule(spec: Spec) -> Layer:
        if spec.flag("bypassOnError", False):
            return spec.graph(bypassing, images=True)
        return spec.graph(lambda s, a, b: combine(a, b))

    return rule


def _cudnn_product(spec: Spec) -> Layer:
    """Before it became a gate, this class multiplied any number of inputs."""
    return _gate(ops.multiply, 1.0)(spec) if spec.arity in (None, 2) else layers.Multiply(flat=True)


def _product_of_all(spec: Spec) -> Layer:
    product = spec.graph(lambda s, x: ops.prod(x, 1, keepdims=True))
    return Sequential([layers.Concatenate(1, flat=True), product])


def _mean_squared_error(spec: Spec, a: Tensor, b: Tensor) -> Tensor:
    return ops.mean(ops.square(rows(a) - rows(b)), 1, keepdims=True)


def _entropy_loss(spec: Spec, prediction: Tensor, target: Tensor) -> Tensor:
    logarithm = ops.log(ops.clip(rows(prediction), 1e-12, 1.0))
    return -ops.sum(ops.relu(rows(target)) * logarithm, 1, keepdims=True)


RULES: dict[str, Rule] = {
    "cudnn.ActivationLayer": _activation,
    "java.SigmoidActivationLayer": formula(_sigmoid),
    "java.SoftmaxLayer": formula(lambda s, x: shaped_like(ops.softmax(rows(x), 1), x)),
    "java.ImgPixelSoftmaxLayer": lambda s: layers.Softmax(1),
    "cudnn.SoftmaxActivationLayer": _softmax,
    "java.AbsActivationLayer": formula(lambda s, x: abs(x)),
    "java.SqActivationLayer": formula(lambda s, x: ops.square(x)),
    "cudnn.SquareActivationLayer": formula(lambda s, x: s.scaled(ops.square(x))),
    "java.LogActivationLayer": formula(_log),
    "java.EntropyLayer": formula(lambda s, x: -x * _log(s, x)),
    "java.NthPowerActivationLayer": formula(_power),
    "java.SinewaveActivationLayer": formula(
        lambda s, x: ops.sin(x) if s.flag("balanced", True) else (ops.sin(x) + 1) / 2
    ),
    "java.BoundedActivationLayer": _bounded,
    "java.L1NormalizationLayer": formula(_l1_normalization),
    "java.DropoutNoiseLayer": _dropout,
    "java.SumReducerLayer": _reduction(ops.sum),
    "java.AvgReducerLayer": _reduction(ops.mean),
    "cudnn.SumReducerLayer": _reduction(ops.sum, (1, 1)),
    "cudnn.AvgReducerLayer": _reduction(ops.mean, (1, 1)),
    "java.SumInputsLayer": lambda s: layers.Add(flat=True),
    "cudnn.SumInputsLayer": lambda s: layers.Add(flat=True),
    "cudnn.BinarySumLayer": formula(
        lambda s, a, b: layers.Add(flat=True)(
            s.number("leftFactor") * a, s.number("rightFactor") * b
        )
    ),
    "java.ProductInputsLayer": lambda s: layers.Multiply(flat=True),
    "cudnn.NProductLayer": lambda s: layers.Multiply(flat=True),
    "cudnn.ProductLayer": _cudnn_product,
    "cudnn.GateBiasLayer": _gate(ops.add, 0.0),
    "java.ProductLayer": _product_of_all,
    "java.TensorConcatLayer": lambda s: layers.Concatenate(1, flat=True),
    "java.ReshapeLayer": lambda s: layers.Reshape(s.dimensions("outputDims", low=1)[::-1]),
    "java.MeanSqLossLayer": formula(_mean_squared_error),
    "java.EntropyLossLayer": formula(_entropy_loss),
    "java.MonitoringSynapse": lambda s: layers.Identity(),
    "java.AssertDimensionsLayer": lambda s: layers.Identity(),
}
