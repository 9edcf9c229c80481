"""Small awkward inputs for every kernel that a back end overrides.

Sizes are odd, and large enough to span several warps and blocks of a GPU, or several vectors and
tiles of a CPU. A backward kernel's cases follow from those of its forward kernel.

A GPU checks each compiled variant of a kernel by itself. So the cases of each variant, such as each
rank of a padding, have to reach all its branches, with values on which the result depends.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias, get_args

import numpy as np

from mindlayers._backends.checks.values import CASES, Arguments, Rounded, Values, cases_of
from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import (
    activations,
    attention,
    channel_norms,
    columns,
    contraction,
    convolution,
    dropout,
    embedding,
    formulas,
    linear,
    losses,
    norms,
    optimizers,
    padding,
    pooling,
    quantized,
    random,
    recurrent,
    reductions,
    resampling,
    rounding,
    scatter,
    softmax,
    statistics,
)
from mindlayers.compat.reference.cells import Recurrence, Weights
from mindlayers.compat.reference.windows import Pads, Sizes, Window

__all__ = ["CASES"]

Each: TypeAlias = Iterator[Arguments]

_ROWS = (23, 77), (5, 1301)  # a GPU gives a short row to a warp, and a long one to a block
_DRAW = random.Draw(2**63 + 12345, 1, 7, 3, start=13)
_EPS = 1.5  # so large that a normalisation which lost it would be wrong in any precision
_ACTIVATION_SETTINGS = {
    "elu": (0.7,),
    "hardtanh": (-0.5, 1.5),
    "leaky_relu": (0.2,),
    "softplus": (1.5, 4.0),
}


def _window(kernel: tuple[int, ...], stride: int = 1, pad: int = 0, dilation: int = 1) -> Window:
    rank = len(kernel)
    return Window(kernel, (stride,) * rank, (dilation,) * rank, ((pad, pad),) * rank)


def _gradient(v: Values, kernel: Callable[..., Array], *arguments: Any) -> Array:
    """A gradient for the kernel's result."""
    return v.floats(*v.result(kernel, *arguments).shape)


def _with_nans(array: Array) -> Array:
    """Put in a few NaNs, as a kernel that loses them would hide that a run has diverged."""
    array.flat[5::97] = np.nan
    return array


def _reversed_in_memory(array: Array) -> Array:
    """The same values with other strides, none of which a kernel could guess from the shape."""
    return np.asfortranarray(array)


def _scores(v: Values) -> Iterator[Array]:
    """Rows whose maximum is shared, and rows that overflow unless their one maximum is found."""
    for rows, width in _ROWS:
        yield v.floats(rows, width, scale=2, offset=100).clip(max=103)
    for rows, width in _ROWS:
        x = v.floats(rows, width)
        x[np.arange(rows), np.arange(rows) * 61 % width] = 120
        x[0, 7], x[1, 3] = np.nan, -np.inf
        yield x


# Elementwise kernels


@cases_of(activations.relu)
def _relu(v: Values) -> Each:
    yield (v.floats(37, 41),)


@cases_of(activations.relu_backward, activations.sigmoid_backward)
def _from_output(v: Values) -> Each:
    yield v.floats(37, 41), v.between(-1, 1, 37, 41).clip(0)


@cases_of(activations.activate)
def _activate(v: Values) -> Each:
    for name in activations.FORMULAS:
        yield v.floats(37, 41, scale=3), name, *_ACTIVATION_SETTINGS.get(name, ())


@cases_of(activations.activate_backward)
def _activate_backward(v: Values) -> Each:
    for case in _activate(v):
        yield v.floats(37, 41), *case


@cases_of(activations.prelu)
def _prelu(v: Values) -> Each:
    yield v.floats(7, 5, 41), v.floats(5, 1)


@cases_of(activations.prelu_backward)
def _prelu_backward(v: Values) -> Each:
    yield v.floats(7, 5, 41), v.floats(7, 5, 41), v.floats(5, 1)


