"""`torch.nn.functional`, by name, written with our ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mindlayers import layers, ops
from mindlayers._ir.dims import known, larger
from mindlayers._tree import leaves
from mindlayers.interop._common.formulas import glu, log_sigmoid, softsign
from mindlayers.interop._torch.example import Unsupported, Untranslated
from mindlayers.interop._torch.functions import Table, by_name
from mindlayers.ops._resizing import SMALL_IMAGE, scaled
from mindlayers.ops._windows import per_axis

ACTIVATIONS = by_name(
    ops.relu, ops.relu6, ops.leaky_relu, ops.elu, ops.selu, ops.gelu, ops.silu, ops.mish,
    ops.softplus, ops.hardtanh, ops.hardsigmoid, ops.hardswish, ops.prelu,
)  # fmt: skip
_SAME = ops.linear, ops.layer_norm, ops.rms_norm, ops.group_norm, ops.local_response_norm
_LOSSES = (
    ops.cross_entropy, ops.nll_loss, ops.binary_cross_entropy, ops.binary_cross_entropy_with_logits,
    ops.mse_loss, ops.l1_loss, ops.huber_loss, ops.kl_div,
)  # fmt: skip


def _dropout(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, p=0.5, training=True: function(x, p) if training and p else x


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def softmax(x: Any, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Any:
        implied = 0 if x.ndim in (0, 1, 3) else 1
        return function(
            x if dtype in (None, x.dtype) else x.astype(dtype), implied if dim is None else dim
        )

    return softmax


def _max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    settings = kernel_size, stride or None, padding, dilation, ceil_mode
    y = ops.max_pool(x, *settings)
    return (y, ops.max_pool_indices(x, *settings)) if return_indices else y


def vast_window(
    kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False, *others: Any
) -> int | None:
    """The side of a window that averages a whole image by being larger. Our op refuses such."""
    is_plain = padding == 0 and stride in (None, kernel_size) and not any(others[1:])
    is_vast = type(kernel_size) is int and kernel_size > 1024
    return kernel_size if ceil_mode and is_plain and is_vast else None


def _avg_pool2d(x: Any, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and vast_window(*args):
        return ops.mean(x, (-2, -1), keepdims=True)
    return ops.avg_pool(x, *args, **kwargs)


def _adaptive_max_pool(x: Any, output_size: Any, return_indices: bool = False) -> Any:
    y = ops.adaptive_max_pool(x, output_size)
    return (y, ops.adaptive_max_pool_indices(x, output_size)) if return_indices else y


def _pad(x: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Any:
    return ops.pad(x, list(zip(pad[::2], pad[1::2]))[::-1], mode, value or 0)


def differs_from_upsample(mode: str, scale_factor: Any, align_corners: bool | None) -> bool:
    """Whether PyTorch reads other pixels than our exact `Upsample` does, at some sizes."""
    if mode.startswith("nearest"):  # float32 is exact enough for small whole factors only
        return not all(scale in range(1, 41) for scale in leaves(scale_factor))
    may_keep_length = any(1 < (scale or 1) < 1.5 for scale in leaves(scale_factor))
    return mode.endswith("linear") and may_keep_length and not align_corners


def _interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if scale_factor is not None and (recompute_scale_factor or mode == "area"):
        scales = per_axis("scale_factor", scale_factor, x.ndim - 2)
        size, scale_factor = tuple(map(scaled, x.shape[2:], scales)), None
    if mode == "area":
        return ops.adaptive_avg_pool(x, size)
    resize: Any = partial(ops.resize, x, size, scale_factor)
    if antialias:
        if align_corners:
            raise Unsupported("it calls interpolate with both antialias and align_corners")
        method = "cubic" if mode == "bicubic" else "linear"
        return resize(method=method, cubic_coefficient=-0.5, exclude_outside=True, antialias=True)
    differs = differs_from_upsample(mode, scale_factor, align_corners)
    if not mode.startswith("nearest"):
        usual = "align_corners" if align_corners else "half_pixel"
        method = "cubic" if mode == "bicubic" else "linear"
        return resize(method=method, coordinates="pytorch_linear" if differs else usual)
    resize = partial(
        resize, method="nearest", rounding="floor" if mode == "nearest" else "round_prefer_ceil"
    )
    y = resize(coordinates="asymmetric" if mode == "nearest" else "half_pixel")
    if x.dtype == "float64" and y._shape:  # only the kernel for small images then uses float32
        sides = y.shape[2:]
        differs &= len(sides) == 2 and not (known(*sides) and sum(sides) > SMALL_IMAGE)
    return resize(coordinates=f"pytorch_{mode}".replace("-", "_")) if differs else y


def _pixel_shuffle(x: Any, upscale_factor: int) -> Any:
    return layers.PixelShuffle(upscale_factor).forward(x)


def _pixel_unshuffle(x: Any, downscale_factor: int) -> Any:
    return layers.PixelUnshuffle(downscale_factor).forward(x)


def _embedding(
    ids: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm or scale_grad_by_freq:
        raise Unsupported("it calls embedding with max_norm or scale_grad_by_freq")
    return ops.embedding(ids, weight, padding_idx)


def _attention(
    query: Any, key: Any, value: Any, *args: Any, enable_gqa: bool = False, **kwargs: Any
) -> Any:
    if enable_gqa:
        key, value = (ops.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    return ops.scaled_dot_product_attention(query, key, value, *args, **kwargs)


def _normalize(x: Any, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Any:
    return x / ops.maximum(ops.norm(x, p, dim, keepdims=True), eps)


def _instance_norm(x: Any, *, weight: Any, bias: Any, eps: float, **statistics: Any) -> Any:
    if statistics["running_mean"] is not None or not statistics["use_input_stats"]:
        raise Untranslated
    return ops.instance_norm(x, weight=weight, bias=bias, eps=eps)


def _affine_grid(theta: Any, size: Any, align_corners: bool | None = None) -> Any:
    columns = ops.expand_dims(theta, tuple(range(1, len(size) - 1)))
    grid = columns[..., -1]
    for axis, length in enumerate(size[:1:-1]):  # the last axis is the first coordinate
        span = larger(length - 1, 1) if align_corners else length
        places = (2 * ops.arange(length, dtype=theta.dtype) - (length - 1)) / span
        grid = grid + places.reshape(length, *[1] * (axis + 1)) * columns[..., axis]
    return grid


def _weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    others = tuple(axis for axis in range(v.ndim) if axis != dim)
    return v * (g / ops.norm(v, 2, others, keepdims=True))


def _channel_dropout(x: Any, p: float, rank: int) -> Any:
    channels = ops.ones_like(x[(..., *(slice(1),) * rank)])
    return x * ops.dropout(channels, p)


def _rnn_cell(activation: Callable[[Any], Any]) -> Callable[..., Any]:
    def cell(x: Any, hidden: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
        return activation(ops.linear(x, w_ih, b_ih) + ops.linear(hidden, w_hh, b_hh))

    return cell


def _gru_cell(x: Any, hidden: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
    given = ops.split(ops.linear(x, w_ih, b_ih), 3, -1)
    kept = ops.split(ops.linear(hidden, w_hh, b_hh), 3, -1)
    reset, update = ops.sigmoid(given[0] + kept[0]), ops.sigmoid(given[1] + kept[1])
    new = ops.tanh(given[2] + reset * kept[2])
    return new + update * (hidden - new)


def _lstm_cell(x: Any, state: Any, *weights: Any) -> Any:
    gates = _rnn_cell(lambda total: ops.split(total, 4, -1))(x, state[0], *weights)
    cell = ops.sigmoid(gates[1]) * state[1] + ops.sigmoid(gates[0]) * ops.tanh(gates[2])
    return ops.sigmoid(gates[3]) * ops.tanh(cell), cell


def _loss(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a loss. PyTorch passes every setting by name, with None for those that are unused."""

    def loss(x: Any, target: Any, **settings: Any) -> Any:
        return function(x, target, **{k: v for k, v in settings.items() if v is not None})

    return loss


