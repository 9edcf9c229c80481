"""Turns a loss into one number, in which each row counts by its weight, as it does in Keras.

The weighted losses are divided by what the plain ones are divided by, and not by the sum of the
weights. So the parts of a batch, on several ranks or in several steps, combine as they always do.
"""

from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import FLOATS, HALVES
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers._module.registry import is_built_in
from mindlayers._tree import leaves, map_leaves
from mindlayers.layers._losses import _ClassLoss, _Loss


def is_own(layer: Layer) -> bool:
    """Whether a layer is the user's, and so not known to be a mean over rows."""
    return not (isinstance(layer, _Loss) and is_built_in(type(layer)))


def sums(layer: Layer) -> bool:
    return getattr(layer, "reduction", None) == "sum"


def called(layer: Layer, outputs: Any, targets: Any) -> Tensor:
    """What a loss gives: one float or, if it is a user's, perhaps some for each row."""
    if layer._is_custom:  # its epsilons and limits may be too fine for 16 bits
        outputs = map_leaves(_at_least_float32, outputs)
    value = layer(outputs, targets)
    if not isinstance(value, Tensor):
        found = f"a plain {type(value).__name__}, which has no gradient: compute it with ops"
    elif value.dtype in FLOATS and (
        value.size == 1 or (is_own(layer) and has_rows(value, (outputs, targets)))
    ):
        return value
    else:
        found = f"{value.dtype} of shape {value.shape}"
    each = ", or one for each row" * is_own(layer)
    raise InputError(f"expected {layer._describe()} to give one float{each}, found {found}")


def has_rows(value: Tensor, given: Any) -> bool:
    """Whether a loss's result has the first axis of something that the loss was given."""
    firsts = [getattr(leaf, "shape", ())[:1] for leaf in leaves(given)]
    return bool(value.shape) and value.shape[:1] in firsts


def one_number(layer: Layer, outputs: Any, targets: Any, weights: Any = None) -> Tensor:
    """The loss of a batch. `weights` has a number for each row, or for each label."""
    if weights is None:
        value = called(layer, outputs, targets)
        return value if value.size == 1 else value.sum() if sums(layer) else value.mean()
    if is_own(layer):
        losses = called(layer, outputs, targets)
    else:
        losses = _unreduced(layer)(_at_least_float32(outputs), targets)
    weights = as_tensor(weights)
    if losses.shape and weights.shape == (*losses.shape, 1):
        weights = weights.reshape(losses.shape)
    if losses.shape[: weights.ndim] != weights.shape:
        raise _cannot_weigh(layer, losses, weights)
    if losses.ndim > weights.ndim:
        weights = weights.reshape((*weights.shape, *[1] * (losses.ndim - weights.ndim)))
    total: Tensor = (losses * weights).sum()
    return total if sums(layer) else total / _divisor(layer, outputs, targets, losses)


def _cannot_weigh(layer: Layer, losses: Tensor, weights: Tensor) -> InputError:
    if losses.size != 1 and weights.ndim > 1:
        return InputError(
            f"weights of shape {weights.shape} do not fit the losses of shape {losses.shape} that "
            f"{layer._describe()} gives. Give one weight for each row"
        )
    return InputError(
        f"sample_weight and class_weight need a loss for each row, but {layer._describe()} gives "
        "one number for the whole batch. Leave out its last .mean() or .sum(), and pass "
        'reduction="none" to any loss of ops that it calls, as in lambda outputs, targets: '
        'ops.cross_entropy(outputs, targets, reduction="none"). The trainer then weights the rows '
        "and takes the mean"
    )


def _unreduced(layer: Layer) -> Layer:
    if "unreduced" not in layer._cache:
        layer._cache["unreduced"] = layer.replace(reduction="none")
    twin: Layer = layer._cache["unreduced"]
    return twin


def _divisor(layer: Layer, outputs: Any, targets: Any, losses: Tensor) -> Tensor | int:
    """What the loss divides its sum by when there are no weights."""
    if is_own(layer):
        return max(1, losses.size)
    if isinstance(layer, _ClassLoss):
        labels = as_tensor(targets)
        if labels.dtype not in FLOATS and labels.ndim < outputs.ndim:
            if layer.weight is None:
                counted = ops.not_equal(labels.astype("int64"), layer.ignore_index)
                return ops.maximum(counted.sum(), 1).astype(losses.dtype)
            # Each label then adds its class's weight, unless it is ignored.
            minus_ones = ops.full(outputs.shape, -1.0, losses.dtype)
            mass = ops.nll_loss(
                minus_ones, labels, layer._weights("weight"), layer.ignore_index, "sum"
            )
            return ops.where(ops.equal(mass, 0), 1.0, mass)
    return max(1, len(losses) if getattr(layer, "reduction", None) == "batchmean" else losses.size)


def _at_least_float32(output: Any) -> Any:
    return output.astype("float32") if getattr(output, "dtype", None) in HALVES else output
