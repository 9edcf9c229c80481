"""Layers that turn `(batch, steps, features)` into `(batch, features)`, and leave padding out."""

import math
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._ir.dims import differ, shapes_differ
from mindlayers._layer.layer import Layer
from mindlayers._module.call_checks import not_an_array

__all__ = ["LastStep", "MaskedMax", "MaskedMean"]


def _steps(x: Any) -> Tensor:
    """The sequences in a layer's outputs, such as a recurrent layer's or a text encoder's."""
    if isinstance(x, dict):
        x = x.get("last_hidden_state", x)
    elif _hidden_state(x) is not None:
        x = x[0]
    if not isinstance(x, Tensor):
        raise not_an_array("x", x)
    if x.ndim != 3:
        raise InputError(f"expected an input of shape (batch, steps, features), found {x.shape}")
    return x


def _hidden_state(x: Any) -> Tensor | None:
    """The last hidden state, if `x` is what a recurrent layer gives."""
    if not isinstance(x, tuple) or len(x) != 2 or not isinstance(x[0], Tensor):
        return None
    hidden = x[1][0] if isinstance(x[1], tuple) else x[1]
    is_state = isinstance(hidden, Tensor) and hidden.ndim == x[0].ndim == 3
    return hidden if is_state and not differ(hidden.shape[1], x[0].shape[0]) else None


def _is_real(x: Tensor, mask: Tensor) -> Tensor:
    """Booleans of shape `(batch, steps, 1)`."""
    if shapes_differ(mask.shape, x.shape[:2]):
        raise InputError(f"expected an attention_mask of shape {x.shape[:2]}, found {mask.shape}")
    return ops.expand_dims(ops.not_equal(mask, 0), 2)


class LastStep(Layer, type="LastStep"):
    """The last step of each sequence before its padding, or zeros for an empty sequence.

    `attention_mask` is 1 at real steps and 0 in the padding, and a `Sequential` passes it on for
    you. If the input is a recurrent layer's `(outputs, state)`, the result is the top layer's last
    hidden state. For a bidirectional layer, the last states of both directions are joined.

    >>> LastStep().predict([[[1.0], [2.0], [3.0]], [[4.0]]])
    array([[3.],
           [4.]])
    """

    def forward(self, x: Any, attention_mask: Tensor | None = None) -> Tensor:
        steps = _steps(x)
        if (hidden := _hidden_state(x)) is not None:
            if differ(hidden.shape[2], steps.shape[2]):
                return ops.concatenate([hidden[-2], hidden[-1]], axis=1)
            return hidden[-1]
        if attention_mask is None:
            return steps[:, -1]
        is_real = _is_real(steps, attention_mask)
        so_far = ops.cumsum(is_real.astype("int64"), axis=1)
        is_last = ops.logical_and(is_real, ops.equal(so_far, so_far[:, -1:]))
        return ops.where(is_last, steps, 0).sum(axis=1)


class MaskedMean(Layer, type="MaskedMean"):
    """The mean of each sequence's real steps, or zeros for an empty one. See `LastStep`.

    >>> MaskedMean().predict([[[1.0], [2.0], [6.0]], [[4.0]]])
    array([[3.],
           [4.]])
    """

    def forward(self, x: Any, attention_mask: Tensor | None = None) -> Tensor:
        steps = _steps(x)
        if attention_mask is None:
            return steps.mean(axis=1)
        is_real = _is_real(steps, attention_mask)
        count = ops.maximum(is_real.astype("int64").sum(axis=1, keepdims=True), 1)
        # Dividing first keeps a long sum within the range of 16 bits.
        return (ops.where(is_real, steps, 0) / count).sum(axis=1)


class MaskedMax(Layer, type="MaskedMax"):
    """Each feature's maximum over the real steps, or zeros for an empty sequence. See `LastStep`.

    >>> MaskedMax().predict([[[1.0], [5.0], [3.0]], [[-4.0]]])
    array([[ 5.],
           [-4.]])
    """

    def forward(self, x: Any, attention_mask: Tensor | None = None) -> Tensor:
        steps = _steps(x)
        if attention_mask is None:
            return ops.max(steps, axis=1)
        is_real = _is_real(steps, attention_mask)
        largest = ops.max(ops.where(is_real, steps, -math.inf), axis=1)
        return ops.where(ops.any(is_real, axis=1), largest, 0)