@cases_of(activations.prelu_backward_slope)
def _prelu_backward_slope(v: Values) -> Each:
    yield v.floats(7, 5, 41, offset=1), v.floats(7, 5, 41), (1, 5, 1)


@cases_of(formulas.arithmetic)
def _arithmetic(v: Values) -> Each:
    yield "add", v.floats(259, 197), v.floats(197, 259).T
    yield "divide", v.floats(259, 197), v.between(0.5, 2, 259, 1)
    yield "subtract", 1.5, v.floats(259, 197)


@cases_of(formulas.reshaped)
def _reshaped(v: Values) -> Each:
    yield v.floats(3, 67, 197).swapaxes(1, 2), (3, -1)


@cases_of(formulas.zero_unless)
def _zero_unless(v: Values) -> Each:
    yield v.floats(137, 141), v.flags(137, 141)


@cases_of(rounding.round_to_bfloat16, compared=lambda y: y.view(np.uint32))
def _round_to_bfloat16(v: Values) -> Each:
    yield (np.append(v.floats(1501), np.array([np.inf, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8], "f")),)


@cases_of(rounding.store_bfloat16)
def _store_bfloat16(v: Values) -> Each:
    yield from _round_to_bfloat16(v)


@cases_of(rounding.saturate)
def _saturate(v: Values) -> Each:
    edges = v.rounded(np.array([np.nan, np.inf, -np.inf, -1, 255.5, 256]))
    for dtype in "uint8", "int64":
        yield np.append(v.floats(1501, scale=200), edges), dtype


@cases_of(losses.pointwise_loss)
def _pointwise_loss(v: Values) -> Each:
    for name in losses.FORMULAS:
        arrays = [v.between(0.1, 0.9, 37, 41) for _ in range(3 if name == "logistic" else 2)]
        yield name, (0.25,) if name == "huber" else (), *arrays


@cases_of(losses.pointwise_loss_backward)
def _pointwise_loss_backward(v: Values) -> Each:
    for case in _pointwise_loss(v):
        yield v.floats(37, 41), 0, *case


# Noise


@cases_of(random.random_words)
def _random_words(v: Values) -> Each:
    yield _DRAW, 7001


@cases_of(random.keep_mask)
def _keep_mask(v: Values) -> Each:
    yield _DRAW, 7001, 0.3


@cases_of(dropout.dropout)
def _dropout(v: Values) -> Each:
    yield v.floats(71, 99), _DRAW, 0.3
    yield _with_nans(v.floats(71, 99)).T, _DRAW, 0.3


@cases_of(dropout.scale_kept)
def _scale_kept(v: Values) -> Each:
    yield v.floats(37, 41), v.flags(37, 41), 1.25


# Products and sums


@cases_of(linear.matmul, multiplies=True)
def _matmul(v: Values) -> Each:
    yield v.floats(67, 131), v.floats(131, 45)
    yield v.floats(131, 67).T, v.floats(45, 131).T
    yield v.floats(1, 259), v.floats(77, 259).T
    yield v.floats(2, 3, 19, 33), v.floats(2, 3, 21, 33).swapaxes(2, 3)
    yield v.floats(19, 33), v.floats(3, 33, 21)
    yield v.floats(3, 131, 259), v.floats(259, 197)


@cases_of(linear.linear, multiplies=True)
def _linear(v: Values) -> Each:
    single = Values("float32")
    codes = Compact((v.ids(255, 45, 131) - 127).astype(np.int8), single.between(0.01, 0.02, 45))
    for rows in 1, 3, 67:
        yield v.floats(rows, 131), v.floats(45, 131), v.floats(45)
        yield v.floats(rows, 131), codes, None


@cases_of(linear.linear_backward, multiplies=True)
def _linear_backward(v: Values) -> Each:
    yield v.floats(67, 45), v.floats(67, 131), v.floats(45, 131)
    yield v.floats(259, 197), v.floats(259, 331), v.floats(197, 331)


