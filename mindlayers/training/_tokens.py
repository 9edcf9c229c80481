"""Labels for each token or frame, for models that give `{"logits": (batch, length, classes)}`.

The losses over classes look for those on the second axis, so the trainer moves them there.
"""

from typing import Any, NamedTuple

import numpy as np

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._layer.graph import Graph
from mindlayers._layer.labels import meaning_of
from mindlayers._layer.layer import Layer
from mindlayers._module.ragged import Ragged
from mindlayers._module.walk import layers_in

_NO_CHANCE = -1e4


class ByToken(NamedTuple):
    """Inputs whose logits are scored at each token."""

    inputs: Any


def scores_tokens(model: Layer) -> bool:
    """Whether a graph in the model names its logits, and the classes are on their last axis."""
    outputs = [part.program.outputs for part in layers_in(model) if isinstance(part, Graph)]
    has_logits = any(isinstance(found, dict) and "logits" in found for found in outputs)
    return has_logits and meaning_of(model).axis in (-1, 2)


def classes_first(outputs: Any) -> Any:
    if isinstance(outputs, dict) and "logits" in outputs:
        return {**outputs, "logits": classes_first(outputs["logits"])}
    is_by_token = isinstance(outputs, Tensor) and outputs.ndim == 3
    return ops.swapaxes(outputs, 1, 2) if is_by_token else outputs


def padded_labels(labels: Ragged, loss: Any, width: int) -> Array:
    """Rows of one length, at least `width`, filled up with a label that the loss leaves out."""
    values, is_real = labels.padded(width)
    if values.dtype.kind not in "iu":
        raise InputError(f"expected rows of whole numbers as labels, found {values.dtype}")
    return np.where(is_real, values.astype(np.int64), getattr(loss, "ignore_index", -1))


def labels_for_texts(labels: Any, texts: Array, loss: Any, rows: Array, name: str) -> Array:
    """A label for each position of the encoded texts, of which the loss leaves the padding out."""
    tokens = (texts >= 0).sum(axis=1)
    labels = labels if isinstance(labels, Ragged) else Ragged.of(labels)
    values = padded_labels(labels, loss, texts.shape[1])
    is_past = np.arange(values.shape[1]) >= tokens[:, None]
    is_wrong = (labels.lengths < tokens) | (is_past & (values != loss.ignore_index)).any(axis=1)
    if is_wrong.any():
        index = is_wrong.argmax()
        raise InputError(
            f"{name}, row {rows[index]}: expected a label for each of the text's {tokens[index]} "
            f"tokens, found {labels.lengths[index]}. Give {loss.ignore_index} for a token that has "
            "none, and for padding"
        )
    return values[:, : texts.shape[1]]


def without_padded_frames(loss: Layer, outputs: Any) -> Any:
    """For CTC, make each frame past a row's "lengths" a certain blank, which adds no loss."""
    has_lengths = isinstance(outputs, dict) and outputs.keys() >= {"logits", "lengths"}
    if not isinstance(loss, layers.CTCLoss) or not has_lengths:
        return outputs
    logits = outputs["logits"]
    is_real = ops.arange(logits.shape[1])[:, None] < outputs["lengths"][:, None, None]
    blank = ops.where(ops.equal(ops.arange(logits.shape[2]), loss.blank), 0.0, _NO_CHANCE)
    return {**outputs, "logits": ops.where(is_real, logits, blank.astype(logits.dtype))}
