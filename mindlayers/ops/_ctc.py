"""Connectionist temporal classification: a loss for labels that are not aligned with the steps."""

import math
from typing import Any, get_args

from mindlayers._core.tensor import Constant, Tensor, TensorLike, as_tensor
from mindlayers._dtypes import HALVES, INTEGERS
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import differ, known
from mindlayers.ops._activations import log_softmax
from mindlayers.ops._creation import arange, zeros_like
from mindlayers.ops._embedding import embedding
from mindlayers.ops._gathering import argsort, take_along_axis
from mindlayers.ops._joining import stack
from mindlayers.ops._logic import equal, not_equal, where
from mindlayers.ops._loops import scan
from mindlayers.ops._losses import Reduction, reduced
from mindlayers.ops._padding import pad
from mindlayers.ops._reductions import logsumexp
from mindlayers.ops._shaping import swapaxes

__all__ = ["ctc_loss"]

# Stands for log(0). Minus infinity would make the gradients NaN.
_NEVER = -1e30


def ctc_loss(
    logits: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike | None = None,
    target_lengths: TensorLike | None = None,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The CTC loss, for labels whose order is known but whose timing is not, as in speech.

    It is minus the log-probability that the predicted classes spell out the targets, once repeats
    are merged and blanks are dropped. `logits` has the shape (batch, steps, classes), and may also
    hold log-probabilities. `targets` has the shape (batch, labels). A target is padding if it is
    negative, is `blank`, or lies past its row's `target_lengths`.

    As in PyTorch, the mean first divides each row's loss by its number of labels. A row with too
    few steps for its labels gives infinity, or zero with `zero_infinity`.
    """
    x, labels = as_tensor(logits), as_tensor(targets, Constant)
    _check(x, labels, blank, reduction)
    logs = log_softmax(x.astype("float32") if x.dtype in HALVES else x)
    labels, is_label = labels.astype("int64"), (labels >= 0) & not_equal(labels, blank)
    if target_lengths is not None:
        is_label &= _within("target_lengths", target_lengths, labels)
    counts = is_label.astype("int64").sum(axis=1)
    order = argsort((~is_label).astype("int64"), 1)
    labels = pad(take_along_axis(where(is_label, labels, blank), order, 1), [(0, 1)], value=blank)
    # A path goes through these states: a blank, the first label, a blank, the second, and so on.
    states = stack([zeros_like(labels) + blank, labels], 2).reshape(x.shape[0], 2 * labels.shape[1])
    may_leap = not_equal(states, _shifted(states, 2, blank))
    chances = take_along_axis(logs, states[:, None, :], 2)
    is_step: Any = equal(zeros_like(x[:, :, 0]), 0)
    if input_lengths is not None:
        is_step = _within("input_lengths", input_lengths, x)

    def advance(reached: Any, step: Any) -> tuple[Any, None]:
        leapt = where(may_leap, _shifted(reached, 2, _NEVER), _NEVER)
        ways = logsumexp(stack([reached, _shifted(reached, 1, _NEVER), leapt]), 0)
        return where(step[1][:, None], ways + step[0], reached), None

    places = arange(states.shape[1])
    chances = where(equal(chances, -math.inf), _NEVER, chances)
    start = where(equal(places, 0), zeros_like(states, logs.dtype), _NEVER)
    reached, _ = scan(advance, start, (swapaxes(chances, 0, 1), swapaxes(is_step, 0, 1)))
    last = 2 * counts[:, None]
    losses = -logsumexp(where(equal(places, last) | equal(places, last - 1), reached, _NEVER), 1)
    losses = where(losses > -_NEVER / 2, 0.0 if zero_infinity else math.inf, losses)
    return reduced(
        losses / (counts + equal(counts, 0)) if reduction == "mean" else losses, reduction
    )


def _shifted(x: Tensor, by: int, value: float) -> Tensor:
    return pad(x, [(by, 0)], value=value)[:, :-by]


def _within(name: str, given: TensorLike, x: Tensor) -> Tensor:
    """True at the first `given` steps of each row of `x`."""
    lengths = as_tensor(given, Constant)
    if lengths.dtype not in INTEGERS or lengths.ndim != 1 or differ(lengths.shape[0], x.shape[0]):
        raise InputError(
            f"expected {name} to be {x.shape[0]} integers, found {lengths.dtype} {lengths.shape}"
        )
    # The lengths go through `embedding`, which refuses one that is negative or too long.
    return arange(x.shape[1]) < embedding(lengths, arange(x.shape[1] + 1, dtype="float64")[:, None])


def _check(x: Tensor, labels: Tensor, blank: int, reduction: str) -> None:
    if reduction not in get_args(Reduction):
        raise SettingError(f"reduction: expected one of {get_args(Reduction)}, found {reduction!r}")
    if x.ndim != 3 or labels.ndim != 2 or differ(x.shape[0], labels.shape[0]):
        raise InputError(
            "expected logits of shape (batch, steps, classes) and (batch, labels) targets, "
            f"found {x.shape} and {labels.shape}"
        )
    if labels.dtype not in INTEGERS:
        raise InputError(f"expected the targets to be integers, found {labels.dtype}")
    if blank < 0 or (known(x.shape[2]) and blank >= x.shape[2]):
        raise InputError(f"expected blank to be one of the {x.shape[2]} classes, found {blank}")