@cases_of(quantized.integer_matmul)
def _integer_matmul(v: Values) -> Each:
    a, b = v.ids(256, 37, 131).astype(np.uint8), v.ids(256, 131, 45).astype(np.int8)
    yield a, b, None, None
    yield a, b, np.full((), 119, np.uint8), v.ids(9, 45).astype(np.int8)


@cases_of(quantized.quantized_matmul)
def _quantized_matmul(v: Values) -> Each:
    single = Values("float32")
    for case in _integer_matmul(v):
        yield *case, single.between(0.01, 0.02), single.between(0.01, 0.02, 45), single.floats(45)


@cases_of(quantized.dynamic_quantize)
def _dynamic_quantize(v: Values) -> Each:
    yield (v.floats(67, 331, offset=1),)


@cases_of(quantized.block_linear, multiplies=True)
def _block_linear(v: Values) -> Each:
    for rows, bits in (1, 4), (19, 4), (3, 2), (19, 8):
        codes, zeros = v.ids(256, 45, 5, 4 * bits), v.ids(2**bits, 45, 5).astype(np.uint8)
        scales = v.between(0.01, 0.02, 45, 5)
        yield v.floats(rows, 131), codes.astype(np.uint8), scales, zeros if rows > 1 else None, bits


@cases_of(contraction.contract, multiplies=True)
def _contract(v: Values) -> Each:
    arrays = [v.floats(3, 19, 2, 33), v.floats(3, 21, 2, 33)]
    wide = [a.astype(np.promote_types(a.dtype, np.float32)) for a in arrays]
    yield ("bqhd", "bkhd"), wide, "bhqk"


@cases_of(linear.sum_over, reductions.total)
def _sums(v: Values) -> Each:
    yield v.floats(7, 5, 41, offset=1), (0, 2)
    yield v.floats(41, 37, offset=1), (0,)
    yield v.floats(4999, 37, offset=1), (0,)
    yield v.floats(3, 9001, offset=1), (1,)
    yield v.floats(3, 71, 67, offset=1).swapaxes(0, 1), (0, 2)


@cases_of(convolution.convolve_bias_gradient)
def _convolve_bias_gradient(v: Values) -> Each:
    yield (v.floats(7, 5, 41, offset=1),)
    yield (v.floats(11, 3, 29, 31, offset=1),)
    yield (v.floats(2501, 35, 2, offset=1),)


@cases_of(linear.scaled_row_sums)
def _scaled_row_sums(v: Values) -> Each:
    for shape in _ROWS:
        yield v.floats(*shape, offset=1), 0.25


@cases_of(statistics.spread)
def _spread(v: Values) -> Each:
    yield v.floats(7, 5, 41, offset=3), (0, 2), 1, True


@cases_of(statistics.length)
def _length(v: Values) -> Each:
    yield v.floats(23, 77), (1,), 2


@cases_of(reductions.fourier)
def _fourier(v: Values) -> Each:
    yield v.floats(5, 77), 90, 1, False


@cases_of(reductions.sort_order)
def _sort_order(v: Values) -> Each:
    yield _with_nans(np.round(v.floats(3, 331, scale=30))), 1


# Softmax, attention and cross-entropy


@cases_of(softmax.softmax, softmax.log_softmax)
def _softmax(v: Values) -> Each:
    for x in _scores(v):
        yield x, 1
    yield v.floats(5, 37, 3), 1


@cases_of(softmax.softmax_backward)
def _softmax_backward(v: Values) -> Each:
    for shape in _ROWS:
        y = v.rounded(v.result(softmax.softmax, v.floats(*shape), 1))
        yield v.floats(*shape, offset=1), y, 1


