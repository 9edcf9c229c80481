"""PyTorch's tensor functions and methods, by name, written with our ops.

Arguments keep PyTorch's names. One that is missing here raises `TypeError` and is never ignored.
"""

import math
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

from mindlayers import ops
from mindlayers._core import recording
from mindlayers._core.cast import _astype
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._dtypes import COMPLEXES, FLOATS, HALVES
from mindlayers._ir.dims import count, known, larger, smaller
from mindlayers.interop._torch.example import dtype_name
from mindlayers.ops._axes import along

Table = dict[str, Callable[..., Any]]
Picked = namedtuple("Picked", ["values", "indices"])

# These take the same arguments as PyTorch's functions, and most have the same names.
_SAME = (
    ops.abs, ops.sign, ops.square, ops.reciprocal, ops.sqrt, ops.exp, ops.expm1, ops.log, ops.log1p,
    ops.log2, ops.log10, ops.sin, ops.cos, ops.tan, ops.sinh, ops.cosh, ops.tanh, ops.floor,
    ops.ceil, ops.trunc, ops.round, ops.erf, ops.sigmoid, ops.isnan, ops.isinf, ops.isfinite,
    ops.logical_not, ops.logical_and, ops.logical_or, ops.logical_xor, ops.maximum, ops.minimum,
    ops.matmul, ops.remainder, ops.fmod, ops.floor_divide, ops.invert, ops.clip, ops.getitem,
    ops.flatten, ops.unflatten, ops.broadcast_to, ops.where, ops.bitwise_and, ops.bitwise_or,
    ops.bitwise_xor, ops.real, ops.imag, ops.angle,
)  # fmt: skip
_REDUCTIONS = (
    ops.sum, ops.mean, ops.prod, ops.argmax, ops.argmin, ops.any, ops.all, ops.logsumexp,
)  # fmt: skip
_RENAMED: Table = {
    "neg": ops.negative, "mul": ops.multiply, "pow": ops.power, "truediv": ops.divide,
    "true_divide": ops.divide, "floordiv": ops.floor_divide, "mod": ops.remainder, "mm": ops.matmul,
    "bmm": ops.matmul, "mv": ops.matmul, "dot": ops.matmul, "eq": ops.equal, "ne": ops.not_equal,
    "lt": ops.less, "le": ops.less_equal, "gt": ops.greater, "ge": ops.greater_equal,
    "and": ops.bitwise_and, "or": ops.bitwise_or, "xor": ops.bitwise_xor, "asin": ops.arcsin,
    "acos": ops.arccos, "atan": ops.arctan, "atan2": ops.arctan2, "clone": ops.copy,
    "detach": ops.stop_gradient, "clamp": ops.clip, "data": ops.stop_gradient, "T": ops.transpose,
    "t": ops.transpose, "asinh": ops.arcsinh, "acosh": ops.arccosh, "atanh": ops.arctanh,
    "bitwise_not": ops.invert, "bitwise_left_shift": ops.left_shift, "lshift": ops.left_shift,
    "bitwise_right_shift": ops.right_shift, "rshift": ops.right_shift,
}  # fmt: skip
_CASTS = {
    "float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16",
    "long": "int64", "int": "int32", "bool": "bool",
}  # fmt: skip


def by_name(*functions: Callable[..., Any]) -> Table:
    """A table of ops that PyTorch knows by the same names."""
    return {function.__name__: function for function in functions}


def _together(items: tuple[Any, ...], *named: Any) -> tuple[Any, ...]:
    """Sizes or axes, given one by one, as a sequence or by keyword."""
    items = (*items, *named)
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], tuple | list) else items


def _as(x: Any, dtype: str | None) -> Any:
    """Cast `x`. No step is recorded if it has the type, so a later `set_precision` still applies.

    A constant is cast to 16 bits by a recorded step, so that widening finds its exact values.
    """
    if dtype is None or dtype == x.dtype:
        return x
    if dtype in HALVES and x._data is not None:
        return recording.record(_astype, [x], {"dtype": dtype}, x.dtype)
    return ops.astype(x, dtype)


def _new(x: Any, values: Any, dtype: str | None) -> Any:
    """What `x.new_tensor` and its like give. `values` makes them in the type that it is given."""
    dtype = dtype or x.dtype
    return _as(values("float32" if dtype in HALVES else dtype), dtype)


