"""The products that quantised models use. Their weights stay integers of a byte or less."""

from typing import Any, Literal

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, known, shapes_differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import quantized
from mindlayers.compat.reference.linear import matmul
from mindlayers.ops._convolution import _conv_shape, conv_window
from mindlayers.ops._products import _as_rows, _matmul_shape
from mindlayers.ops._windows import Padding, PaddingLike, PerAxis, SizesLike
from mindlayers.serialization.fields import Size

__all__ = ["block_linear", "dynamic_quantize", "integer_conv", "integer_matmul", "quantized_matmul"]


@op(shape=lambda x: [x, (), ()], result=lambda dtype: ["uint8", "float32", "uint8"])
def _dynamic_quantize(k: Context, x: Array) -> tuple[Array, Array, Array]:
    return quantized.dynamic_quantize(k, x)


def dynamic_quantize(x: TensorLike) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8 `codes`, a `scale` and a `zero`, so that `(codes - zero) * scale` is near `x`.

    One scale spans all of `x`, so the samples of a batch affect each other's rounding.

    >>> codes, scale, zero = dynamic_quantize([-1.0, 0.0, 4.0])
    >>> codes.tolist(), zero.item()
    ([0, 51, 255], 51)
    """
    codes, scale, zero = _dynamic_quantize.several(x)
    return codes, scale, zero


def _check_bytes(*arrays: Array | None) -> None:
    for array in arrays:
        if array is not None and array.dtype.name not in ("int8", "uint8"):
            raise InputError(f"expected int8 or uint8 values and zero points, found {array.dtype}")


def _integer_shape(a: Shape, b: Shape, a_zero: Shape | None, b_zero: Shape | None) -> Shape:
    shape = _matmul_shape(a, b)
    rows, columns = (*a[:-1], 1), (*b[:-2], 1, b[-1]) if len(b) > 1 else (1,)
    for zero, most, each in (a_zero, rows, "row of a"), (b_zero, columns, "column of b"):
        if zero is not None and shapes_differ(broadcast(zero, most), most):
            raise InputError(f"expected one zero point, or one for each {each}, found {zero}")
    return shape


def _rows_apart(operands: list[batching.Placed], result: batching.Placed, settings: Any) -> bool:
    zeros_are_shared = all(axis is None for _, axis in operands[2:])
    return zeros_are_shared and batching.matmul(operands[:2], result, settings)


@op(shape=_integer_shape, domain="real", exact=range(4), result="int32", batch=_rows_apart)
def _integer_matmul(
    k: Context, a: Array, b: Array, a_zero: Array | None, b_zero: Array | None
) -> Array:
    _check_bytes(a, b, a_zero, b_zero)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    sums = quantized.integer_matmul(k, left, right, a_zero, b_zero)
    return sums.reshape(_matmul_shape(a.shape, b.shape))


def integer_matmul(
    a: TensorLike, b: TensorLike, a_zero: TensorLike | None = None, b_zero: TensorLike | None = None
) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` for int8 or uint8 tensors, summed exactly as int32.

    A zero point is one value, or broadcasts as one for each row of `a` or each column of `b`.
    """
    return _integer_matmul(a, b, a_zero, b_zero)


def _integer_conv_shape(
    x: Shape, weight: Shape, x_zero: Shape | None, weight_zero: Shape | None, **settings: Any
) -> Shape:
    if x_zero or (weight_zero and shapes_differ(weight_zero, weight[:1])):
        raise InputError(
            "expected one zero point for x, and one for the weight or for each of its filters, "
            f"found {x_zero} and {weight_zero}"
        )
    return _conv_shape(x, weight, None, **settings)


@op(
    shape=_integer_conv_shape,
    domain="real",
    exact=range(4),
    result="int32",
    batch=batching.first_axis_of_first_operand,
)
def _integer_conv(
    k: Context,
    x: Array,
    weight: Array,
    x_zero: Array | None,
    weight_zero: Array | None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Size = 1,
) -> Array:
    _check_bytes(x, weight)
    if any(z is not None and z.dtype != v.dtype for v, z in ((x, x_zero), (weight, weight_zero))):
        raise InputError("expected each zero point to have the type of its values")
    window = conv_window(x.shape, weight.shape, stride, padding, dilation)
    return quantized.integer_convolve(k, x, weight, x_zero, weight_zero, window, groups)


def integer_conv(
    x: TensorLike,
    weight: TensorLike,
    x_zero: TensorLike | None = None,
    weight_zero: TensorLike | None = None,
    stride: SizesLike = 1,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    groups: int = 1,
) -> Tensor:
    """`conv(x - x_zero, weight - weight_zero)` for int8 or uint8 tensors, summed exactly as int32.

    The weight may have a zero point for each output channel.
    """
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _integer_conv(x, weight, x_zero, weight_zero, **settings)