_BY_RANK: Table = {
    **by_name(ops.conv, ops.conv_transpose, ops.avg_pool),
    "max_pool": _max_pool,
    "adaptive_avg_pool": ops.adaptive_avg_pool,
    "adaptive_max_pool": _adaptive_max_pool,
}

FUNCTIONAL: Table = {
    **by_name(*_SAME),
    **ACTIVATIONS,
    **{f"{name}{rank}d": function for name, function in _BY_RANK.items() for rank in (1, 2, 3)},
    **{name: _loss(function) for name, function in by_name(*_LOSSES).items()},
    "affine_grid": _affine_grid,
    "instance_norm": _instance_norm,
    "avg_pool2d": _avg_pool2d,
    "dropout": _dropout(ops.dropout),
    "dropout1d": _dropout(lambda x, p: _channel_dropout(x, p, 1)),
    "dropout3d": _dropout(lambda x, p: _channel_dropout(x, p, 3)),
    "dropout2d": _dropout(ops.dropout2d),
    "softmax": _softmax(ops.softmax),
    "log_softmax": _softmax(ops.log_softmax),
    **by_name(glu, log_sigmoid, softsign),
    "pad": _pad,
    "interpolate": _interpolate,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "_weight_norm": _weight_norm,
    "rnn_tanh_cell": _rnn_cell(ops.tanh),
    "rnn_relu_cell": _rnn_cell(ops.relu),
    "gru_cell": _gru_cell,
    "lstm_cell": _lstm_cell,
    "normalize": _normalize,
    "cosine_similarity": lambda a, b, dim=1, eps=1e-8: ops.vecdot(
        _normalize(a, 2, dim, eps), _normalize(b, 2, dim, eps), dim
    ),
}