def _to(x: Any, *targets: Any, dtype: str | None = None) -> Any:
    for target in targets:
        if hasattr(target, "dtype"):  # a tensor, or a class such as `torch.FloatTensor`
            dtype = dtype_name(target.dtype)
        elif isinstance(target, str) and not target.startswith(("cpu", "cuda", "mps")):
            dtype = target
        elif target is True:
            raise TypeError("it may ask for a copy")
    return _as(x, dtype)


def _made(dtype: str | None) -> str | None:
    return None if dtype == "float32" else dtype  # the default follows the model's precision


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(
        x: Any, dim: Any = None, keepdim: bool = False, *, axis: Any = None, dtype: Any = None
    ) -> Any:
        axes = axis if dim is None else dim
        return function(_as(x, dtype), None if axes in ((), []) else axes, keepdims=keepdim)

    return reduce


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    def spread(
        x: Any,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: Any = None,
    ) -> Any:
        if isinstance(dim, bool):  # as in `x.std(False)`
            dim, unbiased = None, dim
        ddof = int(unbiased) if correction is None else correction
        return function(x, dim, ddof=ddof, keepdims=keepdim)

    return spread


def _with_mean(spread: Callable[..., Any]) -> Callable[..., Any]:
    def both(x: Any, dim: Any = None, *, keepdim: bool = False, **settings: Any) -> Any:
        axes = None if isinstance(dim, bool) else dim
        return spread(x, dim, keepdim=keepdim, **settings), ops.mean(x, axes, keepdims=keepdim)

    return both