def _quantized_shape(
    a: Shape,
    b: Shape,
    a_zero: Shape | None,
    b_zero: Shape | None,
    a_scale: Shape,
    b_scale: Shape,
    bias: Shape | None,
) -> Shape:
    if len(b) != 2 or (bias is not None and shapes_differ(bias, b[1:])):
        raise InputError(f"expected a matrix (in, out) and a bias (out,), found {b} and {bias}")
    if a_zero or a_scale:
        raise InputError(f"expected one zero point and scale for a, found {a_zero} and {a_scale}")
    for shape in b_zero, b_scale:
        if shape and shapes_differ(shape, b[1:]):
            raise InputError(
                f"expected one zero point and scale for b, or one for each column, found {shape}"
            )
    return _matmul_shape(a, b)


@op(
    shape=_quantized_shape,
    exact=range(6),
    no_gradient=(4, 5),
    batch=batching.first_axis_of_first_operand,
)
def _quantized_matmul(
    k: Context,
    a: Array,
    b: Array,
    a_zero: Array | None,
    b_zero: Array | None,
    a_scale: Array,
    b_scale: Array,
    bias: Array | None,
) -> Array:
    _check_bytes(a, b, a_zero, b_zero)
    y = quantized.quantized_matmul(k, _as_rows(a), b, a_zero, b_zero, a_scale, b_scale, bias)
    return y.reshape(*a.shape[:-1], b.shape[1])


@_quantized_matmul.gradient
def _(y: Tensor, *inputs: Any) -> list[Any]:
    return [*[None] * 6, lambda g: g]


def quantized_matmul(
    a: TensorLike,
    b: TensorLike,
    a_zero: TensorLike | None,
    b_zero: TensorLike | None,
    a_scale: TensorLike,
    b_scale: TensorLike,
    bias: TensorLike | None = None,
) -> Tensor:
    """`integer_matmul(a, b, a_zero, b_zero) * (a_scale * b_scale) + bias`, as floats.

    `b` is a matrix `(in, out)`, which may have a zero point and a scale for each column. `a` has
    one of each. Only the bias gets a gradient.
    """
    return _quantized_matmul(a, b, a_zero, b_zero, a_scale, b_scale, bias)


def _block_shape(x: Shape, codes: Shape, scales: Shape, zeros: Shape | None, *, bits: int) -> Shape:
    if len(codes) != 3 or any(
        shapes_differ(s, codes[:2]) for s in (scales, zeros) if s is not None
    ):
        raise InputError(
            "expected codes (out, blocks, bytes), and scales and zeros (out, blocks), "
            f"found {codes}, {scales} and {zeros}"
        )
    block = codes[2] * (8 // bits)
    most = codes[1] * block
    if not x or (known(x[-1], most) and not most - block < x[-1] <= most):
        raise InputError(
            f"expected an input whose last axis fills {codes[1]} blocks of {block} values "
            f"(the last may be partly used), found shape {x}"
        )
    return (*x[:-1], codes[0])


@op(
    shape=_block_shape,
    exact=(1, 2, 3),
    no_gradient=(2, 3),
    is_product=True,
    batch=batching.first_axis_of_first_operand,
)
def _block_linear(
    k: Context,
    x: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None,
    *,
    bits: Literal[2, 4, 8],
) -> Array:
    if codes.dtype.name != "uint8":
        raise InputError(f"expected codes packed into uint8, found {codes.dtype}")
    y = quantized.block_linear(k, _as_rows(x), codes, scales, zeros, bits)
    return y.reshape(*x.shape[:-1], len(codes))


@backward_of(_block_linear, linear_in=(0,))
def _block_linear_backward(
    k: Context,
    g: Array,
    codes: Array,
    scales: Array,
    zeros: Array | None,
    *,
    shapes: list[Shape],
    bits: int,
) -> Array:
    weight = quantized.dequantize_blocks(k, codes, widen(scales), widen(zeros), bits, shapes[0][-1])
    return matmul(k, _as_rows(g), weight.astype(g.dtype, copy=False)).reshape(shapes[0])


def block_linear(
    x: TensorLike,
    codes: TensorLike,
    scales: TensorLike,
    zeros: TensorLike | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
) -> Tensor:
    """`x @ weight.T`, for a weight whose rows are quantised in blocks, to `bits` bits a value.

    `codes` is uint8 `(out, blocks, bytes)`, with the first value of a byte in its lowest bits. A
    value is `(code - zero) * scale`, where `scales` and `zeros` are `(out, blocks)`, and the zeros
    default to `2 ** (bits - 1)`. The last block may be partly unused. Only `x` gets a gradient.
    """
    return _block_linear(x, codes, scales, zeros, bits=bits)