@cases_of(softmax.log_softmax_backward)
def _log_softmax_backward(v: Values) -> Each:
    for shape in _ROWS:
        y = v.rounded(v.result(softmax.log_softmax, v.floats(*shape), 1))
        yield v.floats(*shape, offset=1), y, 1


@cases_of(softmax.masked_softmax)
def _masked_softmax(v: Values) -> Each:
    for shape in (2, 3, 5, 77), (2, 1, 3, 1301):
        mask = v.flags(2, 1, *shape[2:])
        mask[1, 0, 1] = False
        yield v.floats(*shape), mask, None
        yield v.floats(*shape), v.floats(2, 1, 1, shape[3]), 40
        added = _reversed_in_memory(v.floats(2, shape[1], 1, shape[3]))
        added[1, 0] = -np.inf
        yield v.floats(*shape, offset=100), added, None
    for x in _scores(v):
        yield x[None, None], None, x.shape[1] - 9
    yield x[None, None], v.floats(x.shape[1]), None


@cases_of(attention.attention, multiplies=True)
def _attention(v: Values) -> Each:
    for mask, how in (
        (None, attention.Attending(0.25)),
        (None, attention.Attending(0.25, causal=True)),
        (v.flags(2, 1, 1, 67), attention.Attending(0.25)),
        (v.floats(1, 3, 67, 67), attention.Attending(0.25)),
        (None, attention.Attending(0.25, rate=0.3, draw=_DRAW)),
    ):
        yield *(v.floats(2, 67, 3, 20).swapaxes(1, 2) for _ in range(3)), mask, how


@cases_of(attention.attention_backward, multiplies=True)
def _attention_backward(v: Values) -> Each:
    for case in _attention(v):
        yield v.floats(2, 3, 67, 20), *case, case[3] is not None and case[3].dtype != bool


@cases_of(losses.cross_entropy)
@cases_of(losses.cross_entropy_with_odds, compared=lambda result: result[0])
def _cross_entropy(v: Values) -> Each:
    for logits in _scores(v):
        labels = v.ids(77, len(logits))
        labels[3:5] = 0, min(logits.shape[1] - 1, 127)
        yield logits, np.where(labels == labels[2], -100, labels), None, -100, 0.0
        yield logits, labels, v.between(0.5, 2, logits.shape[1]), int(labels[2]), 0.2


@cases_of(losses.divided_total)
def _divided_total(v: Values) -> Each:
    yield v.between(0, 2, 23, 77), 1771


@cases_of(losses.mean_over_labels)
def _mean_over_labels(v: Values) -> Each:
    for weight in None, v.between(0.5, 2, 7):
        yield v.between(0, 2, 131), v.ids(7, 131), weight, 3


@cases_of(losses.share_of_each_label)
def _share_of_each_label(v: Values) -> Each:
    yield v.floats(), (23, 7), np.full((), 131.0)
    yield v.floats(23, 7), (23, 7), 1


@cases_of(recurrent.recur, compared=lambda result: result[:2])
def _recur(v: Values) -> Each:
    for how, gates in (Recurrence("rnn"), 1), (Recurrence("gru", True), 3), (Recurrence("lstm"), 4):
        rows, state = gates * 37, tuple(v.floats(5, 37) for _ in range(1 + (how.kind == "lstm")))
        shapes = (rows, 11), (rows, 37), (rows,), (rows,)
        weights = Weights(*(v.floats(*shape, scale=0.2) for shape in shapes))
        yield v.floats(5, 7, 11), state, weights, v.ids(8, 5) if how.reverse else None, how


def _after_recur(k: Context, x: Array, state: Any, weights: Weights, *rest: Any) -> Any:
    """Only the back end that ran the forward pass can read its history, so each runs both."""
    y, last, history = recurrent.recur(replace(k, taped=True), x, state, weights, *rest)
    return recurrent.recur_backward(k, y, last, weights, history, rest[1], True, True)


_after_recur.__name__ = "recur_backward"
CASES["recur_backward"] = CASES["recur"]._replace(kernel=_after_recur, compared=None)