def _extreme(
    overall: Callable[..., Any], pairwise: Callable[..., Any], position: Callable[..., Any]
) -> Callable[..., Any]:
    """`torch.max` or `torch.min`, which does one of three things, according to its arguments."""

    def extreme(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return overall(x)
        if isinstance(dim, Tensor):
            return pairwise(x, dim)
        indices = position(x, dim, keepdims=True)
        both = ops.take_along_axis(x, indices, dim), indices
        return Picked(*(part if keepdim else ops.squeeze(part, dim) for part in both))

    return extreme


def _norm(
    x: Any,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    ord: Any = None,
    dtype: Any = None,
) -> Any:
    order = p if ord is None else ord
    return ops.norm(_as(x, dtype), 2 if order == "fro" else order, dim, keepdims=keepdim)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        rest = ops.fmod(a, b)
        return ops.trunc(a / b) if rest.dtype in FLOATS else (a - rest) // b
    return ops.floor_divide(a, b) if rounding_mode else ops.divide(a, b)


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _expand(x: Any, *sizes: Any) -> Any:
    wanted = _together(sizes)
    own = (1,) * (len(wanted) - x.ndim) + x.shape
    return ops.broadcast_to(
        x, [had if known(size) and size == -1 else size for size, had in zip(wanted, own)]
    )


def squeezed_axes(x: Any, dim: Any = None) -> Any:
    return range(x.ndim) if dim is None else _together((dim,))


def _squeeze(x: Any, dim: Any = None) -> Any:
    sizes = {axis: x.shape[axis] for axis in squeezed_axes(x, dim)}
    return ops.squeeze(x, tuple(axis for axis, size in sizes.items() if known(size) and size == 1))


def _split(x: Any, split_size_or_sections: Any, dim: int = 0) -> Any:
    sizes = split_size_or_sections
    if isinstance(sizes, tuple | list):
        return ops.split(x, list(accumulate(sizes))[:-1], dim)
    return ops.split(x, list(range(sizes, x.shape[dim], sizes)), dim)


def _filled(value: Any) -> Callable[..., Any]:
    # A gradient for a tensor that the module makes itself reaches no weight.
    def filled(
        *sizes: Any, size: Any = None, dtype: Any = None, requires_grad: bool = False
    ) -> Any:
        return ops.full(_together(sizes) if size is None else size, value, _made(dtype))

    return filled


def _arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    return ops.arange(start, end, step, dtype)


def _diff(x: Any, *, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    x = ops.concatenate([part for part in (prepend, x, append) if part is not None], dim)
    return x[along(dim, slice(1, None))] - x[along(dim, slice(-1))]


def _einsum(equation: str, *operands: Any) -> Any:
    return ops.einsum(equation, *_together(operands))


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None) -> Any:
    shares = ops.arange(steps, dtype="float64") / larger(steps - 1, 1)
    return ops.astype(start + shares * (end - start), dtype or "float32")


def _sort(x: Any, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    order = ops.argsort(x, dim, descending=descending)
    return Picked(ops.take_along_axis(x, order, dim), order)


def _windows(x: Any, dimension: int, size: Any, step: Any) -> Any:
    starts = ops.arange((x.shape[dimension] - size) // step + 1) * step
    windows = ops.take(x, starts[:, None] + ops.arange(size), dimension)
    return ops.moveaxis(windows, dimension % x.ndim + 1, -1)


def _diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    x = ops.moveaxis(x, (dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = ops.arange(smaller(*x.shape[-2:]))
    return x[..., places, places]


def _scatter_reduce(
    x: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    kinds: Any = {
        "sum": "add",
        "mean": "add",
        "prod": "multiply",
        "amax": "maximum",
        "amin": "minimum",
    }
    ones = ops.ones_like(index)
    counts = ops.scatter_along_axis(ops.zeros_like(x, "int64"), index, ones, dim, "add")
    start = x
    if not include_self:
        neutral = {"prod": 1, "amax": src.min(), "amin": src.max()}.get(reduce, 0)
        neutral = ops.stop_gradient(neutral) - (reduce == "amax") + (reduce == "amin")
        start = ops.where(counts > 0, neutral.astype(x.dtype), x)
    y = ops.scatter_along_axis(start, index, src, dim, kinds[reduce])
    return y / ops.maximum(counts + int(include_self), 1) if reduce == "mean" else y


def _nonzero(x: Any, *, as_tuple: bool = False) -> Any:
    places = ops.argwhere(x)
    return tuple(places[:, axis] for axis in range(x.ndim)) if as_tuple else places


def assign(x: Any, key: Any, value: Any) -> Any:
    """`x` after `x[key] = value`."""
    is_mask = isinstance(key, Tensor) and key.dtype == "bool"
    if is_mask and getattr(value, "ndim", 0) <= x.ndim - key.ndim:  # one value for all places
        return ops.where(ops.expand_dims(key, tuple(range(key.ndim, x.ndim))), value, x)
    places = ops.arange(count(x.shape)).reshape(x.shape)[key]
    return ops.scatter(ops.flatten(x), places, value).reshape(x.shape)


FUNCTIONS: Table = {
    **by_name(*_SAME),
    **_RENAMED,
    **{name: lambda x, dtype=dtype: _as(x, dtype) for name, dtype in _CASTS.items()},
    **{name: _reduction(function) for name, function in by_name(*_REDUCTIONS).items()},
    "amax": _reduction(ops.max),
    "amin": _reduction(ops.min),
    **dict.fromkeys(("contiguous", "cpu", "cuda", "retain_grad"), lambda x: x),
    "requires_grad_": lambda x, requires_grad=True: x,
    **dict.fromkeys(("copy_", "fill_"), lambda x, value: ops.full_like(x, value)),
    "zero_": ops.zeros_like,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    **dict.fromkeys(("to", "type", "type_as"), _to),
    "add": lambda a, b, *, alpha=1: ops.add(a, _scaled(b, alpha)),
    "sub": lambda a, b, *, alpha=1: ops.subtract(a, _scaled(b, alpha)),
    "div": _divide,
    "rsub": lambda a, b: ops.subtract(b, a),
    "rdiv": lambda a, b: ops.divide(b, a),
    "rpow": lambda a, b: ops.power(b, a),
    "rsqrt": lambda x: ops.reciprocal(ops.sqrt(x)),
    "clamp_min": lambda x, min: ops.clip(x, min),
    "clamp_max": lambda x, max: ops.clip(x, None, max),
    "addmm": lambda bias, a, b: a @ b + bias,
    "vdot": lambda a, b: (ops.conj(a) if a.dtype in COMPLEXES else a) @ b,
    "outer": lambda a, b: a[:, None] * b,
    "diff": _diff,
    "einsum": _einsum,
    "masked_fill": lambda x, mask, value: _as(ops.where(mask, value, x), x.dtype),
    "var": _spread(ops.var),
    "std": _spread(ops.std),
    "max": _extreme(ops.max, ops.maximum, ops.argmax),
    "min": _extreme(ops.min, ops.minimum, ops.argmin),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    "cumsum": lambda x, dim, *, dtype=None: ops.cumsum(_as(x, dtype), dim),
    "cumprod": lambda x, dim, *, dtype=None: ops.cumprod(_as(x, dtype), dim),
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: Picked(
        *ops.top_k(x, k, dim, largest=largest)
    ),
    "argsort": lambda x, dim=-1, descending=False: ops.argsort(x, dim, descending=descending),
    **dict.fromkeys(
        ("view", "reshape"),
        lambda x, *sizes, **shape: ops.reshape(x, _together(sizes, *shape.values())),
    ),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: ops.reshape(x, other.shape)),
    **dict.fromkeys(("transpose", "swapaxes"), lambda x, dim0, dim1: ops.swapaxes(x, dim0, dim1)),
    **dict.fromkeys(("movedim", "moveaxis"), ops.moveaxis),
    "mT": lambda x: x.mT,
    **dict.fromkeys(("H", "mH"), lambda x: (ops.conj(x) if x.dtype in COMPLEXES else x).mT),
    "permute": lambda x, *axes, **dims: ops.transpose(x, _together(axes, *dims.values())),
    "squeeze": _squeeze,
    "unsqueeze": lambda x, dim: ops.expand_dims(x, dim),
    "expand": _expand,
    "expand_as": lambda x, other: ops.broadcast_to(x, other.shape),
    **dict.fromkeys(("repeat", "tile"), lambda x, *reps: ops.tile(x, _together(reps))),
    "repeat_interleave": lambda x, repeats, dim=None: ops.repeat(x, repeats, dim),
    "flip": lambda x, *axes, **dims: ops.flip(x, _together(axes, *dims.values())),
    "roll": lambda x, shifts, dims=None: ops.roll(x, shifts, dims),
    "tril": lambda x, diagonal=0: ops.tril(x, diagonal),
    "triu": lambda x, diagonal=0: ops.triu(x, diagonal),
    **dict.fromkeys(
        ("cat", "concat", "concatenate"),
        lambda tensors, dim=0, *, axis=0: ops.concatenate(tensors, dim or axis),
    ),
    "stack": lambda tensors, dim=0: ops.stack(tensors, dim),
    "split": _split,
    "chunk": lambda x, chunks, dim=0: _split(x, math.ceil(x.shape[dim] / chunks), dim),
    "unbind": lambda x, dim=0: tuple(ops.moveaxis(x, dim, 0)),
    "select": lambda x, dim, index: ops.take(x, index, dim),
    "index_select": lambda x, dim, index: ops.take(x, index, dim),
    "gather": lambda x, dim, index: ops.gather(x, index, dim),
    "scatter": lambda x, dim, index, src: ops.scatter_along_axis(x, index, src, dim),
    "scatter_add": lambda x, dim, index, src: ops.scatter_along_axis(x, index, src, dim, "add"),
    "item": lambda x: ops.stop_gradient(ops.reshape(x, ())),
    "linspace": _linspace,
    "var_mean": _with_mean(_spread(ops.var)),
    "std_mean": _with_mean(_spread(ops.std)),
    "sort": _sort,
    "unfold": _windows,
    "diagonal": _diagonal,
    "narrow": lambda x, dim, start, length: ops.take(x, ops.arange(length) + start, dim),
    "scatter_reduce": _scatter_reduce,
    "nonzero": _nonzero,
    "where": lambda x, *choices: ops.where(x, *choices) if choices else _nonzero(x, as_tuple=True),
    "masked_select": lambda x, mask: x[ops.broadcast_to(mask, x.shape)],
    "complex": lambda real, imag: real + imag * 1j,
    "polar": lambda abs, angle: abs * ops.exp(angle * 1j),
    "conj": lambda x: ops.conj(x) if x.dtype in COMPLEXES else x,
    "view_as_complex": lambda x: x[..., 0] + x[..., 1] * 1j,
    "view_as_real": lambda x: ops.stack([ops.real(x), ops.imag(x)], -1),
    "as_tensor": lambda x, dtype=None: _as(x, dtype),
    "arange": _arange,
    **dict.fromkeys(("zeros", "empty"), _filled(0.0)),
    "ones": _filled(1.0),
    "full": lambda size, fill_value, *, dtype=None: ops.full(size, fill_value, dtype),
    **dict.fromkeys(
        ("zeros_like", "empty_like"), lambda x, *, dtype=None: ops.zeros_like(x, dtype)
    ),
    "ones_like": lambda x, *, dtype=None: ops.ones_like(x, dtype),
    "full_like": lambda x, fill_value, *, dtype=None: ops.full_like(x, fill_value, dtype),
    **dict.fromkeys(
        ("new_zeros", "new_empty"),
        lambda x, *sizes, dtype=None: _filled(0.0)(*sizes, dtype=dtype or x.dtype),
    ),
    "new_ones": lambda x, *sizes, dtype=None: _filled(1.0)(*sizes, dtype=dtype or x.dtype),
    "new_full": lambda x, size, fill_value, *, dtype=None: _new(
        x, partial(ops.full, size, fill_value), dtype
    ),
    "new_tensor": lambda x, data, *, dtype=None: _new(x, partial(Constant, data), dtype),
}
