"""PyTorch's lowest operators, by name, written with our ops. All others come down to these.

An operator that takes the same arguments as the function of its name shares that function's entry.
"""

import math
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Constant
from mindlayers._dtypes import COMPLEXES
from mindlayers._ir.dims import count
from mindlayers.interop._torch.draws import RANDOM
from mindlayers.interop._torch.functional import ACTIVATIONS, FUNCTIONAL
from mindlayers.interop._torch.functions import FUNCTIONS, Table, assign
from mindlayers.ops._axes import along

_END = 2**62  # PyTorch writes the end of an axis as a huge index


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return x[along(dim, slice(start, None if type(end) is int and end > _END else end, step))]


def _key(indices: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not accumulate:
        return assign(x, indices[0] if len(indices) == 1 else _key(indices), values)
    places = ops.arange(count(x.shape)).reshape(x.shape)[_key(indices)]
    return ops.scatter(ops.flatten(x), places, values, "add").reshape(x.shape)


def _constant_pad(x: Any, pad: Any, value: Any = 0) -> Any:
    return FUNCTIONAL["pad"](x, pad, "constant", value)


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    plain: Any = (
        (value[0] if len(value) == 1 else tuple(value)) if isinstance(value, list) else value
        for value in settings
    )
    stride, padding, dilation, is_transposed, output_padding, groups = plain
    if is_transposed:
        return ops.conv_transpose(
            x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


def _normalised(y: Any, lengths: Any, normalization: int) -> Any:
    """A Fourier transform, divided by 1, the root of its length, or its length."""
    length = ops.full((), count(lengths), ops.real(y).dtype)
    return y / length ** (normalization / 2) if normalization else y


def _fft(x: Any, dim: Any, normalization: int, forward: bool) -> Any:
    y = x if forward else ops.conj(x)
    for axis in dim:
        y = ops.fft(y, axis=axis)
    return _normalised(y if forward else ops.conj(y), [x.shape[a] for a in dim], normalization)


def _fft_of_real(x: Any, dim: Any, normalization: int, onesided: bool) -> Any:
    y = _fft(x, dim, normalization, True)
    return y[along(dim[-1], slice(x.shape[dim[-1]] // 2 + 1))] if onesided else y


def _fft_to_real(x: Any, dim: Any, normalization: int, last_dim_size: Any) -> Any:
    *others, last = dim
    x = _fft(x, others, normalization, False)[along(last, slice(last_dim_size // 2 + 1))]
    mirrored = ops.conj(ops.flip(x[along(last, slice(1, (last_dim_size + 1) // 2))], last))
    return ops.real(_fft(ops.concatenate([x, mirrored], last), [last], normalization, False))


def _variance(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return FUNCTIONS["var"](x, dim or None, keepdim=keepdim, correction=correction)


def _distances(a: Any, b: Any, p: float, compute_mode: Any) -> Any:
    return ops.norm(a[..., :, None, :] - b[..., None, :, :], p, -1)


def _as_strided(x: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Pick values by strides. These refer to a fake tensor, whose memory is always contiguous."""
    places: Any = Constant(0, "int64") + (storage_offset or 0)
    for length, step in zip(size, stride):
        places = places[..., None] + ops.arange(length) * step
    return ops.take(ops.flatten(x), places)


def _eye(n: Any, m: Any = None, *, dtype: Any = None) -> Any:
    is_diagonal = ops.equal(ops.arange(n)[:, None], ops.arange(n if m is None else m))
    return is_diagonal.astype(dtype or "float32")


def _norm(
    x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return FUNCTIONS["norm"](x, ord, dim, keepdim, dtype=dtype)


OPERATORS: Table = {
    **{name: function for name, function in FUNCTIONS.items() if name not in ("type", "norm")},
    **ACTIVATIONS,
    **RANDOM,
    **dict.fromkeys(("alias", "lift_fresh", "lift_fresh_copy"), lambda x: x),
    "_unsafe_view": FUNCTIONS["view"],
    "_to_copy": lambda x, *, dtype=None: ops.copy(FUNCTIONS["as_tensor"](x, dtype)),
    "copy": FUNCTIONS["copy_"],
    "fill": FUNCTIONS["fill_"],
    "scalar_tensor": lambda value, *, dtype=None: ops.full((), value, dtype or "float32"),
    **dict.fromkeys(
        ("empty_strided", "empty_permuted"), lambda size, _, *, dtype=None: ops.zeros(size, dtype)
    ),
    "new_empty_strided": lambda x, size, _, *, dtype=None: ops.zeros(size, dtype or x.dtype),
    "eye": _eye,
    "expand": lambda x, size, *, implicit=False: FUNCTIONS["expand"](x, size),
    "slice": _slice,
    "split_with_sizes": FUNCTIONS["split"],
    **dict.fromkeys(("index", "_unsafe_index"), lambda x, indices: x[_key(indices)]),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    "as_strided": _as_strided,
    "constant_pad_nd": _constant_pad,
    "convolution": _convolution,
    "_softmax": lambda x, dim, half_to_float: ops.softmax(x, dim),
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(x, dim),
    "embedding": lambda weight, ids, padding_idx=-1: ops.embedding(
        ids, weight, None if padding_idx < 0 else padding_idx
    ),
    "var": _variance,
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "_fft_c2c": _fft,
    "_fft_r2c": _fft_of_real,
    "_fft_c2r": _fft_to_real,
    "_conj": lambda x: ops.conj(x) if x.dtype in COMPLEXES else x,
    "adaptive_avg_pool2d": ops.adaptive_avg_pool,
    **{f"_adaptive_avg_pool{rank}d": ops.adaptive_avg_pool for rank in (2, 3)},
    "erfc": lambda x: 1 - ops.erf(x),
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "hypot": lambda a, b: ops.norm(ops.stack([a + 0 * b, b + 0 * a]), 2, 0),
    "signbit": lambda x: (x < 0) | (1 / x < 0),
}