@cases_of(losses.cross_entropy_backward)
def _cross_entropy_backward(v: Values) -> Each:
    for case in _cross_entropy(v):
        yield v.floats(len(case[0])), *case
    yield v.between(1, 2, 1), *case  # one gradient serves all the rows


@cases_of(losses.class_rows)
def _class_rows(v: Values) -> Each:
    yield (v.floats(3, 7, 41),)
    yield (v.floats(3, 21, 67, 71),)


# Normalisation


@cases_of(norms.layer_norm)
def _layer_norm(v: Values) -> Each:
    for rows, width in *_ROWS, (301, 35):
        x = v.floats(rows, width, scale=2, offset=3)
        yield x, v.floats(width), v.floats(width), _EPS, True
        yield x, None, None, _EPS, False
    x = v.huge(7, 77)
    x[1, 5] = np.nan
    yield x, v.floats(77), None, _EPS, True
    yield v.floats(7, 77, scale=0.1), v.floats(77), None, 0.01, False


@cases_of(norms.layer_norm_backward)
def _layer_norm_backward(v: Values) -> Each:
    for x, weight, bias, eps, centred in _layer_norm(v):
        _, mean, rstd = v.result(norms.layer_norm, x, weight, bias, eps, centred)
        yield v.floats(*x.shape, offset=1), x, weight, mean, rstd, centred


@cases_of(channel_norms.batch_norm_training)
def _batch_norm(v: Values) -> Each:
    for shape in (5, 6, 29, 31), (301, 36):
        yield v.floats(*shape, scale=2, offset=3), v.floats(shape[1]), v.floats(shape[1]), _EPS
    # A GPU cuts these channels into more slices than a warp has threads, and their means differ.
    drifting = v.floats(601, 3, 7) + np.linspace(0, 9, 601)[:, None, None]
    yield v.rounded(drifting), None, None, _EPS
    yield v.huge(3, 2, 101), v.floats(2), None, _EPS


@cases_of(channel_norms.batch_norm_training_backward)
def _batch_norm_backward(v: Values) -> Each:
    for x, weight, bias, eps in _batch_norm(v):
        _, mean, variance = v.result(channel_norms.batch_norm_training, x, weight, bias, eps)
        yield v.floats(*x.shape, offset=1), x, weight, mean, variance, eps


def _as_only_part(x: Array) -> channel_norms.Pool:
    return channel_norms.Pool(x.size // x.shape[1], list)


@cases_of(channel_norms.pooled_batch_norm)
def _pooled_batch_norm(v: Values) -> Each:
    for case in _batch_norm(v):
        yield *case, _as_only_part(case[0])


@cases_of(channel_norms.pooled_batch_norm_backward)
def _pooled_batch_norm_backward(v: Values) -> Each:
    for case in _batch_norm_backward(v):
        yield *case, _as_only_part(case[0])


@cases_of(channel_norms.batch_norm_inference)
def _batch_norm_inference(v: Values) -> Each:
    for x, weight, bias, eps in _batch_norm(v):
        yield x, v.floats(x.shape[1]), v.between(0.5, 2, x.shape[1]), weight, bias, eps
    _, mean, variance = v.result(channel_norms.batch_norm_training, x, weight, bias, eps)
    yield x, mean, variance, weight, bias, eps  # only float64 can hold this variance


@cases_of(channel_norms.batch_norm_inference_sums)
def _batch_norm_inference_sums(v: Values) -> Each:
    for x, *_ in _batch_norm(v):
        yield v.floats(*x.shape, offset=1), x, v.floats(x.shape[1])


@cases_of(channel_norms.group_norm)
def _group_norm(v: Values) -> Each:
    for shape in (3, 6, 29, 31), (11, 36):
        yield v.floats(*shape, scale=2, offset=3), v.floats(shape[1]), v.floats(shape[1]), 3, _EPS
    # One group is so wide that a GPU gives it a whole block, and one is cut into several slices.
    yield v.floats(2, 1031, scale=2, offset=3), None, None, 1, _EPS
    yield v.huge(1, 2, 4201), v.floats(2), None, 1, _EPS


@cases_of(channel_norms.group_norm_backward)
def _group_norm_backward(v: Values) -> Each:
    for x, weight, bias, groups, eps in _group_norm(v):
        _, mean, variance = v.result(channel_norms.group_norm, x, weight, bias, groups, eps)
        yield v.floats(*x.shape, offset=1), x, weight, mean, variance, eps


# Sliding windows and padding


# Both crop one axis, and have windows that lie wholly in the padding, before and after.
_DILATED = Window((2, 3, 4), (1, 2, 3), (2, 3, 2), ((3, 4), (-1, 2), (3, 4)))
_MANY_TAPS = Window((5, 6, 9), (4, 3, 2), (2, 2, 2), ((9, 12), (-1, 2), (3, 1)))


@cases_of(columns.im2col)
def _im2col(v: Values) -> Each:
    yield v.floats(3, 5, 13, 11), Window((3, 2), (1, 2), (2, 1), ((1, 2), (0, 1)))
    yield v.floats(2, 3, 5, 6, 7), _window((2, 3, 2), pad=1)
    yield _reversed_in_memory(v.floats(2, 3, 5, 9, 7)), _DILATED


@cases_of(columns.col2im)
def _col2im(v: Values) -> Each:
    for x, window in _im2col(v):
        yield _gradient(v, columns.im2col, x, window), x.shape[2:], window


@cases_of(convolution.convolve, multiplies=True)
def _convolve(v: Values) -> Each:
    for shape, outputs, groups, window in (
        ((2, 3, 23, 19), 17, 1, _window((5, 5), stride=2, pad=2)),
        ((2, 33, 15, 13), 35, 1, _window((3, 3), pad=1)),
        ((2, 19, 9, 7), 21, 1, _window((1, 1))),
        ((2, 19, 13, 11), 19, 19, _window((3, 3), stride=2, pad=1)),
        ((3, 6, 41), 10, 2, _window((3,), pad=1, dilation=2)),
    ):
        weight = v.floats(outputs, shape[1] // groups, *window.kernel, scale=0.2)
        yield v.floats(*shape), weight, v.floats(outputs), window, groups


@cases_of(convolution.convolve_input_gradient, multiplies=True)
def _convolve_input_gradient(v: Values) -> Each:
    for x, weight, bias, window, groups in _convolve(v):
        gradient = _gradient(v, convolution.convolve, x, weight, bias, window, groups)
        yield gradient, weight, x.shape[2:], window, groups


@cases_of(convolution.convolve_weight_gradient, multiplies=True)
def _convolve_weight_gradient(v: Values) -> Each:
    for x, weight, bias, window, groups in _convolve(v):
        gradient = _gradient(v, convolution.convolve, x, weight, bias, window, groups)
        yield gradient, x, window, groups


@cases_of(pooling.max_pool, pooling.max_pool_and_winners)
def _max_pool(v: Values) -> Each:
    yield v.floats(3, 5, 23, 19), _window((3, 3), stride=2, pad=1)._replace(ceil_mode=True)
    yield v.floats(3, 5, 22, 18), _window((2, 2), stride=2)
    yield _with_nans(v.floats(3, 5, 22, 18)), _window((2, 2), stride=2)
    yield v.floats(3, 5, 601), _window((259,), stride=17, pad=3)  # a byte cannot number its taps
    for shape, window in ((2, 3, 5, 9, 7), _DILATED), ((2, 3, 8, 13, 19), _MANY_TAPS):
        x = v.floats(*shape, offset=1).round()  # with ties
        x[0, 0], x[1, 1, 2:5, 3:7, 3] = -np.inf, np.nan
        yield _reversed_in_memory(x), window
    yield v.floats(1, 2, 6, 8, 11), _window((5, 6, 9), pad=1)
    yield v.floats(1, 2, 3, 4, 5), _window((2, 3, 2), pad=1)
    yield v.floats(2, 2, 67, 71, offset=1), _window((67, 71))


@cases_of(pooling.max_pool_winners)
def _max_pool_winners(v: Values) -> Each:
    for x, window in list(_max_pool(v))[:-1]:
        yield x, v.rounded(v.result(pooling.max_pool, x, window)), window


@cases_of(pooling.max_pool_backward)
def _max_pool_backward(v: Values) -> Each:
    for x, y, window in _max_pool_winners(v):
        winners = v.result(pooling.max_pool_winners, x, y, window)
        yield v.floats(*y.shape), winners, x.shape[2:], window


@cases_of(pooling.avg_pool)
def _avg_pool(v: Values) -> Each:
    *local, (x, whole) = _max_pool(v)
    for number, (image, window) in enumerate(local):
        yield image, window, False, 3 if number in (2, 3) else None
        if max(window.dilation) > 1:
            yield image, window._replace(ceil_mode=True), True, None
    yield x, whole, False, None
    yield _reversed_in_memory(v.floats(3, 3, 67, 71, offset=1)), whole, False, None


@cases_of(pooling.avg_pool_backward)
def _avg_pool_backward(v: Values) -> Each:
    for x, *settings in list(_avg_pool(v))[:-2]:
        yield _gradient(v, pooling.avg_pool, x, *settings), x.shape[2:], *settings


@cases_of(padding.pad)
def _pad(v: Values) -> Each:
    # Each rank gets padding that goes round its axis several times, an axis of one, and crops.
    shapes = (1031,), (37, 29), (11, 9, 7), (4, 5, 6, 5), (3, 2, 4, 3, 3), (2, 3, 2, 2, 3, 2)
    slight = (5, -1), (-1, 2), (0, 1), (1, 0), (0, 1), (1, 0)
    wide = (7, 8), (2, 1), (-1, 1), (1, 0), (0, 1), (1, -1)
    kinds: list[tuple[Sizes, Pads]] = [(shape, slight) for shape in shapes]
    kinds += [((1,), wide), ((5,), slight[1:])]
    kinds += [((3, 1, 2, 2, 2, 2)[:rank], wide) for rank in range(1, 7)]
    for shape, pads in kinds:
        x = v.floats(*shape, scale=30)
        for mode in get_args(padding.PadMode):
            yield _reversed_in_memory(x) if pads is wide else x, pads[: len(shape)], mode, 1


@cases_of(padding.pad_backward)
def _pad_backward(v: Values) -> Each:
    for x, pads, mode, _ in _pad(v):
        yield v.floats(*(n + sum(both) for n, both in zip(x.shape, pads))), pads, mode


@cases_of(resampling.resident)
def _resident(v: Values) -> Each:
    yield (v.ids(99, 2, 41),)


@cases_of(resampling.apply_tables)
def _apply_tables(v: Values) -> Each:
    blending = resampling.Table(v.ids(23, 2, 41), v.between(0, 1, 2, 41).astype(np.float64))
    yield v.floats(2, 3, 23, 19), {2: blending, 3: resampling.Table(v.ids(19, 1, 37), None)}


# Rows of a table


@cases_of(embedding.take_rows)
def _take_rows(v: Values) -> Each:
    yield v.floats(29, 37), (np.arange(77) * 7 % 58 - 29).reshape(7, 11)  # every valid id


@cases_of(embedding.scatter_add_rows)
def _scatter_add_rows(v: Values) -> Each:
    yield v.floats(331, 7), v.ids(29, 331), 31


@cases_of(scatter.combine_rows)
def _combine_rows(v: Values) -> Each:
    for function in "add", "multiply", "maximum", "minimum":
        rows = _with_nans(v.between(0.5, 1.5, 331, 7))
        yield v.floats(101, 7), v.ids(99, 331), rows, function


# Optimisers

_SIZES = 4099, 1, 0, 4096, 777  # a GPU gives each 4096 elements to a block
_FULL_SETTINGS = optimizers.Settings(0.1, 1.5, l2=0.1, beta1=0.9, beta2=0.99, eps=1e-3)
_RULES = (
    (optimizers.sgd_rule, _FULL_SETTINGS._replace(momentum=0.9, nesterov=True), 1),
    (optimizers.adam_rule, _FULL_SETTINGS._replace(weight_decay=0.1, decoupled=True), 2),
    (optimizers.rmsprop_rule, _FULL_SETTINGS._replace(centered=True, momentum=0.5), 3),
    (optimizers.adagrad_rule, _FULL_SETTINGS._replace(lr_decay=0.1), 1),
)


@cases_of(optimizers.apply_updates)
def _apply_updates(v: Values) -> Each:
    forms = (False, True) if v.precision == "bfloat16" else (False,)
    kinds = [(*kind, v.precision, is_compact) for kind in _RULES for is_compact in forms]
    if v.like:  # a GPU compiles each rule with its settings; a small rate would hide a fault
        rule, settings, weights, _, states, _, storage, *_ = v.like
        found = zip(map(len, states), storage, (type(weight) is Compact for weight in weights))
        kinds = [(rule, settings._replace(lr=0.1), *kind) for kind in dict.fromkeys(found)]
    for rule, settings, count, storage, is_compact in kinds:
        stored, working = Values(storage), Values("float64" if storage == "float64" else "float32")
        for factor, skip in (None, None), *((np.full(1, 0.5), np.full(1, n)) for n in (0, 1)):
            weights = [stored.floats(size, scale=0.1) for size in _SIZES]
            weights = list(map(Compact.of_bfloat16, weights)) if is_compact else weights
            gradients = [working.floats(size) for size in _SIZES]
            gradients[0][5] = np.nan
            states = [
                tuple(working.between(0.5 / (1 + n), 1 / (1 + n), size) for n in range(count))
                for size in _SIZES
            ]
            steps, names = [np.full(1, n + 2) for n in range(len(_SIZES))], [storage] * len(_SIZES)
            arrays = weights, gradients, states, steps
            yield Rounded(storage, (rule, settings, *arrays, names, factor, skip))


@cases_of(optimizers.squared_norm)
def _squared_norm(v: Values) -> Each:
    precisions = dict.fromkeys(g.dtype.name for g in v.like[0]) if v.like else [v.precision]
    for precision in precisions:
        own = Values(precision)
        huge = 1e3 if precision == "float16" else 1e30  # its square overflows the type
        yield ([own.floats(size) for size in _SIZES],)
        yield ([own.floats(777, scale=huge)],)
        yield ([_with_nans(own.floats(777))],)


def _compact_weights(v: Values, *shape: int) -> Iterator[Compact]:
    steps, scales = v.ids(255, *shape) - 127, v.between(0.001, 0.02, shape[0])
    yield Compact(steps.astype(np.int8), scales.astype(np.float32))
    yield Compact.of_bfloat16(v.floats(*shape).astype(np.float32))
    yield Compact(v.floats(*shape).astype(np.float16))


@cases_of(linear.compact_linear, multiplies=True)
def _(v: Values) -> Each:
    for rows in (1, 3, 23) if v.precision != "float64" else ():
        for weight in _compact_weights(v, 131, 77):
            yield v.floats(rows, 77), weight
    for weight in _compact_weights(v, 5, 1301) if v.precision != "float64" else ():
        yield v.floats(2, 1301), weight


@cases_of(embedding.take_compact_rows)
def _(v: Values) -> Each:
    for table in _compact_weights(v, 131, 77):
        yield table, v.ids(131, 23)
